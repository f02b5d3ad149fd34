"""`ope.evaluate` and fitted Q evaluation, on problems with known answers."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import jaxrl
from jaxrl import ope
from jaxrl.algorithms import bc, logged_dqn
from jaxrl.cli import main
from jaxrl.data import Episodes
from jaxrl.ope import models
from jaxrl.ope.catalogue import ESTIMATORS, PER_ROW
from jaxrl.spaces.distributions import ClippedNormal
from tests import tabular
from tests.helpers import TINY_BC, TINY_LOGGED

pytestmark = pytest.mark.filterwarnings("ignore::jaxrl.ope.SupportWarning")

POLICY, LOGGER = tabular.leaning(1.5), tabular.leaning(-0.5)
DATA = tabular.logs(LOGGER, 3000, seed=0)
TARGET = POLICY[DATA.observation]


def truth(name):
    is_per_row = ESTIMATORS[name].unit == PER_ROW
    return tabular.reward_per_row(POLICY, LOGGER) if is_per_row else tabular.value(POLICY)


def bandit(rows=400, **columns):
    rng = np.random.default_rng(0)
    city, action = rng.choice(["Oslo", "Rome"], rows), rng.choice(["call", "mail"], rows)
    reward = 1.0 * ((city == "Oslo") == (action == "call"))
    table = {"city": city, "age": rng.normal(40, 9, rows), "action": action, "reward": reward}
    return pd.DataFrame(table | {"propensity": 0.5} | columns)


@pytest.fixture(scope="module")
def report():
    return ope.evaluate(TARGET, DATA, discount=tabular.DISCOUNT, estimators=list(ESTIMATORS))


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_estimator_finds_the_known_value(report, name):
    found = report[name]
    assert found.ratio > 1.2
    assert abs(found.value - truth(name)) < max(3 * found.std_error, 0.03 * truth(name))


@pytest.mark.slow
def test_the_table_the_frame_and_the_plot_show_the_same(report, tmp_path):
    own, frame = report["magic"], report.to_pandas()
    line = next(line for line in str(report).splitlines() if line.startswith("  magic"))
    figures = f"{own.value:.3f} {own.low:.3f} to {own.high:.3f} {own.ratio:.2f}"
    assert line.split() == ["magic", *figures.split(), f"{own.effective_size:.1f}"]
    assert list(frame.index) == list(ESTIMATORS)
    assert frame.loc["magic", "high"] == own.high
    figure = report.plot(path=tmp_path / "new" / "estimates.png")[0].figure
    assert [own.low, own.high] in [list(line.get_xdata()) for line in figure.axes[1].lines]
    assert (tmp_path / "new" / "estimates.png").exists()
    assert not plt.fignum_exists(figure.number)


@pytest.mark.slow
def test_without_propensities_it_refuses_or_fits_them():
    data = DATA._with_rows(log_prob=None)
    with pytest.raises(ValueError, match=r"ips is refused: .*fit_propensities"):
        ope.evaluate(TARGET, data, estimators=["ips"])
    with pytest.warns(ope.SupportWarning, match="lacks propensities"):
        assert list(ope.evaluate(TARGET, data, updates=25)) == [
            "direct_method",
            "fitted_q_evaluation",
        ]
    with pytest.warns(ope.SupportWarning, match="fitted, not logged"):
        fitted = ope.evaluate(TARGET, data, estimators=["ips"], fit_propensities=True)
    assert fitted["ips"].value == pytest.approx(truth("ips"), rel=0.05)


def test_a_model_never_sees_the_episodes_that_it_scores():
    folds, actions = models.Folds(DATA, 2, seed=0), models.Actions.of(DATA, TARGET)
    own, log = np.arange(DATA.steps) < DATA.lengths[0], tabular.exact_log(DATA, POLICY)
    rewards = log.reward, log.reward + 100 * own
    before, after = (models.rewards(folds, actions, x, 50).predictions() for x in rewards)
    np.testing.assert_array_equal(before[own], after[own])
    assert not np.allclose(before, after)


@pytest.mark.slow
def test_fitted_q_acts_at_the_next_state():
    """An action names the next state, and state 1 pays. The policy always crosses over."""
    rng = np.random.default_rng(0)
    action = rng.integers(2, size=(300, 6))
    state = np.pad(action[:, :-1], [(0, 0), (1, 0)])
    data = Episodes.from_arrays(
        observation=state.ravel(), action=action.ravel(), reward=state.ravel(), lengths=[6] * 300
    )
    found = ope.fitted_q_evaluation(lambda state: 1 - state, data, discount=0.5)
    assert found.value == pytest.approx(0.5 + 0.5**3 + 0.5**5, abs=0.02)


@pytest.mark.thorough
def test_fitted_q_with_continuous_actions():
    """x′ = x + a, and r = −x². The policy halves x, so it earns −x₀²·(1 + 1/4 + 1/16)."""
    rng = np.random.default_rng(0)
    action, first = rng.uniform(-1, 1, (2000, 3)), rng.uniform(-1, 1, (2000, 1))
    x = first + np.cumsum(action, axis=1) - action
    data = Episodes.from_arrays(
        observation=x.reshape(-1, 1),
        action=action.reshape(-1, 1),
        reward=-(x**2).ravel(),
        lengths=[3] * 2000,
    )
    report = ope.evaluate(lambda x: -x / 2, data)
    (found,) = report.values()
    assert not report.warnings
    assert "rests on a model alone" in str(report)
    assert found.value == pytest.approx(-np.mean(first**2) * (1 + 1 / 4 + 1 / 16), abs=0.04)
    assert found.logged < -1.5
    assert "beyond the range" in repr(ope.fitted_q_evaluation([2.0], data, updates=25))


@pytest.mark.slow
@pytest.mark.tiers(ci=1)
@pytest.mark.parametrize("noise", [0.3, 0], ids=["densities", "a kernel"])
def test_weights_for_continuous_actions_on_a_linear_gaussian_system(noise):
    """x′ = x + a in two dimensions, and r = −|x′|². The policy's mean halves x."""
    rng, count = np.random.default_rng(0), 20_000
    x, columns = rng.normal(size=(count, 2)), []
    for _ in range(2):
        action = rng.normal(-0.3 * x, 0.8)
        log_prob = scipy.stats.norm.logpdf(action, -0.3 * x, 0.8).sum(axis=1)
        columns.append((x, action, -np.sum((x + action) ** 2, axis=1), log_prob))
        x = x + action
    names = "observation", "action", "reward", "log_prob"
    arrays = {
        k: np.stack(v, 1).reshape(2 * count, *v[0].shape[1:])
        for k, v in zip(names, zip(*columns, strict=True), strict=True)
    }
    data = Episodes.from_arrays(**arrays, lengths=[2] * count)

    class Halving(jaxrl.Policy):
        def distribution(self, memory, timestep):
            mean, space = -timestep.observation / 2, jaxrl.Box(-50, 50, (2,))
            return ClippedNormal(mean / 50, np.full(2, np.log(noise / 50), np.float32), space)

    def truth(spread):
        first = 1 / 4 + spread**2
        return -2 * (first + first / 4 + spread**2)

    names = ["per_decision_is", "sequential_doubly_robust", "weighted_doubly_robust"]
    policy = Halving() if noise else lambda x: -x / 2
    report = ope.evaluate(policy, data, estimators=names, bandwidth=0.35)
    kernel = 0.35 * data.action.std()
    plain = report[names[0]]
    assert abs(plain.value - truth(noise or kernel)) < 3 * plain.std_error < 0.1
    for name in names[1:]:
        assert report[name].value == pytest.approx(truth(noise), abs=0.05)
    assert (bool(report.notes), report.warnings) == (not noise, ())


@pytest.mark.thorough
def test_a_models_interval_shows_how_it_moves_with_the_log():
    names, logs = ["direct_method", "fitted_q_evaluation"], [DATA[i::10] for i in range(8)]
    reports = [
        ope.evaluate(
            POLICY[own.observation],
            own,
            discount=tabular.DISCOUNT,
            estimators=names,
            refits=10 * (not i),
        )
        for i, own in enumerate(logs)
    ]
    for name in names:
        spread = np.std([report[name].value for report in reports], ddof=1)
        assert spread / 2.5 < reports[0][name].std_error < 2.5 * spread
        assert np.isnan(reports[1][name].low)


@pytest.mark.slow
def test_a_table_is_matched_to_the_policy_by_name(tmp_path, capsys):
    table, config = bandit(), TINY_LOGGED.replace(learning_rate=0.03, batch_size=32)
    out, data = tmp_path / "run", jaxrl.data.load(table)
    run = jaxrl.train(logged_dqn, data=data, config=config, steps=200, out=out, progress=False)
    table = table[table.city == "Rome"].iloc[:, ::-1]
    other = jaxrl.data.load(table, actions=["mail", "call"])
    found = ope.evaluate(
        run.policy(), other, estimators=["self_normalized_ips"], allow_overlap=True
    )
    assert found["self_normalized_ips"].value == 1

    table.rename(columns={"action": "channel"}).to_csv(tmp_path / "later.csv")
    flags = f"--data {tmp_path}/later.csv --columns action=channel --plot {tmp_path}/a.svg"
    main(
        ["ope", str(out), *flags.split(), "--allow-overlap", "--estimators", "self_normalized_ips"]
    )
    assert capsys.readouterr().out.startswith(str(found).replace("the DataFrame", "later.csv"))
    assert (tmp_path / "a.svg").exists()


def test_metrics_masks_and_time_gaps():
    table = pd.DataFrame(
        {
            "episode": [0, 0, 1, 1],
            "step": [0, 3, 0, 1],
            "action": ["a", "b", "a", "a"],
            "possible_actions": [["a"], ["a", "b"], ["a"], ["a"]],
            "propensity": [1, 0.25, 1, 1],
            "reward": 0.0,
            "metrics": [{"Cost": x} for x in (1, 8, 2, 4)],
        }
    )
    data = jaxrl.data.load(table, endings="terminated")
    options = {"metric": "Cost", "discount": 0.5, "estimators": ["per_decision_is"]}
    found = ope.evaluate("uniform", data, time_gaps=True, **options)
    assert found["per_decision_is"].value == pytest.approx((1 + 2 * 8 / 8 + 2 + 4 / 2) / 2)
    with pytest.raises(ValueError, match="action b at row 0, where it is impossible"):
        ope.evaluate([0.5, 0.5], data)


@pytest.mark.parametrize(
    ("table", "policy", "message"),
    [
        (bandit(10), "uniform", "only 10 episodes"),
        (bandit(propensity=1.0), "uniform", "every propensity is 1"),
        (bandit(propensity=0.9), "uniform", "average 0.56, and should average 1"),
        (bandit(action="call"), [0.5, 0.5], "actions that the logs never take"),
        (
            bandit(action=["mail"] * 4 + ["call"] * 396),
            [0, 1],
            "400 rows hold as much information as about 4",
        ),
        (bandit(reward=np.arange(400) < 3), "uniform", "only about 3 of the rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_warns_when_the_logs_cannot_support_an_answer(table, policy, message):
    data = jaxrl.data.load(table, actions=["call", "mail"])
    with pytest.warns(ope.SupportWarning, match=message):
        ope.evaluate(policy, data, estimators=["ips"])
    assert not ope.evaluate(policy, jaxrl.data.load(bandit()), estimators=["ips"]).warnings


def test_the_open_bandit_sample(public_data):
    columns = {"action": "item_id", "reward": "click"}
    data = jaxrl.data.load(public_data / "logs/obd/bts/men/men.csv", columns=columns)
    found = ope.evaluate("uniform", data, estimators=["ips", "self_normalized_ips"])
    assert [round(own.value, 8) for own in found.values()] == [0.00300863, 0.00318942]
    assert round(found["ips"].effective_size, 2) == 655.71


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": "logs.csv"}, "data must be jaxrl.data.Episodes"),
        ({"data": DATA.without_actions()}, "data has no actions"),
        ({"data": DATA[0], "policy": "uniform"}, "data has one episode"),
        ({"policy": "greedy"}, "policy must be 'uniform'"),
        ({"policy": np.ones(2) / 2}, "policy has 2 rows, but data has"),
        ({"policy": lambda state: state + 3}, "probabilities that add up to 1"),
        ({"estimators": "ips"}, "estimators must be a list"),
        ({"estimators": ["snips"]}, "each of estimators must be one of"),
        ({"metric": "cost"}, "there is no metric 'cost'"),
        ({"time_gaps": True}, "time_gaps needs"),
        ({"discount": 2}, "discount must be at most 1"),
        ({"confidence": 95}, "confidence must be at most 1"),
        ({"folds": 1}, "folds must be at least 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ope.evaluate(**{"policy": TARGET, "data": DATA} | changes)


def test_a_policy_with_memory_is_refused():
    state = bc.init(jax.random.key(0), DATA.spec, TINY_BC.replace(context=2))
    with pytest.raises(ValueError, match="policy has a memory"):
        ope.evaluate(bc.policy(state), DATA)
