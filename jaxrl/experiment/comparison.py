"""`jaxrl.compare`: runs side by side, as tables and plots."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxrl._helpers import figures, pages, typeset
from jaxrl._helpers.checks import check_choice, check_number
from jaxrl._helpers.extras import need
from jaxrl.experiment import entrants
from jaxrl.experiment.history import plots, statistics
from jaxrl.experiment.history.best import check_direction, is_cost, key_of
from jaxrl.experiment.run import Run
from jaxrl.ope.estimate import check_resampling
from jaxrl.ope.findings import aligned, number_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The most points in a curve.
_MOMENTS = 200
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")
_TITLES = {"iqm": "IQM", "optimality_gap": "optimality gap"}


class Interval(NamedTuple):
    """A figure, and the ends of its bootstrap interval, which are NaN if each env has one seed."""

    value: Any
    low: Any
    high: Any

    def __str__(self) -> str:
        if np.ndim(self.value):
            return repr(self)
        return number_text(self.value) + (_ends(self) and f" ({_ends(self)})")


@dataclasses.dataclass(frozen=True)
class Score:
    """How the runs of one label ended.

    Attributes:
        value: The interquartile mean of every seed's last score, over all envs.
        low: The lower end of its interval; NaN if each env has one seed.
        high: The upper end.
        seeds: How many scores there are.
        failed: How many of those seeds diverged.
        steps: The least of the runs' lengths, in their budget's unit; 0 for plain scores.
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
    _finals: Mapping[str, Mapping[str, NDArray[np.float64]]]  # By label and env, not normalised.
    _scales: Mapping[str, tuple[float, float]] | None  # None if the scores have no 0 and 1.
    _rule: str | None  # The metric, unless higher is known to be better.
    _resampling: tuple[int, float, int]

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

    @functools.cached_property
    def aggregates(self) -> dict[str, dict[str, Interval]]:
        """For each label its `iqm`, `median` and `mean`; and if normalised, `optimality_gap`."""
        names = [x for x in statistics.AGGREGATES if self._scales or x != "optimality_gap"]
        return {
            label: {x: self._figure(self._tasks(label), statistics.AGGREGATES[x]) for x in names}
            for label in self
        }

    def improvement(self, label: str, over: str) -> Interval:
        """The probability that a seed of one label beats a seed of another, in a random env."""
        check_choice("label", label, list(self))
        check_choice("over", over, list(self))
        tasks, others = ([self._sign * x for x in self._tasks(own)] for own in (label, over))
        return Interval(*statistics.improvement(tasks, others, *self._resampling).tolist())

    def profiles(self, thresholds: ArrayLike) -> dict[str, Interval]:
        """For each label, arrays of the share of its scores that are better than each threshold."""
        check_number("thresholds", bars := np.ravel(thresholds))
        found = {}
        for label in self:
            beats = [self._sign * (x[:, None] - bars) > 0 for x in self._tasks(label)]
            found[label] = Interval(
                *statistics.stratified(beats, *self._resampling, statistics.mean)
            )
        return found

    def to_markdown(self, *, by_env: bool = False) -> str:
        """A table of each label's `aggregates`; or `by_env`, of its mean in each env's own unit."""
        return typeset.markdown(self._for_paper(by_env))

    def to_latex(self, *, by_env: bool = False) -> str:
        """Like `to_markdown`, as a `tabular` that needs the package booktabs."""
        return typeset.latex(self._for_paper(by_env))

    @property
    def _sign(self) -> int:
        if self._rule is not None:
            check_direction("metric", self._rule)
        return -1 if self._rule and is_cost(self._rule) else 1

    def _tasks(self, label: str) -> list[NDArray[np.float64]]:
        return [_scaled(scores, env, self._scales) for env, scores in self._finals[label].items()]

    def _figure(self, tasks: statistics.Tasks, aggregate: Any) -> Interval:
        found = statistics.stratified([x[:, None] for x in tasks], *self._resampling, aggregate)
        return Interval(*found[:, 0].tolist())

    def _for_paper(self, by_env: bool) -> list[list[str]]:
        corner, rows = self._texts["up"], self.aggregates
        if by_env:
            corner = plots.name_of(self.metric)
            rows = {
                env: {k: self._figure([x[env]], statistics.mean) for k, x in self._finals.items()}
                for env in next(iter(self._finals.values()))
            }
        header = [x if by_env else _TITLES.get(x, x) for x in next(iter(rows.values()))]
        body = [[name, *map(str, row.values())] for name, row in rows.items()]
        return [[corner, *header], *body]

    def _table(self) -> list[tuple[str, ...]]:
        interval, texts = f"{100 * self.confidence:g}% interval", self._texts
        others = list(statistics.AGGREGATES)[1:] if self._scales else []
        titles = ("IQM", interval, *(_TITLES.get(x, x) for x in others))
        rows: list[tuple[str, ...]] = [(texts["up"], *titles, "seeds", "failed", texts["across"])]
        for label, own in self.items():
            more = (number_text(self.aggregates[label][name].value) for name in others)
            counts = f"{own.seeds:,}", f"{own.failed:,}", f"{own.steps:,}" if own.steps else "–"
            rows.append((label, number_text(own.value), _ends(own) or "–", *more, *counts))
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
        widths = [5, 2] if self._curves else [2]
        size = 0.4 + sum(widths) + 0.075 * max(map(len, names)), max(3.4, 1 + 0.28 * len(self))
        figure, panels = figures.pyplot().subplots(
            1, len(widths), figsize=size, width_ratios=widths, layout="constrained", squeeze=False
        )
        curves, finals = panels[0, 0], panels[0, -1]
        for y, ((label, own), (dash, colour)) in enumerate(
            zip(self.items(), _looks(), strict=False)
        ):
            if label in self._curves:
                _draw_band(curves, *self._curves[label], dash, colour)
            finals.plot([own.low, own.high], [y, y], dash, color=colour, linewidth=2.5)
            finals.plot(own.value, y, "o", color=colour)
        if self._curves:
            plots.style(curves, self._texts["across"], self._texts["up"])
            curves.set_title(self._texts["title"], fontsize="medium")
        finals.set_title(f"IQM, {100 * self.confidence:g}% interval", fontsize="medium")
        finals.set(xlabel=f"last {self._texts['up']}", ylim=(len(self) - 0.5, -0.5))
        finals.set_yticks(range(len(self)), names, parse_math=False)
        finals.tick_params(axis="y", length=0, labelleft=False, labelright=True)
        finals.locator_params(axis="x", nbins=4)
        finals.spines[["top", "right", "left"]].set_visible(False)
        finals.grid(axis="x", alpha=0.25)
        figures.as_written(*panels[0])
        if path is not None:
            figures.save(figure, path, close=True)
        return tuple(panels[0])

    def plot_profiles(self, *, path: str | os.PathLike[str] | None = None) -> "Axes":
        """Draws `profiles` over the range of the scores, and saves the figure to any `path`."""
        scores = np.concatenate([task for label in self for task in self._tasks(label)])
        margin = 0.02 * (np.ptp(scores) or 1)
        thresholds = np.linspace(scores.min() - margin, scores.max() + margin, _MOMENTS)
        found = self.profiles(thresholds)
        figure, axes = figures.pyplot().subplots(figsize=(6, 3.6), layout="constrained")
        for own, look in zip(found.values(), _looks(), strict=False):
            _draw_band(axes, thresholds, own, *look)
        better = "above" if self._sign > 0 else "below"
        axes.set(xlabel=self._texts["up"], ylabel=f"share of scores {better} that")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        for text in axes.legend(axes.lines, list(self), frameon=False).get_texts():
            text.set_parse_math(False)
        figures.as_written(axes)
        if path is not None:
            figures.save(figure, path, close=True)
        return axes


def _looks() -> Iterator[tuple[str, str]]:
    return itertools.cycle(itertools.product(_DASHES, _COLOURS))


def _draw_band(axes: Any, places: Any, band: Any, dash: str, colour: str) -> None:
    (middle, low, high), marker = band, "o" if len(places) == 1 else None
    axes.plot(places, middle, dash, color=colour, linewidth=1.8, marker=marker, zorder=3)
    axes.fill_between(places, low, high, color=colour, alpha=0.16, linewidth=0)


def _ends(own: Score | Interval) -> str:
    return "" if math.isnan(own.low) else " to ".join(map(number_text, (own.low, own.high)))


def _scaled(scores: Any, env: str, scales: Any) -> NDArray[np.float64]:
    low, high = scales[env] if scales else (0, 1)
    return np.asarray((np.asarray(scores) - low) / (high - low))


def compare(
    runs: Mapping[str, Run | Sequence[Run] | Mapping[str, Any] | ArrayLike] | Run,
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
            label for each combination of values, and may be passed alone. Last scores from
            elsewhere are an array of shape (seeds,) or (seeds, envs). A dict or a DataFrame gives
            either kind by the name of its env, or of a variant of one.
        metric: A key of the history. By default the evaluation's return; failing that the
            training episodes', the held-out loss or the loss. If a seed has failed, a key of your
            own needs "max:" or "min:" before it, to say which way is better.
        normalize: For each env's name, the scores that count as 0 and as 1. Several envs need it,
            unless all scores are plain ones, which are then taken to be normalised.
        resamples: How often each env's seeds are resampled.
        confidence: The share of the resamples that an interval holds.
        seed: The source of the resamples.
    """
    check_resampling(resamples, confidence, seed)
    labelled = entrants.by_label(runs)
    if every := entrants.histories(labelled):
        shared = sorted(set.intersection(*(set(plots.keys_of(run)) for run in every)))
        rule = plots.main_metric(shared) if metric is None else metric
        plots.check_metric(metric := key_of(rule) if isinstance(rule, str) else rule, shared)
    else:
        metric = key_of(rule := metric or "max:score")
    envs = entrants.envs(labelled, normalize)

    curves = {
        label: [curve for entry in own for curve in entrants.curves(label, entry, metric)]
        for label, own in labelled.items()
    }
    worst = {}
    for env in envs:
        seen = np.concatenate([c.scores for own in curves.values() for c in own if c.env == env])
        if np.isnan(seen).any():
            check_direction("a failed seed counts as the worst, but metric", rule)
        pick = np.fmax if is_cost(rule) else np.fmin
        worst[env] = pick.reduce(seen)

    def at(own: list[entrants.Curve], places: Any) -> dict[str, NDArray[np.float64]]:
        filled: dict[str, Any] = {env: [] for env in envs}
        for env, known, seen in own:
            filled[env].append(np.interp(places, known, np.nan_to_num(seen, nan=worst[env])))
        return {env: np.array(rows) for env, rows in filled.items()}

    def summary(own: list[entrants.Curve], places: Any) -> NDArray[np.float64]:
        tasks = [_scaled(rows, env, normalize) for env, rows in at(own, places).items()]
        return statistics.stratified(tasks, resamples, confidence, seed)

    scores, lines, finals = {}, {}, {label: at(own, np.inf) for label, own in curves.items()}
    for label, own in curves.items():
        failed = [bool(np.isnan(curve.scores[-1])) for curve in own]
        sound = [curve for curve, bad in zip(own, failed, strict=True) if not bad] or own
        steps = min(curve.places[-1] for curve in sound)
        places = np.unique(np.concatenate([curve.places for curve in own]))
        places = places[(places >= min(max(c.places[0] for c in own), steps)) & (places <= steps)]
        places = places[np.unique(np.linspace(0, len(places) - 1, _MOMENTS).round().astype(int))]
        if all(entry.history is not None for entry in labelled[label]):
            lines[label] = places, summary(own, places)
        value, low, high = summary(own, [np.inf])[:, 0].tolist()
        scores[label] = Score(value, low, high, len(own), sum(failed), int(steps))
    texts = {
        "title": envs[0] if len(envs) == 1 else f"{len(envs)} envs",
        "across": " or ".join(dict.fromkeys(run.unit_name for run in every)) or "steps",
        "up": "normalised " * bool(normalize) + plots.name_of(metric),
    }
    is_normalised = not every and len(envs) > 1 and not is_cost(rule)
    scales = normalize or (dict.fromkeys(envs, (0, 1)) if is_normalised else None)
    told = finals, scales, None if normalize else rule, (resamples, confidence, seed)
    return Comparison(metric, confidence, scores, lines, texts, *told)
