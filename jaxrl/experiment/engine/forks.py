"""A new run that goes on from where another has come to, with other settings or code."""

import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.trees import by_name
from jaxrl.envs import parameters, registry
from jaxrl.experiment.engine import continuity, edits, resolution, resumption, schedules
from jaxrl.experiment.engine.arguments import Arguments
from jaxrl.experiment.engine.continuity import Earlier
from jaxrl.experiment.engine.setups import Setup
from jaxrl.experiment.engine.variations import UNREAD
from jaxrl.experiment.history.sweeps import of_config, of_env
from jaxrl.experiment.storage import checkpoints, descriptions
from jaxrl.experiment.storage.folder import Folder
from jaxrl.experiment.storage.progress import Progress

# The weights were learned on observations that these settings shaped.
_OF_THE_INPUTS = ("divide_bytes", "scale_observations", "clip_observations")
_WAY_OUT = "To keep only the weights, start another run with train(state=run.state)"


def arguments(parent: Earlier, changes: Mapping[str, Any]) -> Arguments:
    """A fork's call. It has no share in its parent's folder or loggers."""
    if not parent.steps:
        raise ValueError("this run has taken no step, so there is nothing to fork")
    was = parent.call
    call = resumption.arguments(parent, {"out": None, "loggers": (), **changes}, "fork")
    if call.out is not None and was.out is not None and _resolved(call.out) == _resolved(was.out):
        raise ValueError("out is the folder of the run that is forked; choose another, or resume")
    if (call.opponent is None) != (was.opponent is None):
        raise ValueError(
            "a fork cannot change between self-play and an opponent, as a step is one move in the "
            f"first and takes in the replies in the second. {_WAY_OUT}"
        )

    scheduled, before = schedules.checked(call.schedules), parent.settings.get("schedules", {})
    kind, given = resolution.given_over(was.config, was.algorithm, changes.get("config"))
    for name in of_config(before).keys() - scheduled.keys() - given.keys():
        raise ValueError(f"the schedule of {name} is left out, so give its value in config")
    added = {name: own for name, own in scheduled.items() if name not in before}
    config = resolution.config_over(was.config, kind, schedules.in_place_of(added, kind) | given)
    for name in (name for name in given if getattr(config, name) != getattr(was.config, name, ...)):
        if name in was.members.values:
            raise ValueError(f"config.{name} is swept, and each member keeps its value")
        if name in scheduled:
            raise ValueError(f"config.{name} follows a schedule; give schedules without that one")
    for name in of_env(was.members.values) if was.env is not None else ():
        envs = map(registry.resolve, (was.env, call.env))
        if not np.array_equal(*(parameters.number(own, name) for own in envs)):
            raise ValueError(f"env.{name} is swept, and each member keeps its value")
    return call.replace(config=config)


@dataclasses.dataclass(frozen=True)
class Forked:
    """The Origin of a fork."""

    parent: Earlier
    is_own = is_ahead = False

    @property
    def stored(self) -> Mapping[str, Any]:
        return self.parent.settings

    def settings(self, now: dict[str, Any], call: Arguments, setup: Setup) -> dict[str, Any]:
        """Checks that the parent's arrays still mean the same, and that each change is heeded."""
        was = self.stored
        inputs = {name: x for name, x in now["config"].items() if name in _OF_THE_INPUTS}
        fixed = now | {name: was.get(name) for name in ("assigned", "schedules")}
        fixed["opponents"] = was.get("opponents")
        fixed["config"] = was["config"] | inputs
        if "data" not in was:
            fixed["env"] = now["env"] | {"settings": was["env"]["settings"]}
        try:
            continuity.check_same("a fork cannot go on", was, fixed, None)
        except ValueError as error:
            raise ValueError(f"{error}\n{_WAY_OUT}") from None
        self._check_heeded(now, setup)

        parts = ["config", "schedules", "assigned", *["env"] * ("data" not in was)]
        known = [part for part in parts if was.get(part) is not None]
        changes = [x for own in known for x in descriptions.differences(was[own], now[own], own)]
        changes += descriptions.differences(was.get("opponents", {}), now.get("opponents", {}))
        changes = list(dict.fromkeys(changes + edits.differences(was, now["code"])))
        fork = {"step": self.parent.steps, "parent": was.get("id"), "changes": changes}
        past = {"given": sorted({*was.get("given", ()), *self._changed(now)})}
        return now | continuity.kept(was) | past | {"forks": [*was.get("forks", ()), fork]}

    def progress(self, settings: Mapping[str, Any], shapes: Any, config: Any) -> Progress:
        """A copy of the parent's, in the fork's shapes and with its config."""
        changed, values = self._changed(settings), by_name({"config": config})
        parent, fork = self.parent, settings["forks"][-1]

        def is_changed(name: str) -> bool:
            return name.startswith("config.") and name.split(".")[1] in changed

        for name in filter(is_changed, by_name(shapes.state).keys() - values.keys()):
            raise ValueError(
                f"a fork needs a value for {name}, which is chosen only as a run begins"
            )
        found: Progress | None
        try:
            if held := parent.progress:
                options = {"config": config, "is_skipped": is_changed}
                state = checkpoints.copied("state", held.state, shapes.state, **options)
                rest = checkpoints.copied("loop", held.loop, shapes.replace(state=None))
                found = dataclasses.replace(held, state=state, loop=rest)
            else:
                folder = Folder(parent.call.out or "", parent.call.algorithm)
                found = resumption.read(folder, shapes, config, is_skipped=is_changed)
        except ValueError as error:
            raise ValueError(
                f"a fork cannot take over the run's arrays: {error}. {_WAY_OUT}"
            ) from None
        if found is None or found.steps // len(shapes.clock) != parent.steps:
            raise ValueError(
                f"this run's folder has no checkpoint at its step, {parent.steps:,}; to fork from "
                "what it has, open it with jaxrl.load"
            )
        found = dataclasses.replace(found, history=[dict(row) for row in found.history])
        # Earlier states, and their scores, are of the settings that were.
        return dataclasses.replace(found, best=None, kept={}) if fork["changes"] else found

    def _changed(self, now: Mapping[str, Any]) -> set[str]:
        """The config's settings that the parent's state does not have as the fork needs them."""
        was, ended = (
            self.stored["config"],
            self.stored.get("schedules", {}).keys() - now["schedules"],
        )
        return {name for name, x in now["config"].items() if x != was.get(name) or name in ended}

    def _check_heeded(self, now: Mapping[str, Any], setup: Setup) -> None:
        numbers = {path[0].name for path, _ in jax.tree.leaves_with_path(setup.config)}
        for name in sorted(self._changed(now) & numbers):
            before = [getattr(self.parent.call.config, name, getattr(setup.config, name))]
            if name not in setup.effects.read() and not setup.effects.changes_batches(name, before):
                raise ValueError(f"a fork cannot change config.{name}, {UNREAD}")


def _resolved(out: Any) -> pathlib.Path:
    return Folder(out).path.resolve()
