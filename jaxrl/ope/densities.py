"""Importance weights for continuous actions: a ratio of densities, or a kernel in place of one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.data import Episodes
from jaxrl.data.labels import are_from_a_list
from jaxrl.ope import targets
from jaxrl.ope.log import DensityLog, Floats
from jaxrl.types import Box

# A share of draws so small may be at a bound by rounding.
_NEVER = 1e-4


def are_logged(data: Episodes) -> bool:
    """Whether every row has its action's density. A deterministic logger writes 0 in all."""
    log_prob = data.log_prob
    return log_prob is not None and bool(np.isfinite(log_prob).all() and log_prob.any())


def log_of(
    policy: Any, data: Episodes, choices: NDArray[Any], bandwidth: float | None, **arrays: Any
) -> tuple[DensityLog, list[str]]:
    """The log of a policy that would draw `choices`, and a remark on any kernel that it needed."""
    action, log_ratio, notes = data.action.reshape(data.steps, 1, -1), None, []
    if are_logged(data):
        if action.shape[2] == 1 and are_from_a_list(action, np.exp(data.log_prob)):
            raise ValueError(
                f"data's actions are continuous, but have only {len(np.unique(action))} values, "
                "and probabilities in place of densities; load them as discrete, with actions=[...]"
            )
        if (own := targets.log_densities(policy, data, choices)) is None:
            bandwidth = bandwidth or data.steps ** (-1 / (4 + action.shape[2]))
            own = _log_kernel(data, choices, bandwidth)
            notes.append(
                "the policy gives no density, so the importance weights are for the policy with "
                f"normal noise of {bandwidth:.2g} times the logged actions' spread. The doubly "
                "robust estimates correct for that noise, and the others do not"
            )
        else:
            own = np.where(_is_clipped_alone(data, choices), -np.inf, own)
        log_ratio = own - data.log_prob
    beyond = (choices < action.min(0, keepdims=True)) | (choices > action.max(0, keepdims=True))
    return DensityLog.of(log_ratio, float(beyond.any(axis=2).mean()), **arrays), notes


def _is_clipped_alone(data: Episodes, choices: NDArray[Any]) -> NDArray[np.bool_]:
    """The rows at a bound that the policy is never clipped to.

    A logger that clips has a probability there, and the policy only a density, which counts as 0.
    """
    space: Any = data.spec.action
    action, found = data.action.reshape(data.steps, -1), np.zeros(data.steps, bool)
    for bound in (space.low.ravel(), space.high.ravel()):
        is_avoided = (choices == bound).mean(axis=(0, 1)) < _NEVER
        found |= ((action == bound) & is_avoided).any(axis=1)
    return found


def _log_kernel(data: Episodes, choices: NDArray[Any], bandwidth: float) -> Floats:
    """The density of each logged action, under normal noise around the policy's (Kallus and Zhou,
    2018). The noise is truncated to the bounds, so that no weight is lost beyond them."""
    from scipy.special import logsumexp, ndtr

    space = data.spec.action
    assert isinstance(space, Box)
    action = data.action.reshape(data.steps, 1, -1).astype(np.float64)
    low, high, spread = space.low.ravel(), space.high.ravel(), action.std(axis=0)
    width, centre = bandwidth * np.where(spread, spread, 1), np.clip(choices, low, high)
    mass = ndtr((high - centre) / width) - ndtr((low - centre) / width)
    scale = np.sqrt(2 * np.pi) * width * np.where(mass, mass, 1)
    each = np.sum(-0.5 * ((action - centre) / width) ** 2 - np.log(scale), axis=2)
    # A logger that clips has a probability at a bound, and not a density. The noise has none there.
    is_clipped = (((action <= low) | (action >= high)) & (low < high)).any(axis=(1, 2))
    return np.where(is_clipped, -np.inf, logsumexp(each, axis=1) - np.log(choices.shape[1]))
