"""How loops call an env: dtypes made exact, and shapes checked against the spec while tracing."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.settings import as_arrays
from jaxrl.spaces import Space, check_structure
from jaxrl.types import Env, PyTree, Spec, TimeStep


def reset(env: Env, key: jax.Array) -> tuple[PyTree, TimeStep]:
    """Calls `env.reset`."""
    return _conform(env.spec, env.reset(key), "env.reset")


def step(env: Env, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
    """Calls `env.step`."""
    space = env.spec.action  # A wrapper passes on an action that is already unpacked.
    result = env.step(key, state, space._unpacked(space._packed(action)))
    after, timestep = _conform(env.spec, result, "env.step")
    was, now = _types(state), _types(after)
    if jax.tree.flatten(was) != jax.tree.flatten(now):  # A state's own `==` may do anything.
        raise TypeError(f"env.step's state is {now}, but env.reset's is {was}")
    return after, timestep


def render(env: Any, state: PyTree) -> Any:
    """Calls `env.render`, which is optional."""
    if not hasattr(env, "render"):
        raise TypeError(
            f"{type(env).__name__} cannot be drawn: give it a method render(state) that returns "
            "an RGB image"
        )
    return env.render(state)


def action(spec: Spec, chosen: Any, xp: Any = jnp) -> Any:
    """Checks what a policy chose. On the host, `xp` is NumPy."""
    chosen = spec.action._packed(chosen)
    return _in_space("the policy's action", chosen, spec.action, spec.agent_shape, xp)


def _conform(spec: Spec, result: Any, source: str) -> tuple[PyTree, TimeStep]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], TimeStep)):
        raise TypeError(f"{source} must return (state, TimeStep), got {jax.tree.structure(result)}")
    state, shown = result
    if spec.masked != (shown.mask is not None):
        given = "no mask" if spec.masked else "a mask"
        raise ValueError(f"{source} gives {given}, but spec.masked is {spec.masked}")

    mask = shown.mask
    if spec.masked:
        mask = mask if spec.agent_shape else spec.action._flat_mask(mask)
        if jnp.issubdtype(dtype := jnp.asarray(mask).dtype, jnp.floating):
            raise TypeError(
                f"{source}'s mask is {dtype}, but must be true for a legal action and false for "
                "any other; give mask == 1, or for a mask that is added to logits, mask == 0"
            )
        mask = _array(f"{source}'s mask", mask, (*spec.agent_shape, spec.action._mask_size), bool)
    reward = shown.reward
    if source == "env.reset" and not jnp.ndim(reward):
        reward = jnp.broadcast_to(reward, spec.reward_shape)
    return as_arrays(state), TimeStep(
        _in_spaces(
            f"{source}'s observation", shown.observation, spec.observation, spec.agent_shape
        ),
        _array(f"{source}'s reward", reward, spec.reward_shape, jnp.float32),
        _array(f"{source}'s terminated", shown.terminated, (), bool),
        _array(f"{source}'s truncated", shown.truncated, (), bool),
        mask,
        as_arrays(shown.extras),
        active=_agent_flags(spec, f"{source}'s active", shown.active, default=True),
        agent_truncated=_agent_flags(
            spec, f"{source}'s agent_truncated", shown.agent_truncated, default=False
        ),
        global_state=_in_spaces(
            f"{source}'s global_state", shown.global_state, spec.global_state, ()
        ),
        player=_player(spec, source, shown.player),
    )


def _player(spec: Spec, source: str, player: Any) -> jax.Array | None:
    if spec.two_player == (player is None):
        given = "no player" if spec.two_player else "a player"
        raise ValueError(f"{source} gives {given}, but spec.two_player is {spec.two_player}")
    return None if player is None else _array(f"{source}'s player", player, (), jnp.int32)


def _in_spaces(name: str, values: PyTree, spaces: PyTree, agents: tuple[int, ...]) -> PyTree:
    check_structure(name, values, spaces)
    return jax.tree.map_with_path(
        lambda path, x, space: _in_space(name + jax.tree_util.keystr(path), x, space, agents),
        values,
        spaces,
    )


def _agent_flags(spec: Spec, name: str, flags: Any, *, default: bool) -> jax.Array | None:
    if not spec.agent_rewards:
        if flags is not None:
            raise ValueError(f"{name} needs a spec with agent_rewards=True")
        return None
    flags = jnp.full(spec.agent_shape, default) if flags is None else flags
    checked: jax.Array = _array(name, flags, spec.agent_shape, bool)
    return checked


def _types(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", as_arrays(tree))


def _in_space(name: str, x: Any, space: Space, agents: tuple[int, ...], xp: Any = jnp) -> Any:
    array, dtype = xp.asarray(x), jax.dtypes.canonicalize_dtype(space.dtype)
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be a number or an array, got {x!r}")
    if jnp.issubdtype(array.dtype, jnp.floating) and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} must be an integer for {space}, got {array.dtype}")
    return _array(name, array, (*agents, *space.shape), dtype, xp)


def _array(name: str, x: Any, shape: tuple[int, ...], dtype: Any, xp: Any = jnp) -> Any:
    array = xp.asarray(x)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
    return array.astype(dtype)
