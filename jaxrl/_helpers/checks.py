"""Checks of arguments, whose errors name what is wrong."""

import difflib
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Iterable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

INT32_MAX = 2**31 - 1

_P = ParamSpec("_P")
_R = TypeVar("_R")


def check_number(
    name: str,
    value: Any,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    above: float | None = None,
    integer: bool = False,
) -> None:
    """Checks a leaf: a number, or an array of them for a sweep. A tracer cannot be checked."""
    if isinstance(value, jax.core.Tracer):
        return
    is_array = isinstance(value, numbers.Number | np.ndarray | jax.Array)
    if not is_array or np.asarray(value).dtype.kind not in ("iu" if integer else "iuf"):
        is_schedule = callable(value) and name.endswith("learning_rate")
        hint = "; a schedule goes inside optimizer, or see decay_updates" * is_schedule
        raise TypeError(
            f"{name} must be {'an integer' if integer else 'a number'}, got {value!r}{hint}"
        )
    array = np.asarray(value)
    high = min(high, INT32_MAX) if integer else high
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, got {value}")
    if above is not None and (array <= above).any():
        raise ValueError(f"{name} must be above {above}, got {value}")
    if (array < low).any():
        raise ValueError(f"{name} must be at least {low}, got {value}")
    if (array > high).any():
        raise ValueError(f"{name} must be at most {high}, got {value}")


def check_scalars(name: str, tree: Any) -> None:
    """Refuses leaves with axes: a sweep's arrays must be mapped over before they are used."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if np.ndim(leaf):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} must be one number, but has shape "
                f"{np.shape(leaf)}; to sweep it, use jax.vmap"
            )


def check_size(name: str, value: Any, low: int = 1, high: int = INT32_MAX) -> None:
    """Checks a static integer."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}, got {value}")
    if int(value) > high:
        raise ValueError(f"{name} must be at most {high}, got {value}")


def nearest(name: Any, names: Iterable[str]) -> str:
    """The end of a message about a name that is not known: the nearest one, if any is near."""
    return "".join(f"; did you mean {n!r}?" for n in difflib.get_close_matches(str(name), names, 1))


def check_keywords(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuses a keyword that is not known, and suggests the nearest."""
    for name in given:
        if name not in known:
            raise TypeError(f"{owner} has no setting {name!r}{nearest(name, known)}")


def suggesting(function: Callable[_P, _R], owner: str | None = None) -> Callable[_P, _R]:
    """Has a function suggest the nearest name for a mistyped keyword."""
    known = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        return function

    @functools.wraps(function)
    def checked(*args: _P.args, **keywords: _P.kwargs) -> _R:
        check_keywords(owner or function.__name__, keywords, known)
        return function(*args, **keywords)

    return checked


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Checks a switch."""
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def is_key(leaf: Any) -> bool:
    """Whether an array holds JAX's random keys."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_or_default(key: Any) -> jax.Array:
    """Checks an optional argument named `key`. None stands for the key of seed 0."""
    if key is None:
        return jax.random.key(0)
    check_key(key)
    return key


def check_key(key: Any) -> None:
    """Checks an argument named `key`."""
    if not (hasattr(key, "dtype") and (is_key(key) or key.dtype == np.uint32)):
        raise TypeError(f"key must come from jax.random.key(seed), got {key!r}")
