"""Packs rows of a pytree into few arrays, so that one gather fetches a whole batch."""

import dataclasses
import itertools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.types import PyTree

# A gather's fixed cost matters only for narrow leaves, and packing a wide one costs a copy.
_MAX_PACKED_WIDTH = 512


@dataclasses.dataclass(frozen=True)
class _Column:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def packed(self) -> bool:
        return fits_a_word(self.dtype) and self.width <= _MAX_PACKED_WIDTH


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each leaf of a row is kept.

    Narrow leaves of 32 bits, and flags, lie side by side in one uint32 matrix, bit for bit. Every
    other leaf, such as a uint8 image, keeps an array of its own dtype.
    """

    structure: Any
    columns: tuple[_Column, ...]

    @classmethod
    def of(cls, rows: PyTree) -> Self:
        """The layout for rows like these, which have one leading axis."""
        leaves, structure = jax.tree.flatten_with_path(rows)
        if not leaves:
            raise ValueError("rows holds no arrays")
        columns = []
        for path, leaf in leaves:
            name, shape = f"rows{jax.tree_util.keystr(path)}", np.shape(leaf)
            if not shape or shape[0] != np.shape(leaves[0][1])[0]:
                raise ValueError(f"{name} has shape {shape}; all fields need one leading row axis")
            columns.append(_Column(name, shape[1:], jax.dtypes.canonicalize_dtype(leaf.dtype)))
        return cls(structure, tuple(columns))

    def pack(self, rows: PyTree) -> dict[str, jax.Array]:
        """Returns the arrays that hold these rows."""
        given = Layout.of(rows)
        if given.structure != self.structure:
            raise ValueError(
                f"rows has the fields {[c.name for c in given.columns]}, but the buffer was made "
                f"for {[c.name for c in self.columns]}"
            )
        arrays, words = {}, []
        leaves = jax.tree.leaves(rows)
        for i, (column, other) in enumerate(zip(self.columns, given.columns, strict=True)):
            if other != column:
                raise ValueError(
                    f"{column.name} has rows of {other.dtype}{list(other.shape)}, but the buffer "
                    f"was made for {column.dtype}{list(column.shape)}"
                )
            leaf = jnp.asarray(leaves[i])
            if column.packed:
                words.append(_to_words(leaf.reshape(len(leaf), column.width)))
            else:
                arrays[str(i)] = leaf
        if words:
            arrays["packed"] = jnp.concatenate(words, axis=1)
        return arrays

    def unpack(self, arrays: dict[str, jax.Array]) -> PyTree:
        """The inverse of `pack`."""
        ends = itertools.accumulate(c.width if c.packed else 0 for c in self.columns)
        leaves = []
        for i, (column, end) in enumerate(zip(self.columns, ends, strict=True)):
            if column.packed:
                words = arrays["packed"][:, end - column.width : end]
                leaves.append(_from_words(words, column.dtype).reshape(len(words), *column.shape))
            else:
                leaves.append(arrays[str(i)])
        return jax.tree.unflatten(self.structure, leaves)


def fits_a_word(dtype: Any) -> bool:
    """Whether a dtype can be kept in a uint32."""
    return dtype in (np.float32, np.int32, np.uint32, np.bool_)


def _to_words(x: jax.Array) -> jax.Array:
    return x.astype(jnp.uint32) if x.dtype == bool else jax.lax.bitcast_convert_type(x, jnp.uint32)


def _from_words(words: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    return words != 0 if dtype == np.bool_ else jax.lax.bitcast_convert_type(words, dtype)
