"""Pytrees with a leading axis, of envs or of seeds."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.checks import is_key


def take(tree: Any, index: Any) -> Any:
    """Indexes the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def stack(trees: Sequence[Any]) -> Any:
    """Joins pytrees along a new leading axis, on the host."""
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)


def padded(x: Any, like: Any) -> Any:
    """An array with axes of length 1 added at its end, until it has as many as `like`."""
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))


def byte_count(tree: Any) -> int:
    """The size of some arrays, or of arrays of some shapes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def map_members(function: Callable[..., Any], *trees: Any) -> Any:
    """`vmap`, but for one member, where that would only add selects to every loop."""
    if len(jax.tree.leaves(trees)[0]) > 1:
        return jax.vmap(function)(*trees)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], function(*take(trees, 0)))


def in_pieces(function: Callable[[Any], Any], rows: Any, size: int = 4096) -> Any:
    """Calls a function of rows on pieces of one size, so that it compiles once and fits memory."""
    count = len(jax.tree.leaves(rows)[0])
    size = min(size, count)
    places = (np.minimum(np.arange(size) + start, count - 1) for start in range(0, count, size))
    pieces = [jax.device_get(function(take(rows, index))) for index in places]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *pieces)


def through_words(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Has a function of arrays move keys too."""

    def apply(leaf: Any) -> Any:
        if not (hasattr(leaf, "dtype") and is_key(leaf)):
            return function(leaf)
        return jax.random.wrap_key_data(function(jax.random.key_data(leaf)), dtype=leaf.dtype)

    return apply
