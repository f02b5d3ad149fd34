"""The stored form of a run's settings, and whether a run that goes on still has them."""

import dataclasses
import secrets
from collections.abc import Mapping
from typing import Any, Protocol

from jaxrl.experiment.engine import edits, inheritance
from jaxrl.experiment.engine.arguments import Arguments
from jaxrl.experiment.engine.setups import Setup
from jaxrl.experiment.storage import descriptions
from jaxrl.experiment.storage.progress import Progress

# These matter only until the first checkpoint.
FIRST_ONLY = ("state", "prefill")


@dataclasses.dataclass(frozen=True)
class Earlier:
    """What a run is resumed or forked from.

    Attributes:
        call: The arguments that it was trained with, as far as they are known.
        settings: Its stored settings.
        steps: Its steps per member.
        progress: All of its progress, if no checkpoint holds that.
    """

    call: Arguments
    settings: Mapping[str, Any]
    steps: int
    progress: Progress | None


class Origin(Protocol):
    """What a run goes on from, if it does not start afresh and its own folder has nothing later.

    Attributes:
        stored: The settings that it takes over, where its call gives none.
        is_own: Whether it is the same run, and not one that is left as it was.
        is_ahead: Whether it may have come further than the run's folder has.
    """

    @property
    def stored(self) -> Mapping[str, Any]: ...

    @property
    def is_own(self) -> bool: ...

    @property
    def is_ahead(self) -> bool: ...

    def settings(self, now: dict[str, Any], call: Arguments, setup: Setup) -> dict[str, Any]:
        """The run's stored settings, after checking that it can go on with them."""

    def progress(self, settings: Mapping[str, Any], shapes: Any, config: Any) -> Progress | None:
        """Where it goes on from, given the shapes of its members' carries."""


def settings(call: Arguments, setup: Setup, code: edits.Code) -> dict[str, Any]:
    """All that decides what is learned. `code` is as it was before the envs were made."""
    found = descriptions.describe(call.algorithm, setup.config, None) | setup.described
    found |= {"seeds": setup.members.seeds, "sweep": setup.members.sweep}
    found["schedules"] = descriptions.describe_schedules(call.schedules)
    found["budget"] = "step" if call.episodes is None else "episodes"
    found["id"] = secrets.token_hex(8)
    found["assigned"] = descriptions.describe_assigned(call.algorithm)
    if call.opponents:
        found["opponents"] = descriptions.describe_opponents(call.opponents)
    if call.state is not None:
        found["state"] = inheritance.fingerprint(call.state)
    if call.prefill is not None:
        described = descriptions.describe_data(call.prefill, call.prefill.spec)
        found["prefill"] = described["fingerprint"]
    if call.prior is not None:
        described = descriptions.describe_data(call.prior, call.prior.spec)
        found["prior"] = {"fingerprint": described["fingerprint"], "share": call.share_of_prior}
    return found | {"code": edits.at_start(call, setup, code)}


def continued(
    what: str, was: Mapping[str, Any], now: dict[str, Any], call: Arguments, setup: Setup
) -> dict[str, Any]:
    """Checks the settings and the code of a run that goes on, and returns them with its past."""
    check_same(what, was, now, setup.config)
    code = edits.continued(what, was, now["code"], allow_edits=call.allow_edits)
    return now | kept(was, "given", "id", "forks") | {"code": code}


def check_same(what: str, was: Mapping[str, Any], now: Mapping[str, Any], config: Any) -> None:
    """Compares all that both have. Data has a fingerprint only where a run is saved."""
    is_comparable = was.get("data", True) and now.get("data", True)
    compared = now if is_comparable else {**now, "data": was.get("data")}
    descriptions.check_same(what, was, compared, config)


def kept(was: Mapping[str, Any], *others: str) -> dict[str, Any]:
    """The entries that tell what a run began from, and some others."""
    return {name: was[name] for name in (*FIRST_ONLY, *others) if name in was}
