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

UPDATES = 15_000
# Each learner's algorithm, config and updates. With None, it has the budget that it chooses.
LEARNERS: dict[str, dict[str, tuple[Any, dict[str, Any], int | None]]] = {
    "cloning": {
        "`flow_bc`": (flow_bc, {}, None),
        "`bc`": (bc, {"decay_updates": UPDATES}, UPDATES),
    },
    "values": {"`fql`": (fql, {}, UPDATES), "`rebrac`": (rebrac, {}, 2 * UPDATES)},
}
# An env, the episodes to play in it, and the data.
Task = tuple[Any, int, Episodes]
_CENTRE, _UNIT = 5000, 300


def _two_modes() -> Episodes:
    """Actions near 5,300 three times in four, and otherwise near 4,700."""
    rng = np.random.default_rng(0)
    side = rng.permutation(np.repeat([1, -1], [3000, 1000]))[:, None]
    action = _CENTRE + _UNIT * (side + rng.normal(0, 0.03, side.shape))
    seen = rng.normal(size=(len(side), 2))
    return Episodes.from_arrays(observation=seen, action=action, terminated=np.ones(len(side)))


def _tasks(suite: str, demos: pathlib.Path | None) -> dict[str, Task]:
    found = {"the obstacle, % passed": (obstacle.ENV, 1000, obstacle.demonstrations(0))}
    if suite == "values":
        return found | {
            "the maze": (maze.ENV, 200, maze.trips(0)),
            "HalfCheetah, medium-replay": (cheetah.ENV, 10, cheetah.datasets(0)["medium-replay"]),
        }
    found["two modes, % in each of 75 and 25"] = None, 10_000, _two_modes()
    if demos is not None:
        options: Any = {"env": "Hopper-v5", "out_of_bounds": "clip", "endings": 1000}
        shown = jaxrl.data.load(demos / "expert_data_Hopper-v4.pkl", **options)
        found[f"Hopper, where the expert has {shown.returns.mean():,.0f}"] = "Hopper-v5", 20, shown
    return found


def _shares(policy: jaxrl.Policy, count: int) -> str:
    """How often it acts within a quarter of a unit of each mode."""
    act, seen = jaxrl.Actor(policy), np.random.default_rng(1).normal(size=(count, 2))
    sides = (np.ravel([act(np.float32(x)) for x in seen]) - _CENTRE) / _UNIT
    return " and ".join(f"{100 * np.mean(np.abs(sides - x) < 0.25):.0f}" for x in (1, -1))


def measure(suite: str, job: tuple[str, Task, int]) -> str:
    """The score of one learner's last policy."""
    name, (env, count, data), seed = job
    algorithm, config, steps = LEARNERS[suite][name]
    if suite == "values" and env != cheetah.ENV:  # With two-dimensional actions, less will do.
        steps = steps and 2 * steps // 5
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
