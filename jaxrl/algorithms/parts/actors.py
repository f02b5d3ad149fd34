"""An actor with a fixed standard deviation: its policy, and the loss by which it clones actions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.scipy.stats import norm

from jaxrl.algorithms.parts import actions, networks
from jaxrl.networks import MLP
from jaxrl.spaces.distributions import allowed
from jaxrl.types import Distribution, Policy, PyTree, Spec, TimeStep, Transition

_LOG_STD_RANGE = -5.0, 2.0


class ActorPolicy(Policy):
    """Takes the actor's best action; or with `explore` samples, unless it has no `log_std`.

    Attributes:
        actor: A function from observations to logits, or to actions on the scale of [−1, 1].
        log_std: The log standard deviation of continuous actions, on the same scale.
        squash: Whether continuous actions go through a tanh first.
    """

    actor: Callable[[PyTree], jax.Array]
    log_std: jax.Array | None
    spec: Spec = struct.field(pytree_node=False)
    explore: bool = struct.field(pytree_node=False)
    squash: bool = struct.field(pytree_node=False, default=True)

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        outputs = self.actor(timestep.observation)
        log_std = self.log_std if self.explore else None
        temperature = actions.temperature_of(self.explore, 1.0)
        found: Distribution = self.spec.action._distribution(
            outputs, timestep.mask, log_std, temperature, squash=self.squash
        )
        return found


def model(state: Any, params: PyTree, default: networks.Default = MLP) -> networks.Model:
    """From observations to logits, or to continuous actions before a tanh."""
    size = state.spec.action._size
    return networks.model(state, "actor", state.config.actor, params, size, default)


def with_log_std(spec: Spec, weights: PyTree) -> PyTree:
    """The initial parameters of an actor: its `network`'s, and for continuous actions `log_std`."""
    if not (size := spec.action._spread_size):
        return {"network": weights}
    return {"network": weights, "log_std": jnp.zeros(size, jnp.float32)}


def log_std(params: PyTree) -> jax.Array | None:
    """That of `with_log_std`'s parameters, within its range."""
    return jnp.clip(params["log_std"], *_LOG_STD_RANGE) if "log_std" in params else None


def cloning_losses(spec: Spec, params: PyTree, outputs: jax.Array, batch: Transition) -> jax.Array:
    """−log π(a|s) for each row, given `with_log_std`'s parameters and their network's outputs."""
    if (spread := log_std(params)) is None:
        return cross_entropy(spec, outputs, batch)
    action = spec.action._as_vector(batch.action)
    return -norm.logpdf(action, jnp.tanh(outputs), jnp.exp(spread)[None]).sum(axis=-1)


def cross_entropy(spec: Spec, logits: jax.Array, batch: Transition) -> jax.Array:
    """−log π(a|s) for discrete actions. One that was taken against its mask counts as legal."""
    taken = spec.action._as_vector(batch.action)
    legal = None if batch.mask is None else allowed(batch.mask) | (taken > 0)
    logits = actions.predicted_action(spec.action, logits, legal)
    return jnp.asarray(optax.softmax_cross_entropy(logits, taken))
