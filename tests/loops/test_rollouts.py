import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.envs import TimeLimit
from jaxrl.loops import rollout
from tests import probes
from tests.helpers import assert_identical

KEY = jax.random.key(0)
COUNTER = TimeLimit(probes.Counter(jaxrl.Box(0, 9, (1,))), 3)


def balance(observation):
    return (observation[2] + 0.3 * observation[3] + 0.03 * observation[1] > 0).astype(int)


class TestRollout:
    def test_autoreset_keeps_the_true_last_observation(self):
        rows = rollout(COUNTER, probes.StepCounting(), length=7, key=KEY, num_envs=4)
        episode, step = np.moveaxis(rows.observation, -1, 0)
        assert (np.array([[0, 1, 2, 0, 1, 2, 0]]) == step.T).all()
        np.testing.assert_array_equal(rows.next_observation, np.stack([episode, step + 1], -1))
        np.testing.assert_array_equal(rows.truncated, step == 2)
        assert not rows.terminated.any()
        assert len(np.unique(episode)) == 3 * 4

    def test_memory_and_the_last_reward_start_afresh_each_episode(self):
        rows = rollout(COUNTER, probes.StepCounting(), length=5, key=KEY)
        np.testing.assert_allclose(rows.action.ravel(), [0, 1.01, 2.02, 0, 1.01])

    def test_masks_and_extras_line_up_with_their_step(self):
        class FirstLegal(jaxrl.Policy):
            def act(self, memory, key, timestep):
                return memory, timestep.mask.argmax(axis=-1), jnp.zeros(2)

        rows = rollout(probes.Team(), FirstLegal(), length=9, key=KEY, num_envs=4)
        assert rows.mask.shape == (9, 4, 2, 3)
        assert rows.extras["legal"].all()
        np.testing.assert_array_equal(rows.action, rows.mask.argmax(axis=-1))
        np.testing.assert_array_equal(rows.next_mask[:-1], rows.mask[1:])

    def test_a_function_becomes_a_policy(self):
        coin = jaxrl.Policy.from_function(lambda key, _: jax.random.bernoulli(key), stochastic=True)
        rows = rollout("CartPole-v1", coin, length=500, key=KEY, num_envs=4)
        assert abs(rows.action.mean() - 0.5) < 0.05
        assert np.isnan(rows.log_prob).all()
        assert (rollout("CartPole-v1", balance, length=3, key=KEY).log_prob == 0).all()

    @pytest.mark.parametrize(
        ("env", "policy", "message"),
        [
            ("Pendulum-v1", lambda _: 0.0, r"action has shape \(\), expected \(1,\)"),
            ("CartPole-v1", lambda _: 0.5, "action must be an integer"),
            ("CartPole-v1", {}, "policy must be a jaxrl.Policy"),
        ],
    )
    def test_a_bad_policy_is_refused(self, env, policy, message):
        with pytest.raises((ValueError, TypeError), match=message):
            rollout(env, policy, length=2, key=KEY)


class TestEvaluate:
    def test_short_episodes_are_not_favoured(self):
        result = jaxrl.evaluate(probes.ShortOrLong(), lambda _: 0, episodes=2000, num_envs=64)
        assert set(result.lengths.tolist()) == {1, 100}
        np.testing.assert_array_equal(result.returns, result.lengths)
        assert abs(result.returns.mean() - 50.5) < 3.5  # Three standard errors.

    def test_episodes_depend_on_the_key_and_not_on_how_many_run_at_once(self):
        def run(**options):
            return jaxrl.evaluate(probes.ShortOrLong(), jnp.argmax, episodes=20, **options)

        assert_identical(run(num_envs=7), run())
        assert (run(key=jax.random.key(1)).lengths != run().lengths).any()

    def test_an_endless_env_is_cut(self):
        result = jaxrl.evaluate(probes.Counter(), lambda _: 0, episodes=2, max_steps=4)
        assert result.returns.tolist() == [10, 10]
        assert not result.terminated.any()

    def test_it_can_be_vmapped_over_physics(self):
        def score(force):
            env = jaxrl.envs.make("CartPole-v1", force=force)
            return jaxrl.evaluate(env, balance, episodes=5).returns.mean()

        helpless, able = jax.jit(jax.vmap(score))(jnp.array([0.01, 10.0]))
        assert helpless < 100
        assert able == 500


class TestActor:
    def test_it_acts_in_a_gymnasium_loop(self):
        env, act = gymnasium.make("CartPole-v1"), jaxrl.Actor(balance)
        observation, _ = env.reset(seed=0)
        for _ in range(100):
            observation, _, terminated, _, _ = env.step(act(observation))
            assert not terminated

    def test_it_keeps_memory_until_reset(self):
        act, shown = jaxrl.Actor(probes.StepCounting()), np.zeros(2)
        actions = [act(shown), act(shown, reward=50)]
        act.reset()
        np.testing.assert_array_equal([*actions, act(shown)], [[0], [1.5], [0]])

    def test_each_call_has_a_fresh_key_from_the_seed(self):
        noise = jaxrl.Policy.from_function(lambda key, _: jax.random.normal(key), stochastic=True)
        first, again, other = (jaxrl.Actor(noise, key=jax.random.key(n)) for n in (0, 0, 1))
        draws = [first(0.0), first(0.0), other(0.0)]
        assert len(set(draws)) == 3
        assert again(0.0) == draws[0]
