"""Programs that train with no settings at all, and print their policy's mean return."""

import pathlib
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium

from bench.harness import machine
from bench.untuned.tasks import TASKS, Task, mean_return

RESULTS = pathlib.Path("build/untuned")
Act = Callable[[Any], Any]


class Job(NamedTuple):
    library: str
    algorithm: str
    task: str
    seed: int


def measure(job: Job) -> float:
    """Trains in a process of its own, unless the return is already in the folder."""
    file = RESULTS / f"{'-'.join(map(str, job))}.txt"
    if not file.exists():
        python = machine.PYTHONS["" if job.library == "jaxrl" else "peers"]
        command = [python, "-m", "bench.untuned.contestants", *map(str, job)]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        RESULTS.mkdir(parents=True, exist_ok=True)
        file.write_text(printed.split()[-1])
    return float(file.read_text())


def ours(name: str, task: Task, steps: int, seed: int) -> Act:
    import jaxrl

    algorithm = getattr(jaxrl.algorithms, name)
    options = {"tuned": False, "eval_episodes": 0, "progress": False}
    run = jaxrl.train(algorithm, env=task.make, steps=steps, seed=seed, **options)
    return jaxrl.Actor(run.policy())


def stable_baselines3(name: str, task: Task, steps: int, seed: int, normalize: bool) -> Act:
    import stable_baselines3 as library
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    machine.torch_device(1)
    # VecNormalize takes only a Box. The policy would make a Discrete observation one-hot anyway.
    has_numbers = bool((space := task.make().observation_space).shape)
    wrapper = None if has_numbers else gymnasium.wrappers.FlattenObservation
    envs = make_vec_env(task.make, seed=seed, wrapper_class=wrapper)
    envs = VecNormalize(envs, norm_obs=has_numbers) if normalize else envs
    model = getattr(library, name.upper())("MlpPolicy", envs, seed=seed).learn(steps)

    def act(observation: Any) -> Any:
        observation = observation if has_numbers else gymnasium.spaces.flatten(space, observation)
        observation = envs.normalize_obs(observation) if normalize else observation
        return model.predict(observation, deterministic=True)[0][()]

    return act


PROGRAMS: dict[str, Callable[..., Act]] = {
    "jaxrl": ours,
    "Stable-Baselines3": lambda *run: stable_baselines3(*run, normalize=False),
    "with VecNormalize": lambda *run: stable_baselines3(*run, normalize=True),
}

if __name__ == "__main__":
    library, name, title, seed = sys.argv[1:]
    task = TASKS[title]
    act = PROGRAMS[library](name, task, task.steps[name == "ppo"], int(seed))
    print(mean_return(task, act))
