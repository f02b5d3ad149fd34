"""Deciding whether a run's envs step in workers, and handing them over."""

import contextlib
import itertools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxrl._helpers.alerts import Alerts
from jaxrl.envs.host import env_sources, games
from jaxrl.envs.host.callers import Caller
from jaxrl.envs.host.live import HostEnvs, SingleEnvs
from jaxrl.experiment.engine.console import say
from jaxrl.experiment.engine.devices import usable_cores
from jaxrl.experiment.engine.workers import recipes, worker
from jaxrl.experiment.engine.workers.processes import Share, SharedCaller, StandIn, Worker
from jaxrl.experiment.engine.workers.trial import Trial

# What the caller spends on each request, and on each env in one; and what a worker takes to start.
_REQUEST_SECONDS, _ENV_SECONDS, _START_SECONDS = 60e-6, 10e-6, 1.0
_MOST_WORKERS = 31
# A trial has at least so many turns. It goes on until an episode has ended, or for so long.
_LEAST_TURNS, _TRIAL_SECONDS = 8, 1.0

_NO_FUNCTION = "workers need an id, or a function that makes one env"
_GAME = "workers do not play turn-based games"
_HOOKS = "callbacks and evaluators might change what the envs read"
_RENDERING = "they have a render_mode, and a worker would render their first steps again"
_WRITING = "they write to {}, and a worker would write their first steps again"
_PATCHED = "{} has been changed in this process, and a worker would import it as it was"
_MAKING_CHANGES = (
    "making an env changes a variable, such as a counter or a list of the envs, of which each "
    "worker would have its own copy"
)
_STEPPING_CHANGES = (
    "the envs change a variable outside them, of which each worker would have its own copy"
)
_MAY_CHANGE = "their code may change {}, of which each worker would have its own copy"
_UNREPEATABLE = (
    "a worker's env does not repeat the steps of the one here from the same seed, or draws from "
    "something other than its np_random"
)
_CHANGED_LATER = (
    "envs in workers have changed a variable outside them, such as a global list, and the one in "
    "this process lacks those changes; with workers=0 it has them all"
)


class _Refusal(Exception):
    """Why the envs stay in this process."""


class _Doubt(_Refusal):
    """Why they do unless `workers` is given."""


class _Part(NamedTuple):
    """Some envs of one member, or of evaluation, and the worker that gets them."""

    envs: SingleEnvs
    places: range
    worker: int


class Pool:
    """Moves envs to workers: at once if their number is given, and otherwise if a trial says so.

    A worker makes its envs anew, and repeats the calls that they have had here. So a run has the
    same results whenever that happens, and a worker whose envs are not the same is found out.

    Args:
        source: What the envs were made from.
        groups: Lists of envs `on_trial` that step at the same time. The first is timed.
        wanted: `train`'s `workers`.
        info_keys: The entries of `info` that the user chose.
        has_hooks: Whether the user's code runs between steps.
    """

    def __init__(
        self,
        source: Any,
        groups: Sequence[Sequence[HostEnvs]],
        wanted: int | None,
        info_keys: Sequence[str],
        has_hooks: bool,
    ) -> None:
        self._source, self._wanted, self._info_keys = source, wanted, info_keys
        self._groups: Any = groups
        self._has_hooks, self._closing = has_hooks, contextlib.ExitStack()
        self._shares: list[Share] = []
        self._count = sum(envs.num_envs for envs in groups[0])
        every: Any = itertools.chain(*self._groups)
        self._trials: dict[Any, Trial] = {
            x: x.caller for x in every if isinstance(getattr(x, "caller", None), Trial)
        }
        if wanted == 0 or self._count == 1 or not self._trials:
            self._end_trials()
            if wanted:
                why = "there is only one" if self._count == 1 else _NO_FUNCTION
                why = _GAME if isinstance(groups[0][0].members[0], games.Layer) else why
                say(f"The envs step in this process: {why}.")

    @property
    def is_deciding(self) -> bool:
        return bool(self._trials)

    def review(self, work_left: float) -> None:
        """Decides if it can, given the rest of the run as a multiple of what has been done."""
        count = self._suited(work_left) if self._wanted is None else self._wanted
        if count is None:
            return
        for envs in self._trials if count else ():
            envs.spec  # noqa: B018  Only a reset may settle it, and that needs the env itself.
        trials, count = self._end_trials(), min(count, self._count - 1)
        if not count:
            return
        try:
            self._hand_over(trials, count)
        except _Refusal as refusal:
            self._closing.close()
            way = f"; if that does no harm, pass workers={count}"
            say(f"The envs step one after another: {refusal}{way * isinstance(refusal, _Doubt)}.")
        else:
            say(f"The envs step in {count + 1} processes.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        with self._closing:
            if kind is None:
                if self._wanted is None and any(_ask(self._shares, "has_changed_variables")):
                    Alerts()("variables", _CHANGED_LATER)
                _ask(self._shares, "close")  # However long that takes, as it would here.

    def _end_trials(self) -> dict[Any, Trial]:
        trials, self._trials = self._trials, {}
        for envs in trials:
            envs.caller = Caller(envs.members)
        return trials

    def _suited(self, work_left: float) -> int | None:
        """How many workers would pay; or None, if it is too early to tell."""
        trials = [self._trials[envs] for envs in self._groups[0]]
        if min(trial.turns for trial in trials) < _LEAST_TURNS:
            return None
        # An env that waits leaves its core to another.
        busy = max(float(np.mean([trial.busy_share for trial in trials])), 1e-3)
        processes = min(self._count, int(usable_cores() / busy + 0.25), _MOST_WORKERS + 1)
        moved_envs = self._count - math.ceil(self._count / processes)
        requests = max(processes - 1, len(trials) * moved_envs / self._count)
        step_seconds = float(np.mean([trial.step_seconds for trial in trials]))
        saved_each_turn = moved_envs * (step_seconds - _ENV_SECONDS) - requests * _REQUEST_SECONDS

        trial_seconds = sum(trial.seconds for trial in trials)
        starting = _START_SECONDS * math.ceil((processes - 1) / usable_cores())
        repeating, turns_left = trial_seconds / processes, trials[0].turns * work_left
        if saved_each_turn * turns_left < 2 * starting + repeating:
            return 0
        is_enough = trial_seconds >= _TRIAL_SECONDS or any(trial.has_ended for trial in trials)
        return processes - 1 if is_enough else None

    def _hand_over(self, trials: dict[Any, Trial], count: int) -> None:
        recipe, changeable = self._recipe()
        parts = [part for group in self._groups for part in _dealt(group, count)]
        try:
            shares = self._started(parts, count, recipe, trials)
            answers = [share.receive() for share in shares]
        except Exception as error:
            raise _Refusal(f"a worker could not make them ({_summary(error)})") from None
        opened = self._checked(shares, answers)
        if changeable and self._wanted is None:
            raise _Doubt(_MAY_CHANGE.format(changeable[0]))
        are_in_step = all(own.repeats for own in opened)
        self._shares = shares
        for envs in trials:
            if own := [i for i, part in enumerate(parts) if part.envs is envs]:
                kept, known = parts[own[0]].places.start, (x for i in own for x in opened[i].facts)
                moved = list(map(StandIn, envs.members[kept:], known))
                caller = SharedCaller([*envs.members[:kept], *moved], [shares[i] for i in own])
                envs.hand_over(caller, kept, are_in_step=are_in_step)

    def _checked(self, shares: Sequence[Share], answers: Sequence[Any]) -> list[worker.Opened]:
        """What the workers have noticed, if their envs can stand for those here."""
        if files := [answer for answer in answers if isinstance(answer, str)]:
            raise _Doubt(_WRITING.format(files[0]))
        classes = recipes.library_classes(self._groups[0][0].members[0])
        here, (there,) = worker.library_code(classes), _ask(shares[:1], "library_code", classes)
        if patched := [name for name, value in there.items() if here.get(name) != value]:
            raise _Refusal(_PATCHED.format(min(patched)))
        opened = list(itertools.starmap(worker.Opened, answers))
        if any(own.making_changes for own in opened):
            raise _Refusal(_MAKING_CHANGES)
        if self._wanted is None and any(_ask(shares, "has_changed_variables")):
            raise _Doubt(_STEPPING_CHANGES)
        if not all(own.repeats for own in opened):
            if self._wanted is None:
                raise _Doubt(_UNREPEATABLE)
            Alerts()("repeats", f"{_UNREPEATABLE}, so the results depend on the number of workers")
        return opened

    def _recipe(self) -> tuple[bytes, list[str]]:
        first = self._groups[0][0]
        if os.name != "posix":
            raise _Refusal("workers need Linux or macOS")
        if env_sources.is_instance(self._source) or first.vector is not None:
            raise _Refusal(_NO_FUNCTION)
        if self._wanted is None and self._has_hooks and not isinstance(self._source, str):
            raise _Doubt(_HOOKS)
        if self._wanted is None and getattr(first.members[0], "render_mode", None):
            raise _Doubt(_RENDERING)
        try:
            return recipes.pickled(self._source, first.members[0])
        except Exception as error:
            raise _Refusal(f"env cannot be sent to a worker ({_summary(error)})") from None

    def _started(
        self, parts: list[_Part], count: int, recipe: bytes, trials: dict[Any, Trial]
    ) -> list[Share]:
        """Each part's share, which has been asked to make its envs."""
        shares, workers = {}, []
        for number in range(1, count + 1):
            own = [i for i, part in enumerate(parts) if part.worker == number]
            workers.append(process := Worker(len(own), self._closing))
            for i, channel in zip(own, process.channels, strict=True):
                envs, places, _ = parts[i]
                shares[i] = Share(process, channel, places)
                calls = trials[envs].calls[places.start : places.stop]
                first, may_write = recipe if i == own[0] else None, self._wanted is not None
                shares[i].send(first, may_write, calls, envs.needs(self._info_keys))
        for process in workers:  # So that all close their envs at once, before any is waited for.
            self._closing.callback(process.dismiss)
        return [shares[i] for i in range(len(parts))]


def _dealt(group: Sequence[SingleEnvs], workers: int) -> list[_Part]:
    """Splits some members' envs evenly. The first share is the caller's own, and is left out."""
    total = sum(envs.num_envs for envs in group)
    owners, parts = iter(np.arange(total) * min(workers + 1, total) // total), []
    for envs in group:
        first = 0
        for owner, run in itertools.groupby(itertools.islice(owners, envs.num_envs)):
            places = range(first, first := first + len(list(run)))
            parts += [_Part(envs, places, int(owner))] if owner else []
    return parts


def _ask(shares: Sequence[Share], *request: Any) -> list[Any]:
    for share in shares:
        share.send(*request)
    return [share.receive() for share in shares]


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
