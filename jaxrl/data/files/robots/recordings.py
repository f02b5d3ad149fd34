"""What the two layouts share: choosing columns by name, and telling how episodes ended."""

import abc
import difflib
import fnmatch
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.data import columns
from jaxrl.data.episodes import Endings, Episodes, build
from jaxrl.data.files import memory
from jaxrl.data.files.source import Source
from jaxrl.data.files.tables.roles import ColumnMapping
from jaxrl.data.summaries import counted
from jaxrl.spaces import listed
from jaxrl.types import PyTree, Transition

ROLES = ("features", "action", "reward")


class Request(NamedTuple):
    """The arguments of `load` that say what to read."""

    columns: ColumnMapping
    split: str | None
    endings: Endings | None


class Recordings(Source):
    """Episodes whose steps have named arrays.

    Attributes:
        names: For each of ROLES, the arrays that play it.
        notes: What reading found, and what it leaves out.
    """

    names: dict[str, list[str]]
    notes: tuple[str, ...] = ()

    def __init__(self, path: pathlib.Path, request: Request, files: Sequence[Any] = ()) -> None:
        super().__init__(path, files)
        if other := next((role for role in request.columns if role not in ROLES), None):
            raise ValueError(f"columns has {other!r}, but a robot's data takes {', '.join(ROLES)}")
        self._request = request

    def whole(self) -> Episodes:
        """All the episodes, if they fit in memory."""
        size = int(self.lengths.sum()) * self.step_bytes
        memory.check_fits({"the chosen columns": size}, can_stay=True)
        data = self.read(slice(0, len(self.lengths)))
        return data._replace(_notes=self.notes, _warnings=self.warnings)

    def _choose(self, known: Mapping[str, Sequence[str]], usual: ColumnMapping) -> None:
        """Takes the names that each role may have, and those that it has unless the user says."""
        given = {**usual, **self._request.columns}
        self.names = {role: _matching(role, given[role], known[role]) for role in ROLES}
        self._is_dict = not (isinstance(own := given["features"], str) and own in known["features"])
        for role in ("features", "action"):
            if not self.names[role]:
                raise ValueError(
                    f"nothing is read as its {role}; name some of {listed(known[role]) or 'none'}, "
                    f'as in columns={{"{role}": [...]}}'
                )
        if len(self.names["reward"]) > 1:
            raise ValueError(f"reward must be one column, but is {listed(self.names['reward'])}")

    def _decide(self, done: Any, is_cut: Any = None, has_succeeded: Any = None) -> None:
        """Takes whichever of these flags the data has, each with a row for each step.

        Recorders flag a time limit as done, and many flag every step at which the task is solved.
        """
        ends, never = np.cumsum(self.lengths) - 1, np.zeros(len(self.lengths), bool)
        is_uncut = ~never if is_cut is None else ~is_cut[ends]
        if done is None:
            is_early, may_end = never, is_uncut
        else:
            is_early = np.add.reduceat(done, self._starts, dtype=np.int64) > done[ends]
            may_end = done[ends] & is_uncut
        if done is not None and is_cut is not None:
            is_clear = ~never
        else:  # LeRobot's PushT is done at the last two steps of every episode, solved or not.
            is_clear = is_early if has_succeeded is None else has_succeeded[ends]
        # With no rewards and no such flag, nothing turns on it, and the recording simply stopped.
        matters = done is not None or self.names["reward"] or self._request.endings is not None
        self._terminated, self._undecided = may_end & is_clear, may_end & ~is_clear & bool(matters)
        if is_early.any():
            self.notes += (
                f"{counted(is_early.sum(), 'episode')} went on after a step that is flagged as "
                "done. All steps are kept, and only the last one's flag counts",
            )

    def _leave_out(self, names: Iterable[str]) -> None:
        if unread := sorted(set(names).difference(*self.names.values())):
            self.notes += (f"not read: {listed(unread)}",)

    def _read(self, episodes: slice, rows: slice) -> Episodes:
        found, finals = self._arrays(episodes, rows)
        lengths, actions = (
            self.lengths[episodes],
            [found["action"][x] for x in self.names["action"]],
        )
        if len(actions) > 1:
            actions = [np.hstack([x.reshape(len(x), -1) for x in actions], dtype=np.float32)]
        terminated = np.zeros(lengths.sum(), bool)
        terminated[np.cumsum(lengths) - 1] = self._terminated[episodes]
        steps = Transition(
            observation=self._observation(found["features"]),
            action=actions[0],
            reward=next(iter(found["reward"].values()), None),
            next_observation=None,
            terminated=terminated,
        )
        data = build(steps, lengths, self._observation(finals) if finals else None)
        return data._replace(undecided=self._undecided[episodes].copy())

    def _observation(self, features: dict[str, Any]) -> PyTree:
        return features if self._is_dict else features[self.names["features"][0]]

    @abc.abstractmethod
    def _arrays(self, episodes: slice, rows: slice) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Checked arrays by role and name; and any features from after each episode."""


def joined(parts: Iterable[tuple[str, PyTree]]) -> PyTree:
    """Concatenates columns, each of which comes with the name of its place."""
    places, arrays = zip(*parts, strict=True)
    for place, form in zip(places, forms := list(map(columns.form, arrays)), strict=True):
        if form != forms[0]:
            raise ValueError(f"{place} has rows of {form}, but {places[0]} has {forms[0]}")
    return columns.join(list(arrays))


def no_such_split(split: str, known: Iterable[str]) -> ValueError:
    """The error for a split that the data does not name."""
    return ValueError(f"split is {split!r}, but its splits are {listed(sorted(known)) or 'none'}")


def _matching(role: str, given: Any, known: Sequence[str]) -> list[str]:
    found: list[str] = []
    for pattern in map(str, [given] if isinstance(given, str) else given or ()):
        if not (own := [pattern] if pattern in known else fnmatch.filter(known, pattern)):
            near = "".join(f"; is it {x!r}?" for x in difflib.get_close_matches(pattern, known, 1))
            raise ValueError(
                f"columns[{role!r}] names {pattern!r}, but it has {listed(known)}{near}"
            )
        found += own
    return list(dict.fromkeys(found))
