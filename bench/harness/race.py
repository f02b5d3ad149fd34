"""Times workloads side by side, each in a process of its own and so in any environment.

A workload is a function that sets itself up and returns `(advance, steps)`, where `advance()` does
that many steps and returns when they are done. The processes take turns, so that only one runs at
a time and a noisy machine slows all alike.
"""

import concurrent.futures
import contextlib
import dataclasses
import importlib
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from bench.harness import machine

Workload = tuple[Callable[[], Any], int]
# For a call of `train` whose steps are timed once it is compiled.
COMPILED = {"tuned": False, "adapt": False, "quick_start": False, "progress": False}
_UNFINISHED: list[Callable[[], None]] = []  # What ends each call that waits for another round.


@dataclasses.dataclass
class Entry:
    workload: str  # As "module:function".
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    environment: str = ""  # A key of `machine.PYTHONS`.
    variables: dict[str, str] = dataclasses.field(default_factory=dict)


class Times(list[float]):
    """Microseconds per step in each round but the first, whose seconds include all compiling."""

    first_round: float


def threaded(name: str, entry: Entry) -> dict[str, Entry]:
    """A PyTorch workload on one thread, and on all cores."""
    return {
        f"{name}, {count} thread{'s' * (count > 1)}": dataclasses.replace(
            entry, arguments=entry.arguments | {"threads": count}
        )
        for count in sorted({1, machine.CORES})
    }


def on_cpu(name: str, entry: Entry) -> dict[str, Entry]:
    """Where there is an accelerator, the workload without it, which may suit a small model."""
    hidden = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    entries = {f"{name}, on the CPU": dataclasses.replace(entry, variables=hidden)}
    return entries if machine.accelerator() else {}


def race(entries: dict[str, Entry], rounds: int, together: bool = False) -> dict[str, Times]:
    """Returns each entry's times. With `together`, the untimed first rounds run all at once."""
    with contextlib.ExitStack() as stack:
        workers, times = {}, {name: Times() for name in entries}

        def begin(name: str) -> None:
            entry = entries[name]
            python = machine.PYTHONS[entry.environment]
            command = [python, "-m", __name__, entry.workload, json.dumps(entry.arguments)]
            # The workers share one GPU, so none may take most of its memory at its start.
            variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, **entry.variables}
            pipe = subprocess.PIPE
            workers[name] = stack.enter_context(
                subprocess.Popen(command, stdin=pipe, stdout=pipe, env=variables, text=True)
            )
            began = time.perf_counter()
            _turn(name, workers[name])
            times[name].first_round = time.perf_counter() - began

        with concurrent.futures.ThreadPoolExecutor(machine.CORES if together else 1) as pool:
            list(pool.map(begin, entries))
        for _ in range(rounds):
            for name in entries:
                times[name].append(_turn(name, workers[name]))
        return times


def subprocesses(name: str, entry: Entry) -> dict[str, Entry]:
    """Stable-Baselines3 on several envs: as `threaded`, and again with its `SubprocVecEnv`."""
    apart = dataclasses.replace(entry, arguments=entry.arguments | {"are_apart": True})
    return threaded(name, entry) | threaded(f"{name}, SubprocVecEnv", apart)


def sb3_envs(make: Callable[[], Any], count: int, are_apart: bool) -> Any:
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    return (SubprocVecEnv if are_apart else DummyVecEnv)([make] * count)


def in_rounds(algorithm: Any, steps: int, **options: Any) -> Workload:
    """One call of `jaxrl.train`, which waits after every so many steps for its next round.

    So it is set up once, in the first round, as a peer's model is.
    """
    import jaxrl

    asked, done = queue.SimpleQueue[bool](), queue.SimpleQueue[BaseException | None]()

    def wait(_: Any) -> bool:
        done.put(None)
        return not asked.get()

    def train() -> None:
        asked.get()
        try:
            budget = {"steps": 1000 * steps, "eval_every": steps, "eval_episodes": 0}
            jaxrl.train(algorithm, callbacks=[wait], **budget, **COMPILED, **options)
        except BaseException as error:
            done.put(error)

    def advance() -> None:
        asked.put(True)
        if error := done.get():
            raise error

    def finish() -> None:
        asked.put(False)
        thread.join()

    (thread := threading.Thread(target=train, daemon=True)).start()
    _UNFINISHED.append(finish)
    return advance, steps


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
        if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
            torch.cuda.synchronize()
        print((time.perf_counter() - start) / steps * 1e6, file=answers, flush=True)
    for finish in _UNFINISHED:
        finish()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
