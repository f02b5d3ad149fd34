"""The `memory` setting: a recurrent cell between the observations and an algorithm's networks.

    hₜ = cell(hₜ₋₁, embed(oₜ)),    with hₜ₋₁ afresh where step t − 1 ended an episode

The networks after it take the cell's output in place of an observation.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import struct

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import networks, teams
from jaxrl.algorithms.parts.batches import check_shape
from jaxrl.algorithms.parts.observations import Normalizer, input_spaces, normalized
from jaxrl.networks import recurrent
from jaxrl.spaces import check_structure
from jaxrl.types import Box, Distribution, Policy, PyTree, Spec, TimeStep, Transition


class Memory(struct.PyTreeNode):
    """An embedding and a cell, with their weights. Inputs are normalised, with any leading axes.

    Attributes:
        embed: From inputs to the cell's.
        params: The cell's weights.
        cell: A Flax cell, which takes one batch axis.
        width: The size of the cell's inputs.
        agents: The agent axis, or none. Each agent has a memory of its own.
        separate: Whether each has its own weights too.
    """

    embed: Any
    params: PyTree
    cell: Any = struct.field(pytree_node=False)
    width: int = struct.field(pytree_node=False)
    agents: tuple[int, ...] = struct.field(pytree_node=False)
    separate: bool = struct.field(pytree_node=False)

    def init(self, key: jax.Array) -> PyTree:
        """Returns first weights."""
        embed_key, cell_key = draws.split(key)
        first = functools.partial(_first_weights, self.cell, self.width)
        if self.separate:
            cell = jax.vmap(first)(draws.split(cell_key, self.agents))
        else:
            cell = first(cell_key)
        return {"embed": self.embed.init(embed_key), "cell": cell}

    def initial(self) -> PyTree:
        """One env's memory at an episode's start."""
        one = recurrent.first_carry(self.cell, 1, self.width)
        return jax.tree.map(lambda x: jnp.broadcast_to(x[0], self.agents + x.shape[1:]), one)

    def step(self, memory: PyTree, inputs: PyTree) -> tuple[PyTree, jax.Array]:
        """Returns the new memory, and the cell's output."""

        def call(params: PyTree, memory: PyTree, x: jax.Array) -> Any:
            leading = x.shape[:-1]
            rows = jax.tree.map(lambda y: y.reshape(-1, *y.shape[len(leading) :]), (memory, x))
            found = recurrent.step(self.cell, params, *rows)
            return jax.tree.map(lambda y: y.reshape(leading + y.shape[1:]), found)

        x = self.embed(inputs)
        each = jax.vmap(call, (0, x.ndim - 2, x.ndim - 2), x.ndim - 2) if self.separate else call
        after, output = each(self.params, memory, x)
        return after, output

    def unroll(
        self, memory: PyTree, inputs: PyTree, ended: jax.Array, dropout_key: Any = None
    ) -> jax.Array:
        """Returns the cell's output at each step of some sequences.

        Args:
            memory: Each sequence's before its first step, or None if that starts an episode.
            inputs: With leading axes (sequence, step).
            ended: The steps after which the memory starts afresh, with the same axes.
            dropout_key: A key for the encoder's dropout.
        """
        if memory is None:
            memory = jax.tree.map(lambda x: jnp.repeat(x[None], len(ended), 0), self.initial())
        inputs, ended = jax.tree.map(lambda x: x.swapaxes(0, 1), (inputs, ended))
        x, unroll = self.embed(inputs, dropout_key), functools.partial(recurrent.unroll, self.cell)
        if self.separate:
            outputs = jax.vmap(unroll, (0, 1, 2, None), 2)(self.params, memory, x, ended)
        elif self.agents:  # Each agent's sequence is a row of its own.
            memory = jax.tree.map(lambda own: jax.lax.collapse(own, 0, 2), memory)
            rows = jax.lax.collapse(x, 1, 3), jnp.repeat(ended, self.agents[0], axis=1)
            outputs = unroll(self.params, memory, *rows).reshape(*x.shape[:-1], -1)
        else:
            outputs = unroll(self.params, memory, x, ended)
        return outputs.swapaxes(0, 1)


def of(config: Any, spec: Spec, params: PyTree, encoder: nn.Module | None) -> Memory:
    """The config's memory. `params` are from its `init`, or None before that."""
    cell, width = _cell(config)
    gates = None if cell is config.memory else width
    embedding = recurrent.Embedding(encoder, config.memory_size, gates)
    own = params or {}
    embed = networks.function(
        config, "encoder", embedding, own.get("embed"), input_spaces(spec), width
    )
    embed, separate = teams.for_agents(config, spec, embed), teams.are_separate(config)
    return Memory(embed, own.get("cell"), cell, width, spec.agent_shape, separate)


def outputs(config: Any) -> Box:
    """The space of the cell's output."""
    return _outputs(*_cell(config))


def check_recorded(memory: Memory, batch: Transition) -> None:
    """Checks that a batch has what a policy with this memory held before each step."""
    if batch.memory is None:
        raise ValueError(
            "batch.memory is missing; with config.memory, a batch comes from this algorithm's own "
            "policy, through a loop or jaxrl.loops.rollout"
        )
    like = jax.eval_shape(memory.initial)
    check_structure("batch.memory", batch.memory, like)
    for given, own in zip(*map(jax.tree.leaves, (batch.memory, like)), strict=True):
        check_shape("batch.memory", given, (len(batch.terminated), *own.shape))


def now_and_next(memory: Memory, batch: Transition, inputs: PyTree, later: PyTree) -> Any:
    """The cell's outputs at each row's observation and at its next one, which no reset precedes."""
    after, output = memory.step(batch.memory, inputs)
    return output, memory.step(after, later)[1]


def replayed(memory: Memory, rows: Any, dropout_key: Any) -> tuple[jax.Array, Any]:
    """The cell's outputs along a minibatch of sequences, and a key for the dropout after it."""
    own_key, key = (None, None) if dropout_key is None else draws.split(dropout_key)
    ended = jnp.logical_or(rows.terminated, rows.truncated)
    return memory.unroll(rows.memory, rows.inputs, ended, own_key), key


class Remembering(Policy):
    """Shows `head` the cell's output in place of the observation.

    Its memory is the pair of the cell's, and any that `head` has.
    """

    memory: Memory
    head: Policy
    normalizer: Normalizer
    spec: Spec = struct.field(pytree_node=False)

    def initial_memory(self) -> PyTree:
        return self.memory.initial(), self.head.initial_memory()

    def _recorded(self, memory: PyTree) -> PyTree:
        return memory[0]

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        return self.head.distribution(memory[1], self._look(memory[0], timestep)[1])

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        held, shown = self._look(memory[0], timestep)
        of_head, action, log_prob = self.head.act(memory[1], key, shown)
        return (held, of_head), action, log_prob

    def _look(self, held: PyTree, timestep: TimeStep) -> tuple[PyTree, TimeStep]:
        inputs = normalized(self, timestep.observation)
        leaf, space = jax.tree.leaves(inputs)[0], jax.tree.leaves(input_spaces(self.spec))[0]
        if (leading := leaf.shape[: leaf.ndim - len(space.shape)]) != self.spec.agent_shape:
            raise ValueError(
                f"a policy with memory acts for one env, but observation has leading axes {leading}"
            )
        held, output = self.memory.step(held, inputs)
        return held, timestep.replace(observation=output)


def _cell(config: Any) -> tuple[Any, int]:
    """The cell, and the size of its inputs."""
    if not isinstance(config.memory, str):
        return config.memory, config.memory_size
    kind = recurrent.CELLS[config.memory]
    return kind(config.memory_size), kind.gates * config.memory_size


def _first_weights(cell: Any, width: int, key: jax.Array) -> PyTree:
    carry, inputs = recurrent.first_carry(cell, 1, width), jnp.zeros((1, width), jnp.float32)
    variables = dict(cell.init(key, carry, inputs))
    params = variables.pop("params", {})
    if variables:
        raise ValueError(f"memory keeps {sorted(variables)}, but a cell may keep only 'params'")
    return params


@functools.cache
def _outputs(cell: Any, width: int) -> Box:
    def first_step() -> Any:
        carry, inputs = recurrent.first_carry(cell, 1, width), jnp.zeros((1, width), jnp.float32)
        return carry, cell.init_with_output(jax.random.key(0), carry, inputs)[0]

    carry, result = jax.eval_shape(first_step)
    shapes = jax.tree.map(jnp.shape, (carry, result))
    is_pair = isinstance(result, tuple) and len(result) == 2 and shapes[1][0] == shapes[0]
    if not is_pair or getattr(result[1], "shape", ())[:-1] != (1,):
        raise ValueError(
            "memory must return its new carry, in the shapes of the old, and a vector for each "
            f"row; from a carry of {shapes[0]} it gives {shapes[1]}"
        )
    return Box(-np.inf, np.inf, result[1].shape[1:])
