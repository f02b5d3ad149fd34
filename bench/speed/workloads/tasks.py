"""jaxrl's tuned settings for a MuJoCo task or an Atari game, in jaxrl and in Stable-Baselines3.

Both step the same envs, and keep 20,000 steps for replay.
"""

import functools
from typing import Any

import jaxrl
from bench.harness import machine
from bench.harness.race import Workload, in_rounds, sb3_envs
from jaxrl.algorithms import BUILT_IN, tuned

BUFFER_SIZE, WARMUP = 20_000, 200


def jaxrl_train(algorithm: str, env: str, steps: int) -> Workload:
    preset = tuned(BUILT_IN[algorithm], env)
    config, loop = preset.config, dict(preset.loop)
    if algorithm != "ppo":
        config, loop["warmup"] = config.replace(buffer_size=BUFFER_SIZE), WARMUP
    return in_rounds(BUILT_IN[algorithm], steps, env=env, config=config, **loop)


def sb3(threads: int, algorithm: str, env: str, steps: int, are_apart: bool = False) -> Workload:
    import stable_baselines3
    from stable_baselines3.common.vec_env import VecNormalize

    machine.torch_device(threads)
    preset, is_atari = tuned(BUILT_IN[algorithm], env), env.startswith("Atari/")
    count = preset.loop.get("num_envs", 1)
    envs = sb3_envs(functools.partial(jaxrl.envs.make, env), count, are_apart)
    if getattr(preset.config, "normalize_observations", False):
        envs = VecNormalize(envs)
    model = getattr(stable_baselines3, algorithm.upper())(
        "CnnPolicy" if is_atari else "MlpPolicy",
        envs,
        learning_rate=preset.config.learning_rate,
        gamma=preset.config.discount,
        policy_kwargs={"net_arch": list(preset.config.hidden)},
        **_settings(algorithm, preset, count),
    )
    if algorithm != "ppo":
        model.learn(WARMUP)
    return lambda: model.learn(steps, reset_num_timesteps=False), steps


def _settings(algorithm: str, preset: Any, num_envs: int) -> dict[str, Any]:
    config = preset.config
    if algorithm == "ppo":
        batch_size = num_envs * config.rollout_steps // config.minibatches
        return {
            "n_steps": config.rollout_steps,
            "n_epochs": config.epochs,
            "batch_size": batch_size,
        }
    return {
        "batch_size": config.batch_size,
        "buffer_size": BUFFER_SIZE,
        "learning_starts": WARMUP,
        "train_freq": preset.loop.get("update_every", 1),
    }
