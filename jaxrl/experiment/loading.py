"""Opening a saved run."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl import algorithms, envs
from jaxrl.data import stored_spaces
from jaxrl.envs import opening
from jaxrl.envs.registry import resolve
from jaxrl.experiment import checkpoints, descriptions
from jaxrl.experiment.folder import Folder
from jaxrl.experiment.run import Run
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
    folder = Folder(path)
    stored = folder.read_settings()
    run = Run(stored, folder.path)
    run.history = folder.read_history()
    run.algorithm, run.config = algorithm, config
    if env is not None and opening.is_hosted(env):
        with opening.open_envs(env) as opened:
            run.env, given = env, describe(algorithm, config, opened)
    else:
        run.env = None if env is None else resolve(env)
        given = describe(algorithm, config, run.env)
    check_same(folder, stored, given, config)
    try:
        _rebuild(run, folder, stored)
    except (ValueError, TypeError) as problem:
        run._problem = problem
    return run


def describe(algorithm: Any, config: Any, env: Any) -> dict[str, Any]:
    """The stored form of those of these settings that are given."""
    if config is not None and (isinstance(config, type) or not dataclasses.is_dataclass(config)):
        raise TypeError(f"config must be an instance of a dataclass, got {config!r}")
    parts = [
        ("algorithm", algorithm, descriptions.describe_algorithm),
        ("env", env, descriptions.describe_env),
        ("config", config, descriptions.describe_fields),
    ]
    return {name: describer(value) for name, value, describer in parts if value is not None}


def check_same(
    folder: Folder, stored: Mapping[str, Any], given: Mapping[str, Any], config: Any
) -> None:
    """Refuses settings that differ from a saved run's, and lists the differences."""
    if "seeds" in given and ("data" in stored) != ("data" in given):
        how = "from data" if "data" in stored else "in an env"
        raise ValueError(f"{folder.path} holds a run that learned {how}")
    if "data" in stored:  # Its env is for evaluation alone.
        given = {name: value for name, value in given.items() if name != "env"}
    was = {name: stored[name] for name in given}
    if config is not None:
        was["config"] = descriptions.with_new_defaults(was["config"], type(config))
    if lines := list(descriptions.differences(was, given)):
        raise ValueError("\n  ".join([f"{folder.path} holds a run with other settings:", *lines]))


def _rebuild(run: Run, folder: Folder, stored: Mapping[str, Any]) -> None:
    latest = folder.latest_checkpoint()
    run.steps = latest[0] // len(run.seeds) if latest else 0
    spaces, env = stored.get("data", stored.get("env")).get("spaces"), stored.get("env")

    for part, given in (("algorithm", run.algorithm), ("env", spaces or run.env)):
        if given is None and not stored[part]["built_in"]:
            raise ValueError(
                f"the {part} {stored[part]['name']} is not built in, so it cannot be rebuilt from "
                f"a file; pass it again, as jaxrl.load(path, {part}=...)"
            )
    if run.algorithm is None:
        name = stored["algorithm"]["name"]
        if name not in algorithms.BUILT_IN:
            raise ValueError(f"this version of jaxrl has no algorithm {name!r}")
        run.algorithm = algorithms.BUILT_IN[name]
    if run.env is None and env and env["built_in"]:
        run.env = envs.make(env["name"], "jax", **env["settings"])
    if run.config is None:
        run.config = descriptions.rebuild_config(run.algorithm.Config, stored["config"])

    if latest is None:
        raise ValueError(f"{folder.path} has no checkpoint yet")
    config, spec = as_arrays(run.config), stored_spaces.rebuild(spaces) if spaces else run.env.spec
    init = jax.vmap(lambda s: run.algorithm.init(jax.random.key(s), spec, config))
    template = jax.eval_shape(init, np.zeros(len(run.seeds), np.int32))
    run._state = checkpoints.restore(latest[1], "state", template, config)
