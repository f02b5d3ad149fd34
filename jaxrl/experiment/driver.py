"""Drives a compiled loop from the host, one iteration after another."""

import contextlib
import copy
import dataclasses
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxrl.experiment import checkpoints, rows, seeds
from jaxrl.experiment.folder import Folder, Row
from jaxrl.experiment.plots import interquartile_mean
from jaxrl.experiment.run import Run
from jaxrl.loops.online import Online, turns
from jaxrl.settings import as_arrays

# How long one compiled call should take: the bar moves, and Ctrl-C is heard, between calls.
_CALL_SECONDS = 0.25
_CHECKPOINT_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class Plan:
    """The arguments of `train` that do not change what is learned."""

    steps: int
    eval_every: int
    eval_episodes: int
    evaluators: Mapping[str, rows.Evaluator]
    callbacks: Sequence[Callable[[Run], Any]]
    checkpoint_every: int | None
    progress: bool


class Driver:
    """Fills in a Run. An iteration is some training, then evaluation, history and callbacks."""

    def __init__(self, run: Run, loop: Online, plan: Plan) -> None:
        """Traces the run's start, so that bad settings fail before anything is written."""
        self._run, self._plan, self._began = run, plan, time.perf_counter()
        self._loop, self._config = loop.replace(env=as_arrays(loop.env)), as_arrays(run.config)
        self._seeds = np.array(run.seeds, np.int32)
        self._start = (run.algorithm.init, self._loop, self._config, self._seeds)
        self._template = seeds.start.eval_shape(*self._start)
        self._warned: set[Any] = set()

    def drive(self, folder: Folder | None) -> None:
        """Trains to the plan's end. Whatever stops it earlier, the progress is saved."""
        self._folder = folder
        self._open()
        try:
            with tqdm(
                desc=self._run._title,
                total=max(turns(self._loop, self._plan.steps), self._turn) * self._loop.num_envs,
                initial=self._step,
                unit="step",
                unit_scale=True,
                disable=not self._plan.progress,
            ) as self._bar:
                while (end := self._iteration_end()) and self._iterate(end):
                    pass
        finally:
            self._save()
        self._publish()

    @property
    def _step(self) -> int:
        return int(self._turn * self._loop.num_envs)  # A user's sizes may be NumPy's.

    def _open(self) -> None:
        """Starts afresh, or from the folder's checkpoint."""
        latest = self._folder and self._folder.latest_checkpoint()
        if latest:
            state = checkpoints.restore(latest[1], "state", self._template.state)
            rest = checkpoints.restore(latest[1], "loop", self._template.replace(state=None))
            self._carry = rest.replace(state=state)
        else:
            self._carry = seeds.start(*self._start)
        self._turn = int(np.asarray(self._carry.clock)[0])

        if self._folder:
            # Rows past the checkpoint, and an iteration that lacks some seeds, will be made again.
            history = [row for row in self._folder.read_history() if row["step"] <= self._step]
            self._run.history = history[: len(history) - len(history) % len(self._seeds)]
            self._folder.rewrite_history(self._run.history)
        before = self._run.history[-1] if self._run.history else {}
        self._logged_turn = before.get("step", 0) // self._loop.num_envs
        self._seconds_before = before.get("time/total", 0.0)
        self._saved_step, self._saved_at = self._step, time.perf_counter()
        self._setup_seconds: float | None = None
        self._call_turns = 16

    def _iteration_end(self) -> int | None:
        """The turn at which the next row is due, or None when all is done."""
        last, every = max(turns(self._loop, self._plan.steps), self._turn), self._plan.eval_every
        if self._logged_turn >= last:
            return None
        # The first multiple of `every` that has not been passed, or has been reached with no row.
        passed = max(self._logged_turn, self._turn - 1) * self._loop.num_envs // every
        return min(turns(self._loop, (passed + 1) * every), last)

    def _iterate(self, end: int) -> bool:
        """Runs one iteration, and returns whether to go on."""
        compile_seconds = 0.0
        if self._setup_seconds is None:
            self._advance(0)
            self._publish()
            compile_seconds = self._setup_seconds = time.perf_counter() - self._began
            self._bar.unpause()

        first_step, training_seconds = self._step, 0.0
        while self._turn < end:
            training_seconds += self._train(end)
            if self._turn < end:
                self._save_if_due()
        trained = (self._step - first_step) * len(self._seeds)

        figures = self._publish()
        began = time.perf_counter()
        new = self._rows(figures)
        now = time.perf_counter()
        for row in new:
            row["time/compile"] = compile_seconds
            row["time/training"] = training_seconds
            row["time/evaluation"] = now - began
            row["time/total"] = self._seconds_before + now - self._began
            row["time/steps_per_second"] = trained / training_seconds if trained else np.nan
        self._log(new)
        self._warn(figures)
        self._save_if_due()

        # Each callback gets a Run of its own, which it may keep: later iterations leave it alone.
        answers = [callback(copy.copy(self._run)) for callback in self._plan.callbacks]
        return not any(_is_true(answer) for answer in answers)

    def _train(self, end: int) -> float:
        """Makes one compiled call towards `end`, and returns its seconds."""
        if every := self._plan.checkpoint_every:
            end = min(end, turns(self._loop, (self._step // every + 1) * every))
        length, began = min(self._call_turns, end - self._turn), time.perf_counter()
        self._advance(length)
        seconds = time.perf_counter() - began
        # The result does not depend on these lengths, so they are free to follow the clock.
        self._call_turns = max(1, min(int(length * _CALL_SECONDS / seconds), 16 * self._call_turns))
        self._bar.update(length * self._loop.num_envs)
        return seconds

    def _advance(self, length: int) -> None:
        clear = np.bool_(self._turn == self._logged_turn)
        with _uninterrupted():  # The call consumes the old carry, so its result must not be lost.
            self._carry = seeds.advance(self._loop, self._carry, np.int32(length), clear)
            self._turn += int(length)
        jax.block_until_ready(self._carry.clock)

    def _publish(self) -> dict[str, Any]:
        """Brings the Run's state up to date, and returns the loop's figures."""
        self._run._state, figures = seeds.report(self._carry)
        self._run.steps = self._step
        return jax.device_get(figures)

    def _rows(self, figures: Mapping[str, Any]) -> list[Row]:
        run, plan = self._run, self._plan
        if plan.eval_episodes:
            scores = seeds.score(self._loop, run.state, self._seeds, self._turn, plan.eval_episodes)
            scores = jax.device_get(scores)
        new = []
        for i, (seed, before) in enumerate(
            zip(run.seeds, run.latest or [{}] * len(run.seeds), strict=True)
        ):
            own = seeds.member(figures, i)
            row = {
                "step": self._step,
                "seed": seed,
                "updates": int(own["updates"]),
                "episodes": before.get("episodes", 0)
                + int(own["episodes"]["episode_return"]["count"]),
                **rows.training(own),
            }
            if plan.eval_episodes:
                row |= rows.evaluation(seeds.member(scores, i))
            if plan.evaluators:
                rows.add_evaluators(row, plan.evaluators, seeds.member(run.state, i), self._turn)
            new.append(row)
        return new

    def _log(self, new: list[Row]) -> None:
        with _uninterrupted():
            self._run.history = self._run.history + new
            self._logged_turn = self._turn
            if self._folder:
                self._folder.append_history(new)
        key = (
            "evaluation/return_mean" if self._plan.eval_episodes else "training/episode_return_mean"
        )
        self._bar.set_postfix_str(f"return {interquartile_mean([row[key] for row in new]):.1f}")

    def _warn(self, figures: Mapping[str, Any]) -> None:
        notes = {
            seed: f"seed {seed} diverged: its parameters are not finite at step {self._step}"
            for seed in self._seeds[~figures["finite"]]
        }
        length = getattr(self._run.config, "decay_updates", None)
        ends_at_zero = length is not None and getattr(self._run.config, "decay_to", 0) == 0
        if ends_at_zero and figures["updates"].max() > length:
            notes["decay"] = (
                f"the learning rate reached 0 after config.decay_updates = {length} updates, "
                "so further steps learn nothing"
            )
        for topic in notes.keys() - self._warned:
            warnings.warn(notes[topic], RuntimeWarning, stacklevel=5)
        self._warned |= notes.keys()

    def _save_if_due(self) -> None:
        if every := self._plan.checkpoint_every:
            due = self._step // every > self._saved_step // every
        else:
            due = time.perf_counter() - self._saved_at >= _CHECKPOINT_SECONDS
        if due:
            self._save()

    def _save(self) -> None:
        if self._folder and self._step > self._saved_step:
            parts = {"state": self._carry.state, "loop": self._carry.replace(state=None)}
            self._folder.save_checkpoint(self._step, parts)
        self._saved_step, self._saved_at = self._step, time.perf_counter()


def _is_true(answer: Any) -> bool:
    """Only a boolean counts, so that a callback which happens to return something stops nothing."""
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
    return is_boolean and bool(answer)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C until the block ends."""
    if threading.current_thread() is not threading.main_thread() or not callable(
        signal.getsignal(signal.SIGINT)
    ):
        yield
        return
    heard = []
    handler = signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if heard:
            signal.raise_signal(signal.SIGINT)
