"""One policy's estimates, side by side."""

from typing import Any

from jaxrl._helpers.checks import check_choice
from jaxrl.ope import findings
from jaxrl.ope.estimate import Estimate
from jaxrl.ope.findings import Findings, Table, interval_text, number_text

# The estimators that a verdict may quote, the most trusted first.
_PREFERRED = (
    *("weighted_doubly_robust", "magic", "sequential_doubly_robust", "fitted_q_evaluation"),
    *("per_decision_is", "doubly_robust", "self_normalized_ips"),
)


class Report(Findings):
    """What `evaluate` returns: a mapping from estimators' names to Estimates. It prints as a table.

    Attributes:
        notes: Remarks on the method, which are no reasons for doubt.
        confidence: How often an interval should hold the true value.
        metric: The metric that stood in for the reward, if any.
    """

    _TITLE, _KEY = "What a policy would earn, estimated from logs", "estimator"

    def difference(self, estimator: str) -> Estimate:
        """The policy's estimate less what the logging policy earned, with a paired interval."""
        check_choice("estimator", estimator, list(self))
        return self._differences(estimator)["logged"]

    def _estimator(self, name: Any) -> str:
        return str(name)

    def _conclusion(self) -> str:
        names = [name for name in _PREFERRED if name in self] or list(self)
        # Where the weights fail, the estimators that add them to the model only add noise.
        is_thin = "fitted_q_evaluation" in self and self[names[0]].effective_size < 30
        return (
            f"The policy's {self._against_logged('fitted_q_evaluation' if is_thin else names[0])}"
        )

    def _tables(self) -> list[Table]:
        tables = []
        for unit, names in self._by_unit().items():
            rows: Table = [(unit, "estimate", self._interval_name, "ratio", "effective size")]
            for name in names:
                own, label = self[name], f"  {self._label(name)}"
                cells = interval_text(own), number_text(own.ratio, 3), findings.size_text(own)
                rows.append((label, number_text(own.value), *cells))
            tables.append([*rows, ("  the logging policy", number_text(own.logged), "", "", "")])
        return tables

    def _all_tables(self) -> list[Table]:
        gaps = {self._label(name): self.difference(name) for name in self}
        rows = [(name, number_text(own.value), interval_text(own)) for name, own in gaps.items()]
        header = "the policy less the logging policy", "difference", self._interval_name
        return [*self._tables(), [header, *rows]]
