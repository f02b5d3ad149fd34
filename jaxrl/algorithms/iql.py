"""Implicit Q-learning (Kostrikov et al., 2022), on data and on into an env.

With Q̄ = min Q̄ᵢ(s, a), an update takes these steps in order:

    each critic   minimises (Qᵢ(s, a) − r − γ · (1 − terminated) · V(s′))²
    the value     minimises |τ − [Q̄ < V(s)]| · (Q̄ − V(s))²
    the actor     minimises −min(exp(β · (Q̄ − V(s))), cap) · log π(a|s)
    the targets   move towards the critics

No step asks for the value of an action that the data lacks. Continuous actions are measured on
[−1, 1], whatever the env's bounds.
"""

from collections.abc import Callable
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers.checks import check_choice, check_number, check_scalars
from jaxrl.algorithms.parts import actors, off_policy, optimizing, schedules
from jaxrl.algorithms.parts.batches import check_transitions, mean_loss, td_target
from jaxrl.algorithms.parts.normalizing import Normalizer, input_spaces, inputs, prepared
from jaxrl.algorithms.parts.supervised import action_size, check_spaces, encode_action
from jaxrl.data import Episodes
from jaxrl.data.sampling import decisions
from jaxrl.networks import MLP
from jaxrl.networks.function import Function
from jaxrl.settings import Settings, as_arrays, static
from jaxrl.types import Box, Buffer, Metrics, Policy, PyTree, Sampler, Spec, Transition

__all__ = [
    "Config",
    "State",
    "actor_loss",
    "buffer",
    "critic_loss",
    "init",
    "policy",
    "prepare",
    "q_values",
    "sampler",
    "update",
    "value_loss",
]

_CRITICS = ("q1", "q2")


class Config(Settings, kw_only=True):
    """IQL's settings.

    Attributes:
        learning_rate: The rate of the critics and the value network.
        actor_learning_rate: The actor's rate, before any decay.
        decay_updates: If set, the actor's rate falls along a cosine over this many updates.
        decay_to: The share of that rate that is left afterwards.
        discount: γ.
        target_rate: How far the targets move after each update.
        expectile: τ. At 0.5, V is the logged policy's value, and towards 1 the best action's.
        inverse_temperature: β, in units of 1 / reward. At 0 the actor clones the data.
        max_weight: The cap on the actor's weights.
        normalize_observations: Whether observations are standardised by the data that it starts on.
        optimizer: A function from a learning rate to an optax optimiser.
        hidden: The widths of each default network's hidden layers.
        actor: A Flax module from observations to logits, or to actions before a tanh.
        critic: A Flax module from the pair (observations, actions) to one value. The actions are
            one-hot, or in [−1, 1].
        value: A Flax module from observations to one value.
        batch_size: Rows per update.
        buffer_size: Rows kept for replay, online.
        replay: How rows are drawn online. With "none", a batch is the envs' latest step.
        n_step: How many steps of reward a target sums before it bootstraps.
        priority_exponent: Prioritised odds are errors to this power.
        priority_correction: The first exponent of the weights that undo those odds.
        priority_updates: Over how many updates that exponent rises to 1.
    """

    learning_rate: float = 3e-4
    actor_learning_rate: float = 3e-4
    decay_updates: int | None = None
    decay_to: float = 0.0
    discount: float = 0.99
    target_rate: float = 0.005
    expectile: float = 0.7
    inverse_temperature: float = 3.0
    max_weight: float = 100.0
    normalize_observations: bool = static(default=True)
    optimizer: Callable[..., optax.GradientTransformation] = static(default=optax.adam)
    hidden: tuple[int, ...] = static(default=(256, 256))
    actor: nn.Module | None = static(default=None)
    critic: nn.Module | None = static(default=None)
    value: nn.Module | None = static(default=None)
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
        schedules.check_decay(self)
        for name in ("actor_learning_rate", "inverse_temperature"):
            check_number(name, getattr(self, name), 0)
        check_number("expectile", self.expectile, high=1, above=0)
        check_number("max_weight", self.max_weight, above=0)
        check_choice("normalize_observations", self.normalize_observations, (True, False))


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
    """

    config: Config
    params: dict[str, PyTree]
    target_params: dict[str, PyTree]
    optimizer_state: dict[str, optax.OptState]
    normalizer: Normalizer
    updates: jax.Array
    key: jax.Array
    spec: Spec = struct.field(pytree_node=False)


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    if not isinstance(config, Config):
        raise TypeError(f"config must be an iql.Config, got {config!r}")
    check_spaces("iql", spec)
    check_scalars("config", config)
    return _init(key, spec, as_arrays(config))


@jax.jit
def _init(key: jax.Array, spec: Spec, config: Config) -> State:
    key, actor_key, value_key, *critic_keys = jax.random.split(key, 5)
    params = {
        "actor": actors.with_spread(spec, _actor(config, spec, None).init(actor_key)),
        "value": _value(config, spec, None).init(value_key),
    }
    for name, critic_key in zip(_CRITICS, critic_keys, strict=True):
        params[name] = _critic(config, spec, None).init(critic_key)
    optimizer = config.optimizer(config.learning_rate)
    return State(
        config=jax.tree.map(jnp.copy, config),
        params=params,
        target_params={name: jax.tree.map(jnp.copy, params[name]) for name in _CRITICS},
        optimizer_state={name: as_arrays(optimizer.init(part)) for name, part in params.items()},
        normalizer=Normalizer.neutral(spec),
        updates=jnp.int32(0),
        key=key,
        spec=spec,
    )


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the lesser of the critics' Q(s, a), for actions in the env's units."""
    return _least_q(state, state.params, observation, action)


def critic_loss(
    params: PyTree,
    state: State,
    batch: Transition,
    target: jax.Array,
    dropout_key: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of one critic's `params`, and its Q(s, a)."""
    q = _q(state, params, batch.observation, batch.action, dropout_key)
    return mean_loss(batch, optax.squared_error(q, target)), q


def value_loss(
    params: PyTree,
    state: State,
    batch: Transition,
    q: jax.Array,
    dropout_key: jax.Array | None = None,
) -> jax.Array:
    """Returns the expectile loss of the value network's `params`, given Q̄."""
    gap = q - _v(state, params, batch.observation, dropout_key)
    return mean_loss(batch, jnp.abs(state.config.expectile - (gap < 0)) * gap**2)


def actor_loss(
    params: PyTree,
    state: State,
    batch: Transition,
    weights: jax.Array,
    dropout_key: jax.Array | None = None,
) -> jax.Array:
    """Returns the loss of the actor's `params`, given each row's weight."""
    actor = _actor(state.config, state.spec, params["network"])
    outputs = actor(inputs(state, batch.observation), dropout_key)
    return mean_loss(batch, weights * actors.cloning_losses(state.spec, params, outputs, batch))


def update(state: State, batch: Transition) -> tuple[State, Metrics]:
    """Steps each optimiser in turn, and then moves the targets.

    Metrics: `loss`, the mean of `q1_loss` and `q2_loss`; `value_loss`; `actor_loss`; `q_value`;
    `capped_share`, of the actor's weights; and `priority`, each row's absolute error.
    """
    config, rate = state.config, state.config.learning_rate
    batch = check_transitions(state.spec, batch, needs=("action", "reward"))
    batch = decisions.folded(batch, config.discount)
    key, actor_key, value_key, *critic_keys = jax.random.split(state.key, 5)

    next_value = _v(state, state.params["value"], batch.next_observation)
    metrics, values, target = {}, [], td_target(batch, config.discount, next_value)
    for name, own_key in zip(_CRITICS, critic_keys, strict=True):
        state, (loss, q) = optimizing.descend(
            state, name, rate, critic_loss, batch, target, own_key
        )
        metrics[f"{name}_loss"] = loss
        values.append(q)

    q = _least_q(state, state.target_params, batch.observation, batch.action)
    state, loss = optimizing.descend(state, "value", rate, value_loss, batch, q, value_key)
    metrics["value_loss"] = loss

    advantage = q - _v(state, state.params["value"], batch.observation)
    weights = jnp.minimum(jnp.exp(config.inverse_temperature * advantage), config.max_weight)
    rate = schedules.decayed(config.actor_learning_rate, config, state.updates, schedules.cosine)
    state, loss = optimizing.descend(state, "actor", rate, actor_loss, batch, weights, actor_key)

    critics = {name: state.params[name] for name in _CRITICS}
    state = state.replace(
        target_params=schedules.mix(state.target_params, critics, config.target_rate),
        updates=schedules.count(state.updates, 1),
        key=key,
    )
    return state, metrics | {
        "loss": (metrics["q1_loss"] + metrics["q2_loss"]) / 2,
        "actor_loss": loss,
        "q_value": jnp.stack(values).mean(),
        "capped_share": jnp.mean(weights >= config.max_weight, dtype=jnp.float32),
        "priority": jnp.abs(jnp.stack(values) - target[None]).mean(axis=0),
    }


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the likeliest action, or with `explore` one that samples."""
    params = state.params["actor"]
    actor = _actor(state.config, state.spec, params["network"])
    return actors.ActorPolicy(actor, actors.log_std(params), state.normalizer, state.spec, explore)


def buffer(config: Config, spec: Spec) -> Buffer:
    """Returns the buffer that IQL goes on learning from in an env."""
    return off_policy.buffer(config)


def sampler(config: Config, data: Episodes) -> Sampler:
    """Returns the batches that IQL learns from offline."""
    return off_policy.sampler(config, data)


def prepare(state: State, data: Episodes) -> State:
    """Takes the observations' statistics, if the config asks for them."""
    return cast(State, prepared(state, data))


def _v(state: State, params: PyTree, observation: PyTree, dropout_key: Any = None) -> jax.Array:
    return _value(state.config, state.spec, params)(inputs(state, observation), dropout_key)[..., 0]


def _q(
    state: State, params: PyTree, observation: PyTree, action: jax.Array, dropout_key: Any = None
) -> jax.Array:
    pair = inputs(state, observation), encode_action(state.spec.action, action)
    return _critic(state.config, state.spec, params)(pair, dropout_key)[..., 0]


def _least_q(state: State, params: PyTree, observation: PyTree, action: jax.Array) -> jax.Array:
    return jnp.minimum(*(_q(state, params[name], observation, action) for name in _CRITICS))


def _actor(config: Config, spec: Spec, params: PyTree) -> Function:
    default = MLP(config.hidden, action_size(spec.action))
    return actors.network("actor", params, config.actor, default, input_spaces(spec))


def _value(config: Config, spec: Spec, params: PyTree) -> Function:
    return actors.network("value", params, config.value, MLP(config.hidden, 1), input_spaces(spec))


def _critic(config: Config, spec: Spec, params: PyTree) -> Function:
    spaces = input_spaces(spec), Box(-1, 1, (action_size(spec.action),))
    return actors.network("critic", params, config.critic, MLP(config.hidden, 1), spaces)
