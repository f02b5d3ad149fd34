"""An estimate, and the resampling of episodes that gives it an interval."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.checks import check_number, check_size
from jaxrl.ope.log import Floats
from jaxrl.ope.unsupported import Unsupported

# With more episodes than this, they are dealt at random into this many groups, which are then
# resampled. That has the same variance, and its cost does not grow with the episodes.
_GROUPS = 2000


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate:
    """What a policy would earn. NaN stands for a figure that is not defined, or not known.

    Attributes:
        value: The estimate: a reward per row, or a discounted return per episode.
        low: The lower end of its interval.
        high: The upper end.
        std_error: The standard deviation over the resamples.
        logged: What the logging policy earned, in the same unit.
        effective_size: How many equally weighted rows, or episodes, would be as informative.
        warnings: Reasons to doubt it.
    """

    value: float
    low: float
    high: float
    std_error: float
    logged: float
    effective_size: float = math.nan
    warnings: tuple[str, ...] = ()

    @property
    def ratio(self) -> float:
        """`value` over `logged`, if that is above 0: 1.1 is 10% better than the logging policy."""
        return self.value / self.logged if self.logged >= 1e-6 else math.nan

    def __repr__(self) -> str:
        ends = (
            "with no interval"
            if math.isnan(self.low)
            else f"from {self.low:.4g} to {self.high:.4g}"
        )
        notes = "".join(f"\nWarning: {warning}" for warning in self.warnings)
        return f"Estimate({self.value:.6g}, {ends}; logged {self.logged:.4g}){notes}"


@dataclasses.dataclass(frozen=True)
class Resampled:
    """An estimator's answer for the log itself, and then for each resample of its episodes.

    Two of these from one log and seed have the same resamples, so their difference is paired.

    Attributes:
        values: The answers. One that is not defined is NaN.
        logged: What the logging policy earned in each.
        episodes: The log's episodes.
        confidence: The interval's.
        size: The effective size.
        warnings: Reasons to doubt it.
        margins: What the interval gains below and above, for outcomes too rare to be resampled.
        are_refits: Whether each resample had a model of its own. Those are too few for quantiles.
        guessed: The part of it that the logs cannot speak for.
    """

    values: Floats
    logged: Floats
    episodes: int
    confidence: float
    size: float = math.nan
    warnings: Sequence[str] = ()
    margins: tuple[float, float] = (0.0, 0.0)
    are_refits: bool = False
    guessed: Unsupported | None = None

    def estimate(self) -> Estimate:
        """A percentile interval, widened as a t interval is; or from refits, a t interval."""
        from scipy.special import ndtri, stdtrit

        value, drawn = float(self.values[0]), self.values[1:][np.isfinite(self.values[1:])]
        low = high = error = math.nan
        if self.episodes > 1 and len(drawn) > 1 and not math.isnan(self.margins[0]):
            count, level = min(self.episodes, _GROUPS), (1 + self.confidence) / 2
            error, unbiased = float(drawn.std(ddof=self.are_refits)), math.sqrt(count / (count - 1))
            if self.are_refits:
                below = above = unbiased * error * stdtrit(min(count, len(drawn)) - 1, level)
            else:
                ends = interval(drawn, self.confidence)
                stretch = unbiased * stdtrit(count - 1, level) / ndtri(level)
                below, above = stretch * np.maximum([value - ends[0], ends[1] - value], 0)
            room = np.add(self.margins, self.guessed.margins if self.guessed else 0)
            low, high = value - below - room[0], value + above + room[1]
        figures = value, float(low), float(high), error, float(self.logged[0]), self.size
        return Estimate(*figures, tuple(dict.fromkeys(self.warnings)))

    def replace(self, **changes: Any) -> "Resampled":
        return dataclasses.replace(self, **changes)

    def moved_to(self, value: float) -> "Resampled":
        """A biased estimate, with this unbiased one's interval. Its own would miss the bias."""
        return self.replace(values=np.append(value, self.values[1:]))

    def minus(self, other: "Resampled | None") -> "Resampled":
        """The difference from another policy's answer, or from what the logging policy earned."""
        if other is None:
            return self.replace(values=_gap(self.values, self.logged), logged=0 * self.logged)
        count = min(len(self.values), len(other.values))  # Refits are of the first resamples.
        mine, theirs = self.guessed, other.guessed and other.guessed.negated()
        return self.replace(
            values=_gap(self.values[:count], other.values[:count]),
            logged=0 * self.logged[:count],
            are_refits=self.are_refits or other.are_refits,
            guessed=mine.plus(theirs) if mine and theirs else mine or theirs,
            size=min(self.size, other.size),
            warnings=[*self.warnings, *other.warnings],
            margins=(self.margins[0] + other.margins[1], self.margins[1] + other.margins[0]),
        )


def _gap(values: Floats, others: Floats) -> Floats:
    """Their difference, or 0 where that is only the rounding of float32 propensities."""
    return np.where(np.isclose(values, others, rtol=1e-6, atol=0), 0, values - others)


class Bootstrap:
    """Sums over resampled episodes. The first "resample" is the log itself."""

    def __init__(self, episodes: int, resamples: int, confidence: float, seed: int) -> None:
        check_resampling(resamples, confidence, seed)
        rng, groups = np.random.default_rng(seed), min(episodes, _GROUPS)
        self._group, self.confidence = rng.permutation(episodes) % groups, confidence
        draws = rng.integers(groups, size=(groups, resamples)) * resamples + np.arange(resamples)
        counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
        self._counts = np.column_stack([np.ones(groups), counts])
        self.sizes = self.sums(np.ones(episodes))

    def counts(self, resample: int) -> NDArray[np.int64]:
        """How often each episode is in one resample."""
        return np.asarray(self._counts[self._group, resample], np.int64)

    def sums(self, values: NDArray[Any], episodes: NDArray[np.int64] | None = None) -> Floats:
        """Sums `values`, which has a row for each episode, or each of those given, per resample."""
        group, counts = self._group if episodes is None else self._group[episodes], self._counts
        if len(group) < len(counts):
            return np.asarray(counts[group].T @ values)
        width = values[0].size
        cells = (group[:, None] * width + np.arange(width)).ravel()
        grouped = np.bincount(cells, values.ravel(), len(counts) * width)
        return np.asarray(counts.T @ grouped.reshape(len(counts), *values.shape[1:]))


def interval(values: Floats, confidence: float) -> tuple[float, float]:
    """The central range that holds that share of the values."""
    low, high = np.quantile(values, [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)


def check_resampling(resamples: Any, confidence: Any, seed: Any) -> None:
    """Checks the arguments of these names."""
    check_size("resamples", resamples, low=20, high=20_000)
    check_number("confidence", confidence, high=1, above=0)
    check_size("seed", seed, low=0)
    if confidence == 1:
        raise ValueError("confidence must be below 1, such as 0.95")
