"""Agents that each have spaces of their own, as one team whose arrays have an agent axis."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl.spaces import Space
from jaxrl.spaces.base import namespace
from jaxrl.types import Box, Discrete, MultiDiscrete, PyTree, Spec


@dataclasses.dataclass(frozen=True)
class AgentPadding:
    """Converts between each agent's values and the team's, in NumPy or in JAX.

    Where the agents' spaces agree, nothing changes. Observations that differ become vectors, padded
    with zeros. Discrete actions are padded with choices that a mask rules out, and continuous ones
    with entries that are dropped.

    Attributes:
        agents: The env's own ids of its agents.
        specs: Each one's spaces.
    """

    agents: tuple[Any, ...]
    specs: tuple[Spec, ...]

    @functools.cached_property
    def spec(self) -> Spec:
        """The team's. It is masked if the padding needs that."""
        actions = [spec.action for spec in self.specs]
        action = actions[0] if _are_alike(actions) else self._joint_actions()
        return Spec(
            _joint_observations([spec.observation for spec in self.specs]),
            action,
            num_agents=len(self.agents),
            masked=any(own._mask_size != action._mask_size for own in actions),
            agent_rewards=True,
            agent_names=tuple(map(str, self.agents)),
            _mask_starts=self.specs[0]._mask_starts,
            _agent_actions=None if _are_alike(actions) else tuple(actions),
        )

    def observation(self, i: int, own: PyTree) -> PyTree:
        """Agent i's observation, in the team's spaces."""

        def fitted(joint: Space, spaces: PyTree, value: PyTree) -> Any:
            if joint == spaces:
                return value
            parts = list(map(_vector, jax.tree.leaves(spaces), jax.tree.leaves(value)))
            padding = np.zeros(joint._size - sum(map(len, parts)), np.float32)
            return namespace(parts[0]).concatenate([*parts, padding])

        return jax.tree.map(fitted, self.spec.observation, self.specs[i].observation, own)

    def mask(self, i: int, own: Any = None) -> Any:
        """Agent i's mask in the team's space. Without one, all of its own actions are legal."""
        space, joint = self.specs[i].action, self.spec.action
        own = np.ones(space._mask_size, bool) if own is None else own
        if space == joint:
            return own
        counts, pieces = _counts(space).tolist(), []
        for part, room in enumerate(_counts(joint)):
            start = sum(counts[:part])
            legal = own[start : start + counts[part]] if part < len(counts) else np.ones(1, bool)
            pieces += [legal, np.zeros(room - len(legal), bool)]
        return namespace(own).concatenate(pieces)

    def action(self, i: int, chosen: Any) -> Any:
        """Agent i's action in its own space."""
        space: Any = self.specs[i].action
        if space == self.spec.action:
            return chosen
        own = chosen.reshape(-1)[: int(np.prod(space.shape))].reshape(space.shape)
        if not isinstance(space, Box):
            return own + space.start
        return (space.low + (own + 1) / 2 * (space.high - space.low)).clip(space.low, space.high)

    def _joint_actions(self) -> Box | Discrete | MultiDiscrete:
        spaces: list[Any] = [spec.action for spec in self.specs]
        if all(isinstance(space, Discrete) for space in spaces):
            return Discrete(max(space.n for space in spaces))
        if all(isinstance(space, Discrete | MultiDiscrete) for space in spaces):
            each = list(map(_counts, spaces))
            parts = max(map(len, each))
            return MultiDiscrete(np.max([np.pad(x, (0, parts - len(x))) for x in each], axis=0))
        if all(isinstance(space, Box) and space.bounded.all() for space in spaces):
            return Box(-1, 1, (max(space._size for space in spaces),))
        listed = ", ".join(f"{a} has {x}" for a, x in zip(self.agents, spaces, strict=True))
        raise ValueError(
            "agents whose actions differ must all have discrete ones, or all have bounded "
            f"continuous ones, but {listed}"
        )


def _are_alike(items: list[Any]) -> bool:
    return all(item == items[0] for item in items)


def _joint_observations(each: list[PyTree]) -> PyTree:
    def joint(*spaces: PyTree) -> PyTree:
        if _are_alike(list(spaces)):
            return spaces[0]
        size = max(sum(space._size for space in jax.tree.leaves(own)) for own in spaces)
        return Box(-np.inf, np.inf, (size,))

    has_same_parts = _are_alike(list(map(jax.tree.structure, each)))
    return jax.tree.map(joint, *each) if has_same_parts else joint(*each)


def _counts(space: Any) -> NDArray[np.intp]:
    """How many choices each of a discrete space's integers has."""
    return np.ravel(space.n if isinstance(space, Discrete) else space.counts)


def _vector(space: Any, value: Any) -> Any:
    """Numbers as they are, and choices one-hot."""
    if not space._is_one_hot:
        return value.reshape(-1).astype(np.float32)
    counts = _counts(space)
    choices = np.concatenate(list(map(np.arange, counts)))
    return ((value - space.start).reshape(-1).repeat(counts) == choices).astype(np.float32)
