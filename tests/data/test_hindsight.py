"""Hindsight replay: the buffer against its history, and the ways that an env gives its rules."""

import contextlib
import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import dqn
from jaxrl.data import HindsightBuffer, ReplayBuffer
from jaxrl.envs.host import conventions, goals
from tests.helpers import TINY, train

KEY, ENVS, TURNS, CAPACITY, INTERRUPTED = jax.random.key(0), 3, 30, 41, 24
HINDSIGHT = TINY.replace(hindsight="future")


def reward(achieved, desired):
    return (desired - achieved).sum()


def history():
    """Row i achieves the goal i. Its own goal is −1, but for one that ends its episode by it."""
    rng, number = np.random.default_rng(0), np.arange(TURNS * ENVS, dtype=np.float32)
    number = number.reshape(TURNS, ENVS, 1)
    reached, failed, truncated = rng.random((3, TURNS, ENVS)) < [[[0.08]], [[0.06]], [[0.06]]]
    desired = np.where(reached[..., None], number, -1)
    return jaxrl.Transition(
        observation={"achieved_goal": number - 1000, "desired_goal": desired},
        next_observation={"achieved_goal": number, "desired_goal": desired},
        reward=(desired - number)[..., 0] + 0.5,  # Beyond `reward`, each earns a half.
        terminated=reached | failed,
        truncated=truncated,
        extras=failed & ~reached,
    )


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("strategy", ["episode", "future", "final"])
def test_goals_are_those_that_the_row_s_own_episode_achieved(strategy):
    inner, steps = ReplayBuffer(CAPACITY, 40), history()
    buffer = HindsightBuffer(inner, reward, lambda a, b: (a == b).all(), strategy, share=0.75)

    @jax.jit
    def drawn(steps):
        def add(state, rows):
            return buffer.add(state, rows), None

        state = buffer.init(jax.tree.map(lambda x: x[0], steps))
        state = jax.lax.scan(add, state, jax.tree.map(lambda x: x[:INTERRUPTED], steps))[0]
        later = jax.tree.map(lambda x: x[INTERRUPTED:], steps)
        state = jax.lax.scan(add, buffer.interrupt(state), later)[0]
        return jax.vmap(buffer.sample, (None, 0))(state, jax.random.split(KEY, 300))

    batch = jax.tree.map(np.ravel, drawn(steps))
    row, goal = batch.next_observation["achieved_goal"], batch.observation["desired_goal"]
    np.testing.assert_array_equal(goal, batch.next_observation["desired_goal"])
    has_own_goal = steps.observation["desired_goal"].ravel()[row.astype(int)] >= 0
    assert (goal >= 0)[~has_own_goal].mean() == pytest.approx(0.75, abs=0.02)
    is_swapped = (goal >= 0) & ~(has_own_goal & (goal == row))

    ends = steps.terminated | steps.truncated
    ends[INTERRUPTED - 1] = True
    episode, kept = (
        (np.cumsum(ends, 0) - ends).ravel(),
        range(TURNS * ENVS - CAPACITY, TURNS * ENVS),
    )
    expected = set()
    for i in kept:
        own = [j for j in kept if j % ENVS == i % ENVS and episode[j] == episode[i]]
        sources = {"episode": own, "future": own[own.index(i) :], "final": own[-1:]}[strategy]
        expected |= {(i, j) for j in sources if j != steps.observation["desired_goal"].flat[i]}
    assert set(zip(row[is_swapped], goal[is_swapped], strict=True)) == expected
    np.testing.assert_array_equal(batch.reward, goal - row + 0.5)
    np.testing.assert_array_equal(batch.terminated, (goal == row) | batch.extras)


class Bits(gymnasium.Env):
    """Its `compute_reward` takes batches, and its `compute_terminated` one goal."""

    action_space = gymnasium.spaces.Discrete(3)
    observation_space = gymnasium.spaces.Dict(
        dict.fromkeys(["achieved_goal", "desired_goal"], gymnasium.spaces.MultiBinary(3))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pair = self.np_random.integers(0, 2, (2, 3), np.int8)
        return dict(zip(self.observation_space, self.pair.copy(), strict=True)), {}

    def step(self, action):
        self.pair[0, action] ^= 1
        shown = dict(zip(self.observation_space, self.pair.copy(), strict=True))
        outcome = self.compute_reward(*self.pair, {}), self.compute_terminated(*self.pair, {})
        return shown, *outcome, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.any(achieved_goal != desired_goal, axis=-1).astype(float)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool((achieved_goal == desired_goal).all())


@pytest.mark.slow
def test_a_gymnasium_env_s_rules_give_the_run_that_the_same_jax_functions_do(tmp_path):
    def make():
        return gymnasium.wrappers.TimeLimit(Bits(), 4)

    own = jaxrl.envs.BitFlipping(bits=3)
    in_jax = HINDSIGHT.replace(
        goal_reward=lambda *pair: own.compute_reward(*pair),
        goal_terminated=lambda *pair: own.compute_terminated(*pair),
    )
    run = functools.partial(train, env=make, steps=60, seeds=2, num_envs=2, eval_episodes=0)
    called_back, compiled = run(config=HINDSIGHT), run(config=in_jax, out=tmp_path)
    jax.tree.map(np.testing.assert_allclose, called_back.state.params, compiled.state.params)
    assert called_back.state.updates.min() > 20
    assert jaxrl.Actor(jaxrl.load(tmp_path).policy())(make().reset()[0]) in range(3)


class OneAtATime(Bits):
    def compute_reward(self, achieved_goal, desired_goal, info):
        assert achieved_goal.shape == (3,)
        return info.get("bonus", 0) - float((achieved_goal != desired_goal).any())


@pytest.mark.slow
def test_the_rules_of_envs_in_workers_come_from_a_twin_and_need_not_take_batches():
    pair = np.eye(3, dtype=np.int8), np.int8([[1, 0, 0]] * 3)
    workers = gymnasium.vector.AsyncVectorEnv([OneAtATime], context="spawn")
    with contextlib.ExitStack() as closing:
        twin = conventions.one_in_this_process(workers, closing)
        workers.close()
        shown = dict(zip(Bits.observation_space, pair, strict=True))
        rule = goals.rule(twin, "compute_reward", np.float32, shown)
        assert jax.vmap(rule)(*pair).tolist() == [0, -1, -1]


def test_a_rule_that_needs_the_step_s_info_is_refused():
    env, shown = Bits(), dict.fromkeys(["achieved_goal", "desired_goal"], np.zeros((1, 3)))
    env.compute_reward = lambda achieved, desired, info: info["cost"]
    with pytest.raises(ValueError, match=r"compute_reward reads info\['cost'\]"):
        goals.rule(env, "compute_reward", np.float32, shown)


class Ruleless(jaxrl.envs.BitFlipping):
    compute_reward = None

    def step(self, key, state, action):
        return state, jaxrl.TimeStep(state)


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        ("CartPole-v1", {}, "dicts with 'achieved_goal' and 'desired_goal'"),
        (Ruleless(), {}, "give the env a `compute_reward`"),
        (Ruleless(), {"goal_reward": jnp.subtract}, r"one number, but has shape \(20,\)"),
        (Ruleless(), {"n_step": 3}, "n_step must be 1 with hindsight"),
        (Ruleless(), {"goal_reward": reward, "hindsight": None}, "only with hindsight"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(env, changes, message):
    with pytest.raises(ValueError, match=message):
        train(env=env, config=HINDSIGHT.replace(**changes))


@pytest.mark.thorough
def test_twelve_bits_are_learned_with_hindsight_and_not_without():
    env = jaxrl.envs.make("jaxrl/BitFlipping-v0", bits=12, max_episode_steps=12)
    config = jaxrl.algorithms.tuned(dqn, "jaxrl/BitFlipping-v0").config
    options = {"steps": 40_000, "eval_every": 40_000, "num_envs": 8, "eval_episodes": 100}
    sweep = {"hindsight_share": [0.0, 0.8]}
    run = train(env=env, config=config.replace(hidden=(64,), batch_size=64), sweep=sweep, **options)
    without, with_it = (row["evaluation/is_success_mean"] for row in run.latest)
    assert without < 0.2 < 0.8 < with_it
