"""Fitted Q evaluation (Le et al., 2019): Q(s, a, t) is fitted to r + γ·E_π Q̄(s′, ·, t + 1).

An episode's value stops where its log does, as for the other estimators. So Q is told the step t,
from which it learns any time limit. It starts as the logging policy's value, fitted to the logged
returns, and its targets are kept within what the remaining steps could earn.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.ope.log import Floats, Log, Timeline
from jaxrl.ope.models import ROUND, Actions, Fitted, Fold, Folds, Model, refit_rounds
from jaxrl.types import PyTree

_FIRST_ROUNDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 40, 120, 2000
# A round carries values one step back at most, so there are this many for each step that matters.
_ROUNDS_PER_STEP = 4
# How far a target may pass its bounds. Cutting off all noise there would bias a value near one.
_SLACK = 0.25


class _Rows(struct.PyTreeNode):
    """Rewards, returns and bounds are in the network's unit, in which returns are standardised.

    Attributes:
        inputs: The observation's, and the step's.
        discount: 0 at an episode's last row.
    """

    inputs: PyTree
    actions: Actions
    reward: Any
    discount: Any
    logged: Any
    bounds: Any


def model(folds: Folds, actions: Actions, log: Log, updates: int | None) -> Model:
    """Each action's Q in each row."""
    line, reward, longest = log._timeline, log.reward, log.lengths.max()
    left = longest - line.steps
    discount = np.where(np.roll(line.steps, -1) > 0, log.discount, 0)
    logged = returns_to_go(reward, discount, longest)
    most = discount.max()
    reach = left if most == 1 else (1 - most**left) / (1 - most)
    bounds = np.outer(reach, [min(reward.min(), 0), max(reward.max(), 0)])

    horizon = _horizon(discount, longest)
    rounds = int(np.clip(_ROUNDS_PER_STEP * horizon, _FEWEST_ROUNDS, _MOST_ROUNDS))
    rounds, warnings = math.ceil(updates / ROUND) if updates else rounds, []
    if rounds < horizon:
        warnings.append(
            f"fitted Q evaluation has not converged, and stays near the logging policy's value: "
            f"rewards matter for {horizon} steps, which takes updates="
            f"{_ROUNDS_PER_STEP * ROUND * horizon}, or else a lower discount"
        )

    def fit(fold: Fold) -> Fitted:
        # The network learns what is left after a line through the logged returns.
        terms = np.column_stack([np.ones(len(reach)), reach])
        base = terms @ np.linalg.lstsq(terms[fold.rows], logged[fold.rows])[0]
        std = max((logged - base)[fold.rows].std(), 1e-6 * np.abs(logged).max()) or 1.0
        shifted = (reward + discount * np.roll(base, -1) - base) / std
        scaled = shifted, discount, (logged - base) / std, (bounds - base[:, None]) / std
        rows = fold.padded(_Rows((folds.inputs, clock(line)), actions, *scaled))
        params = rows.actions.first_params(fold.key, rows.inputs)
        params = fold.fit(_logged_loss, rows, params, _FIRST_ROUNDS, stop=False)
        params = fold.fit(_bellman_loss, rows, params, rounds, stop=False)

        def predict(params: PyTree, index: Any) -> Floats:
            left = np.asarray(_all_values(params, rows, index), np.float64)
            return np.asarray(base[index, None] + std * left)

        return Fitted(_bellman_loss, rows, params, predict, refit_rounds(rounds))

    return Model(folds, fit, warnings)


def _horizon(discount: Floats, longest: int) -> int:
    """The steps over which rewards matter."""
    typical = discount[discount > 0].mean() if discount.any() else 0
    return math.ceil(min(longest, 3 / max(1 - typical, 1e-9)))


def clock(line: Timeline) -> Floats:
    """Inputs that tell each row's step, and the steps that may be left."""
    longest = line.lengths.max()
    logs = np.log1p([line.steps, longest - line.steps]) / np.log1p(longest)
    return np.asarray(4 * np.stack([line.steps / longest, *logs], 1) - 2)


def returns_to_go(reward: Floats, discount: Floats, longest: int) -> Floats:
    """Each row's, given discounts that are 0 at an episode's end."""
    sums, factors, span = reward.copy(), discount.copy(), 1
    while span < longest:  # Each pass doubles the steps that a sum spans.
        sums[:-span] += factors[:-span] * sums[span:]
        factors[:-span] *= factors[span:].copy()
        span *= 2
    return sums


def _error(params: PyTree, rows: _Rows, index: jax.Array, target: jax.Array) -> jax.Array:
    return jnp.mean((rows.actions.of_taken(params, rows.inputs, index) - target) ** 2)


def _logged_loss(params: PyTree, _: PyTree, rows: _Rows, index: jax.Array, __: Any) -> jax.Array:
    return _error(params, rows, index, rows.logged[index])


def _bellman_loss(params: PyTree, target: PyTree, rows: _Rows, index: jax.Array, key: Any) -> Any:
    later = jnp.minimum(index + 1, len(rows.reward) - 1)
    low, high = rows.bounds[later].T
    value = rows.actions.of_policy(target, rows.inputs, later, key).clip(
        low - _SLACK, high + _SLACK
    )
    return _error(params, rows, index, rows.reward[index] + rows.discount[index] * value)


@jax.jit
def _all_values(params: PyTree, rows: _Rows, index: jax.Array) -> jax.Array:
    values = rows.actions.of_all(params, rows.inputs, index)
    return jnp.clip(values, *rows.bounds[index].T[..., None])
