"""How loops call an env: dtypes made exact, and shapes checked against the spec while tracing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.envs.registry import BUILT_IN, is_built_in, make
from jaxrl.envs.time_limit import TimeLimit
from jaxrl.types import Box, Discrete, Env, PyTree, Spec, TimeStep


def resolve(env: Env | str) -> Env:
    """Builds an env from its id, and refuses anything that is not a functional env."""
    if isinstance(env, str):
        if not is_built_in(env):
            raise ValueError(f"env {env!r} is not a JAX env; built in are {', '.join(BUILT_IN)}")
        return make(env)
    if isinstance(env, TimeLimit):
        resolve(env.env)
    if not isinstance(getattr(env, "spec", None), Spec) or isinstance(env, type):
        raise TypeError(
            "env must be a built-in id, or a functional env with a jaxrl `spec`, `reset(key)` "
            f"and `step(key, state, action)`; got {env!r}"
        )
    for leaf in jax.tree.leaves(env):
        if not isinstance(leaf, int | float | np.generic | np.ndarray | jax.Array):
            raise TypeError(
                f"env must be a pytree of numbers, but holds {leaf!r}; derive its class from "
                "jaxrl.Settings, and declare fields that are not numbers with jaxrl.static"
            )
    return env


def reset(env: Env, key: jax.Array) -> tuple[PyTree, TimeStep]:
    """Calls `env.reset`."""
    return _conform(env.spec, env.reset(key), "env.reset")


def step(env: Env, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
    """Calls `env.step`."""
    return _conform(env.spec, env.step(key, state, action), "env.step")


def action(spec: Spec, chosen: Any) -> jax.Array:
    """Checks what a policy chose."""
    return _in_space("the policy's action", chosen, spec.action, spec.agent_shape)


def _conform(spec: Spec, result: Any, source: str) -> tuple[PyTree, TimeStep]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], TimeStep)):
        raise TypeError(f"{source} must return (state, TimeStep), got {jax.tree.structure(result)}")
    state, shown = result
    if jax.tree.structure(shown.observation) != jax.tree.structure(spec.observation):
        raise ValueError(
            f"{source}'s observation is {jax.tree.structure(shown.observation)}, but the spec "
            f"says {jax.tree.structure(spec.observation)}"
        )
    if spec.masked != (shown.mask is not None):
        given = "no mask" if spec.masked else "a mask"
        raise ValueError(f"{source} gives {given}, but spec.masked is {spec.masked}")

    def conform_observation(path: Any, x: Any, space: Box | Discrete) -> jax.Array:
        name = f"{source}'s observation{jax.tree_util.keystr(path)}"
        return _in_space(name, x, space, spec.agent_shape)

    mask = shown.mask
    if isinstance(spec.action, Discrete) and spec.masked:
        mask = _array(f"{source}'s mask", mask, (*spec.agent_shape, spec.action.n), bool)
    return strong(state), TimeStep(
        jax.tree.map_with_path(conform_observation, shown.observation, spec.observation),
        _array(f"{source}'s reward", shown.reward, (), jnp.float32),
        _array(f"{source}'s terminated", shown.terminated, (), bool),
        _array(f"{source}'s truncated", shown.truncated, (), bool),
        mask,
        strong(shown.extras),
    )


def strong(tree: PyTree) -> PyTree:
    """Turns Python numbers and weakly typed arrays into arrays of a fixed dtype."""
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, arrays)


def _in_space(name: str, x: Any, space: Box | Discrete, agents: tuple[int, ...]) -> jax.Array:
    if isinstance(space, Discrete) and jnp.issubdtype(jnp.asarray(x).dtype, jnp.floating):
        raise TypeError(f"{name} must be an integer for {space}, got {jnp.asarray(x).dtype}")
    return _array(name, x, (*agents, *space.shape), jax.dtypes.canonicalize_dtype(space.dtype))


def _array(name: str, x: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    array = jnp.asarray(x)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
    return array.astype(dtype)
