"""Recurrent cells, with PyTorch's equations and order of gates.

Each takes its inputs already multiplied by their weights, `gates` numbers for each unit. That
product does not depend on the memory, so it is made for all steps at once, outside the scan.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from jaxrl.networks import calling
from jaxrl.networks.mlp import joined, orthogonal
from jaxrl.networks.normalized import LAYER_NORM_EPSILON
from jaxrl.types import PyTree

# At first, units keep what they hold for 2 to this many steps (Tallec and Ollivier, 2018).
_LONGEST_MEMORY = 64


class Embedding(nn.Module):
    """From observations to a cell's inputs: any encoder, then linear → layer norm → ReLU.

    Attributes:
        encoder: A network that gives a vector for each row; without one, inputs are flattened.
        width: That of the linear layer.
        outputs: If set, the width of a further linear layer: a built-in cell's input weights.
    """

    encoder: nn.Module | None
    width: int
    outputs: int | None

    @nn.compact
    def __call__(self, inputs: PyTree, train: bool = False) -> jax.Array:
        if self.encoder is not None:
            inputs = self.encoder(inputs, **calling.mode(self.encoder, train))
        x = nn.Dense(self.width, name="embed", kernel_init=orthogonal(1.0))(joined(inputs))
        x = nn.relu(nn.LayerNorm(LAYER_NORM_EPSILON, name="norm")(x))
        if self.outputs is None:
            return x
        return nn.Dense(self.outputs, name="gates", kernel_init=orthogonal(1.0))(x)


class _Cell(nn.Module):
    features: int
    gates: ClassVar[int]

    @nn.nowrap
    def _recurrent(self, hidden: jax.Array) -> list[jax.Array]:
        """The memory's part of each gate. The second gate, in both cells, is what is kept."""

        def first_bias(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
            bias = np.zeros((self.gates, self.features))
            bias[1] = np.linspace(0, np.log(_LONGEST_MEMORY - 1), self.features)
            return jnp.asarray(bias.ravel(), dtype)

        first = {"kernel_init": orthogonal(1.0), "bias_init": first_bias}
        layer = nn.Dense(self.gates * self.features, name="recurrent", **first)  # type: ignore[arg-type]
        return jnp.split(layer(hidden), self.gates, axis=1)


class GRU(_Cell):
    """The gated recurrent unit (Cho et al., 2014)."""

    gates: ClassVar[int] = 3

    @nn.nowrap
    def initialize_carry(self, key: jax.Array, input_shape: tuple[int, ...]) -> jax.Array:
        return jnp.zeros((input_shape[0], self.features), jnp.float32)

    @nn.compact
    def __call__(self, hidden: jax.Array, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        new, old = jnp.split(inputs, self.gates, axis=1), self._recurrent(hidden)
        reset, keep = nn.sigmoid(new[0] + old[0]), nn.sigmoid(new[1] + old[1])
        hidden = (1 - keep) * jnp.tanh(new[2] + reset * old[2]) + keep * hidden
        return hidden, hidden


class LSTM(_Cell):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997). It holds the pair (c, h)."""

    gates: ClassVar[int] = 4

    @nn.nowrap
    def initialize_carry(self, key: jax.Array, input_shape: tuple[int, ...]) -> PyTree:
        return (jnp.zeros((input_shape[0], self.features), jnp.float32),) * 2

    @nn.compact
    def __call__(self, memory: PyTree, inputs: jax.Array) -> tuple[PyTree, jax.Array]:
        cell, hidden = memory
        new, old = jnp.split(inputs, self.gates, axis=1), self._recurrent(hidden)
        write, keep, content, read = map(jnp.add, new, old)
        cell = nn.sigmoid(keep) * cell + nn.sigmoid(write) * jnp.tanh(content)
        hidden = nn.sigmoid(read) * jnp.tanh(cell)
        return (cell, hidden), hidden


CELLS: dict[str, type[GRU | LSTM]] = {"gru": GRU, "lstm": LSTM}
