"""The compiled functions through which `train` drives a loop for several seeds at once.

They are at module level, and take the loop as an argument, so that a second `train` with other
numbers or seeds compiles nothing.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.loops import Evaluation, evaluate, online
from jaxrl.loops.online import Carry, Online
from jaxrl.types import PyTree


class Keys(NamedTuple):
    """Everything random in a run comes from these, which depend on the seed alone."""

    state: jax.Array
    loop: jax.Array
    evaluation: jax.Array

    @classmethod
    def of(cls, seed: Any) -> "Keys":
        return cls(*jax.random.split(jax.random.key(seed), 3))


def member(tree: PyTree, index: int) -> PyTree:
    """One seed's part of a pytree that has a leading seed axis."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _per_seed(function: Callable[..., PyTree], *trees: PyTree) -> PyTree:
    """A `vmap`, except for one seed, where that would only add selects to every loop."""
    if len(jax.tree.leaves(trees)[0]) > 1:
        return jax.vmap(function)(*trees)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], function(*member(trees, 0)))


@functools.partial(jax.jit, static_argnames="init")
def start(init: Callable[..., Any], loop: Online, config: Any, seeds: jax.Array) -> Carry:
    """Each seed's first carry, given the algorithm's `init`."""

    def one(seed: jax.Array) -> Carry:
        keys = Keys.of(seed)
        return loop.init(keys.loop, init(keys.state, loop.env.spec, config))

    return _per_seed(one, seeds)


@functools.partial(jax.jit, donate_argnames="carry")
def advance(loop: Online, carry: Carry, length: jax.Array, clear: jax.Array) -> Carry:
    """Takes `length` turns in place, after emptying the tallies if asked to."""

    def one(carry: Carry) -> Carry:
        return online.advance(loop, online.clear(carry, clear), length)

    return _per_seed(one, carry)


@jax.jit
def report(carry: Carry) -> tuple[Any, dict[str, Any]]:
    """A copy of the state that the next `advance` will not consume, and figures about it."""
    # A config may hold an infinite number on purpose.
    in_config = {id(leaf) for leaf in jax.tree.leaves(carry.state.config)}
    finite = jnp.ones_like(carry.clock, bool)
    for leaf in jax.tree.leaves(getattr(carry.state, "params", carry.state)):
        if id(leaf) not in in_config and jnp.issubdtype(leaf.dtype, jnp.floating):
            finite &= jnp.isfinite(leaf).all(axis=tuple(range(1, leaf.ndim)))
    return jax.tree.map(jnp.copy, carry.state), {
        "finite": finite,
        "updates": carry.updates,
        "metrics": carry.update_tally.summary(),
        "episodes": carry.episode_tally.summary(),
    }


@jax.jit
def evaluation_key(seed: Any, turn: Any, index: Any) -> jax.Array:
    """The key of one evaluation: `index` is 0 for the built-in one."""
    return jax.random.fold_in(jax.random.fold_in(Keys.of(seed).evaluation, turn), index)


@functools.partial(jax.jit, static_argnames="episodes")
def score(loop: Online, state: Any, seeds: jax.Array, turn: Any, episodes: int) -> Evaluation:
    """Evaluates each seed's policy, without exploration."""

    def one(state: Any, seed: jax.Array) -> Evaluation:
        policy = loop.algorithm.policy(state, explore=False)
        return evaluate(loop.env, policy, episodes=episodes, key=evaluation_key(seed, turn, 0))

    return _per_seed(one, state, seeds)
