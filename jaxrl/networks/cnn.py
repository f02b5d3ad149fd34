"""Networks for images, alone or among other observations."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxrl.networks import modules
from jaxrl.networks.convolutions import convolve, multiply
from jaxrl.networks.mlp import as_floats, flatten, orthogonal, torch_init
from jaxrl.networks.normalized import LAYER_NORM_EPSILON
from jaxrl.types import PyTree


class CNN(nn.Module):
    """Unpadded convolutions and a linear layer, each with a ReLU.

    The defaults are the network of Mnih et al. (2015), which needs images of at least 36 × 36.
    Names and first weights are those of the equivalent `torch.nn.Sequential`, and features are
    flattened channels first as they are there, so the two exchange a `state_dict`.

    The input is a batch of images. Height and width are the two neighbouring axes whose shorter
    one is longest (on a tie, the first square pair), and all other axes count as channels. So
    channels may come first or last, or be absent, and frames may be stacked.
    uint8 is divided by 255.

    Attributes:
        layers: Each convolution's channels, kernel size and stride.
        outputs: The width of the linear layer.
        dtype: What the layers compute in, such as "bfloat16". Weights and outputs stay in float32.
        orthogonal: Whether the first weights are orthogonal with a gain of √2, as is usual in PPO.
        layer_norm: Whether each ReLU has a layer normalisation before it, over the channels.
    """

    layers: Sequence[tuple[int, int, int]] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
    outputs: int = 512
    dtype: Any = None
    orthogonal: bool = False
    layer_norm: bool = False

    def __post_init__(self) -> None:
        self.layers = tuple((c, k, s) for c, k, s in self.layers)  # Lists are unhashable.
        super().__post_init__()

    @property
    def _least_side(self) -> int:
        """The side of the smallest image that it can take."""
        side = 1
        for _, kernel, stride in reversed(self.layers):
            side = (side - 1) * stride + kernel
        return side

    def _first(self, fan_in: int) -> dict[str, Any]:
        return {"kernel_init": orthogonal(math.sqrt(2))} if self.orthogonal else torch_init(fan_in)

    def _takes(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape, with no batch axis, is an image that is large enough."""
        return len(shape) >= 2 and max(_sides(shape))[0] >= self._least_side

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        if not hasattr(images, "shape"):
            raise TypeError("CNN takes one array; for a dict or tuple, use jaxrl.networks.Encoder")
        if not self._takes(images.shape[1:]):
            raise ValueError(
                f"CNN with layers {self.layers} needs images of at least {self._least_side} × "
                f"{self._least_side}, but each input has shape {images.shape[1:]}"
            )
        sides = _sides(images.shape[1:])
        height = 1 + sides.index(max(sides))
        x = jnp.moveaxis(images, (height, height + 1), (1, 2))
        x = as_floats(x.reshape(*x.shape[:3], math.prod(x.shape[3:])))
        for i, (channels, kernel, stride) in enumerate(self.layers):
            options = {"conv_general_dilated": convolve, **self._first(kernel**2 * x.shape[-1])}
            options |= {"name": str(2 * i), "dtype": self.dtype}
            x = nn.Conv(channels, (kernel, kernel), stride, "VALID", **options)(x)
            x = self._activated(x, i)
        x = flatten(jnp.moveaxis(x, 3, 1))
        options = {"name": str(2 * len(self.layers) + 1), "dtype": self.dtype}
        layer = nn.Dense(self.outputs, dot_general=multiply, **options, **self._first(x.shape[1]))
        return self._activated(layer(x), len(self.layers)).astype(jnp.float32)

    @nn.nowrap
    def _activated(self, x: jax.Array, layer: int) -> jax.Array:
        if self.layer_norm:
            x = nn.LayerNorm(LAYER_NORM_EPSILON, name=f"norm{layer}")(x)
        return nn.relu(x)


class Encoder(nn.Module):
    """Turns a batch of any observation, such as a dict, into one vector for each row.

    Each leaf that `cnn` can take goes through its own copy of it, and each other is flattened.
    The results are joined, a dict's in the order of its sorted keys.

    Attributes:
        cnn: The network for images.
    """

    cnn: CNN = CNN()

    @nn.compact
    def __call__(self, inputs: PyTree) -> jax.Array:
        features = [
            self.cnn.copy(name=f"image_{i}")(x) if self.cnn._takes(x.shape[1:]) else flatten(x)
            for i, x in enumerate(jax.tree.leaves(inputs))
        ]
        return jnp.concatenate(features, axis=1)


class Chain(nn.Sequential):
    """A Sequential that tells each of its layers whether it is in training mode."""

    def __call__(self, inputs: PyTree, train: bool = False) -> jax.Array:
        for layer in self.layers:
            inputs = layer(inputs, **modules.mode(layer, train))  # type: ignore[arg-type]
        return jnp.asarray(inputs)


def is_large(arrays: PyTree) -> bool:
    """Whether the default CNN can take any of these spaces or shapes."""
    return any(CNN()._takes(x.shape) for x in jax.tree.leaves(arrays))


def has_image(spaces: PyTree, floats_as_images: bool = False) -> bool:
    """Whether any of these spaces is an image. A matrix of floats in any units is a table."""

    def is_image(space: Any) -> bool:
        is_table = space.dtype.kind == "f" and len(space.shape) == 2 and not is_in_scale(space)
        return is_large(space) and (floats_as_images or not is_table)

    return any(map(is_image, jax.tree.leaves(spaces)))


def is_in_scale(space: Any) -> bool:
    """Whether a Box lies within ±1, as a picture of floats does."""
    return bool(space.low.min() >= -1 and space.high.max() <= 1)


def _sides(shape: tuple[int, ...]) -> list[tuple[int, bool]]:
    """For each two neighbouring axes, the shorter's length and whether they are equal."""
    return [(min(pair), pair[0] == pair[1]) for pair in itertools.pairwise(shape)]
