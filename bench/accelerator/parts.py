"""The parts of the accelerator's report. Each runs in a process of its own, and prints its text."""

import sys
from typing import Any

import numpy as np

from bench.accelerator import parity
from bench.accelerator.workloads import ROLLOUT_STEPS
from bench.harness import machine, report
from bench.harness.race import Entry, on_cpu, race

RESUMED = {"dqn": "CartPole-v1", "ppo": "CartPole-v1", "sac": "Pendulum-v1", "td3": "Pendulum-v1"}
RESUMED |= {"iql": "Pendulum-v1"}
RACES = ("dqn", "ppo", "sac", "transformer")


def resume(name: str, small: bool) -> None:
    """Fails unless a saved and resumed run equals a whole one bit for bit. IQL is offline."""
    import jaxrl

    algorithm, env, data = getattr(jaxrl.algorithms, name), jaxrl.envs.make(RESUMED[name]), None
    config = algorithm.Config(**{"hidden": (8,)} if small else {})
    if name == "iql":
        data = jaxrl.collect(env, jaxrl.random_policy(env), episodes=4)
    jaxrl.testing.check_algorithm(algorithm, env=env, config=config, data=data, checks=["resume"])


def races(name: str, small: bool) -> None:
    """The first row is one seed in float32. Steps are summed over seeds and envs."""
    seeds, envs = ((4,), (64,)) if small else ((64, 1024), (256, 4096))

    def loop(turns: int, **sizes: Any) -> Entry:
        return Entry(
            "bench.accelerator.workloads:jaxrl_loop", {"name": name, "turns": turns} | sizes
        )

    if name == "transformer":
        title, steps = "Decision Transformer's updates", 1 if small else 32
        ours, theirs = (
            f"bench.speed.workloads.transformer:{x}_updates" for x in ("jaxrl", "torch")
        )
        entries = {
            "jaxrl": Entry(ours, {"steps": steps}),
            "jaxrl, bfloat16": Entry(ours, {"steps": steps, "dtype": "bfloat16"}),
            "PyTorch": Entry(theirs, {"steps": steps, "threads": machine.CORES}),
        }
        if not small:
            compiled = entries["PyTorch"].arguments | {"compiled": True}
            entries["torch.compile"] = Entry(theirs, compiled)
            entries["torch.compile, bfloat16"] = Entry(theirs, compiled | {"bfloat16": True})
    else:
        turns = {"dqn": 1024, "ppo": 2 * ROLLOUT_STEPS, "sac": 16 if small else 128}[name]
        title, own = name.upper(), {"envs": 8} if name == "ppo" else {}
        entries = {"jaxrl": loop(turns, **own)}
        entries |= on_cpu("jaxrl", entries["jaxrl"])
        entries |= {f"jaxrl, {n:,} seeds": loop(turns, seeds=n, **own) for n in seeds}
        if name == "ppo":
            title = "PPO, in 8 envs unless said"
            entries |= {f"jaxrl, {n:,} envs": loop(turns, envs=n) for n in envs}
        if name == "sac":
            half = loop(turns, seeds=seeds[0], compute_dtype="bfloat16")
            entries[f"jaxrl, {seeds[0]} seeds, bfloat16"] = half
        if name == "dqn":
            updates = Entry("bench.accelerator.workloads:torch_dqn_updates", {"turns": 256})
            entries["PyTorch, its updates alone"] = updates
    times = race(entries, rounds=3, together=True)
    report.table(
        [title, "steps per second", "÷ the first row's", "first round, s"],
        [
            [
                label,
                report.spread(np.divide(1e6, own), digits=int(name == "transformer")),
                report.spread(np.divide(times["jaxrl"], own), 2),
                f"{own.first_round:.0f}",
            ]
            for label, own in times.items()
        ],
    )


if __name__ == "__main__":
    part = {"parity": parity.run, "resume": resume, "races": races}[sys.argv[1]]
    part(sys.argv[2], "--small" in sys.argv)
