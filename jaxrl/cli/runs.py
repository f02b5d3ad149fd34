"""`jaxrl evaluate` and `jaxrl plot`, which read saved runs."""

import dataclasses
import pathlib
import re
from typing import Any

import jax
import numpy as np
import tyro

import jaxrl
from jaxrl._helpers import figures
from jaxrl._helpers.checks import check_size
from jaxrl.cli import naming
from jaxrl.experiment.engine.scoring import check_target_returns
from jaxrl.experiment.history.statistics import interquartile_mean
from jaxrl.experiment.history.sweeps import name_of
from jaxrl.experiment.run import history_of
from jaxrl.experiment.storage.descriptions import registered_env


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Evaluate:
    """Plays each policy of a saved run, without exploration.

    Attributes:
        run: The run's folder.
        env: An env, as `jaxrl train` takes it; by default the run's own.
        wrappers: Wrappers for that env, as `jaxrl train` takes them.
        algorithm: Its file or module, if the algorithm was your own.
        episodes: How many episodes each policy plays.
        best: Play the states that --keep-best kept, and not the last ones.
        target_return: The return to ask of a policy that takes one.
        max_steps: Where an episode is cut.
        seed: The source of the episodes, which are the same for all policies.
    """

    run: tyro.conf.Positional[pathlib.Path]
    env: str | None = None
    wrappers: tuple[str, ...] = ()
    algorithm: str | None = None
    episodes: int = 100
    best: bool = False
    target_return: float | None = None
    max_steps: int = 100_000
    seed: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Plot:
    """Draws a run's learning curve; or compares several runs, or a sweep, and prints a table.

    Attributes:
        runs: The runs' folders. Write LABEL=FOLDER to name one, or to pool several.
        out: The image file.
        metric: A key of the history; by default the return, or the loss.
        normalize: For runs in several envs, the scores that count as 0 and 1: CartPole-v1=20,500.
    """

    runs: tyro.conf.Positional[tuple[str, ...]]
    out: pathlib.Path = pathlib.Path("plot.png")
    metric: str | None = None
    normalize: tuple[str, ...] = ()


def evaluate(argv: list[str]) -> None:
    """Runs the command."""
    flags = tyro.cli(_Evaluate, args=argv, prog="jaxrl evaluate")
    check_size("--seed", flags.seed, low=0)
    run = jaxrl.load(flags.run, algorithm=flags.algorithm and naming.algorithm(flags.algorithm))
    run = run.best if flags.best else run
    run.policy()  # It raises the reason, if the run could not be rebuilt.
    if flags.env is None and (wrappers := naming.recorded_wrappers(flags.run)):
        raise ValueError(
            f"{flags.run} learned with --wrappers {wrappers}; name its --env, with those or without"
        )
    named = naming.env(flags.env, flags.wrappers)
    if (env := named or run.env or registered_env(history_of(run).settings)) is None:
        raise ValueError(f"--env is needed, since {flags.run} names no env that is registered")
    if flags.env is None:
        try:
            jaxrl.load(flags.run, env=env)
        except ValueError as error:
            raise ValueError(f"{error}\nTo play in it anyway, name it with --env") from None
    options: Any = {} if flags.target_return is None else {"target_return": flags.target_return}
    check_target_returns(run.algorithm.policy, list(options.values()))

    limits: Any = {"episodes": flags.episodes, "max_steps": flags.max_steps}
    means = []
    for label, row in zip(run.members, run.latest or [{}] * len(run.members), strict=True):
        name = name_of(label).capitalize()
        if row.get("diverged"):
            print(f"{name}: failed, as it had diverged")
            continue
        policy = run.select(**label).policy(**options)
        played = jaxrl.evaluate(env, policy, key=jax.random.key(flags.seed), **limits)
        means.append(np.mean(played.returns))
        print(
            f"{name}: return {means[-1]:.1f} ± {np.std(played.returns):.1f}, "
            f"length {np.mean(played.lengths):.1f}, over {flags.episodes} episodes"
        )
    if len(means) > 1 and not run.sweep:
        print(f"Interquartile mean of those {len(means)}: {interquartile_mean(means):.1f}")


def plot(argv: list[str]) -> None:
    """Runs the command."""
    flags = tyro.cli(_Plot, args=argv, prog="jaxrl plot")
    if not flags.runs:
        raise ValueError("give the folder of a run, or of several")
    figures.check_format("--out", flags.out)
    runs: dict[str, list[jaxrl.Run]] = {}
    for given in flags.runs:
        named = None if pathlib.Path(given).exists() else re.fullmatch(r"([^=]+)=(.+)", given)
        label, folder = named.groups() if named else (given.rstrip("/"), given)
        runs.setdefault(label, []).append(jaxrl.load(folder))
    first = next(iter(runs.values()))[0]
    if len(flags.runs) == 1 and not first.sweep:
        first.plot(flags.metric, path=flags.out)
    else:
        compared, scales = runs if len(flags.runs) > 1 else first, _scales(flags.normalize)
        print(comparison := jaxrl.compare(compared, flags.metric, normalize=scales))
        comparison.plot(path=flags.out)
    print(f"Plot: {flags.out}")


def _scales(pairs: tuple[str, ...]) -> dict[str, Any] | None:
    try:
        split = (pair.rsplit("=", 1) for pair in pairs)
        return {env: tuple(map(float, ends.split(","))) for env, ends in split} or None
    except ValueError:
        raise ValueError(f"--normalize takes pairs such as Env-v1=20,500, got {pairs}") from None
