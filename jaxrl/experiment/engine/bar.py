"""The progress bar, which stays one bar whatever is printed while it runs."""

import contextlib
import sys
import time
from collections.abc import Sequence
from typing import Any, Self

from tqdm import tqdm

from jaxrl.experiment.engine import console
from jaxrl.experiment.engine.signals import ipython
from jaxrl.experiment.history.history import Row
from jaxrl.experiment.history.statistics import interquartile_mean

# Where stderr is a file or a pipe, a line like this is printed every so many seconds.
_LINE = (
    "{desc}: {percentage:.0f}%, {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"
)
_LINE_SECONDS = 30
# The bar shows the first of these that a row has.
_SHOWN = {
    "evaluation/return_mean": "return {:.1f}",
    "training/episode_return_mean": "return {:.1f}",
    "evaluation/held_out_loss": "held-out loss {:.4g}",
    "training/train_loss_mean": "loss {:.4g}",
}


class Bar:
    """Shows a position, of which each counts for `scale` of `unit`."""

    def __init__(
        self, title: str, position: int, total: int, unit: str, scale: int, shown: bool
    ) -> None:
        self._scale, self._in_cell = scale, shown and hasattr(ipython(), "kernel")
        self._lines = None if self._in_cell or console.is_terminal() else _Lines()
        self._bar = tqdm(
            desc=title,
            total=scale * total,
            initial=scale * position,
            unit=unit,
            unit_scale=unit != "episode",
            disable=not shown,
            file=_Cell() if self._in_cell else self._lines,
            bar_format=_LINE if self._lines else None,
        )

    def move_to(self, position: int) -> None:
        self._bar.update(self._scale * position - self._bar.n)

    def restart_clock(self) -> None:
        """Leaves the time so far out of the rate."""
        self._bar.unpause()

    def show(self, rows: Sequence[Row]) -> None:
        """Puts the members' score beside the bar."""
        sound = [row for row in rows if not row["diverged"]]
        key = next(filter(rows[0].__contains__, _SHOWN), None) if sound else None
        scores = [row[key] for row in sound] if key and not self._bar.disable else []
        # One member's score needs no statistics, which are slow to import.
        scores = [interquartile_mean(scores)] if len(scores) > 1 else scores
        notes = [_SHOWN[str(key)].format(score) for score in scores]
        notes += [f"{len(rows) - len(sound)} failed"] * (len(sound) < len(rows))
        self._bar.set_postfix_str(", ".join(notes))

    def aside(self) -> contextlib.AbstractContextManager[Any]:
        """A block that may print. In a terminal, the bar moves below that."""
        if self._bar.disable or self._in_cell or self._lines:
            return contextlib.nullcontext()
        return tqdm.external_write_mode(sys.stderr, nolock=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        if self._lines:
            self._lines.print_latest()


class _Lines:
    """A file that passes a frame of the bar on to stderr now and then, as a plain line."""

    def __init__(self) -> None:
        self._latest, self._printed = "", time.monotonic()

    def write(self, text: str) -> None:
        self._latest = text.strip() or self._latest
        if time.monotonic() - self._printed >= _LINE_SECONDS:
            self.print_latest()

    def print_latest(self) -> None:
        if self._latest:
            console.say(self._latest)
        self._latest, self._printed = "", time.monotonic()

    def flush(self) -> None:
        pass


class _Cell:
    """A file that is one output of a notebook's cell. It needs no widgets, and is saved as text."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._output = sys.modules["IPython"].display.DisplayHandle()
        self._output.display({"text/plain": ""}, raw=True)

    def write(self, text: str) -> None:
        if line := text.strip():
            self._output.update({"text/plain": line}, raw=True)

    def flush(self) -> None:
        pass
