"""Choosing among policies and checkpoints, and the reports that others read."""

import csv
import html.parser
import json

import numpy as np
import pytest

import jaxrl
from jaxrl import ope
from jaxrl.algorithms import iql, logged_dqn
from jaxrl.cli import main
from jaxrl.data import Episodes
from jaxrl.data.fingerprints import Fingerprint
from tests import tabular
from tests.datasets import random_episodes
from tests.helpers import TINY_IQL, TINY_LOGGED, assert_identical, train
from tests.ope.test_evaluate import bandit

pytestmark = pytest.mark.filterwarnings("ignore::jaxrl.ope.SupportWarning")

LOGGER = tabular.leaning(0)
DATA = tabular.logs(LOGGER, 2000, seed=1)
HOSTILE = "=1+1 <script>alert(1)</script> $x^$ é"
STRENGTHS = {"poor": -0.5, HOSTILE: 0.55, "good": 0.5}


@pytest.fixture(scope="module")
def ranking():
    policies = {k: tabular.leaning(x)[DATA.observation] for k, x in STRENGTHS.items()}
    return ope.compare(policies, DATA, estimator="self_normalized_ips")


def test_paired_intervals_tell_apart_policies_whose_own_intervals_overlap(ranking):
    truth = {k: tabular.reward_per_row(tabular.leaning(x), LOGGER) for k, x in STRENGTHS.items()}
    assert list(ranking) == [HOSTILE, "good", "poor"]
    assert ranking["good"].high > ranking[HOSTILE].low
    gap, loss = ranking.difference(HOSTILE, "good"), ranking.difference("poor")
    assert 0 < gap.low < truth[HOSTILE] - truth["good"] < gap.high
    assert loss.low < truth["poor"] - tabular.reward_per_row(LOGGER, LOGGER) < loss.high < 0
    assert ranking.verdict.startswith(f"{HOSTILE} is ahead of every other policy")
    assert "is more than the logging policy's" in ranking.verdict


def test_a_verdict_claims_no_difference_that_the_logs_do_not_show():
    same = LOGGER[DATA.observation]
    found = ope.compare({"a": same, "b": same}, DATA, estimator="ips")
    assert "cannot tell it from b" in found.verdict
    assert "cannot tell from the logging policy's" in found.verdict


@pytest.mark.optimized
def test_the_estimator_follows_the_overlap():
    data, greedy = DATA[:300], np.eye(3)[tabular.REWARD.argmax(axis=1)]
    policies = {"same": LOGGER[data.observation], "greedy": greedy[data.observation]}
    found = ope.compare(policies, data, discount=tabular.DISCOUNT)
    assert (found.estimator, found.best) == ("fitted_q_evaluation", "greedy")
    gap = found.difference("greedy", "same")
    assert gap.low < tabular.value(greedy) - tabular.value(LOGGER) < gap.high
    assert [warning[:24] for warning in found.warnings] == ["for greedy: few episodes"]
    assert ope.compare({"same": policies["same"]}, data).estimator == "weighted_doubly_robust"


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = {}, []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] = dict(attributes)

    def handle_data(self, text):
        self.texts.append(text)


def test_each_file_has_the_figures_and_the_warnings_and_names_stay_text(tmp_path):
    data = jaxrl.data.load(bandit(20))
    found = ope.compare({HOSTILE: "uniform", "-2": [1, 0]}, data, estimator="ips")
    for suffix in ("html", "json", "csv"):
        found.save(tmp_path / f"report.{suffix}")

    page = Page(tmp_path / "report.html")
    assert not page.tags.keys() & {"script", "link"}
    assert page.tags["img"]["src"].startswith("data:image/png")
    assert {found.verdict, HOSTILE, *(f"Warning: {x}." for x in found.warnings)} <= set(page.texts)

    document = json.loads((tmp_path / "report.json").read_text("utf-8"), parse_constant=pytest.fail)
    assert [row["policy"] for row in document["estimates"]] == list(found)
    assert document["estimates"][1]["minus_best_low"] == found.difference(*list(found)[::-1]).low
    assert document["warnings"] == list(found.warnings)

    with (tmp_path / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["policy"]: row for row in csv.DictReader(file)}
    assert rows.keys() == {f"'{HOSTILE}", "'-2"}
    assert float(rows["'-2"]["value"]) == found["-2"].value
    assert "only 20 episodes" in rows["'-2"]["warnings"]
    assert "only 20 episodes" in found.plot(path=tmp_path / "a.png")[0].figure.get_supxlabel()
    with pytest.raises(ValueError, match="suffix of path"):
        found.save(tmp_path / "report.pdf")


def test_a_sketch_finds_overlap_and_is_not_fooled_by_rows_that_are_equal_by_chance():
    def rows(count, seed, kinds):
        rng = np.random.default_rng(seed)
        columns = {"observation": rng.integers(kinds, size=(count, 1)).astype(np.float32)}
        columns |= {"action": rng.integers(2, size=count), "reward": rng.integers(2, size=count)}
        return Episodes.from_arrays(**columns, lengths=[1] * count)

    large = rows(300_000, 0, 2**24)
    fingerprint = Fingerprint.of(large[:200_000])
    assert fingerprint.share_in(large[199_000:203_000]) == pytest.approx(0.25, abs=0.05)
    assert fingerprint.share_in(large[200_000:]) == 0
    for kinds in (3, 300, 30_000):
        fingerprint = Fingerprint.of(own := rows(2000, 0, kinds))
        assert [fingerprint.share_in(x) for x in (rows(500, 1, kinds), own[::-1])] == [0, 1]


@pytest.mark.slow
def test_it_refuses_rows_that_the_run_learned_from_and_ranks_a_runs_parts(tmp_path, capsys):
    data, out = jaxrl.data.load(table := bandit()), tmp_path / "run"
    options = {"config": TINY_LOGGED, "seeds": 2, "epochs": 3, "keep_at": [1, 2], "out": out}
    with pytest.raises(ValueError, match="held_out: the policy learned from about 50%"):
        jaxrl.train(logged_dqn, data=data[:200], held_out=data[100:300], **options)
    run = jaxrl.train(logged_dqn, data=data[:200], **options)

    def leaks(policy, rows):
        data = jaxrl.data.load(rows.iloc[:, ::-1])
        found = ope.evaluate(policy, data, estimators=["ips"], allow_overlap=True)
        return [warning.partition(",")[0] for warning in found.warnings if "learned" in warning]

    for own in (run, jaxrl.load(out).checkpoints[50]):
        assert leaks(own.policy(1), table[:200]) == ["the policy learned from these rows"]
        assert leaks(own.policy(), table[150:]) == [
            "the policy learned from about 20% of these rows"
        ]
        assert leaks(own.policy(), table[200:]) == []

    for score, scored in [(ope.evaluate, run.policy()), (ope.compare, run)]:
        with pytest.raises(ValueError, match=r"learned from about 20% .* allow_overlap=True"):
            score(scored, data[150:])
    assert set(ope.compare(run, data[200:], estimator="ips")) == {"seed 0", "seed 1"}
    assert set(ope.compare(run.select(seed=1).checkpoints, data[200:], estimator="ips")) == {
        50,
        100,
    }
    table[200:].to_csv(tmp_path / "later.csv", index=False)
    flags = f"--data {tmp_path}/later.csv --compare checkpoints uniform --estimators ips"
    main(["ope", str(out), *flags.split(), "--report", str(tmp_path / "a.json")])
    rows = json.loads((tmp_path / "a.json").read_text())["estimates"]
    assert {row["policy"] for row in rows} == {str(out), "step 50", "step 100", "uniform"}
    assert "less the best" in capsys.readouterr().out


@pytest.mark.optimized
def test_the_held_out_value_does_not_measure_the_number_of_updates():
    """Every action earns −1 for 100 steps, so at γ = 0.99 every policy is worth −63.4."""
    rng, key = np.random.default_rng(0), "evaluation/fitted_q_evaluation"
    data = Episodes.from_arrays(
        observation=rng.normal(size=(2000, 3)),
        action=rng.integers(2, size=2000),
        reward=-np.ones(2000),
        lengths=[100] * 20,
    ).with_endings("truncated")
    options = {"config": TINY_LOGGED, "held_out": 0.3, "steps": 400, "eval_every": 200}
    run = jaxrl.train(logged_dqn, data=data, keep_best=key, **options)
    assert [row[key] for row in run.history] == pytest.approx([-63.4] * 2, abs=0.01)


@pytest.mark.slow
def test_held_out_metrics_tell_actors_apart_and_any_algorithm_gets_an_estimate():
    data = random_episodes(jaxrl.envs.make("Pendulum-v1").spec, [3] * 8)
    key, rates = "evaluation/fitted_q_evaluation", {"actor_learning_rate": [0, 0.1]}
    options = {"config": TINY_IQL, "held_out": 0.5, "steps": 20, "eval_every": 20}
    run = jaxrl.train(iql, data=data, sweep=rates, keep_best=key, **options)
    for name in ("held_out_actor_loss", "held_out_action_error", "fitted_q_evaluation"):
        assert abs(np.subtract(*(row[f"evaluation/{name}"] for row in run.latest))) > 1e-3
    scored = data.split(0.5)[0]
    gaps = (jaxrl.Actor(run.policy())(scored.observation) - scored.action) / 2
    assert run.latest[0]["evaluation/held_out_action_error"] == pytest.approx(
        np.mean(gaps**2), 1e-4
    )


def test_chosen_checkpoints_are_kept_across_resuming_and_moving(tmp_path):
    run = train(keep_at=[50, 300], out=tmp_path / "a")
    run = jaxrl.load(tmp_path / "a").resume(steps=400, out=tmp_path / "b", progress=False)
    for own in (run, jaxrl.load(tmp_path / "b")):
        assert list(own.checkpoints) == [100, 300]
        assert [row["step"] for row in own.checkpoints[300].history] == [100, 200, 300]
        assert_identical(own.checkpoints[100].state, train(steps=100).state)
    assert_identical(run.checkpoints[300].state, train(steps=300).state)


@pytest.mark.slow
def test_a_run_that_is_resumed_between_evaluations_still_keeps_its_checkpoint():
    class Stop:
        close = print

        def log(self, values, step, member):
            if values.get("episodes") == 3 and not stopped:
                stopped.append(step)
                raise KeyboardInterrupt

    stopped, options = [], {"steps": None, "episodes": 8, "eval_every": 4, "keep_at": [2]}
    with pytest.raises(KeyboardInterrupt) as caught:
        train(loggers=[Stop()], eval_episodes=0, **options)
    run = caught.value.run
    assert [kept.latest[0]["episodes"] for kept in run.resume().checkpoints.values()] == [4]


def test_the_logging_policy_does_not_beat_itself_by_rounding():
    gain = ope.evaluate(LOGGER[DATA.observation], DATA, estimators=["ips"]).difference("ips")
    assert (gain.low, gain.high) == (0, 0)


def test_patience_stops_a_run_and_resuming_leaves_it_stopped():
    scores = iter([1, 3, 2, 4, 4, 0, 9])
    options = {
        "keep_best": "max:evaluation/score",
        "evaluators": {"score": lambda *_: next(scores)},
    }
    run = train(steps=1000, patience=2, **options)
    assert (run.steps, run.best.steps, run.resume().steps) == (600, 400, 600)
    assert run.resume(patience=3, steps=700).best.steps == 700
    with pytest.raises(ValueError, match="patience needs keep_best"):
        train(patience=2)
    with pytest.raises(TypeError, match="keep_at must be a list"):
        train(keep_at=100)


@pytest.mark.parametrize(
    ("policies", "message"),
    [([LOGGER], "must be a Run, or a dict"), ({}, "is empty"), ({"b": [1, 0]}, "the policy 'b'")],
)
def test_bad_policies_are_refused(policies, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ope.compare(policies, DATA)
