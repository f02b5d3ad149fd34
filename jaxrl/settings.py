"""Frozen pytrees of settings."""

import dataclasses
import functools
import inspect
import numbers
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict

from jaxrl._helpers.checks import is_key, suggesting
from jaxrl._helpers.declarations import Declaration, annotation_of, declared

_NAMED, EVERY_FIELD = "_named", "*"


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declares a field that shapes the compiled program: a size, a switch or a function."""
    return dataclasses.field(default=default, metadata={"pytree_node": False})


def setting(
    default: Any,
    doc: str,
    *,
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
    static: bool = False,
    check: Callable[[str, Any], None] | None = None,
) -> Any:
    """Declares a field of `Settings` once: its check and its line in the docstring follow.

    The field's annotation says what is checked: `float`, `int`, `bool`, `str`, a `Literal`, a
    `Callable`, a `tuple[int, ...]` of such, or any of those or `None`. With another annotation,
    only the range of the numbers in it is.

    Args:
        default: The value if none is given.
        doc: A sentence on what it means.
        low: The least value of a number, or of each in a tuple.
        above: What it must be greater than.
        high: Its greatest value.
        static: Whether it shapes the compiled program, as with `jaxrl.static`.
        check: A further check, called with the field's name and its value, unless that is None
            or is being traced.
    """
    if not isinstance(doc, str):
        raise TypeError(f"doc must be a sentence, got {doc!r}")
    declaration = Declaration(doc, low, above, high, static, check)
    metadata = {"pytree_node": not static, "setting": declaration}
    return dataclasses.field(default=default, metadata=metadata)


def is_static(field: dataclasses.Field[Any]) -> bool:
    """Whether a field was declared with `static`, or with Flax's equivalent."""
    return not field.metadata.get("pytree_node", True)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class Settings:
    """Base class of configs and envs: a frozen dataclass that is also a pytree.

    Fields are leaves, so they can be traced and swept, unless declared static. Those declared with
    `setting` are checked, and then `validate` runs, when a user builds or replaces an instance; but
    not when JAX rebuilds one around tracers or placeholders. A subclass's own `validate` keeps its
    parent's checks by calling `super().validate()`.
    """

    def __init_subclass__(cls, *, kw_only: bool = False) -> None:
        written = cls.__doc__
        dataclasses.dataclass(frozen=True, repr=False, kw_only=kw_only)(cls)
        if declared(cls):
            cls.__doc__ = _documented(cls, inspect.cleandoc(written or f"{cls.__name__}."))
            cls.validate = _checking(cls)  # type: ignore[method-assign, assignment]
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        cls.__init__ = _noting_names(cls)  # type: ignore[method-assign]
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
        for field, declaration in declared(self):
            value = getattr(self, field.name)
            if declaration.static and isinstance(value, Mapping):
                vars(self)[field.name] = FrozenDict({k: _by_value(v) for k, v in value.items()})
        self.validate()

    def validate(self) -> None:
        """Raises an error that names the field, if the settings do not go together."""

    def replace(self, **changes: Any) -> Self:
        """Returns a checked copy with some fields changed."""
        changed, named = dataclasses.replace(self, **changes), named_fields(self)  # type: ignore[type-var]
        vars(changed)[_NAMED] = None if named is None else named | changes.keys()
        return changed

    def __repr__(self) -> str:
        name, fields = _texts(self)
        return f"{name}({', '.join(fields)})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """In a notebook, a line for each field, unless all fit on one."""
        name, fields = _texts(self)
        lines = f"{name}(\n" + "".join(f"    {field},\n" for field in fields) + ")"
        printer.text(lines if len(repr(self)) > printer.max_width else repr(self))


def named_fields(settings: Any) -> frozenset[str] | None:
    """The fields that were named as it was built or replaced; or None if it is `complete`.

    Where all were passed, as `dataclasses.replace` and parsers do, there is only `EVERY_FIELD`.
    """
    named: frozenset[str] | None = getattr(settings, _NAMED, None)
    return named


def complete(settings: Any) -> Any:
    """Marks an instance as one whose every field is meant, so that none is chosen for it."""
    if isinstance(settings, Settings):
        vars(settings)[_NAMED] = None
    return settings


def _noting_names(cls: Any) -> Any:
    build, count = suggesting(cls.__init__, cls.__name__), len(dataclasses.fields(cls))

    @functools.wraps(build)
    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        build(self, *args, **keywords)
        vars(self)[_NAMED] = frozenset([EVERY_FIELD] if len(keywords) == count else keywords)

    return __init__


def _checking(cls: Any) -> Callable[[Any], None]:
    """A class's `validate`, after the checks of the fields that the class itself declares."""
    own = [pair for pair in declared(cls) if pair[0].name in inspect.get_annotations(cls)]
    written = vars(cls).get("validate", lambda self: super(cls, self).validate())

    @functools.wraps(cls.validate)
    def validate(self: Any) -> None:
        latest = {field.name: declaration for field, declaration in declared(self)}
        for field, declaration in own:
            if latest.get(field.name, declaration) is declaration:  # Or a subclass has its own.
                declaration.verify(field.name, getattr(self, field.name), annotation_of(cls, field))
        written(self)

    return validate


def _documented(cls: type, summary: str) -> str:
    """A docstring with an entry for each declared field."""
    entries = [
        textwrap.fill(
            f"{field.name}: {own.doc}", 96, subsequent_indent="    ", break_on_hyphens=False
        )
        for field, own in declared(cls)
    ]
    return f"{summary}\n\nAttributes:\n" + textwrap.indent("\n".join(entries), "    ") + "\n"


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
    if isinstance(value, FrozenDict):
        return "{" + ", ".join(f"{key!r}: {value_text(own)}" for key, own in value.items()) + "}"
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
