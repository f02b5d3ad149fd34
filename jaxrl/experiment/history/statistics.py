"""Summaries of scores over seeds and tasks (Agarwal et al., 2021).

A task is an array with a row for each seed. Seeds are resampled within their task, so one seed
for each task gives no interval.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Tasks = Sequence[NDArray[Any]]


def interquartile_mean(values: ArrayLike) -> float:
    """The mean without the lowest and highest quarters, each rounded down to whole values."""
    return float(_pooled([np.ravel(values)]))


def _pooled(tasks: Tasks) -> Any:
    from scipy import stats  # It takes most of a second to import.

    return stats.trim_mean(np.concatenate(tasks, dtype=np.float64), 0.25)


def mean(tasks: Tasks) -> Any:
    """The mean of the tasks' means."""
    return np.mean([task.mean(axis=0) for task in tasks], axis=0)


AGGREGATES: dict[str, Callable[[Tasks], Any]] = {
    "iqm": _pooled,
    "median": lambda tasks: np.median([task.mean(axis=0) for task in tasks], axis=0),
    "mean": mean,
    "optimality_gap": lambda tasks: 1 - mean([np.minimum(task, 1) for task in tasks]),
}


def stratified(
    tasks: Tasks,
    resamples: int,
    confidence: float,
    seed: int,
    aggregate: Callable[[Tasks], Any] = _pooled,
) -> NDArray[np.float64]:
    """An aggregate and the ends of its bootstrap interval, for each column: shape (3, columns)."""
    draws = _draws(tasks, resamples, seed)
    resampled = [
        aggregate([task[index, column] for task, index in zip(tasks, draws, strict=True)])
        for column in range(tasks[0].shape[1])
    ]
    return np.vstack([aggregate(tasks), _ends(resampled, confidence, tasks)])


def improvement(
    tasks: Tasks, others: Tasks, resamples: int, confidence: float, seed: int
) -> NDArray[np.float64]:
    """The chance that a seed beats one of the others', in a random task; and its interval.

    Here a task is a vector. A tie counts as half, and the two sides are resampled apart.
    """
    draws = _draws([*tasks, *others], resamples, seed)
    shares = [(x[:, None] == np.arange(len(x))[:, None]).mean(axis=0) for x in draws]
    wins = [(1 + np.sign(x[:, None] - y)) / 2 for x, y in zip(tasks, others, strict=True)]
    resampled = [(shares[i] * (x @ shares[len(wins) + i])).sum(0) for i, x in enumerate(wins)]
    fewer = min(tasks, others, key=lambda own: sum(map(len, own)))
    ends = _ends(np.mean(resampled, axis=0), confidence, fewer)
    return np.array([np.mean([own.mean() for own in wins]), *ends])


def _draws(tasks: Tasks, resamples: int, seed: int) -> list[NDArray[np.int64]]:
    rng = np.random.default_rng(seed)
    return [rng.integers(len(task), size=(len(task), resamples)) for task in tasks]


def _ends(resampled: Any, confidence: float, tasks: Tasks) -> Any:
    tail, has_spread = (1 - confidence) / 2, any(len(task) > 1 for task in tasks)
    return np.quantile(resampled, [tail, 1 - tail], axis=-1) * (1 if has_spread else np.nan)
