"""Pytrees with a leading axis, of envs or of seeds."""

import math
from collections.abc import Callable, Mapping, Sequence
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


def joined(trees: Sequence[Any]) -> Any:
    """Joins pytrees along the leading axis that they have, on the host but for keys."""
    if len(trees) == 1:
        return trees[0]
    return jax.tree.map(lambda *x: (jnp if is_key(x[0]) else np).concatenate(x), *trees)


def by_name(tree: Any) -> dict[str, Any]:
    """A pytree's leaves, by names such as `params.0.kernel`."""
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name in leaves:
            raise ValueError(f"two arrays would both be saved as {name!r}")
        leaves[name] = leaf
    return leaves


def with_leaves(tree: Any, changes: Mapping[str, Any]) -> Any:
    """The pytree with the leaves of some of those names replaced. Nothing is checked."""
    leaves = [changes.get(name, leaf) for name, leaf in by_name(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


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
