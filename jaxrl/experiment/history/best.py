"""Each member's best state so far, by one entry of the history."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.checks import nearest
from jaxrl._helpers.trees import take
from jaxrl.experiment.history.history import Row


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

    @property
    def key(self) -> str:
        return self.rule.removeprefix("min:").removeprefix("max:")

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


def is_cost(rule: str) -> bool:
    """Whether lower is better."""
    return rule.startswith("min:") or ("loss" in rule and not rule.startswith("max:"))


@jax.jit
def _chosen(wanted: jax.Array, new: Any, old: Any) -> Any:
    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(wanted.reshape(-1, *[1] * (a.ndim - 1)), a, b)

    return jax.tree.map(choose, new, old)
