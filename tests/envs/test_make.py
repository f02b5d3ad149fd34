import gymnasium
import jax
import jax.numpy as jnp
import pytest

import jaxrl
from jaxrl import TimeStep
from jaxrl.envs import CartPole, TimeLimit, make
from tests import probes


def test_built_in_ids_give_jax_envs_and_all_others_gymnasiums():
    assert make("CartPole-v1") == make("CartPole-v1", "jax") == TimeLimit(CartPole(), 500)
    assert make("CartPole-v1", max_episode_steps=7, force=1) == TimeLimit(CartPole(force=1), 7)
    assert isinstance(make("CartPole-v1", "gymnasium"), gymnasium.Env)
    assert make("FrozenLake-v1", map_name="8x8").observation_space.n == 64


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["jaxrl/Nothing-v0"], {}, "must be one of 'Acrobot-v1'"),
        (["FrozenLake-v1", "jax"], {}, "must be one of 'Acrobot-v1'"),
        (["CartPole-v1", "torch"], {}, "backend must be one of"),
        (["Pendulum-v1"], {"g": 9.8}, "no setting 'g'; it has gravity"),
        (["Pendulum-v1"], {"gravity": "9.8"}, "gravity must be a number"),
        (["Pendulum-v1"], {"mass": 0}, "mass must be above 0"),
        (["Pendulum-v1"], {"max_episode_steps": 0}, "max_episode_steps must be at least 1"),
    ],
)
def test_bad_arguments_are_named(arguments, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(*arguments, **settings)


def test_the_shorter_of_two_time_limits_holds():
    for env in (
        TimeLimit(TimeLimit(probes.OneState(), 3), 9),
        TimeLimit(TimeLimit(probes.OneState(), 9), 3),
    ):
        assert jaxrl.evaluate(env, lambda _: 0, episodes=1).lengths == 3


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (((), jnp.ones(1), 1.0, False), r"env.step must return \(state, TimeStep\)"),
        (((), TimeStep(jnp.ones(2))), r"env.step's observation has shape \(2,\), expected \(1,\)"),
        (((), TimeStep({"x": jnp.ones(1)})), "env.step's observation is .*'x'"),
        (((), TimeStep(jnp.ones(1), jnp.ones(1))), r"env.step's reward has shape \(1,\)"),
        (((), TimeStep(jnp.ones(1), mask=jnp.ones(2))), "gives a mask, but spec.masked is False"),
        ((jnp.ones(3), TimeStep(jnp.ones(1))), "env.step's state is .* but env.reset's"),
    ],
)
@pytest.mark.parametrize("limited", [False, True])
def test_an_env_that_breaks_its_spec_is_refused_by_field(result, message, limited):
    class Broken(probes.OneState):
        def step(self, key, state, action):
            return result

    env = TimeLimit(Broken(), 5) if limited else Broken()
    with pytest.raises((ValueError, TypeError), match=message):
        jaxrl.loops.rollout(env, lambda _: 0, length=2, key=jax.random.key(0))


def test_what_is_not_a_functional_env_is_refused():
    class Plain:
        spec = probes.OneState.spec

    for env, message in [
        ("FrozenLake-v1", "Gymnasium's envs, .* work in train, evaluate"),
        (gymnasium.make("CartPole-v1"), "env must be a built-in id, or a functional env"),
        (CartPole, "env must be a built-in id, or a functional env"),
        (Plain(), "derive its class from jaxrl.Settings"),
    ]:
        with pytest.raises(TypeError, match=message):
            jaxrl.loops.Online(probes.spy, env)
