"""One interface for all networks. Recurrence and per-agent weights wrap a feed-forward one."""

import abc
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.networks import modules, recurrent, statistics
from jaxrl.types import PyTree


class Network(abc.ABC):
    """From preprocessed inputs with any leading axes to outputs. It holds no weights.

    A `key` turns training mode on. Any `context` is for the innermost network.
    """

    @abc.abstractmethod
    def init(self, key: jax.Array) -> PyTree:
        """Returns the initial weights."""

    @abc.abstractmethod
    def apply(
        self, params: PyTree, memory: PyTree, inputs: PyTree, key: Any = None, **context: Any
    ) -> tuple[PyTree, Any]:
        """Returns the next memory, and the outputs."""

    def initial_memory(self) -> PyTree:
        """One env's memory at an episode's start. A feed-forward network's is empty."""
        return ()

    def unroll(
        self, params: PyTree, memory: PyTree, inputs: PyTree, ended: Any, key: Any, **context: Any
    ) -> Any:
        """Returns the outputs along sequences, whose leading axes are (sequence, step).

        `memory` is each sequence's first, or None at an episode's start. It starts afresh after
        the steps that have `ended`. A feed-forward network takes any leading axes.
        """
        return self.apply(params, memory, inputs, key, **context)[1]


@dataclasses.dataclass(frozen=True)
class FeedForward(Network):
    """A Flax module, which is given exactly one batch axis, and whose outputs are checked.

    Attributes:
        module: The module.
        row: The shapes and dtypes of one row of its inputs, as leaves and their structure.
        width: How many numbers it must give for each row.
        demand: What an error says of a module that gives something else.
    """

    module: nn.Module
    row: tuple[tuple[jax.ShapeDtypeStruct, ...], Any]
    width: int
    demand: str

    @classmethod
    def of(cls, module: nn.Module, row: PyTree, width: int, demand: str) -> "FeedForward":
        leaves, structure = jax.tree.flatten(row)  # A dict is not hashable.
        return cls(module, (tuple(leaves), structure), width, demand)

    def init(self, key: jax.Array) -> PyTree:
        blank = self.row[1].unflatten(np.zeros((1, *x.shape), x.dtype) for x in self.row[0])
        params = modules.init(self.module, key, jax.tree.map(jnp.asarray, blank))
        jax.eval_shape(self.apply, params, (), blank)
        return params

    def apply(
        self, params: PyTree, memory: PyTree, inputs: PyTree, key: Any = None, **context: Any
    ) -> tuple[PyTree, jax.Array]:
        leading, leaves = self.leading_axes(inputs), jax.tree.leaves(inputs)
        rows = math.prod(leading)
        merged = (x.reshape(rows, *row.shape) for x, row in zip(leaves, self.row[0], strict=True))
        outputs = modules.apply(self.module, params, self.row[1].unflatten(merged), dropout_key=key)
        if getattr(outputs, "shape", None) != (rows, self.width):
            found = jax.tree.map(jnp.shape, outputs)
            raise ValueError(f"{self.demand}, of shape {rows, self.width}, but gives {found}")
        return memory, jnp.reshape(outputs, (*leading, self.width)).astype(jnp.float32)

    def leading_axes(self, inputs: PyTree) -> tuple[int, ...]:
        shape = jnp.shape(jax.tree.leaves(inputs)[0])
        return shape[: len(shape) - self.row[0][0].ndim]


@dataclasses.dataclass(frozen=True)
class Named(Network):
    """A network whose weights are one entry of a dict."""

    name: str
    network: Network

    def init(self, key: jax.Array) -> PyTree:
        return {self.name: self.network.init(key)}

    def apply(
        self, params: PyTree, memory: PyTree, inputs: PyTree, key: Any = None, **context: Any
    ) -> tuple[PyTree, Any]:
        return self.network.apply(params[self.name], memory, inputs, key, **context)


@dataclasses.dataclass(frozen=True)
class PerAgent(Network):
    """Each agent has its own weights, along their first axis. The last leading axis is theirs."""

    network: FeedForward
    agents: int

    def init(self, key: jax.Array) -> PyTree:
        return jax.vmap(self.network.init)(draws.split(key, self.agents))

    def apply(
        self, params: PyTree, memory: PyTree, inputs: PyTree, key: Any = None, **context: Any
    ) -> tuple[PyTree, jax.Array]:
        def one(weights: PyTree, key: Any, inputs: PyTree) -> tuple[jax.Array, PyTree]:
            return statistics.recorded(lambda x: self.network.apply(x, (), inputs, key)[1], weights)

        keys = None if key is None else draws.split(key, self.agents)
        axis = len(_with_agent_axis(self.network, inputs, self.agents)) - 1
        each = jax.vmap(one, (0, 0, axis), (axis, 0))
        outputs, moved = each(statistics.unrecorded(params), keys, inputs)
        if key is not None and statistics.KEY in params:
            statistics.record(params[statistics.KEY], moved[statistics.KEY])
        return memory, outputs


@dataclasses.dataclass(frozen=True)
class WithAgentId(Network):
    """All agents share the weights, and the module takes the pair (inputs, one-hot id)."""

    network: FeedForward
    agents: int

    def init(self, key: jax.Array) -> PyTree:
        try:
            return self._paired().init(key)
        except Exception as error:
            error.add_note('With agent_weights="with_id", a network is given (inputs, one-hot id).')
            raise

    def apply(
        self, params: PyTree, memory: PyTree, inputs: PyTree, key: Any = None, **context: Any
    ) -> tuple[PyTree, jax.Array]:
        leading = _with_agent_axis(self.network, inputs, self.agents)
        ids = jnp.broadcast_to(jnp.eye(self.agents, dtype=jnp.float32), (*leading, self.agents))
        return self._paired().apply(params, memory, (inputs, ids), key)

    def _paired(self) -> FeedForward:
        own, ids = self.network, jax.ShapeDtypeStruct((self.agents,), jnp.float32)
        row = own.row[1].unflatten(own.row[0]), ids
        return FeedForward.of(own.module, row, own.width, own.demand)


@dataclasses.dataclass(frozen=True)
class Recurrent(Network):
    """A cell before a network: hₜ = cell(hₜ₋₁, embed(inputsₜ)), and outputsₜ = head(hₜ).

    Its weights are the head's dict, with the embedding's and the cell's under `memory`.

    Attributes:
        embed: From the inputs to the cell's.
        cell: A Flax cell, which takes one batch axis.
        width: The size of the cell's inputs.
        head: What takes the cell's output. Without one, that is the output.
        agents: The agent axis, or none. Each agent has a memory of its own.
        separate: Whether each has its own weights too.
    """

    embed: Network
    cell: Any
    width: int
    head: Network | None
    agents: tuple[int, ...]
    separate: bool

    def init(self, key: jax.Array) -> PyTree:
        params = {}
        if self.head is not None:
            head_key, key = draws.split(key)
            params = self.head.init(head_key)
        embed_key, cell_key = draws.split(key)
        first = functools.partial(recurrent.initial_weights, self.cell, self.width)
        if self.separate:
            first, cell_key = jax.vmap(first), draws.split(cell_key, self.agents)
        return params | {"memory": {"embed": self.embed.init(embed_key), "cell": first(cell_key)}}

    def initial_memory(self) -> PyTree:
        one = recurrent.first_carry(self.cell, 1, self.width)
        return jax.tree.map(lambda x: jnp.broadcast_to(x[0], self.agents + x.shape[1:]), one)

    def apply(
        self, params: PyTree, memory: PyTree, inputs: PyTree, key: Any = None, **context: Any
    ) -> tuple[PyTree, Any]:
        def step(weights: PyTree, memory: PyTree, x: jax.Array) -> Any:
            leading = x.shape[:-1]
            rows = jax.tree.map(lambda y: y.reshape(-1, *y.shape[len(leading) :]), (memory, x))
            found = recurrent.step(self.cell, weights, *rows)
            return jax.tree.map(lambda y: y.reshape(leading + y.shape[1:]), found)

        embed_key, head_key = (None, None) if key is None else draws.split(key)
        x = self.embed.apply(params["memory"]["embed"], (), inputs, embed_key)[1]
        each = jax.vmap(step, (0, x.ndim - 2, x.ndim - 2), x.ndim - 2) if self.separate else step
        memory, output = each(params["memory"]["cell"], memory, x)
        return memory, self._headed(params, output, head_key, context)

    def unroll(
        self, params: PyTree, memory: PyTree, inputs: PyTree, ended: Any, key: Any, **context: Any
    ) -> Any:
        if memory is None:
            memory = jax.tree.map(
                lambda x: jnp.repeat(x[None], len(ended), 0), self.initial_memory()
            )
        embed_key, head_key = (None, None) if key is None else draws.split(key)
        inputs, ended = jax.tree.map(lambda x: x.swapaxes(0, 1), (inputs, ended))
        x = self.embed.apply(params["memory"]["embed"], (), inputs, embed_key)[1]
        unroll, weights = functools.partial(recurrent.unroll, self.cell), params["memory"]["cell"]
        if self.separate:
            outputs = jax.vmap(unroll, (0, 1, 2, None), 2)(weights, memory, x, ended)
        elif self.agents:  # Each agent's sequence is a row of its own.
            memory = jax.tree.map(lambda own: jax.lax.collapse(own, 0, 2), memory)
            rows = jax.lax.collapse(x, 1, 3), jnp.repeat(ended, self.agents[0], axis=1)
            outputs = unroll(weights, memory, *rows).reshape(*x.shape[:-1], -1)
        else:
            outputs = unroll(weights, memory, x, ended)
        return self._headed(params, outputs.swapaxes(0, 1), head_key, context)

    def _headed(self, params: PyTree, output: jax.Array, key: Any, context: Any) -> Any:
        return (
            output if self.head is None else self.head.apply(params, (), output, key, **context)[1]
        )


def _with_agent_axis(network: FeedForward, inputs: PyTree, agents: int) -> tuple[int, ...]:
    if (leading := network.leading_axes(inputs))[-1:] != (agents,):
        shape = jnp.shape(jax.tree.leaves(inputs)[0])
        raise ValueError(f"observation has shape {shape}, which lacks an axis of {agents} agents")
    return leading
