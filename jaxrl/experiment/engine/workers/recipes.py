"""What a worker needs in order to make an env as this process does."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import logging
import marshal
import sys
from typing import Any

import cloudpickle

from jaxrl.envs.host import conventions
from jaxrl.experiment.engine.workers import mutations
from jaxrl.experiment.storage.survey import is_users


def pickled(source: Any, env: Any) -> tuple[bytes, list[str]]:
    """The function that made an env; gymnasium's registration of it, by id; and loggers' levels.

    The user's own code goes by value, with the variables that it reads as they are now. A worker
    that imported it would get the files as they are now, and none of the script's assignments.

    Returns:
        Those, and the names of the variables outside the env that its code may change.
    """
    import gymnasium
    from gymnasium.envs.registration import load_env_creator

    make = functools.partial(gymnasium.make, source) if isinstance(source, str) else source
    record, registered = getattr(getattr(env, "unwrapped", env), "spec", None), {}
    if spec := gymnasium.registry.get(getattr(record, "id", "")):
        entry = spec.entry_point
        loaded: Any = load_env_creator(entry) if isinstance(entry, str) else entry
        registered[spec.id] = dataclasses.replace(spec, entry_point=loaded)

    with contextlib.ExitStack() as stack:
        already = cloudpickle.list_registry_pickle_by_value()
        for name, module in list(sys.modules.items()):
            is_new = name not in already and name != "__main__"
            if is_new and is_users(name) and _is_source(name) and module.__name__ == name:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        (pickler := _Pickler(file := io.BytesIO())).dump((make, registered, _levels()))
    return file.getvalue(), pickler.changeable


def library_classes(env: Any) -> list[type]:
    """Those of an env and its wrappers that a worker imports."""
    kinds = {kind for layer in conventions.layers_of(env) for kind in type(layer).__mro__}
    imported = (x for x in kinds if not is_users(x.__module__) and _is_source(x.__module__))
    return [x for x in imported if getattr(sys.modules[x.__module__], x.__name__, None) is x]


def _levels() -> dict[str, int]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {name: level for name, own in loggers.items() if (level := getattr(own, "level", 0))}


class _Pickler(cloudpickle.Pickler):
    """A compiled extension can only be imported, even from within a user's package."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.changeable: list[str] = []

    def reducer_override(self, value: Any) -> Any:
        self.changeable += mutations.names_in(value)
        if inspect.iscode(value):  # With its file's name, for tracebacks.
            return marshal.loads, (marshal.dumps(value),)
        if inspect.ismodule(value) and _is_compiled(value.__name__):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, type) and _is_compiled(value.__module__):
            return NotImplemented
        return super().reducer_override(value)


def _is_source(module: str) -> bool:
    return _file(module).endswith(".py")


def _is_compiled(module: str) -> bool:
    return is_users(module) and _file(module).endswith(".so")


def _file(module: str) -> str:
    return str(getattr(sys.modules.get(module), "__file__", ""))
