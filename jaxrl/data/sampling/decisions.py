"""Batches of logged decisions: transitions that also know what was done next."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl._helpers.checks import check_choice, check_size
from jaxrl.data.episodes import Episodes
from jaxrl.data.sampling.samplers import TransitionSampler
from jaxrl.data.steps import NEXT_ROW, gather
from jaxrl.spaces import listed, plain_name
from jaxrl.types import PyTree, Transition


class Span(struct.PyTreeNode):
    """The steps that a target sums before it bootstraps.

    Attributes:
        steps: Their actions, rewards, discounts and extras, with leading axes (batch, n_step).
        inside: False where the episode has ended.
        last: The last of them.
    """

    steps: Transition
    inside: Any
    last: "Decision"


class Decision(Transition, kw_only=True):
    """A Transition from a log. Its rewards are not discounted yet, so that γ can be swept.

    Attributes:
        next_action: The action that was logged at `next_observation`, for SARSA.
        span: This step and those after it, if a target spans several.
        return_to_go: The discounted sum of the episode's rewards from this step on. After a time
            limit, the episode's least reward is taken to go on for ever.
        steps_to_go: The same sum, if each reward were 1.
    """

    next_action: Any = None
    span: Span | None = None
    return_to_go: Any = None
    steps_to_go: Any = None


class DecisionSampler(TransitionSampler):
    """Batches of Decisions, which go through all rows in a new order each epoch.

    A step that did not terminate is left out if what its target needs is unknown.

    Args:
        data: Episodes with actions and rewards, none of which is `undecided`.
        batch_size: Rows per batch.
        n_step: The most steps in a `span`. With 1, there is none.
        next_actions: Whether rows have `next_action`.
        returns_discount: If set, rows have `return_to_go` and `steps_to_go` at this γ.

    Attributes:
        size: How many rows it draws from.
    """

    _ARRAYS = ("_steps", "_usable", "_reach", "_to_go")  # type: ignore[assignment]

    def __init__(
        self,
        data: Episodes,
        batch_size: int,
        *,
        n_step: int = 1,
        next_actions: bool = False,
        returns_discount: float | None = None,
    ) -> None:
        super().__init__(data, batch_size, replacement=False)
        check_data(data)
        check_size("n_step", n_step)
        check_choice("next_actions", next_actions, (True, False))
        self.n_step, self.next_actions = int(n_step), next_actions
        is_linked = data._steps.link == NEXT_ROW
        usable = data.terminated | (is_linked if next_actions else data.has_next)
        if not usable.any():
            raise ValueError("data has no step with a known next action")
        self.size, self._usable = int(usable.sum()), np.flatnonzero(usable).astype(np.int32)
        stops = np.flatnonzero(~(is_linked & np.roll(usable, -1)))
        left = stops[np.searchsorted(stops, self._usable)] - self._usable
        self._reach = np.minimum(left, n_step - 1).astype(np.int32) if n_step > 1 else None
        self._to_go = {} if returns_discount is None else _to_go(data, float(returns_discount))

    def gather(self, indices: Any) -> Decision:
        """The decisions with these numbers, below `size`."""
        rows, reach = gather((self._usable, self._reach), indices)
        if reach is None:
            return self._at(rows)
        offsets = np.arange(self.n_step, dtype=np.int32)[None]
        inside, own = offsets <= reach[:, None], self._steps.rows
        earned = own.replace(observation=None, mask=None, next_mask=None)
        span = Span(
            gather(earned, rows[:, None] + offsets * inside), inside, self._at(rows + reach)
        )
        return self._at(rows).replace(span=span)

    def _at(self, rows: Any) -> Decision:
        first, following = self._steps.at(rows), None
        if self.next_actions:
            following = gather(self._steps.rows.action, rows + ~first.terminated)
        return Decision(**vars(first), next_action=following, **gather(self._to_go, rows))


def _to_go(data: Episodes, discount: float) -> dict[str, Any]:
    left = np.repeat(data.starts + data.lengths, data.lengths) - np.arange(data.steps)
    returns, steps = data.returns_to_go(discount), left
    if discount < 1:
        beyond = np.repeat(~data.terminated[data._ends], data.lengths) * discount**left
        least = np.repeat(np.minimum.reduceat(data.reward, data.starts), data.lengths)
        returns = returns + beyond * least / (1 - discount)
        steps = (1 - discount**left + beyond) / (1 - discount)
    return {"return_to_go": np.float32(returns), "steps_to_go": np.float32(steps)}


def n_step_transition(batch: Any, discount: Any, time_gaps: bool = False) -> Any:
    """The batch as single rows: with each span's rewards summed, and its discount worked out."""
    if (span := getattr(batch, "span", None)) is None:
        return batch.replace(discount=discounts(batch, discount, True)) if time_gaps else batch
    after = jnp.cumprod(jnp.where(span.inside, discounts(span.steps, discount, time_gaps), 1), 1)
    before = jnp.concatenate([jnp.ones_like(after[:, :1]), after[:, :-1]], axis=1)
    ending = ("next_observation", "next_mask", "next_action", "terminated", "truncated")
    return batch.replace(
        reward=jnp.where(span.inside, before * span.steps.reward, 0).sum(axis=1),
        discount=after[:, -1],
        span=None,
        **{name: getattr(span.last, name) for name in ending},
    )


def discounts(rows: Transition, discount: Any, time_gaps: bool) -> Any:
    """Each row's own discount; or else γ, to the power of its `time_diff` if that is asked for."""
    if rows.discount is not None:
        return rows.discount
    if not time_gaps:
        return discount * np.ones(np.shape(rows.reward))
    if (gaps := _extra(rows, "time_diff")) is None:
        raise ValueError(
            "time_gaps needs extras['time_diff'], which comes from a table's time_diff column, or "
            "from its sequence numbers"
        )
    return discount**gaps


def outcome(rows: Transition, metric: str | None) -> Any:
    """The rewards, or one of a table's metrics."""
    if metric is None:
        return rows.reward
    found = {plain_name(name): own for name, own in (_extra(rows, "metrics") or {}).items()}
    if plain_name(metric) not in found:
        raise ValueError(
            f"there is no metric {metric!r}; the data has {listed([*found]) or 'none'}"
        )
    return found[plain_name(metric)]


def check_data(data: Episodes, *, gap_discount: Any = None, metrics: Sequence[str] = ()) -> None:
    """Checks that data has actions, rewards, and what else will be read.

    `gap_discount` is γ, if steps are to be discounted by their time gaps.
    """
    for name in ("action", "reward"):
        if getattr(data, name) is None:
            hint = f'columns={{"{name}": …}}'
            raise ValueError(f"data has no {name}s; if a column has them, load it with {hint}")
    rows = data._steps.rows
    if _extra(rows, "agent_reward") is not None and not np.all(_extra(rows, "active")):
        raise ValueError(
            "data has agents that leave or join in mid-episode, and learning from data would count "
            "their rows while they are away; train such a team in its env"
        )
    first = gather(rows, np.arange(1))
    discounts(first, 1.0, gap_discount is not None)
    if gap_discount and first.discount is None and len(data) < data.steps:
        inner = np.delete(_extra(data._steps.rows, "time_diff"), data._ends)
        if float(gap_discount) ** (gap := float(np.median(inner))) < 1e-9:
            raise ValueError(
                f"with time_gaps, the usual time_diff of {gap:,g} at a discount of "
                f"{gap_discount:g} leaves nothing of later rewards. Times count in seconds; give "
                "the table a time_diff column in a larger unit"
            )
    for metric in metrics:
        outcome(first, metric)


def _extra(rows: Transition, name: str) -> PyTree:
    return rows.extras.get(name) if isinstance(rows.extras, dict) else None
