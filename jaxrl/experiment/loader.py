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
from jaxrl._helpers.builds import make_room
from jaxrl.envs.host import env_sources
from jaxrl.envs.registry import resolve
from jaxrl.experiment.engine import launcher, programs, resolution
from jaxrl.experiment.engine.arguments import SCHEDULE, Arguments
from jaxrl.experiment.engine.continuity import Earlier
from jaxrl.experiment.history.history import History
from jaxrl.experiment.run import Result, Run
from jaxrl.experiment.storage import descriptions, identity, progress
from jaxrl.experiment.storage.folder import Folder
from jaxrl.experiment.training import train
from jaxrl.settings import as_arrays

# The fields of built-in algorithms' configs that their policies do not read.
_CRITICS = {"critic", "value", "baseline"}
_ONLY_FOR_TRAINING = {"optimizer", "loss", "overrides", "goal_reward", "goal_terminated", *_CRITICS}


def load(
    path: str | os.PathLike[str], *, algorithm: Any = None, config: Any = None, env: Any = None
) -> Run:
    """Opens a run that `train` saved. Nothing is unpickled, and no code comes from the files.

    Built-in algorithms and envs, and settings that are numbers or names, are rebuilt. The history
    and plots need nothing more. `run.policy()` needs your own algorithm again, and a config with
    any network that acts. `run.state` and `run.resume` need any config that held a function or
    a network. Each raises an error that names what it lacks.

    Args:
        path: The `out` folder of the run.
        algorithm: The algorithm, if it was your own.
        config: The config, if it held a network, loss or optimiser of your choice.
        env: The env, to resume in one that is neither built in nor registered with gymnasium.

    Raises:
        ValueError: If something passed differs from what the run was trained with.
    """
    if programs.are_in(path):
        return programs.load(path, load, algorithm=algorithm, config=config, env=env)
    make_room()
    folder = Folder(path, algorithm)
    stored = folder.read_settings()
    history = History.of(stored, folder.read_history())
    name, is_built_in = stored["algorithm"]["name"], stored["algorithm"]["built_in"]
    owner = algorithm or (algorithms.BUILT_IN.get(name) if is_built_in else None)
    if config is not None and owner is not None:
        config = resolution.config_as_stored(owner, config, stored)
    if env is not None and env_sources.is_hosted(env):
        with env_sources.open_envs(env, like=descriptions.spec_in(stored)) as opened:
            given = descriptions.describe(algorithm, config, opened)
            wrappers = identity.of_wrappers(opened.members[0])
        for line in identity.differences(stored.get("code", {}).get("env", {}), wrappers):
            raise ValueError(f"{folder.path} holds a run in another env: {line}")
    else:
        env = None if env is None else resolve(env)
        given = descriptions.describe(algorithm, config, env)
    lacking = _lacking(config, stored) if is_built_in else {}
    compared = stored | {"config": stored["config"] | lacking}
    descriptions.check_same(f"{folder.path} holds a run", compared, given, config)

    steps, _ = folder.latest_checkpoint() or (0, None)
    found = {"algorithm": algorithm, "config": config, "env": env}
    found["learned_from"], found["reading"] = folder.read_fingerprint(), folder.read_reading()
    found["steps"] = steps // len(history.members)
    try:
        _rebuild(found, folder, history)
    except (ValueError, TypeError) as problem:
        found["problem"] = problem
    result = Result(history=history, out=folder.path, **found)
    earlier = Earlier(_arguments(result, folder), stored, result.steps, None)
    return Run(dataclasses.replace(result, resume=functools.partial(launcher.resume, earlier)))


def _rebuild(found: dict[str, Any], folder: Folder, history: History) -> None:
    """Fills in the fields of a Result, as far as it gets."""
    stored, count = history.settings, len(history.members)
    env, spec = stored.get("env", {}), descriptions.spec_in(stored)
    for part, given in (("algorithm", found["algorithm"]), ("env", spec or found["env"])):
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

    config, left_out = _config(found, stored)
    config, spec = as_arrays(config), spec or found["env"].spec
    init = jax.vmap(lambda seed: found["algorithm"].init(jax.random.key(seed), spec, config))
    restore = functools.partial(
        folder.restore,
        template=jax.eval_shape(init, np.zeros(count, np.int32)),
        config=config,
        is_skipped=functools.partial(_depends_on, left_out),
    )
    if (saved := progress.read(folder, count, restore, None)) is None:
        raise ValueError(f"{folder.path} has no checkpoint yet")
    best = progress.best_before_diverging(folder, restore) or saved.best
    found.update(state=jax.device_put(saved.state), best=best, steps=saved.steps // count)
    found["kept"] = saved.kept


def _lacking(config: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """A config's fields that no policy reads, where it has the default and the run had not."""
    if config is None:
        return {}
    own, fields = descriptions.describe_fields(config), stored["config"]
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    names = (name for name in _ONLY_FOR_TRAINING if isinstance(fields.get(name), dict))
    is_left = {name: getattr(config, name, ...) == defaults.get(name) for name in names}
    return {name: own[name] for name in is_left if is_left[name] and own[name] != fields[name]}


def _config(found: dict[str, Any], stored: Mapping[str, Any]) -> tuple[Any, set[str]]:
    """A config that acts as the run's did, and the fields that are left at their defaults."""
    kind, fields = found["algorithm"].Config, stored["config"]
    if stored["algorithm"]["built_in"] and (lacking := _lacking(found["config"], stored)):
        found["problem"] = descriptions.not_rebuilt(min(lacking), fields[min(lacking)])
        return found.pop("config"), set(lacking)
    try:
        found["config"] = found["config"] or descriptions.rebuild_config(kind, fields)
        return found["config"], set()
    except ValueError as problem:
        if not stored["algorithm"]["built_in"]:
            raise
        found["problem"] = problem
    left_out = {name for name in _ONLY_FOR_TRAINING if isinstance(fields.get(name), dict)}
    kept = {name: value for name, value in fields.items() if name not in left_out}
    return descriptions.rebuild_config(kind, kept), left_out


def _depends_on(left_out: set[str], name: str) -> bool:
    """Whether the shape of a state's array may depend on one of these fields. No policy's does."""
    if left_out & _CRITICS and name.startswith(("params.", "target_params.")):
        return not name.startswith(("params.actor", "params.log_std"))
    return bool(left_out) and name.startswith("optimizer_state")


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
        "schedules": descriptions.plain_schedules(result.history.settings),
        **descriptions.plain_settings(result.history.settings.get("opponents", {})),
        "out": result.out,
    }
    return Arguments(**inspect.unwrap(train).__kwdefaults__ | told)
