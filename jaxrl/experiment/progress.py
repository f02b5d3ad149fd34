"""All that a run needs to go on, and keeping that in its folder."""

import dataclasses
import pathlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxrl.alerts import Alerts
from jaxrl.experiment import checkpoints
from jaxrl.experiment.best import Best
from jaxrl.experiment.folder import Folder, Row
from jaxrl.experiment.hosts import Hosts

# By default a checkpoint comes each minute, unless that would take over this share of the time.
_CHECKPOINT_SECONDS, _MOST_SHARE = 60, 0.03


@dataclasses.dataclass(frozen=True)
class Progress:
    """A moment of a run.

    Attributes:
        steps: The steps of all members together.
        state: The algorithm's state.
        loop: The rest of the carries.
        history: The rows up to that moment.
        best: What `keep_best` has kept, if it is in use.
    """

    steps: int
    state: Any
    loop: Any
    history: Sequence[Row]
    best: Best | None


def read(folder: Folder, state: Any, loop: Any, config: Any) -> Progress | None:
    """The last checkpoint, given the shapes of its parts. With no `loop`, that is not read."""
    while latest := folder.latest_checkpoint():
        try:
            return _read(folder, *latest, state, loop, config)
        except ValueError:
            if folder.latest_checkpoint() == latest:  # Otherwise a live run has just replaced it.
                raise
    return None


def _read(
    folder: Folder, steps: int, path: pathlib.Path, template: Any, loop: Any, config: Any
) -> Progress:
    count, history = len(jax.tree.leaves(template)[0]), folder.read_history()
    # Rows past the checkpoint, and a set of rows that lacks some members, will be made again.
    starts = range(0, len(history) - count + 1, count)
    totals = [sum(row["step"] for row in history[i : i + count]) for i in starts]
    history = history[: count * sum(total <= steps for total in totals)]

    state = checkpoints.restore(path, "state", template, config)
    best, notes = None, checkpoints.notes(path)
    if len(history) < notes.get("rows", 0):
        lost = (
            f"{folder.path} has {len(history)} of the {notes['rows']} rows of history that it had"
        )
        if notes.get("best"):
            raise ValueError(f"{lost}, so it is damaged: its best states have lost their rows")
        Alerts()("history", lost)
    if notes.get("best"):
        best = Best(*notes["best"])
        if best.rows:
            kept = jax.device_put(checkpoints.restore(path, "best", template, config))
            best = dataclasses.replace(best, state=kept)
        if steps in totals:  # Those rows may have come after the checkpoint.
            best = best.after(history, jax.device_put(state))
    rest = None if loop is None else checkpoints.restore(path, "loop", loop)
    return Progress(steps, state, rest, history, best)


class Saver:
    """Keeps a folder up to date, if there is one. A failed write is a warning, and is tried again.

    Args:
        folder: Where to save.
        every: The positions between checkpoints, or None for one each minute.
        hosts: The run's processes, of which one writes.
    """

    def __init__(self, folder: Folder | None, every: int | None, hosts: Hosts) -> None:
        self.folder, self.every, self._hosts, self._alert = folder, every, hosts, Alerts()
        self._steps = ((folder and folder.latest_checkpoint()) or (0,))[0]
        self._rows: int | None = None
        self._cost = 0.0

    def mark(self, position: int) -> None:
        """Starts the interval to the next checkpoint."""
        self._position, self._time = position, time.perf_counter()

    def is_due(self, position: int) -> bool:
        if self.folder is None:
            return False
        if self.every:
            return position // self.every > self._position // self.every
        interval = max(_CHECKPOINT_SECONDS, self._cost / _MOST_SHARE)
        return self._hosts.any(time.perf_counter() - self._time >= interval)

    def write_history(self, history: Sequence[Row]) -> bool:
        """Makes the file hold these rows, and returns whether it does."""
        if self.folder is None or not self._hosts.is_writer:
            return True
        try:
            if self._rows is None:
                self.folder.rewrite_history(history)
            else:
                self.folder.append_history(history[self._rows :])
        except OSError as error:
            self._warn(error)
            return False
        self._rows = len(history)
        return True

    def save(self, steps: int, history: Sequence[Row], progress: Callable[[], Progress]) -> bool:
        """Writes a checkpoint if there are new steps, and returns whether the folder has all."""
        if self.folder is None:
            return False
        # A checkpoint must never be ahead of the history, or its rows would be lost.
        if self._hosts.any(not self.write_history(history)):
            return False
        began = time.perf_counter()
        if steps > self._steps and not self._hosts.any(not self._write(self.folder, progress())):
            self._steps, self._cost = steps, time.perf_counter() - began
        return steps <= self._steps

    def _write(self, folder: Folder, now: Progress) -> bool:
        parts = {"state": now.state, "loop": now.loop}
        parts |= {"best": now.best.state} if now.best and now.best.rows else {}
        notes = {"rows": len(now.history), "best": now.best and [now.best.rule, now.best.rows]}
        try:
            if self._hosts.is_writer:
                folder.save_checkpoint(now.steps, parts, notes)
        except OSError as error:
            self._warn(error)
            return False
        return True

    def _warn(self, error: OSError) -> None:
        self._alert(
            "write",
            f"cannot write to {self.folder and self.folder.path}: {error}. Any earlier checkpoint "
            "is kept, and training goes on in memory",
        )
