"""From the arguments of `train` to a loop: in an env, or on data."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.algorithms import tuned
from jaxrl.data import Episodes
from jaxrl.data.mixing import aligned, as_read
from jaxrl.envs import opening
from jaxrl.envs.hosted import HostEnvs
from jaxrl.envs.registry import identify, resolve
from jaxrl.experiment import descriptions
from jaxrl.experiment.groups import Groups, OfflineGroups, OnlineGroups
from jaxrl.experiment.held_out import HeldOut, split
from jaxrl.experiment.scoring import open_eval_env
from jaxrl.loops.host_online import Hosted, HostOnline
from jaxrl.loops.learner import Learner
from jaxrl.loops.offline import Data, Offline, check_data
from jaxrl.loops.online import Online
from jaxrl.settings import as_arrays
from jaxrl.types import Spec

_SCHEDULE = ("num_envs", "warmup", "update_every", "num_updates")
# The most copies of a gymnasium env that are made from its id, to evaluate an offline run.
_EVAL_ENVS = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """What `train` needs to know of either kind of run.

    Attributes:
        config: The config, with the default filled in.
        env: The run's env, if it has one.
        arena: The env to evaluate in, if there is to be evaluation and there is one.
        groups: A function from the seeds to their Groups.
        described: The stored form of the env, the data and the loop.
        num_envs: The steps that one turn of the loop counts for.
        tuned_steps: The budget of the tuned settings, if those are used.
        held_out: What scores a state on the episodes that are not learned from.
        batch_size: The examples in an update from data, if the sampler tells.
        epoch: The updates that it takes to go through the data once, likewise.
    """

    config: Any
    env: Any
    arena: Any
    groups: Callable[[NDArray[np.int32]], Groups]
    described: dict[str, Any]
    num_envs: int = 1
    tuned_steps: int | None = None
    held_out: HeldOut | None = None
    batch_size: int | None = None
    epoch: int | None = None


def online(
    algorithm: Any,
    config: Any,
    env: Any,
    eval_env: Any,
    closing: contextlib.ExitStack,
    *,
    eval_episodes: int,
    seeds: int,
    schedule: Mapping[str, int],
    apart: bool,
) -> Setup:
    """A run that learns in an env. With `apart`, seeds do not take their turns together."""
    hosts: list[HostEnvs] = []
    loop: Learner
    id: str | None
    if opening.is_hosted(env):
        hosts = _open_hosts(env, seeds, schedule.get("num_envs"), closing)
        loop, id = HostOnline(algorithm, Hosted(hosts[0].spec)), hosts[0].origin[0]
        schedule = {**schedule, "num_envs": hosts[0].num_envs}
    else:
        loop = Online(algorithm, env)
        env, id = loop.env, identify(loop.env)

    preset = tuned(algorithm, id) if config is None and id else None
    if preset:
        config, schedule = preset.config, {**preset.loop, **schedule}
    config = _config_or_default(algorithm, config)
    loop = loop.replace(env=as_arrays(loop.env), **schedule)

    if eval_episodes and eval_env is None:
        eval_env = opening.another(env)
    arena = None
    if eval_episodes and eval_env is not None:
        arena = open_eval_env(eval_env, loop.env.spec, hosts, closing)
    return Setup(
        config=config,
        env=env,
        arena=arena,
        groups=functools.partial(
            OnlineGroups, algorithm.init, loop, as_arrays(config), envs=hosts, apart=apart
        ),
        described={
            "env": descriptions.describe_env(hosts[0] if hosts else env),
            "loop": {name: getattr(loop, name) for name in _SCHEDULE},
        },
        num_envs=loop.num_envs,
        tuned_steps=preset.steps if preset else None,
    )


def offline(
    algorithm: Any,
    config: Any,
    data: Data,
    env: Any,
    closing: contextlib.ExitStack,
    *,
    eval_episodes: int,
    stream: bool | None,
    held_out: Any,
    saved: bool,
) -> Setup:
    """A run that learns from data, and takes its spaces from the env that it is evaluated in."""
    check_data(data)
    config = _config_or_default(algorithm, config)
    if isinstance(data, Mapping):
        data = as_read(data, getattr(algorithm, "DATASETS", {}))
    arena: Any = None
    if env is not None and opening.is_hosted(env):
        copies = min(max(eval_episodes, 1), _EVAL_ENVS) if isinstance(env, str) else None
        arena = closing.enter_context(opening.open_envs(env, copies))
    elif env is not None:
        arena = env = resolve(env)
    if arena is not None:
        data = _with_spec("data", data, arena.spec)
    if isinstance(data, Mapping):
        data = aligned("data", data)
    if held_out is not None:
        data, scored = split(data, held_out)

    spec = (next(iter(data.values())) if isinstance(data, Mapping) else data).spec
    loop = Offline(algorithm, data, config, stream=stream)
    where = {} if arena is None else {"env": descriptions.describe_env(arena)}
    # A fingerprint reads all the data, and only a saved run is ever compared with one.
    source = descriptions.describe_data(data, spec) if saved else {}
    size, batch_size = (getattr(loop._feed.sampler, name, None) for name in ("size", "batch_size"))
    return Setup(
        config=config,
        env=env,
        arena=arena if eval_episodes else None,
        groups=functools.partial(OfflineGroups, algorithm.init, loop, spec, as_arrays(config)),
        described={**where, "data": source, "loop": {}},
        held_out=None if held_out is None else HeldOut(algorithm, config, scored, held_out),
        batch_size=batch_size,
        epoch=-(-size // batch_size) if size and batch_size else None,
    )


def _with_spec(name: str, data: Any, spec: Spec) -> Any:
    if not isinstance(data, Episodes):
        return {key: _with_spec(f"{name}[{key!r}]", part, spec) for key, part in data.items()}
    try:
        return data.with_spec(spec)
    except ValueError as error:
        raise ValueError(f"{name} does not fit env: {error}") from None


def _config_or_default(algorithm: Any, config: Any) -> Any:
    if config is None:
        return algorithm.Config()
    if isinstance(algorithm.Config, type) and not isinstance(config, algorithm.Config):
        raise TypeError(f"config must be an instance of the algorithm's Config, got {config!r}")
    return config


def _open_hosts(
    env: Any, seeds: int, num_envs: int | None, closing: contextlib.ExitStack
) -> list[HostEnvs]:
    """Each seed's envs."""
    hosts = []
    for _ in range(seeds):
        hosts.append(closing.enter_context(opening.open_envs(env, num_envs)))
        opening.check_apart([e for envs in hosts for e in envs.members], f"seeds is {seeds}")
    return hosts
