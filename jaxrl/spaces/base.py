"""What code elsewhere may ask of any space, in place of testing its type."""

import abc
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray


class Space(abc.ABC):
    """The values that an observation or an action may have. Each value is one array.

    The methods are jaxrl's own. Their arrays may have any leading axes. `outputs` are an actor's,
    `_size` along the last axis; a `mask` has `_mask_size` there, or is None. Unless a method says
    that it is for the host, it can be traced.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    # Whether a network is given a one-hot encoding, which needs no standardising.
    _is_one_hot = False

    @property
    @abc.abstractmethod
    def _size(self) -> int:
        """The length of `_as_vector`, and the outputs that an actor needs."""

    @property
    def _mask_size(self) -> int:
        """The entries of a mask: one for each discrete choice."""
        return 0

    @property
    def _spread_size(self) -> int:
        """The entries of `log_std`: one for each continuous number."""
        return self._size - self._mask_size

    @abc.abstractmethod
    def _described(self) -> dict[str, Any]:
        """The space as JSON. `jaxrl.data.stored_spaces` has the inverse."""

    # Values.

    def _outside(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        """On the host, the entries that are none of its choices. Bounds are only a guide."""
        return np.zeros(values.shape, bool)

    def _finite(self, values: NDArray[Any]) -> NDArray[Any]:
        """On the host, the values with something harmless in place of NaN."""
        return values

    def _packed(self, value: Any) -> Any:
        """The one array for a value as an env has it."""
        return value

    def _unpacked(self, value: Any) -> Any:
        """The inverse of `_packed`."""
        return value

    @abc.abstractmethod
    def _as_vector(self, values: jax.Array) -> jax.Array:
        """Choices one-hot, and numbers with their bounds at −1 and 1."""

    # Masks.

    def _flat_mask(self, given: Any) -> Any:
        """A mask as an env may give it, as one vector. Its size is not checked."""
        return given

    def _allowed(self, mask: Any) -> Any:
        """A mask, but with every choice legal in a part where it allows none."""
        return mask

    def _taken(self, action: Any) -> Any:
        """The mask that allows this action alone."""
        raise NotImplementedError

    # Policies.

    def _check_bounded(self, name: str) -> None:  # noqa: B027
        """Refuses a space that has a number without finite bounds."""

    @abc.abstractmethod
    def _uniform(self, leading: tuple[int, ...], mask: Any) -> Any:
        """The uniform distribution over the legal actions."""

    @abc.abstractmethod
    def _distribution(
        self, outputs: jax.Array, mask: Any, log_std: Any, temperature: Any, *, squash: bool
    ) -> Any:
        """An actor's distribution over actions.

        Choices are a softmax at `temperature`, or without one the best for certain. Numbers are
        normal, or without `log_std` the mean for certain. With `squash`, means go through a tanh.
        """

    @abc.abstractmethod
    def _likelihood(
        self, outputs: jax.Array, mask: Any, log_std: Any, action: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Each row's log-probability at temperature 1 with no squashing, and its entropy."""

    @abc.abstractmethod
    def _cloning(
        self, outputs: jax.Array, mask: Any, action: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The loss and the error of each row's outputs, as a prediction of its action.

        For choices they are the cross-entropy and a miss, and for numbers both are the mean squared
        error after a tanh.
        """


def joined_masks(pairs: Iterable[tuple[Space, Any]]) -> Any:
    """One vector of the masks of some spaces. None allows all."""
    pieces = []
    for space, given in pairs:
        mask = np.ones(space._mask_size, bool) if given is None else space._flat_mask(given)
        mask = namespace(mask).asarray(mask)
        if mask.shape != (space._mask_size,):
            raise ValueError(
                f"the mask of the part {space} has shape {mask.shape}, expected "
                f"{(space._mask_size,)}"
            )
        pieces.append(mask)
    traced = next((piece for piece in pieces if isinstance(piece, jax.Array)), None)
    return namespace(traced).concatenate(pieces)


def as_flags(name: str, mask: Any) -> NDArray[np.bool_]:
    """A mask on the host, as booleans. One that is meant to be added to logits is refused."""
    mask = np.asarray(mask)
    if mask.dtype != bool and (is_other := (mask != 0) & (mask != 1)).any():
        raise ValueError(
            f"{name} has the value {mask[is_other][0]}, but must have 1 for a legal action and 0 "
            "for any other; for a mask that is added to logits, give mask == 0"
        )
    return mask.astype(bool, copy=False)


def namespace(array: Any) -> Any:
    """JAX's NumPy for its own arrays, and NumPy for all else."""
    return jax.numpy if isinstance(array, jax.Array) else np
