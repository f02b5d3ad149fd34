"""Hindsight experience replay (Andrychowicz et al., 2017)."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_choice, check_number
from jaxrl.data.buffers import readiness
from jaxrl.data.buffers.n_step import NStepBuffer
from jaxrl.data.buffers.uniform import ReplayBuffer, ReplayState
from jaxrl.envs import goals
from jaxrl.envs.goals import ACHIEVED, DESIRED
from jaxrl.settings import Settings, static
from jaxrl.types import Transition


class HindsightState(struct.PyTreeNode):
    """A hindsight buffer's contents.

    Attributes:
        rows: The inner buffer's state, in which one env's rows lie `num_envs` slots apart. A row
            is a Transition, its episode's place in `lengths`, and its step in that episode.
        lengths: A ring for each env, one after the other, of its episodes' lengths so far.
        episode: The place of each env's present episode.
        step: The steps that this has had.
    """

    rows: ReplayState
    lengths: jax.Array
    episode: jax.Array
    step: jax.Array


class Draw(NamedTuple):
    """For each row of a batch: its slot, whether its goal is swapped, and bits that choose one."""

    slots: jax.Array
    is_swapped: jax.Array
    bits: jax.Array


class HindsightBuffer(Settings):
    """Gives rows whose desired goal has been swapped for one that their episode achieved.

    Observations are dicts with an "achieved_goal" and a "desired_goal". A swapped row has the new
    goal in both its observations, and the reward for that goal. It keeps whatever it earned beyond
    the reward for its own goal, such as the cost of a crash. An episode in progress counts as far
    as it has come. `init` and each `add` take one step of every env, in the same order.

    Attributes:
        buffer: The `ReplayBuffer` that keeps the rows.
        reward: A function from one achieved and one desired goal to the reward. By default a loop
            supplies its env's `compute_reward`.
        terminated: Likewise, to whether the episode ends; by default any `compute_terminated` of
            the env. Without one, each row keeps its flag.
        strategy: Where the goal was achieved: at this or a "future" step, at the "final" one, or
            anywhere in the "episode".
        share: The chance that a row is swapped.
        env_reward: What the env pays for a goal, if that is not `reward`. A loop supplies it.
    """

    buffer: ReplayBuffer
    reward: Callable[..., Any] | None = static(default=None)
    terminated: Callable[..., Any] | None = static(default=None)
    strategy: Literal["future", "final", "episode"] = static(default="future")
    share: float = 0.8
    env_reward: Callable[..., Any] | None = static(default=None)

    def validate(self) -> None:
        if not isinstance(self.buffer, ReplayBuffer) or isinstance(self.buffer, NStepBuffer):
            raise TypeError(f"buffer must be a ReplayBuffer of single steps, got {self.buffer!r}")
        for name in ("reward", "terminated"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(f"{name} must be a function of an achieved and a desired goal")
        check_choice("strategy", self.strategy, ("future", "final", "episode"))
        check_number("share", self.share, 0, 1)

    def for_env(self, env: Any) -> Self:
        """This buffer, with the env's functions for those that it lacks."""
        reward, terminated = goals.rules_of(env)
        return self.replace(
            reward=self.reward or reward,
            terminated=self.terminated or terminated,
            env_reward=self.env_reward or reward,
        )

    def init(self, rows: Transition) -> HindsightState:
        """Allocates empty storage for as many envs as there are rows. They are not stored."""
        self._check(rows)
        count = len(rows.reward)
        ring = self.buffer.capacity // count + 2  # More episodes than an env can have rows.
        zeros = jnp.zeros(count, jnp.int32)
        return HindsightState(
            rows=self.buffer.init((rows, zeros, zeros)),
            lengths=jnp.zeros(count * ring, jnp.int32),
            episode=jnp.arange(count, dtype=jnp.int32) * ring,
            step=zeros,
        )

    def add(self, state: HindsightState, rows: Transition) -> HindsightState:
        """Stores one step of every env."""
        state = state.replace(
            rows=self.buffer.add(state.rows, (rows, state.episode, state.step)),
            lengths=state.lengths.at[state.episode].set(state.step + 1, unique_indices=True),
            step=state.step + 1,
        )
        return _ending(state, jnp.logical_or(rows.terminated, rows.truncated))

    def ready(self, state: HindsightState) -> jax.Array:
        """Whether the buffer holds at least one batch."""
        return self.buffer.ready(state.rows)

    def when_ready(self, state: HindsightState, count: int) -> tuple[jax.Array, int] | None:
        """What the inner buffer says."""
        return readiness.when_ready(self.buffer, state.rows, count)

    def draw(self, state: HindsightState, key: jax.Array) -> Draw:
        """Chooses the rows of a batch, and their goals."""
        slots_key, swap_key, goal_key = draws.keys(key, 0, 3)
        slots = self.buffer.draw(state.rows, slots_key)
        is_swapped = draws.uniform(swap_key, slots.shape) < self.share
        return Draw(slots, is_swapped, draws.bits(goal_key, slots.shape))

    def gather(self, state: HindsightState, indices: Draw) -> Transition:
        """Returns those rows, with their new goals, rewards and flags."""
        batch, episode, step = self.buffer.gather(state.rows, indices.slots)
        count, capacity = len(state.step), self.buffer.capacity
        last = state.lengths[episode] - 1 - step  # All are counted from the row's own step.
        first = last if self.strategy == "final" else jnp.zeros_like(last)
        if self.strategy == "episode":
            older_rows = (indices.slots - state.rows.head + state.rows.size) % capacity
            first = -jnp.minimum(step, older_rows // count)
        choices = jnp.maximum(last - first + 1, 1).astype(jnp.uint32)
        ahead = first + (indices.bits % choices).astype(jnp.int32)
        source = self.buffer.gather(state.rows, (indices.slots + ahead * count) % capacity)[0]

        def chosen(new: jax.Array, old: jax.Array) -> jax.Array:
            is_swapped = indices.is_swapped.reshape(-1, *(1,) * (old.ndim - 1))
            return jnp.where(is_swapped, new.astype(old.dtype), old)

        changes = self._aiming_for(batch, source.next_observation[ACHIEVED])
        swapped: Transition = batch.replace(
            **{name: jax.tree.map(chosen, x, getattr(batch, name)) for name, x in changes.items()}
        )
        return swapped

    def sample(self, state: HindsightState, key: jax.Array) -> Transition:
        """Returns a random batch."""
        return self.gather(state, self.draw(state, key))

    def prioritize(
        self, state: HindsightState, indices: Draw, priority: jax.Array
    ) -> HindsightState:
        """Changes nothing: sampling is uniform."""
        return state

    def interrupt(self, state: HindsightState) -> HindsightState:
        """Ends each env's episode, so that no goal comes from past a reset."""
        return _ending(state, state.step > 0)

    def _aiming_for(self, batch: Transition, goal: Any) -> dict[str, Any]:
        """The fields that would be different, had this been the goal."""
        assert self.reward is not None
        achieved, before = batch.next_observation[ACHIEVED], batch.observation[DESIRED]
        changes = {
            "observation": {**batch.observation, DESIRED: goal},
            "next_observation": {**batch.next_observation, DESIRED: goal},
            "reward": jax.vmap(self.reward)(achieved, goal) + self._beyond_the_goal(batch),
        }
        if self.terminated is not None:
            ends = jax.vmap(self.terminated)
            has_other_cause = jnp.logical_and(batch.terminated, ends(achieved, before) == 0)
            changes["terminated"] = jnp.logical_or(ends(achieved, goal), has_other_cause)
        return changes

    def _beyond_the_goal(self, batch: Transition) -> jax.Array:
        """What each row earned besides. Where a step moved the goal, either may have been paid."""
        paid = self.env_reward or self.reward
        assert paid is not None
        pair = batch.observation[DESIRED], batch.next_observation[DESIRED]
        either = jax.tree.map(lambda *goals: jnp.stack(goals), *pair)
        earned = jax.vmap(jax.vmap(paid), (None, 0))(batch.next_observation[ACHIEVED], either)
        first, second = batch.reward[None] - earned
        return jnp.where(jnp.abs(first) <= jnp.abs(second), first, second)

    def _check(self, rows: Transition) -> None:
        if not isinstance(rows, Transition) or rows.reward is None or rows.truncated is None:
            raise TypeError("rows must be a jaxrl.Transition, with `reward` and `truncated`")
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows.observation
        )
        if not isinstance(shapes, Mapping) or not shapes.keys() >= {ACHIEVED, DESIRED}:
            raise ValueError(
                f"hindsight needs observations that are dicts with {ACHIEVED!r} and {DESIRED!r}, "
                f"but they have the shapes {jax.tree.map(jnp.shape, shapes)}"
            )
        pair = shapes[ACHIEVED], shapes[DESIRED]
        achieved, desired = jax.tree.map(jnp.shape, pair)
        if achieved != desired:
            raise ValueError(f"{ACHIEVED} has shape {achieved}, but {DESIRED} has {desired}")
        if self.reward is None:
            raise ValueError(
                "hindsight needs the reward for any goal; give the env a `compute_reward`, or the "
                "config a `goal_reward`"
            )
        for name, rule in (("reward", self.reward), ("termination", self.terminated)):
            if rule and (given := jax.tree.map(jnp.shape, jax.eval_shape(rule, *pair))) != ():
                raise ValueError(f"one goal's {name} must be one number, but has shape {given}")


def _ending(state: HindsightState, ended: jax.Array) -> HindsightState:
    ring = len(state.lengths) // len(state.step)
    following = state.episode // ring * ring + (state.episode + 1) % ring
    return state.replace(
        episode=jnp.where(ended, following, state.episode), step=jnp.where(ended, 0, state.step)
    )
