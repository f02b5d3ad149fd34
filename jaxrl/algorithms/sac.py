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
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers.checks import check_choice, check_number, check_scalars, check_size
from jaxrl.algorithms.parts import feature_typing, off_policy, optimizing, schedules
from jaxrl.algorithms.parts.batches import check_transitions, mean_loss, per_row, td_target
from jaxrl.algorithms.parts.policies import SquashedPolicy
from jaxrl.data import Episodes
from jaxrl.data.sampling import decisions
from jaxrl.networks import MLP, SquashedNormal
from jaxrl.networks.cnn import with_encoder
from jaxrl.networks.distributions import to_unit
from jaxrl.networks.feature_types import FeatureTypes
from jaxrl.networks.function import Function
from jaxrl.settings import Settings, as_arrays, static
from jaxrl.types import Box, Buffer, Metrics, Policy, PyTree, Sampler, Spec, Transition

__all__ = [
    "Config",
    "State",
    "actor_loss",
    "buffer",
    "critic_loss",
    "critic_target",
    "init",
    "policy",
    "prepare",
    "q_values",
    "sampler",
    "temperature_loss",
    "update",
    "value_loss",
]


class Config(Settings, kw_only=True):
    """SAC's settings.

    Attributes:
        learning_rate: The rate of every optimiser.
        discount: γ.
        time_gaps: Whether a step is discounted by γ to the power of its `time_diff`.
        target_rate: How far the targets move after each update.
        temperature: α, or its first value if it is learned.
        learn_temperature: Whether α is adjusted to meet `target_entropy`.
        target_entropy: By default, minus the number of action dimensions.
        num_critics: How many critics the minimum is taken over.
        learn_value: Whether a value network is learned, and bootstrapped from.
        optimizer: A function from a learning rate to an optax optimiser.
        hidden: The widths of each default network's hidden layers.
        actor: A Flax module from observations to the means and then the log standard deviations.
        critic: A Flax module from the pair (observations, actions in [−1, 1]) to one value.
        value: A Flax module from observations to one value.
        scale_observations: Whether bounded observations are mapped onto [−1, 1] first.
        batch_size: Rows per update.
        buffer_size: Rows kept for replay.
        replay: How rows are drawn. With "none", a batch is the envs' latest step.
        n_step: How many steps of reward a target sums before it bootstraps.
        priority_exponent: Prioritised odds are errors to this power.
        priority_correction: The first exponent of the weights that undo those odds.
        priority_updates: Over how many updates that exponent rises to 1.
    """

    learning_rate: float = 3e-4
    discount: float = 0.99
    time_gaps: bool = static(default=False)
    target_rate: float = 0.005
    temperature: float = 1.0
    learn_temperature: bool = static(default=True)
    target_entropy: float | None = None
    num_critics: int = static(default=2)
    learn_value: bool = static(default=False)
    optimizer: Callable[..., optax.GradientTransformation] = static(default=optax.adam)
    hidden: tuple[int, ...] = static(default=(256, 256))
    actor: nn.Module | None = static(default=None)
    critic: nn.Module | None = static(default=None)
    value: nn.Module | None = static(default=None)
    scale_observations: bool = static(default=False)
    batch_size: int = static(default=256)
    buffer_size: int = static(default=1_000_000)
    replay: Literal["uniform", "prioritized", "none"] = static(default="uniform")
    n_step: int = static(default=1)
    priority_exponent: float = 0.6
    priority_correction: float = 0.4
    priority_updates: int = 100_000

    def validate(self) -> None:
        off_policy.check_learning(self, networks=("actor", "critic", "value"))
        off_policy.check_replay(self)
        check_choice("scale_observations", self.scale_observations, (True, False))
        for name in ("time_gaps", "learn_temperature", "learn_value"):
            check_choice(name, getattr(self, name), (True, False))
        check_number(
            "temperature", self.temperature, 0, above=0 if self.learn_temperature else None
        )
        if self.target_entropy is not None:
            check_number("target_entropy", self.target_entropy)
        check_size("num_critics", self.num_critics)
        if self.value is not None and not self.learn_value:
            raise ValueError("value is a network that is used only with learn_value=True")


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


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    if not isinstance(config, Config):
        raise TypeError(f"config must be a sac.Config, got {config!r}")
    _actions(spec)
    check_scalars("config", config)
    return _init(key, spec, as_arrays(config))


@jax.jit
def _init(key: jax.Array, spec: Spec, config: Config) -> State:
    key, actor_key, value_key, *critic_keys = jax.random.split(key, 3 + config.num_critics)
    state = State(
        config=jax.tree.map(jnp.copy, config),
        params={},
        target_params={},
        optimizer_state={},
        updates=jnp.int32(0),
        key=key,
        features=feature_typing.neutral(spec),
        spec=spec,
    )
    params = {"actor": _actor(state, None).init(actor_key)}
    for name, critic_key in zip(_critics(config), critic_keys, strict=True):
        params[name] = _critic(state, None).init(critic_key)
    if config.learn_value:
        params["value"] = _value(state, None).init(value_key)
    if config.learn_temperature:
        params["log_temperature"] = jnp.log(config.temperature)
    followed = ["value"] if config.learn_value else _critics(config)
    optimizer = config.optimizer(config.learning_rate)
    return state.replace(
        params=params,
        target_params={name: jax.tree.map(jnp.copy, params[name]) for name in followed},
        optimizer_state={name: as_arrays(optimizer.init(part)) for name, part in params.items()},
    )


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the least of the critics' Q(s, a), for actions in the env's units."""
    return _least_q(state, state.params, observation, to_unit(_actions(state.spec), action))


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


def critic_loss(
    params: PyTree,
    state: State,
    batch: Transition,
    target: jax.Array,
    dropout_key: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of one critic's `params`, and its Q(s, a)."""
    inputs = batch.observation, to_unit(_actions(state.spec), batch.action)
    q = _critic(state, params)(inputs, dropout_key)[..., 0]
    return mean_loss(batch, optax.squared_error(q, target)), q


def actor_loss(
    params: PyTree,
    state: State,
    batch: Transition,
    noise: jax.Array,
    dropout_key: jax.Array | None = None,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Returns the loss of the actor's `params`, with min Qᵢ(s, ã) and log π(ã|s)."""
    action, log_prob = _distribution(state, params, batch.observation, dropout_key).unit_draw(noise)
    q = _least_q(state, state.params, batch.observation, action)
    return mean_loss(batch, _temperature(state) * log_prob - q), (q, log_prob)


def temperature_loss(log_temperature: jax.Array, state: State, log_prob: jax.Array) -> jax.Array:
    """Returns the loss that raises α while the entropy is below its target."""
    target = state.config.target_entropy
    target = -math.prod(state.spec.action.shape) if target is None else target
    return -log_temperature * (log_prob.mean() + target)


def value_loss(
    params: PyTree,
    state: State,
    batch: Transition,
    target: jax.Array,
    dropout_key: jax.Array | None = None,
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
    config, names = state.config, _critics(state.config)
    batch = check_transitions(state.spec, batch, needs=("action", "reward"))
    key, noise_key, actor_key, value_key, *critic_keys = jax.random.split(state.key, 4 + len(names))
    shape = (2, *batch.action.shape)
    noise = jax.random.normal(noise_key, shape, jnp.float32) if noise is None else noise
    if jnp.shape(noise) != shape:
        raise ValueError(f"noise has shape {jnp.shape(noise)}, expected {shape}")

    losses, values = {}, []
    target = critic_target(state, batch, noise[0])
    for name, critic_key in zip(names, critic_keys, strict=True):
        state, (losses[name], q) = _descend(state, name, critic_loss, batch, target, critic_key)
        values.append(q)

    state, (losses["actor"], (q, log_prob)) = _descend(
        state, "actor", actor_loss, batch, noise[1], actor_key
    )
    if config.learn_temperature:
        state, losses["temperature"] = _descend(
            state, "log_temperature", temperature_loss, log_prob
        )
    if config.learn_value:
        soft_value = q - _temperature(state) * log_prob
        state, losses["value"] = _descend(state, "value", value_loss, batch, soft_value, value_key)

    followed = {name: state.params[name] for name in state.target_params}
    state = state.replace(
        target_params=schedules.mix(state.target_params, followed, config.target_rate),
        updates=schedules.count(state.updates, 1),
        key=key,
    )
    return state, {
        "loss": jnp.stack([losses[name] for name in names]).mean(),
        **{f"{name}_loss": loss for name, loss in losses.items()},
        "q_value": jnp.stack(values).mean(),
        "entropy": -log_prob.mean(),
        "temperature": _temperature(state),
        "priority": per_row(jnp.abs(jnp.stack(values) - target[None]).mean(axis=0)),
    }


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the squashed mean, or with `explore` the one that samples."""
    actor = _actor(state, state.params["actor"])
    return SquashedPolicy(actor, state.spec, explore)


def buffer(config: Config, spec: Spec) -> Buffer:
    """Returns the buffer that SAC learns from online."""
    return off_policy.buffer(config)


def sampler(config: Config, data: Episodes) -> Sampler:
    """Returns the batches that SAC learns from offline."""
    return off_policy.sampler(config, data)


def prepare(state: State, data: Episodes) -> State:
    """Types a table's features. Other observations are left as they are."""
    return state.replace(features=feature_typing.fit(state.spec, data))


def _descend(state: State, name: str, loss: Callable[..., Any], *args: Any) -> Any:
    return optimizing.descend(state, name, state.config.learning_rate, loss, *args)


def _temperature(state: State) -> jax.Array:
    if state.config.learn_temperature:
        return jnp.exp(state.params["log_temperature"])
    return jnp.asarray(state.config.temperature)


def _distribution(
    state: State, params: PyTree, observation: PyTree, dropout_key: jax.Array | None = None
) -> SquashedNormal:
    outputs = _actor(state, params)(observation, dropout_key)
    return SquashedNormal.from_outputs(outputs, _actions(state.spec))


def _least_q(state: State, params: PyTree, observation: PyTree, action: jax.Array) -> jax.Array:
    critics = [_critic(state, params[name]) for name in _critics(state.config)]
    return jnp.concatenate([critic((observation, action)) for critic in critics], -1).min(axis=-1)


def _critics(config: Config) -> list[str]:
    return [f"q{i + 1}" for i in range(config.num_critics)]


def _actor(state: State, params: PyTree) -> Function:
    width = 2 * math.prod(state.spec.action.shape)
    demand = "actor must give each row's means and then its log standard deviations"
    return _function(state, params, state.config.actor, state.spec.observation, width, demand)


def _critic(state: State, params: PyTree) -> Function:
    spaces = state.spec.observation, Box(-1, 1, state.spec.action.shape)
    demand = "critic must give one value per row"
    return _function(state, params, state.config.critic, spaces, 1, demand)


def _value(state: State, params: PyTree) -> Function:
    demand = "value must give one value per row"
    return _function(state, params, state.config.value, state.spec.observation, 1, demand)


def _function(
    state: State, params: PyTree, own: nn.Module | None, spaces: PyTree, width: int, demand: str
) -> Function:
    network = own or with_encoder(MLP(state.config.hidden, width), spaces)
    scale = state.config.scale_observations
    return Function.of(params, network, spaces, scale, width, demand, state.features)


def _actions(spec: Spec) -> Box:
    return off_policy.float_actions("sac", spec)
