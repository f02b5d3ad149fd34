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
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers.checks import check_number
from jaxrl.algorithms.parts import common, feature_typing, networks, off_policy, optimizing
from jaxrl.algorithms.parts.actions import float_actions
from jaxrl.algorithms.parts.batches import check_transitions, checked_noise, mean_loss
from jaxrl.algorithms.parts.initializing import initializer
from jaxrl.algorithms.parts.observations import with_feature_types
from jaxrl.algorithms.parts.optimizing import descend
from jaxrl.algorithms.parts.overriding import replaceable
from jaxrl.algorithms.parts.policies import SquashedPolicy
from jaxrl.algorithms.parts.targets import move_targets, td_target, uncut
from jaxrl.data.sampling import decisions
from jaxrl.networks import SquashedNormal
from jaxrl.networks.feature_types import FeatureTypes
from jaxrl.networks.function import Function
from jaxrl.settings import Settings, setting
from jaxrl.spaces.distributions import to_unit
from jaxrl.types import Box, Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "actor_loss", "buffer", "critic_loss", "critic_target", "init", "policy",
    "prepare", "q_values", "sampler", "temperature_loss", "update", "value_loss",
]  # fmt: skip


class Config(Settings, kw_only=True):
    """SAC's settings."""

    learning_rate: float = common.learning_rate(3e-4)
    decay_updates: int | None = common.decay_updates(None)
    decay_to: float = common.decay_to(0.0)
    max_grad_norm: float | None = common.max_grad_norm(None)
    discount: float = common.discount(0.99)
    time_gaps: bool = common.time_gaps(False)
    target_rate: float = common.target_rate(0.005)
    temperature: float = setting(1.0, "α, or its first value if it is learned.", low=0)
    learn_temperature: bool = setting(True, "Whether α is learned.", static=True)
    target_entropy: float | None = setting(None, "By default, minus the size of an action.")
    num_critics: int = setting(2, "How many critics the minimum is over.", low=1, static=True)
    learn_value: bool = setting(False, "Whether there is a value network.", static=True)
    optimizer: Callable[..., optax.GradientTransformation] = common.optimizer(optax.adam)
    hidden: tuple[int, ...] = common.hidden((256, 256))
    divide_bytes: bool | None = common.divide_bytes(None)
    compute_dtype: Literal["float32", "bfloat16"] = common.compute_dtype("float32")
    actor: nn.Module | None = common.network("From observations to means, then their log σ.")
    critic: nn.Module | None = common.network("From (observations, actions in [−1, 1]) to a value.")
    value: nn.Module | None = common.network("From observations to a value.")
    scale_observations: bool = common.scale_observations(False)
    batch_size: int = common.batch_size(256)
    buffer_size: int = common.buffer_size(1_000_000)
    replay: Literal["uniform", "prioritized", "none"] = common.replay("uniform")
    n_step: int = common.n_step(1)
    frame_stack: int | None = common.frame_stack(None)
    priority_exponent: float = common.priority_exponent(0.6)
    priority_correction: float = common.priority_correction(0.4)
    priority_updates: int = common.priority_updates(100_000)
    overrides: Mapping[str, Callable[..., Any]] | None = common.overrides(
        "critic_target", "critic_loss", "actor_loss", "temperature_loss", "value_loss"
    )

    def validate(self) -> None:
        off_policy.check_replay(self)
        if self.learn_temperature:
            check_number("temperature", self.temperature, above=0)
        if self.value is not None and not self.learn_value:
            raise ValueError("value is a network that is used only with learn_value=True")
        for part in ("temperature", "value"):
            if f"{part}_loss" in (self.overrides or {}) and not getattr(self, f"learn_{part}"):
                raise ValueError(f"overrides has {part}_loss, which needs learn_{part}=True")


class State(struct.PyTreeNode):
    """All that the next update needs.

    Attributes:
        params: The `actor`, the critics `q1`, `q2`, …, and, if they are learned, the `value`
            network and `log_temperature`.
        target_params: The critics' targets, or the value network's, by the same names.
        optimizer_state: An optimiser's state for each entry of `params`.
        updates: Updates made. It stops at 2³¹ − 1.
        key: The source of the next update's noise and dropout.
        features: The types of a table's features, and None for any other observation.
    """

    config: Config
    params: dict[str, PyTree]
    target_params: dict[str, PyTree]
    optimizer_state: dict[str, optax.OptState]
    updates: jax.Array
    key: jax.Array
    features: FeatureTypes | None
    spec: Spec = struct.field(pytree_node=False)


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    float_actions("sac", spec)
    key, actor_key, value_key, *critic_keys = jax.random.split(key, 3 + config.num_critics)
    state = State(config, {}, {}, {}, jnp.int32(0), key, feature_typing.neutral(spec), spec)
    params = {"actor": _actor(state, None).init(actor_key)}
    for name, critic_key in zip(_critics(config), critic_keys, strict=True):
        params[name] = _critic(state, None).init(critic_key)
    if config.learn_value:
        params["value"] = _value(state, None).init(value_key)
    if config.learn_temperature:
        params["log_temperature"] = jnp.log(config.temperature)
    followed = ["value"] if config.learn_value else _critics(config)
    return state.replace(
        params=params,
        target_params={name: params[name] for name in followed},
        optimizer_state=optimizing.first_states(config, params),
    )


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the least of the critics' Q(s, a), for actions in the env's units."""
    action = to_unit(float_actions("sac", state.spec), action)
    return _least_q(state, state.params, observation, action)


@replaceable
def critic_target(state: State, batch: Transition, noise: jax.Array) -> jax.Array:
    """Returns y. `noise` is standard normal, has the actions' shape, and draws a′."""
    config = state.config
    batch = decisions.folded(batch, config.discount, config.time_gaps)
    observation = batch.next_observation
    if config.learn_value:
        value = _value(state, state.target_params["value"])(observation)[..., 0]
    else:
        action, log_prob = _distribution(state, state.params["actor"], observation).unit_draw(noise)
        value = _least_q(state, state.target_params, observation, action)
        value -= _temperature(state) * log_prob
    return td_target(batch, config.discount, value)


@replaceable
def critic_loss(
    params: PyTree, state: State, batch: Transition, target: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of one critic's `params`, and its Q(s, a)."""
    inputs = batch.observation, to_unit(float_actions("sac", state.spec), batch.action)
    q = _critic(state, params)(inputs, dropout_key)[..., 0]
    return mean_loss(batch, optax.squared_error(q, target)), q


@replaceable
def actor_loss(
    params: PyTree, state: State, batch: Transition, noise: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Returns the loss of the actor's `params`, with min Qᵢ(s, ã) and log π(ã|s)."""
    action, log_prob = _distribution(state, params, batch.observation, dropout_key).unit_draw(noise)
    q = _least_q(state, state.params, batch.observation, action)
    return mean_loss(batch, _temperature(state) * log_prob - q), (q, log_prob)


@replaceable
def temperature_loss(log_temperature: jax.Array, state: State, log_prob: jax.Array) -> jax.Array:
    """Returns the loss that raises α while the entropy is below its target."""
    target = state.config.target_entropy
    target = -math.prod(state.spec.action.shape) if target is None else target
    return -log_temperature * (log_prob.mean() + target)


@replaceable
def value_loss(
    params: PyTree, state: State, batch: Transition, target: jax.Array, dropout_key: Any = None
) -> jax.Array:
    """Returns the loss of the value network's `params`."""
    value = _value(state, params)(batch.observation, dropout_key)[..., 0]
    return mean_loss(batch, optax.squared_error(value, target))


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
    """
    config, names, rate = state.config, _critics(state.config), optimizing.decayed(state)
    batch = check_transitions(state.spec, batch, needs=("action", "reward"))
    key, noise_key, actor_key, value_key, *critic_keys = jax.random.split(state.key, 4 + len(names))
    next_noise, noise = checked_noise(noise, noise_key, (2, *batch.action.shape))

    losses, qs, y = {}, {}, uncut(config, critic_target)(state, batch, next_noise)
    for name, q_key in zip(names, critic_keys, strict=True):
        state, (losses[name], qs[name]) = descend(state, name, rate, critic_loss, batch, y, q_key)
    metrics = off_policy.critic_metrics(losses, qs, y)

    state, (loss, (q, log_prob)) = descend(
        state, "actor", rate, actor_loss, batch, noise, actor_key
    )
    metrics |= {"actor_loss": loss, "entropy": -log_prob.mean()}
    if config.learn_temperature:
        state, loss = descend(state, "log_temperature", rate, temperature_loss, log_prob)
        metrics["temperature_loss"] = loss
    if config.learn_value:
        soft_value = q - _temperature(state) * log_prob
        state, loss = descend(state, "value", rate, value_loss, batch, soft_value, value_key)
        metrics["value_loss"] = loss

    state = move_targets(state).replace(updates=optax.safe_increment(state.updates), key=key)
    return state, metrics | {"temperature": _temperature(state)}


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the squashed mean, or with `explore` the one that samples."""
    return SquashedPolicy(_actor(state, state.params["actor"]), state.spec, explore)


buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = with_feature_types


def _temperature(state: State) -> jax.Array:
    if state.config.learn_temperature:
        return jnp.exp(state.params["log_temperature"])
    return jnp.asarray(state.config.temperature)


def _distribution(
    state: State, params: PyTree, observation: PyTree, dropout_key: Any = None
) -> SquashedNormal:
    outputs = _actor(state, params)(observation, dropout_key)
    return SquashedNormal.from_outputs(outputs, float_actions("sac", state.spec))


def _least_q(state: State, params: PyTree, observation: PyTree, action: jax.Array) -> jax.Array:
    critics = [_critic(state, params[name]) for name in _critics(state.config)]
    return jnp.concatenate([critic((observation, action)) for critic in critics], -1).min(axis=-1)


def _critics(config: Config) -> list[str]:
    return [f"q{i + 1}" for i in range(config.num_critics)]


def _actor(state: State, params: PyTree) -> Function:
    spaces, outputs = state.spec.observation, 2 * math.prod(state.spec.action.shape)
    return networks.network(state.config, "actor", params, spaces, outputs, types=state.features)


def _critic(state: State, params: PyTree) -> Function:
    spaces = state.spec.observation, Box(-1, 1, state.spec.action.shape)
    return networks.network(state.config, "critic", params, spaces, types=state.features)


def _value(state: State, params: PyTree) -> Function:
    spaces = state.spec.observation
    return networks.network(state.config, "value", params, spaces, types=state.features)
