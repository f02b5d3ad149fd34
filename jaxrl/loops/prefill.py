"""Filling an online loop's buffer from Episodes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.trees import take
from jaxrl.data import Episodes, RecentBuffer
from jaxrl.data.episodes import check_episodes
from jaxrl.loops import learner
from jaxrl.types import Buffer, PyTree, Transition


def arranged(
    loop: learner.Learner, config: Any, data: Episodes, name: str = "prefill"
) -> Transition:
    """The data as turns of the loop's envs, with axes (turn, env), as n-step windows need it.

    Each env gets a stretch of consecutive steps. If they do not divide evenly, the first few are
    there twice. `name` is the argument that gave the data: "prefill" or "prior".
    """
    check_episodes(name, data)
    if isinstance(loop.algorithm.buffer(config, loop.env.spec), RecentBuffer):
        raise ValueError(f"{name} needs a replay buffer, and this config learns without one")
    if loop.env.spec.agent_rewards or loop.env.spec.global_state is not None:
        raise ValueError(f"{name} is for envs with one reward for each step, and no global state")
    if loop.env.spec.two_player:
        raise ValueError(f"{name} holds one side's steps, so in a game it needs an opponent")
    try:
        data = data.with_spec(loop.env.spec)._with_masks()
    except ValueError as error:
        raise ValueError(f"{name} does not fit env: {error}") from None
    rows = data.transitions
    for field in ("action", "reward"):
        if getattr(rows, field) is None:
            raise ValueError(f"{name} has no {field}s")
    for field in ("discount", "weight"):
        if getattr(rows, field) is not None:
            raise ValueError(f"{name} has a {field} for each step, which replay does not keep")

    usable = data.has_next | data.terminated
    if not usable.any():
        raise ValueError(f"{name} has no step whose next observation is known")
    stops = ~np.roll(usable, -1)
    stops[data.starts - 1] = True
    rows = rows.replace(truncated=rows.truncated | (stops & ~rows.terminated), extras=None)
    turns = learner.turns(loop, int(usable.sum()))
    count = turns * loop.num_envs
    if name == "prior" and not hasattr(config, "buffer_size"):
        raise ValueError("prior needs a config with a buffer_size, to make a buffer for the data")
    if name == "prefill" and count > getattr(config, "buffer_size", count):
        raise ValueError(
            f"prefill takes {count:,} rows, but config.buffer_size is {config.buffer_size:,}; "
            "raise that, or select some episodes"
        )
    rows = take(rows, np.resize(np.flatnonzero(usable), (loop.num_envs, turns)).T)
    rows.truncated[-1] |= ~rows.terminated[-1]
    return rows


def fill(loop: learner.Learner, carry: learner.Carry, turns: Transition) -> learner.Carry:
    """Stores what `arranged` gave. The algorithm is not told, and no step is counted."""
    buffer, like = learner.buffer_of(loop, carry.state), loop._rows(carry.state)
    return carry.replace(buffer=filled(buffer, carry.buffer, like, turns))


def filled(buffer: Buffer, stored: PyTree, like: Transition, turns: Transition) -> PyTree:
    """A buffer's state with these turns, cast to the rows that the loop gives it."""
    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
    unknown = {"log_prob": blank.log_prob + jnp.nan} if turns.log_prob is None else {}

    def add(stored: Any, rows: Transition) -> tuple[Any, None]:
        rows = rows.replace(extras=blank.extras, **unknown)
        return buffer.add(stored, jax.tree.map(lambda x, y: x.astype(y.dtype), rows, like)), None

    return jax.lax.scan(add, stored, turns)[0]
