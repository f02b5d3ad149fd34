"""Each member's best state so far, by one entry of the history."""

import dataclasses
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.checks import direction, nearest
from jaxrl._helpers.trees import take
from jaxrl.experiment.history.history import Row
from jaxrl.ope.catalogue import ESTIMATORS

_COSTS = re.compile(
    r"(training/|evaluation/held_out_)(\w+_)?(loss|error)(_mean)?|evaluation/losses"
)
_GAINS = re.compile(
    r"(training/(episode_)?|evaluation/(target_[^_]+_)?)(return(_of_.+)?|is_success)_mean|evaluation/wins"
    rf"|evaluation/({'|'.join(ESTIMATORS)})(_low|_high|_effective_size)?"
)


@dataclasses.dataclass(frozen=True)
class Best:
    """What `keep_best` keeps.

    Attributes:
        rule: The argument: a key of the history, perhaps after "min:" or "max:".
        rows: The place in the history of each member's best row; none before the first.
        state: The states of those rows.
    """

    rule: str
    rows: Sequence[int] = ()
    state: Any = None

    def check(self, keys: Collection[str]) -> None:
        """Refuses a rule that names none of a row's keys."""
        if (key := self.key) not in keys:
            hint = nearest(key, keys) or f"; it has {', '.join(keys)}"
            raise ValueError(f"keep_best is {key!r}, which the history lacks{hint}")
        check_direction("keep_best", self.rule)

    @property
    def key(self) -> str:
        return key_of(self.rule)

    def follows(self, rule: str | None) -> bool:
        """Whether another rule says the same."""
        return rule is not None and (key_of(rule), is_cost(rule)) == (self.key, is_cost(self.rule))

    def after(self, history: Sequence[Row], state: Any) -> "Best":
        """Takes in the last rows, and the state that they are about. Twice is the same as once."""
        latest = range(len(history) - len(jax.tree.leaves(state)[0]), len(history))
        if not self.rows:
            return Best(self.rule, list(latest), state)
        better = [
            self._score(history[new]) > self._score(history[old])
            for new, old in zip(latest, self.rows, strict=True)
        ]
        if not any(better):
            return self
        rows = np.where(better, latest, self.rows).tolist()
        return Best(self.rule, rows, _chosen(np.array(better), state, self.state))

    def stale_for(self, history: Sequence[Row]) -> float:
        """The fewest scores that any member has had since its best, unless it has diverged."""
        count = len(self.rows)
        later = (history[best + count :: count] for best in self.rows)
        return min(
            math.inf
            if any(row.get("diverged") for row in rows)
            else sum(map(self._is_scored, rows))
            for rows in later
        )

    def _is_scored(self, row: Row) -> bool:
        return not math.isnan(row.get(self.key, math.nan))

    def select(self, places: Sequence[int]) -> "Best":
        """That of some members, for a history of just their rows."""
        if not self.rows:
            return self
        iterations = [self.rows[place] // len(self.rows) for place in places]
        rows = [iteration * len(places) + i for i, iteration in enumerate(iterations)]
        return Best(self.rule, rows, take(self.state, np.array(places)))

    def _score(self, row: Row) -> float:
        value = row.get(self.key, math.nan)
        if math.isnan(value) or row.get("diverged"):
            return -math.inf
        return float(-value if is_cost(self.rule) else value)


def key_of(rule: str) -> str:
    """A rule's key of the history."""
    return rule.removeprefix("min:").removeprefix("max:")


def is_cost(rule: str) -> bool | None:
    """Whether lower is better; None if neither the rule says so, nor is its key one of ours."""
    if rule.startswith(("min:", "max:")):
        return rule.startswith("min:")
    return True if _COSTS.fullmatch(rule) else False if _GAINS.fullmatch(rule) else None


def check_direction(name: str, rule: str) -> None:
    """Refuses an argument whose key may be better high or low."""
    if is_cost(rule) is None:
        direction(name, rule)


@jax.jit
def _chosen(wanted: jax.Array, new: Any, old: Any) -> Any:
    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(wanted.reshape(-1, *[1] * (a.ndim - 1)), a, b)

    return jax.tree.map(choose, new, old)
