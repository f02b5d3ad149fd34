"""The compiled functions through which `train` drives a loop for several seeds at once.

They are at module level, and take the loop as an argument, so that a second `train` with other
numbers or seeds compiles nothing.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.loops import Evaluation, evaluate, learner, offline, online
from jaxrl.trees import take
from jaxrl.types import Policy, PyTree, Spec

Carry = learner.Carry | offline.Carry


class Keys(NamedTuple):
    """Everything random in a run comes from these, which depend on the seed alone."""

    state: jax.Array
    loop: jax.Array
    evaluation: jax.Array

    @classmethod
    def of(cls, seed: Any) -> "Keys":
        return cls(*jax.random.split(jax.random.key(seed), 3))


def _per_seed(function: Callable[..., PyTree], *trees: PyTree) -> PyTree:
    """A `vmap`, except for one seed, where that would only add selects to every loop."""
    if len(jax.tree.leaves(trees)[0]) > 1:
        return jax.vmap(function)(*trees)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], function(*take(trees, 0)))


@functools.partial(jax.jit, static_argnames="init")
def start_one(init: Callable[..., Any], loop: Any, config: Any, seed: jax.Array) -> Carry:
    """A seed's first carry, given the algorithm's `init`."""
    keys = Keys.of(seed)
    return loop.init(keys.loop, init(keys.state, loop.env.spec, config))


@functools.partial(jax.jit, static_argnames="init")
def start(init: Callable[..., Any], loop: Any, config: Any, seeds: jax.Array) -> Carry:
    """Each seed's first carry."""
    return _per_seed(functools.partial(start_one, init, loop, config), seeds)


@functools.partial(jax.jit, donate_argnames="carry")
def advance(
    loop: online.Online,
    carry: learner.Carry,
    length: jax.Array,
    until: jax.Array | None,
    clear: jax.Array,
) -> Carry:
    """Does `online.advance` in place, after emptying the tallies if asked to."""

    def one(carry: learner.Carry) -> Carry:
        return online.advance(loop, learner.clear(carry, clear), length, until)

    return _per_seed(one, carry)


@functools.partial(jax.jit, static_argnames=("init", "outline"))
def start_offline(
    init: Callable[..., Any], outline: Any, spec: Spec, config: Any, seeds: jax.Array
) -> Carry:
    """Each seed's first carry, before the algorithm's `prepare`."""

    def one(seed: jax.Array) -> Carry:
        keys = Keys.of(seed)
        state = init(keys.state, spec, config)
        learner.check_state(state)
        return offline.start(outline, keys.loop, state)

    return _per_seed(one, seeds)


@functools.partial(jax.jit, donate_argnames="carry")
def learn(feed: offline.Feed, carry: offline.Carry, length: jax.Array, clear: jax.Array) -> Carry:
    """Does `offline.advance` in place."""
    return _per_seed(lambda carry: offline.advance(feed, carry, length, clear), carry)


@functools.partial(jax.jit, static_argnames="function")
def look(function: Callable[[Carry], PyTree], carry: Carry) -> PyTree:
    """Applies `state` or `figures` to each seed's carry."""
    return _per_seed(function, carry)


def state(carry: Carry) -> Any:
    """A copy of the algorithm's state."""
    return jax.tree.map(jnp.copy, carry.state)


def figures(carry: Carry) -> dict[str, Any]:
    """The counts and tallies, and whether the parameters are finite."""
    # A config may hold an infinite number on purpose.
    in_config = {id(leaf) for leaf in jax.tree.leaves(carry.state.config)}
    finite = jnp.bool_(True)
    for leaf in jax.tree.leaves(getattr(carry.state, "params", carry.state)):
        if id(leaf) not in in_config and jnp.issubdtype(leaf.dtype, jnp.floating):
            finite &= jnp.isfinite(leaf).all()
    found = {"finite": finite, "metrics": carry.update_tally.summary()}
    if isinstance(carry, offline.Carry):
        return found | {"counts": {"updates": carry.clock}, "episodes": {}}
    counts = {"updates": carry.updates, "episodes": carry.finished}
    return found | {"counts": counts, "episodes": carry.episode_tally.summary()}


@jax.jit
def evaluation_key(seed: Any, turn: Any, index: Any) -> jax.Array:
    """The key of one evaluation: `index` is 0 for the built-in one."""
    return jax.random.fold_in(jax.random.fold_in(Keys.of(seed).evaluation, turn), index)


@functools.partial(jax.jit, static_argnames=("policy", "episodes", "max_steps"))
def score(
    policy: Callable[..., Policy],
    env: Any,
    states: Any,
    seeds: jax.Array,
    turns: jax.Array,
    options: dict[str, jax.Array],
    episodes: int,
    max_steps: int,
) -> Evaluation:
    """Evaluates each seed's policy in a functional env, without exploration.

    `options` holds a vector for each further argument of `policy`. The result's axes are seeds,
    the entries of those vectors (one, if there are none), and episodes.
    """

    def one(state: Any, seed: jax.Array, turn: jax.Array) -> Evaluation:
        def play(options: dict[str, jax.Array]) -> Evaluation:
            key, greedy = evaluation_key(seed, turn, 0), policy(state, explore=False, **options)
            return evaluate(env, greedy, episodes=episodes, key=key, max_steps=max_steps)

        return jax.vmap(play)(options) if options else take(play({}), None)

    return _per_seed(one, states, seeds, turns)
