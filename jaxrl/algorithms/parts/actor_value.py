"""An actor and a value network, which may share an encoder or a memory."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import networks
from jaxrl.networks import CNN, Encoder, modules
from jaxrl.networks.cnn import Chain, has_image, is_large
from jaxrl.networks.interface import Named, Network
from jaxrl.networks.mlp import OrthogonalMLP
from jaxrl.types import PyTree

_ACTIVATIONS = {"tanh": jnp.tanh, "relu": nn.relu}


def init(state: Any, actor_key: jax.Array, value_key: jax.Array) -> dict[str, PyTree]:
    """The initial weights: of `actor`, `value` and any `memory`, or of the one `shared` network."""
    if _is_shared(state.config):
        return dict(_network(state, "shared", "actor", "value").init(actor_key))
    return dict(actor(state).init(actor_key) | _value(state).init(value_key))


def actor(state: Any) -> Network:
    """From inputs to the parameters of the actions' distribution."""
    name = "shared" if _is_shared(state.config) else "actor"
    return _after_any_memory(state, _network(state, name, "actor"))


def value(state: Any) -> Network:
    """From inputs, with any `global_inputs` as context, to the value."""
    return _after_any_memory(state, _value(state))


def both(state: Any) -> Network:
    """Likewise to the actor's outputs and the value, with one pass through what they share."""
    if _is_shared(state.config):
        return _Shared(_network(state, "shared", "actor", "value"))
    return _after_any_memory(state, _Apart(_network(state, "actor", "actor"), _value(state)))


@dataclasses.dataclass(frozen=True)
class _Shared(Network):
    joined: Network

    def init(self, key: jax.Array) -> PyTree:
        return self.joined.init(key)

    def apply(
        self, params: PyTree, memory: PyTree, inputs: PyTree, key: Any = None, **context: Any
    ) -> tuple[PyTree, Any]:
        outputs = self.joined.apply(params, memory, inputs, key)[1]
        return memory, (outputs[..., :-1], outputs[..., -1])


@dataclasses.dataclass(frozen=True)
class _Apart(Network):
    actor: Network
    value: Network

    def init(self, key: jax.Array) -> PyTree:
        actor_key, value_key = draws.split(key)
        return self.actor.init(actor_key) | self.value.init(value_key)

    def apply(
        self, params: PyTree, memory: PyTree, inputs: PyTree, key: Any = None, **context: Any
    ) -> tuple[PyTree, Any]:
        keys = (None, None) if key is None else draws.split(key)
        outputs = self.actor.apply(params, memory, inputs, keys[0])[1]
        return memory, (outputs, self.value.apply(params, memory, inputs, keys[1], **context)[1])


@dataclasses.dataclass(frozen=True)
class _Value(Network):
    """`rank` is that of an input's first leaf. `global_row` has the leaves that all agents see."""

    network: Network
    rank: int
    global_row: tuple[jax.ShapeDtypeStruct, ...]
    agents: tuple[int, ...]

    def init(self, key: jax.Array) -> PyTree:
        return self.network.init(key)

    def apply(
        self, params: PyTree, memory: PyTree, inputs: PyTree, key: Any = None, **context: Any
    ) -> tuple[PyTree, Any]:
        if self.global_row:
            shape = jax.tree.leaves(inputs)[0].shape
            leading = shape[: len(shape) - self.rank]
            once = (*leading[: len(leading) - len(self.agents)], *[1] * len(self.agents))
            leaves = zip(jax.tree.leaves(context["global_inputs"]), self.global_row, strict=True)
            shown = [
                jnp.broadcast_to(x.reshape(once + y.shape), leading + y.shape) for x, y in leaves
            ]
            inputs = inputs, shown
        return memory, self.network.apply(params, memory, inputs, key)[1][..., 0]


class _Headed(nn.Module):
    """An encoder, and the outputs of its heads side by side. Either head may be absent."""

    encoder: nn.Module
    actor: nn.Module | None
    value: nn.Module | None

    def __call__(self, inputs: PyTree, train: bool = False) -> jax.Array:
        features = self.encoder(inputs, **modules.mode(self.encoder, train))
        heads = [head for head in (self.actor, self.value) if head is not None]
        return jnp.concatenate([head(features, **modules.mode(head, train)) for head in heads], 1)


def _value(state: Any) -> Network:
    network = _network(state, "shared" if _is_shared(state.config) else "value", "value")
    of_all = tuple(jax.tree.leaves(_global_row(state))) if state.config.global_critic else ()
    return _Value(network, jax.tree.leaves(_row(state))[0].ndim, of_all, state.spec.agent_shape)


def _network(state: Any, name: str, *heads: str) -> Network:
    """The feed-forward network whose weights have this name, with these heads."""
    config, row, size = state.config, _row(state), state.spec.action._size
    is_global = "value" in heads and config.global_critic
    row = (row, _global_row(state)) if is_global else row
    mlp = functools.partial(
        OrthogonalMLP,
        config.hidden,
        activation=_ACTIVATIONS[config.activation],
        dtype=networks.compute_dtype(config),
    )
    # Small last weights make the first policy nearly uniform, or nearly centred.
    own = {
        "actor": config.actor or mlp(size, last_gain=0.01, squash=config.squash_means),
        "value": config.value or mlp(1, last_gain=1.0),
    }
    module, seen = own[heads[0]], (state.spec.observation, state.spec.global_state)
    if config.memory is None and _has_encoder(config):
        given = None if is_global else config.encoder  # That is for one agent's observations.
        first = given or networks.default_encoder(config, orthogonal=True)
        module = _Headed(first, *(own[head] if head in heads else None for head in own))
    elif (
        module not in (config.actor, config.value)
        and is_large(row)
        and has_image(seen, config.floats_as_images)
    ):
        # After a memory, only a global critic sees images, and the config's encoder is the cell's.
        plain = Encoder(CNN(dtype=networks.compute_dtype(config)))
        module = Chain((plain if config.memory else networks.default_encoder(config), module))
    outputs = size * ("actor" in heads) + ("value" in heads)
    network = networks.feed_forward(heads[0], module, row, outputs)
    return Named(name, networks.for_agents(state, network, with_id=config.memory is None))


def _after_any_memory(state: Any, head: Network) -> Network:
    if (config := state.config).memory is None:
        return head
    first = config.encoder or networks.encoder(state, orthogonal=True)
    if first is None and config.share_encoder:
        first = networks.default_encoder(config, orthogonal=True)
    return networks.with_memory(state, first, head)


def _row(state: Any) -> PyTree:
    config = state.config
    return state.preprocessor._row() if config.memory is None else networks.memory_row(config)


def _global_row(state: Any) -> PyTree:
    """Without a global state, all agents' inputs stand in for one, with images like a stack."""
    if state.global_preprocessor is not None:
        return state.global_preprocessor._row()

    def side_by_side(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        agents = state.spec.num_agents
        return x.update(shape=(agents, *x.shape) if x.ndim > 1 else (agents * x.size,))

    return jax.tree.map(side_by_side, state.preprocessor._row())


def _is_shared(config: Any) -> bool:
    return bool(config.share_encoder and config.memory is None and not config.global_critic)


def _has_encoder(config: Any) -> bool:
    return bool(config.share_encoder or config.convolutions or config.encoder is not None)
