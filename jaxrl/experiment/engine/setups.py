"""From the arguments of `train` to a loop: in an env, or on data."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.limits import LIMITS, check_host_envs
from jaxrl.algorithms import Tuned, tuned
from jaxrl.algorithms.tuning import for_envs, with_room
from jaxrl.data import Episodes, HindsightBuffer, OnDisk
from jaxrl.data.mixing import aligned, as_read
from jaxrl.data.sketches import Sketch
from jaxrl.envs import infos
from jaxrl.envs.host import conventions, goals, opening
from jaxrl.envs.host.live import HostEnvs, TeamEnvs
from jaxrl.envs.registry import identify, resolve
from jaxrl.experiment.engine import inheritance, preprocessing
from jaxrl.experiment.engine.arguments import SCHEDULE, Arguments
from jaxrl.experiment.engine.compiled import GivenData, Keys, Start, first_state
from jaxrl.experiment.engine.console import say
from jaxrl.experiment.engine.devices import Devices
from jaxrl.experiment.engine.held_out import HeldOut, split
from jaxrl.experiment.engine.runners import OfflineRunners, OnlineRunners, Runners
from jaxrl.experiment.engine.scoring import open_eval_env
from jaxrl.experiment.history.sweeps import Members, check_same_batches, checked_sweep
from jaxrl.experiment.storage import descriptions
from jaxrl.loops import edits, learner, prefill, prior
from jaxrl.loops.host.online import Hosted, HostOnline, first_env_seed
from jaxrl.loops.learner import Learner
from jaxrl.loops.offline import Offline, check_data
from jaxrl.loops.online import Online
from jaxrl.settings import as_arrays
from jaxrl.types import Spec

# The most copies of a gymnasium env that are made from its id, to evaluate an offline run.
_EVAL_ENVS = 16

# The stored settings of the run that is resumed; empty for a new one.
Stored = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """What `train` needs to know of either kind of run.

    Attributes:
        config: The config, with the default filled in; in a sweep, the first member's.
        members: The seeds and the sweep.
        env: The run's env, if it has one.
        arena: The env to evaluate in, if there is to be evaluation and there is one.
        runners: A function from the devices to the members' Runners.
        described: The stored form of the env, the data and the loop.
        info_keys: The entries of `info` that the user chose.
        num_envs: The steps that one turn of the loop counts for.
        idle_turns: The turns before the first update, as far as the settings tell.
        tuned_steps: The budget of the tuned settings, if those are used.
        held_out: What scores a state on the episodes that are not learned from.
        learned_from: A sketch of the episodes that are.
        batch_size: The examples in an update from data, if the sampler tells.
        epoch: The updates that it takes to go through the data once, likewise.
    """

    config: Any
    members: Members
    env: Any
    arena: Any
    runners: Callable[[Devices], Runners]
    described: dict[str, Any]
    info_keys: tuple[str, ...] = ()
    num_envs: int = 1
    idle_turns: int = 0
    tuned_steps: int | None = None
    held_out: HeldOut | None = None
    learned_from: Sketch | None = None
    batch_size: int | None = None
    epoch: int | None = None


def online(call: Arguments, stored: Stored, closing: contextlib.ExitStack) -> Setup:
    """A run that learns in an env, given `train`'s arguments."""
    algorithm, env, eval_env = call.algorithm, call.env, call.eval_env
    schedule = {name: value for name in SCHEDULE if (value := getattr(call, name)) is not None}
    hosts: list[HostEnvs] = []
    loop: Learner
    id: str | None
    is_cloned = inheritance.is_clone_for(algorithm, call.state)
    is_tunable, copies = call.config is None and (call.state is None or is_cloned), call.num_envs
    if is_tunable and isinstance(env, str) and (preset := _preset(call, env, stored)):
        copies = copies or preset.loop.get("num_envs")
        if preset.env and stored.get("env", {}).get("name") != env.rpartition(":")[2]:
            env, eval_env = preset.env, preset.env if eval_env == env else eval_env
    info_keys = tuple(call.info_keys or stored.get("info", {}).get("chosen", ()))
    if opening.is_hosted(env):
        like = descriptions.spec_in(stored)
        hosts.append(closing.enter_context(opening.open_envs(env, copies, like)))
        is_made = isinstance(hosts[0], TeamEnvs) and not opening.is_instance(env)
        if is_made and is_tunable and not copies:  # Only now is its name known.
            preset = _preset(call, hosts[0].origin[0], stored)
            if preset and (copies := preset.loop.get("num_envs")):
                hosts[0] = closing.enter_context(opening.open_envs(env, copies, like))
        if isinstance(hosts[0], TeamEnvs):
            hosts[0].read_state(False)  # Until the config is known.
        if not hosts[0].knows_masks:
            _first_observation(hosts[0], call.seed)  # Training starts on this same reset.
        _warn_of_wrappers(hosts[0], is_trained_in=True)
        loop, id = HostOnline(algorithm, Hosted(hosts[0].spec, info_keys)), hosts[0].origin[0]
        logged = tuple(dict.fromkeys([*info_keys, infos.SUCCESS]))
        for name in hosts[0].left_out:
            say(f"{name} is text, and is left out.")
        schedule["num_envs"] = hosts[0].num_envs
    else:
        loop = Online(algorithm, env)
        env, id = loop.env, identify(loop.env)
        logged = infos.reported_keys(env, info_keys)
    if stored and "info" not in stored:  # Its checkpoint has no place for `is_success`.
        logged = info_keys

    preset = _preset(call, id, stored) if is_tunable and id else None
    if preset and preset.env:  # The env has not had the preprocessing that these are for.
        preset = None
    if preset:
        schedule = {**preset.loop, **({"warmup": 0} if is_cloned else {}), **schedule}
        if not stored:
            fitted = for_envs(preset, schedule.get("num_envs", 1))
            if isinstance(call.prefill, Episodes):
                fitted = with_room(fitted, call.prefill.steps + schedule.get("num_envs", 1))
            preset = dataclasses.replace(preset, config=fitted)
    elif call.config is not None and id:
        preprocessing.warn_of_raw_game(call.config, id)
    config = preset.config if preset else call.config
    if is_cloned:
        call = call.replace(state=_from_clone(call, loop.env.spec, config))
        config = None
    config, members = _members(call, config)
    preprocessing.check_for_env(config, is_trained=call.state is not None or "state" in stored)
    if is_tunable and not preset and not is_cloned:
        config = preprocessing.with_grid_encoder(config, stored, loop.env.spec)
        config = preprocessing.with_agent_ids(config, loop.env.spec)
    if hosts and isinstance(hosts[0], TeamEnvs) and preprocessing.reads_global_state(config):
        hosts[0].read_state(True)
        loop = loop.replace(env=loop.env.replace(spec=hosts[0].spec))
    sample = functools.partial(_first_observation, hosts[0] if hosts else env, call.seed)
    config = preprocessing.settled(config, call, stored, loop.env.spec, sample)
    if hosts and isinstance(buffer := algorithm.buffer(config, loop.env.spec), HindsightBuffer):
        source = conventions.one_in_this_process(hosts[0].members[0], closing)
        loop = loop.replace(env=_with_goal_rules(loop.env, buffer, source, sample()))
    loop = loop.replace(env=as_arrays(loop.env), info_keys=logged, **schedule)
    if hosts and len(members) > 1:
        check_host_envs(len(members) * len(hosts[0].members), "seeds × sweep × num_envs")
        hosts += (
            closing.enter_context(opening.open_envs(env, copies, loop.env.spec))
            for _ in members.numbers[1:]
        )
        why = f"the sweep has {len(members)} members" if members.sweep else f"seeds is {call.seeds}"
        opening.check_apart([member for envs in hosts for member in envs.members], why)

    for envs in hosts if preprocessing.needs_finite_observations(config) else ():
        envs.insist_on_finite()

    if call.eval_episodes and eval_env is None:
        eval_env = opening.another(env)
    arena = None
    if call.eval_episodes and eval_env is not None:
        arena = open_eval_env(eval_env, loop.env.spec, hosts, closing)
        if call.eval_env is not None:
            _warn_of_wrappers(arena, is_trained_in=False)
    starts = _starts(call, loop.env.spec, config, members)
    data = _given_data(call, loop, config)
    apart = call.episodes is not None and len(members) > 1
    return Setup(
        config=config,
        members=members,
        env=env,
        arena=arena,
        runners=functools.partial(OnlineRunners, algorithm.init, loop, starts, data, hosts, apart),
        described={
            "env": descriptions.describe_env(hosts[0] if hosts else env),
            "loop": {name: getattr(loop, name) for name in SCHEDULE},
            **({} if hosts else descriptions.describe_spaces(loop.env.spec)),
            **({"info": {"chosen": list(info_keys), "logged": list(logged)}} if logged else {}),
        },
        info_keys=info_keys,
        num_envs=loop.num_envs,
        idle_turns=learner.turns(loop, max(loop.warmup, getattr(config, "batch_size", 0))),
        tuned_steps=preset.steps if preset else None,
    )


def offline(call: Arguments, stored: Stored, closing: contextlib.ExitStack) -> Setup:
    """A run that learns from data, and takes its spaces from the env that it is evaluated in."""
    algorithm, env = call.algorithm, call.env
    data: Any = call.data
    check_data(data)
    config, members = _members(call, call.config)
    if isinstance(data, Mapping):
        data = as_read(data, getattr(algorithm, "DATASETS", {}))
    arena: Any = None
    if env is not None and opening.is_hosted(env):
        copies = min(max(call.eval_episodes, 1), _EVAL_ENVS) if isinstance(env, str) else None
        arena = closing.enter_context(opening.open_envs(env, copies, descriptions.spec_in(stored)))
        _warn_of_wrappers(arena, is_trained_in=False)
    elif env is not None:
        arena = env = resolve(env)
    if arena is not None:
        data = _with_spec("data", data, arena.spec)
    elif isinstance(learned_in := getattr(call.state, "spec", None), Spec):
        data = _with_spec("data", data, learned_in, "state")
    if isinstance(data, Mapping):
        data = aligned("data", data)
    first = next(iter(data.values())) if isinstance(data, Mapping) else data
    spec, in_memory = first.spec, first.sample if isinstance(first, OnDisk) else lambda: first
    config = preprocessing.settled(config, call, stored, spec, lambda: in_memory().observation)
    held_out = scored = None
    if call.held_out is not None:
        data, scored = split(data, call.held_out)
    sketch = Sketch.of(data) if isinstance(data, Episodes) else None
    if scored is not None:
        scored = _with_masks(scored)
        held_out = HeldOut(algorithm, config, scored, call.held_out, sketch, call.keep_best)

    loop = Offline(algorithm, _with_masks(data), config, stream=call.stream)
    check_same_batches(algorithm, config, members.sweep, loop._prepare.data)
    starts = _starts(call, spec, config, members)
    where = {} if arena is None else {"env": descriptions.describe_env(arena)}
    # A fingerprint reads all the data, and only a saved run is ever compared with one.
    source = {} if call.out is None else descriptions.describe_data(data, spec)
    size, batch_size = (getattr(loop._feed.sampler, name, None) for name in ("size", "batch_size"))
    epoch = -(-size // batch_size) if size and batch_size else None
    return Setup(
        config=config,
        members=members,
        env=env,
        arena=arena if call.eval_episodes else None,
        runners=functools.partial(OfflineRunners, algorithm.init, loop, spec, starts),
        described={**where, "data": source, "loop": {}},
        info_keys=tuple(call.info_keys),
        held_out=held_out,
        learned_from=sketch,
        batch_size=batch_size,
        epoch=loop._shards.epoch if loop._shards else epoch,
    )


def _preset(call: Arguments, id: str, stored: Stored) -> Tuned | None:
    """The tuned settings; but a run that is resumed keeps its own, which may predate those."""
    preset = tuned(call.algorithm, id)
    if preset is None or "loop" not in stored:
        return preset
    try:
        config = descriptions.rebuild_config(call.algorithm.Config, stored["config"])
    except ValueError:  # It had a config of the user's, and comparing them will say so.
        return preset
    return dataclasses.replace(preset, config=config, loop=stored["loop"])


def _from_clone(call: Arguments, spec: Spec, config: Any) -> Any:
    """Each member's first state, with an actor that acts as the cloned `state` does."""
    inheritance.check_spaces(call.state, spec)
    config, members = _members(call.replace(state=None), config)
    keys = jax.vmap(lambda seed: Keys.of(seed).state)(np.array(members.numbers, np.int32))
    configs, clones = members.configs(config), inheritance.for_each(call.state, members)
    states = jax.vmap(call.algorithm.from_clone)(keys, clones, configs)
    for name in members.sweep:
        if not np.array_equal(used := getattr(states.config, name), getattr(configs, name)):
            raise ValueError(f"from a clone, sweep's {name} must be at most {np.max(used):g}")
    return states


def _given_data(call: Arguments, loop: Learner, config: Any) -> GivenData:
    filling = None if call.prefill is None else prefill.arranged(loop, config, call.prefill)
    if call.prior is None:
        return GivenData(filling, None)
    return GivenData(filling, prior.Given.of(loop, config, call.prior, call.share_of_prior))


def _first_observation(env: Any, seed: int) -> Any:
    """In host envs, this reset is also the one that a fresh run starts on."""
    if isinstance(env, HostEnvs):
        return env.begin(first_env_seed(Keys.of(seed).loop, env.num_envs)).observation
    return env.reset(jax.random.key(seed))[1].observation


def _with_goal_rules(hosted: Hosted, buffer: HindsightBuffer, env: Any, shown: Any) -> Hosted:
    """Adds those of the env's rules that the buffer lacks."""
    if buffer.reward is None:
        hosted = hosted.replace(compute_reward=goals.rule(env, "compute_reward", np.float32, shown))
    if buffer.terminated is None:
        ends = goals.rule(env, "compute_terminated", np.bool_, shown)
        hosted = hosted.replace(compute_terminated=ends)
    return hosted


def _warn_of_wrappers(envs: Any, *, is_trained_in: bool) -> None:
    if isinstance(envs, HostEnvs):
        for doubt in conventions.doubts(envs.members[0], is_trained_in=is_trained_in):
            envs.alert(doubt, doubt)


def _with_masks(data: Any) -> Any:
    if isinstance(data, Episodes):
        return data._with_masks()
    return data if isinstance(data, OnDisk) else {k: _with_masks(own) for k, own in data.items()}


def _with_spec(name: str, data: Any, spec: Spec, owner: str = "env") -> Any:
    if isinstance(data, Mapping):
        return {key: _with_spec(f"{name}[{key!r}]", own, spec, owner) for key, own in data.items()}
    try:
        return data._with_spec(spec) if isinstance(data, OnDisk) else data.with_spec(spec)
    except ValueError as error:
        raise ValueError(f"{name} does not fit {owner}: {error}") from None


def _members(call: Arguments, config: Any) -> tuple[Any, Members]:
    """The first member's config, and all members."""
    kind = call.algorithm.Config
    if call.state is not None and not inheritance.is_kind_of(call.state.config, kind):
        raise TypeError(
            f"state is another algorithm's, from {type(call.state).__module__}; only an algorithm "
            "with from_clone, such as ppo or sac, can start from another's, and only from bc's"
        )
    if config is None:
        config = kind() if call.state is None else inheritance.config_of(call.state, call.sweep)
    elif isinstance(kind, type) and not isinstance(config, kind):
        raise TypeError(f"config must be an instance of the algorithm's Config, got {config!r}")
    edits.notice_in_config(config)
    seeds = list(range(call.seed, call.seed + call.seeds))
    sweep = checked_sweep(call.sweep, config)
    if (count := call.seeds * math.prod(map(len, sweep.values()))) > LIMITS["seeds"]:
        raise ValueError(f"seeds × sweep is {count:,} members; the limit is {LIMITS['seeds']:,}")
    members = Members(seeds, sweep)
    return dataclasses.replace(config, **members.points[0]), members


def _starts(call: Arguments, spec: Spec, config: Any, members: Members) -> Start:
    starts = Start(np.array(members.numbers, np.int32), members.configs(config), {})
    if call.state is None:
        return starts
    fresh = jax.vmap(functools.partial(first_state, call.algorithm.init, spec))
    template = jax.eval_shape(fresh, starts)
    return starts._replace(learned=inheritance.learned(call.state, template, members))
