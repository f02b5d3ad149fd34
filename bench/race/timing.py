"""Times one contestant, from outside its process."""

import json
import math
import os
import pathlib
import signal
import subprocess
import tempfile
import threading
import time
from typing import NamedTuple

import numpy as np

from bench.harness import machine
from bench.race.courses import COURSES, ENTRIES

RESULTS = pathlib.Path("build/race")
HEAT_SEED = 100


class Result(NamedTuple):
    """`curve` has the seconds, steps and score of each evaluation."""

    seconds: float  # Infinite for a run that never reached the score.
    curve: list[tuple[float, int, float]]


class Final(NamedTuple):
    algorithm: str
    results: list[Result]

    @property
    def median(self) -> float:
        return float(np.median([result.seconds for result in self.results]))


def final(job: tuple[str, str]) -> Final:
    """A library's runs in an env, with the algorithm that won a heat on a seed of its own."""
    env, library = job
    names = list(ENTRIES[library][env])
    chosen, fastest = names[0], math.inf
    for name in names if names[1:] else ():
        if (seconds := timed(library, name, env, HEAT_SEED, fastest).seconds) < fastest:
            chosen, fastest = name, seconds
    return Final(chosen, [timed(library, chosen, env, seed) for seed in range(COURSES[env].seeds)])


def timed(library: str, name: str, env: str, seed: int, limit: float = math.inf) -> Result:
    """Runs a contestant with an empty compile cache, unless its result is already in the folder."""
    course, file = COURSES[env], RESULTS / f"{env}-{library}-{name}-{seed}.json"
    if not file.exists():
        python = machine.PYTHONS["" if library == "jaxrl" else "peers"]
        command = [python, "-m", "bench.race.contestants", library, name, env, str(seed)]
        curve = _watched(command, course.score, min(limit, course.limit))
        RESULTS.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(curve))
    curve = json.loads(file.read_text())
    return Result(next((at for at, _, score in curve if score >= course.score), math.inf), curve)


def _watched(command: list[str], goal: float, limit: float) -> list[tuple[float, int, float]]:
    curve, began = [], time.perf_counter()
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
            (timer := threading.Timer(limit, process.kill)).start()
            for _, steps, score in (x.split() for x in process.stdout if x.startswith("scored ")):
                curve.append((time.perf_counter() - began, int(steps), float(score)))
                if float(score) >= goal:
                    process.kill()
                    break
            timer.cancel()
    if process.returncode not in (0, -signal.SIGKILL):
        raise RuntimeError(f"{' '.join(command)} failed; its traceback is above")
    return curve
