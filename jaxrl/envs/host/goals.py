"""A gymnasium env's `compute_reward` and `compute_terminated`, as functions that JAX can call."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.trees import take
from jaxrl.envs.goals import ACHIEVED, DESIRED, Rule
from jaxrl.envs.host.conventions import method_of
from jaxrl.envs.host.faults import call_env
from jaxrl.types import PyTree


def rule(env: Any, name: str, dtype: Any, shown: PyTree) -> Rule:
    """The env's method of this name, if it has one, called back from compiled code.

    Args:
        env: A gymnasium env.
        name: The method, which takes an achieved goal, a desired goal and an `info`.
        dtype: What it gives.
        shown: Some envs' observations, to try it on before anything compiles.
    """
    has_goals = isinstance(shown, dict) and shown.keys() >= {ACHIEVED, DESIRED}
    if not has_goals or (method := method_of(env, name)) is None:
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
