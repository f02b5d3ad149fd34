"""Which of an online carry's arrays are spread over the devices that share a run.

Each device steps its share of the envs, and keeps their part of a rollout, or a stretch of replay.
The arrays keep their shapes and meanings, so any number of devices computes the same run.
"""

import functools
from typing import Any

import jax

from jaxrl._helpers import sharding
from jaxrl.data.buffers.recent import RecentState
from jaxrl.loops.learner import Carry

# A buffer's array with fewer entries is not worth the exchange that reading it would then take.
_LEAST_SPREAD = 256


def specs(carry: Carry, parts: int) -> Any:
    """A `PartitionSpec` for each of one member's arrays. It needs only their shapes."""

    def along(axis: int, least: int, leaf: Any) -> Any:
        is_spread = leaf.ndim > axis and leaf.shape[axis] % parts == 0 and leaf.size >= least
        return jax.P(*[None] * axis, sharding.BATCH) if is_spread and parts > 1 else jax.P()

    by_env, by_slot = functools.partial(along, 0, 0), functools.partial(along, 0, _LEAST_SPREAD)
    stored = functools.partial(along, 1, 0) if isinstance(carry.buffer, RecentState) else by_slot
    return jax.tree.map(lambda _: jax.P(), carry).replace(
        episodes=jax.tree.map(by_env, carry.episodes),
        since_action=jax.tree.map(by_env, carry.since_action),
        buffer=jax.tree.map(stored, carry.buffer),
        prior=jax.tree.map(by_slot, carry.prior),
    )


def spread(carry: Carry) -> Carry:
    """The carry, with those arrays spread over the mesh in force."""
    if not sharding.is_splitting():
        return carry
    after: Carry = jax.lax.with_sharding_constraint(carry, specs(carry, sharding.parts()))
    return after
