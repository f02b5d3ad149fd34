"""The `memory` setting: what loops record, what an update replays, and where it starts afresh."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jaxrl
from jaxrl.algorithms import bc, ppo, pqn
from jaxrl.algorithms.parts import actor_value
from tests.helpers import TINY_BC, TINY_CONFIGS, TINY_PPO, assert_close, random_batch, vector_spec

GRU = TINY_PPO.replace(memory="gru", memory_size=5, rollout_steps=8)
SPEC = vector_spec(2, 2)


def largest_log_ratio(params, state, rows, dropout_key=None):
    """A loss that also reports how far any ratio is from 1, over a minibatch's steps."""
    total, metrics = ppo.loss(params, state, rows, dropout_key)
    ended = rows.terminated | rows.truncated
    chosen = actor_value.actor(state).unroll(params, rows.memory, rows.inputs, ended, None)
    log_prob, _ = state.spec.action._likelihood(
        chosen, rows.mask, params.get("log_std"), rows.action
    )
    return total, metrics | {"gap": jnp.abs(log_prob - rows.log_prob).max()}


class Mixed(jaxrl.Settings):
    """Dict observations with an image, actions of both kinds, masks, and both endings."""

    spec = jaxrl.Spec(
        {"image": jaxrl.Box(0, 255, (4, 4, 1), np.uint8), "place": jaxrl.Box(-99, 99, (3,))},
        jaxrl.Hybrid({"gear": jaxrl.MultiDiscrete([2, 3]), "turn": jaxrl.Box(-1, 1, (2,))}),
        masked=True,
    )

    def reset(self, key):
        keys = jax.random.split(key, 3)
        image, place = (
            jax.random.bits(keys[0], (4, 4, 1), jnp.uint8),
            jax.random.normal(keys[1], (3,)),
        )
        mask = jnp.arange(5) != jax.random.randint(keys[2], (), 0, 5)
        return (), jaxrl.TimeStep({"image": image, "place": 10 + 5 * place}, mask=mask)

    def step(self, key, state, action):
        shown = self.reset(key)[1]
        return (), shown.replace(
            reward=action["turn"][0], terminated=shown.observation["place"][0] > 15
        )


@pytest.mark.slow
@pytest.mark.tiers(ci=1)
@pytest.mark.parametrize(
    ("env", "changes"),
    [
        (
            jaxrl.envs.TimeLimit(Mixed(), 5),
            {"memory": nn.LSTMCell(3), "convolutions": ((2, 3, 1),)},
        ),
        (lambda: gymnasium.make("Pendulum-v1", max_episode_steps=5), {}),
    ],
    ids=["jax", "gymnasium"],
)
def test_every_ratio_is_1_before_the_first_gradient_step_of_each_later_update(env, changes):
    config = GRU.replace(epochs=1, minibatches=1, sequence_steps=4, learning_rate=0.1, **changes)
    config = config.replace(overrides={"loss": largest_log_ratio})
    run = jaxrl.train(
        ppo, env=env, config=config, num_envs=3, steps=96, eval_every=24, eval_episodes=1
    )
    later = run.history[1:]  # The first rollout was played before there were any statistics.
    assert max(row["training/gap"] for row in later) < 1e-4
    assert all(row["training/approx_kl"] < 1e-6 for row in later)

    rows = jaxrl.loops.rollout(env, run.policy(), length=12)
    starts = np.append(True, (rows.terminated | rows.truncated)[:-1, 0])
    is_blank = [not np.any(x) for x in jax.tree.leaves(rows.memory)[0]]
    assert is_blank == starts.tolist()
    assert starts[1:].any()


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_no_gradient_crosses_an_episodes_start(ending):
    state = ppo.init(jax.random.key(0), SPEC, GRU)
    batch, never = random_batch(SPEC, 8), np.zeros(8, bool)
    batch = batch.replace(**{"terminated": never, "truncated": never} | {ending: np.arange(8) == 2})
    more = dict.fromkeys(["log_prob", "advantage", "target"], batch.reward) | {"next_inputs": None}
    rows = jax.tree.map(lambda x: x[None], ppo.Minibatch(**vars(batch) | more, inputs=None))
    later = np.arange(8)[None] == 7
    slopes = slopes_of_the_loss(state, rows.replace(active=later), batch.observation[None])
    assert np.flatnonzero(np.abs(slopes[0][0]).sum(axis=1)).tolist() == [3, 4, 5, 6, 7]
    assert not np.any(slopes[1])


@jax.jit
def slopes_of_the_loss(state, rows, inputs):
    def loss(inputs, memory):
        return ppo.loss(state.params, state, rows.replace(inputs=inputs, memory=memory))[0]

    return jax.grad(loss, (0, 1))(inputs, jnp.ones((1, 5)))


@pytest.mark.slow
def test_bc_clones_a_policy_that_remembers_and_acts_alike_in_an_actor_and_exported():
    class Recalling(jaxrl.Policy):
        def initial_memory(self):
            return jnp.zeros(3)

        def act(self, memory, key, timestep):
            memory += timestep.observation[:3]
            return memory, memory.argmax(), 0.0

    env = jaxrl.envs.make("jaxrl/Cue-v0", cues=3, delay=4)
    data = jaxrl.collect(env, Recalling(), episodes=30)
    config = TINY_BC.replace(memory="gru", memory_size=8, learning_rate=0.02)
    run = jaxrl.train(bc, data=data, env=env, config=config, steps=150, eval_episodes=30)
    assert run.latest[0]["evaluation/return_mean"] == 1

    act, exported = jaxrl.Actor(run.policy()), jaxrl.export(run.policy())
    for episode in (data[i] for i in range(4)):
        act.reset()
        memory = np.zeros((1, 9), np.uint32)
        for seen, wanted in zip(episode.observation, episode.action, strict=True):
            action, _, memory = exported.call(seen[None], 0, memory=memory, reward=np.float32([0]))
            assert act(seen) == action[0] == wanted


def test_the_cue_shows_once_and_the_question_comes_after_the_delay():
    env = jaxrl.envs.make("jaxrl/Cue-v0", delay=2)
    rows = jaxrl.loops.rollout(env, lambda _: 1, length=3, num_envs=20)
    cue = np.asarray(rows.observation[0, :, 1])
    assert 0 < cue.mean() < 1
    assert_close(rows.observation[1:, 0], np.float32([[0, 0, 0], [0, 0, 1]]))
    assert_close(rows.reward, np.float32([[0], [0], [1]]) * cue)
    assert rows.terminated[:, 0].tolist() == [False, False, True]


def test_cartpole_without_velocities_is_cartpole():
    whole, part, key = jaxrl.envs.CartPole(), jaxrl.envs.CartPoleNoVelocity(), jax.random.key(0)
    steps = [jax.jit(env.step)(key, jnp.float32([1, 2, 0.1, 4]), 1)[1] for env in (whole, part)]
    assert_close(steps[1], steps[0].replace(observation=steps[0].observation[np.array([0, 2])]))


class NoCell(nn.RNNCellBase):
    def initialize_carry(self, key, shape):
        return jnp.zeros((shape[0], 2))

    def __call__(self, carry, x):
        return x


def updated(algorithm, config, **changes):
    batch = random_batch(SPEC, 8).replace(log_prob=np.zeros(8), **changes)
    return jax.eval_shape(
        lambda: algorithm.update(algorithm.init(jax.random.key(0), SPEC, config), batch)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ppo.Config(memory="GRU"), "memory must be .*gru"),
        (lambda: ppo.Config(memory=True), 'memory must be "gru", "lstm" or a Flax cell'),
        (lambda: pqn.Config(memory=nn.GRUCell), "or a Flax cell"),
        (lambda: ppo.Config(actor=nn.GRUCell(2)), "take a cell as memory="),
        (lambda: pqn.Config(sequence_steps=8), "only with memory"),
        (lambda: GRU.replace(sequence_steps=3), "must divide rollout_steps = 8"),
        (lambda: bc.Config(memory="gru", context=3), "context must be 1"),
        (lambda: updated(ppo, GRU.replace(memory=NoCell())), "must return its new carry"),
        (lambda: updated(ppo, GRU), "batch.memory is missing"),
        (lambda: updated(pqn, TINY_CONFIGS["pqn"].replace(memory="gru")), "memory is missing"),
        (lambda: updated(ppo, GRU, memory=np.zeros((8, 4))), r"batch.memory has shape \(8, 4\)"),
        (
            lambda: updated(ppo, GRU.replace(sequence_steps=8), memory=np.zeros((8, 5))),
            "fewer than",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
