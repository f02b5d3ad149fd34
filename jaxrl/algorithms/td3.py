"""Twin delayed DDPG (Fujimoto et al., 2018), and on data TD3+BC (Fujimoto and Gu, 2021).

An update takes these steps in order, the last two in every `actor_period`-th update alone:

    a′          = clip(π̄(s′) + clip(σ · ε, ±c), ±1)
    y           = r + γ · (1 − terminated) · min Q̄ᵢ(s′, a′)
    each critic   minimises (Qᵢ(s, a) − y)²
    the actor     minimises −Q₁(s, π(s)),  or to clone,  −Q₁(s, π(s)) / mean |Q₁| + w · (π(s) − a)²
    the targets   move towards their networks

Inside an update, actions and their noise are measured on [−1, 1], whatever the env's bounds.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import configs, deterministic, off_policy, optimizers, policies, states
from jaxrl.algorithms.parts.actions import check_continuous
from jaxrl.algorithms.parts.batches import canonical, checked_noise, mean_loss, td_target
from jaxrl.algorithms.parts.deterministic import CRITICS
from jaxrl.algorithms.parts.optimizers import descend, descend_critics, update_targets
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import in_any_units, initializer
from jaxrl.networks import MLP
from jaxrl.settings import setting
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "actor_loss", "buffer", "critic_loss", "critic_target", "init",
    "policy", "prepare", "q_values", "sampler", "update",
]  # fmt: skip

_NETWORKS = deterministic.Networks(actor=MLP, critic=MLP)


class Config(deterministic.Config, kw_only=True):
    """TD3's settings."""

    noise_correlation: float | None = configs.noise_correlation(None)
    cloning_weight: float | None = setting(
        None,
        "The cloning term's weight w, which is 1/α of TD3+BC. By default it is 0.4 for the "
        "batches of `sampler`, which come from data, and 0 in an env or for your own batch.",
        low=0,
    )
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides(
        "critic_target", "critic_loss", "actor_loss"
    )


class State(states.WithTargets):
    """All that the next update needs.

    Attributes:
        params: The `actor`, and the critics `q1` and `q2`.
        target_params: Their targets.
    """

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    check_continuous("td3", spec)
    return _NETWORKS.init(State, key, spec, config)


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the lesser of the critics' Q(s, a), for actions in the env's units."""
    action = state.spec.action._as_vector(action)
    return state.preprocessor.values(_NETWORKS.least_q(state, state.params, observation, action))


@replaceable
def critic_target(state: State, batch: Transition, noise: jax.Array) -> jax.Array:
    """Returns y. `noise` is standard normal, and has the actions' shape."""
    batch = canonical(state, batch)
    action = _NETWORKS.smoothed_action(state, batch.next_observation, noise)
    value = _NETWORKS.least_q(state, state.target_params, batch.next_observation, action)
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
    q = _NETWORKS.q(state, state.params["q1"], batch.observation, action)
    weight = state.config.cloning_weight
    if weight is None:
        weight = 0.4 if canonical(state, batch).is_logged else 0.0
    size = jnp.where(weight > 0, jax.lax.stop_gradient(jnp.abs(q).mean()) + 1e-8, 1)
    distance = jnp.square(action - state.spec.action._as_vector(batch.action)).mean(axis=-1)
    return mean_loss(batch, weight * distance - q / size)


@in_any_units
def update(
    state: State, batch: Transition, *, noise: jax.Array | None = None
) -> tuple[State, Metrics]:
    """Steps the critics, and if it is their turn, the actor and the targets.

    Args:
        state: The state to go on from.
        batch: Transitions, with actions in the env's units.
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
    plain = _NETWORKS.policy(state, explore)
    return policies.correlated(plain, state.config) if explore else plain


buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = states.prepare
