"""From what a user passes as a gymnasium env (an id, env, factory or vector env) to live envs."""

import copy
import inspect
from typing import Any

from jaxrl.envs import registry
from jaxrl.envs.hosted import HostEnvs, SingleEnvs, VectorEnvs, close_all


def is_hosted(env: Any) -> bool:
    """Whether an `env` argument stands for envs that step on the host."""
    if isinstance(env, str):
        return not registry.is_built_in(env)
    return is_instance(env) or (callable(env) and not registry.has_spec(env))


def is_instance(env: Any) -> bool:
    """Whether this is a live env with gymnasium's interface, single or vector."""
    parts = ("reset", "step", "observation_space", "action_space")
    has_all = not isinstance(env, type) and all(hasattr(env, part) for part in parts)
    return has_all and not registry.has_spec(env) and not registry.is_gymnax(env)


def is_vector(env: Any) -> bool:
    """Whether a live env is a vector env."""
    return hasattr(env, "single_action_space") and hasattr(env, "num_envs")


def build(source: Any, **options: Any) -> Any:
    """A live env: the source itself, or one made from its id, with `options`, or by calling it."""
    if is_instance(source):
        return source
    if isinstance(source, str):
        return registry.make(source, "gymnasium", **options)
    env = source()
    if not is_instance(env):
        raise TypeError(
            f"env, as a function, must return a gymnasium env or vector env, got {env!r}; a "
            "functional env is passed as it is"
        )
    return env


def open_envs(source: Any, num_envs: int | None = None) -> HostEnvs:
    """Returns `num_envs` envs: by default one, or as many as a vector env has.

    The result owns the envs that were made here, and not one that the caller passed.
    """
    envs, owned = [build(source)], not is_instance(source)
    try:
        if inspect.iscoroutinefunction(envs[0].step):
            raise TypeError("env.step is a coroutine; only jaxrl.async_run_episode can await it")
        if is_vector(envs[0]):
            if num_envs not in (None, envs[0].num_envs):
                raise ValueError(f"num_envs is {num_envs}, but env has {envs[0].num_envs} envs")
            return VectorEnvs(envs[0], owned=owned)
        while len(envs) < (num_envs or 1):
            envs.append(build(source))
            check_apart(envs, f"num_envs is {num_envs}")
        return SingleEnvs(envs, owned=owned)
    except BaseException:
        close_all(envs if owned else [], after_error=True)
        raise


def check_apart(envs: list[Any], reason: str) -> None:
    """Refuses one env in two roles."""
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
        raise ValueError(
            f"{reason}, which takes more than one env; pass an id, or a function that makes a new "
            "env each time"
        )


def another(source: Any) -> Any:
    """A source of envs like these that steps apart from them. A live env is copied."""
    if not is_instance(source):
        return source
    if is_vector(source) and source.unwrapped is source and hasattr(source, "processes"):
        return source.env_fns[0]
    try:
        twin = copy.deepcopy(source)
    except Exception as error:
        raise ValueError(
            f"env cannot be copied for evaluation ({error}); pass eval_env, or eval_episodes=0"
        ) from error
    return lambda: twin
