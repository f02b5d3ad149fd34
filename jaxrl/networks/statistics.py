"""Running statistics, such as BatchNorm's, which are kept among a network's weights.

They go wherever weights do: into target networks, checkpoints and exports. Their gradient is 0. A
loss returns no new statistics, and may be a user's own, so `recorded` hands it weights in which a
pass in training mode can leave them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxrl.types import PyTree

KEY, _PASSES = "batch_stats", "_passes"


@jax.tree_util.register_static
class _Passes:
    """The statistics that each pass has come to."""

    def __init__(self) -> None:
        self.found: list[PyTree] = []
        self.trace = core.get_opaque_trace_state()


def recorded(function: Callable[[PyTree], Any], params: PyTree) -> tuple[Any, PyTree]:
    """Returns `function(params)`, and the weights with the mean statistics of its passes."""

    def mean(own: PyTree) -> PyTree:
        passes = own[_PASSES].found or [running(own)]
        return jax.tree.map(lambda *each: jnp.mean(jnp.stack(each), axis=0), *passes)

    params = mapped(lambda own: {**own, _PASSES: _Passes()}, params)
    return function(params), mapped(mean, params)


def record(statistics: PyTree, new: PyTree) -> None:
    """Leaves a pass's new statistics in a network's old ones, if those are being `recorded`."""
    if (passes := statistics.get(_PASSES)) is None:
        return
    if passes.trace != core.get_opaque_trace_state():
        raise ValueError(
            "a loss calls a network with BatchNorm under a jit, vmap or scan of its own, from "
            "which the new statistics cannot come out; call it directly, as the update is jitted"
        )
    passes.found.append(jax.lax.stop_gradient(new))


def running(statistics: PyTree) -> PyTree:
    """Flax's collection, given what is under `KEY`."""
    return {name: own for name, own in statistics.items() if name != _PASSES}


def unrecorded(tree: PyTree) -> PyTree:
    """The same weights, for a pass that must not count."""
    return mapped(running, tree)


def mapped(function: Callable[..., Any], params: PyTree, *others: PyTree) -> PyTree:
    """The weights with `function(statistics, *the others' statistics)` for each network's."""

    def one(node: Any, *rest: Any) -> Any:
        if not _has_statistics(node):
            return node
        return {**node, KEY: function(node[KEY], *(other[KEY] for other in rest))}

    return jax.tree.map(one, params, *others, is_leaf=_has_statistics)


def are_in(params: PyTree) -> bool:
    """Whether any network among these weights keeps statistics."""
    return any(map(_has_statistics, jax.tree.leaves(params, is_leaf=_has_statistics)))


def _has_statistics(node: Any) -> bool:
    return isinstance(node, dict) and KEY in node
