"""One policy's estimates, side by side."""

from collections.abc import Mapping
from typing import Any

from jaxrl._helpers import pages
from jaxrl._helpers.checks import check_choice
from jaxrl.data import frames
from jaxrl.ope import findings, plots
from jaxrl.ope.estimate import Estimate, Resampled
from jaxrl.ope.explanation import Explanation
from jaxrl.ope.findings import Findings, Table, interval_text, number_text

# The estimators that a verdict may quote, the most trusted first.
_PREFERRED = (
    *("weighted_doubly_robust", "magic", "sequential_doubly_robust", "fitted_q_evaluation"),
    *("per_decision_is", "doubly_robust", "self_normalized_ips"),
)
_NO_CAUSES = (
    "This shows what the policy reads, and not what causes the outcome. Of two features that tell "
    "the same, it may read either."
)


class Report(Findings):
    """What `evaluate` returns: a mapping from estimators' names to Estimates. It prints as a table.

    In a report on several metrics, a metric's estimates have names such as "cost/ips".

    Attributes:
        notes: Remarks on the method, which are no reasons for doubt.
        confidence: How often an interval should hold the true value.
        metric: The metric that stood in for the reward, if any.
        about: In words, the policy, the data and the discount.
        importance: For each of a table's features, the share of the policy's choices that change
            when it is shuffled among the rows; the largest first.
    """

    _TITLE, _KEY = "What a policy would earn, estimated from logs", "estimator"

    def __init__(
        self,
        found: Mapping[str, Resampled],
        notes: tuple[str, ...],
        confidence: float,
        metric: str | None,
        about: Mapping[str, str],
        explanation: Explanation,
    ) -> None:
        super().__init__(found, notes, confidence, metric, about)
        self._explanation, self.importance = explanation, explanation.importance

    def action_mix(self) -> Any:
        """A DataFrame of each `action`'s share in the `logs` and the `policy`, by `segment`.

        For continuous actions and for candidates, it has the mean of each entry or feature.
        """
        return frames.pandas().DataFrame(self._explanation.mix)

    def difference(self, estimator: str) -> Estimate:
        """The policy's estimate less what the logging policy earned, with a paired interval."""
        check_choice("estimator", estimator, list(self))
        return self._differences(estimator)["logged"]

    def _estimator(self, name: Any) -> str:
        return str(name).rpartition("/")[2]

    def _metric(self, name: Any) -> str | None:
        return str(name).rpartition("/")[0] or self.metric

    def _conclusion(self) -> str:
        prefixes = dict.fromkeys(name.removesuffix(self._estimator(name)) for name in self)
        return "The policy's " + ". Its ".join(
            self._against_logged(self._quoted(x)) for x in prefixes
        )

    def _quoted(self, prefix: str) -> str:
        """The estimate that the verdict quotes, among those whose names start so."""
        own = [name for name in self if name == prefix + self._estimator(name)]
        names = [prefix + name for name in _PREFERRED if prefix + name in own] or own
        # Where the weights fail, the estimators that add them to the model only add noise.
        model = f"{prefix}fitted_q_evaluation"
        return model if model in own and self[names[0]].effective_size < 30 else names[0]

    def _explained(self) -> list[str]:
        own, parts = self._explanation, [pages.element("h2", "What the policy does")]
        if own.are_shares:
            parts.append(pages.picture(plots.mix(own), "The mix of actions"))
        if own.mix:
            parts.append(pages.table(self._mix_table()))
        if self.importance:
            label = "% of its choices that change when the feature is shuffled"
            picture = pages.picture(plots.importance(own, label), "The features' importance")
            parts += [pages.element("h2", "What it goes by"), picture]
            parts.append(pages.element("p", _NO_CAUSES, "note"))
        return parts

    def _mix_table(self) -> Table:
        own, cells = self._explanation, dict[tuple[str, str], list[str]]()
        text = "{:.0%}".format if own.are_shares else number_text
        for row in own.mix:
            cell = f"{text(row['logs'])} → {text(row['policy'])}"
            cells.setdefault((row["segment"], f"{row['rows']:,}"), []).append(cell)
        corner = f"{f'{own.by}: ' * bool(own.by)}the logs → the policy"
        header = corner, "rows", *dict.fromkeys(row["action"] for row in own.mix)
        return [header, *((*where, *row) for where, row in cells.items())]

    def _more(self) -> dict[str, Any]:
        return {"action_mix": self._explanation.mix, "importance": self.importance}

    def _label(self, name: Any) -> str:
        return f"{self._estimator(name)}{' *' * self._is_model_only(name)}"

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
        gaps = {Findings._label(self, name): self.difference(name) for name in self}
        rows = [(name, number_text(own.value), interval_text(own)) for name, own in gaps.items()]
        header = "the policy less the logging policy", "difference", self._interval_name
        return [*self._tables(), [header, *rows]]
