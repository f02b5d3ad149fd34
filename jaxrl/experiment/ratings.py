"""`jaxrl.round_robin`: Elo ratings, from games between each two of some policies."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from numpy.typing import NDArray

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_size, key_or_default
from jaxrl._helpers.extras import need
from jaxrl._helpers.limits import check_count
from jaxrl.envs.host import env_sources
from jaxrl.experiment.run import Run
from jaxrl.loops import opponents
from jaxrl.loops.evaluation import evaluate
from jaxrl.loops.policies import RandomPolicy, WarmingUp, for_env
from jaxrl.types import Policy, PyTree, TimeStep

_ANCHOR = "random"
# A lead of 400 points is odds of 10 to 1.
_POINTS = 400 / math.log(10)
_NEWTON_STEPS = 50


@dataclasses.dataclass(frozen=True, repr=False)
class Ratings:
    """What `round_robin` found.

    Attributes:
        elo: Each player's rating by its name, with "random" first and at 0.
        margin: Half the width of a 95% interval for each, against the players' mean rating.
        scores: In the same order, the row's share of the points against the column. A draw is half.
        games: How many games each two played.
    """

    elo: dict[str, float]
    margin: dict[str, float]
    scores: NDArray[np.float64]
    games: int

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each player."""
        frame = need("pandas", "DataFrames", "tables").DataFrame
        return frame({"elo": self.elo, "margin": self.margin}).rename_axis("player")

    def __repr__(self) -> str:
        width, ranked = max(map(len, self.elo)), sorted(self.elo, key=lambda x: -self.elo[x])
        lines = (f"{x:<{width}} {self.elo[x]:6.0f} ± {self.margin[x]:.0f}" for x in ranked)
        return "\n".join([f"Elo ratings, from {self.games:,} games between each two:", *lines])


def round_robin(
    players: Run | Mapping[str, Any],
    *,
    env: Any = None,
    games: int = 100,
    random_opening: int = 1,
    key: jax.Array | None = None,
) -> Ratings:
    """Has each two players meet, on both sides, and fits Elo ratings. Random play joins them, at 0.

    The ratings are those of Bradley and Terry's model that make the results likeliest. Each pair
    counts as having drawn one further game, so that a player who wins all has a finite rating.

    Args:
        players: Policies by name; or a run, whose first member plays as it was at each of its
            `checkpoints` and at its end.
        env: A two-player game, in any form that `evaluate` takes; by default the run's.
        games: How many each two play.
        random_opening: How many of each player's first moves are random. With none, two greedy
            policies would play the same two games again and again.
        key: The source of all randomness; by default `jax.random.key(0)`.
    """
    check_count("games", games)
    check_size("random_opening", random_opening, low=0)
    if isinstance(players, Run):
        env, players = players.env if env is None else env, _checkpoints(players)
    if not isinstance(players, Mapping) or not players:
        raise TypeError(f"players must be a run, or a dict of policies by name; got {players!r}")
    if env is None:
        raise TypeError("env is needed, the game to play")
    if not (spec := env_sources.spec_of(env)).two_player:
        raise ValueError("env must be a game in which two players take turns")
    if not isinstance(players.get(_ANCHOR, _ANCHOR), str):
        raise ValueError(
            f"players has a policy named {_ANCHOR!r}, which is the name of random play"
        )

    entered = {}
    for name, player in {_ANCHOR: _ANCHOR, **players}.items():
        opponents.check(title := f"players[{name!r}]", player)
        player = opponents.as_player(title, player, spec)
        if random_opening:
            if env_sources.is_hosted(env) and not isinstance(player, Policy):
                raise ValueError(
                    f"{title} is a function, whose opening cannot be random on the host; give "
                    "random_opening=0, or if it is JAX's, jaxrl.Policy.from_function of it"
                )
            player = _Opening(for_env(player, spec), RandomPolicy(spec), random_opening)
        entered[str(name)] = player

    key, each = key_or_default(key), list(entered.values())
    scores = np.full((len(each), len(each)), 0.5)
    for number, (i, j) in enumerate(itertools.combinations(range(len(each)), 2)):
        own = draws.fold_in(key, number)
        played = evaluate(env, each[j], opponent=each[i], episodes=games, key=own)
        scores[j, i] = played.wins + played.draws / 2
        scores[i, j] = 1 - scores[j, i]
    elo, margin = (dict(zip(entered, x.tolist(), strict=True)) for x in fit(scores, games))
    return Ratings(elo, margin, scores, games)


def fit(scores: NDArray[Any], games: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The ratings, with the first at 0, and their margins."""
    points, strength = scores * games + 0.5, np.zeros(len(scores))
    for _ in range(_NEWTON_STEPS):
        expected = 1 / (1 + np.exp(strength[None] - strength[:, None]))
        information = (games + 1) * expected * (1 - expected)
        covariance = np.linalg.pinv(np.diag(information.sum(axis=1)) - information, 1e-10)
        strength += np.clip(covariance @ (points - (games + 1) * expected).sum(axis=1), -1, 1)
    return _POINTS * (strength - strength[0]), 1.96 * _POINTS * np.sqrt(np.diag(covariance))


def _checkpoints(run: Run) -> dict[str, Policy]:
    if not (kept := run.checkpoints):
        raise ValueError("this run has no checkpoints to rate; train it with keep_at=[...]")
    return {f"step {steps:,}": own.policy() for steps, own in (kept | {run.steps: run}).items()}


class _Opening(Policy):
    """Makes its first `moves` at random. Its memory is how many it has made, and the policy's."""

    policy: Policy
    random: RandomPolicy
    moves: int = struct.field(pytree_node=False)

    def initial_memory(self) -> PyTree:
        return jnp.int32(0), self.policy.initial_memory()

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        made, held = memory
        either = WarmingUp(self.policy, self.random, made < self.moves)
        held, action, log_prob = either.act(held, key, timestep)
        return (made + 1, held), action, log_prob
