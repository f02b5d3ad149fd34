"""`compare` on plain scores, against the formulas of Agarwal et al. (2021) in SciPy's terms."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxrl
from jaxrl.cli import main

_RNG = np.random.default_rng(0)
OURS, THEIRS = _RNG.gamma(2, 0.4, (10, 5)).round(1), _RNG.gamma(2, 0.3, (7, 5)).round(1)
FOUND = jaxrl.compare({"ours": OURS, "theirs": THEIRS}, resamples=5000)
FORMULAS = {
    "iqm": lambda x: stats.trim_mean(x, 0.25, axis=None),
    "median": lambda x: np.median(x.mean(axis=0)),
    "mean": np.mean,
    "optimality_gap": lambda x: np.mean(np.maximum(1 - x, 0)),
}


def with_interval(formula, *matrices):
    """A formula's value, and its interval if each column of each matrix is resampled by itself."""
    rng = np.random.default_rng(1)
    draws = [
        formula(*(np.take_along_axis(x, rng.integers(len(x), size=x.shape), 0) for x in matrices))
        for _ in range(1000)
    ]
    ends = [
        pytest.approx(end, abs=0.3 * np.std(draws)) for end in np.percentile(draws, [2.5, 97.5])
    ]
    return pytest.approx(formula(*matrices)), *ends


@pytest.mark.parametrize("name", FORMULAS)
def test_an_aggregate(name):
    assert FOUND.aggregates["ours"][name] == with_interval(FORMULAS[name], OURS)
    assert f"{FORMULAS[name](OURS):.4f}" in str(FOUND)


def test_the_probability_of_improvement_is_mann_and_whitneys():
    def formula(x, y):
        return stats.mannwhitneyu(x, y, method="asymptotic").statistic.mean() / (len(x) * len(y))

    assert FOUND.improvement("ours", "theirs") == with_interval(formula, OURS, THEIRS)
    costs = jaxrl.compare({"ours": OURS, "theirs": THEIRS}, "min:regret")
    assert costs.improvement("ours", "theirs").value == pytest.approx(formula(THEIRS, OURS))
    assert "optimality_gap" not in costs.aggregates["ours"]


def test_a_profile_is_the_share_above_each_threshold(tmp_path):
    shares = FOUND.profiles([0.5, 1])["ours"]
    assert shares.value == pytest.approx([np.mean(OURS > 0.5), np.mean(OURS > 1)])
    assert all(shares.low < shares.value)
    line = FOUND.plot_profiles(path=tmp_path / "profiles.png").lines[1]
    assert line.get_ydata() == pytest.approx([np.mean(x < THEIRS) for x in line.get_xdata()])
    assert len(FOUND.plot(path=tmp_path / "scores.png")) == 1


def test_envs_are_matched_by_name_and_tables_keep_text_as_text():
    scores = {"a_b|c": pd.DataFrame({"x": [2], "50%": [30]}), "[d]": {"50%": [20], "x": [0]}}
    found = jaxrl.compare(scores, normalize={"x": (0, 4), "50%": (10, 30)})
    assert found.to_markdown().splitlines()[::2] == [
        "| normalised score | IQM | median | mean | optimality gap |",
        r"| a\_b\|c | 0.7500 | 0.7500 | 0.7500 | 0.2500 |",
    ]
    lines = found.to_latex(by_env=True).splitlines()
    assert lines[2] == r"score & a\_b\textbar{}c & {[}d{]} \\"
    assert lines[5] == r"50\% & 30.00 & 20.00 \\"


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([[1, 2], [3, np.nan]], r"runs\['b'\]\[1, 1\] is nan"),
        ([[1, 2], [3]], "for unequal counts"),
        (np.ones((2, 2, 2)), r"scores of shape \(seeds,\) or \(seeds, envs\)"),
        ([[1, 2, 3]], "no run in column 2"),
    ],
    ids=range(4),
)
def test_scores_that_do_not_compare_are_refused(scores, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxrl.compare({"a": [[1, 2]], "b": scores})


def test_the_command_reads_a_table_of_scores(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    parts = {"ours": OURS, "theirs": THEIRS}
    frames = (pd.DataFrame(x).melt(var_name="Env").assign(Label=k) for k, x in parts.items())
    pd.concat(frames).rename(columns={"value": "Score"}).to_csv("s.csv", sep=";", decimal=",")
    main(["compare", "--scores", "s.csv", "--baseline", "theirs", "--table", "t.md", "--json"])
    chance = json.loads(capsys.readouterr().out)["improvements"]["ours"]["value"]
    assert chance == pytest.approx(FOUND.improvement("ours", "theirs").value)
    assert (tmp_path / "t.md").read_text(encoding="utf-8") == jaxrl.compare(parts).to_markdown()
