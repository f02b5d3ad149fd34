"""The datasets of the offline benchmarks, which they collect for themselves."""

import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from jaxrl.algorithms import dqn, sac
from jaxrl.data import Episodes

# The learner, its env steps, and the steps that each of its snapshots contributes.
_LEARNERS = {"CartPole-v1": (dqn, 20_000, 5000), "Pendulum-v1": (sac, 6000, 5000)}
_SNAPSHOTS = 20
# Random steps, the expert's episodes among them, and demonstrations.
_IMITATION = {"Hopper-v5": (200_000, 30, 1), "Pendulum-v1": (450 * 200, 50, 5)}


def from_a_learner(env: str, seed: int) -> Episodes:
    """Mixed quality: equal steps from the exploring policy at 20 points of an online run."""
    (algorithm, budget, steps), snapshots = _LEARNERS[env], []
    jaxrl.train(
        algorithm,
        env=env,
        steps=budget,
        seed=seed,
        eval_every=budget // _SNAPSHOTS,
        eval_episodes=0,
        callbacks=[snapshots.append],
        progress=False,
    )
    keys = jax.random.split(jax.random.key(seed), len(snapshots))
    return Episodes.concatenate(
        jaxrl.collect(env, run.policy(explore=True), steps=steps, key=key)
        for run, key in zip(snapshots, keys, strict=True)
    )


def hopper_policy(policies: pathlib.Path, quality: str, noise: float = 1.0) -> jaxrl.Policy:
    """The "medium" or the "expert" policy, with that share of its own noise."""
    w, layer = _layers(policies / ("hopper_sac.npz" if quality == "medium" else "hopper_cs285.npz"))

    def medium(key: jax.Array, x: jax.Array) -> jax.Array:
        h = jax.nn.relu(layer("h1", jax.nn.relu(layer("h0", x))))
        spread = noise * jnp.exp(jnp.clip(layer("log_std", h), -20, 2))
        return jnp.tanh(layer("mean", h) + spread * jax.random.normal(key, (3,)))

    def expert(key: jax.Array, x: jax.Array) -> jax.Array:
        h = jnp.tanh(layer("h1", jnp.tanh(layer("h0", (x - w["obs_mean"]) / w["obs_std"]))))
        spread = noise * np.exp(w["log_std"])
        return jnp.clip(layer("mean", h) + spread * jax.random.normal(key, (3,)), -1, 1)

    return jaxrl.Policy.from_function(medium if quality == "medium" else expert, stochastic=True)


def hopper(policies: pathlib.Path, seed: int, steps: int = 100_000) -> Episodes:
    """As many steps from the medium policy as from the expert."""
    keys = jax.random.split(jax.random.key(seed))
    return Episodes.concatenate(
        jaxrl.collect("Hopper-v5", hopper_policy(policies, quality), steps=steps, key=key)
        for quality, key in zip(("medium", "expert"), keys, strict=True)
    )


def expert_policy(policies: pathlib.Path, env: str) -> jaxrl.Policy:
    """The public expert of Hopper-v5 or Pendulum-v1, with no noise."""
    if env == "Hopper-v5":
        return hopper_policy(policies, "expert", noise=0.0)
    layer = _layers(policies / "pendulum_sac.npz")[1]

    def act(x: jax.Array) -> jax.Array:
        h = jax.nn.relu(layer("h1", jax.nn.relu(layer("h0", x))))
        return 2 * jnp.tanh(jnp.clip(layer("mean", h), -2, 2))

    return jaxrl.Policy.from_function(act)


def for_imitation(policies: pathlib.Path, env: str, seed: int) -> dict[str, Episodes]:
    """The "random" episodes, the "good" ones to hide among them, and the "demonstrations"."""
    steps, good, shown = _IMITATION[env]
    keys, expert = jax.random.split(jax.random.key(seed), 3), expert_policy(policies, env)
    demonstrations = jaxrl.collect(env, expert, episodes=shown, key=keys[2])
    random = jaxrl.random_policy(demonstrations.spec)
    return {
        "random": jaxrl.collect(env, random, steps=steps, num_envs=10, key=keys[0]),
        "good": jaxrl.collect(env, expert, episodes=good, num_envs=10, key=keys[1]),
        "demonstrations": demonstrations,
    }


def _layers(path: pathlib.Path) -> tuple[dict[str, Any], Callable[[str, Any], Any]]:
    """A stored policy's arrays, and a function that applies one of its layers by name."""
    with np.load(path) as stored:
        w = dict(stored)
    return w, lambda name, x: x @ w[f"{name}_w"] + w[f"{name}_b"]
