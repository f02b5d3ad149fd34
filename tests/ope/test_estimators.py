"""The array estimators: against the recording, loops over padded episodes, and known values."""

import itertools
import json
import re

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from jaxrl import ope
from jaxrl.ope import weighted
from jaxrl.ope.catalogue import ESTIMATORS, PER_ROW, resampled
from jaxrl.ope.estimate import Bootstrap
from tests import golden, tabular

WEIGHTED = [name for name, entry in ESTIMATORS.items() if "propensity" in entry.needs]
TAMED = [name for name, entry in ESTIMATORS.items() if entry.has_threshold]


def random_log(lengths, seed=0, **changes):
    rng, rows = np.random.default_rng(seed), sum(lengths)
    arrays = {
        "action": rng.integers(3, size=rows),
        "reward": rng.normal(1, 1, rows),
        "target": rng.dirichlet([2, 2, 2], rows),
        "propensity": rng.uniform(0.2, 0.5, rows),
        "model_reward": rng.normal(size=(rows, 3)),
        "model_value": rng.normal(size=(rows, 3)),
        "discount": rng.uniform(0.5, 1, rows),
    }
    return ope.Log(**arrays | changes, lengths=lengths)


def episodes_of(log):
    """Each episode as a list of (ρ, r, q, v, γ)."""
    rows = [
        (pi[a] / p, r, q[a], pi @ q, gamma)
        for a, r, pi, p, q, gamma in zip(
            *(log.action, log.reward, log.target, log.propensity, log.model_value, log.discount),
            strict=True,
        )
    ]
    return [rows[a:b] for a, b in itertools.pairwise([0, *np.cumsum(log.lengths)])]


def padded_terms(episodes):
    """gᵢ(j) for j = −1 … T − 1, by the paper's formula, with an absorbing state as padding."""
    n, longest = len(episodes), max(map(len, episodes))
    padded = [e + [(1, 0, 0, 0, 1)] * (longest + 1 - len(e)) for e in episodes]
    rho, r, q, v, gamma = np.moveaxis(np.array(padded), 2, 0)
    terms, products, before, scale = [], np.ones(n), np.full(n, 1 / n), np.ones(n)
    total = np.zeros(n)
    for t in range(longest + 1):
        terms.append(total + scale * before * v[:, t])
        products = products * rho[:, t]
        w = products / products.sum() if products.sum() else np.full(n, 1 / n)
        total = terms[-1] + scale * w * (r[:, t] - q[:, t])
        before, scale = w, scale * gamma[:, t]
    return np.array(terms).T


@pytest.fixture(scope="module")
def recording():
    found = json.loads(golden.find("cpe.json").read_text())
    given = found["inputs"]
    log = ope.Log(
        action=given["action"],
        reward=given["reward"],
        target=given["target_propensities"],
        propensity=given["logged_propensity"],
        model_reward=given["model_rewards"],
        model_value=given["model_values"],
        lengths=[len(list(rows)) for _, rows in itertools.groupby(given["mdp_id"])],
        discount=found["gamma"],
    )
    return log, found["outputs"], found["derived"]


@pytest.mark.parametrize(
    "name", ["direct_method", "inverse_propensity", "doubly_robust", "sequential_doubly_robust"]
)
def test_golden_values_ratios_and_errors(recording, name):
    log, outputs, derived = recording
    function = getattr(ope, name, ope.ips)
    found = function(log)
    expected = outputs[name]["raw"], outputs[name]["normalized"]
    assert (found.value, found.ratio) == pytest.approx(expected, rel=1e-4)
    if not name.startswith("sequential"):  # ReAgent resamples rows.
        found = function(log.replace(lengths=None))
    error = np.nan if name == "direct_method" else derived["std_error_of_mean"][name]
    assert found.std_error == pytest.approx(error, rel=0.1, nan_ok=True)


def test_golden_weighted_doubly_robust_and_magic(recording):
    log, _, derived = recording
    expected = derived["weighted_doubly_robust_absorbing"]
    assert ope.weighted_doubly_robust(log).value == pytest.approx(expected, rel=1e-6)

    expected, js = derived["magic_corrected"], weighted.horizons(log.lengths.max())
    returns, terms = weighted.partial_returns(log, Bootstrap(len(log.lengths), 20, 0.9, 0), js)
    assert js.tolist() == expected["j_steps"]
    assert returns[0] == pytest.approx(expected["j_step_returns"], rel=1e-6)
    root = weighted.covariance_root(terms)
    blend = weighted.blend(returns[0], root, *expected["confidence_bounds"])
    assert blend == pytest.approx(expected["raw"], rel=1e-5)
    # The recording's interval is over subsets, and the paper's is a bootstrap's.
    ends = np.quantile(resampled("weighted_doubly_robust", log).values[1:], [0.05, 0.95])
    assert ope.magic(log).value == pytest.approx(weighted.blend(returns[0], root, *ends))


def test_unweighted_sequential_estimates_against_their_recursions():
    log = random_log([4, 1, 9, 2, 9, 30])
    plain, robust = [], []
    for episode in episodes_of(log):
        a = b = 0
        for rho, r, q, v, gamma in reversed(episode):
            a, b = rho * (r + gamma * a), v + rho * (r + gamma * b - q)
        plain.append(a)
        robust.append(b)
    assert ope.per_decision_is(log).value == pytest.approx(np.mean(plain))
    assert ope.sequential_doubly_robust(log).value == pytest.approx(np.mean(robust))


@pytest.mark.parametrize("greedy", [False, True], ids=["soft", "weights that all reach 0"])
@pytest.mark.parametrize("lengths", [[4, 1, 9, 2, 9, 7], [6, 6, 6], [3, 300, 5]], ids=str)
def test_each_resample_equals_the_padded_formula_on_its_episodes(lengths, greedy):
    log = random_log(lengths)
    log = log.replace(target=np.eye(3)[log.target.argmax(axis=1)]) if greedy else log
    bootstrap, js = Bootstrap(len(lengths), 20, 0.9, 0), weighted.horizons(max(lengths))
    returns, terms = weighted.partial_returns(log, bootstrap, js)
    episodes = episodes_of(log)
    np.testing.assert_allclose(terms, padded_terms(episodes)[:, js + 1], atol=1e-9)
    for own, counts in zip(returns, bootstrap.sums(np.eye(len(lengths))), strict=True):
        drawn = [episodes[i] for i in np.repeat(np.arange(len(lengths)), counts.astype(int))]
        expected = padded_terms(drawn).sum(axis=0)
        np.testing.assert_allclose(own, expected[np.minimum(js + 1, len(expected) - 1)], atol=1e-9)


@pytest.mark.parametrize("longest", [1, 24, 25, 26, 60, 100_000])
def test_horizons_are_distinct_and_span_the_episode(longest):
    js = weighted.horizons(longest)
    assert (js[0], js[-1], len(js)) == (-1, longest - 1, min(longest + 1, 25))
    assert (np.diff(js) > 0).all()


@pytest.mark.parametrize("name", [name for name in WEIGHTED if name not in ("magic", *TAMED)])
def test_the_logging_policy_gets_the_logged_mean(name):
    log = random_log([5, 2, 7, 7] * 10)
    nothing = np.zeros_like(log.target)
    own = log.target[np.arange(len(nothing)), log.action]
    found = getattr(ope, name)(
        log.replace(propensity=own, model_reward=nothing, model_value=nothing)
    )
    assert found.ratio == pytest.approx(1)
    assert found.effective_size == pytest.approx(210 if ESTIMATORS[name].unit == PER_ROW else 40)
    assert not found.warnings


@pytest.mark.parametrize("name", [name for name in WEIGHTED if name not in TAMED[1:]])
def test_intervals_cover_a_known_value(name):
    policy, logger = tabular.leaning(0.7), tabular.leaning(0)
    is_per_row = ESTIMATORS[name].unit == PER_ROW
    truth = tabular.reward_per_row(policy, logger) if is_per_row else tabular.value(policy)
    logs = (tabular.exact_log(tabular.logs(logger, 200, seed), policy) for seed in range(60))
    found = [getattr(ope, name)(log, resamples=200) for log in logs]
    assert np.mean([own.low <= truth <= own.high for own in found]) >= 0.85
    spread = np.std([own.value for own in found])
    stated = np.mean([own.std_error for own in found])
    # MAGIC's interval does not count on an exact model, so its error is only an upper bound.
    assert stated > spread if name == "magic" else stated == pytest.approx(spread, rel=0.3)


@pytest.mark.parametrize("wrong", ["model", "propensities"])
def test_doubly_robust_needs_only_one_of_the_two(wrong):
    policy, logger = tabular.leaning(1), tabular.leaning(-0.5)
    log = tabular.exact_log(tabular.logs(logger, 40_000, 0), policy)
    if wrong == "model":
        log = log.replace(model_reward=log.model_reward / 2, model_value=log.model_value / 2)
        misled = ope.direct_method(log)
    else:
        log = log.replace(propensity=np.full(len(log.reward), 1 / 3))
        misled = ope.ips(log)
    per_row = tabular.reward_per_row(policy, logger)
    assert abs(misled.value - per_row) > 10 * ope.ips(log).std_error
    for found, truth in [
        (ope.doubly_robust(log), per_row),
        (ope.sequential_doubly_robust(log), tabular.value(policy)),
        (ope.weighted_doubly_robust(log), tabular.value(policy)),
    ]:
        assert abs(found.value - truth) < 3 * found.std_error < 0.1 * truth


def test_grouping_many_episodes_keeps_the_standard_error():
    log = random_log([1] * 50_000)
    order = np.argsort(log.reward)  # Groups of neighbours would be far too unlike.
    log = log.replace(reward=log.reward[order])
    values = log.target[np.arange(50_000), log.action] / log.propensity * log.reward
    assert ope.ips(log).std_error == pytest.approx(values.std() / 50_000**0.5, rel=0.1)


@pytest.mark.parametrize("ratio", [2, 0.25])
def test_weights_that_explode_or_vanish_stay_finite_and_are_doubted(ratio):
    rows = 40_000
    log = random_log([1000] * 40, discount=1.0).replace(
        action=np.zeros(rows),
        reward=np.ones(rows),
        target=np.tile([ratio / 2, 1 - ratio / 2, 0], (rows, 1)),
        propensity=np.full(rows, 0.5),
        model_value=np.zeros((rows, 3)),
    )
    for name in ("per_decision_is", "sequential_doubly_robust", "weighted_doubly_robust", "magic"):
        found = getattr(ope, name)(log, resamples=20)
        assert np.isfinite(found.value)
        assert np.isfinite([found.low, found.high]).all() == (name != "per_decision_is")
        assert ("explode" if ratio > 1 else "weights average 0, and should") in repr(found)
    assert ope.weighted_doubly_robust(log).value == pytest.approx(1000)


def test_no_click_among_the_matching_rows_gives_clopper_and_pearsons_interval():
    action = np.arange(400) % 2
    clicks = (action == 0) & (np.arange(400) < 10)
    log = ope.Log(action=action, reward=clicks, target=[[0, 1]] * 400, propensity=[0.5] * 400)
    for found in (ope.ips(log), ope.self_normalized_ips(log)):
        assert (found.value, found.low) == (0, 0)
        assert found.high == pytest.approx(scipy.stats.binomtest(0, 200).proportion_ci().high)
        assert "none of the rows that match the policy earned" in found.warnings[0]
    silent = ope.ips(log.replace(reward=np.zeros(400)))
    assert np.isnan(silent.low)
    assert "every logged reward is 0" in silent.warnings[0]


def test_with_few_episodes_an_interval_is_as_wide_as_students():
    reward = scipy.stats.norm.ppf((np.arange(12) + 0.5) / 12)
    log = ope.Log(action=[0] * 12, reward=reward, target=[[1]] * 12, propensity=[1] * 12)
    found, expected = resampled("ips", log, 20_000), scipy.stats.ttest_1samp(reward, 0)
    found = found.replace(margins=(0, 0)).estimate()
    assert (found.low, found.high) == pytest.approx(expected.confidence_interval(), rel=0.03)


def test_an_estimate_that_the_rewards_cannot_add_up_to_is_flagged():
    log = random_log([4] * 40, reward=-np.ones(160), discount=1.0)
    log = log.replace(propensity=log.target[np.arange(160), log.action])
    flags = [
        [
            x
            for x in ope.sequential_doubly_robust(log.replace(model_value=q)).warnings
            if "allow" in x
        ]
        for q in (np.zeros((160, 3)), np.eye(3)[log.action] * -50)
    ]
    assert flags[0] == []
    assert re.match(r"sequential_doubly_robust gives \d.* allow only -4 to -1", *flags[1])


def test_probabilities_may_be_rounded_to_three_places_and_have_a_last_axis():
    log = ope.Log(
        action=[0, 33], reward=[1, 3], target=np.full((2, 34, 1), 0.029), propensity=[1 / 34] * 2
    )
    assert ope.ips(log).value == pytest.approx(2)
    with pytest.raises(ValueError, match="add up to 1"):
        log.replace(target=np.full((2, 34), 0.0291))


# From Open Bandit Pipeline 0.5.7, with the model below and λ = 1.
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("clipped_ips", 0.00192198997137),
        ("clipped_doubly_robust", 0.00341076066419),
        ("switch_doubly_robust", 0.00335031412585),
        ("shrinkage_doubly_robust", 0.00347304613185),
    ],
)
def test_open_bandit_pipelines_numbers(public_data, name, expected):
    table = pd.read_csv(public_data / "logs/obd/bts/men/men.csv")
    rates = table.groupby("item_id").click.mean().to_numpy()
    log = ope.Log(
        action=table.item_id,
        reward=table.click,
        propensity=table.propensity_score,
        target=np.full((len(table), 34, 1), 1 / 34),
        model_reward=np.tile(rates[:, None], (len(table), 1, 1)),
    )
    found = getattr(ope, name)(log, threshold=1)
    assert found.value == pytest.approx(expected, rel=1e-9)
    assert found.low < found.value < found.high


def test_what_is_not_defined_is_nan():
    log = random_log([3])
    assert np.isnan([ope.magic(log).low, ope.ips(log.replace(reward=-np.ones(3))).ratio]).all()
    never = log.replace(target=np.eye(3)[(log.action + 1) % 3])
    assert np.isnan(ope.self_normalized_ips(never).value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"propensity": [0.5, 0, 0.5]}, r"propensity is 0.0 at row 1, but must be in \(0, 1\]"),
        ({"propensity": [0.5, 0.5, 1.2]}, "propensity is 1.2 at row 2"),
        ({"propensity": None}, "ips needs log.propensity"),
        ({"action": [0, 3, 1]}, "action is 3.0 at row 1, but must be 0 to 2"),
        ({"reward": [0, np.nan, 1]}, "reward is nan at row 1"),
        ({"reward": np.zeros((3, 1))}, r"reward has shape \(3, 1\)"),
        ({"reward": None}, "reward must hold numbers"),
        ({"target": np.ones((3, 3))}, "add up to 1"),
        ({"target": np.ones(3)}, r"expected \(rows, actions\)"),
        ({"lengths": [2, 2]}, "lengths add up to 4"),
        ({"discount": 1.5}, "discount is 1.5, but"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays_are_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ope.ips(random_log([1, 2]).replace(**changes))
