"""Summaries of scores over seeds and tasks (Agarwal et al., 2021)."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def interquartile_mean(values: ArrayLike) -> float:
    """The mean without the lowest and highest quarters, each rounded down to whole values."""
    return float(_trimmed(np.ravel(values)))


def stratified(
    tasks: Sequence[NDArray[Any]], resamples: int, confidence: float, seed: int
) -> NDArray[np.float64]:
    """The interquartile mean of all tasks' scores, and the ends of its bootstrap interval.

    Each task has a row for each seed, which are resampled within that task, and a column for each
    moment. So the result has shape (3, moments). One seed for each task gives no interval.
    """
    rng = np.random.default_rng(seed)
    firsts = np.cumsum([0, *map(len, tasks)])
    draws = [rng.integers(a, b, (b - a, resamples)) for a, b in itertools.pairwise(firsts)]
    scores, index, tail = np.concatenate(tasks), np.concatenate(draws), (1 - confidence) / 2
    ends = np.array([np.quantile(_trimmed(moment[index]), [tail, 1 - tail]) for moment in scores.T])
    return np.vstack([_trimmed(scores), ends.T * (1 if len(scores) > len(tasks) else np.nan)])


def _trimmed(values: NDArray[Any]) -> Any:
    from scipy import stats  # It takes most of a second to import.

    return stats.trim_mean(values.astype(np.float64), 0.25)
