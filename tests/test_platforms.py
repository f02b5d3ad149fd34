"""What an accelerator gets in place of a CPU's forms and defaults, tried on a CPU."""

import jax
import pytest

import jaxrl
from jaxrl._helpers import platforms
from jaxrl.algorithms import BUILT_IN, dqn, ppo, sac
from jaxrl.algorithms.tuning import by_the_rules, rules
from tests.helpers import ONLY_DISCRETE, TINY_CONFIGS, assert_close, random_batch


@pytest.mark.tiers(quick=1, ci=3)
@pytest.mark.parametrize("name", ["sac", "td3", "iql", "tqc", "rebrac", "discrete_sac"])
def test_critics_in_the_same_products_make_the_same_update(name, monkeypatch):
    algorithm = BUILT_IN[name]
    spec = jaxrl.envs.make("CartPole-v1" if name in ONLY_DISCRETE else "Pendulum-v1").spec
    state, batch = (
        algorithm.init(jax.random.key(0), spec, TINY_CONFIGS[name]),
        random_batch(spec, 4),
    )

    def updated():
        jax.clear_caches()
        traced = jax.jit(algorithm.update).trace(state, batch)
        return traced.lower().compile()(state, batch), str(traced.jaxpr).count("dot_general")

    apart, many = updated()
    monkeypatch.setattr(platforms, "has_accelerator", lambda: True)
    together, few = updated()
    jax.clear_caches()
    assert few < many
    assert_close(together, apart)


def chosen(algorithm, steps, is_compiled=True):
    """The settings on a CPU, and on an accelerator."""
    task = rules.Task(steps, 200, is_compiled)
    return [by_the_rules(algorithm.Config, task._replace(is_accelerated=x)) for x in (False, True)]


@pytest.mark.parametrize("algorithm", [dqn, sac])
def test_with_replay_an_accelerator_takes_more_envs_and_larger_batches(algorithm):
    cpu, gpu = chosen(algorithm, 10**7)
    assert gpu.loop["num_envs"] >= 4 * cpu.loop["num_envs"]
    assert gpu.config.batch_size >= 4 * cpu.config.batch_size
    assert gpu.loop.get("num_updates", 1) == gpu.loop.get("update_every", 1) == 1


def test_ppo_takes_many_envs_there_unless_they_are_gymnasiums_or_the_budget_is_small():
    assert [x.loop["num_envs"] for x in chosen(ppo, 10**8)] == [64, 2048]
    assert [x.loop["num_envs"] for x in chosen(ppo, 10**8, is_compiled=False)] == [8, 8]
    small = chosen(ppo, 10**4)[1]
    assert small.loop["num_envs"] * small.config.rollout_steps < 10**4 / 8
