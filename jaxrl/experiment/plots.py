"""Learning curves."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxrl import figures
from jaxrl.experiment.folder import Row
from jaxrl.experiment.rows import target_keys

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RETURNS = {"evaluation/return_mean": "evaluation", "training/episode_return_mean": "training"}


def interquartile_mean(values: ArrayLike) -> float:
    """The mean without the lowest and highest quarters, each rounded down to whole values."""
    ordered = np.sort(np.ravel(values))
    cut = len(ordered) // 4
    return float(ordered[cut : len(ordered) - cut].mean())


def learning_curve(
    history: Sequence[Row],
    texts: Mapping[str, str],
    unit: str,
    metric: str | None,
    path: str | os.PathLike[str] | None,
    ax: "Axes | None",
) -> "Axes":
    """See `Run.plot`."""
    keys = sorted({key for row in history for key in row} - {"step", "seed"})
    if not keys:
        raise ValueError("this run has no history to plot")
    if metric is None and not _RETURNS.keys() & keys:
        metric = "training/train_loss_mean"
    if metric is not None and metric not in keys:
        raise ValueError(f"metric must be one of {', '.join(keys)}; got {metric!r}")
    labels = {metric: metric} if metric else _returns(keys)

    plt, is_ours = figures.pyplot(), ax is None
    axes: Any = plt.subplots(figsize=(6.4, 4), layout="constrained")[1] if is_ours else ax
    seeds = sorted({row["seed"] for row in history})
    for key, label in labels.items():
        rows = [row for row in history if np.isfinite(row.get(key, np.nan))]
        by_place: dict[int, list[float]] = {}
        for row in rows:
            by_place.setdefault(row[unit], []).append(row[key])
        middle = [interquartile_mean(values) for values in by_place.values()]
        style = {"linewidth": 2, "marker": "."} if len(middle) <= 50 else {"linewidth": 1}
        (line,) = axes.plot(list(by_place), middle, label=label, zorder=3, **style)
        for seed in seeds if len(seeds) > 1 else ():
            points = [(row[unit], row[key]) for row in rows if row["seed"] == seed]
            axes.plot(*zip(*points, strict=True), color=line.get_color(), alpha=0.2, linewidth=0.8)

    several = f", interquartile mean of {len(seeds)} seeds" if len(seeds) > 1 else ""
    axes.set(
        title=texts["title"] + several, xlabel=texts["xlabel"], ylabel=metric or "episode return"
    )
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.locator_params(axis="x", nbins=5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if metric is None:
        axes.legend(frameon=False)
    if path is not None:
        figures.save(axes.figure, path, close=is_ours)
    return axes


def _returns(keys: Sequence[str]) -> dict[str, str]:
    """The keys that hold returns, with their labels."""
    targets = {key: f"target {target}" for target, key in target_keys(keys).items()}
    labels = {key: label for key, label in _RETURNS.items() if key in keys}
    if targets:
        labels.pop("evaluation/return_mean", None)  # It repeats one of them.
    return targets | labels
