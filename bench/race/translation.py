"""jaxrl's tuned settings, as far as Stable-Baselines3 and sb3-contrib have their like."""

from typing import Any


def in_zoo_terms(name: str, env: str) -> dict[str, Any]:
    """As in `tasks.ZOO`; but a learning rate is its first and last value, and noise its size."""
    import gymnasium

    from jaxrl.algorithms import BUILT_IN, tuned

    config, steps, loop = (own := tuned(BUILT_IN[name], env)).config, own.steps, own.loop
    envs, last = loop.get("num_envs", 1), config.decay_to if config.decay_updates else 1
    normalized = {"norm_obs": True, "norm_reward": bool(config.normalize_rewards)}
    settings = {
        "steps": steps,
        "envs": envs,
        "normalize": config.normalize_observations and normalized | {"gamma": config.discount},
        "learning_rate": [config.learning_rate, config.learning_rate * last],
        "gamma": config.discount,
        "policy_kwargs": {"net_arch": config.hidden},
    }
    if name == "ppo":
        return settings | {
            "n_steps": config.rollout_steps,
            "n_epochs": config.epochs,
            "batch_size": envs * config.rollout_steps // config.minibatches,
            "gae_lambda": config.gae_lambda,
            "ent_coef": config.entropy_weight,
        }
    settings |= {
        "batch_size": config.batch_size,
        "buffer_size": config.buffer_size,
        "learning_starts": loop["warmup"],
        "train_freq": loop.get("update_every", 1),
        "gradient_steps": loop.get("num_updates", 1),
        "policy_delay": config.actor_period,
    }
    if name == "td3":
        noise = [config.exploration_noise] * gymnasium.make(env).action_space.shape[0]
        return settings | {"tau": config.target_rate, "action_noise": noise}
    layers = {"pi": config.hidden, "qf": config.critic_hidden}
    return settings | {
        "ent_coef": f"auto_{config.temperature}",
        "policy_kwargs": {"net_arch": layers},
    }
