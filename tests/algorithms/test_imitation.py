"""DILO and ReCOIL: what they learn, what they report, and what they refuse."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jaxrl
from jaxrl.algorithms import dilo, recoil
from jaxrl.data import Episodes, mix
from jaxrl.networks import to_state_dict
from jaxrl.spaces.distributions import ClippedNormal
from tests.datasets import counter, random_episodes
from tests.helpers import TINY_DILO, TINY_RECOIL, assert_close, assert_identical, timeless

KEY = jax.random.key(0)
TINY = {dilo: TINY_DILO, recoil: TINY_RECOIL}
each = pytest.mark.parametrize("algorithm", TINY, ids=["dilo", "recoil"])


def observed(data):
    """The same episodes with no field but their observations."""
    return Episodes.from_arrays(observation=data.observation, lengths=data.lengths)


def started(algorithm, data, **changes):
    config = TINY[algorithm].replace(**changes)
    state = algorithm.prepare(algorithm.init(KEY, data["offline"].spec, config), data)
    return state, algorithm.sampler(config, data).sample(KEY)


def walks(moves, actions, space):
    """Episodes along a line from 100, with a row of `moves` for each."""
    places = 100 + np.cumsum(np.pad(moves, [(0, 0), (1, 0)]), axis=1)
    return Episodes.from_arrays(
        observation=places[:, :-1].reshape(-1, 1),
        final_observation=places[:, -1:],
        action=actions.reshape(-1, *space.shape),
        lengths=[moves.shape[1]] * len(moves),
        env=jaxrl.Spec(jaxrl.Box(-np.inf, np.inf, (1,)), space),
    ).with_endings("truncated")


@pytest.mark.tiers(quick=0, ci=1)
@each
@pytest.mark.parametrize("space", [jaxrl.Box(10, 14, (1,)), jaxrl.Discrete(2, start=5)], ids=repr)
def test_it_follows_a_demonstration_that_most_of_the_data_goes_against(algorithm, space):
    """The expert steps right. Three in four of the other steps go left, so cloning would too."""
    left, right = (10.5, 13.5) if isinstance(space, jaxrl.Box) else (5, 6)
    moves = np.where(np.random.default_rng(0).random((300, 4)) < 0.25, 1.0, -1.0)
    offline = walks(moves, np.where(moves > 0, right, left), space)
    expert = walks(np.ones((1, 4)), np.full(4, right), space)
    config = TINY[algorithm].replace(
        hidden=(16, 16), batch_size=32, discount=0.7, learning_rate=1e-2, actor_learning_rate=3e-3
    )
    data = {"offline": offline, "expert": observed(expert) if algorithm is dilo else expert}
    loop = jaxrl.loops.Offline(algorithm, data, config)
    carry, _ = loop.run(loop.init(KEY, algorithm.init(KEY, offline.spec, config)), 1500)

    act = jax.vmap(lambda seen: algorithm.policy(carry.state).act((), KEY, jaxrl.TimeStep(seen))[1])
    first, second = jax.jit(act)(expert.observation[:2])
    np.testing.assert_allclose(first, right, atol=0.5)
    # A step back from here leads on to the expert's path too, so DILO's weights are milder.
    assert second > (left + right) / 2


@pytest.mark.thorough
@pytest.mark.parametrize("discount", [0.5, 0.9])
def test_recoils_values_follow_the_discount(discount):
    """One state that leads to itself, one that ends, and one that is the expert's."""
    offline = Episodes.from_arrays(
        observation=[[0.0], [1]],
        final_observation=[[0.0], [1]],
        action=[[0.0], [0]],
        terminated=[False, True],
        lengths=[1, 1],
    )
    expert = Episodes.from_arrays(observation=[[-1.0]], action=[[0.0]], lengths=[1])
    config = TINY_RECOIL.replace(discount=discount, learning_rate=0.01, target_rate=0.1)
    loop = jaxrl.loops.Offline(recoil, {"offline": offline, "expert": expert}, config)
    state = loop.run(loop.init(KEY, recoil.init(KEY, offline.spec, config)), 10_000)[0].state
    q = recoil.q_values(state, np.float32([[0], [1], [-1]]), np.zeros((3, 1)))
    np.testing.assert_allclose(q, np.array([-2, -2, 2]) / (1 - discount), rtol=0.02)


@pytest.mark.slow
def test_dilos_relative_weights_match_a_plain_computation():
    data = {"offline": mix(counter(), expert=counter()[3]), "expert": counter()}
    options = {"inverse_temperature": 2.5, "advantage_weight": 0.7, "max_weight": 3}
    state, batch = started(dilo, data, batch_size=16, normalize_observations=False, **options)
    new, metrics = jax.jit(dilo.update)(state, batch)

    def mlp(params, x):
        w = to_state_dict(params)
        return (np.maximum(x @ w["0.weight"].T + w["0.bias"], 0) @ w["2.weight"].T + w["2.bias"])[
            :, 0
        ]

    rows = batch["offline"]
    pair = np.hstack([rows.observation, rows.next_observation])
    v = np.minimum(*(mlp(twin, pair) for twin in new.params["value"].values()))
    advantage = v - mlp(state.params["baseline"], rows.observation)
    scores = sum(share * (x - x.mean()) / x.std() for share, x in [(1, v), (0.7, advantage)])
    weights, marks = np.minimum(np.exp(2.5 * scores), 3), rows.extras["is_expert"]
    expected = {
        "unseen_expert_pol_weight": weights[marks].mean(),
        "unseen_replay_pol_weight": weights[~marks].mean(),
        "capped_share": np.mean(weights == 3),
        "effective_share": weights.sum() ** 2 / np.sum(weights**2) / 16,
    }
    assert 0 < expected["capped_share"] < 1
    for name, value in expected.items():
        np.testing.assert_allclose(metrics[name], value, rtol=1e-4, err_msg=name)
    after = v - mlp(new.params["baseline"], rows.observation)
    assert np.mean(after**2) < np.mean(advantage**2)


@pytest.mark.slow
def test_recoils_relative_weights_go_by_the_offline_rows_alone():
    data = {"offline": counter(), "expert": counter()[3]}
    options = {"inverse_temperature": 2.5, "advantage_weight": 0.7, "max_weight": 3}
    state, batch = started(recoil, data, batch_size=16, learning_rate=0, **options)
    metrics = jax.jit(recoil.update)(state, batch)[1]

    q = {p: recoil.q_values(state, rows.observation, rows.action) for p, rows in batch.items()}
    v = recoil.value_loss(state.params["value"], state, batch, q)[1]
    terms = [(1, q), (0.7, jax.tree.map(np.subtract, q, v))]
    weights = {}
    for part in batch:
        scores = sum(k * (x[part] - x["offline"].mean()) / x["offline"].std() for k, x in terms)
        weights[part] = np.minimum(np.exp(2.5 * scores), 3)
    loss = recoil.actor_loss(state.params["actor"], state, batch["offline"], weights["offline"])
    assert 0 < metrics["capped_share"] == np.mean(weights["offline"] == 3) < 1
    np.testing.assert_allclose(metrics["actor_loss"], loss, rtol=1e-4)
    np.testing.assert_allclose(metrics["clipped_adv"], np.mean(list(weights.values())), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.tiers(ci=1)
@each
def test_marks_feed_only_the_diagnostics_and_an_empty_group_is_not_measured(algorithm):
    state, batch = started(algorithm, {"offline": counter(), "expert": counter()})
    marked = batch | {"offline": batch["offline"].replace(extras={"is_expert": np.ones(4, bool)})}
    update = jax.jit(algorithm.update)
    (plain, none), (same, every) = update(state, batch), update(state, marked)
    assert_close(plain, same)
    for name in (name for name in none if name.startswith("unseen")):
        assert (np.isnan(none[name]), np.isnan(every[name])) == (
            "expert" in name,
            "expert" not in name,
        )


@pytest.mark.slow
def test_rows_own_weights_and_discounts_count():
    data = {"offline": counter(terminated=np.zeros(10, bool)), "expert": counter()}
    own = {"discount": np.full(4, 0.5), "weight": np.full(4, 3.0)}
    (state, batch), (halved, _) = started(dilo, data), started(dilo, data, discount=0.5)
    rows, params = {part: batch[part].replace(**own) for part in batch}, state.params["value"]
    for loss in (dilo.backward_loss, dilo.initial_loss):
        assert_close(loss(params, state, rows), 3 * loss(params, halved, batch))

    (state, batch), (halved, _) = started(recoil, data), started(recoil, data, discount=0.5)
    target = recoil.critic_target(state, batch["offline"].replace(**own))
    assert_close(target, recoil.critic_target(halved, batch["offline"]))


class Dropping(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, inputs, train):
        rows = [x.reshape(len(x), -1).astype(jnp.float32) for x in jax.tree.leaves(inputs)]
        x = nn.Dense(8)(jnp.concatenate(rows, axis=1))
        return nn.Dense(self.outputs)(nn.Dropout(0.5, deterministic=not train)(x))


@pytest.mark.tiers(quick=0, ci=1)
@each
def test_dicts_masks_and_a_users_networks_with_dropout(algorithm):
    spaces = {"cell": jaxrl.Discrete(3), "image": jaxrl.Box(0, 255, (2, 2), np.uint8)}
    spec = jaxrl.Spec(spaces | {"x": jaxrl.Box(-1, 1, (2,))}, jaxrl.Discrete(4), masked=True)
    episodes = random_episodes(spec, [5, 4])
    own = {"actor": Dropping(4), "value": Dropping(1)}
    state, batch = started(algorithm, {"offline": episodes, "expert": episodes}, **own)
    update = jax.jit(algorithm.update)
    losses = [update(state.replace(key=key), batch)[1]["loss"] for key in jax.random.split(KEY)]
    assert np.isfinite(losses).all()
    assert losses[0] != losses[1]

    seen = jax.tree.map(lambda x: x[0], episodes.observation)
    shown = jaxrl.TimeStep(seen, mask=np.bool_([0, 0, 1, 0]))
    for explore in (False, True):
        assert algorithm.policy(state, explore=explore).act((), KEY, shown)[1] == 2


@pytest.mark.thorough
def test_recoils_networks_start_orthogonal():
    state, _ = started(recoil, {"offline": counter(), "expert": counter()}, hidden=(8, 8))
    for params in (state.params["value"], state.params["actor"]["network"]):
        for layer, columns in (("2", 8), ("4", 1)):
            kernel = np.asarray(params[layer]["kernel"])
            np.testing.assert_allclose(kernel.T @ kernel, 2 * np.eye(columns), atol=1e-5)
            assert not params[layer]["bias"].any()


@pytest.mark.slow
def test_dilo_ignores_the_experts_actions():
    offline = counter()
    expert = counter(action=np.full((10, 3), 99.0))
    train = functools.partial(jaxrl.train, dilo, config=TINY_DILO, steps=2, progress=False)
    runs = [
        train(data={"offline": offline, "expert": e}) for e in (expert, expert.without_actions())
    ]
    assert_identical(runs[0].state, runs[1].state)
    assert runs[0].state.spec == offline.spec
    assert_identical(
        expert.without_actions().transitions, expert.transitions.replace(action=None, reward=None)
    )


def test_dilos_sampler_follows_terminals():
    data = {"offline": counter(), "expert": counter()}
    sizes = [dilo.sampler(TINY_DILO.replace(terminals=t), data).offline.size for t in (True, False)]
    assert sizes == [8, 6]


@each
def test_observations_are_normalised_by_the_offline_data(algorithm):
    state, _ = started(algorithm, {"offline": counter(), "expert": counter()[3]})
    np.testing.assert_allclose(
        state.preprocessor.normalizer.mean, counter().observation.mean(axis=0)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("log_std", "expected"), [(-3, -3), (-9, -5)])
def test_recoil_explores_by_its_spread_which_has_a_floor(log_std, expected):
    state, _ = started(recoil, {"offline": counter(), "expert": counter()})
    actor = jax.tree.map(jnp.zeros_like, state.params["actor"]) | {"log_std": np.float32([log_std])}
    policy = recoil.policy(state.replace(params=state.params | {"actor": actor}), explore=True)
    shown, space = jaxrl.TimeStep(jnp.zeros(2)), state.spec.action
    drawn = jax.vmap(lambda key: policy.act((), key, shown)[1])(jax.random.split(KEY, 4000))
    np.testing.assert_allclose(drawn.std(), np.exp(expected) * (space.high - space.low) / 2, 0.05)


@pytest.mark.slow
def test_recoils_default_networks_take_dropout_and_layer_norm():
    data = {"offline": counter(), "expert": counter()}
    state, batch = started(recoil, data, actor_dropout=0.5, value_layer_norm=True)
    arguments = state.params["actor"], state, batch["offline"], np.ones(4)
    assert recoil.actor_loss(*arguments, KEY) != recoil.actor_loss(*arguments)
    assert "scale" in str(jax.tree.structure(state.params["value"]))


@pytest.mark.slow
def test_a_clipped_normals_probabilities_are_its_frequencies():
    normal = ClippedNormal(jnp.array([0.5]), jnp.zeros(1), jaxrl.Box(2, 8, (1,)))
    drawn = jax.vmap(normal.sample)(jax.random.split(KEY, 40_000))
    frequencies = [np.mean(drawn == 2), np.mean(drawn == 8), np.mean(abs(drawn - 4) < 0.25) / 0.5]
    chances = [np.exp(normal.log_prob(jnp.array([action]))) for action in (2.0, 8.0, 4.0)]
    np.testing.assert_allclose(chances, frequencies, atol=0.008)


@pytest.mark.slow
def test_train_warns_once_when_the_weights_are_all_at_the_cap():
    data = {"offline": counter(), "expert": counter()}
    config = TINY_DILO.replace(weighting="absolute", inverse_temperature=0.01)
    train = functools.partial(jaxrl.train, dilo, data=data, steps=4, eval_every=2, progress=False)
    assert train(config=TINY_DILO).latest[0]["training/capped_share_mean"] == 0
    with pytest.warns(RuntimeWarning, match="seed 0, at step 2: over 90% of the weights") as heard:
        run = train(config=config.replace(max_weight=0.5))
    assert len(heard) == 1
    assert run.latest[0]["training/effective_share_mean"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("value", "finding"), [(0, "nearly equal"), (-200, "all weights are 0")])
def test_weights_that_tell_no_rows_apart_are_diagnosed(value, finding):
    state, batch = started(dilo, {"offline": counter(), "expert": counter()}, weighting="absolute")
    twin = jax.tree.map(jnp.zeros_like, state.params["value"]["v1"])
    twin["2"]["bias"] += value
    state = state.replace(params=state.params | {"value": {"v1": twin, "v2": twin}})
    (found,) = dilo.diagnose(state.config, jax.jit(dilo.update)(state, batch)[1])
    assert finding in found


def test_recoil_tells_of_values_that_diverge():
    metrics = {"capped_share": 0.5, "effective_share": 0.5, "v": 200}
    assert recoil.diagnose(TINY_RECOIL, metrics) == []
    findings = recoil.diagnose(TINY_RECOIL.replace(discount=0.9), metrics)
    assert ["value_temperature" in finding for finding in findings] == [True]


@pytest.mark.thorough
@each
def test_a_run_resumes_exactly_streams_alike_and_loads(algorithm, tmp_path):
    data = {"expert": counter(action=np.full((10, 1), 40.0))[0], "offline": counter()}
    train = functools.partial(
        jaxrl.train, algorithm, data=data, config=TINY[algorithm], eval_every=2, progress=False
    )
    whole = train(steps=4)
    train(steps=2, out=tmp_path)
    assert str(timeless(train(steps=4, out=tmp_path).history)) == str(timeless(whole.history))
    assert_identical(jaxrl.load(tmp_path).state, whole.state)
    assert_close(train(steps=4, stream=True).state, whole.state)
    assert whole.state.spec.action == jaxrl.Box(0, 33 if algorithm is dilo else 40, (1,))


@pytest.mark.parametrize(
    ("algorithm", "changes", "message"),
    [
        (dilo, {"offline": observed(counter())}, r"data\['offline'\] has no actions, which dilo"),
        (recoil, {"expert": observed(counter())}, r"\['expert'\] has no actions.*; dilo learns"),
        (dilo, {"expert": observed(counter()[2])}, r"data\['expert'\] is too short for a triple"),
        (dilo, {"demo": counter()}, r"dilo needs data=.* got the keys \[.*'demo'\]"),
        (
            dilo,
            {"expert": Episodes.from_arrays(observation=np.zeros((5, 3)), lengths=[5])},
            r"data\['expert'\] does not fit data\['offline'\]: observation .* shape \(3,\)",
        ),
        (recoil, {"expert": counter(action=np.zeros((10, 2)))}, "does not fit .* action has rows"),
        (
            recoil,
            {"offline": counter(terminated=None, truncated=None, lengths=[10])},
            r"data\['offline'\] cannot tell a time limit",
        ),
    ],
)
def test_bad_data_is_refused_before_anything_compiles(algorithm, changes, message, compilations):
    data = {"offline": counter(), "expert": counter()} | changes
    with pytest.raises((TypeError, ValueError), match=message):
        jaxrl.train(algorithm, data=data, steps=1)
    assert compilations == []


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        ("offline", {"action": None}, r"batch\['offline'\].action is missing"),
        (
            "expert",
            {"next_next_observation": np.zeros((4, 3))},
            r"'expert'\].next_next_obs.* shape",
        ),
        ("expert", {"terminated": np.zeros((4, 1))}, r"'expert'\].terminated has shape \(4, 1\)"),
        ("offline", {"extras": {"is_expert": np.zeros((4, 1))}}, r"is_expert'\] has shape"),
    ],
)
def test_a_bad_batch_is_refused_by_field(part, changes, message):
    state, batch = started(dilo, {"offline": counter(), "expert": counter()})
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(dilo.update, state, batch | {part: batch[part].replace(**changes)})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: recoil.Config(discount=1), "discount must be below 1"),
        (lambda: recoil.Config(actor=Dropping(1), actor_dropout=0.1), "actor_dropout is for the"),
        (lambda: dilo.Config(expert_share=0), "expert_share must be above 0"),
        (lambda: dilo.Config(weighting="absolute", baseline=Dropping(1)), "baseline is a network"),
        (lambda: jaxrl.train(dilo, data=counter(), steps=1), "dilo needs data=.* got Episodes"),
        (
            lambda: dilo.init(KEY, jaxrl.Spec(jaxrl.Discrete(2), jaxrl.Box(0, np.inf)), TINY_DILO),
            "dilo's actions need finite bounds",
        ),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
