"""Tuned settings for each algorithm and some envs. docs/benchmarks.md has their scores."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.algorithms import dqn, ppo, sac, td3
from jaxrl.algorithms.parts.observations import holds_pixels
from jaxrl.envs.host import atari
from jaxrl.networks.cnn import has_image
from jaxrl.types import Spec

# A grid with a shorter side than this is no picture. MiniGrid declares its codes as 0 to 255.
_LEAST_PICTURE = 28
# One convolution, as Young and Tian (2019) have for MinAtar, and the least grid that it is for.
_SMALL_ENCODER: dict[str, Any] = {
    "convolutions": ((8, 3, 1),),
    "encoder_width": 64,
}
_LEAST_GRID = 5


@dataclasses.dataclass(frozen=True)
class Tuned:
    """Settings that work well together.

    Attributes:
        config: The algorithm's config.
        steps: The budget for which they were tuned.
        loop: Keyword arguments of the loop, which `jaxrl.train` takes too.
        env: The id of the env with the preprocessing that they need, if that is another id.
    """

    config: Any
    steps: int
    loop: Mapping[str, int]
    env: str | None = None


def holds_codes(space: Any) -> bool:
    """Whether a space is uint8, but too narrow or too small a grid to be intensities."""
    if space.dtype != np.uint8:
        return False
    is_grid = len(space.shape) > 1 and sorted(space.shape)[-2] < _LEAST_PICTURE
    return is_grid or bool(space.high.min() < 255)


def wants_bytes_whole(config: Any, spec: Spec) -> bool:
    """Whether `divide_bytes` is best turned off.

    Standardising suits any numbers. An algorithm that does none needs intensities divided.
    """
    spaces = [space for space in jax.tree.leaves(spec.observation) if space.dtype == np.uint8]
    if hasattr(config, "scale_observations"):
        return any(map(holds_codes, spaces))
    return not all(map(holds_pixels, spaces))


def for_envs(preset: Tuned, num_envs: int) -> Any:
    """The tuned config for another number of envs: its rate decays over as many steps."""
    config, share = preset.config, num_envs / preset.loop.get("num_envs", num_envs)
    if share == 1 or not hasattr(config, "rollout_steps") or config.decay_updates is None:
        return config
    # Minibatches keep their size, as far as that leaves the default number of them.
    minibatches = max(round(config.minibatches * min(share, 1)), min(config.minibatches, 4))
    decay_updates = max(round(config.decay_updates / share), 1)
    return config.replace(decay_updates=decay_updates, minibatches=minibatches)


def for_small_grids(config: Any, spec: Spec) -> dict[str, Any]:
    """The settings that give a convolution to grids with channels, if they are no pictures."""
    spaces = jax.tree.leaves(spec.observation)
    is_grid = (len(space.shape) == 3 and sorted(space.shape)[1] >= _LEAST_GRID for space in spaces)
    if not hasattr(config, "convolutions") or has_image(spaces) or not any(is_grid):
        return {}
    return dict(_SMALL_ENCODER)


def tuned(algorithm: Any, env: str) -> Tuned | None:
    """Returns the tuned settings for an algorithm on the env with this id, if there are any."""
    if not isinstance(env, str):
        raise TypeError(f"env must be an id such as 'CartPole-v1', got {env!r}")
    tables = [(dqn, _DQN), (ppo, _PPO), (sac, _SAC), (td3, _TD3)]
    table = next((table for own, table in tables if own is algorithm), {})
    game = atari.preprocessed_id(env)
    family = next((prefix for prefix in _FAMILIES if (game or env).startswith(prefix)), env)
    if family not in table:
        return None
    steps, loop, config = table[family]
    return Tuned(algorithm.Config(**config), steps, dict(loop), None if game == env else game)


# The envs whose ids start so share their settings.
_MINATAR = "pgx/minatar-"
_FAMILIES = atari.PREPROCESSED, _MINATAR

# By env: the budget, the loop's settings and the config.
_Table = dict[str, tuple[int, dict[str, int], dict[str, Any]]]

# A rate decays so that the last policy is a settled one, but not to 0, so that a longer run learns.
_DQN: _Table = {
    "CartPole-v1": (
        50_000,
        {"warmup": 1000},
        {
            "learning_rate": 2.5e-3,
            "decay_updates": 50_000,
            "decay_to": 0.02,
            "epsilon_steps": 8000,
            "batch_size": 128,
        },
    ),
    "Acrobot-v1": (
        100_000,
        {"warmup": 1000},
        {
            "decay_updates": 100_000,
            "decay_to": 0.02,
            "epsilon_steps": 12_000,
            "target_period": 250,
            "buffer_size": 50_000,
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

_SMALL = {"hidden": (64, 64), "batch_size": 128, "buffer_size": 100_000}

# Smaller than the papers' networks and batches, for speed, and with a higher rate.
_RUNNING = {
    "hidden": (128, 128),
    "batch_size": 128,
    "learning_rate": 1e-3,
    "buffer_size": 1_000_000,
}
_ON_MUJOCO: _Table = dict.fromkeys(
    ["Hopper-v5", "HalfCheetah-v5", "Walker2d-v5"], (1_000_000, {"warmup": 5000}, _RUNNING)
)

_SAC: _Table = {
    **_ON_MUJOCO,
    "Pendulum-v1": (
        20_000,
        {"warmup": 500},
        _SMALL | {"learning_rate": 2e-3, "discount": 0.98},
    ),
    # Random actions reach the goal about once in 500,000 steps, and priorities make the most of it.
    "MountainCarContinuous-v0": (
        2_040_000,
        {"warmup": 2_000_000},
        {
            "learning_rate": 1e-3,
            "discount": 0.999,
            "temperature": 0.1,
            "hidden": (64, 64),
            "scale_observations": True,
            "batch_size": 64,
            "buffer_size": 2_040_000,
            "replay": "prioritized",
            "n_step": 10,
        },
    ),
    "InvertedPendulum-v5": (50_000, {"warmup": 1000}, _SMALL | {"learning_rate": 1e-3}),
}

_TD3: _Table = {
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


def _ppo(steps: int, num_envs: int, **config: Any) -> tuple[int, dict[str, int], dict[str, Any]]:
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

_PPO: _Table = {
    "CartPole-v1": _ppo(100_000, 16, rollout_steps=64, learning_rate=1e-3),
    "Acrobot-v1": _ppo(500_000, 16, rollout_steps=128, learning_rate=1e-3, epochs=4),
    "Pendulum-v1": _ppo(500_000, 16, rollout_steps=128, learning_rate=1e-3, discount=0.95),
    "InvertedPendulum-v5": _ppo(100_000, 8, rollout_steps=128, learning_rate=1e-3),
    # With less noise or foresight, it settles on one long dive.
    "Hopper-v5": _ppo(1_000_000, 8, **_WALKING | {"initial_std": 0.7, "discount": 0.995}),
    "Walker2d-v5": _ppo(1_000_000, 8, **_WALKING),
    "HalfCheetah-v5": _ppo(
        1_000_000, 8, **_MUJOCO, rollout_steps=128, minibatches=8, discount=0.98, gae_lambda=0.92
    ),
    "playground/CartpoleBalance": _ppo(
        500_000, 32, rollout_steps=64, learning_rate=1e-3, minibatches=8, epochs=5, initial_std=0.5
    ),
    _MINATAR: _ppo(
        10_000_000,
        64,
        **_ON_GRIDS | _SMALL_ENCODER,
        rollout_steps=128,
        learning_rate=5e-3,
        epochs=4,
        minibatches=8,
    ),
    # Schulman et al. (2017).
    atari.PREPROCESSED: _ppo(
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
