"""What a gymnasium env tells beyond its interface: masks, true returns, and its wrappers."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxrl.envs.host.faults import call_env

_MASK_METHOD = "action_masks"
_RECORDERS = {"RecordEpisodeStatistics", "Monitor"}
_NORMALIZED_REWARDS = (
    "env has NormalizeReward, so the returns that are reported are not its true ones; put "
    "gymnasium.wrappers.RecordEpisodeStatistics inside that wrapper, and jaxrl reports those"
)
_NORMALIZED_OBSERVATIONS = (
    "env has NormalizeObservation, whose statistics reach neither evaluation nor the saved policy, "
    "so both will score worse than training. Remove it: ppo standardises observations by itself, "
    "and other algorithms can take them through a fixed TransformObservation"
)


def has_workers(env: Any) -> bool:
    """Whether an env, under any wrappers, steps in processes of its own."""
    from gymnasium.vector import AsyncVectorEnv

    return isinstance(getattr(env, "unwrapped", env), AsyncVectorEnv)


def has_mask_method(env: Any) -> bool:
    """Whether an env has `action_masks()`, as sb3-contrib's do, for the actions that it takes."""
    owner = _mask_owner(env)
    if hasattr(owner, _MASK_METHOD) or owner is not getattr(owner, "unwrapped", owner):
        return _takes_nothing(getattr(owner, _MASK_METHOD, None))
    if has_workers(owner):
        return all(owner.call("has_wrapper_attr", _MASK_METHOD))
    return _is_sync(owner) and all(map(has_mask_method, owner.envs))


def ask_for_mask(env: Any) -> Any:
    """What `action_masks()` gives now: for a vector env, a row for each of its envs."""
    owner = _mask_owner(env)
    if hasattr(owner, _MASK_METHOD):
        return call_env(getattr(owner, _MASK_METHOD))
    if has_workers(owner):
        return call_env(owner.call, _MASK_METHOD)
    return [ask_for_mask(inner) for inner in owner.envs]


def one_in_this_process(env: Any, closing: contextlib.ExitStack) -> Any:
    """A single env: this one, a vector's first, or a twin of one that a worker has."""
    *_, base = _layers(env)
    if has_workers(base):
        return closing.enter_context(contextlib.closing(base.env_fns[0]()))
    return base.envs[0] if _is_sync(base) else env


def method_of(env: Any, name: str) -> Callable[..., Any] | None:
    """The outermost method of this name under an env's wrappers."""
    return next(filter(callable, (getattr(layer, name, None) for layer in _layers(env))), None)


def reported_return(info: Any, rows: int) -> Any:
    """The return in `info["episode"]`, or NaN. A vector env's has an entry for each env."""
    found: Any = np.nan
    for holder in (info, info.get("final_info")) if isinstance(info, Mapping) else ():
        if isinstance(holder, Mapping) and isinstance(episode := holder.get("episode"), Mapping):
            total = np.squeeze(episode.get("r", found))
            if total.dtype.kind in "iuf" and total.size in (1, rows):
                found = np.where(holder.get("_episode", True), total, found)
    return found


def return_so_far(env: Any) -> float:
    """What a single env's RecordEpisodeStatistics has added up, or NaN if it has none."""
    totals = (x.episode_returns for x in _layers(env) if _name(x) == "RecordEpisodeStatistics")
    return float(next(totals, np.nan))


def records_returns(env: Any) -> bool:
    """Whether one of an env's own wrappers is there to report its returns."""
    return bool(_RECORDERS & set(map(_name, _layers(env))))


def clipped_to(env: Any) -> Any:
    """The bounded action space that a ClipAction wrapper hides from an env's user, or None."""
    if "ClipAction" not in wrappers_of(env):
        return None
    for layer in _layers(env):
        if _name(layer) == "ClipAction":
            return _actions_of(layer.env)
        if _actions_of(layer) != _actions_of(env):
            return None
    if has_workers(layer):
        with contextlib.closing(layer.env_fns[0]()) as twin:
            return clipped_to(twin)
    return clipped_to(layer.envs[0]) if _is_sync(layer) else None


def warnings(env: Any, *, is_trained_in: bool) -> list[str]:
    """Warnings of the wrappers that keep running statistics."""
    names, found = wrappers_of(env), []
    if "NormalizeReward" in names:
        inside = names[names.index("NormalizeReward") :]
        found += [] if _RECORDERS & {*inside} else [_NORMALIZED_REWARDS]
    return found + [_NORMALIZED_OBSERVATIONS] * (is_trained_in and "NormalizeObservation" in names)


def wrappers_of(env: Any) -> list[str]:
    """The classes that make up an env, outermost first; in a vector, on into its first env."""
    *_, base = layers = list(_layers(env))
    names = list(map(_name, layers))
    if has_workers(base):  # Their wrappers show as "<TimeLimit<CartPoleEnv<CartPole-v1>>>".
        return names + re.findall(r"<(\w+)", base.call("__str__")[0])
    return names + wrappers_of(base.envs[0]) if _is_sync(base) else names


def _name(layer: Any) -> str:
    """The name of a wrapper's class, or of the one of gymnasium's that it extends."""
    known = _RECORDERS | {"NormalizeReward", "NormalizeObservation", "ClipAction", "TimeLimit"}
    names = [kind.__name__ for kind in type(layer).__mro__]
    return next((name for name in names if name in known), names[0])


def _takes_nothing(method: Any) -> bool:
    try:
        inspect.signature(method).bind()
    except (TypeError, ValueError):
        return False
    return True


def _layers(env: Any) -> Iterator[Any]:
    from gymnasium import Wrapper
    from gymnasium.vector import VectorWrapper

    while isinstance(env, Wrapper | VectorWrapper):
        yield env
        env = env.env
    yield env


def _mask_owner(env: Any) -> Any:
    """The layer to ask. A wrapper that has changed the actions hides the masks of those below."""
    actions = _actions_of(env)
    while not hasattr(env, _MASK_METHOD) and env is not getattr(env, "unwrapped", env):
        if _actions_of(inner := getattr(env, "env", None)) != actions:
            break
        env = inner
    return env


def _actions_of(env: Any) -> Any:
    return getattr(env, "single_action_space", getattr(env, "action_space", None))


def _is_sync(env: Any) -> bool:
    from gymnasium.vector import SyncVectorEnv

    return isinstance(env, SyncVectorEnv)
