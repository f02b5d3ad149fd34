"""Several policies' estimates, the best first."""

import collections
import itertools
import math
from collections.abc import Mapping
from typing import Any

from jaxrl._helpers.checks import check_choice
from jaxrl.ope import findings
from jaxrl.ope.estimate import Estimate, Resampled
from jaxrl.ope.findings import Findings, Table, interval_text, number_text

_LUCK = (
    "the best of several estimates is partly the luckiest, so it tends to be too good. For a "
    "figure to report, evaluate that policy on episodes that played no part in choosing it"
)
# A page shows the difference between each two of this many of the best.
_MOST_PAIRED = 6


class Ranking(Findings):
    """What `compare` returns: a mapping from policies' names to Estimates, the best first.

    Attributes:
        estimators: The name of the estimator that scored each.
        estimator: The best one's.
        notes: Remarks on the method, which are no reasons for doubt.
        confidence: How often an interval should hold the true value.
        metric: The metric that stood in for the reward, if any.
        about: In words, the data and the discount.
    """

    _TITLE, _KEY = "Policies ranked by what they would earn, estimated from logs", "policy"

    def __init__(
        self,
        found: Mapping[Any, Resampled],
        notes: tuple[str, ...],
        confidence: float,
        metric: str | None,
        about: Mapping[str, str],
        estimators: Mapping[Any, str],
        is_cost: bool = False,
    ) -> None:
        def rank(name: Any) -> float:
            value = found[name].values[0]
            return math.inf if math.isnan(value) else value if is_cost else -value

        ordered = {name: found[name] for name in sorted(found, key=rank)}
        notes = (*notes, *[_LUCK] * (len(found) > 1))
        super().__init__(ordered, notes, confidence, metric, about)
        self.estimators = {name: estimators[name] for name in ordered}
        self.estimator = self.estimators[self.best]

    @property
    def best(self) -> Any:
        """The name of the policy with the highest estimate, or for a "min:" metric the lowest."""
        return next(iter(self))

    @property
    def warnings(self) -> tuple[str, ...]:
        """Each reason to doubt the estimates, once, after the names that it is about if not all."""
        about = collections.defaultdict(list)
        for name, own in self.items():
            for warning in own.warnings:
                about[warning].append(str(name))
        return tuple(
            warning if len(names) == len(self) else f"for {'; '.join(names)}: {warning}"
            for warning, names in about.items()
        )

    def difference(self, name: Any, other: Any = None) -> Estimate:
        """One policy's estimate less another's, or the logging policy's, with a paired interval."""
        check_choice("name", name, list(self))
        check_choice("other", other, [*self, None])
        return self._found[name].minus(None if other is None else self._found[other]).estimate()

    def _estimator(self, name: Any) -> str:
        return self.estimators[name]

    def _differences(self, name: Any) -> dict[str, Estimate]:
        return {"logged": self.difference(name), "best": self.difference(name, self.best)}

    def _conclusion(self) -> str:
        best, *others = self
        close = [x for x in others if not findings.is_clear(self.difference(x, best), self[best])]
        lead = "is ahead of every other policy"
        if any(math.isnan(self.difference(x, best).low) for x in close):
            lead = "ranks first, with no interval to say whether that is chance"
        elif close:
            rivals = close[0] if len(close) == 1 else f"{len(close)} others"
            lead = f"ranks first, though these logs cannot tell it from {rivals}"
        first = f"{best} {lead}, and its" if others else f"For {best}, the"
        return f"{first} {self._against_logged(best)}"

    def _tables(self) -> list[Table]:
        header = "estimate", self._interval_name, "less the logging policy", "less the best"
        used = " or ".join(dict.fromkeys(self.estimators.values()))
        rows: Table = [(f"{self._unit(self.best)}, by {used}", *header, "effective size")]
        for name, own in self.items():
            logged, best = map(interval_text, self._differences(name).values())
            cells = interval_text(own), logged, best * (name != self.best), findings.size_text(own)
            rows.append((f"  {self._label(name)}", number_text(own.value), *cells))
        return [[*rows, ("  the logging policy", number_text(own.logged), "", "", "", "")]]

    def _all_tables(self) -> list[Table]:
        rows: Table = [("between the best policies", "difference", self._interval_name)]
        for name, other in itertools.combinations(list(self)[:_MOST_PAIRED], 2):
            gap = self.difference(name, other)
            rows.append((f"{name} less {other}", number_text(gap.value), interval_text(gap)))
        return [*self._tables(), *[rows] * (len(self) > 1)]
