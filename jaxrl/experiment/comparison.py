"""`jaxrl.compare`: runs side by side, as a table and a plot."""

import dataclasses
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers import figures, pages
from jaxrl._helpers.checks import check_number
from jaxrl._helpers.extras import need
from jaxrl.experiment.history import plots, statistics
from jaxrl.experiment.history.best import check_direction, is_cost, key_of
from jaxrl.experiment.history.history import History
from jaxrl.experiment.history.sweeps import settings_text
from jaxrl.experiment.run import Run, history_of
from jaxrl.experiment.storage import descriptions, identity
from jaxrl.ope.estimate import check_resampling
from jaxrl.ope.findings import aligned, number_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The most points in a curve.
_MOMENTS = 200
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")


@dataclasses.dataclass(frozen=True)
class Score:
    """How the runs of one label ended.

    Attributes:
        value: The interquartile mean of every seed's last score, over all envs.
        low: The lower end of its interval; NaN if each env has one seed.
        high: The upper end.
        seeds: How many scores there are.
        failed: How many of those seeds diverged.
        steps: The least of the runs' lengths, in their budget's unit.
    """

    value: float
    low: float
    high: float
    seeds: int
    failed: int
    steps: int


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison(Mapping[str, Score]):
    """What `compare` returns: a mapping from labels to Scores. It prints as a table.

    Attributes:
        metric: The key of the history that is compared.
        confidence: The share of the resamples that an interval holds.
    """

    metric: str
    confidence: float
    _scores: Mapping[str, Score]
    _curves: Mapping[str, tuple[Any, Any]]
    _texts: Mapping[str, str]

    def __getitem__(self, label: str) -> Score:
        return self._scores[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._scores)

    def __len__(self) -> int:
        return len(self._scores)

    def __repr__(self) -> str:
        return "\n\n".join(["\n".join(aligned(self._table())), *self._remarks()])

    def _repr_html_(self) -> str:
        return pages.for_notebook([pages.table(self._table())], self._remarks())

    def _table(self) -> list[tuple[str, ...]]:
        interval, texts = f"{100 * self.confidence:g}% interval", self._texts
        rows: list[tuple[str, ...]] = [
            (texts["up"], "IQM", interval, "seeds", "failed", texts["across"])
        ]
        for label, own in self.items():
            ends = (
                "–" if math.isnan(own.low) else " to ".join(map(number_text, (own.low, own.high)))
            )
            counts = (f"{count:,}" for count in (own.seeds, own.failed, own.steps))
            rows.append((label, number_text(own.value), ends, *counts))
        return rows

    def _remarks(self) -> list[str]:
        has_failures = any(own.failed for own in self.values())
        return [
            "A failed seed counts as the worst score that any seed had in its env."
        ] * has_failures

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each label."""
        rows = [{"label": label} | dataclasses.asdict(own) for label, own in self.items()]
        return need("pandas", "DataFrames", "tables").DataFrame(rows).set_index("label")

    def plot(self, *, path: str | os.PathLike[str] | None = None) -> "tuple[Axes, ...]":
        """Draws the learning curves, and beside them the last scores, each with its interval.

        Args:
            path: Where to save the figure, in the format that its suffix names.

        Returns:
            The axes of each panel.
        """
        names = [f"{k} ({v.failed} failed)" if v.failed else k for k, v in self.items()]
        size = 7.4 + 0.075 * max(map(len, names)), max(3.4, 1 + 0.28 * len(self))
        figure, (curves, finals) = figures.pyplot().subplots(
            1, 2, figsize=size, width_ratios=[5, 2], layout="constrained"
        )
        looks = itertools.cycle(itertools.product(_DASHES, _COLOURS))
        for y, ((label, own), (dash, colour)) in enumerate(zip(self.items(), looks, strict=False)):
            places, (middle, low, high) = self._curves[label]
            marker = "o" if len(places) == 1 else None
            curves.plot(places, middle, dash, color=colour, linewidth=1.8, marker=marker, zorder=3)
            curves.fill_between(places, low, high, color=colour, alpha=0.16, linewidth=0)
            finals.plot([own.low, own.high], [y, y], dash, color=colour, linewidth=2.5)
            finals.plot(own.value, y, "o", color=colour)
        plots.style(curves, self._texts["across"], self._texts["up"])
        curves.set_title(self._texts["title"], fontsize="medium")
        finals.set_title(f"IQM, {100 * self.confidence:g}% interval", fontsize="medium")
        finals.set(xlabel=f"last {self._texts['up']}", ylim=(len(self) - 0.5, -0.5))
        finals.set_yticks(range(len(self)), names, parse_math=False)
        finals.tick_params(axis="y", length=0, labelleft=False, labelright=True)
        finals.locator_params(axis="x", nbins=4)
        finals.spines[["top", "right", "left"]].set_visible(False)
        finals.grid(axis="x", alpha=0.25)
        figures.as_written(curves, finals)
        if path is not None:
            figures.save(figure, path, close=True)
        return curves, finals


class _Curve(NamedTuple):
    """One seed's scores, which are NaN once it has diverged."""

    env: str
    places: NDArray[Any]
    scores: NDArray[np.float64]


def compare(
    runs: Mapping[str, Run | Sequence[Run]] | Run,
    metric: str | None = None,
    *,
    normalize: Mapping[str, tuple[float, float]] | None = None,
    resamples: int = 2000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Comparison:
    """Interquartile means over seeds and envs, with stratified bootstrap intervals.

    Args:
        runs: By label, a run, or a list of them: in several envs, or of more seeds. A sweep gets a
            label for each combination of values, and may be passed alone.
        metric: A key of the history. By default the evaluation's return; failing that the
            training episodes', the held-out loss or the loss. If a seed has failed, a key of your
            own needs "max:" or "min:" before it, to say which way is better.
        normalize: For each env's name, the scores that count as 0 and as 1. Several envs need it.
        resamples: How often each env's seeds are resampled.
        confidence: The share of the resamples that an interval holds.
        seed: The source of the resamples.
    """
    check_resampling(resamples, confidence, seed)
    labelled = _labelled(runs)
    every = [run for own in labelled.values() for run in own]
    shared = sorted(set.intersection(*(set(plots.keys_of(run)) for run in every)))
    rule = plots.main_metric(shared) if metric is None else metric
    plots.check_metric(metric := key_of(rule) if isinstance(rule, str) else rule, shared)
    envs = _envs(labelled, normalize)

    curves = {k: [c for run in own for c in _curves(k, run, metric)] for k, own in labelled.items()}
    worst = {}
    for env in envs:
        seen = np.concatenate([c.scores for own in curves.values() for c in own if c.env == env])
        if np.isnan(seen).any():
            check_direction("a failed seed counts as the worst, but metric", rule)
        pick = np.fmax if is_cost(rule) else np.fmin
        worst[env] = pick.reduce(seen)

    def summary(own: list[_Curve], places: Any) -> NDArray[np.float64]:
        tasks = []
        for env in envs:
            low, high = normalize[env] if normalize else (0, 1)
            filled = [
                np.interp(places, curve.places, np.nan_to_num(curve.scores, nan=worst[env]))
                for curve in own
                if curve.env == env
            ]
            tasks.append((np.array(filled) - low) / (high - low))
        return statistics.stratified(tasks, resamples, confidence, seed)

    scores, lines = {}, {}
    for label, own in curves.items():
        failed = [bool(np.isnan(curve.scores[-1])) for curve in own]
        sound = [curve for curve, bad in zip(own, failed, strict=True) if not bad] or own
        steps = min(curve.places[-1] for curve in sound)
        places = np.unique(np.concatenate([curve.places for curve in own]))
        places = places[(places >= min(max(c.places[0] for c in own), steps)) & (places <= steps)]
        places = places[np.unique(np.linspace(0, len(places) - 1, _MOMENTS).round().astype(int))]
        lines[label] = places, summary(own, places)
        value, low, high = summary(own, [np.inf])[:, 0].tolist()
        scores[label] = Score(value, low, high, len(own), sum(failed), int(steps))
    texts = {
        "title": envs[0] if len(envs) == 1 else f"{len(envs)} envs",
        "across": " or ".join(dict.fromkeys(run.unit_name for run in every)),
        "up": "normalised " * bool(normalize) + plots.name_of(metric),
    }
    return Comparison(metric, confidence, scores, lines, texts)


def _labelled(runs: Any) -> dict[str, list[History]]:
    """Histories with no sweep, by label."""
    if isinstance(runs, Run):
        history = history_of(runs)
        runs = {"" if len(history.members.points) > 1 else history.title: runs}
    if not isinstance(runs, Mapping) or not runs:
        raise TypeError(f"runs must map labels to runs, got {runs!r}")
    labelled: dict[str, list[History]] = {}
    for label, given in runs.items():
        own = [given] if isinstance(given, Run) else given
        if not (isinstance(own, Sequence) and own and all(isinstance(run, Run) for run in own)):
            raise TypeError(f"runs[{label!r}] must be a Run or a list of them, got {given!r}")
        for point, part in (pair for run in own for pair in history_of(run).by_point()):
            name = ", ".join(filter(None, [str(label), settings_text(point)]))
            labelled.setdefault(name, []).append(part)
    for label, parts in labelled.items():
        _check_pool(label, parts)
    if len({run.unit for own in labelled.values() for run in own}) > 1:
        raise ValueError("runs has budgets of steps and of episodes, which do not compare")
    return labelled


def _check_pool(label: str, parts: Sequence[History]) -> None:
    """Refuses runs in one env that are not further seeds of one experiment."""
    firsts: dict[str, History] = {}
    seen = set()
    for part in parts:
        first = firsts.setdefault(part.place, part)
        lines = list(descriptions.differences(_experiment(first), _experiment(part)))
        for name in ("algorithm", "env"):
            was, now = (own.settings.get("code", {}).get(name, {}) for own in (first, part))
            lines += identity.differences(identity.shared_by_seeds(was), now)
        if lines:
            what = f"runs[{label!r}] has runs in {part.place} that differ in more than their seeds"
            raise ValueError("\n  ".join([f"{what}; give each a label of its own:", *lines]))
        for seed in part.members.seeds:
            if (part.place, seed) in seen:
                raise ValueError(
                    f"runs[{label!r}] has seed {seed} twice with the same settings, which would "
                    "narrow its interval; give each run other seeds"
                )
            seen.add((part.place, seed))


def _experiment(run: History) -> dict[str, Any]:
    """The settings that all seeds of an experiment share."""
    swept = {name: float(str(np.float32(x[0]))) for name, x in run.members.sweep.items()}
    shared = {name: run.settings.get(name) for name in ("algorithm", "env", "loop")}
    return shared | {"config": run.settings["config"] | swept}


def _envs(labelled: Mapping[str, Sequence[History]], normalize: Any) -> list[str]:
    """The envs' names, after checking that the labels can be compared in them."""
    envs = list(dict.fromkeys(run.place for own in labelled.values() for run in own))
    for label, own in labelled.items():
        for env in [env for env in envs if env not in {run.place for run in own}]:
            raise ValueError(f"runs[{label!r}] has no run in {env}, but another label has")
    if not isinstance(normalize, Mapping | None):
        raise TypeError(f"normalize must map envs' names to pairs of scores, got {normalize!r}")
    for env in envs if normalize is not None or len(envs) > 1 else ():
        pair: Any = (normalize or {}).get(env)
        if np.shape(pair) != (2,) or pair[0] == pair[1]:
            raise ValueError(
                f"normalize[{env!r}] must be the two scores that count as 0 and as 1, such as a "
                f"random policy's and an expert's; got {pair!r}"
            )
        check_number(f"normalize[{env!r}]", np.asarray(pair))
    return envs


def _curves(label: str, run: History, metric: str) -> Iterator[_Curve]:
    for i, seed in enumerate(run.members.seeds):
        points = [
            (row[run.unit], math.nan if row.get("diverged") else row[metric])
            for row in run.of_member(i)
            if row.get("diverged") or math.isfinite(row.get(metric, math.nan))
        ]
        if not points:
            raise ValueError(
                f"seed {seed} of runs[{label!r}] has no value of {metric} yet; train on, or give "
                "another metric, such as training/episode_return_mean"
            )
        yield _Curve(run.place, *np.array(points, np.float64).T)
