"""The public names, as the API reference lists them."""

import dataclasses
import functools
import importlib
import inspect
import typing
from collections.abc import Iterator
from typing import Any

from jaxrl.algorithms import BUILT_IN
from jaxrl.algorithms.parts import Normalizer
from jaxrl.settings import value_text

MODULES = (
    "jaxrl",
    "jaxrl.algorithms",
    *(f"jaxrl.algorithms.{name}" for name in [*BUILT_IN, "parts"]),
    *(
        f"jaxrl.{name}"
        for name in ["data", "envs", "loggers", "loops", "networks", "ope", "testing", "types"]
    ),
)
# Users get these from functions, so their constructors are not public.
_RETURNED = ("Tuning", "Comparison", "Episodes", "Estimate", "Evaluation", "Report", "Run", "Score")
_RETURNED += (
    "Features",
    "Batch",
    "Minibatch",
    "Normalizer",
    "Preprocessor",
    "Ranking",
    "State",
    "Tuned",
)
# What JAX and Flax put on a class, or call.
_PLUMBING = ("name", "parent", "tree_flatten", "tree_unflatten", "scope")
# A state's bookkeeping, which the manual leaves out.
_BOOKKEEPING = ("default_conservatism", "global_preprocessor", "metric_units", "until_target")
_BOOKKEEPING += ("is_binary", "items", "least_support", "offsets", "wariness")
_OPERATORS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")


def exports(module: str) -> Iterator[tuple[str, Any]]:
    """A module's public names and their objects, without its submodules."""
    home = importlib.import_module(module)
    for name in home.__all__:
        if not inspect.ismodule(value := getattr(home, name)):
            yield name, value


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """The public methods and properties that jaxrl gives a class."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("jaxrl")]
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        member = inspect.getattr_static(cls, name)
        is_public = name in _OPERATORS or not (name.startswith("_") or name in _PLUMBING)
        is_property = isinstance(member, property | functools.cached_property)
        if name in ("replace", "validate") and cls.__name__ not in ("Settings", "Log"):
            continue  # They come with every frozen pytree, or with `Settings`.
        if is_public and name not in fields(cls) and (is_property or inspect.isroutine(member)):
            yield name, member if is_property else getattr(cls, name)


def fields(cls: type) -> list[str]:
    """A class's public data: its fields, and the attributes that its docstring lists."""
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    else:
        names = list(getattr(cls, "_fields", _documented(cls)))
    hidden = [
        *_PLUMBING,
        *_BOOKKEEPING * (cls.__name__ == "State"),
        *["types"] * (cls is Normalizer),
    ]
    names += [
        name for name in ("spec", "render_fps") if _is_constant(cls, name) and name not in names
    ]
    return [name for name in names if not name.startswith("_") and name not in hidden]


def parameters(value: Any) -> list[str] | None:
    """How something is called, with the words that it accepts; or None if users do not call it."""
    if isinstance(value, type):
        is_abstract = (
            issubclass(value, Warning) or typing.Protocol in value.__bases__ or value is Any
        )
        if is_abstract or value.__name__ in (*_RETURNED, "Policy", "Settings"):
            return None
    elif not (inspect.isroutine(value) and callable(value)):
        return None
    texts, starred = [], False
    function = value.__init__ if isinstance(value, type) and "__new__" not in vars(value) else value
    for own in inspect.signature(function).parameters.values():
        is_private = own.name == "self" or own.name.startswith("_")
        if is_private or (own.name in _PLUMBING and hasattr(value, "scope")):
            continue
        texts += ["*"] * (own.kind is own.KEYWORD_ONLY and not starred)
        starred |= own.kind in (own.KEYWORD_ONLY, own.VAR_POSITIONAL)
        stars = {own.VAR_POSITIONAL: "*", own.VAR_KEYWORD: "**"}.get(own.kind, "")
        texts.append(stars + own.name + _choices(own.annotation) + _default(own.default))
    return texts


def _documented(cls: type) -> list[str]:
    section = (inspect.getdoc(cls) or "").partition("Attributes:\n")[2].partition("\n\n")[0]
    return [line.split(":")[0].strip() for line in section.splitlines() if line[4] != " "]


def _is_constant(cls: type, name: str) -> bool:
    return not isinstance(getattr(cls, name, property()), property)


def _choices(annotation: Any) -> str:
    is_union = typing.get_origin(annotation) is typing.Union
    texts = [
        "|".join(map(repr, typing.get_args(own)))
        if typing.get_origin(own) is typing.Literal
        else "…"
        for own in (typing.get_args(annotation) if is_union else [annotation])
        if own is not type(None)
    ]
    return f": {'|'.join(texts)}" if set(texts) - {"…"} else ""


def _default(value: Any) -> str:
    if value is inspect.Parameter.empty:
        return ""
    if value is dataclasses.MISSING:
        return "=MISSING"
    is_module = hasattr(value, "scope")
    return "=" + (f"{type(value).__name__}()" if is_module else value_text(value))
