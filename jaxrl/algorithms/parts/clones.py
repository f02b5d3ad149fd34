"""Reading behaviour cloning's state, for an actor that is to start as its policy."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.types import PyTree

# The largest standard deviation that a cloned actor starts with, where the actions' bounds are ±1.
MAX_STD = 0.2


def fitted_config(cloned: Any, config: Any, critic_warmup: int, **changes: Any) -> Any:
    """Checks both, and returns the config with the clone's layers and these `changes`."""
    if type(cloned).__module__ != "jaxrl.algorithms.bc":
        raise TypeError(f"state is another algorithm's, from {type(cloned).__module__}")
    theirs = cloned.config
    if theirs.context > 1 or theirs.memory is not None or "encoder" in cloned.params:
        raise ValueError(
            "only bc's plain network can start an actor: one with a context of 1, no memory, and "
            "no encoder, convolutions or images"
        )
    for name in ("actor", "encoder", "share_encoder", "convolutions", "memory"):
        if vars(config).get(name):
            raise ValueError(
                f"config.{name} must be left unset, as the actor is to be bc's network"
            )
    if config.critic_warmup is None:
        changes["critic_warmup"] = critic_warmup
    reading = {"normalize_observations": False, "scale_observations": theirs.scale_observations}
    reading["clip_observations"] = None
    if any(space.dtype == jnp.uint8 for space in jax.tree.leaves(cloned.spec.observation)):
        is_settled = theirs.divide_bytes != "auto" or not theirs._standardizes
        reading["divide_bytes"] = is_settled and theirs.divide_bytes
    return config.replace(hidden=theirs.hidden, **reading, **changes)


def layers(cloned: Any) -> dict[str, PyTree]:
    """Its weights, by the names that an `MLP` gives its layers."""
    count = len(cloned.config.hidden) + 1
    return {str(2 * i): cloned.params[f"model.{3 * i}"] for i in range(count)}


def with_actor(state: Any, cloned: Any, actor: PyTree) -> Any:
    """A first state with this actor, which reads observations as the clone does."""
    preprocessor = state.preprocessor.replace(normalizer=cloned.preprocessor.normalizer)
    return state.replace(params=state.params | {"actor": actor}, preprocessor=preprocessor)


def actor_share(state: Any) -> Any:
    """0 while only the critics learn, and then 1."""
    warmup = state.config.critic_warmup
    return 1 if warmup is None else (state.updates >= warmup).astype(jnp.float32)
