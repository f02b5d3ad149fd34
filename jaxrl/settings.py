"""Frozen pytrees of settings, and the checks that their fields share."""

import dataclasses
import functools
import numbers
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.checks import is_key, suggesting


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declares a field that shapes the compiled program: a size, a switch or a function."""
    return dataclasses.field(default=default, metadata={"pytree_node": False})


def is_static(field: dataclasses.Field[Any]) -> bool:
    """Whether a field was declared with `static`, or with Flax's equivalent."""
    return not field.metadata.get("pytree_node", True)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class Settings:
    """Base class of configs and envs: a frozen dataclass that is also a pytree.

    Fields are leaves, so they can be traced and swept, unless declared with `static`. A subclass
    puts its checks in `validate`, which runs when a user builds or replaces an instance, and not
    when JAX rebuilds one around tracers or placeholders.
    """

    def __init_subclass__(cls, *, kw_only: bool = False) -> None:
        dataclasses.dataclass(frozen=True, repr=False, kw_only=kw_only)(cls)
        cls.__init__ = suggesting(cls.__init__, cls.__name__)  # type: ignore[method-assign]
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        leaves = [f.name for f in fields if not is_static(f)]
        statics = [f.name for f in fields if is_static(f)]

        def flatten(self: Settings) -> tuple[list[Any], tuple[Any, ...]]:
            children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in leaves]
            return children, tuple(getattr(self, name) for name in statics)

        def unflatten(fixed: tuple[Any, ...], children: Any) -> Settings:
            self = object.__new__(cls)
            vars(self).update(zip([*statics, *leaves], [*fixed, *children], strict=True))
            return self

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if is_static(field):
                if isinstance(getattr(self, field.name), np.ndarray | jax.Array):
                    raise TypeError(
                        f"{field.name} is static, so it cannot be an array; make it a plain "
                        "field, or a tuple"
                    )
                vars(self)[field.name] = _by_value(getattr(self, field.name))
        self.validate()

    def validate(self) -> None:
        """Raises an error that names the field, if a setting is out of range."""

    def replace(self, **changes: Any) -> Self:
        """Returns a checked copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def __repr__(self) -> str:
        name, fields = _texts(self)
        return f"{name}({', '.join(fields)})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """In a notebook, a line for each field, unless all fit on one."""
        name, fields = _texts(self)
        lines = f"{name}(\n" + "".join(f"    {field},\n" for field in fields) + ")"
        printer.text(lines if len(repr(self)) > printer.max_width else repr(self))


def _texts(settings: Any) -> tuple[str, list[str]]:
    """A class's name, with its algorithm's if it is a Config, and its fields as they are typed."""
    name, module = type(settings).__name__, type(settings).__module__.rpartition(".")[2]
    fields = [
        f"{f.name}={value_text(getattr(settings, f.name))}"
        for f in dataclasses.fields(settings)
        if f.repr
    ]
    return f"{module}.{name}" if name == "Config" and module != "__main__" else name, fields


def value_text(value: Any) -> str:
    """A setting as it is typed: a function by its name, and an array as its numbers."""
    if isinstance(value, functools.partial):
        keywords = (f"{name}={value_text(own)}" for name, own in value.keywords.items())
        return f"partial({', '.join([*map(value_text, (value.func, *value.args)), *keywords])})"
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
    if is_array and not isinstance(value, jax.core.Tracer) and not is_key(value):
        return np.array2string(np.asarray(value), separator=", ", formatter={"float_kind": str})
    return repr(value)


class _Partial(functools.partial[Any]):
    """A partial that equals any other with the same function and arguments."""

    def _parts(self) -> tuple[Any, ...]:
        return self.func, self.args, tuple(sorted(self.keywords.items()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Partial) and self._parts() == other._parts()

    def __hash__(self) -> int:
        return hash(self._parts())


def _by_value(value: Any) -> Any:
    """Makes lists and partials compare by value, so that building one again does not retrace."""
    if isinstance(value, list):
        return tuple(_by_value(item) for item in value)
    if type(value) is functools.partial:
        partial = _Partial(value.func, *value.args, **value.keywords)
        try:
            hash(partial)
        except TypeError:  # Its arguments can change, so only its identity is safe to compare.
            return value
        return partial
    return value


def as_arrays(tree: Any) -> Any:
    """Gives every leaf a fixed dtype, so that equal settings never compile twice.

    A dataclass field annotated `float` becomes float32 even if it was given an integer. Python
    numbers become NumPy arrays, which takes no compiling.
    """
    if isinstance(tree, jax.Array):
        return tree.astype(tree.dtype) if jax.typeof(tree).weak_type else tree
    if isinstance(tree, numbers.Number | np.ndarray | np.generic):
        return np.asarray(tree, jnp.result_type(tree))
    if jax.tree_util.all_leaves([tree]):
        raise TypeError(f"{tree!r} is not a number, so its field must be declared static")
    converted = jax.tree.map(as_arrays, tree, is_leaf=lambda node: node is not tree)
    for field in dataclasses.fields(tree) if dataclasses.is_dataclass(tree) else ():
        value = getattr(converted, field.name)
        is_float = field.type in (float, float | None, "float", "float | None")
        if is_float and not is_static(field) and hasattr(value, "astype"):
            object.__setattr__(converted, field.name, value.astype(np.float32))
    return converted
