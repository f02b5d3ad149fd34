"""PPO, TD3 and IQL on tasks whose answers are known."""

import gymnasium
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import iql, ppo, td3
from jaxrl.envs import TimeLimit
from jaxrl.loops.policies import RandomPolicy
from tests import probes
from tests.helpers import TINY_PPO, member, random_batch, vector_spec

QUIET = {"eval_episodes": 0, "progress": False}


class Aim(jaxrl.Settings):
    """One step, whose best action is 7."""

    spec = jaxrl.Spec(jaxrl.Box(0, 1, (1,)), jaxrl.Box(0, 10, (1,)))

    def reset(self, key):
        return (), jaxrl.TimeStep(np.ones(1, np.float32))

    def step(self, key, state, action):
        return (), jaxrl.TimeStep(np.ones(1, np.float32), -abs(action[0] - 7), True)


def aimed(run):
    return jaxrl.Actor(run.policy())(np.ones(1, np.float32)).item()


@pytest.mark.slow
def test_ppo_bootstraps_through_a_time_limit_and_not_through_an_ending():
    config = TINY_PPO.replace(discount=0.9, learning_rate=0.03, decay_updates=500)
    for terminates, expected in ((False, 10), (True, 1)):
        env = TimeLimit(probes.OneState(terminates), 5)
        run = jaxrl.train(ppo, env=env, config=config, steps=4000, num_envs=2, **QUIET)
        state = member(run.state, 0)
        value = ppo.advantages(
            state, random_batch(env.spec, 4).replace(observation=np.ones((4, 1)))
        )
        np.testing.assert_allclose(value[1] * state.preprocessor.reward_unit, expected, rtol=0.02)
        assert state.updates == 4000 / (2 * config.rollout_steps)


@pytest.mark.slow
def test_many_seeds_start_from_their_own_orthogonal_weights():
    keys, spec = jax.random.split(jax.random.key(0), 16), vector_spec(3, 2)
    states = jax.vmap(lambda key: ppo.init(key, spec, ppo.Config()))(keys)
    kernel = states.params["value"]["2"]["kernel"][5]
    np.testing.assert_allclose(kernel @ kernel.T, 2 * np.eye(64), atol=1e-5)
    np.testing.assert_allclose(
        kernel, ppo.init(keys[5], spec, ppo.Config()).params["value"]["2"]["kernel"], atol=1e-6
    )


@pytest.mark.thorough
def test_ppo_learns_between_any_bounds():
    config = TINY_PPO.replace(learning_rate=0.01, decay_updates=300, rollout_steps=32)
    run = jaxrl.train(ppo, env=Aim(), config=config, steps=9600, **QUIET)
    assert aimed(run) == pytest.approx(7, abs=0.2)


@pytest.mark.slow
def test_ppos_statistics_are_those_of_all_its_batches():
    spec, seen, sums = vector_spec(3, 2), [], []
    state = ppo.init(jax.random.key(0), spec, TINY_PPO.replace(discount=0.5))
    for seed in range(3):  # The first has no reward.
        batch = random_batch(spec, 12, seed).replace(log_prob=np.full(12, -0.7, np.float32))
        batch = batch.replace(observation=batch.observation * (seed + 1) + 10 * seed)
        batch = batch.replace(reward=batch.reward * seed / 1000)
        state, _ = jax.jit(ppo.update)(state, batch)
        seen.extend(batch.observation)
        totals = [0, 0, 0]
        for i, reward in enumerate(batch.reward):
            sums.append(0.5 * totals[i % 3] + reward)
            totals[i % 3] = 0 if batch.terminated[i] or batch.truncated[i] else sums[-1]
    np.testing.assert_allclose(state.preprocessor.normalizer.mean, np.mean(seen, axis=0), rtol=1e-5)
    np.testing.assert_allclose(state.preprocessor.normalizer.std, np.std(seen, axis=0), rtol=1e-5)
    np.testing.assert_allclose(
        state.preprocessor.reward_unit**2, np.mean(np.square(sums)), rtol=1e-5
    )
    for changes, message in [({"log_prob": None}, "log_prob is missing"), ({}, "has 11 rows")]:
        with pytest.raises(ValueError, match=message):
            ppo.update(state, member(batch, slice(11)).replace(**changes))


@pytest.mark.slow
def test_ppo_in_a_vector_env_learns_from_whole_fresh_rollouts_also_after_resuming(tmp_path):
    def train(steps):
        env = gymnasium.make_vec("CartPole-v1", 3)
        config = TINY_PPO.replace(learning_rate=0, normalize_observations=False)
        return jaxrl.train(ppo, env=env, config=config, steps=steps, out=tmp_path, **QUIET)

    run = train(3 * 42)
    assert run.state.updates.tolist() == [10]
    assert np.nanmax([row["training/approx_kl"] for row in run.history]) < 1e-6
    with pytest.raises(ValueError, match="update_every must be 1"):
        jaxrl.train(ppo, env="CartPole-v1", steps=9, update_every=4)
    assert train(3 * 45).state.updates.tolist() == [10]  # The unfinished rollout was given up.


@pytest.mark.thorough
def test_td3_clones_on_data_and_not_in_the_env():
    env = Aim()
    data = jaxrl.collect(env, lambda _: np.float32([2]), episodes=128)
    config = td3.Config(hidden=(32,), batch_size=128, learning_rate=0.003, buffer_size=2000)
    options = {"env": env, "steps": 1000, **QUIET}
    cloned = jaxrl.train(td3, data=data, config=config, **options)
    state = member(cloned.state, 0)
    batch = td3.sampler(config, data).sample(jax.random.key(0), 0)
    q = td3.critic_loss(
        state.params["q1"],
        state,
        batch.replace(action=0 * batch.action + aimed(cloned)),
        batch.reward,
    )[1]
    expected = 0.4 * ((aimed(cloned) - 2) / 5) ** 2 - np.sign(q[0])
    assert td3.actor_loss(state.params["actor"], state, batch) == pytest.approx(expected, abs=1e-4)
    run = jaxrl.train(
        td3, state=cloned.state, prefill=data, warmup=500, **options | {"steps": 1800}
    )
    assert aimed(run) == pytest.approx(7, abs=0.3)


@pytest.mark.thorough
def test_iql_finds_the_expectile_on_data_and_the_best_action_online():
    env = probes.Match(first=5)
    data = jaxrl.collect(env, RandomPolicy(env.spec), episodes=900)
    rates = {"learning_rate": 0.005, "actor_learning_rate": 0.005, "target_rate": 0.1}
    config = iql.Config(hidden=(32,), batch_size=300, buffer_size=2000, expectile=0.8, **rates)
    offline = jaxrl.train(iql, env=env, data=data, config=config, steps=600, **QUIET)
    # With a share p of rewards 1, and the rest −1, the expectile is (τp − (1 − τ)(1 − p)) / (…+…).
    p = np.mean(data.reward[data.observation == 6] == 1)
    up, down = 0.8 * p, 0.2 * (1 - p)
    state = member(offline.state, 0)
    value = iql._v(state, state.params["value"], np.int32(6))
    assert value == pytest.approx((up - down) / (up + down), abs=0.05)
    online = jaxrl.train(iql, env=env, state=offline.state, prefill=data, steps=600, **QUIET)
    assert online.state.updates.tolist() == [1200]
    assert jaxrl.evaluate(env, online.policy()).returns.min() == 1
