"""Keeping to the actions that the logging policy might have taken (Sachdeva et al., 2020).

A propensity of 1 shows that no other action had a chance in that row, and so does a 0 among all
actions' probabilities. A network learns where that is so, for the policy to know in new rows.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl.data import Episodes
from jaxrl.data.steps import UNTRIED
from jaxrl.spaces.distributions import allowed
from jaxrl.types import Discrete, Transition

# What its network learns is nearly free of noise, so it takes larger steps than the others.
LEARNING_RATE = 0.01
# An action is ruled out where its chance of support is below this share of the usual one.
_RULED_OUT = 0.3
# A logit of 0 from an untrained network stands for this one, which rules out nothing.
_PRIOR = 2.0
_CERTAIN = -1e-6


def least(data: Episodes) -> float:
    """The chance of support below which an action is ruled out; 0 if none is known to lack it.

    It follows the usual chance, since logs that explore in only a few rows, drawn at random, still
    support every action everywhere.
    """
    rows, count = data._steps.rows, data.spec.action._mask_size
    others = np.full(data.steps, count - 1) if rows.mask is None else rows.mask.sum(axis=1) - 1
    marked = data._extra(UNTRIED)
    lacking = np.zeros(data.steps) if marked is None else marked.sum(axis=1)
    if rows.log_prob is not None:
        lacking = np.where(rows.log_prob > _CERTAIN, others, lacking)
    if not lacking.any():
        return 0.0
    return _RULED_OUT * float(1 - lacking.sum() / others.sum() or 1)


def loss(logits: jax.Array, rows: Transition, space: Discrete) -> jax.Array:
    """The cross-entropy of whether each possible action may have had a chance."""
    untried = jnp.zeros(logits.shape, bool)
    if isinstance(rows.extras, dict) and UNTRIED in rows.extras:
        untried = rows.extras[UNTRIED].astype(bool)
    if rows.log_prob is not None:
        untried |= (rows.log_prob > _CERTAIN)[:, None]
    losses = optax.sigmoid_binary_cross_entropy(
        logits + _PRIOR, ~untried | space._taken(rows.action)
    )
    return jnp.mean(losses, where=None if rows.mask is None else allowed(rows.mask))


def among(logits: jax.Array, mask: Any, least: jax.Array) -> jax.Array:
    """The possible actions that have support. The likeliest to have it is always one."""
    chances = jax.nn.sigmoid(logits + _PRIOR)
    chances = chances if mask is None else jnp.where(allowed(mask), chances, -1)
    return chances >= least * chances.max(axis=-1, keepdims=True)
