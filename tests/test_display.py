"""What a notebook shows: tables, in which users' text stays text."""

import html.parser

import pandas as pd
import pytest

import jaxrl
from jaxrl.experiment.history.history import History
from jaxrl.experiment.run import Result, Run

NASTY = "<script>$x$&"


class Page(html.parser.HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(shown._repr_html_())
        assert {"table"} <= set(self.tags) <= {"div", "code", "p", "table", "tr", "th", "td"}

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts += [text] * bool(text.strip())


def run_of(seeds):
    names = {"algorithm": {"name": "dqn"}, "env": {"name": NASTY}}
    settings = names | {"seeds": list(range(seeds)), "sweep": {}, "config": {}, "budget": "step"}
    rows = [
        {"step": 1000, "seed": i, "evaluation/return_mean": i + 0.5, "diverged": int(i == 1)}
        for i in range(seeds)
    ]
    return Run(Result(history=History.of(settings, rows)))


def test_a_run_shows_its_first_members():
    title, *texts = Page(run_of(10)).texts
    assert NASTY in title
    assert texts[:6] == ["member", "env steps", "evaluation return", "seed 0", "1,000", "0.5000"]
    assert texts[6] == "seed 1 (diverged)"
    assert texts[-1] == "… and 2 more: see jaxrl.compare(run)"


def test_a_comparison_shows_its_labels_and_its_remark():
    texts = Page(jaxrl.compare({NASTY: run_of(4)})).texts
    assert NASTY in texts
    assert texts[-1].startswith("A failed seed")


def test_episodes_and_estimates_show_a_tables_names():
    table = pd.DataFrame({"x": range(8), "action": [NASTY, "b"] * 4, "reward": range(8)})
    data = jaxrl.data.load(table.assign(propensity=0.5))
    texts = Page(data).texts
    assert NASTY in texts[texts.index("action") + 1]
    with pytest.warns(jaxrl.ope.SupportWarning):
        report = jaxrl.ope.evaluate("uniform", data, estimators=["ips"])
    with pytest.warns(jaxrl.ope.SupportWarning):
        ranking = jaxrl.ope.compare({NASTY: "uniform", "b": "uniform"}, data, estimator="ips")
    assert {"ips", report.verdict, f"Warning: {report.warnings[0]}."} <= set(Page(report).texts)
    assert NASTY in Page(ranking).texts
