"""What algorithms that clone actions share: inputs, actions and the gradient step."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from jaxrl._helpers import sharding
from jaxrl._helpers.checks import check_choice, check_number, check_size
from jaxrl.algorithms.parts import schedules
from jaxrl.algorithms.parts.normalizing import Normalizer
from jaxrl.algorithms.parts.policies import best
from jaxrl.data import Window, columns
from jaxrl.data.steps import where
from jaxrl.networks import Categorical, Encoder, calling
from jaxrl.networks.cnn import has_image
from jaxrl.networks.distributions import Certain, allowed, check_bounded, from_unit, to_unit
from jaxrl.networks.mlp import flatten
from jaxrl.spaces import check_spec
from jaxrl.types import Box, Discrete, Distribution, PyTree, Spec


def check_settings(config: Any) -> None:
    """Checks the settings that the two configs have in common."""
    for name in ("learning_rate", "weight_decay"):
        check_number(name, getattr(config, name), 0)
    check_number("warmup_updates", config.warmup_updates, 0, integer=True)
    schedules.check_decay(config)
    check_number("dropout", config.dropout, 0, 0.99)
    check_number("top_fraction", config.top_fraction, high=1, above=0)
    if config.max_grad_norm is not None:
        check_number("max_grad_norm", config.max_grad_norm, above=0)
    for name in ("context", "batch_size"):
        check_size(name, getattr(config, name))
    check_choice("anchor", config.anchor, ("start", "end"))
    check_choice("replacement", config.replacement, (True, False))
    if not callable(config.optimizer):
        raise TypeError("optimizer must be a function of the learning rate, like optax.adam")
    if not isinstance(config.encoder, nn.Module | None):
        raise TypeError(f"encoder must be a flax.linen.Module instance, got {config.encoder!r}")


def check_spaces(name: str, spec: Spec) -> None:
    """Refuses a spec that the algorithm of this name cannot act in."""
    check_spec(spec)
    if spec.num_agents is not None:
        raise ValueError(f"{name} acts for one agent, but spec.num_agents is {spec.num_agents}")
    if spec.action == columns.NO_ACTIONS:
        raise ValueError(f"{name} learns from actions, and the data has none")
    if isinstance(spec.action, Box):
        check_bounded(f"{name}'s actions", spec.action)


def init_encoder(key: jax.Array, spec: Spec, config: Any) -> PyTree:
    """The parameters that `features` needs: `{"encoder": …}`, or none."""
    if (encoder := _encoder(spec, config)) is None:
        return {}
    inputs, _ = Normalizer.neutral(spec)(spec, blank(spec))
    return {"encoder": calling.init(encoder, key, inputs)}


def features(
    state: Any, params: PyTree, observation: PyTree, dropout_key: jax.Array | None = None
) -> jax.Array:
    """A vector for each raw observation: the encoder's output, or all its normalised entries."""
    if (encoder := _encoder(state.spec, state.config)) is None:
        return entries(state, observation)
    inputs, leading = state.normalizer(state.spec, observation)
    outputs = calling.apply(encoder, params["encoder"], inputs, dropout_key=dropout_key)
    if np.ndim(outputs) != 2 or len(outputs) != math.prod(leading):
        raise ValueError(
            f"encoder must give one vector per row, but gives {jax.tree.map(jnp.shape, outputs)} "
            f"for {math.prod(leading)} rows"
        )
    return jnp.reshape(outputs, (*leading, -1)).astype(jnp.float32)


def entries(state: Any, observation: PyTree) -> jax.Array:
    """Each raw observation, normalised and flattened."""
    inputs, leading = state.normalizer(state.spec, observation)
    return jnp.concatenate([flatten(x) for x in jax.tree.leaves(inputs)], 1).reshape(*leading, -1)


def blank(spec: Spec, *leading: int) -> PyTree:
    """Observations of raw zeros."""
    return jax.tree.map(lambda s: jnp.zeros((*leading, *s.shape), s.dtype), spec.observation)


def cleaned(space: Box | Discrete, batch: Window) -> Window:
    """Puts zeros in the padding, so that nothing there, not even NaN, can reach a gradient.

    An action that was taken against its mask counts as legal, or its loss would be infinite.
    """
    if batch.mask is not None:
        batch = batch.replace(mask=allowed(batch.mask) | (encode_action(space, batch.action) > 0))
    return jax.tree.map(lambda x: where(batch.valid, x, 0), batch)


def _encoder(spec: Spec, config: Any) -> nn.Module | None:
    return config.encoder or (Encoder() if has_image(spec.observation) else None)


def action_size(space: Box | Discrete) -> int:
    """How many numbers a network gives for an action."""
    return space.n if isinstance(space, Discrete) else math.prod(space.shape)


def encode_action(space: Box | Discrete, action: jax.Array) -> jax.Array:
    """Actions as vectors: one-hot, or with their bounds at −1 and 1."""
    if isinstance(space, Discrete):
        return jax.nn.one_hot(action - space.start, space.n, dtype=jnp.float32)
    return to_unit(space, action).reshape(*action.shape[: action.ndim - len(space.shape)], -1)


def predicted_action(space: Box | Discrete, outputs: jax.Array, mask: Any) -> jax.Array:
    """Logits that rule out the illegal actions, or continuous actions in [−1, 1]."""
    if isinstance(space, Box):
        return jnp.tanh(outputs)
    return outputs if mask is None else jnp.where(allowed(mask), outputs, -1e9)


def action_losses(
    space: Box | Discrete, predicted: jax.Array, target: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each action's loss and error: cross-entropy and a miss, or both the mean squared error."""
    if isinstance(space, Box):
        error = jnp.square(predicted - target).mean(axis=-1)
        return error, error
    missed = predicted.argmax(axis=-1) != target.argmax(axis=-1)
    return optax.softmax_cross_entropy(predicted, target), missed.astype(jnp.float32)


def distribution(
    space: Box | Discrete, outputs: jax.Array, mask: Any, temperature: jax.Array | None
) -> Distribution:
    """The best action for certain; or, given a temperature, a softmax over discrete actions."""
    if isinstance(space, Box):
        return Certain(from_unit(space, jnp.tanh(outputs).reshape(space.shape)), space)
    if temperature is None:
        return Categorical(jax.nn.one_hot(best(outputs, mask), space.n), space.start)
    legal = None if mask is None else allowed(mask)
    return Categorical(jax.nn.softmax(outputs / temperature, where=legal), space.start)


def temperature_of(explore: bool, temperature: Any) -> jax.Array | None:
    """Checks a policy's options, and returns what `distribution` takes."""
    check_number("temperature", temperature, above=0)
    return jnp.asarray(temperature, jnp.float32) if explore else None


def step(state: Any, grads: PyTree) -> tuple[Any, dict[str, jax.Array]]:
    """Clips, and takes the optimiser's step with decoupled weight decay at the scheduled rate."""
    config, norm = state.config, optax.tree.norm(grads)
    if config.max_grad_norm is not None:
        grads = optax.tree.scale(jnp.minimum(config.max_grad_norm / (norm + 1e-6), 1), grads)
    updates = schedules.count(state.updates, 1)
    rate = config.learning_rate * jnp.minimum(updates / jnp.maximum(config.warmup_updates, 1), 1)
    rate = schedules.decayed(rate, config, state.updates)
    steps, optimizer_state = config.optimizer(rate).update(
        grads, state.optimizer_state, state.params
    )
    decayed = optax.tree.scale(1 - rate * config.weight_decay, state.params)
    params = optax.apply_updates(decayed, steps)
    state = state.replace(params=params, optimizer_state=optimizer_state, updates=updates)
    return state, {"grad_norm": norm, "learning_rate": rate}


def summed_in_parts(function: Callable[[PyTree], PyTree], batch: PyTree, parts: int) -> PyTree:
    """`function(batch)`, for a function that is a sum over the batch's rows.

    A CPU takes the rows in `parts` equal parts, whose activations fit its cache, unless they are
    already split over devices.
    """

    def in_parts() -> PyTree:
        split = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), batch)
        shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], split))
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

        def add(total: PyTree, part: PyTree) -> tuple[PyTree, None]:
            return optax.tree.add(total, function(part)), None

        return jax.lax.scan(add, zeros, split, unroll=2)[0]  # Two parts run on two cores.

    if parts == 1 or sharding.is_splitting():
        return function(batch)
    function = jax.jit(function)  # So that it is traced once for each shape.
    return jax.lax.platform_dependent(cpu=in_parts, default=lambda: function(batch))
