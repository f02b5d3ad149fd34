"""The entries of an env's `info`, or of a functional env's extras, that reach the user."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxrl._helpers.checks import nearest
from jaxrl.envs import env_calls
from jaxrl.types import Env

# The entry that is reported unasked, as Gymnasium-Robotics and Stable-Baselines3 name it.
SUCCESS = "is_success"


def checked_keys(keys: Any) -> tuple[str, ...]:
    """Checks an argument named `info_keys`."""
    is_list = isinstance(keys, Sequence) and not isinstance(keys, str)
    if not is_list or not all(isinstance(key, str) for key in keys):
        raise TypeError(f'info_keys must be a list of names, such as ["cost"], got {keys!r}')
    return tuple(dict.fromkeys(keys))


def extras_of(env: Env, keys: Sequence[str], what: str = "info_keys") -> Mapping[str, Any]:
    """The shapes of a functional env's extras, after checking that they have these keys."""

    def step(env: Env) -> Any:
        key, spec = jax.random.key(0), env.spec
        action = jax.numpy.zeros((*spec.agent_shape, *spec.action.shape), spec.action.dtype)
        return env_calls.step(env, key, env_calls.reset(env, jax.random.key(1))[0], action)[
            1
        ].extras

    extras = jax.eval_shape(step, env)
    extras = extras if isinstance(extras, Mapping) else {}
    for key in keys:
        if key not in extras:
            raise ValueError(
                f"{what} has {key!r}, but the extras of env's steps have "
                f"{', '.join(map(str, extras)) or 'no keys'}{nearest(key, list(map(str, extras)))}"
            )
    return extras


def check_needed(env: Env, keys: Sequence[str]) -> None:
    """Refuses a functional env that lacks a number which the algorithm learns from."""
    if keys:
        _numbers_of(env, keys, "config")


def reported_keys(env: Env, keys: Sequence[str]) -> tuple[str, ...]:
    """The keys to report at the ends of a functional env's episodes: these, and any success."""
    extras = _numbers_of(env, keys, "info_keys")
    has_success = getattr(extras.get(SUCCESS), "shape", None) == ()
    return tuple(dict.fromkeys([*keys, SUCCESS] if has_success else keys))


def _numbers_of(env: Env, keys: Sequence[str], what: str) -> Mapping[str, Any]:
    extras = extras_of(env, keys, what)
    for key in keys:
        if getattr(extras[key], "shape", None) != ():
            raise ValueError(f"{what} has {key!r}, which is not one number, but {extras[key]}")
    return extras
