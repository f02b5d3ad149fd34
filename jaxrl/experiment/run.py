"""What `train` and `load` return."""

import copy
import dataclasses
import inspect
import os
import pathlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.experiment import plots, summaries
from jaxrl.experiment.best import Best
from jaxrl.experiment.folder import Row
from jaxrl.experiment.members import Members
from jaxrl.experiment.progress import Progress
from jaxrl.extras import need
from jaxrl.loggers import Writer
from jaxrl.trees import take
from jaxrl.types import Policy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_SHOWN = 8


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

    def __init__(self, settings: Mapping[str, Any], out: pathlib.Path | None) -> None:
        self.steps = 0
        self.history: list[Row] = []
        self.out = out
        self.algorithm: Any = None
        self.config: Any = None
        self.env: Any = None
        self.interrupted = False
        self._settings, self._members = settings, Members(settings["seeds"], settings["sweep"])
        self._place = settings["env"]["name"] if "env" in settings else "offline data"
        self._title = f"{settings['algorithm']['name']} on {self._place}"
        self._unit, steps = settings["budget"], "updates" if "data" in settings else "env steps"
        self._across = steps if self._unit == "step" else self._unit
        self._state: Any = None
        self._problem: Exception | None = None
        self._best: Best | None = None
        self._writer = Writer()
        # What `resume` needs: the arguments of `train`, and whatever no checkpoint holds.
        self._arguments: Mapping[str, Any] | None = None
        self._progress: Progress | None = None

    @property
    def seeds(self) -> list[int]:
        """The seeds."""
        return list(self._members.seeds)

    @property
    def sweep(self) -> dict[str, list[float]]:
        """The values of each setting that is swept."""
        return {name: list(values) for name, values in self._members.sweep.items()}

    @property
    def members(self) -> list[dict[str, Any]]:
        """Each member's swept settings and `seed`, in the order of the state's leading axis."""
        return self._members.labels

    @property
    def state(self) -> Any:
        """The algorithm's state, with a leading axis of members even if there is only one."""
        if self._problem is not None:
            raise self._problem
        return self._state

    @property
    def latest(self) -> list[Row]:
        """The last iteration's rows of history, one per member."""
        return self.history[-len(self._members) :]

    @property
    def failed(self) -> list[dict[str, Any]]:
        """Each member that diverged, with the `step` of the first row that showed it."""
        found, count = [], len(self._members)
        for i, label in enumerate(self.members):
            steps = [row["step"] for row in self.history[i::count] if row.get("diverged")]
            found += [label | {"step": step} for step in steps[:1]]
        return found

    @property
    def best(self) -> "Run":
        """A Run of the states that `keep_best` kept. Its history is the row of each."""
        if self._problem is not None:
            raise self._problem
        if self._best is None or not self._best.rows:
            raise ValueError("this run has no best state: that takes keep_best, and an iteration")
        run = self._view([self.history[i] for i in self._best.rows])
        run._state, run._best = self._best.state, None
        run.steps = sum(row["step"] for row in run.history) // len(run.history)
        return run

    def select(self, **choices: float) -> "Run":
        """A Run of some members, as in `run.select(learning_rate=1e-3, seed=2)`."""
        members, places = self._members.narrowed(choices)
        count, index = len(self._members), np.array(places)
        starts = range(0, len(self.history), count)
        run = self._view([self.history[start + i] for start in starts for i in places])
        run._members, run._state = members, take(self._state, index)
        run.config = self.config and self._config_of(members.points[0])
        if self._best and self._best.rows:
            turns = [self._best.rows[i] // count for i in places]
            rows = [turn * len(places) + i for i, turn in enumerate(turns)]
            run._best = Best(self._best.rule, rows, take(self._best.state, index))
        return run

    def policy(self, seed: int | None = None, **options: Any) -> Policy:
        """Returns the first member's policy, or the first's of one seed. In a sweep, see `select`.

        Args:
            seed: One of `seeds`: a value, not a position.
            **options: Passed to the algorithm's `policy`, such as `explore=True`.
        """
        for name in options.keys() & self.sweep.keys():
            if name not in inspect.signature(self.algorithm.policy).parameters:
                raise TypeError(f"{name} is swept; choose with run.select({name}=...).policy()")
        place = self._members.narrowed({} if seed is None else {"seed": seed})[1][0]
        state = take(self.state, place)
        return self.algorithm.policy(state, **options)

    def resume(self, **changes: Any) -> "Run":
        """Goes on training in place, and returns this run. It needs no `out`.

        Args:
            **changes: Arguments of `train` that differ from the run's, such as a larger total of
                `steps`, or a new `out`. After `load`, give any `data` and hooks again.
        """
        from jaxrl.experiment import training  # Which imports this module.

        if self._arguments is None:
            raise ValueError(
                "only a whole run can be resumed; start another from this with "
                "train(state=run.state)"
            )
        if self.algorithm is None or self.config is None:
            raise self._problem or ValueError("this run has no algorithm and config")
        return training.resume(self, self._arguments, changes)

    def log(self, values: Mapping[str, Any]) -> None:
        """In a callback, gives numbers or arrays to the run's loggers, at the current step."""
        self._writer.log(values, self.steps)

    def to_pandas(self) -> Any:
        """The history as a DataFrame."""
        return need("pandas", "DataFrames", "tables").DataFrame(self.history)

    def plot(
        self,
        metric: str | None = None,
        *,
        path: str | os.PathLike[str] | None = None,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draws a learning curve: each seed, and the interquartile mean of several.

        Args:
            metric: A key of `history`. By default the evaluation and training returns, with a
                line for each target return; or, if there are none, the loss. A sweep has a line
                for each combination of values, of one metric.
            path: Where to save the figure, in the format that its suffix names.
            ax: Matplotlib axes to draw on; by default those of a new figure.
        """
        return plots.learning_curve(self, metric, path, ax)

    def __repr__(self) -> str:
        parts = [self._title, f"seeds={self.seeds}"]
        parts += [f"sweep={self.sweep}"] * bool(self.sweep) + [f"steps={self.steps}"]
        if self.out is not None:
            is_below = self.out.is_relative_to(here := pathlib.Path.cwd())
            parts.append(f"out={str(self.out.relative_to(here) if is_below else self.out)!r}")
        parts += ["interrupted"] * self.interrupted
        parts += [f"{name} failed by step {at}" for name, at in summaries.failures(self).items()]
        return f"Run({', '.join(parts)})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """In a notebook, each member's latest score follows."""
        texts = summaries.members(self)
        if len(texts) > _MOST_SHOWN:
            texts[_MOST_SHOWN:] = [f"… and {len(texts) - _MOST_SHOWN} more: see jaxrl.compare(run)"]
        printer.text("\n".join([repr(self), *texts]))

    def _by_point(self) -> list[tuple[dict[str, float], "Run"]]:
        """The seeds of each combination of values, by the values that tell it apart."""
        varied = [name for name, values in self.sweep.items() if len(values) > 1]
        if not varied:
            return [({}, self)]
        points = [{name: point[name] for name in varied} for point in self._members.points]
        stateless = copy.copy(self)
        stateless._state = stateless._best = None
        return [(point, stateless.select(**point)) for point in points]

    def _config_of(self, label: Mapping[str, Any]) -> Any:
        return dataclasses.replace(self.config, **{name: label[name] for name in self.sweep})

    def _view(self, history: list[Row]) -> "Run":
        run = copy.copy(self)
        run.history, run._arguments, run._progress = history, None, None
        return run
