"""What `train` and `load` return."""

import copy
import dataclasses
import functools
import inspect
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np

from jaxrl._helpers import pages
from jaxrl._helpers.extras import need
from jaxrl._helpers.trees import take
from jaxrl.data.fingerprints import Fingerprint
from jaxrl.envs import parameters
from jaxrl.experiment.history import plots, soundness, summaries, sweeps
from jaxrl.experiment.history.best import Best
from jaxrl.experiment.history.history import History, Row
from jaxrl.experiment.storage.progress import Kept, Progress
from jaxrl.loggers import Writer
from jaxrl.types import Policy

_MOST_SHOWN = 8
_FIXED = ("steps", "out", "algorithm", "config", "env", "interrupted")

# Takes what training has come to, and gives the Run that shows it.
Deliver = Callable[["Result"], "Run"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """What training or loading came to. `Run` documents the fields that it shows as they are.

    Attributes:
        best: What `keep_best` has kept, if it is in use.
        kept: What `keep_at` has kept.
        learned_from: A fingerprint of the data that it learned from, if any.
        reading: The arguments with which that was loaded, if it was a table.
        problem: Why `load` could not rebuild the state. Any `state` is then fit only to act.
        writer: The run's loggers.
        unsaved: All of its progress, if no checkpoint holds that.
        resume: Trains on, given `train`'s changed arguments. None for a part of a run.
    """

    history: History
    steps: int = 0
    out: pathlib.Path | None = None
    algorithm: Any = None
    config: Any = None
    env: Any = None
    interrupted: bool = False
    state: Any = None
    best: Best | None = None
    kept: Kept = dataclasses.field(default_factory=dict)
    learned_from: Fingerprint | None = None
    reading: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    problem: Exception | None = None
    writer: Writer = dataclasses.field(default_factory=Writer)
    unsaved: Progress | None = None
    resume: Callable[[Mapping[str, Any], Deliver, bool], "Run"] | None = None


class Run:
    """A training run of one or more members. `jaxrl.train` and `jaxrl.load` make them.

    A member is a seed, or in a sweep, a seed at one combination of the values.

    Attributes:
        steps: The env steps per member at which `state` was taken (their mean, if they differ);
            or for a run on data, the updates.
        history: A dict for each member and iteration, or episode. NaN means not measured.
        out: The folder that holds the run, if any.
        algorithm: The algorithm. Like `config` and `env`, None if `load` could not rebuild it.
        config: The config, with no leading axis. In a sweep it is the first member's.
        env: The env, as it was passed if it steps on the host.
        interrupted: Whether Ctrl-C or SIGTERM stopped the last training.
    """

    steps: int
    out: pathlib.Path | None
    algorithm: Any
    config: Any
    env: Any
    interrupted: bool

    def __init__(self, result: Result) -> None:
        self._show(result)

    @property
    def seeds(self) -> list[int]:
        """The seeds."""
        return list(self._result.history.members.seeds)

    @property
    def sweep(self) -> dict[str, list[Any]]:
        """The values of each setting that is swept."""
        return {name: list(values) for name, values in self._result.history.members.values.items()}

    @property
    def members(self) -> list[dict[str, Any]]:
        """Each member's swept settings and `seed`, in the order of the state's leading axis."""
        return self._result.history.members.labels

    @property
    def state(self) -> Any:
        """The algorithm's state, with a leading axis of members even if there is only one."""
        if self._result.problem is not None:
            raise self._result.problem
        return self._result.state

    @property
    def latest(self) -> list[Row]:
        """The last iteration's rows of history, one per member."""
        return history_of(self).latest

    @property
    def failed(self) -> list[dict[str, Any]]:
        """Each member that diverged, with the `step` of the first row that showed it."""
        return history_of(self).failed

    @property
    def best(self) -> "Run":
        """A Run of the states that `keep_best` kept. Its history is the row of each."""
        self._check_policy()
        if (best := self._result.best) is None or not best.rows:
            raise ValueError("this run has no best state: that takes keep_best, and an iteration")
        rows = [self.history[i] for i in best.rows]
        return self._part(
            history=dataclasses.replace(self._result.history, rows=rows),
            steps=sum(row["step"] for row in rows) // len(rows),
            state=best.state,
            best=None,
            kept={},
        )

    @property
    def checkpoints(self) -> "dict[int, Run]":
        """By its steps, a Run of each state that `keep_at` kept, with the history up to there."""
        self._check_policy()
        runs = {}
        for rows, state in sorted(self._result.kept.items()):
            history = dataclasses.replace(self._result.history, rows=self.history[:rows])
            steps = sum(row["step"] for row in history.latest) // len(history.latest)
            now = jax.device_put(state())
            runs[steps] = self._part(history=history, steps=steps, state=now, best=None, kept={})
        return runs

    def select(self, **choices: Any) -> "Run":
        """A Run of some members, as in `run.select(learning_rate=1e-3, seed=2)`.

        An env's number goes by its own name, as in `gravity=5`. The `env` that results has it.
        """
        history, best = history_of(self), self._result.best
        members, places = history.members.narrowed(choices)
        return self._part(
            history=history.select(choices),
            env=None if self.env is None else _env_of(self.env, members),
            config=self.config and members.config_of(self.config, members.points[0]),
            state=take(self._result.state, np.array(places)),
            best=best and best.select(places),
            kept={
                rows // len(self.members) * len(places): functools.partial(_some, state, places)
                for rows, state in self._result.kept.items()
            },
        )

    def policy(self, seed: int | None = None, **options: Any) -> Policy:
        """Returns the first member's policy, or the first's of one seed. In a sweep, see `select`.

        Args:
            seed: One of `seeds`: a value, not a position.
            **options: Passed to the algorithm's `policy`, such as `explore=True`.

        Raises:
            ValueError: If that member has diverged.
        """
        self._check_policy()
        for name in options.keys() & self.sweep.keys():
            if name not in inspect.signature(self.algorithm.policy).parameters:
                raise TypeError(f"{name} is swept; choose with run.select({name}=...).policy()")
        place = self._result.history.members.narrowed({} if seed is None else {"seed": seed})[1][0]
        if not self._are_sound()[place]:
            raise ValueError(
                f"{sweeps.name_of(self.members[place])} has diverged, so its policy is broken. "
                "run.policies() has those of any other members, run.best what keep_best kept, and "
                "jaxrl.load(out) any checkpoint from before all diverged"
            )
        return self._policy(place, options)

    def policies(self, **options: Any) -> dict[str, Policy]:
        """Returns each member's policy by a name such as "seed 0", but for those that diverged.

        Args:
            **options: Passed to the algorithm's `policy`.
        """
        self._check_policy()
        failed, names = summaries.failures(history_of(self)), map(sweeps.name_of, self.members)
        is_sound = self._are_sound()
        kept = ((i, name) for i, name in enumerate(names) if is_sound[i] and name not in failed)
        return {name: self._policy(i, options) for i, name in kept}

    def resume(self, **changes: Any) -> "Run":
        """Goes on training in place, and returns this run. It needs no `out`.

        Args:
            **changes: Arguments of `train` that differ from the run's, such as a larger total of
                `steps`, or a new `out`. After `load`, give any `data` and hooks again.
        """
        return self._go_on(changes, self._show, as_fork=False)

    def fork(self, **changes: Any) -> "Run":
        """Returns a new run that goes on from this one's weights, optimiser, replay and history.

        Args:
            **changes: As for `resume`, and also some settings in `config`, other `schedules`,
                another `opponent`, or the `env` with other numbers or code. `steps` is a total. The
                fork has only the `out` and the `loggers` that you give it.
        """
        return self._go_on(changes, Run, as_fork=True)

    @property
    def forks(self) -> list[dict[str, Any]]:
        """Each fork in the history: its `step`, its `changes` as text, and its `parent`'s id."""
        return copy.deepcopy(self._result.history.settings.get("forks", []))

    def _go_on(self, changes: Mapping[str, Any], deliver: Deliver, *, as_fork: bool) -> "Run":
        if self._result.resume is None:
            raise ValueError(
                "only a whole run can be resumed or forked; start another from this with "
                "train(state=run.state)"
            )
        if self.algorithm is None or self.config is None:
            raise self._result.problem or ValueError("this run has no algorithm and config")
        return self._result.resume(changes, deliver, as_fork)

    def log(self, values: Mapping[str, Any]) -> None:
        """In a callback, gives numbers or arrays to the run's loggers, at the current step."""
        self._result.writer.log(values, self.steps)

    def to_pandas(self) -> Any:
        """The history as a DataFrame."""
        return need("pandas", "DataFrames", "tables").DataFrame(self.history)

    def plot(
        self,
        metric: str | Sequence[str] | None = None,
        *,
        path: str | os.PathLike[str] | None = None,
        ax: Any = None,
    ) -> Any:
        """Draws a learning curve: each seed, and the interquartile mean of several.

        Args:
            metric: A key of `history`. By default the evaluation and training returns, with a
                line for each target return; or, if there are none, the loss. A sweep has a line
                for each combination of values, of one metric. A list gives a panel for each key.
            path: Where to save the figure, in the format that its suffix names.
            ax: Matplotlib axes to draw on; by default those of a new figure. For a list of
                metrics, as many axes.

        Returns:
            The axes, or for a list of metrics a tuple of them.
        """
        if isinstance(metric, list | tuple):
            return plots.panels(history_of(self), metric, path, ax)
        return plots.learning_curve(history_of(self), cast(str | None, metric), path, ax)

    def __repr__(self) -> str:
        parts = [self._result.history.title, f"seeds={self.seeds}"]
        parts += [f"sweep={self.sweep}"] * bool(self.sweep) + [f"steps={self.steps}"]
        if self.out is not None:
            is_below = self.out.is_relative_to(here := pathlib.Path.cwd())
            parts.append(f"out={str(self.out.relative_to(here) if is_below else self.out)!r}")
        parts += ["interrupted"] * self.interrupted
        failures = summaries.failures(history_of(self))
        parts += [f"{name} failed by step {step}" for name, step in failures.items()]
        return f"Run({', '.join(parts)})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """In a notebook, each member's latest score follows."""
        texts = summaries.members(history_of(self))
        printer.text("\n".join([repr(self), *texts[:_MOST_SHOWN], *_and_more(texts)]))

    def _repr_html_(self) -> str:
        header, *rows = summaries.table(history_of(self))
        parts = [pages.element("code", repr(self)), pages.table([header, *rows[:_MOST_SHOWN]])]
        return pages.for_notebook(parts, _and_more(rows))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED:
            raise AttributeError(
                f"run.{name} tells of the run, and assigning to it would change nothing. For other "
                "steps or out, call run.resume; for all else, jaxrl.train(state=run.state, ...)"
            )
        super().__setattr__(name, value)

    def _show(self, result: Result) -> "Run":
        self._result = result
        self.history: list[Row] = list(result.history.rows)
        vars(self).update({name: getattr(result, name) for name in _FIXED})
        return self

    def _are_sound(self) -> Any:
        arrays = soundness.vital_arrays(self._result.state)
        return soundness.are_finite(arrays, len(self._result.history.members))

    def _policy(self, place: int, options: Mapping[str, Any]) -> Policy:
        policy: Policy = self.algorithm.policy(take(self._result.state, place), **options)
        if isinstance(policy, Policy):  # These are no fields, so no program depends on them.
            result, member = self._result, sweeps.name_of(self.members[place])
            name = f"{result.history.settings['algorithm']['name']}, {member}, step {self.steps:,}"
            vars(policy).update(_learned_from=result.learned_from, _reading=result.reading)
            vars(policy)["_name"] = name if self.out is None else f"{self.out.name} ({name})"
        return policy

    def _check_policy(self) -> None:
        if self._result.problem is not None and self._result.state is None:
            raise self._result.problem

    def _part(self, **changes: Any) -> "Run":
        return copy.copy(self)._show(
            dataclasses.replace(self._result, unsaved=None, resume=None, **changes)
        )


def _and_more(members: Sequence[Any]) -> list[str]:
    """A line on the members that are not shown, if there are any."""
    more = len(members) - _MOST_SHOWN
    return [f"… and {more} more: see jaxrl.compare(run)"] * (more > 0)


def _env_of(env: Any, members: sweeps.Members) -> Any:
    """The env, with those swept numbers that some members share."""
    shared = {name: x[0] for name, x in sweeps.of_env(members.values).items() if len(x) == 1}
    return parameters.with_numbers(env, shared)


def _some(state: Callable[[], Any], places: Sequence[int]) -> Any:
    return take(state(), np.array(places))


def history_of(run: Run) -> History:
    """A run's history, with any changes that its user has made to the rows."""
    return dataclasses.replace(run._result.history, rows=run.history)
