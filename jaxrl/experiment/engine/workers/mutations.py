"""Finding the variables outside an env that its code may change, however seldom it does."""

import collections
import dis
import inspect
import types
from collections.abc import Iterator
from typing import Any

from jaxrl.experiment.storage.survey import is_users

_STORES = {"STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR"}
_METHODS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put"}
_METHODS |= {"pop", "popleft", "remove", "discard", "clear"}
# A plain dict is left out, since an empty one is as likely to hold options.
_COLLECTORS = (list, set, collections.deque, collections.defaultdict, collections.Counter)


def names_in(value: Any) -> Iterator[str]:
    """Those that a user's function assigns or alters; and collections that wait to be filled."""
    if not isinstance(value, type | types.FunctionType) or not is_users(value.__module__ or ""):
        return
    if isinstance(value, type):
        yield from (f"{value.__name__}.{k}" for k, x in vars(value).items() if _is_waiting(x))
        return
    try:
        outside = value.__globals__ | dict(inspect.getclosurevars(value).nonlocals)
    except ValueError:  # A variable of its closure has no value yet.
        outside = value.__globals__
    yield from _altered(value.__code__, outside, set(value.__code__.co_freevars))


def _altered(code: types.CodeType, outside: dict[str, Any], free: set[str]) -> Iterator[str]:
    """An expression such as `LOG["a"].append` starts where the name at its root does."""
    roots = {}
    for step in dis.get_instructions(code):
        name, start = step.argval, step.positions and step.positions[::2]
        is_outer = step.opname.endswith("_GLOBAL") or (
            step.opname.endswith("_DEREF") and name in free
        )
        if is_outer and (step.opname.startswith("STORE") or _is_waiting(outside.get(name))):
            yield name
        elif is_outer and name in outside and not _is_library(outside[name]):
            roots[start] = name
        elif start in roots and (step.opname in _STORES or _is_altering(step)):
            yield roots[start]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _altered(inner, outside, free)


def _is_altering(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _METHODS


def _is_waiting(value: Any) -> bool:
    return isinstance(value, _COLLECTORS) and not value


def _is_library(value: Any) -> bool:
    return inspect.ismodule(value) and not is_users(value.__name__)
