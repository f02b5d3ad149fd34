"""Estimates for actions with features, which may be too many to give each a column.

The policy is known by its probability of the logged action, and by a few draws. A model reads an
action's features, as it would a continuous action, so it can value one that was never logged.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrl.algorithms.parts.items import ItemInputs
from jaxrl.data import Episodes
from jaxrl.data.steps import UNTRIED
from jaxrl.ope.log import Floats, Log
from jaxrl.spaces import Candidates

_DRAWS = 8


class Drawn(NamedTuple):
    """A policy's choices, row by row.

    Attributes:
        chance: Its probability of the logged action.
        untried: Its probability of the actions that the logging policy gave none.
        draws: Some of its actions, as indices; only one if it is certain in every row.
    """

    chance: Floats
    untried: Floats
    draws: NDArray[np.int64]

    @classmethod
    def of(cls, pieces: Iterator[tuple[slice, Floats]], data: Episodes) -> "Drawn":
        """From all its probabilities, in a few rows at a time."""
        index, marked = data.action - data.spec.action.start, data._extra(UNTRIED)  # type: ignore[union-attr]
        offsets, parts = np.random.default_rng(0).random(data.steps), list[Any]()
        for rows, probs in pieces:
            own, width = np.arange(len(probs)), probs.shape[1]
            untried = np.sum(probs, axis=1, where=marked is not None and marked[rows] > 0)
            # Evenly spaced points give each action nearly its due share of the draws.
            points = (offsets[rows, None] + np.arange(_DRAWS)) / _DRAWS * (1 - 2e-6) + 1e-6
            found = np.searchsorted(probs.cumsum(), own[:, None] + points)
            parts.append((probs[own, index[rows]], untried, found % width))
        chance, untried, draws = map(np.concatenate, zip(*parts, strict=True))
        return cls(chance, untried, draws[:, :1] if (draws == draws[:, :1]).all() else draws)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ItemLog(Log):
    """A Log with three actions: the logged one, the policy's supported ones, and its others.

    Attributes:
        drawn: The policy's choices.
        share_unseen: The share of them that are items which the logs never show.
    """

    drawn: Drawn
    share_unseen: float

    @classmethod
    def of(cls, data: Episodes, drawn: Drawn, propensity: Any, **arrays: Any) -> "ItemLog":
        untried, space = drawn.untried, data.spec.action
        if propensity is not None:
            untried = np.where(propensity == 1, 1 - drawn.chance, untried).clip(0, 1)
        is_seen = np.isin(drawn.draws, data.action - space.start) | isinstance(space, Candidates)  # type: ignore[union-attr]
        return cls(
            action=np.zeros(data.steps),
            target=np.column_stack([0 * untried, 1 - untried, untried]),
            propensity=propensity,
            drawn=drawn,
            share_unseen=float(1 - is_seen.mean()),
            **arrays,
        )

    @functools.cached_property
    def _ratio(self) -> Floats:
        return np.asarray(self.drawn.chance / self.propensity)

    @functools.cached_property
    def _untried(self) -> NDArray[np.bool_] | None:
        return (self.target > 0) & [False, False, True] if self.target[:, 2].any() else None

    @property
    def _unseen(self) -> float:
        return self.share_unseen

    @property
    def _numbering(self) -> NDArray[np.int64]:
        return self.drawn.draws


def describer(data: Episodes) -> Callable[[NDArray[np.int64]], NDArray[np.float32]]:
    """A function from actions of shape (rows, any) to their typed features."""
    space: Any = data.spec.action
    inputs: Any = ItemInputs.of(space).fit(data)
    if not isinstance(space, Candidates):
        return np.asarray(inputs.table).__getitem__

    def typed(index: NDArray[np.int64]) -> NDArray[np.float32]:
        raw = np.take_along_axis(space._parted(data.observation)[1], index[..., None], axis=1)
        found = inputs.types(space.features, raw.reshape(index.size, -1))
        return np.asarray(found).reshape(*index.shape, -1)

    return typed
