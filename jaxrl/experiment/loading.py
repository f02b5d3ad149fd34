"""Opening a saved run."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl import algorithms, envs
from jaxrl.data import stored_spaces
from jaxrl.envs import opening
from jaxrl.envs.registry import resolve
from jaxrl.experiment import descriptions, progress
from jaxrl.experiment.folder import Folder
from jaxrl.experiment.run import Run
from jaxrl.experiment.setups import SCHEDULE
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
    history = folder.read_history()
    run.history = history[: len(history) - len(history) % len(run.members)]
    run.algorithm, run.config = algorithm, config
    if env is not None and opening.is_hosted(env):
        with opening.open_envs(env) as opened:
            run.env, given = env, describe(algorithm, config, opened)
    else:
        run.env = None if env is None else resolve(env)
        given = describe(algorithm, config, run.env)
    check_same(f"{folder.path} holds a run", stored, given, config)
    try:
        _rebuild(run, folder, stored)
    except (ValueError, TypeError) as problem:
        run._problem = problem
    run._arguments = _arguments(run, stored) | folder.read_options()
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


def check_same(what: str, stored: Mapping[str, Any], given: Mapping[str, Any], config: Any) -> None:
    """Refuses settings that differ from a run's, and lists the differences after `what`."""
    if "seeds" in given and ("data" in stored) != ("data" in given):
        how = "from data" if "data" in stored else "in an env"
        raise ValueError(f"{what} that learned {how}")
    if "data" in stored:  # Its env is for evaluation alone.
        given = {name: value for name, value in given.items() if name != "env"}
    was: dict[str, Any] = {name: stored.get(name) for name in given}
    if config is not None:
        was["config"] = descriptions.with_new_defaults(was["config"], type(config))
    lines = list(descriptions.differences(was, given))
    if not lines and list(was.get("sweep", ())) != list(given.get("sweep", ())):
        lines = [f"sweep had the order {list(was['sweep'])}, and now has {list(given['sweep'])}"]
    if lines:
        raise ValueError("\n  ".join([f"{what} with other settings:", *lines]))


def _rebuild(run: Run, folder: Folder, stored: Mapping[str, Any]) -> None:
    latest = folder.latest_checkpoint()
    run.steps = latest[0] // len(run.members) if latest else 0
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

    config, spec = as_arrays(run.config), stored_spaces.rebuild(spaces) if spaces else run.env.spec
    init = jax.vmap(lambda s: run.algorithm.init(jax.random.key(s), spec, config))
    template = jax.eval_shape(init, np.zeros(len(run.members), np.int32))
    if (saved := progress.read(folder, template, None, config)) is None:
        raise ValueError(f"{folder.path} has no checkpoint yet")
    run._state, run._best = jax.device_put(saved.state), saved.best
    run.steps = saved.steps // len(run.members)


def stored_env(run: Run) -> Any:
    """A loaded run's env: the one that was passed or rebuilt, or else a registered id, if any."""
    import gymnasium

    if run.env is not None or "spaces" not in (stored := run._settings.get("env", {})):
        return run.env
    # Only a known id, since gymnasium imports the module that an id may name.
    name = stored["name"]
    if name not in gymnasium.registry:
        return None
    return functools.partial(gymnasium.make, name)


def _arguments(run: Run, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `train` that a run's folder tells."""
    return {
        **{name: stored["loop"].get(name) for name in SCHEDULE},
        "algorithm": run.algorithm,
        "config": run.config,
        "seed": run.seeds[0],
        "seeds": len(run.seeds),
        "sweep": run.sweep,
        "out": run.out,
    }
