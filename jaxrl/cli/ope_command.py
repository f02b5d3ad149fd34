"""`jaxrl ope`."""

import dataclasses
import pathlib
import shlex
import sys
import warnings
from typing import Any, NamedTuple

import tyro

import jaxrl
from jaxrl._helpers import figures
from jaxrl._helpers.checks import check_choice
from jaxrl.cli import data_flags, lookup, results
from jaxrl.experiment.history.sweeps import name_of
from jaxrl.ope import targets
from jaxrl.ope.findings import SUFFIXES
from jaxrl.spaces import Discrete, Items, labels_of, listed


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Ope(data_flags.Reading):
    """Estimates what a policy would earn, from episodes that it has not learned from.

    Attributes:
        policy: The folder of a run, the word uniform, or an action to take always.
        data: The logs. A table is read as the run's was, but for any flags that you give.
        select: Which of the run's members, as in: seed=2 learning_rate=0.001. By default the first.
        best: Take the states that --keep-best kept, and not the last ones.
        checkpoint: Take the states that --keep-at kept at this step.
        price: The reward that a unit of a metric is to cost, as in cost=0.5.
        budget: Find the price that keeps a metric's mean in an episode within this, as in cost=12.
        compare: Rank it among others: further folders or actions, the word uniform, or the words
            members or checkpoints for the run's own.
        export: A file to write the policy to, or with --compare the best one. See jaxrl export.
        plot: An image file for the estimates.
        report: Files to write the results to, each ending in .html, .json or .csv.
        json: Print the results as JSON.
        discount: γ.
        time_gaps: Discount a step by γ to the power of its time_diff.
        metric: One of a table's metrics, to estimate in place of the reward; or several, as in:
            reward cost. With --compare, put max: or min: before it.
        segment: A feature, by which the report shows the mix of actions.
        estimators: Their names; by default all that the data allows.
        fit_propensities: Fit a logging policy, in place of any logged propensities.
        allow_overlap: Score a policy even on rows that it learned from, which flatters it.
        threshold: λ of the clipped, switch and shrinkage estimators.
        bandwidth: The kernel's width, in standard deviations of the logged continuous actions.
        folds: Each of this many parts of the episodes is scored by models fitted on the others.
        updates: The gradient steps of each model; by default, by the rows and the horizon.
        refits: How many resamples a model is fitted to again, for its interval; 0 for none.
        resamples: How often the bootstrap resamples the episodes.
        confidence: How often an interval should hold the true value.
        seed: The source of the folds, the models' weights and the resamples.
    """

    policy: tyro.conf.Positional[str]
    data: pathlib.Path
    out_of_bounds: tyro.conf.Suppress[None] = None
    select: tuple[str, ...] = ()
    best: bool = False
    checkpoint: int | None = None
    price: tuple[str, ...] = ()
    budget: tuple[str, ...] = ()
    compare: tuple[str, ...] = ()
    export: pathlib.Path | None = None
    plot: pathlib.Path | None = None
    report: tuple[pathlib.Path, ...] = ()
    json: bool = False
    discount: float = 1.0
    time_gaps: bool = False
    metric: tuple[str, ...] = ()
    segment: str | None = None
    estimators: tuple[str, ...] = ()
    fit_propensities: bool = False
    allow_overlap: bool = False
    threshold: float | None = None
    bandwidth: float | None = None
    folds: int = 2
    updates: int | None = None
    refits: int = 10
    resamples: int = 1000
    confidence: float = 0.95
    seed: int = 0


class _Entrant(NamedTuple):
    """A policy, and if it is a saved run's, the words that name it to the other commands."""

    policy: Any
    words: tuple[str, ...] = ()


_OWN = ("members", "checkpoints")
_OF_THE_BUDGET = ("discount", "time_gaps", "seed")
_OPTIONS = (
    *_OF_THE_BUDGET,
    *("fit_propensities", "threshold", "bandwidth", "folds", "updates", "refits", "resamples"),
    *("allow_overlap", "confidence"),
)


def ope(argv: list[str]) -> None:
    """Runs the command."""
    flags = tyro.cli(_Ope, args=argv, prog="jaxrl ope")
    _check(flags)
    entrants, how = _entrants(flags), data_flags.pop_reading(dataclasses.asdict(flags))
    # Every estimate stops where an episode does, however it ended.
    how["endings"] = how["endings"] or "truncated"
    folder = next((own.words[0] for own in entrants.values() if own.words), None)
    data = data_flags.load(flags.data, **data_flags.as_in_run(folder, flags.data, how))
    known = [
        "uniform",
        *(labels_of(space) if isinstance(space := data.spec.action, Discrete) else ()),
    ]
    for name in (name for name, own in entrants.items() if not own.words and name not in known):
        raise ValueError(f"{name} is no run's folder, nor one of {listed(known)}")
    if budget := lookup.amounts("--budget", flags.budget):
        entrants = {name: _within(budget, own, data, flags) for name, own in entrants.items()}

    found: Any
    options: Any = {name: getattr(flags, name) for name in _OPTIONS}
    with warnings.catch_warnings(action="ignore", category=jaxrl.ope.SupportWarning):
        if flags.compare:
            policies = {name: own.policy for name, own in entrants.items()}
            options |= {
                "estimator": (*flags.estimators, None)[0],
                "metric": (*flags.metric, None)[0],
            }
            found = jaxrl.ope.compare(policies, data, **options)
        else:
            metrics = list(flags.metric or ("reward", *budget) * bool(budget))
            options["metric"] = metrics if metrics[1:] else (*metrics, None)[0]
            options |= {"segment": flags.segment, "estimators": flags.estimators or None}
            found = jaxrl.ope.evaluate(entrants[flags.policy].policy, data, **options)
    print(found._json().rstrip() if flags.json else found)
    _hand_over(flags, found, entrants[found.best if flags.compare else flags.policy], data)


def _check(flags: _Ope) -> None:
    results.check_apart(
        {"--report": flags.report, "--plot": flags.plot, "--export": flags.export},
        {"--data": flags.data, "--action-features": flags.action_features},
    )
    if flags.plot is not None:
        figures.check_format("--plot", flags.plot)
    for file in flags.report:
        check_choice("the suffix of --report", file.suffix.lower(), SUFFIXES)
        if file.suffix.lower() == ".html":
            figures.pyplot()  # If it is missing, that shows before the work.
    if flags.compare and flags.estimators[1:]:
        raise ValueError("--compare takes one of --estimators, by which it ranks")
    if flags.compare and (flags.metric[1:] or flags.segment):
        raise ValueError("--segment, and more than one --metric, are for a report on one policy")


def _hand_over(flags: _Ope, found: Any, chosen: _Entrant, data: Any) -> None:
    notices = sys.stderr if flags.json else sys.stdout
    if chosen.words and (flags.compare or flags.budget):
        print(f"For jaxrl predict, export or ope, it is: {shlex.join(chosen.words)}", file=notices)
    if flags.plot is not None:
        found.plot(path=flags.plot)
        print(f"Plot: {flags.plot}", file=notices)
    for file in flags.report:
        found.save(file)
        print(f"Report: {file}", file=notices)
    if flags.export is not None:
        if not chosen.words:
            raise ValueError(f"nothing is exported, since {chosen.policy!r} is no run's policy")
        has_items = isinstance(data.spec.action, Items)  # It was scored among the data's.
        policy: Any = targets.matched(chosen.policy, data)[0] if has_items else chosen.policy
        jaxrl.export(policy, flags.export)
        print(f"Policy: {flags.export}", file=notices)


def _within(budget: Any, entrant: _Entrant, data: Any, flags: _Ope) -> _Entrant:
    if not entrant.words:
        return entrant
    options = {name: getattr(flags, name) for name in _OF_THE_BUDGET}
    policy: Any = jaxrl.ope.within_budget(entrant.policy, data, budget, **options)
    words = entrant.words[: (*entrant.words, "--price").index("--price")]
    prices = [f"{metric}={price}" for metric, price in policy.prices.items()]
    return _Entrant(policy, (*words, *["--price"] * bool(prices), *prices))


def _entrants(flags: _Ope) -> dict[str, _Entrant]:
    """Each policy, by the name that it is shown under."""
    first, own = flags.policy, [word for word in flags.compare if word in _OWN]
    if not _is_run(first) and own:
        raise ValueError(f"--compare {own[0]} needs the folder of a run, and not {first}")
    entrants: dict[str, _Entrant] = {}
    for name in (name for name in (first, *flags.compare) if name not in own):
        if not _is_run(name):
            entrants[name] = _Entrant(name)
            continue
        step = flags.checkpoint if name == first else None
        words = (name, *["--best"] * flags.best, *["--checkpoint", str(step)] * (step is not None))
        run = lookup.run(name, flags.best, checkpoint=step)
        entrants |= _members(name, run, words, flags if name == first else None)
    if "checkpoints" in own:
        if not (kept := jaxrl.load(first).checkpoints):
            raise ValueError(f"{first} has no checkpoints to compare; train it with --keep-at")
        for step, run in kept.items():
            entrants |= _members(f"step {step}", run, (first, "--checkpoint", str(step)), flags)
    return entrants


def _members(name: str, run: jaxrl.Run, words: Any, flags: _Ope | None) -> dict[str, _Entrant]:
    """The member that the flags select, or all; of a further run, the first."""
    if flags is None:
        return {name: _Entrant(lookup.member(run, ()).policy(), words)}
    prices, priced = lookup.prices(run, flags.price), ("--price",) * bool(flags.price) + flags.price
    if "members" not in flags.compare or len(run.members) == 1:
        selected = ("--select",) * bool(flags.select) + flags.select
        policy = lookup.member(run, flags.select).policy(**prices)
        return {name: _Entrant(policy, (*words, *selected, *priced))}
    labels = {name_of(label): [f"{k}={x}" for k, x in label.items()] for label in run.members}
    return {
        f"{name}, {member}": _Entrant(policy, (*words, "--select", *labels[member], *priced))
        for member, policy in run.policies(**prices).items()
    }


def _is_run(name: str) -> bool:
    """Whether a word is a folder, or is meant for one."""
    return name != "uniform" and (pathlib.Path(name).expanduser().is_dir() or "/" in name)
