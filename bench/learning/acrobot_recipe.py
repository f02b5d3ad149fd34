"""The classic Acrobot recipe in PyTorch on gymnasium's env, and in jaxrl on the built-in one."""

import concurrent.futures
import multiprocessing
import pathlib

import gymnasium
import matplotlib.pyplot as plt
import numpy as np
import tyro

import jaxrl
from bench.harness import machine, report
from jaxrl.algorithms import dqn

EPISODES, WINDOW = 250, 50
RECIPE = dqn.Config(
    normalize_observations=False,
    normalize_rewards=False,
    hidden=(128, 64),
    loss="huber",
    learning_rate=1e-4,
    buffer_size=10_000,
    batch_size=128,
    discount=0.999,
    double=False,
    epsilon_schedule="exponential",
    epsilon_start=0.9,
    epsilon_end=0.05,
    epsilon_steps=200,
    target_unit="episodes",
    target_period=10,
)

Curves = tuple[list[float], list[float]]  # Each episode's return, and its mean loss.


def in_pytorch(seed: int) -> Curves:
    import torch

    from tests.reference.dqn import train_acrobot

    torch.set_num_threads(1)
    return train_acrobot(gymnasium.make("Acrobot-v1"), seed, EPISODES)


def in_jaxrl(seed: int) -> Curves:
    settings = {"config": RECIPE, "episodes": EPISODES, "eval_episodes": 0, "progress": False}
    history = jaxrl.train(
        dqn, env="Acrobot-v1", seed=seed, tuned=False, adapt=False, **settings
    ).history
    returns = [row["training/episode_return_mean"] for row in history]
    return returns, [row["training/train_loss_mean"] for row in history]


def mean_and_error(per_seed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return per_seed.mean(axis=0), per_seed.std(axis=0, ddof=1) / np.sqrt(len(per_seed))


def windows(curves: np.ndarray, width: int) -> np.ndarray:
    return np.nanmean(curves.reshape(len(curves), -1, width), axis=2)


def main(
    seeds: int = 4,
    cores: int = machine.CORES,
    figure: pathlib.Path = pathlib.Path("docs/figures/acrobot_recipe.png"),
) -> None:
    """Prints means over seeds with their standard errors, and plots both frameworks' curves.

    Args:
        seeds: How many seeds each framework trains. Their random streams are unrelated.
        cores: How many processes train at once.
        figure: Where the curves go.
    """
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(cores, context) as pool:
        curves = {
            name: np.array(list(pool.map(train, range(seeds))))
            for name, train in [("jaxrl", in_jaxrl), ("PyTorch", in_pytorch)]
        }

    canvas, axes = plt.subplots(1, 2, figsize=(9.2, 3.5), layout="constrained")
    for i, (label, digits) in enumerate([("episode return", 0), ("mean loss", 4)]):
        (ours, our_error), (theirs, their_error) = (
            mean_and_error(windows(c[:, i], WINDOW)) for c in curves.values()
        )
        report.table(
            [f"{label}, episodes", *curves, "difference in standard errors"],
            [
                [
                    f"{w * WINDOW}–{(w + 1) * WINDOW - 1}",
                    f"{ours[w]:.{digits}f} ± {our_error[w]:.{digits}f}",
                    f"{theirs[w]:.{digits}f} ± {their_error[w]:.{digits}f}",
                    f"{(ours[w] - theirs[w]) / np.hypot(our_error[w], their_error[w]):+.1f}",
                ]
                for w in range(len(ours))
            ],
        )
        for name, c in curves.items():
            mean, error = mean_and_error(windows(c[:, i], 10))
            episodes = np.arange(5, EPISODES, 10)
            axes[i].plot(episodes, mean, label=name)
            axes[i].fill_between(episodes, mean - 2 * error, mean + 2 * error, alpha=0.2)
        axes[i].set(xlabel="episode", ylabel=label)
        axes[i].spines[["top", "right"]].set_visible(False)
    axes[0].legend(frameon=False, title=f"mean of {seeds} seeds ± 2 standard errors")
    figure.parent.mkdir(parents=True, exist_ok=True)
    canvas.savefig(figure, dpi=100)


if __name__ == "__main__":
    tyro.cli(main)
