"""`scan`, and gradients through it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.algorithms import dqn, iql, ppo, sac
from jaxrl.envs import TimeLimit
from jaxrl.loops import Offline, Online
from tests import probes
from tests.datasets import random_episodes
from tests.helpers import (
    TINY,
    TINY_IQL,
    TINY_PPO,
    TINY_SAC,
    assert_close,
    assert_identical,
    start_loop,
)
from tests.probes import spy

KEY = jax.random.key(0)


def spying(**schedule):
    loop = Online(spy, TimeLimit(probes.Counter(), 3), **schedule)
    return loop, start_loop(loop, spy.Config(), algorithm=spy)


@pytest.mark.tiers(quick=1, ci=2)
@pytest.mark.parametrize(
    ("schedule", "before", "steps", "updates"),
    [
        ({"warmup": 3}, 0, 5, [0, 0, 1, 1, 1]),
        ({"update_every": 4, "num_updates": 2}, 3, 10, [2, 2, 2]),
        ({"update_every": 4}, 0, 10, [1, 1, 0]),
        ({"update_every": 4}, 1, 2, [0]),
        ({"update_every": 4}, 2, 8, [1, 1]),
        ({"update_every": 2, "num_envs": 3, "warmup": 7}, 0, 17, [0, 1, 1]),
    ],
    ids=str,
)
def test_it_ends_where_run_does_with_a_row_for_each_round(schedule, before, steps, updates):
    loop, carry = spying(**schedule)
    carry = loop.run(carry, before)[0]
    scanned, rows = loop.scan(carry, steps)
    ran, means = loop.run(carry, steps)
    assert_identical(scanned, ran)
    assert rows.keys() == means.keys()
    assert rows["updates"].tolist() == updates
    np.testing.assert_array_equal(np.isnan(rows["loss"]), np.equal(updates, 0))


def test_steps_must_be_a_python_int():
    loop, carry = spying()
    with pytest.raises(TypeError, match="steps must be a Python int"):
        jax.jit(loop.scan)(carry, 3)
    with pytest.raises(ValueError, match="steps"):
        loop.scan(carry, 0)


def offline(config):
    data = random_episodes(jaxrl.envs.make("Pendulum-v1").spec, [5, 1, 7, 2])
    loop = Offline(iql, data, config)
    return loop, loop.init(KEY, iql.init(KEY, data.spec, config))


@pytest.mark.slow
def test_offline_it_stacks_each_updates_metrics():
    loop, carry = offline(TINY_IQL)
    scanned, rows = loop.scan(carry, 3)
    for i in range(3):
        carry, metrics = loop.run(carry, 1)
        assert_close({name: row[i] for name, row in rows.items()}, metrics)
    assert_close(scanned.state, carry.state)


def assert_slope(outcome, x, step):
    """Both modes of differentiation against a central difference, of a smooth function."""
    forward = jax.jit(lambda x: jax.jvp(outcome, (x,), (1.0,)))
    expected = (forward(x + step)[0] - forward(x - step)[0]) / (2 * step)
    assert abs(expected) > 0.01
    np.testing.assert_allclose(forward(x)[1], expected, rtol=0.01)
    np.testing.assert_allclose(jax.jit(jax.grad(outcome))(x), forward(x)[1], rtol=1e-3)


SMOOTH = jaxrl.networks.MLP((8,), 2, jnp.tanh)


@pytest.mark.slow
@pytest.mark.tiers(ci=1)
@pytest.mark.parametrize("optimizer", [optax.sgd, optax.adam], ids=["sgd", "adam"])
def test_the_slope_in_the_learning_rate_passes_through_the_targets(optimizer):
    """Actions are random, so that no small change of the rate changes what is collected."""
    loop = Online(dqn, "CartPole-v1", warmup=6)
    config = TINY.replace(network=SMOOTH, optimizer=optimizer, double=False, loss="mse")
    config = config.replace(epsilon_end=1.0, target_period=2)

    def outcome(rate):
        carry, _ = loop.scan(start_loop(loop, config.replace(learning_rate=rate)), 30)
        return dqn.q_values(carry.state, jnp.ones(4) / 10).sum()

    assert_slope(outcome, 0.02, 2e-4)


@pytest.mark.thorough
def test_adam_has_a_slope_where_a_unit_is_dead_and_offline():
    loop, carry = offline(TINY_IQL.replace(optimizer=lambda rate: optax.adam(rate)))

    def outcome(rate):
        state = carry.state.replace(config=carry.state.config.replace(learning_rate=rate))
        return loop.scan(carry.replace(state=state), 6)[1]["value_loss"][-1]

    assert_slope(outcome, 0.003, 3e-5)


class Slide(jaxrl.Settings):
    """Its reward is smooth in the action and in its setting."""

    prize: float = 1.0
    spec = jaxrl.Spec(jaxrl.Box(-9, 9, (1,)), jaxrl.Box(-1, 1, (1,)))

    def reset(self, key):
        return jnp.ones(1), jaxrl.TimeStep(jnp.ones(1))

    def step(self, key, state, action):
        state = 0.9 * state + 0.1 * action
        return state, jaxrl.TimeStep(state, reward=self.prize * state[0])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("algorithm", "config", "metric"),
    [
        (ppo, TINY_PPO.replace(normalize_rewards=False, clip_range=9.0), "value_loss"),
        (sac, TINY_SAC.replace(n_step=2), "loss"),
    ],
    ids=["ppo", "sac"],
)
def test_the_slope_in_a_reward_passes_through_the_buffer(algorithm, config, metric):
    def outcome(prize):
        loop = Online(algorithm, Slide(prize))
        return loop.scan(start_loop(loop, config, algorithm=algorithm), 12)[1][metric][-1]

    assert_slope(outcome, 2.0, 0.01)


@pytest.mark.parametrize("prioritized", [False, True])
def test_replay_passes_gradients_on_and_keeps_integers_whole(prioritized):
    buffer, whole = jaxrl.data.ReplayBuffer(8, 2), np.int32([2**31 - 1, -(2**24) - 1])
    buffer = jaxrl.data.PrioritizedBuffer(buffer) if prioritized else buffer

    def through(x):
        rows = jaxrl.Transition(
            observation=x, next_observation=x, action=whole, reward=x, terminated=whole > 0
        )
        batch = buffer.gather(buffer.add(buffer.init(rows), rows), jnp.arange(2))
        return batch.reward @ batch.observation, batch.action

    slope, action = jax.jit(jax.grad(through, has_aux=True))(jnp.array([3.0, 4.0]))
    assert (slope.tolist(), action.tolist()) == ([6, 8], whole.tolist())
