"""Soft actor-critic for discrete actions (Christodoulou, 2019).

The actor is a softmax over the legal actions, and the critics give every action's value. So each
expectation is an exact sum. With V(s; Q) = Σₐ π(a|s) · (min Qᵢ(s, a) − α · log π(a|s)):

    y           = r + γ · (1 − terminated) · V(s′; Q̄)
    each critic   minimises (Qᵢ(s, a) − y)²
    the actor     maximises V(s; Q)
    α             minimises log α · (the entropy − c · log of the number of legal actions)
    the targets   move towards their networks
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import (
    common,
    networks,
    off_policy,
    optimizing,
    products,
    q_learning,
    soft,
)
from jaxrl.algorithms.parts.batches import mean_loss
from jaxrl.algorithms.parts.initializing import initializer
from jaxrl.algorithms.parts.observations import with_feature_types
from jaxrl.algorithms.parts.optimizing import descend
from jaxrl.algorithms.parts.overriding import replaceable
from jaxrl.algorithms.parts.policies import Softmax
from jaxrl.algorithms.parts.targets import move_targets, td_target, uncut
from jaxrl.networks.function import Function
from jaxrl.settings import Settings, setting
from jaxrl.spaces.distributions import allowed, pick
from jaxrl.types import Discrete, Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "actor_loss", "buffer", "critic_loss", "critic_target", "init", "policy",
    "prepare", "q_values", "sampler", "temperature_loss", "update",
]  # fmt: skip


class Config(Settings, kw_only=True):
    """Discrete SAC's settings."""

    learning_rate: float = common.learning_rate(1e-3)
    decay_updates: int | None = common.decay_updates(None)
    decay_to: float = common.decay_to(0.0)
    max_grad_norm: float | None = common.max_grad_norm(None)
    discount: float = common.discount(0.99)
    target_rate: float = common.target_rate(0.01)
    temperature: float = common.temperature(0.2)
    learn_temperature: bool = common.learn_temperature(True)
    entropy_share: float = setting(
        0.5, "c: the target entropy, as a share of a uniform policy's.", low=0, high=1
    )
    num_critics: int = common.num_critics(2)
    optimizer: Callable[..., optax.GradientTransformation] = common.optimizer(optax.adam)
    hidden: tuple[int, ...] = common.hidden((64, 64))
    divide_bytes: bool | None = common.divide_bytes(None)
    compute_dtype: Literal["float32", "bfloat16"] = common.compute_dtype("float32")
    actor: nn.Module | None = common.network("From observations to a logit for each action.")
    critic: nn.Module | None = common.network("From observations to a value for each action.")
    scale_observations: bool = common.scale_observations(False)
    batch_size: int = common.batch_size(64)
    buffer_size: int = common.buffer_size(100_000)
    replay: Literal["uniform", "prioritized", "none"] = common.replay("uniform")
    n_step: int = common.n_step(1)
    frame_stack: int | None = common.frame_stack(None)
    priority_exponent: float = common.priority_exponent(0.6)
    priority_correction: float = common.priority_correction(0.4)
    priority_updates: int = common.priority_updates(100_000)
    hindsight: Literal["future", "final", "episode"] | None = common.hindsight(None)
    hindsight_share: float = common.hindsight_share(0.8)
    goal_reward: Callable[..., Any] | None = common.goal_reward(None)
    goal_terminated: Callable[..., Any] | None = common.goal_terminated(None)
    overrides: Mapping[str, Callable[..., Any]] | None = common.overrides(
        "critic_target", "critic_loss", "actor_loss", "temperature_loss"
    )

    def validate(self) -> None:
        soft.validate(self)


class State(soft.State):
    __doc__ = soft.State.__doc__

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    key, actor_key, *critic_keys = draws.split(key, 2 + config.num_critics)
    state, names = soft.blank(State, key, spec, config), soft.critic_names(config)
    params = {"actor": _network(state, "actor", None).init(actor_key)}
    for name, critic_key in zip(names, critic_keys, strict=True):
        params[name] = _network(state, "critic", None).init(critic_key)
    return soft.filled(state, params, names)


def q_values(state: State, observation: PyTree) -> jax.Array:
    """Returns the least of the critics' Q(s, ·), for raw observations with any leading axes."""
    return _least_q(state, state.params, observation)


@replaceable
def critic_target(state: State, batch: Transition) -> jax.Array:
    """Returns y."""
    batch = q_learning.read(state, batch)
    logits = _network(state, "actor", state.params["actor"])(batch.next_observation)
    q = _least_q(state, state.target_params, batch.next_observation)
    return td_target(
        batch, state.config.discount, _soft_value(state, logits, q, batch.next_mask)[0]
    )


@replaceable
def critic_loss(
    params: PyTree, state: State, batch: Transition, target: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of one critic's `params`, and its Q(s, a)."""
    batch = q_learning.read(state, batch)
    q = pick(_network(state, "critic", params)(batch.observation, dropout_key), batch.action)
    return mean_loss(batch, optax.squared_error(q, target)), q


@replaceable
def actor_loss(
    params: PyTree, state: State, batch: Transition, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of the actor's `params`, and each row's entropy."""
    batch = q_learning.read(state, batch, ("mask",) * state.spec.masked)
    logits = _network(state, "actor", params)(batch.observation, dropout_key)
    value, entropy = _soft_value(state, logits, q_values(state, batch.observation), batch.mask)
    return -mean_loss(batch, value), entropy


@replaceable
def temperature_loss(
    log_temperature: jax.Array, state: State, batch: Transition, entropy: jax.Array
) -> jax.Array:
    """Returns the loss that raises α while the entropy is below its target."""
    mask = q_learning.read(state, batch).mask
    choices = _actions(state).n if mask is None else allowed(mask).sum(axis=-1)
    target = state.config.entropy_share * jnp.log(jnp.float32(choices))
    return log_temperature * jnp.mean(entropy - target)


def update(state: State, batch: Transition) -> tuple[State, Metrics]:
    """Steps each optimiser in turn, and then moves the targets.

    Metrics: those of `sac.update`.
    """
    config, names, rate = state.config, soft.critic_names(state.config), optimizing.decayed(state)
    key, actor_key, *critic_keys = draws.split(state.key, 2 + len(names))

    losses, qs, y = {}, {}, uncut(config, critic_target)(state, batch)
    for name, q_key in zip(names, critic_keys, strict=True):
        state, (losses[name], qs[name]) = descend(state, name, rate, critic_loss, batch, y, q_key)
    metrics = off_policy.critic_metrics(losses, qs, y)

    state, (loss, entropy) = descend(state, "actor", rate, actor_loss, batch, actor_key)
    metrics |= {"actor_loss": loss, "entropy": entropy.mean()}
    state, own = soft.with_temperature_step(state, rate, temperature_loss, batch, entropy)
    return soft.finished(move_targets(state), key, metrics | own)


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the likeliest action, or with `explore` one that samples."""
    logits = _network(state, "actor", state.params["actor"])
    if not explore:
        return q_learning.policy(state, logits, explore=False)
    flat = products.flat_spec("discrete_sac", state.spec)
    return products.policy_in(state.spec, Softmax(logits, flat))


buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = with_feature_types


def _soft_value(
    state: State, logits: jax.Array, q: jax.Array, mask: Any
) -> tuple[jax.Array, jax.Array]:
    """V, and the entropy in it."""
    is_legal = jnp.ones(logits.shape, bool) if mask is None else allowed(mask)
    log_probs = jnp.where(is_legal, jax.nn.log_softmax(jnp.where(is_legal, logits, -jnp.inf)), 0)
    probs = jnp.where(is_legal, jnp.exp(log_probs), 0)
    entropy = -jnp.sum(probs * log_probs, axis=-1)
    return jnp.sum(probs * q, axis=-1) + soft.temperature(state) * entropy, entropy


def _least_q(state: State, params: PyTree, observation: PyTree) -> jax.Array:
    critics = (_network(state, "critic", params[name]) for name in soft.critic_names(state.config))
    return jnp.stack([critic(observation) for critic in critics]).min(axis=0)


def _actions(state: State) -> Discrete:
    return q_learning.actions("discrete_sac", state.spec)


def _network(state: State, name: str, params: PyTree) -> Function:
    spaces, outputs = state.spec.observation, _actions(state).n
    found = networks.network(state.config, name, params, spaces, outputs, types=state.features)
    return found.replace(demand=f"{name} must give one value per row and action")
