"""Decision Transformer and behaviour cloning, beyond what the parity tests cover."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import jaxrl
from jaxrl import Box, Discrete, Spec, TimeStep
from jaxrl._helpers import draws
from jaxrl.algorithms import bc
from jaxrl.algorithms import decision_transformer as dt
from jaxrl.loops.policies import RandomPolicy
from jaxrl.networks.dropout import Dropout
from tests import probes
from tests.datasets import counter, random_episodes
from tests.helpers import TINY_BC, TINY_DT, assert_close, assert_identical, member, vector_spec

KEY = jax.random.key(0)
SPEC = Spec(Box(-np.inf, np.inf, (4,)), Box([0, -3], [10, -1]))
LONG = TINY_DT.replace(context=20, layers=2, heads=2, predict_state=True, predict_return=True)
predict, update = jax.jit(dt.predict), jax.jit(dt.update)


def start(config, data, algorithm=dt):
    state = algorithm.prepare(algorithm.init(KEY, data.spec, config), data)
    return state, algorithm.sampler(config, data)


@pytest.fixture(scope="module")
def long():
    """A state, and windows with 1, 7, 20 and 20 real steps."""
    state, sampler = start(LONG, random_episodes(SPEC, [1, 7, 30]))
    return state, sampler.gather(np.array([0, 1, 8, 12]))


def changed(batch, steps, value):
    """Puts a value in every float of some steps."""

    def change(x):
        return np.where(steps.reshape(*steps.shape, *[1] * (x.ndim - 2)), np.float32(value), x)

    return jax.tree.map(lambda x: change(x) if x.dtype == np.float32 else x, batch)


@pytest.mark.slow
def test_padding_gives_no_nan_and_never_leaks(long):
    state, batch = long
    assert batch.valid.sum(axis=1).tolist() == [1, 7, 20, 20]
    after, metrics = update(state, batch)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((after.params, metrics)))
    assert_identical(update(state, changed(batch, ~batch.valid, np.nan)), (after, metrics))

    unpadded = predict(state, jax.tree.map(lambda x: x[1:2, -7:], batch))
    assert_close(member(predict(state, batch), np.s_[1:2, -7:]), unpadded)


@pytest.mark.slow
def test_no_prediction_sees_the_future_or_its_own_action(long):
    state, batch = long
    future, now = np.tile(np.arange(20) > 15, (4, 1)), np.tile(np.arange(20) == 15, (4, 1))
    other = changed(batch, future, 7).replace(action=changed(batch, future | now, 7).action)
    before, after = predict(state, batch).action, predict(state, other).action
    assert_identical(before[:, :16], after[:, :16])
    assert (before[1:, 16:] != after[1:, 16:]).all()


@pytest.mark.slow
def test_an_update_in_parts_is_the_plain_gradient_step_with_the_same_dropout(monkeypatch):
    config = TINY_DT.replace(optimizer=optax.sgd, learning_rate=1, warmup_updates=0, weight_decay=0)
    state, sampler = start(config.replace(max_grad_norm=None), random_episodes(SPEC, [2, 9]))
    batch, key = sampler.gather(np.array([1, 0, 4, 9])), draws.fold_in(state.key, 0)
    grads, expected = jax.jit(jax.grad(dt.loss, has_aux=True))(state.params, state, batch, key)

    monkeypatch.setattr(dt, "_PART_ENTRIES", 1)
    in_parts = jax.jit(lambda state: dt.update(state, batch))
    assert "stablehlo.while" in in_parts.lower(state).as_text()
    after, metrics = in_parts(state)
    assert_close(
        (after.params, metrics["loss"]), (optax.tree.sub(state.params, grads), expected["loss"])
    )
    assert metrics["loss"] != jax.jit(dt.loss)(state.params, state, batch)[0]


def test_dropout_has_its_rate_and_independent_masks():
    noise = Dropout(jax.random.bits(KEY, (64,)), 0.1)
    first, second = (np.array(noise.at(site)(jnp.ones((64, 60, 128)))) for site in (0, 1))
    assert np.unique(first).tolist() == pytest.approx([0, 1 / 0.9])
    a, b = first == 0, second == 0
    assert abs(a.mean() - 0.1) < 2e-3
    for x, y in [(a, b), (a[1:], a[:-1]), (a[:, 1:], a[:, :-1]), (a[..., 1:], a[..., :-1])]:
        assert abs((x & y).mean() - 0.01) < 6e-4  # Four standard deviations.
    assert_identical(noise.at(0)(jnp.ones((64, 2, 128)), np.array([1, 4])), first[:, [1, 4]])


def test_a_loss_of_the_users(long):
    def absolute(predicted, target):
        return jnp.abs(predicted.action - target.action).sum(axis=-1)

    state, batch = long
    own = state.replace(config=state.config.replace(loss=absolute))
    unit = (batch.action - np.float32([5, -2])) / np.float32([5, 1])
    expected = np.abs(np.array(predict(state, batch).action) - unit)[batch.valid].sum(axis=1).mean()
    assert_close(jax.jit(dt.loss)(own.params, own, batch)[0], expected)
    own = state.replace(config=state.config.replace(loss=lambda *p: absolute(*p).mean()))
    with pytest.raises(ValueError, match="one value per window and step"):
        update(own, batch)


def test_prepare_takes_statistics_before_the_top_cut_and_leaves_a_constant_column_tame():
    seen = np.float32([1 + 1e-4 * (-1) ** np.arange(10), np.full(10, 3)]).T
    data = counter(observation=seen, next_observation=None, reward=-np.arange(10))
    state, sampler = start(TINY_DT.replace(top_fraction=0.1), data)
    np.testing.assert_allclose(
        state.preprocessor.normalizer.std, [seen[:, 0].std(dtype=float), 1], 1e-6
    )
    assert (state.return_scale, state.best_return, sampler.size) == (30, -3, 1)


def test_the_rate_warms_up_and_decays():
    config = TINY_BC.replace(learning_rate=1, warmup_updates=2, decay_updates=4, decay_to=0.2)
    state, sampler = start(config, counter(), bc)
    batch = sampler.sample(KEY)
    _, metrics = jax.lax.scan(lambda state, _: bc.update(state, batch), state, length=6)
    np.testing.assert_allclose(metrics["learning_rate"], [0.5, 0.8, 0.6, 0.4, 0.2, 0.2], 1e-6)


class Pixels(nn.Module):
    """An encoder that shows what it was given."""

    @nn.compact
    def __call__(self, observation):
        assert observation["image"].dtype == np.uint8
        return nn.Dense(4)(observation["image"][:, 0, 0] / 255)


@pytest.mark.slow
@pytest.mark.tiers(ci=1)
@pytest.mark.parametrize(
    ("algorithm", "config"), [(dt, TINY_DT), (bc, TINY_BC.replace(context=3, encoder=Pixels()))]
)
def test_acting_on_images_with_masks_agrees_with_training(algorithm, config):
    spaces = {"image": Box(0, 255, (36, 36, 1), np.uint8), "gear": Discrete(3, start=1)}
    data = random_episodes(Spec(spaces, Discrete(5, start=-1), masked=True), [2])
    state, sampler = start(config.replace(anchor="end"), data, algorithm)
    assert "encoder" in state.params
    policy = algorithm.policy(state, explore=True)

    @jax.jit
    def losses(policy, rows, windows):
        """Of the first action. The reference's tests follow longer episodes."""
        shown = TimeStep(rows.observation, mask=rows.mask)
        distribution = policy.distribution(policy.initial_memory(), shown)
        return distribution, algorithm.loss(state.params, state, windows)[0]

    rows = member(data.transitions, 0)
    distribution, loss = losses(policy, rows, sampler.gather(np.array([0])))
    assert_close(-distribution.log_prob(rows.action), loss)
    assert not rows.mask.all()
    assert_identical(distribution.log_prob(np.arange(-1, 4)[~rows.mask][0]), np.float32(-np.inf))


def test_an_action_against_its_mask_has_a_finite_loss():
    data = counter(action=np.zeros(10, int), mask=[[False, True]] * 10)
    state, sampler = start(TINY_BC, data, bc)
    assert jax.jit(bc.loss)(state.params, state, sampler.sample(KEY))[0] < 5


def test_an_actor_insists_on_the_rewards(long):
    act, seen = jaxrl.Actor(dt.policy(long[0])), np.zeros(4, np.float32)
    first = act(seen)
    with pytest.raises(TypeError, match="reward is needed"):
        act(seen)
    assert (act(seen, 1) != first).all()
    act.reset()
    assert_identical(act(seen), first)


class Dial(jaxrl.Settings):
    """Three steps, each of which earns its action, from 0 to 10."""

    spec = Spec(Discrete(4), Box(0, 10, (1,)))

    def reset(self, key):
        return 0, TimeStep(0)

    def step(self, key, state, action):
        return state + 1, TimeStep(state + 1, action[0], state == 2)


@pytest.mark.thorough
def test_it_earns_what_it_is_asked_to_where_cloning_earns_the_mean():
    data = jaxrl.collect(Dial(), RandomPolicy(Dial.spec), episodes=2000, num_envs=2000)
    options = {"data": data, "env": Dial(), "steps": 600, "eval_every": 600, "progress": False}
    config = TINY_DT.replace(width=16, batch_size=64, learning_rate=1e-2, dropout=0)
    (row,) = jaxrl.train(dt, config=config, target_returns=[6, 15, 24], **options).latest
    for target in (6, 15, 24):
        assert row[f"evaluation/target_{target}_return_mean"] == pytest.approx(target, abs=1)

    config = TINY_BC.replace(batch_size=64, learning_rate=1e-2, dropout=0)
    for fraction in (1, 0.1):
        run = jaxrl.train(bc, config=config.replace(top_fraction=fraction), **options)
        expected = data.top(fraction).returns.mean()
        assert run.latest[0]["evaluation/return_mean"] == pytest.approx(expected, abs=1.5)


@pytest.mark.slow
def test_cloning_keeps_a_discrete_start():
    env = probes.Match(5)
    data = jaxrl.collect(env, lambda shown: shown, episodes=30)
    config = TINY_BC.replace(learning_rate=0.03, dropout=0)
    run = jaxrl.train(bc, data=data, config=config, steps=200, progress=False)
    assert (jaxrl.evaluate(env, run.policy(), episodes=20).returns == 1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dt.Config(width=10, heads=3), "width must be a multiple of heads"),
        (lambda: dt.Config(dropout=1), "dropout must be at most"),
        (lambda: dt.Config(return_scale=0), "return_scale must be above 0"),
        (lambda: bc.Config(top_fraction=10), "top_fraction must be at most 1"),
        (lambda: bc.Config(anchor="middle"), "anchor must be one of"),
        (lambda: dt.init(KEY, SPEC, TINY_BC), "must be a decision_transformer.Config"),
        (lambda: bc.init(KEY, vector_spec(2, 3, num_agents=2), TINY_BC), "one agent"),
        (
            lambda: bc.init(KEY, dataclasses.replace(SPEC, action=Box(0, np.inf, (1,))), TINY_BC),
            "finite bounds",
        ),
        (lambda: bc.sampler(TINY_BC, counter(action=None)), "no actions"),
        (lambda: dt.sampler(TINY_DT, counter(reward=None)), "learns from rewards"),
        (lambda: dt.sampler(TINY_DT, {"a": counter()}), "data must be jaxrl.data.Episodes"),
    ],
)
def test_bad_settings_and_data_are_refused_by_name(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, b: dt.update(s, counter().transitions), "must be a jaxrl.data.Window"),
        (lambda s, b: dt.update(s, b.replace(timestep=None)), "batch.timestep is missing"),
        (
            lambda s, b: dt.update(s, b.replace(return_to_go=b.reward[..., None])),
            "batch.return_to_go has shape",
        ),
        (lambda s, b: dt.prepare(s, counter()), r"data.observation has rows of shape \(2,\)"),
        (lambda s, b: dt.policy(s, target_return=np.ones(2)), "target_return must be one number"),
        (lambda s, b: dt.load_state_dict(s, {}), "state_dict lacks"),
    ],
)
def test_bad_calls_are_refused_by_name(long, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(*long)
