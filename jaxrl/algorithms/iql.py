"""Implicit Q-learning (Kostrikov et al., 2022), on data and on into an env.

With Q̄ = min Q̄ᵢ(s, a), an update takes these steps in order:

    each critic   minimises (Qᵢ(s, a) − r − γ · (1 − terminated) · V(s′))²
    the value     minimises |τ − [Q̄ < V(s)]| · (Q̄ − V(s))²
    the actor     minimises −min(exp(β · (Q̄ − V(s))), cap) · log π(a|s)
    the targets   move towards the critics

No step asks for the value of an action that the data lacks. Continuous actions are measured on
[−1, 1], whatever the env's bounds.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import actors, configs, networks, off_policy, optimizers, states
from jaxrl.algorithms.parts.actions import check_clonable
from jaxrl.algorithms.parts.batches import canonical, mean_loss, td_target
from jaxrl.algorithms.parts.networks import Model
from jaxrl.algorithms.parts.optimizers import descend, descend_critics, update_targets
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import in_any_units, initializer
from jaxrl.settings import setting
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "actor_loss", "buffer", "critic_loss", "init", "policy",
    "prepare", "q_values", "sampler", "update", "value_loss",
]  # fmt: skip

_CRITICS = ("q1", "q2")


class Config(configs.Offline, kw_only=True):
    """IQL's settings."""

    learning_rate: float = configs.learning_rate(3e-4, doc="The rate of the critics and the value.")
    actor_learning_rate: float = configs.actor_learning_rate(3e-4)
    actor_decay_updates: int | None = configs.actor_decay_updates(None)
    target_rate: float = configs.target_rate(0.005)
    expectile: float = setting(
        0.7,
        "The expectile, τ. At 0.5, V is the logged policy's value, and towards 1 the best's.",
        above=0,
        high=1,
    )
    inverse_temperature: float = setting(
        3.0, "The inverse temperature β, per unit of reward. 0 clones the data.", low=0
    )
    max_weight: float = configs.max_weight(100.0)
    actor: nn.Module | None = configs.network(
        "From observations to logits, or to actions before a tanh."
    )
    critic: nn.Module | None = configs.network(
        "From (observations, actions that are one-hot or in [−1, 1]) to a value."
    )
    value: nn.Module | None = configs.network("From observations to a value.")
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides(
        "critic_loss", "value_loss", "actor_loss"
    )


class State(states.WithTargets):
    """All that the next update needs.

    Attributes:
        params: The critics `q1` and `q2`, the `value` network, and the `actor`, which is a dict of
            its `network` and, for continuous actions, `log_std`.
        target_params: The critics' targets.
    """

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    check_clonable("iql", spec)
    key, actor_key, value_key, *critic_keys = draws.split(key, 5)
    state = State._blank(key, spec, config)
    params = {
        "actor": actors.with_log_std(spec, actors.model(state, None).init(actor_key)),
        "value": _value(state, None).init(value_key),
    }
    for name, critic_key in zip(_CRITICS, critic_keys, strict=True):
        params[name] = networks.critic(state, None).init(critic_key)
    targets = {name: params[name] for name in _CRITICS}
    return optimizers.init_each(state, params).replace(target_params=targets)


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the lesser of the critics' Q(s, a), for actions in the env's units."""
    return state.preprocessor.values(_least_q(state, state.params, observation, action))


@replaceable
def critic_loss(
    params: PyTree, state: State, batch: Transition, target: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of one critic's `params`, and its Q(s, a)."""
    q = _q(state, params, batch.observation, batch.action, dropout_key)
    return mean_loss(batch, optax.squared_error(q, target)), q


@replaceable
def value_loss(
    params: PyTree, state: State, batch: Transition, q: jax.Array, dropout_key: Any = None
) -> jax.Array:
    """Returns the expectile loss of the value network's `params`, given Q̄."""
    gap = q - _v(state, params, batch.observation, dropout_key)
    return mean_loss(batch, jnp.abs(state.config.expectile - (gap < 0)) * gap**2)


@replaceable
def actor_loss(
    params: PyTree, state: State, batch: Transition, weights: jax.Array, dropout_key: Any = None
) -> jax.Array:
    """Returns the loss of the actor's `params`, given each row's weight."""
    outputs = actors.model(state, params["network"])(batch.observation, key=dropout_key)
    return mean_loss(batch, weights * actors.cloning_losses(state.spec, params, outputs, batch))


@in_any_units
def update(state: State, batch: Transition) -> tuple[State, Metrics]:
    """Steps each optimiser in turn, and then moves the targets.

    Metrics: `loss`, the mean of `q1_loss` and `q2_loss`; `value_loss`; `actor_loss`; `q_value`;
    `capped_share`, of the actor's weights; and `priority`, each row's absolute error.
    """
    config, rate = state.config, optimizers.learning_rate(state)
    batch = canonical(state, batch)
    key, actor_key, value_key, *critic_keys = draws.split(state.key, 5)

    next_value = _v(state, state.params["value"], batch.next_observation)
    y = td_target(state, batch, next_value)
    state, losses, qs = descend_critics(state, _CRITICS, rate, critic_loss, critic_keys, batch, y)
    metrics = off_policy.critic_metrics(batch, losses, qs, y)

    q = _least_q(state, state.target_params, batch.observation, batch.action)
    state, metrics["value_loss"] = descend(state, "value", rate, value_loss, batch, q, value_key)

    advantage = q - _v(state, state.params["value"], batch.observation)
    weights = jnp.minimum(jnp.exp(config.inverse_temperature * advantage), config.max_weight)
    rate = optimizers.actor_learning_rate(state)
    state, loss = descend(state, "actor", rate, actor_loss, batch, weights, actor_key)

    state = update_targets(state).replace(updates=optax.safe_increment(state.updates), key=key)
    capped = jnp.mean(weights >= config.max_weight, dtype=jnp.float32)
    return state, metrics | {"actor_loss": loss, "capped_share": capped}


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the likeliest action, or with `explore` one that samples."""
    params = state.params["actor"]
    actor = actors.model(state, params["network"])
    return actors.ActorPolicy(actor, actors.log_std(params), state.spec, explore)


buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = states.prepare


def _value(state: State, params: PyTree) -> Model:
    return networks.model(state, "value", state.config.value, params)


def _v(state: State, params: PyTree, observation: PyTree, dropout_key: Any = None) -> jax.Array:
    return _value(state, params)(observation, key=dropout_key)[..., 0]


def _q(
    state: State, params: PyTree, observation: PyTree, action: jax.Array, dropout_key: Any = None
) -> jax.Array:
    action = state.spec.action._as_vector(action)
    return networks.critic(state, params)(observation, action, key=dropout_key)[..., 0]


def _least_q(state: State, params: PyTree, observation: PyTree, action: jax.Array) -> jax.Array:
    return jnp.minimum(*(_q(state, params[name], observation, action) for name in _CRITICS))
