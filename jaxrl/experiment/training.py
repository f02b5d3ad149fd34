"""`jaxrl.train`: its arguments, their defaults and their checks."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.algorithms import tuned
from jaxrl.envs import opening
from jaxrl.envs.hosted import HostEnvs
from jaxrl.envs.registry import identify
from jaxrl.experiment import checkpoints, loading
from jaxrl.experiment.driver import Driver, Plan
from jaxrl.experiment.folder import Folder
from jaxrl.experiment.groups import Groups
from jaxrl.experiment.rows import Evaluator
from jaxrl.experiment.run import Run
from jaxrl.experiment.scoring import Scorer, open_eval_env
from jaxrl.loops.host_online import Hosted, HostOnline
from jaxrl.loops.learner import Functions, Learner, check_turns, turns
from jaxrl.loops.online import Online
from jaxrl.settings import INT32_MAX, as_arrays, check_size

_DEFAULT_ITERATIONS = 20
_SCHEDULE = ("num_envs", "warmup", "update_every", "num_updates")


def train(
    algorithm: Any,
    *,
    env: Any,
    config: Any = None,
    steps: int | None = None,
    episodes: int | None = None,
    seed: int = 0,
    seeds: int = 1,
    out: str | os.PathLike[str] | None = None,
    num_envs: int | None = None,
    warmup: int | None = None,
    update_every: int | None = None,
    num_updates: int | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    eval_env: Any = None,
    eval_max_steps: int = 100_000,
    evaluators: Mapping[str, Evaluator] | None = None,
    callbacks: Sequence[Callable[[Run], Any]] = (),
    checkpoint_every: int | None = None,
    progress: bool = True,
) -> Run:
    """Trains an algorithm in an env, with evaluation, history and checkpoints.

    Args:
        algorithm: A module such as `jaxrl.algorithms.dqn`, or your own.
        env: A functional env; a gymnasium env, vector env or factory; or an id.
        config: The algorithm's settings. Without it, the tuned settings for this env supply the
            config, `steps` and the loop's settings; failing that, `algorithm.Config()` is used.
        steps: The total of env steps per seed, summed over envs. With the same `out`, the same
            call resumes and a larger total continues.
        episodes: A total of episodes per seed, in place of `steps`. Each episode then gets a row
            of history, and `eval_every` and `checkpoint_every` count episodes.
        seed: The first seed.
        seeds: How many seeds train at once: `seed`, `seed + 1`, and so on.
        out: The folder for the settings, history and checkpoint. Without it nothing is written.
        num_envs: See `jaxrl.loops.Online`. A vector env has its own.
        warmup: See `jaxrl.loops.Online`.
        update_every: See `jaxrl.loops.Online`.
        num_updates: See `jaxrl.loops.Online`.
        eval_every: The env steps of an iteration, after which come evaluation, a row of history
            per seed, and the callbacks. By default a twentieth of `steps`.
        eval_episodes: The episodes of each evaluation, without exploration; 0 for none.
        eval_env: The env to evaluate in, in any form that `env` takes; by default one like `env`,
            if another can be made.
        eval_max_steps: Where an episode of evaluation is cut.
        evaluators: Functions by name, each called as `function(state, key)` for every seed. A
            number is logged as `evaluation/<name>`, and a dict's entries as `evaluation/<key>`.
        callbacks: Functions of the Run so far. One that returns True stops the training.
        checkpoint_every: The env steps between checkpoints; by default one each minute. One is
            also written when training ends, or is stopped by an error or Ctrl-C.
        progress: Whether to show a progress bar.
    """
    began = time.perf_counter()
    functions = Functions.of(algorithm)
    for name in ("Config", "init"):
        if not callable(getattr(algorithm, name, None)):
            raise TypeError(f"algorithm has no {name!r}, got {algorithm!r}")
    schedule = _counts(
        num_envs=num_envs, warmup=warmup, update_every=update_every, num_updates=num_updates
    )
    given = _counts(
        steps=steps, episodes=episodes, eval_every=eval_every, checkpoint_every=checkpoint_every
    )
    check_size("seeds", seeds)
    check_size("seed", seed, low=0, high=INT32_MAX - seeds + 1)
    check_size("eval_episodes", eval_episodes, low=0)
    check_size("eval_max_steps", eval_max_steps)
    if steps is not None and episodes is not None:
        raise ValueError("give steps or episodes, not both")
    _check_hooks(evaluators or {}, callbacks)
    _check_out(out, checkpoint_every)

    with contextlib.ExitStack() as closing:
        hosts: list[HostEnvs] = []
        loop: Learner
        id: str | None
        if opening.is_hosted(env):
            hosts = _open_hosts(env, seeds, schedule.get("num_envs"), closing)
            loop, id = HostOnline(algorithm, Hosted(hosts[0].spec)), hosts[0].origin[0]
            schedule["num_envs"] = hosts[0].num_envs
        else:
            loop = Online(algorithm, env)
            env, id = loop.env, identify(loop.env)

        preset = tuned(algorithm, id) if config is None and id else None
        if preset:
            config, schedule = preset.config, {**preset.loop, **schedule}
        elif config is None:
            config = algorithm.Config()
        if isinstance(algorithm.Config, type) and not isinstance(config, algorithm.Config):
            raise TypeError(f"config must be an instance of the algorithm's Config, got {config!r}")
        loop = loop.replace(env=as_arrays(loop.env), **schedule)

        total = given.get("episodes") or given.get("steps") or (preset and preset.steps)
        if not total:
            raise TypeError("steps is needed, or episodes, unless tuned settings are used")
        if episodes is None:
            check_turns(turns(loop, total))
        if eval_episodes and eval_env is None:
            eval_env = opening.another(env)
        scorer = None
        if eval_episodes and eval_env is not None:
            arena = open_eval_env(eval_env, loop.env.spec, hosts, closing)
            scorer = Scorer(functions.policy, arena, int(eval_episodes), int(eval_max_steps))
        plan = Plan(
            unit="step" if episodes is None else "episodes",
            total=total,
            eval_every=given.get("eval_every", min(-(-total // _DEFAULT_ITERATIONS), INT32_MAX)),
            scorer=scorer,
            evaluators=evaluators or {},
            callbacks=callbacks,
            checkpoint_every=given.get("checkpoint_every"),
            progress=progress,
        )

        settings = loading.describe(algorithm, config, hosts[0] if hosts else env)
        settings["loop"] = {name: getattr(loop, name) for name in _SCHEDULE}
        settings["seeds"], settings["budget"] = list(range(seed, seed + seeds)), plan.unit
        folder = None if out is None else Folder(out)
        if folder and folder.holds_run():
            loading.check_same(folder, folder.read_settings(), settings, config)

        title, numbers = loading.title(settings), np.array(settings["seeds"], np.int32)
        run = Run(title, settings["seeds"], folder.path if folder else None, plan.unit)
        run.algorithm, run.config, run.env = algorithm, config, env
        apart = episodes is not None
        groups = Groups(algorithm.init, loop, as_arrays(config), numbers, hosts, apart)
        if folder and not folder.holds_run():
            folder.create(settings)
        if preset:
            print(f"Using the tuned settings for {title}.", file=sys.stderr)
        if eval_episodes and scorer is None:
            print("Not evaluating: env cannot safely be copied. Pass eval_env.", file=sys.stderr)
        Driver(run, groups, loop.num_envs, plan, began).drive(folder)
    return run


def _counts(**values: Any) -> dict[str, int]:
    """Checks those of these arguments that were given, and makes them Python's integers."""
    given = {name: value for name, value in values.items() if value is not None}
    for name, value in given.items():
        is_long = name in ("steps", "checkpoint_every")
        check_size(name, value, 0 if name == "warmup" else 1, sys.maxsize if is_long else INT32_MAX)
    return {name: int(value) for name, value in given.items()}


def _open_hosts(
    env: Any, seeds: int, num_envs: int | None, closing: contextlib.ExitStack
) -> list[HostEnvs]:
    """Each seed's envs."""
    hosts = []
    for _ in range(seeds):
        hosts.append(closing.enter_context(opening.open_envs(env, num_envs)))
        opening.check_apart([e for envs in hosts for e in envs.members], f"seeds is {seeds}")
    return hosts


def _check_out(out: Any, checkpoint_every: int | None) -> None:
    if out is None and checkpoint_every is not None:
        raise ValueError("checkpoint_every needs out, the folder to save in")
    if out is not None:
        if not isinstance(out, str | os.PathLike):
            raise TypeError(f"out must be a path, got {out!r}")
        checkpoints.check_place(out)


def _check_hooks(evaluators: Any, callbacks: Any) -> None:
    if not isinstance(evaluators, Mapping) or not all(
        isinstance(name, str) and callable(function) for name, function in evaluators.items()
    ):
        raise TypeError(f"evaluators must map names to functions, got {evaluators!r}")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"callbacks must be a list of functions, got {callbacks!r}")
