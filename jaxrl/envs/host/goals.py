"""A gymnasium env's `compute_reward` and `compute_terminated`, as functions that JAX can call."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.trees import take
from jaxrl.envs.goals import ACHIEVED, DESIRED, Rule, has_goals
from jaxrl.envs.host import conventions, copies
from jaxrl.envs.host.env_sources import build, overlap
from jaxrl.envs.host.faults import call_env
from jaxrl.envs.host.live import close_all
from jaxrl.types import PyTree


def judge(source: Any, live: Any, shown: PyTree, closing: contextlib.ExitStack) -> Any:
    """The env to ask for the rules. It is not one that trains, as a rule may move the env's goal.

    Args:
        source: The argument `env`.
        live: What was made of that, to train in.
        shown: Some of its observations.
        closing: Closes what is made here.
    """
    maker = copies.another(source)
    twin = live if maker is None else build(maker)
    is_apart = not overlap(twin, live)
    if is_apart:
        closing.callback(close_all, [twin], after_error=True)
    one = conventions.one_in_this_process(twin, closing)
    if is_apart or conventions.has_workers(twin):
        call_env(one.reset, seed=0)
    elif has_goals(shown):
        _check_untouched(one, take(shown[ACHIEVED], 0))
    return one


def check_rewards(*envs: Any) -> None:
    """Refuses a wrapper that changes the rewards of these envs, and not their `compute_reward`."""
    for name in (name for env in envs for name in conventions.reward_wrappers(env)):
        raise ValueError(
            f"env has the wrapper {name}, which changes its rewards but not its compute_reward, so "
            "hindsight would mix two kinds; remove it, or give it a compute_reward to match"
        )


def other_reward(given: Callable[..., Any], live: Any, env: Any, shown: PyTree) -> Rule:
    """The env's `compute_reward`, if that is what it pays, and is not the same as a given one."""
    if conventions.reward_wrappers(live) or conventions.reward_wrappers(env):
        return None
    try:
        own = rule(env, "compute_reward", np.float32, shown)
    except ValueError:  # It cannot be called, which may be why another was given.
        return None
    if own is None:
        return None
    achieved, desired = take((shown[ACHIEVED], shown[DESIRED]), 0)
    agree = (np.allclose(own(achieved, x), given(achieved, x)) for x in (achieved, desired))
    return None if all(agree) else own


def _check_untouched(env: Any, goal: PyTree) -> None:
    """Refuses rules that change the env when they are told that a goal has been reached."""

    def contents() -> list[Any]:
        layers = conventions.layers_of(env)
        values = [x for layer in layers for x in vars(layer).values()]
        return [x.tobytes() if isinstance(x, np.ndarray) else repr(x) for x in values]

    for name in ("compute_reward", "compute_terminated"):
        if method := conventions.method_of(env, name):
            before = contents()
            _for_rows(name, method, (goal, goal))
            if contents() != before:
                raise ValueError(
                    f"env's {name} changes the env, so hindsight needs a second one to call it on; "
                    "pass an id, or a function that makes a new env each time"
                )


def rule(env: Any, name: str, dtype: Any, shown: PyTree) -> Rule:
    """The env's method of this name, if it has one, called back from compiled code.

    Args:
        env: A gymnasium env.
        name: The method, which takes an achieved goal, a desired goal and an `info`.
        dtype: What it gives.
        shown: Some envs' observations, to try it on before anything compiles.
    """
    if not has_goals(shown) or (method := conventions.method_of(env, name)) is None:
        return None
    one = take((shown[ACHIEVED], shown[DESIRED]), 0)
    on_rows = _for_rows(name, method, one)

    def on_host(*goals: PyTree) -> Any:
        """`vmap` has put any number of axes before the goals' own."""
        own, given = (jax.tree.leaves(tree)[0] for tree in (one, goals))
        leading = given.shape[: given.ndim - own.ndim]
        rows = jax.tree.map(lambda x, y: np.array(x).reshape(-1, *y.shape), goals, one)
        return np.asarray(on_rows(rows, math.prod(leading)), dtype).reshape(leading)

    result = jax.ShapeDtypeStruct((), dtype)
    return functools.partial(jax.pure_callback, on_host, result, vmap_method="broadcast_all")


def _for_rows(name: str, method: Callable[..., Any], one: PyTree) -> Callable[..., Any]:
    """The convention is that a method takes whole batches, but many take only one goal."""

    def at_once(rows: PyTree, count: int) -> Any:
        return call_env(method, *rows, np.array([{} for _ in range(count)]))

    def in_turn(rows: PyTree, count: int) -> Any:
        return [call_env(method, *take(rows, i), {}) for i in range(count)]

    count = 1 + max(2, *(x.size for x in jax.tree.leaves(one)))  # Unlike any axis of a goal.
    rows = jax.tree.map(lambda x: np.stack([x] * count), one)
    with contextlib.suppress(Exception):  # An error that is not about batches comes again below.
        if np.shape(at_once(rows, count)) == (count,):
            return at_once
    try:
        shape = np.shape(in_turn(rows, 1))[1:]
    except KeyError as error:
        raise ValueError(
            f"env's {name} reads info[{error}], but hindsight replay gives it an empty info; put "
            "what it needs into the goals"
        ) from error
    if math.prod(shape) != 1:
        raise ValueError(f"env's {name} must give one number for a goal, but gives shape {shape}")
    return in_turn
