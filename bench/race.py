"""Times workloads side by side, each in a process of its own and so in any environment.

A workload is a function that sets itself up and returns `(advance, steps)`, where `advance()` does
that many steps and returns when they are done. The processes take turns, so that only one runs at
a time and a noisy machine slows all alike.
"""

import contextlib
import dataclasses
import importlib
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

Workload = tuple[Callable[[], Any], int]


@dataclasses.dataclass
class Entry:
    workload: str  # As "module:function".
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    python: str = sys.executable


def race(entries: dict[str, Entry], rounds: int) -> dict[str, list[float]]:
    """Returns each entry's microseconds per step in each round, after one round to compile."""
    with contextlib.ExitStack() as stack:
        workers = {}
        for name, entry in entries.items():
            command = [entry.python, "-m", __name__, entry.workload, json.dumps(entry.arguments)]
            workers[name] = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            _turn(name, workers[name])
        times: dict[str, list[float]] = {name: [] for name in entries}
        for _ in range(rounds):
            for name, worker in workers.items():
                times[name].append(_turn(name, worker))
        return times


def whole_train(algorithm: Any, config: Any, id: str, steps: int, idle: int) -> Workload:
    """Calls of `jaxrl.train` on gymnasium's env, with all their setting up.

    Each first takes `idle` steps with no update. Their time counts, and they do not.
    """
    import gymnasium

    import jaxrl

    settings = {"config": config, "steps": idle + steps, "eval_episodes": 0, "progress": False}
    return lambda: jaxrl.train(algorithm, env=lambda: gymnasium.make(id), **settings), steps


def _turn(name: str, worker: Any) -> float:
    print(file=worker.stdin, flush=True)
    answer = worker.stdout.readline()
    if not answer:
        raise RuntimeError(f"{name} failed; its traceback is above")
    return float(answer)


def _serve(workload: str, arguments: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    module, function = workload.split(":")
    advance, steps = getattr(importlib.import_module(module), function)(**json.loads(arguments))
    for _ in sys.stdin:
        start = time.perf_counter()
        advance()
        print((time.perf_counter() - start) / steps * 1e6, file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
