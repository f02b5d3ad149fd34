"""Telling a state that has diverged."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Adam's second moments, and running statistics. Once one is infinite, nothing more is learned.
_RUNNING = re.compile(r"\.(nu|normalizer\.(mean|std)|reward_unit)\b")


def vital_arrays(state: Any) -> list[Any]:
    """Those that must stay finite. A config, or an optimiser, may hold an infinity on purpose."""
    in_config = set(map(id, jax.tree.leaves(state.config)))
    weights = set(map(id, jax.tree.leaves(getattr(state, "params", state)))) - in_config
    return [
        leaf
        for path, leaf in jax.tree.leaves_with_path(state)
        if (id(leaf) in weights or _RUNNING.search(jax.tree_util.keystr(path)))
        and jnp.issubdtype(leaf.dtype, jnp.floating)
    ]


def are_finite(arrays: list[Any], count: int) -> Any:
    """For each of `count` members, whether all its part of some arrays is."""
    finite = np.ones(count, bool)
    for array in arrays:
        finite &= np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
    return finite
