"""Replay with n-step returns."""

import jax
import jax.numpy as jnp

from jaxrl._helpers.checks import check_number, check_size
from jaxrl._helpers.trees import padded
from jaxrl.data.buffers.uniform import ReplayBuffer, ReplayState
from jaxrl.settings import static
from jaxrl.types import Chunk, Transition, for_player

_OF_THE_LAST_STEP = (
    *("next_observation", "next_mask", "next_active", "next_global_state", "next_player"),
    *("terminated", "truncated", "agent_truncated"),
)


class NStepState(ReplayState):
    """A replay buffer's contents, in which one env's rows lie `num_envs` slots apart."""

    num_envs: int = static()


class NStepBuffer(ReplayBuffer):
    """Stores one-step transitions, and gives windows of up to `n_step` of them as single rows.

    A window of k steps has the reward r₀ + γ·r₁ + … + γᵏ⁻¹·rₖ₋₁, the `discount` γᵏ, and its last
    step's next observation, next mask and flags. It is shorter than `n_step` where the episode
    ends, or where the later steps have not been stored yet. In a game, the rewards of the other
    player's moves count negatively.

    `init` and each `add` take one step of every env, with the envs in the same order.

    Attributes:
        n_step: The most steps in a window.
        discount: γ, for rows that have no discount of their own.
        chunks: Whether a row has its window's actions too, as its `chunk`.
    """

    n_step: int = static()
    discount: float
    chunks: bool = static(default=False)

    def validate(self) -> None:
        super().validate()
        check_size("n_step", self.n_step, high=self.capacity)
        check_number("discount", self.discount, 0, 1)

    def init(self, rows: Transition) -> NStepState:
        """Allocates empty storage for as many envs as there are rows. They are not stored."""
        if not isinstance(rows, Transition):
            raise TypeError(f"rows must be a jaxrl.Transition, got {type(rows).__name__}")
        for name in ("reward", "truncated"):
            if getattr(rows, name) is None:
                raise ValueError(f"rows.{name} is missing, and n-step windows need it")
        state, num_envs = super().init(rows), len(rows.reward)
        if num_envs * self.n_step > self.capacity:
            raise ValueError(
                f"a buffer of {self.capacity} rows cannot hold {self.n_step} steps of each of "
                f"{num_envs} envs"
            )
        return NStepState(state.storage, state.head, state.size, state.layout, num_envs)

    def add(self, state: NStepState, rows: Transition) -> ReplayState:  # type: ignore[override]
        """Stores one step of every env."""
        added = super().add(state, rows)
        if len(rows.reward) != state.num_envs:
            raise ValueError(
                f"rows must be one step of each of the {state.num_envs} envs that init was shown, "
                f"got {len(rows.reward)} rows"
            )
        return added

    when_ready = ReplayBuffer.when_ready  # Its own `add` only checks the rows.

    def gather(self, state: NStepState, indices: jax.Array) -> Transition:  # type: ignore[override]
        """Returns the windows that start in these slots."""
        offsets = jnp.arange(self.n_step, dtype=jnp.int32)[None] * state.num_envs
        slots = (indices[:, None] + offsets) % self.capacity
        rows = super().gather(state, slots.ravel())
        ended = jnp.logical_or(rows.terminated, rows.truncated)
        if rows.active is not None:  # A window also ends where an agent leaves or joins.
            ended |= jnp.any(rows.active != rows.next_active, axis=1)
        ended = ended.reshape(slots.shape)
        newer_rows = (state.head - 1 - indices[:, None]) % self.capacity
        inside = (offsets <= newer_rows) & (jnp.cumsum(ended, axis=1) - ended == 0)

        each = self.discount if rows.discount is None else rows.discount.reshape(slots.shape)
        after = jnp.cumprod(jnp.where(inside, each, 1).astype(jnp.float32), axis=1)
        before = jnp.concatenate([jnp.ones_like(after[:, :1]), after[:, :-1]], axis=1)
        rewards = rows.reward.reshape(slots.shape + rows.reward.shape[1:])
        if rows.player is not None:
            players = rows.player.reshape(slots.shape)
            rewards = for_player(players[:, :1], rewards, players)
        rewards = jnp.where(padded(inside, rewards), padded(before, rewards) * rewards, 0)

        reach = jnp.where(inside, offsets, 0).max(axis=1)
        last = super().gather(state, (indices + reach) % self.capacity)
        first: Transition = super().gather(state, indices)
        ending = {name: getattr(last, name) for name in _OF_THE_LAST_STEP}
        if self.chunks:
            ending["chunk"] = Chunk(
                rows.action.reshape(slots.shape + rows.action.shape[1:]), inside
            )
        return first.replace(reward=rewards.sum(axis=1), discount=after[:, -1], **ending)

    def interrupt(self, state: NStepState) -> ReplayState:  # type: ignore[override]
        """Marks each env's latest step as truncated, so that no window goes on past it."""
        back = jnp.minimum(state.size, state.num_envs)
        rewound = state.replace(head=(state.head - back) % self.capacity)
        slots = (rewound.head + jnp.arange(state.num_envs, dtype=jnp.int32)) % self.capacity
        rows = super().gather(state, slots)
        storage = (
            super().add(rewound, rows.replace(truncated=jnp.ones_like(rows.truncated))).storage
        )
        return state.replace(storage=storage)
