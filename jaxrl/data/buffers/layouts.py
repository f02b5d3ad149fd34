"""Packs rows of a pytree into few arrays, so that one gather fetches a whole batch."""

import dataclasses
import itertools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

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
    def floats(self) -> int:
        """The entries that it takes in the packed matrix."""
        return self.width * (2 if self.dtype.kind in "iu" else 1)

    @property
    def packed(self) -> bool:
        return fits_a_word(self.dtype) and self.width <= _MAX_PACKED_WIDTH


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each leaf of a row is kept.

    Narrow leaves of 32 bits, and flags, lie side by side in one float32 matrix, with nothing lost,
    so gradients pass through it. Every other leaf, such as a uint8 image, keeps an array of its
    own dtype.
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
        arrays, narrow = {}, []
        leaves = jax.tree.leaves(rows)
        for i, (column, other) in enumerate(zip(self.columns, given.columns, strict=True)):
            if other != column:
                raise ValueError(
                    f"{column.name} has rows of {other.dtype}{list(other.shape)}, but the buffer "
                    f"was made for {column.dtype}{list(column.shape)}"
                )
            leaf = jnp.asarray(leaves[i])
            if column.packed:
                narrow.append(_to_floats(leaf.reshape(len(leaf), column.width), jnp))
            else:
                arrays[str(i)] = leaf
        if narrow:
            arrays["packed"] = jnp.concatenate(narrow, axis=1)
        return arrays

    def unpack(self, arrays: dict[str, jax.Array]) -> PyTree:
        """The inverse of `pack`."""
        narrow = iter(self._narrow_leaves(arrays.get("packed")))
        leaves = [
            (x := next(narrow)).reshape(len(x), *column.shape) if column.packed else arrays[str(i)]
            for i, column in enumerate(self.columns)
        ]
        return jax.tree.unflatten(self.structure, leaves)

    def with_rewards(
        self, arrays: dict[str, jax.Array], rows: tuple[jax.Array, ...], more: jax.Array
    ) -> dict[str, jax.Array]:
        """Adds to some stored rewards. `more` and the indices in `rows` have an axis of agents."""
        place = next(i for i, column in enumerate(self.columns) if column.name == "rows.reward")
        name, first = str(place), 0
        if self.columns[place].packed:
            name, first = "packed", sum(c.floats for c in self.columns[:place] if c.packed)
        entries = first + jnp.arange(more.shape[-1])[None]
        return arrays | {name: arrays[name].at[(*rows, entries)].add(more)}

    @property
    def words(self) -> int:
        """The width of what `to_words` gives."""
        return sum(column.width for column in self._narrow)

    def to_words(self, packed: NDArray[np.float32]) -> NDArray[np.uint32]:
        """The packed matrix as a checkpoint holds it, with the bits of each entry in a uint32."""
        leaves = self._narrow_leaves(packed)
        return np.concatenate(
            [x if x.dtype == bool else x.view(np.uint32) for x in leaves], -1, dtype=np.uint32
        )

    def from_words(self, words: NDArray[np.uint32]) -> NDArray[np.float32]:
        """The inverse of `to_words`."""
        parts = zip(self._narrow, _split(words, [c.width for c in self._narrow]), strict=True)
        leaves = (x != 0 if column.dtype == bool else x.view(column.dtype) for column, x in parts)
        return np.concatenate([_to_floats(leaf, np) for leaf in leaves], axis=-1)

    @property
    def _narrow(self) -> list[_Column]:
        return [column for column in self.columns if column.packed]

    def _narrow_leaves(self, packed: Any) -> list[Any]:
        widths = [column.floats for column in self._narrow]
        parts = zip(self._narrow, _split(packed, widths), strict=True)
        return [_from_floats(x, column.dtype) for column, x in parts]


def fits_a_word(dtype: Any) -> bool:
    """Whether a dtype can be kept in a uint32."""
    return dtype in (np.float32, np.int32, np.uint32, np.bool_)


def _to_floats(x: Any, xp: Any) -> Any:
    """An integer becomes its two halves: its bits as a float could be flushed to 0, or be a NaN."""
    if x.dtype.kind not in "iu":
        return x.astype(np.float32, copy=False)
    word = x.view(np.uint32)
    return xp.concatenate([word & 0xFFFF, word >> 16], axis=-1).astype(np.float32)


def _from_floats(x: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind not in "iu":
        return x.astype(dtype, copy=False)
    halves, width = x.astype(np.uint32), x.shape[-1] // 2
    return (halves[..., :width] | halves[..., width:] << 16).view(dtype)


def _split(matrix: Any, widths: list[int]) -> list[Any]:
    ends = itertools.accumulate(widths)
    return [matrix[..., end - width : end] for width, end in zip(widths, ends, strict=True)]
