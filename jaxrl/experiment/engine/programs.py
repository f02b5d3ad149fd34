"""Sweeps over sizes and switches. Each combination of those is a program, with a run of its own."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxrl.envs import parameters, registry
from jaxrl.envs.host import env_sources
from jaxrl.experiment.engine import resolution, variations
from jaxrl.experiment.engine.arguments import SCHEDULE, Arguments, checked
from jaxrl.experiment.engine.console import say
from jaxrl.experiment.engine.launcher import launch
from jaxrl.experiment.history import sweeps
from jaxrl.experiment.history.sweeps import OF_ENV, Point
from jaxrl.experiment.run import Run
from jaxrl.experiment.runs import JoinedRun
from jaxrl.experiment.storage.folder import Folder
from jaxrl.experiment.storage.indexes import Index
from jaxrl.loggers import Logger, Writer
from jaxrl.settings import Settings, is_static


@dataclasses.dataclass(frozen=True)
class _Program:
    """Its own settings; and its run if that has begun, or else its call if that is known."""

    point: Point
    run: Run | None = None
    call: Arguments | None = None


def train(call: Arguments) -> Run:
    """Trains the one program of a call, or each of its several."""
    call = checked(call)
    sweeps.check_distinct(call.members)
    if not (names := shaping(call, call.members.values)):
        return launch(call, None, Run)
    Writer(*call.loggers)  # It checks them.
    programs = []
    for point, inner in grouped(call.members.points, names):
        own = at(call, point).replace(sweep=inner if inner[0] else None)
        variations.members(checked(own), resolution.as_given(own))
        programs.append(_Program(point, call=own))
    return _train(programs, {"out": call.out, "loggers": call.loggers}, as_fork=False)


def shaping(call: Arguments, values: Mapping[str, Sequence[Any]]) -> list[str]:
    """Of some settings that are to take these values, those that shape the program."""
    if not values:
        return []
    fields = dataclasses.fields(resolution.kind_of(call))
    fixed = {field.name for field in fields if is_static(field)} | set(SCHEDULE)
    if names := sweeps.of_env(values):
        is_compiled = call.data is None and not env_sources.is_hosted(call.env)
        variations.check_names(call, is_compiled=is_compiled)
        env = registry.resolve(call.env)
        sizes = (x for x in names if parameters.has_field(env, x))
        fixed |= {OF_ENV + name for name in sizes if name not in parameters.numbers(env)}
    return [k for k, own in values.items() if k in fixed or not all(map(sweeps.is_number, own))]


def grouped(points: Sequence[Point], names: Sequence[str]) -> list[tuple[Point, list[Point]]]:
    """Each combination of some settings among the points, with the rest of those that have it."""
    groups: dict[tuple[Any, ...], list[Point]] = {}
    for point in points:
        rest = {name: value for name, value in point.items() if name not in names}
        groups.setdefault(tuple(point[name] for name in names), []).append(rest)
    return [(dict(zip(names, values, strict=True)), rest) for values, rest in groups.items()]


def at(call: Arguments, point: Point) -> Arguments:
    """A call with some more settings given: of its config, its loop or its env."""
    loop = {name: value for name, value in point.items() if name in SCHEDULE}
    return call.replace(**loop, config=_config_at(call.config, point), env=_env_at(call.env, point))


def are_in(path: str | os.PathLike[str]) -> bool:
    """Whether a folder holds such a sweep."""
    return Index(path, "sweep").exists()


def load(path: Any, load_one: Callable[..., Run], algorithm: Any, config: Any, env: Any) -> Run:
    """Opens it, given `jaxrl.load` and its arguments."""
    index, programs = Index(path, "sweep"), []
    for i, point in enumerate(_points(index)):
        given = {"config": config and _config_at(config, point), "env": env and _env_at(env, point)}
        has_begun = Folder(index.place(i)).holds_run()
        run = load_one(index.place(i), algorithm=algorithm, **given) if has_begun else None
        programs.append(_Program(point, run))
    if programs[0].run is None:
        raise ValueError(f"{index.folder} has no checkpoint yet")
    return _joined(programs, index.folder)


def _train(programs: Sequence[_Program], changes: Mapping[str, Any], as_fork: bool) -> JoinedRun:
    """Takes each in turn, as far as the changed arguments say, until one is interrupted."""
    for program in programs:
        if program.run is None and (as_fork or program.call is None):
            raise ValueError(
                f"the run with {sweeps.settings_text(program.point)} has not begun; repeat the "
                "call of train first"
            )
    settings = _changed(programs[0], changes.get("config"))
    for name in {*changes, *settings} & programs[0].point.keys():
        raise ValueError(f"{name} is swept, and each member keeps its value")
    index = None if changes.get("out") is None else _claim(changes["out"], programs)
    out, done = index and index.folder, [] if as_fork else list(programs)
    for i, program in enumerate(programs):
        say(f"Program {i + 1} of {len(programs)}: {sweeps.settings_text(program.point)}.")
        own = {**changes, "out": index and index.place(i)}
        if "loggers" in changes:
            own["loggers"] = [_Labelled(logger, program.point) for logger in changes["loggers"]]
        if changes.get("config") is not None:
            own["config"] = settings if as_fork else _config_at(changes["config"], program.point)
        if changes.get("env") is not None:
            own["env"] = _env_at(changes["env"], program.point)
        try:
            run = _trained(program, own, as_fork)
        except (KeyboardInterrupt, OSError) as error:
            if hasattr(error, "run"):
                done[i : i + 1] = [_Program(program.point, error.run)]
                error.run = _joined(done, out)
            raise
        done[i : i + 1] = [_Program(program.point, run)]
        if run.interrupted:
            break
    return _joined(done, out)


def _trained(program: _Program, changes: Mapping[str, Any], as_fork: bool) -> Run:
    if program.run is not None:
        return (program.run.fork if as_fork else program.run.resume)(**changes)
    assert program.call is not None
    return launch(program.call.replace(**changes), None, Run)


def _joined(programs: Sequence[_Program], out: Any) -> JoinedRun:
    """The Run of those that have a history, or else of the first."""

    def go_on(changes: Mapping[str, Any], as_fork: bool) -> JoinedRun:
        if as_fork and out and changes.get("out") and Folder(changes["out"]).path == out:
            raise ValueError("out is the folder of the run that is forked; choose another")
        return _train(programs, changes if as_fork else {"out": out, **changes}, as_fork)

    begun = [(program.point, program.run) for program in programs if program.run is not None]
    return JoinedRun([pair for pair in begun if pair[1].history] or begun[:1], out, go_on)


def _claim(out: Any, programs: Sequence[_Program]) -> Index:
    index, points = Index(out, "sweep"), [program.point for program in programs]
    if not index.exists():
        index.check_free(*map(str, range(len(points))) if jax.process_count() == 1 else ())
        if jax.process_index() == 0:
            index.write(programs=points)
    elif (stored := _points(index)) != points:
        was, now = ("; ".join(map(sweeps.settings_text, own)) for own in (stored, points))
        raise ValueError(
            f"choose another out, since {index.folder} holds a sweep of {was}, and not of {now}"
        )
    return index


def _points(index: Index) -> list[Point]:
    return list(
        sweeps.Members([0], sweeps.checked(index.read(programs=list)["programs"], 1)).points
    )


def _config_at(config: Any, point: Point) -> Any:
    settings = {name: x for name, x in sweeps.of_config(point).items() if name not in SCHEDULE}
    if config is None or isinstance(config, Mapping):
        return {**(config or {}), **settings}
    is_ours = isinstance(config, Settings)  # Its own `replace` keeps which settings were named.
    return config.replace(**settings) if is_ours else dataclasses.replace(config, **settings)


def _env_at(env: Any, point: Point) -> Any:
    for name, value in sweeps.of_env(point).items():
        if not parameters.has_field(env := registry.resolve(env), name):
            parameters.number(env, name)  # It names those that there are.
            raise TypeError(f"sweep[{OF_ENV + name!r}] must be a list of numbers")
        env = parameters.with_field(env, name, value)
    return env


def _changed(first: _Program, config: Any) -> dict[str, Any]:
    """What an argument named `config` gives. A whole one was made from the first program's."""
    if config is None or isinstance(config, Mapping) or first.run is None:
        return dict(config) if isinstance(config, Mapping) else {}
    _, given = resolution.given_over(before := first.run.config, first.run.algorithm, config)
    is_whole = len(given) == len(dataclasses.fields(before))
    return {k: x for k, x in given.items() if not is_whole or x != getattr(before, k)}


class _Labelled:
    """A logger that adds a program's settings to the names of its members."""

    def __init__(self, logger: Logger, point: Point) -> None:
        # A member's name may become a folder's.
        self._name = re.sub(r"[^\w=,.()+-]", "", sweeps.settings_text(point, ","))
        self._logger = logger

    def log(self, values: Mapping[str, Any], step: int, member: str) -> None:
        self._logger.log(values, step, ",".join(filter(None, [self._name, member])))

    def close(self) -> None:
        self._logger.close()

    def _begin(self, settings: Mapping[str, Any], out: Any) -> None:
        if begin := getattr(self._logger, "_begin", None):
            begin(settings, out)
