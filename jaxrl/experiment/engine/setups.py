"""From the arguments of `train` to a loop: in an env, or on data."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.limits import check_host_envs
from jaxrl.algorithms.parts import configs
from jaxrl.data import Episodes, HindsightBuffer
from jaxrl.data.fingerprints import Fingerprint
from jaxrl.envs import infos, parameters
from jaxrl.envs.host import conventions, copies, env_sources, goals
from jaxrl.envs.host.live import HostEnvs, SingleEnvs, TeamEnvs, name_of
from jaxrl.envs.registry import current, identify, resolve, time_limit_of
from jaxrl.experiment.engine import fitted_data, inheritance, resolution, variations
from jaxrl.experiment.engine.arguments import SCHEDULE, Arguments
from jaxrl.experiment.engine.compiled import GivenData, Keys, Start, first_state
from jaxrl.experiment.engine.console import say
from jaxrl.experiment.engine.devices import Devices
from jaxrl.experiment.engine.held_out import HeldOut, split
from jaxrl.experiment.engine.resolution import Stored
from jaxrl.experiment.engine.runners import OfflineRunners, OnlineRunners, Runners
from jaxrl.experiment.engine.schedules import Schedules
from jaxrl.experiment.engine.scorer import as_copies, open_eval_env
from jaxrl.experiment.engine.variations import Effects
from jaxrl.experiment.engine.workers.trial import on_trial
from jaxrl.experiment.history.sweeps import OF_ENV, Members, of_config, of_env, plain, settings_text
from jaxrl.experiment.storage import descriptions
from jaxrl.loops import learner, opponents, prefill, prior, staleness, usage
from jaxrl.loops.host.online import Hosted, HostOnline, first_env_seed
from jaxrl.loops.learner import Learner
from jaxrl.loops.offline import Offline, check_data, epoch_of, notice_edits
from jaxrl.loops.online import Online
from jaxrl.settings import as_arrays
from jaxrl.types import Spec

# The most copies of a gymnasium env that are made for evaluation.
_EVAL_ENVS = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """What `train` needs to know of either kind of run.

    Attributes:
        config: The whole config; in a sweep, the first member's.
        notes: What to say of the settings that were chosen.
        members: The seeds and the sweep.
        schedules: The settings that follow the steps.
        effects: Where the config's numbers count.
        env_numbers: Each member's values of those of the env that are swept, if any are.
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
    schedules: Schedules
    effects: Effects
    env_numbers: dict[str, Any] | None = None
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


def of(call: Arguments, stored: Stored, closing: contextlib.ExitStack) -> Setup:
    """That for `train`'s arguments, and the stored settings of any run that goes on."""
    is_compiled = call.data is None and not env_sources.is_hosted(call.env)
    variations.check_names(call, is_compiled=is_compiled)
    return (_online if call.data is None else _offline)(call, stored, closing)


def _online(call: Arguments, stored: Stored, closing: contextlib.ExitStack) -> Setup:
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
        env = resolve(env)
        loop = Online(algorithm, _in_training(call)(env))
        logged = infos.reported_keys(loop.env, info_keys)
        known = resolution.Known(identify(env), time_limit_of(env))
    resolved = resolution.resolve(call, stored, loop.env.spec, known)
    if list(info_keys) == info.get("chosen"):  # Its checkpoint has a place for just these.
        logged = tuple(info["logged"])

    config = resolved.config
    if inheritance.is_clone_for(algorithm, call.state):
        call = call.replace(state=_from_clone(call, loop.env.spec, config))
        settings = inheritance.settings_of(call.state, call.members.values)
        config = dataclasses.replace(config, **settings)
    config, members = variations.members(call, config)
    is_built_in = isinstance(config, configs.Config)
    if is_built_in:
        configs.check_online(config, is_trained=call.state is not None or "state" in stored)
    reads_state = not is_built_in or config.overrides or config.global_critic
    if hosts and isinstance(hosts[0], TeamEnvs) and reads_state:
        hosts[0].read_state(True)
        loop = loop.replace(env=loop.env.replace(spec=hosts[0].spec))
    needed = tuple(algorithm.info_keys(config)) if hasattr(algorithm, "info_keys") else ()
    if hosts:
        read = tuple(dict.fromkeys([*info_keys, *needed]))
        loop = loop.replace(env=loop.env.replace(info_keys=read, needed=needed))
    else:
        infos.check_needed(env, needed)
    if hosts and isinstance(buffer := algorithm.buffer(config, loop.env.spec), HindsightBuffer):
        loop = loop.replace(env=_with_goal_rules(loop.env, buffer, call, hosts[0], closing))
    loop = loop.replace(env=as_arrays(loop.env), info_keys=logged, **resolved.loop)
    if hosts and len(members) > 1:
        check_host_envs(len(members) * len(hosts[0].members), "seeds × sweep × num_envs")
        hosts += (
            on_trial(
                closing.enter_context(
                    env_sources.open_envs(
                        env, loop.num_envs, loop.env.spec, wrap=_in_training(call)
                    )
                )
            )
            for _ in members.numbers[1:]
        )
        why = (
            f"the sweep has {len(members)} members" if members.values else f"seeds is {call.seeds}"
        )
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
        eval_env = open_eval_env(source, loop.env.spec, hosts, count, _in_evaluation(call), closing)
        stepped += [[eval_env]] if count > 1 else []
        if call.eval_env is not None:
            _check_wrappers(eval_env, stored, is_trained_in=False)
    start = staleness.initialized(algorithm.init, loop.env.spec, config)
    staleness.notice_online(loop, config, start)
    schedules = Schedules(call.schedules, config, loop.env, loop.num_envs)
    if first := of_env(schedules.at(0)):  # The first reset comes before any turn.
        numbers = {name: parameters.checked(loop.env, name, [x])[0] for name, x in first.items()}
        loop = loop._varied(None, numbers)
    starts = _starts(call, loop.env.spec, config, members)
    starts = starts._replace(numbers=members.env_numbers(loop.env))
    data = _given_data(call, loop, config)
    return Setup(
        config=config,
        notes=resolved.notes + _of_curriculum(call, env) + _of_game(call, loop.env.spec, stored),
        members=members,
        schedules=schedules,
        effects=Effects(config, functools.cache(lambda: usage.read_online(loop, start))),
        env_numbers=starts.numbers,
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


def _offline(call: Arguments, stored: Stored, closing: contextlib.ExitStack) -> Setup:
    """A run that learns from data, and takes its spaces from the env that it is evaluated in."""
    algorithm, env = call.algorithm, call.env
    check_data(call.data)
    eval_env: Any = None
    if env is not None and env_sources.is_hosted(env):
        count = min(max(call.eval_episodes, 1), _EVAL_ENVS) if isinstance(env, str) else None
        eval_env = closing.enter_context(
            env_sources.open_envs(
                env, count, descriptions.spec_in(stored), wrap=_in_evaluation(call)
            )
        )
        _check_wrappers(on_trial(eval_env), stored, is_trained_in=False)
        as_copies(eval_env)
    elif env is not None:
        eval_env = _in_evaluation(call)(env := current(env))
    data = fitted_data.of(call, stored, None if eval_env is None else eval_env.spec)
    spec = (next(iter(data.values())) if isinstance(data, Mapping) else data).spec
    held_out = scored = None
    if call.held_out is not None:
        data, scored = split(data, call.held_out)
    resolved = resolution.resolve(call, stored, spec, data=fitted_data.with_masks(data))
    config, members = variations.members(call, resolved.config)
    fingerprint = Fingerprint.of(data) if isinstance(data, Episodes) else None
    if scored is not None:
        scored = fitted_data.with_masks(scored)
        held_out = HeldOut(algorithm, config, scored, call.held_out, fingerprint, call.keep_best)

    loop = Offline(algorithm, fitted_data.with_masks(data), config, stream=call.stream)
    notice_edits(loop, config, start := staleness.initialized(algorithm.init, spec, config))
    effects = Effects(
        config,
        functools.cache(lambda: usage.read_offline(loop, spec, start)),
        lambda own: algorithm.sampler(own, loop._prepare.data),
    )
    effects.check_swept(members.values)
    starts = _starts(call, spec, config, members)
    where = (
        {}
        if eval_env is None
        else {"env": descriptions.describe_env(eval_env if isinstance(eval_env, HostEnvs) else env)}
    )
    # A fingerprint reads all the data, and only a saved run is ever compared with one.
    source = {} if call.out is None else descriptions.describe_data(data, spec)
    return Setup(
        config=config,
        notes=resolved.notes,
        members=members,
        schedules=Schedules(call.schedules, config, None, 1),
        effects=effects,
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
        batch_size=getattr(loop._feed.sampler, "batch_size", None),
        epoch=loop._shards.epoch if loop._shards else epoch_of(loop._feed.sampler),
    )


def _of_curriculum(call: Arguments, env: Any) -> list[str]:
    """A note, if evaluation stays in the env as it was given while training's changes."""
    if call.eval_env is not None or not call.eval_episodes or not (names := of_env(call.schedules)):
        return []
    kept = settings_text({OF_ENV + name: plain(parameters.number(env, name)) for name in names})
    return [f"Evaluation does not follow the schedules, and keeps {kept}."]


def _of_game(call: Arguments, spec: Spec, stored: Stored) -> list[str]:
    """A note, if a new run has chosen whom to play."""
    if stored or call.opponents or not (spec.two_player and call.eval_episodes):
        return []
    return ["It plays itself, and is evaluated against random moves; eval_opponent sets another."]


def _in_training(call: Arguments) -> Callable[[Any], Any]:
    """What gives a game its opponent. Without one, the algorithm plays both sides."""
    return opponents.facing(call.opponent) if call.opponent is not None else lambda env: env


def _in_evaluation(call: Arguments) -> Callable[[Any], Any]:
    name = "opponent" if call.eval_opponent is None else "eval_opponent"
    return opponents.facing(getattr(call, name), name)


def _open_host(call: Arguments, stored: Stored, closing: contextlib.ExitStack) -> HostEnvs:
    """The first member's envs. An id or a function gives as many as suit the run."""

    def suited(first: Any) -> int:
        known = resolution.Known(name_of(first), conventions.time_limit_of(first))
        return resolution.suited_envs(call, known)

    env, like = call.env, descriptions.spec_in(stored)
    count = call.num_envs if env_sources.is_instance(env) else resolution.num_envs(call, stored)
    envs = on_trial(
        closing.enter_context(env_sources.open_envs(env, count, like, suited, _in_training(call)))
    )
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
    config, members = variations.members(call, config)
    keys = jax.vmap(lambda seed: Keys.of(seed).state)(np.array(members.numbers, np.int32))
    each, clones = members.configs(config), inheritance.for_each(call.state, members)
    states = jax.vmap(call.algorithm.from_clone)(keys, clones, each)
    for name in of_config(members.values):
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


def _starts(call: Arguments, spec: Spec, config: Any, members: Members) -> Start:
    starts = Start(np.array(members.numbers, np.int32), members.configs(config), {})
    if call.state is None:
        return starts
    fresh = jax.vmap(functools.partial(first_state, call.algorithm.init, spec))
    template = jax.eval_shape(fresh, starts)
    return starts._replace(learned=inheritance.learned(call.state, template, members))
