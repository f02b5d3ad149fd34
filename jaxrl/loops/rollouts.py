"""A policy acting in vmapped envs, which are reset as their episodes end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_size, key_or_default
from jaxrl._helpers.limits import check_count
from jaxrl.envs import env_calls, infos, simulator, versus
from jaxrl.envs.host import env_sources
from jaxrl.envs.host.infos import InfoReader
from jaxrl.envs.registry import current
from jaxrl.loops.host import batched_actor
from jaxrl.loops.policies import choose, for_env
from jaxrl.loops.tally import exact_sum
from jaxrl.settings import as_arrays
from jaxrl.types import Env, Policy, PyTree, TimeStep, Transition, for_player


class Episode(struct.PyTreeNode):
    """One env's episode in progress: its state, the policy's memory, and the totals so far."""

    env_state: PyTree
    timestep: TimeStep
    memory: PyTree
    total_reward: jax.Array
    rounded_off: jax.Array
    length: jax.Array

    @property
    def ended(self) -> jax.Array:
        return self.timestep.terminated | self.timestep.truncated


def start(env: Env, policy: Policy, key: jax.Array) -> Episode:
    """Begins an episode in one env."""
    env_state, timestep = env_calls.reset(env, key)
    memory = as_arrays(policy.initial_memory())
    total, lost = (jnp.zeros(env.spec.reward_shape, jnp.float32) for _ in range(2))
    return Episode(env_state, timestep.replace(extras=None), memory, total, lost, jnp.int32(0))


def step(
    env: Env, policy: Policy, episode: Episode, policy_key: jax.Array, env_key: jax.Array
) -> tuple[Episode, Transition]:
    """Takes one step in one env, and does not reset it."""
    before = episode.timestep
    offered = simulator.offered(env, episode.env_state, before)
    memory, choice = choose(env.spec, policy, episode.memory, policy_key, offered)
    env_state, after = env_calls.step(env, env_key, episode.env_state, choice.action)
    # Extras go to the transition alone, so a reset need not invent any.
    shown, earned = after.replace(extras=None), for_player(0, after.reward, before.player)
    total, lost = exact_sum(episode.total_reward, episode.rounded_off, earned)
    following = Episode(env_state, shown, memory, total, lost, episode.length + 1)
    return following, choice.linking(before, after)


def start_numbered(
    env: Env, policy: Policy, key: jax.Array, number: jax.Array
) -> tuple[Episode, jax.Array]:
    """Begins one of the episodes that a key stands for. Also returns the key of its steps."""
    start_key, steps_key = draws.keys(key, number, 2)
    return start(versus.for_episode(env, number), policy, start_key), steps_key


def step_numbered(
    env: Env, policy: Policy, steps_key: jax.Array, episode: Episode
) -> tuple[Episode, Transition]:
    """Takes the next step of an episode that `start_numbered` began."""
    policy_key, env_key = draws.keys(steps_key, episode.length, 2)
    return step(env, policy, episode, policy_key, env_key)


def autoreset(episode: Episode, fresh: Episode) -> Episode:
    """Puts `fresh` in the place of an episode that has ended."""
    return jax.tree.map(functools.partial(jnp.where, episode.ended), fresh, episode)


def rollout(
    env: Any,
    policy: Policy | Callable[[PyTree], Any],
    *,
    length: int,
    key: jax.Array | None = None,
    num_envs: int | None = None,
    info_keys: Sequence[str] = (),
) -> Transition:
    """Runs a policy from fresh resets, for `length` steps in each of `num_envs` envs.

    An env whose episode ends is reset within the same step, so every row is a real transition. In a
    two-player game, the policy plays itself.

    Args:
        env: A functional env, in which case this is pure; or a gymnasium env, vector env or
            factory; or an id.
        policy: A Policy, or a function from an observation to an action.
        length: The steps of each env.
        key: The source of all randomness; by default `jax.random.key(0)`.
        num_envs: How many envs step together: by default one, or as many as a vector env has.
        info_keys: Keys of a gymnasium env's `info` to keep in `extras`, as float32 and with 0
            where they are absent. A functional env's extras are always kept.

    Returns:
        Transitions with leading axes (length, num_envs), as NumPy arrays for gymnasium envs.
    """
    check_size("length", length)
    key, info_keys = key_or_default(key), infos.checked_keys(info_keys)
    if num_envs is not None:
        check_count("num_envs", num_envs)
    if env_sources.is_hosted(env):
        with env_sources.open_envs(env_sources.for_policy(env, policy), num_envs) as envs:
            envs.info = InfoReader(info_keys, are_scalars=False)
            return batched_actor.rollout(envs, policy, key, length)
    env = current(env)
    if info_keys:
        infos.extras_of(env, info_keys)
    return _rollout(env, for_env(policy, env.spec), key, length, num_envs or 1)


@functools.partial(jax.jit, static_argnames=("length", "num_envs"))
def _rollout(env: Env, policy: Policy, key: jax.Array, length: int, num_envs: int) -> Transition:
    def one_env(key: jax.Array) -> Transition:
        start_key, steps_key = draws.split(key)

        def advance(episode: Episode, t: jax.Array) -> tuple[Episode, Transition]:
            policy_key, env_key, reset_key = draws.keys(steps_key, t, 3)
            episode, transition = step(env, policy, episode, policy_key, env_key)
            return autoreset(episode, start(env, policy, reset_key)), transition

        return jax.lax.scan(advance, start(env, policy, start_key), jnp.arange(length))[1]

    return jax.vmap(one_env, out_axes=1)(draws.split(key, num_envs))
