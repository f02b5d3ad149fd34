"""JaxMARL's envs, against their own `step`. `make test-gymnax` installs JaxMARL."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import ppo
from tests.helpers import TINY_PPO

jaxmarl = pytest.importorskip("jaxmarl")


@pytest.fixture(autouse=True)
def rank_promotion():
    with jax.numpy_rank_promotion("allow"):  # JaxMARL relies on it.
        yield


def test_unlike_agents_step_as_in_jaxmarl_and_a_time_limit_truncates():
    theirs = jaxmarl.make("MPE_simple_speaker_listener_v4", max_steps=2)
    ours, key = jaxrl.envs.from_jaxmarl(theirs), jax.random.key(0)
    (state, shown), (_, inner) = ours.reset(key), theirs.reset(key)
    assert shown.mask.tolist() == [[1, 1, 1, 0, 0], [1] * 5]
    for is_last in (False, False, True):
        state, shown = jax.jit(ours.step)(key, state, np.array([2, 4]))
        actions = {"speaker_0": jax.numpy.int32(2), "listener_0": jax.numpy.int32(4)}
        seen, inner, rewards, dones, _ = theirs.step_env(key, inner, actions)
        padded = [np.pad(seen["speaker_0"], (0, 8)), seen["listener_0"]]
        np.testing.assert_allclose(shown.observation, padded, atol=1e-6)
        np.testing.assert_allclose(shown.reward, [rewards[a] for a in theirs.agents], rtol=1e-5)
        assert shown.truncated == dones["__all__"] == shown.agent_truncated.all() == is_last
        assert not shown.terminated
    with pytest.raises(TypeError, match="from_jaxmarl"):
        jaxrl.train(ppo, env=theirs)


def test_mappo_trains_in_smax_with_its_masks_and_world_state(tmp_path):
    env = jaxrl.envs.from_jaxmarl("HeuristicEnemySMAX", num_allies=2, num_enemies=2)
    assert env.spec.masked
    config = TINY_PPO.replace(global_critic=True)
    jaxrl.train(ppo, env=env, config=config, steps=120, eval_episodes=0, out=tmp_path)
    run = jaxrl.load(tmp_path)
    assert run.state.global_preprocessor.normalizer.mean.any()
    assert not run.failed
    assert "training/episode_return_of_ally_1_mean" in run.latest[0]
