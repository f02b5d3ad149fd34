"""A functional env's numbers and sizes by name, in whichever of its wrappers they are."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl._helpers.checks import check_number, nearest
from jaxrl._helpers.trees import by_name, with_leaves
from jaxrl.envs.wrappers import Wrapper, layers
from jaxrl.settings import Settings, as_arrays
from jaxrl.types import Env


def numbers(env: Env) -> dict[str, Any]:
    """Its leaves, each by its field's name; or if several have that, by its whole path."""
    leaves = by_name(env)
    return {name: leaves[path] for name, path in _paths(env).items()}


def with_numbers(env: Env, changes: Mapping[str, Any] | None) -> Any:
    """The env with some of those replaced, unchecked. They may be traced."""
    if not changes:
        return env
    paths = _paths(env)
    return with_leaves(env, {paths[name]: value for name, value in changes.items()})


def number(env: Env, name: str) -> Any:
    """The present value of a number that is to vary."""
    paths, last = _paths(env), name.rpartition(".")[2]
    for depth, layer in enumerate(layers(env)):
        if name in paths:
            is_inside = paths[name].startswith("env." * (depth + 1))
        else:
            is_inside = has_field(getattr(layer, "env", None), name)
        if is_inside and isinstance(layer, Wrapper):
            layer._check_open(last)
    if name not in paths:
        hint = nearest(name, paths) or f"; it has {', '.join(paths) or 'none'}"
        raise ValueError(f"env has no number {name!r}{hint}")
    return numbers(as_arrays(env))[name]


def checked(env: Env, name: str, values: Any) -> Any:
    """Some values of a number, along a leading axis and in its dtype, if the env takes them."""
    like = number(env, name)
    check_number(name, np.asarray(values), integer=like.dtype.kind != "f")
    values = np.asarray(values, like.dtype)
    for value in values:
        for own in layers(with_numbers(env, {name: value})):
            if isinstance(own, Settings):
                own.validate()
    return values


def has_field(env: Any, name: str) -> bool:
    """Whether it, or an env inside it, has a field of this name, which may be static."""
    return any(name in getattr(own, "__dataclass_fields__", ()) for own in layers(env))


def with_field(env: Any, name: str, value: Any) -> Any:
    """The env, built again with another value of such a field."""
    if name in getattr(env, "__dataclass_fields__", ()):
        return dataclasses.replace(env, **{name: value})
    if isinstance(env, Wrapper):
        env._check_open(name)
    return dataclasses.replace(env, env=with_field(env.env, name, value))


def _paths(env: Env) -> dict[str, str]:
    paths = list(by_name(env))
    lasts = [path.rpartition(".")[2] for path in paths]
    return {last if lasts.count(last) == 1 else x: x for last, x in zip(lasts, paths, strict=True)}
