"""Self-play, against independent opponents: every line of play, plain tree search, and chance."""

import functools
import math
import random
import sys
import time
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jaxrl
from bench.harness import machine, report, workers
from jaxrl.algorithms import alphazero, dqn, ppo, pqn
from jaxrl.loops.evaluation import outcomes_text
from tests.games import lost_lines

TIC_TAC_TOE, CONNECT_FOUR = "pgx/tic_tac_toe", "pgx/connect_four"
PLAYOUTS, MODEL_FREE_STEPS = 200, 500_000
# A board is two sets of bits, with seven for each column, of which the highest stays empty.
_BOTTOMS = [1 << 7 * column for column in range(7)]


def _has_four(stones: int) -> bool:
    return any((pairs := stones & stones >> step) & pairs >> 2 * step for step in (1, 6, 7, 8))


def _open_columns(board: int) -> list[int]:
    return [column for column, bottom in enumerate(_BOTTOMS) if not board & bottom << 5]


def _dropped(own: int, board: int, column: int) -> tuple[int, int]:
    """The next player's stones, and all stones."""
    return own ^ board, board | board + _BOTTOMS[column]


class _Node:
    """A position, with the points of the player who moved into it."""

    def __init__(self, own: int, board: int, rng: random.Random) -> None:
        self.own, self.board, self.visits, self.points = own, board, 0, 0.0
        self.untried = [] if _has_four(own ^ board) else _open_columns(board)
        self.children: dict[int, _Node] = {}
        rng.shuffle(self.untried)

    def visit(self, rng: random.Random) -> float:
        """One round of UCT (Kocsis and Szepesvári, 2006). Returns that player's points from it."""
        if not self.visits or not (self.untried or self.children):
            points = self._playout(rng)
        elif self.untried:
            column = self.untried.pop()
            self.children[column] = _Node(*_dropped(self.own, self.board, column), rng)
            points = 1 - self.children[column].visit(rng)
        else:
            points = 1 - max(self.children.values(), key=self._bound).visit(rng)
        self.visits, self.points = self.visits + 1, self.points + points
        return points

    def _bound(self, child: "_Node") -> float:
        return child.points / child.visits + math.sqrt(2 * math.log(self.visits) / child.visits)

    def _playout(self, rng: random.Random) -> float:
        own, board, points = self.own, self.board, 1.0
        while not _has_four(own ^ board):
            if not (columns := _open_columns(board)):
                return 0.5
            (own, board), points = _dropped(own, board, rng.choice(columns)), 1 - points
        return points


def _searched(seed: Any, observation: Any) -> np.int32:
    own, other = (
        sum(1 << 7 * int(column) + 5 - int(row) for row, column in np.argwhere(stones))
        for stones in np.moveaxis(np.asarray(observation), -1, 0)
    )
    root = _Node(own, own | other, rng := random.Random(int(seed)))
    for _ in range(PLAYOUTS + 1):
        root.visit(rng)
    return np.int32(max(root.children, key=lambda x: root.children[x].visits, default=0))


def _tree_search(key: jax.Array, observation: jax.Array) -> jax.Array:
    seed = jax.random.bits(key)
    return jax.pure_callback(_searched, jnp.int32(0), seed, observation, vmap_method="sequential")


TREE_SEARCH = jaxrl.Policy.from_function(_tree_search, stochastic=True)


def _timed(algorithm: Any, env: str, seed: int, steps: int | None = None) -> tuple[jaxrl.Run, str]:
    began = time.perf_counter()
    run = jaxrl.train(algorithm, env=env, seed=seed, steps=steps, progress=False)
    return run, f"{time.perf_counter() - began:,.0f}"


def played(policy: jaxrl.Policy, opponent: Any, seed: int, games: int) -> str:
    key = jax.random.key(1000 + seed)
    # One at a time, tree search is not asked about games that are over.
    envs = None if isinstance(opponent, str) else 1
    found = jaxrl.evaluate(
        CONNECT_FOUR, policy, opponent=opponent, episodes=games, key=key, num_envs=envs
    )
    return outcomes_text(found.wins, found.draws, found.losses)


def measure(part: str, job: tuple[str, int]) -> list[str]:
    """A row of the table."""
    name, seed = job
    if part == "tic-tac-toe":
        run, seconds = _timed(alphazero, TIC_TAC_TOE, seed)
        lines = (lost_lines(run.policy(simulations=n)) for n in (None, 0))
        cells = [f"{lost} of {count}" for lost, count in lines]
    elif part == "connect-four":
        run, seconds = _timed(alphazero, CONNECT_FOUR, seed)
        depths = None, run.config.simulations, 0
        cells = [played(run.policy(simulations=n), TREE_SEARCH, seed, 200) for n in depths]
    else:
        algorithm = {"PPO": ppo, "PQN": pqn, "DQN": dqn}[name]
        run, seconds = _timed(algorithm, CONNECT_FOUR, seed, MODEL_FREE_STEPS)
        cells = [played(run.policy(), "random", seed, 2000)]
    print(row := [f"{name}, seed {seed}", f"{run.steps:,}", seconds, *cells], file=sys.stderr)
    return row


def main(
    part: Literal["tic-tac-toe", "connect-four", "model-free"],
    /,
    seed: int = 0,
    seeds: int = 3,
    cores: int = machine.CORES,
) -> None:
    """Trains with no config, and scores the last policies.

    Args:
        part: AlphaZero in one of two games, or the learners with no search in Connect Four.
        seed: The first seed. Tune on seeds from 100 upwards, and report those from 0.
        seeds: How many seeds.
        cores: How many seeds train at once, each on a core of its own.
    """
    names = ["PPO", "PQN", "DQN"] if part == "model-free" else ["AlphaZero"]
    jobs = [(name, seed + i) for name in names for i in range(seeds)]
    title, *scores = {
        "tic-tac-toe": ["tic-tac-toe", "lines lost with search", "without"],
        "connect-four": [
            "Connect Four, against tree search",
            "with search",
            "as in training",
            "without",
        ],
        "model-free": ["Connect Four, against random play", "2,000 games"],
    }[part]
    rows = workers.each(functools.partial(measure, part), jobs, cores)
    report.table([title, "moves", "seconds on one core", *scores], rows)


if __name__ == "__main__":
    tyro.cli(main)
