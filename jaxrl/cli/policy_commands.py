"""`jaxrl evaluate`, `collect`, `record` and `export`, which use a saved run's policies."""

import dataclasses
import functools
import pathlib
from typing import Any, Literal

import jax
import numpy as np
import tyro

import jaxrl
from jaxrl._helpers.checks import check_size
from jaxrl.cli import data_flags, lookup, results
from jaxrl.data.files.writers import native
from jaxrl.data.summaries import counted
from jaxrl.experiment.engine.scorer import check_target_returns
from jaxrl.experiment.history.entries import OUTCOMES
from jaxrl.experiment.history.statistics import interquartile_mean
from jaxrl.experiment.history.sweeps import name_of
from jaxrl.experiment.run import history_of
from jaxrl.experiment.storage.descriptions import registered_env
from jaxrl.loops.evaluation import outcomes_text


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Saved:
    """The flags that name a saved run.

    Attributes:
        run: The run's folder.
        algorithm: Its file or module, if the algorithm was your own.
        best: Take the states that --keep-best kept, and not the last ones.
        checkpoint: Take the states that --keep-at kept at this step.
        target_return: The return to ask of a policy that takes one.
        json: Print the results as JSON.
    """

    run: tyro.conf.Positional[pathlib.Path]
    algorithm: str | None = None
    best: bool = False
    checkpoint: int | None = None
    target_return: float | None = None
    json: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OnePolicy(_Saved):
    """The flags that choose one of a run's policies.

    Attributes:
        select: The seed, and in a sweep the values, as in: seed=2 discount=0.99. By default the
            first of each.
        explore: Take the policy that explores, and not the greedy one.
        price: The reward that a unit of a metric is to cost, as in cost=0.5. `jaxrl ope --budget`
            finds it.
    """

    select: tuple[str, ...] = ()
    explore: bool = False
    price: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnItems(_OnePolicy):
    """The flags of a policy that may choose among items.

    Attributes:
        action_features: A table of items to choose among, in place of those that it learned with.
    """

    action_features: pathlib.Path | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _InEnv:
    """The flags that say where a policy plays.

    Attributes:
        env: An env, as `jaxrl train` takes it; by default the run's own.
        wrappers: Wrappers for that env, as `jaxrl train` takes them.
        opponent: In a game for two, a run's folder; by default random play.
        max_steps: Where an episode is cut.
        seed: The source of the episodes.
    """

    env: str | None = None
    wrappers: tuple[str, ...] = ()
    opponent: str | None = None
    max_steps: int = 100_000
    seed: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Evaluate(_InEnv, _Saved):
    """Plays each policy of a saved run on the same episodes, without exploration.

    Attributes:
        episodes: How many episodes each policy plays.
    """

    episodes: int = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Collect(_InEnv, _OnePolicy):
    """Saves the episodes of a policy as a dataset.

    Attributes:
        run: The run's folder; or the word random, with --env.
        out: The .npz file to write, or for Minari a new folder.
        episodes: How many episodes; by default 100.
        steps: In place of that, as many whole episodes as reach this many steps.
        format: The file's layout.
    """

    run: tyro.conf.Positional[pathlib.Path]
    out: pathlib.Path
    episodes: int | None = None
    steps: int | None = None
    format: Literal["jaxrl", "minari"] = "jaxrl"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Record(_InEnv, _OnePolicy):
    """Writes a GIF or a video of a policy.

    Attributes:
        run: The run's folder; or the word random, with --env.
        out: A file that ends in .gif, .mp4 or .webm; by default episode.gif, if that is free.
        episodes: How many episodes.
        max_steps: Where an episode is cut.
        fps: Frames a second; by default the env's own rate.
    """

    run: tyro.conf.Positional[pathlib.Path]
    out: pathlib.Path | None = None
    episodes: int = 1
    max_steps: int = 1000
    fps: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Export(OnItems):
    """Writes a policy as a file that runs without jaxrl.

    Attributes:
        out: A file that ends in .onnx; any other suffix gives JAX's own format. By default
            policy.onnx, if that is free.
    """

    out: pathlib.Path | None = None


def evaluate(argv: list[str]) -> None:
    """Runs the command."""
    flags = tyro.cli(_Evaluate, args=argv, prog="jaxrl evaluate")
    run, how = _opened(flags), _playing(flags)
    options = _options(flags, run)
    lines, members = [], []
    for label, row in zip(run.members, run.latest or [{}] * len(run.members), strict=True):
        name = name_of(label).capitalize()
        members.append(label | {"diverged": bool(row.get("diverged"))})
        if row.get("diverged"):
            lines.append(f"{name}: failed, as it had diverged")
            continue
        own = run.select(**label)
        env, policy = _env(flags, own), own.policy(**options)
        played = jaxrl.evaluate(env, policy, episodes=flags.episodes, **how)
        members[-1] |= (scores := _scores(played.returns, played.lengths))
        lines.append(f"{name}: {_in_words(scores)}")
        if played.is_game:
            outcomes = {x: float(getattr(played, x)) for x in OUTCOMES}
            members[-1] |= outcomes
            lines[-1] += f"; {outcomes_text(**outcomes)}"
    means = [member["return_mean"] for member in members if not member["diverged"]]
    overall = {}
    if len(means) > 1 and not run.sweep:
        overall["interquartile_mean"] = middle = interquartile_mean(means)
        lines.append(f"Interquartile mean of those {len(means)}: {middle:.1f}")
    results.show("\n".join(lines), {"members": members} | overall, as_json=flags.json)


def collect(argv: list[str]) -> None:
    """Runs the command."""
    flags = tyro.cli(_Collect, args=argv, prog="jaxrl collect")
    if flags.format == "jaxrl":
        native.check_place("--out", flags.out)
    episodes = 100 if flags.episodes is None and flags.steps is None else flags.episodes
    limits: Any = {"episodes": episodes, "steps": flags.steps}
    with data_flags.plain_warnings():
        env, policy = _env_and_policy(flags)
        data = jaxrl.collect(env, policy, **_playing(flags), **limits)
    data.save(flags.out, format=flags.format)
    document = {"data": flags.out, "steps": data.steps} | _scores(data.returns, data.lengths)
    results.show(f"{data}\nData: {flags.out}", document, as_json=flags.json)


def record(argv: list[str]) -> None:
    """Runs the command."""
    flags = tyro.cli(_Record, args=argv, prog="jaxrl record")
    limits: Any = {"episodes": flags.episodes, "fps": flags.fps}
    out = results.file(flags.out, "episode.gif")
    env, policy = _env_and_policy(flags)
    played = jaxrl.record(env, policy, out, **_playing(flags), **limits)
    data = jaxrl.data.Episodes.from_trajectories(played)
    scores = _scores(data.returns, data.lengths)
    text = f"{_in_words(scores).capitalize()}\nRecording: {out}"
    results.show(text, {"recording": out} | scores, as_json=flags.json)


def export(argv: list[str]) -> None:
    """Runs the command."""
    flags = tyro.cli(_Export, args=argv, prog="jaxrl export")
    out, run = results.file(flags.out, "policy.onnx"), _opened(flags)
    results.check_apart({"--out": out}, {"--action-features": flags.action_features})
    policy = _policy(flags, run)
    env = None if hasattr(policy, "spec") else run.env
    jaxrl.export(policy, out, env=env, action_features=flags.action_features)
    results.show(f"Policy: {out}", {"policy": out}, as_json=flags.json)


def policy_of(flags: _OnePolicy) -> jaxrl.Policy:
    """The policy that the flags name."""
    return _policy(flags, _opened(flags))


def _opened(flags: _Saved) -> jaxrl.Run:
    algorithm = flags.algorithm and lookup.algorithm(flags.algorithm)
    run = lookup.run(flags.run, flags.best, algorithm, flags.checkpoint)
    run._check_policy()
    return run


def _options(flags: _Saved, run: jaxrl.Run) -> dict[str, Any]:
    options = {} if flags.target_return is None else {"target_return": flags.target_return}
    check_target_returns(run.algorithm.policy, list(options.values()))
    return options


def _policy(flags: _OnePolicy, run: jaxrl.Run) -> jaxrl.Policy:
    options = _options(flags, run) | lookup.prices(run, flags.price)
    return lookup.member(run, flags.select).policy(explore=flags.explore, **options)


def _env_and_policy(flags: _Collect | _Record) -> tuple[Any, Any]:
    draws = isinstance(flags, _Record)
    if str(flags.run) != "random" or flags.run.exists():
        run = _opened(flags)
        return _env(flags, lookup.member(run, flags.select), draws), _policy(flags, run)
    for name in ("algorithm", "best", "checkpoint", "select", "price", "target_return"):
        if getattr(flags, name):
            raise ValueError(f"--{name.replace('_', '-')} needs a run's folder, and not random")
    if (env := lookup.env(flags.env, flags.wrappers, draws=draws)) is None:
        raise ValueError("a random policy needs --env")
    return env, jaxrl.random_policy(env)


def _env(flags: _InEnv, member: jaxrl.Run, draws: bool = False) -> Any:
    """The env that the flags name, or else a member's own, if that is still as it was."""
    folder = member.out or pathlib.Path()
    if flags.env is None and (wrappers := lookup.recorded_wrappers(folder)):
        raise ValueError(
            f"{folder} learned with --wrappers {wrappers}; name its --env, with those or without"
        )
    if named := lookup.env(flags.env, flags.wrappers, draws=draws):
        return named
    if member.env is not None:
        return member.env
    if (env := registered_env(history_of(member).settings)) is None:
        raise ValueError(f"--env is needed, since {folder} names no env that is registered")
    try:
        jaxrl.load(folder, env=env)
    except ValueError as error:
        raise ValueError(f"{error}\nTo play in it anyway, name it with --env") from None
    return functools.partial(env, render_mode="rgb_array") if draws else env


def _playing(flags: _InEnv) -> dict[str, Any]:
    """The arguments that `evaluate`, `collect` and `record` share."""
    check_size("--seed", flags.seed, low=0)
    key, opponent = jax.random.key(flags.seed), lookup.opponent(flags.opponent)
    return {"key": key, "opponent": opponent, "max_steps": flags.max_steps}


def _scores(returns: Any, lengths: Any) -> dict[str, Any]:
    return {
        "episodes": len(returns),
        "return_mean": float(np.mean(returns)),
        "return_std": float(np.std(returns)),
        "length_mean": float(np.mean(lengths)),
    }


def _in_words(scores: dict[str, Any]) -> str:
    return (
        f"return {scores['return_mean']:.1f} ± {scores['return_std']:.1f}, "
        f"length {scores['length_mean']:.1f}, over {counted(scores['episodes'], 'episode')}"
    )
