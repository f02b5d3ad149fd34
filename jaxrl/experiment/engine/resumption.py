"""Going on with a run as it was."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from jaxrl._helpers.checks import check_keywords
from jaxrl.experiment.engine import continuity
from jaxrl.experiment.engine.arguments import BUDGETS, Arguments
from jaxrl.experiment.engine.continuity import Earlier
from jaxrl.experiment.engine.setups import Setup
from jaxrl.experiment.storage import descriptions, progress
from jaxrl.experiment.storage.folder import Folder
from jaxrl.experiment.storage.progress import Progress


@dataclasses.dataclass(frozen=True)
class Resumed:
    """The Origin of a run that goes on from memory, or from the folder that it had."""

    earlier: Earlier
    is_own = True

    @property
    def stored(self) -> Mapping[str, Any]:
        return self.earlier.settings

    @property
    def is_ahead(self) -> bool:
        return self.earlier.progress is not None

    def settings(self, now: dict[str, Any], call: Arguments, setup: Setup) -> dict[str, Any]:
        return continuity.continued("this is a run", self.stored, now, call, setup)

    def progress(self, settings: Mapping[str, Any], shapes: Any, config: Any) -> Progress | None:
        found, out = self.earlier.progress, self.earlier.call.out
        if not found and out:
            found = read(Folder(out, self.earlier.call.algorithm), shapes, config)
        if self.earlier.steps and not found:
            raise FileNotFoundError(f"this run's checkpoint is no longer in {out}")
        return found


def read(folder: Folder, shapes: Any, config: Any, **options: Any) -> Progress | None:
    """A folder's last checkpoint, given the shapes of all members' carries."""
    restore = functools.partial(folder.restore, template=shapes.state, config=config, **options)
    return progress.read(folder, len(shapes.clock), restore, shapes.replace(state=None))


def arguments(earlier: Earlier, changes: Mapping[str, Any], verb: str) -> Arguments:
    """The call with which a run goes on. `verb` is the method of Run that was given `changes`."""
    call, stored = earlier.call, earlier.settings
    check_keywords(verb, changes, vars(call).keys() - {"algorithm", "is_stage"})
    if "data" in changes and call.data is not None:
        raise TypeError(
            f"{verb} goes on with the run's own data; for other data, use train(state=)"
        )
    lacking = {
        "data": "data" in stored and call.data is None,
        "prior": "prior" in stored and call.prior is None,
        "schedules": stored.get("schedules", {}).keys() - set(call.schedules or ()),
    }
    lacking |= {name: name not in call.opponents for name in stored.get("opponents", ())}
    for name in (name for name in lacking if lacking[name] and name not in changes):
        raise TypeError(f"{name} is needed again, as run.{verb}({name}=..., steps=...)")
    if lacking["prior"]:
        call = call.replace(prior_share=stored["prior"]["share"])
    if "env" not in changes and call.env is None:
        call = call.replace(env=descriptions.registered_env(stored))
        if call.env is None and "data" not in stored:
            raise TypeError(f"env is needed again, as run.{verb}(env=..., steps=...)")
    if any(name in changes for name in BUDGETS):
        call = call.replace(**dict.fromkeys(BUDGETS))
    return call.replace(**changes)
