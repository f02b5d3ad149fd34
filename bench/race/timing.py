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

from bench.harness import machine, workers
from bench.race.tasks import ENTRIES, EQUAL, NEWER, SETTINGS, TASKS, WARM
from bench.race.translation import in_zoo_terms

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


def finals(entrants: list[tuple[str, str]], cores: int) -> dict[tuple[str, str], Final]:
    """The runs of each pair of an env and a library, with the algorithm that won its heat.

    Libraries take turns seed by seed, so that a slow spell of the machine falls on all of them.
    """
    chosen = dict(zip(entrants, workers.each(_heat, entrants, cores), strict=True))
    runs = [
        (library, name, env, seed)
        for env, task in TASKS.items()
        for seed in range(task.seeds)
        for (own, library), name in chosen.items()
        if own == env
    ]
    found = {entrant: Final(name, []) for entrant, name in chosen.items()}
    for (library, _, env, _), result in zip(runs, workers.each(_run, runs, cores), strict=True):
        if result:
            found[env, library].results.append(result)
    return found


def _heat(entrant: tuple[str, str]) -> str:
    """The library's algorithm that is fastest on a seed of the heats' own."""
    env, library = entrant
    names = list(ENTRIES[library][env])
    chosen, fastest = names[0], math.inf
    for name in names if names[1:] else ():
        if (seconds := timed(library, name, env, HEAT_SEED, fastest).seconds) < fastest:
            chosen, fastest = name, seconds
    return chosen


def _run(run: tuple[str, str, str, int]) -> Result | None:
    """Nothing, if most seeds have already missed the limit, which settles the median."""
    library, name, env, seed = run
    finished = [own for own in range(seed) if _file(library, name, env, own).exists()]
    missed = sum(math.isinf(timed(library, name, env, own).seconds) for own in finished)
    return None if missed > TASKS[env].seeds // 2 else timed(library, name, env, seed)


def _file(library: str, name: str, env: str, seed: int) -> pathlib.Path:
    return RESULTS / f"{env}-{library}-{name}-{seed}.json"


def timed(library: str, name: str, env: str, seed: int, limit: float = math.inf) -> Result:
    """Runs a contestant, unless its result is already in the folder.

    Its compile cache is empty, or for `WARM` filled by another seed.
    """
    task, file = TASKS[env], _file(library, name, env, seed)
    if not file.exists():
        python = machine.PYTHONS[{"jaxrl": "", WARM: "", NEWER: "newer"}.get(library, "peers")]
        command = [python, "-m", "bench.race.contestants", library, name, env]
        with tempfile.TemporaryDirectory() as cache:
            variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
            if library == EQUAL:  # Importing jaxrl for them would count against the peer.
                variables[SETTINGS] = json.dumps(in_zoo_terms(name, env))
            if library == WARM:
                variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
                _watched([*command, str(HEAT_SEED)], variables, task.score, task.limit)
            curve = _watched([*command, str(seed)], variables, task.score, min(limit, task.limit))
        RESULTS.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(curve))
    curve = json.loads(file.read_text())
    return Result(next((at for at, _, score in curve if score >= task.score), math.inf), curve)


def _watched(
    command: list[str], variables: dict[str, str], goal: float, limit: float
) -> list[tuple[float, int, float]]:
    curve, began = [], time.perf_counter()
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
