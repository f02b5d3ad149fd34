"""Actions that are a dict or a tuple of parts."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl.spaces.base import Space, joined_masks, namespace
from jaxrl.spaces.box import Box
from jaxrl.spaces.discrete import Discrete, MultiDiscrete
from jaxrl.spaces.distributions import Joint

# Beyond this, float32 skips some integers.
_MOST_EXACT = 2**24


class Hybrid(Space):
    """An action made of several parts, which may be discrete or continuous.

    Envs, an `Actor` and an exported policy have it as the dict or tuple that it is. Transitions and
    Episodes hold it as one float32 vector: see `pack` and `unpack`. A policy chooses each part
    independently. A mask is those of the discrete parts, joined.

    Args:
        parts: A dict or a tuple of `Discrete`, `MultiDiscrete` and `Box` spaces, which may be
            nested. A dict's parts are in the order of its sorted keys.
    """

    dtype = np.dtype(np.float32)

    def __init__(self, parts: dict[str, Any] | tuple[Any, ...]) -> None:
        leaves, self._structure = jax.tree.flatten(parts)
        if not isinstance(parts, dict | tuple) or not leaves:
            raise TypeError(f"parts must be a dict or a tuple of spaces, got {parts!r}")
        for part in leaves:
            if not isinstance(part, Discrete | MultiDiscrete | Box):
                raise TypeError(f"parts must be Discrete, MultiDiscrete or Box, got {part!r}")
            if isinstance(part, Box) and part.dtype.kind != "f":
                raise TypeError(f"parts has {part}; integers are a MultiDiscrete")
            if not isinstance(part, Box) and np.abs(part.start).max() + part._size > _MOST_EXACT:
                raise ValueError(f"parts has {part}, whose choices pass ±{_MOST_EXACT:,}")
        self._parts: tuple[Space, ...] = tuple(leaves)
        self.shape = (sum(math.prod(part.shape) for part in leaves),)

    @property
    def parts(self) -> Any:
        """The dict or tuple of spaces."""
        return jax.tree.unflatten(self._structure, self._parts)

    def pack(self, action: Any) -> Any:
        """The vector for a dict or tuple of parts, which may have leading axes."""
        values = list(_leaves("action", self.parts, action))
        xp = namespace(next((x for _, x in values if isinstance(x, jax.Array)), None))
        pieces, leading = [], None
        for (name, value), part in zip(values, self._parts, strict=True):
            array = xp.asarray(value, np.float32)
            if leading is None:
                leading = array.shape[: max(array.ndim - len(part.shape), 0)]
            if array.shape != (*leading, *part.shape):
                raise ValueError(f"{name} has shape {array.shape}, expected {leading + part.shape}")
            pieces.append(array.reshape(*leading, math.prod(part.shape)))
        return xp.concatenate(pieces, axis=-1)

    def unpack(self, vector: Any) -> Any:
        """The inverse of `pack`."""
        if np.shape(vector)[-1:] != self.shape:
            raise ValueError(f"vector has shape {np.shape(vector)}, but must end in {self.shape}")
        return jax.tree.unflatten(self._structure, self._values(namespace(vector).asarray(vector)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hybrid) and self.parts == other.parts

    def __hash__(self) -> int:
        return hash((self._parts, self._structure))

    def __repr__(self) -> str:
        return f"Hybrid({self.parts})"

    @property
    def _size(self) -> int:
        return sum(part._size for part in self._parts)

    @property
    def _mask_size(self) -> int:
        return sum(part._mask_size for part in self._parts)

    def _described(self) -> dict[str, Any]:
        return {"hybrid": described(self.parts)}

    def _outside(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        with np.errstate(invalid="ignore"):  # A choice that no integer can hold is found below.
            pieces = self._values(values)
        pairs = zip(self._parts, pieces, strict=True)
        is_rounded = (self._joined(pieces) != values) & ~np.isnan(values)
        return np.asarray(is_rounded | (self._joined([p._outside(x) for p, x in pairs]) > 0))

    def _finite(self, values: NDArray[Any]) -> NDArray[Any]:
        if not np.isnan(values).any():
            return values
        pairs = zip(self._parts, self._values(values), strict=True)
        return np.asarray(self._joined([part._finite(x) for part, x in pairs]))

    def _packed(self, value: Any) -> Any:
        if isinstance(value, list) and isinstance(self.parts, dict):
            value = np.asarray(value)
        return value if hasattr(value, "shape") else self.pack(value)

    def _unpacked(self, value: Any) -> Any:
        return self.unpack(value)

    def _as_vector(self, values: jax.Array) -> jax.Array:
        pairs = zip(self._parts, self._values(values), strict=True)
        return jnp.concatenate([part._as_vector(x) for part, x in pairs], axis=-1)

    def _flat_mask(self, given: Any) -> Any:
        is_listed = isinstance(given, list | tuple) and len(given) == self._mask_size
        if is_listed and all(map(np.isscalar, given)):
            return np.array(given)
        if not isinstance(given, Mapping | tuple | list):
            return given
        return joined_masks(zip(self._parts, _masks("the mask", self.parts, given), strict=True))

    def _allowed(self, mask: Any) -> Any:
        pairs = zip(self._parts, self._split(mask, "_mask_size"), strict=True)
        return namespace(mask).concatenate([p._allowed(x) for p, x in pairs if p._mask_size], -1)

    def _taken(self, action: Any) -> Any:
        pairs = zip(self._parts, self._values(action), strict=True)
        return namespace(action).concatenate([p._taken(x) for p, x in pairs if p._mask_size], -1)

    def _check_bounded(self, name: str) -> None:
        for part in self._parts:
            part._check_bounded(name)

    def _uniform(self, leading: tuple[int, ...], mask: Any) -> Joint:
        pairs = zip(self._parts, self._split(mask, "_mask_size"), strict=True)
        return Joint(tuple(part._uniform(leading, own) for part, own in pairs), self)

    def _distribution(
        self, outputs: jax.Array, mask: Any, log_std: Any, temperature: Any, *, squash: bool
    ) -> Joint:
        shares = self._shares(outputs, mask, log_std)
        each = (part._distribution(*own, temperature, squash=squash) for part, *own in shares)
        return Joint(tuple(each), self)

    def _likelihood(
        self, outputs: jax.Array, mask: Any, log_std: Any, action: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        pairs = zip(self._shares(outputs, mask, log_std), self._values(action), strict=True)
        log_probs, entropies = zip(*(p._likelihood(*own, x) for (p, *own), x in pairs), strict=True)
        return jnp.stack(log_probs).sum(axis=0), jnp.stack(entropies).sum(axis=0)

    def _cloning(
        self, outputs: jax.Array, mask: Any, action: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        pairs = zip(self._shares(outputs, mask, None), self._values(action), strict=True)
        each = (part._cloning(own, legal, x) for (part, own, legal, _), x in pairs)
        losses, errors = zip(*each, strict=True)
        return jnp.stack(losses).sum(axis=0), jnp.stack(errors).mean(axis=0)

    def _shares(self, outputs: jax.Array, mask: Any, log_std: Any) -> Iterator[tuple[Any, ...]]:
        """Each part, with its share of these."""
        masks, spreads = self._split(mask, "_mask_size"), self._split(log_std, "_spread_size")
        return zip(self._parts, self._split(outputs, "_size"), masks, spreads, strict=True)

    def _split(self, array: Any, size: str) -> list[Any]:
        """An array's last axis, shared out by one of the parts' sizes; None for an empty share."""
        sizes = [getattr(part, size) for part in self._parts]
        return [
            array[..., end - own : end] if own and array is not None else None
            for own, end in zip(sizes, np.cumsum(sizes), strict=True)
        ]

    def _values(self, vector: Any) -> list[Any]:
        values, start = [], 0
        for part in self._parts:
            piece = vector[..., start : (start := start + math.prod(part.shape))]
            dtype = jax.dtypes.canonicalize_dtype(part.dtype)
            values.append(piece.reshape(vector.shape[:-1] + part.shape).astype(dtype))
        return values

    def _joined(self, values: list[Any]) -> Any:
        return self.pack(jax.tree.unflatten(self._structure, values))


def described(spaces: Any) -> dict[str, Any]:
    """A space, or a dict or tuple of them, as JSON."""
    if isinstance(spaces, dict):
        return {"dict": [[key, described(spaces[key])] for key in sorted(spaces)]}
    if isinstance(spaces, tuple):
        return {"tuple": [described(part) for part in spaces]}
    return dict(spaces._described())


def _leaves(name: str, spaces: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """The name and the value of each part, in order. A list may stand for a tuple."""
    if isinstance(spaces, Space):
        yield name, value
        return
    for key in sorted(spaces) if isinstance(spaces, dict) else range(len(spaces)):
        try:
            inner = value[key]
        except (KeyError, IndexError, TypeError):
            raise ValueError(f"{name} has no part {key!r}, but its space has") from None
        yield from _leaves(f"{name}[{key!r}]", spaces[key], inner)


def _masks(name: str, spaces: Any, given: Any) -> list[Any]:
    """The mask of each part, in order, and None for a part that a dict leaves out."""
    if isinstance(spaces, Space):
        return [given]
    if given is None:
        return [None] * len(jax.tree.leaves(spaces))
    if isinstance(spaces, dict):
        if not isinstance(given, Mapping) or not given.keys() <= spaces.keys():
            raise ValueError(f"{name} must be a dict with keys of {sorted(spaces)}, got {given!r}")
        inner = {key: given.get(key) for key in sorted(spaces)}
    elif isinstance(given, list | tuple) and len(given) == len(spaces):
        inner = dict(enumerate(given))
    else:
        raise ValueError(f"{name} must be a tuple of {len(spaces)} masks or None, got {given!r}")
    return [x for key, own in inner.items() for x in _masks(f"{name}[{key!r}]", spaces[key], own)]
