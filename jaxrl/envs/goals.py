"""Envs with goals: the names in their observations, and their rules for any goal."""

from collections.abc import Callable
from typing import Any, TypeAlias

from jaxrl.envs.reset_pool import ResetPool
from jaxrl.envs.time_limit import TimeLimit

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
# A JAX function of one achieved and one desired goal, or None where an env has none.
Rule: TypeAlias = Callable[..., Any] | None


def has_goals(observation: Any) -> bool:
    """Whether an observation is a dict with an achieved and a desired goal."""
    return isinstance(observation, dict) and observation.keys() >= {ACHIEVED, DESIRED}


def rules_of(env: Any) -> tuple[Rule, Rule]:
    """A functional env's `compute_reward` and `compute_terminated`."""
    while isinstance(env, TimeLimit | ResetPool):
        env = env.env
    return getattr(env, "compute_reward", None), getattr(env, "compute_terminated", None)
