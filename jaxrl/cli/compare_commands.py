"""`jaxrl compare` and `jaxrl plot`, which read the histories of saved runs."""

import dataclasses
import pathlib
import re
from typing import Any

import tyro

import jaxrl
from jaxrl._helpers import figures
from jaxrl.cli import lookup, results


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Runs:
    """The flags that name some saved runs.

    Attributes:
        runs: The runs' folders. Write LABEL=FOLDER to name one, or to pool several.
        normalize: For runs in several envs, the scores that count as 0 and 1: CartPole-v1=20,500.
        best: Take the rows that --keep-best kept, and not the last ones.
        json: Print the results as JSON.
    """

    runs: tyro.conf.Positional[tuple[str, ...]]
    normalize: tuple[str, ...] = ()
    best: bool = False
    json: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Compare(_Runs):
    """Prints each run's interquartile mean over its seeds, with an interval.

    Attributes:
        metric: A key of the history; by default the return, or the loss.
        plot: An image file for the learning curves and the scores.
        confidence: The share of the bootstrap's resamples that an interval holds.
    """

    metric: str | None = None
    plot: pathlib.Path | None = None
    confidence: float = 0.95


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Plot(_Runs):
    """Draws a run's learning curve; or compares several runs, or a sweep, and prints a table.

    Attributes:
        out: The image file; by default plot.png, if that is free.
        metric: A key of the history, or for one run several with commas between them; by default
            the return, or the loss.
    """

    out: pathlib.Path | None = None
    metric: str | None = None


def compare(argv: list[str]) -> None:
    """Runs the command."""
    flags = tyro.cli(_Compare, args=argv, prog="jaxrl compare")
    if flags.plot is not None:
        figures.check_format("--plot", flags.plot)
    _compare(flags, _loaded(flags, keeps_label=True), flags.plot, flags.confidence)


def plot(argv: list[str]) -> None:
    """Runs the command."""
    flags = tyro.cli(_Plot, args=argv, prog="jaxrl plot")
    figures.check_format("--out", out := results.file(flags.out, "plot.png"))
    runs = _loaded(flags)
    is_key = isinstance(runs, jaxrl.Run) and any(flags.metric in row for row in runs.history)
    metrics = flags.metric.split(",") if flags.metric and not is_key else [flags.metric]
    if isinstance(runs, jaxrl.Run) and (not runs.sweep or len(metrics) > 1):
        runs.plot(metrics if len(metrics) > 1 else flags.metric, path=out)  # type: ignore[arg-type]
        results.show(f"Plot: {out}", {"plot": out}, as_json=flags.json)
    else:
        _compare(flags, runs, out)


def _loaded(flags: _Runs, keeps_label: bool = False) -> jaxrl.Run | dict[str, list[jaxrl.Run]]:
    """The one run that is named, or the runs by label."""
    if not flags.runs:
        raise ValueError("give the folder of a run, or of several")
    runs: dict[str, list[jaxrl.Run]] = {}
    for given in flags.runs:
        named = None if pathlib.Path(given).exists() else re.fullmatch(r"([^=]+)=(.+)", given)
        label, folder = named.groups() if named else (given.rstrip("/"), given)
        runs.setdefault(label, []).append(run := lookup.run(folder, flags.best))
    return run if len(flags.runs) == 1 and not (named and keeps_label) else runs


def _compare(
    flags: _Compare | _Plot, runs: Any, image: pathlib.Path | None, confidence: float = 0.95
) -> None:
    scales: Any = lookup.numbers("--normalize", flags.normalize, "Env-v1=20,500", as_is=True)
    found = jaxrl.compare(runs, flags.metric, normalize=scales or None, confidence=confidence)
    text, scores = str(found), [{"label": k} | dataclasses.asdict(x) for k, x in found.items()]
    if image is not None:
        found.plot(path=image)
        text += f"\nPlot: {image}"
    document = {"metric": found.metric, "confidence": confidence, "scores": scores, "plot": image}
    results.show(text, document, as_json=flags.json)
