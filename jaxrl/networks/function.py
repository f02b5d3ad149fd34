"""A network with its weights, as a function of raw observations."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import struct

from jaxrl.networks import calling
from jaxrl.networks.feature_types import FeatureTypes
from jaxrl.types import PyTree


class Function(struct.PyTreeNode):
    """Calls a network on observations with any leading axes, and checks what it gives.

    Attributes:
        params: The network's weights.
        network: A Flax module that takes one batch axis.
        spaces: The leaves and the structure of the observation's spaces.
        scale: Whether bounded observations are mapped onto [−1, 1] first.
        width: How many numbers the network must give for each row.
        demand: What an error says of a network that gives something else.
        types: The fitted types of a table's features.
    """

    params: PyTree
    network: nn.Module = struct.field(pytree_node=False)
    spaces: tuple[tuple[Any, ...], Any] = struct.field(pytree_node=False)
    scale: bool = struct.field(pytree_node=False)
    width: int = struct.field(pytree_node=False)
    demand: str = struct.field(pytree_node=False)
    types: FeatureTypes | None = None

    @classmethod
    def of(
        cls,
        params: PyTree,
        network: nn.Module,
        spaces: PyTree,
        scale: bool,
        width: int,
        demand: str,
        types: FeatureTypes | None = None,
    ) -> Self:
        leaves, structure = jax.tree.flatten(spaces)  # A dict cannot be static.
        return cls(params, network, (tuple(leaves), structure), scale, width, demand, types)

    def init(self, key: jax.Array) -> PyTree:
        """Returns first weights, and refuses a network that cannot serve."""
        blank = jax.tree.map(lambda space: np.zeros(space.shape, space.dtype), self._spaces)
        inputs, _ = calling.inputs(self._spaces, blank, scale=self.scale)
        params = calling.init(self.network, key, inputs)
        jax.eval_shape(self.replace(params=params), blank)
        return params

    def __call__(self, observation: PyTree, dropout_key: jax.Array | None = None) -> jax.Array:
        inputs, leading = calling.inputs(
            self._spaces, observation, scale=self.scale, types=self.types
        )
        outputs = calling.apply(self.network, self.params, inputs, dropout_key=dropout_key)
        expected = (len(jax.tree.leaves(inputs)[0]), self.width)
        if getattr(outputs, "shape", None) != expected:
            raise ValueError(
                f"{self.demand}, of shape {expected}, but gives {jax.tree.map(jnp.shape, outputs)}"
            )
        return jnp.reshape(outputs, (*leading, self.width)).astype(jnp.float32)

    @property
    def _spaces(self) -> PyTree:
        return jax.tree.unflatten(self.spaces[1], self.spaces[0])
