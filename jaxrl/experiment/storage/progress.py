"""All that a run needs to go on, and reading that from its folder."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxrl._helpers.alerts import Alerts
from jaxrl.experiment.history.best import Best
from jaxrl.experiment.history.history import Row
from jaxrl.experiment.storage.folder import Folder

# By the number of rows that the history had then, a function that gives the state.
Kept = Mapping[int, Callable[[], Any]]


@dataclasses.dataclass(frozen=True)
class Progress:
    """A moment of a run.

    Attributes:
        steps: The steps of all members together.
        state: The algorithm's state.
        loop: The rest of the carries.
        history: The rows up to that moment.
        best: What `keep_best` has kept, if it is in use.
        kept: What `keep_at` has kept.
    """

    steps: int
    state: Any
    loop: Any
    history: Sequence[Row]
    best: Best | None
    kept: Kept


# Reads a state, given a checkpoint and the part's name.
Restore = Callable[[pathlib.Path, str], Any]


def read(folder: Folder, count: int, restore: Restore, loop: Any) -> Progress | None:
    """The last checkpoint of `count` members. Without the shapes of `loop`, that is not read."""
    while latest := folder.latest_checkpoint():
        try:
            return _read(folder, *latest, count, restore, loop)
        except ValueError:
            if folder.latest_checkpoint() == latest:  # Otherwise a live run has just replaced it.
                raise
    return None


def _read(
    folder: Folder, steps: int, path: pathlib.Path, count: int, restore: Restore, loop: Any
) -> Progress:
    history = folder.read_history()
    # Rows past the checkpoint, and a set of rows that lacks some members, will be made again.
    starts = range(0, len(history) - count + 1, count)
    totals = [sum(row["step"] for row in history[i : i + count]) for i in starts]
    history = history[: count * sum(total <= steps for total in totals)]

    state = restore(path, "state")
    best, notes = None, folder.read_notes(path)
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
            kept = jax.device_put(restore(path, "best"))
            best = dataclasses.replace(best, state=kept)
        if steps in totals:  # Those rows may have come after the checkpoint.
            best = best.after(history, jax.device_put(state))
    rest = None if loop is None else folder.restore(path, "loop", loop)
    held = {rows for rows in notes.get("kept", ()) if rows <= len(history)}
    if steps in totals and folder.kept(len(history)).exists():  # Likewise.
        held.add(len(history))
    states = {rows: functools.partial(restore, folder.kept(rows), "state") for rows in sorted(held)}
    return Progress(steps, state, rest, history, best, states)


def best_before_diverging(folder: Folder, restore: Restore) -> Best | None:
    """The best states of a run that diverged after its last checkpoint, if it kept any."""
    notes = folder.read_notes(folder.diverged) if folder.diverged.exists() else {}
    if not notes.get("best") or notes["rows"] > len(folder.read_history()):
        return None
    if not (best := Best(*notes["best"])).rows:
        return None
    kept = restore(folder.diverged, "best")
    return dataclasses.replace(best, state=jax.device_put(kept))
