"""Pytrees with a leading axis, of envs or of seeds."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np


def take(tree: Any, index: Any) -> Any:
    """Indexes the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def stack(trees: Sequence[Any]) -> Any:
    """Joins pytrees along a new leading axis, on the host."""
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)


def in_pieces(function: Callable[[Any], Any], rows: Any, size: int = 4096) -> Any:
    """Calls a function of rows on pieces of one size, so that it compiles once and fits memory."""
    count = len(jax.tree.leaves(rows)[0])
    size = min(size, count)
    places = (np.minimum(np.arange(size) + start, count - 1) for start in range(0, count, size))
    pieces = [jax.device_get(function(take(rows, index))) for index in places]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *pieces)
