"""One side of a functional game, as an env whose steps take in the opponent's replies."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl._helpers import draws
from jaxrl.envs import env_calls, simulator
from jaxrl.envs.wrappers import Wrapper
from jaxrl.settings import as_arrays
from jaxrl.types import Env, Policy, PyTree, Spec, TimeStep, for_player

ILLEGAL_MOVE = (
    "An illegal move by the opponent does that. A function sees only the observation, and a "
    "jaxrl.Policy has the legal moves in timestep.mask"
)


class Position(struct.PyTreeNode):
    """A game in progress.

    Attributes:
        game: The game's state.
        shown: What the game last showed.
        memory: The opponent's.
        player: The side of the policy that acts in the env.
        owed: What that side has earned, and not yet been paid.
    """

    game: PyTree
    shown: TimeStep
    memory: PyTree
    player: jax.Array
    owed: jax.Array

    @property
    def is_over(self) -> jax.Array:
        return self.shown.terminated | self.shown.truncated


class Versus(Wrapper):
    """If the opponent ends a game before the policy's first move, that move only collects the pay.

    If it makes an illegal move, the reward is NaN.

    Attributes:
        opponent: It plays the other side.
        starts: Whether the policy moves first; by default, a coin decides for each game.
    """

    opponent: Policy
    starts: Any = None

    @property
    def spec(self) -> Spec:
        return self.env.spec._for_one_side()

    def reset(self, key: jax.Array) -> tuple[Position, TimeStep]:
        game_key, coin_key, reply_key = draws.split(key, 3)
        game, shown = env_calls.reset(self.env, game_key)
        starts = draws.uniform(coin_key, ()) < 0.5 if self.starts is None else self.starts
        player = jnp.where(starts, shown.player, 1 - shown.player)
        memory = as_arrays(self.opponent.initial_memory())
        now = Position(game, shown.replace(extras=None), memory, player, jnp.float32(0))
        now = self._replies(reply_key, now)
        mask = None if now.shown.mask is None else now.shown.mask | now.is_over
        return now, TimeStep(now.shown.observation, mask=mask, global_state=now.shown.global_state)

    def step(self, key: jax.Array, state: Position, action: Any) -> tuple[Position, TimeStep]:
        move_key, reply_key = draws.split(key)
        moved = self.move(move_key, state, action)
        now = self._replies(reply_key, moved)
        extras = _where(now.is_over, now.shown.extras, moved.shown.extras)
        now = _where(state.is_over, state, now.replace(shown=now.shown.replace(extras=None)))
        shown = now.shown.replace(reward=now.owed, extras=extras, player=None)
        return now.replace(owed=jnp.float32(0)), shown

    def move(self, key: jax.Array, now: Position, action: Any) -> Position:
        """The position after one move, by either side."""
        game, shown = env_calls.step(self.env, key, now.game, action)
        earned = for_player(now.player, shown.reward, now.shown.player)
        return now.replace(game=game, shown=shown, owed=now.owed + earned)

    def render(self, state: Position) -> Any:
        """Draws the game, if it can be drawn."""
        return env_calls.render(self.env, state.game)

    def _game_at(self, state: Position) -> tuple[Env, PyTree, jax.Array]:
        return self.env, state.game, state.player

    def _replies(self, key: jax.Array, first: Position) -> Position:
        """The position once it is the policy's turn, or the game is over."""

        def reply(keyed: tuple[jax.Array, Position]) -> tuple[jax.Array, Position]:
            (key, act_key, move_key), now = draws.split(keyed[0], 3), keyed[1]
            shown = now.shown.replace(reward=jnp.float32(0), extras=None)
            shown = simulator.offered(self.env, now.game, shown)
            memory, action, _ = self.opponent.act(now.memory, act_key, shown)
            action = env_calls.action(self.env.spec, action)
            if shown.mask is not None:  # A forfeit would pass for a win.
                taken = self.env.spec.action._taken(action)
                is_legal = taken.any() & (taken <= shown.mask).all()
                now = now.replace(owed=jnp.where(is_legal, now.owed, jnp.nan))
            now = self.move(move_key, now, action)
            extras = None if first.shown.extras is None else now.shown.extras
            return key, now.replace(
                memory=as_arrays(memory), shown=now.shown.replace(extras=extras)
            )

        def is_opponents_turn(keyed: tuple[jax.Array, Position]) -> jax.Array:
            return ~keyed[1].is_over & (keyed[1].shown.player != keyed[1].player)

        return jax.lax.while_loop(is_opponents_turn, reply, (key, first))[1]


def for_episode(env: Env, number: Any) -> Env:
    """The env; but in a game, one in which the policy moves first in the even episodes."""
    return env.replace(starts=number % 2 == 0) if isinstance(env, Versus) else env


def _where(chosen: jax.Array, tree: PyTree, other: PyTree) -> Any:
    return jax.tree.map(functools.partial(jnp.where, chosen), tree, other)
