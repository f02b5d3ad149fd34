"""Batches from data that stays on the host."""

import concurrent.futures
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from numpy.typing import NDArray

from jaxrl._helpers.checks import INT32_MAX
from jaxrl._helpers.trees import byte_count, take
from jaxrl.data.sampling import orders, samplers
from jaxrl.types import PyTree, Sampler

# The most that is sent to the device at once.
_BLOCK_BYTES, _BLOCK_BATCHES = 2**24, 64
# The most in the blocks of all seeds. Each uses two.
_HELD_BYTES = 2**28
_ALIGNMENT = 64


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
    return limit is None or 2 * byte_count(Outline.of(sampler).leaves) <= limit


class Stretch(NamedTuple):
    """The updates from `first` to before `end`, which draw from one sampler, counting from 0."""

    sampler: Sampler
    key: Any
    first: int
    end: int


class Stream:
    """Batches in blocks of one shape. A thread gathers the next while the device learns from one.

    A block's place is fixed, so one that a short call has begun serves the next call too.

    Args:
        outline: That of any of the samplers.
        stretch_at: Gives the Stretch that holds an update, given a loop's key and that's number.
    """

    def __init__(self, outline: Outline, stretch_at: Callable[[Any, int], Stretch]) -> None:
        self._stretch_at = stretch_at
        self._shapes, self._structure = jax.tree.flatten(outline.batch())
        self._size = int(np.clip(_BLOCK_BYTES // byte_count(self._shapes), 1, _BLOCK_BATCHES))
        self._most_held = _HELD_BYTES // (self._size * byte_count(self._shapes)) or 1
        self._gatherer, self._lock = concurrent.futures.ThreadPoolExecutor(1), threading.Lock()
        self._held: dict[tuple[bytes, int], concurrent.futures.Future[Block]] = {}

    def blocks(self, key: Any, first: int, length: int) -> Iterator[tuple[Block, int]]:
        """Yields the blocks with the batches from number `first` on, and how many each serves."""
        last, name = first + length, np.asarray(jax.random.key_data(key)).tobytes()
        while True:
            start, end, block = self._begun(key, name, first)
            self._begun(key, name, end)  # Its draws queue before this block's updates.
            yield block.result(), min(end, last) - first
            if end >= last:
                return
            with self._lock:
                self._held.pop((name, start), None)
            first = end

    def _begun(self, key: Any, name: bytes, update: int) -> tuple[int, int, Any]:
        """The first update of the block that holds one, the first after it, and its future."""
        stretch = self._stretch_at(key, update)
        within = (update - stretch.first) // self._size * self._size
        start = stretch.first + within
        end = min(start + self._size, stretch.end)
        with self._lock:
            if (name, start) not in self._held:
                drawn = _draws(stretch.sampler, stretch.key, within, self._size)
                task = self._gatherer.submit(self._gather, stretch.sampler, drawn, start, end)
                self._held = dict(list(self._held.items())[-self._most_held :])
                self._held[name, start] = task
            return start, end, self._held[name, start]

    def _gather(self, sampler: Sampler, drawn: PyTree, start: int, end: int) -> Block:
        indices = jax.device_get(drawn)
        arrays = [_aligned((self._size, *x.shape), x.dtype) for x in self._shapes]
        for i in range(end - start):
            batch = jax.tree.leaves(sampler.gather(take(indices, i)))
            for array, leaf in zip(arrays, batch, strict=True):
                array[i] = leaf
        return Block(jax.tree.unflatten(self._structure, arrays), np.int32(min(start, INT32_MAX)))


def whole(sampler: Sampler) -> Callable[[Any, int], Stretch]:
    """A Stream's `stretch_at`, for data that the host holds all of."""
    return lambda key, _: Stretch(sampler, key, 0, 2 * INT32_MAX)


def _aligned(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Zeros that a CPU device uses where they are. It would copy any others."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    return memory[offset : offset + size].view(dtype).reshape(shape)


def _draws(sampler: Any, key: Any, first: int, count: int) -> PyTree:
    """Those of consecutive batches. Built-in samplers of any size share one program."""
    steps = (first + np.arange(count)).astype(np.int32)
    if not samplers.draws_plainly(sampler):
        return _draw(Outline.of(sampler), key, steps)
    return _draw_plainly(
        key, steps, sampler.batch_size, np.uint32(sampler.size), sampler.replacement
    )


@jax.jit
def _first_batch(sampler: Sampler) -> PyTree:
    return sampler.gather(sampler.draw(jax.random.key(0), jnp.int32(0)))


@functools.partial(jax.jit, static_argnames="outline")
def _draw(outline: Outline, key: jax.Array, steps: jax.Array) -> PyTree:
    return jax.vmap(functools.partial(outline.sampler().draw, key))(steps)


@functools.partial(jax.jit, static_argnames=("batch_size", "replacement"))
def _draw_plainly(key: Any, steps: Any, batch_size: int, size: Any, replacement: bool) -> jax.Array:
    return jax.vmap(lambda step: orders.batch(key, step, batch_size, size, replacement))(steps)
