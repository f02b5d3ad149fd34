"""Compiling several programs at once, and keeping room for more."""

import concurrent.futures
import gc
from typing import Any

import jax


class Compiler:
    """Compiles jitted functions in the background, so that calling them later compiles nothing.

    XLA lets go of Python's lock, so threads are enough.
    """

    def __init__(self) -> None:
        self._tasks: list[concurrent.futures.Future[Any]] = []

    def start(self, function: Any, *args: Any) -> None:
        """Takes what the call will, or its shapes. It traces here, where JAX's settings hold."""
        if jax.config.values["jax_disable_jit"]:  # Scans would be unrolled, and never used.
            return
        lowered, pool = function.lower(*args), concurrent.futures.ThreadPoolExecutor(1)
        self._tasks.append(pool.submit(lowered.compile))
        pool.shutdown(wait=False)

    def wait(self) -> None:
        """Call this before calling them, or they would be compiled twice."""
        while self._tasks:
            self._tasks.pop().result()


def make_room() -> None:
    """Has JAX forget its compiled programs, once they hold half of the memory maps allowed.

    A run's programs take hundreds of maps, and XLA crashes at Linux's limit, by default 65,530.
    """
    used, allowed = memory_maps()
    if 2 * used > allowed:
        jax.clear_caches()
        gc.collect()


def memory_maps() -> tuple[int, int]:
    """How many this process has, and may have. Both are 0 on a system that does not tell."""
    try:
        with open("/proc/self/maps", "rb") as maps, open("/proc/sys/vm/max_map_count") as limit:
            return maps.read().count(b"\n"), int(limit.read())
    except OSError:
        return 0, 0
