"""Learners are indifferent to the units of observations and of rewards."""

import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.algorithms import BUILT_IN, bc, cql, dqn, iql, pqn, rainbow, sac, td3
from jaxrl.algorithms.parts import Batch, Preprocessor
from jaxrl.algorithms.parts.return_size import ReturnSize
from jaxrl.envs import TimeLimit
from tests.datasets import lengths_for, random_episodes
from tests.helpers import (
    ONLY_DISCRETE,
    RAW,
    TINY,
    TINY_CONFIGS,
    assert_close,
    member,
    random_batch,
    vector_spec,
)

KEY = jax.random.key(0)
# What observations are multiplied by, what is then added, and what rewards are multiplied by.
PLAIN, OTHERS = (1, 0, 1), [(1000, 5000, 1000), (1000, 5000, 0.001), (1e-6, 0, 1)]
DISCRETE = vector_spec(3, 3)
CONTINUOUS = jaxrl.Spec(DISCRETE.observation, jaxrl.Box(-4, 4, (2,)))
ONLINE = [name for name, own in BUILT_IN.items() if hasattr(own, "buffer") and name != "logged_dqn"]
OFFLINE = [name for name, own in BUILT_IN.items() if hasattr(own, "sampler")]


def stepping_plainly(name, **changes):
    """Adam would hide a factor, and turn the rounding in gradients that cancel into steps."""
    return TINY_CONFIGS[name].replace(optimizer=optax.sgd, learning_rate=1e-3, **changes)


def converted(rows, scale, shift, pay):
    seen = {
        name: jax.tree.map(lambda x: np.float32(scale * np.float64(x) + shift), getattr(rows, name))
        for name in ("observation", "next_observation")
    }
    return seen | {"reward": np.float32(pay * rows.reward)}


def assert_same_change(first, one, other):
    """Both have moved, and by the same."""
    flat = [jax.flatten_util.ravel_pytree(x.params)[0] for x in (first, one, other)]
    change, others = flat[1] - flat[0], flat[2] - flat[0]
    assert np.linalg.norm(others - change) < 0.01 * np.linalg.norm(change)


def after_batches(algorithm, config, spec, units, *, unpaid=0):
    first = state = algorithm.init(KEY, spec, config)
    for seed in range(4):
        batch = random_batch(spec, 16, seed)
        batch = batch.replace(reward=batch.reward * (seed >= unpaid), log_prob=np.full(16, -2, "f"))
        if hasattr(algorithm, "Plan"):
            weights = np.eye(3, dtype=np.float32)[batch.action]
            batch = batch.replace(plan=algorithm.Plan(weights, np.zeros(16, bool)))
        state, metrics = jax.jit(algorithm.update)(state, batch.replace(**converted(batch, *units)))
    return first, state, metrics


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("name", sorted(ONLINE, key=lambda name: name != "dqn"))
def test_updates_are_the_same_in_any_units_even_after_rewards_of_0(name):
    arguments = BUILT_IN[name], stepping_plainly(name)
    arguments += (DISCRETE if name in ONLY_DISCRETE else CONTINUOUS,)
    for unpaid in (0, 2):
        first, plain, metrics = after_batches(*arguments, PLAIN, unpaid=unpaid)
        for units in OTHERS:
            _, other, others = after_batches(*arguments, units, unpaid=unpaid)
            assert_same_change(first, plain, other)
            for key in metrics.keys() & {"q_value", "priority", "loss"}:
                expected = metrics[key] * (units[2] if key == "q_value" else 1)
                np.testing.assert_allclose(others[key], expected, rtol=2e-3, err_msg=key)


@pytest.mark.parametrize("switch", RAW)
def test_with_either_switch_off_they_differ(switch):
    arguments = dqn, stepping_plainly("dqn", **{switch: False}), DISCRETE
    first, plain, _ = after_batches(*arguments, PLAIN)
    with pytest.raises(AssertionError):
        assert_same_change(first, plain, after_batches(*arguments, (10, 0, 10))[1])


def in_units(data, units):
    rows = data.transitions
    kept = {name: getattr(rows, name) for name in ("action", "terminated", "truncated")}
    return jaxrl.data.Episodes.from_arrays(**kept, **converted(rows, *units)).with_spec(data.spec)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.thorough] * (name not in ("iql", "logged_dqn", "bc")))
        for name in OFFLINE
    ],
)
def test_so_are_those_on_data(name):
    algorithm, spec = BUILT_IN[name], DISCRETE if name in ONLY_DISCRETE else CONTINUOUS
    config = stepping_plainly(name, **{"calibrate": True} if algorithm is cql else {})

    def learned(units):
        data = in_units(random_episodes(spec, lengths_for(name, [5, 1, 7, 3])), units)
        data = dict.fromkeys(algorithm.DATASETS, data) if hasattr(algorithm, "DATASETS") else data
        state, sampler = algorithm.prepare(first, data), algorithm.sampler(config, data)
        for step in range(4):
            state, _ = jax.jit(algorithm.update)(state, sampler.gather(sampler.draw(KEY, step)))
        return state

    first = algorithm.init(KEY, spec, config)
    for units in OTHERS:
        assert_same_change(first, learned(PLAIN), learned(units))


class Walk(jaxrl.Settings):
    """A walk towards a goal, which pays for nearness."""

    scale: float = 1.0
    shift: float = 0.0
    pay: float = 1.0

    @property
    def spec(self):
        line = jaxrl.Box(-np.inf, np.inf, (1,))
        return jaxrl.Spec({"achieved_goal": line, "desired_goal": line}, jaxrl.Box(-1, 1, (1,)))

    def compute_reward(self, achieved, desired):
        return -self.pay * jnp.abs(achieved - desired).sum() / self.scale

    def reset(self, key):
        places = jax.random.normal(key, (2, 1))
        return places, jaxrl.TimeStep(self.shown(places))

    def step(self, key, places, action):
        seen = self.shown(places := places.at[0].add(action))
        return places, jaxrl.TimeStep(seen, self.compute_reward(*seen.values()))

    def shown(self, places):
        achieved, desired = self.scale * places + self.shift
        return {"achieved_goal": achieved, "desired_goal": desired}


def walking(units, algorithm=sac, name="sac", changes=None, **options):
    options = {"steps": 40, "eval_episodes": 0, "progress": False, "adapt": False} | options
    options |= {} if "data" in options else {"warmup": 8}
    options |= {} if "state" in options else {"config": stepping_plainly(name, **changes or {})}
    return jaxrl.train(algorithm, env=TimeLimit(Walk(*map(float, units)), 5), **options)


def walks(units):
    env = TimeLimit(Walk(*map(float, units)), 5)
    return jaxrl.collect(env, jaxrl.random_policy(env), episodes=4)


def resumed(units, tmp_path):
    walking(units, steps=20, out=(out := tmp_path / str(units)))
    return walking(units, out=out)


def fine_tuned(units, _):
    trained = walking(units, iql, "iql", data=walks(units))
    return walking(units, iql, state=trained.state)


def from_a_clone(units, _):
    cloned = walking(units, bc, "bc", data=walks(units))
    return walking(units, state=cloned.state, config=stepping_plainly("sac", critic_warmup=0))


WAYS = {
    "resuming": resumed,
    "prefill and prior, with priorities": lambda units, _: walking(
        units, changes={"replay": "prioritized"}, prefill=walks(units), prior=walks(units)
    ),
    "hindsight": lambda units, _: walking(units, td3, "td3", {"hindsight": "future"}),
    "fine-tuning": fine_tuned,
    "a clone": from_a_clone,
}


@pytest.mark.slow
@pytest.mark.tiers(ci=2)
@pytest.mark.parametrize("way", WAYS)
def test_a_whole_run_comes_to_the_same_policy(way, tmp_path):
    plain, other = (WAYS[way](units, tmp_path) for units in (PLAIN, OTHERS[0]))
    chex.assert_trees_all_close(plain.state.params, other.state.params, rtol=0, atol=1e-4)
    units = [run.state.preprocessor.reward_unit for run in (plain, other)]
    np.testing.assert_allclose(units[1], 1000 * units[0], rtol=1e-4)

    places = np.float32([[0.5], [-1]])
    expected = jaxrl.Actor(plain.policy())(Walk().shown(places))
    found = jaxrl.Actor(other.policy())(Walk(*OTHERS[0]).shown(places))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
def test_an_export_has_the_statistics(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    _, state, _ = after_batches(sac, stepping_plainly("sac"), CONTINUOUS, OTHERS[0])
    plain = after_batches(sac, stepping_plainly("sac"), CONTINUOUS, PLAIN)[1]
    jaxrl.export(sac.policy(state), tmp_path / "policy.onnx")
    seen = np.float32([[0.5, -1, 40]])  # The last is clipped.
    session = runtime.InferenceSession(tmp_path / "policy.onnx")
    found = session.run(["action"], {"observation": 1000 * seen + 5000})[0]
    np.testing.assert_allclose(found[0], jaxrl.Actor(sac.policy(plain))(seen[0]), atol=1e-4)


def size_of(reward, terminated, discount):
    fields = {"reward": reward, "terminated": terminated, "discount": reward * 0 + discount}
    rows = Batch(observation=None, next_observation=None, **fields)
    return ReturnSize.unknown().toward(jax.tree.map(jnp.asarray, rows), 1).unit(1)


@pytest.mark.parametrize(("mean", "spread", "ending"), [(2, 0.1, 0), (0, 1, 0), (-1, 3, 0.005)])
def test_the_size_is_the_root_mean_square_of_returns_whose_steps_are_independent(
    mean, spread, ending
):
    rng = np.random.default_rng(0)
    reward, ends = rng.normal(mean, spread, (4000, 100)), rng.random((4000, 100)) < ending
    weights = np.cumprod(np.c_[np.ones(4000), 0.95 * ~ends[:, :-1]], axis=1)
    expected = np.sqrt(np.mean(np.sum(weights * reward, axis=1) ** 2))
    np.testing.assert_allclose(size_of(reward.ravel(), ends.ravel(), 0.95), expected, rtol=0.03)


def test_no_reward_one_huge_reward_and_no_end_all_leave_a_usable_unit():
    ends, huge = np.zeros(10_000, bool), np.r_[1e9, np.zeros(9999)]
    assert size_of(np.zeros(10_000), ends, 0.99) == 1
    assert 1e9 / size_of(huge, ~ends, 0.99) == pytest.approx(3)
    assert size_of(np.ones(10_000), ends, 1.0) == pytest.approx(1000)


def test_a_constant_entry_is_0_and_its_first_change_is_bounded():
    batch = random_batch(DISCRETE, 100)
    batch.observation[:, 0] = 5000.3
    inputs = Preprocessor.of(DISCRETE, TINY).observe(TINY, batch).observe(TINY, batch)
    assert inputs(np.float32([5001, 0, 0]))[0] == 0
    batch.observation[0, 0] = 5001
    assert inputs.observe(TINY, batch)(np.float32([5001, 0, 0]))[0] == 10


def test_until_an_update_has_seen_a_batch_values_pass_as_they_are():
    """So a user's own update, built from the losses, works without the statistics."""
    inputs = Preprocessor.of(DISCRETE, TINY)
    assert_close(inputs(np.float32([300, 0, -1])), np.float32([300, 0, -1]))
    assert inputs.rewards(TINY, 70.0) == 70


@pytest.mark.parametrize(
    "config",
    [
        rainbow.Config(min_value=0, max_value=5),
        sac.Config(learn_temperature=False),
        iql.Config(reward_shift=-1),
        cql.Config(reward_scale=10),
        td3.Config(reward_normalization="std"),
        pqn.Config(reward_divisor=10),
    ],
    ids=lambda config: type(config).__module__,
)
def test_a_setting_in_the_envs_unit_keeps_its_meaning(config):
    assert Preprocessor.of(CONTINUOUS, config).return_size is None
    assert Preprocessor.of(CONTINUOUS, type(config)()).return_size is not None


class Arms(jaxrl.Settings):
    spec = vector_spec(1, 2)

    def reset(self, key):
        return (), jaxrl.TimeStep(jnp.ones(1))

    def step(self, key, state, action):
        return (), jaxrl.TimeStep(jnp.ones(1), jnp.where(action, 1000.0, 150.0), terminated=True)


def own_loss(params, state, batch, dropout_key):
    value = dqn.q_values(state.replace(params=params), batch.observation)
    error = value[jnp.arange(len(value)), batch.action] - batch.reward
    loss = jnp.mean(error**2)
    return loss, {"loss": loss, "q_value": value.mean(), "priority": error}


@pytest.mark.slow
@pytest.mark.tiers(ci=1)
@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [(rainbow, {}), (dqn, {"overrides": {"loss": own_loss}})],
    ids=["rainbow", "a loss of one's own"],
)
def test_values_come_out_in_the_envs_unit(algorithm, changes):
    config = {"hidden": (16,), "batch_size": 16, "learning_rate": 0.02} | changes
    options = {"steps": 2000, "eval_episodes": 0, "progress": False}
    state = member(jaxrl.train(algorithm, env=Arms(), config=config, **options).state, 0)
    np.testing.assert_allclose(algorithm.q_values(state, np.ones(1)), [150, 1000], rtol=0.05)


@pytest.mark.parametrize("is_replayed", [False, True])
def test_running_statistics_are_those_of_all_rows_and_in_replay_mostly_of_recent_ones(is_replayed):
    inputs, batches = (
        Preprocessor.of(DISCRETE, TINY),
        [random_batch(DISCRETE, 8, i) for i in range(9)],
    )
    for batch in batches:
        inputs = inputs.observe(TINY, batch, is_replayed=is_replayed)
    weights = np.repeat([math.comb(i + 9, 9) if is_replayed else 1 for i in range(9)], 8)
    seen = np.concatenate([batch.observation for batch in batches])
    mean = np.average(seen, 0, weights)
    std = np.sqrt(np.average((seen - mean) ** 2, 0, weights))
    assert_close((inputs.normalizer.mean, inputs.normalizer.std), (mean, std))
