"""Soft actor-critic (Haarnoja et al., 2018), with a learned or a fixed temperature α.

An update takes these steps in order, and each sees what the earlier ones did:

    y           = r + γ · (1 − terminated) · (min Q̄ᵢ(s′, a′) − α · log π(a′|s′))    a′ ~ π(·|s′)
    each critic   minimises (Qᵢ(s, a) − y)²
    the actor     minimises α · log π(ã|s) − min Qᵢ(s, ã)                          ã ~ π(·|s)
    α             minimises −log α · (log π(ã|s) + target entropy)
    the value     minimises (V(s) − (min Qᵢ(s, ã) − α · log π(ã|s)))²              if there is one
    the targets   move towards their networks

With a value network, y bootstraps from V̄(s′), and the critics have no targets. Inside an update,
actions and their densities are measured on [−1, 1], whatever the env's bounds.

With `layer_norm`, `dropout`, `actor_period` and `actor_sees="mean"`, and many updates for each env
step, it is DroQ (Hiraoka et al., 2022).
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import clones, configs, networks, off_policy, optimizers, soft, states
from jaxrl.algorithms.parts.actions import check_continuous
from jaxrl.algorithms.parts.batches import canonical, checked_noise, mean_loss, td_target
from jaxrl.algorithms.parts.networks import Model
from jaxrl.algorithms.parts.optimizers import descend, descend_critics, update_targets
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import in_any_units, initializer
from jaxrl.settings import setting
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "actor_loss", "buffer", "critic_loss", "critic_target", "from_clone", "init",
    "policy", "prepare", "q_values", "sampler", "temperature_loss", "update",
    "value_loss",
]  # fmt: skip


class Config(configs.OffPolicy, kw_only=True):
    """SAC's settings."""

    return_size: float = configs.return_size(50.0)
    time_gaps: bool = configs.time_gaps(False)
    target_rate: float = configs.target_rate(0.005)
    temperature: float = configs.temperature(1.0)
    learn_temperature: bool = configs.learn_temperature(True)
    target_entropy: float | None = configs.target_entropy(None)
    noise_correlation: float | None = configs.noise_correlation(None)
    num_critics: int = configs.num_critics(2)
    actor_period: int = configs.actor_period(1, static=True)
    critic_warmup: int | None = configs.critic_warmup(
        None, doc="The updates before the actor learns. By default 0, or from a clone 2,000."
    )
    cloning_updates: int | None = setting(
        None,
        "If set, the actor is held near its first self by a penalty that falls tenfold in this "
        "many updates. From a clone it is 15,000 by default.",
        low=1,
    )
    actor_sees: Literal["min", "mean"] = setting(
        "min", 'What the actor maximises: the critics\' "min", or their "mean".', static=True
    )
    layer_norm: bool = configs.layer_norm(False)
    dropout: float = configs.critic_dropout(0.0)
    learn_value: bool = setting(False, "Whether there is a value network.", static=True)
    actor: nn.Module | None = configs.network("From observations to means, then their log σ.")
    critic: nn.Module | None = configs.network(
        "From (observations, actions in [−1, 1]) to a value."
    )
    value: nn.Module | None = configs.network("From observations to a value.")
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides(
        "critic_target", "critic_loss", "actor_loss", "temperature_loss", "value_loss"
    )

    def validate(self) -> None:
        super().validate()
        soft.validate(self)
        if self.value is not None and not self.learn_value:
            raise ValueError("value is a network that is used only with learn_value=True")
        if "value_loss" in (self.overrides or {}) and not self.learn_value:
            raise ValueError("overrides has value_loss, which needs learn_value=True")
        if self.learn_value and self.actor_period > 1:
            raise ValueError("actor_period must be 1 with learn_value, as V learns with the actor")


class State(states.WithTargets):
    """All that the next update needs.

    Attributes:
        params: The `actor`, the critics `q1`, `q2`, …, and, if they are learned, the `value`
            network and `log_temperature`.
        target_params: The critics' targets, or the value network's, by the same names.
        first_actor: With `cloning_updates`, the weights that the actor is held near.
    """

    config: Config
    first_actor: PyTree = None


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    check_continuous("sac", spec)
    key, actor_key, value_key, *critic_keys = draws.split(key, 3 + config.num_critics)
    state, names = State._blank(key, spec, config), soft.critic_names(config)
    params = {"actor": soft.actor(state, None).init(actor_key)}
    for name, critic_key in zip(names, critic_keys, strict=True):
        params[name] = soft.critic(state, None).init(critic_key)
    if config.learn_value:
        params["value"] = _value(state, None).init(value_key)
    if config.cloning_updates is not None:
        state = state.replace(first_actor=params["actor"])
    return soft.init(state, params, ["value"] if config.learn_value else names)


def from_clone(key: jax.Array, cloned: Any, config: Config) -> State:
    """Returns a first state whose greedy policy is that of a state of `bc`.

    Its config has the clone's `hidden`, `layer_norm` in the default critics, and a `temperature` of
    at most 0.1. Observations are standardised by the clone's statistics, which no longer change.
    """
    changes: dict[str, Any] = {"temperature": jnp.minimum(config.temperature, 0.1)}
    changes["layer_norm"] = config.critic is None
    if config.cloning_updates is None:
        changes["cloning_updates"] = 15_000
    state = init(key, cloned.spec, clones.fitted_config(cloned, config, 2000, **changes))
    actor = clones.layers(cloned)
    means = actor[last := str(2 * len(state.config.hidden))]
    spreads = {"kernel": 0 * means["kernel"], "bias": 0 * means["bias"] + math.log(clones.MAX_STD)}
    actor[last] = jax.tree.map(lambda *halves: jnp.concatenate(halves, -1), means, spreads)
    state = clones.with_actor(state, cloned, actor)
    return state.replace(first_actor=jax.tree.map(jnp.copy, actor))


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the least of the critics' Q(s, a), for actions in the env's units."""
    inputs = observation, soft.unit(state, action)
    return state.preprocessor.values(soft.all_critics(state, state.params, inputs).min(axis=-1))


@replaceable
def critic_target(state: State, batch: Transition, noise: jax.Array) -> jax.Array:
    """Returns y. `noise` is standard normal, has the actions' shape, and draws a′."""
    config, batch = state.config, canonical(state, batch)
    observation = batch.next_observation
    if config.learn_value:
        value = _value(state, state.target_params["value"])(observation)[..., 0]
    else:
        actor = soft.actor(state, state.params["actor"])
        action, log_prob = soft.draw(state, actor, observation, noise)
        values = soft.all_critics(state, state.target_params, (observation, action), site=0)
        value = values.min(axis=-1) - soft.temperature(state) * log_prob
    return td_target(state, batch, value)


@replaceable
def critic_loss(
    params: PyTree, state: State, batch: Transition, target: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of one critic's `params`, and its Q(s, a)."""
    inputs = batch.observation, soft.unit(state, batch.action)
    q = soft.critic(state, params)(*inputs, key=dropout_key)[..., 0]
    return mean_loss(batch, optax.squared_error(q, target)), q


@replaceable
def actor_loss(
    params: PyTree, state: State, batch: Transition, noise: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Returns the loss of the actor's `params`, with the Q(s, ã) that it sees and log π(ã|s)."""
    actor = soft.actor(state, params)
    action, log_prob = soft.draw(state, actor, batch.observation, noise, dropout_key)
    values = soft.all_critics(state, state.params, (batch.observation, action), site=1)
    q = values.min(axis=-1) if state.config.actor_sees == "min" else values.mean(axis=-1)
    losses = soft.temperature(state) * log_prob - q
    if (updates := state.config.cloning_updates) is not None:
        weight = 0.1 ** (state.updates / updates) * jax.lax.stop_gradient(jnp.abs(q).mean())
        first = soft.draw(state, soft.actor(state, state.first_actor), batch.observation, noise)[0]
        losses += weight * jnp.square(action - first).reshape(*q.shape, -1).sum(axis=-1)
    return mean_loss(batch, losses), (q, log_prob)


@replaceable
def value_loss(
    params: PyTree, state: State, batch: Transition, target: jax.Array, dropout_key: Any = None
) -> jax.Array:
    """Returns the loss of the value network's `params`."""
    value = _value(state, params)(batch.observation, key=dropout_key)[..., 0]
    return mean_loss(batch, optax.squared_error(value, target))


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

    Metrics: `loss`, the mean of the critics' losses; each network's own, as `q1_loss` and so on;
    `q_value`; `entropy`; `temperature`, after its step; and `priority`, each row's absolute error.
    Those of the actor and α are NaN in an update that does not step them.
    """
    config, batch = state.config, canonical(state, batch)
    names, rate = soft.critic_names(config), optimizers.learning_rate(state)
    key, noise_key, actor_key, value_key, *critic_keys = draws.split(state.key, 4 + len(names))
    next_noise, noise = checked_noise(noise, noise_key, (2, *batch.action.shape))

    y = critic_target(state, batch, next_noise)
    state, losses, qs = descend_critics(state, names, rate, critic_loss, critic_keys, batch, y)
    metrics = off_policy.critic_metrics(batch, losses, qs, y)

    def step_actor(state: State) -> tuple[State, Metrics]:
        own_rate = rate * clones.actor_share(state)
        state, found = descend(state, "actor", own_rate, actor_loss, batch, noise, actor_key)
        loss, (q, log_prob) = found
        state, own = soft.step_temperature(state, rate, temperature_loss, log_prob)
        if config.learn_value:
            soft_value = q - soft.temperature(state) * log_prob
            state, own["value_loss"] = descend(
                state, "value", rate, value_loss, batch, soft_value, value_key
            )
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


def _value(state: State, params: PyTree) -> Model:
    return networks.model(state, "value", state.config.value, params)
