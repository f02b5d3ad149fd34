"""Off-policy evaluation: what a policy would earn, estimated from another policy's logs."""

from jaxrl.ope.budgets import within_budget
from jaxrl.ope.estimate import Estimate
from jaxrl.ope.estimators import (
    clipped_doubly_robust,
    clipped_ips,
    direct_method,
    doubly_robust,
    ips,
    magic,
    per_decision_is,
    self_normalized_ips,
    sequential_doubly_robust,
    shrinkage_doubly_robust,
    switch_doubly_robust,
    weighted_doubly_robust,
)
from jaxrl.ope.evaluation import SupportWarning, compare, evaluate, fitted_q_evaluation
from jaxrl.ope.log import Log
from jaxrl.ope.ranking import Ranking
from jaxrl.ope.report import Report

__all__ = [
    "Estimate",
    "Log",
    "Ranking",
    "Report",
    "SupportWarning",
    "clipped_doubly_robust",
    "clipped_ips",
    "compare",
    "direct_method",
    "doubly_robust",
    "evaluate",
    "fitted_q_evaluation",
    "ips",
    "magic",
    "per_decision_is",
    "self_normalized_ips",
    "sequential_doubly_robust",
    "shrinkage_doubly_robust",
    "switch_doubly_robust",
    "weighted_doubly_robust",
    "within_budget",
]
