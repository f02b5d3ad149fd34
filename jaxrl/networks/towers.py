"""One side of a two-tower network, whose scores are the dot products of both sides' outputs."""

from typing import Any

import jax
from flax import linen as nn

from jaxrl.networks.mlp import MLP, joined
from jaxrl.types import PyTree

_DEEP_HEAD = "deep_head"


class Tower(nn.Module):
    """The sum of a linear map and an MLP.

    With few rows, the direct path does most of the work, as a linear model would.

    Attributes:
        hidden: The widths of the hidden layers.
        outputs: The width of the last layer.
        starts_at_zero: Whether its outputs do, so that no score owes anything to the first weights.
        dtype: As for an `MLP`.
    """

    hidden: tuple[int, ...]
    outputs: int
    starts_at_zero: bool = False
    dtype: Any = None

    @nn.compact
    def __call__(self, inputs: PyTree) -> jax.Array:
        x = joined(inputs)
        first = nn.initializers.zeros if self.starts_at_zero else nn.initializers.lecun_normal()
        outputs = nn.Dense(self.outputs, kernel_init=first, name="linear")(x)
        if not self.hidden:
            return outputs
        deep = nn.relu(MLP(self.hidden[:-1], self.hidden[-1], dtype=self.dtype, name="deep")(x))
        return outputs + nn.Dense(self.outputs, False, kernel_init=first, name=_DEEP_HEAD)(deep)


def with_depth(params: PyTree, weight: Any) -> PyTree:
    """The weights under which each Tower's MLP counts by this much."""

    def scaled(path: Any, leaf: jax.Array) -> jax.Array:
        return weight * leaf if jax.tree_util.DictKey(_DEEP_HEAD) in path else leaf

    return jax.tree.map_with_path(scaled, params)
