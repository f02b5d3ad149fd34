"""Training a search's candidates: a group at a time, each from its own weights or another's."""

import contextlib
import dataclasses
import math
import shutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._helpers.alerts import ignoring
from jaxrl._helpers.checks import nearest
from jaxrl._helpers.trees import by_name, joined, take, with_leaves
from jaxrl.experiment.engine import programs, resumption, setups
from jaxrl.experiment.engine.arguments import Arguments, checked
from jaxrl.experiment.engine.launcher import launch
from jaxrl.experiment.engine.setups import Setup
from jaxrl.experiment.history import sweeps
from jaxrl.experiment.history.best import is_cost, key_of
from jaxrl.experiment.history.sweeps import Point
from jaxrl.experiment.run import Run
from jaxrl.experiment.storage import descriptions
from jaxrl.experiment.storage.folder import Folder
from jaxrl.experiment.storage.indexes import Index
from jaxrl.experiment.storage.progress import Progress


@dataclasses.dataclass(frozen=True)
class Candidate:
    """Some settings, and how far they have come.

    Attributes:
        number: Which of the search's it is.
        point: The settings that are searched.
        stage: The group in which it last trained.
        place: Its place in that group.
        steps: Its steps so far.
        scores: Each that it has had, of which more is better; none if it has diverged.
        parent: What it was, or was copied from, before that stage, if that had trained.
    """

    number: int
    point: Point
    stage: int
    place: int
    steps: int
    scores: Sequence[float]
    parent: "Candidate | None"

    @property
    def score(self) -> float:
        """The mean of its last two evaluations, as one is noisy."""
        return float(np.mean(self.scores[-2:])) if self.scores else -math.inf

    @property
    def merit(self) -> tuple[float, float]:
        """Among equals, the one that learned sooner is the better."""
        return self.score, float(np.mean(self.scores))


class Entry(NamedTuple):
    """A candidate that is to train: its number, its settings, and whose weights it goes on from."""

    number: int
    point: Point
    parent: Candidate | None = None


class Stages:
    """Trains groups of candidates, and keeps what it takes to go on with them.

    A search is the same whenever it is run. So one that resumes goes through all its stages again,
    and those that its folder has the scores of are not trained.

    Args:
        call: What all candidates share, with the whole budget.
        shaping: The searched settings that shape the program.
        metric: A key of the history, perhaps after "max:" or "min:".
        index: The search's folder, if it has one.
        settings: The stored form of the search's settings.

    Attributes:
        results: Each candidate after each of its stages.
    """

    def __init__(
        self,
        call: Arguments,
        shaping: Sequence[str],
        metric: str,
        index: Index | None,
        settings: Any,
    ) -> None:
        self._call, self._shaping, self._metric = call, shaping, metric
        self._index, self._settings = index, settings
        self._log: list[dict[str, Any]] = []
        self._programs: dict[str, Any] = {}  # The stored form of each one's settings.
        if index and index.exists():
            found = index.read(stages=list, programs=dict)
            self._log, self._programs = found["stages"], found["programs"]
        self._calls: dict[str, Arguments] = {}
        self._held: dict[int, Progress] = {}
        self._count = 0
        self.results: list[Candidate] = []
        self._write()

    def call_for(self, point: Point) -> Arguments:
        """The call for a program, with all settings as they suit the whole budget."""
        own = {name: point[name] for name in self._shaping}
        if (key := sweeps.settings_text(own)) not in self._calls:
            call = checked(programs.at(self._call, own))
            numbers = {name: [x] for name, x in point.items() if name not in own}
            with contextlib.ExitStack() as closing:
                setup = setups.of(call.replace(sweep=numbers), self._programs.get(key, {}), closing)
            described = descriptions.describe(call.algorithm, setup.config, None) | setup.described
            self._calls[key], self._programs[key] = _settled(call, setup), described
            self._write()
        return self._calls[key]

    def train(self, entries: Sequence[Entry], steps: int, width: int) -> list[Candidate]:
        """Takes some on to a step, in groups of at most `width`."""
        by_program: dict[str, list[Entry]] = {}
        for own in entries:
            by_program.setdefault(repr([own.point[x] for x in self._shaping]), []).append(own)
        groups = (x[i : i + width] for x in by_program.values() for i in range(0, len(x), width))
        return [own for group in groups for own in self._stage(group, steps)]

    def keep_only(self, candidates: Sequence[Candidate]) -> None:
        """Lets go of the earlier stages that these do not go on from."""
        for stage in set(range(self._count)) - {own.stage for own in candidates}:
            self._held.pop(stage, None)
            if self._index:
                shutil.rmtree(self._index.place("stages", stage), ignore_errors=True)

    def _stage(self, group: Sequence[Entry], steps: int) -> list[Candidate]:
        stage, self._count = self._count, self._count + 1
        if stage == len(self._log):
            self._log.append({"points": [own.point for own in group]})
            self._write()
        entry = self._log[stage]
        points = sweeps.Members([0], sweeps.checked(entry["points"], 1)).points
        if "scores" not in entry:
            entry |= self._trained(stage, group, points, steps)
            self._write()
        each = zip(group, points, entry["scores"], strict=True)
        after = [
            Candidate(own.number, point, stage, place, entry["steps"], scores, own.parent)
            for place, (own, point, scores) in enumerate(each)
        ]
        self.results += after
        return after

    def _trained(
        self, stage: int, group: Sequence[Entry], points: Sequence[Point], steps: int
    ) -> dict[str, Any]:
        numbers = [{k: x for k, x in point.items() if k not in self._shaping} for point in points]
        out = self._index and self._index.place("stages", stage)
        call = self.call_for(points[0]).replace(sweep=numbers, steps=steps, out=out, is_stage=True)
        parents = [own.parent for own in group if own.parent]
        origin = _Heirs(self, parents, call.members) if parents else None
        with ignoring(r"seed \d+ with "):  # Some candidates are bound to diverge.
            run = launch(call, origin, Run)
        if run.interrupted:
            raise KeyboardInterrupt
        if unsaved := run._result.unsaved:
            self._held[stage] = unsaved
        key, sign = key_of(self._metric), -1 if is_cost(self._metric) else 1
        if key not in run.latest[0] and len(run.failed) < len(group):
            self._give_up()
            hint = nearest(key, run.latest[0]) or f"; it has {', '.join(run.latest[0])}"
            raise ValueError(f"metric is {key!r}, which the history lacks{hint}")

        def scores(rows: Sequence[Mapping[str, Any]]) -> list[float]:
            known = [sign * row[key] for row in rows if math.isfinite(row.get(key, math.nan))]
            return [] if rows[-1]["diverged"] else known

        each = map(run._result.history.of_member, range(len(group)))
        return {"steps": run.steps, "scores": list(map(scores, each))}

    def _give_up(self) -> None:
        """Frees the folder for the corrected call, if there is no score in it."""
        if self._index and not any("scores" in entry for entry in self._log):
            shutil.rmtree(self._index.place("stages"))
            self._index.remove()

    def progress_of(self, stage: int, shapes: Any, config: Any) -> Progress:
        """Where a stage ended, given the shapes of any number of its program's carries."""
        if stage in self._held:
            return self._held[stage]
        assert self._index is not None
        count, place = len(self._log[stage]["points"]), self._index.place("stages", stage)
        own = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), shapes)
        found = resumption.read(Folder(place, self._call.algorithm), own, config)
        if found is None or found.steps != count * self._log[stage]["steps"]:
            raise FileNotFoundError(
                f"the search cannot go on, as {place} lacks its last checkpoint"
            )
        return found

    def _write(self) -> None:
        if self._index:
            self._index.write(settings=self._settings, programs=self._programs, stages=self._log)


def _settled(call: Arguments, setup: Setup) -> Arguments:
    """The call with nothing left to choose, so that a part of its budget changes no setting."""
    loop = setup.described["loop"]
    return call.replace(**loop, env=setup.env, config=setup.config, tuned=False, adapt=False)


@dataclasses.dataclass(frozen=True)
class _Heirs:
    """The Origin of a group whose members each go on from a member of an earlier one."""

    stages: Stages
    parents: Sequence[Candidate]
    members: sweeps.Members
    stored: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_own = is_ahead = False

    def settings(self, now: dict[str, Any], call: Arguments, setup: Setup) -> dict[str, Any]:
        return now

    def progress(self, settings: Mapping[str, Any], shapes: Any, config: Any) -> Progress:
        stages = {own.stage for own in self.parents}
        sources = {stage: self.stages.progress_of(stage, shapes, config) for stage in stages}
        carries, histories = [], []
        for own in self.parents:
            source, place = sources[own.stage], np.array([own.place])  # Not a slice, so a copy.
            carries.append(take((source.state, source.loop), place))
            histories.append(source.history[own.place :: len(source.loop.clock)])
        state, loop = joined(carries)
        configs = by_name(self.members.configs(config))
        state = with_leaves(state, {f"config.{x}": configs[x] for x in self.members.values})
        rows = [dict(row) for each in zip(*histories, strict=True) for row in each]
        return Progress(self.parents[0].steps * len(self.parents), state, loop, rows, None, {})
