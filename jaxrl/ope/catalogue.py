"""The estimators by name: what each measures, and what it needs."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from jaxrl._helpers.checks import check_number
from jaxrl.ope import means, support, unsupported, weighted
from jaxrl.ope.estimate import Bootstrap, Resampled
from jaxrl.ope.log import Log, check_log

PER_ROW, PER_EPISODE = "reward per row", "return per episode"


class Entry(NamedTuple):
    """An estimator, its unit, and the optional arrays of a Log that it reads.

    One that `has_threshold` runs only if it is named.
    """

    function: Callable[..., Resampled]
    unit: str
    needs: set[str]
    has_threshold: bool = False

    @property
    def is_weighted(self) -> bool:
        """Whether it uses importance weights, and does not rest on a model alone."""
        return "propensity" in self.needs


_WEIGHTS, _REWARD, _VALUE = {"propensity"}, {"model_reward"}, {"model_value"}
ESTIMATORS = {
    "direct_method": Entry(means.direct_method, PER_ROW, _REWARD),
    "ips": Entry(means.ips, PER_ROW, _WEIGHTS),
    "self_normalized_ips": Entry(means.self_normalized_ips, PER_ROW, _WEIGHTS),
    "doubly_robust": Entry(means.doubly_robust, PER_ROW, _WEIGHTS | _REWARD),
    "clipped_ips": Entry(means.clipped_ips, PER_ROW, _WEIGHTS, True),
    "clipped_doubly_robust": Entry(means.clipped_doubly_robust, PER_ROW, _WEIGHTS | _REWARD, True),
    "switch_doubly_robust": Entry(means.switch_doubly_robust, PER_ROW, _WEIGHTS | _REWARD, True),
    "shrinkage_doubly_robust": Entry(
        means.shrinkage_doubly_robust, PER_ROW, _WEIGHTS | _REWARD, True
    ),
    "fitted_q_evaluation": Entry(means.first_value, PER_EPISODE, _VALUE),
    "per_decision_is": Entry(means.per_decision_is, PER_EPISODE, _WEIGHTS),
    "sequential_doubly_robust": Entry(
        means.sequential_doubly_robust, PER_EPISODE, _WEIGHTS | _VALUE
    ),
    "weighted_doubly_robust": Entry(
        weighted.weighted_doubly_robust, PER_EPISODE, _WEIGHTS | _VALUE
    ),
    "magic": Entry(weighted.magic, PER_EPISODE, _WEIGHTS | _VALUE),
}


def possible(arrays: Collection[str], longest: int) -> list[str]:
    """The usual estimators that these arrays allow. A bandit log needs none per episode."""
    return [
        name
        for name, entry in ESTIMATORS.items()
        if entry.needs <= set(arrays) and not entry.has_threshold
        if longest > 1 or entry.unit == PER_ROW
    ]


def resampled(
    name: str,
    log: Log,
    resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
    threshold: float | None = None,
) -> Resampled:
    """Runs an estimator, and doubts an answer that the logged rewards could not add up to."""
    entry = ESTIMATORS[name]
    check_log(log, name, *sorted(entry.needs, reverse=True))
    check_threshold(threshold)
    bootstrap = Bootstrap(len(log.lengths), resamples, confidence, seed)
    found = entry.function(log, bootstrap, *[threshold] * entry.has_threshold)
    value, is_per_episode = float(found.values[0]), entry.unit == PER_EPISODE
    warnings = support.of_value(log, name, value, is_per_episode)
    # Where there is no model, plain weights count nothing, and normalised ones the mean.
    guesses = np.nan_to_num(value) if entry.function is means.self_normalized_ips else 0
    for model in entry.needs - _WEIGHTS:
        guesses = getattr(log, model)
    guessed, doubts = unsupported.of(log, guesses, is_per_episode=is_per_episode)
    return found.replace(warnings=[*doubts, *found.warnings, *warnings], guessed=guessed)


def check_threshold(threshold: float | None) -> None:
    """Checks an argument of that name."""
    if threshold is not None:
        check_number("threshold", threshold, above=0)
