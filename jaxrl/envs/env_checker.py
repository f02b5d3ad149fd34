"""`check_env`: a test of a user's functional env."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_size, is_key
from jaxrl.envs import env_calls
from jaxrl.envs.registry import current
from jaxrl.settings import as_arrays
from jaxrl.types import Box, Env, PyTree, Spec, TimeStep

_COPIES = 4


def check_env(env: Env, *, steps: int = 200, seed: int = 0) -> None:
    """Plays random legal actions in a functional env, and raises an error at the first fault.

    It checks that `reset` and `step` can be jitted and vmapped with the env's numbers traced, and
    depend on their arguments alone; that the state keeps its shapes and dtypes, and has no NaN;
    that observations follow the spec, bounds included; that they and the rewards are finite; that
    a reset has no reward and no flag; that a mask allows some action until the episode ends; and
    that a game's players are 0 and 1.

    Args:
        env: The env, with or without a time limit.
        steps: How many steps each of a few copies takes.
        seed: The source of the keys and the actions.
    """
    check_size("steps", steps)
    env, rng = as_arrays(current(env)), np.random.default_rng(seed)
    keys = draws.split(jax.random.key(seed), (steps + 1, 2, _COPIES))

    states, shown = _twice("env.reset", _reset, env, keys[0, 0])
    _check_start(env.spec, states, shown)
    for t in range(1, steps + 1):
        arguments = env, keys[t, 0], states, _random_actions(env.spec, shown.mask, rng)
        states, shown = _twice("env.step", _step, *arguments) if t == 1 else _step(*arguments)
        _check_values(env.spec, states, shown, f"env.step, at step {t},")
        if (ended := np.asarray(shown.terminated | shown.truncated)).any():
            fresh = _reset(env, keys[t, 1])
            _check_start(env.spec, *fresh)
            states, shown = _restart(ended, fresh, (states, shown.replace(extras=None)))


def _batched(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(lambda env, *rows: jax.vmap(functools.partial(function, env))(*rows))


@_batched
def _reset(env: Env, key: jax.Array) -> tuple[PyTree, TimeStep]:
    state, shown = env_calls.reset(env, key)
    return state, shown.replace(extras=None)


_step = _batched(env_calls.step)


@jax.jit
def _restart(ended: jax.Array, fresh: PyTree, going: PyTree) -> PyTree:
    return jax.vmap(lambda e, *x: jax.tree.map(functools.partial(jnp.where, e), *x))(
        ended, fresh, going
    )


def _twice(name: str, function: Callable[..., Any], *arguments: Any) -> tuple[PyTree, TimeStep]:
    """Calls a function compiled and then uncompiled, which must give the same."""
    try:
        result = function(*arguments)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            f"{name} cannot be traced: use jax.numpy in place of NumPy, jnp.where in place of "
            "`if`, and jaxrl.static for fields that are sizes or switches"
        ) from error
    again = function.__wrapped__(*arguments)  # type: ignore[attr-defined]
    for (path, a), b in zip(jax.tree.leaves_with_path(result), jax.tree.leaves(again), strict=True):
        if is_key(a):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        if not np.allclose(a, b, rtol=1e-3, atol=1e-4, equal_nan=True):
            part = ("state", "TimeStep")[path[0].idx] + jax.tree_util.keystr(path[1:])
            raise ValueError(
                f"{name} gave two values of {part} for the same arguments; draw all randomness "
                "from `key`, and keep all that changes in the state"
            )
    return result


def _check_start(spec: Spec, state: PyTree, shown: TimeStep) -> None:
    for name in ("reward", "terminated", "truncated"):
        if np.any(np.asarray(getattr(shown, name))):
            raise ValueError(f"env.reset must leave {name} at its default")
    _check_values(spec, state, shown, "env.reset")


def _check_values(spec: Spec, state: PyTree, shown: TimeStep, source: str) -> None:
    for path, x in jax.tree.leaves_with_path(state):
        if not is_key(x) and np.isnan(np.asarray(x)).any():
            raise ValueError(f"{source} gave NaN in state{jax.tree_util.keystr(path)}")
    shown = jax.device_get(shown.replace(extras=None))
    if not np.isfinite(shown.reward).all():
        raise ValueError(f"{source} gave a reward that is not finite")
    leaves = jax.tree.leaves_with_path(shown.observation)
    for (path, x), space in zip(leaves, jax.tree.leaves(spec.observation), strict=True):
        inside = ~space._outside(x)
        if isinstance(space, Box):
            inside = np.isfinite(x) & (x >= space.low) & (x <= space.high)
        if not inside.all():
            name = f"observation{jax.tree_util.keystr(path)}"
            raise ValueError(f"{source} gave {x[~inside][0]} in {name}, which is outside {space}")
    if shown.player is not None and (others := np.setdiff1d(shown.player, (0, 1))).size:
        raise ValueError(f"{source} gave the player {others[0]}, but the players are 0 and 1")
    if shown.mask is not None:
        is_open = (spec.action._allowed(shown.mask) == shown.mask).all(axis=-1)
        is_open = is_open if shown.active is None else is_open | ~shown.active
        playable = is_open.reshape(_COPIES, -1).all(axis=1)
        if not (playable | shown.terminated | shown.truncated).all():
            raise ValueError(f"{source} gave a mask that allows no action, but its episode goes on")


def _random_actions(spec: Spec, mask: Any, rng: np.random.Generator) -> Any:
    space, leading = spec.action, (_COPIES, *spec.agent_shape)
    if isinstance(space, Box):
        shape = leading + space.shape
        low, high = (np.where(space.bounded, bound, 0) for bound in (space.low, space.high))
        within = rng.uniform(low, high, shape)
        unbounded = np.clip(rng.normal(size=shape), space.low, space.high)
        return np.where(space.bounded, within, unbounded).astype(space.dtype)
    space._check_bounded("random actions")
    return space._uniform(leading, mask).sample(jax.random.key(rng.integers(2**31)))
