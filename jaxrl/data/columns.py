"""Columns of offline data: NumPy arrays, or dicts and tuples of them, with a row for each step."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl.spaces import Space
from jaxrl.types import Box, Discrete, PyTree, Spec

# Passes over a large column take this many entries at a time, to keep their temporaries small.
_BLOCK_ENTRIES = 2**20

# The action space of data that has no actions.
NO_ACTIONS = Box(0, 0, (0,))


def blocks(rows: int, width: int) -> list[slice]:
    """Consecutive slices that cover `rows` rows of `width` entries."""
    size = max(_BLOCK_ENTRIES // max(width, 1), 1)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def read(
    name: str, value: Any, rows: int | None = None, *, copy: bool = False, missing: bool = False
) -> PyTree:
    """Converts a column to arrays of at most 32 bits: finite, or with `missing` perhaps NaN.

    Each must have `rows` rows.
    """
    if isinstance(value, Mapping | tuple):
        if not value:
            raise ValueError(f"{name} is empty")
        parts = {}
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            parts[key] = read(f"{name}[{key!r}]", part, rows, copy=copy)
            rows = count(parts[key])
        return parts if isinstance(value, Mapping) else tuple(parts.values())

    given = numbers(name, value)
    if rows is not None and len(given) != rows:
        raise ValueError(f"{name} has {len(given):,} rows, but there are {rows:,} steps")
    with np.errstate(over="ignore"):
        array = given.astype(_narrowed(given), order="C", copy=copy)
    if array.dtype.kind == "f":
        for block in blocks(len(array), array[:1].size):
            finite = ~np.isinf(array[block]) if missing else np.isfinite(array[block])
            if not finite.all():
                row, *entry = np.argwhere(~finite)[0].tolist()
                bad = given[(block.start + row, *entry)]
                why = ", which float32 cannot hold" if np.isfinite(bad) else ""
                raise ValueError(f"{name} is {bad} at row {block.start + row}{why}")
    return array


def numbers(name: str, value: Any) -> NDArray[Any]:
    """One array of numbers, with a leading axis."""
    try:
        array = np.asarray(value)
        if array.dtype == object and array.ndim:
            array = np.array(array.tolist())
    except ValueError:
        shapes = [np.asarray(row, object).shape for row in value]
        row = next((i for i, shape in enumerate(shapes) if shape != shapes[0]), 0)
        raise ValueError(
            f"{name} is ragged: row 0 has shape {shapes[0]}, and row {row} has {shapes[row]}"
        ) from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, but holds {array.dtype}")
    if not array.ndim:
        raise ValueError(f"{name} must have a row for each step, but is one number")
    return array


def scalars(name: str, value: Any, rows: int | None) -> NDArray[Any]:
    """A column of one number per row. A further axis of length 1 is dropped."""
    array: NDArray[Any] = read(name, numbers(name, value), rows)
    if array.size != len(array):
        raise ValueError(f"{name} must have one number in each row, but has shape {array.shape}")
    return array.ravel()


def flags(name: str, value: Any, rows: int | None) -> NDArray[np.bool_]:
    """A column of one boolean per row, which may be stored as 0 and 1."""
    array = scalars(name, value, rows)
    if (row := first((array != 0) & (array != 1))) is not None:
        raise ValueError(f"{name} must be true or false, but is {array[row]} at row {row}")
    return array.astype(bool)


def count(column: PyTree) -> int:
    """The number of rows."""
    return len(jax.tree.leaves(column)[0])


def first(wrong: NDArray[np.bool_]) -> int | None:
    """The first row with a true entry, if any."""
    return int(np.unravel_index(wrong.argmax(), wrong.shape)[0]) if wrong.any() else None


def form(column: PyTree) -> PyTree:
    """What a row looks like, as text for each array."""
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape[1:])}", column)


def join(parts: list[PyTree]) -> PyTree:
    """Concatenates columns of one form."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def jumps(now: PyTree, then: PyTree, same: Callable[..., Any] = np.equal) -> NDArray[np.bool_]:
    """Where a row of `then` is not the following row of `now`. The last row never counts."""
    found = np.zeros(count(now), bool)
    for before, after in zip(jax.tree.leaves(now), jax.tree.leaves(then), strict=True):
        for block in blocks(len(found) - 1, before[0].size):
            a, b = before[1:][block], after[block]
            if not (agrees := same(a, b)).all():
                agrees |= (a != a) & (b != b)  # A feature that is missing from both.
            found[block] |= ~agrees.reshape(len(agrees), -1).all(axis=1)
    return found


def mean_and_std(array: NDArray[Any]) -> tuple[Any, Any]:
    """Over the rows, in float64 and in two passes, so that a small spread does not cancel."""
    parts = blocks(len(array), array[0].size)
    mean = sum(array[part].sum(axis=0, dtype=np.float64) for part in parts) / np.float64(len(array))
    squares = sum(np.square(array[part] - mean).sum(axis=0) for part in parts)
    return mean, np.sqrt(squares / len(array))


def infer_spec(observation: PyTree, action: NDArray[Any] | None, mask: Any) -> Spec:
    """The spaces that the data suggests. Actions get the range that they span."""
    space: Box | Discrete
    if action is None:
        space = NO_ACTIONS
    elif action.dtype.kind == "f":
        space = Box(action.min(axis=0), action.max(axis=0))
    elif action.size != len(action):
        raise ValueError(
            f"action has integers of shape {action.shape[1:]} in each row; a discrete action is "
            "one integer, continuous actions are floats, and several agents need a spec. For "
            "several choices in each row, give the env"
        )
    else:
        space = _span(action) if mask is None else Discrete(mask.shape[-1])
    return Spec(jax.tree.map(_observation_space, observation), space, masked=mask is not None)


def conform(name: str, column: PyTree, spaces: PyTree, agents: tuple[int, ...]) -> PyTree:
    """Gives a column the shapes and dtypes of its spaces, or says where it cannot have them.

    Axes of length 1 come and go as needed.
    """
    structure: Any = jax.tree.structure(column)
    if structure != jax.tree.structure(spaces):
        raise ValueError(f"{name} is {form(column)}, but the spec says {spaces}")

    def one(path: Any, array: NDArray[Any], space: Space) -> NDArray[Any]:
        where, shape = name + jax.tree_util.keystr(path), (*agents, *space.shape)
        if [n for n in array.shape[1:] if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(
                f"{where} has rows of shape {array.shape[1:]}, but the spec's is {shape}"
            )
        array = array.reshape(len(array), *shape)
        if array.dtype == np.uint8 and space.dtype.kind == "f":
            raise ValueError(
                f"{where} is uint8, but the spec says {space}; scale it as the env does"
            )
        with np.errstate(invalid="ignore"):
            cast = array.astype(jax.dtypes.canonicalize_dtype(space.dtype), copy=False)
        if (cast is not array and cast.dtype.kind != "f") or space._mask_size:
            wrong = (cast != array) | space._outside(cast)
            if (row := first(wrong)) is not None:
                value = array[wrong][0]
                raise ValueError(f"{where} is {value} at row {row}, which is outside {space}")
        return cast

    return jax.tree.map_with_path(one, column, spaces)


def _narrowed(array: NDArray[Any]) -> Any:
    if array.dtype.kind == "f":
        return np.float32
    if array.dtype.itemsize == 1:
        return array.dtype
    widest = np.iinfo(np.int32)
    fits = not array.size or widest.min <= array.min() <= array.max() <= widest.max
    return np.int32 if fits else np.float32


def _observation_space(array: NDArray[Any]) -> Box | Discrete:
    if array.ndim == 1 and array.dtype.kind != "f":
        return _span(array)
    low, high = {"uint8": (0, 255), "bool": (0, 1)}.get(array.dtype.name, (-np.inf, np.inf))
    return Box(low, high, array.shape[1:], np.int8 if array.dtype == bool else array.dtype)


def _span(array: NDArray[Any]) -> Discrete:
    return Discrete(int(array.max()) - int(array.min()) + 1, start=int(array.min()))
