"""An actor on normalised observations: its policy, and the loss by which it clones actions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.scipy.stats import norm

from jaxrl.algorithms.parts import actions
from jaxrl.algorithms.parts.observations import Normalizer, normalized
from jaxrl.spaces.distributions import allowed
from jaxrl.types import Distribution, Policy, PyTree, Spec, TimeStep, Transition

_LOG_STD_RANGE = -5.0, 2.0


class ActorPolicy(Policy):
    """Takes the actor's best action; or with `explore` samples, unless it has no spread.

    Attributes:
        actor: A function from inputs to logits, or to continuous actions on the scale of [−1, 1].
        log_std: The spread of continuous actions around that, on the same scale.
        normalizer: The observations' statistics, or None if it is shown a memory's output.
        squash: Whether continuous actions go through a tanh first.
    """

    actor: Callable[[PyTree], jax.Array]
    log_std: jax.Array | None
    normalizer: Normalizer | None
    spec: Spec = struct.field(pytree_node=False)
    explore: bool = struct.field(pytree_node=False)
    squash: bool = struct.field(pytree_node=False, default=True)

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        seen = timestep.observation
        outputs = self.actor(seen if self.normalizer is None else normalized(self, seen))
        log_std = self.log_std if self.explore else None
        temperature = actions.temperature_of(self.explore, 1.0)
        found: Distribution = self.spec.action._distribution(
            outputs, timestep.mask, log_std, temperature, squash=self.squash
        )
        return found


def with_spread(spec: Spec, weights: PyTree) -> PyTree:
    """The first parameters of an actor: its `network`'s, and for continuous actions `log_std`."""
    if not (size := spec.action._spread_size):
        return {"network": weights}
    return {"network": weights, "log_std": jnp.zeros(size, jnp.float32)}


def log_std(params: PyTree) -> jax.Array | None:
    """That of `with_spread`'s parameters, within its range."""
    return jnp.clip(params["log_std"], *_LOG_STD_RANGE) if "log_std" in params else None


def cloning_losses(spec: Spec, params: PyTree, outputs: jax.Array, batch: Transition) -> jax.Array:
    """−log π(a|s) for each row, given `with_spread`'s parameters and their network's outputs."""
    if (spread := log_std(params)) is None:
        return cross_entropy(spec, outputs, batch)
    action = actions.encode_action(spec.action, batch.action)
    return -norm.logpdf(action, jnp.tanh(outputs), jnp.exp(spread)[None]).sum(axis=-1)


def cross_entropy(spec: Spec, logits: jax.Array, batch: Transition) -> jax.Array:
    """−log π(a|s) for discrete actions. One that was taken against its mask counts as legal."""
    taken = actions.encode_action(spec.action, batch.action)
    legal = None if batch.mask is None else allowed(batch.mask) | (taken > 0)
    logits = actions.predicted_action(spec.action, logits, legal)
    return jnp.asarray(optax.softmax_cross_entropy(logits, taken))
