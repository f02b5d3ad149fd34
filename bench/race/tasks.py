"""What is raced, and with which settings.

Stable-Baselines3, sb3-contrib and sbx have those of RL Baselines3 Zoo, and rejax those in its
repository. jaxrl has its tuned ones, which Stable-Baselines3 also gets in an entry of its own.
"""

from typing import Any, NamedTuple

EPISODES = 10
ON_POLICY = ("ppo", "pqn")
SETTINGS = "RACE_SETTINGS"  # The variable in which a peer gets jaxrl's.


class Task(NamedTuple):
    """An env and the score to reach.

    Attributes:
        score: The mean return, over `EPISODES` greedy episodes, that ends a run.
        seeds: How many runs each library gets.
        every: The steps between evaluations, of on-policy and of off-policy algorithms.
        limit: The seconds after which a run is given up.
    """

    score: float
    seeds: int
    every: tuple[int, int]
    limit: int


TASKS = {
    "CartPole-v1": Task(475, 5, (5000, 2500), 120),
    "Acrobot-v1": Task(-100, 5, (10_000, 2500), 120),
    "Pendulum-v1": Task(-200, 5, (10_000, 500), 120),
    "LunarLander-v3": Task(200, 5, (32_000, 10_000), 240),
    "HalfCheetah-v5": Task(4000, 3, (25_000, 5000), 300),
}


def _falling(start: float) -> Any:
    return lambda left: start * left


_WIDE = {"net_arch": [256, 256]}
_DQN = {
    **{"learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000, "learning_starts": 0},
    **{"target_update_interval": 250, "train_freq": 4, "gradient_steps": -1},
    **{"exploration_fraction": 0.12, "exploration_final_eps": 0.1, "policy_kwargs": _WIDE},
}
_CARTPOLE = {
    **{"steps": 50_000, "learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000},
    **{"learning_starts": 1000, "target_update_interval": 10, "train_freq": 256},
    **{"gradient_steps": 128, "exploration_fraction": 0.16, "exploration_final_eps": 0.04},
}
# `steps`, `envs` and `normalize` are the zoo's own keys, and the rest are the algorithm's.
ZOO: dict[str, dict[str, dict[str, Any]]] = {
    "CartPole-v1": {
        "ppo": {
            **{"steps": 100_000, "envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20},
            **{"gae_lambda": 0.8, "gamma": 0.98},
            **{"learning_rate": _falling(1e-3), "clip_range": _falling(0.2)},
        },
        "dqn": _CARTPOLE | {"policy_kwargs": _WIDE},
        "qrdqn": _CARTPOLE | {"policy_kwargs": _WIDE | {"n_quantiles": 10}},
    },
    "Acrobot-v1": {
        "ppo": {
            **{"steps": 1_000_000, "envs": 16, "normalize": True},
            **{"n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4},
        },
        "dqn": {"steps": 100_000, **_DQN},
        "qrdqn": {"steps": 100_000, **_DQN, "policy_kwargs": _WIDE | {"n_quantiles": 25}},
    },
    "Pendulum-v1": {
        "ppo": {
            **{"steps": 100_000, "envs": 4, "n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3},
            **{"use_sde": True, "sde_sample_freq": 4},
        },
        "sac": {"steps": 20_000, "learning_rate": 1e-3},
        "tqc": {"steps": 20_000, "learning_rate": 1e-3},
        "crossq": {"steps": 20_000, "policy_delay": 2, "policy_kwargs": _WIDE},
    },
    "LunarLander-v3": {
        "dqn": {"steps": 100_000, **_DQN},
        "ppo": {
            **{"steps": 1_000_000, "envs": 16, "n_steps": 1024, "batch_size": 64, "n_epochs": 4},
            **{"gae_lambda": 0.98, "gamma": 0.999, "ent_coef": 0.01},
        },
    },
    # The zoo's TQC and CrossQ cost more for each step: the critics of its CrossQ are 2,048 wide.
    "HalfCheetah-v5": {"sac": {"steps": 1_000_000, "learning_starts": 10_000}},
}

_REJAX_PPO = {
    **{"agent_kwargs": {"activation": "tanh"}, "num_envs": 5, "num_steps": 100, "num_epochs": 5},
    **{"num_minibatches": 5, "learning_rate": 7.5e-4, "max_grad_norm": 0.5, "ent_coef": 0.01},
}
_REJAX_SAC = {
    **{"agent_kwargs": {"activation": "tanh"}, "num_envs": 5, "num_epochs": 2, "polyak": 0.95},
    **{"buffer_size": 10_000, "fill_buffer": 1000, "batch_size": 256, "learning_rate": 1e-3},
}
REJAX: dict[str, dict[str, dict[str, Any]]] = {
    "CartPole-v1": {"ppo": _REJAX_PPO, "sac": _REJAX_SAC | {"target_entropy_ratio": 0.7}},
    "Acrobot-v1": {
        "ppo": _REJAX_PPO | {"normalize_observations": True},
        "sac": _REJAX_SAC | {"target_entropy_ratio": 0.1},
    },
    "Pendulum-v1": {
        "sac": {
            **{"agent_kwargs": {"activation": "swish"}, "num_envs": 1, "num_epochs": 1},
            **{"buffer_size": 10_000, "fill_buffer": 256, "batch_size": 256, "polyak": 0.98},
            **{"learning_rate": 0.01, "normalize_observations": True},
        },
        "td3": {
            **{"actor_kwargs": {"activation": "swish"}, "critic_kwargs": {"activation": "swish"}},
            **{"num_envs": 1, "num_epochs": 1, "buffer_size": 10_000, "fill_buffer": 1000},
            **{"batch_size": 100, "learning_rate": 1e-3, "polyak": 0.95, "max_grad_norm": 100},
            **{"exploration_noise": 0.3, "target_noise": 0.2, "target_noise_clip": 0.5},
            **{"policy_delay": 2, "normalize_observations": True},
        },
    },
}

JAXRL = {
    "CartPole-v1": ("ppo",),
    "Acrobot-v1": ("dqn", "qr_dqn", "pqn", "ppo"),
    "Pendulum-v1": ("td3", "sac", "crossq"),
    "LunarLander-v3": ("ppo", "rainbow"),
    "HalfCheetah-v5": ("xqc", "crossq", "ppo"),
}

# Of those, the best that Stable-Baselines3 or sb3-contrib has too.
SHARED = {
    "CartPole-v1": ("ppo",),
    "Acrobot-v1": ("ppo",),
    "Pendulum-v1": ("td3",),
    "LunarLander-v3": ("ppo",),
    "HalfCheetah-v5": ("crossq",),
}

SBX = {env: [name for name in own if name != "qrdqn"] for env, own in ZOO.items()}

# By library and env, the algorithms that enter.
NEWER, WARM = "jaxrl, on the newest JAX", "jaxrl, with a warm cache"
EQUAL = "Stable-Baselines3, with jaxrl's settings"
ENTRIES: dict[str, Any] = {
    "jaxrl": JAXRL,
    **{variant: {"CartPole-v1": JAXRL["CartPole-v1"]} for variant in (NEWER, WARM)},
    **{"Stable-Baselines3": ZOO, EQUAL: SHARED, "sbx": SBX, "rejax": REJAX},
}
