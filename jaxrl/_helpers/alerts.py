"""Warnings about a run, each given once and attributed to the caller's own line."""

import contextlib
import inspect
import warnings
from collections.abc import Hashable, Iterator


class Alerts:
    """Warns of each topic once."""

    def __init__(self) -> None:
        self._topics: set[Hashable] = set()

    def __call__(self, topic: Hashable, message: str, kind: type[Warning] = RuntimeWarning) -> None:
        if topic in self._topics:
            return
        self._topics.add(topic)
        frame, level = inspect.currentframe(), 1
        while frame and frame.f_globals.get("__name__", "").startswith(("jaxrl.", "contextlib")):
            frame, level = frame.f_back, level + 1
        warnings.warn(message, kind, stacklevel=level)


@contextlib.contextmanager
def ignoring(start: str) -> Iterator[None]:
    """Hides the warnings whose text starts so."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", start)
        yield
