"""Seconds from a process's start to a score, with importing, compiling and evaluating included."""

import math
import pathlib

import numpy as np
import tyro

from bench.harness import machine, report
from bench.race import timing
from bench.race.tasks import ENTRIES, EQUAL, NEWER, TASKS, WARM
from bench.race.timing import Final


def print_table(finals: dict[tuple[str, str], Final]) -> None:
    rows = []
    for (env, library), own in finals.items():
        task, ours, ratio = TASKS[env], finals.get((env, "jaxrl")), ""
        if ours and own is not ours:
            least = min(own.median, task.limit) / ours.median
            ratio = f"{least:.2f}" if math.isfinite(own.median) else f"over {least:.1f}"
        median, *each = (
            f"{seconds:.1f}" if math.isfinite(seconds) else f"over {task.limit}"
            for seconds in (own.median, *(result.seconds for result in own.results))
        )
        title = f"{env} to {task.score:,}"
        rows.append([title, library, own.algorithm, median, ratio, ", ".join(each)])
    report.table(["race", "library", "algorithm", "seconds", "÷ jaxrl's", "each seed"], rows)


def plot(finals: dict[tuple[str, str], Final], path: pathlib.Path) -> None:
    """Every run's scores against its seconds."""
    import matplotlib.pyplot as plt

    envs = list(dict.fromkeys(env for env, _ in finals))
    canvas = plt.figure(figsize=(13, 3.2 * -(-len(envs) // 3)), layout="constrained")
    for place, env in enumerate(envs, 1):
        axes = canvas.add_subplot(-(-len(envs) // 3), 3, place)
        for color, library in enumerate(name for name in ENTRIES if name not in (NEWER, WARM)):
            own = finals.get((env, library), Final("", []))
            for seed, result in enumerate(own.results):
                seconds, _, scores = np.reshape(result.curve, (-1, 3)).T
                label = f"{library}, {own.algorithm}" if seed == 0 else None
                style = {"color": f"C{color}", "alpha": 0.7, "marker": "o", "markevery": [-1]}
                axes.plot(seconds, scores, label=label, **style)
        axes.axhline(TASKS[env].score, color="gray", linestyle=":")
        axes.set(title=env, xlabel="seconds since the process began", ylabel="return", xlim=0)
        axes.legend(fontsize="small")
    canvas.savefig(path, dpi=80)


def main(
    envs: tuple[str, ...] = tuple(TASKS),
    libraries: tuple[str, ...] = tuple(ENTRIES),
    cores: int = machine.CORES,
    figure: pathlib.Path | None = None,
) -> None:
    """Results are kept in build/race, so a stopped race goes on. Delete it to measure afresh.

    Args:
        envs: The envs to race in.
        libraries: Those that take part. "equal" is Stable-Baselines3 with jaxrl's settings.
        cores: How many runs go at once. Each has one core.
        figure: Where the plot of return against seconds goes, if anywhere.
    """
    libraries = tuple(EQUAL if name == "equal" else name for name in libraries)
    jobs = [(env, library) for env in envs for library in libraries if env in ENTRIES[library]]
    finals = timing.finals(jobs, cores)
    print_table(finals)
    if figure:
        plot(finals, figure)


if __name__ == "__main__":
    tyro.cli(main)
