"""An env's or a dataset's spaces, and checks of values against them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.checks import check_size
from jaxrl.spaces.base import Space, namespace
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
            and the spaces describe one agent. `terminated` and `truncated` are the whole team's.
        masked: Whether the env says which discrete actions are legal at each step.
        agent_rewards: Whether rewards have the agent axis too, and agents may leave or join in
            mid-episode. If not, the team earns one reward.
        agent_names: What results call the agents; by default "agent_0", "agent_1" and so on.
        global_state: The spaces of what a critic may see in training and no policy does, if the
            env gives that. It has no agent axis.
        two_player: Whether it is a game in which two players take turns, and one loses what the
            other earns. The spaces are those of whoever is to move.
    """

    observation: Any
    action: Box | Discrete | MultiDiscrete | Hybrid
    num_agents: int | None = None
    masked: bool = False
    _: dataclasses.KW_ONLY
    agent_rewards: bool = False
    agent_names: tuple[str, ...] | None = None
    global_state: Any = None
    two_player: bool = False
    # Where each discrete part starts in the env's flat masks, if not in the order of sorted keys.
    _mask_starts: tuple[int, ...] | None = None
    # Each agent's own actions, where `action` is padded to hold them all.
    _agent_actions: tuple[Any, ...] | None = None
    # Whether the actions' names are in the alphabet's order, for want of the author's.
    _is_unordered: bool = False

    def __post_init__(self) -> None:
        _check_spaces("observation", self.observation)
        if self.global_state is not None:
            _check_spaces("global_state", self.global_state)
        if not isinstance(self.action, Space):
            raise TypeError(
                f"action must be a jaxrl Box or Discrete or MultiDiscrete, or a Hybrid of those, "
                f"got {self.action!r}"
            )
        if self.num_agents is not None:
            check_size("num_agents", self.num_agents)
        elif self.agent_rewards:
            raise ValueError("agent_rewards needs num_agents")
        if self.two_player and self.num_agents is not None:
            raise ValueError("two_player shows one player at a time, so it takes no num_agents")
        if (names := self.agent_names) is not None:
            is_list = isinstance(names, tuple | list) and all(isinstance(x, str) for x in names)
            if not is_list or not len(names) == len(set(names)) == self.num_agents:
                raise ValueError(
                    f"agent_names must be a different string for each agent, got {names!r} where "
                    f"num_agents is {self.num_agents}"
                )
            vars(self)["agent_names"] = tuple(names)
        if self.masked and not self.action._mask_size:
            raise ValueError(
                f"masked needs Discrete actions, or some with discrete parts, got {self.action}"
            )

    def __hash__(self) -> int:
        spaces, structure = jax.tree.flatten((self.observation, self.global_state))
        return hash((*spaces, structure, self.action, self.num_agents, self.masked))

    def __repr__(self) -> str:
        """The keyword-only fields show where they are set."""
        public = (f for f in dataclasses.fields(self) if not f.name.startswith("_"))
        fields = (f for f in public if not f.kw_only or getattr(self, f.name))
        return f"Spec({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in fields)})"

    @property
    def agent_shape(self) -> tuple[int, ...]:
        """The agent axis, or no axis."""
        return () if self.num_agents is None else (self.num_agents,)

    @property
    def reward_shape(self) -> tuple[int, ...]:
        """The shape of one step's reward."""
        return self.agent_shape if self.agent_rewards else ()

    @property
    def _earners(self) -> tuple[str, ...]:
        """The names of the agents that have returns of their own."""
        if not self.agent_rewards:
            return ()
        return self.agent_names or tuple(f"agent_{i}" for i in range(*self.agent_shape))

    def _team_reward(self, reward: Any) -> Any:
        """The team's reward or return, which is the mean of its agents'."""
        return reward.mean(axis=-1) if self.agent_rewards else reward

    def _by_agent(self, reward: Any) -> dict[str, Any]:
        """Each agent's own reward or return, by its name."""
        return {name: reward[..., i] for i, name in enumerate(self._earners)}

    def _for_data(self) -> "Spec":
        """The spec of Episodes from such an env, whose reward is the team's."""
        alone = self._for_one_side()
        return dataclasses.replace(alone, agent_rewards=False, agent_names=None, global_state=None)

    def _for_one_side(self) -> "Spec":
        """The spec of such a game, if the other side's moves are part of the env."""
        return dataclasses.replace(self, two_player=False)

    def _bare(self) -> "Spec":
        """The spec without what it notes of how an env or a file spells its values."""
        return dataclasses.replace(
            self, _mask_starts=None, _agent_actions=None, _is_unordered=False
        )

    @property
    def _form(self) -> Any:
        """What must agree for one policy to act in two envs, masks apart. Bounds need not."""
        shapes = jax.tree.map(lambda s: (s.shape, s.dtype, s._mask_size), self.observation)
        return shapes, self.action, self.num_agents

    def _flat_mask(self, given: Any) -> Any:
        """One agent's mask as its env gives it, as one vector in the order of `action`."""
        flat = self.action._flat_mask(given)
        is_listed = isinstance(given, list | tuple) and all(map(np.isscalar, given))
        return self._reordered(flat) if is_listed or hasattr(given, "shape") else flat

    def _reordered(self, mask: Any) -> Any:
        """Flat masks in the order of `action`. One of a wrong size is left for others to refuse."""
        if self._mask_starts is None or np.shape(mask)[-1:] != (self.action._mask_size,):
            return mask
        assert isinstance(self.action, Hybrid)
        sizes = [part._mask_size for part in self.action._parts if part._mask_size]
        pieces = [mask[..., at : at + n] for at, n in zip(self._mask_starts, sizes, strict=True)]
        return namespace(mask).concatenate(pieces, axis=-1)

    def _for_env(self, action: Any) -> Any:
        """A policy's actions as the env takes them. In a team, any padding is left at the end."""
        if self._agent_actions is None:
            return self.action._unpacked(action)

        def each(value: Callable[[Any], Any]) -> NDArray[Any]:
            rows = [np.broadcast_to(value(own), own.shape).ravel() for own in spaces]
            width = math.prod(self.action.shape)
            padded = np.array([np.pad(row, (0, width - len(row))) for row in rows])
            return padded.reshape(*leading, -1, *self.action.shape).astype(action.dtype)

        spaces, leading = self._agent_actions, (1,) * (action.ndim - 1 - len(self.action.shape))
        if not isinstance(self.action, Box):
            return action + each(lambda own: own.start)
        low, high = each(lambda own: own.low), each(lambda own: own.high)
        return (low + (action + 1) / 2 * (high - low)).clip(low, high)


def _check_spaces(name: str, spaces: Any) -> None:
    for space in jax.tree.leaves(spaces) or [spaces]:
        if not isinstance(space, Box | Discrete | MultiDiscrete):
            raise TypeError(
                f"{name} must be a jaxrl Box or Discrete or MultiDiscrete, got {space!r}"
            )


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
