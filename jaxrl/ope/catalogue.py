"""The estimators by name: what each measures, and what it needs."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from jaxrl.ope import estimators, weighted
from jaxrl.ope.estimate import Estimate

PER_ROW, PER_EPISODE = "reward per row", "return per episode"


class Entry(NamedTuple):
    """An estimator, its unit, and the optional arrays of a Log that it reads."""

    function: Callable[..., Estimate]
    unit: str
    needs: set[str]


_WEIGHTS, _REWARD, _VALUE = {"propensity"}, {"model_reward"}, {"model_value"}
ESTIMATORS = {
    "direct_method": Entry(estimators.direct_method, PER_ROW, _REWARD),
    "ips": Entry(estimators.ips, PER_ROW, _WEIGHTS),
    "self_normalized_ips": Entry(estimators.self_normalized_ips, PER_ROW, _WEIGHTS),
    "doubly_robust": Entry(estimators.doubly_robust, PER_ROW, _WEIGHTS | _REWARD),
    "fitted_q_evaluation": Entry(estimators.first_value, PER_EPISODE, _VALUE),
    "per_decision_is": Entry(estimators.per_decision_is, PER_EPISODE, _WEIGHTS),
    "sequential_doubly_robust": Entry(
        estimators.sequential_doubly_robust, PER_EPISODE, _WEIGHTS | _VALUE
    ),
    "weighted_doubly_robust": Entry(
        weighted.weighted_doubly_robust, PER_EPISODE, _WEIGHTS | _VALUE
    ),
    "magic": Entry(weighted.magic, PER_EPISODE, _WEIGHTS | _VALUE),
}


def possible(arrays: Collection[str], longest: int) -> list[str]:
    """The estimators that these arrays allow. For a bandit log, those per episode add nothing."""
    return [
        name
        for name, entry in ESTIMATORS.items()
        if entry.needs <= set(arrays) and (longest > 1 or entry.unit == PER_ROW)
    ]
