"""Off-policy evaluation: what a policy would earn, estimated from another policy's logs."""

from jaxrl.ope.estimate import Estimate
from jaxrl.ope.estimators import (
    direct_method,
    doubly_robust,
    ips,
    per_decision_is,
    self_normalized_ips,
    sequential_doubly_robust,
)
from jaxrl.ope.evaluation import SupportWarning, evaluate, fitted_q_evaluation
from jaxrl.ope.log import Log
from jaxrl.ope.report import Report
from jaxrl.ope.weighted import magic, weighted_doubly_robust

__all__ = [
    "Estimate",
    "Log",
    "Report",
    "SupportWarning",
    "direct_method",
    "doubly_robust",
    "evaluate",
    "fitted_q_evaluation",
    "ips",
    "magic",
    "per_decision_is",
    "self_normalized_ips",
    "sequential_doubly_robust",
    "weighted_doubly_robust",
]
