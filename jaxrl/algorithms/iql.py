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
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import actors, common, networks, off_policy, optimizing, rewards
from jaxrl.algorithms.parts.actions import check_clonable, encode_action
from jaxrl.algorithms.parts.batches import check_transitions, mean_loss
from jaxrl.algorithms.parts.initializing import initializer
from jaxrl.algorithms.parts.observations import Normalizer, normalized
from jaxrl.algorithms.parts.optimizing import descend
from jaxrl.algorithms.parts.overriding import replaceable
from jaxrl.algorithms.parts.targets import bootstrapped, move_targets
from jaxrl.settings import Settings, setting
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "actor_loss", "buffer", "critic_loss", "init", "policy", "prepare",
    "q_values", "sampler", "update", "value_loss",
]  # fmt: skip

_CRITICS = ("q1", "q2")


class Config(Settings, kw_only=True):
    """IQL's settings."""

    learning_rate: float = common.learning_rate(3e-4, doc="The rate of the critics and the value.")
    actor_learning_rate: float = common.actor_learning_rate(3e-4)
    decay_updates: int | None = common.actor_decay_updates(None)
    decay_to: float = common.decay_to(0.0)
    max_grad_norm: float | None = common.max_grad_norm(None)
    discount: float = common.discount(0.99)
    target_rate: float = common.target_rate(0.005)
    expectile: float = setting(
        0.7, "τ. At 0.5, V is the logged policy's value, and towards 1 the best's.", above=0, high=1
    )
    inverse_temperature: float = setting(3.0, "β, per unit of reward. 0 clones the data.", low=0)
    max_weight: float = common.max_weight(100.0)
    normalize_rewards: Literal["d4rl", "std"] | None = common.normalize_rewards(None)
    reward_scale: float = common.reward_scale(1.0)
    reward_shift: float = common.reward_shift(0.0)
    normalize_observations: bool = common.normalize_observations(True)
    optimizer: Callable[..., optax.GradientTransformation] = common.optimizer(optax.adam)
    hidden: tuple[int, ...] = common.hidden((256, 256))
    divide_bytes: bool | None = common.divide_bytes(None)
    compute_dtype: Literal["float32", "bfloat16"] = common.compute_dtype("float32")
    actor: nn.Module | None = common.network(
        "From observations to logits, or to actions before a tanh."
    )
    critic: nn.Module | None = common.network(
        "From (observations, actions that are one-hot or in [−1, 1]) to a value."
    )
    value: nn.Module | None = common.network("From observations to a value.")
    batch_size: int = common.batch_size(256)
    buffer_size: int = common.buffer_size(1_000_000)
    replay: Literal["uniform", "prioritized", "none"] = common.replay("uniform")
    n_step: int = common.n_step(1)
    priority_exponent: float = common.priority_exponent(0.6)
    priority_correction: float = common.priority_correction(0.4)
    priority_updates: int = common.priority_updates(100_000)
    overrides: Mapping[str, Callable[..., Any]] | None = common.overrides(
        "critic_loss", "value_loss", "actor_loss"
    )

    def validate(self) -> None:
        off_policy.check_replay(self)


class State(struct.PyTreeNode):
    """All that the next update needs.

    Attributes:
        params: The critics `q1` and `q2`, the `value` network, and the `actor`, which is a dict of
            its `network` and, for continuous actions, `log_std`.
        target_params: The critics' targets.
        optimizer_state: An optimiser's state for each entry of `params`.
        normalizer: What `prepare` learned of the observations.
        updates: Updates made. It stops at 2³¹ − 1.
        key: The source of the next update's dropout.
        reward_unit: What `normalize_rewards` divides by, if it is set.
    """

    config: Config
    params: dict[str, PyTree]
    target_params: dict[str, PyTree]
    optimizer_state: dict[str, optax.OptState]
    normalizer: Normalizer
    updates: jax.Array
    key: jax.Array
    spec: Spec = struct.field(pytree_node=False)
    reward_unit: jax.Array | None = None


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    check_clonable("iql", spec)
    key, actor_key, value_key, *critic_keys = draws.split(key, 5)
    params = {
        "actor": actors.with_spread(spec, networks.actor(config, spec, None).init(actor_key)),
        "value": networks.value(config, spec, None).init(value_key),
    }
    for name, critic_key in zip(_CRITICS, critic_keys, strict=True):
        params[name] = networks.critic(config, spec, None).init(critic_key)
    return State(
        config=config,
        params=params,
        target_params={name: params[name] for name in _CRITICS},
        optimizer_state=optimizing.first_states(config, params),
        normalizer=Normalizer.neutral(spec, config.divide_bytes),
        updates=jnp.int32(0),
        key=key,
        spec=spec,
        reward_unit=rewards.first_unit(config),
    )


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the lesser of the critics' Q(s, a), for actions in the env's units."""
    return _least_q(state, state.params, observation, action)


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
    actor = networks.actor(state.config, state.spec, params["network"])
    outputs = actor(normalized(state, batch.observation), dropout_key)
    return mean_loss(batch, weights * actors.cloning_losses(state.spec, params, outputs, batch))


def update(state: State, batch: Transition) -> tuple[State, Metrics]:
    """Steps each optimiser in turn, and then moves the targets.

    Metrics: `loss`, the mean of `q1_loss` and `q2_loss`; `value_loss`; `actor_loss`; `q_value`;
    `capped_share`, of the actor's weights; and `priority`, each row's absolute error.
    """
    config, rate = state.config, state.config.learning_rate
    batch = check_transitions(state.spec, batch, needs=("action", "reward"))
    batch = rewards.folded(state, batch)
    key, actor_key, value_key, *critic_keys = draws.split(state.key, 5)

    next_value = _v(state, state.params["value"], batch.next_observation)
    losses, qs, y = {}, {}, bootstrapped(batch, config.discount, next_value)
    for name, q_key in zip(_CRITICS, critic_keys, strict=True):
        state, (losses[name], qs[name]) = descend(state, name, rate, critic_loss, batch, y, q_key)
    metrics = off_policy.critic_metrics(losses, qs, y)

    q = _least_q(state, state.target_params, batch.observation, batch.action)
    state, metrics["value_loss"] = descend(state, "value", rate, value_loss, batch, q, value_key)

    advantage = q - _v(state, state.params["value"], batch.observation)
    weights = jnp.minimum(jnp.exp(config.inverse_temperature * advantage), config.max_weight)
    rate = optimizing.actor_rate(state)
    state, loss = descend(state, "actor", rate, actor_loss, batch, weights, actor_key)

    state = move_targets(state).replace(updates=optax.safe_increment(state.updates), key=key)
    capped = jnp.mean(weights >= config.max_weight, dtype=jnp.float32)
    return state, metrics | {"actor_loss": loss, "capped_share": capped}


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the likeliest action, or with `explore` one that samples."""
    params = state.params["actor"]
    actor = networks.actor(state.config, state.spec, params["network"])
    return actors.ActorPolicy(actor, actors.log_std(params), state.normalizer, state.spec, explore)


buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = rewards.prepare


def _v(state: State, params: PyTree, observation: PyTree, dropout_key: Any = None) -> jax.Array:
    value = networks.value(state.config, state.spec, params)
    return value(normalized(state, observation), dropout_key)[..., 0]


def _q(
    state: State, params: PyTree, observation: PyTree, action: jax.Array, dropout_key: Any = None
) -> jax.Array:
    pair = normalized(state, observation), encode_action(state.spec.action, action)
    return networks.critic(state.config, state.spec, params)(pair, dropout_key)[..., 0]


def _least_q(state: State, params: PyTree, observation: PyTree, action: jax.Array) -> jax.Array:
    return jnp.minimum(*(_q(state, params[name], observation, action) for name in _CRITICS))
