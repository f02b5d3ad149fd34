"""Each built-in env against gymnasium's."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.registry import BUILT_IN
from jaxrl.networks import MLP

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:gymnasium")

# Policies that reach each env's goal, walls or speed limits, where random actions rarely do.
SKILLED = {
    "CartPole-v1": lambda o: int(o[2] + 0.3 * o[3] + 0.02 > 0),
    "Acrobot-v1": lambda o: 2 * int(o[5] > 0),
    "MountainCar-v0": lambda o: 2 * int(o[1] >= 0),
    "MountainCarContinuous-v0": lambda o: np.float32([1.5 * np.sign(o[1])]),
    "Pendulum-v1": lambda o: np.float32([3 * np.sign(o[2])]),
}


@pytest.fixture(params=[id for id in BUILT_IN if not id.startswith("jaxrl/")])
def id(request):
    return request.param


def test_every_step_matches_gymnasium(id):
    """Both start each step from gymnasium's state, as chaos would amplify float32's rounding."""
    env, theirs = jaxrl.envs.make(id), gymnasium.make(id)
    step, key = jax.jit(env.step), jax.random.key(0)
    theirs.action_space.seed(0)
    endings = set()
    for episode in range(8):
        observation, _ = theirs.reset(seed=episode)
        state, done = env.reset(key)[0], False
        while not done:
            action = SKILLED[id](observation) if episode % 2 else theirs.action_space.sample()
            physical = np.array(theirs.unwrapped.state, np.float64)
            if id == "Pendulum-v1":
                physical[0] = (physical[0] + np.pi) % (2 * np.pi) - np.pi
            state, shown = step(key, (np.float32(physical), state[1]), action)
            observation, reward, terminated, truncated, _ = theirs.step(action)
            np.testing.assert_allclose(shown.observation, observation, rtol=1e-5, atol=1e-5)
            np.testing.assert_allclose(shown.reward, reward, rtol=1e-5, atol=1e-6)
            assert (shown.terminated, shown.truncated) == (terminated, truncated)
            done = terminated or truncated
        endings.add(terminated)
    assert (True in endings) == (id != "Pendulum-v1")


def test_a_free_running_episode_stays_with_gymnasiums(id):
    env, theirs = jaxrl.envs.make(id), gymnasium.make(id)
    step, key = jax.jit(env.step), jax.random.key(0)
    observation, _ = theirs.reset(seed=0)
    state = (np.float32(theirs.unwrapped.state), 0)
    for _ in range(40):
        action = SKILLED[id](observation)
        state, shown = step(key, state, action)
        observation = theirs.step(action)[0]
        np.testing.assert_allclose(shown.observation, observation, atol=1e-3)


@pytest.mark.parametrize("speeds", [(12.5, 0), (-12.5, 5), (0, 28), (3, -28)])
def test_acrobot_matches_at_its_speed_limits(speeds):
    theirs = gymnasium.make("Acrobot-v1").unwrapped
    theirs.reset(seed=0)
    theirs.state = np.array([3.0, -3.0, *speeds])
    state, _ = jaxrl.envs.Acrobot().step(None, jnp.float32(theirs.state), 2)
    theirs.step(2)
    np.testing.assert_allclose(state, theirs.state, atol=1e-3)


def test_spaces_and_time_limit_are_gymnasiums(id):
    env, theirs = jaxrl.envs.make(id), gymnasium.make(id)

    def convert(space):
        if isinstance(space, gymnasium.spaces.Discrete):
            return jaxrl.Discrete(space.n, space.start)
        return jaxrl.Box(space.low, space.high, space.shape, space.dtype)

    assert env.spec == jaxrl.Spec(convert(theirs.observation_space), convert(theirs.action_space))
    assert env.max_episode_steps == theirs.spec.max_episode_steps


def test_first_observations_are_distributed_as_gymnasiums(id):
    env, theirs = jaxrl.envs.make(id), gymnasium.make(id)
    ours = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), 8000))[1].observation
    theirs.reset(seed=0)
    expected = np.array([theirs.reset()[0] for _ in range(8000)])
    quantiles = np.linspace(0, 1, 11)
    gap = np.abs(np.quantile(ours, quantiles, axis=0) - np.quantile(expected, quantiles, axis=0))
    assert (gap <= 0.04 * np.ptp(expected, axis=0)).all()


def test_physics_can_be_swept():
    def fall(gravity):
        env = jaxrl.envs.make("Pendulum-v1", gravity=gravity)
        return env.step(None, (jnp.float32([1, 0]), 0), jnp.zeros(1))[1].observation

    for gravity, observation in zip(
        [2.0, 20.0], jax.vmap(fall)(jnp.array([2.0, 20.0])), strict=True
    ):
        theirs = gymnasium.make("Pendulum-v1", g=gravity).unwrapped
        theirs.state = np.array([1.0, 0.0])
        np.testing.assert_allclose(observation, theirs.step(np.zeros(1))[0], rtol=1e-5)


def test_a_policy_trained_by_stable_baselines3_on_gymnasium_solves_our_cartpole(public_data):
    with np.load(public_data / "policies" / "cartpole_dqn.npz") as file:
        params = {
            str(2 * i): {"kernel": file[f"{layer}_w"], "bias": file[f"{layer}_b"]}
            for i, layer in enumerate(["h0", "h1", "q"])
        }
    network = MLP((256, 256), 2)
    result = jaxrl.evaluate(
        "CartPole-v1", lambda o: network.apply({"params": params}, o[None]).argmax()
    )
    assert (result.returns == 500).all()
