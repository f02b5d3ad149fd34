"""Recurrent cells, with PyTorch's equations and order of gates.

Each takes its inputs already multiplied by their weights, `gates` numbers for each unit. That
product does not depend on the memory, so it is made for all steps at once, outside the scan.
"""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from jaxrl._helpers.trees import padded
from jaxrl.networks import modules
from jaxrl.networks.mlp import joined, orthogonal
from jaxrl.networks.normalized import LAYER_NORM_EPSILON
from jaxrl.types import PyTree

# At first, units keep what they hold for 2 to this many steps (Tallec and Ollivier, 2018).
_LONGEST_MEMORY = 64


class Embedding(nn.Module):
    """From observations to a cell's inputs: any encoder, then linear → layer norm → ReLU.

    Attributes:
        encoder: A network that gives a vector for each row; without one, inputs are flattened.
        width: That of the linear layer.
        outputs: If set, the width of a further linear layer: a built-in cell's input weights.
    """

    encoder: nn.Module | None
    width: int
    outputs: int | None

    @nn.compact
    def __call__(self, inputs: PyTree, train: bool = False) -> jax.Array:
        if self.encoder is not None:
            inputs = self.encoder(inputs, **modules.mode(self.encoder, train))
        x = nn.Dense(self.width, name="embed", kernel_init=orthogonal(1.0))(joined(inputs))
        x = nn.relu(nn.LayerNorm(LAYER_NORM_EPSILON, name="norm")(x))
        if self.outputs is None:
            return x
        return nn.Dense(self.outputs, name="gates", kernel_init=orthogonal(1.0))(x)


class _Cell(nn.Module):
    """A cell whose output h is the last array in its memory, and enters its gates as h · W + b."""

    features: int
    gates: ClassVar[int]

    @nn.compact
    def __call__(self, memory: PyTree, inputs: jax.Array) -> tuple[PyTree, jax.Array]:
        def first_bias(key: jax.Array, shape: Any, dtype: Any = None) -> jax.Array:
            bias = np.zeros((self.gates, self.features))  # The second gate is what is kept.
            bias[1] = np.linspace(0, np.log(_LONGEST_MEMORY - 1), self.features)
            return jnp.asarray(bias.ravel(), dtype)

        first: dict[str, Any] = {"kernel_init": orthogonal(1.0), "bias_init": first_bias}
        layer = nn.Dense(self.gates * self.features, name="recurrent", **first)
        memory = self.advance(memory, inputs, layer(_output(memory)))
        return memory, _output(memory)

    @staticmethod
    def advance(memory: PyTree, new: jax.Array, old: jax.Array) -> PyTree:
        """The next memory, given the inputs' part of the gates and the memory's."""
        raise NotImplementedError


class GRU(_Cell):
    """The gated recurrent unit (Cho et al., 2014)."""

    gates: ClassVar[int] = 3

    @nn.nowrap
    def initialize_carry(self, key: jax.Array, input_shape: tuple[int, ...]) -> jax.Array:
        return jnp.zeros((input_shape[0], self.features), jnp.float32)

    @staticmethod
    def advance(memory: PyTree, new: jax.Array, old: jax.Array) -> PyTree:
        x, h = jnp.split(new, 3, axis=1), jnp.split(old, 3, axis=1)
        reset, keep = nn.sigmoid(x[0] + h[0]), nn.sigmoid(x[1] + h[1])
        return (1 - keep) * jnp.tanh(x[2] + reset * h[2]) + keep * memory


class LSTM(_Cell):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997). It holds the pair (c, h)."""

    gates: ClassVar[int] = 4

    @nn.nowrap
    def initialize_carry(self, key: jax.Array, input_shape: tuple[int, ...]) -> PyTree:
        return (jnp.zeros((input_shape[0], self.features), jnp.float32),) * 2

    @staticmethod
    def advance(memory: PyTree, new: jax.Array, old: jax.Array) -> PyTree:
        write, keep, content, read = jnp.split(new + old, 4, axis=1)
        cell = nn.sigmoid(keep) * memory[0] + nn.sigmoid(write) * jnp.tanh(content)
        return cell, nn.sigmoid(read) * jnp.tanh(cell)


CELLS: dict[str, type[GRU | LSTM]] = {"gru": GRU, "lstm": LSTM}


def first_carry(cell: Any, rows: int, width: int) -> PyTree:
    """Any Flax cell's memory at an episode's start, for inputs of this width."""
    one = cell.initialize_carry(jax.random.key(0), (1, width))
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *x.shape[1:])), one)


def initial_weights(cell: Any, width: int, key: jax.Array) -> PyTree:
    """Any Flax cell's, for inputs of this width."""
    variables = dict(
        cell.init(key, first_carry(cell, 1, width), jnp.zeros((1, width), jnp.float32))
    )
    params = variables.pop("params", {})
    if variables:
        raise ValueError(f"memory keeps {sorted(variables)}, but a cell may keep only 'params'")
    return params


@functools.cache
def output_size(cell: Any, width: int) -> int:
    """Any Flax cell's, after checking what it returns."""

    def first_step() -> Any:
        carry, inputs = first_carry(cell, 1, width), jnp.zeros((1, width), jnp.float32)
        return carry, cell.init_with_output(jax.random.key(0), carry, inputs)[0]

    carry, result = jax.eval_shape(first_step)
    shapes = jax.tree.map(jnp.shape, (carry, result))
    is_pair = isinstance(result, tuple) and len(result) == 2 and shapes[1][0] == shapes[0]
    if not is_pair or getattr(result[1], "shape", ())[:-1] != (1,):
        raise ValueError(
            "memory must return its new carry, in the shapes of the old, and a vector for each "
            f"row; from a carry of {shapes[0]} it gives {shapes[1]}"
        )
    return int(result[1].shape[1])


def step(cell: Any, params: PyTree, memory: PyTree, inputs: jax.Array) -> tuple[PyTree, jax.Array]:
    """Any Flax cell's next memory, in the dtypes of the last, and its output."""
    after, output = cell.apply({"params": params}, memory, inputs)
    return jax.tree.map(lambda new, old: new.astype(old.dtype), after, memory), output


def unroll(
    cell: Any, params: PyTree, memory: PyTree, inputs: jax.Array, ended: jax.Array
) -> jax.Array:
    """A cell's outputs, for inputs with axes (step, row). It starts afresh after `ended`."""
    if isinstance(cell, _Cell):
        return _unroll(cell.advance, params["recurrent"], memory, inputs, ended)
    fresh = first_carry(cell, *inputs.shape[1:])

    def one(memory: PyTree, now: tuple[jax.Array, jax.Array]) -> tuple[PyTree, jax.Array]:
        memory, output = step(cell, params, memory, now[0])
        kept = jax.tree.map(lambda a, b: jnp.where(padded(now[1], a), a, b), fresh, memory)
        return kept, output

    return jax.lax.scan(one, memory, (inputs, ended))[1]


def _output(memory: PyTree) -> jax.Array:
    return jnp.asarray(jax.tree.leaves(memory)[-1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _unroll(
    advance: Any, weights: PyTree, memory: PyTree, inputs: jax.Array, ended: jax.Array
) -> jax.Array:
    return _scan(advance, weights, ended, memory, inputs, jnp.zeros_like(inputs))


@_unroll.defjvp
def _unroll_with_slope(advance: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The same slope, with the weights' part in one product for all steps.

    A plain scan's gradient adds a matrix of the weights' size at every step, which takes longer
    than the rest of the step.
    """
    (weights, memory, inputs, ended), (moved, *others, _) = primals, tangents
    scan = functools.partial(_scan, advance, weights, ended)
    outputs, slope = jax.linearize(scan, memory, inputs, jnp.zeros_like(inputs))
    kept = jnp.where(ended[..., None], 0, outputs)
    before = jnp.concatenate([_output(memory)[None], kept[:-1]])
    return outputs, slope(*others, before @ moved["kernel"] + moved["bias"][None, None])


def _scan(
    advance: Any, weights: PyTree, ended: jax.Array, memory: PyTree, *gates: jax.Array
) -> jax.Array:
    """`gates` are the inputs' part of them, and what to add to the memory's part."""

    def one(memory: PyTree, now: Any) -> tuple[PyTree, jax.Array]:
        is_last, new, added = now
        old = _output(memory) @ weights["kernel"] + weights["bias"][None] + added
        memory = advance(memory, new, old)
        return jax.tree.map(lambda x: jnp.where(is_last[:, None], 0, x), memory), _output(memory)

    return jax.lax.scan(one, memory, (ended, *gates))[1]
