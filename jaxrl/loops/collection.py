"""Episodes from a policy, as offline data."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.checks import check_size, key_or_default
from jaxrl._helpers.limits import check_count
from jaxrl._helpers.trees import stack
from jaxrl.data import columns
from jaxrl.data.episodes import Episodes, build
from jaxrl.envs import infos
from jaxrl.envs.host import env_sources
from jaxrl.envs.host.infos import InfoReader
from jaxrl.envs.registry import current
from jaxrl.loops import opponents, rollouts
from jaxrl.loops.host import batched_actor
from jaxrl.loops.opponents import Opponent
from jaxrl.loops.policies import for_env
from jaxrl.settings import as_arrays
from jaxrl.types import Env, Policy, PyTree, Spec, Transition

# By default, how many episodes of a functional env run at once; and their steps in one call.
_ENVS, _STEPS = 64, 32


def collect(
    env: Any,
    policy: Policy | Callable[[PyTree], Any],
    *,
    episodes: int | None = None,
    steps: int | None = None,
    key: jax.Array | None = None,
    num_envs: int | None = None,
    max_steps: int = 100_000,
    info_keys: Sequence[str] = (),
    opponent: Opponent | None = None,
) -> Episodes:
    """Runs whole episodes of a policy, and returns their steps with the env's spec.

    They are the episodes that `evaluate` runs with the same key, whatever `num_envs` is.

    Args:
        env: A functional env; a gymnasium env, vector env or factory; or an id.
        policy: A Policy, or a function from an observation to an action.
        episodes: How many episodes to run.
        steps: In place of `episodes`: run as many as it takes to reach this many steps.
        key: The source of all randomness; by default `jax.random.key(0)`.
        num_envs: How many episodes run at once: by default up to 64 in a functional env, and
            otherwise one, or as many as a vector env has.
        max_steps: Where an episode is cut, and marked as truncated.
        info_keys: Keys of a gymnasium env's `info` to keep in `extras`, as float32 and with 0
            where they are absent. A functional env's extras are always kept.
        opponent: As for `evaluate`. The steps are the policy's own moves.
    """
    if (episodes is None) == (steps is None):
        raise TypeError("give episodes or steps, and not both")
    for name, value in (("episodes", episodes), ("steps", steps), ("num_envs", num_envs)):
        if value is not None:
            check_count(name, value)
    check_size("max_steps", max_steps)
    env, info_keys = env_sources.for_policy(env, policy), infos.checked_keys(info_keys)
    key, origin = key_or_default(key), env_sources.origin_of(env)

    seat = opponents.facing(opponent)
    with contextlib.ExitStack() as closing:
        if env_sources.is_hosted(env):
            env = closing.enter_context(env_sources.open_envs(env, num_envs, wrap=seat)).apart()
            env.info = InfoReader(info_keys, are_scalars=False)
            waves = batched_actor.waves(env, policy, key, episodes, max_steps)
            played: Iterator[Any] = (stack([turn[:2] for turn in wave]) for wave in waves)
        else:
            env, size = as_arrays(seat(current(env))), num_envs or min(episodes or _ENVS, _ENVS)
            if info_keys:
                infos.extras_of(env, info_keys)
            played = _waves(env, for_env(policy, env.spec), key, episodes, max_steps, size)
        parts, total = [], 0
        for rows, real in played:
            parts.append(_episodes(rows, real, env.spec))
            total += parts[-1].steps
            if steps is not None and total >= steps:
                before = total - parts[-1].steps + parts[-1].starts
                parts[-1] = parts[-1].select(before < steps)
                break
    return Episodes.concatenate(parts)._replace(_origin=origin)


def _episodes(rows: Transition, real: NDArray[np.bool_], spec: Spec) -> Episodes:
    """From arrays with axes (step, env), of which only the `real` entries are steps."""
    lengths = real.sum(axis=0)
    rows = jax.tree.map(lambda x: x.swapaxes(0, 1)[real.T], rows)
    return build(rows, lengths[lengths > 0], spec=spec)


def _waves(
    env: Env, policy: Policy, key: jax.Array, episodes: int | None, max_steps: int, size: int
) -> Iterator[tuple[Transition, NDArray[np.bool_]]]:
    """The rows of `batched_actor.waves` and which count, stacked, for a functional env."""
    policy = jax.device_put(policy)
    for first in range(0, episodes, size) if episodes else itertools.count(0, size):
        numbers = first + np.arange(size, dtype=np.int32)
        going = numbers < (episodes or np.inf)
        pieces: list[tuple[Transition, NDArray[np.bool_]]] = []
        running, keys = _start(env, policy, key, numbers)
        while going.any():
            running, rows = _advance(env, policy, running, keys)
            rows = jax.device_get(rows)
            taken = len(pieces) * _STEPS + np.arange(1, _STEPS + 1)[:, None]
            ended = np.logical_or.accumulate(
                rows.terminated | rows.truncated | (taken >= max_steps)
            )
            pieces.append((rows, going & ~np.vstack([np.zeros(size, bool), ended[:-1]])))
            going = going & ~ended[-1]
        yield columns.join(pieces)


@jax.jit
def _start(env: Env, policy: Policy, key: jax.Array, numbers: jax.Array) -> Any:
    return jax.vmap(functools.partial(rollouts.start_numbered, env, policy, key))(numbers)


@jax.jit
def _advance(env: Env, policy: Policy, running: rollouts.Episode, keys: jax.Array) -> Any:
    step = jax.vmap(functools.partial(rollouts.step_numbered, env, policy))
    return jax.lax.scan(lambda episode, _: step(keys, episode), running, jnp.arange(_STEPS))
