"""Compiling several programs at once. XLA lets go of Python's lock, so threads are enough."""

import concurrent.futures
from typing import Any

import jax


class Compiler:
    """Compiles jitted functions in the background, so that calling them later compiles nothing."""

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
