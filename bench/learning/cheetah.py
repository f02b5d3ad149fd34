"""HalfCheetah's medium and medium-replay data, made as D4RL's were (Fu et al., 2020).

SAC trains until it is about a third as good as an expert. Its replay is one dataset, and episodes
of its exploring policy at that point are the other.
"""

from typing import Any

import gymnasium
import jax
import numpy as np

import jaxrl
from jaxrl.algorithms import sac
from jaxrl.data import Episodes

ENV = "HalfCheetah-v5"
MEDIUM_RETURN, MEDIUM_STEPS = 4500, 200_000


class _Recorded(gymnasium.Wrapper):
    """Keeps every transition."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.rows: list[tuple] = []

    def reset(self, **options: Any) -> Any:
        self.observation, info = super().reset(**options)
        return self.observation, info

    def step(self, action: Any) -> Any:
        result = super().step(action)
        self.rows.append((self.observation, np.array(action), *result[:4]))
        self.observation = result[0]
        return result


def datasets(seed: int) -> dict[str, Episodes]:
    """The "medium" and the "medium-replay" episodes."""
    env, preset = _Recorded(gymnasium.make(ENV)), jaxrl.algorithms.tuned(sac, ENV)
    run = jaxrl.train(
        sac,
        env=env,
        config=preset.config,
        steps=preset.steps,
        **preset.loop,
        seed=seed,
        eval_env=ENV,
        eval_every=2000,
        eval_episodes=2,
        callbacks=[lambda run: run.latest[0]["evaluation/return_mean"] >= MEDIUM_RETURN],
        progress=False,
    )
    names = ("observation", "action", "next_observation", "reward", "terminated", "truncated")
    columns = dict(zip(names, map(np.array, zip(*env.rows, strict=True)), strict=True))
    policy, key = run.policy(explore=True), jax.random.key(seed)
    return {
        "medium": jaxrl.collect(ENV, policy, steps=MEDIUM_STEPS, num_envs=10, key=key),
        "medium-replay": Episodes.from_arrays(**columns, env=ENV),
    }
