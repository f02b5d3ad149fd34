"""Each estimator's bias, error and coverage, on an MDP whose values are known."""

import functools
import warnings

import numpy as np
import tyro

from bench.harness import machine, report, workers
from jaxrl import ope
from jaxrl._helpers.builds import make_room
from jaxrl.ope.catalogue import ESTIMATORS, PER_ROW, resampled
from tests import tabular

POLICY = tabular.leaning(0.7)
GOOD, POOR = tabular.leaning(-0.2), tabular.leaning(-2)
# The logging policy of each. The first two fit their models, and the others are given them.
SCENARIOS = {
    "good overlap": GOOD,
    "poor overlap": POOR,
    "models halved": GOOD,
    "propensities of another policy": GOOD,
}


def measure(episodes: int, seed: int) -> dict[str, dict[str, ope.Estimate]]:
    """One dataset's estimates, by scenario and estimator."""
    found = {}
    make_room()  # Each new size of log compiles a little, and XLA has a limit.
    for scenario, logger in SCENARIOS.items():
        data = tabular.logs(logger, episodes, seed)
        if scenario.endswith("overlap"):
            with warnings.catch_warnings(action="ignore", category=ope.SupportWarning):
                options = {
                    "discount": tabular.DISCOUNT,
                    "estimators": list(ESTIMATORS),
                    "seed": seed,
                }
                found[scenario] = dict(ope.evaluate(POLICY[data.observation], data, **options))
            continue
        log = tabular.exact_log(data, POLICY)
        if scenario == "models halved":
            log = log.replace(model_reward=log.model_reward / 2, model_value=log.model_value / 2)
        else:
            log = log.replace(propensity=tabular.leaning(0.3)[data.observation, data.action])
        found[scenario] = {name: resampled(name, log, seed=seed).estimate() for name in ESTIMATORS}
    return found


def main(datasets: int = 200, episodes: int = 300, cores: int = machine.CORES) -> None:
    """Prints bias and root mean squared error, as shares of the true value, and coverage.

    Args:
        datasets: How many logs are drawn for each scenario.
        episodes: The episodes of each.
        cores: How many are scored at once.
    """
    results = workers.each(functools.partial(measure, episodes), range(datasets), cores)

    def cell(name: str, scenario: str) -> str:
        truth = tabular.value(POLICY)
        if ESTIMATORS[name].unit == PER_ROW:
            truth = tabular.reward_per_row(POLICY, SCENARIOS[scenario])
        own = [result[scenario][name] for result in results]
        errors = np.array([estimate.value / truth - 1 for estimate in own])
        held = [x.low <= truth <= x.high for x in own if not np.isnan(x.low)]
        covered = f"{100 * np.mean(held):.1f}" if held else "none"
        covered += f" of {len(held)}" * (0 < len(held) < len(own))
        bias, error = errors.mean(), np.sqrt(np.mean(errors**2))
        return f"{100 * bias:+.1f}; {100 * error:.1f}; {covered}"

    rows = [[f"`{name}`", *(cell(name, scenario) for scenario in SCENARIOS)] for name in ESTIMATORS]
    warned = [
        np.mean([any(own.warnings for own in result[scenario].values()) for result in results])
        for scenario in SCENARIOS
    ]
    rows.append(["logs with a warning", *(f"{100 * share:.0f}" for share in warned)])
    report.table(["bias; error; coverage, in %", *SCENARIOS], rows)


if __name__ == "__main__":
    tyro.cli(main)
