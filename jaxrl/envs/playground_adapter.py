"""MuJoCo Playground's tasks, simulated by MJX, as functional envs."""

import functools
from typing import Any

import jax

from jaxrl._helpers.checks import check_choice
from jaxrl._helpers.extras import need
from jaxrl.envs import brax_adapter
from jaxrl.settings import Settings, static
from jaxrl.types import PyTree, Spec, TimeStep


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
        return brax_adapter.reset(_task(self.name)[0], key)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        task, config = _task(self.name)
        return brax_adapter.step(task, config.action_repeat, key, state, action)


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
    return brax_adapter.spec_of(_task(name)[0])
