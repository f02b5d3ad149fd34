"""The networks that `evaluate` fits. Each row is predicted by one that never saw its episode."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import struct
from numpy.typing import NDArray

from jaxrl._helpers import draws
from jaxrl._helpers.trees import in_pieces
from jaxrl.algorithms.parts.items import own_data
from jaxrl.algorithms.parts.preprocessor import Normalizer, bytes_as_numbers, inputs
from jaxrl.data import Episodes
from jaxrl.data.steps import gather
from jaxrl.networks import MLP, Encoder
from jaxrl.ope.items import Drawn, describer
from jaxrl.ope.log import Floats
from jaxrl.spaces.distributions import pick
from jaxrl.types import Discrete, PyTree

_HIDDEN, _BATCH, _RATE = (64, 64), 256, 3e-3
# The updates between looks at the checking rows, and between copies of a target network.
ROUND = 25
_CHECKED_SHARE, _CHECKED_ROWS = 0.15, 4096
# The rows that are predicted in one call.
_PIECE = 2048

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


class Actions(struct.PyTreeNode):
    """The logged actions and the policy's, and how a Network gives their values.

    Attributes:
        taken: The logged actions: indices, or standardised vectors.
        choices: The policy's probabilities, or its draws of such vectors.
        copies: How many of a model's columns stand for those draws.
    """

    taken: Any
    choices: Any
    copies: int = struct.field(pytree_node=False, default=1)

    @classmethod
    def blind(cls, rows: int) -> "Actions":
        """For a model of the observation alone."""
        return cls(np.zeros(rows, np.int32), np.ones((rows, 1), np.float32))

    @classmethod
    def of(cls, data: Episodes, choices: Any) -> "Actions":
        if isinstance(choices, Drawn):
            typed, index = describer(data), data.action - data.spec.action.start  # type: ignore[union-attr]
            return cls(typed(index[:, None])[:, 0], typed(choices.draws), copies=2)
        if isinstance(data.spec.action, Discrete):
            return cls(data.action - data.spec.action.start, choices.astype(np.float32))
        taken = data.action.reshape(data.steps, -1)
        centre, spread = taken.mean(axis=0), taken.std(axis=0)
        spread = np.where(spread, spread, 1)
        return cls(np.float32((taken - centre) / spread), np.float32((choices - centre) / spread))

    @property
    def is_discrete(self) -> bool:
        return bool(self.choices.ndim == 2)

    @property
    def width(self) -> int:
        """The network's outputs."""
        return int(self.choices.shape[1]) if self.is_discrete else 1

    def first_params(self, key: jax.Array, inputs: PyTree) -> PyTree:
        one = gather(inputs, np.arange(1)), None if self.is_discrete else self.taken[:1]
        return _first_params(self.width, key, one)

    def of_taken(self, params: PyTree, inputs: PyTree, rows: jax.Array) -> jax.Array:
        """The value of the logged action in these rows."""
        outputs = self._outputs(params, inputs, rows, self.taken[rows])
        return pick(outputs, self.taken[rows]) if self.is_discrete else outputs[:, 0]

    def of_policy(self, params: PyTree, inputs: PyTree, rows: jax.Array, key: Any) -> jax.Array:
        """The policy's mean value in these rows, or that of one of its draws."""
        if self.is_discrete:
            return jnp.sum(self._outputs(params, inputs, rows) * self.choices[rows], axis=1)
        draw = draws.integers(key, (), self.choices.shape[1])
        return self._outputs(params, inputs, rows, self.choices[rows, draw])[:, 0]

    def of_all(self, params: PyTree, inputs: PyTree, rows: jax.Array) -> jax.Array:
        """A model's columns, as a Log, a DensityLog or an ItemLog has them."""
        if self.is_discrete:
            return self._outputs(params, inputs, rows)
        outputs = functools.partial(self._outputs, params, inputs, rows)
        of_policy = jax.vmap(outputs, 1)(self.choices[rows]).mean(axis=0)
        return jnp.concatenate([outputs(self.taken[rows]), *[of_policy] * self.copies], axis=1)

    def _outputs(self, params: PyTree, inputs: PyTree, rows: Any, action: Any = None) -> jax.Array:
        given = gather(inputs, rows), None if self.is_discrete else action
        return jnp.asarray(Network(self.width).apply(params, given))


class Fitted(NamedTuple):
    """A fold's network, with what it takes to go on fitting it.

    Attributes:
        predict: From weights and some rows to the model's columns.
        rounds: Those of a refit.
        restart: For a fit that stops early, a function from a key to first weights. Where it stops
            is part of its noise, so a refit starts afresh and stops early too.
    """

    loss: Loss
    arrays: Any
    params: PyTree
    predict: Callable[[PyTree, Any], Any]
    rounds: int
    restart: Callable[[jax.Array], PyTree] | None = None


class Folds:
    """Episodes dealt into folds, with their observations as a network's inputs."""

    def __init__(self, data: Episodes, count: int, seed: int) -> None:
        self.data, self.count, self.seed = data, min(count, len(data)), seed
        self.rank = np.repeat(np.random.default_rng(seed).permutation(len(data)), data.lengths)

    @functools.cached_property
    def inputs(self) -> PyTree:
        data = own_data(self.data)
        spec = bytes_as_numbers(data.spec)
        encode = functools.partial(_encode, Normalizer._fit(data.spec, spec, data), spec)
        return jax.device_put(in_pieces(encode, data.observation))

    def fold(self, number: int, rows: NDArray[np.int64]) -> "Fold":
        return Fold(rows, self.rank, draws.fold_in(jax.random.key(self.seed), number))


class Model:
    """A network for each fold, fitted on the others.

    Attributes:
        warnings: Reasons to doubt the fit.
    """

    def __init__(
        self, folds: Folds, fit: Callable[["Fold"], Fitted], warnings: Sequence[str] = ()
    ) -> None:
        if folds.count < 2:
            raise ValueError(
                "data has one episode, and a model must be fitted on other episodes than it scores"
            )
        self._folds, self.warnings = folds, warnings
        self._own = [folds.rank % folds.count == i for i in range(folds.count)]
        self._fitted = [fit(folds.fold(i, np.flatnonzero(~x))) for i, x in enumerate(self._own)]

    def predictions(self) -> Floats:
        """Each row's columns, from the network that never saw its episode."""
        rows = list(map(np.flatnonzero, self._own))
        parts = [self._predict(x, x.params, own) for x, own in zip(self._fitted, rows, strict=True)]
        return np.concatenate(parts)[np.argsort(np.concatenate(rows))]

    def refitted(self, counts: NDArray[np.int64], number: int, rows: NDArray[np.int64]) -> Floats:
        """Some rows' columns, from a network that is fitted to all rows, each `counts` times."""
        start, pool = (
            self._fitted[number % len(self._fitted)],
            np.repeat(np.arange(len(counts)), counts),
        )
        fold = self._folds.fold(self._folds.count + number, pool)
        params = start.restart(fold.key) if start.restart else start.params
        params = fold.fit(start.loss, start.arrays, params, start.rounds, stop=bool(start.restart))
        return self._predict(start, params, rows)

    def _predict(self, fitted: Fitted, params: PyTree, rows: NDArray[np.int64]) -> Floats:
        padded = np.resize(rows, len(rows) + -len(rows) % _PIECE)  # For one compilation.
        found = in_pieces(functools.partial(fitted.predict, params), padded, _PIECE)
        return np.asarray(found[: len(rows)], np.float64)


class Fold:
    """The rows that one network may learn from."""

    def __init__(self, rows: NDArray[np.int64], rank: NDArray[np.int64], key: jax.Array) -> None:
        self.rows, self._rank, self.key = rows, rank, key

    def padded(self, arrays: Any) -> Any:
        """Arrays on the device. Logs of about one size get one shape, and so share programs."""

        def resized(x: Any) -> Any:
            is_by_row = len(x) == len(self._rank)
            return np.resize(np.asarray(x), (self._size, *x.shape[1:])) if is_by_row else x

        return jax.device_put(jax.tree.map(resized, arrays))

    def fit(self, loss: Loss, arrays: Any, params: PyTree, rounds: int, *, stop: bool) -> PyTree:
        """Descends a loss. With `stop`, keeps the weights that did best on episodes set aside."""
        rng, rows, checked = np.random.default_rng(0), self.rows, None
        if stop:
            rank = self._rank[rows]
            aside = rank > np.quantile(rank, 1 - _CHECKED_SHARE)
            checked = rng.permutation(rows[aside] if aside.any() else rows)
            rows, checked = rows[~aside], np.resize(checked, _CHECKED_ROWS)
        room = 2 * self._size  # A resample may have more rows than the log.
        rows = rows if len(rows) <= room else rng.permutation(rows)[:room]
        pool = np.resize(rows.astype(np.int32), room), len(rows)
        return _descend(loss, arrays, params, pool, checked, rounds, self.key)

    @property
    def _size(self) -> int:
        count = len(self._rank)
        return int(count + -count % 2 ** max(count.bit_length() - 3, 0))


def rewards(
    folds: Folds, actions: Actions, reward: Floats, updates: int | None, inputs: PyTree = None
) -> Model:
    """Each action's reward in each row, by least squares; on `inputs`, if not on the folds'."""
    inputs = folds.inputs if inputs is None else inputs

    def fit(fold: Fold) -> Fitted:
        mean, std = reward[fold.rows].mean(), reward[fold.rows].std() or 1.0
        arrays = fold.padded(_Labelled(inputs, actions, np.float32((reward - mean) / std)))

        def predict(params: PyTree, rows: Any) -> Any:
            return mean + std * np.asarray(_outputs(params, arrays, rows), np.float64)

        return _supervised(fold, _squared_error, arrays, predict, updates)

    return Model(folds, fit)


def propensities(folds: Folds, updates: int | None) -> Floats:
    """The probability of each row's action, under a classifier of the logged actions."""
    space: Any = folds.data.spec.action
    actions = Actions(folds.data.action - space.start, np.zeros((1, space.n), np.float32))

    def fit(fold: Fold) -> Fitted:
        counts = np.bincount(actions.taken[fold.rows], minlength=actions.width) + 0.5
        labels = np.log(counts, dtype=np.float32)[None], folds.data.mask
        arrays = fold.padded(_Labelled(folds.inputs, actions, labels))
        return _supervised(
            fold, _cross_entropy, arrays, functools.partial(_log_probs, arrays), updates
        )

    return np.clip(np.exp(Model(folds, fit).predictions()), 1e-6, 1)


def refit_rounds(rounds: int) -> int:
    """A refit starts near its answer, or would stop early anyway, so it takes fewer rounds."""
    return math.ceil(rounds / 3)


class _Labelled(struct.PyTreeNode):
    inputs: PyTree
    actions: Actions
    labels: Any


def _supervised(
    fold: Fold, loss: Loss, arrays: _Labelled, predict: Any, updates: int | None
) -> Fitted:
    rounds = math.ceil((updates or np.clip(10 * len(fold.rows) / _BATCH, 1000, 10_000)) / ROUND)
    restart = functools.partial(arrays.actions.first_params, inputs=arrays.inputs)
    params = fold.fit(loss, arrays, restart(fold.key), rounds, stop=True)
    return Fitted(loss, arrays, params, predict, refit_rounds(rounds), restart)


@functools.partial(jax.jit, static_argnums=0)
def _first_params(width: int, key: jax.Array, inputs: PyTree) -> PyTree:
    return Network(width).init(key, inputs)


@jax.jit
def _encode(normalizer: Normalizer, spec: Any, observation: PyTree) -> PyTree:
    return inputs(spec, observation, normalizer)


@jax.jit
def _outputs(params: PyTree, arrays: _Labelled, rows: jax.Array) -> jax.Array:
    return arrays.actions.of_all(params, arrays.inputs, rows)


def _squared_error(params: PyTree, _: PyTree, arrays: _Labelled, rows: jax.Array, __: Any) -> Any:
    predicted = arrays.actions.of_taken(params, arrays.inputs, rows)
    return jnp.mean((predicted - arrays.labels[rows]) ** 2)


def _cross_entropy(params: PyTree, _: PyTree, arrays: _Labelled, rows: jax.Array, __: Any) -> Any:
    return -_log_probs(arrays, params, rows).mean()


@jax.jit
def _log_probs(arrays: _Labelled, params: PyTree, rows: jax.Array) -> jax.Array:
    prior, mask = arrays.labels
    logits = _outputs(params, arrays, rows) + prior
    return pick(jax.nn.log_softmax(logits, where=gather(mask, rows)), arrays.actions.taken[rows])


@functools.partial(jax.jit, static_argnums=0)
def _descend(
    loss: Loss, arrays: Any, params: PyTree, pool: Any, checked: Any, rounds: Any, key: jax.Array
) -> PyTree:
    optimizer = optax.adam(lambda count: _RATE * (1 - count / (rounds * ROUND)))

    def one_round(i: jax.Array, carry: Any) -> Any:
        (start, optimizer_state), (best, least) = carry

        def step(own: Any, drawn: Any) -> Any:
            grads = jax.grad(loss)(own[0], start, arrays, pool[0][drawn[0]], drawn[1])
            steps, optimizer_state = optimizer.update(grads, own[1])
            return (optax.apply_updates(own[0], steps), optimizer_state), None

        rows_key, loss_key = draws.keys(key, i, 2)
        places = draws.integers(rows_key, (ROUND, _BATCH), pool[1])
        drawn = places, draws.split(loss_key, ROUND)
        now, _ = jax.lax.scan(step, (start, optimizer_state), drawn)
        if checked is None:
            return now, (now[0], least)
        error = loss(now[0], start, arrays, checked, key)
        return now, optax.tree.where(error < least, (now[0], error), (best, least))

    least = jnp.float32(0) if checked is None else loss(params, params, arrays, checked, key)
    carry = (params, optimizer.init(params)), (params, least)
    return jax.lax.fori_loop(0, rounds, one_round, carry)[1][0]
