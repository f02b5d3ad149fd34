"""What `train` gains from several cores and a compile cache, and what a long run costs."""

import subprocess
import sys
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
from jaxrl.experiment.engine.saving import Saver

Part = Literal["seeds", "cache", "checkpoints", "memory"]
_QUIET = {"env": "CartPole-v1", "progress": False}


def many_seeds(rounds: int, cores: int, seeds: int = 16) -> None:
    sizes = {"width": 64, "batch_size": 64, "buffer_size": 100_000, "seeds": seeds}
    ours, small = {"steps": 4000, **sizes}, sizes | {"buffer_size": 1000}
    entries = {
        "jaxrl": entry("jaxrl_seeds", devices=cores, **ours),
        "jaxrl on one device": entry("jaxrl_seeds", **ours),
        "jaxrl, one after another": entry("jaxrl_seeds", one_by_one=True, **ours),
        "rejax under vmap, 1k buffer": entry("rejax", steps=1000, **small),
        "rejax under vmap": entry("rejax", steps=100, **sizes),
    }
    report.compare(f"{seeds} seeds of DQN, per seed", race(entries, rounds))


def compile_cache(rounds: int) -> None:
    def seconds(cache: str) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as out:
            flags = f"--env CartPole-v1 --steps 2000 --out {out} --compile-cache {cache}"
            command, began = [sys.executable, "-m", "jaxrl", "train", "dqn"], time.perf_counter()
            subprocess.run([*command, *flags.split()], check=True, capture_output=True)
            whole, first = time.perf_counter() - began, jaxrl.load(out).history[0]
        return first["time/compile"] + first["time/evaluation"], whole

    pairs = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append((seconds(cache), seconds(cache)))
    rows = [
        [name, *(report.spread([pair[i][j] for pair in pairs], 1) for j in range(2))]
        for i, name in enumerate(["the first process", "the second"])
    ]
    report.table(["seconds", "setting up, tracing and compiling", "the whole command"], rows)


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
    parts: tuple[Part, ...] = ("seeds", "cache", "checkpoints", "memory"),
) -> None:
    """Prints medians over the rounds, with the quartiles. Run nothing else meanwhile.

    Args:
        rounds: How many turns each contestant gets.
        cores: How many cores the seeds are spread over.
        parts: The measurements to make.
    """
    if "seeds" in parts:
        many_seeds(rounds, cores)
    if "cache" in parts:
        compile_cache(rounds)
    if "checkpoints" in parts:
        rows = workers.each(_checkpoint_cost, [(1, 100_000), (16, 1_000_000)], cores)
        report.table(["seeds and replay", "MB", "seconds", "interval", "% added"], rows)
    if "memory" in parts:
        rows = [workers.each(_peak_memory, [steps], 1)[0] for steps in (100_000, 1_000_000)]
        report.table(["steps", "rows of history", "peak memory, MB"], rows)


if __name__ == "__main__":
    tyro.cli(main)
