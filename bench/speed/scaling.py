"""What `train` gains from several cores, and what a long run costs."""

import tempfile
import time
from typing import Literal
from unittest import mock

import tyro

import jaxrl
from bench.harness import machine, report, workers
from bench.harness.race import race
from bench.speed.dqn import entry
from bench.speed.workloads.dqn import jaxrl_config
from jaxrl.algorithms import dqn
from jaxrl.experiment.engine.saver import Saver

Part = Literal["seeds", "checkpoints", "memory"]
_QUIET = {"env": "CartPole-v1", "tuned": False, "adapt": False, "progress": False}


def many_seeds(rounds: int, cores: int, seeds: int = 16) -> None:
    sizes = {"width": 64, "batch_size": 64, "buffer_size": 100_000, "seeds": seeds}
    ours, small = {"steps": 4000, **sizes}, sizes | {"buffer_size": 1000}
    for devices in sorted({1, cores}):
        entries = {
            "jaxrl": entry("jaxrl_seeds", devices=devices, **ours),
            "rejax under vmap, 1k buffer": entry("rejax", steps=1000, devices=devices, **small),
            "rejax under vmap": entry("rejax", steps=100, devices=devices, **sizes),
        }
        if devices == 1:
            entries["jaxrl, one after another"] = entry("jaxrl_seeds", one_by_one=True, **ours)
        title = f"{seeds} seeds of DQN on {devices} device{'s' * (devices > 1)}, per seed"
        report.compare(title, race(entries, rounds))


def _checkpoint_cost(job: tuple[int, int]) -> list[str]:
    """Trains until two checkpoints have come at the default interval, and reports the second."""
    (seeds, buffer_size), marks, save = job, [], Saver.save

    def timed(*arguments: object) -> bool:
        marks.append(time.perf_counter())
        saved = save(*arguments)
        marks.append(time.perf_counter())
        return saved

    options = {"config": jaxrl_config(buffer_size=buffer_size), "seeds": seeds, **_QUIET}
    with tempfile.TemporaryDirectory() as out, mock.patch.object(Saver, "save", timed):
        stop = [lambda run: len(marks) >= 4]
        run = jaxrl.train(dqn, steps=10**9, eval_every=2000, out=out, callbacks=stop, **options)
        size = sum(file.stat().st_size for file in run.out.glob("checkpoints/*/*"))
    interval, spent = marks[2] - marks[1], marks[3] - marks[2]
    figures = (
        f"{size / 1e6:,.0f}",
        f"{spent:.2f}",
        f"{interval:.0f}",
        f"{100 * spent / interval:.2f}",
    )
    return [f"{seeds} × {buffer_size:,} rows", *figures]


def _peak_memory(steps: int) -> list[str]:
    with tempfile.TemporaryDirectory() as out:
        intervals = {"eval_every": 2500, "checkpoint_every": 10_000}
        run = jaxrl.train(dqn, config=jaxrl_config(), steps=steps, out=out, **intervals, **_QUIET)
    return [f"{steps:,}", str(len(run.history)), f"{machine.peak_memory() / 1e6:,.0f}"]


def main(
    rounds: int = 3,
    cores: int = machine.CORES,
    parts: tuple[Part, ...] = ("seeds", "checkpoints", "memory"),
) -> None:
    """Prints medians over the rounds, with the quartiles. Run nothing else meanwhile.

    Args:
        rounds: How many turns each contestant gets.
        cores: How many cores the seeds are spread over.
        parts: The measurements to make.
    """
    if "seeds" in parts:
        many_seeds(rounds, cores)
    if "checkpoints" in parts:
        rows = workers.each(_checkpoint_cost, [(1, 100_000), (16, 1_000_000)], cores)
        report.table(["seeds and replay", "MB", "seconds", "interval", "% added"], rows)
    if "memory" in parts:
        rows = [workers.each(_peak_memory, [steps], 1)[0] for steps in (100_000, 1_000_000)]
        report.table(["steps", "rows of history", "peak memory, MB"], rows)


if __name__ == "__main__":
    tyro.cli(main)
