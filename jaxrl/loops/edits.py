"""Noticing changes to the globals that an algorithm uses, which JAX's caches cannot see."""

import dataclasses
import dis
import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
from flax import linen as nn

from jaxrl._helpers.alerts import Alerts
from jaxrl.settings import is_static

# Those that loops take from the algorithm itself.
_CONTRACT = ("init", "update", "policy", "buffer", "sampler", "observe", "prepare", "forecast")

_LAST_READ: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def notice_in_algorithm(algorithm: Any) -> None:
    """Drops all compiled programs if a global that it uses has changed, as in a notebook."""
    _notice(getattr(algorithm, name, None) for name in _CONTRACT)


def notice_in_config(config: Any) -> None:
    """The same for the functions and networks in a config."""
    for field in dataclasses.fields(config) if dataclasses.is_dataclass(config) else ():
        value = getattr(config, field.name) if is_static(field) else None
        _notice(value.values() if isinstance(value, Mapping) else [value])


def check_in_use(algorithm: Any) -> None:
    """Refuses an algorithm with a function, such as a loss, that its `update` would pass over."""
    if inspect.ismethod(algorithm.update) or not (outer := _source(algorithm.update)):
        return
    used = _read(outer).values()
    for update in [outer, *_wrapped_updates(outer)]:
        read, home = _read(update), update.__module__
        for name in set(dir(algorithm)) - set(_CONTRACT):
            is_called = inspect.isfunction(read.get(name))
            if not (is_called or (name.endswith("loss") and _is_ours(update))):
                continue
            own = getattr(algorithm, name)
            own = inspect.unwrap(own, stop=lambda f: not isinstance(f, jax.stages.Wrapped))
            if own is read.get(name) or any(own is other for other in used):
                continue
            if is_called:
                way = f"pass it in the config, as overrides={{{name!r}: ...}}"
                raise TypeError(
                    f"algorithm.{name} would have no effect, as its update calls {home}.{name}; "
                    + (way if _is_ours(update) else "give it an update that calls this one")
                )
            if callable(own) and not _is_ours(own):
                Alerts()(name, f"algorithm.{name} has no effect: {home} calls no such loss")


def _notice(values: Iterable[Any]) -> None:
    for function in (function for value in values for function in _functions(value)):
        read = _read(function)
        before, _LAST_READ[function] = _LAST_READ.get(function, read), read
        if any(not _is_same(before.get(name, value), value) for name, value in read.items()):
            jax.clear_caches()


def _is_ours(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("jaxrl.")


def _is_same(old: Any, new: Any) -> bool:
    return old == new if isinstance(old, str) and isinstance(new, str) else old is new


def _source(value: Any) -> types.FunctionType | None:
    """The plain function within any decorators, partial or method."""
    value = value.func if isinstance(value, functools.partial) else value
    value = inspect.unwrap(getattr(value, "__func__", value))
    return value if inspect.isfunction(value) else None


def _functions(value: Any) -> list[types.FunctionType]:
    """A function, or the methods of a class or of a network."""
    value = type(value) if isinstance(value, nn.Module) else value
    members = vars(value).values() if isinstance(value, type) else [value]
    return [function for member in members if callable(member) and (function := _source(member))]


def _read(function: types.FunctionType) -> dict[str, Any]:
    """The callables and numbers that a function reads from its module, however indirectly."""
    found, waiting, scope = {}, [function], function.__globals__
    while waiting:
        for name, _ in _globals_in(waiting.pop().__code__):
            value = scope.get(name)
            if name not in found and (callable(value) or isinstance(value, int | float | str)):
                found[name] = value if callable(value) else repr(value)
                waiting += [inner for inner in _functions(value) if inner.__globals__ is scope]
    return found


def _wrapped_updates(function: types.FunctionType) -> Iterator[types.FunctionType]:
    """Those that a function calls as `sac.update`."""
    for name, attribute in _globals_in(function.__code__):
        module = function.__globals__.get(name)
        if attribute == "update" and inspect.ismodule(module):
            yield from _functions(getattr(module, "update", None))


@functools.lru_cache(1024)
def _globals_in(code: types.CodeType) -> tuple[tuple[str, Any], ...]:
    """Each global that some code loads, with the argument of the next instruction."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    own = [(step.argval, then.argval) for step, then in pairs if step.opname == "LOAD_GLOBAL"]
    nested = filter(inspect.iscode, code.co_consts)
    return *own, *(pair for inner in nested for pair in _globals_in(inner))
