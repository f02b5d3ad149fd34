"""The public parts, and the settings of optimising that every algorithm has."""

import jax
import numpy as np
import optax
import pytest

from jaxrl import Box, Discrete, Spec
from jaxrl.algorithms import BUILT_IN, parts
from tests.datasets import tiny_case
from tests.helpers import random_batch, vector_spec


def test_inputs_are_one_hot_or_standardised_and_have_one_batch_axis():
    spec = Spec({"cell": Discrete(3, start=5), "x": Box(-9, 9, (2,))}, Discrete(2))
    normalizer = parts.Normalizer.neutral(spec)
    normalizer = normalizer.replace(std={"cell": 1, "x": np.float32([2, 4])})
    one = parts.inputs(spec, {"cell": 6, "x": np.float32([1, 1])}, normalizer)
    np.testing.assert_equal(jax.device_get(one), {"cell": [[0, 1, 0]], "x": [[0.5, 0.25]]})
    assert jax.tree.map(np.shape, parts.blank_inputs(spec)) == {"cell": (1, 3), "x": (1, 2)}


def test_epsilon_greedy_keeps_to_the_legal_actions():
    spec = Spec(Discrete(2), Discrete(3, start=-1))
    found = parts.epsilon_greedy(spec, np.float32([9, 1, 2]), 0.5, np.array([False, True, True]))
    assert (found.probs.tolist(), found.start) == ([0, 0.25, 0.75], -1)
    with pytest.raises(ValueError, match=r"values has shape \(2,\), but there are 3 actions"):
        parts.epsilon_greedy(spec, np.zeros(2), 0.5)


def test_lambda_returns_are_those_of_a_plain_loop():
    steps, envs = 7, 3
    batch = random_batch(vector_spec(1, 2), steps * envs)
    next_value = np.random.default_rng(1).normal(size=steps * envs).astype(np.float32)
    assert (batch.truncated & ~batch.terminated).any()
    expected = np.zeros(steps * envs)
    for row in reversed(range(steps * envs)):
        later = next_value[row]
        if row + envs < steps * envs and not batch.truncated[row]:
            later = 0.2 * later + 0.8 * expected[row + envs]
        expected[row] = batch.reward[row] + (0 if batch.terminated[row] else 0.9 * later)

    def returns(next_value, steps=steps):
        return parts.lambda_returns(batch, next_value, discount=0.9, lambda_=0.8, steps=steps)

    np.testing.assert_allclose(jax.jit(returns)(next_value), expected, rtol=1e-5, atol=1e-6)
    with pytest.raises(ValueError, match=r"next_value has shape \(21, 1\), for 21 rows"):
        returns(next_value[:, None])
    with pytest.raises(ValueError, match="steps = 4 of each env"):
        returns(next_value, steps=4)


def test_a_gradient_step_clips_by_the_global_norm_and_shrinks_apart_from_it():
    params, grads = np.float32([10, 20]), np.float32([3, 4])
    sgd = optax.sgd(0.5)
    after, _ = parts.gradient_step(
        params, grads, sgd, sgd.init(params), max_grad_norm=1, shrink=0.1
    )
    np.testing.assert_allclose(after, [9 - 0.3, 18 - 0.4], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.tiers(ci=2)
@pytest.mark.parametrize("name", ["dilo", "iql", "logged_dqn", "recoil", "sac", "td3"])
def test_each_optimiser_takes_a_clipped_step_at_its_decayed_rate(name):
    """An actor with a rate of its own has a decay of its own too. Halfway, a cosine is a line."""
    algorithm = BUILT_IN[name]
    config, spec, batch = tiny_case(
        name,
        optimizer=optax.sgd,
        learning_rate=100,
        max_grad_norm=1e-3,
        decay_updates=10,
        decay_to=0.2,
    )
    has_two = hasattr(config, "actor_learning_rate")
    config = config.replace(actor_learning_rate=100, actor_decay_updates=10) if has_two else config

    @jax.jit
    def distances(key):
        state = algorithm.init(key, spec, config).replace(updates=np.int32(5))
        moved = optax.tree.sub(algorithm.update(state, batch)[0].params, state.params)
        return {entry: optax.tree.norm(step) for entry, step in moved.items()}

    for entry, distance in distances(jax.random.key(0)).items():
        assert distance == pytest.approx(0.036 if has_two and entry == "actor" else 0.06, rel=1e-3)
