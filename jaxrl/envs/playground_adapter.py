"""MuJoCo Playground's tasks, simulated by MJX, as functional envs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.checks import check_choice
from jaxrl._helpers.extras import need
from jaxrl.settings import Settings, static
from jaxrl.types import Box, PyTree, Spec, TimeStep


class Playground(Settings):
    """The task of this name, such as "CartpoleBalance", without Playground's wrappers.

    Those would restore one first state at every reset, and lose the last observation. The task's
    metrics are the extras. Of a dict of observations, it shows those that a real robot would have.
    """

    name: str = static()

    def validate(self) -> None:
        _task(self.name)

    @property
    def spec(self) -> Spec:
        return _spec(self.name)

    @property
    def time_limit(self) -> int:
        config = _task(self.name)[1]
        return int(config.episode_length // config.action_repeat)

    def reset(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        state = _task(self.name)[0].reset(jax.random.key_data(key))
        return state, TimeStep(_shown(state.obs))

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        task, config = _task(self.name)
        after = jax.tree.map(jnp.asarray, state)  # A copy, as tasks write into its dicts.
        if "rng" in after.info:  # Or episodes with one start would have the same noise too.
            after.info["rng"] = jax.random.key_data(key)
        reward = done = jnp.float32(0)
        for _ in range(config.action_repeat):
            after = task.step(after, action)
            reward, done = reward + jnp.where(done, 0, after.reward), jnp.maximum(done, after.done)
        after = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), after, state)
        return after, TimeStep(_shown(after.obs), reward, done > 0, extras=dict(after.metrics))


@functools.cache
def _task(name: str) -> tuple[Any, Any]:
    """The task and its config."""
    registry = need("mujoco_playground", "Playground's tasks", "playground").registry
    check_choice("the name of a Playground task", name, registry.ALL_ENVS)
    config = registry.get_default_config(name)
    config.impl = "jax"  # The default, Warp, is for NVIDIA's GPUs alone.
    with jax.ensure_compile_time_eval():
        return registry.load(name, config), config


@functools.cache
def _spec(name: str) -> Spec:
    task = _task(name)[0]
    shapes = jax.eval_shape(lambda: _shown(task.reset(jax.random.PRNGKey(0)).obs))
    seen = jax.tree.map(lambda x: Box(-np.inf, np.inf, x.shape), shapes)
    return Spec(seen, Box(-1, 1, (task.action_size,)))


def _shown(observation: Any) -> Any:
    if not isinstance(observation, dict):
        return observation
    return {key: part for key, part in observation.items() if not key.startswith("privileged")}
