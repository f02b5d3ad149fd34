"""From `train`'s arguments to a finished Run: the plan, the folder, and where to start."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl._helpers.builds import make_room
from jaxrl._helpers.garbage import collecting_rarely
from jaxrl.experiment.engine import continuity, edits, forks, planning, resumption, setups
from jaxrl.experiment.engine.arguments import Arguments, checked
from jaxrl.experiment.engine.console import say
from jaxrl.experiment.engine.continuity import FIRST_ONLY, Earlier, Origin
from jaxrl.experiment.engine.devices import Devices
from jaxrl.experiment.engine.driver import Driver, Plan
from jaxrl.experiment.engine.hosts import Hosts
from jaxrl.experiment.engine.saver import Saver
from jaxrl.experiment.engine.signals import Signals, is_interactive
from jaxrl.experiment.engine.workers.pool import Pool
from jaxrl.experiment.history.best import Best
from jaxrl.experiment.history.history import History
from jaxrl.experiment.run import Deliver, Result, Run
from jaxrl.experiment.storage.folder import OPTIONS, Folder
from jaxrl.experiment.storage.progress import Progress
from jaxrl.loggers import Writer


def resume(earlier: Earlier, changes: Mapping[str, Any], deliver: Deliver, as_fork: bool) -> Run:
    """See `Run.resume` and `Run.fork`."""
    if as_fork:
        return launch(forks.arguments(earlier, changes), forks.Forked(earlier), deliver)
    call = resumption.arguments(earlier, changes, "resume")
    return launch(call, resumption.Resumed(earlier), deliver)


def launch(call: Arguments, origin: Origin | None, deliver: Deliver) -> Run:
    """Trains, perhaps on from `origin`. What it comes to is delivered, even after an error."""
    call = checked(call)
    make_room()
    began, writer = time.perf_counter(), Writer(*call.loggers)
    with contextlib.ExitStack() as closing:
        folder = None if call.out is None else Folder(call.out, call.algorithm)
        stored = folder.read_settings() if folder and folder.holds_run() else {}
        code = edits.survey(call)
        setup = setups.of(call, origin.stored if origin else stored, closing)
        if call.workers and not setup.stepped:
            raise ValueError("workers is for gymnasium's and PettingZoo's envs; leave it out")
        if setup.tuned_steps and folder and stored:  # Its tuned budget may have been larger.
            begun = folder.read_options().get("steps") or 0
            setup = dataclasses.replace(setup, tuned_steps=max(setup.tuned_steps, begun))
        batch_size = setup.batch_size or getattr(setup.config, "batch_size", None) or 0
        rows = max(batch_size, setup.num_envs if setup.live is None else 0)
        devices = Devices.of(call.devices, call.split_batch, rows)
        devices = dataclasses.replace(
            devices, is_saved=folder is not None, quick_start=call.quick_start
        )
        hosts, plan = Hosts(devices.span_hosts), planning.plan(call, setup, devices)
        settings = continuity.settings(call, setup, code)
        settings = origin.settings(settings, call, setup) if origin else settings
        with hosts.together(), collecting_rarely():
            runners = setup.runners(devices)
            taken = _taken(origin, folder, settings, runners.template, setup.config)
            if call.keep_best:
                planning.check_best(Best(call.keep_best), runners, plan)
            if folder and hosts.is_writer:
                settings = _claim(folder, settings, call, setup, closing)
        with hosts.together():
            start = _furthest(taken, folder, runners.template, setup.config)
            _check_start(call, folder, start, hosts)
        is_branch = bool(origin and taken and not origin.is_own)
        reading = setup.reading or (folder.read_reading() if folder else {})
        if folder and hosts.is_writer:
            folder.keep_options(_options(call, plan) | {"reading": reading}, setup.learned_from)
            folder.keep_code(settings["code"])
        if not hosts.agree(-1 if start is None else start.steps):
            raise ValueError("out must be on a file system that all hosts share")

        first = Result(
            history=History.of(settings, start.history if start else ()),
            out=folder.path if folder else None,
            algorithm=call.algorithm,
            config=setup.config,
            env=setup.env,
            best=(start and start.best) or (Best(call.keep_best) if call.keep_best else None),
            kept=start.kept if start else {},
            learned_from=setup.learned_from,
            reading=reading,
            writer=closing.enter_context(writer if hosts.is_writer else Writer()),
        )
        if hosts.is_writer:
            writer._begin(settings, first.out)
            _announce(call, setup, plan, start, is_branch=is_branch)
        saver = Saver(folder, plan.checkpoint_every, hosts)
        with Signals() as signals, _pool(call, setup) as pool:
            driver = Driver(first, runners, plan, saver, hosts, signals, pool, began)
            with hosts.together():  # Each reads its own shards.
                driver.open(start)
            if is_branch:  # Its folder is then whole without its parent's.
                driver.save()
            del start, taken  # They hold a copy of the buffers.
            try:
                driver.drive()
            finally:
                settings["code"] = edits.settled(settings["code"], edits.survey(call, setup))
                if folder and hosts.is_writer:
                    folder.keep_code(settings["code"])
                run = deliver(_resumable(driver, call, setup))
    if run.interrupted:
        signals.pass_on(run)
    elif folder and run.steps and driver.unsaved and not is_interactive():
        error: Any = OSError(
            f"the last checkpoint could not be written to {folder.path}"
            + (f": {saver.error}" if saver.error else "")
        )
        error.run = run
        raise error
    return run


def _pool(call: Arguments, setup: setups.Setup) -> Any:
    if not setup.stepped:
        return contextlib.nullcontext()
    has_hooks = bool(call.callbacks or call.evaluators)
    return Pool(setup.env, setup.stepped, call.workers, setup.info_keys, has_hooks)


def _claim(
    folder: Folder,
    settings: dict[str, Any],
    call: Arguments,
    setup: setups.Setup,
    closing: contextlib.ExitStack,
) -> dict[str, Any]:
    closing.enter_context(folder.locked())
    if not folder.holds_run():
        folder.create(settings)
        return settings
    what = f"choose another out, since {folder.path} holds a run"
    return continuity.continued(what, folder.read_settings(), settings, call, setup)


def _taken(
    origin: Origin | None, folder: Folder | None, settings: Any, shapes: Any, config: Any
) -> Progress | None:
    """What an origin hands over, unless the folder has gone on from there already."""
    if origin is None or (folder and folder.latest_checkpoint() and not origin.is_ahead):
        return None
    return origin.progress(settings, shapes, config)


def _furthest(
    taken: Progress | None, folder: Folder | None, shapes: Any, config: Any
) -> Progress | None:
    latest = folder and folder.latest_checkpoint()
    if folder is None or (taken and (not latest or taken.steps >= latest[0])):
        return taken
    return resumption.read(folder, shapes, config)


def _check_start(
    call: Arguments, folder: Folder | None, start: Progress | None, hosts: Hosts
) -> None:
    if start and start.best and not start.best.follows(call.keep_best):
        raise ValueError(f"keep_best was {start.best.rule!r}, and is now {call.keep_best!r}")
    stored = folder.read_settings() if folder and not start and hosts.is_writer else {}
    for name in FIRST_ONLY:
        if name in stored and getattr(call, name) is None:
            raise ValueError(f"{name} is needed again, since {call.out} has no checkpoint yet")
    if folder and stored and (aside := folder.make_way()):
        say(f"There is no checkpoint, so this run starts again. Its history is kept in {aside}.")


def _resumable(driver: Driver, call: Arguments, setup: setups.Setup) -> Result:
    """What a driver has come to, and the way to go on from there."""
    result = driver.result()
    kept = call.replace(**dict.fromkeys(FIRST_ONLY), out=result.out, sweep=setup.members.sweep)
    kept = kept.replace(config=setup.config, allow_edits=False)
    earlier = Earlier(kept, result.history.settings, result.steps, driver.unsaved)
    return dataclasses.replace(
        result, unsaved=driver.unsaved, resume=functools.partial(resume, earlier)
    )


def _options(call: Arguments, plan: Plan) -> dict[str, Any]:
    """The plain arguments that do not change what is learned, for `resume` after `load`."""
    options = {name: getattr(call, name) for name in OPTIONS}
    if not (call.episodes or call.epochs):
        options["steps"] = plan.total
    share = float(call.held_out) if isinstance(call.held_out, int | float | np.floating) else None
    return options | {"held_out": share}


def _announce(
    call: Arguments, setup: setups.Setup, plan: Plan, start: Progress | None, *, is_branch: bool
) -> None:
    for note in () if call.is_stage else setup.notes:
        say(note)
    if call.eval_episodes and setup.eval_env is None and call.data is None:
        say("Not evaluating: env cannot safely be copied. Pass eval_env.")
    if not start or call.is_stage:
        return
    last, steps = start.history[-len(setup.members) :], start.steps // len(setup.members)
    name = "this run" if call.out is None else f"the run in {call.out}"
    if last and all(row.get("diverged") for row in last):
        say(
            "This run has diverged, or its env has failed, so nothing is left to train. To start "
            "again, change out; to keep weights that are still finite, pass state=run.state too."
        )
    elif is_branch:
        is_done = min((row[plan.unit] for row in last), default=0) >= plan.total
        say(f"Forked at step {steps:,}." + " To train on, give a larger total." * is_done)
    elif plan.unit == "step" and steps >= plan.total + plan.num_envs:
        say(f"This run is past that budget: it has {steps:,} steps.")
    elif last and min(row[plan.unit] for row in last) >= plan.total:
        say(f"Nothing is trained, as {name} has already finished, at step {steps:,}.")
    else:
        say(f"Resuming {name} from step {steps:,}.")
