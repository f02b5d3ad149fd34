"""Keeping a policy within a budget, by a price on what it spends (Le et al., 2019)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl._helpers.checks import check_number
from jaxrl.algorithms.parts.logged import Served
from jaxrl.data import Episodes
from jaxrl.ope.problem import FQE, Options, Problem
from jaxrl.types import Policy

# The search ends once the estimate is within this share of the budget, or after so many tries.
_TOLERANCE, _MOST_TRIES = 0.005, 12
# A price this many times the usual reward for each unit of the usual cost leaves only the cost.
_DEAREST = 1e4


def within_budget(
    policy: Policy,
    data: Episodes,
    budget: Mapping[str, float],
    *,
    discount: float = 1.0,
    time_gaps: bool = False,
    seed: int = 0,
) -> Policy:
    """Returns the policy with the lowest price on a metric at which it keeps to a budget.

    It then takes the action whose value, less that price times its cost, is highest. The price is
    in its `prices`. The arguments that are not listed here are those of `evaluate`.

    Args:
        policy: One of `logged_dqn` or `bandit`, whose config's `metrics` has this one.
        data: The episodes on which its cost is estimated. More are better, and they may include
            those that it learned from, since it was not fitted to their costs' luck.
        budget: The most that one metric may come to in an episode, on average: `{"cost": 12}`.

    Raises:
        ValueError: If even the cheapest actions that it may take would cost more.
    """
    if not isinstance(policy, Served):
        raise TypeError(f"policy must be logged_dqn's or bandit's, got {type(policy).__name__}")
    if not isinstance(budget, Mapping) or len(budget) != 1:
        raise TypeError(f'budget must limit one metric, as in {{"cost": 12}}; got {budget!r}')
    ((metric, limit),) = budget.items()
    check_number(f"budget[{metric!r}]", limit)
    timing: Any = {"discount": discount, "time_gaps": time_gaps}
    options = Options(metric=metric, allow_overlap=True, refits=0, seed=seed, **timing)

    def excess(price: float) -> float:
        problem = Problem(policy._priced({metric: price}), data, options)
        name = FQE if data.lengths.max() > 1 else problem.suited()
        return float(problem.estimates([name])[name].values[0] - limit)

    if (at_zero := excess(0)) <= 0:
        return policy._priced({metric: 0})
    usual = np.abs(data.reward).mean() / np.abs(Problem(policy, data, options).reward).mean()
    cheap, dear = (0.0, at_zero), (price := 0.2 * float(usual or 1), excess(price))
    while dear[1] > 0:
        if dear[0] > _DEAREST * (usual or 1):
            raise ValueError(
                f"budget[{metric!r}] is {limit:g}, but the cheapest actions that the policy may "
                f"take would come to about {limit + dear[1]:.4g}"
            )
        cheap, dear = dear, (price := dear[0] * (3 if dear[0] < 3 * usual else 30), excess(price))
    return policy._priced({metric: _between(excess, cheap, dear, _TOLERANCE * abs(limit))})


def _between(excess: Any, cheap: Any, dear: Any, tolerance: float) -> float:
    """A price whose excess is just below 0, given a pair of price and excess on either side."""
    for _ in range(_MOST_TRIES):
        if dear[1] >= -tolerance:
            break
        share = np.clip((cheap[1] + tolerance / 2) / (cheap[1] - dear[1]), 0.1, 0.9)
        price = float(f"{cheap[0] + share * (dear[0] - cheap[0]):.4g}")  # As it will be printed.
        found = price, excess(price)
        cheap, dear = (found, dear) if found[1] > 0 else (cheap, found)
    return float(dear[0])
