"""Runs benchmarks, and writes each one's tables into its place in the report."""

import os
import pathlib
import subprocess
import sys
from typing import Literal, NamedTuple

import tyro

from bench.harness import machine, page


class Section(NamedTuple):
    """A script with its flags, and the other libraries whose versions its figures depend on."""

    command: str
    libraries: str = ""


_SB3 = "peers:stable-baselines3 peers:torch"
_RACERS = f"{_SB3} peers:sb3-contrib peers:sbx-rl peers:rejax gymnasium"
_LONG_RACE = "race --envs LunarLander-v3 HalfCheetah-v5 --libraries"
_UNTUNED = "gymnasium mujoco minatar highway-env"
SUITES = {
    "speed": {
        "race": Section(
            "race --envs CartPole-v1 Acrobot-v1 Pendulum-v1 --figure docs/figures/race.png",
            f"{_RACERS} newer:jax",
        ),
        "long-race": Section(f"{_LONG_RACE} jaxrl equal", f"{_SB3} peers:sb3-contrib gymnasium"),
        "zoo-race": Section(
            f"{_LONG_RACE} Stable-Baselines3 sbx", f"{_SB3} peers:sbx-rl gymnasium"
        ),
        "tuning": Section("tuning", f"optuna {_SB3} gymnasium"),
        "dqn": Section("speed.dqn --parts peers", f"{_SB3} peers:sbx-rl peers:rejax"),
        "buffer": Section("speed.dqn --parts capacity"),
        "train": Section("speed.dqn --parts train compile"),
        "start": Section("speed.start", "pgx"),
        "host": Section("speed.dqn --parts host", f"{_SB3} peers:sbx-rl gymnasium"),
        "sac": Section("speed.sac", f"{_SB3} peers:sbx-rl peers:rejax gymnasium"),
        "ppo": Section("speed.baselines --parts ppo", f"{_SB3} peers:rejax"),
        "recurrent": Section("speed.memory", f"{_SB3} peers:sb3-contrib gymnasium"),
        "mujoco": Section("speed.tasks mujoco", f"{_SB3} gymnasium mujoco"),
        "pong": Section("speed.tasks pong", f"{_SB3} gymnasium ale-py"),
        "workers": Section("speed.workers", "gymnasium mujoco"),
        "offline": Section("speed.baselines --parts offline", "peers:d3rlpy peers:torch"),
        "rollouts": Section("speed.baselines --parts rollouts", "gymnax:gymnax gymnasium"),
        "transformer": Section("speed.transformer", "torch"),
        "imitation": Section("speed.imitation", "torch"),
        "seeds": Section("speed.scaling --parts seeds", "peers:rejax"),
        "devices": Section("speed.shards"),
        "kernels": Section("speed.kernels"),
        "loading": Section("speed.loading", "numpy h5py minari"),
        "disk": Section("speed.disk", "numpy h5py"),
        "tables": Section("speed.tables", "numpy pyarrow"),
        "parity": Section("speed.parity", f"{_SB3} peers:sb3-contrib peers:d3rlpy"),
    },
    "learning": {
        "untuned": Section("untuned", f"{_SB3} {_UNTUNED}"),
        "units": Section(
            "untuned --tasks units --libraries jaxrl --algorithms sac dqn --seeds 4", "gymnasium"
        ),
        "locomotion": Section(
            "untuned --tasks locomotion --libraries jaxrl --algorithms xqc", "gymnasium mujoco"
        ),
        "online": Section("learning.online", "gymnasium"),
        "baselines": Section("learning.online --suite baselines", "gymnasium"),
        "tasks": Section("learning.tasks", "gymnasium mujoco pgx playground"),
        "memory": Section("learning.memory_and_teams memory", "minigrid"),
        "teams": Section("learning.memory_and_teams teams", "pettingzoo mpe2"),
        "cost-limits": Section("learning.cost_limits"),
        "recipe": Section("learning.acrobot_recipe", "torch"),
        "conditioned": Section("learning.conditioned --policies DATA/policies", "gymnasium"),
        "offline-baselines": Section("learning.offline_baselines", "gymnasium mujoco"),
        "offline-small": Section("learning.offline_baselines --suite small"),
        "fine-tuning": Section("learning.fine_tuning", "gymnasium mujoco"),
        "demonstrations": Section("learning.imitation --policies DATA/policies", "gymnasium"),
        "tic-tac-toe": Section("learning.games tic-tac-toe", "pgx mctx"),
        "connect-four": Section("learning.games connect-four", "pgx mctx"),
        "self-play": Section("learning.games model-free", "pgx"),
        "flow-cloning": Section("learning.flows cloning --demos DATA/demos", "gymnasium mujoco"),
        "flow-q": Section("learning.flows values", "gymnasium mujoco"),
        "estimates": Section("learning.estimates"),
        "ranking": Section("learning.ranking"),
        "logs": Section("learning.logs --logs DATA/logs"),
        "business": Section("learning.decisions business", "pandas"),
        "budgets": Section("learning.decisions budgets", "pandas"),
        "items": Section("learning.decisions items", "pandas"),
        "sizes": Section("learning.decisions sizes", "pandas"),
        "open-bandit": Section("learning.decisions open-bandit --logs DATA/logs", "pandas"),
        "long-runs": Section("speed.scaling --parts checkpoints memory"),
        "kills": Section("learning.kills"),
    },
}


def main(
    suite: Literal["speed", "learning"],
    /,
    only: tuple[str, ...] = (),
    data: pathlib.Path | None = None,
    report: pathlib.Path = page.REPORT,
) -> None:
    """Run nothing else meanwhile. A section that fails or is left out keeps its old figures.

    Args:
        suite: The comparisons of speed, or the runs that take hours.
        only: The names of some of its sections; by default all.
        data: The folder of public policies and logs. Without it, what needs them is left out.
        report: The folder of the report's pages. A new one starts as a copy of the manual's.
    """
    sections, failed = SUITES[suite], []
    if unknown := [name for name in only if name not in sections]:
        sys.exit(f"{suite} has no section {unknown[0]}; it has {', '.join(sections)}")
    # Contestants are processes that share one GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for name in only or sections:
        command, libraries = sections[name]
        if "DATA" in command and data is None:
            print(f"Leaving out {name}, which needs --data", file=sys.stderr)
            continue
        print(f"Measuring {name}", file=sys.stderr)
        source = f"`python -m bench {suite} --only {name}`: {machine.describe(libraries.split())}"
        python = machine.PYTHONS["peers"] if name == "parity" else sys.executable
        arguments = [word.replace("DATA", str(data)) for word in f"bench.{command}".split()]
        done = subprocess.run([python, "-m", *arguments], stdout=subprocess.PIPE, encoding="utf-8")
        if done.returncode:
            failed.append(name)
            continue
        print(done.stdout, flush=True)
        page.write(report, name, f"{done.stdout.strip()}\n\n<sub>{source}</sub>")
    if failed:
        sys.exit(f"These failed, and their tracebacks are above: {', '.join(failed)}")


if __name__ == "__main__":
    tyro.cli(main)
