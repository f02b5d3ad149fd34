"""`jaxrl.tune`: finding good settings, and what they score on seeds that had no part in that."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax

from jaxrl._helpers.checks import INT32_MAX, check_choice, check_keywords, check_size
from jaxrl._helpers.extras import need
from jaxrl._helpers.limits import LIMITS
from jaxrl.algorithms import search_space
from jaxrl.experiment.comparison import Interval, Score, compare
from jaxrl.experiment.engine import continuity, edits, programs, resolution, setups
from jaxrl.experiment.engine.arguments import SCHEDULE, Arguments, checked
from jaxrl.experiment.engine.console import say
from jaxrl.experiment.engine.launcher import launch
from jaxrl.experiment.engine.setups import Setup
from jaxrl.experiment.history import sweeps
from jaxrl.experiment.history.best import check_direction, is_cost, key_of
from jaxrl.experiment.history.sweeps import settings_text
from jaxrl.experiment.run import Run
from jaxrl.experiment.search import methods
from jaxrl.experiment.search.space import Sampler, Space
from jaxrl.experiment.search.stages import Candidate, Stages
from jaxrl.experiment.storage.folder import Folder
from jaxrl.experiment.storage.indexes import Index
from jaxrl.experiment.training import train
from jaxrl.ope.findings import number_text

_METHODS = {"halving": (methods.halving, 32), "population": (methods.population, 16)}
# The arguments of `train` that the search itself decides, or that would cut it short.
NOT_PASSED = (
    *("sweep", "episodes", "epochs", "eval_every", "callbacks"),
    *("keep_best", "keep_at", "patience"),
)


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    """What `tune` found.

    Attributes:
        settings: The winner's values of those that were searched; in a population, its last.
        options: All that `train` needs to train as the winner did, but for the task and its steps.
        score: How it did on the fresh seeds: the interquartile mean of their last scores.
        run: The Run of those seeds.
        trials: A dict for each candidate after each of its stages, with its `candidate` number, its
            `step`, its `score` and its settings; in a population, also any `parent` that it copied.
    """

    settings: dict[str, Any]
    options: dict[str, Any]
    score: Score
    run: Run
    trials: list[dict[str, Any]]

    @property
    def config(self) -> Any:
        """The winner's whole config. In a population, `options` also has its schedules."""
        return self.options["config"]

    def to_pandas(self) -> Any:
        """The trials as a DataFrame."""
        return need("pandas", "DataFrames", "tables").DataFrame(self.trials)

    def __repr__(self) -> str:
        score, count = self.score, len({trial["candidate"] for trial in self.trials})
        failed = f", of which {score.failed} diverged" * bool(score.failed)
        return (
            f"The best of {count} candidates has {settings_text(self.settings)}.\nOn {score.seeds} "
            f"fresh seeds{failed}, it scores {Interval(score.value, score.low, score.high)}."
        )


def tune(
    algorithm: Any,
    *,
    env: Any = None,
    steps: int | None = None,
    config: Any = None,
    space: Mapping[str, Any] | None = None,
    method: Literal["halving", "population"] = "halving",
    candidates: int | None = None,
    sampler: Any = None,
    metric: str | None = None,
    seed: int = 0,
    seeds: int = 8,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Tuning:
    """Searches for good settings, and trains the best again on fresh seeds. It needs Optuna.

    Args:
        algorithm: As for `train`.
        env: As for `train`.
        steps: The budget that the settings are for, which only the best candidates get in full.
        config: As for `train`. It is the first candidate, and gives all that is not searched.
        space: For each setting to search, a tuple of the least and the most, a list of choices, or
            one of Optuna's distributions. A positive range that spans a factor of 10 is searched
            on a logarithmic scale. By default `jaxrl.algorithms.search_space(algorithm)`, less
            the settings that are unset, scheduled or of no effect.
        method: "halving" drops the poorer half after a quarter of `steps`, and again after a half.
            In a "population", the poorest quarter copy the weights of the best after each eighth,
            and perturb their numbers.
        candidates: How many there are; by default 32, or in a population 16.
        sampler: One of `optuna.samplers`; by default its TPE.
        metric: The key of the history to improve, as for `keep_best`; by default the evaluation's
            return.
        seed: The seed of all candidates, and of the sampler. The fresh seeds follow it.
        seeds: How many fresh seeds there are.
        out: A folder from which the same call resumes. The fresh seeds' run is its `winner`.
        **options: Other arguments of `train`, such as `data` or `eval_episodes`. Any `loggers`
            get the fresh seeds alone.
    """
    # Its programs are used again and again, so they are worth optimising at once.
    defaults = inspect.unwrap(train).__kwdefaults__ | {"quick_start": False}
    check_keywords("tune", options, defaults.keys() - NOT_PASSED)
    check_choice("method", method, _METHODS)
    search, count = _METHODS[method]
    check_size(
        "candidates", count := count if candidates is None else candidates, 2, LIMITS["seeds"]
    )
    check_size("seeds", seeds, high=LIMITS["seeds"])
    check_size("seed", seed, 0, INT32_MAX - seeds)
    if jax.process_count() > 1:
        raise ValueError("a search cannot span hosts; give each host its own seed and out")
    given = {"env": env, "steps": steps, "config": config, "seed": seed, "out": out}
    call = checked(Arguments(algorithm=algorithm, **defaults | options | given))

    index = None if out is None else Index(out, "search")
    was = index.read(settings=dict)["settings"] if index and index.exists() else {}
    with contextlib.ExitStack() as closing:
        code = edits.survey(call)
        with contextlib.ExitStack() as briefly:
            setup = setups.of(call, was, briefly)
            if not (total := call.steps or setup.tuned_steps):
                raise TypeError("steps is needed: the budget that the settings are to be for")
            rule, within = _metric(call, setup, metric), _space(call, setup, space, was)
            shaping = _shaping(call, setup, within, method)
            stored = continuity.settings(call, setup, code)
        drawn = Sampler(within, sampler, seed, methods.width_of(method, count))
        stored["search"] = {"method": method, "candidates": count, "metric": rule, "steps": total}
        stored["search"] |= {"space": within.described, "is_space_given": space is not None}
        stored["search"] |= {"sampler": sampler and type(sampler).__name__, "seeds": seeds}
        stored["search"] |= {"eval_episodes": call.eval_episodes}
        stored = _claim(index, stored, call, setup, closing) if index else stored

        part = -(-total // methods.PARTS)
        shared = call.replace(steps=total, eval_every=part, loggers=())
        stages = Stages(shared, shaping, rule, index, stored)
        ends = [min(part * (i + 1), total) for i in range(methods.PARTS)]
        start = {name: _value(setup, name) for name in within.distributions}
        tell = functools.partial(_tell, rule) if call.progress else lambda _: None
        best = search(methods.Search(stages, within, drawn, start, count, ends, seed, tell))

        found = _options(stages.call_for(best.point), best)
        fresh = {"seed": seed + 1, "seeds": seeds, "out": index and index.place("winner")}
        fresh |= {"steps": total, "eval_every": part, "tuned": False, "adapt": False}
        run = launch(call.replace(**found, **fresh), None, Run)
        if run.interrupted:
            raise KeyboardInterrupt
        stages.keep_only([])
    (score,) = compare(run, rule).values()
    return Tuning(best.point, found, score, run, [_trial(own, rule) for own in stages.results])


def _metric(call: Arguments, setup: Setup, metric: Any) -> str:
    if metric is not None:
        if not isinstance(metric, str):
            raise TypeError(f"metric must be a key of the history, got {metric!r}")
        check_direction("metric", metric)
        return metric
    for key in getattr(call.algorithm, "info_keys", lambda _: ())(setup.config):
        raise ValueError(
            f"config also minds the env's {key!r}, and the best return may be had by ignoring "
            "that; give a metric that weighs both, from a function in evaluators"
        )
    if setup.eval_env is not None:
        return "evaluation/return_mean"
    example = "training/episode_return_mean" if call.data is None else "evaluation/held_out_loss"
    raise ValueError(f"there is no env to evaluate in, so give a metric, such as {example!r}")


def _space(call: Arguments, setup: Setup, given: Any, was: Mapping[str, Any]) -> Space:
    """A search that resumes keeps the default space that it began with."""
    if given is not None:
        return Space(given)
    if was and not was["search"]["is_space_given"]:
        return Space.rebuilt(was["search"]["space"])
    suited = {
        name: own
        for name, own in search_space(call.algorithm).items()
        if getattr(setup.config, name, None) is not None
        and name not in call.schedules
        and name in setup.effects.read()
        and not setup.effects.changes_batches(name, own)
    }
    if not suited:
        raise ValueError("this algorithm has no setting with a default range, so give a space")
    return Space(suited)


def _shaping(call: Arguments, setup: Setup, space: Space, method: str) -> list[str]:
    """Checks the ends of each range, and returns the settings whose values each need a program."""
    values = {name: [*own, _value(setup, name)] for name, own in space.extremes.items()}
    for name, own in space.extremes.items():
        if name in call.schedules:
            raise ValueError(f"{name!r} is in both space and schedules")
        for value in own:
            resolution.as_given(checked(programs.at(call, {name: value})))
    names = programs.shaping(call, values)
    names += [x for x in values if x not in names and setup.effects.changes_batches(x, values[x])]
    if method == "population":
        for name in names:
            raise ValueError(
                f"space has {name!r}, which shapes the program or its batches, or is unset; but a "
                "population can only perturb numbers that config has"
            )
        setup.effects.check_changing("space", values)
    return names


def _value(setup: Setup, name: str) -> Any:
    """That of a setting of the config or of the loop."""
    known = setup.described["loop"] | vars(setup.config)
    check_keywords("space", [name], [own for own in known if not own.startswith("_")])
    return sweeps.plain(known[name]) if known[name] is not None else None


def _claim(
    index: Index, now: dict[str, Any], call: Arguments, setup: Setup, closing: contextlib.ExitStack
) -> dict[str, Any]:
    """Locks the folder, and returns the settings to store."""
    if not index.exists():
        index.check_free("stages", "winner")
    closing.enter_context(Folder(index.folder).locked())
    if not index.exists():
        return now
    what = f"choose another out, since {index.folder} holds a search"
    return continuity.continued(what, index.read(settings=dict)["settings"], now, call, setup)


def _options(call: Arguments, best: Candidate) -> dict[str, Any]:
    """The arguments of `train` that repeat a candidate, and any changes along its descent."""
    line = [best]
    while parent := line[0].parent:
        line.insert(0, parent)
    schedules: dict[str, dict[int, Any]] = {}
    for before, after in itertools.pairwise(line):
        for name in (name for name in best.point if before.point[name] != after.point[name]):
            change = {before.steps - 1: before.point[name], before.steps: after.point[name]}
            schedules[name] = schedules.get(name, {}) | change
    call = programs.at(call, line[0].point)
    options = {name: getattr(call, name) for name in ("config", *SCHEDULE, "quick_start")}
    options["schedules"] = call.schedules | schedules or None
    return {name: value for name, value in options.items() if value is not None}


def _trial(own: Candidate, rule: str) -> dict[str, Any]:
    row = {"candidate": own.number, "step": own.steps, "score": _as_measured(own.score, rule)}
    is_copy = own.parent and own.parent.number != own.number
    return row | own.point | ({"parent": own.parent.number} if own.parent and is_copy else {})


def _as_measured(score: float, rule: str) -> float:
    return math.nan if math.isinf(score) else -score if is_cost(rule) else score


def _tell(rule: str, ranked: Sequence[Candidate]) -> None:
    best = ranked[0]
    score = number_text(_as_measured(best.score, rule))
    say(f"After {best.steps:,} steps, the best of {len(ranked)} has {key_of(rule)} = {score}.")
