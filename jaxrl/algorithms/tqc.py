"""Truncated quantile critics (Kuznetsov et al., 2020): SAC whose critics give quantiles.

Each of C critics gives M quantiles θ of the return. The targets' C · M at (s′, a′) are pooled, and
the C · k highest are dropped, which takes the place of SAC's minimum. The rest are zⱼ:

    yⱼ          = r + γ · (1 − terminated) · (zⱼ − α · log π(a′|s′))               a′ ~ π(·|s′)
    each critic   minimises meanᵢⱼ |τᵢ − 1[yⱼ < θᵢ]| · Huber(yⱼ − θᵢ(s, a))        τᵢ = (i + ½) / M
    the actor     minimises α · log π(ã|s) − the mean of all θ(s, ã)               ã ~ π(·|s)

α and the targets follow, as in SAC.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import configs, off_policy, optimizers, quantiles, soft, states
from jaxrl.algorithms.parts.actions import check_continuous
from jaxrl.algorithms.parts.batches import canonical, checked_noise, mean_loss, td_target
from jaxrl.algorithms.parts.optimizers import descend, descend_critics, update_targets
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import in_any_units, initializer
from jaxrl.settings import setting
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "actor_loss", "buffer", "critic_loss", "critic_target", "init",
    "policy", "prepare", "q_values", "sampler", "temperature_loss", "update",
]  # fmt: skip


class Config(configs.OffPolicy, kw_only=True):
    """TQC's settings."""

    return_size: float = configs.return_size(50.0)
    target_rate: float = configs.target_rate(0.005)
    temperature: float = configs.temperature(1.0)
    learn_temperature: bool = configs.learn_temperature(True)
    target_entropy: float | None = configs.target_entropy(None)
    noise_correlation: float | None = configs.noise_correlation(None)
    num_critics: int = configs.num_critics(2, doc="The number of critics, C.")
    num_quantiles: int = setting(25, "The number of quantiles of each, M.", low=1, static=True)
    dropped_quantiles: int = setting(
        2,
        "The quantiles dropped for each critic, k. More makes the values lower.",
        low=0,
        static=True,
    )
    actor_period: int = configs.actor_period(1, static=True)
    layer_norm: bool = configs.layer_norm(False)
    dropout: float = configs.critic_dropout(0.0)
    actor: nn.Module | None = configs.network("From observations to means, then their log σ.")
    critic: nn.Module | None = configs.network(
        "From (observations, actions in [−1, 1]) to M values."
    )
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides(
        "critic_target", "critic_loss", "actor_loss", "temperature_loss"
    )

    def validate(self) -> None:
        super().validate()
        soft.validate(self)
        if self.dropped_quantiles >= self.num_quantiles:
            raise ValueError(
                f"dropped_quantiles must be less than num_quantiles = {self.num_quantiles}, got "
                f"{self.dropped_quantiles}"
            )


class State(states.WithTargets):
    """All that the next update needs."""

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    check_continuous("tqc", spec)
    key, actor_key, *critic_keys = draws.split(key, 2 + config.num_critics)
    state, names = State._blank(key, spec, config), soft.critic_names(config)
    params = {"actor": soft.actor(state, None).init(actor_key)}
    for name, critic_key in zip(names, critic_keys, strict=True):
        params[name] = soft.critic(state, None, config.num_quantiles).init(critic_key)
    return soft.init(state, params, names)


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the mean of all critics' quantiles, for actions in the env's units."""
    inputs = observation, soft.unit(state, action)
    pooled = soft.all_critics(state, state.params, inputs, state.config.num_quantiles)
    return state.preprocessor.values(pooled.mean(axis=-1))


@replaceable
def critic_target(state: State, batch: Transition, noise: jax.Array) -> jax.Array:
    """Returns each row's yⱼ, lowest first. `noise` is standard normal, and draws a′."""
    config, batch = state.config, canonical(state, batch)
    actor = soft.actor(state, state.params["actor"])
    action, log_prob = soft.draw(state, actor, batch.next_observation, noise)
    inputs, size = (batch.next_observation, action), config.num_quantiles
    pooled = soft.all_critics(state, state.target_params, inputs, size, site=0)
    kept = -jax.lax.top_k(-pooled, config.num_critics * (size - config.dropped_quantiles))[0]
    return td_target(state, batch, kept - soft.temperature(state) * log_prob[..., None])


@replaceable
def critic_loss(
    params: PyTree, state: State, batch: Transition, target: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of one critic's `params`, and the mean of its quantiles at (s, a)."""
    inputs = batch.observation, soft.unit(state, batch.action)
    predicted = soft.critic(state, params, state.config.num_quantiles)(*inputs, key=dropout_key)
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


@in_any_units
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
    names, rate = soft.critic_names(state.config), optimizers.learning_rate(state)
    batch = canonical(state, batch)
    key, noise_key, actor_key, *critic_keys = draws.split(state.key, 3 + len(names))
    next_noise, noise = checked_noise(noise, noise_key, (2, *batch.action.shape))

    y = critic_target(state, batch, next_noise)
    state, losses, qs = descend_critics(state, names, rate, critic_loss, critic_keys, batch, y)
    metrics = off_policy.critic_metrics(batch, losses, qs, y.mean(axis=-1))

    def step_actor(state: State) -> tuple[State, Metrics]:
        state, (loss, log_prob) = descend(state, "actor", rate, actor_loss, batch, noise, actor_key)
        state, own = soft.step_temperature(state, rate, temperature_loss, log_prob)
        return state, own | {"actor_loss": loss, "entropy": -log_prob.mean()}

    state, of_actor = optimizers.delayed(state, step_actor)
    return soft.finished(update_targets(state), key, metrics | of_actor)


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the squashed mean, or with `explore` the one that samples."""
    return soft.policy(state, soft.actor(state, state.params["actor"]), explore)


temperature_loss = soft.temperature_loss
buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = states.prepare
