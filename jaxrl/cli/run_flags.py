"""The flags that say what is trained, which `jaxrl train` and `jaxrl tune` share."""

import argparse
import dataclasses
import inspect
import pathlib
import typing
from typing import Any, Literal

import tyro

from jaxrl._helpers.checks import ours
from jaxrl.algorithms import BUILT_IN, tuned
from jaxrl.cli import data_flags, lookup, machine, setting_flags
from jaxrl.envs.host import atari


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(machine.Machine):
    """The flags of every algorithm.

    Attributes:
        env: An env's id, or a function or class that makes one, as module:name or file.py:name.
            With --data, it is for evaluation.
        wrappers: Wrappers for it, innermost first, as in: FlattenObservation 'TimeLimit(200)'
            mine.py:Shaped. A bare name is gymnasium's.
        tuned: Whether to use the tuned settings for the env, if there are any.
        adapt: Whether, where none are used, settings follow the env or the data, and the budget.
        steps: Total env steps per seed; with --data, updates.
        schedules: Numbers that follow the steps: linearly between some, or by a function, as in:
            entropy_weight=0:0.01,50000:0 env.gravity=mine.py:harder.
        allow_edits: Go on with what is in --out although its code or its wrappers have changed.
        eval_episodes: The episodes of each evaluation; 0 for none.
        eval_max_steps: Where an episode of evaluation is cut.
        info_keys: Numbers in the env's info whose values at the ends of episodes are logged.
        checkpoint_every: Steps between checkpoints; by default one each minute.
        progress: Whether to show a progress bar.
    """

    env: str | None = None
    wrappers: tuple[str, ...] = ()
    tuned: bool = True
    adapt: bool = True
    steps: int | None = None
    schedules: setting_flags.Words = ()
    allow_edits: bool = False
    eval_episodes: int = 10
    eval_max_steps: int = 100_000
    info_keys: tuple[str, ...] = ()
    checkpoint_every: int | None = None
    progress: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class _InEnv:
    """The flags of an algorithm that learns in an env.

    Attributes:
        episodes: Total episodes per seed, in place of --steps. The intervals then count episodes.
        num_envs: How many envs step together.
        warmup: Env steps of random actions before the first update.
        num_updates: The updates in a round.
        opponent: In a game for two, the word random or a run's folder; by default it plays itself.
        eval_opponent: Likewise in evaluation; by default --opponent, or random.
    """

    episodes: int | None = None
    num_envs: int | None = None
    warmup: int | None = None
    num_updates: int | None = None
    opponent: str | None = None
    eval_opponent: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Replaying:
    """The flags of an algorithm that does not wait for whole rollouts.

    Attributes:
        prefill: A data file whose episodes go into the replay buffer first.
        prior: A data file from which a share of every batch is drawn.
        prior_share: That share; by default a half.
        update_every: Steps of the envs from one round of updates to the next.
    """

    prefill: pathlib.Path | None = None
    prior: pathlib.Path | None = None
    prior_share: float | None = None
    update_every: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OnData(data_flags.Reading):
    """The flags of an algorithm that learns from data.

    Attributes:
        data: A data file, or a Minari or LeRobot dataset's folder.
        stream: Keep the data on the host, even if it would fit the device.
    """

    data: pathlib.Path | None = None
    stream: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OnOneDataset:
    """The flags of an algorithm that learns from one dataset.

    Attributes:
        epochs: Total passes over the data, in place of --steps. The intervals then count epochs.
        held_out: A share of the episodes, another file, or with --split another split, to score
            after each iteration.
        on_disk: Leave --data in its files, and read a part at a time. It may be a pattern.
    """

    epochs: int | None = None
    held_out: float | pathlib.Path | None = None
    on_disk: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Conditioned:
    """The flag of an algorithm whose policy aims for a return.

    Attributes:
        target_returns: The returns to ask of the policy in each evaluation.
    """

    target_returns: tuple[float, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Imitating:
    """The flag of an algorithm that learns from two datasets.

    Attributes:
        expert: The demonstrations, in any form that --data takes. --data is then the unlabelled
            data, and --endings and --out-of-bounds hold for both.
    """

    expert: pathlib.Path | None = None


def parse(command: str, own: type[Task], argv: list[str]) -> tuple[Any, dict[str, Any]]:
    """The algorithm and the flags, given a command's name and the class of its own flags."""
    parser = argparse.ArgumentParser(
        prog=f"jaxrl {command}", epilog=f"For the options, run: jaxrl {command} dqn --help"
    )
    parser.add_argument(
        "algorithm", help=f"one of {', '.join(sorted(BUILT_IN))}; or your own file or module"
    )
    name, argv = parser.parse_args(argv[:1]).algorithm, argv[1:]
    # The env decides the defaults that --help shows. Only the flags that were typed go to `train`.
    early = argparse.ArgumentParser(prog="jaxrl", add_help=False, allow_abbrev=False)
    early.add_argument("--env")
    algorithm, id = lookup.algorithm(name), early.parse_known_args(argv)[0].env
    preset = tuned(algorithm, id) if id else None
    config = preset.config if preset else algorithm.Config()

    flags, ways = _config_flags(config), {"sampler": _OnData, "buffer": _InEnv}
    bases = (*(way for function, way in ways.items() if hasattr(algorithm, function)), own)
    defaults: dict[str, Any] = {}
    if len(bases) == 2:
        defaults["env" if _InEnv in bases else "data"] = tyro.MISSING
    if getattr(algorithm, "DATASETS", {}).get("expert"):
        bases, defaults["expert"] = (_Imitating, *bases), tyro.MISSING
    elif _OnData in bases:
        bases = _OnOneDataset, *bases
    if _InEnv in bases and hasattr(config, "buffer_size"):
        bases = _Replaying, *bases
    if "target_return" in inspect.signature(algorithm.policy).parameters:
        bases = _Conditioned, *bases
    every: Any = dataclasses.make_dataclass(
        "Flags", [("config", flags)], bases=bases, frozen=True, kw_only=True
    )
    every.__doc__ = own.__doc__
    typed = _typed(argv, every, flags)
    default = every(config=flags(), **defaults)
    options = dataclasses.asdict(
        tyro.cli(every, args=argv, default=default, prog=f"jaxrl {command} {name}")
    )
    options["config"] = {name: x for name, x in options["config"].items() if name in typed}
    return algorithm, options


def open_inputs(algorithm: Any, options: dict[str, Any], earlier: pathlib.Path | None) -> None:
    """Turns the flags that name envs, functions and files into those. `earlier` may hold a run."""
    id, expert = options["env"], getattr(algorithm, "DATASETS", {}).get("expert")
    options["schedules"] = setting_flags.schedules(options["schedules"])
    wrappers = options.pop("wrappers")
    if wrappers and options.get("data") is None:  # They go around a game's usual preprocessing.
        id = atari.preprocessed_id(id or "") or id
    options["env"] = lookup.env(id, wrappers)
    for name in options.keys() & {"opponent", "eval_opponent"}:
        options[name] = lookup.opponent(options[name])
    how = data_flags.pop_reading(options)
    read = data_flags.on_disk if options.pop("on_disk", False) else data_flags.load
    if how["split"] and isinstance(other := options.get("held_out"), pathlib.Path):
        path, split = (other, None) if other.exists() else (options["data"], str(other))
        options["held_out"] = data_flags.load(path, env=options["env"], **how | {"split": split})
    if options.get("data") is not None:
        is_whole = read is data_flags.load
        own = data_flags.as_in_run(earlier, options["data"], how) if is_whole else how
        options["data"] = read(options["data"], env=options["env"], **own)
    for name in ("held_out", "prefill", "prior"):
        if isinstance(options.get(name), pathlib.Path):
            own = data_flags.as_in_run(earlier, options[name], how)
            options[name] = data_flags.load(options[name], env=options["env"], **own)
    if expert:
        # Actions that are not read need not fit the env.
        fit = {"env": options["env"]} if expert == "actions" else {"out_of_bounds": None}
        shown = data_flags.load(options.pop("expert"), **how | fit)
        options["data"] = {"offline": options["data"], "expert": shown}
    options["stream"] = options.get("stream") or None
    if options.get("env") is None and options.get("data") is None:
        raise ValueError("--env is needed, or --data")
    if all(options.get(name) is None for name in ("data", "prefill", "prior")) and any(
        how.values()
    ):
        raise ValueError("--columns, --actions, --split, --endings and --out-of-bounds need --data")

    if options["out"] is not None:
        if not options["allow_edits"]:
            lookup.check_wrappers(options["out"], wrappers)
        options["loggers"].append(lookup.WrapperNote(wrappers))


def _typed(argv: list[str], command: Any, config: Any) -> set[str]:
    """The config's settings that have a flag. One in another library's words is answered."""
    arguments, settings = ([f.name for f in dataclasses.fields(x)] for x in (command, config))
    typed = set()
    for flag in (word.partition("=")[0] for word in argv if word.startswith("--")):
        place, _, name = flag[2:].replace("-", "_").rpartition(".")
        known = settings if place else arguments
        if name in known or (name := name.removeprefix("no_")) in known:
            typed |= {name} if place else set()
        elif meant := ours(name, arguments) or ((own := ours(name, settings)) and f"config.{own}"):
            raise ValueError(f"there is no flag {flag}; did you mean --{meant.replace('_', '-')}?")
    return typed


def _config_flags(config: Any) -> type:
    """A dataclass of those of a config's fields that can be typed, with its values as defaults."""
    fields = []
    for name, hint in typing.get_type_hints(type(config)).items():
        options = typing.get_args(hint) if typing.get_origin(hint) is typing.Union else [hint]
        names = [option for option in options if typing.get_origin(option) is Literal]
        plain = (bool, int, float, str, bool | None, int | None, float | None)
        if names or hint in plain or typing.get_origin(hint) is tuple:
            default = dataclasses.field(default=getattr(config, name))
            kind = (names[0] | None if type(None) in options else names[0]) if names else hint
            fields.append((name, kind, default))
    flags = dataclasses.make_dataclass("Config", fields, frozen=True)
    flags.__doc__ = type(config).__doc__
    return flags
