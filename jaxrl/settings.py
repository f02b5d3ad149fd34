"""Frozen pytrees of settings, and the checks that their fields share."""

import dataclasses
import difflib
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Iterable
from typing import Any, ParamSpec, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

INT32_MAX = 2**31 - 1

_P = ParamSpec("_P")
_R = TypeVar("_R")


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


def is_key(leaf: Any) -> bool:
    """Whether an array holds JAX's random keys."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_or_default(key: Any) -> jax.Array:
    """Checks an optional argument named `key`. None stands for the key of seed 0."""
    if key is None:
        return jax.random.key(0)
    check_key(key)
    return key


def check_key(key: Any) -> None:
    """Checks an argument named `key`."""
    if not (hasattr(key, "dtype") and (is_key(key) or key.dtype == np.uint32)):
        raise TypeError(f"key must come from jax.random.key(seed), got {key!r}")


def check_number(
    name: str,
    value: Any,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    above: float | None = None,
    integer: bool = False,
) -> None:
    """Checks a leaf: a number, or an array of them for a sweep. A tracer cannot be checked."""
    if isinstance(value, jax.core.Tracer):
        return
    is_array = isinstance(value, numbers.Number | np.ndarray | jax.Array)
    if not is_array or np.asarray(value).dtype.kind not in ("iu" if integer else "iuf"):
        is_schedule = callable(value) and name.endswith("learning_rate")
        hint = "; a schedule goes inside optimizer, or see decay_updates" * is_schedule
        raise TypeError(
            f"{name} must be {'an integer' if integer else 'a number'}, got {value!r}{hint}"
        )
    array = np.asarray(value)
    high = min(high, INT32_MAX) if integer else high
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, got {value}")
    if above is not None and (array <= above).any():
        raise ValueError(f"{name} must be above {above}, got {value}")
    if (array < low).any():
        raise ValueError(f"{name} must be at least {low}, got {value}")
    if (array > high).any():
        raise ValueError(f"{name} must be at most {high}, got {value}")


def check_scalars(name: str, tree: Any) -> None:
    """Refuses leaves with axes: a sweep's arrays must be mapped over before they are used."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if np.ndim(leaf):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} must be one number, but has shape "
                f"{np.shape(leaf)}; to sweep it, use jax.vmap"
            )


def check_size(name: str, value: Any, low: int = 1, high: int = INT32_MAX) -> None:
    """Checks a static integer."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}, got {value}")
    if int(value) > high:
        raise ValueError(f"{name} must be at most {high}, got {value}")


def nearest(name: Any, names: Iterable[str]) -> str:
    """The end of a message about a name that is not known: the nearest one, if any is near."""
    return "".join(f"; did you mean {n!r}?" for n in difflib.get_close_matches(str(name), names, 1))


def check_keywords(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuses a keyword that is not known, and suggests the nearest."""
    for name in given:
        if name not in known:
            raise TypeError(f"{owner} has no setting {name!r}{nearest(name, known)}")


def suggesting(function: Callable[_P, _R], owner: str | None = None) -> Callable[_P, _R]:
    """Has a function suggest the nearest name for a mistyped keyword."""
    known = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        return function

    @functools.wraps(function)
    def checked(*args: _P.args, **keywords: _P.kwargs) -> _R:
        check_keywords(owner or function.__name__, keywords, known)
        return function(*args, **keywords)

    return checked


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Checks a switch."""
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
