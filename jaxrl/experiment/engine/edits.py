"""Refusing to go on with a run whose own code, or whose yardstick, has changed."""

import re
from collections.abc import Mapping
from typing import Any

from jaxrl import algorithms
from jaxrl.envs.host.live import HostEnvs
from jaxrl.envs.versus import Versus
from jaxrl.experiment.engine.arguments import Arguments
from jaxrl.experiment.engine.inheritance import fingerprint
from jaxrl.experiment.engine.setups import Setup
from jaxrl.experiment.storage import descriptions, identity
from jaxrl.experiment.storage.identity import Identity
from jaxrl.experiment.storage.value_texts import VARIES, digest
from jaxrl.types import Policy

# The identities of a run's algorithm, of its env, and of what scores it.
Code = dict[str, Identity]

_BUDGET = re.compile(r"(?i)(steps|frames|episodes|epochs|budget)\W*$")
_CONTRACT = ("init", "update", "policy", "buffer", "sampler", "observe", "prepare")


def survey(call: Arguments, setup: Setup | None = None) -> Code:
    """What can be told of a call's code without calling any; with `setup`, of its live envs too."""
    functions = {name: getattr(call.algorithm, name, None) for name in _CONTRACT}
    functions |= algorithms.assigned(call.algorithm)
    code = {"algorithm": identity.of_code(config=setup and setup.config, **functions), "scores": {}}
    code["schedules"] = identity.of_code(schedules=call.schedules)
    if policies := {name: x for name, x in call.opponents.items() if not isinstance(x, str)}:
        weights = {k: f"#{fingerprint(x)}" for k, x in policies.items() if isinstance(x, Policy)}
        code["opponents"] = identity.of_code(**policies) | weights
    if call.data is None:
        code["env"] = identity.of_env(setup.env if setup else call.env, setup and setup.live)
    if call.keep_best:  # Otherwise no score is compared with an earlier one.
        source = call.eval_env if call.data is None else call.env
        code["scores"] = identity.of_code(evaluators=call.evaluators) | identity.of_env(source)
    return code


def at_start(call: Arguments, setup: Setup, before: Code) -> Code:
    """A run's code, given what `survey` found before the envs were made."""
    code = settled(survey(call, setup), before)
    budget = str(call.steps or call.episodes or call.epochs)
    for own in code.values():  # A script's options hold its budget too, which may grow.
        own |= {name: VARIES for name, x in own.items() if x == budget and _BUDGET.search(name)}
    if setup.live is not None:
        code["env"] |= identity.of_wrappers(setup.live)
    if setup.held_out:
        described = descriptions.describe_data(data := setup.held_out.data, data.spec)
        code["scores"]["held_out"] = "#" + described["fingerprint"]
    if call.keep_best and (env := setup.eval_env) is not None:
        described = descriptions.describe_env(env.env if isinstance(env, Versus) else env)
        wrappers = identity.of_wrappers(env.members[0]) if isinstance(env, HostEnvs) else None
        found = described["name"], sorted(described["settings"].items()), wrappers
        code["scores"]["the env of evaluation"] = digest(found)
    return code


def settled(code: Code, later: Code) -> Code:
    """The code, less whatever has changed by itself, and so is its state."""
    return {part: identity.settled(own, later.get(part, {})) for part, own in code.items()}


def differences(stored: Mapping[str, Any], code: Code) -> list[str]:
    """A line for each edit since a run's settings were stored."""
    was = stored.get("code", {})
    return [x for part in code for x in identity.differences(was.get(part, {}), code[part])]


def continued(what: str, stored: Mapping[str, Any], code: Code, *, allow_edits: bool) -> Code:
    """The code to store for a run that goes on. A refusal lists the edits after `what`."""
    was = stored.get("code", {})
    if (lines := differences(stored, code)) and not allow_edits:
        listed = "\n  ".join([f"{what} with other code or inputs:", *dict.fromkeys(lines)])
        raise ValueError(
            f"{listed}\nTo go on in a new run that notes the change, use run.fork (--fork). If it "
            "changes nothing, pass allow_edits=True (--allow-edits)"
        )
    return {part: identity.updated(was.get(part, {}), own) for part, own in code.items()}
