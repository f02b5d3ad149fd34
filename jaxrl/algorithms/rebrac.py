"""ReBRAC (Tarasov et al., 2023): TD3 whose actor and target are held to the data's actions.

With â′ the data's next action, an update takes these steps in order, the last two in every
`actor_period`-th update alone:

    a′          = clip(π̄(s′) + clip(σ · ε, ±c), ±1)
    y           = r + γ · (1 − terminated) · (min Q̄ᵢ(s′, a′) − βc · ‖a′ − â′‖²)
    each critic   minimises (Qᵢ(s, a) − y)²
    the actor     minimises βa · ‖π(s) − a‖² − min Qᵢ(s, π(s)) / mean |min Qᵢ|
    the targets   move towards their networks

Actions are measured on [−1, 1], whatever the env's bounds. Replay keeps no â′, so in an env y has
no penalty, as in the paper's fine-tuning.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import configs, deterministic, off_policy, optimizers, states
from jaxrl.algorithms.parts.actions import check_continuous
from jaxrl.algorithms.parts.batches import (
    canonical,
    check_shape,
    checked_noise,
    mean_loss,
    td_target,
)
from jaxrl.algorithms.parts.deterministic import CRITICS
from jaxrl.algorithms.parts.optimizers import descend, descend_critics, update_targets
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import in_any_units, initializer
from jaxrl.data import Episodes
from jaxrl.networks.normalized import PostNormMLP
from jaxrl.settings import setting
from jaxrl.types import Metrics, Policy, PyTree, Sampler, Spec, Transition

__all__ = [
    "Config", "State", "actor_loss", "buffer", "critic_loss", "critic_target", "init",
    "policy", "prepare", "q_values", "sampler", "update",
]  # fmt: skip

_NETWORKS = deterministic.Networks(
    actor=functools.partial(PostNormMLP, layer_norm=False, last_bound=1e-3),
    critic=functools.partial(PostNormMLP, layer_norm=True, last_bound=3e-3),
)


class Config(deterministic.Config, kw_only=True):
    """ReBRAC's settings."""

    learning_rate: float = configs.learning_rate(1e-3)
    actor_penalty: float = setting(
        0.01,
        "The actor's penalty, βa. More keeps it nearer the data's actions. Tune this first.",
        low=0,
    )
    critic_penalty: float = setting(
        0.01, "The critics' penalty βc, in units of the scaled reward.", low=0
    )
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides(
        "critic_target", "critic_loss", "actor_loss"
    )


class State(states.WithTargets):
    """All that the next update needs. Its fields are those of `td3.State`."""

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    check_continuous("rebrac", spec)
    return _NETWORKS.init(State, key, spec, config)


def sampler(config: Config, data: Episodes) -> Sampler:
    """Returns the steps whose next action is known, or that terminated, by epochs."""
    return off_policy.sampler(config, data, next_actions=True)


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the lesser of the critics' Q(s, a), for actions in the env's units."""
    action = state.spec.action._as_vector(action)
    return state.preprocessor.values(_NETWORKS.least_q(state, state.params, observation, action))


@replaceable
def critic_target(state: State, batch: Transition, noise: jax.Array) -> jax.Array:
    """Returns y. `noise` is standard normal, and has the actions' shape."""
    config, batch = state.config, canonical(state, batch)
    action = _NETWORKS.smoothed_action(state, batch.next_observation, noise)
    value = _NETWORKS.least_q(state, state.target_params, batch.next_observation, action)
    if (logged := batch.next_action) is not None:
        check_shape("batch.next_action", logged, batch.action.shape)
        value -= config.critic_penalty * _distance(state, action, logged)
    return td_target(state, batch, value)


@replaceable
def critic_loss(
    params: PyTree, state: State, batch: Transition, target: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of one critic's `params`, and its Q(s, a)."""
    action = state.spec.action._as_vector(batch.action)
    q = _NETWORKS.q(state, params, batch.observation, action, dropout_key)
    return mean_loss(batch, optax.squared_error(q, target)), q


@replaceable
def actor_loss(
    params: PyTree, state: State, batch: Transition, dropout_key: Any = None
) -> jax.Array:
    """Returns the loss of the actor's `params`."""
    action = _NETWORKS.action(state, params, batch.observation, dropout_key)
    q = _NETWORKS.least_q(state, state.params, batch.observation, action)
    size = jax.lax.stop_gradient(jnp.abs(q).mean()) + 1e-8
    penalty = state.config.actor_penalty * _distance(state, action, batch.action)
    return mean_loss(batch, penalty - q / size)


@in_any_units
def update(
    state: State, batch: Transition, *, noise: jax.Array | None = None
) -> tuple[State, Metrics]:
    """Steps the critics, and if it is their turn, the actor and the targets.

    Args:
        state: The state to go on from.
        batch: Decisions with a `next_action`, or plain Transitions, for which y has no penalty.
        noise: The standard normal draws for a′, in the actions' shape, in place of the state's own.

    Metrics: `loss`, the mean of `q1_loss` and `q2_loss`; `actor_loss`, which is NaN out of its
    turn; `q_value`; and `priority`, each row's absolute error.
    """
    batch, rate = canonical(state, batch), optimizers.learning_rate(state)
    key, noise_key, actor_key, *critic_keys = draws.split(state.key, 5)
    noise = checked_noise(noise, noise_key, batch.action.shape)

    y = critic_target(state, batch, noise)
    state, losses, qs = descend_critics(state, CRITICS, rate, critic_loss, critic_keys, batch, y)
    metrics = off_policy.critic_metrics(batch, losses, qs, y)

    def step_actor(state: State) -> tuple[State, Metrics]:
        state, loss = descend(state, "actor", rate, actor_loss, batch, actor_key)
        return update_targets(state), {"actor_loss": loss}

    state, of_actor = optimizers.delayed(state, step_actor)
    return state.replace(updates=optax.safe_increment(state.updates), key=key), metrics | of_actor


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the actor's policy, or with `explore` one that adds normal noise and clips."""
    return _NETWORKS.policy(state, explore)


buffer = off_policy.buffer
prepare = states.prepare


def _distance(state: State, action: jax.Array, logged: jax.Array) -> jax.Array:
    return jnp.square(action - state.spec.action._as_vector(logged)).sum(axis=-1)
