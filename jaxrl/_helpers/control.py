"""Loops and branches that an accelerator runs without stopping.

On a GPU, XLA reads the predicate of each `cond`, and of each trip of a loop whose length it does
not know, back to the host. On a CPU a predicate costs nothing, and work that is thrown away does.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrl._helpers.checks import is_key

_Tree = TypeVar("_Tree")


def repeat(body: Callable[[_Tree], _Tree], times: Any, tree: _Tree, block: int) -> _Tree:
    """Applies `body` a traced number of times, in scans of `block`.

    An accelerator takes what is left over one by one. Both its loops have the very same body, so
    that a step rounds alike in either.
    """
    once = jax.jit(body)

    def without_branches() -> _Tree:
        scanned = jax.lax.fori_loop(
            0, times // block, lambda _, tree: scan_times(once, block, tree), tree
        )
        rest: _Tree = jax.lax.fori_loop(0, times % block, lambda _, tree: once(tree), scanned)
        return rest

    after: _Tree = jax.lax.platform_dependent(
        cpu=lambda: scan_while(lambda _: True, once, times, tree, block), default=without_branches
    )
    return after


def scan_while(
    goes_on: Callable[[_Tree], Any],
    body: Callable[[_Tree], _Tree],
    times: Any,
    tree: _Tree,
    block: int,
) -> _Tree:
    """Applies `body` a traced number of times, or until `goes_on` is false, in scans of `block`.

    Each step of a scan is in a branch, so the last scan may stop short, and one copy of `body`
    serves for all. That suits a CPU.
    """

    def is_wanted(now: tuple[Any, _Tree]) -> Any:
        return (now[0] > 0) & goes_on(now[1])

    def step(now: tuple[Any, _Tree]) -> Any:
        return jax.lax.cond(is_wanted(now), lambda: (now[0] - 1, body(now[1])), lambda: now)

    start = jnp.asarray(times, jnp.int32), tree
    return jax.lax.while_loop(is_wanted, lambda now: scan_times(step, block, now), start)[1]


def scan_times(body: Callable[[_Tree], _Tree], times: int, tree: _Tree) -> _Tree:
    """Applies `body` a fixed number of times, in one scan."""
    return jax.lax.scan(lambda tree, _: (body(tree), None), tree, length=times)[0]


def fixed_loop(body: Callable[[Any, _Tree], _Tree], times: int, tree: _Tree) -> _Tree:
    """`fori_loop` for a Python int, with no loop at all for 1."""
    after: _Tree = (
        body(jnp.int32(0), tree) if times == 1 else jax.lax.fori_loop(0, times, body, tree)
    )
    return after


def known_loop(
    body: Callable[[Any, _Tree], _Tree],
    times: int,
    traced_times: jax.Array,
    tree: _Tree,
    is_fenced: bool = True,
) -> _Tree:
    """`fixed_loop`, but a CPU gets the same count as a traced value, and so always keeps the loop.

    XLA then neither fuses the body with its neighbours, which would change how it rounds, nor
    spreads their many small operations over threads, which costs more than they do.
    With `is_fenced`, other devices get barriers, which a CPU would ignore.
    """
    fenced = _fenced if is_fenced else lambda tree: tree
    after: _Tree = jax.lax.platform_dependent(
        cpu=lambda: jax.lax.fori_loop(0, traced_times, body, tree),
        default=lambda: fenced(fixed_loop(body, times, fenced(tree))),
    )
    return after


def _fenced(tree: _Tree) -> _Tree:
    """Keys go round the barrier, since the key-reuse checker takes it to spend them."""
    arrays = [x for x in jax.tree.leaves(tree) if not is_key(x)]
    passed = iter(jax.lax.optimization_barrier(arrays))
    after: _Tree = jax.tree.map(lambda x: x if is_key(x) else next(passed), tree)
    return after


def when(wanted: jax.Array, change: Callable[[_Tree], _Tree], tree: _Tree) -> _Tree:
    """`change(tree)` if `wanted`, and otherwise `tree`. Only a CPU skips the work."""
    once = jax.jit(change)
    after: _Tree = jax.lax.platform_dependent(
        cpu=lambda: branch(wanted, once, tree), default=lambda: select(wanted, once, tree)
    )
    return after


def branch(wanted: jax.Array, change: Callable[[_Tree], _Tree], tree: _Tree) -> _Tree:
    """As `when`, but any device skips the work, under `vmap` too if no member wants it."""
    after: _Tree = jax.lax.cond(
        most(wanted), lambda: select(agrees(wanted), change, tree), lambda: tree
    )
    return after


def select(wanted: jax.Array, change: Callable[[_Tree], _Tree], tree: _Tree) -> _Tree:
    """As `when`, but the work is always done."""

    def choose(new: Any, old: Any) -> Any:
        if new is old:
            return old
        if is_key(old):  # As words, since the key-reuse checker takes `select` to spend both.
            words = jax.lax.select(wanted, *map(jax.random.key_data, (new, old)))
            return jax.random.wrap_key_data(words, dtype=old.dtype)
        return jax.lax.select(wanted, new, old)

    after: _Tree = jax.tree.map(choose, change(gated(wanted, tree)), tree)
    return after


def gated(wanted: jax.Array, tree: _Tree) -> _Tree:
    """`tree`, with no gradient unless `wanted`: work that is thrown away may have a NaN for one."""

    def gate(x: Any) -> Any:
        is_float = jnp.issubdtype(jnp.result_type(x), jnp.floating)
        return jax.lax.select(wanted, x, jax.lax.stop_gradient(x)) if is_float else x

    after: _Tree = jax.tree.map(gate, tree)
    return after


def agrees(wanted: jax.Array) -> jax.Array:
    """`wanted`, where some member is known to want it. Without `vmap`, XLA sees that it is true."""
    return wanted == most(wanted)


@jax.custom_batching.custom_vmap
def most(x: jax.Array) -> jax.Array:
    """`x`, or under `vmap` its largest value over the members.

    A loop whose trip count differs between members selects between two copies of all that it
    changes, and a `cond` runs both branches. With this, all members have one count.
    """
    return x


@most.def_vmap
def _most_of_members(size: int, mapped: Any, x: jax.Array) -> tuple[jax.Array, bool]:
    return most(x.max(axis=0)), False


def least(x: jax.Array) -> jax.Array:
    """`x`, or under `vmap` its smallest value over the members."""
    smallest: jax.Array = -most(-x)
    return smallest
