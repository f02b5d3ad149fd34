"""`jaxrl.train`: its arguments, their defaults and their checks."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from jaxrl.data import Episodes
from jaxrl.experiment import inheritance
from jaxrl.experiment.launching import launch
from jaxrl.experiment.loading import stored_env
from jaxrl.experiment.rows import Evaluator
from jaxrl.experiment.run import Run
from jaxrl.experiment.scoring import check_target_returns
from jaxrl.experiment.setups import SCHEDULE
from jaxrl.loggers import Logger
from jaxrl.loops.learner import check_functions
from jaxrl.loops.offline import Data
from jaxrl.settings import INT32_MAX, check_choice, check_keywords, check_size, suggesting

_BUDGETS = ("steps", "episodes", "epochs")


@suggesting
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
    sweep: Mapping[str, Any] | None = None,
    state: Any = None,
    prefill: Episodes | None = None,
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
    loggers: Sequence[Logger] = (),
    checkpoint_every: int | None = None,
    keep_best: str | None = None,
    devices: Sequence[Any] | None = None,
    split_batch: bool | None = None,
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
        sweep: Lists of values for some of the config's numbers. Each combination trains on every
            seed, and all in one compiled program.
        state: A trained state to start from, such as `run.state`. Its config is the default.
        prefill: Episodes to put in the replay buffer before the first step.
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
        loggers: Where rows of history also go: see `jaxrl.loggers`.
        checkpoint_every: The steps between checkpoints; by default one each minute. One is
            also written when training ends, or is stopped by an error, Ctrl-C or SIGTERM.
        keep_best: A key of the history, by which each seed's best state is kept as `run.best`.
            Highest is best, or for a loss lowest; "min:" or "max:" before the key says which.
        devices: Those to spread the seeds over; by default all of `jax.devices()`.
        split_batch: Whether a batch is split over the devices that the seeds leave free. By
            default it is, as far as each gets 512 rows.
        progress: Whether to show a progress bar.
    """
    return launch(_checked(locals()), None)


def resume(run: Run, arguments: Mapping[str, Any], changes: Mapping[str, Any]) -> Run:
    """See `Run.resume`. `arguments` are those that the run was trained with."""
    defaults = inspect.unwrap(train).__kwdefaults__
    check_keywords("resume", changes, defaults)
    if "data" in changes and "data" in arguments:
        raise TypeError("resume goes on with the run's own data; for other data, use train(state=)")
    if "data" in run._settings and "data" not in {**arguments, **changes}:
        raise TypeError("data is needed again, as run.resume(data=..., steps=...)")
    if "env" not in {**arguments, **changes}:
        arguments = {**arguments, "env": stored_env(run)}
    if any(name in changes for name in _BUDGETS):
        arguments = {**arguments, **dict.fromkeys(_BUDGETS)}
    return launch(_checked({**defaults, **arguments, **changes}), run)


def _checked(arguments: Mapping[str, Any]) -> SimpleNamespace:
    """`train`'s arguments, after all the checks that need no env and no data."""
    call = SimpleNamespace(**arguments)
    if call.env is None and call.data is None:
        raise TypeError("env is needed, or data")
    check_functions(call.algorithm, "online" if call.data is None else "offline")
    for name in ("Config", "init"):
        if not callable(getattr(call.algorithm, name, None)):
            raise TypeError(f"algorithm has no {name!r}, got {call.algorithm!r}")
    _check_counts(call)
    _check_hooks(call.evaluators or {}, call.callbacks, call.loggers)
    _check_out(call.out, call.checkpoint_every)
    check_choice("split_batch", call.split_batch, (None, True, False))
    if not isinstance(call.keep_best, str | None):
        raise TypeError(f"keep_best must be a key of the history, got {call.keep_best!r}")
    if call.state is not None:
        inheritance.check(call.state)
    call.sweep = {} if call.sweep is None else call.sweep
    call.target_returns = check_target_returns(call.algorithm.policy, call.target_returns)

    for name in ("stream", "epochs", "held_out") if call.data is None else ():
        if getattr(call, name) is not None:
            raise ValueError(f"{name} needs data")
    for name in (*SCHEDULE, "episodes", "eval_env", "prefill") if call.data is not None else ():
        if getattr(call, name) is not None:
            raise ValueError(
                f"{name} is for training in an env; with data, `steps` counts updates, and `env` "
                "is the one to evaluate in"
            )
    return call


def _check_counts(call: SimpleNamespace) -> None:
    """It also makes them Python's integers."""
    optional = (*SCHEDULE, *_BUDGETS, "eval_every", "checkpoint_every")
    given = [name for name in optional if getattr(call, name) is not None]
    for name in (*given, "seeds", "seed", "eval_episodes", "eval_max_steps"):
        low = 0 if name in ("warmup", "seed", "eval_episodes") else 1
        high = sys.maxsize if name in ("steps", "checkpoint_every") else INT32_MAX
        check_size(name, getattr(call, name), low, high - (call.seeds - 1 if name == "seed" else 0))
        setattr(call, name, int(getattr(call, name)))
    if len(budgets := [name for name in _BUDGETS if name in given]) > 1:
        raise ValueError(f"give {budgets[0]} or {budgets[1]}, not both")


def _check_out(out: Any, checkpoint_every: int | None) -> None:
    if out is None and checkpoint_every is not None:
        raise ValueError("checkpoint_every needs out, the folder to save in")
    if not isinstance(out, str | os.PathLike | None):
        raise TypeError(f"out must be a path, got {out!r}")


def _check_hooks(evaluators: Any, callbacks: Any, loggers: Any) -> None:
    if not isinstance(evaluators, Mapping) or not all(
        isinstance(name, str) and callable(function) for name, function in evaluators.items()
    ):
        raise TypeError(f"evaluators must map names to functions, got {evaluators!r}")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"callbacks must be a list of functions, got {callbacks!r}")
    if not isinstance(loggers, Sequence) or isinstance(loggers, str):
        raise TypeError(f"loggers must be a list, got {loggers!r}")
