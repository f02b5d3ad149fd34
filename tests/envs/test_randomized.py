"""`randomize`, against envs that are made with the numbers that it drew."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxrl
from jaxrl.envs import make, randomize
from tests.helpers import assert_close, train

KEY = jax.random.key(0)
ENV = randomize(
    "Pendulum-v1",
    gravity=(5, 15),
    max_episode_steps=(2, 4),
    mass=lambda key: 1 + jax.random.bernoulli(key),
)


def test_the_draws_have_their_distributions_and_are_independent():
    (_, drawn), _ = jax.vmap(ENV.reset)(jax.random.split(KEY, 2000))
    assert stats.kstest(drawn["gravity"], stats.uniform(5, 10).cdf).pvalue > 0.001
    assert np.unique(drawn["max_episode_steps"]).tolist() == [2, 3, 4]
    assert np.unique(drawn["mass"]).tolist() == [1, 2]
    assert abs(np.corrcoef(drawn["gravity"], drawn["mass"])[0, 1]) < 0.1


def test_an_episode_is_that_of_an_env_with_its_numbers():
    state, _ = ENV.reset(KEY)
    inner, fixed = state[0], make("Pendulum-v1", **{k: x.item() for k, x in state[1].items()})
    for _ in range(4):
        state, shown = jax.jit(ENV.step)(KEY, state, np.ones(1))
        inner, expected = fixed.step(KEY, inner, np.ones(1))
        assert_close(shown, expected)


def test_a_saved_run_resumes_in_the_same_ranges_and_forks_into_others(tmp_path):
    def lasting(*steps):
        return randomize("CartPole-v1", max_episode_steps=steps)

    run = train(env=lasting(2, 4), steps=40, out=tmp_path)
    assert 2 < run.latest[0]["evaluation/return_mean"] < 4
    with pytest.raises(ValueError, match="other settings"):
        run.resume(env=lasting(5, 5), steps=80)
    fork = jaxrl.load(tmp_path, env=lasting(2, 4)).fork(env=lasting(5, 5), steps=80)
    assert fork.latest[0]["evaluation/return_mean"] == 5


@pytest.mark.parametrize(
    ("env", "numbers", "message"),
    [
        ("Pendulum-v1", {"gravty": (1, 2)}, "gravity"),
        ("Pendulum-v1", {"gravity": (2, 1)}, "gravity must be the least and the most"),
        ("Pendulum-v1", {"mass": (-1, 1)}, "mass must"),
        ("Pendulum-v1", {"max_episode_steps": (1.5, 3)}, "max_episode_steps must"),
        (make("Pendulum-v1", resets=2), {"mass": (1, 2)}, "computed already"),
    ],
    ids=range(5),
)
def test_what_cannot_be_drawn_is_refused(env, numbers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        randomize(env, **numbers)
