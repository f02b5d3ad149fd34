"""Drives a compiled loop from the host, one iteration after another."""

import contextlib
import copy
import dataclasses
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jaxrl.alerts import Alerts
from jaxrl.experiment import members, rows
from jaxrl.experiment.bar import Bar
from jaxrl.experiment.folder import Row
from jaxrl.experiment.groups import Group, Groups
from jaxrl.experiment.held_out import HeldOut
from jaxrl.experiment.hosts import Hosts
from jaxrl.experiment.progress import Progress, Saver
from jaxrl.experiment.run import Run
from jaxrl.experiment.scoring import Scorer
from jaxrl.experiment.signals import Signals
from jaxrl.loops.learner import check_turns
from jaxrl.ope import SupportWarning
from jaxrl.trees import take

# How long the groups should train between looks at the bar, the clock and the signals.
_CALL_SECONDS, _FIRST_TURNS = 0.25, 8
_NO_UPDATES = (
    "the run ended before its first update, which waits for the warm-up and for a whole batch or "
    "rollout; train for longer"
)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How long a run trains, and what happens along the way.

    `total`, `eval_every` and `checkpoint_every` count in `unit`, which is a key of the history.
    A turn of the loop is `num_envs` steps, and the first `idle_turns` make no updates. With a
    budget of epochs, `epoch` is the updates in one.
    """

    unit: Literal["step", "episodes"]
    total: int
    num_envs: int
    idle_turns: int
    eval_every: int
    scorer: Scorer | None
    evaluators: Mapping[str, rows.Evaluator]
    callbacks: Sequence[Callable[[Run], Any]]
    checkpoint_every: int | None
    progress: bool
    held_out: HeldOut | None
    batch_size: int | None
    epoch: int | None


class Driver:
    """Fills in a Run. An iteration is some training, then evaluation, history and callbacks.

    With a budget of episodes, each episode within an iteration gets its rows of history too.
    """

    def __init__(
        self,
        run: Run,
        groups: Groups,
        plan: Plan,
        saver: Saver,
        hosts: Hosts,
        signals: Signals,
        began: float,
    ) -> None:
        self._run, self._groups, self._plan, self._saver = run, groups, plan, saver
        self._hosts, self._signals, self._began = hosts, signals, began
        self._alert, self._labels = Alerts(), run.members
        self._doubts: list[str] = []
        self._setup_seconds: float | None = None
        self._call_turns = _FIRST_TURNS

    def open(self, start: Progress | None) -> None:
        """Starts afresh, or from where the run had come to."""
        self._groups.open(start.loop.replace(state=start.state) if start else None)
        run = self._run
        run.history = list(start.history if start else [])
        run._problem, run.interrupted = None, False
        self._seconds_before = (run.history or [{}])[-1].get("time/total", 0.0)
        self._saver.write_history(run.history)
        self._saver.mark(self._position)

    def drive(self) -> None:
        """Trains to the plan's end. Whatever stops it earlier, the progress is kept."""
        self._run._progress = None
        try:
            with self._open_bar() as self._bar:
                while (goal := self._next_row()) and self._iterate(goal):
                    pass
        except KeyboardInterrupt:
            self._signals.heard = self._signals.heard or signal.SIGINT
        except BaseException:
            if not self._hosts.joined:  # Other hosts would have to take part, and have gone on.
                self._close()
            raise
        self._close()
        self._signals.heard = self._hosts.most(self._signals.heard)
        self._run.interrupted = bool(self._signals.heard)
        if not self._run.interrupted and self._run.latest and not self._run.latest[0]["updates"]:
            self._alert("idle", _NO_UPDATES)
        for doubt in self._doubts:
            self._alert(doubt, f"in the last estimates on held_out, {doubt}", SupportWarning)

    def _open_bar(self) -> Bar:
        plan, shown = self._plan, self._plan.progress and self._hosts.is_writer
        unit = " examples" if plan.epoch else plan.unit.removesuffix("s")
        total, scale = (
            max(self._reachable(plan.total), self._position),
            plan.epoch and plan.batch_size,
        )
        return Bar(self._run._title, self._position, total, unit, scale or 1, shown)

    def _at(self, group: Group) -> int:
        return group.turn * self._plan.num_envs if self._plan.unit == "step" else group.finished

    @property
    def _position(self) -> int:
        """How far the hindmost member is."""
        return min(map(self._at, self._groups))

    @property
    def _steps(self) -> list[int]:
        return [turn * self._plan.num_envs for turn in self._groups.turns]

    @property
    def _logged(self) -> int:
        return min((row[self._plan.unit] for row in self._run.latest), default=0)

    def _reachable(self, goal: int) -> int:
        """Rounds steps up to a whole turn."""
        return goal + -goal % self._plan.num_envs if self._plan.unit == "step" else goal

    def _next_row(self) -> int | None:
        """The position at which the next row is due, or None when all is done."""
        total, every = self._plan.total, self._plan.eval_every
        if self._run.latest and all(row.get("diverged") for row in self._run.latest):
            return None
        if self._plan.unit == "episodes":
            return self._logged + 1 if self._logged < total else None
        furthest = max(self._steps)
        if self._logged >= max(total, furthest):
            return None
        # The first multiple of `every` that has not been passed, or has been reached with no row.
        passed = max(self._logged, furthest - self._plan.num_envs) // every
        return self._reachable(min((passed + 1) * every, max(total, furthest)))

    def _iterate(self, goal: int) -> bool:
        """Trains up to the next row, and returns whether to go on."""
        plan, compile_seconds = self._plan, 0.0
        if self._setup_seconds is None:
            self._train(0)
            self._publish()
            self._groups.figures()
            compile_seconds = self._setup_seconds = time.perf_counter() - self._began
            self._bar.restart_clock()

        first_steps, training_seconds = sum(self._steps), self._train(goal)
        while self._position < goal:
            self._save_if_due()
            training_seconds += self._train(goal)
        trained = sum(self._steps) - first_steps

        passes = self._position // plan.eval_every > self._logged // plan.eval_every
        ends_iteration = plan.unit == "step" or passes or self._position >= plan.total
        figures = self._groups.figures()
        new = self._rows(figures)
        if ends_iteration or self._run._best:
            self._publish()
        began = time.perf_counter()
        with self._hooked(bool(plan.evaluators)):
            returns = self._evaluate(new) if ends_iteration else {}
        now = time.perf_counter()
        for row in new:
            row["time/compile"] = compile_seconds
            row["time/training"] = training_seconds
            row["time/evaluation"] = now - began
            row["time/total"] = self._seconds_before + now - self._began
            row["time/steps_per_second"] = trained / training_seconds if trained else np.nan
            if plan.batch_size:
                row["time/examples_per_second"] = plan.batch_size * row["time/steps_per_second"]
        with self._bar.aside():
            self._log(new, returns, ends_iteration)
            self._warn_of_training(new, figures)
        self._save_if_due()
        if not ends_iteration:
            return True

        self._bar.show(new)
        with self._hooked(bool(plan.callbacks)):
            answers = [callback(self._snapshot()) for callback in plan.callbacks]
        return not self._hosts.any(any(map(_is_true, answers)))

    @contextlib.contextmanager
    def _hooked(self, prints: bool) -> Iterator[None]:
        """A block that a signal may cut short, and in which a user's hook may print."""
        aside = self._bar.aside() if prints else contextlib.nullcontext()
        with aside, self._signals.interruptible(not self._hosts.joined):
            yield

    def _train(self, goal: int) -> float:
        """Takes each group some way towards `goal`, and returns the seconds that this took."""
        if self._hosts.any(bool(self._signals.heard)):
            self._signals.heard = self._hosts.most(self._signals.heard)
            raise KeyboardInterrupt
        if every := self._plan.checkpoint_every:
            goal = min(goal, self._reachable((self._position // every + 1) * every))
        began, before, logged = time.perf_counter(), self._groups.turns, self._run.latest

        def advance(i: int, group: Group) -> None:
            length, until, turn = self._call_turns, None, group.turn
            if self._plan.unit == "step":
                length = max(0, min(length, goal // self._plan.num_envs - turn))
            else:
                until = goal
                check_turns(turn + length)
            if turn < self._plan.idle_turns:
                length = min(length, self._plan.idle_turns - turn)
            is_logged = turn * self._plan.num_envs == (logged[i]["step"] if logged else 0)
            group.advance(length, until, clear=is_logged)

        self._groups.each(advance)
        seconds = time.perf_counter() - began
        # The result does not depend on these lengths, so they can follow the clock.
        if taken := int(np.subtract(self._groups.turns, before).max()):
            suited = int(taken * _CALL_SECONDS / seconds)
            self._call_turns = self._hosts.most(max(1, min(suited, 8 * self._call_turns)))
        if self._plan.idle_turns in self._groups.turns:  # Their speed says nothing of the rest's.
            self._call_turns = _FIRST_TURNS
        self._bar.move_to(self._position)
        return seconds

    def _publish(self) -> None:
        """Brings the Run's state up to date."""
        self._run._state = self._groups.state()
        self._run.steps = self._run._writer.step = sum(self._steps) // len(self._steps)

    def _snapshot(self) -> Run:
        """A Run for a callback, which may keep it: later iterations leave it alone."""
        run = copy.copy(self._run)
        run.history, run._arguments = list(run.history), None
        return run

    def _rows(self, figures: Mapping[str, Any]) -> list[Row]:
        new = []
        for i, (label, step) in enumerate(zip(self._labels, self._steps, strict=True)):
            own = take(figures, i)
            counts = {name: int(count) for name, count in own["counts"].items()}
            if self._plan.epoch:
                counts["epoch"] = step // self._plan.epoch
            row = {"step": step, **members.row_of(label), **counts}
            row |= {"diverged": int(not own["finite"]), **rows.training(own)}
            new.append(row | rows.UNEVALUATED if self._plan.scorer else row)
        return new

    def _evaluate(self, new: list[Row]) -> dict[int, Any]:
        """Adds to the rows of the members that have not diverged, and returns their returns."""
        state, scorer, turns = self._run.state, self._plan.scorer, self._groups.turns
        is_sound, returns = [not row["diverged"] for row in new], {}
        played = scorer(state, [row["seed"] for row in new], turns, is_sound) if scorer else []
        for i, scores in enumerate(played):
            if scorer and scores is not None:
                new[i] |= rows.evaluation(scores, scorer.target_returns)
                returns[i] = scores.returns[0]
                if np.any((scores.lengths == scorer.max_steps) & ~scores.terminated):
                    cut = f"evaluation cut an episode at eval_max_steps = {scorer.max_steps}"
                    with self._bar.aside():
                        self._alert("cut", cut)
        self._doubts.clear()
        for i in np.flatnonzero(is_sound).tolist():
            if self._plan.held_out:
                entries, doubts = self._plan.held_out(take(state, i))
                new[i] |= rows.held_out(entries)
                self._doubts += doubts
            if self._plan.evaluators:
                rows.add_evaluators(new[i], self._plan.evaluators, take(state, i), turns[i])
        keys = dict.fromkeys(key for row in new for key in row)
        for row in new:
            row |= {key: np.nan for key in keys if key not in row}
        return returns

    def _log(self, new: list[Row], returns: Mapping[int, Any], ends_iteration: bool) -> None:
        run = self._run
        if run._best and not run._best.rows and ends_iteration and not new[0]["diverged"]:
            try:
                run._best.check(new[0])
            except ValueError:
                run._best = None  # So that the corrected call can resume.
                raise
        run.history.extend(new)
        self._saver.write_history(run.history)
        if run._best and (run._best.rows or run._best.key in new[0]):
            run._best = run._best.after(run.history, run.state)
        for i, (label, row) in enumerate(zip(self._labels, new, strict=True)):
            values = {k: v for k, v in row.items() if k not in ("step", *members.row_of(label))}
            values |= {"evaluation/returns": returns[i]} if i in returns else {}
            member = members.settings_text(label, ",") if len(new) > 1 else ""
            run._writer.log(values, row["step"], member)

    def _warn_of_training(self, new: list[Row], figures: Mapping[str, Any]) -> None:
        diagnose = getattr(self._run.algorithm, "diagnose", None)
        for i, (label, row) in enumerate(zip(self._labels, new, strict=True)):
            if not (row["diverged"] or diagnose):
                continue
            name, step = members.name_of(label), row["step"]
            if row["diverged"]:
                self._alert(i, f"{name} diverged: its parameters are not finite at step {step}")
            elif diagnose:
                means = {key: float(own["mean"][i]) for key, own in figures["metrics"].items()}
                for finding in diagnose(self._run._config_of(label), means):
                    self._alert(finding, f"{name}, at step {step}: {finding}")
        if figures["is_frozen"].any():
            length = self._run._config_of(self._labels[figures["is_frozen"].argmax()]).decay_updates
            self._alert(
                "decay",
                f"the learning rate reached 0 after config.decay_updates = {length} updates, "
                "so further steps learn nothing",
            )

    def _progress(self) -> Progress:
        carry, run = self._groups.carry(), self._run
        loop = carry.replace(state=None)
        return Progress(sum(self._steps), carry.state, loop, list(run.history), run._best)

    def _save(self) -> bool:
        is_saved = self._saver.save(sum(self._steps), self._run.history, self._progress)
        self._saver.mark(self._position)
        return is_saved

    def _save_if_due(self) -> None:
        if self._saver.is_due(self._position):
            self._save()

    def _close(self) -> None:
        """Saves. What no checkpoint holds stays in the Run, for `resume`."""
        self._signals.hold()
        self._publish()
        is_saved = False
        try:
            is_saved = self._save() and any(self._steps)
        finally:
            self._run._progress = None if is_saved else self._progress()


def _is_true(answer: Any) -> bool:
    """Only a boolean counts, so that a callback which happens to return something stops nothing."""
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
    return is_boolean and bool(answer)
