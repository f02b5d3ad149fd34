import math
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest

from jaxrl.experiment.history.history import History
from jaxrl.experiment.run import Result, Run


@pytest.fixture
def run():
    names = {"algorithm": {"name": "dqn"}, "env": {"name": "Somewhere"}}
    settings = names | {"seeds": [0, 1, 2, 3], "sweep": {}, "budget": "step"}
    run = Run(Result(history=History.of(settings, [])))
    run.history = [
        {"step": step, "seed": seed, "evaluation/return_mean": step * value, "loss": loss}
        for step, loss in [(1, math.nan), (2, 7.0)]
        for seed, value in enumerate([-100, 1, 1000, 2])
    ]
    yield run
    plt.close("all")


def test_it_draws_the_interquartile_mean_and_every_seed(run, tmp_path):
    axes = run.plot(path=tmp_path / "new" / "curve.png")
    curves = [line.get_ydata() for line in axes.lines]
    np.testing.assert_array_equal(curves, [[1.5, 3], [-100, -200], [1, 2], [1000, 2000], [2, 4]])
    assert axes.get_title() == "dqn on Somewhere, interquartile mean of 4 seeds"
    assert plt.imread(tmp_path / "new" / "curve.png").std() > 0


def test_several_metrics_get_a_panel_each(run):
    upper, lower = run.plot(["evaluation/return_mean", "loss"])
    assert (upper.get_ylabel(), lower.get_ylabel()) == ("evaluation return", "loss")
    assert lower.lines[0].get_xydata().tolist() == [[2, 7]]
    with pytest.raises(ValueError, match="ax must hold axes for each of 2 metrics"):
        run.plot(["loss", "loss"], ax=upper)


def test_any_metric_goes_on_given_axes_without_its_unmeasured_rows(run):
    axes = plt.subplots()[1]
    assert run.plot("loss", ax=axes) is axes
    assert axes.lines[0].get_xydata().tolist() == [[2, 7]]
    with pytest.raises(ValueError, match="metric must be one of evaluation/return_mean, loss"):
        run.plot("los")


def test_a_missing_extra_names_itself(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        run.plot()


def test_a_name_with_dollar_signs_stays_text(run, tmp_path):
    run.history = [row | {"profit_$_per_$": 1.0} for row in run.history]
    axes = run.plot("profit_$_per_$", path=tmp_path / "curve.png")
    assert axes.get_ylabel() == "profit_$_per_$"
