"""PPO's `cost_limit`, against a plain count and a task whose best policy is known."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import TimeStep
from jaxrl.algorithms import ppo
from jaxrl.algorithms.parts import constraints
from tests.helpers import TINY_PPO
from tests.probes import OneState, Paying


class Toll(jaxrl.Settings):
    """The second action earns `pay` and costs `toll`, so it is best taken as often as allowed."""

    pay: float = 1.0
    toll: float = 1.0

    spec = OneState.spec

    def reset(self, key):
        return (), TimeStep(jnp.ones(1))

    def step(self, key, state, action):
        return (), TimeStep(jnp.ones(1), self.pay * action, extras={"toll": self.toll * action})


def test_episodes_costs_are_counted_across_rollouts():
    rng, config = np.random.default_rng(0), TINY_PPO.replace(cost_limit=1)
    costs = rng.uniform(size=(30, 3)).astype(np.float32)
    ended = np.broadcast_to(np.arange(1, 31)[:, None] % 7 == 0, costs.shape)
    price, found = constraints.Price.fresh(), []
    for start in range(0, 28, 4):
        cost, last = (x[start : start + 4].ravel() for x in (costs, ended))
        rows = {
            "reward": np.ones(12),
            "terminated": last,
            "truncated": last,
            "extras": {"cost": cost},
        }
        batch = jaxrl.Transition(observation=None, next_observation=None, **rows)
        price, paid, metrics = constraints.charged(price, config, batch, 0.1)
        np.testing.assert_allclose(paid.reward, 1 - metrics["cost_price"] * cost, rtol=1e-5)
        found.append(metrics["episode_cost"])
    expected = costs[:28].reshape(4, 7, 3).sum(1).mean(1)
    np.testing.assert_allclose([x for x in found if not np.isnan(x)], expected, rtol=1e-5)


@pytest.mark.slow
def test_the_policy_spends_its_limit_in_any_units_and_ignores_one_that_it_cannot_reach():
    env = jaxrl.envs.TimeLimit(Toll(), 10)
    points = [(1, 1, 3), (1000, 0.01, 0.06), (1, 1, 20)]
    sweep = [dict(zip(("env.pay", "env.toll", "cost_limit"), x, strict=True)) for x in points]
    config = {"cost_key": "toll", "hidden": (8,), "epochs": 2}
    run = jaxrl.train(ppo, env=env, config=config, sweep=sweep, steps=200_000, eval_episodes=400)
    taken = [row["evaluation/return_mean"] / row["env/pay"] for row in run.latest]
    assert taken == pytest.approx([3, 6, 10], rel=0.1)
    greedy = run.select(cost_limit=3).policy(ignore_limit=True)
    assert jaxrl.evaluate(env, greedy, episodes=2).returns.tolist() == [0, 0]


@pytest.mark.slow
def test_a_gymnasium_envs_cost_is_read_from_its_info_and_may_not_be_absent():
    class Costly(gymnasium.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], {"cost": 2}

    def make():
        return Costly(gymnasium.make("CartPole-v1", max_episode_steps=3))

    options = {"steps": 24, "num_envs": 2, "eval_every": 24, "eval_episodes": 0, "adapt": False}
    config = TINY_PPO.replace(cost_limit=1)
    with pytest.warns(RuntimeWarning, match="its last episodes cost 6, which is over cost_limit"):
        run = jaxrl.train(ppo, env=make, config=config, tuned=False, **options)
    assert run.latest[0]["training/episode_cost_mean"] == 6
    with pytest.raises(ValueError, match=r"config has 'costs'.* did you mean 'cost'"):
        jaxrl.train(ppo, env=make, config=config.replace(cost_key="costs"), tuned=False, **options)


@pytest.mark.slow
def test_a_free_policy_can_go_on_under_a_limit():
    options = {
        "env": jaxrl.envs.TimeLimit(Toll(), 2),
        "steps": 8,
        "adapt": False,
        "eval_episodes": 0,
    }
    free = jaxrl.train(ppo, config=TINY_PPO, **options)
    limited = jaxrl.train(
        ppo, state=free.state, config={"cost_limit": 2, "cost_key": "toll"}, **options
    )
    assert (limited.state.updates.item(), limited.state.price.batches.item()) == (4, 2)


def test_a_jax_env_with_no_such_cost_is_refused_before_compiling(compilations):
    with pytest.raises(ValueError, match=r"config has 'cost', but the extras .* have no keys"):
        jaxrl.train(ppo, env=Paying(), config={"cost_limit": 1}, steps=10)
    assert compilations == []
