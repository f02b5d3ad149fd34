"""Prioritised replay (Schaul et al., 2016), in its proportional form."""

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_number
from jaxrl.data.buffers import readiness, sum_tree
from jaxrl.data.buffers.uniform import ReplayBuffer, ReplayState
from jaxrl.settings import Settings
from jaxrl.types import Transition

# Priorities are kept between these, so that every row can be drawn and their sum is finite.
_LEAST, _MOST = 1e-6, 1e20


class PrioritizedState(struct.PyTreeNode):
    """A prioritised buffer's contents.

    Attributes:
        rows: The inner buffer's state.
        tree: Each slot's priority, raised to the exponent.
        newcomer: What a new row gets there: the largest value so far.
        updates: How often priorities were reported, up to `correction_updates`.
    """

    rows: ReplayState
    tree: sum_tree.Tree
    newcomer: jax.Array
    updates: jax.Array


class PrioritizedBuffer(Settings):
    """Draws the rows of another buffer with odds in proportion to priorityᵅ.

    A new row gets the largest priority so far. A batch's `weight` is odds⁻ᵝ, divided by its
    largest value in the batch, which undoes the bias of the draw when β is 1.

    Attributes:
        buffer: The `ReplayBuffer` or `NStepBuffer` that keeps the rows, which are Transitions.
        exponent: α. At 0, sampling is uniform.
        correction: β at first.
        correction_updates: Over how many updates β rises linearly to 1.
    """

    buffer: ReplayBuffer
    exponent: float = 0.6
    correction: float = 0.4
    correction_updates: int = 100_000

    def validate(self) -> None:
        if not isinstance(self.buffer, ReplayBuffer):
            raise TypeError(f"buffer must be a ReplayBuffer or an NStepBuffer, got {self.buffer!r}")
        check_number("exponent", self.exponent, 0, 1)
        check_number("correction", self.correction, 0, 1)
        check_number("correction_updates", self.correction_updates, 1, integer=True)

    def init(self, rows: Transition) -> PrioritizedState:
        """Allocates empty storage for rows like these. They are not stored."""
        if not isinstance(rows, Transition):
            raise TypeError(f"rows must be a jaxrl.Transition, got {type(rows).__name__}")
        tree = sum_tree.empty(self.buffer.capacity)
        return PrioritizedState(self.buffer.init(rows), tree, jnp.float32(1), jnp.int32(0))

    def add(self, state: PrioritizedState, rows: Transition) -> PrioritizedState:
        """Stores rows, given along a leading axis, oldest first."""
        stored, capacity = self.buffer.add(state.rows, rows), self.buffer.capacity
        kept = min(len(rows.terminated), capacity)
        slots = (stored.head - 1 - jnp.arange(kept, dtype=jnp.int32)) % capacity
        tree = sum_tree.put(state.tree, slots, jnp.full(kept, state.newcomer))
        return state.replace(rows=stored, tree=tree)

    def credit(
        self, state: PrioritizedState, reward: jax.Array, age: jax.Array
    ) -> tuple[PrioritizedState, jax.Array]:
        """Passes a late reward on to the inner buffer."""
        rows, is_held = self.buffer.credit(state.rows, reward, age)
        return state.replace(rows=rows), is_held

    def ready(self, state: PrioritizedState) -> jax.Array:
        """Whether the buffer holds at least one batch."""
        return self.buffer.ready(state.rows)

    def when_ready(self, state: PrioritizedState, count: int) -> tuple[jax.Array, int] | None:
        """What the inner buffer says."""
        return readiness.when_ready(self.buffer, state.rows, count)

    def draw(self, state: PrioritizedState, key: jax.Array) -> jax.Array:
        """Chooses a slot from each of `batch_size` equal shares of the total priority."""
        count = self.buffer.batch_size
        shares = (jnp.arange(count, dtype=jnp.float32) + draws.uniform(key, (count,))) / count
        return sum_tree.find(state.tree, shares)

    def gather(self, state: PrioritizedState, indices: jax.Array) -> Transition:
        """Returns the rows in these slots, with their weights."""
        batch: Transition = self.buffer.gather(state.rows, indices)
        masses = jnp.maximum(sum_tree.get(state.tree, indices), _LEAST)
        beta = self.correction + (1 - self.correction) * state.updates / self.correction_updates
        weight = ((masses.min() / masses) ** beta).astype(jnp.float32)
        return batch.replace(weight=weight if batch.weight is None else weight * batch.weight)

    def sample(self, state: PrioritizedState, key: jax.Array) -> Transition:
        """Returns a random batch. To report priorities, use `draw` and `gather` in its place."""
        return self.gather(state, self.draw(state, key))

    def prioritize(
        self, state: PrioritizedState, indices: jax.Array, priority: jax.Array
    ) -> PrioritizedState:
        """Sets the priorities of some slots. NaN leaves one as it was."""
        if jnp.shape(priority) != jnp.shape(indices):
            raise ValueError(
                f"priority has shape {jnp.shape(priority)}, but indices has {jnp.shape(indices)}"
            )
        measured = ~jnp.isnan(priority) & (indices < state.rows.size)
        masses = (jnp.clip(jnp.abs(priority), _LEAST, _MOST) ** self.exponent).astype(jnp.float32)
        return state.replace(
            tree=sum_tree.put(state.tree, indices, jnp.where(measured, masses, jnp.nan)),
            newcomer=jnp.maximum(state.newcomer, jnp.where(measured, masses, 0).max()),
            updates=state.updates + (measured.any() & (state.updates < self.correction_updates)),
        )

    def interrupt(self, state: PrioritizedState) -> PrioritizedState:
        """Tells the inner buffer that the envs were reset in mid-episode."""
        return state.replace(rows=self.buffer.interrupt(state.rows))
