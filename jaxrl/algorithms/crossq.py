"""CrossQ (Bhatt, Palenicek et al., 2024): SAC with batch renormalisation, and no target networks.

Each critic takes (s, a) and (s′, a′) as one batch, so that both halves are normalised alike:

    y           = r + γ · (1 − terminated) · (min Qᵢ(s′, a′) − α · log π(a′|s′))    a′ ~ π(·|s′)
    the critics   minimise Σᵢ ½ · (Qᵢ(s, a) − y)², with no gradient through y
    the actor     minimises α · log π(ã|s) − min Qᵢ(s, ã)                          ã ~ π(·|s)

The actor and α step once in `actor_period` updates. A network uses its batch's statistics only in
its own step, and its running ones everywhere else.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import common, off_policy, optimizing, soft
from jaxrl.algorithms.parts.actions import float_actions
from jaxrl.algorithms.parts.batches import check_transitions, checked_noise, mean_loss
from jaxrl.algorithms.parts.initializing import initializer
from jaxrl.algorithms.parts.observations import with_feature_types
from jaxrl.algorithms.parts.optimizing import descend
from jaxrl.algorithms.parts.overriding import replaceable
from jaxrl.algorithms.parts.targets import td_target
from jaxrl.data.sampling import decisions
from jaxrl.networks.function import Function
from jaxrl.networks.normalized import RenormMLP
from jaxrl.settings import Settings, setting
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "actor_loss", "buffer", "critic_loss", "init", "policy", "prepare",
    "q_values", "sampler", "temperature_loss", "update",
]  # fmt: skip

_ADAM = functools.partial(optax.adam, b1=0.5)


class Config(Settings, kw_only=True):
    """CrossQ's settings."""

    learning_rate: float = common.learning_rate(1e-3)
    decay_updates: int | None = common.decay_updates(None)
    decay_to: float = common.decay_to(0.0)
    max_grad_norm: float | None = common.max_grad_norm(None)
    discount: float = common.discount(0.99)
    temperature: float = common.temperature(1.0)
    learn_temperature: bool = common.learn_temperature(True)
    target_entropy: float | None = common.target_entropy(None)
    noise_correlation: float | None = common.noise_correlation(None)
    num_critics: int = common.num_critics(2)
    actor_period: int = common.actor_period(3)
    renorm_warmup: int = setting(
        100_000,
        "A default network's steps of plain batch normalisation, before renormalisation begins.",
        low=0,
        high=2**24,
        static=True,
    )
    critic_hidden: tuple[int, ...] = common.hidden(
        (256, 256), doc="The widths of the default critics' layers. The paper has (2048, 2048)."
    )
    optimizer: Callable[..., optax.GradientTransformation] = common.optimizer(_ADAM)
    hidden: tuple[int, ...] = common.hidden(
        (256, 256), doc="The widths of the default actor's layers."
    )
    divide_bytes: bool | None = common.divide_bytes(None)
    compute_dtype: Literal["float32", "bfloat16"] = common.compute_dtype("float32")
    actor: nn.Module | None = common.network("From observations to means, then their log σ.")
    critic: nn.Module | None = common.network(
        "From (observations, actions in [−1, 1]) to a value. Give it BatchNorm."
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
        "critic_loss", "actor_loss", "temperature_loss"
    )

    def validate(self) -> None:
        soft.validate(self)


class State(soft.State):
    """All that the next update needs.

    Attributes:
        params: The `actor`; the `critics`, by the names `q1`, `q2`, …; and if α is learned,
            `log_temperature`. Each network's running statistics are under its `batch_stats`.
        target_params: Empty.
        optimizer_state: An optimiser's state for each entry of `params`.
        updates: Updates made. It stops at 2³¹ − 1.
        key: The source of the next update's noise and dropout.
        features: The types of a table's features, and None for any other observation.
    """

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update."""
    float_actions("crossq", spec)
    key, actor_key, *critic_keys = draws.split(key, 2 + config.num_critics)
    state = soft.blank(State, key, spec, config)
    each = zip(soft.critic_names(config), critic_keys, strict=True)
    critics = {name: _critic(state, None).init(critic_key) for name, critic_key in each}
    return soft.filled(
        state, {"actor": _actor(state, None).init(actor_key), "critics": critics}, ()
    )


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the least of the critics' Q(s, a), for actions in the env's units."""
    return _least_q(state, (observation, soft.unit(state, action)))


@replaceable
def critic_loss(
    params: PyTree, state: State, batch: Transition, noise: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of all critics' `params`, and their metrics.

    `noise` is standard normal, and draws a′. Without a key, the running statistics are used.
    """
    batch = decisions.folded(batch, state.config.discount)
    actor = _actor(state, state.params["actor"])
    action, log_prob = soft.draw(state, actor, batch.next_observation, noise)
    halves = (batch.observation, soft.unit(state, batch.action)), (batch.next_observation, action)
    both = jax.tree.map(lambda *x: jnp.concatenate(x), *halves)

    now, later = {}, {}
    for i, (name, weights) in enumerate(params.items()):
        key = None if dropout_key is None else draws.fold_in(dropout_key, i)
        now[name], later[name] = jnp.split(_critic(state, weights)(both, key)[..., 0], 2)
    value = jnp.stack(list(later.values())).min(axis=0) - soft.temperature(state) * log_prob
    y = td_target(batch, state.config.discount, value)
    losses = {name: mean_loss(batch, optax.l2_loss(q, y)) for name, q in now.items()}
    return jnp.stack(list(losses.values())).sum(), off_policy.critic_metrics(losses, now, y)


@replaceable
def actor_loss(
    params: PyTree, state: State, batch: Transition, noise: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of the actor's `params`, and log π(ã|s)."""
    actor = _actor(state, params)
    action, log_prob = soft.draw(state, actor, batch.observation, noise, dropout_key)
    q = _least_q(state, (batch.observation, action))
    return mean_loss(batch, soft.temperature(state) * log_prob - q), log_prob


def update(
    state: State, batch: Transition, *, noise: jax.Array | None = None
) -> tuple[State, Metrics]:
    """Steps the critics, and if it is their turn, the actor and α.

    Args:
        state: The state to go on from.
        batch: Transitions, with actions in the env's units.
        noise: The standard normal draws for a′ and then for ã, of shape (2, *batch.action.shape),
            in place of the state's own.

    Metrics: those of `sac.update`.
    """
    batch = check_transitions(state.spec, batch, needs=("action", "reward"))
    key, noise_key, actor_key, critic_key = draws.split(state.key, 4)
    next_noise, noise = checked_noise(noise, noise_key, (2, *batch.action.shape))
    rate, its_losses = optimizing.decayed(state), (actor_loss, temperature_loss)

    state, (_, metrics) = descend(
        state, "critics", rate, critic_loss, batch, next_noise, critic_key
    )
    state, of_actor = soft.step_actor(state, rate, its_losses, batch, noise, actor_key)
    return soft.finished(state, key, metrics | of_actor)


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the squashed mean, or with `explore` the one that samples."""
    return soft.policy(state, _actor(state, state.params["actor"]), explore)


temperature_loss = soft.temperature_loss
buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = with_feature_types


def _least_q(state: State, inputs: PyTree) -> jax.Array:
    each = [_critic(state, weights)(inputs) for weights in state.params["critics"].values()]
    return jnp.concatenate(each, axis=-1).min(axis=-1)


def _actor(state: State, params: PyTree) -> Function:
    return soft.actor(
        state, params, functools.partial(RenormMLP, warmup=state.config.renorm_warmup)
    )


def _critic(state: State, params: PyTree) -> Function:
    module = RenormMLP(state.config.critic_hidden, 1, state.config.renorm_warmup)
    return soft.critic(state, params, default=lambda *_: module)
