"""One episode, step by step, on the host."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxrl._helpers.checks import check_number
from jaxrl._helpers.trees import stack
from jaxrl.types import PyTree, Transition

_OPTIONAL = ("log_prob", "mask", "next_mask", "info")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    """One step of an episode. Its other fields mean what those of a `Transition` do.

    Attributes:
        mdp_id: The episode's id.
        sequence_number: The step's place in the episode, from 0.
        info: What the env said besides, if that was asked for.
    """

    mdp_id: int | str
    sequence_number: int
    observation: PyTree
    action: Any
    reward: float
    next_observation: PyTree
    terminated: bool
    truncated: bool
    log_prob: Any = None
    mask: Any = None
    next_mask: Any = None
    info: Mapping[str, Any] | None = None

    @property
    def transition(self) -> Transition:
        """This step as a Transition with no leading axis."""
        return Transition(
            observation=self.observation,
            action=self.action,
            reward=np.float32(self.reward),
            next_observation=self.next_observation,
            terminated=np.bool_(self.terminated),
            truncated=np.bool_(self.truncated),
            log_prob=self.log_prob,
            mask=self.mask,
            next_mask=self.next_mask,
        )


class Trajectory(Sequence[Step]):
    """The steps of one episode, in order. All have the same optional fields."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self._steps: list[Step] = []
        for step in steps:
            self.append(step)

    def append(self, step: Step) -> None:
        """Adds a step at the end."""
        if not isinstance(step, Step):
            raise TypeError(f"step must be a jaxrl.data.Step, got {type(step).__name__}")
        for name in _OPTIONAL if self._steps else ():
            if (getattr(step, name) is None) != (getattr(self[0], name) is None):
                raise ValueError(f"of steps 0 and {len(self)}, only one has {name}")
        self._steps.append(step)

    @property
    def transitions(self) -> Transition:
        """The steps by column, as NumPy arrays: `transitions.reward` holds every reward."""
        self._refuse_empty()
        stacked: Transition = stack([step.transition for step in self])
        return stacked

    def returns_to_go(self, discount: ArrayLike = 1.0) -> NDArray[np.float64]:
        """The discounted return from each step on. Several discounts give a column each."""
        self._refuse_empty()
        discount = np.asarray(discount)
        check_number("discount", discount, 0, 1)
        returns = np.zeros((len(self) + 1, *discount.shape))
        for t in reversed(range(len(self))):
            returns[t] = self[t].reward + discount * returns[t + 1]
        return returns[:-1]

    def discounted_return(self, discount: ArrayLike = 1.0) -> Any:
        """Σ γᵗ·rₜ, for one discount or for each of several."""
        return self.returns_to_go(discount)[0]

    def _refuse_empty(self) -> None:
        if not self._steps:
            raise ValueError("the trajectory has no steps")

    @overload
    def __getitem__(self, index: int) -> Step: ...

    @overload
    def __getitem__(self, index: slice) -> "Trajectory": ...

    def __getitem__(self, index: int | slice) -> "Step | Trajectory":
        return Trajectory(self._steps[index]) if isinstance(index, slice) else self._steps[index]

    def __len__(self) -> int:
        return len(self._steps)

    def __repr__(self) -> str:
        if not self._steps:
            return "Trajectory()"
        total = self.discounted_return()
        return f"Trajectory(mdp_id={self[0].mdp_id!r}, steps={len(self)}, return={total:g})"
