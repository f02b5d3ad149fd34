"""What observations and actions look like. These are static, and compare by value."""

import dataclasses
import numbers
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jaxrl._helpers.checks import INT32_MAX, check_size
from jaxrl.settings import value_text


class Box:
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


class Features(Box):
    """A table's features, as a vector of raw values. NaN stands for one that is missing.

    `jaxrl.data.load` makes this space, and an algorithm that is given it types each feature.

    Attributes:
        names: Each entry's name.
        categories: The labels of each categorical feature. Its entry is a label's position.
        slots: For each feature, the most values that a one-hot encoding of it may need.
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


@dataclasses.dataclass(frozen=True, repr=False)
class Discrete:
    """The `n` integers from `start` upwards, which may stand for `names`."""

    n: int
    start: int = 0
    names: tuple[str, ...] | None = None

    shape = ()
    dtype = np.dtype(np.int32)

    def __post_init__(self) -> None:
        check_size("n", self.n)
        check_size("start", self.start, low=-INT32_MAX)
        if self.names is not None:
            object.__setattr__(self, "names", tuple(map(label_of, self.names)))
            if not len(self.names) == len(set(self.names)) == self.n:
                raise ValueError(f"names must be {self.n} different names, got {self.names}")

    def __repr__(self) -> str:
        names = "" if self.names is None else f", names=({listed(self.names)})"
        return f"Discrete(n={self.n}, start={self.start}{names})"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Spec:
    """All that an algorithm needs to know of an env or a dataset.

    Attributes:
        observation: A space, or a pytree of spaces such as a dict.
        action: The action space.
        num_agents: If set, observations, actions and masks have a leading axis of this size,
            and the spaces describe one agent. Reward and flags stay per env.
        masked: Whether the env says which discrete actions are legal at each step.
    """

    observation: Any
    action: Box | Discrete
    num_agents: int | None = None
    masked: bool = False

    def __post_init__(self) -> None:
        for name, spaces in [
            ("observation", jax.tree.leaves(self.observation) or [self.observation]),
            ("action", [self.action]),
        ]:
            for space in spaces:
                if not isinstance(space, Box | Discrete):
                    raise TypeError(f"{name} must be a jaxrl Box or Discrete, got {space!r}")
        if self.num_agents is not None:
            check_size("num_agents", self.num_agents)
        if self.masked and not isinstance(self.action, Discrete):
            raise ValueError(f"masked needs Discrete actions, got {self.action}")

    def __hash__(self) -> int:
        spaces, structure = jax.tree.flatten(self.observation)
        return hash((*spaces, structure, self.action, self.num_agents, self.masked))

    @property
    def agent_shape(self) -> tuple[int, ...]:
        """The agent axis, or no axis."""
        return () if self.num_agents is None else (self.num_agents,)


def plain_name(name: Any) -> str:
    """A column's name, without the differences of case and spacing that people make."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def label_of(value: Any) -> str:
    """A category or an action as text. A whole number reads the same as an integer or a float."""
    if isinstance(value, numbers.Real | np.bool_) and float(value).is_integer():
        return str(int(cast(Any, value)))
    return unicodedata.normalize("NFC", str(value).strip())


def natural(text: str) -> tuple[Any, ...]:
    """A key that sorts 2 before 10, and ignores case."""
    parts = re.split(r"(^-\d{1,100}|\d{1,100})", text.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], text


def labels_of(space: Discrete) -> tuple[str, ...]:
    """What a table calls each action: its name, or else its number."""
    return space.names or tuple(str(space.start + i) for i in range(space.n))


def listed(names: Sequence[str], most: int = 12) -> str:
    """The first names, and how many more there are."""
    more = f", and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def check_spec(spec: Any) -> None:
    """Checks an argument that should be a Spec."""
    if not isinstance(spec, Spec):
        raise TypeError(f"spec must be a jaxrl.Spec, such as env.spec, got {spec!r}")


def check_within(name: str, space: Box | Discrete, values: NDArray[Any]) -> None:
    """Checks values of a Discrete space, on the host. A Box's bounds are only a guide."""
    if isinstance(space, Discrete):
        for value in values.ravel().tolist():
            if not 0 <= value - space.start < space.n:
                raise ValueError(f"{name} is {value}, which is outside {space}")


def check_structure(name: str, observation: Any, spaces: Any) -> None:
    """Checks that an observation has one leaf for each space, under the same keys."""
    given: Any = jax.tree.structure(observation)
    if given != jax.tree.structure(spaces):
        raise ValueError(f"{name} is {given}, but the spec says {jax.tree.structure(spaces)}")
