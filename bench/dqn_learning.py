"""DQN with its tuned settings: the final greedy policy's return, and the learning curves."""

import pathlib

import jax
import matplotlib.pyplot as plt
import tyro

import jaxrl
from bench import report
from jaxrl.algorithms import dqn
from jaxrl.experiment.plots import interquartile_mean


def main(
    envs: tuple[str, ...] = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0"),
    seed: int = 0,
    seeds: int = 10,
    figure: pathlib.Path = pathlib.Path("docs/figures/dqn_learning.png"),
) -> None:
    """Trains on each env, and scores every seed on 100 fresh episodes.

    Args:
        envs: The envs' ids.
        seed: The first seed. Tune on seeds from 100 upwards, and report those from 0.
        seeds: How many seeds.
        figure: Where the curves go.
    """
    print(report.machine(), end="\n\n")
    canvas = plt.figure(figsize=(4.6 * len(envs), 3.5), layout="constrained")
    rows = []
    for i, env in enumerate(envs):
        run = jaxrl.train(dqn, env=env, seed=seed, seeds=seeds)
        scores = [
            float(jaxrl.evaluate(env, run.policy(s), key=jax.random.key(s)).returns.mean())
            for s in run.seeds
        ]
        each = ", ".join(f"{score:.0f}" for score in scores)
        rows.append([env, f"{run.steps:,}", f"{interquartile_mean(scores):.1f}", each])
        run.plot(ax=canvas.add_subplot(1, len(envs), i + 1)).set_title(env)
    report.table(["env", "steps", "interquartile mean", "each seed"], rows)
    figure.parent.mkdir(parents=True, exist_ok=True)
    canvas.savefig(figure, dpi=100)


if __name__ == "__main__":
    tyro.cli(main)
