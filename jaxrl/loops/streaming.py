"""Batches from data that stays on the host."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl._helpers.trees import take
from jaxrl.types import PyTree, Sampler

# The most that is sent to the device at once.
_BLOCK_BYTES, _BLOCK_BATCHES = 2**25, 64


class Outline(NamedTuple):
    """A sampler's shapes without its data, as a static argument."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, sampler: Sampler) -> "Outline":
        leaves, structure = jax.tree.flatten(sampler)
        for leaf in leaves:
            if not isinstance(leaf, np.ndarray | np.generic | jax.Array | int | float):
                raise TypeError(f"sampler must return a pytree of arrays, but it holds {leaf!r}")
        shapes = (jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)) for x in leaves)
        return cls(structure, tuple(shapes))

    def sampler(self) -> Any:
        """A sampler that can draw, but not gather."""
        return jax.tree.unflatten(self.structure, self.leaves)

    def batch(self) -> PyTree:
        """The shapes of a batch."""
        return _first_batch.eval_shape(self.sampler())


class Block(struct.PyTreeNode):
    """Consecutive batches along a leading axis, as a Sampler of just those."""

    batches: PyTree
    first: Any

    def draw(self, key: jax.Array, step: Any) -> Any:
        return step - self.first

    def gather(self, indices: Any) -> PyTree:
        return take(self.batches, indices)


def fits_device(sampler: Sampler) -> bool:
    """Whether the data takes at most half of the device's memory. A CPU reports no limit."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit is None or 2 * _bytes(Outline.of(sampler).leaves) <= limit


def blocks(sampler: Sampler, key: Any, first: int, length: int) -> Iterator[tuple[Block, int]]:
    """Yields the batches from number `first` on, in blocks of one shape, and how many each holds.

    The draws queue on the device behind the updates of the block before last. So the host gathers
    one block while the device learns from another, and runs no further ahead.
    """
    outline = Outline.of(sampler)
    shapes, structure = jax.tree.flatten(outline.batch())
    size = int(np.clip(_BLOCK_BYTES // _bytes(shapes), 1, _BLOCK_BATCHES))
    coming = _draw(outline, size, key, np.int32(first))
    for start in range(first, first + max(length, 1), size):
        count, indices = min(size, first + length - start), jax.device_get(coming)
        arrays = [np.zeros((size, *x.shape), x.dtype) for x in shapes]
        for i in range(count):
            batch = jax.tree.leaves(sampler.gather(take(indices, i)))
            for array, leaf in zip(arrays, batch, strict=True):
                array[i] = leaf
        coming = _draw(outline, size, key, np.int32(start + count))
        yield Block(jax.tree.unflatten(structure, arrays), np.int32(start)), count


@jax.jit
def _first_batch(sampler: Sampler) -> PyTree:
    return sampler.gather(sampler.draw(jax.random.key(0), jnp.int32(0)))


@functools.partial(jax.jit, static_argnames=("outline", "size"))
def _draw(outline: Outline, size: int, key: jax.Array, first: jax.Array) -> PyTree:
    steps = first + jnp.arange(size, dtype=jnp.int32)
    return jax.vmap(functools.partial(outline.sampler().draw, key))(steps)


def _bytes(shapes: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in shapes)
