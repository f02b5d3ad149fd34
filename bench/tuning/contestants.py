"""Whole programs that tune PPO from poor settings, and print what the winner scores on fresh seeds.

Each imports its own library and nothing more, since importing counts.
"""

import functools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from bench.harness import machine, workers

ENVS, ROLLOUT, EPOCHS, MINIBATCHES, ROLLOUTS = 16, 64, 10, 4, 96
STEPS = ENVS * ROLLOUT * ROLLOUTS
CANDIDATES, FRESH_SEEDS, EVALUATIONS, EPISODES, LAST_RATE = 32, 8, 8, 10, 0.1
POOR = {
    "learning_rate": 1e-5,
    "discount": 0.5,
    "gae_lambda": 0.5,
    "clip_range": 0.02,
    "entropy_weight": 0.5,
}


def with_jaxrl(env: str, seed: int, method: str = "halving") -> dict[str, Any]:
    import jax

    import jaxrl

    jax.config.update("jax_num_cpu_devices", machine.CORES)
    shape = {"rollout_steps": ROLLOUT, "epochs": EPOCHS, "minibatches": MINIBATCHES}
    shape |= {"decay_updates": ROLLOUTS, "decay_to": LAST_RATE}
    options = {"steps": STEPS, "num_envs": ENVS, "seed": seed, "method": method, "progress": False}
    found = jaxrl.tune(jaxrl.algorithms.ppo, env=env, config=shape | POOR, tuned=False, **options)
    scores = [row["evaluation/return_mean"] for row in found.run.latest]
    searched = time.time() - found.run.latest[0]["time/total"]
    return {"scores": scores, "found_at": searched}


def with_stable_baselines3(env: str, seed: int, space: dict[str, Any]) -> dict[str, Any]:
    """A process on each core, with TPE, and pruning at the rungs that jaxrl has."""
    with tempfile.TemporaryDirectory() as folder:
        study = _study(folder, seed)
        search = functools.partial(_search, folder, env, seed, space)
        workers.each(search, range(machine.CORES), machine.CORES)
        best = study.best_trial
    seeds = range(seed + 1, seed + 1 + FRESH_SEEDS)
    curves = workers.each(functools.partial(_curve, env, best.params), seeds, machine.CORES)
    return {"scores": [x[-1] for x in curves], "found_at": best.datetime_complete.timestamp()}


def _study(folder: str, seed: int) -> Any:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    journal = optuna.storages.journal
    return optuna.create_study(
        storage=journal.JournalStorage(journal.JournalFileBackend(f"{folder}/journal")),
        sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=CANDIDATES // 4),
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=2, reduction_factor=2),
        study_name="race",
        direction="maximize",
        load_if_exists=True,
    )


def _search(folder: str, env: str, seed: int, space: dict[str, Any], worker: int) -> None:
    import optuna

    def suggested(trial: Any, name: str) -> float:
        if len(own := space[name]) > 2:
            return trial.suggest_categorical(name, own)
        return trial.suggest_float(name, *own, log=10 * own[0] <= own[1])

    def objective(trial: Any) -> float:
        def is_pruned(curve: list[float]) -> bool:
            trial.report(_recent(curve), len(curve))
            return len(curve) < EVALUATIONS and trial.should_prune()

        settings = {name: suggested(trial, name) for name in space} if trial.number else POOR
        if len(curve := _curve(env, settings, seed, is_pruned)) < EVALUATIONS:
            raise optuna.TrialPruned
        return _recent(curve) + 1e-6 * sum(curve)  # Among equals, the one that learned sooner.

    study = _study(folder, seed * machine.CORES + worker)
    while len(study.trials) < CANDIDATES:
        study.optimize(objective, n_trials=1)


def _recent(curve: list[float]) -> float:
    return sum(curve[-2:]) / len(curve[-2:])


def _curve(
    env: str, settings: Any, seed: int, is_pruned: Callable[[list[float]], bool] = lambda _: False
) -> list[float]:
    """The score after each part of one run."""
    machine.torch_device(1)
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

    envs = VecNormalize(make_vec_env(env, ENVS, 100 * seed), gamma=settings["discount"])
    played = make_vec_env(env, EPISODES, 100 * seed + 50)
    played, curve = VecNormalize(played, training=False, norm_reward=False), []
    model = PPO(
        "MlpPolicy",
        envs,
        n_steps=ROLLOUT,
        batch_size=ENVS * ROLLOUT // MINIBATCHES,
        n_epochs=EPOCHS,
        gamma=settings["discount"],
        gae_lambda=settings["gae_lambda"],
        clip_range=settings["clip_range"],
        ent_coef=settings["entropy_weight"],
        seed=seed,
    )
    rate = settings["learning_rate"]  # Its own schedules would start again at each `learn`.
    model.lr_schedule = lambda _: rate * (1 - (1 - LAST_RATE) * model.num_timesteps / STEPS)
    for _ in range(EVALUATIONS):
        model.learn(STEPS // EVALUATIONS, reset_num_timesteps=False)
        sync_envs_normalization(envs, played)
        curve.append(float(evaluate_policy(model, played, EPISODES)[0]))
        if is_pruned(curve):
            break
    return curve


if __name__ == "__main__":
    library, env, seed, space = sys.argv[1:]
    if library == "peer":
        print(json.dumps(with_stable_baselines3(env, int(seed), json.loads(space))))
    else:
        print(json.dumps(with_jaxrl(env, int(seed), library)))
