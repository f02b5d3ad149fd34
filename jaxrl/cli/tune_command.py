"""`jaxrl tune`."""

import dataclasses
import pathlib
import shlex
from typing import Any, Literal

import jaxrl
from jaxrl.cli import data_flags, machine, results, run_flags, setting_flags
from jaxrl.experiment.engine.arguments import SCHEDULE
from jaxrl.experiment.tuner import NOT_PASSED


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Tune(run_flags.Task):
    """Searches for good settings, and trains the best again on fresh seeds. It needs Optuna.

    Attributes:
        space: The settings to search, each with a range or with choices, as in:
            learning_rate=1e-4:1e-2 discount=0.9,0.99. By default, those that matter most.
        method: Whether the poorer half is dropped twice, or the poorest copy the best.
        candidates: How many there are; by default 32, or in a population 16.
        metric: The key of the history to improve; by default the evaluation's return.
        seed: The seed of all candidates, and of the sampler. The fresh seeds follow it.
        seeds: How many fresh seeds the winner is checked on.
        out: A folder from which the same command resumes. The fresh seeds' run is its winner.
        json: Print the settings, the score and the trials as JSON.
    """

    space: setting_flags.Words = ()
    method: Literal["halving", "population"] = "halving"
    candidates: int | None = None
    metric: str | None = None
    seed: int = 0
    seeds: int = 8
    out: pathlib.Path | None = None
    json: bool = False
    quick_start: bool = False


def tune(argv: list[str]) -> None:
    """Runs the command."""
    algorithm, options = run_flags.parse("tune", _Tune, argv)
    as_json, options["space"] = options.pop("json"), setting_flags.space(options["space"])
    for name in (name for name in NOT_PASSED if options.pop(name, None) is not None):
        raise ValueError(f"a search's budget is in --steps, and not in --{name}")
    machine.set_up(options, options["seeds"])
    run_flags.open_inputs(algorithm, options, None)
    with data_flags.plain_warnings():
        found = jaxrl.tune(algorithm, **options)
    flags = shlex.join(_as_flags(found, options["schedules"]))
    lines = [repr(found), f"To train so, add: {flags}"]
    lines += [f"Run: {found.run.out}"] * (found.run.out is not None)
    document: dict[str, Any] = {
        "settings": found.settings,
        "score": dataclasses.asdict(found.score),
    }
    document |= {"flags": flags, "run": found.run.out, "trials": found.trials}
    results.show("\n".join(lines), document, as_json=as_json)


def _as_flags(found: jaxrl.Tuning, given: dict[str, Any]) -> list[str]:
    """Those that give `jaxrl train` the winner's settings, beside the search's own flags."""
    words, schedules = [], found.options.get("schedules", {})
    scheduled = {name: own for name, own in schedules.items() if name not in given}
    settings = {name: x for name, x in found.settings.items() if name not in scheduled}
    if any(name.endswith("learning_rate") for name in scheduled):  # They would end its decay.
        decays = "decay_updates", "actor_decay_updates"
        settings |= {name: x for name in decays if (x := getattr(found.config, name, None))}
    for name, value in settings.items():
        flag = ("--" if name in SCHEDULE else "--config.") + name.replace("_", "-")
        if isinstance(value, bool):
            words.append(flag if value else flag.replace(".", ".no-"))
        else:
            words += [flag, *map(str, value if isinstance(value, tuple) else [value])]
    for name, points in scheduled.items():
        words += ["--schedules", f"{name}=" + ",".join(f"{k}:{x}" for k, x in points.items())]
    return words
