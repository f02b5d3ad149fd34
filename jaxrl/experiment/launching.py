"""From `train`'s checked arguments to a finished Run: the plan, the folder, and where to start."""

import contextlib
import dataclasses
import sys
import time
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from jaxrl.experiment import descriptions, inheritance, loading, progress, rows, seeds, setups
from jaxrl.experiment.best import Best
from jaxrl.experiment.devices import Devices
from jaxrl.experiment.driver import Driver, Plan
from jaxrl.experiment.folder import OPTIONS, Folder
from jaxrl.experiment.groups import Groups
from jaxrl.experiment.hosts import Hosts
from jaxrl.experiment.progress import Progress, Saver
from jaxrl.experiment.run import Run
from jaxrl.experiment.scoring import Scorer
from jaxrl.experiment.signals import Signals
from jaxrl.loggers import Writer
from jaxrl.loops.evaluation import Evaluation
from jaxrl.loops.learner import check_turns
from jaxrl.settings import INT32_MAX

_DEFAULT_ITERATIONS = 20
# These matter only until the first checkpoint.
_ORIGINS = ("state", "prefill")


def launch(call: SimpleNamespace, earlier: Run | None) -> Run:
    """Trains. With `earlier`, that run goes on, and is the one returned."""
    began, writer = time.perf_counter(), Writer(*call.loggers)
    with contextlib.ExitStack() as closing:
        setup = (setups.online if call.data is None else setups.offline)(call, closing)
        batch_size = setup.batch_size or getattr(setup.config, "batch_size", None)
        devices = Devices.of(call.devices, call.split_batch, batch_size)
        hosts, plan = Hosts(devices.span_hosts), _plan(call, setup, devices)
        settings = _settings(call, setup, plan)
        folder = None if call.out is None else Folder(call.out)
        if earlier:
            settings = _continued(earlier, settings, setup.config)
        with hosts.together():
            groups = setup.groups(devices)
            if call.keep_best:
                _check_best(Best(call.keep_best), groups, plan)
            if folder and hosts.is_writer:
                _claim(folder, settings, setup.config, closing)
        with hosts.together():
            start = _starting_point(folder, earlier, groups, setup.config)
            _check_start(call, folder, start, hosts)
        if folder and hosts.is_writer:
            folder.keep_options(_options(call, plan))
        if not hosts.agree(-1 if start is None else start.steps):
            raise ValueError("out must be on a file system that all hosts share")

        run = earlier or Run(settings, None)
        run._settings, run.out = settings, folder.path if folder else None
        run.algorithm, run.config, run.env = call.algorithm, setup.config, setup.env
        run._arguments = _arguments(call, setup, run)
        if hosts.is_writer:
            _announce(call, setup, run)
        run._writer = closing.enter_context(writer if hosts.is_writer else Writer())
        run._best = (start and start.best) or (Best(call.keep_best) if call.keep_best else None)
        saver = Saver(folder, plan.checkpoint_every, hosts)
        with Signals() as signals:
            driver = Driver(run, groups, plan, saver, hosts, signals, began)
            driver.open(start)
            if hosts.is_writer and start:
                _note_surplus(start, plan, len(setup.members))
            del start  # It holds a copy of the buffers.
            driver.drive()
    if run.interrupted:
        signals.pass_on(run)
    return run


def _plan(call: SimpleNamespace, setup: setups.Setup, devices: Devices) -> Plan:
    unit = 1
    if call.epochs is not None:
        if setup.epoch is None:
            raise ValueError("epochs needs a sampler with a `size` and a `batch_size`; give steps")
        unit = setup.epoch
    total = call.episodes or call.steps or (call.epochs or 0) * unit or setup.tuned_steps
    if not total:
        others = "episodes, unless tuned settings are used" if call.data is None else "epochs"
        raise TypeError(f"steps is needed, or {others}")
    if call.episodes is None:
        check_turns(-(-total // setup.num_envs))
    every = 1 if call.epochs else min(-(-total // _DEFAULT_ITERATIONS), INT32_MAX)

    scorer = None
    if setup.arena is not None:
        layout = dataclasses.replace(devices, most_parts=1).together(len(setup.members))
        limits = call.eval_episodes, call.eval_max_steps
        scorer = Scorer(call.algorithm.policy, setup.arena, *limits, call.target_returns, layout)
    elif call.target_returns:
        raise ValueError("target_returns needs an env to evaluate in, and eval_episodes above 0")
    return Plan(
        unit="step" if call.episodes is None else "episodes",
        total=total,
        num_envs=setup.num_envs,
        idle_turns=setup.idle_turns,
        eval_every=unit * (call.eval_every or every),
        scorer=scorer,
        evaluators=call.evaluators or {},
        callbacks=call.callbacks,
        checkpoint_every=call.checkpoint_every and unit * call.checkpoint_every,
        progress=call.progress,
        held_out=setup.held_out,
        batch_size=setup.batch_size,
        epoch=None if call.epochs is None else setup.epoch,
    )


def _settings(call: SimpleNamespace, setup: setups.Setup, plan: Plan) -> dict[str, Any]:
    """The stored form of all that decides what is learned."""
    settings = loading.describe(call.algorithm, setup.config, None) | setup.described
    settings |= {"seeds": setup.members.seeds, "sweep": setup.members.sweep, "budget": plan.unit}
    if call.state is not None:
        settings["state"] = inheritance.fingerprint(call.state)
    if call.prefill is not None:
        described = descriptions.describe_data(call.prefill, call.prefill.spec)
        settings["prefill"] = described["fingerprint"]
    return settings


def _continued(earlier: Run, settings: dict[str, Any], config: Any) -> dict[str, Any]:
    """Checks the settings of a run that is resumed, and returns them with its origins."""
    was = earlier._settings
    # Data has a fingerprint only where a run is saved.
    is_comparable = was.get("data", True) and settings.get("data", True)
    compared = settings if is_comparable else settings | {"data": was.get("data")}
    loading.check_same("this is a run", was, compared, config)
    return {name: was[name] for name in _ORIGINS if name in was} | settings


def _check_best(best: Best, groups: Groups, plan: Plan) -> None:
    """Checks `keep_best`, unless its key may be one that only the first evaluation will show."""
    if best.key.startswith("evaluation/") and (plan.evaluators or plan.held_out):
        return
    shapes = jax.eval_shape(jax.vmap(seeds.figures), groups.template)
    keys = list(rows.training(jax.tree.map(lambda _: 0.0, shapes)))
    if plan.scorer:
        blank = np.zeros((len(plan.scorer.target_returns) or 1, 1))
        keys += rows.evaluation(Evaluation(blank, blank, blank), plan.scorer.target_returns)
    best.check(keys)


def _claim(
    folder: Folder, settings: dict[str, Any], config: Any, closing: contextlib.ExitStack
) -> None:
    closing.enter_context(folder.locked())
    if folder.holds_run():
        what = f"choose another out, since {folder.path} holds a run"
        loading.check_same(what, folder.read_settings(), settings, config)
    else:
        folder.create(settings)


def _starting_point(
    folder: Folder | None, earlier: Run | None, groups: Groups, config: Any
) -> Progress | None:
    """The furthest that this run is known to have come: in its folder, or before it was moved."""
    latest, held = folder and folder.latest_checkpoint(), earlier and earlier._progress
    if held and (not latest or held.steps >= latest[0]):
        return held
    if not latest and earlier and earlier.out:
        folder = Folder(earlier.out)
    shapes = groups.template.state, groups.template.replace(state=None)
    saved = progress.read(folder, *shapes, config) if folder else None
    if earlier and earlier.steps and not saved:
        raise FileNotFoundError(f"this run's checkpoint is no longer in {earlier.out}")
    return saved


def _check_start(
    call: SimpleNamespace, folder: Folder | None, start: Progress | None, hosts: Hosts
) -> None:
    if start and start.best and start.best.rule != call.keep_best:
        raise ValueError(f"keep_best was {start.best.rule!r}, and is now {call.keep_best!r}")
    stored = folder.read_settings() if folder and not start and hosts.is_writer else {}
    for name in _ORIGINS:
        if name in stored and getattr(call, name) is None:
            raise ValueError(f"{name} is needed again, since {call.out} has no checkpoint yet")


def _arguments(call: SimpleNamespace, setup: setups.Setup, run: Run) -> dict[str, Any]:
    """What `Run.resume` starts from."""
    kept = {name: value for name, value in vars(call).items() if name not in _ORIGINS}
    kept |= {"out": run.out, "sweep": setup.members.sweep}
    return kept if call.state is None else kept | {"config": setup.config}


def _options(call: SimpleNamespace, plan: Plan) -> dict[str, Any]:
    """The plain arguments that do not change what is learned, for `resume` after `load`."""
    options = {name: getattr(call, name) for name in OPTIONS}
    if not (call.episodes or call.epochs):
        options["steps"] = plan.total
    is_share = isinstance(call.held_out, int | float | np.floating)
    return options | {"held_out": float(call.held_out) if is_share else None}


def _note_surplus(start: Progress, plan: Plan, members: int) -> None:
    if plan.unit == "step" and (steps := start.steps // members) >= plan.total + plan.num_envs:
        print(f"This run is past that budget: it has {steps:,} steps.", file=sys.stderr)


def _announce(call: SimpleNamespace, setup: setups.Setup, run: Run) -> None:
    if setup.tuned_steps:
        print(f"Using the tuned settings for {run._title}.", file=sys.stderr)
    if call.eval_episodes and setup.arena is None and call.data is None:
        print("Not evaluating: env cannot safely be copied. Pass eval_env.", file=sys.stderr)
