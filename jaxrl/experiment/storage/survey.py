"""Following values to the users' code in them, and that code to the values that it reads."""

import contextlib
import dataclasses
import dis
import functools
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl._helpers import bytecode
from jaxrl._helpers.traces import enclosed
from jaxrl.envs.host import conventions
from jaxrl.experiment.storage.value_texts import VARIES, digest, is_text, text_of

PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
# These change nothing that is learned.
_IDLE_METHODS = {"render", "close", "__repr__", "__str__", "__del__", "__annotate_func__"}
_IDLE_ARGUMENTS = {"env", "render_mode"}
_GENERATED = {"__init__", "__eq__", "__hash__", "__setattr__", "__delattr__", "__replace__"}
_MOST_DEPTH, _MOST_ITEMS = 40, 100
# The parts of a MuJoCo model that people change.
_PHYSICS = ("body_mass", "geom_friction", "geom_size", "dof_damping", "actuator_gear")

# A value's name, the value, and whether it counts itself, or only any code in it does.
_Part = tuple[str, Any, bool]


class Survey:
    """Gathers, by name, a text for each piece of code and each value. It runs no such code."""

    def __init__(self) -> None:
        self._found: dict[str, str] = {}
        self._seen: dict[tuple[int, bool], Any] = {}
        # Options often hold a run's name too, so which of them count depends on what is mentioned.
        self._holders: list[tuple[str, Any, int]] = []
        self._mentioned: set[str] = set()
        self._assigned: set[str] = set()

    def visit(self, name: str, value: Any, *, counts: bool = True, depth: int = 0) -> None:
        """Takes a value, and all that it leads to. Unless it `counts`, only its code is taken."""
        parts: list[_Part] = []
        with contextlib.suppress(Exception):  # A user's object may answer anything with anything.
            if counts and (text := text_of(value)) is not None:
                self._found.setdefault(name, text)
                return
            if counts and callable(value) and not name.endswith(own := value.__name__):
                self._found.setdefault(f"the choice of {name}", digest(own))
        seen = id(value), counts and not inspect.isfunction(value)
        with contextlib.suppress(Exception):
            if seen not in self._seen and depth < _MOST_DEPTH:
                self._seen[seen] = value
                parts = list(self._parts(name, value, counts, depth))
        for inner, part, part_counts in parts:
            self.visit(inner, part, counts=part_counts, depth=depth + 1)

    def visit_layer(self, name: str, layer: Any, is_given: bool) -> None:
        """Takes the arguments that an env keeps by their names, and all data of a given one."""
        kind, own = type(layer), _attributes(layer)
        inits = (vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base))
        codes = [x.__code__ for x in map(inspect.unwrap, inits) if inspect.isfunction(x)]
        arguments = {x for code in codes for x in inspect.getargs(code).args} - _IDLE_ARGUMENTS
        is_looked_into = is_given and is_users(kind.__module__)
        numbers, state = conventions.numbers_of(layer), bytecode.assigned_after_init(kind)
        self.visit(kind.__name__, kind, counts=False)
        for key, value in own.items():
            is_data = is_looked_into and key not in state and not is_text(value)
            is_set = key.lstrip("_") in arguments or is_data or (is_given and key in numbers)
            if is_set and key.lstrip("_") != "seed":
                self.visit(f"{name}.{key}", value)
        if is_given and type(own.get("model")).__name__ == "MjModel":
            model = own["model"]
            physics = [
                model.opt.gravity,
                model.opt.timestep,
                *(getattr(model, x) for x in _PHYSICS),
            ]
            self.visit(f"{name}.model", physics)

    def finish(self) -> dict[str, str]:
        """Goes through the holders until no more code turns up, and returns all that was found."""
        count = -1
        while count < (count := len(self._seen)):
            for name, holder, depth in list(self._holders):
                with contextlib.suppress(Exception):
                    for inner, value in self._entries(name, holder):
                        self.visit(inner, value, depth=depth + 1)
        return {
            name: VARIES if name.rpartition(".")[2] in self._assigned else text
            for name, text in self._found.items()
        }

    def _parts(self, name: str, value: Any, counts: bool, depth: int) -> Iterator[_Part]:
        if isinstance(value, functools.partial):
            title = getattr(value.func, "__name__", name)
            yield name, value.func, False
            yield from ((f"{title}({key})", x, counts) for key, x in _arguments(value).items())
        elif inspect.ismethod(value):
            yield from [(name, value.__func__, False), (name, value.__self__, counts)]
        elif inspect.isfunction(value):
            yield from self._of_function(name, value)
        elif isinstance(value, type):
            yield from self._of_class(value, counts)
        elif isinstance(value, tuple | list):
            yield from ((f"{name}[{i}]", x, counts) for i, x in enumerate(value[:_MOST_ITEMS]))
        elif not inspect.ismodule(value) or is_users(value.__name__):
            own = value if isinstance(value, Mapping) else _attributes(value)
            yield from [(name, type(value), False), (name, own.get("__wrapped__"), False)]
            is_described = dataclasses.is_dataclass(value) or isinstance(value, Mapping)
            if counts or (is_users(type(value).__module__) and not is_described):
                self._holders.append((name, value, depth))
            elif is_described:
                yield from ((f"{name}.{k}", x, False) for k, x in list(own.items())[:_MOST_ITEMS])

    def _of_function(self, name: str, function: Any) -> Iterator[_Part]:
        code, inner, scope = function.__code__, enclosed(function), function.__globals__
        yield name, getattr(function, "__wrapped__", None), False
        if not is_users(scope.get("__name__", "__main__")):
            yield from ((name, value, False) for value in inner.values())
            return
        if code.co_name != "<lambda>":
            name = function.__qualname__.rpartition("<locals>.")[2]
        while name in self._found:
            name += "′"
        steps = [step for step in bytecode.instructions(code) if step.opname != "NOP"]
        self._found[name] = PYTHON + digest([(x.opname, _argument_text(x)) for x in steps])

        self._mentioned |= {*inspect.getargs(code).args}
        for step in steps:
            opname, argument = step.opname, step.argval
            if opname == "STORE_GLOBAL" or (opname == "STORE_DEREF" and argument in inner):
                self._assigned.add(argument)
            elif opname == "LOAD_GLOBAL" and argument in scope:
                yield argument, scope[argument], True
            elif opname == "IMPORT_NAME" and argument in sys.modules:
                yield argument, sys.modules[argument], True
            elif opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST", "IMPORT_FROM"):
                self._mentioned |= {argument} if isinstance(argument, str) else set()
        yield from ((f"{name}.{key}", value, True) for key, value in inner.items())
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        yield from ((f"{name}'s default {i}", x, True) for i, x in enumerate(defaults, 1))

    def _of_class(self, kind: type, is_called: bool) -> Iterator[_Part]:
        """A dataclass's defaults count only if code makes one, and is not just handed one."""
        state = bytecode.assigned_after_init(kind)
        for base in (base for base in kind.__mro__ if is_users(base.__module__)):
            title, methods = base.__name__, bytecode.methods(base)
            fields = getattr(base, "__dataclass_fields__", {})
            idle = _IDLE_METHODS | (_GENERATED if dataclasses.is_dataclass(base) else set())
            own = {k: x for k, x in methods.items() if k not in idle and is_users(_module(x))}
            self._found[f"the list of {title}'s methods"] = digest(sorted(own))
            yield from ((f"{title}.{name}", method, False) for name, method in own.items())
            skipped = {*methods, *fields, *state, "metadata"}
            values = {k: x for k, x in vars(base).items() if k not in skipped and k[:2] != "__"}
            values |= {name: field.default for name, field in fields.items() if is_called}
            yield from ((f"{title}.{name}", value, True) for name, value in values.items())

    def _entries(self, name: str, holder: Any) -> list[tuple[str, Any]]:
        if isinstance(holder, Mapping):
            if len(holder) > _MOST_ITEMS:
                return [(name, list(holder.items()))]
            kept = (k for k, x in holder.items() if not is_text(x) or k in self._mentioned)
            return [(f"{name}[{k!r}]", holder[k]) for k in kept if text_of(k) is not None]
        kind = type(holder)
        is_options = kind.__name__.endswith("Namespace") or dataclasses.is_dataclass(holder)
        if is_options or inspect.ismodule(holder) or is_users(kind.__module__):
            wanted = self._mentioned - bytecode.assigned_after_init(kind)
        else:
            wanted = {"args", "kwds"} if kind.__module__.startswith("scipy.stats") else set()
        return [(f"{name}.{k}", x) for k, x in _attributes(holder).items() if k in wanted]


def is_users(module: str) -> bool:
    """Whether a module is neither jaxrl's, nor Python's own, nor installed as a library."""
    package = module.partition(".")[0]
    if package != "__main__" and package in ("jaxrl", *sys.stdlib_module_names):
        return False
    file = getattr(sys.modules.get(module) or sys.modules.get(package), "__file__", None) or ""
    return not {"site-packages", "dist-packages"} & set(file.split(os.sep))


def _module(function: Any) -> str:
    return getattr(function, "__module__", None) or "builtins"


def _attributes(value: Any) -> dict[str, Any]:
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
    found = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return found | dict(getattr(value, "__dict__", {}))


def _arguments(call: functools.partial[Any]) -> dict[str, Any]:
    """A partial's arguments and defaults, by name where its function's signature tells that."""
    given = {str(i + 1): value for i, value in enumerate(call.args)} | call.keywords
    with contextlib.suppress(TypeError, ValueError):
        known = inspect.signature(call.func).parameters
        given = {name: own.default for name, own in known.items() if own.default is not own.empty}
        given |= dict(zip(known, call.args, strict=False)) | call.keywords
    return {name: value for name, value in given.items() if name not in _IDLE_ARGUMENTS}


def _argument_text(step: dis.Instruction) -> str:
    """A set's order varies from process to process."""
    return repr(sorted(map(repr, step.argval)) if type(step.argval) is frozenset else step.argval)
