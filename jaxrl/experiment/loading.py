"""Opening a saved run."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl import algorithms, envs
from jaxrl._helpers.compiling import make_room
from jaxrl.data import stored_spaces
from jaxrl.envs.host import opening
from jaxrl.envs.registry import resolve
from jaxrl.experiment.engine import launching
from jaxrl.experiment.engine.arguments import SCHEDULE, Arguments
from jaxrl.experiment.history.history import History
from jaxrl.experiment.run import Result, Run
from jaxrl.experiment.storage import descriptions, progress
from jaxrl.experiment.storage.folder import Folder
from jaxrl.experiment.training import train
from jaxrl.settings import as_arrays


def load(
    path: str | os.PathLike[str], *, algorithm: Any = None, config: Any = None, env: Any = None
) -> Run:
    """Opens a run that `train` saved. Nothing is unpickled, and no code comes from the files.

    Built-in algorithms and envs, and settings that are numbers or names, are rebuilt, and a
    gymnasium env is not needed, nor is data. What else you supplied has to be passed again. Without
    it the history and plots still work, and `run.state` and `run.policy()` raise an error that
    names it.

    Args:
        path: The `out` folder of the run.
        algorithm: The algorithm, if it was your own.
        config: The config, if it held a network, loss or optimiser of your choice.
        env: The env, if it was a functional env of your own.

    Raises:
        ValueError: If something passed differs from what the run was trained with.
    """
    make_room()
    folder = Folder(path)
    stored = folder.read_settings()
    history = History.of(stored, folder.read_history())
    if env is not None and opening.is_hosted(env):
        with opening.open_envs(env) as opened:
            given = descriptions.describe(algorithm, config, opened)
    else:
        env = None if env is None else resolve(env)
        given = descriptions.describe(algorithm, config, env)
    descriptions.check_same(f"{folder.path} holds a run", stored, given, config)

    steps, _ = folder.latest_checkpoint() or (0, None)
    found = {"algorithm": algorithm, "config": config, "env": env}
    found["steps"] = steps // len(history.members)
    try:
        _rebuild(found, folder, history)
    except (ValueError, TypeError) as problem:
        found["problem"] = problem
    result = Result(history=history, out=folder.path, is_saved=True, **found)
    earlier = launching.Earlier(_arguments(result, folder), stored, result.steps, None)
    return Run(dataclasses.replace(result, resume=functools.partial(launching.resume, earlier)))


def _rebuild(found: dict[str, Any], folder: Folder, history: History) -> None:
    """Fills in the fields of a Result, as far as it gets."""
    stored, count = history.settings, len(history.members)
    env = stored.get("env", {})
    spaces = stored.get("data", env).get("spaces")
    for part, given in (("algorithm", found["algorithm"]), ("env", spaces or found["env"])):
        if given is None and not stored[part]["built_in"]:
            raise ValueError(
                f"the {part} {stored[part]['name']} is not built in, so it cannot be rebuilt from "
                f"a file; pass it again, as jaxrl.load(path, {part}=...)"
            )
    if found["algorithm"] is None:
        name = stored["algorithm"]["name"]
        if name not in algorithms.BUILT_IN:
            raise ValueError(f"this version of jaxrl has no algorithm {name!r}")
        found["algorithm"] = algorithms.BUILT_IN[name]
    if found["env"] is None and env and env["built_in"]:
        found["env"] = envs.make(env["name"], "jax", **env["settings"])
    if found["config"] is None:
        found["config"] = descriptions.rebuild_config(found["algorithm"].Config, stored["config"])

    spec = stored_spaces.rebuild(spaces) if spaces else found["env"].spec
    config = as_arrays(found["config"])
    init = jax.vmap(lambda seed: found["algorithm"].init(jax.random.key(seed), spec, config))
    template = jax.eval_shape(init, np.zeros(count, np.int32))
    if (saved := progress.read(folder, template, None, config)) is None:
        raise ValueError(f"{folder.path} has no checkpoint yet")
    best = progress.best_before_diverging(folder, template, config) or saved.best
    found.update(state=jax.device_put(saved.state), best=best, steps=saved.steps // count)


def _arguments(result: Result, folder: Folder) -> Arguments:
    """The arguments of `train` that a run's folder tells, and for the rest its defaults."""
    members = result.history.members
    told: Mapping[str, Any] = {
        **{name: result.history.settings["loop"].get(name) for name in SCHEDULE},
        **folder.read_options(),
        "algorithm": result.algorithm,
        "config": result.config,
        "env": result.env,
        "seed": members.seeds[0],
        "seeds": len(members.seeds),
        "sweep": members.sweep,
        "out": result.out,
    }
    return Arguments(**inspect.unwrap(train).__kwdefaults__ | told)
