"""Brax's, Jumanji's and dm_env's envs, against stepping them directly."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import ppo
from jaxrl.envs.host.live import name_of
from tests.helpers import TINY_PPO, assert_close


@pytest.fixture(autouse=True)
def their_broadcasting():
    with jax.numpy_rank_promotion("allow"):
        yield


def rows_of(env, length):
    return jax.tree.map(
        lambda x: x[:, 0], jaxrl.loops.rollout(env, jaxrl.random_policy(env), length=length)
    )


@pytest.mark.slow
@pytest.mark.tiers(ci=2)
@pytest.mark.parametrize(
    ("id", "actions"),
    [
        ("Snake-v1", jaxrl.Discrete(4)),
        ("Minesweeper-v0", jaxrl.Discrete(100)),
        ("Cleaner-v0", jaxrl.MultiDiscrete([4, 4, 4])),
        ("Game2048-v1", jaxrl.Discrete(4)),
    ],
)
def test_jumanji(id, actions):
    own = pytest.importorskip("jumanji").make(id)
    env, key = jaxrl.envs.from_jumanji(own), jax.random.key(3)
    assert (env.spec.action, env.spec.masked) == (actions, True)
    (state, shown), (theirs, step) = (
        jax.jit(env.reset)(key),
        jax.jit(own.reset)(jax.random.PRNGKey(3)),
    )
    ours, their_step = jax.jit(env.step), jax.jit(own.step)
    while not step.last():
        mask = np.asarray(step.observation.action_mask)
        np.testing.assert_array_equal(shown.mask, mask.ravel())
        chosen = mask.argmax(1) if id == "Cleaner-v0" else np.argwhere(mask)[-1].squeeze()
        action = np.flatnonzero(mask)[-1] if id == "Minesweeper-v0" else chosen
        (state, shown), (theirs, step) = ours(key, state, action), their_step(theirs, chosen)
        assert (shown.reward, shown.terminated) == (step.reward, step.last())
    for name, seen in shown.observation.items():
        assert_close(jax.tree.leaves(seen), jax.tree.leaves(getattr(step.observation, name)))


@pytest.mark.slow
def test_jumanjis_envs_train_and_their_own_resets_are_refused():
    jumanji = pytest.importorskip("jumanji")
    wrappers = pytest.importorskip("jumanji.wrappers")
    own = jumanji.make("Knapsack-v1")
    env = jaxrl.envs.from_jumanji(own)
    run = jaxrl.train(ppo, env=env, config=TINY_PPO, steps=64, eval_episodes=0, adapt=False)
    assert repr(run).startswith("Run(ppo on jumanji/Knapsack, seeds=[0], steps=64)")
    assert np.nanmax([row["training/episode_length_mean"] for row in run.history]) > 10
    with pytest.raises(ValueError, match="AutoResetWrapper"):
        jaxrl.envs.from_jumanji(wrappers.AutoResetWrapper(own))
    with pytest.raises(TypeError, match="from_jumanji"):
        jaxrl.train(ppo, env=own, steps=1)


@pytest.mark.slow
@pytest.mark.thorough
def test_brax_keeps_its_last_observation_and_starts_afresh():
    envs = pytest.importorskip("brax.envs")
    env = jaxrl.envs.from_brax(envs.get_environment("inverted_pendulum", backend="mjx"), resets=8)
    rows = rows_of(env, 100)
    ended = np.asarray(rows.terminated)
    assert ended.sum() > 2
    np.testing.assert_array_equal(abs(rows.next_observation[:, 1]) > 0.2, ended)
    assert len(np.unique(rows.observation[1:][ended[:-1]], axis=0)) > 1
    with pytest.raises(ValueError, match="AutoResetWrapper"):
        jaxrl.envs.from_brax(envs.create("inverted_pendulum", backend="mjx"))


@pytest.mark.parametrize("is_cut", [False, True])
def test_dm_env_tells_an_end_from_a_cut_and_follows_the_seed(is_cut):
    dm_env, specs = pytest.importorskip("dm_env"), pytest.importorskip("dm_env.specs")

    class Walk(dm_env.Environment):
        def __init__(self, seed):
            self.rng = np.random.default_rng(seed)

        def reset(self):
            self.steps, self.luck = 0, self.rng.random()
            return dm_env.restart(self.seen())

        def step(self, action):
            self.steps += 1
            last = dm_env.truncation if is_cut else dm_env.termination
            return (last if self.steps == 2 else dm_env.transition)(1.0 + action, self.seen())

        def seen(self):
            return {"steps": np.float64(self.steps), "luck": np.array([self.luck])}

        def observation_spec(self):
            return {"steps": specs.Array((), float), "luck": specs.BoundedArray((1,), float, 0, 1)}

        def action_spec(self):
            return specs.DiscreteArray(3)

    env = jaxrl.envs.from_dm_env("walk", Walk)
    rows = rows_of(env, 4)
    assert rows.next_observation["steps"].tolist() == [1, 2, 1, 2]
    assert (rows.truncated if is_cut else rows.terminated).tolist() == [False, True] * 2
    assert not (rows.terminated if is_cut else rows.truncated).any()
    np.testing.assert_array_equal(rows.reward, 1 + rows.action)
    assert_close(rows_of(env, 4), rows)
    assert name_of(env()) == "dm_env/walk"
    with pytest.raises(TypeError, match="a function from a seed"):
        jaxrl.envs.from_dm_env("walk", lambda: Walk(0))
    with pytest.raises(TypeError, match="from_dm_env"):
        jaxrl.train(ppo, env=lambda: Walk(0), steps=1)
