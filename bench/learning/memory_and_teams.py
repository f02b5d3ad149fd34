"""Scores with and without memory, and of each way to train a team. Each run has one core."""

import hashlib
import json
import pathlib
import time
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import tyro

import jaxrl
from bench.harness import machine, report, workers
from bench.learning.grids import memory_grid
from jaxrl.algorithms import BUILT_IN, Tuned, ppo, tuned

RESULTS = pathlib.Path("build/memory-and-teams")
_POLE, _CUE, _GRID = "jaxrl/CartPoleNoVelocity-v0", "jaxrl/Cue-v0", "MiniGrid-MemoryS7-v0"
_SPREAD, _OFFLOADING = "simple_spread_v4", "jaxrl/CongestedOffloading-v0"


class Task(NamedTuple):
    """A row of a table: the tuned settings of an algorithm and an env, with some changes."""

    env: str
    algorithm: str
    label: str
    changes: dict[str, Any]
    episodes: int = 200
    seeds: int = 5


_WITHOUT = {"memory": None, "sequence_steps": None}
_METHODS: list[tuple[str, str, dict[str, Any]]] = [
    ("ppo", "IPPO", {}),
    ("ppo", "MAPPO", {"global_critic": True}),
    ("pqn", "VDN", {}),
    ("dqn", "VDN", {}),
]
TASKS = {
    "memory": [
        Task(env, algorithm, label, changes)
        for env, algorithms in [(_POLE, "ppo pqn"), (_CUE, "ppo pqn"), (_GRID, "ppo")]
        for algorithm in algorithms.split()
        for label, changes in [("GRU", {}), ("none", _WITHOUT)]
    ],
    "teams": [
        *(Task(_SPREAD, *method) for method in _METHODS),
        *(Task(_OFFLOADING, *method, seeds=3) for method in _METHODS),
    ],
}
_GRID_SETTINGS = Tuned(
    ppo.Config(
        **{"memory": "gru", "hidden": (64,), "rollout_steps": 64, "sequence_steps": 16},
        **{"epochs": 4, "minibatches": 8, "discount": 0.995, "entropy_weight": 0.07},
        **{"learning_rate": 2e-3, "decay_updates": 781, "decay_to": 0.3},
    ),
    800_000,
    {"num_envs": 16},
)


def settings(task: Task) -> Tuned:
    """Offloading takes simple_spread's settings as they are."""
    if task.env == _GRID:
        return _GRID_SETTINGS
    return tuned(BUILT_IN[task.algorithm], _SPREAD if task.env == _OFFLOADING else task.env)


def env_of(name: str) -> Any:
    if name == _SPREAD:
        from mpe2 import simple_spread_v4

        return simple_spread_v4.parallel_env
    return memory_grid if name == _GRID else name


def measure(job: tuple[Task, int]) -> dict[str, float]:
    """Trains and scores one seed, unless the folder has the result for these settings."""
    task, seed = job
    preset, env = settings(task), env_of(task.env)
    options = {
        "config": preset.config.replace(**task.changes),
        "steps": preset.steps,
        **preset.loop,
    }
    digest = hashlib.sha256(repr((task.env, task.episodes, options)).encode()).hexdigest()[:12]
    file = RESULTS / f"{task.algorithm}-{digest}-{seed}.json"
    if not file.exists():
        began, algorithm = time.process_time(), BUILT_IN[task.algorithm]
        run = jaxrl.train(
            algorithm,
            env=env,
            seed=seed,
            tuned=False,
            adapt=False,
            eval_episodes=0,
            progress=False,
            **options,
        )
        seconds, key = time.process_time() - began, jax.random.key(seed)
        played = jaxrl.evaluate(env, run.policy(), episodes=task.episodes, key=key, num_envs=20)
        RESULTS.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"seconds": seconds, "return": float(played.returns.mean())}))
    return json.loads(file.read_text())


def row(task: Task, results: list[dict[str, float]]) -> list[str]:
    returns, seconds = ([result[name] for result in results] for name in ("return", "seconds"))
    digits = {_POLE: 0, _SPREAD: 1, _OFFLOADING: 0}.get(task.env, 2)
    scores = f"{np.mean(returns):,.{digits}f}", "; ".join(f"{x:,.{digits}f}" for x in returns)
    steps = f"{settings(task).steps:,}"
    return [task.env, task.algorithm, task.label, steps, *scores, f"{np.mean(seconds):.0f}"]


def main(
    part: Literal["memory", "teams"], /, only: tuple[str, ...] = (), cores: int = machine.CORES
) -> None:
    """Results are kept in build/memory-and-teams, so a stopped suite goes on.

    Args:
        part: Which table.
        only: Some envs; by default all.
        cores: How many runs train at once.
    """
    tasks = [task for task in TASKS[part] if not only or task.env in only]
    jobs = [(task, seed) for task in tasks for seed in range(task.seeds)]
    done = iter(workers.each(measure, jobs, cores))
    kind = "memory" if part == "memory" else "method"
    report.table(
        ["env", "algorithm", kind, "steps", "mean", "each seed", "seconds"],
        [row(task, [next(done) for _ in range(task.seeds)]) for task in tasks],
    )


if __name__ == "__main__":
    tyro.cli(main)
