"""Brax's envs as functional envs. Nothing here imports Brax."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.checks import check_size
from jaxrl.envs.reset_pool import pool_resets
from jaxrl.envs.time_limit import TimeLimit
from jaxrl.envs.wrappers import layers
from jaxrl.settings import Settings, static
from jaxrl.types import Box, Env, PyTree, Spec, TimeStep

# These reset, count or batch, which the loop does. The first also loses the last observation.
_FOR_BRAXS_LOOP = ("AutoResetWrapper", "EpisodeWrapper", "EvalWrapper", "VmapWrapper")


class Brax(Settings):
    """An env with Brax's interface. Its metrics are the extras."""

    task: Any = static()
    spec: Spec = static()

    @property
    def _name(self) -> str:
        return f"brax/{type(self.task.unwrapped).__name__}"

    def reset(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        return reset(self.task, key)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        return step(self.task, 1, key, state, action)


def from_brax(env: Any, *, max_episode_steps: int = 1000, resets: int | None = 1024) -> Env:
    """Adapts an env of Brax.

    Args:
        env: One without the wrappers for Brax's own training, as `brax.envs.get_environment` gives.
        max_episode_steps: The time limit.
        resets: A size for `pool_resets`, or None to compute a reset at every step.
    """
    if not all(hasattr(type(env), name) for name in ("reset", "step", "action_size")):
        raise TypeError(f"env must be one such as brax.envs.get_environment gives, got {env!r}")
    check_size("max_episode_steps", max_episode_steps)
    for name in (type(own).__name__ for own in layers(env)):
        if name.endswith(_FOR_BRAXS_LOOP):
            raise ValueError(
                f"env has Brax's {name}, but jaxrl resets, limits and batches envs itself; pass "
                "brax.envs.get_environment(name), and not brax.envs.create(name)"
            )
    adapted = Brax(env, spec_of(env))
    return TimeLimit(adapted if resets is None else pool_resets(adapted, resets), max_episode_steps)


def spec_of(task: Any) -> Spec:
    shapes = jax.eval_shape(lambda: _shown(task.reset(jax.random.PRNGKey(0)).obs))
    seen = jax.tree.map(lambda x: Box(-np.inf, np.inf, x.shape), shapes)
    return Spec(seen, Box(-1, 1, (task.action_size,)))


def reset(task: Any, key: jax.Array) -> tuple[PyTree, TimeStep]:
    state = task.reset(jax.random.key_data(key))
    return state, TimeStep(_shown(state.obs))


def step(
    task: Any, repeats: int, key: jax.Array, state: PyTree, action: jax.Array
) -> tuple[PyTree, TimeStep]:
    after = jax.tree.map(jnp.asarray, state)  # A copy, as tasks write into its dicts.
    if "rng" in after.info:  # Or episodes with one start would have the same noise too.
        after.info["rng"] = jax.random.key_data(key)
    reward = done = jnp.float32(0)
    for _ in range(repeats):
        after = task.step(after, action)
        reward, done = reward + jnp.where(done, 0, after.reward), jnp.maximum(done, after.done)
    after = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), after, state)
    return after, TimeStep(_shown(after.obs), reward, done > 0, extras=dict(after.metrics))


def _shown(observation: Any) -> Any:
    """Of a dict, those that a real robot would have."""
    if not isinstance(observation, dict):
        return observation
    return {key: part for key, part in observation.items() if not key.startswith("privileged")}
