"""Opening what earlier releases stored. No other code knows that there were any.

A folder's `run.json` and each of its checkpoints have their own version, since a run that is
resumed keeps some old checkpoints beside its new ones. Everything here takes what version 1 stored,
and returns what version 2 would have.
"""

import dataclasses
import importlib.resources
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl import algorithms
from jaxrl._helpers.trees import by_name, padded
from jaxrl.algorithms.parts.constraints import Price
from jaxrl.experiment.history import best

Arrays = dict[str, Any]

_WITH_ACTOR_DECAY = ("cql", "dilo", "iql", "recoil")
_RENAMED_SETTINGS = {
    "pqn": {"reward_scale": "reward_divisor"},
    "logged_dqn": {"temperature": "policy_temperature"},
    "td3": {"normalize_rewards": "reward_normalization"},
    "rebrac": {"normalize_rewards": "reward_normalization"},
    "dilo": {"decay_updates": "actor_decay_updates"},
    "recoil": {"decay_updates": "actor_decay_updates"},
    "iql": {"normalize_rewards": "reward_normalization", "decay_updates": "actor_decay_updates"},
    "cql": {"normalize_rewards": "reward_normalization", "decay_updates": "actor_decay_updates"},
}
# The settings that version 1 lacked in some algorithms, at the values with which those worked.
_ADDED = {"convolutions": None, "encoder_width": 512, "scale_observations": False}
_ADDED_TO_VALUES = {"clip_observations": None, "normalize_rewards": False, "return_size": 1.0}
_ADDED_TO_REPLAY = {
    **{"replay": "uniform", "frame_stack": None, "hindsight": None, "hindsight_share": 0.8},
    **{"priority_exponent": 0.6, "priority_correction": 0.4, "priority_updates": 100_000},
    **{"goal_reward": None, "goal_terminated": None},
}
# The metrics that had a second name: each with the name that is left, and its place among them all.
_DUPLICATE_METRICS = {
    "dilo": {"policy_loss": ("actor_loss", 5), "v_loss": ("loss", 11), "value_loss": ("loss", 12)},
    "recoil": {"critic_loss": ("loss", 4), "v_loss": ("value_loss", 14)},
}
_RENAMED_ARRAYS = {
    "normalizer.": "preprocessor.normalizer.",
    "features.": "preprocessor.normalizer.types.",
    "global_normalizer.": "global_preprocessor.normalizer.",
    "reward_unit": "preprocessor.reward_unit",
}


def family(settings: Mapping[str, Any], kind: Any) -> str | None:
    """The built-in algorithm whose config and state a run has, given any class of its config."""
    if settings["algorithm"]["built_in"]:
        return str(settings["algorithm"]["name"])
    bases = getattr(kind, "__mro__", ())
    return next((name for name, own in algorithms.BUILT_IN.items() if own.Config in bases), None)


def settings(stored: Mapping[str, Any], name: str | None) -> dict[str, Any]:
    """A run's settings, given its `family`. An entry that is None was not recorded."""
    new = {"info": {"chosen": [], "logged": []}, "assigned": None, **stored, "given": []}
    new |= {"id": "", "code": {}, "schedules": {}}
    if "state" in stored:  # Its fingerprint was of arrays under other names.
        new["state"] = None
    if name not in (defaults := _defaults()):
        return new

    config = defaults[name] | stored["config"]
    added = _ADDED | (_ADDED_TO_REPLAY if "buffer_size" in config and name != "logged_dqn" else {})
    added["normalize_observations"] = name in ("bc", "decision_transformer", "logged_dqn")
    added["floats_as_images"] = True
    fields = {field.name for field in dataclasses.fields(algorithms.BUILT_IN[name].Config)}
    added |= {key: value for key, value in _ADDED_TO_VALUES.items() if key in fields}
    if name == "logged_dqn":
        added |= {"weight_decay": 0.0, "supported_only": False, "fade_conservatism": False}
    if name == "ppo":
        added |= {"cost_limit": None, "cost_key": "cost", "cost_rate": 0.2}
    config["divide_bytes"] = config["divide_bytes"] is not False
    if name == "ppo" and not any(
        map(config.get, ("share_encoder", "convolutions", "encoder", "memory"))
    ):
        config["encoder_width"] = 512  # It was not read.
    config = added | _renamed(config, name)
    if name in _WITH_ACTOR_DECAY:
        config["decay_updates"] = None
    return new | {"config": config, "sweep": _renamed(stored["sweep"], name)}


def history(rows: list[dict[str, Any]], name: str | None) -> list[dict[str, Any]]:
    """The rows, in which swept settings have their present names."""
    names = {f"config/{a}": f"config/{b}" for a, b in _RENAMED_SETTINGS.get(name or "", {}).items()}
    return [{names.get(key, key): value for key, value in row.items()} for row in rows]


def notes(old: dict[str, Any], name: str | None) -> dict[str, Any]:
    """A checkpoint's notes."""
    return old | {"best": [rule(old["best"][0], name), old["best"][1]]} if old.get("best") else old


def rule(old: str | None, name: str | None) -> str | None:
    """A rule of `keep_best`, on a metric's one name and with the direction that it had."""
    if not isinstance(old, str):
        return old
    for duplicate, (kept, _) in _DUPLICATE_METRICS.get(name or "", {}).items():
        if kept == "loss" and f"training/{duplicate}" in old:
            return old.partition("training/")[0] + "training/train_loss_mean"
        for start in ("/", "_out_"):
            old = old.replace(start + duplicate, start + kept)
    if old.startswith(("min:", "max:")) or best.is_cost(old) is ("loss" in old):
        return old
    return ("min:" if "loss" in old else "max:") + old


def arrays(old: Arrays, part: str, wanted: Mapping[str, Any], name: str | None) -> Arrays:
    """One part of a checkpoint, given the shapes that are `wanted`."""
    # Running statistics had a counter among them, and so had their optimiser's moments.
    new = {k: x for k, x in old.items() if not k.endswith("batch_stats._passes")}
    if part == "loop":
        return _loop(new, wanted, name)
    # A user's state may hold built-in ones, or none.
    for key in (key for key in wanted if f".{key}".endswith(".preprocessor.reward_unit")):
        prefix = key.removesuffix("preprocessor.reward_unit")
        own = {k.removeprefix(prefix): new.pop(k) for k in list(new) if k.startswith(prefix)}
        shapes = {k.removeprefix(prefix): x for k, x in wanted.items() if k.startswith(prefix)}
        new |= {prefix + k: x for k, x in _state(own, shapes).items()}
    # A large array of floats had a scalar 0 and 1, even in a Normalizer of a user's own.
    for key in wanted.keys() & new.keys():
        if key.endswith((".mean", ".std")) and new[key].ndim == 1 and wanted[key].ndim > 2:
            new[key] = np.broadcast_to(padded(new[key], wanted[key]), wanted[key].shape)
    return new


def _loop(old: Arrays, wanted: Mapping[str, Any], name: str | None) -> Arrays:
    places = [place for _, place in _DUPLICATE_METRICS.get(name or "", {}).values()]
    new = {
        k: np.delete(x, places, -1) if k.startswith("update_tally.") else x for k, x in old.items()
    }
    for key in wanted.keys() & {"fault", "since_action", "episodes.rounded_off"}:
        new.setdefault(key, np.zeros(wanted[key].shape, wanted[key].dtype))
    return new


def _state(new: Arrays, wanted: Mapping[str, Any]) -> Arrays:
    """A built-in state's arrays."""
    for before, after in _RENAMED_ARRAYS.items():
        new = {after + k[len(before) :] if k.startswith(before) else k: x for k, x in new.items()}
    for before, after in {pair for own in _RENAMED_SETTINGS.values() for pair in own.items()}:
        if f"config.{after}" in wanted and f"config.{before}" in new:
            new[f"config.{after}"] = new.pop(f"config.{before}")
    new.pop("until_actor", None)
    if (units := new.pop("units", None)) is not None:
        new |= {"preprocessor.reward_unit": units[:, 0], "metric_units": units[:, 1:]}
    square = new.pop("reward_square", None)
    if "preprocessor.return_square" in wanted:
        unit = np.sqrt(np.where(square > 0, square, 1))
        new |= {"preprocessor.return_square": square, "preprocessor.reward_unit": unit}

    # Only PPO's and PQN's statistics ran, with a batch in each update.
    is_running = "config.gae_lambda" in new or "config.return_lambda" in new
    values: Arrays = {f"config.{k}": x for k, x in (_ADDED_TO_REPLAY | _ADDED_TO_VALUES).items()}
    values |= {"config.weight_decay": 0, "config.cost_rate": 0.2, "least_support": 0, "wariness": 1}
    values |= by_name({"price": Price.fresh()})
    for owner in ("preprocessor", "global_preprocessor"):
        values[f"{owner}.batches"] = new["updates"] if is_running else -1
        values[f"{owner}.reward_unit"] = 1
        values[f"{owner}.normalizer.limit"] = new.get("config.clip_observations")
        for k in wanted:  # A state that took raw observations had no statistics.
            if found := re.match(rf"{owner}\.normalizer\.(mean|std)\b", k):
                values[k] = found[1] == "std"
    for k in (values.keys() & wanted.keys()) - new.keys():
        new[k] = np.full(wanted[k].shape, values[k], wanted[k].dtype)
    return new


def _renamed(values: Mapping[str, Any], name: str | None) -> dict[str, Any]:
    names = _RENAMED_SETTINGS.get(name or "", {})
    return {names.get(old, old): value for old, value in values.items()}


def _defaults() -> dict[str, dict[str, Any]]:
    """Each algorithm's at version 1. A run that predates a setting worked as with its default."""
    file = importlib.resources.files(__name__) / "v1_defaults.json"
    return dict(json.loads(file.read_bytes()))
