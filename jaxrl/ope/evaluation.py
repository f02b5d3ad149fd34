"""From policies and Episodes to estimates, or to a ranking."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl._helpers.checks import check_choice, direction, suggesting
from jaxrl.data import Episodes
from jaxrl.data.sampling import decisions
from jaxrl.data.summaries import counted
from jaxrl.ope import rules
from jaxrl.ope.catalogue import ESTIMATORS
from jaxrl.ope.estimate import Estimate
from jaxrl.ope.explanation import Explanation, Segments
from jaxrl.ope.problem import FQE, Options, Problem
from jaxrl.ope.ranking import Ranking
from jaxrl.ope.report import Report


class SupportWarning(UserWarning):
    """The logs may not be able to tell what the policy would earn."""


def evaluate(
    policy: Any,
    data: Episodes,
    *,
    discount: float = 1.0,
    time_gaps: bool = False,
    metric: str | Sequence[str] | None = None,
    segment: Any = None,
    estimators: Sequence[str] | None = None,
    fit_propensities: bool = False,
    allow_overlap: bool = False,
    threshold: float | None = None,
    bandwidth: float | None = None,
    folds: int = 2,
    updates: int | None = None,
    refits: int = 10,
    resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Report:
    """Estimates what a policy would earn in the episodes that were logged.

    Each reason to doubt the answer is in the report, and is also raised as a `SupportWarning`.

    Args:
        policy: A Policy with no memory; "uniform"; an action's name; a column of actions, or
            columns of their probabilities, from the table that `data` came from; a function from a
            DataFrame of features to those; or a JAX function from an observation to an action.
        data: Episodes that the policy has not learned from.
        discount: γ. Rows that have a discount of their own use that.
        time_gaps: Whether a step is discounted by γ to the power of its `time_diff`.
        metric: One of a table's metrics, to estimate in place of the reward; or a list, such as
            `["reward", "cost"]`, for one report on them all.
        segment: A feature's name or a column of the table, by which the mix of actions is shown.
        estimators: Their names; by default all that the data allows, but those with a `threshold`.
        fit_propensities: Whether a logging policy is fitted, in place of any logged propensities.
        allow_overlap: Whether to score a policy on rows that it learned from, which flatters it.
        threshold: λ of the clipped, switch and shrinkage estimators; by default, by the rows.
        bandwidth: For continuous actions and a policy with no density, the width of the kernel,
            in standard deviations of the logged actions; by default, by the rows.
        folds: The episodes are dealt into this many parts. Each is scored with models that were
            fitted on the others.
        updates: The gradient steps of each model; by default, by the rows and the horizon.
        refits: How many resamples a model is fitted to again, for the intervals of the estimators
            that rest on it alone. With 0 they have none, which is quicker.
        resamples: How often the bootstrap resamples the episodes.
        confidence: How often an interval should hold the true value.
        seed: The source of the folds, the models' weights and the resamples.
    """
    options, outcomes = _options(locals() | {"metric": None}), _outcomes(metric)
    problem = Problem(policy, data, options)
    decisions.check_data(data, metrics=[name for name in outcomes.values() if name])
    names, segments = (
        problem.chosen(estimators),
        None if segment is None else Segments.of(segment, data),
    )
    found = {
        prefix + name: own
        for prefix, outcome in outcomes.items()
        for name, own in problem.about(outcome).estimates(names).items()
    }
    about = {"policy": rules.name_of(policy)} | _about(data, options)
    explanation = Explanation.of(problem.policy, problem.data, problem.choices, segments)
    report = Report(found, tuple(problem.notes), confidence, outcomes.get(""), about, explanation)
    _warn(report.warnings)
    return report


def fitted_q_evaluation(
    policy: Any,
    data: Episodes,
    *,
    discount: float = 1.0,
    time_gaps: bool = False,
    allow_overlap: bool = False,
    folds: int = 2,
    updates: int | None = None,
    refits: int = 10,
    resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Estimate:
    """The mean value of the episodes' first states, under a Q that is fitted for the policy.

    It needs no propensities. The arguments are those of `evaluate`.
    """
    return Problem(policy, data, _options(locals())).estimates([FQE])[FQE].estimate()


@suggesting
def compare(
    policies: Any,
    data: Episodes,
    *,
    estimator: str | None = None,
    discount: float = 1.0,
    time_gaps: bool = False,
    metric: str | None = None,
    fit_propensities: bool = False,
    allow_overlap: bool = False,
    threshold: float | None = None,
    bandwidth: float | None = None,
    folds: int = 2,
    updates: int | None = None,
    refits: int = 10,
    resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Ranking:
    """Ranks policies by what they would earn, with paired intervals on their differences.

    All are scored on the same resamples of the episodes. The arguments that are
    not listed here are those of `evaluate`.

    Args:
        policies: A Run, for its seeds and its sweep; or a dict from names to policies or Runs, such
            as `run.checkpoints`. A policy is anything that `evaluate` takes.
        data: Episodes that no policy has learned from.
        estimator: By default the doubly robust one for each policy that the logs overlap enough
            with, and for the others the one that rests on a model alone.
        metric: One of a table's metrics, after "max:" or "min:" to say which way is better.
    """
    metric, is_cost = (None, False) if metric is None else direction("metric", metric)
    options, problems = _options(locals()), {}
    if estimator is not None:
        check_choice("estimator", estimator, ESTIMATORS)
    for name, policy in _named(policies).items():
        try:
            problems[name] = Problem(policy, data, options)
            problems[name].chosen(estimator and [estimator])
            _ = problems[name].log  # So that a faulty policy is found before any model is fitted.
        except (TypeError, ValueError) as error:
            error.add_note(f"This is about the policy {name!r}.")
            raise
    chosen = {name: estimator or own.suited() for name, own in problems.items()}
    found = {name: problems[name].estimates([own])[own] for name, own in chosen.items()}
    notes = dict.fromkeys(note for problem in problems.values() for note in problem.notes)
    ranking = Ranking(
        found, tuple(notes), confidence, metric, _about(data, options), chosen, is_cost
    )
    _warn(ranking.warnings)
    return ranking


def _options(arguments: Mapping[str, Any]) -> Options:
    return Options(**{k: v for k, v in arguments.items() if k in Options.__dataclass_fields__})


def _named(policies: Any) -> dict[Any, Any]:
    """Each policy by its name. A Run stands for all of its members that have not diverged."""
    if hasattr(policies, "policies"):
        named = dict(policies.policies())
    elif isinstance(policies, Mapping):
        named = {}
        for name, given in policies.items():
            members = given.policies() if hasattr(given, "policies") else {name: given}
            for member, policy in members.items():
                label = name if len(members) == 1 else f"{name}, {member}"
                if label in named:
                    raise ValueError(f"policies has two that would be named {label!r}")
                named[label] = policy
    else:
        raise TypeError(
            f"policies must be a Run, or a dict of policies by name; got {type(policies).__name__}"
        )
    if not named:
        raise ValueError("policies is empty, or has only members that diverged")
    return named


def _outcomes(metric: Any) -> dict[str, str | None]:
    """Each metric, or None for the reward, by what its estimators' names start with."""
    if metric is None or isinstance(metric, str):
        return {"": metric and metric.removeprefix("max:").removeprefix("min:")}
    if (
        not isinstance(metric, Sequence)
        or not metric
        or not all(isinstance(x, str) for x in metric)
    ):
        raise TypeError(f"metric must be a name or a list of names, got {metric!r}")
    return {"" if x == "reward" else f"{x}/": None if x == "reward" else x for x in metric}


def _about(data: Episodes, options: Options) -> dict[str, str]:
    sizes = f"{counted(len(data), 'episode')}, {counted(data.steps, 'row')}"
    gaps = ", to the power of each row's time_diff" * options.time_gaps
    is_own = data._steps.rows.discount is not None
    return {
        "data": f"{data._name}: {sizes}" if data._name else sizes,
        "discount": "each row's own" if is_own else f"{options.discount:g}{gaps}",
    }


def _warn(messages: Sequence[str]) -> None:
    for warning in messages:
        warnings.warn(warning, SupportWarning, stacklevel=3)
