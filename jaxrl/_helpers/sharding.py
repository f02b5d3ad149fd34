"""Splitting one run over devices. The mesh in force says whether to, and JAX does the rest."""

from typing import Any

import jax
import numpy as np

BATCH = "batch"


def parts() -> int:
    """The devices along the current mesh's Auto axis named "batch", or 1 if it has none."""
    mesh = jax.sharding.get_abstract_mesh()
    return int(mesh.shape[BATCH]) if BATCH in mesh.auto_axes else 1


def is_splitting() -> bool:
    return parts() > 1


def split(batch: Any) -> Any:
    """Spreads a batch's rows over that axis. The update's result is still the whole batch's."""
    return _constrained(batch, jax.P(BATCH))


def whole(rows: Any) -> Any:
    """Gives every device all of some rows, which go into or come out of an array that is spread.

    Each device then writes or reads its own slots. Otherwise XLA may gather that whole array.
    """
    return _constrained(rows, jax.P())


def _constrained(tree: Any, spec: Any) -> Any:
    if not is_splitting():
        return tree
    return jax.tree.map(
        lambda x: jax.lax.with_sharding_constraint(x, spec) if np.ndim(x) else x, tree
    )
