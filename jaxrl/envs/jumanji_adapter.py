"""Jumanji's envs as functional envs (Bonnet et al., 2024). Nothing here imports Jumanji."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.settings import Settings, static
from jaxrl.types import Box, Discrete, Env, MultiDiscrete, PyTree, Spec, TimeStep

_MASK = "action_mask"


class Jumanji(Settings):
    """A Jumanji env. Its observation's fields are a dict, less the mask of legal actions."""

    task: Any = static()
    spec: Spec = static()

    @property
    def _name(self) -> str:
        return f"jumanji/{type(self.task.unwrapped).__name__}"

    @property
    def _own_limit(self) -> int | None:
        return getattr(self.task, "time_limit", None)

    def reset(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        state, first = self.task.reset(jax.random.key_data(key))
        return state, self._show(first.observation)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        own = self.task.action_spec
        if own.shape and isinstance(self.spec.action, Discrete):
            action = jnp.stack(jnp.unravel_index(action, tuple(np.asarray(own.num_values))))
        copy = jax.tree.map(jnp.asarray, state)  # Some envs assign to its fields.
        after, step = self.task.step(copy, action.astype(own.dtype))
        after = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), after, state)
        is_end = step.last() & (step.discount == 0)
        return after, self._show(step.observation).replace(
            reward=step.reward,
            terminated=is_end,
            truncated=step.last() & ~is_end,
            extras=step.extras or None,
        )

    def _show(self, observation: PyTree) -> TimeStep:
        seen = _as_dicts(observation)
        mask = seen.pop(_MASK).astype(bool).ravel() if self.spec.masked else None
        return TimeStep(seen, mask=mask)


def from_jumanji(env: Any) -> Env:
    """Adapts an env of Jumanji, such as `jumanji.make("Snake-v1")`.

    Where its mask is over the combinations of an action's parts, each of those is one action, in
    row-major order.
    """
    if not all(hasattr(type(env), name) for name in ("reset", "step", "discount_spec")):
        raise TypeError(f"env must be one such as jumanji.make gives, got {env!r}")
    layer = env
    while layer is not None:
        if (name := type(layer).__name__).endswith(("AutoResetWrapper", "VmapWrapper")):
            raise ValueError(f"env has a {name}, but jaxrl resets and batches envs itself")
        layer = vars(layer).get("_env")
    if env.reward_spec.shape:
        raise ValueError(
            "env gives each agent a reward; for the team's, wrap it in "
            "jumanji.wrappers.MultiToSingleWrapper"
        )
    shapes = _as_dicts(jax.eval_shape(env.reset, jax.random.PRNGKey(0))[1].observation)
    mask = shapes.pop(_MASK, None) if isinstance(shapes, dict) else None
    action = _action_space(env.action_spec, mask)
    spec = Spec(jax.tree.map(_box, shapes), action, masked=mask is not None)
    return Jumanji(env, spec)


def _action_space(own: Any, mask: Any) -> Any:
    if own.dtype.kind == "f":
        return Box(np.asarray(own.minimum), np.asarray(own.maximum), own.shape)
    counts = np.broadcast_to(np.asarray(own.maximum) + 1, own.shape)
    if np.any(np.asarray(own.minimum)) or counts.ndim > 1:
        raise ValueError(f"env's actions must be choices that count from 0, but are {own}")
    if not counts.ndim:
        return Discrete(int(counts))
    is_joint = mask is not None and mask.shape == tuple(counts)
    is_by_part = mask is None or (mask.shape[:1], mask.size) == (counts.shape, counts.sum())
    if is_joint == is_by_part:
        raise ValueError(
            f"env's {_MASK} has shape {mask.shape}, which does not tell whether it is over the "
            f"parts of actions of {counts.tolist()} choices, or over their combinations; wrap it "
            "so that its action_spec agrees"
        )
    return Discrete(math.prod(counts.tolist())) if is_joint else MultiDiscrete(counts)


def _box(shape: Any) -> Box:
    """Jumanji's declared bounds do not always hold, so only flags have any."""
    is_flags = shape.dtype == bool
    return Box(0, 1, shape.shape, np.int8) if is_flags else Box(-np.inf, np.inf, shape.shape)


def _as_dicts(tree: Any) -> Any:
    fields = tree._asdict() if hasattr(tree, "_asdict") else tree
    return {k: _as_dicts(x) for k, x in fields.items()} if isinstance(fields, Mapping) else tree
