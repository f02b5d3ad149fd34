"""What a worker needs in order to make an env as this process does."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import sys
from typing import Any

import cloudpickle

from jaxrl.experiment.storage.survey import is_users


def pickled(source: Any, env: Any) -> bytes:
    """The function that made an env, and gymnasium's registration of it, as a dict by id.

    The user's own code goes by value, with the variables that it reads as they are now. A worker
    that imported it would get the files as they are now, and none of the script's assignments.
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
        _Pickler(file := io.BytesIO()).dump((make, registered))
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """A compiled extension can only be imported, even from within a user's package."""

    def reducer_override(self, value: Any) -> Any:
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
