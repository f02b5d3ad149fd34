"""Recurrent PPO in jaxrl and in sb3-contrib, on equal settings, in CartPole without velocities.

Each has one LSTM of 64 for both actor and value, which is sb3-contrib's quickest form, and then a
tanh layer of 64 for each. jaxrl has a further layer before its LSTM.
"""

from typing import Any

from bench.harness import machine
from bench.harness.race import Workload, in_rounds

ENVS, ROLLOUT_STEPS, EPOCHS, MINIBATCHES, WIDTH = 8, 128, 10, 4, 64


def _without_velocities() -> Any:
    import gymnasium

    env = gymnasium.make("CartPole-v1")
    space = gymnasium.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen[::2], space)


def jaxrl_train(rollouts: int, is_hosted: bool) -> Workload:
    from jaxrl.algorithms import ppo

    config = ppo.Config(
        **{"memory": "lstm", "memory_size": WIDTH, "hidden": (WIDTH,)},
        **{"rollout_steps": ROLLOUT_STEPS, "epochs": EPOCHS, "minibatches": MINIBATCHES},
        **{"normalize_observations": False, "normalize_rewards": False},
    )
    env = _without_velocities if is_hosted else "jaxrl/CartPoleNoVelocity-v0"
    steps = ENVS * ROLLOUT_STEPS * rollouts
    return in_rounds(ppo, steps, env=env, config=config, num_envs=ENVS)


def sb3(threads: int, rollouts: int) -> Workload:
    import sb3_contrib
    from stable_baselines3.common.vec_env import DummyVecEnv

    machine.torch_device(threads)
    lstm = {"lstm_hidden_size": WIDTH, "shared_lstm": True, "enable_critic_lstm": False}
    model = sb3_contrib.RecurrentPPO(
        "MlpLstmPolicy",
        DummyVecEnv([_without_velocities] * ENVS),
        n_steps=ROLLOUT_STEPS,
        n_epochs=EPOCHS,
        batch_size=ENVS * ROLLOUT_STEPS // MINIBATCHES,
        policy_kwargs={"net_arch": [WIDTH], **lstm},
        seed=0,
    )
    steps = ENVS * ROLLOUT_STEPS * rollouts
    return lambda: model.learn(steps, reset_num_timesteps=False), steps
