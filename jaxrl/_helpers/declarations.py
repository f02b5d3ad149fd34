"""What `jaxrl.setting` records of a field, and the check and the words that follow from it."""

import dataclasses
import inspect
import math
import types
import typing
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from jaxrl._helpers.checks import INT32_MAX, check_choice, check_number, check_size


@dataclasses.dataclass(frozen=True)
class Declaration:
    """The arguments of `jaxrl.setting`, which documents them."""

    doc: str
    low: float | None
    above: float | None
    high: float | None
    static: bool
    check: Callable[[str, Any], None] | None

    def bounds(self) -> str:
        """The range in words, such as "above 0, at most 1"."""
        ends = {"at least": self.low, "above": self.above, "at most": self.high}
        return ", ".join(f"{word} {end:,}" for word, end in ends.items() if end is not None)

    def verify(self, name: str, value: Any, annotation: Any) -> None:
        """Raises an error that names the field, unless the value has its type and range."""
        is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
        kinds = list(typing.get_args(annotation)) if is_union else [annotation]
        if type(None) in kinds:
            if value is None:
                return
            kinds.remove(type(None))
        if self.check is not None and not isinstance(value, jax.core.Tracer):
            self.check(name, value)
        if Callable in map(_outer, kinds):
            if callable(value):
                return
            kinds = [kind for kind in kinds if _outer(kind) is not Callable]
            if not kinds:
                raise TypeError(f"{name} must be a function, got {value!r}")
            name += ", unless it is a function,"
        self._verify_one(name, value, Any if kinds[1:] else kinds[0])

    def _verify_one(self, name: str, value: Any, kind: Any) -> None:
        low = -math.inf if self.low is None else self.low
        high = math.inf if self.high is None else self.high
        if kind in (int, float):
            if kind is int and self.static:
                check_size(name, value, -INT32_MAX)
            check_number(name, value, low, high, above=self.above, integer=kind is int)
        elif kind is bool:
            if not isinstance(value, np.ndarray | jax.Array):
                check_choice(name, value, (True, False))
        elif _outer(kind) is Literal:
            check_choice(name, value, typing.get_args(kind))
        elif _outer(kind) is tuple:
            if not isinstance(value, tuple):
                raise TypeError(f"{name} must be a tuple, got {value!r}")
            entries = typing.get_args(kind)
            for entry in value:
                self._verify_one(f"each of {name}", entry, entries[0] if ... in entries else Any)
        elif kind is str and not isinstance(value, str):
            raise TypeError(f"{name} must be a string, got {value!r}")
        elif self.bounds():
            for leaf in jax.tree.leaves(value):
                if not isinstance(leaf, str):
                    self._verify_one(name, leaf, float)


def declared(cls: Any) -> list[tuple[dataclasses.Field[Any], Declaration]]:
    """The fields of a dataclass that were declared with `jaxrl.setting`."""
    fields = dataclasses.fields(cls)
    return [(field, field.metadata["setting"]) for field in fields if "setting" in field.metadata]


def annotation_of(cls: type, field: dataclasses.Field[Any]) -> Any:
    """A field's type, also under `from __future__ import annotations`."""
    if not isinstance(field.type, str):
        return field.type
    alone = types.SimpleNamespace(__annotations__={field.name: field.type})
    return typing.get_type_hints(alone, getattr(inspect.getmodule(cls), "__dict__", {}))[field.name]


def _outer(kind: Any) -> Any:
    return typing.get_origin(kind) or kind
