"""`jaxrl.train`: its arguments, their defaults and their checks."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.data import Episodes
from jaxrl.experiment import checkpoints, loading, setups
from jaxrl.experiment.driver import Driver, Plan
from jaxrl.experiment.folder import Folder
from jaxrl.experiment.rows import Evaluator
from jaxrl.experiment.run import Run
from jaxrl.experiment.scoring import Scorer, check_target_returns
from jaxrl.loops.learner import check_functions, check_turns
from jaxrl.loops.offline import Data
from jaxrl.settings import INT32_MAX, check_size

_DEFAULT_ITERATIONS = 20


def train(
    algorithm: Any,
    *,
    env: Any = None,
    data: Data | None = None,
    config: Any = None,
    steps: int | None = None,
    episodes: int | None = None,
    epochs: int | None = None,
    seed: int = 0,
    seeds: int = 1,
    out: str | os.PathLike[str] | None = None,
    num_envs: int | None = None,
    warmup: int | None = None,
    update_every: int | None = None,
    num_updates: int | None = None,
    stream: bool | None = None,
    held_out: Episodes | float | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    eval_env: Any = None,
    eval_max_steps: int = 100_000,
    target_returns: Sequence[float] = (),
    evaluators: Mapping[str, Evaluator] | None = None,
    callbacks: Sequence[Callable[[Run], Any]] = (),
    checkpoint_every: int | None = None,
    progress: bool = True,
) -> Run:
    """Trains an algorithm in an env or on data, with evaluation, history and checkpoints.

    Args:
        algorithm: A module such as `jaxrl.algorithms.dqn`, or your own.
        env: A functional env; a gymnasium env, vector env or factory; or an id. With `data` it is
            optional: it gives the data its spaces, and is used for evaluation alone.
        data: Episodes to learn from, or a dict of them.
        config: The algorithm's settings. Without it, the tuned settings for this env supply the
            config, `steps` and the loop's settings; failing that, `algorithm.Config()` is used.
        steps: The total per seed of env steps, summed over envs; or with `data`, of updates. With
            the same `out`, the same call resumes and a larger total continues.
        episodes: A total of episodes per seed, in place of `steps`. Each episode then gets a row
            of history, and `eval_every` and `checkpoint_every` count episodes.
        epochs: With `data`, a total of passes over it, in place of `steps`. `eval_every`, which is
            then 1 by default, and `checkpoint_every` count epochs.
        seed: The first seed.
        seeds: How many seeds train at once: `seed`, `seed + 1`, and so on.
        out: The folder for the settings, history and checkpoint. Without it nothing is written.
        num_envs: See `jaxrl.loops.Online`. A vector env has its own.
        warmup: See `jaxrl.loops.Online`.
        update_every: See `jaxrl.loops.Online`.
        num_updates: See `jaxrl.loops.Online`.
        stream: See `jaxrl.loops.Offline`.
        held_out: Episodes to score after each iteration, or the share of `data` to set aside for
            that. They give a loss, and off-policy estimates if the algorithm has `forecast`.
        eval_every: The steps of an iteration, after which come evaluation, a row of history
            per seed, and the callbacks. By default a twentieth of `steps`.
        eval_episodes: The episodes of each evaluation, without exploration; 0 for none.
        eval_env: The env to evaluate in, in any form that `env` takes; by default one like `env`,
            if another can be made.
        eval_max_steps: Where an episode of evaluation is cut.
        target_returns: For a policy that takes a `target_return`, those to evaluate. Each gives
            `evaluation/target_<R>_return_mean` and the like.
        evaluators: Functions by name, each called as `function(state, key)` for every seed. A
            number is logged as `evaluation/<name>`, and a dict's entries as `evaluation/<key>`.
        callbacks: Functions of the Run so far. One that returns True stops the training.
        checkpoint_every: The steps between checkpoints; by default one each minute. One is
            also written when training ends, or is stopped by an error or Ctrl-C.
        progress: Whether to show a progress bar.
    """
    began = time.perf_counter()
    if env is None and data is None:
        raise TypeError("env is needed, or data")
    check_functions(algorithm, "online" if data is None else "offline")
    for name in ("Config", "init"):
        if not callable(getattr(algorithm, name, None)):
            raise TypeError(f"algorithm has no {name!r}, got {algorithm!r}")
    schedule = _counts(
        num_envs=num_envs, warmup=warmup, update_every=update_every, num_updates=num_updates
    )
    given = _counts(
        steps=steps,
        episodes=episodes,
        epochs=epochs,
        eval_every=eval_every,
        checkpoint_every=checkpoint_every,
    )
    check_size("seeds", seeds)
    check_size("seed", seed, low=0, high=INT32_MAX - seeds + 1)
    check_size("eval_episodes", eval_episodes, low=0)
    check_size("eval_max_steps", eval_max_steps)
    if len(budgets := [name for name in ("steps", "episodes", "epochs") if name in given]) > 1:
        raise ValueError(f"give {budgets[0]} or {budgets[1]}, not both")
    _check_hooks(evaluators or {}, callbacks)
    _check_out(out, checkpoint_every)
    targets = check_target_returns(algorithm.policy, target_returns)
    for name, option in {"stream": stream, "epochs": epochs, "held_out": held_out}.items():
        if data is None and option is not None:
            raise ValueError(f"{name} needs data")
    online_only = {**schedule, "episodes": episodes, "eval_env": eval_env}
    for name, value in online_only.items() if data is not None else ():
        if value is not None:
            raise ValueError(
                f"{name} is for training in an env; with data, `steps` counts updates, and `env` "
                "is the one to evaluate in"
            )

    with contextlib.ExitStack() as closing:
        if data is None:
            setup = setups.online(
                algorithm,
                config,
                env,
                eval_env,
                closing,
                eval_episodes=eval_episodes,
                seeds=seeds,
                schedule=schedule,
                apart=episodes is not None,
            )
        else:
            setup = setups.offline(
                algorithm,
                config,
                data,
                env,
                closing,
                eval_episodes=eval_episodes,
                stream=stream,
                held_out=held_out,
                saved=out is not None,
            )
        if epochs is not None:
            given = _in_updates({"eval_every": 1, **given}, setup.epoch)
        total = given.get("episodes") or given.get("steps") or setup.tuned_steps
        if not total:
            others = (
                ", or episodes, unless tuned settings are used" if data is None else ", or epochs"
            )
            raise TypeError(f"steps is needed{others}")
        if episodes is None:
            check_turns(-(-total // setup.num_envs))
        scorer = None
        if setup.arena is not None:
            limits = int(eval_episodes), int(eval_max_steps)
            scorer = Scorer(algorithm.policy, setup.arena, *limits, targets)
        elif targets:
            raise ValueError(
                "target_returns needs an env to evaluate in, and eval_episodes above 0"
            )
        plan = Plan(
            unit="step" if episodes is None else "episodes",
            total=total,
            eval_every=given.get("eval_every", min(-(-total // _DEFAULT_ITERATIONS), INT32_MAX)),
            scorer=scorer,
            evaluators=evaluators or {},
            callbacks=callbacks,
            checkpoint_every=given.get("checkpoint_every"),
            progress=progress,
            held_out=setup.held_out,
            batch_size=setup.batch_size,
            epoch=None if epochs is None else setup.epoch,
        )

        settings = loading.describe(algorithm, setup.config, None) | setup.described
        settings["seeds"], settings["budget"] = list(range(seed, seed + seeds)), plan.unit
        folder = None if out is None else Folder(out)
        if folder and folder.holds_run():
            loading.check_same(folder, folder.read_settings(), settings, setup.config)

        run = Run(settings, folder.path if folder else None)
        run.algorithm, run.config, run.env = algorithm, setup.config, setup.env
        groups = setup.groups(np.array(settings["seeds"], np.int32))
        if folder and not folder.holds_run():
            folder.create(settings)
        if setup.tuned_steps:
            print(f"Using the tuned settings for {run._title}.", file=sys.stderr)
        if eval_episodes and scorer is None and data is None:
            print("Not evaluating: env cannot safely be copied. Pass eval_env.", file=sys.stderr)
        Driver(run, groups, setup.num_envs, plan, began).drive(folder)
    return run


def _counts(**values: Any) -> dict[str, int]:
    """Checks those of these arguments that were given, and makes them Python's integers."""
    given = {name: value for name, value in values.items() if value is not None}
    for name, value in given.items():
        is_long = name in ("steps", "checkpoint_every")
        check_size(name, value, 0 if name == "warmup" else 1, sys.maxsize if is_long else INT32_MAX)
    return {name: int(value) for name, value in given.items()}


def _in_updates(given: Mapping[str, int], epoch: int | None) -> dict[str, int]:
    """Counts of epochs, as counts of updates."""
    if epoch is None:
        raise ValueError("epochs needs a sampler with a `size` and a `batch_size`; give steps")
    return {name.replace("epochs", "steps"): count * epoch for name, count in given.items()}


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
