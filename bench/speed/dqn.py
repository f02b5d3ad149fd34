"""DQN's speed: against other libraries, against the buffer's size, and through `train`."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import jax
import tyro

import jaxrl
from bench.harness import machine, report
from bench.harness.race import Entry, race, threaded
from bench.harness.report import compare
from bench.speed.workloads.dqn import jaxrl_config
from jaxrl.algorithms import dqn

Part = Literal["peers", "host", "capacity", "train", "compile"]


def entry(workload: str, **arguments: object) -> Entry:
    environment = "" if workload.startswith("jaxrl") else "peers"
    return Entry(f"bench.speed.workloads.dqn:{workload}", arguments, environment)


def against_peers(rounds: int) -> None:
    for width, batch_size, steps in [(64, 64, 10_000), (256, 128, 1_500)]:
        sizes = {"width": width, "batch_size": batch_size, "buffer_size": 100_000}
        small_buffer = sizes | {"buffer_size": 1000}
        ours, newer = entry("jaxrl_loop", steps=steps, **sizes), machine.version("jax", "newer")
        entries = {
            "jaxrl": ours,
            f"jaxrl on JAX {newer}": replace(ours, environment="newer"),
            "rejax, 1k buffer": entry("rejax", steps=steps, **small_buffer),
            "rejax": entry("rejax", steps=1000, **sizes),
            **threaded("Stable-Baselines3", entry("sb3", steps=400, **sizes)),
            "sbx": entry("sbx", steps=400, **sizes),
        }
        compare(f"DQN, {width}-{width}, batch {batch_size}", race(entries, rounds))


def on_the_host(rounds: int) -> None:
    sizes = {"width": 64, "batch_size": 64, "buffer_size": 100_000}
    entries = {
        "jaxrl": entry("jaxrl_host", steps=10_000, **sizes),
        "jaxrl, synchronous dispatch": entry("jaxrl_host", steps=10_000, inline=True, **sizes),
        **threaded("Stable-Baselines3", entry("sb3", steps=1000, **sizes)),
        "sbx": entry("sbx", steps=500, **sizes),
    }
    compare("DQN in gymnasium's CartPole-v1", race(entries, rounds))
    entries = {
        "in one call of `train`": entry("jaxrl_host_seeds", steps=1500, seeds=8),
        "one after another": entry("jaxrl_host_seeds", steps=1500, seeds=8, one_by_one=True),
    }
    compare("8 seeds of it on one device, per seed", race(entries, 3))


def against_capacity(rounds: int) -> None:
    for title, seeds in [("one seed", None), ("4 seeds under vmap, per seed", 4)]:
        entries = {
            name: entry(
                "jaxrl_loop", steps=20_000 // (seeds or 1), seeds=seeds, full=True, buffer_size=size
            )
            for name, size in [("1k rows", 1000), ("1M rows", 1_000_000)]
        }
        compare(title, race(entries, rounds))


def through_train(rounds: int, steps: int = 50_000) -> None:
    """Whole calls, from the seed to the last step, after one call each to compile."""
    config, loop = jaxrl_config(), jaxrl.loops.Online(dqn, "CartPole-v1")

    def bare() -> float:
        state = dqn.init(jax.random.key(0), loop.env.spec, config)
        jax.block_until_ready(loop.run(loop.init(jax.random.key(1), state), steps))
        return 0

    def train(save: bool) -> float:
        with tempfile.TemporaryDirectory() as out:
            run = jaxrl.train(
                dqn,
                env=loop.env,
                config=config,
                steps=steps,
                out=out if save else None,
                tuned=False,
                adapt=False,
                quick_start=False,
            )
        return sum(row["time/evaluation"] for row in run.history)

    # Each returns the seconds that it spent on evaluation.
    calls: dict[str, Callable[[], float]] = {
        "the bare loop": bare,
        "train": lambda: train(save=False),
        "train with out=": lambda: train(save=True),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            evaluating = call()
            times[name].append((time.perf_counter() - start - evaluating) / steps * 1e6)
    compare(f"{steps:,} steps", {name: t[1:] for name, t in times.items()})


def first_call() -> None:
    """Prints the seconds that a fresh process takes to set the loop up, and then to run it once."""
    loop, start = jaxrl.loops.Online(dqn, "CartPole-v1"), time.perf_counter()
    state = dqn.init(jax.random.key(0), loop.env.spec, jaxrl_config())
    carry = jax.block_until_ready(loop.init(jax.random.key(1), state))
    ready = time.perf_counter()
    jax.block_until_ready(loop.run(carry, 1))
    print(ready - start, time.perf_counter() - ready)


def compile_time() -> None:
    command = [sys.executable, "-c", "from bench.speed.dqn import first_call; first_call()"]
    runs = [list(map(float, subprocess.check_output(command).split())) for _ in range(5)]
    names = ["`dqn.init` and `loop.init`", "`loop.run`", "together"]
    columns = [*zip(*runs, strict=True), [sum(run) for run in runs]]
    report.table(
        ["first call", "seconds"],
        [[name, f"{statistics.median(c):.1f}"] for name, c in zip(names, columns, strict=True)],
    )


def main(
    rounds: int = 5,
    parts: tuple[Part, ...] = ("peers", "host", "capacity", "train", "compile"),
) -> None:
    """Prints medians over the rounds, with the quartiles. Run nothing else meanwhile.

    Args:
        rounds: How many turns each contestant gets.
        parts: The comparisons to make.
    """
    if "peers" in parts:
        against_peers(rounds)
    if "host" in parts:
        on_the_host(rounds)
    if "capacity" in parts:
        against_capacity(rounds)
    if "train" in parts:
        through_train(rounds)
    if "compile" in parts:
        compile_time()


if __name__ == "__main__":
    tyro.cli(main)
