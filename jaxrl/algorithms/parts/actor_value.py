"""An actor and a value network, which may share an encoder."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxrl.algorithms.parts import networks
from jaxrl.algorithms.parts.actions import action_size
from jaxrl.algorithms.parts.observations import input_spaces
from jaxrl.networks import calling
from jaxrl.networks.cnn import CNN, Encoder
from jaxrl.networks.function import Function
from jaxrl.networks.mlp import OrthogonalMLP
from jaxrl.types import PyTree, Spec

# Small last weights make the first policy nearly uniform, or nearly centred.
_ACTOR = functools.partial(OrthogonalMLP, activation=jnp.tanh, last_gain=0.01)
_VALUE = functools.partial(OrthogonalMLP, activation=jnp.tanh, last_gain=1.0)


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
    """The first weights: of `actor` and `value`, or of the one `shared` network."""
    if config.share_encoder:
        return {"shared": _headed(config, spec, None, actor=True, value=True).init(actor_key)}
    return {
        "actor": actor(config, spec, {}).init(actor_key),
        "value": value(config, spec, {}).init(value_key),
    }


def actor(config: Any, spec: Spec, params: dict[str, PyTree]) -> Function:
    """From normalised observations to the parameters of the actions' distribution."""
    weights = params.get("shared", params.get("actor"))
    if _has_encoder(config):
        return _headed(config, spec, weights, actor=True, value=False)
    return networks.actor(config, spec, weights, _ACTOR)


def value(config: Any, spec: Spec, params: dict[str, PyTree]) -> Function:
    """From normalised observations to one value."""
    weights = params.get("shared", params.get("value"))
    if _has_encoder(config):
        return _headed(config, spec, weights, actor=False, value=True)
    return networks.value(config, spec, weights, _VALUE)


def both(
    config: Any, spec: Spec, params: dict[str, PyTree], inputs: PyTree, dropout_key: Any
) -> tuple[jax.Array, jax.Array]:
    """The actor's outputs and the values, from one pass through any encoder that they share."""
    if config.share_encoder:
        joined = _headed(config, spec, params["shared"], actor=True, value=True)(
            inputs, dropout_key
        )
        return joined[..., :-1], joined[..., -1]
    keys = (None, None) if dropout_key is None else jax.random.split(dropout_key)
    outputs = actor(config, spec, params)(inputs, keys[0])
    return outputs, value(config, spec, params)(inputs, keys[1])[..., 0]


def _has_encoder(config: Any) -> bool:
    return bool(config.share_encoder or config.convolutions or config.encoder is not None)


def _headed(config: Any, spec: Spec, weights: PyTree, *, actor: bool, value: bool) -> Function:
    size, dtype = action_size(spec.action), networks.compute_dtype(config)
    cnn = CNN(config.convolutions or CNN.layers, config.encoder_width, dtype, orthogonal=True)
    module = _Headed(
        config.encoder or Encoder(cnn),
        (config.actor or _ACTOR(config.hidden, size, dtype=dtype)) if actor else None,
        (config.value or _VALUE(config.hidden, 1, dtype=dtype)) if value else None,
    )
    name = "actor" if actor else "value"
    return networks.function(
        config, name, module, weights, input_spaces(spec), size * actor + value
    )
