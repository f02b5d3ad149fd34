"""Messages on stderr, which a long run may outlive."""

import contextlib
import os
import sys


def say(line: str) -> None:
    """Prints a line, if anything is still there to read it."""
    with contextlib.suppress(OSError, ValueError):
        try:
            if sys.stderr is not None:
                print(line, file=sys.stderr, flush=True)
        except BrokenPipeError:  # Or Python would fail as it exits, flushing what is left.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stderr.fileno())


def is_terminal() -> bool:
    """Whether stderr can redraw a line."""
    return (
        sys.stderr is not None and not getattr(sys.stderr, "closed", False) and sys.stderr.isatty()
    )
