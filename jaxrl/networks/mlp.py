"""The multilayer perceptron."""

import math
from collections.abc import Callable, Sequence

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
    """

    hidden: Sequence[int]
    outputs: int
    activation: Callable[[jax.Array], jax.Array] = nn.relu

    def __post_init__(self) -> None:
        self.hidden = tuple(self.hidden)  # A list would make the module unhashable.
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: PyTree) -> jax.Array:
        x = jnp.concatenate([_features(leaf) for leaf in jax.tree.leaves(inputs)], axis=1)
        for i, width in enumerate((*self.hidden, self.outputs)):
            if i > 0:
                x = self.activation(x)
            uniform = _uniform(1 / math.sqrt(x.shape[1]))
            x = nn.Dense(width, kernel_init=uniform, bias_init=uniform, name=str(2 * i))(x)
        return x


def _features(leaf: jax.Array) -> jax.Array:
    flat = jnp.reshape(leaf, (len(leaf), math.prod(leaf.shape[1:]))).astype(jnp.float32)
    return flat / 255 if leaf.dtype == jnp.uint8 else flat


def _uniform(bound: float) -> Callable[..., jax.Array]:
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -bound, bound)
