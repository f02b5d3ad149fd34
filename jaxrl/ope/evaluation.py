"""From a policy and Episodes to estimates, with all the models fitted on the way."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.checks import check_choice, check_number, check_scalars, check_size
from jaxrl.data import Episodes
from jaxrl.data.episodes import check_episodes
from jaxrl.data.sampling import decisions
from jaxrl.ope import catalogue, fitted_q, models, support, targets
from jaxrl.ope.catalogue import ESTIMATORS
from jaxrl.ope.estimate import Estimate, check_resampling
from jaxrl.ope.estimators import per_episode
from jaxrl.ope.log import Floats, Log, Timeline
from jaxrl.ope.report import Report
from jaxrl.types import Box, Discrete

_FQE = "fitted_q_evaluation"
_FITTED = (
    "the propensities were fitted, not logged: the weighted estimates hold only if the features "
    "show all that the logging policy knew, and their intervals leave out the fit's error"
)
_UNCHECKED = (
    "these estimates rest on a model alone: their intervals leave out its error, which grows as "
    "the policy strays from the logged actions"
)


class SupportWarning(UserWarning):
    """The logs may not be able to tell what the policy would earn."""


def evaluate(
    policy: Any,
    data: Episodes,
    *,
    discount: float = 1.0,
    time_gaps: bool = False,
    metric: str | None = None,
    estimators: Sequence[str] | None = None,
    fit_propensities: bool = False,
    folds: int = 2,
    updates: int | None = None,
    resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Report:
    """Estimates what a policy would earn in the episodes that were logged.

    Each reason to doubt the answer is in the report, and is also raised as a `SupportWarning`.

    Args:
        policy: A Policy with no memory; a function from an observation to an action; "uniform";
            or an array of action probabilities, or continuous actions, for each step of `data`.
        data: Episodes that the policy has not learned from.
        discount: γ. Rows that have a discount of their own use that.
        time_gaps: Whether a step is discounted by γ to the power of its `time_diff`.
        metric: One of a table's metrics, to estimate in place of the reward.
        estimators: Their names; by default all that the data allows.
        fit_propensities: Whether a logging policy is fitted, in place of any logged propensities.
        folds: The episodes are dealt into this many parts. Each is scored with models that were
            fitted on the others.
        updates: The gradient steps of each model; by default, by the rows and the horizon.
        resamples: How often the bootstrap resamples the episodes.
        confidence: The share of the resamples that an interval holds.
        seed: The source of the folds, the models' weights and the resamples.
    """
    check_choice("fit_propensities", fit_propensities, (True, False))
    resampling = resamples, confidence, seed
    problem = _Problem(policy, data, discount, time_gaps, metric, folds, updates, resampling)
    names, doubts = _chosen(problem.data, estimators, fit_propensities)
    doubts += targets.mismatches(policy, data, problem.data)
    estimates = problem.estimates(names, fit_propensities)
    doubts += [doubt for estimate in estimates.values() for doubt in estimate.warnings]
    if not any("propensity" in ESTIMATORS[name].needs for name in names):
        doubts.append(_UNCHECKED)
    elif fit_propensities:
        doubts.append(_FITTED)
    report = Report(estimates, tuple(dict.fromkeys(doubts)), confidence, metric)
    for doubt in report.warnings:
        warnings.warn(doubt, SupportWarning, stacklevel=2)
    return report


def fitted_q_evaluation(
    policy: Any,
    data: Episodes,
    *,
    discount: float = 1.0,
    time_gaps: bool = False,
    folds: int = 2,
    updates: int | None = None,
    resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Estimate:
    """The mean value of the episodes' first states, under a Q that is fitted for the policy.

    Actions may be continuous, and no propensity is read. The interval leaves out the model's
    error. The arguments are those of `evaluate`.
    """
    resampling = resamples, confidence, seed
    problem = _Problem(policy, data, discount, time_gaps, None, folds, updates, resampling)
    return problem.estimates([_FQE], fit_propensities=False)[_FQE]


def logged_propensities(data: Episodes) -> Floats | None:
    """The probability of each discrete action, if every row has one."""
    log_prob = data.log_prob
    if log_prob is None or np.isnan(log_prob).any() or not isinstance(data.spec.action, Discrete):
        return None
    return np.exp(np.where(np.abs(log_prob) < 1e-6, 0, log_prob), dtype=np.float64)


class _Problem:
    """Checked arguments, and the arrays that follow from them."""

    def __init__(
        self,
        policy: Any,
        data: Episodes,
        discount: float,
        time_gaps: bool,
        metric: str | None,
        folds: int,
        updates: int | None,
        resampling: tuple[int, float, int],
    ) -> None:
        check_episodes("data", data)
        if not isinstance(data.spec.action, Box | Discrete):
            raise ValueError(
                f"off-policy estimates need Discrete or Box actions, but data has "
                f"{data.spec.action}; jaxrl.evaluate scores any policy in an env"
            )
        check_number("discount", discount, 0, 1)
        check_scalars("discount", discount)
        check_choice("time_gaps", time_gaps, (True, False))
        check_size("folds", folds, low=2)
        check_size("updates", 1 if updates is None else updates)
        check_resampling(*resampling)
        if data.spec.num_agents is not None:
            raise ValueError("data has several agents, and the estimators are for one")
        metrics = [] if metric is None else [metric]
        decisions.check_data(data, gap_discount=discount if time_gaps else None, metrics=metrics)

        self.policy, self.updates, self.resampling = policy, updates, resampling
        self.data = targets.matched(policy, data)
        self.folds, rows = models.Folds(self.data, folds, resampling[2]), self.data._steps.rows
        self.reward = np.asarray(decisions.outcome(rows, metric), np.float64)
        self.discount = np.asarray(decisions.discounts(rows, float(discount), time_gaps), float)

    def estimates(self, names: Sequence[str], fit_propensities: bool) -> dict[str, Estimate]:
        data, (resamples, confidence, seed) = self.data, self.resampling
        choices = targets.choices(self.policy, data, jax.random.key(seed))
        if not isinstance(data.spec.action, Discrete):
            return {_FQE: self._continuous(choices)}
        log = Log(
            action=data.action - data.spec.action.start,
            reward=self.reward,
            target=choices,
            propensity=None if fit_propensities else logged_propensities(data),
            lengths=data.lengths,
            discount=self.discount,
        )
        needs, fitted = {need for name in names for need in ESTIMATORS[name].needs}, {}
        if "propensity" in needs and fit_propensities:
            fitted["propensity"] = models.propensities(self.folds, self.updates)
        if "model_reward" in needs:
            fitted["model_reward"] = models.rewards(self.folds, self.reward, self.updates)
        if "model_value" in needs:
            fitted["model_value"] = self._values(choices)
        log = log.replace(**fitted)
        options = {"resamples": resamples, "confidence": confidence, "seed": seed}
        return {name: ESTIMATORS[name].function(log, **options) for name in names}

    def _values(self, choices: Any) -> Floats:
        return fitted_q.values(self.folds, self.reward, self.discount, choices, self.updates)

    def _continuous(self, choices: Any) -> Estimate:
        line, doubts = Timeline(self.data.lengths, self.discount), support.of_size(len(self.data))
        action = self.data.action.reshape(self.data.steps, 1, -1)
        beyond = (choices < action.min(0, keepdims=True)) | (choices > action.max(0, keepdims=True))
        if (share := beyond.any(axis=2).mean()) > 0.05:
            doubts.append(
                f"{share:.0%} of the policy's actions lie beyond the range of the logged ones, so "
                "no estimate knows what they earn"
            )
        first = self._values(choices)[line.starts].mean(axis=1)
        return per_episode(line, self.reward, first, self.resampling, math.nan, doubts)


def _chosen(data: Episodes, names: Any, fit_propensities: bool) -> tuple[list[str], list[str]]:
    """The estimators to run, and why any were left out."""
    allowed, why = list(ESTIMATORS), None
    if not isinstance(data.spec.action, Discrete):
        allowed, why = [_FQE], "the actions are continuous, which only fitted Q evaluation takes"
        if fit_propensities:
            raise ValueError(f"fit_propensities is for discrete actions, but {why}")
    elif logged_propensities(data) is None and not fit_propensities:
        allowed = [name for name in allowed if "propensity" not in ESTIMATORS[name].needs]
        why = (
            "the data lacks propensities, which the weighted estimators need; log them, or have a "
            "logging policy fitted with fit_propensities"
        )
    if names is None:
        usual = catalogue.possible(("propensity", "model_reward", "model_value"), max(data.lengths))
        return [name for name in usual if name in allowed] or allowed, [why] if why else []

    if isinstance(names, str) or not isinstance(names, Sequence) or not names:
        raise TypeError(f"estimators must be a list of names, got {names!r}")
    for name in names:
        check_choice("each of estimators", name, ESTIMATORS)
        if name not in allowed:
            raise ValueError(f"{name} is refused: {why}")
    return [name for name in ESTIMATORS if name in names], []
