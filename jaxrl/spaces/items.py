"""Discrete actions that are described by features: a table of items, or each row's candidates."""

import base64
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.spaces.box import Features
from jaxrl.spaces.discrete import Discrete, labels_of


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Items(Discrete):
    """Actions that have the same features in every row, as from `load(action_features=...)`.

    Attributes:
        features: The space of one item's features.
        key: The column that names an item.
    """

    features: Features
    key: str
    _bytes: bytes

    @classmethod
    def of(cls, space: Discrete, features: Features, values: NDArray[Any], key: str) -> "Items":
        """The actions of a space, with a row of `values` for each."""
        raw = np.where(np.isnan(values), np.nan, values).astype("<f4").tobytes()
        return cls(space.n, space.start, space.names, features=features, key=key, _bytes=raw)

    @property
    def values(self) -> NDArray[np.float32]:
        """Each item's raw features."""
        return np.frombuffer(self._bytes, "<f4").reshape(self.n, -1)

    def __repr__(self) -> str:
        return f"Items({self.n:,}, with {self.features})"

    def _positions(self, labels: Sequence[str]) -> NDArray[np.int32]:
        """Where each of these is among the items, or −1."""
        places = {label: i for i, label in enumerate(labels_of(self))}
        return np.array([places.get(label, -1) for label in labels], np.int32)

    def _described(self) -> dict[str, Any]:
        values = base64.b64encode(self._bytes).decode()
        own = {"items": self.features._described(), "key": self.key, "values": values}
        return super()._described() | own


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Candidates(Discrete):
    """A position in a row's own list of up to `n` candidates. The mask tells how many it has.

    Their features end the observation: the first feature of each candidate, then the second of
    each, and so on.

    Attributes:
        features: The space of one candidate's features.
        key: The entry that names a candidate, if there is one.
    """

    features: Features
    key: str | None = None

    def __repr__(self) -> str:
        return f"Candidates(up to {self.n:,}, with {self.features})"

    @property
    def _width(self) -> int:
        return self.n * len(self.features.names)

    def _beside(self, own: Features) -> Features:
        """The observation's space, given that of a row's own features."""
        each = [(f"candidates.{x}.{i}", x) for x in self.features.names for i in range(self.n)]
        labels = self.features.categories
        return Features(
            [*own.names, *(name for name, _ in each)],
            own.categories | {name: labels[x] for name, x in each if x in labels},
            [*own.slots, *np.repeat(self.features.slots, self.n)],
        )

    def _own(self, whole: Features) -> Features:
        """The inverse of `_beside`."""
        return Features(whole.names[: -self._width], whole.categories, whole.slots[: -self._width])

    def _joined(self, own: NDArray[Any], candidates: NDArray[Any]) -> NDArray[np.float32]:
        """Observations, from rows' own features and those of shape (rows, n, features)."""
        flat = candidates.swapaxes(1, 2).reshape(len(own), self._width)
        return np.concatenate([own, flat], axis=1, dtype=np.float32)

    def _parted(self, observation: Any) -> tuple[Any, Any]:
        """The inverse of `_joined`, for any leading axes."""
        own, flat = observation[..., : -self._width], observation[..., -self._width :]
        candidates = flat.reshape(*flat.shape[:-1], len(self.features.names), self.n)
        return own, candidates.swapaxes(-1, -2)

    def _described(self) -> dict[str, Any]:
        return super()._described() | {"candidates": self.features._described(), "key": self.key}


def own_features(observation: Any, action: Any) -> Any:
    """A spec's observations, less any candidates' features."""
    return action._own(observation) if isinstance(action, Candidates) else observation
