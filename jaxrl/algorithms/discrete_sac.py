"""Soft actor-critic for discrete actions (Christodoulou, 2019).

The actor is a softmax over the legal actions, and the critics give every action's value. So each
expectation is an exact sum. With V(s; Q) = Σₐ π(a|s) · (min Qᵢ(s, a) − α · log π(a|s)):

    y           = r + γ · (1 − terminated) · V(s′; Q̄)
    each critic   minimises (Qᵢ(s, a) − y)²
    the actor     maximises V(s; Q)
    α             minimises log α · (the entropy − c · log of the number of legal actions)
    the targets   move towards their networks
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import (
    configs,
    networks,
    off_policy,
    optimizers,
    policies,
    q_learning,
    soft,
    states,
)
from jaxrl.algorithms.parts.actions import check_discrete
from jaxrl.algorithms.parts.batches import mean_loss, td_target
from jaxrl.algorithms.parts.networks import Model
from jaxrl.algorithms.parts.optimizers import descend, descend_critics, update_targets
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import in_any_units, initializer
from jaxrl.settings import setting
from jaxrl.spaces import combinations
from jaxrl.spaces.distributions import allowed, pick
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "actor_loss", "buffer", "critic_loss", "critic_target", "init",
    "policy", "prepare", "q_values", "sampler", "temperature_loss", "update",
]  # fmt: skip


class Config(configs.OffPolicy, kw_only=True):
    """Discrete SAC's settings."""

    learning_rate: float = configs.learning_rate(1e-3)
    target_rate: float = configs.target_rate(0.01)
    temperature: float = configs.temperature(0.2)
    learn_temperature: bool = configs.learn_temperature(True)
    entropy_share: float = setting(
        0.5, "The target entropy as a share of a uniform policy's, c.", low=0, high=1
    )
    num_critics: int = configs.num_critics(2)
    hidden: tuple[int, ...] = configs.hidden((64, 64))
    actor: nn.Module | None = configs.network("From observations to a logit for each action.")
    critic: nn.Module | None = configs.network("From observations to a value for each action.")
    batch_size: int = configs.batch_size(64)
    buffer_size: int = configs.buffer_size(100_000)
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides(
        "critic_target", "critic_loss", "actor_loss", "temperature_loss"
    )

    def validate(self) -> None:
        super().validate()
        soft.validate(self)


class State(states.WithTargets):
    """All that the next update needs."""

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    check_discrete("discrete_sac", spec)
    key, actor_key, *critic_keys = draws.split(key, 2 + config.num_critics)
    state, names = State._blank(key, spec, config), soft.critic_names(config)
    params = {"actor": _actor(state, None).init(actor_key)}
    for name, critic_key in zip(names, critic_keys, strict=True):
        params[name] = _critic(state, None).init(critic_key)
    return soft.init(state, params, names)


def q_values(state: State, observation: PyTree) -> jax.Array:
    """Returns the least of the critics' Q(s, ·), for raw observations with any leading axes."""
    return state.preprocessor.values(_least_q(state, state.params, observation))


@replaceable
def critic_target(state: State, batch: Transition) -> jax.Array:
    """Returns y."""
    batch = q_learning.read(state, batch)
    logits = _actor(state, state.params["actor"])(batch.next_observation)
    q = _least_q(state, state.target_params, batch.next_observation)
    return td_target(state, batch, _soft_value(state, logits, q, batch.next_mask)[0])


@replaceable
def critic_loss(
    params: PyTree, state: State, batch: Transition, target: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of one critic's `params`, and its Q(s, a)."""
    values = _critic(state, params)(batch.observation, key=dropout_key)
    q = pick(values, q_learning.taken(state, batch))
    return mean_loss(batch, optax.squared_error(q, target)), q


@replaceable
def actor_loss(
    params: PyTree, state: State, batch: Transition, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of the actor's `params`, and each row's entropy."""
    batch = q_learning.read(state, batch, *["mask"] * state.spec.masked)
    logits = _actor(state, params)(batch.observation, key=dropout_key)
    q = _least_q(state, state.params, batch.observation)
    value, entropy = _soft_value(state, logits, q, batch.mask)
    return -mean_loss(batch, value), entropy


@replaceable
def temperature_loss(
    log_temperature: jax.Array, state: State, batch: Transition, entropy: jax.Array
) -> jax.Array:
    """Returns the loss that raises α while the entropy is below its target."""
    space = state.spec.action
    mask = combinations.mask(space, batch.mask)
    choices = combinations.count(space) if mask is None else allowed(mask).sum(axis=-1)
    target = state.config.entropy_share * jnp.log(jnp.float32(choices))
    return log_temperature * jnp.mean(entropy - target)


@in_any_units
def update(state: State, batch: Transition) -> tuple[State, Metrics]:
    """Steps each optimiser in turn, and then moves the targets.

    Metrics: those of `sac.update`.
    """
    names, rate = soft.critic_names(state.config), optimizers.learning_rate(state)
    batch = q_learning.read(state, batch)
    key, actor_key, *critic_keys = draws.split(state.key, 2 + len(names))

    y = critic_target(state, batch)
    state, losses, qs = descend_critics(state, names, rate, critic_loss, critic_keys, batch, y)
    metrics = off_policy.critic_metrics(batch, losses, qs, y)

    state, (loss, entropy) = descend(state, "actor", rate, actor_loss, batch, actor_key)
    metrics |= {"actor_loss": loss, "entropy": entropy.mean()}
    state, own = soft.step_temperature(state, rate, temperature_loss, batch, entropy)
    return soft.finished(update_targets(state), key, metrics | own)


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the likeliest action, or with `explore` one that samples."""
    logits = _actor(state, state.params["actor"])
    if not explore:
        return q_learning.policy(state, logits, explore=False)
    return policies.as_one_choice(state.spec, functools.partial(policies.Softmax, logits))


buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = states.prepare


def _soft_value(
    state: State, logits: jax.Array, q: jax.Array, mask: Any
) -> tuple[jax.Array, jax.Array]:
    """V, and the entropy in it."""
    mask = combinations.mask(state.spec.action, mask)
    is_legal = jnp.ones(logits.shape, bool) if mask is None else allowed(mask)
    log_probs = jnp.where(is_legal, jax.nn.log_softmax(jnp.where(is_legal, logits, -jnp.inf)), 0)
    probs = jnp.where(is_legal, jnp.exp(log_probs), 0)
    entropy = -jnp.sum(probs * log_probs, axis=-1)
    return jnp.sum(probs * q, axis=-1) + soft.temperature(state) * entropy, entropy


def _least_q(state: State, params: PyTree, observation: PyTree) -> jax.Array:
    critics = (_critic(state, params[name]) for name in soft.critic_names(state.config))
    return jnp.stack([critic(observation) for critic in critics]).min(axis=0)


def _actor(state: State, params: PyTree) -> Model:
    outputs = combinations.count(state.spec.action)
    return networks.model(state, "actor", state.config.actor, params, outputs)


def _critic(state: State, params: PyTree) -> Model:
    outputs = combinations.count(state.spec.action)
    return networks.model(state, "critic", state.config.critic, params, outputs)
