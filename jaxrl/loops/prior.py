"""Drawing a share of each batch from prior data, as RLPD does (Ball et al., 2023).

The data has a replay buffer of its own, of the algorithm's kind, to which nothing is ever added. So
its rows come as the env's do: as n-step windows, stacks of frames, or with other goals.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl._helpers import draws, sharding
from jaxrl._helpers.trees import padded
from jaxrl.data import Episodes
from jaxrl.loops import learner, prefill
from jaxrl.types import Buffer, PyTree, Transition


class Given(struct.PyTreeNode):
    """The data as turns of a loop's envs, its share of a batch, and the room that it needs."""

    turns: Transition
    share: Any
    capacity: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, loop: learner.Learner, config: Any, data: Episodes, share: float) -> Self:
        turns = prefill.arranged(loop, config, data, "prior")
        # A buffer of frames keeps each episode's first stack whole, and each last observation.
        episodes = int((turns.terminated | turns.truncated).sum(axis=0).max())
        length = len(turns.terminated) + episodes * (getattr(config, "frame_stack", None) or 0)
        rows = max(length, getattr(config, "_span", getattr(config, "n_step", 1))) * loop.num_envs
        return cls(turns, np.float32(share), max(rows, getattr(config, "batch_size", 1)))


class Prior(struct.PyTreeNode):
    """A carry's prior data: the state of a buffer of `capacity` rows, and its share of a batch."""

    stored: PyTree
    share: jax.Array
    capacity: int = struct.field(pytree_node=False)


def added(loop: learner.Learner, carry: learner.Carry, given: Given) -> learner.Carry:
    """The carry with this data."""
    buffer, like = _buffer(loop, carry.state, given.capacity), loop._rows(carry.state)
    stored = prefill.filled(buffer, buffer.init(like), like, given.turns)
    return carry.replace(prior=Prior(stored, jnp.float32(given.share), given.capacity))


def mixed(
    loop: learner.Learner, carry: learner.Carry, batch: Transition, key: jax.Array
) -> tuple[Transition, jax.Array]:
    """The batch with some rows replaced by the data's, and which those are.

    They are evenly spaced from a random start, since prioritised replay gives its rows in order.
    """
    prior, (draw_key, start_key) = carry.prior, draws.split(key)
    buffer = _buffer(loop, carry.state, prior.capacity)
    rows = sharding.whole(buffer.gather(prior.stored, buffer.draw(prior.stored, draw_key)))
    marks = jnp.arange(len(batch.terminated) + 1) * prior.share + draws.uniform(start_key, ())
    is_prior = jnp.diff(jnp.floor(marks)) > 0
    return jax.tree.map(lambda x, y: jnp.where(padded(is_prior, x), x, y), rows, batch), is_prior


def _buffer(loop: learner.Learner, state: Any, capacity: int) -> Buffer:
    return learner.buffer_for(loop, dataclasses.replace(state.config, buffer_size=capacity))
