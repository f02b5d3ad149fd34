import functools

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.loops.policies import RandomPolicy
from tests import gym_probes, probes
from tests.datasets import assert_same
from tests.helpers import assert_identical

KEY = jax.random.key(3)


@pytest.mark.parametrize("backend", ["jax", "gymnasium"])
def test_it_runs_the_episodes_of_evaluate_however_many_run_at_once(backend):
    env = (
        "CartPole-v1"
        if backend == "jax"
        else functools.partial(jaxrl.envs.make, "CartPole-v1", backend)
    )
    policy = RandomPolicy(jaxrl.envs.make("CartPole-v1").spec)
    data = jaxrl.collect(env, policy, episodes=7, key=KEY, num_envs=3)
    result = jaxrl.evaluate(env, policy, episodes=7, key=KEY)
    assert data.lengths.tolist() == result.lengths.tolist()
    assert data.returns.tolist() == result.returns.tolist()
    assert data.terminated.sum() == 7
    assert data.spec.action == policy.spec.action
    np.testing.assert_allclose(data.transitions.log_prob, np.log(0.5))

    for steps in (data[:4].steps + 1, data[:5].steps):
        assert_same(jaxrl.collect(env, policy, steps=steps, key=KEY, num_envs=3), data[:5])


@pytest.mark.parametrize("length", [3, 32, 33])
def test_last_observations_and_the_policys_memory_stay_with_their_episode(length):
    env = probes.Counter(jaxrl.Box(0, 100, (1,)))
    data = jaxrl.collect(env, probes.StepCounting(), episodes=3, num_envs=2, max_steps=length)
    rows, steps = data.transitions, np.tile(np.arange(length), 3)
    assert data.lengths.tolist() == [length] * 3
    assert rows.observation[:, 1].tolist() == steps.tolist()
    assert_identical(rows.next_observation, rows.observation + np.int32([0, 1]))
    np.testing.assert_allclose(rows.action[:, 0], 1.01 * steps, rtol=1e-6)
    assert (rows.truncated == (steps == length - 1)).all()
    assert not data.undecided.any()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_gives_whole_episodes_in_each_autoreset_mode(mode):
    makers = [functools.partial(gym_probes.Nested, n, terminates=n == 2) for n in (2, 3)]
    env = gym_probes.SyncVectorEnv(makers, autoreset_mode=mode)
    data = jaxrl.collect(env, lambda seen: int(seen["place"][1]) % 3, episodes=3)
    assert data.lengths.tolist() == [2, 3, 2]
    assert data.action.tolist() == [0, 1, 0, 1, 2, 0, 1]
    assert data.transitions.next_observation["place"][:, 1].tolist() == [1, 2, 1, 2, 3, 1, 2]
    assert np.flatnonzero(data.terminated).tolist() == [1, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give episodes or steps"),
        ({"episodes": 1, "steps": 1}, "not both"),
        ({"steps": 0}, "steps must be"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxrl.collect("CartPole-v1", lambda _: 0, **options)
