"""`jaxrl ope`."""

import dataclasses
import pathlib
import sys
import warnings
from typing import Any

import tyro

import jaxrl
from jaxrl._helpers import figures
from jaxrl._helpers.checks import check_choice
from jaxrl.cli import data_flags, lookup
from jaxrl.ope.findings import SUFFIXES


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Ope(data_flags.Reading):
    """Estimates what a policy would earn, from episodes that it has not learned from.

    Attributes:
        policy: The folder of a run, or the word uniform.
        data: The logs.
        select: Which of the run's members, as in: seed=2 learning_rate=0.001. By default the first.
        best: Take the states that --keep-best kept, and not the last ones.
        compare: Rank it among others: further folders, the word uniform, or the words members or
            checkpoints for the run's own.
        plot: An image file for the estimates.
        report: Files to write the results to, each ending in .html, .json or .csv.
        json: Print the results as JSON.
        discount: γ.
        time_gaps: Discount a step by γ to the power of its time_diff.
        metric: One of a table's metrics, to estimate in place of the reward. With --compare, put
            max: or min: before it.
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
    compare: tuple[str, ...] = ()
    plot: pathlib.Path | None = None
    report: tuple[pathlib.Path, ...] = ()
    json: bool = False
    discount: float = 1.0
    time_gaps: bool = False
    metric: str | None = None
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


def ope(argv: list[str]) -> None:
    """Runs the command."""
    options = dataclasses.asdict(tyro.cli(_Ope, args=argv, prog="jaxrl ope"))
    names = "policy", "select", "compare", "plot", "report", "estimators"
    first, select, others, plot, files, estimators = map(options.pop, names)
    best, as_json = options.pop("best"), options.pop("json")
    if plot is not None:
        figures.check_format("--plot", plot)
    for file in files:
        check_choice("the suffix of --report", file.suffix.lower(), SUFFIXES)
        if file.suffix.lower() == ".html":
            figures.pyplot()  # If it is missing, that shows before the work.
    if others and estimators[1:]:
        raise ValueError("--compare takes one of --estimators, by which it ranks")
    policies = _policies(first, select, others, best)
    how = data_flags.pop_reading(options)
    # Every estimate stops where an episode does, however it ended.
    how["endings"] = how["endings"] or "truncated"
    data = data_flags.load(options.pop("data"), **how)
    found: Any
    with warnings.catch_warnings(action="ignore", category=jaxrl.ope.SupportWarning):
        if others:
            estimator = estimators[0] if estimators else None
            found = jaxrl.ope.compare(policies, data, estimator=estimator, **options)
        else:
            found = jaxrl.ope.evaluate(
                policies[first], data, estimators=estimators or None, **options
            )
    print(found._json().rstrip() if as_json else found)
    notices = sys.stderr if as_json else sys.stdout
    if plot is not None:
        found.plot(path=plot)
        print(f"Plot: {plot}", file=notices)
    for file in files:
        found.save(file)
        print(f"Report: {file}", file=notices)


def _policies(
    first: str, select: tuple[str, ...], others: tuple[str, ...], best: bool
) -> dict[str, Any]:
    """Each policy, or Run of them, by the name that it is shown under."""
    own = [word for word in others if word in ("members", "checkpoints")]
    if first == "uniform" and own:
        raise ValueError(f"--compare {own[0]} needs the folder of a run, and not uniform")
    policies: dict[str, Any] = {
        name: name
        if name == "uniform"
        else lookup.member(lookup.run(name, best), select if name == first else ()).policy()
        for name in (first, *others)
        if name not in own
    }
    if "members" in own:
        policies[first] = lookup.run(first, best)
    if "checkpoints" in own:
        if not (kept := jaxrl.load(first).checkpoints):
            raise ValueError(f"{first} has no checkpoints to compare; train it with --keep-at")
        for steps, run in kept.items():
            policies[f"step {steps}"] = (
                run if "members" in own else lookup.member(run, select).policy()
            )
    return policies
