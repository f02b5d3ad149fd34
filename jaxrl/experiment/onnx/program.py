"""A policy as a function of named arrays, with no random draws in it: any noise is given."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.envs import env_calls
from jaxrl.settings import as_arrays
from jaxrl.spaces import distributions
from jaxrl.types import Policy, PyTree, Spec, TimeStep

Arrays = dict[str, Any]


def inputs(policy: Policy, spec: Spec) -> dict[str, jax.ShapeDtypeStruct]:
    """The shape and the dtype of each input, for one row."""
    agents = spec.agent_shape
    found = {
        name: jax.ShapeDtypeStruct(agents + space.shape, jax.dtypes.canonicalize_dtype(space.dtype))
        for name, space in named("observation", spec.observation).items()
    }
    if spec.masked:
        found["mask"] = jax.ShapeDtypeStruct((*agents, spec.action._mask_size), bool)
    if size := sum(np.size(x) for x in jax.tree.leaves(policy.initial_memory())):
        found["memory"] = jax.ShapeDtypeStruct((1 + size,), np.float32)
        found["reward"] = jax.ShapeDtypeStruct(spec.reward_shape, np.float32)
    if hasattr(policy, "act_on_noise"):
        found["noise"] = jax.ShapeDtypeStruct(policy.noise_shape(), np.float32)  # type: ignore[attr-defined]
    return found


def step(policy: Policy, spec: Spec, key: jax.Array, given: Arrays) -> Arrays:
    """One row's outputs. A policy whose outputs depend on the key cannot be exported."""
    seen = [given[name] for name in named("observation", spec.observation)]
    timestep = TimeStep(
        jax.tree.unflatten(jax.tree.structure(spec.observation), seen),
        given.get("reward", jnp.zeros(spec.reward_shape, jnp.float32)),
        mask=spec._reordered(given["mask"]) if "mask" in given else None,
    )
    memory = as_arrays(policy.initial_memory())
    if "memory" in given:
        memory = _unpacked(given["memory"], memory)
    after, action, parameters = _acted(policy, memory, key, timestep, given.get("noise"))
    outputs = named("action", spec._for_env(env_calls.action(spec, action))) | parameters
    return outputs | ({"next_memory": _packed(after)} if "memory" in given else {})


def named(name: str, tree: PyTree) -> Arrays:
    """A tree's leaves by names such as "observation/camera"."""
    return {
        "/".join([name, *(jax.tree_util.keystr((key,), simple=True) for key in path)]): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _acted(
    policy: Any, memory: PyTree, key: jax.Array, timestep: TimeStep, noise: Any
) -> tuple[Any, ...]:
    """The next memory, the action, and the parameters of any distribution."""
    if noise is not None:
        return *policy.act_on_noise(memory, noise, timestep), {}
    try:
        action, parameters = _summary(policy.distribution(memory, timestep))
        return policy._memory_after(memory, key, timestep, action), action, parameters
    except NotImplementedError:
        return *policy.act(memory, key, timestep)[:2], {}


def _summary(distribution: Any) -> tuple[jax.Array, Arrays]:
    """A distribution's likeliest action, and its parameters."""
    if (summarize := _SUMMARIES.get(type(distribution))) is None:
        raise NotImplementedError
    return summarize(distribution)


def _of_categorical(choice: distributions.Categorical) -> tuple[jax.Array, Arrays]:
    return jnp.argmax(choice.probs, axis=-1) + choice.start, {"probabilities": choice.probs}


def _of_factored(choices: distributions.Factored) -> tuple[jax.Array, Arrays]:
    index, parameters = _of_categorical(choices.choices)
    return choices.space._from_index(index), parameters


def _of_squashed(normal: distributions.SquashedNormal) -> tuple[jax.Array, Arrays]:
    return normal.mode(), {"mean_before_tanh": normal.mean, "log_std": normal.log_std}


def _of_clipped(normal: distributions.ClippedNormal) -> tuple[jax.Array, Arrays]:
    action = distributions.from_unit(normal.space, normal.mean)
    return action, {"mean": normal.mean, "log_std": normal.log_std}


def _of_joint(joint: distributions.Joint) -> tuple[jax.Array, Arrays]:
    actions, parameters = zip(*map(_summary, joint.parts), strict=True)
    each = zip(named("", joint.space.parts), parameters, strict=True)
    return joint.space._joined(actions), {k + part: x for part, own in each for k, x in own.items()}


_SUMMARIES: dict[type, Callable[[Any], tuple[jax.Array, Arrays]]] = {
    distributions.Categorical: _of_categorical,
    distributions.Factored: _of_factored,
    distributions.SquashedNormal: _of_squashed,
    distributions.ClippedNormal: _of_clipped,
    distributions.Certain: lambda certain: (certain.action, {}),
    distributions.Joint: _of_joint,
}


def _packed(memory: PyTree) -> jax.Array:
    """A 1 that says that the episode has started, and then each number in the memory."""
    leaves = (jnp.ravel(x).astype(jnp.float32) for x in jax.tree.leaves(memory) if jnp.size(x))
    return jnp.concatenate([jnp.ones(1, jnp.float32), *leaves])


def _unpacked(row: jax.Array, first: PyTree) -> PyTree:
    row, leaves, start = jnp.where(row[:1] == 0, _packed(first), row), [], 1
    for leaf in jax.tree.leaves(first):
        held, start = row[start : start + leaf.size], start + leaf.size
        leaves.append(held.reshape(leaf.shape).astype(leaf.dtype) if leaf.size else leaf)
    return jax.tree.unflatten(jax.tree.structure(first), leaves)
