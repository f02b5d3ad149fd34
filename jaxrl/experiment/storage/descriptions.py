"""Settings as JSON, so that a run can be compared and rebuilt with nothing pickled.

Numbers, strings and sequences of them are stored as they are. Anything else, such as a function
or a network, is stored as `{"described": text}`: enough to notice that another was passed, and not
enough to rebuild it. The text names no module, so it survives a move or a library's upgrade.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import json
import math
import pathlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen as nn

from jaxrl import algorithms, envs
from jaxrl._helpers.checks import is_key
from jaxrl.data import Episodes, OnDisk, stored_spaces
from jaxrl.data.steps import UNTRIED
from jaxrl.envs.brax_adapter import Brax
from jaxrl.envs.gymnax_adapter import Gymnax
from jaxrl.envs.host import atari
from jaxrl.envs.host.live import HostEnvs
from jaxrl.envs.jaxmarl_adapter import JaxMarl
from jaxrl.envs.jumanji_adapter import Jumanji
from jaxrl.envs.playground_adapter import Playground
from jaxrl.envs.registry import identify
from jaxrl.envs.reset_pool import ResetPool
from jaxrl.settings import complete, is_static
from jaxrl.types import Spec

_MAX_DEPTH = 6  # Closures and attributes can lead in circles.
# The entries of a run's settings that are no settings themselves.
BOOKKEEPING = ("given", "id", "code")


def describe(algorithm: Any, config: Any, env: Any) -> dict[str, Any]:
    """The stored form of those of these settings that are given."""
    if config is not None and (isinstance(config, type) or not dataclasses.is_dataclass(config)):
        raise TypeError(f"config must be an instance of a dataclass, got {config!r}")
    parts = [
        ("algorithm", algorithm, describe_algorithm),
        ("env", env, describe_env),
        ("config", config, describe_fields),
    ]
    return {name: describer(value) for name, value, describer in parts if value is not None}


def describe_algorithm(algorithm: Any) -> dict[str, Any]:
    """An algorithm's name, and whether it is one of ours."""
    name = getattr(algorithm, "__name__", type(algorithm).__name__).rpartition(".")[2]
    if name == "__main__":
        name = pathlib.Path(getattr(algorithm, "__file__", name)).stem
    return {"name": name, "built_in": algorithms.BUILT_IN.get(name) is algorithm}


def describe_assigned(algorithm: Any) -> dict[str, Any]:
    """What a user has put into a built-in algorithm's module."""
    assigned = algorithms.assigned(algorithm)
    return {name: _describe(value, exact=True) for name, value in assigned.items()}


def describe_schedules(schedules: Mapping[str, Any]) -> dict[str, Any]:
    """Each as its pairs of a step and a value, if it is no function."""
    return {
        name: _describe(list(own.items()) if isinstance(own, Mapping) else own, exact=True)
        for name, own in schedules.items()
    }


def describe_opponents(opponents: Mapping[str, Any]) -> dict[str, Any]:
    """Each as "random", or as a policy. Which one that is belongs to the run's code."""
    return {k: x if isinstance(x, str) else {"described": "a policy"} for k, x in opponents.items()}


def plain_schedules(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's schedules that are no functions, as they were."""
    return {name: dict(own) for name, own in plain_settings(settings.get("schedules", {})).items()}


def describe_env(env: Any) -> dict[str, Any]:
    """An env's id or class, and its settings in the form that `envs.make` takes."""
    if isinstance(env, HostEnvs):
        return _describe_hosted(env)
    id, settings = identify(env), {}
    if type(env) is envs.TimeLimit:
        settings["max_episode_steps"] = _describe(env.max_episode_steps)
        env = env.env
    if type(env) is ResetPool:
        settings |= {"resets": env.size} | ({"reset_seed": env.seed} if env.seed else {})
        env = env.env
    elif type(env) is Playground:
        settings["resets"] = None
    if dataclasses.is_dataclass(env):
        settings = describe_fields(env) | settings
    else:
        settings["leaves"] = _describe(jax.tree.leaves(env))
    own = env._name if isinstance(env, Brax | Jumanji) else type(env).__name__
    name = id or (env.env.name if isinstance(env, Gymnax | JaxMarl) else own)
    return {"name": name, "built_in": id is not None, "settings": settings}


def _describe_hosted(envs: HostEnvs) -> dict[str, Any]:
    """What gymnasium's registry knows of an env, and its spaces."""
    name, record = envs.origin
    arguments = {"max_episode_steps": record.max_episode_steps, **record.kwargs} if record else {}
    incidental = ("render_mode", "num_envs", "vectorization_mode", "vector_kwargs")
    return {
        "name": name,
        "built_in": False,
        "settings": {
            k: _describe(v, exact=True) for k, v in arguments.items() if k not in incidental
        },
        "spaces": stored_spaces.describe(envs.spec),
    }


def describe_spaces(spec: Spec) -> dict[str, Any]:
    """A functional env's spaces, so that its policy loads without it; if JSON can hold them."""
    try:
        described = stored_spaces.describe(spec)
        rebuilt = stored_spaces.rebuild(json.loads(json.dumps(described)))
    except (AttributeError, TypeError, ValueError):  # They are in a container of the user's own.
        return {}
    is_whole = jax.tree.flatten(rebuilt.observation) == jax.tree.flatten(spec.observation)
    return {"spaces": described} if is_whole else {}


def spec_in(settings: Mapping[str, Any]) -> Spec | None:
    """The spec that a run learns in, if its stored settings hold that."""
    holder = settings.get("data") or settings.get("env", {})
    spaces = holder.get("spaces", settings.get("spaces"))
    return stored_spaces.rebuild(spaces) if spaces else None


def describe_data(data: Episodes | OnDisk | Mapping[str, Episodes], spec: Spec) -> dict[str, Any]:
    """Enough to notice that a run is resumed on other data, and the spaces that it learns in."""

    def measured(part: Episodes) -> dict[str, Any]:
        digest = hashlib.sha256()
        columns = part.lengths, part.observation, part.action, part.reward, part.terminated
        others = part._with_extra(UNTRIED, None)._steps.others  # Version 1 left that out.
        for array in jax.tree.leaves((columns, part._steps.spare, others)):
            digest.update(np.ascontiguousarray(array).data)
        return {"episodes": len(part), "steps": part.steps, "fingerprint": digest.hexdigest()[:16]}

    spaces = {"spaces": stored_spaces.describe(spec)}
    if isinstance(data, OnDisk):  # Its shards decide the batches.
        sizes = {"episodes": len(data), "steps": data.steps, "shards": len(data._shards)}
        return sizes | {"fingerprint": data._fingerprint} | spaces
    if isinstance(data, Episodes):
        return measured(data) | spaces
    return {"parts": {name: measured(part) for name, part in data.items()}} | spaces


def describe_fields(settings: Any) -> dict[str, Any]:
    """A dataclass, field by field."""
    return {
        field.name: _describe(getattr(settings, field.name), exact=is_static(field))
        for field in dataclasses.fields(settings)
    }


def plain_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a dataclass's stored fields that are numbers or names, as they were."""
    return {name: _tuples(value) for name, value in stored.items() if not isinstance(value, dict)}


def rebuild_config(cls: Any, stored: Mapping[str, Any]) -> Any:
    """The inverse of `describe_fields`. A function or a network must be the field's default."""
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    for name, value in stored.items():
        if name not in defaults:
            raise ValueError(
                f"the run has config.{name}, which {cls.__qualname__} lacks; if its config was of "
                "a subclass, pass that again, as jaxrl.load(path, config=...)"
            )
        if isinstance(value, dict) and value != _describe(defaults[name], exact=True):
            raise not_rebuilt(name, value)
    return complete(cls(**plain_settings(stored)))


def not_rebuilt(name: str, stored: Mapping[str, Any]) -> ValueError:
    """The error for a config's function or network that has to be passed again."""
    return ValueError(
        f"config.{name} was {stored.get('described')}, which cannot be rebuilt from a file; "
        "pass the same config again, as jaxrl.load(path, config=...)"
    )


def registered_env(settings: Mapping[str, Any]) -> Any:
    """A function that makes a run's gymnasium env, if its id is registered."""
    if "spaces" not in (stored := settings.get("env", {})):
        return None
    if stored["name"].startswith(atari.PREPROCESSED):
        return functools.partial(envs.make, stored["name"])
    import gymnasium

    # Only a known id, since gymnasium imports the module that an id may name.
    is_known = stored["name"] in gymnasium.registry
    return functools.partial(gymnasium.make, stored["name"]) if is_known else None


def check_same(what: str, stored: Mapping[str, Any], given: Mapping[str, Any], config: Any) -> None:
    """Refuses settings that differ from a run's, and lists the differences after `what`."""
    if "seeds" in given and ("data" in stored) != ("data" in given):
        how = "from data" if "data" in stored else "in an env"
        raise ValueError(f"{what} that learned {how}")
    if "seeds" in given and "prior" in stored and "prior" not in given:
        raise ValueError(f"{what} that drew on prior data; to go on with it, give prior again")
    if "data" in stored:  # Its env is for evaluation alone.
        given = {name: value for name, value in given.items() if name != "env"}
    if "seeds" in given and "opponents" in stored:
        given = {"opponents": {}, **given}
    # An entry that is None was not recorded.
    skipped = {
        *BOOKKEEPING,
        *{"spaces"} - stored.keys(),
        *(k for k, x in stored.items() if x is None),
    }
    given = {name: value for name, value in given.items() if name not in skipped}
    was: dict[str, Any] = {name: stored.get(name) for name in given}
    if config is not None:
        was["config"] = _with_new_defaults(was["config"], type(config))
    lines = list(differences(was, given))
    if not lines and list(was.get("sweep", ())) != list(given.get("sweep", ())):
        lines = [f"sweep had the order {list(was['sweep'])}, and now has {list(given['sweep'])}"]
    if lines:
        raise ValueError("\n  ".join([f"{what} with other settings:", *lines]))


def _with_new_defaults(stored: Mapping[str, Any], cls: Any) -> dict[str, Any]:
    """Adds any fields that a user's own config class has gained since the run was saved."""
    gained = {
        field.name: _describe(field.default, exact=is_static(field))
        for field in dataclasses.fields(cls)
        if field.name not in stored and field.default is not dataclasses.MISSING
    }
    return {**stored, **gained}


def differences(stored: Any, given: Any, name: str = "") -> Iterator[str]:
    """Yields a line for each setting that differs between two descriptions."""
    if stored == given:
        return
    if all(isinstance(side, dict) and "described" not in side for side in (stored, given)):
        for key in stored | given:
            if name.endswith("spaces") and key in stored_spaces.NOTES:
                continue
            yield from differences(stored.get(key), given.get(key), f"{name}.{key}".lstrip("."))
    else:
        was, now = (
            str(s.get("described", s)) if isinstance(s, dict) else repr(s) for s in (stored, given)
        )
        yield f"{name} was {was:.500}, and is now {now:.500}"


def _describe(value: Any, exact: bool = False) -> Any:
    """Leaves are kept to float32, as a state holds them. Static numbers are kept `exact`."""
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    if isinstance(value, float) and math.isfinite(value):
        return value if exact else float(str(np.float32(value)))
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) in (tuple, list):
        items = [_describe(item, exact) for item in value]
        if not any(isinstance(item, dict) for item in items):
            return items
    return {"described": _text(value, _MAX_DEPTH)}


def _tuples(value: Any) -> Any:
    return tuple(_tuples(item) for item in value) if isinstance(value, list) else value


def _text(value: Any, depth: int) -> str:
    def call(name: str, *args: Any, keywords: Mapping[Any, Any] | None = None) -> str:
        parts = [_text(arg, depth - 1) for arg in args]
        parts += sorted(f"{k}={_text(v, depth - 1)}" for k, v in (keywords or {}).items())
        return f"{name}({', '.join(parts)})"

    kind = type(value).__name__
    if value is None or isinstance(value, int | float | str | enum.Enum | np.generic | np.dtype):
        return str(value)
    if isinstance(value, np.ndarray | jax.Array):
        return _array_text(value)
    if depth == 0:
        return kind
    if isinstance(value, tuple | list):
        return call("", *value)
    if isinstance(value, Mapping):
        return call("", keywords=value)
    if isinstance(value, functools.partial):
        return call("partial", value.func, *value.args, keywords=value.keywords)
    if isinstance(value, types.FunctionType) and "<" in value.__qualname__:
        # A lambda or a nested function: its name says little, so add the values that it holds.
        variables, mentions = inspect.getclosurevars(value), []
        held = dict(variables.nonlocals)
        if value.__name__ == "<lambda>":  # Other bodies may be a library's, which can change.
            held |= {k: v for k, v in variables.globals.items() if isinstance(v, int | float | str)}
            constants = [c for c in value.__code__.co_consts if isinstance(c, int | float | tuple)]
            mentions = [*value.__code__.co_names, *constants, *(value.__defaults__ or ())]
        return call(value.__name__, *mentions, keywords=held)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Fields at their defaults are left out, so that a library may add more.
        hidden = ("parent", "name") if isinstance(value, nn.Module) else ()
        chosen = {
            field.name: getattr(value, field.name)
            for field in dataclasses.fields(value)
            if field.name not in hidden
            and _text(getattr(value, field.name), depth - 1) != _text(field.default, depth - 1)
        }
        return call(kind, keywords=chosen)
    if hasattr(value, "__name__"):
        return str(value.__name__)
    public = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    return call(kind, keywords=public)


def _array_text(array: Any) -> str:
    if is_key(array):
        array = jax.random.key_data(array)
    array = np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
    return f"{array.dtype}{list(array.shape)}#{hashlib.sha256(array.tobytes()).hexdigest()[:12]}"
