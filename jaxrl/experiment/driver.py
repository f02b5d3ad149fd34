"""Drives a compiled loop from the host, one iteration after another."""

import contextlib
import copy
import dataclasses
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from tqdm import tqdm

from jaxrl.experiment import checkpoints, rows
from jaxrl.experiment.folder import Folder, Row
from jaxrl.experiment.groups import Group, Groups
from jaxrl.experiment.held_out import HeldOut
from jaxrl.experiment.plots import interquartile_mean
from jaxrl.experiment.run import Run
from jaxrl.experiment.scoring import Scorer
from jaxrl.loops.learner import check_turns
from jaxrl.ope import SupportWarning
from jaxrl.trees import take

# How long the groups should train between looks at the bar, the clock and Ctrl-C.
_CALL_SECONDS = 0.25
_CHECKPOINT_SECONDS = 60
# The bar shows the first of these that a row has.
_SHOWN = {
    "evaluation/return_mean": "return {:.1f}",
    "training/episode_return_mean": "return {:.1f}",
    "evaluation/held_out_loss": "held-out loss {:.4g}",
    "training/train_loss_mean": "loss {:.4g}",
}


@dataclasses.dataclass(frozen=True)
class Plan:
    """The arguments of `train` that do not change what is learned.

    `total`, `eval_every` and `checkpoint_every` count in `unit`, which is a key of the history.
    With a budget of epochs, `epoch` is the updates in one.
    """

    unit: Literal["step", "episodes"]
    total: int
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

    def __init__(self, run: Run, groups: Groups, num_envs: int, plan: Plan, began: float) -> None:
        self._run, self._groups, self._num_envs, self._plan = run, groups, num_envs, plan
        self._began = began
        self._warned: set[Any] = set()
        self._doubts: list[str] = []
        self._bar_unit = (plan.epoch and plan.batch_size) or 1

    def drive(self, folder: Folder | None) -> None:
        """Trains to the plan's end. Whatever stops it earlier, the progress is saved."""
        self._folder = folder
        self._open()
        try:
            with tqdm(
                desc=self._run._title,
                total=self._bar_unit * max(self._reachable(self._plan.total), self._position),
                initial=self._bar_unit * self._position,
                unit=" examples" if self._plan.epoch else self._plan.unit.removesuffix("s"),
                unit_scale=self._plan.unit == "step",
                disable=not self._plan.progress,
            ) as self._bar:
                while (goal := self._next_row()) and self._iterate(goal):
                    pass
        finally:
            self._save()
        self._publish()
        for doubt in dict.fromkeys(self._doubts):
            warnings.warn(
                f"in the last estimates on held_out, {doubt}", SupportWarning, stacklevel=3
            )

    def _at(self, group: Group) -> int:
        return group.turn * self._num_envs if self._plan.unit == "step" else group.finished

    @property
    def _position(self) -> int:
        """How far the hindmost seed is."""
        return min(map(self._at, self._groups))

    @property
    def _steps(self) -> list[int]:
        return [turn * self._num_envs for turn in self._groups.turns]

    @property
    def _logged(self) -> int:
        return min((row[self._plan.unit] for row in self._run.latest), default=0)

    def _reachable(self, goal: int) -> int:
        """Rounds steps up to a whole turn."""
        return -(-goal // self._num_envs) * self._num_envs if self._plan.unit == "step" else goal

    def _open(self) -> None:
        """Starts afresh, or from the folder's checkpoint."""
        saved, template = None, self._groups.template
        if latest := self._folder and self._folder.latest_checkpoint():
            rest = checkpoints.restore(latest[1], "loop", template.replace(state=None))
            state = checkpoints.restore(latest[1], "state", template.state, self._run.config)
            saved = rest.replace(state=state)
        self._groups.open(saved)

        if self._folder:
            # Rows past the checkpoint, and a set of rows that lacks some seeds, will be made again.
            history, steps = self._folder.read_history(), self._steps
            is_past = (row["step"] > steps[i % len(steps)] for i, row in enumerate(history))
            kept = next((i for i, past in enumerate(is_past) if past), len(history))
            self._run.history = history[: kept - kept % len(steps)]
            self._folder.rewrite_history(self._run.history)
        self._seconds_before = (self._run.history or [{}])[-1].get("time/total", 0.0)
        self._note_saved()
        self._setup_seconds: float | None = None
        self._call_turns = 16

    def _next_row(self) -> int | None:
        """The position at which the next row is due, or None when all is done."""
        total, every = self._plan.total, self._plan.eval_every
        if self._plan.unit == "episodes":
            return self._logged + 1 if self._logged < total else None
        furthest = max(self._steps)
        if self._logged >= max(total, furthest):
            return None
        # The first multiple of `every` that has not been passed, or has been reached with no row.
        passed = max(self._logged, furthest - self._num_envs) // every
        return self._reachable(min((passed + 1) * every, max(total, furthest)))

    def _iterate(self, goal: int) -> bool:
        """Trains up to the next row, and returns whether to go on."""
        plan, compile_seconds = self._plan, 0.0
        if self._setup_seconds is None:
            self._train(0)
            self._publish()
            self._groups.figures()
            compile_seconds = self._setup_seconds = time.perf_counter() - self._began
            self._bar.unpause()

        first_steps, training_seconds = sum(self._steps), self._train(goal)
        while self._position < goal:
            self._save_if_due()
            training_seconds += self._train(goal)
        trained = sum(self._steps) - first_steps

        passes = self._position // plan.eval_every > self._logged // plan.eval_every
        ends_iteration = plan.unit == "step" or passes or self._position >= plan.total
        figures = self._groups.figures()
        new = self._rows(figures)
        if ends_iteration:
            self._publish()
        began = time.perf_counter()
        if ends_iteration:
            self._evaluate(new)
        now = time.perf_counter()
        for row in new:
            row["time/compile"] = compile_seconds
            row["time/training"] = training_seconds
            row["time/evaluation"] = now - began
            row["time/total"] = self._seconds_before + now - self._began
            row["time/steps_per_second"] = trained / training_seconds if trained else np.nan
            if plan.batch_size:
                row["time/examples_per_second"] = plan.batch_size * row["time/steps_per_second"]
        self._log(new)
        self._warn_of_training(figures)
        self._save_if_due()
        if not ends_iteration:
            return True

        if key := next(filter(new[0].__contains__, _SHOWN), None):
            self._bar.set_postfix_str(_SHOWN[key].format(interquartile_mean([r[key] for r in new])))
        # Each callback gets a Run of its own, which it may keep: later iterations leave it alone.
        answers = [callback(self._snapshot()) for callback in plan.callbacks]
        return not any(_is_true(answer) for answer in answers)

    def _train(self, goal: int) -> float:
        """Takes each group some way towards `goal`, and returns the seconds that this took."""
        if every := self._plan.checkpoint_every:
            goal = min(goal, self._reachable((self._position // every + 1) * every))
        began, taken, logged = time.perf_counter(), 0, self._run.latest
        for i, group in enumerate(self._groups):
            length, until, turn = self._call_turns, None, group.turn
            if self._plan.unit == "step":
                length = max(0, min(length, goal // self._num_envs - turn))
            else:
                until = goal
                check_turns(turn + length)
            is_logged = turn * self._num_envs == (logged[i]["step"] if logged else 0)
            with _uninterrupted():  # A call consumes the old carry, so its result must not be lost.
                group.advance(length, until, clear=is_logged)
            taken = max(taken, group.turn - turn)
        seconds = time.perf_counter() - began
        if taken:  # The result does not depend on these lengths, so they can follow the clock.
            suited = int(taken * _CALL_SECONDS / seconds)
            self._call_turns = max(1, min(suited, 16 * self._call_turns))
        self._bar.update(self._bar_unit * self._position - self._bar.n)
        return seconds

    def _publish(self) -> None:
        """Brings the Run's state up to date."""
        self._run._state = self._groups.state()
        self._run.steps = sum(self._steps) // len(self._steps)

    def _snapshot(self) -> Run:
        run = copy.copy(self._run)
        run.history = list(run.history)
        return run

    def _rows(self, figures: Mapping[str, Any]) -> list[Row]:
        new = []
        for i, (seed, step) in enumerate(zip(self._run.seeds, self._steps, strict=True)):
            own = take(figures, i)
            counts = {name: int(count) for name, count in own["counts"].items()}
            if self._plan.epoch:
                counts["epoch"] = step // self._plan.epoch
            row = {"step": step, "seed": seed, **counts, **rows.training(own)}
            new.append(row | rows.UNEVALUATED if self._plan.scorer else row)
        return new

    def _evaluate(self, new: list[Row]) -> None:
        run, scorer, turns = self._run, self._plan.scorer, self._groups.turns
        if scorer:
            scores = scorer(run.state, run.seeds, turns)
            for i, row in enumerate(new):
                row |= rows.evaluation(take(scores, i), scorer.target_returns)
            if np.any((scores.lengths == scorer.max_steps) & ~scores.terminated):
                self._warn(
                    "cut", f"evaluation cut an episode at eval_max_steps = {scorer.max_steps}"
                )
        if held_out := self._plan.held_out:
            self._doubts.clear()
            for i, row in enumerate(new):
                entries, doubts = held_out(take(run.state, i))
                row |= rows.held_out(entries)
                self._doubts += doubts
        for i, row in enumerate(new if self._plan.evaluators else []):
            rows.add_evaluators(row, self._plan.evaluators, take(run.state, i), turns[i])

    def _log(self, new: list[Row]) -> None:
        with _uninterrupted():
            self._run.history.extend(new)
            if self._folder:
                self._folder.append_history(new)

    def _warn_of_training(self, figures: Mapping[str, Any]) -> None:
        for seed, step, finite in zip(self._run.seeds, self._steps, figures["finite"], strict=True):
            if not finite:
                self._warn(
                    seed, f"seed {seed} diverged: its parameters are not finite at step {step}"
                )
        if diagnose := getattr(self._run.algorithm, "diagnose", None):
            for i, seed in enumerate(self._run.seeds):
                means = {name: float(own["mean"][i]) for name, own in figures["metrics"].items()}
                for finding in diagnose(self._run.config, means):
                    self._warn(finding, f"seed {seed}, at step {self._steps[i]}: {finding}")
        length = getattr(self._run.config, "decay_updates", None)
        ends_at_zero = length is not None and getattr(self._run.config, "decay_to", 0) == 0
        if ends_at_zero and figures["counts"]["updates"].max() > length:
            self._warn(
                "decay",
                f"the learning rate reached 0 after config.decay_updates = {length} updates, "
                "so further steps learn nothing",
            )

    def _warn(self, topic: Any, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=6)

    def _save_if_due(self) -> None:
        if every := self._plan.checkpoint_every:
            due = self._position // every > self._saved_position // every
        else:
            due = time.perf_counter() - self._saved_at >= _CHECKPOINT_SECONDS
        if due:
            self._save()

    def _save(self) -> None:
        if self._folder and sum(self._steps) > self._saved_steps:
            carry = self._groups.carry()
            parts = {"state": carry.state, "loop": carry.replace(state=None)}
            self._folder.save_checkpoint(sum(self._steps), parts)
        self._note_saved()

    def _note_saved(self) -> None:
        self._saved_steps, self._saved_position = sum(self._steps), self._position
        self._saved_at = time.perf_counter()


def _is_true(answer: Any) -> bool:
    """Only a boolean counts, so that a callback which happens to return something stops nothing."""
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
    return is_boolean and bool(answer)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C until the block ends. A second one gets through, in case an env hangs."""
    if threading.current_thread() is not threading.main_thread() or not callable(
        signal.getsignal(signal.SIGINT)
    ):
        yield
        return
    heard = []

    def hear(*_: Any) -> None:
        heard.append(True)
        if len(heard) > 1:
            raise KeyboardInterrupt

    handler = signal.signal(signal.SIGINT, hear)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if len(heard) == 1:
            signal.raise_signal(signal.SIGINT)
