"""Quantile regression (Dabney et al., 2018)."""

from typing import Any

import jax
import jax.numpy as jnp


def losses(predicted: jax.Array, targets: jax.Array, threshold: Any) -> jax.Array:
    """The loss of each predicted quantile, as a mean over the targets. Both are on the last axis.

    The i-th of N predictions is for the level (i + ½) / N. `threshold` is the Huber loss's.
    """
    count = predicted.shape[-1]
    errors = targets[..., :, None] - predicted[..., None, :]
    levels = (jax.lax.broadcasted_iota(jnp.float32, errors.shape, errors.ndim - 1) + 0.5) / count
    huber = _huber(errors, threshold)
    return jnp.mean(jnp.where(errors < 0, 1 - levels, levels) * huber, axis=-2)


@jax.custom_jvp
def _huber(errors: jax.Array, threshold: Any) -> jax.Array:
    """Optax's, with a slope that is one clip. There are thousands of errors for each row."""
    inside = jnp.clip(errors, -threshold, threshold)
    return inside * (errors - inside / 2)


_huber.defjvps(
    lambda change, _, errors, threshold: change * jnp.clip(errors, -threshold, threshold),
    lambda change, _, errors, threshold: change * jax.nn.relu(jnp.abs(errors) - threshold),
)
