"""What a policy does where the logging policy never would, and how far that could move an estimate.

No weight can correct a model there, so an interval allows for any outcome within the logged
range, or 0 (Sachdeva et al., 2020).
"""

import dataclasses
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from jaxrl.ope import support
from jaxrl.ope.log import Floats, Log

# A share below this is the rounding of float32 probabilities.
_ROUNDING = 1e-6


@dataclasses.dataclass(frozen=True)
class Unsupported:
    """The part of an estimate that is a guess.

    Attributes:
        weights: How much the outcome of each untried action in each row counts in the true value.
        guess: What the estimator has put for the sum of those.
        least: The lowest that one outcome may be.
        most: The highest.
        action: The log's actions. Two policies may number them differently.
    """

    weights: Floats
    guess: float
    least: float
    most: float
    action: NDArray[np.int64]

    @property
    def margins(self) -> tuple[float, float]:
        """What an interval gains below and above."""
        ends = np.outer(self.weights, [self.least, self.most])
        lowest, highest = ends.min(axis=1).sum(), ends.max(axis=1).sum()
        return max(self.guess - lowest, 0), max(highest - self.guess, 0)

    def negated(self) -> Self:
        return dataclasses.replace(self, weights=-self.weights, guess=-self.guess)

    def plus(self, other: Self) -> Self:
        """In a difference, what both policies do alike cancels."""
        is_paired = len(self.weights) == len(other.weights)
        is_paired &= np.array_equal(self.action, other.action)
        weights = (np.add if is_paired else np.append)(self.weights, other.weights)
        return dataclasses.replace(self, weights=weights, guess=self.guess + other.guess)


def of(log: Log, guesses: Any, *, is_per_episode: bool) -> tuple[Unsupported | None, list[str]]:
    """That part, if there is any, and the warning about it.

    `guesses` are the outcomes that the estimator takes for each row and action, or one for all.
    """
    if (untried := log._untried) is None:
        return None, []
    leaving = np.sum(log.target, axis=1, where=untried)
    reach = _reach(log, leaving) if is_per_episode else np.full(len(leaving), 1 / len(leaving))
    if (share := reach @ leaving) < _ROUNDING:
        return None, []
    outcomes, counted = log.reward, reach
    if is_per_episode:
        outcomes, counted = _returns_to_go(log), reach * log._timeline.discounts
    weights = (counted[:, None] * log.target)[untried]
    guess = float(weights @ np.broadcast_to(guesses, untried.shape)[untried])
    least, most = min(outcomes.min(), 0), max(outcomes.max(), 0)
    units, outcome = ("episodes", "return") if is_per_episode else ("rows", "reward")
    percent = float(f"{100 * share:.2g}")
    warning = (
        f"in {percent:g}% of the {units}, the policy takes an action to which the logging policy "
        "gave no chance. The logs cannot speak for those, so the intervals allow for any "
        f"{outcome} there from {least:.4g} to {most:.4g}"
    )
    return Unsupported(weights, guess, least, most, log._numbering), [warning]


def _reach(log: Log, leaving: Floats) -> Floats:
    """Each row's chance of being where the policy is, having kept to supported actions so far.

    Importance weights tell that, but fade to nothing over long episodes. So it is taken along the
    logged episodes as they are, if the policy leaves more often there.
    """
    line = log._timeline

    def before(products: Floats) -> Floats:
        shifted = np.roll(products, 1)
        shifted[line.starts] = 1
        return shifted / len(line.starts)

    ways = [np.exp(line.log_products(np.maximum(1 - leaving, 0)))]
    ways += [] if log.propensity is None else [support.weights(log)]
    reach = max(map(before, ways), key=lambda own: float(own @ leaving))
    return np.asarray(reach / max(float(reach @ leaving), 1))


def _returns_to_go(log: Log) -> Floats:
    """Each row's, as far as its discount from the start leaves that any precision."""
    line = log._timeline
    later = np.append(np.cumsum((line.discounts * log.reward)[::-1])[::-1], 0)
    rest = later[:-1] - np.repeat(later[line.ends + 1], line.lengths)
    return np.asarray(rest / np.maximum(line.discounts, _ROUNDING))
