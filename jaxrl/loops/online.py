"""Acting and learning in one compiled loop."""

import functools
from typing import Any

import jax

from jaxrl._helpers import draws
from jaxrl.envs import infos
from jaxrl.envs.registry import resolve
from jaxrl.loops import learner, rollouts, rounds, spreading, staleness
from jaxrl.loops.learner import Carry, Learner, turns
from jaxrl.types import Metrics, Transition


class Online(Learner):
    """Trains an algorithm in vmapped envs. Its methods are pure: jit or vmap them freely.

    In each vector step, it steps every env with the exploring policy, stores the transitions, makes
    the updates that are due (none while the buffer is not ready), and then calls the algorithm's
    `observe`. Every draw depends only on the key given to `init` and on the step's number, so a run
    gives the same bits however it is split into calls. A carry has the algorithm's `state`, the
    `buffer`'s state, and a `clock` of the vector steps taken.

    Attributes:
        algorithm: A module or object that follows `jaxrl.types.OnlineAlgorithm`.
        env: A functional env, or the id of a built-in one.
        num_envs: How many copies of the env step together.
        warmup: Env steps, summed over envs, of uniformly random actions before the first update.
        update_every: The vector steps from one round of updates to the next.
        num_updates: The updates in a round.
        info_keys: Keys of the env's extras. The metrics get each one's mean over the last steps of
            the episodes that ended.
    """

    def __post_init__(self) -> None:
        vars(self).update(env=resolve(self.env))
        if keys := infos.checked_keys(self.info_keys):
            infos.reported_keys(self.env, keys)
        super().__post_init__()

    def init(self, key: jax.Array, state: Any) -> Carry:
        """Resets the envs and allocates the buffer, around a state from the algorithm's `init`."""
        learner.check_state(state)
        if getattr(state, "spec", self.env.spec) != self.env.spec:
            raise ValueError(f"state was made for {state.spec}, but env has {self.env.spec}")
        staleness.notice_online(self, state.config, staleness.given(state))
        return self._begin(key, state)

    def _begin(self, key: jax.Array, state: Any) -> Carry:
        return _init(self, key, state)

    def run(self, carry: Carry, steps: int | jax.Array) -> tuple[Carry, Metrics]:
        """Takes `steps` further env steps, summed over envs and rounded up to a vector step.

        A new `steps` does not recompile. A carry lasts for 2³¹ − 1 vector steps. A call that would
        pass that is refused, except under the caller's `jit` or `vmap`, where it cannot be seen.

        Returns:
            The new carry, and scalars about this call: the mean of each of the algorithm's metrics,
            the mean `episode_return` and `episode_length` of the episodes that ended (NaN if there
            was none), and the numbers of `episodes` and `updates`.
        """
        self._check(carry)
        return _run(self, carry, learner.checked_steps(steps, carry.clock, self.num_envs))

    def scan(self, carry: Carry, steps: int) -> tuple[Carry, Metrics]:
        """Takes the steps that `run` would, in a way that `jax.grad` can pass through.

        `steps` is a Python int, and a new one recompiles. A round is `update_every` vector steps,
        or a whole rollout for an algorithm that learns from those.

        Returns:
            The new carry, and `run`'s metrics for each round, stacked along a leading axis whose
            length is `steps` divided by a round's, rounded up. A round with no update has NaN for
            the algorithm's metrics. If the carry is in mid-round, the first row is for the rest of
            that round, and the steps after the last row are in none.
        """
        self._check(carry)
        return _scan(self, carry, learner.checked_length(steps, carry.clock, self.num_envs))

    def _check(self, carry: Carry) -> None:
        if not isinstance(carry, Carry):
            raise TypeError(f"carry must come from this loop's init, got {type(carry).__name__}")
        if carry.episodes.length.shape != (self.num_envs,):
            raise ValueError(
                f"carry holds envs of shape {carry.episodes.length.shape}, but num_envs is "
                f"{self.num_envs}; for a carry with a seed axis, use jax.vmap"
            )

    def _blank_turn(self, state: Any) -> Transition:
        policy = self.algorithm.policy(state, explore=True)

        def one(keys: jax.Array) -> Transition:
            episode = rollouts.start(self.env, policy, keys[0])
            return rollouts.step(self.env, policy, episode, keys[1], keys[2])[1]

        return jax.vmap(one)(draws.split(jax.random.key(0), (self.num_envs, 3)))


@jax.jit
def _init(loop: Online, key: jax.Array, state: Any) -> Carry:
    start_key, key = draws.split(key)
    policy = loop.algorithm.policy(state, explore=True)
    start = jax.vmap(functools.partial(rollouts.start, loop.env, policy))
    episodes = start(draws.split(start_key, loop.num_envs))
    return spreading.spread(learner.start(loop, key, state, episodes))


@jax.jit
def _run(loop: Online, carry: Carry, steps: jax.Array) -> tuple[Carry, Metrics]:
    after = rounds.advance(loop, learner.clear(carry), turns(loop, steps))
    made = after.updates - carry.updates
    return after, rounds.report(after.update_tally, after.episode_tally, made)


@functools.partial(jax.jit, static_argnames="length")
def _scan(loop: Online, carry: Carry, length: int) -> tuple[Carry, Metrics]:
    return rounds.scan(loop, learner.clear(carry), length)
