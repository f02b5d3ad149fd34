"""Actions of several discrete parts, as one choice among all their combinations."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.algorithms.parts.actions import ANY_ACTIONS
from jaxrl.types import Discrete, Distribution, Policy, PyTree, Spec, TimeStep, Transition

# A network has an output for each combination, and learns of each apart.
MOST_COMBINATIONS = 4096


def flat_spec(name: str, spec: Spec) -> Spec:
    """The spec with a Discrete action for each combination. Any other is returned as it is."""
    space = spec.action
    if space._spread_size or isinstance(space, Discrete):
        return spec
    if (count := math.prod(_counts(space))) > MOST_COMBINATIONS:
        raise ValueError(
            f"{name} takes up to {MOST_COMBINATIONS:,} combinations of discrete parts, but "
            f"{space} has {count:,}; {ANY_ACTIONS}"
        )
    return dataclasses.replace(spec, action=Discrete(count))


def flat_batch(spec: Spec, batch: Transition) -> Transition:
    """The batch with its actions and masks in `flat_spec`."""
    if isinstance(space := spec.action, Discrete):
        return batch
    mask, next_mask = (_flat_mask(space, x) for x in (batch.mask, batch.next_mask))
    return batch.replace(action=_number(space, batch.action), mask=mask, next_mask=next_mask)


def policy_in(spec: Spec, flat: Policy) -> Policy:
    """A policy for `flat_spec`, as one for `spec`."""
    return flat if isinstance(spec.action, Discrete) else _Combining(flat, spec)


class _Combining(Policy):
    flat: Policy
    spec: Spec = struct.field(pytree_node=False)

    def initial_memory(self) -> PyTree:
        return self.flat.initial_memory()

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        return _Combined(self.flat.distribution(memory, self._shown(timestep)), self.spec.action)

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        memory, number, log_prob = self.flat.act(memory, key, self._shown(timestep))
        return memory, jnp.asarray(_combinations(self.spec.action))[number], log_prob

    def _shown(self, timestep: TimeStep) -> TimeStep:
        return timestep.replace(mask=_flat_mask(self.spec.action, timestep.mask))


class _Combined(struct.PyTreeNode):
    flat: Distribution
    space: Any = struct.field(pytree_node=False)

    def sample(self, key: jax.Array) -> jax.Array:
        return jnp.asarray(_combinations(self.space))[self.flat.sample(key)]

    def log_prob(self, action: jax.Array) -> jax.Array:
        return self.flat.log_prob(_number(self.space, action))


def _leaves(space: Any) -> list[Any]:
    return jax.tree.leaves(getattr(space, "parts", space))


def _counts(space: Any) -> list[int]:
    each = (part.n if isinstance(part, Discrete) else part.counts for part in _leaves(space))
    return np.concatenate(list(map(np.ravel, each))).tolist()


def _starts(space: Any) -> Any:
    return np.concatenate([np.ravel(part.start) for part in _leaves(space)])


def _combinations(space: Any) -> Any:
    """Every action, with the last integer changing fastest."""
    counts = _counts(space)
    index = np.stack(np.unravel_index(np.arange(math.prod(counts)), counts), axis=1)
    return (index + _starts(space)).reshape(-1, *space.shape).astype(space.dtype)


def _number(space: Any, action: jax.Array) -> jax.Array:
    """Each action's place among `_combinations`."""
    flat = action.reshape(*action.shape[: action.ndim - len(space.shape)], -1).astype(jnp.int32)
    strides = np.cumprod([1, *_counts(space)[:0:-1]])[::-1].astype(np.int32)
    return flat @ strides - np.int32(_starts(space) @ strides)


def _flat_mask(space: Any, mask: Any) -> Any:
    """A combination is legal if each of its parts is."""
    if mask is None:
        return None
    places = np.nonzero(space._taken(_combinations(space)))[1].reshape(-1, len(_counts(space)))
    return space._allowed(jnp.asarray(mask, bool))[..., places].all(axis=-1)
