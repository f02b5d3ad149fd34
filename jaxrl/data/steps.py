"""The steps of offline data, as one pytree that keeps each observation once."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from numpy.typing import NDArray

from jaxrl.data import columns
from jaxrl.types import PyTree, Transition

# A step's link, where it is not the number of a spare observation.
NEXT_ROW, UNKNOWN = -1, -2
# The key of the extras that marks the actions to which the logging policy gave no chance.
UNTRIED = "untried"


class Steps(struct.PyTreeNode):
    """Transitions whose next observations are mostly the following rows' observations.

    Attributes:
        rows: The transitions, less their next observations.
        link: Where each row's next observation is: NEXT_ROW, UNKNOWN, or a row of `spare`.
        spare: The other next observations, such as each episode's last, in the order of their rows.
    """

    rows: Transition
    link: Any
    spare: PyTree

    @classmethod
    def of(cls, rows: Transition, ends: NDArray[Any], final: PyTree = None) -> Self:
        """Takes checked columns, each episode's last row, and perhaps its last observation."""
        link = np.full(len(rows.terminated), NEXT_ROW, np.int32)
        if rows.next_observation is None:
            link[ends] = UNKNOWN if final is None else np.arange(len(ends))
            empty = jax.tree.map(lambda x: x[:0], rows.observation)
            return cls(rows, link, empty if final is None else final)
        apart = columns.jumps(rows.observation, rows.next_observation)
        apart[ends] = True
        link[apart] = np.arange(apart.sum())
        spare = jax.tree.map(lambda x: x[apart], rows.next_observation)
        return cls(rows.replace(next_observation=None), link, spare)

    @classmethod
    def join(cls, parts: list["Steps"]) -> "Steps":
        """One after another."""
        joined: Steps = columns.join(parts)
        joined.link[joined.link >= 0] = np.arange(columns.count(joined.spare))
        return joined

    @property
    def others(self) -> dict[str, PyTree]:
        """The columns that it has besides observations, actions, rewards and endings."""
        names = ("mask", "next_mask", "log_prob", "discount", "weight", "extras")
        return {name: x for name in names if (x := getattr(self.rows, name)) is not None}

    def select(self, index: NDArray[Any]) -> Self:
        """The rows of some whole episodes."""
        link = self.link[index]
        spare = gather(self.spare, link[link >= 0])
        link[link >= 0] = np.arange(columns.count(spare))
        return type(self)(gather(self.rows, index), link, spare)

    def at(self, index: Any) -> Transition:
        """Whole transitions. Where the next observation is unknown, it repeats the observation."""
        rows, link = gather((self.rows, self.link), index)
        following = gather(self.rows.observation, index + (link == NEXT_ROW))
        if columns.count(self.spare):
            spare = gather(self.spare, link * (link >= 0))
            following = jax.tree.map(functools.partial(where, link >= 0), spare, following)
        whole: Transition = rows.replace(next_observation=following)
        return whole


def gather(tree: PyTree, index: Any) -> PyTree:
    """Rows of every leaf. Leaves on the host are read there, unless `index` is being traced."""

    def take(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and not isinstance(index, jax.core.Tracer):
            return leaf[np.asarray(index)]
        return jnp.take(leaf, index, axis=0, mode="clip")

    return jax.tree.map(take, tree)


def where(chosen: Any, rows: Any, other: Any) -> Any:
    """Chooses whole rows, on the host if all three are there."""
    xp: Any = jnp if any(isinstance(x, jax.Array) for x in (chosen, rows, other)) else np
    chosen = chosen.reshape(chosen.shape + (1,) * (rows.ndim - chosen.ndim))
    return xp.where(chosen, rows, xp.asarray(other, rows.dtype))
