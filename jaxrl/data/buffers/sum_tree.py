"""Masses from which an index can be drawn in logarithmic time.

A tree is a tuple of levels, from the leaves to the root. Each level is a matrix with one row of
children for each entry of the next. It is wide and shallow, since a level costs a gather whatever
its width. A parent is always summed afresh from its children, so rounding errors cannot build up.
"""

from typing import TypeAlias

import jax
import jax.numpy as jnp

Tree: TypeAlias = tuple[jax.Array, ...]

_WIDTH = 16


def empty(size: int) -> Tree:
    """A tree of `size` leaves with no mass."""
    rows = -(-size // _WIDTH)
    level = jnp.zeros((rows, _WIDTH), jnp.float32)
    return (level,) if rows == 1 else (level, *empty(rows))


def get(tree: Tree, indices: jax.Array) -> jax.Array:
    """The masses of some leaves."""
    return tree[0][indices // _WIDTH, indices % _WIDTH]


def put(tree: Tree, indices: jax.Array, masses: jax.Array) -> Tree:
    """Sets some leaves. A repeated index takes its largest mass, and a NaN changes nothing."""
    leaves, *parents = tree
    rows, columns = jnp.divmod(indices, _WIDTH)
    place = jnp.where(jnp.isnan(masses), len(leaves), rows), columns
    levels = [leaves.at[place].set(0, mode="drop").at[place].max(masses, mode="drop")]
    for parent in parents:
        totals = levels[-1][rows].sum(axis=1)
        rows, columns = jnp.divmod(rows, _WIDTH)
        levels.append(parent.at[rows, columns].set(totals))
    return tuple(levels)


def find(tree: Tree, shares: jax.Array) -> jax.Array:
    """The leaves at which the running sum passes these shares, in [0, 1], of the whole mass.

    A leaf with no mass is never found, however the sums round, unless all have none.
    """
    index, left = jnp.zeros(shares.shape, jnp.int32), shares * tree[-1].sum()
    columns = jnp.arange(_WIDTH, dtype=jnp.int32)[None]
    for level in reversed(tree):
        children = level[index]
        starts = jnp.cumsum(children, axis=1) - children
        child = jnp.where((children > 0) & (starts <= left[:, None]), columns, -1).max(axis=1)
        child = jnp.where(child < 0, jnp.argmax(children > 0, axis=1), child).astype(jnp.int32)
        left -= jnp.where(columns == child[:, None], starts, 0).sum(axis=1)
        index = index * _WIDTH + child
    return index
