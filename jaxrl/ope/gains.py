"""What some policies would gain over the logging policy, cheaply enough to choose among them.

Each logged step counts (ρ − 1) times its advantage under the logging policy, as in conservative
policy iteration (Kakade and Langford, 2002). On a one-step log, that is the gain itself. On
episodes it leaves out that a policy comes to other states, and so needs no product of weights.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrl.data import Episodes
from jaxrl.data.sampling import decisions
from jaxrl.ope import fitted_q, models, targets
from jaxrl.ope.log import Floats, Timeline
from jaxrl.ope.problem import logged_propensities
from jaxrl.spaces import Candidates
from jaxrl.types import Policy


class Gain(NamedTuple):
    """In an episode's return, with a lower bound. That allows for how many policies there are."""

    value: float
    low: float


def can_tell(data: Episodes) -> bool:
    """Whether the logs have propensities, or they can be fitted."""
    return logged_propensities(data) is not None or not isinstance(data.spec.action, Candidates)


def over_logged(
    policies: Sequence[Policy],
    data: Episodes,
    scored: NDArray[np.bool_],
    discount: float,
    time_gaps: bool,
) -> list[Gain]:
    """Each policy's, in the episodes that are `scored`. The models learn from all."""
    from scipy.special import ndtri

    folds, rows = models.Folds(data, 2, 0), np.repeat(scored, data.lengths)
    if (propensity := logged_propensities(data)) is None:
        propensity = models.propensities(folds, None)
    discounts = np.asarray(decisions.discounts(data._steps.rows, discount, time_gaps))
    line = Timeline(data.lengths, discounts)
    advantages = line.discounts * _advantages(folds, line, discounts)
    own, found, width = data.select(scored), [], ndtri(1 - 0.025 / len(policies))
    for policy in policies:
        ratio = np.minimum(targets.chances(policy, own) / propensity[rows], math.sqrt(own.steps))
        each = np.add.reduceat((ratio - 1) * advantages[rows], own.starts)
        found.append(
            Gain(each.mean(), each.mean() - width * each.std(ddof=1) / math.sqrt(len(own)))
        )
    return found


def _advantages(folds: models.Folds, line: Timeline, discounts: Floats) -> Floats:
    """r + γ·V(s′) − V(s), where V is fitted to the logged returns."""
    reward, onward = np.float64(folds.data.reward), np.where(np.roll(line.steps, -1), discounts, 0)
    returns = fitted_q.returns_to_go(np.asarray(reward), onward, line.lengths.max())
    inputs = folds.inputs, fitted_q.clock(line)
    value = models.rewards(folds, models.Actions.blind(len(returns)), returns, None, inputs)
    values = value.predictions()[:, 0]
    return np.asarray(reward + onward * np.roll(values, -1) - values)
