"""Checks of arguments, whose errors name what is wrong."""

import difflib
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Iterable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

INT32_MAX = 2**31 - 1

# Other libraries' words, each with ours. Where ours depends on the algorithm, there are several.
_SYNONYMS = {
    "gamma": "discount",
    "lr": "learning_rate",
    "tau polyak": "target_rate",
    "lam lambda_ q_lambda": "gae_lambda return_lambda",
    "clip_coef clip_eps clip_param": "clip_range",
    "ent_coef alpha": "entropy_weight temperature",
    "vf_coef": "value_weight",
    "n_steps num_steps": "rollout_steps n_step",
    "n_epochs update_epochs num_epochs": "epochs",
    "num_minibatches batch_size": "minibatches",
    "net_arch hidden_sizes hidden_dims policy_kwargs": "hidden",
    "anneal_lr": "decay_updates",
    "policy_delay policy_frequency": "actor_period",
    "target_update_interval target_network_frequency": "target_period",
    "exploration_fraction": "epsilon_steps",
    "exploration_initial_eps start_e": "epsilon_start",
    "exploration_final_eps end_e": "epsilon_end",
    "reward_scale": "reward_divisor",
    "temperature": "policy_temperature",
    "total_timesteps timesteps": "steps",
    "n_envs": "num_envs",
    "learning_starts": "warmup",
    "train_freq train_frequency": "update_every",
    "gradient_steps": "num_updates",
    "eval_freq": "eval_every",
    "n_eval_episodes": "eval_episodes",
    "env_id": "env",
    "verbose progress_bar": "progress",
}
_OF_THE_LOOP = ("steps", "seed", "num_envs", "warmup", "update_every", "num_updates")

_P = ParamSpec("_P")
_R = TypeVar("_R")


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
        hint = "; give a schedule to train, as schedules={...}" * is_schedule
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


def ours(name: Any, names: Iterable[str]) -> str | None:
    """The one of these names that is this one, or our word for it."""
    words = next((own for theirs, own in _SYNONYMS.items() if name in theirs.split()), "")
    known = set(names)
    return next((word for word in [name, *words.split()] if word in known), None)


def nearest(name: Any, names: Iterable[str]) -> str:
    """The end of a message about a name that is not known: our word for it, or the nearest."""
    names = list(names)
    found = (
        [word] if (word := ours(name, names)) else difflib.get_close_matches(str(name), names, 1)
    )
    return "".join(f"; did you mean {word!r}?" for word in found)


def check_keywords(
    owner: str, given: Iterable[str], known: Collection[str], of_config: Collection[str] = ()
) -> None:
    """Refuses a keyword that is not known, and says what was meant, or where that is given."""
    for name in (name for name in given if name not in known):
        hint = nearest(name, known)
        if not ours(name, known):
            if word := ours(name, of_config):
                hint = f"; it belongs to the algorithm's config, as in config=Config({word}=...)"
            elif owner == "Config" and (word := ours(name, _OF_THE_LOOP)):
                hint = f"; it belongs to the call, as in train(..., {word}=...)"
        raise TypeError(f"{owner} has no setting {name!r}{hint}")


def suggesting(function: Callable[_P, _R], owner: str | None = None) -> Callable[_P, _R]:
    """Has a function suggest the nearest name for a mistyped keyword."""
    known = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        return function

    @functools.wraps(function)
    def checked(*args: _P.args, **keywords: _P.kwargs) -> _R:
        config = getattr(args[0] if args else keywords.get("algorithm"), "Config", None)
        fields = getattr(config, "__dataclass_fields__", ())  # If the call is given an algorithm.
        check_keywords(owner or function.__name__, keywords, known, fields)
        return function(*args, **keywords)

    return checked


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Checks a switch."""
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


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


def direction(name: str, rule: Any) -> tuple[str, bool]:
    """What an argument names after "max:" or "min:", and whether less of that is better."""
    if not str(rule).startswith(("max:", "min:")):
        raise ValueError(
            f'{name} is {rule!r}, and may be best high or low; give "max:{rule}" or "min:{rule}"'
        )
    return rule[4:], rule.startswith("min:")
