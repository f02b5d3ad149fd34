"""An actor and a value network, which may share an encoder or a memory."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import memory, networks, teams
from jaxrl.algorithms.parts.actions import action_size
from jaxrl.algorithms.parts.observations import input_spaces
from jaxrl.networks import calling
from jaxrl.networks.cnn import CNN, Encoder, has_image
from jaxrl.networks.function import Function
from jaxrl.networks.mlp import OrthogonalMLP
from jaxrl.types import PyTree, Spec

_ACTIVATIONS = {"tanh": jnp.tanh, "relu": nn.relu}


class _Headed(nn.Module):
    """An encoder, and the outputs of its heads side by side. Either head may be absent."""

    encoder: nn.Module
    actor: nn.Module | None
    value: nn.Module | None

    def __call__(self, inputs: PyTree, train: bool = False) -> jax.Array:
        features = self.encoder(inputs, **calling.mode(self.encoder, train))
        heads = [head for head in (self.actor, self.value) if head is not None]
        return jnp.concatenate([head(features, **calling.mode(head, train)) for head in heads], 1)


def init(config: Any, spec: Spec, actor_key: jax.Array, value_key: jax.Array) -> dict[str, PyTree]:
    """The first weights: of `actor`, `value` and any `memory`, or of the one `shared` network."""
    if _is_shared(config):
        return {"shared": _shared(config, spec, None).init(actor_key)}
    params = {}
    if config.memory is not None:
        actor_key, memory_key = draws.split(actor_key)
        params["memory"] = memory_of(config, spec, {}).init(memory_key)
    return params | {
        "actor": actor(config, spec, {}).init(actor_key),
        "value": _value(config, spec, {}).init(value_key),
    }


def memory_of(config: Any, spec: Spec, params: dict[str, PyTree]) -> memory.Memory:
    """What comes before both networks, if the config has a memory."""
    is_encoded = _has_encoder(config) or has_image(spec.observation)
    encoder = (config.encoder or _default_encoder(config)) if is_encoded else None
    return memory.of(config, spec, params.get("memory"), encoder)


def actor(config: Any, spec: Spec, params: dict[str, PyTree]) -> Any:
    """From normalised observations, or a memory's output, to the actions' distribution."""
    weights, spaces = params.get("shared", params.get("actor")), _spaces(config, spec)
    if _has_encoder(config) and config.memory is None:
        function = _headed(config, spec, weights, spaces, actor=True, value=False)
    else:
        size = action_size(spec.action)
        function = networks.network(config, "actor", weights, spaces, size, _default_actor(config))
    return teams.for_agents(config, spec, function, with_id=config.memory is None)


def value(
    config: Any,
    spec: Spec,
    params: dict[str, PyTree],
    inputs: PyTree,
    global_inputs: PyTree,
    dropout_key: Any = None,
) -> jax.Array:
    """The values of what the actor is given. A global critic also takes `global_inputs`."""
    if config.global_critic:
        leaf, space = jax.tree.leaves(inputs)[0], jax.tree.leaves(_spaces(config, spec))[0]
        leading = leaf.shape[: leaf.ndim - len(space.shape)]
        inputs = inputs, teams.shown_to_each(_global_spaces(spec), global_inputs, leading, spec)
    return jnp.asarray(_value(config, spec, params)(inputs, dropout_key)[..., 0])


def both(
    config: Any,
    spec: Spec,
    params: dict[str, PyTree],
    inputs: PyTree,
    global_inputs: PyTree,
    dropout_key: Any,
) -> tuple[jax.Array, jax.Array]:
    """The actor's outputs and the values, from one pass through any encoder that they share."""
    if _is_shared(config):
        joined = _shared(config, spec, params["shared"])(inputs, dropout_key)
        return joined[..., :-1], joined[..., -1]
    keys = (None, None) if dropout_key is None else draws.split(dropout_key)
    outputs = actor(config, spec, params)(inputs, keys[0])
    return outputs, value(config, spec, params, inputs, global_inputs, keys[1])


def _value(config: Any, spec: Spec, params: dict[str, PyTree]) -> Any:
    weights, spaces = params.get("shared", params.get("value")), _spaces(config, spec)
    if config.global_critic:
        spaces = spaces, _global_spaces(spec)
    if _has_encoder(config) and config.memory is None:
        function = _headed(config, spec, weights, spaces, actor=False, value=True)
    else:
        function = networks.network(config, "value", weights, spaces, 1, _default_value(config))
    return teams.for_agents(config, spec, function, with_id=config.memory is None)


def _shared(config: Any, spec: Spec, weights: PyTree) -> Any:
    function = _headed(config, spec, weights, input_spaces(spec), actor=True, value=True)
    return teams.for_agents(config, spec, function)


def _spaces(config: Any, spec: Spec) -> PyTree:
    return input_spaces(spec) if config.memory is None else memory.outputs(config)


def _global_spaces(spec: Spec) -> PyTree:
    """Without a global state, all agents' observations stand in for one."""
    if spec.global_state is not None:
        return input_spaces(teams.global_spec(spec))
    return teams.side_by_side(input_spaces(spec), *spec.agent_shape)


def _is_shared(config: Any) -> bool:
    return bool(config.share_encoder and config.memory is None and not config.global_critic)


def _has_encoder(config: Any) -> bool:
    return bool(config.share_encoder or config.convolutions or config.encoder is not None)


def _default_value(config: Any) -> Callable[..., nn.Module]:
    return functools.partial(
        OrthogonalMLP, activation=_ACTIVATIONS[config.activation], last_gain=1.0
    )


def _default_actor(config: Any) -> Callable[..., nn.Module]:
    """Small last weights make the first policy nearly uniform, or nearly centred."""
    return functools.partial(_default_value(config), last_gain=0.01, squash=config.squash_means)


def _default_encoder(config: Any) -> Encoder:
    dtype = networks.compute_dtype(config)
    return Encoder(CNN(config.convolutions or CNN.layers, config.encoder_width, dtype, True))


def _headed(
    config: Any, spec: Spec, weights: PyTree, spaces: PyTree, *, actor: bool, value: bool
) -> Function:
    size, dtype = action_size(spec.action), networks.compute_dtype(config)
    is_global = value and config.global_critic  # A user's encoder is for one agent's observations.
    module = _Headed(
        (None if is_global else config.encoder) or _default_encoder(config),
        (config.actor or _default_actor(config)(config.hidden, size, dtype=dtype))
        if actor
        else None,
        (config.value or _default_value(config)(config.hidden, 1, dtype=dtype)) if value else None,
    )
    name = "actor" if actor else "value"
    return networks.function(config, name, module, weights, spaces, size * actor + value)
