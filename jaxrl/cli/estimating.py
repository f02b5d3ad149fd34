"""`jaxrl ope`."""

import dataclasses
import pathlib
import warnings

import tyro

import jaxrl
from jaxrl._helpers import figures
from jaxrl.cli import reading


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Ope(reading.Reading):
    """Estimates what a policy would earn, from episodes that it has not learned from.

    Attributes:
        policy: The folder of a run, or the word uniform.
        data: The logs.
        policy_seed: Which of the run's seeds to evaluate; by default the first.
        plot: An image file for the estimates.
        discount: γ.
        time_gaps: Discount a step by γ to the power of its time_diff.
        metric: One of a table's metrics, to estimate in place of the reward.
        estimators: Their names; by default all that the data allows.
        fit_propensities: Fit a logging policy, in place of any logged propensities.
        folds: Each of this many parts of the episodes is scored by models fitted on the others.
        updates: The gradient steps of each model; by default, by the rows and the horizon.
        resamples: How often the bootstrap resamples the episodes.
        confidence: The share of the resamples that an interval holds.
        seed: The source of the folds, the models' weights and the resamples.
    """

    policy: tyro.conf.Positional[str]
    data: pathlib.Path
    out_of_bounds: tyro.conf.Suppress[None] = None
    policy_seed: int | None = None
    plot: pathlib.Path | None = None
    discount: float = 1.0
    time_gaps: bool = False
    metric: str | None = None
    estimators: tuple[str, ...] = ()
    fit_propensities: bool = False
    folds: int = 2
    updates: int | None = None
    resamples: int = 1000
    confidence: float = 0.95
    seed: int = 0


def ope(argv: list[str]) -> None:
    """Runs the command."""
    options = dataclasses.asdict(tyro.cli(_Ope, args=argv, prog="jaxrl ope"))
    policy, seed, plot = (options.pop(name) for name in ("policy", "policy_seed", "plot"))
    if plot is not None:
        figures.check_format("--plot", plot)
    if policy != "uniform":
        policy = jaxrl.load(policy).policy(seed)
    how = reading.pop_reading(options)
    # Every estimate stops where an episode does, however it ended.
    how["endings"] = how["endings"] or "truncated"
    data = reading.load(options.pop("data"), **how)
    options["estimators"] = options["estimators"] or None
    with warnings.catch_warnings(action="ignore", category=jaxrl.ope.SupportWarning):
        report = jaxrl.ope.evaluate(policy, data, **options)
    print(report)
    if plot is not None:
        report.plot(path=plot)
        print(f"Plot: {plot}")
