"""`jaxrl compare` and `jaxrl plot`, which read the histories of saved runs."""

import dataclasses
import pathlib
import re
from typing import Any

import tyro

import jaxrl
from jaxrl._helpers import figures
from jaxrl._helpers.checks import check_choice
from jaxrl._helpers.extras import need
from jaxrl.cli import lookup, results
from jaxrl.data.files.places import drafting
from jaxrl.experiment.run import history_of
from jaxrl.spaces import listed

_COLUMNS = ["label", "env", "score"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Runs:
    """The flags that name some saved runs.

    Attributes:
        runs: The runs' folders. Write LABEL=FOLDER to name one, or to pool several; and
            LABEL=ENV=FOLDER to name its variant of an env too.
        normalize: For runs in several envs, the scores that count as 0 and 1: CartPole-v1=20,500.
        best: Take the rows that --keep-best kept, and not the last ones.
        json: Print the results as JSON.
    """

    runs: tyro.conf.Positional[tuple[str, ...]] = ()
    normalize: tuple[str, ...] = ()
    best: bool = False
    json: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Compare(_Runs):
    """Prints each run's interquartile mean over its seeds, with an interval.

    Attributes:
        metric: A key of the history; by default the return, or the loss.
        plot: An image file for the learning curves and the scores.
        profiles: An image file for the performance profiles.
        table: A file for a table of all aggregates, ending in .md or .tex.
        by_env: Give that table a row for each env.
        baseline: A label. Each other's probability of improving on it is printed.
        scores: A table of last scores from elsewhere, with the columns label, env and score.
        confidence: The share of the bootstrap's resamples that an interval holds.
    """

    metric: str | None = None
    plot: pathlib.Path | None = None
    profiles: pathlib.Path | None = None
    table: pathlib.Path | None = None
    by_env: bool = False
    baseline: str | None = None
    scores: pathlib.Path | None = None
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
    for flag, image in {"--plot": flags.plot, "--profiles": flags.profiles}.items():
        if image is not None:
            figures.check_format(flag, image)
    if flags.table is not None:
        check_choice("the suffix of --table", flags.table.suffix.lower(), (".md", ".tex"))
    runs: Any = _plain_scores(flags.scores) if flags.scores else {}
    if flags.runs or not runs:
        own = _loaded(flags, keeps_label=True, is_alone=not runs)
        for label in runs.keys() & own if runs else ():
            raise ValueError(f"{label} is a label both of a run and in --scores")
        runs = own | runs if runs else own
    _compare(flags, runs, flags.plot)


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


def _loaded(flags: _Runs, keeps_label: bool = False, is_alone: bool = True) -> Any:
    """The one run that is named, or the runs by label and env."""
    if not flags.runs:
        raise ValueError("give the folder of a run, or of several")
    runs: dict[str, dict[str, list[jaxrl.Run]]] = {}
    for given in flags.runs:
        label, rest = _parted(given)
        env, folder = _parted(rest)
        run = lookup.run(folder, flags.best)
        by_env = runs.setdefault(label or given.rstrip("/"), {})
        by_env.setdefault(env or history_of(run).place, []).append(run)
    return run if is_alone and len(flags.runs) == 1 and not (label and keeps_label) else runs


def _parted(word: str) -> tuple[str | None, str]:
    """NAME=REST, unless the word is a folder as it stands."""
    named = None if pathlib.Path(word).exists() else re.fullmatch(r"([^=]+)=(.+)", word)
    return (named[1], named[2]) if named else (None, word)


def _plain_scores(file: pathlib.Path) -> dict[str, dict[str, list[float]]]:
    need("pyarrow", "tables", "tables")
    from jaxrl.data.files.tables import cells, sources

    found: dict[str, dict[str, list[float]]] = {}
    try:
        table = sources.read(file, {"features": _COLUMNS})
        if not table.columns.keys() >= set(_COLUMNS):
            raise ValueError(f"it needs label, env and score, but has {listed([*table.columns])}")
        scores = cells.required(table, "score")
        cells.check_marks(table)
        for name in _COLUMNS[:2]:
            table.refuse(name, table.columns[name].is_null(), "but every row needs one")
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    labels, envs = (map(cells.label, table.columns[x].to_pylist()) for x in _COLUMNS[:2])
    for label, env, score in zip(labels, envs, scores, strict=True):
        found.setdefault(label, {}).setdefault(env, []).append(score)
    return found


def _compare(flags: _Compare | _Plot, runs: Any, image: pathlib.Path | None) -> None:
    scales: Any = lookup.values("--normalize", flags.normalize, "Env-v1=20,500", as_is=True)
    confidence = flags.confidence if isinstance(flags, _Compare) else 0.95
    found = jaxrl.compare(runs, flags.metric, normalize=scales or None, confidence=confidence)
    lines, scores = [str(found)], [{"label": k} | dataclasses.asdict(x) for k, x in found.items()]
    document = {"metric": found.metric, "confidence": confidence, "scores": scores, "plot": image}
    if isinstance(flags, _Compare):
        lines += _for_paper(flags, found, document)
    if image is not None:
        found.plot(path=image)
        lines.append(f"Plot: {image}")
    results.show("\n".join(lines), document, as_json=flags.json)


def _for_paper(flags: _Compare, found: Any, document: dict[str, Any]) -> list[str]:
    """Writes any further files, adds to the document, and returns lines to print."""
    lines = []
    document["aggregates"] = {
        label: {name: x._asdict() for name, x in own.items()}
        for label, own in found.aggregates.items()
    }
    if (baseline := flags.baseline) is not None:
        check_choice("--baseline", baseline, list(found))
        chances = {k: found.improvement(k, baseline) for k in found if k != baseline}
        document["improvements"] = {label: x._asdict() for label, x in chances.items()}
        lines += [f"P({label} beats {baseline}): {x}" for label, x in chances.items()]
    if flags.profiles is not None:
        found.plot_profiles(path=flags.profiles)
        lines.append(f"Profiles: {flags.profiles}")
    if flags.table is not None:
        write = found.to_markdown if flags.table.suffix.lower() == ".md" else found.to_latex
        with drafting(flags.table) as draft:
            draft.write_text(write(by_env=flags.by_env), encoding="utf-8")
        lines.append(f"Table: {flags.table}")
    return lines
