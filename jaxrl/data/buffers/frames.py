"""Replay of stacked frames that keeps each frame once."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_size
from jaxrl.data.buffers import readiness
from jaxrl.data.buffers.prioritized import PrioritizedBuffer
from jaxrl.data.buffers.uniform import ReplayBuffer
from jaxrl.settings import Settings, static
from jaxrl.types import PyTree, Transition

# There is room for this many more frames than rows, for the whole stack that starts each episode.
_SPARE = 0.05
# How often a row is drawn before one of the latest is taken instead, if its frames are gone.
_TRIES = 4


class FrameState(struct.PyTreeNode):
    """A frame buffer's contents.

    Attributes:
        rows: The inner buffer's state. An observation there is its env and its last frame's number.
        frames: A ring for each env, one after the other, with each frame flat.
        written: How many frames each env has had.
        latest: The stack that each env's ring ends with.
        added: The slot of the inner buffer that is written next.
        shape: An observation's shape.
    """

    rows: PyTree
    frames: jax.Array
    written: jax.Array
    latest: jax.Array
    added: jax.Array
    shape: tuple[int, ...] = struct.field(pytree_node=False)


class FrameBuffer(Settings):
    """Keeps the observations of another buffer's rows, and each frame of theirs only once.

    Rows come back exactly as they were added, as a stack that does not follow on from the last is
    kept whole. There is room for one such stack in every 20 × `stack` steps. If episodes are
    shorter, the oldest rows lose their frames early, and are not drawn.

    `init` and each `add` take one step of every env, with the envs in the same order.

    Attributes:
        buffer: The `ReplayBuffer`, `NStepBuffer` or `PrioritizedBuffer` that keeps all else.
        stack: How many frames an observation has, oldest first, along its first or last axis.
    """

    buffer: ReplayBuffer | PrioritizedBuffer
    stack: int = static()

    def validate(self) -> None:
        if not isinstance(self.buffer, ReplayBuffer | PrioritizedBuffer):
            raise TypeError(f"buffer must be a replay buffer, got {self.buffer!r}")
        check_size("stack", self.stack)

    def init(self, rows: Transition) -> FrameState:
        """Allocates empty storage for as many envs as there are rows. They are not stored."""
        if not isinstance(rows, Transition):
            raise TypeError(f"rows must be a jaxrl.Transition, got {type(rows).__name__}")
        shape: Any = getattr(rows.observation, "shape", ())
        if len(shape) < 2 or self.stack not in (shape[1], shape[-1]):
            raise ValueError(
                f"each observation must be one array with {self.stack} frames along its first or "
                f"last axis, but they are {jax.tree.map(lambda x: x.shape[1:], rows.observation)}"
            )
        count, width, dtype = shape[0], math.prod(shape[1:]) // self.stack, rows.observation.dtype
        ring = math.ceil(self._capacity / count * (1 + _SPARE)) + 3 * self.stack
        places = jnp.zeros((count, 2), jnp.uint32)
        return FrameState(
            rows=self.buffer.init(rows.replace(observation=places, next_observation=places)),
            frames=jnp.zeros((count * ring, width), dtype),
            written=jnp.full(count, self.stack, jnp.uint32),
            latest=jnp.zeros((count, self.stack, width), dtype),
            added=jnp.int32(0),
            shape=tuple(shape[1:]),
        )

    def add(self, state: FrameState, rows: Transition) -> FrameState:
        """Stores one step of every env."""
        count, k = len(state.written), self.stack
        if (shape := rows.observation.shape) != (count, *state.shape):
            raise ValueError(
                f"rows must be one step of each of the {count} envs that init was shown, with "
                f"observations of shape {state.shape}, but rows.observation has shape {shape}"
            )
        before, after = (self._frames(x) for x in (rows.observation, rows.next_observation))
        goes_on = jnp.all(before == state.latest, axis=(1, 2))
        has_moved_up = jnp.all(after[:, :-1] == before[:, 1:], axis=(1, 2))
        is_new = jnp.stack(
            [~goes_on] * k + [~has_moved_up] * (k - 1) + [jnp.ones(count, bool)], axis=1
        )
        numbers = state.written[:, None] + jnp.cumsum(is_new, axis=1, dtype=jnp.uint32) - 1
        envs = jnp.arange(count, dtype=jnp.uint32)
        slots = jnp.where(is_new, self._slots(state, envs, numbers), len(state.frames))
        frames = state.frames.at[slots].set(jnp.concatenate([before, after], axis=1), mode="drop")

        now, following = (jnp.stack([envs, numbers[:, i]], axis=1) for i in (k - 1, -1))
        rows = rows.replace(observation=now, next_observation=following)
        return state.replace(
            rows=self.buffer.add(state.rows, rows),
            frames=frames,
            written=numbers[:, -1] + 1,
            latest=after,
            added=(state.added + count) % self._capacity,
        )

    def credit(
        self, state: FrameState, reward: jax.Array, age: jax.Array
    ) -> tuple[FrameState, jax.Array]:
        """Passes a late reward on to the inner buffer."""
        rows, is_held = self.buffer.credit(state.rows, reward, age)
        return state.replace(rows=rows), is_held

    def ready(self, state: FrameState) -> jax.Array:
        """Whether the buffer holds at least one batch."""
        return self.buffer.ready(state.rows)

    def when_ready(self, state: FrameState, count: int) -> tuple[jax.Array, int] | None:
        """What the inner buffer says."""
        return readiness.when_ready(self.buffer, state.rows, count)

    def draw(self, state: FrameState, key: jax.Array) -> jax.Array:
        """Chooses slots as the inner buffer does, among those whose frames are still there."""
        keys = draws.split(key, _TRIES + 2)
        tries = jax.vmap(self.buffer.draw, (None, 0))(state.rows, keys[2:])
        # A prioritised batch is in the order of the slots, so one place would fail in every try.
        tries = tries.at[:-1].set(jax.random.permutation(keys[1], tries[:-1], 1, independent=True))
        env, number = self.buffer.gather(state.rows, tries.ravel()).observation.T
        is_kept = state.written[env] - number + (self.stack - 1) <= self._ring(state)

        # No step takes more than two stacks, so the latest rows surely have theirs.
        count = len(state.written)
        sure = (
            max(min(self._ring(state) // (2 * self.stack) - 1, self._capacity // count), 1) * count
        )
        back = draws.integers(keys[0], tries.shape[1:], sure)
        chosen = (state.added - 1 - back) % self._capacity
        for slots, is_usable in zip(tries, is_kept.reshape(tries.shape), strict=True):
            chosen = jnp.where(is_usable, slots, chosen)
        return chosen

    def gather(self, state: FrameState, indices: jax.Array) -> Transition:
        """Returns the rows in these slots, which `draw` chose."""
        rows: Transition = self.buffer.gather(state.rows, indices)
        now, following = (self._stacks(state, x) for x in (rows.observation, rows.next_observation))
        return rows.replace(observation=now, next_observation=following)

    def sample(self, state: FrameState, key: jax.Array) -> Transition:
        """Returns a random batch."""
        return self.gather(state, self.draw(state, key))

    def prioritize(self, state: FrameState, indices: jax.Array, priority: jax.Array) -> FrameState:
        """Passes priorities on to the inner buffer."""
        return state.replace(rows=self.buffer.prioritize(state.rows, indices, priority))

    def interrupt(self, state: FrameState) -> FrameState:
        """Tells the inner buffer that the envs were reset in mid-episode."""
        return state.replace(rows=self.buffer.interrupt(state.rows))

    @property
    def _capacity(self) -> int:
        return int(getattr(self.buffer, "buffer", self.buffer).capacity)  # type: ignore[union-attr]

    def _ring(self, state: FrameState) -> int:
        return len(state.frames) // len(state.written)

    def _slots(self, state: FrameState, envs: jax.Array, numbers: jax.Array) -> jax.Array:
        ring = self._ring(state)
        return (envs[:, None] * ring + numbers % ring).astype(jnp.int32)

    def _frames(self, observations: Any) -> jax.Array:
        """With the axes (row, frame, entry)."""
        if observations.shape[1] != self.stack:
            observations = jnp.moveaxis(observations, -1, 1)
        return jnp.reshape(observations, (len(observations), self.stack, -1))

    def _stacks(self, state: FrameState, places: jax.Array) -> jax.Array:
        numbers = places[:, 1:] - jnp.arange(self.stack, dtype=jnp.uint32)[None, ::-1]
        stacks = jnp.take(state.frames, self._slots(state, places[:, 0], numbers), 0, mode="clip")
        if state.shape[0] != self.stack:
            stacks = jnp.moveaxis(stacks, 1, -1)
        return stacks.reshape(len(places), *state.shape)
