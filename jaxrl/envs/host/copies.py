"""Making a live env again, as it is now, so that it can be used without touching the original."""

import copy
import inspect
from typing import Any

from jaxrl._helpers.bytecode import assigned_after_init
from jaxrl._helpers.traces import enclosed
from jaxrl.envs.host import conventions
from jaxrl.envs.host.env_sources import build, cores_of, is_instance, overlap
from jaxrl.envs.host.live import close_all

# Their envs keep all that they have in their attributes, and share no pipe or simulator.
_SELF_CONTAINED = ("gymnasium", "pettingzoo", "mpe2")


def another(source: Any) -> Any:
    """A source of envs that equal these and surely step apart from them, or None if there is none.

    An env that renders is not copied, as the copy would share its window or its files.
    """
    if not is_instance(source):
        return source
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    is_plain_vector = type(source) in (SyncVectorEnv, AsyncVectorEnv)
    twin = _like_those_in(source) if is_plain_vector else _copied(source)
    return None if twin is None else lambda: twin


def is_standard(env: Any) -> bool:
    """Whether an env is known to be light, and to start each episode from its seed alone."""
    return _packages(env) <= {*_SELF_CONTAINED, "ale_py"}


def _packages(env: Any) -> set[str]:
    return {type(x).__module__.partition(".")[0] for x in conventions.layers_of(env)}


def _like_those_in(vector: Any) -> Any:
    """One env like a vector's, or one like each if they differ; None if one has been changed."""
    from gymnasium.vector import SyncVectorEnv

    def make(i: int) -> Any:
        twin = _copied(vector.envs[i]) if conventions.is_plain_sync(vector) else None
        return build(vector.env_fns[i]) if twin is None else twin

    if overlap(first := make(0), vector):
        return None
    names = {x for layer in conventions.layers_of(first) for x in conventions.numbers_of(layer)}
    names = {name for name in names if all(vector.call("has_wrapper_attr", name))}
    rows = list(zip(*(map(repr, vector.get_attr(name)) for name in names), strict=True)) or [()]
    twins = [first, *map(make, range(1, len(rows) if len(set(rows)) > 1 else 1))]
    own = [tuple(repr(twin.get_wrapper_attr(name)) for name in names) for twin in twins]
    if own != rows[: len(own)] or any(overlap(twin, vector) for twin in twins):
        close_all([twin for twin in twins if not overlap(twin, vector)], after_error=False)
        return None
    return SyncVectorEnv([lambda twin=twin: twin for twin in twins]) if twins[1:] else first


def _copied(env: Any) -> Any:
    from gymnasium.utils import EzPickle

    layers = conventions.layers_of(env)
    is_known = _packages(env) <= {*_SELF_CONTAINED}
    if not is_known or any(map(conventions.has_workers, layers)) or _looks_back(layers):
        return None
    if getattr(layers[-1], "render_mode", None):
        return None
    copies: dict[int, Any] = {}
    try:
        for core in cores_of(env):
            if isinstance(core, EzPickle):
                _copy_attributes(core, copies)
        return copy.deepcopy(env, copies)
    except TypeError:  # It holds what cannot be copied, such as a generator or a file.
        return None


def _looks_back(layers: list[Any]) -> bool:
    """Whether a wrapper's function reads one of these layers, as it would go on doing in a copy."""
    functions = (x for layer in layers for x in vars(layer).values() if inspect.isfunction(x))
    for function in functions:
        named = map(function.__globals__.get, function.__code__.co_names)
        if {*map(id, [*named, *enclosed(function).values()])} & {*map(id, layers)}:
            return True
    return False


def _copy_attributes(core: Any, copies: dict[int, Any]) -> None:
    """Copying such an env only builds it anew, so each attribute is then copied by itself."""
    twin = copy.deepcopy(core, copies)
    for name, value in vars(core).items():
        known = set(copies)
        try:
            vars(twin)[name] = copy.deepcopy(value, copies)
        except TypeError:  # The new one's own will do for what a reset makes, and for drawing.
            is_drawing = type(value).__module__.startswith("pygame")
            if not is_drawing and name not in assigned_after_init(type(core)):
                raise
            for unfinished in copies.keys() - known:
                del copies[unfinished]
