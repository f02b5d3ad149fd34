"""From raw observations to a network's inputs, and from rewards to the learner's unit."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl._helpers.trees import padded
from jaxrl.algorithms.parts import feature_rules
from jaxrl.algorithms.parts.batches import Batch
from jaxrl.algorithms.parts.return_size import ReturnSize
from jaxrl.data import Episodes, columns
from jaxrl.data.episodes import check_episodes
from jaxrl.data.sampling import decisions
from jaxrl.networks.cnn import is_in_scale, is_large
from jaxrl.networks.feature_types import FeatureTypes
from jaxrl.spaces import Space, check_spec, check_structure
from jaxrl.types import Box, Features, PyTree, Spec, Transition

# A grid with a shorter side than this is no picture. MiniGrid declares its codes as 0 to 255.
_LEAST_PICTURE = 28
# D4RL's rule makes the best and the worst episode's returns differ by this much.
_D4RL_RANGE = 1000
# Replay holds all that came before, so its statistics are of about the last tenth of the batches.
_RECENCY = 10
# A count that is not 0, and yet adds nothing to 1 in float32.
_NO_WEIGHT = 1e-9


class Normalizer(struct.PyTreeNode):
    """The statistics by which observations are standardised.

    Each entry of a Box has its `mean` subtracted, and is divided by its `std`. Images and uint8 are
    left to the network, and Discrete observations become one-hot: they have a scalar 0 and 1 here.
    So have a table's features, which `fit` gives a type each. Standardised entries are kept within
    ± any `limit`, and one whose `std` is 0 becomes 0.
    """

    mean: PyTree
    std: PyTree
    types: FeatureTypes | None = None
    limit: jax.Array | None = None

    @classmethod
    def neutral(cls, spec: Spec) -> Self:
        """One that changes nothing."""
        return cls._neutral(spec, floats_as_images=False)

    @classmethod
    def _neutral(cls, spec: Spec, floats_as_images: bool) -> Self:
        def filled(value: float, space: Any) -> jax.Array:
            shape = space.shape if _has_statistics(space, floats_as_images) else ()
            return jnp.full(shape, value, jnp.float32)

        mean, std = (jax.tree.map(functools.partial(filled, x), spec.observation) for x in (0, 1))
        return cls(mean, std, feature_rules.neutral(spec))

    @classmethod
    def fit(cls, spec: Spec, data: Episodes) -> Self:
        """The data's mean and standard deviation; or for that 1, where an entry is constant."""
        return cls._fit(spec, spec, data)

    @classmethod
    def _fit(
        cls, spec: Spec, as_read: Spec, data: Episodes, floats_as_images: bool = False
    ) -> Self:
        """`as_read` is what `bytes_as_numbers` makes of the spec."""
        check_episodes("data", data)
        column = columns.conform("data.observation", data.observation, spec.observation, ())
        means, stds = [], []
        for space, array in zip(*map(jax.tree.leaves, (as_read.observation, column)), strict=True):
            is_measured = _has_statistics(space, floats_as_images)
            mean, std = columns.mean_and_std(array) if is_measured else (0.0, 0.0)
            means.append(jnp.array(mean, jnp.float32))
            stds.append(jnp.array(np.where(std > 0, std, 1), jnp.float32))
        mean, std = (jax.tree.unflatten(jax.tree.structure(column), x) for x in (means, stds))
        return cls(mean, std, feature_rules.fit(spec, data))

    def toward(self, spec: Spec, batch: Transition, share: Any) -> Self:
        """The statistics of a mix of all rows so far with a batch, which makes up this share.

        With no `limit`, `std` stays at 0.01 or more, so that an entry's first change is no shock.
        """

        def mixed(space: Any, x: jax.Array, mean: jax.Array, std: jax.Array) -> tuple[Any, Any]:
            if not _is_standardized(space, mean):
                return mean, std
            x = x.reshape(-1, *space.shape).astype(jnp.float32)
            counted = None if batch.active is None else padded(batch.active.ravel(), x)
            # Measured from one of its own values, a constant entry has no rounding to spread it.
            origin = jnp.where(share == 1, x[0 if counted is None else counted.argmax()], mean)
            x -= origin[None]
            gap = x.mean(axis=0, where=counted)
            variance = (1 - share) * (std**2 + share * gap**2) + share * x.var(0, where=counted)
            is_constant = variance == 0  # A root has no gradient there.
            std = jnp.where(is_constant, 0, jnp.sqrt(jnp.where(is_constant, 1, variance)))
            return origin + share * gap, jnp.maximum(std, 0.01) if self.limit is None else std

        pairs = jax.tree.map(mixed, spec.observation, batch.observation, self.mean, self.std)
        mean, std = jax.tree.transpose(jax.tree.structure(self.mean), None, pairs)
        return self.replace(mean=mean, std=std)


class Preprocessor(struct.PyTreeNode):
    """All that turns raw values into what the networks learn from. Each built-in state has one.

    Attributes:
        normalizer: The observations' statistics.
        batches: How many batches those have come from. Once they have been fitted to a dataset it
            is −1, and they no longer change.
        reward_unit: What rewards are divided by.
        return_size: Where that unit follows the steps that are learned from, their statistics.
        return_square: Where it follows whole rollouts, the mean square of their returns.
        spec: The spaces, with uint8 that is not divided by 255 declared as float32.
        scale: Whether bounded entries are mapped onto [−1, 1].
    """

    normalizer: Normalizer
    batches: jax.Array
    reward_unit: jax.Array
    return_size: ReturnSize | None
    return_square: jax.Array | None
    spec: Spec = struct.field(pytree_node=False)
    scale: bool = struct.field(pytree_node=False)

    @classmethod
    def of(cls, spec: Spec, config: Any) -> Self:
        """The one that a built-in config asks for. Until it has seen a batch it changes nothing."""
        spec = bytes_as_numbers(spec, config.divide_bytes, config._standardizes)
        normalizer = Normalizer._neutral(spec, config.floats_as_images)
        return cls(
            normalizer=normalizer.replace(limit=config.clip_observations),
            batches=jnp.float32(0),
            reward_unit=jnp.float32(1),
            return_size=ReturnSize.unknown() if config._sizes_returns else None,
            return_square=None,
            spec=spec,
            scale=config.scale_observations,
        )

    def __call__(self, observation: PyTree) -> PyTree:
        """Returns raw observations as a network takes them, with any leading axes kept."""
        encoded, leading = self._batched(observation)
        return jax.tree.map(lambda x: x.reshape((*leading, *x.shape[1:])), encoded)

    def rewards(self, config: Any, reward: Any, steps: Any = 1) -> jax.Array:
        """Returns a reward as it is learned from; or a sum of them, given that of its discounts."""
        reward = reward / self.reward_unit
        if config.reward_divisor is not None:
            reward /= config.reward_divisor
        if config.reward_scale is not None:
            reward *= config.reward_scale
        if config.reward_shift is not None:
            reward += config.reward_shift * steps
        limit = config.clip_rewards
        return jnp.asarray(reward if limit is None else jnp.clip(reward, -limit, limit))

    def values(self, learned: jax.Array) -> jax.Array:
        """Returns a network's values without the unit that `normalize_rewards` gave them."""
        return learned if self.return_size is None else learned * self.reward_unit

    def fit(self, config: Any, spec: Spec, data: Episodes) -> Self:
        """Types a table's features, and takes the statistics that the config asks for."""
        check_episodes("data", data)
        if config._standardizes:
            fitted = Normalizer._fit(spec, self.spec, data, config.floats_as_images)
            fitted = fitted.replace(limit=self.normalizer.limit)
            self = self.replace(normalizer=fitted, batches=jnp.float32(-1))
        else:
            types = feature_rules.fit(spec, data)
            self = self.replace(normalizer=self.normalizer.replace(types=types))
        if self.return_size is not None:
            decisions.check_data(data)
            size = ReturnSize.fit(data, config.discount)
            return self.replace(return_size=size, reward_unit=size.unit(config.return_size))
        if (rule := config.reward_normalization) is None:
            return self
        return self.replace(reward_unit=jnp.float32(_reward_unit(rule, data)))

    def observe(self, config: Any, batch: Transition, *, is_replayed: bool = False) -> Self:
        """Adds a batch to the observations' running statistics, if the config keeps those."""
        if not config._standardizes:
            return self
        share = _share(jnp.maximum(self.batches, 0), is_replayed)
        moved = self.normalizer.toward(self.spec, batch, share)
        return self._if(self.batches >= 0, moved, self.batches + 1)

    def _begun(self, config: Any, batch: Transition) -> Self:
        """The same; but if it has no statistics yet, with this batch's, which do not count."""
        if not config._standardizes:
            return self
        own = self.normalizer.toward(self.spec, batch, 1)
        return self._if(self.batches == 0, own, self.batches + _NO_WEIGHT)

    def _if(self, is_due: jax.Array, new: Normalizer, batches: jax.Array) -> Self:
        old = self.normalizer.mean, self.normalizer.std, self.batches
        choose = functools.partial(jnp.where, is_due)
        mean, std, batches = jax.tree.map(choose, (new.mean, new.std, batches), old)
        return self.replace(normalizer=self.normalizer.replace(mean=mean, std=std), batches=batches)

    def _with_rewards(self, config: Any, batch: Batch) -> Self:
        """Adds a batch's rewards to the size of the returns."""
        assert self.return_size is not None
        size = self.return_size.toward(batch, _share(self.return_size.count, is_replayed=True))
        return self.replace(return_size=size, reward_unit=size.unit(config.return_size))

    def _with_returns(self, square: jax.Array, share: jax.Array) -> Self:
        """Adds a rollout's mean square of returns to the running one, as this share of it."""
        assert self.return_square is not None
        square = (1 - share) * self.return_square + share * square
        unit = jnp.sqrt(jnp.where(square > 0, square, 1))
        return self.replace(return_square=square, reward_unit=unit)

    def _batched(self, observation: PyTree) -> tuple[PyTree, tuple[int, ...]]:
        normalizer = self.normalizer
        if normalizer.limit is not None:  # Without statistics, it would cut raw values.
            limit = jnp.where(self.batches == 0, jnp.inf, normalizer.limit)
            normalizer = normalizer.replace(limit=limit)
        return _encoded(self.spec, observation, normalizer, self.scale)

    def _row(self) -> PyTree:
        """The shapes and dtypes of one observation's inputs."""
        return _row(self.spec, self.scale)


def _share(count: jax.Array, is_replayed: bool) -> jax.Array:
    """The weight of a batch that follows so many others."""
    recency = _RECENCY if is_replayed else 1
    return recency / (count + recency)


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
    return _encoded(spec, observation, normalizer or Normalizer.neutral(spec), scale=False)[0]


def blank_inputs(spec: Spec) -> PyTree:
    """Returns a batch of one such input, to initialise a network with."""
    check_spec(spec)
    return inputs(spec, blank(spec))


def bytes_as_numbers(spec: Spec, divide_bytes: Any = False, standardizes: bool = True) -> Spec:
    """The spec with float32 in place of any uint8 that networks are not to divide by 255."""

    def as_read(space: Any) -> Any:
        is_kept = space.dtype != np.uint8 or _is_divided(space, divide_bytes, standardizes)
        return space if is_kept else Box(space.low, space.high, space.shape)

    return dataclasses.replace(spec, observation=jax.tree.map(as_read, spec.observation))


def blank(spec: Spec, *leading: int) -> PyTree:
    """Observations of raw zeros."""
    return jax.tree.map(lambda s: jnp.zeros((*leading, *s.shape), s.dtype), spec.observation)


def _encoded(
    spec: Spec, observation: PyTree, normalizer: Normalizer, scale: bool
) -> tuple[PyTree, tuple[int, ...]]:
    """The inputs with one batch axis, and the leading axes that were merged into that."""
    spaces = spec.observation
    check_structure("observation", observation, spaces)
    space, leaf = jax.tree.leaves(spaces)[0], jax.tree.leaves(observation)[0]
    leading = jnp.shape(leaf)[: max(jnp.ndim(leaf) - len(space.shape), 0)]

    def encode(path: Any, space: Any, x: Any) -> jax.Array:
        x = jnp.asarray(x, jax.dtypes.canonicalize_dtype(space.dtype))
        if x.shape != (*leading, *space.shape):
            name = f"observation{jax.tree_util.keystr(path)}"
            raise ValueError(f"{name} has shape {x.shape}, but its space has shape {space.shape}")
        x = x.reshape(math.prod(leading), *space.shape)
        if space._is_one_hot:
            return space._as_vector(x)
        if isinstance(space, Features):
            return (normalizer.types or FeatureTypes.neutral(space))(space, x)
        return _to_unit_range(space, x) if scale else x

    def standardize(space: Any, x: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
        if not _is_standardized(space, mean):
            return x
        spread = jnp.where(std == 0, jnp.inf, std)
        x, limit = (x.astype(jnp.float32) - mean[None]) / spread[None], normalizer.limit
        return x if limit is None else jnp.clip(x, -limit, limit)

    encoded = jax.tree.map_with_path(encode, spaces, observation)
    return jax.tree.map(standardize, spaces, encoded, normalizer.mean, normalizer.std), leading


@functools.cache
def _row(spec: Spec, scale: bool) -> PyTree:
    def one_row() -> PyTree:
        normalizer = Normalizer.neutral(spec)
        return jax.tree.map(lambda x: x[0], _encoded(spec, blank(spec), normalizer, scale)[0])

    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), jax.eval_shape(one_row))


def _to_unit_range(space: Box, x: jax.Array) -> jax.Array:
    bounded = space.bounded & (space.low < space.high)
    low, high = np.where(bounded, space.low, -1)[None], np.where(bounded, space.high, 1)[None]
    return (x.astype(jnp.float32) - (high / 2 + low / 2)) / (high / 2 - low / 2)


def _has_statistics(space: Space, floats_as_images: bool) -> bool:
    if space._is_one_hot or isinstance(space, Features) or space.dtype == np.uint8:
        return False
    return not (is_large(space) and (floats_as_images or is_in_scale(space)))


def _is_standardized(space: Space, mean: jax.Array) -> bool:
    return _has_statistics(space, floats_as_images=not mean.ndim)


def _is_divided(space: Box, divide_bytes: Any, standardizes: bool) -> bool:
    """Whether a uint8 space stays uint8, which networks divide by 255."""
    is_full = bool(space.high.min() >= 255)
    if is_full and is_large(space):
        return True
    if divide_bytes != "auto":
        return bool(divide_bytes)
    is_small_grid = len(space.shape) > 1 and sorted(space.shape)[-2] < _LEAST_PICTURE
    return is_full and not is_small_grid and not standardizes


def _reward_unit(rule: str, data: Episodes) -> Any:
    decisions.check_data(data)
    if rule == "d4rl":
        unit, alike = np.ptp(data.returns) / _D4RL_RANGE, "episodes have the same return"
    else:
        unit, alike = np.std(data.reward, dtype=np.float64), "steps have the same reward"
    if unit <= 1e-7 * np.abs(data.reward).max():
        raise ValueError(f"reward_normalization={rule!r} would divide by 0, as all {alike}")
    return unit
