"""Noticing that a user's code has changed, which JAX's caches cannot: they go by identity.

The code is traced afresh, and known by a digest of its jaxpr and constants. So a changed number,
array, dict entry or helper is seen, in whatever module it is. All compiled programs then go.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.tree_util import Partial

from jaxrl._helpers.checks import is_key

# JAX's caches go by this too, so with a new value even a jitted helper is traced again.
_TRACE = jax.make_user_context()
_LIBRARIES = {"jaxrl", "jax", "jaxlib", "flax", "optax", "numpy", "builtins", "functools"}
# By a program's functions and its arguments' types, its digest when it was last noticed.
_DIGESTS: dict[Any, str] = {}
_MOST_KEPT = 1024


def notice(program: Partial) -> None:
    """Drops the compiled programs if this one traces to other code than it last did."""
    if not has_users_code(program.args):
        return
    with contextlib.suppress(Exception):  # Its caller will meet the error, and can say more of it.
        leaves, structure = jax.tree.flatten(program)
        key, now = (structure, *map(np.shape, leaves)), digest(program)
        if _DIGESTS.setdefault(key, now) != now or len(_DIGESTS) > _MOST_KEPT:
            jax.clear_caches()
            _DIGESTS.clear()
            _DIGESTS[key] = now


def has_users_code(value: Any) -> bool:
    """Whether any function or class in a value is from elsewhere than jaxrl and its libraries."""
    waiting, seen = [value], {}
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen[id(value)] = value
        module = getattr(value, "__module__", None) or type(value).__module__
        if not isinstance(value, Mapping) and module.partition(".")[0] not in _LIBRARIES:
            return True
        waiting += _parts(value)
    return False


def _parts(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, tuple | list | Mapping):
        return list(value.values() if isinstance(value, Mapping) else value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if inspect.ismethod(value):
        return [value.__self__]
    return list(enclosed(value).values()) if inspect.isfunction(value) else []


def enclosed(function: Any) -> dict[str, Any]:
    """The variables that a function has from those around it, as far as they have values yet."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def digest(program: Partial) -> str:
    """What a function with its arguments traces to now. The arguments' values do not count."""
    with _TRACE(object()):
        traced = jax.make_jaxpr(lambda own: own())(program)
    found = hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", str(traced)).encode())
    for constant in _constants(traced):
        if not isinstance(constant, jax.core.Tracer):
            array = jnp.asarray(constant)
            found.update(
                np.asarray(jax.random.key_data(array) if is_key(array) else array).tobytes()
            )
    return found.hexdigest()


def _constants(program: Any) -> Iterator[Any]:
    yield from getattr(program, "consts", ())
    for equation in program.eqns:
        yield from (
            x.val for x in equation.invars if isinstance(x, core.Literal) and np.ndim(x.val)
        )
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, core.Jaxpr | core.ClosedJaxpr):
                yield from _constants(inner)
