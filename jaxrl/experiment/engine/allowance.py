"""How much evaluation a run can afford in an env that steps on the host."""

import dataclasses
import math
from collections.abc import Sequence

from jaxrl.experiment.history.history import Row

_SHARE = 0.1
_LENGTHS = "training/episode_length", "evaluation/length"


@dataclasses.dataclass(frozen=True)
class Allowance:
    """A tenth of the budget, spread over the run, from which the last round is paid first.

    It reads nothing but the history, so a run that is resumed evaluates where it would have.

    Attributes:
        unit: What the budget counts: "step" or "episodes".
        total: The budget.
        episodes: Those of one round.
        time_limit: The most steps in each. If the env does not say, those so far are the guide.
    """

    unit: str
    total: int
    episodes: int
    time_limit: int | None

    def covers(self, rows: Sequence[Row], members: int) -> bool:
        """Whether to evaluate for the last rows of a history."""
        position = min(row[self.unit] for row in rows[-members:])
        if position >= self.total:
            return True
        spent = max(sum(map(self._cost, rows[i::members])) for i in range(members))
        cost = self.episodes * self._longest_episode(rows)
        room = _SHARE * self.total - cost
        return spent + cost <= room and spent + cost / 2 <= room * position / self.total

    def _cost(self, row: Row) -> float:
        if math.isnan(length := row.get("evaluation/length_mean", math.nan)):
            return 0
        return self.episodes * (length if self.unit == "step" else 1)

    def _longest_episode(self, rows: Sequence[Row]) -> float:
        if self.unit != "step":
            return 1
        if self.time_limit:
            return self.time_limit
        seen = [row[f"{key}_mean"] + 2 * row[f"{key}_std"] for row in rows for key in _LENGTHS]
        return max(filter(math.isfinite, seen), default=math.inf)
