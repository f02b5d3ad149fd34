"""What `train` and `load` return."""

import os
import pathlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxrl.experiment import plots
from jaxrl.experiment.folder import Row
from jaxrl.trees import take
from jaxrl.types import Policy

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Run:
    """A training run of one or more seeds. `jaxrl.train` and `jaxrl.load` make them.

    Attributes:
        seeds: The seeds, in the order of the state's leading axis.
        steps: The env steps per seed at which `state` was taken (their mean, if they differ); or
            for a run on data, the updates.
        history: A dict for each seed and iteration, or episode. NaN means not measured.
        out: The folder that holds the run, if any.
        algorithm: The algorithm. Like `config` and `env`, None if `load` could not rebuild it.
        config: The config, with no seed axis.
        env: The env, as it was passed if it steps on the host.
    """

    def __init__(self, settings: Mapping[str, Any], out: pathlib.Path | None) -> None:
        self.seeds: list[int] = settings["seeds"]
        self.steps = 0
        self.history: list[Row] = []
        self.out = out
        self.algorithm: Any = None
        self.config: Any = None
        self.env: Any = None
        place = settings["env"]["name"] if "env" in settings else "offline data"
        self._title, self._unit = f"{settings['algorithm']['name']} on {place}", settings["budget"]
        steps = "updates" if "data" in settings else "env steps"
        self._across = steps if self._unit == "step" else self._unit
        self._state: Any = None
        self._problem: Exception | None = None

    @property
    def state(self) -> Any:
        """The algorithm's state, with a leading seed axis even for one seed."""
        if self._problem is not None:
            raise self._problem
        return self._state

    @property
    def latest(self) -> list[Row]:
        """The last iteration's rows of history, one per seed."""
        whole = len(self.history) - len(self.history) % len(self.seeds)
        return self.history[max(whole - len(self.seeds), 0) : whole]

    def policy(self, seed: int | None = None, **options: Any) -> Policy:
        """Returns one seed's policy, by default the first's.

        Args:
            seed: One of `seeds`: a value, not a position.
            **options: Passed to the algorithm's `policy`, such as `explore=True`.
        """
        if seed is not None and seed not in self.seeds:
            raise ValueError(f"seed must be one of this run's, {self.seeds}, got {seed!r}")
        state = take(self.state, 0 if seed is None else self.seeds.index(seed))
        return self.algorithm.policy(state, **options)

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
                line for each target return; or, if there are none, the loss.
            path: Where to save the figure, in the format that its suffix names.
            ax: Matplotlib axes to draw on; by default those of a new figure.
        """
        labels = {"title": self._title, "xlabel": self._across}
        return plots.learning_curve(self.history, labels, self._unit, metric, path, ax)

    def __repr__(self) -> str:
        where = "" if self.out is None else f", out={str(self.out)!r}"
        return f"Run({self._title}, seeds={self.seeds}, steps={self.steps}{where})"
