"""One log, with its checked options: from a policy to its estimates, fitting models on the way."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.checks import check_choice, check_number, check_scalars, check_size
from jaxrl.data import Episodes
from jaxrl.data.episodes import check_episodes
from jaxrl.data.sampling import decisions
from jaxrl.data.steps import UNTRIED
from jaxrl.ope import catalogue, densities, fitted_q, models, rules, support, targets
from jaxrl.ope.catalogue import ESTIMATORS
from jaxrl.ope.estimate import Bootstrap, Resampled, check_resampling
from jaxrl.ope.items import Drawn, ItemLog
from jaxrl.ope.log import Floats, Log
from jaxrl.spaces import Candidates
from jaxrl.types import Box, Discrete, Policy

FQE = "fitted_q_evaluation"
_FITTED = (
    "the propensities were fitted, not logged: the weighted estimates hold only if the features "
    "show all that the logging policy knew, and their intervals leave out the fit's error"
)
_NO_PROPENSITIES = (
    "the data lacks propensities, which the weighted estimators need; log them, or have a logging "
    "policy fitted with fit_propensities"
)
_NO_DENSITIES = (
    "the data lacks its actions' densities, as log_prob, which the weighted estimators need"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `evaluate` that are settings. It documents them."""

    discount: float = 1.0
    time_gaps: bool = False
    metric: str | None = None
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

    def __post_init__(self) -> None:
        check_number("discount", self.discount, 0, 1)
        check_scalars("discount", self.discount)
        check_choice("time_gaps", self.time_gaps, (True, False))
        check_choice("fit_propensities", self.fit_propensities, (True, False))
        check_choice("allow_overlap", self.allow_overlap, (True, False))
        catalogue.check_threshold(self.threshold)
        check_number("bandwidth", 1 if self.bandwidth is None else self.bandwidth, above=0)
        check_size("folds", self.folds, low=2)
        check_size("updates", 1 if self.updates is None else self.updates)
        check_resampling(self.resamples, self.confidence, self.seed)
        check_size("refits", self.refits, low=0, high=self.resamples)

    @property
    def resampling(self) -> tuple[int, float, int]:
        return self.resamples, self.confidence, self.seed


class Problem:
    """A policy and the logs that it is evaluated on.

    Attributes:
        policy: The policy, as a Policy or a Rule.
        data: The logs, in the policy's spaces.
        reward: Each row's reward, or its metric.
        discount: Each row's discount.
        notes: Remarks on the method, once `estimates` has run.
        has_converged: Whether the models that it fitted then had enough updates.
    """

    def __init__(self, policy: Any, data: Episodes, options: Options) -> None:
        check_episodes("data", data)
        if not isinstance(data.spec.action, Box | Discrete):
            raise ValueError(
                f"off-policy estimates need Discrete or Box actions, but data has "
                f"{data.spec.action}; jaxrl.evaluate scores any policy in an env"
            )
        if data.spec.num_agents is not None:
            raise ValueError("data has several agents, and the estimators are for one")
        self._is_discrete = isinstance(data.spec.action, Discrete)
        if options.fit_propensities and not self._is_discrete:
            raise ValueError("fit_propensities is for discrete actions, and data's are continuous")
        if options.fit_propensities and isinstance(data.spec.action, Candidates):
            raise ValueError("fit_propensities needs the same actions in each row, not candidates")
        discount, metric, by_gaps = float(options.discount), options.metric, options.time_gaps
        metrics = [] if metric is None else [metric]
        decisions.check_data(data, gap_discount=discount if by_gaps else None, metrics=metrics)

        self._options, self._given, self.notes = options, data, list[str]()
        self.policy, self.data = targets.matched(rules.resolved(policy, data), data)
        learned_from = vars(policy).get("_learned_from") if isinstance(policy, Policy) else None
        self._leaks = targets.leaks(learned_from, targets.as_learned(policy, self.data))
        if self._leaks and not options.allow_overlap:
            raise ValueError(f"{self._leaks[0]}; or to see them anyway, pass allow_overlap=True")
        self.has_converged = True
        self._folds = models.Folds(self.data, options.folds, options.seed)
        self.reward = np.asarray(decisions.outcome(self.data._steps.rows, metric), np.float64)
        self.discount = np.asarray(decisions.discounts(self.data._steps.rows, discount, by_gaps))

    def about(self, metric: str | None) -> "Problem":
        """The same for another metric, or for the reward. The policy is not asked again."""
        other, log = copy.copy(self), self.log
        other.reward = np.asarray(decisions.outcome(self.data._steps.rows, metric), np.float64)
        vars(other)["log"] = log.replace(reward=other.reward)
        return other

    def chosen(self, names: Any) -> list[str]:
        """The estimators to run, given an argument named `estimators`."""
        allowed = [n for n in ESTIMATORS if self._has_weights or not ESTIMATORS[n].is_weighted]
        if names is None:
            arrays = "propensity", "model_reward", "model_value"
            usual = [n for n in catalogue.possible(arrays, max(self.data.lengths)) if n in allowed]
            return usual if self._is_discrete or self._has_weights else [FQE]
        if isinstance(names, str) or not isinstance(names, Sequence) or not names:
            raise TypeError(f"estimators must be a list of names, got {names!r}")
        for name in names:
            check_choice("each of estimators", name, ESTIMATORS)
            if name not in allowed:
                why = _NO_PROPENSITIES if self._is_discrete else _NO_DENSITIES
                raise ValueError(f"{name} is refused: {why}")
        return [name for name in ESTIMATORS if name in names]

    def suited(self) -> str:
        """The doubly robust estimator, or where the weights fail, the one on a model alone."""
        if self.data.lengths.max() == 1:
            return "direct_method" if self.log.propensity is None else "doubly_robust"
        has_overlap = self._has_weights and support.has_overlap(self.log)
        return "weighted_doubly_robust" if has_overlap else FQE

    def estimates(self, names: Sequence[str]) -> dict[str, Resampled]:
        """Runs these estimators. Each answer has all the warnings about it."""
        options, log, warnings = self._options, self.log, self._warnings()
        needs, fitted = {need for name in names for need in ESTIMATORS[name].needs}, {}
        actions = models.Actions.of(self.data, self.choices)
        if "model_reward" in needs:
            model = models.rewards(self._folds, actions, log.reward, options.updates)
            fitted["model_reward"] = model
        if "model_value" in needs:
            fitted["model_value"] = fitted_q.model(self._folds, actions, log, options.updates)
        log = log.replace(**{name: model.predictions() for name, model in fitted.items()})
        self.has_converged = not any(model.warnings for model in fitted.values())

        found = {}
        for name in names:
            own, needs = (
                catalogue.resampled(name, log, *options.resampling, options.threshold),
                ESTIMATORS[name].needs,
            )
            more = [
                *warnings,
                *[_FITTED] * (options.fit_propensities and ESTIMATORS[name].is_weighted),
            ]
            more += [warning for need in needs & fitted.keys() for warning in fitted[need].warnings]
            if not ESTIMATORS[name].is_weighted:
                own = self._refitted(own, fitted[min(needs)], is_per_row=name != FQE)
            found[name] = own.replace(warnings=[*more, *own.warnings])
        return found

    @functools.cached_property
    def log(self) -> Log:
        """The estimators' arrays, but for the models'."""
        data, options, space = self.data, self._options, self.data.spec.action
        arrays = {"reward": self.reward, "lengths": data.lengths, "discount": self.discount}
        if not isinstance(space, Discrete):
            log, notes = densities.log_of(
                self.policy, data, self.choices, options.bandwidth, **arrays
            )
            self.notes += notes if self._has_weights else [_NO_DENSITIES]
            return log
        propensity = logged_propensities(data)
        if options.fit_propensities:
            propensity = models.propensities(self._folds, options.updates)
        if isinstance(self.choices, Drawn):
            return ItemLog.of(data, self.choices, propensity, **arrays)
        action = data.action - space.start
        logged = {"propensity": propensity, "untried": data._extra(UNTRIED)}
        return Log(action=action, target=self.choices, **logged, **arrays)

    @functools.cached_property
    def choices(self) -> Any:
        """What the policy would do in each row."""
        return targets.choices(self.policy, self.data, jax.random.key(self._options.seed))

    @functools.cached_property
    def _has_weights(self) -> bool:
        if not self._is_discrete:
            return densities.are_logged(self.data)
        return self._options.fit_propensities or logged_propensities(self.data) is not None

    def _warnings(self) -> list[str]:
        """Those that do not depend on the estimator."""
        warnings = self._leaks + [_NO_PROPENSITIES] * (self._is_discrete and not self._has_weights)
        is_matched = hasattr(self.policy, "spec")
        return warnings + (targets.lost_features(self._given, self.data) if is_matched else [])

    def _refitted(self, found: Resampled, model: models.Model, *, is_per_row: bool) -> Resampled:
        """A model's own estimate, with its value in each resample that it is refitted to."""
        log, count = self.log, self._options.refits
        if not count or not log.reward.any():
            return found
        bootstrap, line = Bootstrap(len(log.lengths), *self._options.resampling), log._timeline
        rows, values = np.arange(len(log.reward)) if is_per_row else line.starts, [found.values[0]]
        for resample in range(1, count + 1):
            weights = np.repeat(bootstrap.counts(resample), log.lengths)
            expected = np.sum(model.refitted(weights, resample, rows) * log.target[rows], axis=1)
            values.append(np.average(expected, weights=weights[rows]))
        logged = found.logged[: count + 1]
        return found.replace(
            values=np.array(values), logged=logged, margins=(0, 0), are_refits=True
        )


def logged_propensities(data: Episodes) -> Floats | None:
    """The probability of each discrete action, if every row has one."""
    log_prob = data.log_prob
    if log_prob is None or np.isnan(log_prob).any() or not isinstance(data.spec.action, Discrete):
        return None
    return np.exp(np.where(np.abs(log_prob) < 1e-6, 0, log_prob), dtype=np.float64)
