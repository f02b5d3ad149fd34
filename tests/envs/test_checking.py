import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import Box, Discrete, Spec, TimeStep
from jaxrl.envs import TimeLimit, check_env, make
from tests import probes

ONE = np.ones(1, np.float32)
CALLS = itertools.count()


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize(
    "env",
    [
        make("Pendulum-v1", max_episode_steps=5),
        make("jaxrl/Offloading-v0", vehicles=2, servers=3, server_capacity=(1, 2, 3)),
        TimeLimit(probes.Team(), 3),
        probes.Counter(Box([0, -np.inf], np.inf)),
    ],
    ids=["Pendulum", "Offloading", "Team", "unbounded actions"],
)
def test_a_sound_env_passes(env):
    check_env(env, steps=25)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda t, a: TimeStep(ONE if a else 0 * ONE), "env.step cannot be traced.*jnp.where"),
        (lambda t, a: TimeStep(ONE, next(CALLS)), "two values of TimeStep.reward"),
        (
            lambda t, a: TimeStep(ONE * t / 5),
            r"at step 7, gave 1.2\d* in observation, which is out",
        ),
        (lambda t, a: TimeStep(ONE, jnp.log(3.0 - t)), "at step 4, gave a reward that is not fin"),
        (lambda t, a: TimeStep(jnp.ones(2)), r"observation has shape \(2,\)"),
    ],
)
def test_a_fault_in_step_is_named(step, message):
    class Faulty(probes.OneState):
        def reset(self, key):
            return 0, TimeStep(ONE)

        def step(self, key, t, action):
            return t + 1, step(t, action)

    with pytest.raises((TypeError, ValueError), match=message):
        check_env(Faulty())


@pytest.mark.parametrize(
    ("spec", "shown", "message"),
    [
        (Spec(Discrete(2), Discrete(2)), TimeStep(2), "env.reset gave 2 in observation"),
        (Spec(Discrete(2), Discrete(2)), TimeStep(0, 1.0), "must leave reward at its default"),
        (Spec(Box(0, 255, (1,), np.uint8), Discrete(2)), TimeStep(ONE / 2), "must be an integer"),
        (
            Spec(Discrete(2), Discrete(2), masked=True),
            TimeStep(0, mask=np.zeros(2, bool)),
            "a mask that allows no action",
        ),
    ],
)
def test_a_fault_in_reset_is_named(spec, shown, message):
    class Faulty(probes.OneState):
        def reset(self, key):
            return (), shown

    Faulty.spec = spec
    with pytest.raises((TypeError, ValueError), match=message):
        check_env(Faulty())


def test_nan_in_the_state_is_named():
    class Faulty(probes.OneState):
        def reset(self, key):
            return {"speed": jnp.nan}, TimeStep(ONE)

    with pytest.raises(ValueError, match=r"env.reset gave NaN in state\['speed'\]"):
        check_env(Faulty())
