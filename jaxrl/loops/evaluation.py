"""Unbiased evaluation of a policy."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl._helpers.checks import check_size, key_or_default
from jaxrl._helpers.limits import check_count
from jaxrl.envs.host import conventions, opening
from jaxrl.envs.registry import resolve
from jaxrl.loops import rollouts
from jaxrl.loops.host import acting
from jaxrl.loops.policies import for_env
from jaxrl.types import Env, Policy, PyTree

# The steps between looks at whether any episode goes on. An accelerator has to stop for each look.
_CHUNK = 10
# By default no more episodes than this run at once, so that memory does not grow with their number.
_ENVS = 2**14


class Evaluation(struct.PyTreeNode):
    """The outcome of each episode.

    Attributes:
        returns: Undiscounted sums of rewards.
        lengths: Steps taken.
        terminated: Whether the episode reached a real end, rather than a time limit.
    """

    returns: jax.Array | np.ndarray
    lengths: jax.Array | np.ndarray
    terminated: jax.Array | np.ndarray

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """In a notebook, a summary in place of the arrays."""
        returns, ended = np.asarray(self.returns), np.count_nonzero(self.terminated)
        printer.text(
            f"Evaluation of {returns.size:,} episodes: return {returns.mean():.1f} ± "
            f"{returns.std():.1f}, length {np.mean(self.lengths):.1f}, {ended:,} terminated"
        )


def evaluate(
    env: Any,
    policy: Policy | Callable[[PyTree], Any],
    *,
    episodes: int = 100,
    key: jax.Array | None = None,
    num_envs: int | None = None,
    max_steps: int = 100_000,
) -> Evaluation:
    """Runs whole episodes of a policy. In a functional env it is pure: jit or vmap it freely.

    Each episode has a key of its own and is run to its end, so short ones are not favoured.

    Args:
        env: A functional env; a gymnasium env, vector env or factory; or an id.
        policy: A Policy, or a function from an observation to an action.
        episodes: How many episodes to run.
        key: The source of all randomness; by default `jax.random.key(0)`.
        num_envs: How many episodes run at once: by default up to 16,384 in a functional env,
            and otherwise one, or as many as a vector env has.
        max_steps: Where an episode is cut, so that an env with no time limit cannot hang.
    """
    check_count("episodes", episodes)
    check_size("max_steps", max_steps)
    if num_envs is not None:
        check_count("num_envs", num_envs)
    key = key_or_default(key)
    if opening.is_hosted(env):
        with opening.open_envs(env, num_envs) as envs:
            for doubt in conventions.doubts(envs.members[0], is_trained_in=False):
                envs.alert(doubt, doubt)
            return Evaluation(*acting.play(envs, policy, key, episodes, max_steps))
    env = resolve(env)
    policy = for_env(policy, env.spec)
    return _evaluate(env, policy, key, max_steps, episodes, min(num_envs or _ENVS, episodes))


@functools.partial(jax.jit, static_argnames=("episodes", "num_envs"))
def _evaluate(
    env: Env, policy: Policy, key: jax.Array, max_steps: jax.Array, episodes: int, num_envs: int
) -> Evaluation:
    def goes_on(episode: rollouts.Episode) -> jax.Array:
        return ~episode.ended & (episode.length < max_steps)

    def play(index: jax.Array) -> Evaluation:
        first, steps_key = rollouts.start_numbered(env, policy, key, index)

        def step(episode: rollouts.Episode, _: None) -> tuple[rollouts.Episode, None]:
            after = rollouts.step_numbered(env, policy, steps_key, episode)[0]
            choose = functools.partial(jnp.where, goes_on(episode))
            return jax.tree.map(choose, after, episode), None

        last = jax.lax.while_loop(goes_on, lambda x: jax.lax.scan(step, x, length=_CHUNK)[0], first)
        return Evaluation(last.total_reward, last.length, last.timestep.terminated)

    return jax.lax.map(play, jnp.arange(episodes), batch_size=num_envs)
