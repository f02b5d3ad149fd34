"""Learning curves."""

import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl._helpers import figures
from jaxrl._helpers.checks import nearest
from jaxrl.experiment.history.entries import target_keys
from jaxrl.experiment.history.history import History
from jaxrl.experiment.history.statistics import interquartile_mean
from jaxrl.experiment.history.sweeps import settings_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RETURNS = {"evaluation/return_mean": "evaluation", "training/episode_return_mean": "training"}
_LOSSES = {"evaluation/held_out_loss": "held-out loss", "training/train_loss_mean": "training loss"}
# The keys that say most about how a run does, in that order, with their names.
MAIN_KEYS = {key: f"{kind} return" for key, kind in _RETURNS.items()} | _LOSSES


def panels(
    history: History, metrics: Sequence[str], path: str | os.PathLike[str] | None, axes: Any
) -> "tuple[Axes, ...]":
    """A learning curve for each metric, one below another."""
    if not metrics:
        raise ValueError("metric is an empty list")
    for metric in metrics:
        check_metric(metric, keys_of(history))
    if is_ours := axes is None:
        size = 6.4, 1 + 2.2 * len(metrics)
        grid = figures.pyplot().subplots(
            len(metrics), sharex=True, figsize=size, layout="constrained"
        )
        axes = grid[1]
    if len(axes := np.ravel(axes)) != len(metrics):
        raise ValueError(f"ax must hold axes for each of {len(metrics)} metrics, got {len(axes)}")
    for i, (metric, own) in enumerate(zip(metrics, axes, strict=True)):
        learning_curve(history, metric, None, own)
        if is_ours:
            own.label_outer()
            own.title.set_visible(i == 0)
    if path is not None:
        figures.save(axes[0].figure, path, close=is_ours)
    return tuple(axes)


def learning_curve(
    history: History, metric: str | None, path: str | os.PathLike[str] | None, ax: "Axes | None"
) -> "Axes":
    """See `Run.plot`."""
    keys, points = keys_of(history), history.by_point()
    if metric is None and len(points) > 1:
        metric = main_metric(_with_curves(history, keys) or keys)
    elif metric is None and not _RETURNS.keys() & keys:
        metric = "training/train_loss_mean"
    if metric is not None:
        check_metric(metric, keys)
    labels = {metric: metric} if metric else _returns(keys)

    plt, is_ours = figures.pyplot(), ax is None
    axes: Any = plt.subplots(figsize=(6.4, 4), layout="constrained")[1] if is_ours else ax
    for point, part in points:
        for key, label in labels.items():
            _draw(axes, part, key, settings_text(point) or label)
    seeds = len(history.members.seeds)
    several = f", interquartile mean of {seeds} seeds" if seeds > 1 else ""
    failed = f"\n{len(history.failed)} failed, and left out from then on" if history.failed else ""
    style(axes, history.unit_name, name_of(metric) if metric else "episode return")
    axes.set_title(history.title + several + failed)
    if metric is None or len(points) > 1:
        axes.legend(frameon=False)
    figures.as_written(axes)
    if path is not None:
        figures.save(axes.figure, path, close=is_ours)
    return axes


def keys_of(history: History) -> list[str]:
    """The keys of a run's history that can be plotted."""
    keys = sorted({key for row in history.rows for key in row} - {"step", "seed"})
    if not keys:
        raise ValueError("this run has no history to plot")
    return keys


def main_metric(keys: Collection[str]) -> str:
    """The key that says most about how well a run does."""
    return next((key for key in MAIN_KEYS if key in keys), "evaluation/return_mean")


def check_metric(metric: str, keys: Collection[str]) -> None:
    """Checks an argument named `metric`."""
    if metric not in keys:
        raise ValueError(
            f"metric must be one of {', '.join(keys)}; got {metric!r}{nearest(metric, keys)}"
        )


def name_of(metric: str) -> str:
    """A key of the history, for an axis."""
    return MAIN_KEYS.get(metric, metric)


def style(axes: Any, across: str, up: str) -> None:
    """What all learning curves have in common."""
    axes.set(xlabel=across, ylabel=up)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.locator_params(axis="x", nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _with_curves(history: History, keys: Sequence[str]) -> list[str]:
    """The main keys that have more than one point, as a gymnasium env's evaluation may not."""
    rows = history.of_member(0)
    counts = {key: np.isfinite([row.get(key, np.nan) for row in rows]).sum() for key in MAIN_KEYS}
    return [key for key in keys if counts.get(key, 0) > 1]


def _draw(axes: Any, history: History, key: str, label: str) -> None:
    rows = [r for r in history.rows if np.isfinite(r.get(key, np.nan)) and not r.get("diverged")]
    by_place: dict[int, list[float]] = {}
    for row in rows:
        by_place.setdefault(row[history.unit], []).append(row[key])
    places = sorted(by_place)
    middle = [interquartile_mean(by_place[place]) for place in places]
    look = {"linewidth": 2, "marker": "."} if len(middle) <= 50 else {"linewidth": 1}
    (line,) = axes.plot(places, middle, label=label, zorder=3, **look)
    for seed in history.members.seeds if len(history.members.seeds) > 1 else ():
        points = [(row[history.unit], row[key]) for row in rows if row["seed"] == seed]
        axes.plot(*zip(*points, strict=True), color=line.get_color(), alpha=0.2, linewidth=0.8)


def _returns(keys: Sequence[str]) -> dict[str, str]:
    """The keys that hold returns, with their labels."""
    targets = {key: f"target {target}" for target, key in target_keys(keys).items()}
    labels = {key: label for key, label in _RETURNS.items() if key in keys}
    if targets:
        labels.pop("evaluation/return_mean", None)  # It repeats one of them.
    return targets | labels
