"""What flow policies share: chunks of actions, the flow from noise to them, and playing them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct

from jaxrl._helpers import draws
from jaxrl._helpers.trees import padded
from jaxrl.algorithms.parts import networks, supervised
from jaxrl.algorithms.parts.batches import check_shape
from jaxrl.algorithms.parts.preprocessor import blank
from jaxrl.networks import MLP
from jaxrl.networks.interface import FeedForward
from jaxrl.types import Chunk, Policy, PyTree, Spec, TimeStep, Transition


def width(state: Any) -> int:
    """The numbers in a chunk."""
    return int(state.config.chunk_size * state.spec.action._size)


def chunk_of(state: Any, batch: Transition) -> Chunk:
    """A batch's chunks, with each action as a vector in the env's units."""
    size, rows, chunk = state.config.chunk_size, len(batch.action), batch.chunk
    if chunk is None and size > 1:
        raise ValueError(f"batch.chunk is missing, but chunk_size is {size}")
    chunk = chunk or Chunk(batch.action[:, None], jnp.ones((rows, 1), bool))
    actions, inside = chunk.actions[:, :size], chunk.inside[:, :size].astype(bool)
    check_shape("batch.chunk.actions", actions, (rows, size, *state.spec.action.shape))
    check_shape("batch.chunk.inside", inside, (rows, size))
    return Chunk(actions.reshape(rows, size, -1).astype(jnp.float32), inside)


def filled(chunk: Chunk, others: Any) -> jax.Array:
    """Each chunk as one vector, with entries of `others` for its steps past the episode's end."""
    is_inside = jnp.broadcast_to(padded(chunk.inside, chunk.actions), chunk.actions.shape)
    return jnp.where(jax.lax.collapse(is_inside, 1), jax.lax.collapse(chunk.actions, 1), others)


def perceptron(hidden: tuple[int, ...], outputs: int) -> nn.Module:
    """The default network that takes noise."""
    return MLP(hidden, outputs, nn.gelu)


def init(key: jax.Array, state: Any) -> dict[str, PyTree]:
    """The weights of the `velocity`, and of any `encoder` of observations before it."""
    encoder_key, key = draws.split(key)
    params = supervised.init_encoder(encoder_key, state)
    features = supervised.features(state, params, blank(state.spec, 1))
    return params | {"velocity": _velocity(state, features).init(key)}


def loss(
    params: PyTree,
    state: Any,
    observation: PyTree,
    chunk: Chunk,
    noise: jax.Array,
    time: jax.Array,
    dropout_key: Any = None,
) -> jax.Array:
    """Each row's loss of flow matching, given its x₀ and its t.

    Steps past the end hold the last action. A robot plays them too, so they carry a little loss.
    """
    keys = (None, None) if dropout_key is None else draws.split(dropout_key)
    features = supervised.features(state, params, observation, keys[0])
    last = jnp.take_along_axis(chunk.actions, chunk.inside.sum(axis=1)[:, None, None] - 1, axis=1)
    actions = filled(chunk, jnp.tile(last[:, 0], (1, state.config.chunk_size)))
    between = (1 - time[:, None]) * noise + time[:, None] * actions
    inputs = features, between, time[:, None]
    velocity = _velocity(state, features).apply(params["velocity"], (), inputs, keys[1])[1]
    errors = jnp.square(velocity - (actions - noise)).reshape(chunk.actions.shape)
    weights = jnp.where(chunk.inside, 1, state.config.padding_weight)
    return jnp.mean(weights * errors.mean(axis=-1), axis=-1)


def follow(params: PyTree, state: Any, observation: PyTree, noise: jax.Array) -> jax.Array:
    """Where `flow_steps` Euler steps take some noise. Any leading axes are kept."""
    features, steps = supervised.features(state, params, observation), state.config.flow_steps

    def step(x: jax.Array, time: jax.Array) -> tuple[jax.Array, None]:
        inputs = features, x, jnp.full((*x.shape[:-1], 1), time)
        return x + _velocity(state, features).apply(params["velocity"], (), inputs)[1] / steps, None

    return jax.lax.scan(step, noise, jnp.arange(steps, dtype=jnp.float32) / steps)[0]


class Chunked(Policy):
    """Draws a chunk of actions from noise, and plays some of it before it draws again.

    Its memory is the actions that are still to come, and how many those are.

    Attributes:
        state: The algorithm's state.
        draw: From that, an observation and noise to a chunk in the env's units, as one vector.
        play_steps: How many of a chunk's actions it plays.
    """

    state: Any
    draw: Callable[[Any, PyTree, jax.Array], jax.Array] = struct.field(pytree_node=False)
    play_steps: int = struct.field(pytree_node=False)

    @property
    def spec(self) -> Spec:
        spec: Spec = self.state.spec
        return spec

    def noise_shape(self) -> tuple[int, ...]:
        return (width(self.state),)

    def initial_memory(self) -> PyTree:
        waiting = jnp.zeros((self.play_steps - 1, math.prod(self.spec.action.shape)), jnp.float32)
        return () if self.play_steps == 1 else (waiting, jnp.int32(0))

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        noise = draws.normal(key, self.noise_shape())
        return *self.act_on_noise(memory, noise, timestep), jnp.float32(jnp.nan)

    def act_on_noise(
        self, memory: PyTree, noise: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array]:
        space: Any = self.spec.action
        drawn = self.draw(self.state, timestep.observation, noise)
        actions = drawn.reshape(-1, space._size)[: self.play_steps]
        if self.play_steps > 1:
            waiting, left = memory
            actions = jnp.where(left > 0, jnp.concatenate([waiting, waiting[-1:]]), actions)
            memory = actions[1:], jnp.where(left > 0, left, self.play_steps) - 1
        return memory, jnp.clip(actions[0].reshape(space.shape), space.low, space.high)


def _velocity(state: Any, features: jax.Array) -> FeedForward:
    config, size = state.config, width(state)
    default = perceptron(config.hidden, size).clone(dtype=networks.compute_dtype(config))
    row = tuple(map(networks.floats, (features.shape[-1], size, 1)))
    return networks.feed_forward("velocity", config.velocity or default, row, size)
