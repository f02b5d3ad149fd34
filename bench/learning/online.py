"""Each algorithm with its tuned settings: the final greedy policy's return, and the curves."""

import dataclasses
import functools
import itertools
import pathlib
from typing import Any, Literal

import gymnasium
import jax
import matplotlib.pyplot as plt
import numpy as np
import tyro

import jaxrl
from bench.harness import machine, report, workers
from bench.learning.catch import Catch
from jaxrl.algorithms import BUILT_IN, dqn, tuned
from jaxrl.envs.registry import is_built_in
from jaxrl.experiment.history.statistics import interquartile_mean

EPISODES = 100
# Each env's algorithm and number of seeds. The slowest come first.
TASKS = {
    "LunarLander-v3": ("dqn", 5),
    "InvertedPendulum-v5": ("sac", 5),
    "MountainCarContinuous-v0": ("sac", 5),
    "Catch": ("dqn", 5),
    "Taxi-v4": ("dqn", 5),
    "Acrobot-v1": ("dqn", 10),
    "MountainCar-v0": ("dqn", 10),
    "Pendulum-v1": ("sac", 5),
    "CartPole-v1": ("dqn", 32),
    "jaxrl/CongestedOffloading-v0": ("dqn", 5),
}
Task = tuple[str, str, int]
SUITES: dict[str, list[Task]] = {
    "learning": [(id, *own) for id, own in TASKS.items()],
    "baselines": [
        ("InvertedPendulum-v5", "ppo", 3),
        ("Pendulum-v1", "ppo", 5),
        ("Pendulum-v1", "td3", 5),
        ("Acrobot-v1", "ppo", 5),
        ("CartPole-v1", "ppo", 5),
    ],
}
CATCH = {
    "config": dqn.Config(
        hidden=(),  # With images, that is the Nature CNN and nothing more.
        learning_rate=5e-4,
        discount=0.9,
        n_step=3,
        epsilon_steps=5000,
        batch_size=32,
        buffer_size=20_000,
    ),
    "steps": 20_000,
    "warmup": 1000,
    "update_every": 4,
}


class Referee(gymnasium.Wrapper):
    """Notes, for each action, whether the env's last mask allowed it."""

    def __init__(self, id: str, verdicts: list[bool]) -> None:
        super().__init__(gymnasium.make(id))
        self.verdicts = verdicts

    def reset(self, **options: Any) -> Any:
        observation, self.info = self.env.reset(**options)
        return observation, self.info

    def step(self, action: int) -> Any:
        self.verdicts.append(bool(self.info["action_mask"][action]))
        *result, self.info = self.env.step(action)
        return *result, self.info


class Fixed(jaxrl.Policy):
    action: jax.Array

    def act(self, memory: Any, key: jax.Array, timestep: jaxrl.TimeStep) -> Any:
        return memory, self.action, 0.0


@dataclasses.dataclass
class Result:
    """`returns` and `in_gymnasium` have a row for each seed, and a column for each episode."""

    run: jaxrl.Run
    returns: np.ndarray
    random: float
    in_gymnasium: np.ndarray | None = None
    remark: str = ""


def measure(first_seed: int, task: Task) -> Result:
    id, name, seeds = task
    algorithm, verdicts = BUILT_IN[name], []
    env = {"Catch": Catch, "Taxi-v4": functools.partial(Referee, id, verdicts)}.get(id, id)
    settings = CATCH if id == "Catch" else {}
    run = jaxrl.train(algorithm, env=env, seed=first_seed, seeds=seeds, progress=False, **settings)

    def score(env: Any, policy: Any, seed: int) -> np.ndarray:
        key = jax.random.key(seed)
        return np.array(
            jaxrl.evaluate(env, policy, episodes=EPISODES, key=key, num_envs=10).returns
        )

    def score_all(env: Any) -> np.ndarray:
        return np.array([score(env, run.policy(seed), seed) for seed in run.seeds])

    curves, spec = run.select(), run.state.spec
    curves.algorithm = curves.env = curves._state = None  # The main process only plots it.
    result = Result(curves, score_all(env), score(env, jaxrl.random_policy(spec), 0).mean())
    if verdicts:
        result.remark = f"{verdicts.count(False)} of {len(verdicts):,} actions were illegal."
    if id.startswith("jaxrl/"):
        # Vehicles are alike, so their order does not matter.
        choices = itertools.combinations_with_replacement(range(spec.action.n), spec.num_agents)
        fixed = max(score(env, Fixed(np.array(choice)), 0).mean() for choice in choices)
        states = [dqn.init(jax.random.key(s), spec, tuned(dqn, id).config) for s in run.seeds]
        untrained = [score(env, dqn.policy(state), 0).mean() for state in states]
        result.remark = (
            f"the best fixed choice of servers gives {fixed:.1f}; untrained networks give "
            f"{interquartile_mean(untrained):.1f}."
        )
    elif is_built_in(id):
        result.in_gymnasium = score_all(functools.partial(gymnasium.make, id))
    return result


def each(scores: Any) -> str:
    digits = 0 if np.abs(scores).max() > 20 else 2
    return ", ".join(f"{score:.{digits}f}" for score in scores)


def print_tables(results: dict[Task, Result]) -> None:
    report.table(
        ["env", "algorithm", "steps", "random", "interquartile mean", "each seed"],
        [
            [
                id,
                name.upper(),
                f"{r.run.steps:,}",
                f"{r.random:.1f}",
                f"{interquartile_mean(r.returns.mean(axis=1)):.2f}",
                each(r.returns.mean(axis=1)),
            ]
            for (id, name, _), r in results.items()
        ],
    )
    rows = []
    for (id, name, _), r in results.items():
        if r.remark:
            print(f"{id}: {r.remark}\n")
        if r.in_gymnasium is not None:
            # The policies are the same, so only the spread within each seed counts.
            both = r.returns, r.in_gymnasium
            error = np.sqrt(sum(x.var(axis=1, ddof=1).mean() / x.size for x in both))
            difference = f"{r.in_gymnasium.mean() - r.returns.mean():+.2f} ± {error:.2f}"
            rows.append([f"{id}, {name.upper()}", *(f"{x.mean():.2f}" for x in both), difference])
    report.table(["env", "built in", "gymnasium's", "difference ± standard error"], rows)


def main(
    suite: Literal["learning", "baselines"] = "learning",
    envs: tuple[str, ...] = (),
    seed: int = 0,
    cores: int = machine.CORES,
    figures: pathlib.Path = pathlib.Path("docs/figures"),
) -> None:
    """Trains on each env, and scores every seed on 100 fresh episodes.

    Args:
        suite: DQN and SAC, or PPO and TD3.
        envs: The envs' ids; by default all of the suite's.
        seed: The first seed. Tune on seeds from 100 upwards, and report those from 0.
        cores: How many envs are trained on at once, each on a core of its own.
        figures: The folder for the curves, which are named after the suite.
    """
    tasks = [task for task in SUITES[suite] if not envs or task[0] in envs]
    done = workers.each(functools.partial(measure, seed), tasks, cores)
    results = dict(zip(tasks, done, strict=True))
    results = dict(sorted(results.items(), key=lambda item: (item[0][1], item[0][0].lower())))
    print_tables(results)

    columns = min(len(tasks), 3)
    rows = -(-len(tasks) // columns)
    canvas = plt.figure(figsize=(4.4 * columns, 3 * rows), layout="constrained")
    for i, ((id, name, _), result) in enumerate(results.items(), 1):
        axes = result.run.plot(ax=canvas.add_subplot(rows, columns, i))
        axes.set_title(f"{name.upper()} on {id}")
    figures.mkdir(parents=True, exist_ok=True)
    canvas.savefig(figures / f"{suite}.png", dpi=80)


if __name__ == "__main__":
    tyro.cli(main)
