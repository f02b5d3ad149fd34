"""From raw observations to the inputs of a network."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.algorithms.parts import feature_typing
from jaxrl.data import Episodes, columns
from jaxrl.data.episodes import check_episodes
from jaxrl.networks import calling
from jaxrl.networks.cnn import has_image
from jaxrl.networks.feature_types import FeatureTypes
from jaxrl.spaces import check_spec
from jaxrl.types import Box, Discrete, Features, PyTree, Spec, Transition


class Normalizer(struct.PyTreeNode):
    """The statistics by which `inputs` standardises observations. Keep it in a state.

    Each entry of a Box has its `mean` subtracted, and is divided by its `std`. Images and uint8 are
    left to the network, and Discrete observations become one-hot: they have a scalar 0 and 1 here.
    So have a table's features, which `fit` gives a type each.
    """

    mean: PyTree
    std: PyTree
    types: FeatureTypes | None = None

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

        return cls(filled(0), filled(1), feature_typing.neutral(spec))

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
        mean, std = (jax.tree.unflatten(jax.tree.structure(column), x) for x in (means, stds))
        return cls(mean, std, feature_typing.fit(spec, data))

    def toward(self, spec: Spec, batch: Transition, share: Any) -> Self:
        """The statistics of a mix of all rows so far with a batch, which makes up this share.

        An entry that has not varied keeps a `std` of 0.01, so that its first change is no shock.
        """

        def mixed(space: Any, x: jax.Array, mean: jax.Array, std: jax.Array) -> tuple[Any, Any]:
            if not _is_scaled(space):
                return mean, std
            x = x.reshape(-1, *space.shape).astype(jnp.float32)
            gap = x.mean(axis=0) - mean
            variance = (1 - share) * (std**2 + share * gap**2) + share * x.var(axis=0)
            std = jnp.sqrt(jnp.maximum(variance, 1e-8))  # A root has no gradient at 0.
            return mean + share * gap, jnp.maximum(std, 0.01)

        pairs = jax.tree.map(mixed, spec.observation, batch.observation, self.mean, self.std)
        mean, std = jax.tree.transpose(jax.tree.structure(self.mean), None, pairs)
        return self.replace(mean=mean, std=std)


def inputs(spec: Spec, observation: PyTree, normalizer: Normalizer | None = None) -> PyTree:
    """Returns raw observations as a network takes them, with exactly one batch axis.

    Discrete observations become one-hot, and dicts and images keep their form. One observation
    becomes a batch of one, and several leading axes are merged.

    Args:
        spec: The spaces that they are in.
        observation: An observation, or a batch of them.
        normalizer: The statistics to standardise them by, if any.
    """
    check_spec(spec)
    return batched(spec, observation, normalizer or Normalizer.neutral(spec))[0]


def blank_inputs(spec: Spec) -> PyTree:
    """Returns a batch of one such input, to initialise a network with."""
    check_spec(spec)
    return inputs(spec, blank(spec))


def blank(spec: Spec, *leading: int) -> PyTree:
    """Observations of raw zeros."""
    return jax.tree.map(lambda s: jnp.zeros((*leading, *s.shape), s.dtype), spec.observation)


def batched(
    spec: Spec, observation: PyTree, normalizer: Normalizer
) -> tuple[PyTree, tuple[int, ...]]:
    """Returns `inputs`, and the leading axes that were merged into their batch axis."""
    encoded, leading = calling.inputs(
        spec.observation, observation, scale=False, types=normalizer.types
    )

    def scaled(space: Any, x: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
        return (x.astype(jnp.float32) - mean[None]) / std[None] if _is_scaled(space) else x

    return jax.tree.map(scaled, spec.observation, encoded, normalizer.mean, normalizer.std), leading


def normalized(state: Any, observation: PyTree) -> PyTree:
    """`inputs` with their leading axes kept, given anything with a `normalizer` and a `spec`."""
    encoded, leading = batched(state.spec, observation, state.normalizer)
    return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), encoded)


@functools.cache
def input_spaces(spec: Spec) -> PyTree:
    """The spaces of what `normalized` gives."""
    shapes = jax.eval_shape(lambda: blank_inputs(spec))
    return jax.tree.map(lambda x: Box(-np.inf, np.inf, x.shape[1:], x.dtype), shapes)


def with_statistics(state: Any, data: Episodes) -> Any:
    """Takes the observations' statistics, if the config asks for them."""
    if not state.config.normalize_observations:
        return state
    return state.replace(normalizer=Normalizer.fit(state.spec, data))


def with_feature_types(state: Any, data: Episodes) -> Any:
    """Types a table's features. Other observations are left as they are."""
    return state.replace(features=feature_typing.fit(state.spec, data))


def _is_scaled(space: Box | Discrete) -> bool:
    if isinstance(space, Discrete | Features):
        return False
    return space.dtype != np.uint8 and not has_image(space)
