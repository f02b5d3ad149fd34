"""Replacing a built-in algorithm's function by one in its config's `overrides`."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from flax.core import FrozenDict

from jaxrl.networks import statistics

_P = ParamSpec("_P")
_R = TypeVar("_R")

_REPLACEABLE: set[Callable[..., Any]] = set()


def replaceable(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Has a function of a `state` give way to the one of its name in `state.config.overrides`.

    That one gets a state without itself, so it may call the built-in function and add to it.
    """
    name, signature = function.__name__, inspect.signature(function)

    @functools.wraps(function)
    def chosen(*args: _P.args, **keywords: _P.kwargs) -> _R:
        call = signature.bind(*args, **keywords)
        state = call.arguments["state"]
        others = dict(state.config.overrides or {})
        if (own := others.pop(name, None)) is None:
            return function(*args, **keywords)
        config = copy.copy(state.config)  # `replace` would validate numbers that are being traced.
        vars(config)["overrides"] = FrozenDict(others)
        call.arguments["state"] = state.replace(config=config)
        call.apply_defaults()
        _check_takes(name, own, call)
        result: _R = own(*call.args)
        plain = [statistics.unrecorded(x) if isinstance(x, dict) else x for x in call.args]
        _check_gives(name, result, jax.eval_shape(lambda: function(*plain)))  # type: ignore[call-arg]
        return result

    _REPLACEABLE.add(chosen)
    return chosen


def is_built_in(config: Any, function: Callable[..., Any]) -> bool:
    """Whether a module's `replaceable` function is still its own, and the config leaves it so."""
    return function in _REPLACEABLE and function.__name__ not in (config.overrides or {})


def _check_takes(name: str, own: Callable[..., Any], call: inspect.BoundArguments) -> None:
    try:
        inspect.signature(own).bind(*call.args)
    except TypeError:
        raise TypeError(
            f"overrides[{name!r}] must take ({', '.join(call.arguments)}), as the built-in one does"
        ) from None


def _check_gives(name: str, result: Any, expected: Any) -> None:
    def fits(given: Any, like: Any) -> bool:
        if isinstance(like, dict):  # Metrics may be added.
            return isinstance(given, dict) and all(fits(given.get(k), like[k]) for k in like)
        if isinstance(like, tuple):
            is_alike = isinstance(given, tuple) and len(given) == len(like)
            return is_alike and all(map(fits, given, like))
        return bool(getattr(given, "shape", None) == like.shape)

    if not fits(result, expected):
        wanted, found = (jax.tree.map(_form, tree) for tree in (expected, result))
        raise TypeError(
            f"overrides[{name!r}] must return {wanted}, as the built-in one does; got {found}"
        )


def _form(leaf: Any) -> str:
    if not hasattr(leaf, "shape"):
        return type(leaf).__name__
    return f"array{list(leaf.shape)}" if leaf.shape else "scalar"
