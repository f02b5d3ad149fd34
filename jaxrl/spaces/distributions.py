"""Distributions over actions."""

import math
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.scipy.stats import norm

from jaxrl._helpers import draws

_LOG_STD_RANGE = -20.0, 2.0


class Box(Protocol):
    """What is needed here of a `jaxrl.Box`, which makes these distributions."""

    shape: tuple[int, ...]
    low: Any
    high: Any


class Categorical(struct.PyTreeNode):
    """A distribution over the integers from `start` upwards.

    Attributes:
        probs: The probabilities, along the last axis. Leading axes are independent draws.
        start: The action that the first probability stands for.
    """

    probs: jax.Array
    start: int = struct.field(pytree_node=False, default=0)

    @classmethod
    def uniform(
        cls, shape: tuple[int, ...], mask: jax.Array | None = None, start: int = 0
    ) -> "Categorical":
        """Equal odds for the legal actions, or for all where a mask allows none."""
        legal = jnp.ones(shape, bool) if mask is None else jnp.asarray(mask, bool)
        if legal.shape != shape:
            raise ValueError(f"mask has shape {legal.shape}, expected {shape}")
        weights = allowed(legal).astype(jnp.float32)
        return cls(weights / weights.sum(axis=-1, keepdims=True), start)

    def sample(self, key: jax.Array) -> jax.Array:
        """Draws actions by inverting the cumulative sum. One of probability 0 is never drawn."""
        cumulative = jnp.cumsum(self.probs, axis=-1)
        uniform = draws.uniform(key, (*self.probs.shape[:-1], 1))
        reached = (cumulative >= uniform * cumulative[..., -1:]) & (self.probs > 0)
        return jnp.argmax(reached, axis=-1).astype(jnp.int32) + self.start

    def log_prob(self, action: jax.Array) -> jax.Array:
        """The log-probability of each action."""
        return jnp.log(pick(self.probs, action - self.start))


class SquashedNormal(struct.PyTreeNode):
    """Independent normal draws, squashed by tanh and stretched to the bounds of a Box.

    Attributes:
        mean: The means before squashing. The last axes are the space's, and any before them are
            independent draws.
        log_std: The logarithms of the standard deviations, likewise.
        space: The actions' space, with finite bounds.
    """

    mean: jax.Array
    log_std: jax.Array
    space: Box = struct.field(pytree_node=False)

    @classmethod
    def from_outputs(cls, outputs: jax.Array, space: Box) -> Self:
        """Reads a last axis of means and then of log standard deviations, kept in [−20, 2]."""
        mean, log_std = (x.reshape(*x.shape[:-1], *space.shape) for x in jnp.split(outputs, 2, -1))
        return cls(mean, jnp.clip(log_std, *_LOG_STD_RANGE), space)

    def mode(self) -> jax.Array:
        """The squashed mean."""
        return from_unit(self.space, jnp.tanh(self.mean))

    def unit_draw(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The action in [−1, 1] that standard normal noise gives, and its log-density there.

        Gradients pass through both, and stay finite when tanh saturates.
        """
        x = self.mean + jnp.exp(self.log_std) * noise
        return jnp.tanh(x), self._unit_log_prob(x, noise)

    def draw(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An action in the env's units, and its exact log-density in those units."""
        return self._given(draws.normal(key, self.mean.shape))

    def _given(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        action, log_prob = self.unit_draw(noise)
        return from_unit(self.space, action), log_prob - self._log_stretch

    def sample(self, key: jax.Array) -> jax.Array:
        """Draws actions in the env's units."""
        return self.draw(key)[0]

    def log_prob(self, action: jax.Array) -> jax.Array:
        """The log-density of each action. One at or past a bound counts as just inside it."""
        x = jnp.arctanh(jnp.clip(to_unit(self.space, action), -1 + 1e-6, 1 - 1e-6))
        return self._unit_log_prob(x, (x - self.mean) / jnp.exp(self.log_std)) - self._log_stretch

    def _unit_log_prob(self, x: jax.Array, noise: jax.Array) -> jax.Array:
        normal = -(noise**2) / 2 - self.log_std - math.log(2 * math.pi) / 2
        log_slope = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))  # log(1 − tanh² x)
        return (normal - log_slope).sum(axis=tuple(range(-len(self.space.shape), 0)))

    @property
    def _log_stretch(self) -> float:
        return float(np.log(centre_and_radius(self.space, ())[1]).sum())


class ClippedNormal(struct.PyTreeNode):
    """Independent normal draws on the scale where a Box's bounds are ±1, clipped to those bounds.

    Attributes:
        mean: The means on that scale. The last axes are the space's, and any before them are
            independent draws.
        log_std: The logarithms of the standard deviations, likewise.
        space: The actions' space, with finite bounds.
    """

    mean: jax.Array
    log_std: jax.Array
    space: Box = struct.field(pytree_node=False)

    def sample(self, key: jax.Array) -> jax.Array:
        return self._given(draws.normal(key, self.mean.shape))[0]

    def _given(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The action that standard normal noise gives, and its log-probability."""
        action = from_unit(self.space, self.mean + jnp.exp(self.log_std) * noise)
        return action, self.log_prob(action)

    def log_prob(self, action: jax.Array) -> jax.Array:
        """In the env's units. An entry at a bound has the probability of all that lies past it."""
        z = (to_unit(self.space, action) - self.mean) / jnp.exp(self.log_std)
        radius = centre_and_radius(self.space, z.shape)[1]
        low, high = (np.reshape(bound, radius.shape) for bound in (self.space.low, self.space.high))
        inside = norm.logpdf(z) - self.log_std - np.log(radius)
        beyond = jnp.where(low < high, norm.logcdf(jnp.where(action <= low, z, -z)), 0)
        entries = jnp.where((action <= low) | (action >= high), beyond, inside)
        return entries.sum(axis=tuple(range(-len(self.space.shape), 0)))


class Certain(struct.PyTreeNode):
    """The distribution of a policy that always takes one action of a Box."""

    action: jax.Array
    space: Box = struct.field(pytree_node=False)

    def sample(self, key: jax.Array) -> jax.Array:
        return self.action

    def log_prob(self, action: jax.Array) -> jax.Array:
        same = jnp.all(action == self.action, axis=tuple(range(-len(self.space.shape), 0)))
        return jnp.log(same.astype(jnp.float32))


class Uniform(struct.PyTreeNode):
    """The uniform distribution between the bounds of a Box, for each entry of `leading` axes."""

    space: Box = struct.field(pytree_node=False)
    leading: tuple[int, ...] = struct.field(pytree_node=False)

    def sample(self, key: jax.Array) -> jax.Array:
        shape = (*self.leading, *self.space.shape)
        low, high = (np.broadcast_to(bound, shape) for bound in (self.space.low, self.space.high))
        return draws.uniform(key, shape, low, high)

    def log_prob(self, action: jax.Array) -> jax.Array:
        widths = self.space.high - self.space.low
        return jnp.full(self.leading, -np.log(widths[widths > 0]).sum(), jnp.float32)


class Factored(struct.PyTreeNode):
    """An independent choice for each integer of a MultiDiscrete space.

    Attributes:
        choices: Their distributions, as rows along the last axis but one, each counted from 0.
    """

    choices: Categorical
    space: Any = struct.field(pytree_node=False)

    def sample(self, key: jax.Array) -> jax.Array:
        return jnp.asarray(self.space._from_index(self.choices.sample(key)))

    def log_prob(self, action: jax.Array) -> jax.Array:
        return self.choices.log_prob(self.space._index(jnp.asarray(action))).sum(axis=-1)


class Joint(struct.PyTreeNode):
    """An independent distribution for each part of a Hybrid space, over its packed vectors."""

    parts: tuple[Any, ...]
    space: Any = struct.field(pytree_node=False)

    def sample(self, key: jax.Array) -> jax.Array:
        keys = draws.split(key, len(self.parts))
        drawn = [part.sample(own) for part, own in zip(self.parts, keys, strict=True)]
        return jnp.asarray(self.space._joined(drawn))

    def log_prob(self, action: jax.Array) -> jax.Array:
        pairs = zip(self.parts, self.space._values(self.space._packed(action)), strict=True)
        return jnp.asarray(sum(part.log_prob(own) for part, own in pairs))


def to_unit(space: Box, action: Any) -> jax.Array:
    """Maps a space's bounds onto −1 and 1."""
    centre, radius = centre_and_radius(space, jnp.shape(action))
    return (jnp.asarray(action, jnp.float32) - centre) / radius


def from_unit(space: Box, unit: jax.Array) -> jax.Array:
    """The inverse of `to_unit`."""
    centre, radius = centre_and_radius(space, unit.shape)
    low, high = (np.reshape(bound, centre.shape) for bound in (space.low, space.high))
    return jnp.clip(centre + radius * unit, low, high)  # Rounding could pass a bound.


def centre_and_radius(space: Box, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Both with as many axes as `shape`. An entry whose bounds are equal has the radius 1."""
    radius = np.where(space.low < space.high, space.high / 2 - space.low / 2, np.float32(1))
    axes = (1,) * (len(shape) - len(space.shape)) + space.shape
    return np.reshape(space.high / 2 + space.low / 2, axes), np.reshape(radius, axes)


def allowed(mask: Any) -> jax.Array:
    """The actions to choose from: the legal ones, or all where a mask allows none."""
    legal = jnp.asarray(mask, bool)
    return legal | ~legal.any(axis=-1, keepdims=True)


def best(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The index of the best legal action, or of the best of all if none is; the first on a tie."""
    if mask is not None:
        values = jnp.where(allowed(mask), values, -jnp.inf)
    return jnp.argmax(values, axis=-1)


def pick(values: jax.Array, index: jax.Array) -> jax.Array:
    """Returns `values[..., index]` row by row.

    A masked sum, because a gather's gradient is a scatter, which is slow on small arrays.
    """
    chosen = jax.nn.one_hot(index, values.shape[-1], dtype=bool)
    return jnp.sum(jnp.where(chosen, values, 0), axis=-1)
