"""From a run's budget and hooks to its Plan."""

import dataclasses
import functools
from typing import Literal

import jax
import numpy as np

from jaxrl._helpers.checks import INT32_MAX
from jaxrl._helpers.trees import take
from jaxrl.envs import registry
from jaxrl.envs.host.conventions import time_limit_of
from jaxrl.envs.host.live import HostEnvs
from jaxrl.experiment.engine.allowance import Allowance
from jaxrl.experiment.engine.arguments import Arguments
from jaxrl.experiment.engine.devices import Devices
from jaxrl.experiment.engine.driver import Plan
from jaxrl.experiment.engine.figures import Readings
from jaxrl.experiment.engine.runners import Runners
from jaxrl.experiment.engine.scorer import Scorer
from jaxrl.experiment.engine.setups import Setup
from jaxrl.experiment.history import entries
from jaxrl.experiment.history.best import Best, check_direction
from jaxrl.experiment.history.sweeps import of_config
from jaxrl.experiment.run import Run
from jaxrl.loops.evaluation import Evaluation
from jaxrl.loops.learner import check_turns

_DEFAULT_ITERATIONS = 20


def plan(call: Arguments, setup: Setup, devices: Devices) -> Plan:
    """That of a call, once its settings are known."""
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
    ends = setup.schedules.ends(1 if call.episodes else total)
    setup.effects.check_changing("schedules", of_config(ends))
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
            setup.env_numbers if call.eval_env is None else None,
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
        schedules=setup.schedules,
    )


def _allowance(call: Arguments, setup: Setup, unit: str, total: int) -> Allowance | None:
    """None, unless evaluation takes real steps, and the caller has asked for none of its rows."""
    is_wanted = call.eval_every or call.keep_best or call.callbacks
    if is_wanted or call.data is not None or not isinstance(setup.eval_env, HostEnvs):
        return None
    return Allowance(unit, total, call.eval_episodes, time_limit_of(setup.eval_env.members[0]))


def _notice_edits(setup: Setup, run: Run) -> None:
    """A callback may change what a functional env reads, as a curriculum does."""
    registry.notice_edits(setup.env)
    if setup.eval_env is not setup.env:
        registry.notice_edits(setup.eval_env)


def check_best(best: Best, runners: Runners, plan: Plan) -> None:
    """Checks `keep_best`, unless its key may be one that only the first evaluation will show."""
    if best.key.startswith("evaluation/") and (plan.evaluators or plan.held_out):
        check_direction("keep_best", best.rule)
        return
    shapes = Readings.of(runners.template)._replace(weights=[])
    figures = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes).figures()
    keys = list(entries.training(take(figures, 0)))
    if plan.scorer:
        blank = np.zeros((len(plan.scorer.target_returns) or 1, 1))
        info, agents = (
            dict.fromkeys(x, blank) for x in (plan.scorer.reported_keys, plan.scorer.agents)
        )
        played = Evaluation(blank, blank, blank, info, agents, plan.scorer.is_game)
        keys += entries.evaluation(played, plan.scorer.target_returns)
    best.check(keys)
