"""An env's or a dataset's spaces, and checks of values against them."""

import dataclasses
from typing import Any

import jax
from numpy.typing import NDArray

from jaxrl._helpers.checks import check_size
from jaxrl.spaces.base import Space
from jaxrl.spaces.box import Box
from jaxrl.spaces.discrete import Discrete, MultiDiscrete
from jaxrl.spaces.hybrid import Hybrid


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
    action: Box | Discrete | MultiDiscrete | Hybrid
    num_agents: int | None = None
    masked: bool = False

    def __post_init__(self) -> None:
        for space in jax.tree.leaves(self.observation) or [self.observation]:
            if not isinstance(space, Box | Discrete | MultiDiscrete):
                raise TypeError(
                    f"observation must be a jaxrl Box or Discrete or MultiDiscrete, got {space!r}"
                )
        if not isinstance(self.action, Space):
            raise TypeError(
                f"action must be a jaxrl Box or Discrete or MultiDiscrete, or a Hybrid of those, "
                f"got {self.action!r}"
            )
        if self.num_agents is not None:
            check_size("num_agents", self.num_agents)
        if self.masked and not self.action._mask_size:
            raise ValueError(
                f"masked needs Discrete actions, or some with discrete parts, got {self.action}"
            )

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


def check_within(name: str, space: Space, values: NDArray[Any]) -> None:
    """Checks the discrete entries of some values, on the host. A Box's bounds are only a guide."""
    if space._mask_size and (outside := space._outside(values)).any():
        raise ValueError(f"{name} is {values[outside][0]}, which is outside {space}")


def check_structure(name: str, observation: Any, spaces: Any) -> None:
    """Checks that an observation has one leaf for each space, under the same keys."""
    given: Any = jax.tree.structure(observation)
    if given != jax.tree.structure(spaces):
        raise ValueError(f"{name} is {given}, but the spec says {jax.tree.structure(spaces)}")
