"""What every algorithm must do. A new one joins by adding to CASES."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn

import jaxrl
from jaxrl.algorithms import (
    BUILT_IN,
    bc,
    cql,
    decision_transformer,
    dilo,
    dqn,
    iql,
    logged_dqn,
    ppo,
    rebrac,
    recoil,
    sac,
    td3,
)
from tests import probes
from tests.datasets import random_episodes
from tests.helpers import (
    TINY,
    TINY_BC,
    TINY_CONFIGS,
    TINY_DILO,
    TINY_DT,
    TINY_IQL,
    TINY_LOGGED,
    TINY_PPO,
    TINY_RECOIL,
    TINY_SAC,
    TINY_TD3,
    assert_identical,
)


class WithDropout(nn.Module):
    @nn.compact
    def __call__(self, observation, train):
        x = jnp.tanh(nn.Dense(8)(observation["position"]))
        return nn.Dense(3)(nn.Dropout(0.5)(x, deterministic=not train))


@dataclasses.dataclass
class Case:
    algorithm: Any
    config: Any
    env: Any
    data: Any = None


def on_data(algorithm, config, id, lengths=(5, 1, 7, 2)):
    env = jaxrl.envs.make(id)
    data = random_episodes(env.spec, list(lengths))
    if hasattr(algorithm, "DATASETS"):
        expert = random_episodes(env.spec, [4], seed=1)
        data = {"offline": jaxrl.data.mix(data, expert=expert), "expert": expert}
    return Case(algorithm, config, env, data)


TEAM = jaxrl.envs.TimeLimit(probes.Team(), 3)
CASES = {
    "dqn": Case(dqn, TINY.replace(target_period=2), jaxrl.envs.make("CartPole-v1")),
    "dqn with every option": Case(
        dqn,
        TINY.replace(
            network=WithDropout(),
            optimizer=optax.adamw,
            loss="huber",
            double=False,
            max_grad_norm=1.0,
            decay_updates=100,
            target_unit="episodes",
            target_rate=0.5,
            epsilon_schedule="exponential",
            epsilon_hold=2,
            replay="prioritized",
            n_step=2,
        ),
        TEAM,
    ),
    "sac": Case(sac, TINY_SAC, jaxrl.envs.make("Pendulum-v1")),
    "td3": Case(td3, TINY_TD3, jaxrl.envs.make("Pendulum-v1")),
    "ppo": Case(ppo, TINY_PPO, TEAM),
    "recurrent mappo": Case(
        ppo,
        TINY_PPO.replace(
            memory="lstm",
            memory_size=4,
            global_critic=True,
            agent_weights="separate",
            optimizer=optax.sgd,
        ),
        jaxrl.envs.TimeLimit(probes.Leaving(), 3),
    ),
    **{
        name: Case(BUILT_IN[name], TINY_CONFIGS[name].replace(**changes), env)
        for name, changes, env in [
            ("pqn", {"memory": "gru", "memory_size": 4, "mixer": "vdn", "epsilon_hold": 2}, TEAM),
            ("qr_dqn", {"hindsight": "future"}, jaxrl.envs.make("jaxrl/BitFlipping-v0", bits=3)),
            # Adam would turn the rounding noise in gradients that cancel into steps.
            ("rainbow", {"optimizer": optax.sgd}, TEAM),
            ("discrete_sac", {}, TEAM),
            ("tqc", {"dropout": 0.1, "noise_correlation": 0.9}, jaxrl.envs.make("Pendulum-v1")),
            ("crossq", {"optimizer": optax.sgd}, jaxrl.envs.make("Pendulum-v1")),
            ("xqc", {"optimizer": optax.sgd}, jaxrl.envs.make("Pendulum-v1")),
        ]
    },
    "alphazero": Case(
        BUILT_IN["alphazero"], TINY_CONFIGS["alphazero"], jaxrl.envs.make("CartPole-v1")
    ),
    **{
        name: on_data(BUILT_IN[name], TINY_CONFIGS[name].replace(chunk_size=2), "Pendulum-v1")
        for name in ("flow_bc", "fql")
    },
    "iql": on_data(iql, TINY_IQL.replace(n_step=2), "Pendulum-v1"),
    "rebrac": on_data(
        rebrac, TINY_CONFIGS["rebrac"].replace(reward_normalization="std"), "Pendulum-v1"
    ),
    "cql": on_data(cql, TINY_CONFIGS["cql"].replace(calibrate=True, target_gap=1.0), "Pendulum-v1"),
    # Adam would turn the rounding noise in the key bias's gradient into steps.
    "decision_transformer": on_data(
        decision_transformer, TINY_DT.replace(optimizer=optax.sgd), "Pendulum-v1"
    ),
    "bc": on_data(bc, TINY_BC.replace(context=2, replacement=False), "CartPole-v1"),
    "recurrent bc": on_data(bc, TINY_BC.replace(memory="gru", memory_size=4), "Pendulum-v1"),
    # And the rounding noise in the gradient of what the advantages have in common.
    "logged_dqn": on_data(
        logged_dqn,
        TINY_LOGGED.replace(n_step=2, bcq_threshold=0.3, reward_boost={1: 2}, optimizer=optax.sgd),
        "CartPole-v1",
    ),
    "bandit": on_data(
        BUILT_IN["bandit"],
        TINY_CONFIGS["bandit"].replace(optimizer=optax.sgd),
        "CartPole-v1",
        [1] * 15,
    ),
    # With weights in the thousands, rounding in sums that cancel would pass an absolute tolerance.
    "dilo": on_data(dilo, TINY_DILO.replace(max_weight=2), "CartPole-v1"),
    "recoil": on_data(
        recoil, TINY_RECOIL.replace(actor_dropout=0.1, value_layer_norm=True), "Pendulum-v1"
    ),
}
# What is particular to an algorithm. The other checks take it through loops that its kin share.
OWN_CHECKS = "init", "update", "policy", "scanned"
LOOP_CHECKS = [name for name in jaxrl.testing.CHECKS if name not in OWN_CHECKS]
# Values with replay, an actor with replay, whole rollouts, and rows and windows of data.
ONE_OF_EACH_FAMILY = "dqn", "sac", "ppo", "iql", "bc"
# Further settings of an algorithm that has another case.
FURTHER = "dqn with every option", "recurrent mappo", "recurrent bc"


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request):
    return request.param


def test_every_built_in_algorithm_has_a_case_that_ci_runs():
    assert {CASES[name].algorithm for name in CASES.keys() - FURTHER} == set(BUILT_IN.values())


def thorough_unless(names):
    return [pytest.param(x, marks=[pytest.mark.thorough] * (x not in names)) for x in CASES]


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("name", thorough_unless(CASES.keys() - FURTHER))
def test_its_functions_keep_the_contract(name):
    # A search walks down its tree for as many steps as that is deep.
    checks = [x for x in OWN_CHECKS if (name, x) != ("alphazero", "scanned")]
    jaxrl.testing.check_algorithm(**vars(CASES[name]), checks=checks, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", thorough_unless(ONE_OF_EACH_FAMILY))
def test_its_loops_sweeps_resuming_and_export_do(name):
    # mctx gives one key to both branches of a vmapped `cond`, which JAX takes for a reuse.
    checks = [x for x in LOOP_CHECKS if (name, x) != ("alphazero", "keys")]
    jaxrl.testing.check_algorithm(**vars(CASES[name]), checks=checks, strict=True)


@pytest.mark.tiers(quick=1)
def test_init_follows_the_seed_and_gives_strongly_typed_arrays_that_share_no_memory(case):
    def init(seed, rate):
        config = case.config.replace(learning_rate=rate)
        return case.algorithm.init(jax.random.key(seed), case.env.spec, config)

    state, other = init(0, rate := jnp.float32(0.01)), init(1, 1)
    with pytest.raises(AssertionError):
        assert_identical(state.params, other.params)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, other)
    leaves = jax.tree.leaves(state)
    assert all(isinstance(leaf, jax.Array) and not jax.typeof(leaf).weak_type for leaf in leaves)
    addresses = [leaf.unsafe_buffer_pointer() for leaf in [rate, *leaves]]
    assert len(set(addresses)) == len(addresses)


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("name", ["dqn", "bc"])
def test_a_loop_compiles_once_and_moves_nothing_to_or_from_the_host(name, compilations):
    case = jaxrl.testing._Case(*vars(CASES[name]).values())
    case.loop().run(case.carry(case.loop()), 10)
    loop = jax.device_put(case.loop())
    carry = case.carry(case.loop(), 1, case.other_config)
    compilations.clear()
    with jax.transfer_guard("disallow"):
        loop.run(loop.run(carry, 25)[0], 3)
    assert compilations == []
