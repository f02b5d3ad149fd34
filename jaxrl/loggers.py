"""Metrics for TensorBoard, Weights & Biases, or a logger of your own."""

import itertools
import math
import os
import pathlib
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self, runtime_checkable

import jax
import numpy as np

from jaxrl._helpers.alerts import Alerts
from jaxrl._helpers.checks import check_size
from jaxrl._helpers.extras import need

__all__ = ["Logger", "TensorBoard", "WandB", "Writer"]


@runtime_checkable
class Logger(Protocol):
    """Anything with these two methods."""

    def log(self, values: Mapping[str, Any], step: int, member: str) -> None:
        """Takes numbers, and NumPy vectors to show as histograms. None of them is NaN.

        `member` tells a run's members apart, as in "learning_rate=0.01,seed=3". It is empty if
        there is only one, and for values about the whole run.
        """

    def close(self) -> None:
        """Finishes writing. If the run is resumed, `log` is called again afterwards."""


class Writer:
    """Passes values to any number of loggers, and keeps the step for them.

    A logger that fails gives one warning, and is tried again each time. In a `with` block, the
    loggers are closed at the end.

    Attributes:
        step: The step of values that are given none. Logging never changes it.
    """

    def __init__(self, *loggers: Logger) -> None:
        for logger in loggers:
            if isinstance(logger, type) or not isinstance(logger, Logger):
                raise TypeError(f"each of loggers must have `log` and `close`, got {logger!r}")
        self.step = 0
        self._loggers, self._alert = loggers, Alerts()

    def log(self, values: Mapping[str, Any], step: int | None = None, member: str = "") -> None:
        """Logs numbers as scalars, and arrays as histograms. What is not finite is left out."""
        if not isinstance(values, Mapping):
            raise TypeError(f"values must map names to numbers or arrays, got {values!r}")
        step = self.step if step is None else step
        check_size("step", step, 0, 2**63 - 1)
        if self._loggers:
            plain = {name: _finite(name, value) for name, value in values.items()}
            known = {name: value for name, value in plain.items() if value is not None}
            self._each(lambda logger: logger.log(dict(known), int(step), member))

    def close(self) -> None:
        """Closes every logger."""
        self._each(lambda logger: logger.close())

    def _begin(self, settings: Mapping[str, Any], out: pathlib.Path | None) -> None:
        """Tells the loggers that keep such things what run they are for."""
        self._each(lambda logger: getattr(logger, "_begin", lambda *_: None)(settings, out))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _each(self, call: Callable[[Logger], None]) -> None:
        for i, logger in enumerate(self._loggers):
            try:
                call(logger)
            except Exception as error:
                self._alert(i, f"the logger {type(logger).__name__} failed with {error!r}")


class TensorBoard:
    """Writes event files, in a folder for each member. It needs the `tensorboard` extra.

    Args:
        path: The folder. If another run's events are there, these go into `run2` below it, or
            `run3`. A run that is resumed replaces its own, from the first logged step on.
        charts: Scalars to draw together, as `{category: {title: [name, …]}}`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        charts: Mapping[str, Mapping[str, Sequence[str]]] | None = None,
    ) -> None:
        self._library = need("tensorboardX", "TensorBoard logs", "tensorboard")
        self._path = pathlib.Path(path).expanduser().absolute()
        self._layout = {
            category: {title: ["Multiline", list(names)] for title, names in own.items()}
            for category, own in (charts or {}).items()
        }
        self._files: dict[str, Any] = {}
        self._run = secrets.token_hex(8)

    def log(self, values: Mapping[str, Any], step: int, member: str) -> None:
        if member not in self._files:
            self._files[member] = self._open(self._folder(member), step)
        summary = self._library.summary
        for name, value in values.items():
            make = summary.scalar if np.ndim(value) == 0 else _histogram(summary)
            self._add(self._files[member], step, summary=make(name, value))
        self._files[member].flush()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _begin(self, settings: Mapping[str, Any], out: pathlib.Path | None) -> None:
        self._run = settings["id"]

    def _folder(self, member: str) -> pathlib.Path:
        """The first that has this run's events, or none. A file's name ends in its run's id."""
        for number in itertools.count(1):
            folder = self._path / (f"run{number}" if number > 1 else "") / member
            names = [file.name for file in folder.glob("*tfevents*")]
            if not names or any(name.endswith(self._run) for name in names):
                break
        return folder

    def _open(self, folder: pathlib.Path, step: int) -> Any:
        # The library's SummaryWriter writes from a thread, and hangs once that has failed.
        folder.mkdir(parents=True, exist_ok=True)
        suffix = f".{len(os.listdir(folder)):05}.{secrets.token_hex(4)}.{self._run}"
        file = self._library.event_file_writer.EventsWriter(str(folder / "events"), suffix)
        self._add(file, step, session_log={"status": "START"})
        if self._layout:
            self._add(file, step, summary=self._library.summary.custom_scalars(self._layout))
        return file

    def _add(self, file: Any, step: int, **content: Any) -> None:
        file.write_event(
            self._library.proto.event_pb2.Event(wall_time=time.time(), step=step, **content)
        )


class WandB:
    """Logs to Weights & Biases. It needs the `wandb` extra.

    Keys are spelled with letters, digits and underscores alone, as W&B needs them to sort and to
    filter: `evaluation_return_mean`, or with several members `evaluation_return_mean_seed_3`. In
    `train` it gets the run's settings as its config, and a run that resumes from its folder goes
    on in the same W&B run.

    If a W&B run is active, and no options are given, it logs there and leaves that run open.

    Args:
        **options: Those of `wandb.init`, such as `project`, `config` or `mode="offline"`.
    """

    def __init__(self, **options: Any) -> None:
        self._library = need("wandb", "Weights & Biases logs", "wandb")
        self._options = options
        self._run: Any = None
        self._settings: dict[str, Any] = {}
        self._note: pathlib.Path | None = None
        # W&B's id for each run of `train` that this has served.
        self._ids: dict[Any, str] = {}
        self._serving: Any = None
        self._keys: dict[tuple[str, str], str] = {("step", ""): "step"}

    def log(self, values: Mapping[str, Any], step: int, member: str) -> None:
        if self._run is None:
            self._open()
        entries = {
            self._key(name, member): self._library.Histogram(value) if np.ndim(value) else value
            for name, value in values.items()
        }
        self._run.log(entries | {"step": step})

    def close(self) -> None:
        run, self._run = self._run, None
        if run is not None and self._is_ours:
            run.finish()

    def _begin(self, settings: Mapping[str, Any], out: pathlib.Path | None) -> None:
        names = {name: settings[name]["name"] for name in ("algorithm", "env") if name in settings}
        members = {name: settings[name] for name in ("seeds", "sweep") if settings[name]}
        self._settings = {**settings["config"], **settings["loop"], **names, **members}
        self._serving = settings["id"] or out
        self._note = None if out is None else out / "wandb_id.txt"

    def _key(self, name: str, member: str) -> str:
        """Names that would be spelled alike are numbered, in the order in which they came."""
        if (name, member) not in self._keys:
            numbers = member.replace(".", "p").replace("-", "m")
            key = re.sub(r"\W", "_", f"{name}_{numbers}" if member else name, flags=re.ASCII)
            key, taken = re.sub(r"^(?=\d|$)", "_", key), set(self._keys.values())
            spellings = (f"{key}_{i}" if i > 1 else key for i in itertools.count(1))
            self._keys[name, member] = next(own for own in spellings if own not in taken)
        return self._keys[name, member]

    def _open(self) -> None:
        id = self._ids.get(self._serving)
        self._is_ours = bool(self._options or id) or self._library.run is None
        if self._is_ours:
            if self._note and self._note.exists():
                id = self._note.read_text("utf-8").strip()
            earlier = {"id": id, "resume": "allow"} if id else {}
            self._run = self._library.init(**{"reinit": "create_new"} | earlier | self._options)
            self._ids[self._serving] = self._run.id
            if self._note:
                self._note.write_text(self._run.id, "utf-8")
        else:
            self._run = self._library.run
        self._run.config.setdefaults(self._settings)
        # W&B drops a value whose own step is not the highest so far, as a slower member's may be.
        self._run.define_metric("*", step_metric="step")


def _histogram(summary: Any) -> Callable[[str, Any], Any]:
    return lambda name, values: summary.histogram(name, values, bins=30)


def _finite(name: str, value: Any) -> Any:
    """A float, a vector of floats, or None if nothing is left."""
    array = np.asarray(value)
    if not (jax.dtypes.issubdtype(array.dtype, np.number) or array.dtype == bool):
        raise TypeError(f"values[{name!r}] must be a number or an array, got {value!r}")
    array = array.astype(np.float64)
    if array.ndim == 0:
        return float(array) if math.isfinite(array) else None
    return array[finite] if (finite := np.isfinite(array)).any() else None
