"""From logs to decisions with the defaults, against true values and simpler methods."""

import functools
import itertools
import pathlib
import resource
import time
import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pandas as pd
import tyro

import jaxrl
from bench.harness import machine, report, workers
from jaxrl.algorithms import bandit, logged_dqn
from tests.business import BUSINESSES, Campaign, Noise, Retention, Shop

_BUDGET = 12
_SHOPS = {
    "bilinear": (True, 100),
    "bilinear, with 30 items never logged": (True, 70),
    "no linear structure": (False, 100),
}


def _train(algorithm: Any, data: Any, seed: int, **options: Any) -> jaxrl.Run:
    return jaxrl.train(algorithm, data=data, seed=seed, progress=False, **options)


def _rule(policy: jaxrl.Policy) -> Callable[[pd.DataFrame], Any]:
    return lambda seen: jaxrl.predict(policy, seen).action


def gain(job: tuple[str, int]) -> str:
    """The share of the good rule's gain that the default wins; on noise, its agreement."""
    name, seed = job
    if name == "blanks":
        return _of_blanks(seed)
    business = Noise() if name == "noise" else BUSINESSES[name]
    run = _train(logged_dqn, jaxrl.data.load(business.logs(seed), columns=business.columns), seed)
    rule, chosen = _rule(run.policy()), f"({run.config.conservatism:g})"
    if name == "noise":
        fresh = business.logs(1000 + seed)
        return f"{np.mean(rule(fresh) == business.usual(fresh)):.0%} {chosen}"
    logged, good = business.value(), business.value(business.good)
    return f"{(business.value(rule) - logged) / (good - logged):.0%} {chosen}"


def _of_blanks(seed: int) -> str:
    """One action earns 10 where a number is missing, and the other where it is there."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"x": rng.choice([np.nan, 0, 1], 6000), "action": rng.integers(2, size=6000)}
    )
    table = table.assign(propensity=0.5, reward=10 * (table.action == table.x.isna()))
    policy = _train(logged_dqn, jaxrl.data.load(table), seed).policy()
    return f"{10 * np.mean(_rule(policy)(table) == table.x.isna()):.1f}"


def budgeted(job: tuple[str, int]) -> str:
    """The true cost, and the share of the best gain within the budget."""
    name, seed = job
    business, algorithm = (Campaign(), bandit) if name == "campaign" else (Retention(), logged_dqn)
    data = jaxrl.data.load(business.logs(seed), columns=business.columns)
    run = _train(algorithm, data, seed, config={"metrics": ["cost"]})
    rule = _rule(jaxrl.ope.within_budget(run.policy(), data, {"cost": _BUDGET}))
    logged, cost = business.value(), business.value(rule, outcome="cost")
    return f"{cost:.2f}; {(business.value(rule) - logged) / (_best_within(name) - logged):.0%}"


@functools.cache
def _best_within(name: str) -> float:
    """Exactly for the campaign; for retention, the best of 180 rules with other thresholds."""
    from scipy.optimize import brentq

    if name == "campaign":
        campaign = Campaign()

        def at(price: float, outcome: str) -> float:
            return float(
                campaign.value(functools.partial(campaign.good, price=price), outcome=outcome)
            )

        return at(brentq(lambda price: at(price, "cost") - _BUDGET, 0, 5, xtol=1e-3), "reward")
    business, names = Retention(), ("unhappy", "months", "rich", "mails")
    grid = itertools.product([-1, -0.7, -0.5, -0.2, 0.1], [2, 3, 4], [40, 50, 60, 70], [0, 1, 2])
    rules = [functools.partial(business.good, **dict(zip(names, x, strict=True))) for x in grid]
    within = [rule for rule in rules if business.value(rule, 10_000, "cost") <= _BUDGET]
    return float(business.value(max(within, key=lambda rule: business.value(rule, 10_000))))


def clicks(job: tuple[str, int], count: int = 100) -> dict[str, float]:
    """Each method's true rate of clicks, on fresh visitors."""
    (name, seed), found = job, {}
    shop = Shop(count, _SHOPS[name][0], seed)
    log, visitors = shop.logs(seed, shown=_SHOPS[name][1]), shop.visitors(1000 + seed, 5000)
    data = jaxrl.data.load(log, columns={"action": "item"}, action_features=shop.items)
    chosen = {"ridge on x ⊗ e": _ridge(log, shop.items, visitors)}
    for label, algorithm in (("`logged_dqn`", logged_dqn), ("`bandit`", bandit)):
        chosen[label] = _rule(_train(algorithm, data, seed).policy())(visitors)
    chances = shop.chances(visitors)
    found = {label: chances[np.arange(len(own)), own].mean() for label, own in chosen.items()}
    return {"the logs": chances.mean(), **found, "the best possible": chances.max(axis=1).mean()}


def _ridge(log: pd.DataFrame, items: pd.DataFrame, visitors: pd.DataFrame) -> Any:
    """The items that it picks, with the penalty that does best on a fifth of the rows."""

    def with_one(frame: pd.DataFrame, prefix: str) -> Any:
        return np.column_stack([np.ones(len(frame)), frame.filter(regex=rf"^{prefix}\d")])

    x, e, reward = with_one(log, "x"), with_one(items, "e"), log.reward.to_numpy()
    pairs, cut = (x[:, :, None] * e[log["item"]][:, None]).reshape(len(x), -1), len(x) // 5

    def fitted(penalty: float, start: int) -> Any:
        own = pairs[start:]
        return np.linalg.solve(own.T @ own + penalty * np.eye(own.shape[1]), own.T @ reward[start:])

    penalty = min(
        10.0 ** np.arange(6), key=lambda own: np.std(pairs[:cut] @ fitted(own, cut) - reward[:cut])
    )
    return (with_one(visitors, "x") @ fitted(penalty, 0).reshape(x.shape[1], -1) @ e.T).argmax(1)


def sized(name: str) -> list[str]:
    """The seconds and the peak memory of each step, in a process of its own."""
    steps: dict[str, float] = {}

    def timed(step: str, function: Callable[..., Any], *given: Any, **options: Any) -> Any:
        began, result = time.perf_counter(), function(*given, **options)
        steps[step] = time.perf_counter() - began
        return result

    if name == "4 actions":
        business = BUSINESSES["pricing"]
        log, rows, how = (
            business.logs(0, 30_000),
            business.logs(1, 10**6),
            {"columns": business.columns},
        )
    else:
        shop = Shop(10_000)
        log, rows = shop.logs(0), shop.visitors(1, 10**5)
        how = {"columns": {"action": "item"}, "action_features": shop.items}
    learned, test = jaxrl.data.load(log, **how).split(0.7)
    policy = timed("train", _train, bandit, learned, 0).policy()
    timed("evaluate", jaxrl.ope.evaluate, policy, test)
    chosen = timed("predict", jaxrl.predict, policy, rows).action.to_numpy()[:1000]
    peak, share = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, "–"
    if name != "4 actions":
        best = np.mean([shop.chances(rows[i : i + 100]).max(axis=1) for i in range(0, 1000, 100)])
        share = f"{shop.chances(rows[:1000], chosen).mean() / best:.0%}"
    times = [f"{seconds:.1f}" for seconds in steps.values()]
    return [name, *times[:2], f"{times[2]} for {len(rows):,}", f"{peak:.2f}", share]


def open_bandit(logs: pathlib.Path, seed: int) -> list[str]:
    """A policy from the logs of Thompson sampling, estimated on the logs of random choices."""
    columns = {"action": "item_id", "reward": "click", "features": ["user_feature_*", "position"]}
    learned, test = (
        jaxrl.data.load(
            logs / "obd" / name / "men/men.csv",
            columns=columns,
            # Both logs have the same items, but each table hashes their labels in its own way.
            action_features=logs / "obd/bts/men/item_context.csv",
        )
        for name in ("bts", "random")
    )
    own = jaxrl.ope.evaluate(_train(bandit, learned, seed).policy(), test)["doubly_robust"]
    rates = (
        f"{100 * x:.2f}" for x in (own.value, own.low, own.high, own.logged, learned.reward.mean())
    )
    return [str(seed), "{} ({} to {})".format(*itertools.islice(rates, 3)), *rates]


def main(
    part: Literal["business", "budgets", "items", "sizes", "open-bandit"],
    /,
    logs: pathlib.Path = pathlib.Path("logs"),
    seed: int = 0,
    seeds: int = 5,
    cores: int = machine.CORES,
) -> None:
    """Prints one table. Each seed has logs of its own.

    Args:
        part: Which.
        logs: A folder with Open Bandit's sample, under obd.
        seed: The first seed. Tune on seeds from 100 upwards, and report those from 0.
        seeds: How many seeds.
        cores: How many train at once.
    """
    numbers = range(seed, seed + seeds)
    header = [f"seed {number}" for number in numbers]

    def by_name(function: Any, names: Any) -> dict[str, list[Any]]:
        found = iter(workers.each(function, itertools.product(names, numbers), cores))
        return {name: list(itertools.islice(found, seeds)) for name in names}

    if part in ("business", "budgets"):
        names = (
            [*BUSINESSES, "noise", "blanks"] if part == "business" else ["campaign", "retention"]
        )
        found = by_name(gain if part == "business" else budgeted, names)
        report.table(["simulator", *header], [[name, *row] for name, row in found.items()])
    elif part == "items":
        for name, each in by_name(clicks, _SHOPS).items():
            rows = [[method, *(f"{own[method]:.3f}" for own in each)] for method in each[0]]
            report.table([name, *header], rows)
    elif part == "sizes":
        rows = [workers.each(sized, [name], 1)[0] for name in ("4 actions", "10,000 items")]
        times = ["`train`, s", "`ope.evaluate`, s", "`predict`, s"]
        report.table(["", *times, "peak, GB", "of the best possible"], rows)
    else:
        rows = workers.each(functools.partial(open_bandit, logs), numbers, cores)
        report.table(
            ["seed", "`bandit`'s clicks, in %", "random choices'", "Thompson sampling's"], rows
        )


warnings.simplefilter("ignore", jaxrl.ope.SupportWarning)
if __name__ == "__main__":
    tyro.cli(main)
