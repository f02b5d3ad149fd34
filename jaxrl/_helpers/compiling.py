"""Compiling several programs at once. XLA lets go of Python's lock, so threads are enough."""

import concurrent.futures
from typing import Any, Self


class Compiler:
    """Compiles jitted functions in the background, so that calling them later compiles nothing.

    As a context manager it waits for them all, unless there is an error.
    """

    def __init__(self) -> None:
        self._tasks: dict[Any, list[concurrent.futures.Future[Any]]] = {}

    def start(self, function: Any, *args: Any) -> None:
        """Takes what the call will, or its shapes. It traces here, where JAX's settings hold."""
        lowered, pool = function.lower(*args), concurrent.futures.ThreadPoolExecutor(1)
        self._tasks.setdefault(function, []).append(pool.submit(lowered.compile))
        pool.shutdown(wait=False)

    def wait(self, *functions: Any) -> None:
        """Call this before calling them, or they would be compiled twice."""
        for function in functions:
            for task in self._tasks.pop(function, []):
                task.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        if kind is None:
            self.wait(*self._tasks)
