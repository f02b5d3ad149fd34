"""The uniform replay buffer."""

import math

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_size
from jaxrl.data.buffers.layouts import Layout
from jaxrl.settings import Settings, static
from jaxrl.types import PyTree

_FEW_ELEMENTS = 2**14


class ReplayState(struct.PyTreeNode):
    """A replay buffer's contents.

    Attributes:
        storage: Arrays with one slot per row, arranged by `layout`.
        head: The slot that the next row overwrites.
        size: How many slots are filled. They are the first ones.
    """

    storage: dict[str, jax.Array]
    head: jax.Array
    size: jax.Array
    layout: Layout = struct.field(pytree_node=False)


class ReplayBuffer(Settings):
    """Keeps the latest `capacity` rows on the device, and samples them uniformly.

    A row is any pytree, and each leaf keeps its dtype. Inside a compiled loop the storage is
    updated in place, so a step's cost does not depend on the capacity.

    Attributes:
        capacity: How many rows are kept. The oldest go first.
        batch_size: How many rows a batch has. They are drawn with replacement.
    """

    capacity: int = static()
    batch_size: int = static()

    def validate(self) -> None:
        check_size("capacity", self.capacity, high=2**30)  # So that head + rows fits an int32.
        check_size("batch_size", self.batch_size, high=self.capacity)

    def init(self, rows: PyTree) -> ReplayState:
        """Allocates empty storage for rows like these. They are not stored."""
        layout = Layout.of(rows)
        storage = {
            name: jnp.zeros((self.capacity, *array.shape[1:]), array.dtype)
            for name, array in jax.eval_shape(layout.pack, rows).items()
        }
        return ReplayState(storage, head=jnp.int32(0), size=jnp.int32(0), layout=layout)

    def add(self, state: ReplayState, rows: PyTree) -> ReplayState:
        """Stores rows, given along a leading axis, oldest first."""
        packed = state.layout.pack(rows)
        count = len(next(iter(packed.values())))
        kept = min(count, self.capacity)
        first = state.head + (count - kept) % self.capacity
        slots = (first % self.capacity + jnp.arange(kept, dtype=jnp.int32)) % self.capacity

        def write(stored: jax.Array, new: jax.Array) -> jax.Array:
            at_slots = stored.at[slots]
            return at_slots.set(new[count - kept :], unique_indices=True, mode="promise_in_bounds")

        return state.replace(
            storage=jax.tree.map(write, state.storage, packed),
            head=(state.head + count % self.capacity) % self.capacity,
            size=jnp.minimum(state.size, self.capacity - kept) + kept,
        )

    def credit(
        self, state: ReplayState, reward: jax.Array, age: jax.Array
    ) -> tuple[ReplayState, jax.Array]:
        """Adds each agent's `reward` to its row of `age` adds ago, and says which it still held."""
        count = len(reward)
        back = jnp.minimum(age, self.capacity // count + 2) * count - jnp.arange(count)[:, None]
        is_held, slots = (age > 0) & (back <= state.size), (state.head - back) % self.capacity
        storage = state.layout.with_rewards(state.storage, (slots,), jnp.where(is_held, reward, 0))
        return state.replace(storage=storage), is_held

    def ready(self, state: ReplayState) -> jax.Array:
        """Whether the buffer holds at least one batch."""
        return state.size >= self.batch_size

    def when_ready(self, state: ReplayState, count: int) -> tuple[jax.Array, int]:
        """How many more adds of `count` rows make it ready, and 1, since it then stays so."""
        return jnp.maximum(-((state.size - self.batch_size) // count), 1), 1

    def draw(self, state: ReplayState, key: jax.Array) -> jax.Array:
        """Chooses filled slots for a batch."""
        return draws.integers(key, (self.batch_size,), jnp.maximum(state.size, 1))

    def gather(self, state: ReplayState, indices: jax.Array) -> PyTree:
        """Returns the rows in these slots."""
        return state.layout.unpack(jax.tree.map(lambda x: _take(x, indices), state.storage))

    def sample(self, state: ReplayState, key: jax.Array) -> PyTree:
        """Returns a random batch. An empty buffer gives rows of zeros."""
        return self.gather(state, self.draw(state, key))

    def prioritize(
        self, state: ReplayState, indices: jax.Array, priority: jax.Array
    ) -> ReplayState:
        """Changes nothing: sampling is uniform."""
        return state

    def interrupt(self, state: ReplayState) -> ReplayState:
        """Changes nothing: each row stands alone."""
        return state


def _take(array: jax.Array, indices: jax.Array) -> jax.Array:
    def plainly() -> jax.Array:
        return jnp.take(array, indices, axis=0, mode="clip")

    def on_one_thread() -> jax.Array:
        # XLA's CPU compiler sizes a gather by the whole array that it reads from, so it would share
        # these few rows out between threads, at a tenth of a small step's time. It never shares
        # out an in-place write, so the rows are written into a scratch array, at an offset of 0
        # that it cannot see through.
        scratch = jnp.zeros((len(indices) + 1, *array.shape[1:]), array.dtype)
        zero = jnp.minimum(indices[0], 0)
        return jax.lax.dynamic_update_slice_in_dim(
            scratch, plainly(), zero, axis=0, allow_negative_indices=False
        )[:-1]

    if math.prod(array.shape[1:]) * len(indices) > _FEW_ELEMENTS:
        return plainly()
    return jax.lax.platform_dependent(cpu=on_one_thread, default=plainly)
