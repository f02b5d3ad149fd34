"""The time to load a large table, and to score it with every array estimator."""

import functools
import pathlib
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import tyro

import jaxrl
from bench.harness import report
from jaxrl.ope import catalogue

_FEATURES, _ACTIONS, _LENGTH = 10, ("a", "b", "c", "d"), 100


def write(layout: str, rows: int, path: pathlib.Path) -> None:
    """Shuffled rows with ReAgent's columns. In JSON the features are a map."""
    rng = np.random.default_rng(0)
    order = rng.permutation(rows)
    frame = pd.DataFrame(
        {
            "mdp_id": [f"user{i}" for i in order // _LENGTH],
            "sequence_number": 3 * (order % _LENGTH),
            "action": rng.choice(_ACTIONS, rows),
            "possible_actions": "|".join(_ACTIONS),
            "action_probability": rng.uniform(0.2, 0.3, rows),
            "reward": rng.normal(size=rows),
        }
    )
    features = pd.DataFrame(rng.normal(size=(rows, _FEATURES)))
    if layout.startswith("json"):
        frame = frame.assign(
            state_features=features.to_dict("records"), possible_actions=[_ACTIONS] * rows
        )
        frame.to_json(path, orient="records", lines=True)
        return
    frame = frame.join(features.add_prefix("x"))
    if layout == "parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, **({"sep": ";", "decimal": ","} if "comma" in layout else {}))


def shapes(rows: int) -> dict[str, Any]:
    """Episodes' lengths that add up to about that many rows."""
    count = rows // _LENGTH
    return {
        "a bandit log": [1] * rows,
        "episodes of 100": [_LENGTH] * count,
        "the same, with one of 10,000": [_LENGTH] * (count - 100) + [100 * _LENGTH],
        "episodes of 1 to 999": np.random.default_rng(0).integers(1, 1000, rows // 500),
    }


def score(lengths: Any) -> Callable[[], Any]:
    rng, rows = np.random.default_rng(0), sum(lengths)
    width = len(_ACTIONS)
    arrays = {
        "action": rng.integers(width, size=rows),
        "reward": rng.normal(size=rows),
        "target": rng.dirichlet([50] * width, rows),
        "propensity": np.full(rows, 1 / width),
        "model_reward": rng.normal(size=(rows, width)),
        "model_value": rng.normal(size=(rows, width)),
    }

    def run() -> Any:
        log = jaxrl.ope.Log(**arrays, lengths=lengths, discount=0.99)
        usual = (name for name, own in catalogue.ESTIMATORS.items() if not own.has_threshold)
        return [catalogue.resampled(name, log).estimate() for name in usual]

    return run


def main(rows: int = 1_000_000, rounds: int = 3) -> None:
    """Prints median seconds.

    Args:
        rows: The rows of the larger table. The smaller has a tenth as many.
        rounds: How many times each is timed.
    """

    def seconds(function: Callable[[], Any]) -> str:
        times = []
        for _ in range(rounds):
            began = time.perf_counter()
            function()
            times.append(time.perf_counter() - began)
        return f"{np.median(times):.2f}"

    sizes, table = (rows // 10, rows), []
    for layout in ("csv", "decimal-comma.csv", "json", "json.gz", "parquet"):
        table.append([f"load {layout}"])
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                write(layout, size, path := pathlib.Path(folder, f"log.{layout}"))
                load = functools.partial(jaxrl.data.load, path, endings="terminated")
                table[-1].append(seconds(load))
    for name in shapes(rows):
        table.append([f"score {name}", *(seconds(score(shapes(size)[name])) for size in sizes)])
    report.table(["seconds", *(f"{size:,} rows" for size in sizes)], table)


if __name__ == "__main__":
    tyro.cli(main)
