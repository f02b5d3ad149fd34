"""Acting and learning in one compiled loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.envs.registry import resolve
from jaxrl.loops import edits, learner, rollouts
from jaxrl.loops.learner import Carry, Learner, turns
from jaxrl.types import Metrics, Transition

# How many steps' keys are derived at once, outside the loop over those steps.
_BLOCK = 64


class Online(Learner):
    """Trains an algorithm in vmapped envs. `init` and `run` are pure: jit or vmap them freely.

    Each turn steps every env with the exploring policy, stores the transitions, makes the updates
    that are due (none while the buffer is not ready), and then calls the algorithm's `observe`.
    Every draw depends only on the key given to `init` and on the turn's number, so a run gives
    the same bits however it is split into calls. A carry has the algorithm's `state`, the
    `buffer`'s state, and a `clock` of the steps that each env has taken.

    Attributes:
        algorithm: A module or object that follows `jaxrl.types.OnlineAlgorithm`.
        env: A functional env, or the id of a built-in one.
        num_envs: How many copies of the env step together.
        warmup: Env steps, summed over envs, of uniformly random actions before the first update.
        update_every: The turns from one round of updates to the next.
        num_updates: The updates in a round.
    """

    def __post_init__(self) -> None:
        vars(self).update(env=resolve(self.env))
        super().__post_init__()

    def init(self, key: jax.Array, state: Any) -> Carry:
        """Resets the envs and allocates the buffer, around a state from the algorithm's `init`."""
        learner.check_state(state)
        if getattr(state, "spec", self.env.spec) != self.env.spec:
            raise ValueError(f"state was made for {state.spec}, but env has {self.env.spec}")
        edits.notice_in_config(state.config)
        return _init(self, key, state)

    def run(self, carry: Carry, steps: int | jax.Array) -> tuple[Carry, Metrics]:
        """Takes `steps` further env steps, summed over envs and rounded up to a whole turn.

        A new `steps` does not recompile. A carry lasts for 2³¹ − 1 turns, and a call that would
        pass that is refused, except under the caller's `jit` or `vmap`, where it cannot be seen.

        Returns:
            The new carry, and scalars about this call: the mean of each of the algorithm's metrics,
            the mean `episode_return` and `episode_length` of the episodes that ended (NaN if there
            was none), and the numbers of `episodes` and `updates`.
        """
        if not isinstance(carry, Carry):
            raise TypeError(f"carry must come from this loop's init, got {type(carry).__name__}")
        if carry.episodes.length.shape != (self.num_envs,):
            raise ValueError(
                f"carry holds envs of shape {carry.episodes.length.shape}, but num_envs is "
                f"{self.num_envs}; for a carry with a seed axis, use jax.vmap"
            )
        return _run(self, carry, learner.checked_steps(steps, carry.clock, self.num_envs))

    def _rows(self, state: Any) -> Transition:
        def step(state: Any) -> Transition:
            policy, key = self.algorithm.policy(state, explore=True), jax.random.key(0)

            def one(keys: jax.Array) -> Transition:
                episode = rollouts.start(self.env, policy, keys[0])
                return rollouts.step(self.env, policy, episode, keys[1], keys[2])[1]

            return jax.vmap(one)(jax.random.split(key, (self.num_envs, 3)))

        rows: Transition = jax.eval_shape(step, state)
        return rows


def advance(loop: Online, carry: Carry, length: jax.Array, until: jax.Array | None = None) -> Carry:
    """Takes `length` turns, and adds what happens to the tallies.

    It stops early once `until` episodes have ended. Under `vmap`, leave that out: a trip count
    that depends on the carry differs between members, and JAX then selects between two copies of
    the buffer each turn.
    """

    def repeat(times: jax.Array, body: Any, carry: Carry) -> Carry:
        def goes_on(progress: tuple[jax.Array, Carry]) -> jax.Array:
            in_time = progress[0] < times
            return in_time if until is None else in_time & (progress[1].finished < until)

        return jax.lax.while_loop(goes_on, lambda p: (p[0] + 1, body(*p)), (jnp.int32(0), carry))[1]

    def keys_of_turn(turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        env_key, learn_key = jax.random.split(jax.random.fold_in(carry.key, turn))
        return jax.random.split(env_key, (3, loop.num_envs)), learn_key

    def block(i: jax.Array, carry: Carry) -> Carry:
        env_keys, learn_keys = jax.vmap(keys_of_turn)(carry.clock + jnp.arange(_BLOCK))

        def turn(j: jax.Array, carry: Carry) -> Carry:
            # `clone` tells the key-reuse checker what it cannot see: each j gives other keys.
            return _turn(loop, carry, jax.random.clone(env_keys[j]), learn_keys[j])

        return repeat(jnp.minimum(length - i * _BLOCK, _BLOCK), turn, carry)

    return repeat(-(-length // _BLOCK), block, carry)


@jax.jit
def _init(loop: Online, key: jax.Array, state: Any) -> Carry:
    start_key, key = jax.random.split(key)
    policy = loop.algorithm.policy(state, explore=True)
    start = jax.vmap(functools.partial(rollouts.start, loop.env, policy))
    return learner.start(loop, key, state, start(jax.random.split(start_key, loop.num_envs)))


@jax.jit
def _run(loop: Online, carry: Carry, steps: jax.Array) -> tuple[Carry, Metrics]:
    updates = carry.updates
    carry = advance(loop, learner.clear(carry), turns(loop, steps))
    summary = carry.update_tally.summary() | carry.episode_tally.summary()
    metrics = {name: statistics["mean"] for name, statistics in summary.items()}
    counts = {"episodes": summary["episode_return"]["count"], "updates": carry.updates - updates}
    return carry, metrics | counts


def _turn(loop: Online, carry: Carry, env_keys: jax.Array, learn_key: jax.Array) -> Carry:
    """Steps every env, learns from that, and resets the envs whose episodes ended."""
    policy_keys, step_keys, reset_keys = env_keys
    policy = learner.behaviour(loop, carry)
    step = jax.vmap(functools.partial(rollouts.step, loop.env, policy))
    episodes, rows = step(carry.episodes, policy_keys, step_keys)
    fresh = jax.vmap(functools.partial(rollouts.start, loop.env, policy))(reset_keys)
    carry = learner.absorb(loop, carry.replace(episodes=episodes), rows, learn_key)
    return carry.replace(episodes=jax.vmap(rollouts.autoreset)(episodes, fresh))
