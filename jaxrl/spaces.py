"""What observations and actions look like. These are static, and compare by value."""

import dataclasses
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jaxrl.settings import INT32_MAX, check_size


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
        self._identity = (self.shape, self.dtype, self.low.tobytes(), self.high.tobytes())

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
            str(b.flat[0]) if np.unique(b).size == 1 else np.array2string(b, separator=", ")
            for b in (self.low, self.high)
        )
        return f"Box({low}, {high}, {self.shape}, {self.dtype})"


@dataclasses.dataclass(frozen=True)
class Discrete:
    """The `n` integers from `start` upwards."""

    n: int
    start: int = 0

    shape = ()
    dtype = np.dtype(np.int32)

    def __post_init__(self) -> None:
        check_size("n", self.n)
        check_size("start", self.start, low=-INT32_MAX)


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
