"""An algorithm's networks, as its config describes them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct

from jaxrl.algorithms.parts.preprocessor import Preprocessor
from jaxrl.networks import CNN, MLP, Encoder, recurrent
from jaxrl.networks.cnn import Chain, has_image
from jaxrl.networks.interface import FeedForward, Network, PerAgent, Recurrent, WithAgentId
from jaxrl.types import PyTree

# From the hidden layers' widths and the number of outputs to a default module.
Default = Callable[..., nn.Module]


class Model(struct.PyTreeNode):
    """A network with its weights, as a function of raw observations with any leading axes."""

    params: PyTree
    preprocessor: Preprocessor
    network: Network = struct.field(pytree_node=False)

    @classmethod
    def of(cls, state: Any, network: Network, params: PyTree) -> "Model":
        return cls(params, state.preprocessor, network)

    def init(self, key: jax.Array) -> PyTree:
        """Returns initial weights, and refuses a network that cannot serve."""
        return self.network.init(key)

    def __call__(self, observation: PyTree, *others: PyTree, key: Any = None) -> jax.Array:
        """A feed-forward network's outputs. With `others`, it is given a tuple."""
        inputs = self.preprocessor(observation)
        outputs = self.network.apply(self.params, (), (inputs, *others) if others else inputs, key)
        return jnp.asarray(outputs[1])


def model(
    state: Any,
    name: str,
    module: nn.Module | None,
    params: PyTree,
    outputs: int = 1,
    default: Default = MLP,
    others: tuple[PyTree, ...] = (),
) -> Model:
    """The user's module, or else `default(config.hidden, outputs)` after any encoder.

    Args:
        state: The state, which need have no weights yet.
        name: What an error calls the network.
        module: The config's, or None.
        params: Its weights, or None before its `init`.
        outputs: How many numbers it gives for each row.
        default: The default module's class.
        others: The shapes of what it takes besides the observation, for one row.
    """
    config, row = state.config, state.preprocessor._row()
    row = (row, *others) if others else row
    if module is None:
        module = default(config.hidden, outputs)
        module = module.clone(dtype=dtype) if (dtype := compute_dtype(config)) else module
        module = module if (first := encoder(state)) is None else Chain((first, module))
    return Model.of(state, for_agents(state, feed_forward(name, module, row, outputs)), params)


def critic(state: Any, params: PyTree, default: Default = MLP) -> Model:
    """From observations and encoded actions to one value."""
    action = floats(state.spec.action._size)
    return model(state, "critic", state.config.critic, params, 1, default, (action,))


def feed_forward(name: str, module: nn.Module, row: PyTree, outputs: int) -> FeedForward:
    numbers = "one value" if outputs == 1 else f"{outputs} values"
    return FeedForward.of(module, row, outputs, f"{name} must give {numbers} per row")


def for_agents(state: Any, network: FeedForward, *, with_id: bool = True) -> Network:
    """A network as `agent_weights` says."""
    if state.config.agent_weights == "separate":
        return PerAgent(network, state.spec.num_agents)
    if with_id and state.config.agent_weights == "with_id":
        return WithAgentId(network, state.spec.num_agents)
    return network


def with_memory(state: Any, first: nn.Module | None, head: Network | None) -> Recurrent:
    """The config's cell, between any encoder and a head that takes `memory_row`."""
    config, (cell, width) = state.config, _cell(state.config)
    gates = None if cell is config.memory else width
    embedding = recurrent.Embedding(first, config.memory_size, gates)
    embed = for_agents(state, feed_forward("encoder", embedding, state.preprocessor._row(), width))
    separate = config.agent_weights == "separate"
    return Recurrent(embed, cell, width, head, state.spec.agent_shape, separate)


def memory_row(config: Any) -> jax.ShapeDtypeStruct:
    """The shape of the cell's output."""
    return floats(recurrent.output_size(*_cell(config)))


def encoder(state: Any, **options: Any) -> Encoder | None:
    """The default encoder, if there is an image or the config has `convolutions`."""
    config = state.config
    is_needed = config.convolutions or has_image(state.spec.observation, config.floats_as_images)
    return default_encoder(state.config, **options) if is_needed else None


def default_encoder(config: Any, **options: Any) -> Encoder:
    layers = config.convolutions or CNN.layers
    return Encoder(CNN(layers, config.encoder_width, compute_dtype(config), **options))


def compute_dtype(config: Any) -> str | None:
    """The `dtype` of default networks: None leaves them in float32."""
    return None if config.compute_dtype == "float32" else str(config.compute_dtype)


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _cell(config: Any) -> tuple[Any, int]:
    """The cell, and the size of its inputs."""
    if not isinstance(config.memory, str):
        return config.memory, config.memory_size
    kind = recurrent.CELLS[config.memory]
    return kind(config.memory_size), kind.gates * config.memory_size
