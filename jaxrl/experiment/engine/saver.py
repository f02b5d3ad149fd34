"""When a run writes its history and its checkpoints."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxrl._helpers.alerts import Alerts
from jaxrl.experiment.engine.hosts import Hosts
from jaxrl.experiment.history.history import Row
from jaxrl.experiment.storage.folder import Folder
from jaxrl.experiment.storage.progress import Progress

# By default a checkpoint comes each minute, unless that would take over this share of the time.
_CHECKPOINT_SECONDS, _MOST_SHARE = 60, 0.03


class Saver:
    """Keeps a folder up to date, if there is one. A failed write is a warning, and is tried again.

    Args:
        folder: Where to save.
        every: The positions between checkpoints, or None for one each minute.
        hosts: The run's processes, of which one writes all but the others' shards.

    Attributes:
        error: Why a write last failed.
    """

    def __init__(self, folder: Folder | None, every: int | None, hosts: Hosts) -> None:
        self.folder, self.every, self._hosts, self._alert = folder, every, hosts, Alerts()
        self._steps = ((folder and folder.latest_checkpoint()) or (0,))[0]
        self._rows: int | None = None
        self._cost = 0.0
        self.error: OSError | None = None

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
            self.folder.recreate_if_deleted()
            if self._rows is None or not self.folder.has_history():
                self.folder.rewrite_history(history)
            else:
                self.folder.append_history(history[self._rows :])
        except OSError as error:
            self._warn(error)
            return False
        self._rows = len(history)
        return True

    def note_kept(self, steps: int, rows: int, state: Any) -> None:
        """Writes a kept state at once if the checkpoint of its step is there, and so lacks it."""
        if self.folder and self._hosts.is_writer and steps == self._steps:
            try:
                self.folder.save_kept({rows: lambda: state})
            except OSError as error:
                self._warn(error)

    def save(
        self, steps: int, history: Sequence[Row], progress: Callable[[], Progress], is_sound: bool
    ) -> bool:
        """Writes a checkpoint if there are new steps, and returns whether the folder has all.

        If no member is sound, an earlier checkpoint stays the one to load and to resume.
        """
        if self.folder is None:
            return False
        # A checkpoint must never be ahead of the history, or its rows would be lost.
        if self._hosts.any(not self.write_history(history)):
            return False
        if self._hosts.any(self._hosts.is_writer and not self.folder.latest_checkpoint()):
            self._steps = 0
        if self._steps and not is_sound and steps > self._steps:
            return not self._hosts.any(not self._write(self.folder, progress(), aside=True))
        began = time.perf_counter()
        if steps > self._steps and not self._hosts.any(not self._write(self.folder, progress())):
            self._steps, self._cost = steps, time.perf_counter() - began
        return steps <= self._steps

    def _write(self, folder: Folder, now: Progress, aside: bool = False) -> bool:
        parts = {"state": now.state} | ({} if aside else {"loop": now.loop})
        parts |= {"best": now.best.state} if now.best and now.best.rows else {}
        notes: dict[str, Any] = {
            "rows": len(now.history),
            "best": now.best and [now.best.rule, now.best.rows],
        }
        notes |= {"kept": list(now.kept)} if now.kept and not aside else {}
        hosts = 0 if aside or not self._hosts.joined else jax.process_count()
        if hosts and self._hosts.any(not self._write_shards(folder, now)):
            return False
        try:
            if self._hosts.is_writer and aside:
                folder.save_diverged(parts, notes)
            elif self._hosts.is_writer:
                folder.save_kept(now.kept)
                folder.save_checkpoint(now.steps, parts, notes, hosts)
        except OSError as error:
            self._warn(error)
            return False
        return True

    def _write_shards(self, folder: Folder, now: Progress) -> bool:
        try:
            folder.save_shards(jax.process_index(), now.loop)
        except OSError as error:
            self._warn(error)
            return False
        return True

    def _warn(self, error: OSError) -> None:
        self.error = error
        self._alert(
            "write",
            f"cannot write to {self.folder and self.folder.path}: {error}. Any earlier checkpoint "
            "is kept, and training goes on in memory",
        )
