"""From what a user passes as a gymnasium env (an id, env, factory or vector env) to live envs."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from jaxrl._helpers.limits import check_host_envs
from jaxrl.envs import registry
from jaxrl.envs.host import atari, games
from jaxrl.envs.host.conventions import is_plain_sync
from jaxrl.envs.host.faults import call_env, raised_by_env
from jaxrl.envs.host.live import HostEnvs, SingleEnvs, TeamEnvs, VectorEnvs, close_all
from jaxrl.envs.host.reader import check_interface
from jaxrl.envs.host.teams import is_team
from jaxrl.types import Spec


def is_hosted(env: Any) -> bool:
    """Whether an `env` argument stands for envs that step on the host."""
    if isinstance(env, str):
        return not registry.is_built_in(env)
    return is_instance(env) or (callable(env) and not registry.has_spec(env))


def is_instance(env: Any) -> bool:
    """Whether this is a live env with gymnasium's interface, single or vector, or PettingZoo's."""
    parts = ("reset", "step", "observation_space", "action_space")
    has_all = not isinstance(env, type) and all(hasattr(env, part) for part in parts)
    is_compiled = registry.has_spec, registry.is_gymnax, registry.is_jaxmarl
    return has_all and not any(test(env) for test in is_compiled)


def is_vector(env: Any) -> bool:
    """Whether a live env is a vector env."""
    return hasattr(env, "single_action_space") and hasattr(env, "num_envs")


def build(source: Any, **options: Any) -> Any:
    """A live env: the source itself, or one made from its id, with `options`, or by calling it."""
    if is_instance(source):
        return source
    if isinstance(source, str):
        return registry.make(source, "gymnasium", **options)
    env = call_env(source)
    if not is_instance(env):
        registry.refuse_unadapted(env)
        raise TypeError(
            "env, as a function, must return a gymnasium env or vector env, or a PettingZoo env, "
            f"got {env!r}; a functional env is passed as it is"
        )
    return env


def open_envs(
    source: Any,
    num_envs: int | None = None,
    like: Spec | None = None,
    suited: Callable[[Any], int] | None = None,
    wrap: Callable[[Any], Any] = lambda env: env,
) -> HostEnvs:
    """Returns `num_envs` envs: by default one, or as many as a vector env has. None is reset yet.

    The result owns the envs that were made here, and not one that the caller passed. `like` is the
    spec of the run that they serve, if it has one already. With no `num_envs`, `suited` says from
    the first env how many to make, and is heeded if that many can be. Each env goes through `wrap`.
    """

    def make() -> Any:
        return wrap(games.adapted(build(source)))

    opened: HostEnvs
    envs, owned = [build(source)], not is_instance(source)
    try:
        envs[0] = wrap(games.adapted(envs[0]))
        if any(map(inspect.iscoroutinefunction, (envs[0].reset, envs[0].step))):
            raise TypeError("env has a coroutine for a method; only jaxrl.async_run_episode awaits")
        if is_vector(envs[0]):
            if num_envs not in (None, envs[0].num_envs):
                raise ValueError(f"num_envs is {num_envs}, but env has {envs[0].num_envs} envs")
            check_apart(envs, f"env is a vector of {envs[0].num_envs} with one env twice in it")
            if is_plain_sync(vector := envs[0]):
                opened = SingleEnvs(vector.envs, owned=owned, vector=vector)
            else:
                opened = VectorEnvs(vector, owned=owned)
        else:
            if not is_team(envs[0]):
                check_interface(envs[0])
            check_host_envs(num_envs or 1, "num_envs")
            envs.extend(make() for _ in range(1, num_envs or 1))
            if suited and owned and not num_envs:
                _add_envs(envs, make, suited(envs[0]))
            check_apart(envs, f"num_envs is {num_envs}")
            opened = (TeamEnvs if is_team(envs[0]) else SingleEnvs)(envs, owned=owned)
        if like is not None:
            opened.follow(like)
        return opened
    except BaseException as error:
        if owned or raised_by_env(error):
            close_all(envs, after_error=True)
        raise


def _add_envs(envs: list[Any], make: Callable[[], Any], count: int) -> None:
    """Makes them so many; unless each would have a window, or `make` has only the one to give."""
    if getattr(envs[0], "render_mode", None):
        return
    while len(envs) < count and not any(map(functools.partial(overlap, env := make()), envs)):
        envs.append(env)


def from_dm_env(name: str, make: Callable[[int], Any]) -> Callable[[], Any]:
    """Returns what `train` takes as `env`, for envs with dm_env's interface.

    An episode has terminated if its last discount is 0, and is otherwise truncated.

    Args:
        name: The task's, such as "cartpole-swingup", by which runs are told apart.
        make: A function from a seed to a new env, such as
            `lambda seed: suite.load("cartpole", "swingup", {"random": seed})`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise ValueError(f"name must be a word such as 'cartpole-swingup', got {name!r}")
    try:
        inspect.signature(make).bind(0)
    except TypeError:
        raise TypeError(f"make must be a function from a seed to a new env, got {make!r}") from None
    from jaxrl.envs.host.dm_env_adapter import DmEnv

    return functools.partial(DmEnv, name, make)


def spec_of(env: Any) -> Spec:
    """The Spec of an env in any form that `train` takes.

    A gymnasium env is reset once, since that may show masks or change its spaces.
    """
    if isinstance(env, Spec):
        return env
    if not is_hosted(env):
        return registry.resolve(env).spec
    with open_envs(env) as envs:
        return envs.spec


def for_policy(env: Any, policy: Any) -> Any:
    """The env; but a raw Atari game's id gets the preprocessing that the policy learned on."""
    seen = getattr(getattr(policy, "spec", None), "observation", None)
    if isinstance(env, str) and getattr(seen, "shape", None) == atari.SHAPE:
        return atari.preprocessed_id(env) or env
    return env


def origin_of(env: Any) -> str | None:
    """What would make an env again: its id, or as JSON the `EnvSpec` that gymnasium gave it."""
    if isinstance(env, str):
        return env
    if not is_instance(env) or hasattr(env, "num_envs"):
        return None
    try:
        return str(env.spec.to_json())
    except (AttributeError, TypeError, ValueError):  # It has no id, or has objects as settings.
        return None


def check_apart(envs: list[Any], reason: str) -> None:
    """Refuses one env in two roles."""
    cores = [core for env in envs for core in cores_of(env)]
    if len(set(map(id, cores))) < len(cores):
        raise ValueError(
            f"{reason}, which takes more than one env; pass an id, or a function that makes a new "
            "env each time"
        )


def overlap(env: Any, other: Any) -> bool:
    """Whether stepping one of two live envs would step any part of the other."""
    return bool({*map(id, cores_of(env))} & {*map(id, cores_of(other))})


def cores_of(env: Any) -> list[Any]:
    """The envs that do the stepping, under any wrappers and inside a vector env of this process."""
    base = getattr(env, "unwrapped", env)
    if is_vector(base) and isinstance(getattr(base, "envs", None), list):
        return [core for inner in base.envs for core in cores_of(inner)]
    return [base]
