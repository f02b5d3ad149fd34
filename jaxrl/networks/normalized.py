"""Perceptrons with normalisation layers. They take what an `MLP` takes."""

import re
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.networks.mlp import joined, torch_init, uniform_init
from jaxrl.types import PyTree

LAYER_NORM_EPSILON = 1e-5  # PyTorch's.
_MOMENTUM, _EPSILON, _MOST_SCALE, _MOST_SHIFT = 0.99, 1e-3, 3.0, 5.0
_UNIT = "unit"


class LayerNormMLP(nn.Module):
    """Each hidden layer is linear → dropout → layer normalisation → ReLU, as in DroQ and PQN.

    Attributes:
        hidden: The widths of the hidden layers.
        outputs: The width of the last layer.
        layer_norm: Whether the normalisation is there.
        dropout: Its rate, in training mode.
        dtype: As for an `MLP`.
    """

    hidden: tuple[int, ...]
    outputs: int
    layer_norm: bool = True
    dropout: float = 0.0
    dtype: Any = None

    @nn.compact
    def __call__(self, inputs: PyTree, train: bool = False) -> jax.Array:
        x = joined(inputs)
        for i, width in enumerate(self.hidden):
            x = nn.Dense(width, name=str(2 * i), dtype=self.dtype, **torch_init(x.shape[1]))(x)
            if train and self.dropout:
                is_kept = draws.uniform(self.make_rng("dropout"), x.shape) >= self.dropout
                x = jnp.where(is_kept, x / (1 - self.dropout), 0)
            if self.layer_norm:
                x = nn.LayerNorm(LAYER_NORM_EPSILON, name=f"norm{i}")(x)
            x = nn.relu(x)
        return nn.Dense(self.outputs, name=str(2 * len(self.hidden)), **torch_init(x.shape[1]))(x)


class PostNormMLP(nn.Module):
    """ReBRAC's network. Each hidden layer is linear → ReLU → layer normalisation.

    Hidden biases start at 0.1.

    Attributes:
        hidden: The widths of the hidden layers.
        outputs: The width of the last layer.
        layer_norm: Whether the normalisation is there.
        last_bound: The last layer starts uniform in ± this.
        dtype: As for an `MLP`.
    """

    hidden: tuple[int, ...]
    outputs: int
    layer_norm: bool
    last_bound: float
    dtype: Any = None

    @nn.compact
    def __call__(self, inputs: PyTree) -> jax.Array:
        x = joined(inputs)
        for i, width in enumerate(self.hidden):
            first = torch_init(x.shape[1])
            first["bias_init"] = nn.initializers.constant(0.1)
            x = nn.relu(nn.Dense(width, name=str(2 * i), dtype=self.dtype, **first)(x))
            if self.layer_norm:
                x = nn.LayerNorm(LAYER_NORM_EPSILON, name=f"norm{i}")(x)
        return nn.Dense(
            self.outputs, name=str(2 * len(self.hidden)), **uniform_init(self.last_bound)
        )(x)


class BatchRenorm(nn.Module):
    """Batch renormalisation (Ioffe, 2017), of a batch of vectors.

    In training mode a batch is standardised by its own statistics, and then scaled and shifted,
    within limits and with no gradient, to where the running ones would have put it.

    Attributes:
        warmup: The updates before that correction begins.
    """

    warmup: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x, shape = x.astype(jnp.float32), x.shape[1:]
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        updates = self.variable("batch_stats", "updates", jnp.zeros, (), jnp.float32)
        centre, spread = mean.value, jnp.sqrt(var.value + _EPSILON)
        stretch, shift = 1 / spread, jnp.zeros_like(centre)
        if train and not self.is_initializing():
            own_mean, own_var = x.mean(axis=0), x.var(axis=0)
            own_spread, is_warm = jnp.sqrt(own_var + _EPSILON), updates.value >= self.warmup
            ratio = jnp.clip(own_spread / spread, 1 / _MOST_SCALE, _MOST_SCALE)
            gap = jnp.clip((own_mean - centre) / spread, -_MOST_SHIFT, _MOST_SHIFT)
            stretch = jax.lax.stop_gradient(jnp.where(is_warm, ratio, 1)) / own_spread
            centre, shift = own_mean, jax.lax.stop_gradient(jnp.where(is_warm, gap, 0))
            mean.value = _MOMENTUM * mean.value + (1 - _MOMENTUM) * own_mean
            var.value = _MOMENTUM * var.value + (1 - _MOMENTUM) * own_var
            updates.value += 1
        scale = self.param("scale", nn.initializers.ones, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape, jnp.float32)
        return (x - centre[None]) * (stretch * scale)[None] + (shift * scale + bias)[None]


class RenormMLP(nn.Module):
    """CrossQ's network: batch renormalisation on the input, and after each ReLU.

    Attributes:
        hidden: The widths of the hidden layers.
        outputs: The width of the last layer.
        warmup: As for `BatchRenorm`.
        dtype: As for an `MLP`.
    """

    hidden: tuple[int, ...]
    outputs: int
    warmup: int
    dtype: Any = None

    @nn.compact
    def __call__(self, inputs: PyTree, train: bool = False) -> jax.Array:
        x = joined(inputs)
        for i, width in enumerate((*self.hidden, self.outputs)):
            x = BatchRenorm(self.warmup, name=f"norm{i}")(nn.relu(x) if i else x, train)
            dtype = self.dtype if i < len(self.hidden) else None
            x = nn.Dense(width, name=str(2 * i), dtype=dtype, **torch_init(x.shape[1]))(x)
        return x


class BatchNorm(nn.Module):
    """Batch normalisation (Ioffe and Szegedy, 2015), of a batch of vectors."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x, shape = x.astype(jnp.float32), x.shape[1:]
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        scale = self.param("scale", nn.initializers.ones, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape, jnp.float32)
        if not train or self.is_initializing():
            x, spread = x - mean.value[None], var.value
        else:
            centre = x.mean(axis=0)
            x -= centre[None]
            spread = jnp.mean(x * x, axis=0)
            mean.value = _MOMENTUM * mean.value + (1 - _MOMENTUM) * centre
            var.value = _MOMENTUM * var.value + (1 - _MOMENTUM) * spread
        return x * (scale * jax.lax.rsqrt(spread + _EPSILON))[None] + bias[None]


class UnitMLP(nn.Module):
    """XQC's network: batch normalisation on the input, and between each linear layer and its ReLU.

    Each unit's incoming weights start with length 1, and `with_unit_weights` restores that.

    Attributes:
        hidden: The widths of the hidden layers, which have no bias.
        outputs: The width of the last layer.
        dtype: As for an `MLP`.
    """

    hidden: tuple[int, ...]
    outputs: int
    dtype: Any = None

    @nn.compact
    def __call__(self, inputs: PyTree, train: bool = False) -> jax.Array:
        def first(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
            return _unit_length(jax.random.normal(key, shape, dtype))

        x = joined(inputs)
        for i, width in enumerate((*self.hidden, self.outputs)):
            x, is_last = BatchNorm(name=f"norm{i}")(x, train), i == len(self.hidden)
            dtype, name = None if is_last else self.dtype, f"{_UNIT}{i}"
            layer = nn.Dense(width, use_bias=is_last, dtype=dtype, kernel_init=first, name=name)
            x = layer(nn.relu(x) if i else x)
        return x


def with_unit_weights(params: PyTree) -> PyTree:
    """The same weights, but each unit of any `UnitMLP` among them has incoming ones of length 1."""

    def rescaled(path: Any, x: jax.Array) -> jax.Array:
        names = jax.tree_util.keystr(path[-2:], simple=True, separator="/")
        return _unit_length(x) if re.fullmatch(rf"{_UNIT}\d+/kernel", names) else x

    return jax.tree.map_with_path(rescaled, params)


def _unit_length(kernel: jax.Array) -> jax.Array:
    return kernel * jax.lax.rsqrt(jnp.sum(kernel**2, axis=-2, keepdims=True))
