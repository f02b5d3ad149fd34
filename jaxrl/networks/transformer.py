"""GPT-2's blocks, with its names and first weights, and no position embedding of their own."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from numpy.typing import NDArray

from jaxrl.networks.dropout import Dropout, drop


def layer_norm(name: str) -> nn.Module:
    """PyTorch's LayerNorm."""
    return nn.LayerNorm(epsilon=1e-5, use_fast_variance=False, name=name)


class Transformer(nn.Module):
    """Pre-norm causal blocks, and a last LayerNorm.

    Attributes:
        layers: The number of blocks.
        heads: The attention heads of each.
        dtype: That of the blocks' products. Sums over blocks, norms and softmaxes stay in float32.
    """

    layers: int
    heads: int
    dtype: Any = None

    @nn.compact
    def __call__(
        self, x: jax.Array, valid: jax.Array, noise: Dropout | None, wanted: slice = slice(None)
    ) -> jax.Array:
        """Maps tokens of shape (batch, length, width) to as many outputs, or to those `wanted`.

        A token sees itself and the `valid` ones before it, so no row of attention is empty. The
        last block computes only what the wanted outputs need.
        """
        places = np.arange(x.shape[1])
        earlier, own = (places[:, None] > places)[None], (places[:, None] == places)[None]
        seen = earlier & valid[:, None] | own
        for i in range(self.layers):
            block = _Block(self.heads, self.dtype, name=f"h.{i}")
            x = block(
                x, seen, noise and noise.at(i), wanted if i == self.layers - 1 else slice(None)
            )
        return layer_norm("ln_f")(x)


class _Block(nn.Module):
    heads: int
    dtype: Any

    @nn.compact
    def __call__(
        self, x: jax.Array, seen: jax.Array, noise: Dropout | None, wanted: slice
    ) -> jax.Array:
        width, tokens = x.shape[2], np.arange(x.shape[1])[wanted]
        linear = functools.partial(_Projection, dtype=self.dtype)
        normed, project = layer_norm("ln_1")(x), linear(3 * width, name="attn.c_attn")
        query, key, value = (
            project(inputs, slice(i * width, (i + 1) * width))
            for i, inputs in enumerate((normed[:, wanted], normed, normed))
        )
        mixed = self._attend(query, key, value, seen[:, wanted], noise, tokens)
        x = x[:, wanted] + drop(noise, 1, linear(width, name="attn.c_proj")(mixed), tokens)

        inner = nn.relu(linear(4 * width, name="mlp.c_fc")(layer_norm("ln_2")(x)))
        return x + drop(noise, 2, linear(width, name="mlp.c_proj")(inner), tokens)

    def _attend(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        seen: jax.Array,
        noise: Dropout | None,
        tokens: NDArray[Any],
    ) -> jax.Array:
        q, k, v = (x.reshape(*x.shape[:2], self.heads, -1) for x in (query, key, value))
        scores = jnp.einsum("bqhd,bkhd->bqhk", q, k).astype(jnp.float32) / math.sqrt(q.shape[3])
        weights = jax.nn.softmax(jnp.where(seen[:, :, None], scores, -jnp.inf))
        mixed = jnp.einsum("bqhk,bkhd->bqhd", drop(noise, 0, weights, tokens).astype(v.dtype), v)
        return mixed.reshape(query.shape)


class _Projection(nn.Module):
    """A linear layer whose weight is (in, out) in PyTorch too. It can give some of its outputs."""

    outputs: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, part: slice = slice(None)) -> jax.Array:
        weight = self.param("weight", nn.initializers.normal(0.02), (x.shape[-1], self.outputs))
        bias = self.param("bias", nn.initializers.zeros, (self.outputs,))
        x, weight, bias = nn.dtypes.promote_dtype(x, weight, bias, dtype=self.dtype)
        # With all tokens along one axis, the weight's gradient is one plain product.
        rows = x.reshape(-1, x.shape[-1]) @ weight[:, part] + bias[None, part]
        return rows.reshape(*x.shape[:-1], -1)
