"""Batches from Episodes.

A sampler is a pytree whose leaves are the data. They start on the host, where `gather` uses NumPy.
After `jax.device_put(sampler)`, or as an argument of a compiled function, all runs on the device.
"""

from typing import Any, Literal, Self

import jax
import numpy as np
from flax import struct

from jaxrl._helpers.checks import check_choice, check_key, check_size
from jaxrl.data.episodes import Episodes, check_episodes
from jaxrl.data.sampling import orders
from jaxrl.data.steps import NEXT_ROW, UNKNOWN, Steps, gather, where
from jaxrl.types import Chunk, PyTree, Transition

# The padding of Chen et al.'s code. No model here reads it.
_PADDED_ACTION = -10


class Window(struct.PyTreeNode, kw_only=True):
    """Consecutive steps of one episode, with leading axes (batch, context).

    A short window is padded on the left: with −10 for actions, and zeros for all else.

    Attributes:
        observation: What was seen, raw.
        action: What was done, in the env's units.
        valid: False at padding.
        reward: What was earned.
        return_to_go: The undiscounted sum of the episode's rewards, from this step on.
        timestep: The step's place in its episode, from 0.
        mask: The actions that were legal.
        next_observation: What was seen next.
        has_next: Whether that is known.
    """

    observation: PyTree
    action: Any
    valid: Any
    reward: Any = None
    return_to_go: Any = None
    timestep: Any = None
    mask: Any = None
    next_observation: PyTree = None
    has_next: Any = None


class Triple(Transition, kw_only=True):
    """A Transition (s, a, s′), and the observation s″ that came one step later still.

    Attributes:
        next_next_observation: s″. Where `terminated`, s′ is the last observation that is known of
            an episode that terminated, and this repeats it.
    """

    next_next_observation: PyTree


class _Sampler:
    """Attributes named in `_ARRAYS` are the pytree's children, and all others are static."""

    _ARRAYS: tuple[str, ...]

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def __init__(self, size: int, batch_size: int, replacement: bool) -> None:
        check_size("batch_size", batch_size)
        check_choice("replacement", replacement, (True, False))
        self.size, self.batch_size, self.replacement = size, int(batch_size), replacement

    def draw(self, key: jax.Array, step: Any = 0) -> jax.Array:
        """The indices of batch number `step`. Use one key for all steps."""
        check_key(key)
        return _draw(key, step, self.batch_size, self.size, self.replacement)

    def gather(self, indices: Any) -> Any:
        raise NotImplementedError

    def sample(self, key: jax.Array, step: Any = 0) -> Any:
        """Draws and gathers."""
        return self.gather(self.draw(key, step))

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        fixed = sorted(item for item in vars(self).items() if item[0] not in self._ARRAYS)
        return [getattr(self, name) for name in self._ARRAYS], tuple(fixed)

    @classmethod
    def tree_unflatten(cls, fixed: tuple[Any, ...], arrays: Any) -> Self:
        self = object.__new__(cls)
        vars(self).update([*fixed, *zip(cls._ARRAYS, arrays, strict=True)])
        return self


_draw = jax.jit(orders.batch, static_argnums=(2, 3, 4))


def draws_plainly(sampler: Any) -> bool:
    """Whether a sampler's draws are `orders.batch` of its attributes."""
    return getattr(type(sampler), "draw", None) is _Sampler.draw


class TransitionSampler(_Sampler):
    """Uniform batches of Transitions.

    A step that did not terminate, and whose next observation is unknown, is left out.

    Args:
        data: Episodes, none of which is `undecided`.
        batch_size: Rows per batch.
        replacement: If false, batches go through all rows in a new order each epoch.

    Attributes:
        size: How many rows it draws from.
    """

    _ARRAYS = ("_steps", "_usable")

    def __init__(self, data: Episodes, batch_size: int, *, replacement: bool = True) -> None:
        check_episodes("data", data)
        _check_decided(data.undecided)
        usable = data.has_next | data.terminated
        if not usable.any():
            raise ValueError("data has no step with a known next observation")
        super().__init__(int(usable.sum()), batch_size, replacement)
        self._steps = data._steps
        self._usable = None if usable.all() else np.flatnonzero(usable).astype(np.int32)

    def gather(self, indices: Any) -> Transition:
        """The transitions with these numbers, below `size`."""
        return self._steps.at(indices if self._usable is None else gather(self._usable, indices))


class ActionSampler(_Sampler):
    """Uniform batches of all steps, with only their observations, actions and masks."""

    _ARRAYS = ("_rows",)

    def __init__(self, data: Episodes, batch_size: int) -> None:
        super().__init__(data.steps, batch_size, replacement=True)
        rows = data._steps.rows
        self._rows = Transition(
            observation=rows.observation,
            action=rows.action,
            mask=rows.mask,
            weight=rows.weight,
            next_observation=None,
            terminated=None,
        )

    def gather(self, indices: Any) -> Any:
        return gather(self._rows, indices)


class ChunkSampler(_Sampler):
    """Uniform batches of all steps, with only their observations, actions, weights and chunks.

    Args:
        data: Episodes with actions.
        batch_size: Rows per batch.
        chunk_size: The steps in a row's `chunk`, of which the first is its own.
        replacement: If false, batches go through all steps in a new order each epoch.

    Attributes:
        size: How many steps it draws from.
    """

    _ARRAYS = ("_rows", "_left")

    def __init__(
        self, data: Episodes, batch_size: int, chunk_size: int, *, replacement: bool = True
    ) -> None:
        check_episodes("data", data)
        check_size("chunk_size", chunk_size)
        if data.action is None:
            raise ValueError("data has no actions, which a chunk needs")
        super().__init__(data.steps, batch_size, replacement)
        self.chunk_size, self._rows = int(chunk_size), ActionSampler(data, batch_size)._rows
        ends = np.repeat(data.starts + data.lengths, data.lengths)
        self._left = (ends - np.arange(data.steps)).astype(np.int32)

    def gather(self, indices: Any) -> Transition:
        """The steps with these numbers."""
        left, offsets = (
            gather(self._left, indices),
            np.arange(self.chunk_size, dtype=np.int32)[None],
        )
        indices = np.asarray(indices) if isinstance(left, np.ndarray) else indices
        inside = offsets < left[:, None]
        chunk = Chunk(gather(self._rows.action, indices[:, None] + offsets * inside), inside)
        rows: Transition = gather(self._rows, indices)
        return rows.replace(chunk=chunk)


class TripleSampler(_Sampler):
    """Uniform batches of Triples: each three consecutive observations of one episode.

    Args:
        data: Episodes, which need no actions or rewards.
        batch_size: Rows per batch.
        terminals: Whether the last two known observations of an episode that terminated are drawn
            too, though they have no s″. The ending of an episode whose last observation is known
            must then not be `undecided`.
        replacement: If false, batches go through all triples in a new order each epoch.

    Attributes:
        size: How many triples it draws from.
    """

    _ARRAYS = ("_steps", "_usable")

    def __init__(
        self, data: Episodes, batch_size: int, *, terminals: bool = True, replacement: bool = True
    ) -> None:
        check_episodes("data", data)
        check_choice("terminals", terminals, (True, False))
        has_next = data.has_next
        usable = (data._steps.link == NEXT_ROW) & np.roll(has_next, -1)
        if not usable.any():
            longest = (data.lengths + has_next[data._ends]).max()
            why = f"its longest episode has {longest}"
            if longest > 2:
                why = "no step's next observation equals the following step's observation"
            raise ValueError(f"data is too short for a triple of 3 consecutive observations: {why}")
        if terminals:
            _check_decided(data.undecided & has_next[data._ends])
            usable |= data.terminated & has_next
            usable |= (data._steps.link == NEXT_ROW) & np.roll(data.terminated, -1)
        super().__init__(int(usable.sum()), batch_size, replacement)
        self._steps, self._usable = data._steps, np.flatnonzero(usable).astype(np.int32)

    def gather(self, indices: Any) -> Triple:
        """The triples with these numbers, below `size`."""
        rows = gather(self._usable, indices)
        first = self._steps.at(rows)
        later = rows + ~first.terminated
        second = self._steps.at(later)
        ended = first.terminated | (gather(self._steps.link, later) == UNKNOWN)
        first = first.replace(terminated=ended)
        return Triple(**vars(first), next_next_observation=second.next_observation)


def _check_decided(undecided: Any) -> None:
    if undecided.any():
        raise ValueError(
            f"data cannot tell a time limit from a termination for {undecided.sum()} of its "
            "episodes, and a value target must; decide with data.with_endings(...), or with "
            "`endings` in jaxrl.data.load"
        )


class WindowSampler(_Sampler):
    """Batches of Windows, each around a uniformly drawn step. None spans two episodes.

    Args:
        data: Episodes with actions.
        batch_size: Windows per batch.
        context: The most steps in a window.
        anchor: Whether the drawn step is its window's first, or its last.
        next_observations: Whether windows have `next_observation` and `has_next`.
        replacement: If false, batches go through all steps in a new order each epoch.

    Attributes:
        size: How many steps it draws from.
    """

    _ARRAYS: tuple[str, ...] = ("_columns", "_reach", "_steps")

    def __init__(
        self,
        data: Episodes,
        batch_size: int,
        context: int,
        *,
        anchor: Literal["start", "end"] = "start",
        next_observations: bool = False,
        replacement: bool = True,
    ) -> None:
        check_episodes("data", data)
        check_size("context", context)
        check_choice("anchor", anchor, ("start", "end"))
        if data.action is None:
            raise ValueError("data has no actions, which a Window needs")
        super().__init__(data.steps, batch_size, replacement)
        self.context, self.anchor = int(context), anchor

        timestep = (np.arange(data.steps) - np.repeat(data.starts, data.lengths)).astype(np.int32)
        room = (
            np.repeat(data.lengths, data.lengths) - timestep if anchor == "start" else timestep + 1
        )
        self._reach = np.minimum(room, context).astype(np.int32)
        self._columns = Window(
            observation=None if next_observations else data.observation,
            action=data.action,
            valid=None,
            reward=data.reward,
            return_to_go=None if data.reward is None else data.returns_to_go().astype(np.float32),
            timestep=timestep,
            mask=data.mask,
        )
        only_observations = Transition(
            observation=data.observation, next_observation=None, terminated=None
        )
        self._steps: Steps | None = (
            data._steps.replace(rows=only_observations) if next_observations else None
        )

    def gather(self, indices: Any) -> Window:
        """The windows around these rows of the data."""
        length = gather(self._reach, indices)
        indices = np.asarray(indices) if isinstance(length, np.ndarray) else indices
        last = indices + length - 1 if self.anchor == "start" else indices
        back = np.arange(self.context, dtype=np.int32)[None, ::-1]
        valid = back < length[:, None]
        rows = last[:, None] - back * valid

        window = gather(self._columns, rows)
        if self._steps is not None:
            seen = self._steps.at(rows)
            window = window.replace(
                observation=seen.observation,
                next_observation=seen.next_observation,
                has_next=gather(self._steps.link, rows) != UNKNOWN,
            )
        padded: Window = jax.tree.map(lambda x: where(valid, x, 0), window)
        return padded.replace(action=where(valid, window.action, _PADDED_ACTION), valid=valid)


class EpisodeSampler(WindowSampler):
    """Uniform batches of whole episodes, as Windows that are padded to the longest's length."""

    _ARRAYS = (*WindowSampler._ARRAYS, "_starts")

    def __init__(self, data: Episodes, batch_size: int, *, replacement: bool = True) -> None:
        super().__init__(data, batch_size, int(data.lengths.max()), replacement=replacement)
        self.size, self._starts = len(data), data.starts.astype(np.int32)

    def gather(self, indices: Any) -> Window:
        """The episodes with these numbers."""
        return super().gather(gather(self._starts, indices))
