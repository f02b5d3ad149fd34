"""What a gymnasium env tells beyond its interface: masks, true returns, and its wrappers."""

import contextlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxrl._helpers.bytecode import assigned_after_init
from jaxrl.envs.host.faults import call_env

# The entries of `info` in which an env may report its return.
REPORTS = "episode", "final_info"
_MASK_METHOD = "action_masks"
_RECORDERS = {"RecordEpisodeStatistics", "Monitor"}
_NORMALIZED_REWARDS = (
    "env has NormalizeReward, so the returns that are reported would not be its true ones; put "
    "gymnasium.wrappers.RecordEpisodeStatistics inside that wrapper, and jaxrl reports those"
)
_NORMALIZED_OBSERVATIONS = (
    "env has NormalizeObservation, whose statistics reach neither evaluation nor the saved policy, "
    "so both would score worse than training. Remove it: by default, normalize_observations in the "
    "config does the same, and keeps them with the policy"
)


def has_workers(env: Any) -> bool:
    """Whether an env, under any wrappers, steps in processes of its own."""
    from gymnasium.vector import AsyncVectorEnv

    return isinstance(getattr(env, "unwrapped", env), AsyncVectorEnv)


def is_plain_sync(env: Any) -> bool:
    """Whether an env is a SyncVectorEnv with no wrapper, and so adds nothing to the envs in it."""
    from gymnasium.vector import SyncVectorEnv

    return type(env) is SyncVectorEnv


def changed_actions(vector: Any) -> tuple[Any, Any] | None:
    """A vector env's actions and those that its first env has now, if they differ."""
    *_, base = _layers(vector)
    if not (has_workers(base) or _is_sync(base)):
        return None
    now = base.get_attr("action_space")[0]
    return None if now == base.single_action_space else (base.single_action_space, now)


def inner_observation(vector: Any) -> Any:
    """What a reset of a vector's first env gives, before the vector fits that to its space."""
    *_, base = _layers(vector)
    if not has_workers(base):
        return getattr(base, "_env_obs", [None])[0]  # A SyncVectorEnv keeps the last ones.
    with contextlib.closing(base.env_fns[0]()) as twin:
        return call_env(twin.reset, seed=0)[0]


def layers_of(env: Any) -> list[Any]:
    """An env of any kind and all that it wraps in this process; of a vector's envs, the first."""
    own = getattr(env, "__dict__", {})
    inner = own["envs"][0] if _is_sync(env) else own.get("env", own.get("aec_env"))
    is_wrapper = inner is not None and (_is_sync(env) or getattr(env, "unwrapped", env) is not env)
    return [env, *(layers_of(inner) if is_wrapper else ())]


def time_limit_of(env: Any) -> int | None:
    """The most steps in an episode, if a `TimeLimit` wrapper or the env's registration says."""
    layers = layers_of(env)
    limits = [getattr(layer, "__dict__", {}).get("_max_episode_steps") for layer in layers]
    limits.append(getattr(getattr(layers[-1], "spec", None), "max_episode_steps", None))
    return next((int(x) for x in limits if isinstance(x, int | np.integer) and x > 0), None)


def numbers_of(layer: Any) -> dict[str, Any]:
    """The attributes of one layer that are numbers, and that none of its methods changes."""
    state, own = assigned_after_init(type(layer)), getattr(layer, "__dict__", {})
    return {k: x for k, x in own.items() if isinstance(x, int | float) and k not in state}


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


def check_wrappers(env: Any, *, is_trained_in: bool) -> None:
    """Refuses the wrappers whose running statistics would spoil the scores or the policy."""
    names = wrappers_of(env)
    if is_trained_in and "NormalizeObservation" in names:
        raise ValueError(_NORMALIZED_OBSERVATIONS)
    if "NormalizeReward" in names and not _RECORDERS & {*names[names.index("NormalizeReward") :]}:
        raise ValueError(_NORMALIZED_REWARDS)


def reward_wrappers(env: Any) -> list[str]:
    """The names of an env's wrappers that change its rewards."""
    from gymnasium import RewardWrapper
    from gymnasium.vector import VectorRewardWrapper

    kinds = RewardWrapper | VectorRewardWrapper
    outer = itertools.takewhile(lambda x: not hasattr(x, "compute_reward"), layers_of(env))
    return [_name(x) for x in outer if isinstance(x, kinds) or _name(x) == "NormalizeReward"]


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
