"""What `compare` is given: runs or plain scores, by label and env, and whether they compare."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.checks import check_number
from jaxrl.experiment.history.history import History
from jaxrl.experiment.history.sweeps import settings_text
from jaxrl.experiment.run import Run, history_of
from jaxrl.experiment.storage import descriptions, identity


class Entry(NamedTuple):
    """Some seeds in one env: a history with no sweep, or else only their last scores."""

    env: str
    history: History | None = None
    scores: Any = ()


class Curve(NamedTuple):
    """One seed's scores, which are NaN once it has diverged. A plain score has the place 0."""

    env: str
    places: NDArray[Any]
    scores: NDArray[np.float64]


def by_label(runs: Any) -> dict[str, list[Entry]]:
    """Reads the argument `runs`."""
    if isinstance(runs, Run):
        history = history_of(runs)
        runs = {"" if len(history.members.points) > 1 else history.title: runs}
    if not isinstance(runs, Mapping) or not runs:
        raise TypeError(f"runs must map labels to runs, got {runs!r}")
    labelled: dict[str, list[Entry]] = {}
    for label, given in runs.items():
        for point, entry in _entries(f"runs[{label!r}]", given):
            labelled.setdefault(", ".join(filter(None, [str(label), point])), []).append(entry)
    for label, entries in labelled.items():
        _check_pool(label, entries)
    if len({run.unit for run in histories(labelled)}) > 1:
        raise ValueError("runs has budgets of steps and of episodes, which do not compare")
    return labelled


def histories(labelled: Mapping[str, Sequence[Entry]]) -> list[History]:
    return [x.history for entries in labelled.values() for x in entries if x.history is not None]


def _entries(name: str, given: Any, env: str | None = None) -> Iterator[tuple[str, Entry]]:
    """Each entry in a label's value, with the values of any sweep as text."""
    if env is None and (isinstance(given, Mapping) or hasattr(given, "columns")) and len(given):
        for key in getattr(given, "columns", given):
            yield from _entries(f"{name}[{key!r}]", given[key], str(key))
        return
    runs = [given] if isinstance(given, Run) else given
    if isinstance(runs, Sequence) and runs and all(isinstance(run, Run) for run in runs):
        for point, part in (pair for run in runs for pair in history_of(run).by_point()):
            yield settings_text(point), Entry(env or part.place, part)
        return
    scores = _scores(name, given, 2 if env is None else 1)
    for i, column in enumerate(scores.reshape(len(scores), -1).T):
        yield "", Entry(env or f"column {i}", scores=column)


def _scores(name: str, given: Any, most_axes: int) -> NDArray[np.float64]:
    shapes = " or ".join(["(seeds,)", "(seeds, envs)"][:most_axes])
    wanted = f"{name} must be a Run or a list of them, or scores of shape {shapes}"
    try:
        scores = np.asarray(given)
    except ValueError:
        raise ValueError(f"{wanted}; for unequal counts, give a dict by env") from None
    if scores.dtype.kind not in "biuf" or not scores.size or not 0 < scores.ndim <= most_axes:
        raise TypeError(f"{wanted}; got {given!r}")
    for place in np.argwhere(~np.isfinite(scores))[:1].tolist():
        raise ValueError(
            f"{name}{place} is {scores[*place]}; give a failed seed a score, such as the worst, "
            "and for unequal counts, give a dict by env"
        )
    return scores.astype(np.float64)


def _check_pool(label: str, entries: Sequence[Entry]) -> None:
    """Refuses runs in one env that are not further seeds of one experiment."""
    firsts: dict[str, History] = {}
    seen = set()
    for env, part, _ in entries:
        if part is None:
            continue
        first = firsts.setdefault(env, part)
        lines = list(descriptions.differences(_experiment(first), _experiment(part)))
        for name in ("algorithm", "env", "schedules"):
            was, now = (own.settings.get("code", {}).get(name, {}) for own in (first, part))
            lines += identity.differences(identity.shared_by_seeds(was), now)
        if lines:
            what = f"runs[{label!r}] has runs in {env} that differ in more than their seeds"
            way = "give each a label of its own, or for variants of an env, a dict by their names"
            raise ValueError("\n  ".join([f"{what}; {way}:", *lines]))
        for seed in part.members.seeds:
            if (env, seed) in seen:
                raise ValueError(
                    f"runs[{label!r}] has seed {seed} twice with the same settings, which would "
                    "narrow its interval; give each run other seeds"
                )
            seen.add((env, seed))


def _experiment(run: History) -> dict[str, Any]:
    """The settings that all seeds of an experiment share."""
    swept = {name: float(str(np.float32(x[0]))) for name, x in run.members.values.items()}
    shared = {name: run.settings.get(name) for name in ("algorithm", "env", "loop", "schedules")}
    shared["forks"] = [[own["step"], *own["changes"]] for own in run.settings.get("forks", ())]
    return shared | {"config": run.settings["config"] | swept}


def envs(labelled: Mapping[str, Sequence[Entry]], normalize: Any) -> list[str]:
    """The envs' names, after checking that the labels can be compared in them."""
    names = list(dict.fromkeys(entry.env for own in labelled.values() for entry in own))
    for label, own in labelled.items():
        for env in [env for env in names if env not in {entry.env for entry in own}]:
            way = "; give plain scores as a dict by env" * any(
                x.startswith("column ") for x in names
            )
            raise ValueError(f"runs[{label!r}] has no run in {env}, but another label has{way}")
    if not isinstance(normalize, Mapping | None):
        raise TypeError(f"normalize must map envs' names to pairs of scores, got {normalize!r}")
    for env in names if normalize is not None or (names[1:] and histories(labelled)) else ():
        pair: Any = (normalize or {}).get(env)
        if np.shape(pair) != (2,) or pair[0] == pair[1]:
            raise ValueError(
                f"normalize[{env!r}] must be the two scores that count as 0 and as 1, such as a "
                f"random policy's and an expert's; got {pair!r}"
            )
        check_number(f"normalize[{env!r}]", np.asarray(pair))
    return names


def curves(label: str, entry: Entry, metric: str) -> Iterator[Curve]:
    """Each seed's."""
    if (run := entry.history) is None:
        yield from (Curve(entry.env, np.zeros(1), score[None]) for score in entry.scores)
        return
    for i, seed in enumerate(run.members.seeds):
        points = [
            (row[run.unit], math.nan if row.get("diverged") else row[metric])
            for row in run.of_member(i)
            if row.get("diverged") or math.isfinite(row.get(metric, math.nan))
        ]
        if not points:
            raise ValueError(
                f"seed {seed} of runs[{label!r}] has no value of {metric} yet; train on, or give "
                "another metric, such as training/episode_return_mean"
            )
        yield Curve(entry.env, *np.array(points, np.float64).T)
