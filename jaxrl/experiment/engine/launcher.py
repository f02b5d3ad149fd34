"""From `train`'s arguments to a finished Run: the plan, the folder, and where to start."""

import contextlib
import dataclasses
import functools
import secrets
import time
from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np

from jaxrl._helpers.builds import make_room
from jaxrl._helpers.checks import INT32_MAX, check_keywords
from jaxrl._helpers.garbage import collecting_rarely
from jaxrl._helpers.trees import take
from jaxrl.envs import registry
from jaxrl.envs.host.conventions import time_limit_of
from jaxrl.envs.host.live import HostEnvs
from jaxrl.experiment.engine import edits, forks, inheritance, setups
from jaxrl.experiment.engine.allowance import Allowance
from jaxrl.experiment.engine.arguments import BUDGETS, Arguments, checked
from jaxrl.experiment.engine.console import say
from jaxrl.experiment.engine.devices import Devices
from jaxrl.experiment.engine.driver import Driver, Plan
from jaxrl.experiment.engine.figures import Readings
from jaxrl.experiment.engine.hosts import Hosts
from jaxrl.experiment.engine.runners import Runners
from jaxrl.experiment.engine.saver import Saver
from jaxrl.experiment.engine.scorer import Scorer
from jaxrl.experiment.engine.signals import Signals, is_interactive
from jaxrl.experiment.engine.workers.pool import Pool
from jaxrl.experiment.history import entries
from jaxrl.experiment.history.best import Best, check_direction
from jaxrl.experiment.history.history import History
from jaxrl.experiment.run import Deliver, Result, Run
from jaxrl.experiment.storage import descriptions, progress
from jaxrl.experiment.storage.folder import OPTIONS, Folder
from jaxrl.experiment.storage.progress import Progress
from jaxrl.loggers import Writer
from jaxrl.loops.evaluation import Evaluation
from jaxrl.loops.learner import check_turns

_DEFAULT_ITERATIONS = 20
# These matter only until the first checkpoint.
_ORIGINS = ("state", "prefill")


@dataclasses.dataclass(frozen=True)
class Earlier:
    """What a run is resumed from.

    Attributes:
        call: The arguments that it was trained with, as far as they are known.
        settings: Its stored settings.
        steps: Its steps per member.
        progress: All of its progress, if no checkpoint holds that.
        is_forked: Whether another run is to go on from it.
    """

    call: Arguments
    settings: Mapping[str, Any]
    steps: int
    progress: Progress | None
    is_forked: bool = False


def resume(earlier: Earlier, changes: Mapping[str, Any], deliver: Deliver, as_fork: bool) -> Run:
    """See `Run.resume` and `Run.fork`."""
    call, verb = earlier.call, "fork" if as_fork else "resume"
    check_keywords(verb, changes, vars(call).keys() - {"algorithm"})
    if as_fork:
        if not earlier.steps:
            raise ValueError("this run has taken no step, so there is nothing to fork")
        earlier, changes = (
            dataclasses.replace(earlier, is_forked=True),
            forks.arguments(call, changes),
        )
    if "data" in changes and call.data is not None:
        raise TypeError(
            f"{verb} goes on with the run's own data; for other data, use train(state=)"
        )
    if "data" in earlier.settings and "data" not in changes and call.data is None:
        raise TypeError(f"data is needed again, as run.{verb}(data=..., steps=...)")
    if "prior" in earlier.settings and call.prior is None:
        if "prior" not in changes:
            raise TypeError(f"prior is needed again, as run.{verb}(prior=..., steps=...)")
        call = call.replace(prior_share=earlier.settings["prior"]["share"])
    if "env" not in changes and call.env is None:
        call = call.replace(env=descriptions.registered_env(earlier.settings))
    if any(name in changes for name in BUDGETS):
        call = call.replace(**dict.fromkeys(BUDGETS))
    return launch(call.replace(**changes), earlier, deliver)


def launch(call: Arguments, earlier: Earlier | None, deliver: Deliver) -> Run:
    """Trains, perhaps on from `earlier`. What it comes to is delivered, even after an error."""
    call = checked(call)
    make_room()
    began, writer = time.perf_counter(), Writer(*call.loggers)
    with contextlib.ExitStack() as closing:
        folder = None if call.out is None else Folder(call.out, call.algorithm)
        stored = folder.read_settings() if folder and folder.holds_run() else {}
        set_up = setups.online if call.data is None else setups.offline
        code = edits.survey(call)
        setup = set_up(call, earlier.settings if earlier else stored, closing)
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
        hosts, plan = Hosts(devices.span_hosts), _plan(call, setup, devices)
        settings = _settings(call, setup, plan) | {"code": edits.at_start(call, setup, code)}
        parent, forked = earlier if earlier and earlier.is_forked else None, None
        if parent:
            settings = forks.settings(parent.settings, settings, parent.steps)
        elif earlier:
            settings = _continued("this is a run", earlier.settings, settings, call, setup)
        with hosts.together(), collecting_rarely():
            runners = setup.runners(devices)
            if parent and not (
                folder and folder.latest_checkpoint()
            ):  # Before anything is written.
                source = parent.progress or Folder(parent.call.out or "", call.algorithm)
                forked = forks.starting_point(
                    source, parent.settings, settings, runners.template, setup.config
                )
            if call.keep_best:
                _check_best(Best(call.keep_best), runners, plan)
            if folder and hosts.is_writer:
                settings = _claim(folder, settings, call, setup, closing)
        with hosts.together():
            start = forked or _starting_point(
                folder, None if parent else earlier, runners, setup.config
            )
            _check_start(call, folder, start, hosts)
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
            _announce(call, setup, plan, start, is_fork=bool(forked))
        saver = Saver(folder, plan.checkpoint_every, hosts)
        with Signals() as signals, _pool(call, setup) as pool:
            driver = Driver(first, runners, plan, saver, hosts, signals, pool, began)
            with hosts.together():  # Each reads its own shards.
                driver.open(start)
            if forked:  # Its folder is then whole without its parent's.
                driver.save()
            del start, forked  # They hold a copy of the buffers.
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


def _plan(call: Arguments, setup: setups.Setup, devices: Devices) -> Plan:
    unit = 1
    if call.epochs is not None:
        if setup.epoch is None:
            raise ValueError("epochs needs a sampler with a `size` and a `batch_size`; give steps")
        unit = setup.epoch
    total = call.episodes or call.steps or (call.epochs or 0) * unit or setup.tuned_steps
    if not total:
        if call.data is not None:
            raise TypeError("steps is needed, or epochs")
        name = setup.described["env"]["name"]
        raise TypeError(f"no tuned settings apply to {name}, so give steps= or episodes=")
    if call.episodes is None:
        check_turns(-(-total // setup.num_envs))
    every = 1 if call.epochs else min(-(-total // _DEFAULT_ITERATIONS), INT32_MAX)

    counted: Literal["step", "episodes"] = "step" if call.episodes is None else "episodes"
    scorer = None
    if setup.eval_env is not None:
        layout = dataclasses.replace(devices, most_parts=1).together(len(setup.members))
        limits = call.eval_episodes, call.eval_max_steps
        scorer = Scorer(
            call.algorithm.policy,
            setup.eval_env,
            *limits,
            call.target_returns,
            setup.info_keys,
            layout,
            devices.start_cheaply,
        )
    elif call.target_returns:
        raise ValueError("target_returns needs an env to evaluate in, and eval_episodes above 0")
    return Plan(
        unit=counted,
        total=total,
        num_envs=setup.num_envs,
        idle_turns=setup.idle_turns,
        eval_every=unit * (call.eval_every or every),
        scorer=scorer,
        allowance=_allowance(call, setup, counted, total),
        evaluators=call.evaluators or {},
        callbacks=call.callbacks and [*call.callbacks, functools.partial(_notice_edits, setup)],
        checkpoint_every=call.checkpoint_every and unit * call.checkpoint_every,
        keep_at=[unit * step for step in call.keep_at],
        patience=call.patience,
        progress=call.progress,
        held_out=setup.held_out,
        batch_size=setup.batch_size,
        epoch=None if call.epochs is None else setup.epoch,
    )


def _allowance(call: Arguments, setup: setups.Setup, unit: str, total: int) -> Allowance | None:
    """None, unless evaluation takes real steps, and the caller has asked for none of its rows."""
    is_wanted = call.eval_every or call.keep_best or call.callbacks
    if is_wanted or call.data is not None or not isinstance(setup.eval_env, HostEnvs):
        return None
    return Allowance(unit, total, call.eval_episodes, time_limit_of(setup.eval_env.members[0]))


def _notice_edits(setup: setups.Setup, run: Run) -> None:
    """A callback may change what a functional env reads, as a curriculum does."""
    registry.notice_edits(setup.env)
    if setup.eval_env is not setup.env:
        registry.notice_edits(setup.eval_env)


def _settings(call: Arguments, setup: setups.Setup, plan: Plan) -> dict[str, Any]:
    """The stored form of all that decides what is learned."""
    settings = descriptions.describe(call.algorithm, setup.config, None) | setup.described
    settings |= {"seeds": setup.members.seeds, "sweep": setup.members.sweep, "budget": plan.unit}
    settings["id"] = secrets.token_hex(8)
    settings["assigned"] = descriptions.describe_assigned(call.algorithm)
    if call.state is not None:
        settings["state"] = inheritance.fingerprint(call.state)
    if call.prefill is not None:
        described = descriptions.describe_data(call.prefill, call.prefill.spec)
        settings["prefill"] = described["fingerprint"]
    if call.prior is not None:
        described = descriptions.describe_data(call.prior, call.prior.spec)
        settings["prior"] = {"fingerprint": described["fingerprint"], "share": call.share_of_prior}
    return settings


def _continued(
    what: str,
    was: Mapping[str, Any],
    settings: dict[str, Any],
    call: Arguments,
    setup: setups.Setup,
) -> dict[str, Any]:
    """Checks the settings and the code of a run that goes on, and returns them with its origins."""
    # Data has a fingerprint only where a run is saved.
    is_comparable = was.get("data", True) and settings.get("data", True)
    compared = settings if is_comparable else settings | {"data": was.get("data")}
    descriptions.check_same(what, was, compared, setup.config)
    code = edits.continued(what, was, settings["code"], allow_edits=call.allow_edits)
    kept = {name: was[name] for name in (*_ORIGINS, "given", "id", "forks") if name in was}
    return settings | kept | {"code": code}


def _check_best(best: Best, runners: Runners, plan: Plan) -> None:
    """Checks `keep_best`, unless its key may be one that only the first evaluation will show."""
    if best.key.startswith("evaluation/") and (plan.evaluators or plan.held_out):
        check_direction("keep_best", best.rule)
        return
    shapes = Readings.of(runners.template)._replace(weights=[])
    figures = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes).figures()
    keys = list(entries.training(take(figures, 0)))
    if plan.scorer:
        blank = np.zeros((len(plan.scorer.target_returns) or 1, 1))
        named = (dict.fromkeys(x, blank) for x in (plan.scorer.reported_keys, plan.scorer.agents))
        keys += entries.evaluation(
            Evaluation(blank, blank, blank, *named), plan.scorer.target_returns
        )
    best.check(keys)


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
    return _continued(what, folder.read_settings(), settings, call, setup)


def _starting_point(
    folder: Folder | None, earlier: Earlier | None, runners: Runners, config: Any
) -> Progress | None:
    """The furthest that this run is known to have come: in its folder, or before it was moved."""
    latest, held = folder and folder.latest_checkpoint(), earlier and earlier.progress
    if held and (not latest or held.steps >= latest[0]):
        return held
    if not latest and earlier and earlier.call.out:
        folder = Folder(earlier.call.out, earlier.call.algorithm)
    shapes, saved = runners.template, None
    if folder:
        restore = functools.partial(folder.restore, template=shapes.state, config=config)
        saved = progress.read(folder, len(shapes.clock), restore, shapes.replace(state=None))
    if earlier and earlier.steps and not saved:
        raise FileNotFoundError(f"this run's checkpoint is no longer in {earlier.call.out}")
    return saved


def _check_start(
    call: Arguments, folder: Folder | None, start: Progress | None, hosts: Hosts
) -> None:
    if start and start.best and not start.best.follows(call.keep_best):
        raise ValueError(f"keep_best was {start.best.rule!r}, and is now {call.keep_best!r}")
    stored = folder.read_settings() if folder and not start and hosts.is_writer else {}
    for name in _ORIGINS:
        if name in stored and getattr(call, name) is None:
            raise ValueError(f"{name} is needed again, since {call.out} has no checkpoint yet")
    if folder and stored and (aside := folder.make_way()):
        say(f"There is no checkpoint, so this run starts again. Its history is kept in {aside}.")


def _resumable(driver: Driver, call: Arguments, setup: setups.Setup) -> Result:
    """What a driver has come to, and the way to go on from there."""
    result = driver.result()
    kept = call.replace(**dict.fromkeys(_ORIGINS), out=result.out, sweep=setup.members.sweep)
    kept = kept.replace(config=setup.config, allow_edits=False)
    earlier = Earlier(kept, result.history.settings, result.steps, driver.unsaved)
    return dataclasses.replace(result, resume=functools.partial(resume, earlier))


def _options(call: Arguments, plan: Plan) -> dict[str, Any]:
    """The plain arguments that do not change what is learned, for `resume` after `load`."""
    options = {name: getattr(call, name) for name in OPTIONS}
    if not (call.episodes or call.epochs):
        options["steps"] = plan.total
    share = float(call.held_out) if isinstance(call.held_out, int | float | np.floating) else None
    return options | {"held_out": share}


def _announce(
    call: Arguments, setup: setups.Setup, plan: Plan, start: Progress | None, *, is_fork: bool
) -> None:
    for note in setup.notes:
        say(note)
    if call.eval_episodes and setup.eval_env is None and call.data is None:
        say("Not evaluating: env cannot safely be copied. Pass eval_env.")
    if not start:
        return
    last, steps = start.history[-len(setup.members) :], start.steps // len(setup.members)
    name = "this run" if call.out is None else f"the run in {call.out}"
    if last and all(row.get("diverged") for row in last):
        say(
            "This run has diverged, or its env has failed, so nothing is left to train. To start "
            "again, change out; to keep weights that are still finite, pass state=run.state too."
        )
    elif is_fork:
        is_done = min((row[plan.unit] for row in last), default=0) >= plan.total
        say(f"Forked at step {steps:,}." + " To train on, give a larger total." * is_done)
    elif plan.unit == "step" and steps >= plan.total + plan.num_envs:
        say(f"This run is past that budget: it has {steps:,} steps.")
    elif last and min(row[plan.unit] for row in last) >= plan.total:
        say(f"Nothing is trained, as {name} has already finished, at step {steps:,}.")
    else:
        say(f"Resuming {name} from step {steps:,}.")
