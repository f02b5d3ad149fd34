"""`jaxrl train`."""

import argparse
import dataclasses
import inspect
import math
import pathlib
import typing
from typing import Any, Literal

import jax
import tyro

import jaxrl
from jaxrl._helpers import figures
from jaxrl._helpers.checks import ours
from jaxrl.algorithms import BUILT_IN, tuned
from jaxrl.cli import data_flags, lookup, machine, results
from jaxrl.envs.host import atari
from jaxrl.experiment.history import summaries
from jaxrl.experiment.run import history_of
from jaxrl.experiment.storage.descriptions import describe_algorithm
from jaxrl.experiment.storage.folder import Folder


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Train(machine.Machine):
    """Trains an algorithm. Settings that you leave out are the tuned ones for the env, if any.

    Attributes:
        env: An env's id, or a function or class that makes one, as module:name or file.py:name.
            With --data, it is for evaluation.
        wrappers: Wrappers for it, innermost first, as in: FlattenObservation 'TimeLimit(200)'
            mine.py:Shaped. A bare name is gymnasium's.
        tuned: Whether to use the tuned settings for the env, if there are any.
        adapt: Whether, where none are used, settings follow the env or the data, and the budget.
        steps: Total env steps per seed; with --data, updates. With the same --out, a larger total
            continues the run.
        seed: The first seed.
        seeds: How many seeds train at once.
        sweep: Values of the config's numbers, as in: learning_rate=1e-3,3e-4 discount=0.9,0.99.
        state: The folder of a run whose trained state to start from. Its config gives the defaults.
            A run of bc starts the actor of ppo or sac, which keep their own defaults.
        best: Start from the state that the run of --state kept as its best, and not its last.
        fork: The folder of a run to go on from, with its replay and history, and its settings but
            for those that you give.
        out: The folder for the settings, history and checkpoint.
        allow_edits: Go on with the run in --out although its code or its wrappers have changed.
        plot: An image file for the learning curve.
        eval_every: Steps between evaluations; by default a twentieth of --steps.
        eval_episodes: The episodes of each evaluation; 0 for none.
        eval_max_steps: Where an episode of evaluation is cut.
        info_keys: Numbers in the env's info whose values at the ends of episodes are logged.
        checkpoint_every: Steps between checkpoints; by default one each minute.
        keep_best: A key of the history, by which each seed's best state is kept. One of your own
            needs max: or min: before it.
        keep_at: Steps, or epochs or episodes, at which the state is kept too.
        patience: Stop once --keep-best has not improved in this many evaluations.
        progress: Whether to show a progress bar.
        json: Print the last rows of history as JSON.
    """

    env: str | None = None
    wrappers: tuple[str, ...] = ()
    tuned: bool = True
    adapt: bool = True
    steps: int | None = None
    seed: int = 0
    seeds: int = 1
    sweep: tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]] = ()
    state: pathlib.Path | None = None
    best: bool = False
    fork: pathlib.Path | None = None
    out: pathlib.Path | None = None
    allow_edits: bool = False
    plot: pathlib.Path | None = None
    eval_every: int | None = None
    eval_episodes: int = 10
    eval_max_steps: int = 100_000
    info_keys: tuple[str, ...] = ()
    checkpoint_every: int | None = None
    keep_best: str | None = None
    keep_at: tuple[int, ...] = ()
    patience: int | None = None
    progress: bool = True
    json: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class _InEnv:
    """The flags of an algorithm that learns in an env.

    Attributes:
        episodes: Total episodes per seed, in place of --steps. The intervals then count episodes.
        num_envs: How many envs step together.
        warmup: Env steps of random actions before the first update.
        num_updates: The updates in a round.
    """

    episodes: int | None = None
    num_envs: int | None = None
    warmup: int | None = None
    num_updates: int | None = None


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
        data: A data file, or a Minari dataset's folder.
        stream: Keep the data on the host, even if it would fit the device.
    """

    data: pathlib.Path | None = None
    stream: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OnOneDataset:
    """The flags of an algorithm that learns from one dataset.

    Attributes:
        epochs: Total passes over the data, in place of --steps. The intervals then count epochs.
        held_out: A share of the episodes, or another file, to score after each iteration.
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


def train(argv: list[str]) -> None:
    """Runs the command."""
    parser = argparse.ArgumentParser(
        prog="jaxrl train", epilog="For the options, run: jaxrl train dqn --help"
    )
    parser.add_argument(
        "algorithm", help=f"one of {', '.join(sorted(BUILT_IN))}; or your own file or module"
    )
    _train(parser.parse_args(argv[:1]).algorithm, argv[1:])


def _train(name: str, argv: list[str]) -> None:
    # The env decides the defaults that --help shows. Only the flags that were typed go to `train`.
    early = argparse.ArgumentParser(prog="jaxrl", add_help=False, allow_abbrev=False)
    early.add_argument("--env")
    algorithm, id = lookup.algorithm(name), early.parse_known_args(argv)[0].env
    preset = tuned(algorithm, id) if id else None
    config = preset.config if preset else algorithm.Config()

    flags, ways = _config_flags(config), {"sampler": _OnData, "buffer": _InEnv}
    bases = (*(way for function, way in ways.items() if hasattr(algorithm, function)), _Train)
    defaults: dict[str, Any] = {}
    if len(bases) == 2:
        defaults["env" if _InEnv in bases else "data"] = tyro.MISSING
    if expert := getattr(algorithm, "DATASETS", {}).get("expert"):
        bases, defaults["expert"] = (_Imitating, *bases), tyro.MISSING
    elif _OnData in bases:
        bases = _OnOneDataset, *bases
    if _InEnv in bases and hasattr(config, "buffer_size"):
        bases = _Replaying, *bases
    if "target_return" in inspect.signature(algorithm.policy).parameters:
        bases = _Conditioned, *bases
    command: Any = dataclasses.make_dataclass(
        "Train", [("config", flags)], bases=bases, frozen=True, kw_only=True
    )
    command.__doc__ = _Train.__doc__
    typed = _typed(argv, command, flags)
    default = command(config=flags(), **defaults)
    options = dataclasses.asdict(
        tyro.cli(command, args=argv, default=default, prog=f"jaxrl train {name}")
    )

    plot, as_json, best, fork = map(options.pop, ("plot", "json", "best", "fork"))
    if fork is not None and options["state"] is not None:
        raise ValueError("give --fork or --state, and not both")
    if best and options["state"] is None:
        raise ValueError("--best needs --state; to keep this run's best state, give --keep-best")
    if plot is not None:
        figures.check_format("--plot", plot)
    options["sweep"] = lookup.numbers("--sweep", sum(options["sweep"], ()), "discount=0.9,0.99")
    machine.set_up(options, options["seeds"] * math.prod(map(len, options["sweep"].values())))
    earlier = fork or options["state"] or options["out"]
    if options["state"] is not None:
        options["state"] = _state_in(options["state"], best, algorithm)
    wrappers = options.pop("wrappers")
    if wrappers and options.get("data") is None:  # They go around a game's usual preprocessing.
        id = atari.preprocessed_id(id or "") or id
    options["env"] = lookup.env(id, wrappers)
    options["config"] = {name: x for name, x in options["config"].items() if name in typed}
    how = data_flags.pop_reading(options)
    read = data_flags.on_disk if options.pop("on_disk", False) else data_flags.load
    if options.get("data") is not None:
        is_whole = read is data_flags.load
        own = data_flags.as_in_run(earlier, options["data"], how) if is_whole else how
        options["data"] = read(options["data"], env=options["env"], **own)
    for other in ("held_out", "prefill", "prior"):
        if isinstance(options.get(other), pathlib.Path):
            own = data_flags.as_in_run(earlier, options[other], how)
            options[other] = data_flags.load(options[other], env=options["env"], **own)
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
        raise ValueError("--columns, --actions, --endings and --out-of-bounds need --data")

    if options["out"] is not None:
        if not options["allow_edits"]:
            lookup.check_wrappers(options["out"], wrappers)
        options["loggers"].append(lookup.WrapperNote(wrappers))
    try:
        with data_flags.plain_warnings():
            run = (
                _forked(fork, algorithm, options, argv)
                if fork
                else jaxrl.train(algorithm, **options)
            )
    except OSError as error:
        if hasattr(error, "run") and not as_json and jax.process_index() == 0:
            _report(error.run, plot, as_json)
        raise
    if jax.process_index() == 0:
        _report(run, plot, as_json)


def _forked(folder: pathlib.Path, algorithm: Any, options: Any, argv: list[str]) -> jaxrl.Run:
    """The run keeps every option that has no flag."""
    flags = (word[2:].partition("=")[0].replace("-", "_") for word in argv if word[:2] == "--")
    names = {"config", "loggers", *(flag.removeprefix("no_") for flag in flags)}
    changes = {name: value for name, value in options.items() if name in names}
    return lookup.run(str(folder), False, algorithm).fork(**changes)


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


def _state_in(folder: pathlib.Path, best: bool, algorithm: Any) -> Any:
    """A saved run's state: of this algorithm, or a clone that starts its actor."""
    stored, name = (
        Folder(folder).read_settings()["algorithm"],
        describe_algorithm(algorithm)["name"],
    )
    if stored["name"] != name and not hasattr(algorithm, "from_clone"):
        raise ValueError(f"--state is a run of {stored['name']}, and not of {name}")
    return lookup.run(folder, best, algorithm if stored["name"] == name else None).state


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


def _report(run: jaxrl.Run, plot: pathlib.Path | None, as_json: bool) -> None:
    lines = summaries.members(history_of(run))
    if len(run.members) > max(len(run.failed), 1) and "evaluation/return_mean" in run.latest[0]:
        lines.append(str(jaxrl.compare(run)))
    lines += [f"Run: {run.out}"] * (run.out is not None)
    document = {"run": run.out, "steps": run.steps, "latest": run.latest, "plot": plot}
    if not as_json:
        print(*lines, sep="\n")
    if plot is not None:
        run.plot(path=plot)
    if not as_json and plot is not None:
        print(f"Learning curve: {plot}")
    elif as_json:
        results.show("", document, as_json=True)
