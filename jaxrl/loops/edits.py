"""Noticing changes to the functions that an algorithm calls, which JAX's caches cannot see."""

import dis
import functools
import inspect
import types
import weakref
from typing import Any

import jax

# Those that loops take from the algorithm itself.
_CONTRACT = ("init", "update", "policy", "buffer", "sampler", "observe", "prepare", "forecast")

_LAST_CALLED: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def forget_if_edited(algorithm: Any) -> None:
    """Drops all compiled programs if a helper was redefined, as in a notebook, since last time."""
    for function in filter(None, (_source(getattr(algorithm, name, None)) for name in _CONTRACT)):
        called = _called(function)
        before, _LAST_CALLED[function] = _LAST_CALLED.get(function, called), called
        if any(before.get(name, own) is not own for name, own in called.items()):
            jax.clear_caches()


def check_in_use(algorithm: Any) -> None:
    """Refuses an algorithm with a function, such as a loss, that its `update` would pass over."""
    if inspect.ismethod(algorithm.update) or not (update := _source(algorithm.update)):
        return
    for name, called in _called(update).items():
        own = getattr(algorithm, name, called)
        if name not in _CONTRACT and inspect.isfunction(called) and own is not called:
            home = update.__module__
            way = f"pass it in the config, as overrides={{{name!r}: ...}}"
            way = way if home.startswith("jaxrl.") else "give it an update that calls this one"
            raise TypeError(
                f"algorithm.{name} would have no effect, as its update calls {home}.{name}; {way}"
            )


def _source(function: Any) -> types.FunctionType | None:
    """The plain function within any decorators or method."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    return function if inspect.isfunction(function) else None


def _called(function: types.FunctionType) -> dict[str, Any]:
    """The callable globals that a function reads, itself or through others of its module."""
    found, waiting = {}, [function]
    while waiting:
        for name in _globals_read(waiting.pop().__code__):
            if name not in found and callable(value := function.__globals__.get(name)):
                found[name] = value
                if (inner := _source(value)) and inner.__globals__ is function.__globals__:
                    waiting.append(inner)
    return found


@functools.lru_cache(1024)
def _globals_read(code: types.CodeType) -> tuple[str, ...]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    nested = filter(inspect.iscode, code.co_consts)
    return *own, *(name for inner in nested for name in _globals_read(inner))
