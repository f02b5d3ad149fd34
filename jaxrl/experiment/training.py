"""`jaxrl.train`: its arguments, their defaults and their checks."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl.algorithms import tuned
from jaxrl.envs.registry import identify
from jaxrl.experiment import loading
from jaxrl.experiment.driver import Driver, Plan
from jaxrl.experiment.folder import Folder
from jaxrl.experiment.rows import Evaluator
from jaxrl.experiment.run import Run
from jaxrl.loops.online import Online, check_turns, turns
from jaxrl.settings import INT32_MAX, check_size
from jaxrl.types import Env

_DEFAULT_ITERATIONS = 20


def train(
    algorithm: Any,
    *,
    env: Env | str,
    config: Any = None,
    steps: int | None = None,
    seed: int = 0,
    seeds: int = 1,
    out: str | os.PathLike[str] | None = None,
    num_envs: int | None = None,
    warmup: int | None = None,
    update_every: int | None = None,
    num_updates: int | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    evaluators: Mapping[str, Evaluator] | None = None,
    callbacks: Sequence[Callable[[Run], Any]] = (),
    checkpoint_every: int | None = None,
    progress: bool = True,
) -> Run:
    """Trains an algorithm in an env, with evaluation, history and checkpoints.

    Args:
        algorithm: A module such as `jaxrl.algorithms.dqn`, or your own.
        env: A functional env, or the id of a built-in one.
        config: The algorithm's settings. Without it, the tuned settings for this env supply the
            config, `steps` and the loop's settings; failing that, `algorithm.Config()` is used.
        steps: The total of env steps per seed, summed over envs. With the same `out`, the same
            call resumes and a larger total continues.
        seed: The first seed.
        seeds: How many seeds train at once: `seed`, `seed + 1`, and so on.
        out: The folder for the settings, history and checkpoint. Without it nothing is written.
        num_envs: See `jaxrl.loops.Online`.
        warmup: See `jaxrl.loops.Online`.
        update_every: See `jaxrl.loops.Online`.
        num_updates: See `jaxrl.loops.Online`.
        eval_every: The env steps of an iteration, after which come evaluation, a row of history
            per seed, and the callbacks. By default a twentieth of `steps`.
        eval_episodes: The episodes of each evaluation, without exploration; 0 for none.
        evaluators: Functions by name, each called as `function(state, key)` for every seed. A
            number is logged as `evaluation/<name>`, and a dict's entries as `evaluation/<key>`.
        callbacks: Functions of the Run so far. One that returns True stops the training.
        checkpoint_every: The env steps between checkpoints; by default one each minute. One is
            also written when training ends, or is stopped by an error or Ctrl-C.
        progress: Whether to show a progress bar.
    """
    loop = Online(algorithm, env)
    for name in ("Config", "init"):
        if not callable(getattr(algorithm, name, None)):
            raise TypeError(f"algorithm has no {name!r}, got {algorithm!r}")

    id = identify(loop.env)
    preset = tuned(algorithm, id) if config is None and id else None
    if preset:
        config, steps = preset.config, preset.steps if steps is None else steps
        loop = loop.replace(**preset.loop)
    elif config is None:
        config = algorithm.Config()
    if isinstance(algorithm.Config, type) and not isinstance(config, algorithm.Config):
        raise TypeError(f"config must be an instance of the algorithm's Config, got {config!r}")
    chosen = {
        "num_envs": num_envs,
        "warmup": warmup,
        "update_every": update_every,
        "num_updates": num_updates,
    }
    loop = loop.replace(**{name: value for name, value in chosen.items() if value is not None})

    if steps is None:
        raise TypeError("steps is needed, unless tuned settings are used")
    check_size("steps", steps, high=sys.maxsize)
    check_turns(turns(loop, steps))
    check_size("seeds", seeds)
    check_size("seed", seed, low=0, high=INT32_MAX - seeds + 1)
    if eval_every is None:
        eval_every = min(-(-steps // _DEFAULT_ITERATIONS), INT32_MAX)
    plan = Plan(
        steps, eval_every, eval_episodes, evaluators or {}, callbacks, checkpoint_every, progress
    )
    _check(plan, out)

    settings = loading.describe(algorithm, config, loop.env)
    settings["loop"] = {name: int(getattr(loop, name)) for name in chosen}
    settings["seeds"] = list(range(seed, seed + seeds))
    folder = None if out is None else Folder(out)
    if folder and folder.holds_run():
        loading.check_same(folder, folder.read_settings(), settings, config)

    run = Run(loading.title(settings), settings["seeds"], folder.path if folder else None)
    run.algorithm, run.config, run.env = algorithm, config, loop.env
    driver = Driver(run, loop, plan)
    if folder and not folder.holds_run():
        folder.create(settings)
    if preset:
        print(f"Using the tuned settings for {loading.title(settings)}.", file=sys.stderr)
    driver.drive(folder)
    return run


def _check(plan: Plan, out: Any) -> None:
    check_size("eval_every", plan.eval_every)
    check_size("eval_episodes", plan.eval_episodes, low=0)
    if out is not None and not isinstance(out, str | os.PathLike):
        raise TypeError(f"out must be a path, got {out!r}")
    if out is not None and "[" in os.path.realpath(os.path.expanduser(out)):
        # Orbax reads it as a glob pattern, and then writes a checkpoint that cannot be opened.
        raise ValueError(f"out must have no '[' anywhere in its full path, got {out}")
    if plan.checkpoint_every is not None:
        check_size("checkpoint_every", plan.checkpoint_every, high=sys.maxsize)
        if out is None:
            raise ValueError("checkpoint_every needs out, the folder to save in")
    if not isinstance(plan.evaluators, Mapping) or not all(
        isinstance(name, str) and callable(function) for name, function in plan.evaluators.items()
    ):
        raise TypeError(f"evaluators must map names to functions, got {plan.evaluators!r}")
    if not isinstance(plan.callbacks, Sequence) or not all(map(callable, plan.callbacks)):
        raise TypeError(f"callbacks must be a list of functions, got {plan.callbacks!r}")
