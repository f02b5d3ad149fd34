"""The estimators that are plain means, or a ratio of two.

With ρ = π(a) / p for a row, Pₜ is the product of an episode's ρ up to its row t. R̂ and Q̂ are the
models, q = Q̂(a) and v = Σ π(b)·Q̂(b). The first four estimate the reward per row, at the logged
states; the others, the discounted return per episode.

Each takes `resamples`, `confidence` and `seed` for its bootstrap, which resamples whole episodes.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.ope import support
from jaxrl.ope.estimate import Bootstrap, Estimate
from jaxrl.ope.log import Floats, Log, Timeline, check_log

Resampling = tuple[int, float, int]


def direct_method(
    log: Log, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """The mean of Σ π(b)·R̂(b). Its interval leaves out the model's error."""
    check_log(log, "direct_method", "model_reward")
    values, doubts = log._expected(log.model_reward), support.of_actions(log)
    return _per_row(log, values, None, (resamples, confidence, seed), math.nan, doubts)


def ips(log: Log, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0) -> Estimate:
    """Inverse propensity scoring: the mean of ρ·r."""
    check_log(log, "ips", "propensity")
    values = log._ratio * log.reward
    return _per_row(log, values, None, (resamples, confidence, seed), *support.of_rows(log))


def self_normalized_ips(
    log: Log, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """Σ ρ·r / Σ ρ (Swaminathan and Joachims, 2015). It is NaN if every ρ is 0."""
    check_log(log, "self_normalized_ips", "propensity")
    values = log._ratio * log.reward
    return _per_row(log, values, log._ratio, (resamples, confidence, seed), *support.of_rows(log))


def doubly_robust(
    log: Log, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """The mean of Σ π(b)·R̂(b) + ρ·(r − R̂(a)) (Dudík et al., 2011)."""
    check_log(log, "doubly_robust", "propensity", "model_reward")
    errors = log.reward - log._taken(log.model_reward)
    values = log._expected(log.model_reward) + log._ratio * errors
    return _per_row(log, values, None, (resamples, confidence, seed), *support.of_rows(log))


def per_decision_is(
    log: Log, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """Per-decision importance sampling: the mean of Σ γᵗ·Pₜ·rₜ (Precup et al., 2000)."""
    check_log(log, "per_decision_is", "propensity")
    line, resampling = log._timeline, (resamples, confidence, seed)
    values = line.totals(line.discounts * support.weights(log) * log.reward)
    return per_episode(line, log.reward, values, resampling, *support.of_episodes(log))


def sequential_doubly_robust(
    log: Log, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """The mean of v₀ + Σ γᵗ·Pₜ·(rₜ + γ·vₜ₊₁ − qₜ) (Jiang and Li, 2016)."""
    check_log(log, "sequential_doubly_robust", "propensity", "model_value")
    line, resampling = log._timeline, (resamples, confidence, seed)
    first, errors = log._residuals()
    values = first + line.totals(support.weights(log) * errors)
    return per_episode(line, log.reward, values, resampling, *support.of_episodes(log))


def first_value(
    log: Log, *, resamples: int = 1000, confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """The mean of v₀: fitted Q evaluation's answer, given its model."""
    check_log(log, "fitted_q_evaluation", "model_value")
    values, resampling = log._residuals()[0], (resamples, confidence, seed)
    doubts = support.of_actions(log)
    return per_episode(log._timeline, log.reward, values, resampling, math.nan, doubts)


def per_episode(
    line: Timeline,
    reward: Floats,
    values: Floats,
    resampling: Resampling,
    size: float,
    doubts: Sequence[str],
) -> Estimate:
    """The mean of a value for each episode."""
    bootstrap = Bootstrap(len(values), *resampling)
    means = bootstrap.sums(values) / bootstrap.sizes
    return bootstrap.estimate(means, logged_return(line, reward), size, doubts)


def logged_return(line: Timeline, reward: Floats) -> float:
    """The logging policy's mean discounted return."""
    return float(line.totals(line.discounts * reward).mean())


def _per_row(
    log: Log, values: Floats, weights: Any, resampling: Resampling, size: float, doubts: list[str]
) -> Estimate:
    line, bootstrap = log._timeline, Bootstrap(len(log.lengths), *resampling)
    below = bootstrap.sums(log.lengths if weights is None else line.totals(weights))
    means = bootstrap.sums(line.totals(values)) / np.where(below > 0, below, np.nan)
    return bootstrap.estimate(means, log.reward.mean(), size, doubts)
