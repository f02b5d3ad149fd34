"""Noisy linear layers (Fortunato et al., 2018), as a change to the weights of any network.

    W = μ + σ ⊙ f(ε_in) f(ε_out)ᵀ        b = μ + σ ⊙ f(ε_out)        f(x) = sign(x) · √|x|

The network's own weights are μ. `scales` holds σ, under the same names, for its linear layers.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxrl.types import PyTree


def first_scales(params: PyTree, size: Any) -> PyTree:
    """σ = size / √fan_in, for the kernel and any bias of each linear layer."""
    flat, scales = traverse_util.flatten_dict(params), {}
    for layer, (fan_in, _) in _layers(flat).items():
        for path in flat.keys() & {(*layer, "kernel"), (*layer, "bias")}:
            scales[path] = jnp.full_like(flat[path], size / math.sqrt(fan_in))
    return traverse_util.unflatten_dict(scales)


def noise_size(scales: PyTree) -> int:
    """How many standard normal draws `perturbed` takes."""
    return sum(map(sum, _layers(traverse_util.flatten_dict(scales)).values()))


def perturbed(params: PyTree, scales: PyTree, noise: jax.Array) -> PyTree:
    """The weights under one draw: ε_in and then ε_out, for each layer in the order of its name."""
    weights, spreads = traverse_util.flatten_dict(params), traverse_util.flatten_dict(scales)
    noise = jnp.sign(noise) * jnp.sqrt(jnp.abs(noise))
    for layer, (fan_in, fan_out) in _layers(spreads).items():
        inward, outward, noise = jnp.split(noise, [fan_in, fan_in + fan_out])
        for name, draw in (("kernel", jnp.outer(inward, outward)), ("bias", outward)):
            if (path := (*layer, name)) in spreads:
                weights[path] = weights[path] + spreads[path] * draw
    return traverse_util.unflatten_dict(weights)


def _layers(flat: dict[tuple[str, ...], Any]) -> dict[tuple[str, ...], tuple[int, ...]]:
    """The shape of each linear layer's kernel."""
    kernels = (path for path in sorted(flat) if path[-1] == "kernel" and flat[path].ndim == 2)
    return {path[:-1]: flat[path].shape for path in kernels}
