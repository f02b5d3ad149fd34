"""Tuned settings for each algorithm and some envs. The benchmarks have their scores."""

from typing import Any

from jaxrl.algorithms import (
    alphazero,
    crossq,
    discrete_sac,
    dqn,
    ppo,
    pqn,
    qr_dqn,
    rainbow,
    sac,
    td3,
    tqc,
    xqc,
)
from jaxrl.envs.host import atari

# One convolution, as Young and Tian (2019) have for MinAtar.
SMALL_ENCODER: dict[str, Any] = {"convolutions": ((8, 3, 1),), "encoder_width": 64}
# The envs whose ids start so share their settings.
_MINATAR = "pgx/minatar-"
FAMILIES = atari.PREPROCESSED, _MINATAR
# The name in the metadata of mpe2's env.
_SPREAD = "simple_spread_v4"

# These tables were tuned on observations and rewards as they come.
_RAW = {"normalize_observations": False, "normalize_rewards": False}

# By env: the budget, the loop's settings and the config.
_Table = dict[str, tuple[int, dict[str, int], dict[str, Any]]]


def _decay(rate: float, updates: int, to: float = 0.02) -> dict[str, Any]:
    """So that the last policy is a settled one; but not to 0, so that a longer run learns."""
    return {"learning_rate": rate, "decay_updates": updates, "decay_to": to}


DQN: _Table = {
    # Many random actions and long windows keep falls in the targets. Without those, a good policy
    # forgets what causes them.
    "CartPole-v1": (
        100_000,
        {"warmup": 1000, "update_every": 8},
        {
            **_decay(2e-3, 12_375, to=0.01),
            "epsilon_end": 0.45,
            "epsilon_steps": 8000,
            "target_period": 25,
            "batch_size": 128,
            "n_step": 20,
        },
    ),
    _SPREAD: (
        80_000,
        {"warmup": 1000, "num_envs": 8},
        {
            **_decay(3e-3, 10_000, to=0.05),
            **_RAW,
            "agent_weights": "shared",
            "mixer": "vdn",
            "discount": 0.85,
            "epsilon_end": 0.1,
            "epsilon_steps": 20_000,
            "batch_size": 128,
            "n_step": 2,
        },
    ),
    "MountainCar-v0": (
        120_000,
        {"update_every": 2},
        {
            "learning_rate": 1.5e-3,
            "decay_updates": 60_000,
            "decay_to": 0.01,
            "discount": 0.995,
            "epsilon_start": 0.2,
            "epsilon_end": 0.01,
            "epsilon_steps": 30_000,
            "epsilon_hold": 25,
            "target_period": 200,
            "scale_observations": True,
            "buffer_size": 120_000,
        },
    ),
    "jaxrl/Offloading-v0": (
        1900,
        {},
        {
            **_RAW,
            "epsilon_start": 0.1,
            "epsilon_end": 0.1,
            "epsilon_coin": "team",
            "target_period": 10,
            "target_unit": "episodes",
            "double": False,
            "hidden": (100, 100),
            "replay": "none",
        },
    ),
    "jaxrl/BitFlipping-v0": (
        100_000,
        {"num_envs": 16, "num_updates": 2},
        {
            "discount": 0.9,
            "epsilon_start": 0.2,
            "epsilon_end": 0.1,
            "hidden": (256,),
            "batch_size": 128,
            "hindsight": "future",
        },
    ),
    "Taxi-v4": (
        60_000,
        {"warmup": 1000},
        {
            "learning_rate": 3e-2,
            "decay_updates": 60_000,
            "decay_to": 0.05,
            "discount": 0.95,
            "epsilon_end": 0.1,
            "epsilon_steps": 30_000,
            "hidden": (),  # On one-hot states, that is a table.
        },
    ),
    "LunarLander-v3": (
        200_000,
        {"warmup": 2000, "update_every": 2},
        {
            **_RAW,
            "decay_updates": 100_000,
            "decay_to": 0.05,
            "epsilon_steps": 20_000,
            "hidden": (128, 128),
            "batch_size": 128,
            "buffer_size": 50_000,
            "n_step": 3,
        },
    ),
    # Mnih et al. (2015), with Adam and the shorter schedules of Stable-Baselines3's zoo.
    atari.PREPROCESSED: (
        10_000_000,
        {"warmup": 20_000, "update_every": 4},
        {
            **_RAW,
            "learning_rate": 1e-4,
            "max_grad_norm": 10.0,
            "epsilon_end": 0.01,
            "epsilon_steps": 1_000_000,
            "target_period": 250,
            "double": False,
            "loss": "huber",
            "hidden": (),
            "batch_size": 32,
            "buffer_size": 1_000_000,
            "frame_stack": atari.SHAPE[0],
        },
    ),
}

RAINBOW: _Table = {
    # With noisy weights in place of ε, the lander often hovers until the time limit.
    "LunarLander-v3": (
        300_000,
        {"warmup": 2000, "num_envs": 8},
        {
            **_decay(3e-3, 37_500),
            **_RAW,
            "discount": 0.995,
            "num_atoms": 31,
            "min_value": -150.0,
            "max_value": 150.0,
            "noisy": False,
            "epsilon_end": 0.1,
            "epsilon_steps": 60_000,
            "target_period": 25,
            "batch_size": 128,
            "n_step": 8,
            "priority_correction": 1.0,
        },
    ),
}

_SMALL = {"hidden": (64, 64), "batch_size": 128, "buffer_size": 100_000}

# Smaller than the papers' networks and batches, for speed, and with a higher rate.
_RUNNING = _RAW | {
    "hidden": (128, 128),
    "batch_size": 128,
    "learning_rate": 1e-3,
    "buffer_size": 1_000_000,
}
_ON_MUJOCO: _Table = dict.fromkeys(
    ["Hopper-v5", "HalfCheetah-v5", "Walker2d-v5"], (1_000_000, {"warmup": 5000}, _RUNNING)
)

SAC: _Table = {
    **_ON_MUJOCO,
    "Pendulum-v1": (
        20_000,
        {"warmup": 500},
        _SMALL | {"learning_rate": 2e-3, "discount": 0.98},
    ),
    # A learned α either lets the noise die before the goal is found, or makes it pay to stay out.
    "MountainCarContinuous-v0": (
        80_000,
        {"update_every": 4},
        {
            **_decay(1e-3, 20_000),
            "discount": 0.999,
            "temperature": 0.08,
            "learn_temperature": False,
            "noise_correlation": 0.95,
            "hidden": (64, 64),
            "scale_observations": True,
            "batch_size": 64,
            "buffer_size": 100_000,
            "n_step": 10,
        },
    ),
}

TD3: _Table = {
    **_ON_MUJOCO,
    # It cannot fall, so a shorter horizon costs nothing.
    "HalfCheetah-v5": (
        1_000_000,
        {"warmup": 5000},
        _RUNNING | {"target_rate": 0.02, "discount": 0.98},
    ),
    "Pendulum-v1": (
        20_000,
        {"warmup": 500},
        _SMALL | {"learning_rate": 2e-3, "discount": 0.98, "target_rate": 0.02},
    ),
}

CROSSQ: _Table = {
    "HalfCheetah-v5": (
        80_000,
        {"warmup": 5000, "num_envs": 4, "num_updates": 2},
        {
            **_decay(1.5e-3, 37_500, to=0.2),
            **_RAW,
            "discount": 0.98,
            "temperature": 0.2,
            "critic_hidden": (128, 128),
            "hidden": (64, 64),
            "batch_size": 128,
            "buffer_size": 200_000,
        },
    ),
}


def _on_policy(
    steps: int, num_envs: int, **config: Any
) -> tuple[int, dict[str, int], dict[str, Any]]:
    """A rate that decays over the budget."""
    decay = {"decay_updates": steps // (num_envs * config["rollout_steps"]), "decay_to": 0.02}
    return steps, {"num_envs": num_envs}, config | decay


_MUJOCO: dict[str, Any] = {"initial_std": 0.4, "clip_observations": 10.0, "clip_rewards": 10.0}
_WALKING = _MUJOCO | {"rollout_steps": 256, "minibatches": 16, "learning_rate": 4e-4}
_ON_GRIDS: dict[str, Any] = {
    "share_encoder": True,
    "hidden": (),
    "normalize_observations": False,
    "entropy_weight": 0.01,
}
_REMEMBERING: dict[str, Any] = {"memory": "gru", "memory_size": 32, "hidden": (64,)}

PPO: _Table = {
    "CartPole-v1": _on_policy(100_000, 16, rollout_steps=64, learning_rate=1e-3),
    # With larger steps, about one seed in ten loses a perfect policy again.
    "jaxrl/CartPoleNoVelocity-v0": _on_policy(
        200_000,
        16,
        **_REMEMBERING,
        rollout_steps=64,
        sequence_steps=16,
        epochs=4,
        learning_rate=5e-4,
        clip_range=0.1,
    ),
    "jaxrl/Cue-v0": _on_policy(
        100_000,
        16,
        **_REMEMBERING,
        rollout_steps=128,
        epochs=4,
        learning_rate=3e-3,
        entropy_weight=0.01,
    ),
    _SPREAD: _on_policy(
        150_000,
        8,
        agent_weights="shared",
        rollout_steps=128,
        learning_rate=3e-3,
        discount=0.9,
        gae_lambda=0.8,
        entropy_weight=0.01,
    ),
    "Pendulum-v1": _on_policy(500_000, 16, rollout_steps=128, learning_rate=1e-3, discount=0.95),
    "LunarLander-v3": _on_policy(
        400_000,
        16,
        rollout_steps=128,
        learning_rate=2e-3,
        discount=0.999,
        gae_lambda=0.98,
        epochs=8,
        minibatches=8,
        entropy_weight=0.003,
    ),
    # With less noise or foresight, it settles on one long dive.
    "Hopper-v5": _on_policy(1_000_000, 8, **_WALKING | {"initial_std": 0.7, "discount": 0.995}),
    "Walker2d-v5": _on_policy(1_000_000, 8, **_WALKING),
    "HalfCheetah-v5": _on_policy(
        1_000_000, 8, **_MUJOCO, rollout_steps=128, minibatches=8, discount=0.98, gae_lambda=0.92
    ),
    "playground/CartpoleBalance": _on_policy(
        500_000, 32, rollout_steps=64, learning_rate=1e-3, minibatches=8, epochs=5, initial_std=0.5
    ),
    _MINATAR: _on_policy(
        10_000_000,
        64,
        **_ON_GRIDS | SMALL_ENCODER,
        rollout_steps=128,
        learning_rate=5e-3,
        epochs=4,
        minibatches=8,
    ),
    # Schulman et al. (2017).
    atari.PREPROCESSED: _on_policy(
        10_000_000,
        8,
        **_ON_GRIDS,
        rollout_steps=128,
        learning_rate=2.5e-4,
        epochs=4,
        clip_range=0.1,
        normalize_rewards=False,
    ),
}

_CLASSIC = {"rollout_steps": 32, "reward_divisor": 10.0, "epsilon_steps": 40_000}

PQN: _Table = {
    # As for DQN, so many random actions keep falls in the data.
    "CartPole-v1": _on_policy(300_000, 32, **_CLASSIC, return_lambda=0.95, epsilon_end=0.4),
    "Acrobot-v1": _on_policy(500_000, 32, **_CLASSIC, learning_rate=3e-3),
    "jaxrl/CartPoleNoVelocity-v0": _on_policy(
        600_000, 32, **_CLASSIC, **_REMEMBERING, return_lambda=0.95, epsilon_end=0.3
    ),
    "jaxrl/Cue-v0": _on_policy(
        150_000, 16, **_REMEMBERING, rollout_steps=128, return_lambda=0.95, learning_rate=3e-3
    ),
    _SPREAD: _on_policy(
        200_000,
        8,
        agent_weights="shared",
        mixer="vdn",
        normalize_rewards=False,
        rollout_steps=64,
        epochs=8,
        learning_rate=3e-3,
        discount=0.85,
        return_lambda=0.5,
        epsilon_end=0.4,
        epsilon_steps=30_000,
    ),
    _MINATAR: _on_policy(
        10_000_000,
        64,
        **SMALL_ENCODER | _RAW,
        hidden=(),
        rollout_steps=32,
        epochs=2,
        minibatches=16,
        learning_rate=1.5e-3,
        return_lambda=0.65,
        epsilon_end=0.01,
        epsilon_steps=500_000,
    ),
}

ALL = [
    *((crossq, CROSSQ), (dqn, DQN), (ppo, PPO), (pqn, PQN)),
    *((rainbow, RAINBOW), (sac, SAC), (td3, TD3)),
]

# Where the defaults do as well as any table, only a budget is kept.
BUDGETS = [
    (alphazero, {"pgx/tic_tac_toe": 300_000, "pgx/connect_four": 5_000_000}),
    (crossq, {"Pendulum-v1": 6000}),
    (discrete_sac, {"CartPole-v1": 50_000}),
    (dqn, {"Acrobot-v1": 100_000, "jaxrl/CongestedOffloading-v0": 30_000}),
    (ppo, {"Acrobot-v1": 500_000, "InvertedPendulum-v5": 100_000}),
    (qr_dqn, {"Acrobot-v1": 300_000}),
    (sac, {"InvertedPendulum-v5": 50_000}),
    (tqc, {"Pendulum-v1": 15_000}),
    (xqc, dict.fromkeys([*_ON_MUJOCO, "Ant-v5"], 100_000) | {"Pendulum-v1": 6000}),
]
