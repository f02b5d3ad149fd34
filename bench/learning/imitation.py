"""DILO and ReCOIL beside BC, with and without the expert's episodes among the random ones."""

import functools
import pathlib
import sys
from typing import Any

import jax
import numpy as np
import tyro

import jaxrl
from bench.harness import machine, report, workers
from bench.learning import offline_data
from jaxrl.algorithms import bc, dilo, recoil
from jaxrl.data import Episodes

# The episodes that each final policy plays.
EPISODES = {"Hopper-v5": 10, "Pendulum-v1": 200}
DATASETS = ("with expert episodes", "random alone")
_ORIGINAL = {"weighting": "absolute", "max_weight": 100, "normalize_observations": False}
_PAPER = {"inverse_temperature": 0.06, "actor_learning_rate": 1e-4, "terminals": False}
_RELEASED = {"inverse_temperature": 3, "actor_learning_rate": 3e-4, "value_temperature": 5}
# Each one's algorithm, updates, and changes to the defaults. Changed ones get the first seed alone.
METHODS: dict[str, tuple[Any, int, dict[str, Any]]] = {
    "BC on all the data": (bc, 20_000, {}),
    "BC on the demonstrations": (bc, 20_000, {}),
    "DILO": (dilo, 50_000, {}),
    "DILO, `terminals=False`": (dilo, 50_000, {"terminals": False}),
    "DILO, the paper's settings": (dilo, 50_000, _ORIGINAL | _PAPER),
    "ReCOIL": (recoil, 100_000, {}),
    "ReCOIL, the released code's, τ 5": (recoil, 250_000, _ORIGINAL | _RELEASED),
}


def _learn(name: str, offline: Episodes, shown: Episodes, seed: int) -> jaxrl.Policy:
    algorithm, steps, changes = METHODS[name]
    data: Any = {"offline": offline, "expert": shown}
    if algorithm is dilo:
        data["expert"] = Episodes.from_arrays(observation=shown.observation, lengths=shown.lengths)
    elif algorithm is bc:
        data = jaxrl.data.mix(offline, expert=shown) if "all" in name else shown
    decay = {"decay_updates" if algorithm is bc else "actor_decay_updates": steps}
    config = algorithm.Config(hidden=(64, 64), batch_size=256, **decay, **changes)
    run = jaxrl.train(algorithm, data=data, config=config, steps=steps, seed=seed, progress=False)
    return run.policy()


def measure(policies: pathlib.Path, first_seed: int, job: tuple[str, int]) -> dict[Any, float]:
    """Mean returns, by method and dataset. A seed has its own data, training and evaluation."""
    env, seed = job
    parts = offline_data.for_imitation(policies, env, seed)
    random, shown = parts["random"], parts["demonstrations"]

    def score(policy: jaxrl.Policy) -> float:
        key = jax.random.key(1000 + seed)
        return float(np.mean(jaxrl.evaluate(env, policy, episodes=EPISODES[env], key=key).returns))

    scores: dict[Any, float] = {
        "random": score(jaxrl.random_policy(random.spec)),
        "expert": score(offline_data.expert_policy(policies, env)),
    }
    mixed = jaxrl.data.mix(random, expert=parts["good"])
    for name, (_, _, changes) in METHODS.items():
        if changes and seed != first_seed:
            continue
        if changes == {"terminals": False} and not random.terminated.any():
            continue
        for dataset, offline in zip(DATASETS, (mixed, random), strict=True):
            if offline is mixed or "weighting" not in changes:
                scores[name, dataset] = score(_learn(name, offline, shown, seed))
                print(env, seed, name, dataset, round(scores[name, dataset]), file=sys.stderr)
    return scores


def print_table(env: str, results: list[dict[Any, float]]) -> None:
    def cell(key: tuple[str, str]) -> str:
        if not (own := [r for r in results if key in r]):
            return "not run"
        scores = [100 * (r[key] - r["random"]) / (r["expert"] - r["random"]) for r in own]
        each = "; ".join(str(round(score)) for score in scores)
        return f"{np.mean(scores):.1f}" + f" ({each})" * (len(own) > 1)

    low, high = (np.mean([r[name] for r in results]) for name in ("random", "expert"))
    rows = [
        [name, f"{steps:,}", *(cell((name, dataset)) for dataset in DATASETS)]
        for name, (_, steps, _) in METHODS.items()
        if (name, DATASETS[0]) in results[0]
    ]
    report.table([f"{env}: 0 is {low:,.0f}, and 100 is {high:,.0f}", "updates", *DATASETS], rows)


def main(
    policies: pathlib.Path,
    envs: tuple[str, ...] = tuple(EPISODES),
    seed: int = 0,
    seeds: int = 3,
    cores: int = machine.CORES,
) -> None:
    """Collects data, trains on it, and scores the final policies on fresh episodes.

    Args:
        policies: A folder with hopper_cs285.npz and pendulum_sac.npz.
        envs: The envs' ids.
        seed: The first seed. Tune on seeds from 100 upwards, and report those from 0.
        seeds: How many seeds.
        cores: How many seeds train at once, each on a core of its own.
    """
    jobs = [(env, seed + i) for env in envs for i in range(seeds)]
    done = workers.each(functools.partial(measure, policies, seed), jobs, cores)
    for env in envs:
        print_table(env, [result for job, result in zip(jobs, done, strict=True) if job[0] == env])


if __name__ == "__main__":
    tyro.cli(main)
