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
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import configs, off_policy, optimizers, soft, states
from jaxrl.algorithms.parts.actions import check_continuous
from jaxrl.algorithms.parts.batches import canonical, checked_noise, mean_loss, td_target
from jaxrl.algorithms.parts.networks import Model
from jaxrl.algorithms.parts.optimizers import descend
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import in_any_units, initializer
from jaxrl.networks.normalized import RenormMLP
from jaxrl.settings import setting
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "actor_loss", "buffer", "critic_loss", "init", "policy",
    "prepare", "q_values", "sampler", "temperature_loss", "update",
]  # fmt: skip

_ADAM = functools.partial(optax.adam, b1=0.5)


class Config(configs.OffPolicy, kw_only=True):
    """CrossQ's settings."""

    learning_rate: float = configs.learning_rate(1e-3)
    return_size: float = configs.return_size(50.0)
    temperature: float = configs.temperature(1.0)
    learn_temperature: bool = configs.learn_temperature(True)
    target_entropy: float | None = configs.target_entropy(None)
    noise_correlation: float | None = configs.noise_correlation(None)
    num_critics: int = configs.num_critics(2)
    actor_period: int = configs.actor_period(3, static=True)
    renorm_warmup: int = setting(
        100_000,
        "A default network's steps of plain batch normalisation, before renormalisation begins.",
        low=0,
        high=2**24,
        static=True,
    )
    critic_hidden: tuple[int, ...] = configs.hidden(
        (256, 256), doc="The widths of the default critics' layers. The paper has (2048, 2048)."
    )
    optimizer: Callable[..., optax.GradientTransformation] = configs.optimizer(_ADAM)
    hidden: tuple[int, ...] = configs.hidden(
        (256, 256), doc="The widths of the default actor's layers."
    )
    actor: nn.Module | None = configs.network("From observations to means, then their log σ.")
    critic: nn.Module | None = configs.network(
        "From (observations, actions in [−1, 1]) to a value. Give it BatchNorm."
    )
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides(
        "critic_loss", "actor_loss", "temperature_loss"
    )

    def validate(self) -> None:
        super().validate()
        soft.validate(self)


class State(states.WithTargets):
    """All that the next update needs.

    Attributes:
        params: The `actor`; the `critics`, by the names `q1`, `q2`, …; and if α is learned,
            `log_temperature`. Each network's running statistics are under its `batch_stats`.
        target_params: Empty.
    """

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update."""
    check_continuous("crossq", spec)
    key, actor_key, *critic_keys = draws.split(key, 2 + config.num_critics)
    state = State._blank(key, spec, config)
    each = zip(soft.critic_names(config), critic_keys, strict=True)
    critics = {name: _critic(state, None).init(critic_key) for name, critic_key in each}
    return soft.init(state, {"actor": _actor(state, None).init(actor_key), "critics": critics}, ())


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the least of the critics' Q(s, a), for actions in the env's units."""
    return state.preprocessor.values(_least_q(state, (observation, soft.unit(state, action))))


@replaceable
def critic_loss(
    params: PyTree, state: State, batch: Transition, noise: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of all critics' `params`, and their metrics.

    `noise` is standard normal, and draws a′. Without a key, the running statistics are used.
    """
    batch = canonical(state, batch)
    actor = _actor(state, state.params["actor"])
    action, log_prob = soft.draw(state, actor, batch.next_observation, noise)
    halves = (batch.observation, soft.unit(state, batch.action)), (batch.next_observation, action)
    both = jax.tree.map(lambda *x: jnp.concatenate(x), *halves)

    now, later = {}, {}
    for i, (name, weights) in enumerate(params.items()):
        key = None if dropout_key is None else draws.fold_in(dropout_key, i)
        now[name], later[name] = jnp.split(_critic(state, weights)(*both, key=key)[..., 0], 2)
    value = jnp.stack(list(later.values())).min(axis=0) - soft.temperature(state) * log_prob
    y = jax.lax.stop_gradient(td_target(state, batch, value))
    losses = {name: mean_loss(batch, optax.l2_loss(q, y)) for name, q in now.items()}
    return jnp.stack(list(losses.values())).sum(), off_policy.critic_metrics(batch, losses, now, y)


@replaceable
def actor_loss(
    params: PyTree, state: State, batch: Transition, noise: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of the actor's `params`, and log π(ã|s)."""
    actor = _actor(state, params)
    action, log_prob = soft.draw(state, actor, batch.observation, noise, dropout_key)
    q = _least_q(state, (batch.observation, action))
    return mean_loss(batch, soft.temperature(state) * log_prob - q), log_prob


@in_any_units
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
    batch = canonical(state, batch)
    key, noise_key, actor_key, critic_key = draws.split(state.key, 4)
    next_noise, noise = checked_noise(noise, noise_key, (2, *batch.action.shape))
    rate = optimizers.learning_rate(state)

    state, (_, metrics) = descend(
        state, "critics", rate, critic_loss, batch, next_noise, critic_key
    )

    def step_actor(state: State) -> tuple[State, Metrics]:
        state, (loss, log_prob) = descend(state, "actor", rate, actor_loss, batch, noise, actor_key)
        state, own = soft.step_temperature(state, rate, temperature_loss, log_prob)
        return state, own | {"actor_loss": loss, "entropy": -log_prob.mean()}

    state, of_actor = optimizers.delayed(state, step_actor)
    return soft.finished(state, key, metrics | of_actor)


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the squashed mean, or with `explore` the one that samples."""
    return soft.policy(state, _actor(state, state.params["actor"]), explore)


temperature_loss = soft.temperature_loss
buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = states.prepare


def _least_q(state: State, inputs: PyTree) -> jax.Array:
    each = [_critic(state, weights)(*inputs) for weights in state.params["critics"].values()]
    return jnp.concatenate(each, axis=-1).min(axis=-1)


def _actor(state: State, params: PyTree) -> Model:
    return soft.actor(
        state, params, functools.partial(RenormMLP, warmup=state.config.renorm_warmup)
    )


def _critic(state: State, params: PyTree) -> Model:
    module = RenormMLP(state.config.critic_hidden, 1, state.config.renorm_warmup)
    return soft.critic(state, params, default=lambda *_: module)
