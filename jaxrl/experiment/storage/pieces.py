"""An array that is spread over hosts, so that none need hold all of it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

# Where a block starts and stops along an array's first axes. It has all of the others.
Extent = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Pieces:
    """The blocks of an array that this host has, or can read. Slicing gives a NumPy array.

    Attributes:
        blocks: A function that gives each.
        own: Those that this host saves. Of a block that several have, one does.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    blocks: Mapping[Extent, Callable[[], NDArray[Any]]]
    own: frozenset[Extent] = frozenset()

    @classmethod
    def of(cls, array: jax.Array, length: int) -> "Pieces":
        """Copies of this host's shards, as far as they lie in the first `length` rows."""
        shape, blocks, own = (length, *array.shape[1:]), {}, set()
        shard_shape = array.sharding.shard_shape(array.shape)
        axes = 1 + max(np.flatnonzero(np.not_equal(shard_shape, array.shape)), default=0)
        for shard in array.addressable_shards:
            extent = _extent(shard.index, shape)[:axes]
            if rows := extent[0][1] - extent[0][0]:
                blocks[extent] = functools.partial(np.asarray, np.array(shard.data)[:rows])
                own |= {extent} if shard.replica_id == 0 else set()
        return cls(shape, array.dtype, blocks, frozenset(own))

    def converted(self, function: Callable[[NDArray[Any]], NDArray[Any]]) -> "Pieces":
        """The same with a function of the last axis applied to each block, as that is asked for."""
        like = function(np.zeros((1, self.shape[-1]), self.dtype))
        blocks = {at: lambda read=read: function(read()) for at, read in self.blocks.items()}
        return Pieces((*self.shape[:-1], like.shape[-1]), like.dtype, blocks, self.own)

    def __getitem__(self, index: Any) -> NDArray[Any]:
        wanted = _extent(index if isinstance(index, tuple) else (index,), self.shape)
        result, filled = np.empty([stop - start for start, stop in wanted], self.dtype), 0
        for extent, read in self.blocks.items():
            extent += tuple((0, side) for side in self.shape[len(extent) :])
            both = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(wanted, extent, strict=True)]
            if all(start < stop for start, stop in both):
                part = read()[_within(both, extent)]
                result[_within(both, wanted)], filled = part, filled + part.size
        if filled != result.size:
            raise ValueError("this host lacks a part of the run; to change its devices, give `out`")
        return result

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)


def _extent(index: tuple[slice, ...], shape: tuple[int, ...]) -> Extent:
    slices = *index, *[slice(None)] * (len(shape) - len(index))
    return tuple(own.indices(side)[:2] for own, side in zip(slices, shape, strict=True))


def _within(part: Any, whole: Extent) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(part, whole, strict=True))
