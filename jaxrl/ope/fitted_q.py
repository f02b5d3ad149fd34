"""Fitted Q evaluation (Le et al., 2019): Q(s, a, t) is fitted to r + γ·E_π Q̄(s′, ·, t + 1).

An episode's value stops where its log does, as for the other estimators. So Q is told the step t,
from which it learns any time limit. It starts as the logging policy's value, fitted to the logged
returns, and its targets are kept within what the remaining steps could earn.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from numpy.typing import NDArray

from jaxrl.data.steps import gather
from jaxrl.ope.log import Floats
from jaxrl.ope.models import ROUND, Fold, Folds, Network, first_params
from jaxrl.spaces.distributions import pick
from jaxrl.types import Discrete, PyTree

_FIRST_ROUNDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 40, 120, 2000


class _Rows(struct.PyTreeNode):
    """Rewards, returns and bounds are in Q's own unit, where the logged returns are standardised.

    Attributes:
        choices: The policy's probabilities, or its draws of continuous actions.
        discount: 0 at an episode's last row.
    """

    inputs: PyTree
    time: Any
    action: Any
    choices: Any
    reward: Any
    discount: Any
    logged: Any
    bounds: Any

    @property
    def is_discrete(self) -> bool:
        return bool(self.choices.ndim == 2)

    @property
    def width(self) -> int:
        return int(self.choices.shape[1]) if self.is_discrete else 1


def values(
    folds: Folds, reward: Floats, discount: Floats, choices: NDArray[Any], updates: int | None
) -> Floats:
    """Each row's Q for each discrete action, or for each draw of a continuous one."""
    data, line = folds.data, folds.line
    longest = data.lengths.max()
    left = longest - line.steps
    time = np.stack([line.steps / longest, *np.log1p([line.steps, left]) / np.log1p(longest)], 1)
    discount = np.where(np.roll(line.steps, -1) > 0, discount, 0)
    logged = _returns_to_go(reward, discount, longest)
    most = discount.max()
    reach = left if most == 1 else (1 - most**left) / (1 - most)
    bounds = np.outer(reach, [min(reward.min(), 0), max(reward.max(), 0)])

    if isinstance(data.spec.action, Discrete):
        action = data.action - data.spec.action.start
    else:
        action = data.action.reshape(data.steps, -1)
        centre, spread = action.mean(axis=0), action.std(axis=0)
        action, choices = ((x - centre) / np.where(spread, spread, 1) for x in (action, choices))
    fixed = jax.device_put((folds.inputs, 4 * time - 2, action, choices))
    rounds = math.ceil(updates / ROUND) if updates else _rounds(discount, longest)

    def fitted(fold: Fold) -> Callable[[Any], Any]:
        mean, std = logged[fold.rows].mean(), logged[fold.rows].std() or 1.0
        shifted = (reward - (1 - discount) * mean) / std
        scaled = shifted, discount, (logged - mean) / std, (bounds - mean) / std
        rows = _Rows(*fixed, *jax.device_put(scaled))
        params = first_params(rows.width, fold.key, _inputs(rows, np.arange(1), rows.action[:1]))
        params = fold.fit(_logged_loss, rows, params, _FIRST_ROUNDS, stop=False)
        params = fold.fit(_bellman_loss, rows, params, rounds, stop=False)
        return lambda index: mean + std * np.asarray(_all_values(params, rows, index), np.float64)

    return folds.predict(fitted)


def _rounds(discount: Floats, longest: int) -> int:
    """A round carries values one step back, so there are a few for each step that matters."""
    typical = discount[discount > 0].mean() if discount.any() else 0
    horizon = min(longest, 3 / max(1 - typical, 1e-9))
    return int(np.clip(4 * horizon, _FEWEST_ROUNDS, _MOST_ROUNDS))


def _returns_to_go(reward: Floats, discount: Floats, longest: int) -> Floats:
    sums, factors, span = reward.copy(), discount.copy(), 1
    while span < longest:  # Each pass doubles the steps that a sum spans.
        sums[:-span] += factors[:-span] * sums[span:]
        factors[:-span] *= factors[span:].copy()
        span *= 2
    return sums


def _inputs(rows: _Rows, index: Any, action: Any) -> PyTree:
    return gather((rows.inputs, rows.time), index), None if rows.is_discrete else action


def _q(params: PyTree, rows: _Rows, index: Any, action: Any = None) -> Any:
    return Network(rows.width).apply(params, _inputs(rows, index, action))


def _error(params: PyTree, rows: _Rows, index: jax.Array, target: jax.Array) -> jax.Array:
    action = rows.action[index]
    q = _q(params, rows, index, action)
    return jnp.mean(((pick(q, action) if rows.is_discrete else q[:, 0]) - target) ** 2)


def _logged_loss(params: PyTree, _: PyTree, rows: _Rows, index: jax.Array, __: Any) -> jax.Array:
    return _error(params, rows, index, rows.logged[index])


def _bellman_loss(params: PyTree, target: PyTree, rows: _Rows, index: jax.Array, key: Any) -> Any:
    later = jnp.minimum(index + 1, len(rows.reward) - 1)
    if rows.is_discrete:
        value = jnp.sum(_q(target, rows, later) * rows.choices[later], axis=1)
    else:
        draw = jax.random.randint(key, (), 0, rows.choices.shape[1])
        value = _q(target, rows, later, rows.choices[later, draw])[:, 0]
    value = jnp.clip(value, *rows.bounds[later].T)
    return _error(params, rows, index, rows.reward[index] + rows.discount[index] * value)


@jax.jit
def _all_values(params: PyTree, rows: _Rows, index: jax.Array) -> jax.Array:
    q = functools.partial(_q, params, rows, index)
    found = q() if rows.is_discrete else jax.vmap(q, 1, 1)(rows.choices[index])[..., 0]
    return jnp.clip(found, *rows.bounds[index].T[..., None])
