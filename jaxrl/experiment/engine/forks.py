"""A new run that goes on from where another has come to, with other settings or code."""

import dataclasses
import functools
import pathlib
from collections.abc import Mapping
from typing import Any

from jaxrl.experiment.engine import resolution
from jaxrl.experiment.engine.arguments import Arguments
from jaxrl.experiment.storage import checkpoints, descriptions, identity, progress
from jaxrl.experiment.storage.folder import Folder
from jaxrl.experiment.storage.progress import Progress

# The weights were learned on observations that these settings shaped.
_OF_THE_INPUTS = ("divide_bytes", "scale_observations", "clip_observations")
_WAY_OUT = "To keep only the weights, start another run with train(state=run.state)"


def arguments(call: Arguments, changes: Mapping[str, Any]) -> dict[str, Any]:
    """What a fork changes in its parent's call. It has no share in that one's folder or loggers."""
    out = changes.get("out")
    if out is not None and call.out is not None and _resolved(out) == _resolved(call.out):
        raise ValueError("out is the folder of the run that is forked; choose another, or resume")
    config = resolution.config_over(call.config, call.algorithm, changes.get("config"))
    for name in call.sweep or ():
        if getattr(config, name) != getattr(call.config, name):
            raise ValueError(f"config.{name} is swept, and each member keeps its value")
    return {"out": None, "loggers": (), **changes, "config": config}


def settings(was: Mapping[str, Any], now: dict[str, Any], steps: int) -> dict[str, Any]:
    """A fork's stored settings, after checking that its parent's arrays still mean the same."""
    inputs = {name: x for name, x in now["config"].items() if name in _OF_THE_INPUTS}
    fixed = now | {"config": was["config"] | inputs, "assigned": was.get("assigned")}
    if "data" not in was:
        fixed["env"] = now["env"] | {"settings": was["env"]["settings"]}
    elif not (was["data"] and now.get("data")):  # It has a fingerprint only where a run is saved.
        fixed["data"] = was["data"]
    try:
        descriptions.check_same("a fork cannot go on", was, fixed, None)
    except ValueError as error:
        raise ValueError(f"{error}\n{_WAY_OUT}") from None

    parts = ["config", "assigned", *["env"] * ("data" not in was)]
    known = [part for part in parts if was.get(part) is not None]
    changes = [x for part in known for x in descriptions.differences(was[part], now[part], part)]
    for part, code in now["code"].items():
        changes += identity.differences(was.get("code", {}).get(part, {}), code)
    fork = {"step": steps, "parent": was.get("id"), "changes": list(dict.fromkeys(changes))}
    given = sorted({*was.get("given", ()), *_changed(was, now)})
    return now | {"given": given, "forks": [*was.get("forks", ()), fork]}


def starting_point(
    parent: Progress | Folder,
    was: Mapping[str, Any],
    now: Mapping[str, Any],
    shapes: Any,
    config: Any,
) -> Progress:
    """A copy of the parent's progress, in the fork's `shapes` and with its config."""
    changed, values = _changed(was, now), checkpoints.by_name({"config": config})
    fork, count, loop = now["forks"][-1], len(shapes.clock), shapes.replace(state=None)

    def is_changed(name: str) -> bool:
        return name.startswith("config.") and name.split(".")[1] in changed

    for name in filter(is_changed, checkpoints.by_name(shapes.state).keys() - values.keys()):
        raise ValueError(f"a fork needs a value for {name}, which is chosen only as a run begins")
    options = {"template": shapes.state, "config": config, "is_skipped": is_changed}
    try:
        if isinstance(parent, Folder):
            found = progress.read(parent, count, functools.partial(parent.restore, **options), loop)
        else:
            state = checkpoints.copied("state", parent.state, **options)
            rest = checkpoints.copied("loop", parent.loop, loop)
            found = dataclasses.replace(parent, state=state, loop=rest)
    except ValueError as error:
        raise ValueError(f"a fork cannot take over the run's arrays: {error}. {_WAY_OUT}") from None
    if found is None or found.steps // count != fork["step"]:
        raise ValueError(
            f"this run's folder has no checkpoint at its step, {fork['step']:,}; to fork from what "
            "it has, open it with jaxrl.load"
        )
    found = dataclasses.replace(found, history=[dict(row) for row in found.history])
    # Earlier states, and their scores, are of the settings that were.
    return dataclasses.replace(found, best=None, kept={}) if fork["changes"] else found


def _changed(was: Mapping[str, Any], now: Mapping[str, Any]) -> set[str]:
    return {name for name, value in now["config"].items() if value != was["config"].get(name)}


def _resolved(out: Any) -> pathlib.Path:
    return Folder(out).path.resolve()
