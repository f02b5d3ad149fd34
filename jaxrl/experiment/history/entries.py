"""What goes into a row of history."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.envs.infos import SUCCESS
from jaxrl.experiment.history.history import Row
from jaxrl.loops.evaluation import Evaluation

OUTCOMES = ("wins", "draws", "losses")
UNEVALUATED = {
    f"evaluation/{name}_{statistic}": math.nan
    for name in ("return", "length")
    for statistic in ("mean", "std")
}


def training(figures: Mapping[str, Any]) -> Row:
    """The `training/` entries, from one member's part of the loop's figures."""
    row = {}
    for name, statistics in figures["metrics"].items():
        if name == "loss":
            row["train_loss_mean"], row["train_loss_std"] = statistics["mean"], statistics["std"]
        else:
            row[name], row[f"{name}_mean"] = statistics["last"], statistics["mean"]
    for name, statistics in figures["episodes"].items():
        row[f"{name}_mean"], row[f"{name}_std"] = statistics["mean"], statistics["std"]
    return {f"training/{name}": number(value) for name, value in row.items()}


def evaluation(result: Evaluation, target_returns: Sequence[float]) -> Row:
    """The entries of the built-in evaluation. Those that name no target are the first's."""
    named = [(f"target_{target:.15g}_", i) for i, target in enumerate(target_returns)]
    row = {}
    for prefix, i in [("", 0), *named]:
        named_values = {"return": result.returns[i], "length": result.lengths[i]}
        named_values |= {f"return_of_{name}": x[i] for name, x in result.agent_returns.items()}
        for name, values in result.info.items():  # Of the episodes that gave one.
            is_given = ~np.isnan(values[i])
            named_values[name] = values[i][is_given] if is_given.any() else values[i]
        for name, values in named_values.items():
            row[f"evaluation/{prefix}{name}_mean"] = number(np.mean(values, dtype=np.float64))
            row[f"evaluation/{prefix}{name}_std"] = number(np.std(values, dtype=np.float64))
        for name in OUTCOMES if result.is_game else ():
            row[f"evaluation/{prefix}{name}"] = number(getattr(result, name)[i])
    return row


def drop_unreported_success(new: Sequence[Row], before: Sequence[Row]) -> None:
    """Leaves `is_success` out of the rows until the env has given it."""
    keys = [key for key in new[0] if re.search(rf"[/_]{SUCCESS}_(mean|std)$", key)]
    was_given = bool(before) and any(key in before[-1] for key in keys)
    if not was_given and all(math.isnan(row[key]) for row in new for key in keys):
        for row, key in itertools.product(new, keys):
            del row[key]


def held_out(entries: Mapping[str, float]) -> Row:
    """The entries of the scores on held-out episodes."""
    return {f"evaluation/{name}": number(value) for name, value in entries.items()}


def target_keys(keys: Sequence[str]) -> dict[str, str]:
    """Each target return among these keys, from the highest down, and its mean return's key."""
    matches = (re.fullmatch(r"evaluation/target_(-?\d[-+.\de]*)_return_mean", key) for key in keys)
    return {m[1]: m[0] for m in sorted(filter(None, matches), key=lambda m: -float(m[1]))}


def number(value: Any) -> float:
    """A float that is the same in memory as after a trip through JSON, which has no infinity."""
    return float(value) if math.isfinite(value) else math.nan
