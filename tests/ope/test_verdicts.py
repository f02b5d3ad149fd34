"""Verdicts on logs whose true values are known, where a plain estimate would mislead."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import jaxrl
from jaxrl import ope
from jaxrl.data import Episodes
from tests import tabular

pytestmark = pytest.mark.filterwarnings("ignore::jaxrl.ope.SupportWarning")

QUICK = {"updates": 200, "refits": 0}


def offers(rows=5000, vips=400):
    """VIPs always get a call, which earns 40, where a mail would earn 0."""
    is_vip, rng = np.arange(rows) < vips, np.random.default_rng(0)
    calls = is_vip | (rng.random(rows) < 0.5)
    table = {"vip": is_vip, "action": np.where(calls, "call", "mail")}
    table["reward"] = np.select([is_vip, calls], [40, 10], 14)
    return pd.DataFrame(table | {"propensity": np.where(is_vip, 1, 0.5)})


def test_no_verdict_rests_on_rows_that_the_logs_cannot_speak_for():
    report = ope.evaluate([0, 1], jaxrl.data.load(offers()), updates=200, refits=2)
    for found in report.values():
        assert found.low < 0.92 * 14 < 0.92 * 14 + 0.08 * 40 < found.high
    assert report["doubly_robust"].high - report["doubly_robust"].low < 0.08 * 40 + 1
    assert "cannot tell from" in report.verdict
    assert report.warnings[0].startswith("in 8% of the rows")


def test_however_few_they_are_but_not_if_the_policy_keeps_to_the_logs_there():
    data = jaxrl.data.load(table := offers(vips=1))
    assert "in 0.02% of the rows" in ope.evaluate([0, 1], data, estimators=["ips"]).warnings[0]
    careful = np.float32(np.stack([table.vip, ~table.vip], axis=1))
    report = ope.evaluate(careful, data, estimators=["self_normalized_ips"])
    assert (report.warnings, "is more than" in report.verdict) == ((), True)


def test_what_two_policies_do_alike_there_cancels_in_their_difference():
    data = jaxrl.data.load(table := offers())
    contrary = np.float32(np.stack([~table.vip, table.vip], axis=1))
    ranking = ope.compare({"mail": [0, 1], "contrary": contrary}, data, **QUICK)
    gap = ranking.difference("mail", "contrary")
    assert gap.low < 0.92 * 4 < gap.high < gap.low + 0.5


def test_a_zero_among_all_actions_probabilities_counts_too_in_any_order_of_actions(tmp_path):
    table = offers().drop(columns="propensity")
    table["probs"] = [{"call": 0.5, "mail": 0.5 * (not x), "sms": 0.5 * x} for x in table.vip]
    table.loc[:199, "action"] = "sms"
    jaxrl.data.load(table).save(tmp_path / "offers.npz")
    data, plain = jaxrl.data.load(tmp_path / "offers.npz"), jaxrl.data.load(offers(vips=0))
    turned = jaxrl.Spec(data.spec.observation, jaxrl.Discrete(3, 0, ("mail", "sms", "call")))
    for policy, own, share in [
        ([0, 1, 0], data, 8),
        ([1, 0, 0], data.with_spec(turned), 8),
        ([0, 1, 0], Episodes.concatenate([data, plain]), 4),
    ]:
        assert f"in {share}% of" in ope.evaluate(policy, own, estimators=["ips"]).warnings[0]


@pytest.mark.parametrize("name", ["per_decision_is", "weighted_doubly_robust"])
def test_an_episode_that_leaves_the_logs_may_earn_anything_from_there_on(name):
    """Each earns 1 and then 2. A quarter of the second steps are logged with a propensity of 1."""
    action, is_fixed = np.tile([0, 0, 0, 1, 1, 0, 1, 1], 500), np.arange(4000) % 32 > 24
    is_fixed &= np.arange(4000) % 2 == 1
    arrays = {"action": action * ~is_fixed, "propensity": np.where(is_fixed, 1, 0.5)}
    arrays |= {"reward": np.tile([1, 2], 2000), "lengths": [2] * 2000, "discount": 0.5}
    values = np.full((4000, 2), 2.0)
    log = ope.Log(**arrays, target=np.full((4000, 2), 0.5), model_value=values)
    found = getattr(ope, name)(log)
    assert found.warnings[0].startswith(("in 12% of the episodes", "in 13% of the episodes"))
    assert 1.8 < found.low < 2 - 0.125 * 0.5 * 2 + 1e-9
    assert 2 - 1e-9 < found.high < 2.1


def test_a_density_is_never_divided_by_the_probability_of_a_clipped_action():
    normal = scipy.stats.norm(0, 1)
    action = np.float32(normal.rvs(20_000, np.random.default_rng(0)).clip(-1, 1))
    log_prob = np.where(abs(action) < 1, normal.logpdf(action), normal.logsf(1))
    arrays = {"action": action[:, None], "reward": action**2, "log_prob": log_prob}
    data = Episodes.from_arrays(
        observation=np.zeros((20_000, 1)),
        terminated=np.ones(20_000, bool),
        env=jaxrl.Spec(jaxrl.Box(-1, 1, (1,)), jaxrl.Box(-1, 1, (1,))),
        **arrays,
    )
    found = ope.evaluate("uniform", data, estimators=["ips"])["ips"]
    assert 0.32 < found.low < 1 / 3 < found.high < 0.35


def test_prices_with_probabilities_are_choices_and_never_a_range():
    price = np.random.default_rng(0).choice([4.99, 9.99, 14.99], 3000)
    table = pd.DataFrame({"action": price, "reward": price * 0.4, "propensity": 1 / 3})
    data = jaxrl.data.load(table)
    assert data.spec.action.names == ("4.99", "9.99", "14.99")
    found = ope.evaluate("uniform", data, estimators=["ips"])["ips"]
    assert found.low < 9.99 * 0.4 < found.high
    with pytest.raises(ValueError, match=r"only 3 values.*actions=\["):
        ope.evaluate("uniform", jaxrl.data.load(table, columns={"action": ["action"]}))
    rounded = table.assign(action=np.linspace(0, 4, 3000).round(2), propensity=0.25)
    assert isinstance(jaxrl.data.load(rounded).spec.action, jaxrl.Box)


def test_a_ranking_by_a_metric_is_told_which_way_is_better():
    table = offers(vips=0)
    data = jaxrl.data.load(table.assign(cost=table.reward), columns={"metrics": "cost"})
    policies = {"call": [1, 0], "mail": [0, 1]}
    for rule, best in [("min:cost", "call"), ("max:cost", "mail")]:
        assert ope.compare(policies, data, metric=rule, estimator="ips").best == best
    with pytest.raises(ValueError, match='give "max:cost" or "min:cost"'):
        ope.compare(policies, data, metric="cost")


def test_a_verdict_speaks_of_no_interval_that_was_not_computed():
    data = jaxrl.data.load(offers(vips=0).drop(columns="propensity"))
    ranking = ope.compare({"call": [1, 0], "mail": [0, 1]}, data, **QUICK)
    assert ranking.verdict.startswith("mail ranks first, with no interval")
    for found in (ranking, ope.evaluate([0, 1], data, **QUICK)):
        assert "with no interval to set against" in found.verdict
        assert "cannot tell" not in found.verdict
        assert "Its interval" not in " ".join(str(found).split())


@pytest.mark.slow
def test_one_poorly_matched_policy_leaves_the_others_their_estimator():
    data = tabular.logs(logger := tabular.leaning(-3), 1000, seed=0)
    policies = {"near": logger[data.observation], "far": tabular.leaning(9)[data.observation]}
    ranking = ope.compare(policies, data, updates=200, refits=3)
    assert ranking.estimators == {"near": "weighted_doubly_robust", "far": "fitted_q_evaluation"}
    alone = ope.compare({"near": policies["near"]}, data, updates=200, refits=3)
    assert ranking["near"] == alone["near"]
    gap = ranking.difference("far", "near")
    assert gap.low < ranking["far"].value - ranking["near"].value < gap.high
