"""From raw observations to the inputs of a network."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl._helpers.trees import padded
from jaxrl.algorithms.parts import feature_typing
from jaxrl.data import Episodes, columns
from jaxrl.data.episodes import check_episodes
from jaxrl.networks import calling
from jaxrl.networks.cnn import has_image
from jaxrl.networks.feature_types import FeatureTypes
from jaxrl.spaces import Space, check_spec
from jaxrl.types import Box, Discrete, Features, PyTree, Spec, Transition


class Normalizer(struct.PyTreeNode):
    """The statistics by which `inputs` standardises observations. Keep it in a state.

    Each entry of a Box has its `mean` subtracted, and is divided by its `std`. Images are left to
    the network, and Discrete observations become one-hot: they have a scalar 0 and 1 here. So have
    a table's features, which `fit` gives a type each. All other uint8 is left to the network too,
    unless `divide_bytes` is False. Standardised entries are kept within ± any `limit`.
    """

    mean: PyTree
    std: PyTree
    types: FeatureTypes | None = None
    divide_bytes: bool | None = struct.field(pytree_node=False, default=None)
    limit: jax.Array | None = None

    @classmethod
    def neutral(cls, spec: Spec, divide_bytes: bool | None = None) -> Self:
        """One that changes nothing."""

        def filled(value: float) -> PyTree:
            return jax.tree.map(
                lambda space: jnp.full(
                    space.shape if _is_scaled(space) else (), value, jnp.float32
                ),
                as_read(spec.observation, divide_bytes),
            )

        return cls(filled(0), filled(1), feature_typing.neutral(spec), divide_bytes)

    @classmethod
    def fit(cls, spec: Spec, data: Episodes, divide_bytes: bool | None = None) -> Self:
        """The data's mean, and its standard deviation plus 1e-6; or 1, where that is constant."""
        check_episodes("data", data)
        column = columns.conform("data.observation", data.observation, spec.observation, ())
        spaces, means, stds = as_read(spec.observation, divide_bytes), [], []
        for space, array in zip(*map(jax.tree.leaves, (spaces, column)), strict=True):
            mean, std = columns.mean_and_std(array) if _is_scaled(space) else (0.0, 0.0)
            means.append(jnp.array(mean, jnp.float32))
            stds.append(jnp.array(np.where(std > 0, std + 1e-6, 1), jnp.float32))
        mean, std = (jax.tree.unflatten(jax.tree.structure(column), x) for x in (means, stds))
        return cls(mean, std, feature_typing.fit(spec, data), divide_bytes)

    def toward(self, spec: Spec, batch: Transition, share: Any) -> Self:
        """The statistics of a mix of all rows so far with a batch, which makes up this share.

        An entry that has not varied keeps a `std` of 0.01, so that its first change is no shock.
        """

        def mixed(space: Any, x: jax.Array, mean: jax.Array, std: jax.Array) -> tuple[Any, Any]:
            if not _is_scaled(space):
                return mean, std
            x = x.reshape(-1, *space.shape).astype(jnp.float32)
            counted = None if batch.active is None else padded(batch.active.ravel(), x)
            gap = x.mean(axis=0, where=counted) - mean
            variance = (1 - share) * (std**2 + share * gap**2) + share * x.var(0, where=counted)
            std = jnp.sqrt(jnp.maximum(variance, 1e-8))  # A root has no gradient at 0.
            return mean + share * gap, jnp.maximum(std, 0.01)

        spaces = as_read(spec.observation, self.divide_bytes)
        pairs = jax.tree.map(mixed, spaces, batch.observation, self.mean, self.std)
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
    spaces = as_read(spec.observation, normalizer.divide_bytes)
    encoded, leading = calling.inputs(spaces, observation, scale=False, types=normalizer.types)

    def scaled(space: Any, x: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
        if not _is_scaled(space):
            return x
        x, limit = (x.astype(jnp.float32) - mean[None]) / std[None], normalizer.limit
        return x if limit is None else jnp.clip(x, -limit, limit)

    return jax.tree.map(scaled, spaces, encoded, normalizer.mean, normalizer.std), leading


def normalized(state: Any, observation: PyTree) -> PyTree:
    """`inputs` with their leading axes kept, given anything with a `normalizer` and a `spec`."""
    encoded, leading = batched(state.spec, observation, state.normalizer)
    return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), encoded)


@functools.cache
def input_spaces(spec: Spec) -> PyTree:
    """The spaces of what `normalized` gives, with uint8 left as it is for `as_read` to settle."""

    def space_of(space: Box | Discrete, x: Any) -> Box | Discrete:
        return space if x.dtype == np.uint8 else Box(-np.inf, np.inf, x.shape[1:], x.dtype)

    shapes = jax.eval_shape(lambda: blank_inputs(spec))
    return jax.tree.map(space_of, spec.observation, shapes)


def as_read(spaces: PyTree, divide_bytes: bool | None) -> PyTree:
    """The spaces as networks are given them: they divide by 255 what is still uint8 here."""

    def as_numbers(space: Any) -> Box | Discrete:
        is_kept = space.dtype != np.uint8 or holds_pixels(space)
        return space if is_kept else Box(space.low, space.high, space.shape)

    return jax.tree.map(as_numbers, spaces) if divide_bytes is False else spaces


def holds_pixels(space: Box) -> bool:
    """Whether a uint8 space is an image for the default CNN, with values up to 255."""
    return has_image(space) and bool(space.high.min() >= 255)


def with_statistics(state: Any, data: Episodes) -> Any:
    """Takes the observations' statistics, if the config asks for them."""
    if not state.config.normalize_observations:
        return state
    return state.replace(normalizer=Normalizer.fit(state.spec, data, state.config.divide_bytes))


def with_feature_types(state: Any, data: Episodes) -> Any:
    """Types a table's features. Other observations are left as they are."""
    return state.replace(features=feature_typing.fit(state.spec, data))


def _is_scaled(space: Space) -> bool:
    if space._is_one_hot or isinstance(space, Features):
        return False
    return space.dtype != np.uint8 and not has_image(space)
