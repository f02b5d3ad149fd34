"""Splitting a batch over devices. The mesh in force says whether to, and JAX does the rest."""

from typing import Any

import jax
import numpy as np

BATCH = "batch"


def is_splitting() -> bool:
    """Whether the current mesh has an Auto axis named "batch", of several devices."""
    mesh = jax.sharding.get_abstract_mesh()
    return BATCH in mesh.auto_axes and mesh.shape[BATCH] > 1


def split(batch: Any) -> Any:
    """Spreads a batch's rows over that axis. The update's result is still the whole batch's."""
    if not is_splitting():
        return batch
    return jax.tree.map(
        lambda x: jax.lax.with_sharding_constraint(x, jax.P(BATCH)) if np.ndim(x) else x, batch
    )
