"""Drives a compiled loop from the host, one iteration after another."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxrl._helpers.alerts import Alerts
from jaxrl._helpers.garbage import collecting_rarely
from jaxrl._helpers.trees import take
from jaxrl.envs.versus import ILLEGAL_MOVE
from jaxrl.experiment.engine.allowance import Allowance
from jaxrl.experiment.engine.bar import Bar
from jaxrl.experiment.engine.console import say
from jaxrl.experiment.engine.devices import naming_shortage
from jaxrl.experiment.engine.held_out import HeldOut
from jaxrl.experiment.engine.hosts import Hosts
from jaxrl.experiment.engine.runners import Runner, Runners
from jaxrl.experiment.engine.saver import Saver
from jaxrl.experiment.engine.schedules import Schedules
from jaxrl.experiment.engine.scorer import Evaluator, Scorer, add_evaluators
from jaxrl.experiment.engine.signals import Signals
from jaxrl.experiment.engine.workers.pool import Pool
from jaxrl.experiment.history import entries, sweeps
from jaxrl.experiment.history.history import Row
from jaxrl.experiment.run import Result, Run
from jaxrl.experiment.storage.progress import Progress
from jaxrl.loops.learner import check_turns
from jaxrl.ope import SupportWarning

# How long the runners should train between looks at the bar, the clock and the signals.
_CALL_SECONDS, _FIRST_TURNS = 0.25, 8
_NO_UPDATES = (
    "the run ended before its first update, which waits for the warm-up and for a whole batch or "
    "rollout; train for longer"
)
_CUT = "evaluation cut an episode at eval_max_steps = {}; raise that, or give the env a time limit"
_NOT_FINITE = "the env's rewards in an episode of evaluation add up to {}; they must be finite"


@dataclasses.dataclass(frozen=True)
class Plan:
    """How long a run trains, and what happens along the way.

    `total`, `eval_every`, `checkpoint_every` and `keep_at` count in `unit`, a key of the history.
    A turn of the loop is `num_envs` steps, and the first `idle_turns` make no updates. With a
    budget of epochs, `epoch` is the updates in one.
    """

    unit: Literal["step", "episodes"]
    total: int
    num_envs: int
    idle_turns: int
    eval_every: int
    scorer: Scorer | None
    allowance: Allowance | None
    evaluators: Mapping[str, Evaluator]
    callbacks: Sequence[Callable[[Run], Any]]
    checkpoint_every: int | None
    keep_at: Sequence[int]
    patience: int | None
    progress: bool
    held_out: HeldOut | None
    batch_size: int | None
    epoch: int | None
    schedules: Schedules


class Driver:
    """Holds what changes during a run, and makes that go on from `first`.

    An iteration is some training, then evaluation, history and callbacks. With a budget of
    episodes, each episode within an iteration gets its rows of history too.

    Attributes:
        unsaved: After `drive`, the run's progress if no checkpoint holds it.
    """

    def __init__(
        self,
        first: Result,
        runners: Runners,
        plan: Plan,
        saver: Saver,
        hosts: Hosts,
        signals: Signals,
        pool: Pool | None,
        began: float,
    ) -> None:
        self._first, self._runners, self._plan, self._saver = first, runners, plan, saver
        self._hosts, self._signals, self._pool, self._began = hosts, signals, pool, began
        self._members, self._labels = first.history.members, first.history.members.labels
        self._history, self._best = list(first.history.rows), first.best
        self._kept = dict(first.kept)
        self._evaluated = self._last_evaluation()
        self._seconds_before = (self._history or [{}])[-1].get("time/total", 0.0)
        self._state: Any = None
        self._state_steps, self._interrupted = 0, False
        self._alert = Alerts()
        self._warnings: list[str] = []
        self._is_set_up = False
        self._call_turns = _FIRST_TURNS
        self.unsaved: Progress | None = None

    @collecting_rarely()
    def open(self, start: Progress | None) -> None:
        """Starts afresh, or from where the run had come to."""
        if not start:
            self._runners.compile(self._plan.unit == "episodes", self._plan.schedules.over(0, 0))
        with naming_shortage():
            self._runners.open(start.loop.replace(state=start.state) if start else None)
        self._saver.write_history(self._history)
        self._saver.mark(self._position)
        self._opened_at = self._position

    def drive(self) -> None:
        """Trains to the plan's end. Whatever stops it earlier, the progress is kept."""
        try:
            with self._open_bar() as self._bar, naming_shortage():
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
        self._interrupted = bool(self._signals.heard)
        if not self._interrupted and self._latest and not self._latest[0]["updates"]:
            self._alert("idle", _NO_UPDATES)
        if self._is_out_of_patience and self._logged < self._plan.total and self._hosts.is_writer:
            say(f"Stopped early, with no new best in {self._plan.patience} evaluations.")
        for warning in self._warnings:
            self._alert(warning, f"in the last estimates on held_out, {warning}", SupportWarning)

    def result(self) -> Result:
        """The run so far. Later iterations leave it alone."""
        return dataclasses.replace(
            self._first,
            history=dataclasses.replace(self._first.history, rows=tuple(self._history)),
            steps=self._state_steps,
            state=self._state,
            best=self._best,
            kept=dict(self._kept),
            interrupted=self._interrupted,
        )

    @property
    def _latest(self) -> list[Row]:
        return self._history[-len(self._labels) :]

    def _open_bar(self) -> Bar:
        plan, shown = self._plan, self._plan.progress and self._hosts.is_writer
        unit = " examples" if plan.epoch else plan.unit.removesuffix("s")
        total, scale = (
            max(self._reachable(plan.total), self._position),
            plan.epoch and plan.batch_size,
        )
        return Bar(self._first.history.title, self._position, total, unit, scale or 1, shown)

    def _at(self, runner: Runner) -> int:
        return runner.turn * self._plan.num_envs if self._plan.unit == "step" else runner.finished

    @property
    def _position(self) -> int:
        """The lowest step, or number of episodes, among the members."""
        return min(map(self._at, self._runners))

    @property
    def _steps(self) -> list[int]:
        return [turn * self._plan.num_envs for turn in self._runners.turns]

    @property
    def _logged(self) -> int:
        return min((row[self._plan.unit] for row in self._latest), default=0)

    @property
    def _iteration(self) -> int:
        return self._logged // self._plan.eval_every

    @property
    def _is_out_of_patience(self) -> bool:
        patience, best = self._plan.patience, self._best
        return bool(patience and best and best.rows and best.stale_for(self._history) >= patience)

    def _last_evaluation(self) -> int:
        """Where it was, for `keep_at`. With a budget of episodes, most rows have none."""
        unit, logged = self._plan.unit, self._logged
        if unit == "step":
            return logged
        kept = (self._history[rows - 1][unit] for rows in self._kept)
        return max(logged - logged % self._plan.eval_every, 0, *kept)

    def _reachable(self, goal: int) -> int:
        """Rounds steps up to a whole turn."""
        return goal + -goal % self._plan.num_envs if self._plan.unit == "step" else goal

    def _next_row(self) -> int | None:
        """The position at which the next row is due, or None when all is done."""
        total, every = self._plan.total, self._plan.eval_every
        if self._latest and all(row.get("diverged") for row in self._latest):
            return None
        if self._is_out_of_patience:
            return None
        if self._plan.unit == "episodes":
            return self._logged + 1 if self._logged < total else None
        furthest = max(self._steps)
        if self._logged >= max(total, furthest):
            return None
        # The first multiple of `every` that has not been passed, or has been reached with no row.
        passed = max(self._logged, furthest - self._plan.num_envs) // every
        return self._reachable(min((passed + 1) * every, max(total, furthest)))

    @collecting_rarely()
    def _set_up(self) -> float:
        """Compiles what the run begins on, and returns the seconds since `train` was called."""
        plan, self._is_set_up = self._plan, True
        self._publish()
        if plan.scorer:
            plan.scorer.compile(self._iteration, self._state)
        self._train(0)
        # Python would wait at its exit for a program that no turn had needed.
        is_certain = plan.unit == "step" and not plan.callbacks and not plan.patience
        if is_certain and self._position < self._runners.switch * plan.num_envs < plan.total:
            for runner in self._runners:
                runner.compile(self._runners.switch)
        self._bar.restart_clock()
        return time.perf_counter() - self._began

    def _iterate(self, goal: int) -> bool:
        """Trains up to the next row, and returns whether to go on."""
        plan, training_seconds, first_steps = self._plan, 0.0, sum(self._steps)
        compile_seconds = 0.0 if self._is_set_up else self._set_up()
        while True:
            if self._runners.switch and self._runners.switch in self._runners.turns:
                compile_seconds += self._train(0)
            training_seconds += self._train(goal)
            if self._position >= goal:
                break
            self._save_if_due()
        trained = sum(self._steps) - first_steps

        passes = self._position // plan.eval_every > self._logged // plan.eval_every
        ends_iteration = plan.unit == "step" or passes or self._position >= plan.total
        figures = self._runners.figures()
        new = self._rows(figures)
        if ends_iteration or self._best:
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
        if ends_iteration:
            self._keep_if_due()
        self._save_if_due()
        if not ends_iteration:
            return True

        self._bar.show(new)
        with self._hooked(bool(plan.callbacks)):
            answers = [callback(Run(self.result())) for callback in plan.callbacks]
        return not self._hosts.any(any(map(_is_true, answers)))

    @contextlib.contextmanager
    def _hooked(self, prints: bool) -> Iterator[None]:
        """A block that a signal may cut short, and in which a user's hook may print."""
        aside = self._bar.aside() if prints else contextlib.nullcontext()
        with aside, self._signals.interruptible(not self._hosts.joined):
            yield

    def _train(self, goal: int) -> float:
        """Takes each runner some way towards `goal`, and returns the seconds that this took."""
        if self._hosts.any(bool(self._signals.heard)):
            self._signals.heard = self._hosts.most(self._signals.heard)
            raise KeyboardInterrupt
        if self._pool and self._pool.is_deciding:
            done, left = self._position - self._opened_at, self._plan.total - self._position
            with self._bar.aside():
                self._pool.review(left / max(done, 1))
        if every := self._plan.checkpoint_every:
            goal = min(goal, self._reachable((self._position // every + 1) * every))
        began, before, logged = time.perf_counter(), self._runners.turns, self._latest
        changes = {self._plan.idle_turns, self._runners.switch}  # Where the speed changes.

        def advance(i: int, runner: Runner) -> None:
            length, until, turn = self._call_turns, None, runner.turn
            if self._plan.unit == "step":
                length = max(0, min(length, goal // self._plan.num_envs - turn))
            else:
                until = goal
                check_turns(turn + length)
            length = min([length, *(change - turn for change in changes if change > turn)])
            length = self._plan.schedules.reach(turn, length)
            is_logged = turn * self._plan.num_envs == (logged[i]["step"] if logged else 0)
            runner.advance(length, until, is_logged, self._plan.schedules.over(turn, length))

        self._runners.each(advance)
        seconds = time.perf_counter() - began
        # The result does not depend on these lengths, so they can follow the clock.
        if taken := int(np.subtract(self._runners.turns, before).max()):
            suited = int(taken * _CALL_SECONDS / seconds)
            self._call_turns = self._hosts.most(max(1, min(suited, 8 * self._call_turns)))
        if changes.intersection(self._runners.turns):
            self._call_turns = _FIRST_TURNS
        self._bar.move_to(self._position)
        return seconds

    def _publish(self) -> None:
        """Copies the state out of the loop, for evaluation and for the user."""
        self._state = self._runners.state()
        self._state_steps = self._first.writer.step = sum(self._steps) // len(self._steps)

    def _rows(self, figures: Mapping[str, Any]) -> list[Row]:
        new, forks = [], self._first.history.settings.get("forks")
        for i, (label, step) in enumerate(zip(self._labels, self._steps, strict=True)):
            own = take(figures, i)
            counts = {name: int(count) for name, count in own["counts"].items()}
            if self._plan.epoch:
                counts["epoch"] = step // self._plan.epoch
            row = {"step": step, **sweeps.row_of(label | self._plan.schedules.at(step)), **counts}
            row |= {"fork": len(forks)} if forks else {}
            row |= {"diverged": int(not own["finite"]), **entries.training(own)}
            new.append(row | entries.UNEVALUATED if self._plan.scorer else row)
        return new

    def _evaluate(self, new: list[Row]) -> dict[int, Any]:
        """Adds to the rows of the members that have not diverged, and returns their returns."""
        state, scorer, turns = self._state, self._plan.scorer, self._runners.turns
        is_sound, returns = [not row["diverged"] for row in new], {}
        seeds = [row["seed"] for row in new]
        if (allowance := self._plan.allowance) and not allowance.covers(
            self._history + new, len(new)
        ):
            scorer = None
        played = scorer(self._iteration, state, seeds, turns, is_sound) if scorer else []
        for i, scores in enumerate(played):
            if scorer and scores is not None:
                new[i] |= entries.evaluation(scores, scorer.target_returns)
                returns[i] = scores.returns[0]
                if np.any((scores.lengths == scorer.max_steps) & ~scores.terminated):
                    with self._bar.aside():
                        self._alert("cut", _CUT.format(scorer.max_steps))
                for value in scores.returns[~np.isfinite(scores.returns)][:1]:
                    with self._bar.aside():
                        self._alert("reward", _NOT_FINITE.format(value))
        self._warnings.clear()
        for i in np.flatnonzero(is_sound).tolist():
            if self._plan.held_out:
                scored, warnings = self._plan.held_out(take(state, i))
                new[i] |= entries.held_out(scored)
                self._warnings += warnings
            if self._plan.evaluators:
                add_evaluators(new[i], self._plan.evaluators, take(state, i), turns[i])
        keys = dict.fromkeys(key for row in new for key in row)
        for row in new:
            row |= {key: np.nan for key in keys if key not in row}
        return returns

    def _log(self, new: list[Row], returns: Mapping[int, Any], ends_iteration: bool) -> None:
        if self._best and not self._best.rows and ends_iteration and not new[0]["diverged"]:
            try:
                self._best.check(new[0])
            except ValueError:
                self._best = None  # So that the corrected call can resume.
                raise
        entries.drop_unreported_success(new, self._history)
        self._history.extend(new)
        self._saver.write_history(self._history)
        if self._best and (self._best.rows or self._best.key in new[0]):
            self._best = self._best.after(self._history, self._state)
        for i, (label, row) in enumerate(zip(self._labels, new, strict=True)):
            values = {k: v for k, v in row.items() if k not in ("step", *sweeps.row_of(label))}
            values |= {"evaluation/returns": returns[i]} if i in returns else {}
            member = sweeps.settings_text(label, ",") if len(new) > 1 else ""
            self._first.writer.log(values, row["step"], member)

    def _keep_if_due(self) -> None:
        before, self._evaluated = self._evaluated, self._logged
        if any(before < max(step, 1) <= self._evaluated for step in self._plan.keep_at):
            state = jax.device_get(self._state)
            self._kept[len(self._history)] = lambda: state
            self._saver.note_kept(sum(self._steps), len(self._history), state)

    def _warn_of_training(self, new: list[Row], figures: Mapping[str, Any]) -> None:
        names = ["diagnose", *["review"] * (self._position >= self._plan.total)]
        readers = [own for name in names if (own := getattr(self._first.algorithm, name, None))]
        for i, (label, row) in enumerate(zip(self._labels, new, strict=True)):
            if not (row["diverged"] or readers):
                continue
            name, step = sweeps.name_of(label), row["step"]
            if fault := figures["fault"][i]:
                is_opposed = "opponent" in self._first.history.settings.get("opponents", ())
                self._alert(
                    i,
                    f"{name} failed by step {step}: the env gave a reward of {fault}. "
                    + f"{ILLEGAL_MOVE}. " * is_opposed
                    + "Once it is mended, go on with state=jaxrl.load(out).state and another out",
                )
            elif row["diverged"]:
                self._alert(
                    i,
                    f"{name} diverged: its parameters are not finite at step {step}, or its "
                    "running statistics are not. Too high a learning rate does that, and so does "
                    "an observation or a reward that is NaN or huge",
                )
            else:
                means = {key: float(own["mean"][i]) for key, own in figures["metrics"].items()}
                config = self._config_of(label, step)
                for finding in (x for read in readers for x in read(config, means)):
                    self._alert(finding, f"{name}, at step {step}: {finding}")
        if figures["is_frozen"].any():
            config = self._config_of(self._labels[figures["is_frozen"].argmax()])
            name = "decay_updates" if config.decay_updates else "actor_decay_updates"
            self._alert(
                "decay",
                f"the learning rate reached 0 after config.{name} = {vars(config)[name]} updates, "
                "so further steps learn nothing",
            )

    def _config_of(self, label: Mapping[str, Any], step: int = 0) -> Any:
        """With the values of the last turn before a step."""
        scheduled = sweeps.of_config(self._plan.schedules.at(max(step - 1, 0)))
        return dataclasses.replace(self._members.config_of(self._first.config, label), **scheduled)

    def _progress(self) -> Progress:
        carry = self._runners.carry()
        loop = carry.replace(state=None)
        return Progress(
            sum(self._steps), carry.state, loop, list(self._history), self._best, dict(self._kept)
        )

    def save(self) -> bool:
        """Writes a checkpoint if there is a folder, and returns whether that has all."""
        is_sound = self._saver.folder is None or self._runners.figures()["finite"].any()
        is_saved = self._saver.save(sum(self._steps), self._history, self._progress, is_sound)
        self._saver.mark(self._position)
        return is_saved

    def _save_if_due(self) -> None:
        if self._saver.is_due(self._position):
            self.save()

    def _close(self) -> None:
        """Saves. What no checkpoint holds stays in memory, for `resume`."""
        self._signals.hold()
        self._publish()
        is_saved = False
        try:
            is_saved = self.save() and any(self._steps)
        finally:
            self.unsaved = None if is_saved else self._progress()


def _is_true(answer: Any) -> bool:
    """Only a boolean counts, so that a callback which happens to return something stops nothing."""
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
    return is_boolean and bool(answer)
