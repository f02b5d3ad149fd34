"""The runs of a sweep over sizes or switches, as one Run."""

import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl.experiment.history import sweeps
from jaxrl.experiment.history.history import JoinedHistory
from jaxrl.experiment.history.sweeps import Point
from jaxrl.experiment.run import Deliver, Result, Run
from jaxrl.types import Policy

# Each program's own settings, and its run.
Parts = Sequence[tuple[Point, Run]]
# Resumes or forks them all, given the changed arguments and whether to fork.
GoOn = Callable[[Mapping[str, Any], bool], "JoinedRun"]


class JoinedRun(Run):
    """A Run whose members are those of several, which differ in their shapes."""

    def __init__(self, parts: Parts, out: pathlib.Path | None, go_on: GoOn | None = None) -> None:
        self._parts, self._go_on_all = parts, go_on
        results = [run._result for _, run in parts]
        example = sweeps.settings_text(parts[0][0]).replace(sweeps.OF_ENV, "")
        problem = ValueError(
            f"each program of this sweep has a state of its own; take one, as in "
            f"run.select({example}).state"
        )
        shown = Result(
            history=JoinedHistory.joining([(x, run._result.history) for x, run in parts]),
            steps=min(result.steps for result in results),
            out=out,
            algorithm=results[0].algorithm,
            config=results[0].config,
            env=results[0].env,
            interrupted=any(result.interrupted for result in results),
            problem=problem,
        )
        super().__init__(shown)

    @property
    def best(self) -> Run:
        return JoinedRun([(point, run.best) for point, run in self._parts], self.out)

    @property
    def checkpoints(self) -> dict[int, Run]:
        each = zip(*(run.checkpoints.values() for _, run in self._parts), strict=False)
        points = [point for point, _ in self._parts]
        joined = (JoinedRun(list(zip(points, runs, strict=True)), self.out) for runs in each)
        return {run.steps: run for run in joined}

    def select(self, **choices: Any) -> Run:
        wanted, parts = self._result.history.members.chosen(choices), []
        self._result.history.members.narrowed(wanted)  # It refuses values that never meet.
        for point, run in self._parts:
            if any(wanted.items() <= (point | label).items() for label in run.members):
                inner = {name: value for name, value in wanted.items() if name not in point}
                parts.append((point, run.select(**inner)))
        return JoinedRun(parts, self.out) if parts[1:] else parts[0][1]

    def policy(self, seed: int | None = None, **options: Any) -> Policy:
        for name in options.keys() & self._parts[0][0].keys():
            raise TypeError(f"{name} is swept; choose with run.select({name}=...).policy()")
        return self._parts[0][1].policy(seed, **options)

    def policies(self, **options: Any) -> dict[str, Policy]:
        named: dict[str, Policy] = {}
        for point, run in self._parts:
            names = {sweeps.name_of(label): sweeps.name_of(point | label) for label in run.members}
            named |= {names[name]: own for name, own in run.policies(**options).items()}
        return named

    def _go_on(self, changes: Mapping[str, Any], deliver: Deliver, *, as_fork: bool) -> Run:
        if self._go_on_all is None:
            return super()._go_on(changes, deliver, as_fork=as_fork)
        after = self._go_on_all(changes, as_fork)
        if not as_fork:
            vars(self).update(vars(after))
        return after if as_fork else self

    def _check_policy(self) -> None:
        for _, run in self._parts:
            run._check_policy()
