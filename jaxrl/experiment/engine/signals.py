"""Ctrl-C and SIGTERM, held back until a run can stop with nothing lost."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, Self

from jaxrl.experiment.engine.console import say


class Signals:
    """Notes the signals that arrive in its block. A second Ctrl-C gets through, for a hung env.

    Attributes:
        heard: The first signal's number, or 0.
    """

    def __init__(self) -> None:
        self.heard = 0
        self._handlers: dict[int, Any] = {}
        self._is_open = self._is_held = False

    def __enter__(self) -> Self:
        is_main = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGINT, signal.SIGTERM) if is_main else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._hear)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def interruptible(self, wanted: bool) -> Iterator[None]:
        """A block that may be given up at any point: a signal raises KeyboardInterrupt in it."""
        self._is_open = wanted
        try:
            if wanted and self.heard:
                raise KeyboardInterrupt
            yield
        finally:
            self._is_open = False

    def hold(self) -> None:
        """From now on nothing gets through, so that an impatient second Ctrl-C spoils no save."""
        self._is_held = True

    def pass_on(self, run: Any) -> None:
        """Does what the signal would have done, except that a notebook or a prompt goes on."""
        handler = self._handlers.get(self.heard)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(self.heard, None)
        elif self.heard != signal.SIGINT:
            raise SystemExit(128 + self.heard)
        elif is_interactive():
            say(f"Interrupted at step {run.steps:,}; run.resume() goes on.")
        else:
            interrupt: Any = KeyboardInterrupt()
            interrupt.run = run
            raise interrupt

    def _hear(self, number: int, _: Any) -> None:
        is_urgent = self._is_open or (self.heard and number == signal.SIGINT)
        self.heard, self._is_open = self.heard or number, False
        if is_urgent and not self._is_held:
            raise KeyboardInterrupt


def is_interactive() -> bool:
    """Whether this is a notebook or a prompt, where an error would only hide what was trained."""
    return hasattr(sys, "ps1") or bool(ipython())


def ipython() -> Any:
    """The IPython shell that this runs in, or None."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
