"""The estimators that are plain means, or a ratio of two, on each resample of a log.

`jaxrl.ope.estimators` has their formulas.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl.ope import support
from jaxrl.ope.estimate import Bootstrap, Resampled
from jaxrl.ope.log import Floats, Log
from jaxrl.ope.support import NO_INTERVAL


def direct_method(log: Log, bootstrap: Bootstrap) -> Resampled:
    found = per_row(log, bootstrap, log._expected(log.model_reward))
    return found.replace(size=math.nan, margins=NO_INTERVAL)


def ips(log: Log, bootstrap: Bootstrap) -> Resampled:
    return per_row(log, bootstrap, log._ratio * log.reward)


def self_normalized_ips(log: Log, bootstrap: Bootstrap) -> Resampled:
    return per_row(log, bootstrap, log._ratio * log.reward, log._ratio)


def doubly_robust(log: Log, bootstrap: Bootstrap) -> Resampled:
    return per_row(log, bootstrap, _corrected(log, log._ratio))


def clipped_ips(log: Log, bootstrap: Bootstrap, threshold: float | None = None) -> Resampled:
    weights = np.minimum(log._ratio, _limit(log, threshold))
    return ips(log, bootstrap).moved_to(float(np.mean(weights * log.reward)))


def _tamed(tame: Callable[[Floats, float], Floats], power: int = 1) -> Callable[..., Resampled]:
    """Doubly robust with smaller weights. The default threshold is raised to `power`."""

    def estimator(log: Log, bootstrap: Bootstrap, threshold: float | None = None) -> Resampled:
        weights = tame(log._ratio, _limit(log, threshold, power))
        return doubly_robust(log, bootstrap).moved_to(float(_corrected(log, weights).mean()))

    return estimator


clipped_doubly_robust = _tamed(np.minimum)
switch_doubly_robust = _tamed(lambda ratio, limit: ratio * (ratio <= limit))
shrinkage_doubly_robust = _tamed(lambda ratio, limit: ratio / (1 + ratio**2 / limit), power=2)


def per_decision_is(log: Log, bootstrap: Bootstrap) -> Resampled:
    line = log._timeline
    totals = line.totals(line.discounts * support.weights(log) * log.reward)
    found = per_episode(log, bootstrap, bootstrap.sums(totals) / bootstrap.sizes)
    # With no model to fall back on, it misses the episodes that would weigh most.
    return found if support.has_overlap(log) else found.replace(margins=NO_INTERVAL)


def sequential_doubly_robust(log: Log, bootstrap: Bootstrap) -> Resampled:
    first, errors = log._residuals()
    totals = first + log._timeline.totals(support.weights(log) * errors)
    return per_episode(log, bootstrap, bootstrap.sums(totals) / bootstrap.sizes)


def first_value(log: Log, bootstrap: Bootstrap) -> Resampled:
    """The mean of v₀: fitted Q evaluation's answer, given its model."""
    found = per_episode(log, bootstrap, bootstrap.sums(log._residuals()[0]) / bootstrap.sizes)
    return found.replace(size=math.nan, margins=NO_INTERVAL)


def per_row(log: Log, bootstrap: Bootstrap, values: Floats, weights: Any = None) -> Resampled:
    """The sum of a value for each row, over that of the weights or else over the rows."""
    line, rows = log._timeline, bootstrap.sums(log.lengths)
    below = rows if weights is None else bootstrap.sums(line.totals(weights))
    means = bootstrap.sums(line.totals(values)) / np.where(below > 0, below, np.nan)
    logged, confidence = bootstrap.sums(line.totals(log.reward)) / rows, bootstrap.confidence
    return Resampled(means, logged, len(log.lengths), confidence, *support.of_rows(log, confidence))


def per_episode(log: Log, bootstrap: Bootstrap, values: Floats) -> Resampled:
    """An estimate of the return, given its value in each resample."""
    logged, confidence = bootstrap.sums(log._returns) / bootstrap.sizes, bootstrap.confidence
    found = support.of_episodes(log, confidence)
    return Resampled(values, logged, len(log.lengths), confidence, *found)


def _corrected(log: Log, weights: Floats) -> Floats:
    errors = log.reward - log._taken(log.model_reward)
    return log._expected(log.model_reward) + weights * errors


def _limit(log: Log, threshold: float | None, power: int = 1) -> float:
    """By default √rows, whose bias vanishes as the log grows (Ionides, 2008)."""
    return math.sqrt(len(log.reward)) ** power if threshold is None else threshold
