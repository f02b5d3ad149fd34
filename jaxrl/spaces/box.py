"""Spaces of numbers."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jaxrl.settings import value_text
from jaxrl.spaces.base import Space
from jaxrl.spaces.distributions import Certain, ClippedNormal, Uniform, from_unit, to_unit
from jaxrl.spaces.names import label_of, listed, plain_name


class Box(Space):
    """Arrays of one shape and dtype, between bounds that may be infinite.

    Args:
        low: The least value, for all entries or for each.
        high: The greatest value, likewise.
        shape: The arrays' shape; by default that of the bounds.
        dtype: The arrays' dtype.
    """

    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        shape: tuple[int, ...] | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        if shape is None:
            shape = np.broadcast_shapes(np.shape(low), np.shape(high))
        self.shape = tuple(int(size) for size in shape)
        self.dtype = np.dtype(dtype)
        self.low = self._bound("low", low)
        self.high = self._bound("high", high)
        if not (self.low <= self.high).all():
            raise ValueError(f"low must not exceed high, got {self.low} and {self.high}")
        bounds = self.low.tobytes(), self.high.tobytes()
        self._identity: tuple[Any, ...] = (self.shape, self.dtype, *bounds)

    def _bound(self, name: str, bound: ArrayLike) -> NDArray[np.float32]:
        try:
            return np.broadcast_to(np.array(bound, np.float32), self.shape)
        except ValueError:
            raise ValueError(f"{name} has shape {np.shape(bound)}, not {self.shape}") from None

    @property
    def bounded(self) -> NDArray[np.bool_]:
        """Which entries have two finite bounds."""
        largest = np.finfo(np.float32).max  # Some envs write this where they mean no bound.
        return (self.low > -largest) & (self.high < largest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        low, high = (
            value_text(b.flat[0] if np.unique(b).size == 1 else b) for b in (self.low, self.high)
        )
        return f"Box({low}, {high}, {self.shape}, {self.dtype})"

    @property
    def _size(self) -> int:
        return math.prod(self.shape)

    def _described(self) -> dict[str, Any]:
        low, high = _as_text(self.low), _as_text(self.high)
        return {"low": low, "high": high, "shape": list(self.shape), "dtype": self.dtype.name}

    def _finite(self, values: NDArray[Any]) -> NDArray[Any]:
        if not np.isnan(values).any():
            return values
        return np.asarray(np.nan_to_num(values).clip(self.low, self.high), values.dtype)

    def _as_vector(self, values: jax.Array) -> jax.Array:
        return to_unit(self, values).reshape(*values.shape[: values.ndim - len(self.shape)], -1)

    def _shaped(self, flat: jax.Array) -> jax.Array:
        """A network's outputs in the shape of actions."""
        return flat.reshape(*flat.shape[:-1], *self.shape)

    def _check_bounded(self, name: str) -> None:
        if not self.bounded.all():
            raise ValueError(
                f"{name} need finite bounds, but spec.action is {self}; give the env an action "
                "space with the range that is worth trying"
            )

    def _uniform(self, leading: tuple[int, ...], mask: Any) -> Uniform:
        return Uniform(self, leading)

    def _distribution(
        self, outputs: jax.Array, mask: Any, log_std: Any, temperature: Any, *, squash: bool
    ) -> Certain | ClippedNormal:
        mean = jnp.tanh(outputs) if squash else outputs
        if log_std is None:
            return Certain(from_unit(self, self._shaped(mean)), self)
        mean, log_std = jnp.broadcast_arrays(mean, log_std)
        return ClippedNormal(self._shaped(mean), self._shaped(log_std), self)

    def _likelihood(
        self, outputs: jax.Array, mask: Any, log_std: Any, action: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        normal = self._distribution(outputs, None, log_std, None, squash=False)
        entropy = jnp.sum(log_std + math.log(2 * math.pi * math.e) / 2, axis=-1)
        return normal.log_prob(action), jnp.broadcast_to(entropy, outputs.shape[:-1])

    def _cloning(
        self, outputs: jax.Array, mask: Any, action: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        error = jnp.square(jnp.tanh(outputs) - self._as_vector(action)).mean(axis=-1)
        return error, error


class Features(Box):
    """A table's features, as a vector of raw values. NaN stands for one that is missing.

    `jaxrl.data.load` makes this space, and an algorithm that is given it types each feature.

    Attributes:
        names: Each entry's name.
        categories: The labels of each categorical feature. Its entry is a label's position.
        slots: For each feature, the most values that a one-hot encoding of it may need. A number
            that can be missing has at least one, to say so.
    """

    def __init__(
        self, names: Sequence[str], categories: Mapping[str, Sequence[str]], slots: Sequence[int]
    ) -> None:
        super().__init__(-np.inf, np.inf, (len(names),))
        self.names, self.slots = tuple(names), tuple(map(int, slots))
        self.categories = {name: tuple(categories[name]) for name in names if name in categories}
        if len(self.slots) != len(self.names):
            raise ValueError(f"slots has {len(self.slots)} entries, for {len(self.names)} names")
        self._identity += (self.names, tuple(self.categories.items()), self.slots)

    def encode(self, row: Mapping[Any, Any]) -> NDArray[np.float32]:
        """The observation for features given by name. An unknown label counts as missing."""
        if not hasattr(row, "items"):
            raise TypeError(f"row must map features' names to values, got {type(row).__name__}")
        places = {name: i for i, name in enumerate(self.names)}
        observation = np.full(self.shape, np.nan, np.float32)
        for key, value in row.items():
            if (name := plain_name(key)) not in places:
                raise ValueError(f"row has {key!r}, which is not one of {listed(self.names)}")
            if name in self.categories:
                labels, label = self.categories[name], label_of(value)
                observation[places[name]] = labels.index(label) if label in labels else np.nan
            elif isinstance(value, numbers.Real | np.bool_):
                observation[places[name]] = value
            elif value is not None:
                raise TypeError(f"row[{key!r}] must be a number or None, got {value!r}")
        return observation

    def __repr__(self) -> str:
        counts = {name: f" ({len(labels)} labels)" for name, labels in self.categories.items()}
        return f"Features({listed([name + counts.get(name, '') for name in self.names])})"

    def _described(self) -> dict[str, Any]:
        categories = {name: list(labels) for name, labels in self.categories.items()}
        return {"features": list(self.names), "categories": categories, "slots": list(self.slots)}


def _as_text(bound: Any) -> Any:
    """One value if all are the same. As text, since JSON has no infinity."""
    return str(bound.flat[0]) if np.unique(bound).size == 1 else bound.astype(str).tolist()
