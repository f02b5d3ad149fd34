"""Truncated quantile critics (Kuznetsov et al., 2020): SAC whose critics give quantiles.

Each of C critics gives M quantiles θ of the return. The targets' C · M at (s′, a′) are pooled, and
the C · k highest are dropped, which takes the place of SAC's minimum. The rest are zⱼ:

    yⱼ          = r + γ · (1 − terminated) · (zⱼ − α · log π(a′|s′))               a′ ~ π(·|s′)
    each critic   minimises meanᵢⱼ |τᵢ − 1[yⱼ < θᵢ]| · Huber(yⱼ − θᵢ(s, a))        τᵢ = (i + ½) / M
    the actor     minimises α · log π(ã|s) − the mean of all θ(s, ã)               ã ~ π(·|s)

α and the targets follow, as in SAC.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import optax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import common, off_policy, optimizing, quantiles, soft
from jaxrl.algorithms.parts.actions import float_actions
from jaxrl.algorithms.parts.batches import check_transitions, checked_noise, mean_loss
from jaxrl.algorithms.parts.initializing import initializer
from jaxrl.algorithms.parts.observations import with_feature_types
from jaxrl.algorithms.parts.optimizing import descend
from jaxrl.algorithms.parts.overriding import replaceable
from jaxrl.algorithms.parts.targets import move_targets, td_target, uncut
from jaxrl.data.sampling import decisions
from jaxrl.settings import Settings, setting
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "actor_loss", "buffer", "critic_loss", "critic_target", "init", "policy",
    "prepare", "q_values", "sampler", "temperature_loss", "update",
]  # fmt: skip


class Config(Settings, kw_only=True):
    """TQC's settings."""

    learning_rate: float = common.learning_rate(3e-4)
    decay_updates: int | None = common.decay_updates(None)
    decay_to: float = common.decay_to(0.0)
    max_grad_norm: float | None = common.max_grad_norm(None)
    discount: float = common.discount(0.99)
    target_rate: float = common.target_rate(0.005)
    temperature: float = common.temperature(1.0)
    learn_temperature: bool = common.learn_temperature(True)
    target_entropy: float | None = common.target_entropy(None)
    noise_correlation: float | None = common.noise_correlation(None)
    num_critics: int = common.num_critics(2, doc="C.")
    num_quantiles: int = setting(25, "M.", low=1, static=True)
    dropped_quantiles: int = setting(2, "k. More makes the values lower.", low=0, static=True)
    actor_period: int = common.actor_period(1)
    layer_norm: bool = common.layer_norm(False)
    dropout: float = common.critic_dropout(0.0)
    optimizer: Callable[..., optax.GradientTransformation] = common.optimizer(optax.adam)
    hidden: tuple[int, ...] = common.hidden((256, 256))
    divide_bytes: bool | None = common.divide_bytes(None)
    compute_dtype: Literal["float32", "bfloat16"] = common.compute_dtype("float32")
    actor: nn.Module | None = common.network("From observations to means, then their log σ.")
    critic: nn.Module | None = common.network(
        "From (observations, actions in [−1, 1]) to M values."
    )
    scale_observations: bool = common.scale_observations(False)
    batch_size: int = common.batch_size(256)
    buffer_size: int = common.buffer_size(1_000_000)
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
        if self.dropped_quantiles >= self.num_quantiles:
            raise ValueError(
                f"dropped_quantiles must be less than num_quantiles = {self.num_quantiles}, got "
                f"{self.dropped_quantiles}"
            )


class State(soft.State):
    __doc__ = soft.State.__doc__

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    float_actions("tqc", spec)
    key, actor_key, *critic_keys = draws.split(key, 2 + config.num_critics)
    state, names = soft.blank(State, key, spec, config), soft.critic_names(config)
    params = {"actor": soft.actor(state, None).init(actor_key)}
    for name, critic_key in zip(names, critic_keys, strict=True):
        params[name] = soft.critic(state, None, config.num_quantiles).init(critic_key)
    return soft.filled(state, params, names)


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the mean of all critics' quantiles, for actions in the env's units."""
    inputs = observation, soft.unit(state, action)
    return soft.all_critics(state, state.params, inputs, state.config.num_quantiles).mean(axis=-1)


@replaceable
def critic_target(state: State, batch: Transition, noise: jax.Array) -> jax.Array:
    """Returns each row's yⱼ, lowest first. `noise` is standard normal, and draws a′."""
    config, batch = state.config, decisions.folded(batch, state.config.discount)
    actor = soft.actor(state, state.params["actor"])
    action, log_prob = soft.draw(state, actor, batch.next_observation, noise)
    inputs, size = (batch.next_observation, action), config.num_quantiles
    pooled = soft.all_critics(state, state.target_params, inputs, size, site=0)
    kept = -jax.lax.top_k(-pooled, config.num_critics * (size - config.dropped_quantiles))[0]
    return td_target(batch, config.discount, kept - soft.temperature(state) * log_prob[..., None])


@replaceable
def critic_loss(
    params: PyTree, state: State, batch: Transition, target: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of one critic's `params`, and the mean of its quantiles at (s, a)."""
    inputs = batch.observation, soft.unit(state, batch.action)
    predicted = soft.critic(state, params, state.config.num_quantiles)(inputs, dropout_key)
    losses = quantiles.losses(predicted, target, 1.0).mean(axis=-1)
    return mean_loss(batch, losses), predicted.mean(axis=-1)


@replaceable
def actor_loss(
    params: PyTree, state: State, batch: Transition, noise: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of the actor's `params`, and log π(ã|s)."""
    actor = soft.actor(state, params)
    action, log_prob = soft.draw(state, actor, batch.observation, noise, dropout_key)
    inputs, size = (batch.observation, action), state.config.num_quantiles
    q = soft.all_critics(state, state.params, inputs, size, site=1).mean(axis=-1)
    return mean_loss(batch, soft.temperature(state) * log_prob - q), log_prob


def update(
    state: State, batch: Transition, *, noise: jax.Array | None = None
) -> tuple[State, Metrics]:
    """Steps each optimiser in turn, and then moves the targets.

    Args:
        state: The state to go on from.
        batch: Transitions, with actions in the env's units.
        noise: The standard normal draws for a′ and then for ã, of shape (2, *batch.action.shape),
            in place of the state's own.

    Metrics: those of `sac.update`.
    """
    config, names, rate = state.config, soft.critic_names(state.config), optimizing.decayed(state)
    batch = check_transitions(state.spec, batch, needs=("action", "reward"))
    key, noise_key, actor_key, *critic_keys = draws.split(state.key, 3 + len(names))
    next_noise, noise = checked_noise(noise, noise_key, (2, *batch.action.shape))

    losses, qs, y = {}, {}, uncut(config, critic_target)(state, batch, next_noise)
    for name, q_key in zip(names, critic_keys, strict=True):
        state, (losses[name], qs[name]) = descend(state, name, rate, critic_loss, batch, y, q_key)
    metrics = off_policy.critic_metrics(losses, qs, y.mean(axis=-1))

    its_losses = actor_loss, temperature_loss
    state, of_actor = soft.step_actor(state, rate, its_losses, batch, noise, actor_key)
    return soft.finished(move_targets(state), key, metrics | of_actor)


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the squashed mean, or with `explore` the one that samples."""
    return soft.policy(state, soft.actor(state, state.params["actor"]), explore)


temperature_loss = soft.temperature_loss
buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = with_feature_types
