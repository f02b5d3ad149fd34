"""`jaxrl.export`: a policy as a file that runs without jaxrl, in ONNX or in JAX's format."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_choice
from jaxrl._helpers.extras import need
from jaxrl.data.files.places import Place, as_path, drafting
from jaxrl.envs.host.env_sources import spec_of
from jaxrl.experiment.onnx import converter
from jaxrl.experiment.predictor import offering
from jaxrl.loops.host import batched_actor
from jaxrl.loops.policies import as_policy, notice_edits
from jaxrl.settings import as_arrays
from jaxrl.types import Policy, PyTree, Spec, TimeStep

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def export(
    policy: Policy | Callable[[PyTree], Any],
    path: Place | None = None,
    *,
    env: Any = None,
    action_features: Any = None,
    platforms: Sequence[str] = ("cpu", "cuda", "tpu"),
) -> jax.export.Exported:
    """Compiles a policy for batches of any size, with its weights and all its scaling inside.

    A `path` that ends in .onnx gets an ONNX model, which onnxruntime runs by itself.

    What is returned is always JAX's form. Its `call(observation, seed)` returns actions in the
    env's units, and their log-probabilities. In a masked env it also takes `mask=`. A policy with a
    memory also takes `memory=` and `reward=`, and returns the new memory third: a row of zeros
    starts an episode.

    Args:
        policy: A Policy, or a JAX function from an observation to an action.
        path: A file to write. ONNX needs the `onnx` extra. Any other suffix gives a file that
            `jax.export.deserialize` reads, and needs the `export` extra.
        env: An env or a Spec, for a policy that has no `spec` of its own.
        action_features: A table of items to choose among, in place of those that it learned with.
        platforms: Those that JAX's form can run on.
    """
    policy = offering(as_policy(policy), action_features)
    spec = getattr(policy, "spec", None) if env is None else spec_of(env)
    if not isinstance(spec, Spec):
        raise TypeError("env is needed, since this policy has no `spec` to tell its inputs")
    _check_finite(policy)
    notice_edits(policy, spec)
    if isinstance(platforms, str) or not platforms:
        raise TypeError(f"platforms must be a list of names, got {platforms!r}")
    for platform in platforms:
        check_choice("each of platforms", platform, _PLATFORMS)
    if path is None:
        return _for_jax(policy, spec, platforms)
    if (path := as_path(path)).is_dir():
        raise IsADirectoryError(f"path must be a file, but {path} is a folder")
    if path.suffix.lower() == ".onnx":
        contents, exported = converter.serialized(policy, spec), _for_jax(policy, spec, platforms)
    else:
        need("flatbuffers", "exported files", "export")
        contents = bytes((exported := _for_jax(policy, spec, platforms)).serialize())
    with drafting(path) as draft:
        draft.write_bytes(contents)
    return exported


def _check_finite(policy: Policy) -> None:
    for path, leaf in jax.tree.leaves_with_path(policy):
        if jax.tree_util.keystr(path).endswith(".types.values"):  # NaN marks a slot that is free.
            continue
        if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) and np.isnan(leaf).any():
            raise ValueError(
                f"policy{jax.tree_util.keystr(path)} has NaN, as after a run has diverged; export "
                "another seed's policy, or run.best's"
            )


def _for_jax(policy: Policy, spec: Spec, platforms: Sequence[str]) -> jax.export.Exported:
    first = as_arrays(policy.initial_memory())
    has_memory = bool(jax.tree.leaves(first))

    def act(
        observation: PyTree, seed: Any, mask: Any = None, memory: Any = None, reward: Any = None
    ) -> tuple[PyTree, ...]:
        never = jnp.zeros(jax.tree.leaves(observation)[0].shape[0], bool)
        reward = jnp.zeros((*never.shape, *spec.reward_shape)) if reward is None else reward
        shown = TimeStep(
            observation, reward, never, never, None if mask is None else spec._reordered(mask)
        )
        keys = draws.split(jax.random.key(seed), never.shape)
        if not has_memory:
            _, (action, log_prob, _) = batched_actor.act(spec, policy, first, keys, shown, never)
            return spec._for_env(action), log_prob
        held, is_first = jax.vmap(lambda row: _unpacked(row, first))(memory), memory[:, 0] == 0
        held, (action, log_prob, _) = batched_actor.act(spec, policy, held, keys, shown, is_first)
        return spec._for_env(action), log_prob, jax.vmap(_packed)(held)

    (batch,) = jax.export.symbolic_shape("batch")

    def rows(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, *shape), dtype)

    agents, others = spec.agent_shape, {}
    if spec.masked:
        others["mask"] = rows(bool, *agents, spec.action._mask_size)
    if has_memory:
        others["memory"] = rows(jnp.uint32, *jax.eval_shape(_packed, first).shape)
        others["reward"] = rows(jnp.float32, *spec.reward_shape)
    observation = jax.tree.map(lambda s: rows(s.dtype, *agents, *s.shape), spec.observation)
    seed = jax.ShapeDtypeStruct((), jnp.int32)
    return jax.export.export(jax.jit(act), platforms=platforms)(observation, seed, **others)


def _packed(memory: PyTree) -> jax.Array:
    """A word that says that the episode has started, and then one for each number in the memory."""
    leaves = (jnp.ravel(x).astype(_wide(x)).view(jnp.uint32) for x in jax.tree.leaves(memory))
    return jnp.concatenate([jnp.ones(1, jnp.uint32), *leaves])


def _unpacked(row: jax.Array, like: PyTree) -> PyTree:
    leaves, start = [], 1
    for leaf in jax.tree.leaves(like):
        words, start = row[start : start + leaf.size], start + leaf.size
        leaves.append(words.view(_wide(leaf)).astype(leaf.dtype).reshape(leaf.shape))
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _wide(leaf: Any) -> Any:
    """With a free batch size, JAX can only reinterpret bits between dtypes of one width."""
    return jnp.float32 if jnp.issubdtype(leaf.dtype, jnp.floating) else jnp.int32
