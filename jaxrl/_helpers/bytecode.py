"""Reading what a function or a class does from its bytecode, which is there when no source is."""

import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """A function's instructions, with those of the functions and comprehensions inside it."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, types.CodeType):
            yield from instructions(instruction.argval)
        else:
            yield instruction


def methods(kind: type) -> dict[str, Any]:
    """The functions in a class's own body, taken out of any property or the like."""
    found = {}
    for name, value in vars(kind).items():
        for holder in ("wrapped", "fget", "func", "__func__"):
            value = getattr(value, holder, value) if hasattr(type(value), "__get__") else value
        if callable(value) and not isinstance(value, type):
            found[name] = value
    return found


def assigned_after_init(kind: type) -> frozenset[str]:
    """The attributes that a class's methods assign once it is built, which are its state."""
    own = (x for base in kind.__mro__ for name, x in methods(base).items() if name != "__init__")
    functions = filter(inspect.isfunction, map(inspect.unwrap, own))
    return frozenset().union(*(_assigned_in(function.__code__) for function in functions))


@functools.lru_cache(1024)
def _assigned_in(code: types.CodeType) -> set[str]:
    return {step.argval for step in instructions(code) if step.opname == "STORE_ATTR"}
