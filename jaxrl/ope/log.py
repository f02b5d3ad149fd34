"""The arrays that the estimators read, and what follows from them row by row."""

import dataclasses
import functools
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxrl.data import columns

Floats: TypeAlias = NDArray[np.float64]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Log:
    """Logged decisions, one episode after another, with what a policy and models say of each.

    The arrays are checked, and copied as float64. An estimator says if it needs one that is absent.

    Attributes:
        action: Each row's action, as an index from 0.
        reward: What it earned.
        target: The evaluated policy's probability of each action, of shape (rows, actions), or
            (rows, actions, 1) as in Open Bandit Pipeline. They may be rounded to three places.
        propensity: The logging policy's probability of the action that it took.
        untried: 1 for the actions to which it gave no chance, in the shape of `target`. Where the
            propensity is 1, all others count so unasked.
        model_reward: A model's reward for each action, in the shape of `target`.
        model_value: A model's Q for each action, under the evaluated policy, likewise.
        lengths: Each episode's rows. Without it, each row is an episode, as in a bandit log.
        discount: The factor from a row to the next: one number, or one for each row.
    """

    action: Any
    reward: Any
    target: Any
    propensity: Any = None
    model_reward: Any = None
    model_value: Any = None
    lengths: Any = None
    discount: Any = 1.0
    untried: Any = None

    def __post_init__(self) -> None:
        names = "target", "model_reward", "model_value"
        vars(self).update({name: without_position(getattr(self, name)) for name in names})
        if np.ndim(self.target) != 2 or not np.size(self.target):
            raise ValueError(f"target has shape {np.shape(self.target)}, expected (rows, actions)")
        rows, actions = np.shape(self.target)
        shapes: dict[str, Any] = dict.fromkeys(["action", "reward", "target"], (rows,))
        shapes |= {"target": (rows, actions), "discount": (rows,) * bool(np.ndim(self.discount))}
        optional = dict.fromkeys(["model_reward", "model_value", "untried"], (rows, actions))
        optional |= {"propensity": (rows,), "lengths": (np.size(self.lengths),)}  # type: ignore[dict-item]
        shapes |= {name: x for name, x in optional.items() if getattr(self, name) is not None}
        vars(self).update({n: _floats(n, getattr(self, n), shape) for n, shape in shapes.items()})

        _refuse("action", self.action, ~np.isin(self.action, range(actions)), f"0 to {actions - 1}")
        _refuse("discount", self.discount, (self.discount < 0) | (self.discount > 1), "in [0, 1]")
        if (p := self.propensity) is not None:
            _refuse("propensity", p, (p <= 0) | (p > 1), "in (0, 1]")
        vars(self).update(target=checked_probabilities("target", self.target))
        lengths = np.ones(rows) if self.lengths is None else self.lengths
        _refuse("lengths", lengths, (lengths < 1) | (lengths % 1 != 0), "a whole number from 1")
        if lengths.sum() != rows:
            raise ValueError(f"lengths add up to {lengths.sum():.0f}, but there are {rows} rows")
        vars(self).update(action=self.action.astype(np.int64), lengths=lengths.astype(np.int64))
        for array in vars(self).values():
            if isinstance(array, np.ndarray):
                array.flags.writeable = False

    def replace(self, **changes: Any) -> Self:
        """Returns a checked copy with some arrays changed."""
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        rows, actions = self.target.shape
        return f"Log({rows:,} rows, {len(self.lengths):,} episodes, {actions:,} actions)"

    @functools.cached_property
    def _timeline(self) -> "Timeline":
        return Timeline(self.lengths, self.discount)

    @functools.cached_property
    def _ratio(self) -> Floats:
        """ρ = π(a) / p."""
        return np.asarray(self._taken(self.target) / self.propensity)

    @functools.cached_property
    def _untried(self) -> NDArray[np.bool_] | None:
        """The actions that the logging policy is known not to take in each row, if any."""
        found = np.zeros(self.target.shape, bool) if self.untried is None else self.untried > 0
        if self.propensity is not None:
            found[self.propensity == 1] = True
        found[np.arange(len(found)), self.action] = False
        return found if found.any() else None

    @property
    def _unseen(self) -> float:
        """The share of the policy's choices that are actions which the logs never take."""
        is_unseen = np.bincount(self.action, minlength=self.target.shape[1]) == 0
        return float(self.target[:, is_unseen].sum() / len(self.target))

    @property
    def _numbering(self) -> NDArray[np.int64]:
        """Two logs in which this is equal mean the same actions by their columns."""
        return np.asarray(self.action)

    @functools.cached_property
    def _log_weight(self) -> Floats:
        """The logarithm of the product of ρ up to each row."""
        return self._timeline.log_products(self._ratio)

    @functools.cached_property
    def _returns(self) -> Floats:
        """Each episode's discounted return."""
        return self._timeline.totals(self._timeline.discounts * self.reward)

    def _taken(self, values: Floats) -> Floats:
        return values[np.arange(len(values)), self.action]

    def _expected(self, values: Floats) -> Floats:
        return np.asarray(np.einsum("ij,ij->i", self.target, values))

    def _residuals(self) -> tuple[Floats, Floats]:
        """Each episode's first v; and each row's r + γ·v′ − q, discounted to the start."""
        line, value = self._timeline, self._expected(self.model_value)
        later = np.roll(line.discounts * value, -1)
        later[line.ends] = 0
        errors = line.discounts * (self.reward - self._taken(self.model_value)) + later
        return value[line.starts], errors


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DensityLog(Log):
    """A Log of continuous actions, which the estimators read as if there were two.

    The first is the logged action, and the second stands for the policy's. So a model has two
    columns: its value of the logged action, and its mean over the policy's.

    Attributes:
        log_ratio: The logarithm of ρ, if it is known.
        share_beyond: The share of the policy's actions that lie beyond the logged ones' range.
    """

    log_ratio: Any
    share_beyond: float
    _untried = None

    @classmethod
    def of(cls, log_ratio: Any, share_beyond: float, **arrays: Any) -> Self:
        rows = len(arrays["reward"])
        return cls(
            action=np.zeros(rows),
            target=np.tile([0, 1], (rows, 1)),
            propensity=None if log_ratio is None else np.ones(rows),
            log_ratio=log_ratio,
            share_beyond=share_beyond,
            **arrays,
        )

    @functools.cached_property
    def _ratio(self) -> Floats:
        return np.exp(np.minimum(self.log_ratio, 200), dtype=np.float64)


class Timeline:
    """Where episodes lie among the rows.

    Attributes:
        steps: Each row's place in its episode, from 0.
        discounts: The discount from its episode's start to each row.
    """

    def __init__(self, lengths: NDArray[np.int64], discount: Any) -> None:
        self.lengths, self.ends = lengths, np.cumsum(lengths) - 1
        self.starts = self.ends + 1 - lengths
        self.steps = np.arange(lengths.sum()) - np.repeat(self.starts, lengths)
        before = np.roll(np.broadcast_to(np.asarray(discount, np.float64), self.steps.shape), 1)
        before[self.starts] = 1
        self.discounts = np.exp(self.log_products(before))

    def totals(self, values: Floats) -> Floats:
        """Each episode's sum."""
        return np.add.reduceat(values, self.starts, dtype=np.float64)

    def log_products(self, factors: Floats) -> Floats:
        """The logarithm of each episode's running product."""

        def running(values: NDArray[Any]) -> Any:
            sums = np.cumsum(values)
            return sums - np.repeat(sums[self.starts] - values[self.starts], self.lengths)

        is_zero = factors == 0
        return np.where(running(is_zero) > 0, -np.inf, running(np.log(factors + is_zero)))


def check_log(log: Any, estimator: str, *needs: str) -> None:
    """Checks an estimator's argument named `log`."""
    if not isinstance(log, Log):
        raise TypeError(f"log must be a jaxrl.ope.Log, got {type(log).__name__}")
    for name in needs:
        if getattr(log, name) is None:
            raise ValueError(f"{estimator} needs log.{name}")


def without_position(array: Any) -> Any:
    """An array of shape (rows, actions, 1) without its last axis. Any other is left alone."""
    return np.asarray(array)[..., 0] if np.shape(array)[2:] == (1,) else array


def checked_probabilities(name: str, values: Floats, first_row: int = 0) -> Floats:
    """An array with a distribution in each row, made to add up to 1 if it was rounded."""
    totals = values.sum(axis=1, dtype=np.float64)
    is_rounded = np.abs(totals - 1) > 1e-3  # Only there does it matter.
    off = values[is_rounded]
    is_rounded[is_rounded] = (np.abs(off - off.round(3)) < 1e-7).all(axis=1)
    slack = np.where(is_rounded, min(5e-4 * values.shape[1], 0.5), 0).clip(1e-3) + 1e-6
    wrong = (values < 0).any(axis=1) | ~(np.abs(totals - 1) < slack)
    _refuse(name, values, wrong, "probabilities that add up to 1", first_row)
    return np.asarray(values / totals[:, None])


def _floats(name: str, value: Any, shape: tuple[int, ...]) -> Floats:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold numbers, got {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
    _refuse(name, array, ~np.isfinite(array).all(axis=tuple(range(1, array.ndim))), "finite")
    return array.astype(np.float64)


def _refuse(name: str, values: NDArray[Any], wrong: Any, rule: str, first_row: int = 0) -> None:
    if (row := columns.first(np.atleast_1d(wrong))) is not None:
        found = f"{values[row]} at row {first_row + row}" if values.ndim else values
        raise ValueError(f"{name} is {found}, but must be {rule}")
