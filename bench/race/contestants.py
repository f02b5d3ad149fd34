"""Whole programs that train, and print the score of each evaluation until they are stopped.

Each imports its own library and nothing more, since importing counts.
"""

import json
import os
import sys
from typing import Any

from bench.race.tasks import EPISODES, ON_POLICY, REJAX, SETTINGS, TASKS, ZOO


def announce(steps: int, score: float) -> None:
    print("scored", int(steps), float(score), flush=True)


def jaxrl_tuned(name: str, env: str, seed: int, every: int) -> None:
    import jaxrl

    def told(run: jaxrl.Run) -> None:
        announce(run.steps, run.latest[0]["evaluation/return_mean"])

    options = {"eval_every": every, "eval_episodes": EPISODES, "progress": False}
    jaxrl.train(getattr(jaxrl.algorithms, name), env=env, seed=seed, callbacks=[told], **options)


def stable_baselines3(name: str, env: str, seed: int, every: int) -> None:
    from bench.harness import machine

    machine.torch_device(1)
    if name in ("qrdqn", "tqc", "crossq"):
        import sb3_contrib as library
    else:
        import stable_baselines3 as library
    _zoo(library, name, env, seed, every)


def sbx(name: str, env: str, seed: int, every: int) -> None:
    import sbx as library

    _zoo(library, name, env, seed, every)


def rejax(name: str, env: str, seed: int, every: int) -> None:
    from unittest import mock

    import distrax
    import jax
    import rejax as library
    from rejax.evaluate import evaluate

    def greedy_score(algorithm: Any, state: Any, key: jax.Array) -> jax.Array:
        """Its own evaluation samples actions, which would lower the score."""
        with mock.patch.object(distrax.Distribution, "sample", lambda own, **_: own.mode()):
            act, limit = algorithm.make_act(state), algorithm.env_params.max_steps_in_episode
            return evaluate(act, key, algorithm.env, algorithm.env_params, EPISODES, limit)[
                1
            ].mean()

    once = {"total_timesteps": every, "eval_freq": every, "skip_initial_evaluation": True}
    algorithm = library.get_algo(name).create(env=env, **REJAX[env][name], **once)
    algorithm = algorithm.replace(eval_callback=greedy_score)
    state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(seed))
    train = jax.jit(lambda state: algorithm.train(train_state=state)).lower(state).compile()
    while True:
        state, scores = train(state)
        announce(state.global_step, scores[0])


def _zoo(library: Any, name: str, env: str, seed: int, every: int) -> None:
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

    settings = _translated() if SETTINGS in os.environ else dict(ZOO[env][name])
    steps, count = settings.pop("steps"), settings.pop("envs", 1)
    envs, eval_env = make_vec_env(env, count, seed), make_vec_env(env, EPISODES, seed + 1000)
    if normalize := settings.pop("normalize", False):
        envs, eval_env = (
            VecNormalize(envs, **{} if normalize is True else normalize),
            VecNormalize(eval_env, training=False, norm_reward=False),
        )

    class Scoring(BaseCallback):
        def _on_step(self) -> bool:
            if self.n_calls % (every // count) == 0:
                if isinstance(envs, VecNormalize):
                    sync_envs_normalization(envs, eval_env)
                announce(self.num_timesteps, evaluate_policy(self.model, eval_env, EPISODES)[0])
            return True

    kind = getattr(library, "CrossQ" if name == "crossq" else name.upper())
    kind("MlpPolicy", envs, seed=seed, **settings).learn(steps, Scoring())


def _translated() -> dict[str, Any]:
    """What `translation.in_zoo_terms` gave, with the objects that JSON cannot hold."""
    import numpy as np
    from stable_baselines3.common.noise import NormalActionNoise

    settings: dict[str, Any] = json.loads(os.environ[SETTINGS])
    first, last = settings["learning_rate"]
    settings["learning_rate"] = lambda left: last + (first - last) * left
    if deviations := settings.get("action_noise"):
        settings["action_noise"] = NormalActionNoise(
            np.zeros_like(deviations), np.array(deviations)
        )
    return settings


PROGRAMS = {
    "jaxrl": jaxrl_tuned,
    "Stable-Baselines3": stable_baselines3,
    "sbx": sbx,
    "rejax": rejax,
}

if __name__ == "__main__":
    library, name, env, seed = sys.argv[1:]
    PROGRAMS[library.partition(",")[0]](
        name, env, int(seed), TASKS[env].every[name not in ON_POLICY]
    )
