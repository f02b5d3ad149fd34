"""What every algorithm must do. A new one joins by adding to CASES."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import jaxrl
from jaxrl.algorithms import BUILT_IN, bc, decision_transformer, dilo, dqn, logged_dqn, recoil, sac
from jaxrl.experiment import checkpoints
from tests import probes
from tests.datasets import random_episodes
from tests.helpers import (
    TINY,
    TINY_BC,
    TINY_DILO,
    TINY_DT,
    TINY_LOGGED,
    TINY_RECOIL,
    TINY_SAC,
    assert_close,
    assert_identical,
    member,
    on_host,
    start_loop,
    timeless,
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
    other_number: str = "discount"  # A float setting that may be 0.5 or 1.

    def state(self, seed=0, **changes):
        config = dataclasses.replace(self.config, **changes)
        return self.algorithm.init(jax.random.key(seed), self.env.spec, config)

    def batches(self, count):
        """Batches as the algorithm's own buffer gives them, stacked."""
        policy = self.algorithm.policy(self.state(), explore=True)
        rows = jaxrl.loops.rollout(self.env, policy, jax.random.key(1), length=20, num_envs=2)
        buffer = self.algorithm.buffer(self.config, self.env.spec)
        stored, _ = jax.lax.scan(
            lambda stored, step: (buffer.add(stored, step), None),
            buffer.init(member(rows, 0)),
            rows,
        )
        keys = jax.random.split(jax.random.key(2), count)
        return jax.vmap(lambda key: buffer.gather(stored, buffer.draw(stored, key)))(keys)

    def loop(self, **schedule):
        return jaxrl.loops.Online(self.algorithm, self.env, **schedule)

    def carry(self, loop, seed=0, **changes):
        return start_loop(loop, dataclasses.replace(self.config, **changes), seed, self.algorithm)


@dataclasses.dataclass
class OfflineCase(Case):
    other_number: str = "weight_decay"

    def __post_init__(self):
        self.data = random_episodes(self.env.spec, [5, 1, 7, 2])

    def state(self, seed=0, **changes):
        return self.algorithm.prepare(super().state(seed, **changes), self.data)

    def batches(self, count):
        sampler = self.algorithm.sampler(self.config, self.data)
        batches = [sampler.sample(jax.random.key(2), step) for step in range(count)]
        return jax.device_put(jax.tree.map(lambda *x: np.stack(x), *batches))

    def loop(self, **schedule):
        return jaxrl.loops.Offline(self.algorithm, self.data, self.config)

    def carry(self, loop, seed=0, **changes):
        return loop.init(jax.random.key(seed), super().state(seed, **changes))


@dataclasses.dataclass
class ImitationCase(OfflineCase):
    other_number: str = "inverse_temperature"

    def __post_init__(self):
        super().__post_init__()
        expert = random_episodes(self.env.spec, [4], seed=1)
        self.data = {"offline": jaxrl.data.mix(self.data, expert=expert), "expert": expert}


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
        jaxrl.envs.TimeLimit(probes.Team(), 3),
    ),
    "sac": Case(sac, TINY_SAC, jaxrl.envs.make("Pendulum-v1")),
    # Adam would turn the rounding noise in the key bias's gradient into steps.
    "decision_transformer": OfflineCase(
        decision_transformer, TINY_DT.replace(optimizer=optax.sgd), jaxrl.envs.make("Pendulum-v1")
    ),
    "bc": OfflineCase(
        bc, TINY_BC.replace(context=2, replacement=False), jaxrl.envs.make("CartPole-v1")
    ),
    # And the rounding noise in the gradient of what the advantages have in common.
    "logged_dqn": OfflineCase(
        logged_dqn,
        TINY_LOGGED.replace(n_step=2, bcq_threshold=0.3, reward_boost={1: 2}, optimizer=optax.sgd),
        jaxrl.envs.make("CartPole-v1"),
        "discount",
    ),
    # With weights in the thousands, rounding in sums that cancel would pass an absolute tolerance.
    "dilo": ImitationCase(dilo, TINY_DILO.replace(max_weight=2), jaxrl.envs.make("CartPole-v1")),
    "recoil": ImitationCase(
        recoil,
        TINY_RECOIL.replace(actor_dropout=0.1, value_layer_norm=True),
        jaxrl.envs.make("Pendulum-v1"),
    ),
}


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request):
    return request.param


def test_every_built_in_algorithm_has_a_case():
    assert {case.algorithm for case in CASES.values()} == set(BUILT_IN.values())


def test_init_is_repeatable_and_follows_the_seed(case):
    assert_identical(case.state(3), case.state(3))
    with pytest.raises(AssertionError):
        assert_identical(case.state(3).params, case.state(4).params)


def test_init_gives_strongly_typed_arrays_that_share_no_memory(case):
    rate = jnp.float32(0.01)
    leaves = jax.tree.leaves(case.state(learning_rate=rate, **{case.other_number: 1}))
    assert all(isinstance(leaf, jax.Array) and not jax.typeof(leaf).weak_type for leaf in leaves)
    addresses = [leaf.unsafe_buffer_pointer() for leaf in [rate, *leaves]]
    assert len(set(addresses)) == len(addresses)


def test_update_is_pure_and_keeps_shapes_and_dtypes(case):
    state, batch = case.state(), member(case.batches(1), 0)
    before = on_host((state, batch))
    new, metrics = case.algorithm.update(state, batch)

    assert_identical((state, batch), before)
    assert_identical(case.algorithm.update(state, batch), (new, metrics))
    assert jax.tree.structure(new) == jax.tree.structure(state)
    assert list(map(jax.typeof, jax.tree.leaves(new))) == list(
        map(jax.typeof, jax.tree.leaves(state))
    )
    with pytest.raises(AssertionError):
        assert_close(new.params, state.params)
    for name, value in metrics.items():
        assert value.shape == ((case.config.batch_size,) if name == "priority" else ())


def test_jit_scan_and_vmap_agree_with_a_plain_loop(case):
    update, batches = case.algorithm.update, case.batches(3)
    starts = [case.state(0), case.state(1, learning_rate=0.03, **{case.other_number: 0.5})]

    def plain_loop(update, state):
        history = []
        for i in range(3):
            state, metrics = update(state, member(batches, i))
            history.append(metrics)
        return state, jax.tree.map(lambda *x: jnp.stack(x), *history)

    def scanned(state):
        return jax.lax.scan(update, state, batches)

    expected = [plain_loop(update, state) for state in starts]
    assert_close(plain_loop(jax.jit(update), starts[0]), expected[0])
    assert_close(scanned(starts[0]), expected[0])
    swept = jax.vmap(scanned)(jax.tree.map(lambda *x: jnp.stack(x), *starts))
    assert_close([member(swept, 0), member(swept, 1)], expected)


def test_one_trace_serves_all_seeds_rates_and_a_reloaded_state(case, tmp_path):
    traces, batch = [], member(case.batches(1), 0)

    @jax.jit
    def update(state):
        traces.append(None)
        return case.algorithm.update(state, batch)[0]

    update(case.state(1, learning_rate=np.float64(0.5), **{case.other_number: 1}))
    state = update(update(update(case.state())))
    checkpoints.save(tmp_path / "saved", {"state": state})
    restored = checkpoints.restore(tmp_path / "saved", "state", jax.eval_shape(case.state))
    assert_identical(update(restored), update(state))
    assert len(traces) == 1


def test_a_resumed_run_equals_an_uninterrupted_one(case, tmp_path):
    def train(**options):
        source = {"data": case.data} if isinstance(case, OfflineCase) else {"env": case.env}
        options |= {"config": case.config, "eval_every": 20, "eval_episodes": 0, "progress": False}
        return jaxrl.train(case.algorithm, **source, **options)

    whole = train(steps=80)
    train(steps=60, out=tmp_path)
    for resumed in (train(steps=80, out=tmp_path), train(steps=20).resume(steps=80)):
        assert_identical(resumed.state, whole.state)
        np.testing.assert_equal(timeless(resumed.history), timeless(whole.history))


def test_the_exported_policy_acts_as_the_policy_does(case):
    policy, spec = case.algorithm.policy(case.state()), case.env.spec
    rows = jaxrl.loops.rollout(case.env, policy, jax.random.key(0), length=2, num_envs=3)
    exported = jax.export.deserialize(jaxrl.export(policy).serialize())
    others = {}
    if len(exported.out_avals) == 3:
        memory = np.zeros((3, exported.out_avals[2].shape[1]), np.uint32)
        others = {"memory": memory, "reward": np.zeros(3, np.float32)}
    for step in (member(rows, 0), member(rows, 1)):
        others |= {"mask": step.mask} if spec.masked else {}
        action, log_prob, *memory = exported.call(step.observation, 0, **others)
        assert_close((action, log_prob), (step.action, step.log_prob))
        others |= {"memory": memory[0], "reward": step.reward} if memory else {}


def test_the_loop_compiles_once_and_moves_nothing_to_or_from_the_host(case, compilations):
    case.loop().run(case.carry(case.loop()), 10)
    compilations.clear()
    loop = jax.device_put(dataclasses.replace(case, env=jax.tree.map(lambda x: x, case.env)).loop())
    carry = case.carry(case.loop(), seed=1, learning_rate=0.02)
    with jax.transfer_guard("disallow"):
        loop.run(loop.run(carry, 25)[0], 3)
    assert compilations == []
    assert "callback" not in jax.jit(lambda carry: loop.run(carry, 5)).lower(carry).as_text()


def test_the_loop_under_vmap_agrees_with_each_member_alone(case):
    loop = case.loop()

    def train(seed, rate):
        return loop.run(case.carry(loop, seed, learning_rate=rate), 12)

    swept = jax.vmap(train)(jnp.array([3, 4]), jnp.array([0.001, 0.01]))
    for i, (seed, rate) in enumerate([(3, 0.001), (4, 0.01)]):
        (carry, metrics), (alone, its_metrics) = member(swept, i), train(seed, rate)
        assert_close((carry.state, metrics), (alone.state, its_metrics))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_loop_lowers_for_accelerators(case, platform):
    loop = case.loop(num_envs=2, warmup=4)
    leaves, structure = jax.tree.flatten(jax.eval_shape(lambda: case.carry(loop)))

    def run(leaves, steps):
        return jax.tree.leaves(loop.run(jax.tree.unflatten(structure, leaves), steps))

    exported = jax.export.export(jax.jit(run), platforms=[platform])(leaves, 100)
    assert exported.platforms == (platform,)
    assert "stablehlo.dot_general" in exported.mlir_module()


def test_no_key_is_used_twice(case):
    loop = case.loop(warmup=2, num_updates=2)
    with jax.debug_key_reuse(True):
        jax.make_jaxpr(lambda: loop.run(case.carry(loop), 5))()


def test_the_policy_acts_in_the_spec_and_reports_its_own_log_probability(case):
    policy = case.algorithm.policy(case.state(), explore=True)
    _, shown = case.env.reset(jax.random.key(0))
    memory, spec = policy.initial_memory(), case.env.spec
    _, action, log_prob = policy.act(memory, jax.random.key(1), shown)
    assert action.shape == (*spec.agent_shape, *spec.action.shape)
    assert action.dtype == spec.action.dtype
    assert_close(log_prob, policy.distribution(memory, shown).log_prob(action))
