"""The datasets of the offline benchmarks, which they collect for themselves."""

import pathlib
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


def hopper_policy(policies: pathlib.Path, quality: str) -> jaxrl.Policy:
    """The sampling form of the "medium" or the "expert" policy."""
    with np.load(policies / ("hopper_sac.npz" if quality == "medium" else "hopper_cs285.npz")) as f:
        w = dict(f)

    def layer(name: str, x: Any) -> Any:
        return x @ w[f"{name}_w"] + w[f"{name}_b"]

    def medium(key: jax.Array, x: jax.Array) -> jax.Array:
        h = jax.nn.relu(layer("h1", jax.nn.relu(layer("h0", x))))
        spread = jnp.exp(jnp.clip(layer("log_std", h), -20, 2))
        return jnp.tanh(layer("mean", h) + spread * jax.random.normal(key, (3,)))

    def expert(key: jax.Array, x: jax.Array) -> jax.Array:
        h = jnp.tanh(layer("h1", jnp.tanh(layer("h0", (x - w["obs_mean"]) / w["obs_std"]))))
        noise = np.exp(w["log_std"]) * jax.random.normal(key, (3,))
        return jnp.clip(layer("mean", h) + noise, -1, 1)

    return jaxrl.Policy.from_function(medium if quality == "medium" else expert, stochastic=True)


def hopper(policies: pathlib.Path, seed: int, steps: int = 100_000) -> Episodes:
    """As many steps from the medium policy as from the expert."""
    keys = jax.random.split(jax.random.key(seed))
    return Episodes.concatenate(
        jaxrl.collect("Hopper-v5", hopper_policy(policies, quality), steps=steps, key=key)
        for quality, key in zip(("medium", "expert"), keys, strict=True)
    )
