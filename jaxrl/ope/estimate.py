"""An estimate, and the bootstrap over episodes that gives it an interval."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.checks import check_number, check_size
from jaxrl.ope.log import Floats

# With more episodes than this, they are dealt at random into this many groups, which are then
# resampled. That has the same variance, and its cost does not grow with the episodes.
_GROUPS = 2000


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate:
    """What a policy would earn. NaN stands for a figure that is not defined.

    Attributes:
        value: The estimate: a reward per row, or a discounted return per episode.
        low: The lower end of the bootstrap's percentile interval.
        high: Its upper end.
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
        figures = f"{self.value:.6g}, from {self.low:.4g} to {self.high:.4g}"
        notes = "".join(f"\nWarning: {warning}" for warning in self.warnings)
        return f"Estimate({figures}; logged {self.logged:.4g}){notes}"


class Bootstrap:
    """Sums over resampled episodes. The first "resample" is the log itself."""

    def __init__(self, episodes: int, resamples: int, confidence: float, seed: int) -> None:
        check_resampling(resamples, confidence, seed)
        rng, groups = np.random.default_rng(seed), min(episodes, _GROUPS)
        self._group, self._confidence = rng.permutation(episodes) % groups, confidence
        draws = rng.integers(groups, size=(groups, resamples)) * resamples + np.arange(resamples)
        counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
        self._counts = np.column_stack([np.ones(groups), counts])
        self.sizes = self.sums(np.ones(episodes))

    def sums(self, values: NDArray[Any], episodes: NDArray[np.int64] | None = None) -> Floats:
        """Sums `values`, which has a row for each episode, or each of those given, per resample."""
        group, counts = self._group if episodes is None else self._group[episodes], self._counts
        if len(group) < len(counts):
            return np.asarray(counts[group].T @ values)
        width = values[0].size
        cells = (group[:, None] * width + np.arange(width)).ravel()
        grouped = np.bincount(cells, values.ravel(), len(counts) * width)
        return np.asarray(counts.T @ grouped.reshape(len(counts), *values.shape[1:]))

    def estimate(
        self, values: Floats, logged: Any, size: float = math.nan, warnings: Sequence[str] = ()
    ) -> Estimate:
        """Summarises the value of each resample. One that is not defined is left out."""
        drawn = values[1:][np.isfinite(values[1:])]
        low = high = error = math.nan
        if len(self._group) > 1 and len(drawn):
            (low, high), error = interval(drawn, self._confidence), float(drawn.std())
        return Estimate(float(values[0]), low, high, error, float(logged), size, tuple(warnings))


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
