"""Decision Transformer beside BC and %BC, on data of mixed quality."""

import dataclasses
import functools
import pathlib
import sys
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import tyro

import jaxrl
from bench.harness import machine, report, workers
from bench.learning import offline_data
from jaxrl.algorithms import bc
from jaxrl.algorithms import decision_transformer as dt

UPDATES, CLONE_UPDATES = 8000, 20_000
_SMALL = dt.Config(
    width=64,
    layers=2,
    context=4,
    dropout=0.0,
    learning_rate=1e-3,
    warmup_updates=200,
    decay_updates=UPDATES,
)
# The transformer's settings, its targets from the lowest up, and the episodes for each.
TASKS = {
    "Hopper-v5": (_SMALL.replace(width=128, batch_size=128), (1200, 2400, 3600), 30),
    "CartPole-v1": (_SMALL, (25, 100, 200, 300, 400, 500), 100),
    "Pendulum-v1": (_SMALL, (-1500, -1200, -900, -600, -300, -100), 100),
}
_CLONE = bc.Config(decay_updates=CLONE_UPDATES)
CLONES = {"BC": _CLONE, "10% BC": _CLONE.replace(top_fraction=0.1)}


@dataclasses.dataclass
class Result:
    """The returns of the data's episodes, and the mean return of each policy."""

    data: np.ndarray
    steps: int
    scores: dict[Any, float]


def measure(policies: pathlib.Path | None, job: tuple[str, int]) -> Result:
    """A seed has its own data, training and evaluation."""
    env, seed = job
    config, targets, episodes = TASKS[env]
    if env == "Hopper-v5":
        data = offline_data.hopper(policies, seed)
    else:
        data = offline_data.from_a_learner(env, seed)

    def train(algorithm: Any, config: Any, steps: int) -> jaxrl.Run:
        return jaxrl.train(
            algorithm, data=data, config=config, steps=steps, seed=seed, progress=False
        )

    def score(policy: jaxrl.Policy) -> float:
        key = jax.random.key(1000 + seed)
        return float(np.mean(jaxrl.evaluate(env, policy, episodes=episodes, key=key).returns))

    run = train(dt, config, UPDATES)
    scores = {target: score(run.policy(target_return=target)) for target in targets}
    scores |= {name: score(train(bc, c, CLONE_UPDATES).policy()) for name, c in CLONES.items()}
    print(
        env,
        seed,
        round(data.returns.mean()),
        {k: round(v) for k, v in scores.items()},
        file=sys.stderr,
    )
    return Result(data.returns, data.steps, scores)


def print_table(env: str, results: list[Result]) -> None:
    def row(name: str, values: list[float]) -> list[str]:
        return [name, f"{np.mean(values):,.0f}", "; ".join(f"{value:,.0f}" for value in values)]

    rows = [row("the data's episodes", [r.data.mean() for r in results])]
    for name in (*CLONES, *TASKS[env][1]):
        label = name if name in CLONES else f"Decision Transformer, target {name:,}"
        rows.append(row(label, [r.scores[name] for r in results]))
    steps = np.mean([r.steps for r in results])
    report.table([f"{env}, {steps:,.0f} steps of data", "mean return", "each seed"], rows)


def draw(axes: Any, env: str, results: list[Result]) -> None:
    targets = TASKS[env][1]
    reached = np.array([[r.scores[target] for target in targets] for r in results])
    axes.plot(targets, targets, color="0.8", linewidth=1, label="the target")
    axes.plot(targets, reached.T, color="C0", alpha=0.25, linewidth=0.8)
    axes.plot(targets, reached.mean(axis=0), "o-", color="C0", label="Decision Transformer")
    for name, color in zip(CLONES, ("C1", "C2"), strict=True):
        axes.axhline(np.mean([r.scores[name] for r in results]), color=color, ls="--", label=name)
    mean = np.mean([r.data.mean() for r in results])
    axes.axhline(mean, color="0.3", ls=":", label="the data's mean")
    axes.set(title=env, xlabel="target return", ylabel="achieved return")
    axes.locator_params(axis="x", nbins=5)
    axes.spines[["top", "right"]].set_visible(False)


def main(
    policies: pathlib.Path | None = None,
    envs: tuple[str, ...] = tuple(TASKS),
    seed: int = 0,
    seeds: int = 3,
    cores: int = machine.CORES,
    figure: pathlib.Path = pathlib.Path("docs/figures/target_returns.png"),
) -> None:
    """Collects data, trains on it, and scores the final policies on fresh episodes.

    Args:
        policies: A folder with hopper_sac.npz and hopper_cs285.npz. Without it Hopper is left out.
        envs: The envs' ids.
        seed: The first seed. Tune on seeds from 100 upwards, and report those from 0.
        seeds: How many seeds.
        cores: How many seeds train at once, each on a core of its own.
        figure: Where the plot goes.
    """
    envs = tuple(env for env in envs if policies or env != "Hopper-v5")
    jobs = [(env, seed + i) for env in envs for i in range(seeds)]
    done = workers.each(functools.partial(measure, policies), jobs, cores)
    canvas = plt.figure(figsize=(4.2 * len(envs), 3.8), layout="constrained")
    for place, env in enumerate(sorted(envs, key=lambda env: env == "Hopper-v5"), 1):
        results = [result for job, result in zip(jobs, done, strict=True) if job[0] == env]
        print_table(env, results)
        draw(canvas.add_subplot(1, len(envs), place), env, results)
    handles = canvas.axes[0].get_legend_handles_labels()
    canvas.legend(*handles, loc="outside lower center", ncols=5, frameon=False)
    figure.parent.mkdir(parents=True, exist_ok=True)
    canvas.savefig(figure, dpi=90)


if __name__ == "__main__":
    tyro.cli(main)
