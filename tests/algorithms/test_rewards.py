"""The rewards and the returns that offline learners train on, against plain sums."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import BUILT_IN, cql, iql
from jaxrl.algorithms.parts.batches import canonical, td_target
from jaxrl.data import NStepBuffer
from tests.datasets import random_episodes
from tests.helpers import TINY_CONFIGS, TINY_IQL, assert_close

SPEC = jaxrl.envs.make("Pendulum-v1").spec
DATA = random_episodes(SPEC, [5, 1, 7, 3, 4])


def prepared(algorithm, config, data=DATA):
    return algorithm.prepare(algorithm.init(jax.random.key(0), SPEC, config), data)


@pytest.mark.tiers(quick=0, ci=2)
@pytest.mark.parametrize("name", ["cql", "iql", "rebrac", "td3"])
def test_scaling_by_a_setting_is_learning_from_data_that_was_scaled(name):
    algorithm, plain = BUILT_IN[name], TINY_CONFIGS[name].replace(n_step=3, batch_size=16)
    plain = plain.replace(reward_normalization="d4rl")
    if name == "cql":
        plain = plain.replace(calibrate=True)
    unit = (DATA.returns.max() - DATA.returns.min()) / 1000
    by_hand = DATA._with_rows(reward=np.float32(0.01 * DATA.reward / unit - 2))

    def losses(state, data):
        batch = algorithm.sampler(plain, data).sample(jax.random.key(0))
        return jax.jit(algorithm.update)(state, batch)[1]

    state = prepared(algorithm, plain.replace(reward_scale=0.01, reward_shift=-2))
    unscaled = prepared(
        algorithm, plain.replace(reward_normalization=None, normalize_rewards=False)
    )
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5),
        losses(state, DATA),
        losses(unscaled, by_hand),
    )


@pytest.mark.slow
def test_a_shift_counts_for_each_step_of_a_window_from_replay():
    config = TINY_IQL.replace(n_step=3, discount=0.5, reward_shift=-2, reward_normalization="std")
    buffer, steps = NStepBuffer(20, 20, 3, 0.5), DATA.transitions

    def windows(rows):
        each = [jax.tree.map(lambda x, i=i: x[i : i + 1], rows) for i in range(20)]
        stored = buffer.init(each[0])
        for row in each:
            stored = jax.jit(buffer.add)(stored, row)
        return buffer.gather(stored, np.arange(20))

    expected = windows(steps.replace(reward=steps.reward / DATA.reward.std() - 2)).reward
    state = prepared(iql, config)
    assert_close(td_target(state, canonical(state, windows(steps)), np.zeros(20)), expected)


@pytest.mark.parametrize(("rule", "alike"), [("d4rl", "episodes"), ("std", "steps")])
def test_rewards_with_no_spread_are_refused(rule, alike):
    flat = random_episodes(SPEC, [3, 3])._with_rows(reward=np.full(6, -0.1, np.float32))
    with pytest.raises(ValueError, match=f"would divide by 0, as all {alike} have the same"):
        prepared(iql, TINY_IQL.replace(reward_normalization=rule), flat)


def test_cal_qls_returns_go_on_after_a_time_limit_at_the_least_reward():
    sampler = cql.sampler(cql.Config(calibrate=True, discount=0.8), DATA)
    found, expected = sampler.gather(np.arange(sampler.size)), []
    assert 0 < DATA.terminated.sum() < len(DATA)
    for episode in DATA:
        beyond = [] if episode.terminated[-1] else [episode.reward.min()] * 200
        for t in range(episode.steps):
            earned = np.array([*episode.reward[t:], *beyond])
            weights = 0.8 ** np.arange(len(earned))
            expected.append((weights @ earned, weights.sum()))
    np.testing.assert_allclose(np.c_[found.return_to_go, found.steps_to_go], expected, rtol=1e-5)
