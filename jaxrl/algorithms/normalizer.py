"""Observations standardised by a dataset's statistics."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.data import Episodes, columns
from jaxrl.data.episodes import check_episodes
from jaxrl.networks import CNN, calling
from jaxrl.types import Box, Discrete, PyTree, Spec


class Normalizer(struct.PyTreeNode):
    """Turns raw observations into a network's inputs.

    Each entry of a Box has its mean subtracted, and is divided by its `std`. Images and uint8 are
    left to the network, and Discrete observations become one-hot: they have a scalar 0 and 1 here.
    """

    mean: PyTree
    std: PyTree

    @classmethod
    def neutral(cls, spec: Spec) -> Self:
        """One that changes nothing."""

        def filled(value: float) -> PyTree:
            return jax.tree.map(
                lambda space: jnp.full(
                    space.shape if _is_scaled(space) else (), value, jnp.float32
                ),
                spec.observation,
            )

        return cls(filled(0), filled(1))

    @classmethod
    def fit(cls, spec: Spec, data: Episodes) -> Self:
        """The data's mean, and its standard deviation plus 1e-6; or 1, where that is constant."""
        check_episodes("data", data)
        column = columns.conform("data.observation", data.observation, spec.observation, ())
        means, stds = [], []
        for space, array in zip(*map(jax.tree.leaves, (spec.observation, column)), strict=True):
            mean, std = columns.mean_and_std(array) if _is_scaled(space) else (0.0, 0.0)
            means.append(jnp.array(mean, jnp.float32))
            stds.append(jnp.array(np.where(std > 0, std + 1e-6, 1), jnp.float32))
        structure = jax.tree.structure(column)
        return cls(jax.tree.unflatten(structure, means), jax.tree.unflatten(structure, stds))

    def __call__(self, spec: Spec, observation: PyTree) -> tuple[PyTree, tuple[int, ...]]:
        """Returns inputs with one batch axis, and the leading axes that were merged into it."""
        inputs, leading = calling.inputs(spec.observation, observation, scale=False)

        def scaled(space: Any, x: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
            return (x.astype(jnp.float32) - mean[None]) / std[None] if _is_scaled(space) else x

        return jax.tree.map(scaled, spec.observation, inputs, self.mean, self.std), leading


def _is_scaled(space: Box | Discrete) -> bool:
    return isinstance(space, Box) and space.dtype != np.uint8 and not CNN().takes(space.shape)
