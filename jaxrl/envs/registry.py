"""Envs by id."""

import dataclasses
import types
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers import traces
from jaxrl._helpers.checks import check_choice
from jaxrl.envs import env_calls, goals
from jaxrl.envs.classic.acrobot import Acrobot
from jaxrl.envs.classic.bit_flipping import BitFlipping
from jaxrl.envs.classic.cartpole import CartPole, CartPoleNoVelocity
from jaxrl.envs.classic.cue import Cue
from jaxrl.envs.classic.mountain_car import MountainCar, MountainCarContinuous
from jaxrl.envs.classic.offloading import CongestedOffloading, Offloading
from jaxrl.envs.classic.pendulum import Pendulum
from jaxrl.envs.host import atari
from jaxrl.envs.host.faults import call_env
from jaxrl.envs.pgx_adapter import NO_LIMIT, Pgx
from jaxrl.envs.playground_adapter import Playground
from jaxrl.envs.reset_pool import ResetPool, pool_resets
from jaxrl.envs.time_limit import TimeLimit
from jaxrl.envs.wrappers import layers
from jaxrl.settings import Settings, as_arrays
from jaxrl.types import Env, Spec

# Each built-in env's class and time limit.
BUILT_IN: dict[str, tuple[Any, int]] = {
    "Acrobot-v1": (Acrobot, 500),
    "CartPole-v1": (CartPole, 500),
    "MountainCar-v0": (MountainCar, 200),
    "MountainCarContinuous-v0": (MountainCarContinuous, 999),
    "Pendulum-v1": (Pendulum, 200),
    "jaxrl/BitFlipping-v0": (BitFlipping, 20),
    "jaxrl/CartPoleNoVelocity-v0": (CartPoleNoVelocity, 500),
    "jaxrl/CongestedOffloading-v0": (CongestedOffloading, 19),
    "jaxrl/Cue-v0": (Cue, NO_LIMIT),
    "jaxrl/Offloading-v0": (Offloading, 19),
}
# By the prefix of their ids: other libraries' compiled envs, and the size of their pool of resets.
_ADAPTED: dict[str, tuple[Any, int | None]] = {
    "pgx/": (Pgx, None),
    "playground/": (Playground, 1024),
}


def make(id: str, backend: Literal["jax", "gymnasium"] | None = None, **kwargs: Any) -> Any:
    """Builds an env, with its time limit.

    Args:
        id: One of the five classic-control ids, or an id under `jaxrl/`, gives the built-in JAX
            env, and one like `pgx/minatar-breakout` or `playground/CartpoleBalance` that library's.
            Any other gives gymnasium's env; one like `Atari/Pong-v5` with the usual preprocessing.
        backend: Insists on one of the two.
        **kwargs: `max_episode_steps`, and the fields of a built-in env's class or the arguments
            of `gymnasium.make`. A JAX env also takes `resets`, a size for `pool_resets` or None.
    """
    if not isinstance(id, str):
        raise TypeError(f"id must be a string, got {id!r}")
    check_choice("backend", backend, (None, "jax", "gymnasium"))
    if backend == "gymnasium" or (backend is None and not is_built_in(id)):
        return _make_gymnasium(id, kwargs)

    library, _, name = id.partition("/")
    if is_adapted := f"{library}/" in _ADAPTED:
        (cls, resets), kwargs = _ADAPTED[f"{library}/"], kwargs | {"name": name}
        limit = cls(name).time_limit
    else:
        check_choice("the id of a built-in env", id, BUILT_IN)
        (cls, limit), resets = BUILT_IN[id], None
    limit, resets = kwargs.pop("max_episode_steps", limit), kwargs.pop("resets", resets)
    fields = [field.name for field in dataclasses.fields(cls)]
    if unknown := sorted(kwargs.keys() - fields):
        known = ["max_episode_steps", "resets"] if is_adapted else fields
        raise TypeError(f"{id} has no setting {unknown[0]!r}; it has {', '.join(known)}")
    env = cls(**kwargs)
    return TimeLimit(env if resets is None else pool_resets(env, resets), limit)


def _make_gymnasium(id: str, kwargs: dict[str, Any]) -> Any:
    import gymnasium

    try:
        gymnasium.envs.registration.parse_env_id(id.rpartition(":")[2])
        if atari.preprocessed_id(id):
            atari.register(id)
    except gymnasium.error.Error as error:
        raise ValueError(f"there is no env {id!r}: {error}") from None
    try:
        return call_env(gymnasium.make, id, **kwargs)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise ValueError(
            f"there is no env {id!r}: {error} Gymnasium's ids can be used, and built in are "
            f"{', '.join(BUILT_IN)}"
        ) from None
    except gymnasium.error.DependencyNotInstalled as error:
        hint = ", or install jaxrl's `mujoco` extra" if "mujoco" in str(error) else ""
        raise ImportError(f"the env {id!r} cannot be made: {error}{hint}") from None


def is_built_in(id: str) -> bool:
    """Whether `make` takes this id for one of ours."""
    return id in BUILT_IN or id.startswith(("jaxrl/", *_ADAPTED))


def time_limit_of_id(id: str) -> int | None:
    """The most steps in an episode of a built-in env, or of one of gymnasium's own."""
    if is_built_in(id):
        return time_limit_of(make(id))
    import gymnasium

    return gymnasium.spec(id).max_episode_steps


def time_limit_of(env: Any) -> int | None:
    """That of a functional env, if it is inside a `TimeLimit` or its adapter knows of one."""
    limits = (
        own.max_episode_steps if isinstance(own, TimeLimit) else getattr(own, "_own_limit", None)
        for own in layers(env)
    )
    return min((int(limit) for limit in limits if limit and limit != NO_LIMIT), default=None)


def identify(env: Any) -> str | None:
    """The id from which `make` builds an env of this kind, whatever its numbers."""
    inner = env.env if type(env) is TimeLimit else None
    inner = inner.env if type(inner) is ResetPool and inner.seed == 0 else inner
    for prefix, (cls, _) in _ADAPTED.items():
        if type(inner) is cls:
            return str(prefix + inner.name)  # type: ignore[union-attr]
    return next((id for id, (cls, _) in BUILT_IN.items() if cls is type(inner)), None)


def has_spec(env: Any) -> bool:
    """Whether an env, or its class, declares a jaxrl Spec."""
    is_ours = isinstance(env, type) and issubclass(env, Settings)
    return is_ours or isinstance(getattr(env, "spec", None), Spec)


def is_gymnax(env: Any) -> bool:
    """Whether an env has gymnax's interface."""
    return hasattr(env, "default_params") and callable(getattr(env, "action_space", None))


def is_jaxmarl(env: Any) -> bool:
    """Whether an env has JaxMARL's interface."""
    return hasattr(env, "step_env") and hasattr(env, "agents")


def refuse_unadapted(env: Any) -> None:
    """Names the adapter for another library's env."""
    packages = {base.__module__.partition(".")[0] for base in type(env).__mro__}
    calls = {
        "a gymnax env; pass jaxrl.envs.from_gymnax(env)": is_gymnax(env),
        "a JaxMARL env; pass jaxrl.envs.from_jaxmarl(env)": is_jaxmarl(env),
        "a Brax env; pass jaxrl.envs.from_brax(env)": "brax" in packages,
        "a Jumanji env; pass jaxrl.envs.from_jumanji(env)": "jumanji" in packages,
        "a dm_env; pass jaxrl.envs.from_dm_env(name, a function of a seed)": "dm_env" in packages,
    }
    for call in filter(calls.get, calls):
        raise TypeError(f"env is {call}")


def resolve(env: Env | str) -> Env:
    """Builds an env from its id, and refuses anything that is not a functional env."""
    if isinstance(env, str) and is_built_in(env):
        return make(env)
    if isinstance(env, TimeLimit):
        resolve(env.env)
    refuse_unadapted(env)
    for maker in ("parallel_env", "env") if isinstance(env, types.ModuleType) else ():
        if callable(getattr(env, maker, None)):
            raise TypeError(f"env is the module {vars(env)['__name__']}; pass its {maker}")
    if isinstance(env, str) or not has_spec(env) or isinstance(env, type):
        raise TypeError(
            "env must be a built-in id, or a functional env with a jaxrl `spec`, `reset(key)` "
            f"and `step(key, state, action)`; got {env!r}. Gymnasium's envs, with their "
            "observation_space and action_space, work in train, evaluate, rollout and run_episode"
        )
    for leaf in jax.tree.leaves(env):
        if not isinstance(leaf, int | float | np.generic | np.ndarray | jax.Array):
            raise TypeError(
                f"env must be a pytree of numbers, but holds {leaf!r}; derive its class from "
                "jaxrl.Settings, and declare fields that are not numbers with jaxrl.static"
            )
    return env


def current(env: Env | str) -> Env:
    """`resolve`, for an env that is about to be stepped."""
    notice_edits(resolved := resolve(env))
    return resolved


def notice_edits(env: Any) -> None:
    """Drops the compiled programs if a functional env's code, or what that reads, has changed."""
    if hasattr(env, "step") and has_spec(env) and not jax.tree_util.all_leaves([env]):
        traces.notice(jax.tree_util.Partial(_first_step, as_arrays(env)))


def _first_step(env: Env) -> Any:
    key, spec = jax.random.key(0), env.spec
    state, shown = env_calls.reset(env, key)
    action = jnp.zeros((*spec.agent_shape, *spec.action.shape), spec.action.dtype)
    seen, rules = shown.observation, filter(None, goals.rules_of(env))
    has_goals = goals.has_goals(seen)
    judged = [rule(seen[goals.ACHIEVED], seen[goals.DESIRED]) for rule in rules if has_goals]
    return state, shown, env_calls.step(env, key, state, action), judged
