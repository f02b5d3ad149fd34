"""Atari, pgx and Playground, each against the library's own env; and pools of resets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import dqn, ppo, tuned
from jaxrl.envs import CartPole, make, pool_resets
from jaxrl.loops import rollout
from tests.helpers import TINY_PPO

KEY = jax.random.key(0)
QUICK = {"steps": 8, "eval_every": 8, "eval_episodes": 1, "eval_max_steps": 2000, "progress": False}


def test_a_pool_has_so_many_starts_and_steps_as_its_env_does():
    env = pool_resets(CartPole(), 3)
    states, shown = jax.vmap(env.reset)(jax.random.split(KEY, 50))
    assert len(np.unique(shown.observation, axis=0)) == 3
    state = jax.tree.map(lambda x: x[0], states)
    after = (own.step(KEY, state, jnp.int32(1))[1].observation for own in (env, CartPole()))
    np.testing.assert_array_equal(*after)


def test_with_a_pool_the_loop_computes_no_reset():
    def resets_in(env):
        program = jax.make_jaxpr(lambda env: rollout(env, lambda _: 0, length=2))(env)
        return str(program).count("erf_inv")

    class Costly(CartPole):
        def reset(self, key):
            return super().reset(jax.random.key(jax.random.normal(key).astype(int)))

    assert resets_in(Costly()) > resets_in(pool_resets(Costly(), 2)) == 0


class TestAtari:
    @pytest.fixture(autouse=True)
    def emulator(self):
        pytest.importorskip("ale_py")

    @pytest.mark.slow
    def test_rewards_are_clipped_for_learning_and_reported_raw(self):
        data = jaxrl.collect("Atari/SpaceInvaders-v5", lambda _: 1, episodes=1)
        assert (data.observation.shape[1:], data.observation.dtype) == ((4, 84, 84), np.uint8)
        np.testing.assert_array_equal(data.observation[1:, :3], data.observation[:-1, 1:])
        assert set(data.reward) == {0, 1}
        # Standing still and firing, it plays the same game without the preprocessing.
        raw = jaxrl.evaluate("ALE/SpaceInvaders-v5", lambda _: 1, episodes=1).returns
        assert jaxrl.evaluate("Atari/SpaceInvaders-v5", lambda _: 1, episodes=1).returns == raw
        assert raw > 5 * data.returns
        cut = jaxrl.evaluate("Atari/SpaceInvaders-v5", lambda _: 1, episodes=1, max_steps=400)
        assert cut.returns >= 5 * data.reward[:400].sum() > 0

    def test_only_a_call_with_no_config_is_given_the_preprocessing(self):
        assert tuned(ppo, "ALE/Pong-v5").env == "Atari/Pong-v5"
        assert tuned(dqn, "Atari/Pong-v5").config.frame_stack == 4
        assert make("ALE/Pong-v5").observation_space.shape == (210, 160, 3)
        with pytest.raises(ValueError, match="there is no env 'Atari/Pnog-v5'"):
            make("Atari/Pnog-v5")

    @pytest.mark.slow
    def test_a_run_opens_and_plays_by_either_id(self, tmp_path):
        with pytest.warns(RuntimeWarning, match="before its first update"):
            run = jaxrl.train(ppo, env="ALE/Pong-v5", num_envs=1, out=tmp_path, **QUICK)
        assert set(run.state.params) == {"shared"}
        assert run.latest[0]["evaluation/return_mean"] < -15
        played = jaxrl.evaluate(
            "ALE/Pong-v5", jaxrl.load(tmp_path).policy(), episodes=1, max_steps=3
        )
        assert played.lengths == [3]


@pytest.mark.slow
def test_pgx_keeps_the_last_observation_and_reloads(tmp_path):
    game, env = pytest.importorskip("pgx").make("minatar-breakout"), make("pgx/minatar-breakout")
    (state, _), theirs, steps = env.reset(KEY), game.init(KEY), jax.jit(env.step)
    for key in jax.random.split(KEY, 30):
        (state, shown), theirs = steps(key, state, 0), jax.jit(game.step)(theirs, 0, key)
        np.testing.assert_array_equal(shown.observation, theirs.observation)
        assert (shown.reward, shown.terminated) == (theirs.rewards[0], theirs.terminated)
        if shown.terminated:
            break
    assert shown.terminated
    config = TINY_PPO.replace(convolutions=((2, 3, 1),), encoder_width=4, share_encoder=True)
    env = make("pgx/minatar-breakout", resets=4)
    jaxrl.train(ppo, env=env, config=config, tuned=False, adapt=False, out=tmp_path, **QUICK)
    assert jaxrl.load(tmp_path).resume(steps=16).steps == 16
    with pytest.raises(ValueError, match="has 3 players, and jaxrl takes one or two"):
        make("pgx/sparrow_mahjong")


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore")
@jax.numpy_rank_promotion("allow")  # MJX relies on it.
def test_playground_steps_as_its_own_task_does():
    registry = pytest.importorskip("mujoco_playground").registry
    task = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    env = make("playground/CartpoleBalance", resets=None, max_episode_steps=3)
    (state, _), theirs = jax.jit(env.reset)(KEY), jax.jit(task.reset)(jax.random.key_data(KEY))
    for step in range(3):
        state, shown = jax.jit(env.step)(KEY, state, jnp.ones(1))
        theirs = jax.jit(task.step)(theirs, jnp.ones(1))
        np.testing.assert_allclose(shown.observation, theirs.obs, atol=1e-6)
        assert (shown.reward, shown.truncated) == (pytest.approx(theirs.reward), step == 2)
    assert shown.extras.keys() == theirs.metrics.keys()
