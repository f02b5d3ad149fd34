"""Long jobs in processes of their own, one to a core."""

import concurrent.futures
import multiprocessing
import os
from collections.abc import Callable, Iterable
from typing import Any


def each(function: Callable[[Any], Any], jobs: Iterable[Any], cores: int) -> list[Any]:
    """The function's result for each job, in order."""
    context = multiprocessing.get_context("spawn")
    free = context.Queue()
    for core in range(cores):
        free.put(core)
    with concurrent.futures.ProcessPoolExecutor(cores, context, _pin, (free,)) as pool:
        return list(pool.map(function, jobs))


def _pin(free: Any) -> None:
    """Gives a worker one core, so that XLA's threads do not wait on another worker's."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[free.get()]])
