"""Pgx's games for one player, such as MinAtar's, and for two, as functional envs."""

import functools
import io
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.checks import check_choice
from jaxrl._helpers.extras import need
from jaxrl.settings import Settings, static
from jaxrl.types import Box, Discrete, PyTree, Spec, TimeStep

# A time limit that is there only so that nothing hangs, and that tells nothing of the episodes.
NO_LIMIT = 100_000


class Pgx(Settings):
    """The game of this name, such as "minatar-breakout" or "connect_four"."""

    name: str = static()

    def validate(self) -> None:
        _game(self.name)

    @property
    def spec(self) -> Spec:
        return _spec(self.name)

    @property
    def time_limit(self) -> int:
        """Pgx has none, and a good policy may play for ever. These are gymnax's for MinAtar."""
        if self.name == "minatar-freeway":  # The whole game, which ends by its own clock.
            return 2500
        return 1000 if _is_minatar(self.name) else NO_LIMIT

    @property
    def hides_state(self) -> bool:
        """Whether the state holds cards that the player cannot see."""
        return self.name in ("kuhn_poker", "leduc_holdem")

    @property
    def render_fps(self) -> float:
        return 10 if _is_minatar(self.name) else 2

    def reset(self, key: jax.Array) -> tuple[PyTree, TimeStep]:
        state = _game(self.name).init(key)
        return state, self._show(state)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        after = _game(self.name).step(state, action, key)
        after = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), after, state)
        reward = after.rewards[state.current_player if self.spec.two_player else 0]
        return after, self._show(after).replace(
            reward=reward, terminated=after.terminated, truncated=after.truncated
        )

    def render(self, state: Any) -> NDArray[np.uint8]:
        """Pgx's own picture of the board."""
        resvg, image = (
            need(x, "pictures of pgx's games", "video") for x in ("resvg_py", "PIL.Image")
        )
        picture = resvg.svg_to_bytes(svg_string=state.to_svg(), background="white")
        return np.asarray(image.open(io.BytesIO(picture)).convert("RGB"))

    def _show(self, state: Any) -> TimeStep:
        return TimeStep(
            state.observation,
            mask=state.legal_action_mask if self.spec.masked else None,
            player=state.current_player if self.spec.two_player else None,
        )


@functools.cache
def _game(name: str) -> Any:
    pgx = need("pgx", "pgx's games", "pgx")
    check_choice("the name of a pgx game", name, pgx.available_envs())
    if (game := pgx.make(name)).num_players > 2:
        raise ValueError(f"pgx's {name} has {game.num_players} players, and jaxrl takes one or two")
    return game


@functools.cache
def _spec(name: str) -> Spec:
    shown = jax.eval_shape(lambda: _game(name).init(jax.random.key(0)).observation)
    is_flags = shown.dtype == bool
    seen = Box(0, 1, shown.shape, np.int8) if is_flags else Box(-np.inf, np.inf, shown.shape)
    actions = jax.eval_shape(lambda: _game(name).init(jax.random.key(0)).legal_action_mask).size
    is_for_two = _game(name).num_players == 2
    return Spec(seen, Discrete(actions), masked=not _is_minatar(name), two_player=is_for_two)


def _is_minatar(name: str) -> bool:
    return name.startswith("minatar-")
