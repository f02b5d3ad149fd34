"""Policies from ReAgent's two logs alone, with their estimates beside their true returns."""

import functools
import pathlib
import warnings
from typing import Any

import jax
import numpy as np
import tyro

import jaxrl
from bench.harness import machine, report, workers
from jaxrl.algorithms import bc, logged_dqn, sac
from jaxrl.ope.catalogue import ESTIMATORS, PER_EPISODE

# Both logs stop at this step, so the envs do too.
_LIMIT = 200
_FILES = {
    "CartPole-v1": "reagent_cartpole_discrete.json.bz2",
    "Pendulum-v1": "reagent_pendulum.json.bz2",
}
_PLAIN = logged_dqn.Config(learn_models=False)
# The first of each env has its value estimated.
METHODS: dict[str, dict[str, tuple[Any, Any]]] = {
    "CartPole-v1": {
        "`logged_dqn`": (logged_dqn, _PLAIN),
        "with `n_step=3`": (logged_dqn, _PLAIN.replace(n_step=3)),
        "with `sarsa=True`": (logged_dqn, _PLAIN.replace(sarsa=True)),
        "with `conservatism=0`": (logged_dqn, _PLAIN.replace(conservatism=0)),
        "that, with `bcq_threshold=0.1`": (
            logged_dqn,
            _PLAIN.replace(conservatism=0, bcq_threshold=0.1),
        ),
        "`bc`": (bc, bc.Config(hidden=(64, 64))),
    },
    "Pendulum-v1": {
        "`sac`": (sac, sac.Config(hidden=(64, 64), learning_rate=1e-3)),
        "`bc`": (bc, bc.Config(hidden=(64, 64))),
    },
}


def measure(logs: pathlib.Path, epochs: int, job: tuple[str, int]) -> dict[str, str]:
    """One seed's column. It has its own split, and its final policy is the one that counts."""
    (id, seed), column = job, {}
    env = jaxrl.envs.make(id, max_episode_steps=_LIMIT)
    data = jaxrl.data.load(logs / _FILES[id], env=env, endings=_LIMIT, out_of_bounds="clip")
    learned, held_out = data.split(0.7, seed=seed)
    policies = []
    for name, (algorithm, config) in METHODS[id].items():
        budget = {"epochs": epochs, "eval_every": epochs}
        run = jaxrl.train(
            algorithm, data=learned, config=config, seed=seed, progress=False, **budget
        )
        policies.append(run.policy())
        played = jaxrl.evaluate(env, policies[-1], episodes=200, key=jax.random.key(1000 + seed))
        column[f"true return: {name}"] = f"{np.mean(played.returns):.0f}"

    with warnings.catch_warnings(action="ignore", category=jaxrl.ope.SupportWarning):
        found = jaxrl.ope.evaluate(policies[0], held_out, seed=seed)
    for name, own in found.items():
        if ESTIMATORS[name].unit == PER_EPISODE:
            interval = "" if np.isnan(own.low) else f" ({own.low:.0f} to {own.high:.0f})"
            column[f"`{name}`"] = f"{own.value:.0f}{interval}"
    column["the held-out episodes' own mean"] = f"{held_out.returns.mean():.0f}"
    column["warnings"] = str(len(found.warnings))
    return column


def main(
    logs: pathlib.Path, seed: int = 0, seeds: int = 5, epochs: int = 500, cores: int = machine.CORES
) -> None:
    """Trains on 70% of the episodes, and estimates the policy's value from the rest.

    Args:
        logs: A folder with ReAgent's CartPole and Pendulum logs.
        seed: The first seed. Tune on seeds from 100 upwards, and report those from 0.
        seeds: How many seeds.
        epochs: The length of each training.
        cores: How many seeds train at once.
    """
    numbers = range(seed, seed + seeds)
    for id in METHODS:
        jobs = [(id, number) for number in numbers]
        columns = workers.each(functools.partial(measure, logs, epochs), jobs, cores)
        rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
        report.table([id, *(f"seed {number}" for number in numbers)], rows)


if __name__ == "__main__":
    tyro.cli(main)
