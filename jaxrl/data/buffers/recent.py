"""The buffer for learning without replay."""

import jax
import jax.numpy as jnp

from jaxrl._helpers.checks import check_choice, check_size
from jaxrl.data.buffers.layouts import Layout
from jaxrl.data.buffers.uniform import ReplayState
from jaxrl.settings import Settings, static
from jaxrl.types import PyTree


class RecentState(ReplayState):
    """A buffer's contents, whose arrays have axes of steps and of envs."""


class RecentBuffer(Settings):
    """Gives the latest `steps` steps of every env as one batch, oldest first, and keeps no others.

    `init` and each `add` take one step of every env. A batch has `steps` times as many rows.
    Each slot of its state holds one such step.

    Attributes:
        steps: The steps of each env in a batch.
        overlap: Whether there is a batch after every step, or only once all its steps are new.
    """

    steps: int = static(default=1)
    overlap: bool = static(default=True)

    def validate(self) -> None:
        check_size("steps", self.steps)
        check_choice("overlap", self.overlap, (True, False))

    def init(self, rows: PyTree) -> ReplayState:
        """Allocates empty storage for as many envs as there are rows. They are not stored."""
        layout = Layout.of(rows)
        storage = {
            name: jnp.zeros((self.steps, *array.shape), array.dtype)
            for name, array in jax.eval_shape(layout.pack, rows).items()
        }
        return RecentState(storage, head=jnp.int32(0), size=jnp.int32(0), layout=layout)

    def add(self, state: ReplayState, rows: PyTree) -> ReplayState:
        """Stores one step of every env."""

        def write(stored: jax.Array, new: jax.Array) -> jax.Array:
            if len(new) != stored.shape[1]:
                raise ValueError(
                    f"rows must be one step of each of the {stored.shape[1]} envs that init was "
                    f"shown, got {len(new)} rows"
                )
            return stored.at[state.head].set(new)

        return state.replace(
            storage=jax.tree.map(write, state.storage, state.layout.pack(rows)),
            head=(state.head + 1) % self.steps,
            size=jnp.minimum(state.size + 1, self.steps),
        )

    def credit(
        self, state: ReplayState, reward: jax.Array, age: jax.Array
    ) -> tuple[ReplayState, jax.Array]:
        """Adds each agent's `reward` to its row of `age` adds ago, and says which it still held."""
        is_held = (age > 0) & (age <= (state.size if self.overlap else state.head))
        rows = (state.head - age) % self.steps, jnp.arange(len(reward))[:, None]
        storage = state.layout.with_rewards(state.storage, rows, jnp.where(is_held, reward, 0))
        return state.replace(storage=storage), is_held

    def ready(self, state: ReplayState) -> jax.Array:
        """Whether the buffer holds `steps` steps, and without `overlap` has just gone round."""
        return (state.size == self.steps) & (self.overlap | (state.head == 0))

    def when_ready(self, state: ReplayState, count: int) -> tuple[jax.Array, int]:
        """How many more adds make it ready, and how many lie between batches after that."""
        if self.overlap:
            return jnp.maximum(self.steps - state.size, 1), 1
        return self.steps - state.head, self.steps

    def draw(self, state: ReplayState, key: jax.Array) -> jax.Array:
        """The places of all steps, oldest first. Nothing is random."""
        return (state.head + jnp.arange(self.steps, dtype=jnp.int32)) % self.steps

    def gather(self, state: ReplayState, indices: jax.Array) -> PyTree:
        """Returns the steps in these places, one after another."""
        merged = jax.tree.map(lambda x: jax.lax.collapse(x[indices], 0, 2), state.storage)
        return state.layout.unpack(merged)

    def prioritize(
        self, state: ReplayState, indices: jax.Array, priority: jax.Array
    ) -> ReplayState:
        """Changes nothing: every row is used."""
        return state

    def interrupt(self, state: ReplayState) -> ReplayState:
        """Forgets the steps held, so that no batch spans a reset that its flags do not show."""
        return state.replace(size=jnp.zeros_like(state.size), head=jnp.zeros_like(state.head))
