"""Weighted doubly robust and MAGIC (Thomas and Brunskill, 2016).

With wᵢₜ = Pᵢₜ / Σₖ Pₖₜ, the return that trusts the weights up to step j, and then the model, is

    g(j) = mean v₀ + Σᵢ Σ_{t ≤ j} γᵗ·wᵢₜ·(rᵢₜ + γ·vᵢₜ₊₁ − qᵢₜ)

An episode that has ended keeps its last P in the sum. Where the sum is 0, the weights are equal.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from jaxrl.ope import estimate
from jaxrl.ope.estimate import Bootstrap, Resampled
from jaxrl.ope.log import Floats, Log
from jaxrl.ope.means import per_episode

_HORIZONS, _BIAS_CONFIDENCE = 25, 0.9
_BLOCK_STEPS = 256


def weighted_doubly_robust(log: Log, bootstrap: Bootstrap) -> Resampled:
    """g(j) at the last step."""
    returns, _ = partial_returns(log, bootstrap, np.array([-1, log.lengths.max() - 1]))
    return per_episode(log, bootstrap, returns[:, -1])


def magic(log: Log, bootstrap: Bootstrap) -> Resampled:
    """The blend of g(j) with the least estimated squared error.

    A horizon's bias is its distance from the 90% interval of the last.
    """
    returns, terms = partial_returns(log, bootstrap, horizons(log.lengths.max()))
    ends = estimate.interval(returns[1:, -1], _BIAS_CONFIDENCE)
    value = blend(returns[0], covariance_root(terms), *ends)
    return per_episode(log, bootstrap, returns[:, -1]).moved_to(value)


def horizons(longest: int) -> NDArray[np.int64]:
    """From −1 to the last step, and closest at the start, where weights change most."""
    count = min(longest + 1, _HORIZONS)
    spread = np.geomspace(1, longest + 1, count).round().astype(np.int64)
    return np.maximum(spread - 2, np.arange(count) - 1)


def partial_returns(log: Log, bootstrap: Bootstrap, js: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """g(j) of each resample, and each episode's term of the log's own. `js` starts with −1."""
    line, (first, errors) = log._timeline, log._residuals()
    returns, terms = np.zeros((len(bootstrap.sizes), len(js))), np.zeros((len(first), len(js)))
    returns[:, 0], terms[:, 0] = bootstrap.sums(first) / bootstrap.sizes, first / len(first)
    # Weights are measured against the largest at their step, since they may span any range.
    ended, ended_unit = np.zeros(len(returns)), np.finfo(np.float64).min
    for episodes, steps in _blocks(log.lengths, js):
        rows, last = line.starts[episodes, None] + steps, line.ends[episodes, None]
        rows, is_real = np.minimum(rows, last), rows <= last
        logs, own_errors = log._log_weight[rows], errors[rows] * is_real
        unit = np.maximum(logs.max(axis=0), ended_unit)
        weights = np.exp(logs - unit)
        totals = bootstrap.sums(weights, episodes) + np.outer(ended, np.exp(ended_unit - unit))
        is_empty = totals == 0
        totals += is_empty
        gains = bootstrap.sums(weights * own_errors, episodes) / totals
        if is_empty.any():
            gains += is_empty * bootstrap.sums(own_errors, episodes) / bootstrap.sizes[:, None]
        shares = np.where(is_empty[0], 1 / len(first), weights / totals[0])

        place = np.searchsorted(js, steps[-1])
        returns[:, place] += gains.sum(axis=1)
        terms[episodes, place] += (shares * own_errors).sum(axis=1)
        if (ends := log.lengths[episodes] <= steps[-1] + 1).any():
            old_unit, ended_unit = ended_unit, max(ended_unit, logs[ends, -1].max())
            ended *= np.exp(old_unit - ended_unit)
            ended += bootstrap.sums(np.exp(logs[ends, -1] - ended_unit), episodes[ends])
    return returns.cumsum(axis=1), terms.cumsum(axis=1, out=terms)


def covariance_root(terms: Floats) -> Floats:
    """M such that MᵀM is n·C: the covariance of the sum of the episodes' terms."""
    centred = terms - terms.mean(axis=0)
    values, vectors = np.linalg.eigh(centred.T @ centred * len(terms) / max(len(terms) - 1, 1))
    return np.asarray(np.sqrt(np.maximum(values, 0))[:, None] * vectors.T)


def blend(returns: Floats, root: Floats, low: float, high: float) -> float:
    """Σ xⱼ·g(j), for the x ≥ 0 with Σ x = 1 that minimises xᵀ(n·C + b·bᵀ)x."""
    from scipy.optimize import nnls  # It takes half a second to import.

    matrix = np.vstack([root, np.abs(returns - np.clip(returns, low, high))])
    matrix /= np.abs(matrix).max() or 1
    # The least of |Mx|² + (Σ x − 1)² over x ≥ 0 is a multiple of that x.
    wanted = np.append(np.zeros(len(matrix)), 1)
    x = nnls(np.vstack([matrix, np.ones(len(returns))]), wanted, maxiter=100 * len(returns))[0]
    return float(x @ returns / x.sum())


def _blocks(
    lengths: NDArray[np.int64], js: NDArray[np.int64]
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """Runs of steps within which no horizon ends, and the episodes that reach them.

    A run stops before a quarter of its episodes have ended. So there are few runs and little
    padding, however many lengths there are, and a long episode costs only its own rows.
    """
    order = np.argsort(lengths, kind="stable")
    ordered, start = lengths[order], 0
    while start < ordered[-1]:
        gone = np.searchsorted(ordered, start, side="right")
        horizon = js[np.searchsorted(js, start)] + 1
        stop = min(ordered[gone + (len(order) - gone) // 4], horizon, start + _BLOCK_STEPS)
        yield order[gone:], np.arange(start, stop)
        start = stop
