"""Whole programs that train PPO until it solves CartPole-v1, each with its best known settings.

Both play 10 greedy episodes after every 5,000 steps, and stop at a mean of 475.
"""

import sys

SOLVED, BUDGET, EVERY, EPISODES = 475, 100_000, 5000, 10


def jaxrl_tuned(seed: int) -> float:
    import jaxrl
    from jaxrl.algorithms import ppo

    def score(run: jaxrl.Run) -> float:
        return run.latest[0]["evaluation/return_mean"]

    options = {"steps": BUDGET, "eval_every": EVERY, "eval_episodes": EPISODES, "progress": False}
    stop = [lambda run: score(run) >= SOLVED]
    return score(jaxrl.train(ppo, env="CartPole-v1", seed=seed, callbacks=stop, **options))


def sb3_zoo(seed: int) -> float:
    """The settings of RL Baselines3 Zoo. One thread is its fastest here."""
    import stable_baselines3
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    from bench.harness import machine

    machine.torch_device(1)
    model = stable_baselines3.PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, seed),
        **{"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gae_lambda": 0.8, "gamma": 0.98},
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        seed=seed,
    )
    evaluation = EvalCallback(
        make_vec_env("CartPole-v1", EPISODES, seed + 1000),
        StopTrainingOnRewardThreshold(SOLVED),
        **{"n_eval_episodes": EPISODES, "eval_freq": EVERY // 8, "verbose": 0},
    )
    model.learn(BUDGET, evaluation)
    return evaluation.best_mean_reward


if __name__ == "__main__":
    if (reached := globals()[sys.argv[1]](int(sys.argv[2]))) < SOLVED:
        sys.exit(f"it reached only {reached}")
