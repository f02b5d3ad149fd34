"""The networks that `evaluate` fits. Each row is predicted by one that never saw its episode."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import struct
from numpy.typing import NDArray

from jaxrl._helpers.trees import in_pieces
from jaxrl.algorithms.parts.observations import Normalizer, inputs
from jaxrl.data import Episodes
from jaxrl.data.steps import gather
from jaxrl.networks import MLP, Encoder
from jaxrl.ope.log import Floats, Timeline
from jaxrl.spaces.distributions import pick
from jaxrl.types import Discrete, PyTree

_HIDDEN, _BATCH, _RATE = (64, 64), 256, 3e-3
# The updates between looks at the checking rows, and between copies of a target network.
ROUND = 25
_CHECKED_SHARE, _CHECKED_ROWS = 0.15, 4096

# From the weights, those at the round's start, arrays, rows and a key, to the loss.
Loss = Callable[[PyTree, PyTree, Any, jax.Array, jax.Array], jax.Array]


class Network(nn.Module):
    """An MLP on any inputs, whose outputs start at 0."""

    outputs: int

    @nn.compact
    def __call__(self, inputs: PyTree) -> jax.Array:
        x = nn.relu(MLP(_HIDDEN[:-1], _HIDDEN[-1])(Encoder()(inputs)))
        shared = nn.Dense(1, kernel_init=nn.initializers.zeros)(x)  # Rare actions lean on this.
        return shared + nn.Dense(self.outputs, kernel_init=nn.initializers.zeros)(x)


class Folds:
    """Episodes dealt into folds, with their observations as a network's inputs."""

    def __init__(self, data: Episodes, count: int, seed: int) -> None:
        self.data, self.count, self.seed = data, min(count, len(data)), seed
        self.line = Timeline(data.lengths, 1.0)
        self._rank = np.repeat(np.random.default_rng(seed).permutation(len(data)), data.lengths)

    @functools.cached_property
    def inputs(self) -> PyTree:
        spec = self.data.spec
        encode = functools.partial(_encode, Normalizer.fit(spec, self.data, False), spec)
        return jax.device_put(in_pieces(encode, self.data.observation))

    def predict(self, fitted: Callable[["Fold"], Callable[[Any], Any]]) -> Floats:
        """Calls `fitted` for each fold, and the function that it gives on that fold's rows."""
        if self.count < 2:
            raise ValueError(
                "data has one episode, and a model must be fitted on other episodes than it scores"
            )
        own = [self._rank % self.count == i for i in range(self.count)]
        size = max(map(np.count_nonzero, own))  # One length, for one compilation.
        parts = []
        for i, mask in enumerate(own):
            key = jax.random.fold_in(jax.random.key(self.seed), i)
            function, rows = fitted(Fold(np.flatnonzero(~mask), self._rank, key)), mask.nonzero()[0]
            parts.append(in_pieces(function, np.resize(rows, size))[: len(rows)])
        order = np.argsort(np.concatenate([np.flatnonzero(mask) for mask in own]))
        return np.concatenate(parts, dtype=np.float64)[order]


class Fold:
    """The rows that one model may learn from."""

    def __init__(self, rows: NDArray[np.int64], rank: NDArray[np.int64], key: jax.Array) -> None:
        self.rows, self._rank, self.key = rows, rank, key

    def fit(self, loss: Loss, arrays: Any, params: PyTree, rounds: int, *, stop: bool) -> PyTree:
        """Descends a loss. With `stop`, keeps the weights that did best on episodes set aside."""
        rows, checked = self.rows, None
        if stop:
            rank = self._rank[rows]
            aside = rank > np.quantile(rank, 1 - _CHECKED_SHARE)
            checked = np.random.default_rng(0).permutation(rows[aside] if aside.any() else rows)
            rows, checked = rows[~aside], np.resize(checked, _CHECKED_ROWS)
        # Logs of about one size get one shape, and so share a compiled program.
        count = len(self._rank)
        size = count + -count % 2 ** max(count.bit_length() - 3, 0)

        def padded(x: Any) -> Any:
            return np.resize(np.asarray(x), (size, *x.shape[1:])) if len(x) == count else x

        arrays = jax.tree.map(padded, arrays)
        pool = np.resize(rows, size), len(rows)
        return _descend(loss, arrays, params, pool, checked, rounds, self.key)


def rewards(folds: Folds, reward: Floats, updates: int | None) -> Floats:
    """Each action's reward in each row, by least squares."""

    def fitted(fold: Fold) -> Callable[[Any], Any]:
        mean, std = reward[fold.rows].mean(), reward[fold.rows].std() or 1.0
        arrays = _Labelled.of(folds, ((reward - mean) / std).astype(np.float32))
        predict = _supervised(fold, _squared_error, arrays, updates)
        return lambda rows: mean + std * np.asarray(predict(rows), np.float64)

    return folds.predict(fitted)


def propensities(folds: Folds, updates: int | None) -> Floats:
    """The probability of each row's action, under a classifier of the logged actions."""
    arrays, mask = _Labelled.of(folds, None), folds.data.mask

    def fitted(fold: Fold) -> Callable[[Any], Any]:
        counts = np.bincount(np.asarray(arrays.action)[fold.rows], minlength=arrays.width) + 0.5
        own = arrays.replace(labels=(np.log(counts, dtype=np.float32)[None], mask))
        predict = _supervised(fold, _cross_entropy, own, updates)
        return lambda rows: _log_probs(own, predict(rows), rows)

    return np.clip(np.exp(folds.predict(fitted)), 1e-6, 1)


class _Labelled(struct.PyTreeNode):
    inputs: PyTree
    action: Any
    labels: Any
    width: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, folds: Folds, labels: Any) -> "_Labelled":
        space = folds.data.spec.action
        assert isinstance(space, Discrete)
        return cls(folds.inputs, folds.data.action - space.start, labels, space.n)


def _supervised(fold: Fold, loss: Loss, arrays: _Labelled, updates: int | None) -> Any:
    arrays = jax.device_put(arrays)
    updates = updates or int(np.clip(10 * len(fold.rows) / _BATCH, 1000, 10_000))
    params = first_params(arrays.width, fold.key, gather(arrays.inputs, np.arange(1)))
    params = fold.fit(loss, arrays, params, math.ceil(updates / ROUND), stop=True)
    return functools.partial(_outputs, params, arrays)


@functools.partial(jax.jit, static_argnums=0)
def first_params(width: int, key: jax.Array, inputs: PyTree) -> PyTree:
    """The weights with which a Network starts."""
    return Network(width).init(key, inputs)


@jax.jit
def _encode(normalizer: Normalizer, spec: Any, observation: PyTree) -> PyTree:
    return inputs(spec, observation, normalizer)


@jax.jit
def _outputs(params: PyTree, arrays: _Labelled, rows: jax.Array) -> Any:
    return Network(arrays.width).apply(params, gather(arrays.inputs, rows))


def _squared_error(params: PyTree, _: PyTree, arrays: _Labelled, rows: jax.Array, __: Any) -> Any:
    predicted = pick(_outputs(params, arrays, rows), arrays.action[rows])
    return jnp.mean((predicted - arrays.labels[rows]) ** 2)


def _cross_entropy(params: PyTree, _: PyTree, arrays: _Labelled, rows: jax.Array, __: Any) -> Any:
    return -_log_probs(arrays, _outputs(params, arrays, rows), rows).mean()


@jax.jit
def _log_probs(arrays: _Labelled, outputs: jax.Array, rows: jax.Array) -> jax.Array:
    prior, mask = arrays.labels
    logits = outputs + prior
    return pick(jax.nn.log_softmax(logits, where=gather(mask, rows)), arrays.action[rows])


@functools.partial(jax.jit, static_argnums=0)
def _descend(
    loss: Loss, arrays: Any, params: PyTree, pool: Any, checked: Any, rounds: Any, key: jax.Array
) -> PyTree:
    optimizer = optax.adam(lambda count: _RATE * (1 - count / (rounds * ROUND)))

    def one_round(i: jax.Array, carry: Any) -> Any:
        (start, optimizer_state), (best, least) = carry

        def step(own: Any, draws: Any) -> Any:
            grads = jax.grad(loss)(own[0], start, arrays, pool[0][draws[0]], draws[1])
            steps, optimizer_state = optimizer.update(grads, own[1])
            return (optax.apply_updates(own[0], steps), optimizer_state), None

        rows_key, loss_key = jax.random.split(jax.random.fold_in(key, i))
        places = jax.random.randint(rows_key, (ROUND, _BATCH), 0, pool[1])
        draws = places, jax.random.split(loss_key, ROUND)
        now, _ = jax.lax.scan(step, (start, optimizer_state), draws)
        if checked is None:
            return now, (now[0], least)
        error = loss(now[0], start, arrays, checked, key)
        return now, optax.tree.where(error < least, (now[0], error), (best, least))

    least = jnp.float32(0) if checked is None else loss(params, params, arrays, checked, key)
    carry = (params, optimizer.init(params)), (params, least)
    return jax.lax.fori_loop(0, rounds, one_round, carry)[1][0]
