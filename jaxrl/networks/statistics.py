"""Running statistics, such as BatchNorm's, which are kept among a network's weights.

A loss returns no new statistics, and may be a user's own. So a pass in training mode reports them
as their *gradient*, and a gradient step puts that in their place. They then go wherever weights
do: into target networks, checkpoints and exports.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.types import PyTree

KEY = "batch_stats"
# This entry is always 1. Gradients add up, so its gradient counts the passes.
PASSES = "_passes"


def first(collection: PyTree) -> PyTree:
    """What is kept under `KEY`, given Flax's collection of that name."""
    return {**collection, PASSES: jnp.float32(1)}


def are_in(params: PyTree) -> bool:
    """Whether any network among these weights keeps statistics."""
    return any(map(_is_statistics, jax.tree.leaves(params, is_leaf=_is_statistics)))


@jax.custom_vjp
def reported(outputs: PyTree, old: PyTree, new: PyTree) -> PyTree:
    """`outputs`, such that any loss of them has `new` as its gradient at `old`."""
    return outputs


reported.defvjp(lambda outputs, old, new: (outputs, new), lambda new, slope: (slope, new, None))


def without(grads: PyTree) -> PyTree:
    """The true gradients, with zeros for all statistics."""

    def cleared(node: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, node) if _is_statistics(node) else node

    return jax.tree.map(cleared, grads, is_leaf=_is_statistics)


def updated(stepped: PyTree, before: PyTree, grads: PyTree) -> PyTree:
    """The stepped weights, with the mean of the statistics that were reported, if any were."""

    def chosen(node: Any, old: Any, total: Any) -> Any:
        if not _is_statistics(node):
            return node
        passes = total[PASSES]
        return jax.tree.map(
            lambda x, y: jnp.where(passes > 0, y / jnp.where(passes > 0, passes, 1), x), old, total
        )

    return jax.tree.map(chosen, stepped, before, grads, is_leaf=_is_statistics)


def _is_statistics(node: Any) -> bool:
    return isinstance(node, dict) and PASSES in node
