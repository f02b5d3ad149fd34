"""Keeping Python's collector of cycles out of work that makes many objects, and keeps them."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS = 200_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """A block that imports or traces, and steps no env: that may leave cycles which hold arrays."""
    before = gc.get_threshold()
    is_raised = 0 < before[0] < _OBJECTS  # A threshold of 0 means never.
    if is_raised:
        gc.set_threshold(_OBJECTS)
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(*before)
