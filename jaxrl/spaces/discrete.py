"""Spaces of choices."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike, NDArray

from jaxrl._helpers.checks import INT32_MAX, check_size
from jaxrl.spaces.base import Space, joined_masks
from jaxrl.spaces.distributions import Categorical, Factored, allowed, best, pick
from jaxrl.spaces.names import label_of, listed

# The logit of an illegal choice. With −∞, the entropy would be NaN.
RULED_OUT = -1e9
_MOST_CHOICES = 1_000_000


@dataclasses.dataclass(frozen=True, repr=False)
class Discrete(Space):
    """The `n` integers from `start` upwards, which may stand for `names`."""

    n: int
    start: int = 0
    names: tuple[str, ...] | None = None

    shape = ()
    dtype = np.dtype(np.int32)
    _is_one_hot = True

    def __post_init__(self) -> None:
        check_size("n", self.n)
        check_size("start", self.start, low=-INT32_MAX)
        if self.names is not None:
            object.__setattr__(self, "names", tuple(map(label_of, self.names)))
            if not len(self.names) == len(set(self.names)) == self.n:
                raise ValueError(f"names must be {self.n} different names, got {self.names}")

    def __repr__(self) -> str:
        names = "" if self.names is None else f", names=({listed(self.names)})"
        return f"Discrete(n={self.n}, start={self.start}{names})"

    @property
    def _size(self) -> int:
        return self.n

    @property
    def _mask_size(self) -> int:
        return self.n

    def _described(self) -> dict[str, Any]:
        names = {} if self.names is None else {"names": list(self.names)}
        return {"n": self.n, "start": self.start, **names}

    def _outside(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        return (values < self.start) | (values >= self.start + self.n)

    def _as_vector(self, values: jax.Array) -> jax.Array:
        return jax.nn.one_hot(values - self.start, self.n, dtype=jnp.float32)

    def _allowed(self, mask: Any) -> Any:
        return mask | ~mask.any(axis=-1, keepdims=True)

    def _taken(self, action: Any) -> Any:
        choices = np.arange(self.start, self.start + self.n).reshape(*[1] * action.ndim, -1)
        return action[..., None] == choices

    def _logits(self, outputs: jax.Array, mask: Any) -> jax.Array:
        return outputs if mask is None else jnp.where(allowed(mask), outputs, RULED_OUT)

    def _uniform(self, leading: tuple[int, ...], mask: Any) -> Categorical:
        return Categorical.uniform((*leading, self.n), mask, self.start)

    def _distribution(
        self, outputs: jax.Array, mask: Any, log_std: Any, temperature: Any, *, squash: bool
    ) -> Categorical:
        if temperature is None:
            return Categorical(jax.nn.one_hot(best(outputs, mask), self.n), self.start)
        legal = None if mask is None else allowed(mask)
        return Categorical(jax.nn.softmax(outputs / temperature, where=legal), self.start)

    def _likelihood(
        self, outputs: jax.Array, mask: Any, log_std: Any, action: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        log_probs = jax.nn.log_softmax(self._logits(outputs, mask))
        entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, axis=-1)
        return pick(log_probs, action - self.start), entropy

    def _cloning(
        self, outputs: jax.Array, mask: Any, action: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        logits = self._logits(outputs, mask)
        missed = logits.argmax(axis=-1) != action - self.start
        losses = optax.softmax_cross_entropy(logits, self._as_vector(action))
        return jnp.asarray(losses), missed.astype(jnp.float32)


class MultiDiscrete(Space):
    """An array of integers, each of which is a choice of its own.

    A network is given each one-hot, and a policy chooses each independently. A mask has an entry
    for every choice of the first, then for every choice of the second, and so on.

    Args:
        counts: How many choices each integer has, in the array's shape.
        start: The first choice, for all integers or for each.
    """

    dtype = np.dtype(np.int32)
    _is_one_hot = True

    def __init__(self, counts: ArrayLike, start: ArrayLike = 0) -> None:
        given = np.asarray(counts)
        if given.dtype.kind not in "iu" or not given.ndim or not given.size or given.min() < 1:
            raise ValueError(f"counts must be an array of positive integers, got {counts!r}")
        if (total := sum(given.ravel().tolist())) > _MOST_CHOICES:
            raise ValueError(f"counts add up to {total:,}; the limit is {_MOST_CHOICES:,}")
        self.shape = given.shape
        self.counts = np.broadcast_to(given.astype(np.int32), self.shape)
        try:
            self.start = np.broadcast_to(
                np.asarray(start).astype(np.int32, casting="same_kind"), self.shape
            )
        except (TypeError, ValueError):
            raise ValueError(
                f"start must be integers that fit {self.shape}, got {start!r}"
            ) from None
        self._identity = self.shape, self.counts.tobytes(), self.start.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MultiDiscrete) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        counts, start = (
            np.array2string(x, separator=", ", threshold=16).replace("\n", "")
            for x in (self.counts, self.start)
        )
        return f"MultiDiscrete({counts}{f', start={start}' * bool(self.start.any())})"

    @property
    def _size(self) -> int:
        return int(self.counts.sum())

    @property
    def _mask_size(self) -> int:
        return self._size

    def _described(self) -> dict[str, Any]:
        return {"counts": self.counts.tolist(), "start": self.start.tolist()}

    def _outside(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        return (values < self.start) | (values >= self.start + self.counts)

    def _as_vector(self, values: jax.Array) -> jax.Array:
        return jnp.asarray(self._taken(values), jnp.float32)

    def _flat_mask(self, given: Any) -> Any:
        if not isinstance(given, list | tuple):
            return given.ravel() if np.shape(given)[:-1] == self.shape else given
        if len(given) == self._size and all(map(np.isscalar, given)):
            return np.array(given)
        parts = [given]
        for size in self.shape:
            if any(np.isscalar(own) or own is None or len(own) != size for own in parts):
                raise ValueError(
                    f"a mask for {self} has {self._size} entries, or a mask for each integer; got "
                    f"{given!r}"
                )
            parts = [inner for own in parts for inner in own]
        return joined_masks(zip(map(Discrete, self.counts.ravel().tolist()), parts, strict=True))

    def _allowed(self, mask: Any) -> Any:
        return mask | ~mask[..., self._places].any(axis=-1)[..., self._owners]

    def _taken(self, action: Any) -> Any:
        index = self._index(action)[..., self._owners]
        firsts = self._places[self._owners, 0]
        return index == np.broadcast_to(np.arange(self._size) - firsts, index.shape)

    def _uniform(self, leading: tuple[int, ...], mask: Any) -> Factored:
        legal = self._legal(leading, mask)
        return Factored(Categorical.uniform((*leading, *self._places.shape), legal), self)

    def _distribution(
        self, outputs: jax.Array, mask: Any, log_std: Any, temperature: Any, *, squash: bool
    ) -> Factored:
        rows, legal = self._rows(outputs), self._legal(outputs.shape[:-1], mask)
        return Factored(self._row._distribution(rows, legal, None, temperature, squash=False), self)

    def _likelihood(
        self, outputs: jax.Array, mask: Any, log_std: Any, action: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        rows, legal = self._rows(outputs), self._legal(outputs.shape[:-1], mask)
        log_probs, entropy = self._row._likelihood(rows, legal, None, self._index(action))
        return log_probs.sum(axis=-1), entropy.sum(axis=-1)

    def _cloning(
        self, outputs: jax.Array, mask: Any, action: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        rows, legal = self._rows(outputs), self._legal(outputs.shape[:-1], mask)
        losses, misses = self._row._cloning(rows, legal, self._index(action))
        return losses.sum(axis=-1), misses.mean(axis=-1)

    # The integers are worked on together, as rows that are each as long as the longest.

    @property
    def _row(self) -> Discrete:
        return Discrete(int(self.counts.max()))

    @property
    def _owners(self) -> NDArray[np.intp]:
        """The integer that each choice belongs to."""
        return np.repeat(np.arange(self.counts.size), self.counts.ravel())

    @property
    def _places(self) -> NDArray[np.intp]:
        """Where each row's choices are in a mask. A short row repeats its last."""
        counts = self.counts.reshape(-1, 1)
        firsts = np.cumsum(counts, axis=0) - counts
        return np.asarray(firsts + np.minimum(np.arange(counts.max()), counts - 1))

    def _rows(self, flat: Any) -> Any:
        if self._places.size == self._size:  # A gather's gradient is slow.
            return flat.reshape(*flat.shape[:-1], *self._places.shape)
        return flat[..., self._places]

    def _legal(self, leading: tuple[int, ...], mask: Any) -> Any:
        """The rows' mask, which also rules out what lengthens the short ones."""
        is_real = np.arange(self._row.n) < self.counts.reshape(-1, 1)
        is_real = np.broadcast_to(is_real, (*leading, *is_real.shape))
        if mask is None:
            return None if is_real.all() else is_real
        return self._rows(self._allowed(jnp.asarray(mask, bool))) & is_real

    def _index(self, action: Any) -> Any:
        """Each integer's choice, counted from 0, along one axis."""
        leading = action.shape[: action.ndim - len(self.shape)]
        index = action - np.broadcast_to(self.start, action.shape)
        return index.reshape(*leading, math.prod(self.shape))

    def _from_index(self, index: Any) -> Any:
        action = index.reshape(*index.shape[:-1], *self.shape)
        return action + np.broadcast_to(self.start, action.shape)


def labels_of(space: Discrete) -> tuple[str, ...]:
    """What a table calls each action: its name, or else its number."""
    return space.names or tuple(str(space.start + i) for i in range(space.n))
