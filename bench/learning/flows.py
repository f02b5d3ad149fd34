"""Flow policies beside BC and ReBRAC, on data with several modes and on data with one."""

import functools
import pathlib
import sys
from typing import Any, Literal

import jax
import numpy as np
import tyro

import jaxrl
from bench.harness import machine, report, workers
from bench.learning import cheetah, maze, obstacle
from jaxrl.algorithms import bc, flow_bc, fql, rebrac
from jaxrl.data import Episodes

BC_UPDATES = 15_000
LEARNERS: dict[str, dict[str, tuple[Any, dict[str, Any]]]] = {
    "cloning": {"`flow_bc`": (flow_bc, {}), "`bc`": (bc, {"decay_updates": BC_UPDATES})},
    "values": {"`fql`": (fql, {}), "`rebrac`": (rebrac, {})},
}
# An env, the episodes to play in it, the data, and the two learners' updates; None for its own.
Task = tuple[Any, int, Episodes, tuple[int | None, int]]
_CENTRE, _UNIT = 5000, 300


def _two_modes() -> Episodes:
    """Actions near 5,300 three times in four, and otherwise near 4,700."""
    rng = np.random.default_rng(0)
    side = rng.permutation(np.repeat([1, -1], [3000, 1000]))[:, None]
    action = _CENTRE + _UNIT * (side + rng.normal(0, 0.03, side.shape))
    seen = rng.normal(size=(len(side), 2))
    return Episodes.from_arrays(observation=seen, action=action, terminated=np.ones(len(side)))


def _tasks(suite: str, demos: pathlib.Path | None) -> dict[str, Task]:
    updates = (6000, 12_000) if suite == "values" else (None, BC_UPDATES)
    found: dict[str, Task] = {
        "the obstacle, % passed": (obstacle.ENV, 1000, obstacle.demonstrations(0), updates)
    }
    if suite == "values":
        replay = cheetah.ENV, 10, cheetah.datasets(0)["medium-replay"]
        return found | {
            "the maze": (maze.ENV, 200, maze.trips(0), updates),
            "HalfCheetah, medium-replay": (*replay, (15_000, 30_000)),
            "the same, with 30,000 updates each": (*replay, (30_000, 30_000)),
        }
    found["two modes, % in each of 75 and 25"] = None, 10_000, _two_modes(), updates
    if demos is not None:
        options: Any = {"env": "Hopper-v5", "out_of_bounds": "clip", "endings": 1000}
        shown = jaxrl.data.load(demos / "expert_data_Hopper-v4.pkl", **options)
        title = f"Hopper, where the expert has {shown.returns.mean():,.0f}"
        found[title] = "Hopper-v5", 20, shown, updates
    return found


def _shares(policy: jaxrl.Policy, count: int) -> str:
    """How often it acts within a quarter of a unit of each mode."""
    act, seen = jaxrl.Actor(policy), np.random.default_rng(1).normal(size=(count, 2))
    sides = (np.ravel([act(np.float32(x)) for x in seen]) - _CENTRE) / _UNIT
    return " and ".join(f"{100 * np.mean(np.abs(sides - x) < 0.25):.0f}" for x in (1, -1))


def measure(suite: str, job: tuple[str, Task, int]) -> str:
    """The score of one learner's last policy."""
    name, (env, count, data, updates), seed = job
    algorithm, config = LEARNERS[suite][name]
    steps = updates[list(LEARNERS[suite]).index(name)]
    run = jaxrl.train(algorithm, data=data, config=config, steps=steps, seed=seed, progress=False)
    if env is None:
        score = _shares(run.policy(), count)
    else:
        played = jaxrl.evaluate(env, run.policy(), episodes=count, key=jax.random.key(1000 + seed))
        mean = np.mean(played.returns) * (100 if env == obstacle.ENV else 1)
        score = f"{mean:,.{int(abs(mean) <= 100)}f}".replace("-", "−")
    print(name, seed, score, file=sys.stderr)
    return score


def main(
    suite: Literal["cloning", "values"],
    /,
    demos: pathlib.Path | None = None,
    seed: int = 0,
    seeds: int = 3,
    cores: int = machine.CORES,
) -> None:
    """Trains with the default settings, and scores the last policies on fresh episodes.

    Args:
        suite: `flow_bc` beside `bc`, or `fql` beside `rebrac`.
        demos: The folder of public demonstrations. Without it, Hopper is left out.
        seed: The first seed. Tune on seeds from 100 upwards, and report those from 0.
        seeds: How many seeds.
        cores: How many seeds train at once, each on a core of its own.
    """
    tasks, names = _tasks(suite, demos), list(LEARNERS[suite])
    jobs = [(x, task, seed + i) for task in tasks.values() for x in names for i in range(seeds)]
    scores = workers.each(functools.partial(measure, suite), jobs, cores)
    by_task = np.reshape(scores, (len(tasks), len(names), seeds))
    rows = [[task, *map("; ".join, own)] for task, own in zip(tasks, by_task, strict=True)]
    report.table(["each seed's score", *names], rows)


if __name__ == "__main__":
    tyro.cli(main)
