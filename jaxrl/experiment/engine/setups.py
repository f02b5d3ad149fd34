"""From the arguments of `train` to a loop: in an env, or on data."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.limits import LIMITS, check_host_envs
from jaxrl.algorithms.parts import configs
from jaxrl.data import Episodes, HindsightBuffer, OnDisk, summaries
from jaxrl.data.fingerprints import Fingerprint
from jaxrl.data.mixtures import aligned, as_read
from jaxrl.envs import infos
from jaxrl.envs.host import conventions, copies, env_sources, goals
from jaxrl.envs.host.live import HostEnvs, SingleEnvs, TeamEnvs, name_of
from jaxrl.envs.registry import current, identify, time_limit_of
from jaxrl.experiment.engine import inheritance, resolution
from jaxrl.experiment.engine.arguments import SCHEDULE, Arguments
from jaxrl.experiment.engine.compiled import GivenData, Keys, Start, first_state
from jaxrl.experiment.engine.console import say
from jaxrl.experiment.engine.devices import Devices
from jaxrl.experiment.engine.held_out import HeldOut, split
from jaxrl.experiment.engine.resolution import Stored
from jaxrl.experiment.engine.runners import OfflineRunners, OnlineRunners, Runners
from jaxrl.experiment.engine.scorer import as_copies, open_eval_env
from jaxrl.experiment.engine.workers.trial import on_trial
from jaxrl.experiment.history.sweeps import Members, check_same_batches, checked_sweep
from jaxrl.experiment.storage import descriptions
from jaxrl.loops import learner, prefill, prior, staleness
from jaxrl.loops.host.online import Hosted, HostOnline, first_env_seed
from jaxrl.loops.learner import Learner
from jaxrl.loops.offline import Offline, check_data, notice_edits
from jaxrl.loops.online import Online
from jaxrl.settings import as_arrays
from jaxrl.types import Features, Spec

# The most copies of a gymnasium env that are made for evaluation.
_EVAL_ENVS = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """What `train` needs to know of either kind of run.

    Attributes:
        config: The whole config; in a sweep, the first member's.
        notes: What to say of the settings that were chosen.
        members: The seeds and the sweep.
        env: The run's env, if it has one.
        eval_env: The env to evaluate in, if there is to be evaluation and there is one.
        runners: A function from the devices to the members' Runners.
        described: The stored form of the env, the data and the loop.
        live: One of the envs that it trains in, if they step on the host.
        stepped: The host envs that were made from `env`, in lists of those that step together.
        info_keys: The entries of `info` that the user chose.
        num_envs: The steps that one turn of the loop counts for.
        idle_turns: The turns before the first update, as far as the settings tell.
        tuned_steps: The budget of the tuned settings, or the one that suits the data, if any.
        held_out: What scores a state on the episodes that are not learned from.
        learned_from: A fingerprint of the episodes that are.
        reading: How their table was loaded, if they came from one.
        batch_size: The examples in an update from data, if the sampler tells.
        epoch: The updates that it takes to go through the data once, likewise.
    """

    config: Any
    notes: list[str]
    members: Members
    env: Any
    eval_env: Any
    runners: Callable[[Devices], Runners]
    described: dict[str, Any]
    live: Any = None
    stepped: Sequence[Sequence[HostEnvs]] = ()
    info_keys: tuple[str, ...] = ()
    num_envs: int = 1
    idle_turns: int = 0
    tuned_steps: int | None = None
    held_out: HeldOut | None = None
    learned_from: Fingerprint | None = None
    reading: Mapping[str, Any] | None = None
    batch_size: int | None = None
    epoch: int | None = None


def online(call: Arguments, stored: Stored, closing: contextlib.ExitStack) -> Setup:
    """A run that learns in an env, given `train`'s arguments."""
    call = resolution.with_preprocessing(call, stored)
    algorithm, env = call.algorithm, call.env
    hosts: list[HostEnvs] = []
    loop: Learner
    info = stored.get("info", {})
    info_keys = tuple(call.info_keys or info.get("chosen", ()))
    if env_sources.is_hosted(env):
        hosts.append(_open_host(call, stored, closing))
        loop = HostOnline(algorithm, Hosted(hosts[0].spec, info_keys))
        limit = conventions.time_limit_of(hosts[0].members[0])
        known = resolution.Known(hosts[0].origin[0], limit, hosts[0].num_envs)
        logged = tuple(dict.fromkeys([*info_keys, infos.SUCCESS]))
    else:
        loop = Online(algorithm, env)
        env, logged = loop.env, infos.reported_keys(loop.env, info_keys)
        known = resolution.Known(identify(env), time_limit_of(env))
    resolved = resolution.resolve(call, stored, loop.env.spec, known)
    if list(info_keys) == info.get("chosen"):  # Its checkpoint has a place for just these.
        logged = tuple(info["logged"])

    config = resolved.config
    if inheritance.is_clone_for(algorithm, call.state):
        call = call.replace(state=_from_clone(call, loop.env.spec, config))
        settings = inheritance.settings_of(call.state, call.sweep or ())
        config = dataclasses.replace(config, **settings)
    config, members = _members(call, config)
    is_built_in = isinstance(config, configs.Config)
    if is_built_in:
        configs.check_online(config, is_trained=call.state is not None or "state" in stored)
    reads_state = not is_built_in or config.overrides or config.global_critic
    if hosts and isinstance(hosts[0], TeamEnvs) and reads_state:
        hosts[0].read_state(True)
        loop = loop.replace(env=loop.env.replace(spec=hosts[0].spec))
    if hosts and isinstance(buffer := algorithm.buffer(config, loop.env.spec), HindsightBuffer):
        loop = loop.replace(env=_with_goal_rules(loop.env, buffer, call, hosts[0], closing))
    loop = loop.replace(env=as_arrays(loop.env), info_keys=logged, **resolved.loop)
    if hosts and len(members) > 1:
        check_host_envs(len(members) * len(hosts[0].members), "seeds × sweep × num_envs")
        hosts += (
            on_trial(
                closing.enter_context(env_sources.open_envs(env, loop.num_envs, loop.env.spec))
            )
            for _ in members.numbers[1:]
        )
        why = f"the sweep has {len(members)} members" if members.sweep else f"seeds is {call.seeds}"
        env_sources.check_apart([member for envs in hosts for member in envs.members], why)

    # A NaN would surely spoil the weights, but a user's own network may expect some.
    for envs in hosts if is_built_in and not configs.has_network(vars(config)) else ():
        envs.insist_on_finite()

    apart = call.episodes is not None and len(members) > 1
    stepped = [[envs] for envs in hosts] if apart else [hosts] if hosts else []
    source, eval_env = call.eval_env, None
    if call.eval_episodes and source is None:
        source = copies.another(env)
    if call.eval_episodes and source is not None:
        count = _eval_copies(call, hosts) if source is env and hosts else 1
        eval_env = open_eval_env(source, loop.env.spec, hosts, count, closing)
        stepped += [[eval_env]] if count > 1 else []
        if call.eval_env is not None:
            _check_wrappers(eval_env, stored, is_trained_in=False)
    start = staleness.initialized(algorithm.init, loop.env.spec, config)
    staleness.notice_online(loop, config, start)
    starts = _starts(call, loop.env.spec, config, members)
    data = _given_data(call, loop, config)
    return Setup(
        config=config,
        notes=resolved.notes,
        members=members,
        env=env,
        eval_env=eval_env,
        runners=functools.partial(OnlineRunners, algorithm.init, loop, starts, data, hosts, apart),
        described={
            "env": descriptions.describe_env(hosts[0] if hosts else env),
            "loop": {name: getattr(loop, name) for name in SCHEDULE},
            **({} if hosts else descriptions.describe_spaces(loop.env.spec)),
            "info": {"chosen": list(info_keys), "logged": list(logged)},
            "given": resolved.given,
        },
        live=hosts[0].members[0] if hosts else None,
        stepped=stepped,
        info_keys=info_keys,
        num_envs=loop.num_envs,
        idle_turns=learner.turns(loop, max(loop.warmup, getattr(config, "batch_size", 0))),
        tuned_steps=resolved.steps,
    )


def offline(call: Arguments, stored: Stored, closing: contextlib.ExitStack) -> Setup:
    """A run that learns from data, and takes its spaces from the env that it is evaluated in."""
    algorithm, env = call.algorithm, call.env
    data: Any = call.data
    check_data(data)
    if isinstance(data, Mapping):
        data = as_read(data, getattr(algorithm, "DATASETS", {}))
    data = _with_slots(data, descriptions.spec_in(stored))
    eval_env: Any = None
    if env is not None and env_sources.is_hosted(env):
        count = min(max(call.eval_episodes, 1), _EVAL_ENVS) if isinstance(env, str) else None
        eval_env = closing.enter_context(
            env_sources.open_envs(env, count, descriptions.spec_in(stored))
        )
        _check_wrappers(on_trial(eval_env), stored, is_trained_in=False)
        as_copies(eval_env)
    elif env is not None:
        eval_env = env = current(env)
    if eval_env is not None:
        data = _with_spec("data", data, eval_env.spec)
    elif isinstance(learned_in := getattr(call.state, "spec", None), Spec):
        data = _with_spec("data", data, learned_in, "state")
    elif not stored:
        _check_settled(data)
    if isinstance(data, Mapping):
        data = aligned("data", data)
    spec = (next(iter(data.values())) if isinstance(data, Mapping) else data).spec
    held_out = scored = None
    if call.held_out is not None:
        data, scored = split(data, call.held_out)
    resolved = resolution.resolve(call, stored, spec, data=_with_masks(data))
    config, members = _members(call, resolved.config)
    fingerprint = Fingerprint.of(data) if isinstance(data, Episodes) else None
    if scored is not None:
        scored = _with_masks(scored)
        held_out = HeldOut(algorithm, config, scored, call.held_out, fingerprint, call.keep_best)

    loop = Offline(algorithm, _with_masks(data), config, stream=call.stream)
    notice_edits(loop, config, staleness.initialized(algorithm.init, spec, config))
    check_same_batches(algorithm, config, members.sweep, loop._prepare.data)
    starts = _starts(call, spec, config, members)
    where = {} if eval_env is None else {"env": descriptions.describe_env(eval_env)}
    # A fingerprint reads all the data, and only a saved run is ever compared with one.
    source = {} if call.out is None else descriptions.describe_data(data, spec)
    size, batch_size = (getattr(loop._feed.sampler, name, None) for name in ("size", "batch_size"))
    epoch = -(-size // batch_size) if size and batch_size else None
    return Setup(
        config=config,
        notes=resolved.notes,
        members=members,
        env=env,
        eval_env=eval_env if call.eval_episodes else None,
        runners=functools.partial(OfflineRunners, algorithm.init, loop, spec, starts),
        described={**where, "data": source, "loop": {}, "given": resolved.given},
        stepped=[[eval_env]] if isinstance(eval_env, HostEnvs) else (),
        info_keys=tuple(call.info_keys),
        held_out=held_out,
        tuned_steps=resolved.steps,
        learned_from=fingerprint,
        reading=data._table.reading if isinstance(data, Episodes) and data._table else None,
        batch_size=batch_size,
        epoch=loop._shards.epoch if loop._shards else epoch,
    )


def _open_host(call: Arguments, stored: Stored, closing: contextlib.ExitStack) -> HostEnvs:
    """The first member's envs. An id or a function gives as many as suit the run."""

    def suited(first: Any) -> int:
        known = resolution.Known(name_of(first), conventions.time_limit_of(first))
        return resolution.suited_envs(call, known)

    env, like = call.env, descriptions.spec_in(stored)
    count = call.num_envs if env_sources.is_instance(env) else resolution.num_envs(call, stored)
    envs = on_trial(closing.enter_context(env_sources.open_envs(env, count, like, suited)))
    if isinstance(envs, TeamEnvs):
        envs.read_state(False)  # Until the config is known.
    if not envs.is_settled:
        _first_observation(envs, call.seed)  # Training starts on this same reset.
    _check_wrappers(envs, stored, is_trained_in=True)
    for name in envs.left_out:
        say(f"{name} is text, and is left out.")
    return envs


def _eval_copies(call: Arguments, hosts: Sequence[HostEnvs]) -> int:
    """How many envs share evaluation's episodes. `workers` must change no bit, so has no say."""
    if not isinstance(first := hosts[0], SingleEnvs) or first.vector is not None:
        return 1
    most = _EVAL_ENVS if copies.is_standard(first.members[0]) else len(hosts) * first.num_envs
    return min(most, call.eval_episodes, _EVAL_ENVS)


def _from_clone(call: Arguments, spec: Spec, config: Any) -> Any:
    """Each member's first state, with an actor that acts as the cloned `state` does."""
    inheritance.check_spaces(call.state, spec)
    config, members = _members(call, config)
    keys = jax.vmap(lambda seed: Keys.of(seed).state)(np.array(members.numbers, np.int32))
    each, clones = members.configs(config), inheritance.for_each(call.state, members)
    states = jax.vmap(call.algorithm.from_clone)(keys, clones, each)
    for name in members.sweep:
        if not np.array_equal(used := getattr(states.config, name), getattr(each, name)):
            raise ValueError(f"from a clone, sweep's {name} must be at most {np.max(used):g}")
    return states


def _given_data(call: Arguments, loop: Learner, config: Any) -> GivenData:
    filling = None if call.prefill is None else prefill.arranged(loop, config, call.prefill)
    if call.prior is None:
        return GivenData(filling, None)
    return GivenData(filling, prior.Given.of(loop, config, call.prior, call.share_of_prior))


def _first_observation(envs: HostEnvs, seed: int) -> Any:
    """This reset is also the one that a fresh run starts on."""
    return envs.begin(first_env_seed(Keys.of(seed).loop, envs.num_envs)).observation


def _with_goal_rules(
    hosted: Hosted,
    buffer: HindsightBuffer,
    call: Arguments,
    envs: HostEnvs,
    closing: contextlib.ExitStack,
) -> Hosted:
    """Adds those of the env's rules that the buffer lacks."""
    shown = _first_observation(envs, call.seed)
    judge = goals.judge(call.env, envs.members[0], shown, closing)
    if buffer.reward is None:
        goals.check_rewards(envs.members[0], judge)
        earned = goals.rule(judge, "compute_reward", np.float32, shown)
    else:
        earned = goals.other_reward(buffer.reward, envs.members[0], judge, shown)
    hosted = hosted.replace(compute_reward=earned)
    if buffer.terminated is None:
        ends = goals.rule(judge, "compute_terminated", np.bool_, shown)
        hosted = hosted.replace(compute_terminated=ends)
    return hosted


def _check_wrappers(envs: Any, stored: Stored, *, is_trained_in: bool) -> None:
    """A run that has begun goes on in the env that it began in."""
    if isinstance(envs, HostEnvs) and not stored:
        conventions.check_wrappers(envs.members[0], is_trained_in=is_trained_in)


def _check_settled(data: Any) -> None:
    for part in data.values() if isinstance(data, Mapping) else [data]:
        if isinstance(part, Episodes) and summaries.may_be_discrete(part._record):
            raise ValueError(f"data: {summaries.WHOLE_FLOATS}")


def _with_masks(data: Any) -> Any:
    if isinstance(data, Episodes):
        return data._with_masks()
    return data if isinstance(data, OnDisk) else {k: _with_masks(own) for k, own in data.items()}


def _with_slots(data: Any, begun: Spec | None) -> Any:
    """A table with the inputs for its features that the run began with."""
    if isinstance(data, Mapping):
        return {key: _with_slots(own, begun) for key, own in data.items()}
    own, kept = data.spec.observation, begun and begun.observation
    if not (
        isinstance(data, Episodes) and isinstance(own, Features) and isinstance(kept, Features)
    ):
        return data
    if (own.names, own.categories) != (kept.names, kept.categories):
        return data
    return data._replace(spec=dataclasses.replace(data.spec, observation=kept))


def _with_spec(name: str, data: Any, spec: Spec, owner: str = "env") -> Any:
    if isinstance(data, Mapping):
        return {key: _with_spec(f"{name}[{key!r}]", own, spec, owner) for key, own in data.items()}
    try:
        return data._with_spec(spec) if isinstance(data, OnDisk) else data.with_spec(spec)
    except ValueError as error:
        raise ValueError(f"{name} does not fit {owner}: {error}") from None


def _members(call: Arguments, config: Any) -> tuple[Any, Members]:
    """The first member's config, and all members."""
    seeds = list(range(call.seed, call.seed + call.seeds))
    sweep = checked_sweep(call.sweep, config)
    if (count := call.seeds * math.prod(map(len, sweep.values()))) > LIMITS["seeds"]:
        raise ValueError(f"seeds × sweep is {count:,} members; the limit is {LIMITS['seeds']:,}")
    members = Members(seeds, sweep)
    return members.config_of(config, members.points[0]), members


def _starts(call: Arguments, spec: Spec, config: Any, members: Members) -> Start:
    starts = Start(np.array(members.numbers, np.int32), members.configs(config), {})
    if call.state is None:
        return starts
    fresh = jax.vmap(functools.partial(first_state, call.algorithm.init, spec))
    template = jax.eval_shape(fresh, starts)
    return starts._replace(learned=inheritance.learned(call.state, template, members))
