"""The multilayer perceptron."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxrl.types import PyTree


class MLP(nn.Module):
    """Linear layers with an activation between them.

    Weights and biases start as PyTorch's do, uniform in ±1/√fan_in. Layers are named "0", "2",
    "4", … after their places in the equivalent `torch.nn.Sequential`, so the two exchange a
    `state_dict` with no renaming.

    The input is an array or a pytree of arrays, with one leading batch axis. Leaves are flattened
    and joined (a dict's in the order of its sorted keys), and uint8 leaves are divided by 255.

    Attributes:
        hidden: The widths of the hidden layers.
        outputs: The width of the last layer, which has no activation.
        activation: Applied after each hidden layer.
        dtype: What the hidden layers compute in, such as "bfloat16". The weights and the last
            layer stay in float32.
    """

    hidden: Sequence[int]
    outputs: int
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    dtype: Any = None

    def __post_init__(self) -> None:
        self.hidden = tuple(self.hidden)  # A list would make the module unhashable.
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: PyTree) -> jax.Array:
        x = joined(inputs)
        for i, width in enumerate((*self.hidden, self.outputs)):
            if i > 0:
                x = self.activation(x)
            dtype = self.dtype if i < len(self.hidden) else None
            x = nn.Dense(width, name=str(2 * i), dtype=dtype, **torch_init(x.shape[1]))(x)
        return x


class OrthogonalMLP(nn.Module):
    """An MLP whose weights start orthogonal with gain √2, and whose biases start at 0.

    Attributes:
        hidden: The widths of the hidden layers.
        outputs: The width of the last layer.
        layer_norm: Whether each activation has a layer normalisation before it.
        dropout: The rate after each activation, in updates.
        activation: Applied after each hidden layer.
        last_gain: The last layer's gain.
        dtype: As for an `MLP`.
        squash: Whether the outputs go through a tanh.
    """

    hidden: tuple[int, ...]
    outputs: int
    layer_norm: bool = False
    dropout: float = 0.0
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    last_gain: float = math.sqrt(2)
    dtype: Any = None
    squash: bool = False

    @nn.compact
    def __call__(self, inputs: PyTree, train: bool = False) -> jax.Array:
        x = joined(inputs)
        for i, width in enumerate((*self.hidden, self.outputs)):
            if i > 0:
                x = nn.LayerNorm(name=f"norm{i - 1}")(x) if self.layer_norm else x
                x = nn.Dropout(self.dropout, deterministic=not train)(self.activation(x))
            is_last = i == len(self.hidden)
            gain, dtype = (self.last_gain, None) if is_last else (math.sqrt(2), self.dtype)
            x = nn.Dense(width, name=str(2 * i), dtype=dtype, kernel_init=orthogonal(gain))(x)
        return jnp.tanh(x) if self.squash else x


def orthogonal(gain: float) -> Callable[..., jax.Array]:
    """Under `vmap` it factorises one matrix at a time: batched QRs can deadlock a small CPU."""

    def initial(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        draw = nn.initializers.orthogonal(gain)
        return jax.custom_batching.sequential_vmap(lambda key: draw(key, shape, dtype))(key)

    return initial


def as_floats(x: jax.Array) -> jax.Array:
    """Casts to float32, and divides uint8 by 255."""
    return x.astype(jnp.float32) / 255 if x.dtype == jnp.uint8 else x.astype(jnp.float32)


def flatten(x: jax.Array) -> jax.Array:
    """One vector of floats for each row."""
    return as_floats(jnp.reshape(x, (len(x), math.prod(x.shape[1:]))))


def joined(inputs: PyTree) -> jax.Array:
    """One vector of floats for each row, from all leaves."""
    return jnp.concatenate([flatten(leaf) for leaf in jax.tree.leaves(inputs)], axis=1)


def torch_init(fan_in: int) -> dict[str, Any]:
    """The arguments that make a Flax layer start as PyTorch's does."""
    return uniform_init(1 / math.sqrt(fan_in))


def uniform_init(bound: float) -> dict[str, Any]:
    """The arguments that make a Flax layer's weights and biases start uniform in ± a bound."""

    def uniform(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return {"kernel_init": uniform, "bias_init": uniform}
