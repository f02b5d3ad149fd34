"""Twin delayed DDPG (Fujimoto et al., 2018), and on data TD3+BC (Fujimoto and Gu, 2021).

An update takes these steps in order, and the last two only once in `actor_period` updates:

    a′          = clip(π̄(s′) + clip(σ · ε, ±c), ±1)
    y           = r + γ · (1 − terminated) · min Q̄ᵢ(s′, a′)
    each critic   minimises (Qᵢ(s, a) − y)²
    the actor     minimises −Q₁(s, π(s)),  or to clone,  −Q₁(s, π(s)) / mean |Q₁| + w · (π(s) − a)²
    the targets   move towards their networks

Inside an update, actions and their noise are measured on [−1, 1], whatever the env's bounds.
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
from jaxrl.algorithms.parts.batches import check_transitions, mean_loss, per_row, td_target
from jaxrl.algorithms.parts.normalizing import Normalizer, input_spaces, inputs, prepared
from jaxrl.algorithms.parts.supervised import action_size, encode_action
from jaxrl.data import Decision, Episodes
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
    "critic_target",
    "init",
    "policy",
    "prepare",
    "q_values",
    "sampler",
    "update",
]

_CRITICS = ("q1", "q2")


class Config(Settings, kw_only=True):
    """TD3's settings.

    Attributes:
        learning_rate: The rate of every optimiser.
        discount: γ.
        target_rate: How far the targets move each time.
        actor_period: The updates from one step of the actor and the targets to the next.
        exploration_noise: The standard deviation of the exploring policy's noise.
        target_noise: σ, that of the noise on a′.
        target_noise_clip: c, the most that this noise can be.
        cloning_weight: w, which is 1/α of TD3+BC. By default it is 0.4 for the batches of
            `sampler`, which come from data, and 0 for any others.
        normalize_observations: Whether observations are standardised by the data that it starts on.
        optimizer: A function from a learning rate to an optax optimiser.
        hidden: The widths of each default network's hidden layers.
        actor: A Flax module from observations to actions before a tanh.
        critic: A Flax module from the pair (observations, actions in [−1, 1]) to one value.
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
    target_rate: float = 0.005
    actor_period: int = 2
    exploration_noise: float = 0.1
    target_noise: float = 0.2
    target_noise_clip: float = 0.5
    cloning_weight: float | None = None
    normalize_observations: bool = static(default=True)
    optimizer: Callable[..., optax.GradientTransformation] = static(default=optax.adam)
    hidden: tuple[int, ...] = static(default=(256, 256))
    actor: nn.Module | None = static(default=None)
    critic: nn.Module | None = static(default=None)
    batch_size: int = static(default=256)
    buffer_size: int = static(default=1_000_000)
    replay: Literal["uniform", "prioritized", "none"] = static(default="uniform")
    n_step: int = static(default=1)
    priority_exponent: float = 0.6
    priority_correction: float = 0.4
    priority_updates: int = 100_000

    def validate(self) -> None:
        off_policy.check_learning(self, networks=("actor", "critic"))
        off_policy.check_replay(self)
        check_number("actor_period", self.actor_period, 1, integer=True)
        check_number("exploration_noise", self.exploration_noise, above=0)
        for name in ("target_noise", "target_noise_clip"):
            check_number(name, getattr(self, name), 0)
        if self.cloning_weight is not None:
            check_number("cloning_weight", self.cloning_weight, 0)
        check_choice("normalize_observations", self.normalize_observations, (True, False))


class State(struct.PyTreeNode):
    """All that the next update needs.

    Attributes:
        params: The `actor`, and the critics `q1` and `q2`.
        target_params: Their targets.
        optimizer_state: An optimiser's state for each entry of `params`.
        normalizer: What `prepare` learned of the observations.
        updates: Updates made. It stops at 2³¹ − 1.
        until_actor: The updates that are left until the actor's next step.
        key: The source of the next update's noise and dropout.
    """

    config: Config
    params: dict[str, PyTree]
    target_params: dict[str, PyTree]
    optimizer_state: dict[str, optax.OptState]
    normalizer: Normalizer
    updates: jax.Array
    until_actor: jax.Array
    key: jax.Array
    spec: Spec = struct.field(pytree_node=False)


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    if not isinstance(config, Config):
        raise TypeError(f"config must be a td3.Config, got {config!r}")
    off_policy.float_actions("td3", spec)
    check_scalars("config", config)
    return _init(key, spec, as_arrays(config))


@jax.jit
def _init(key: jax.Array, spec: Spec, config: Config) -> State:
    key, actor_key, *critic_keys = jax.random.split(key, 4)
    params = {"actor": _actor(config, spec, None).init(actor_key)}
    for name, critic_key in zip(_CRITICS, critic_keys, strict=True):
        params[name] = _critic(config, spec, None).init(critic_key)
    optimizer = config.optimizer(config.learning_rate)
    return State(
        config=jax.tree.map(jnp.copy, config),
        params=params,
        target_params=jax.tree.map(jnp.copy, params),
        optimizer_state={name: as_arrays(optimizer.init(part)) for name, part in params.items()},
        normalizer=Normalizer.neutral(spec),
        updates=jnp.int32(0),
        until_actor=jnp.int32(1),
        key=key,
        spec=spec,
    )


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the lesser of the critics' Q(s, a), for actions in the env's units."""
    return _least_q(state, state.params, observation, encode_action(state.spec.action, action))


def critic_target(state: State, batch: Transition, noise: jax.Array) -> jax.Array:
    """Returns y. `noise` is standard normal, and has the actions' shape."""
    config, batch = state.config, decisions.folded(batch, state.config.discount)
    action = _act(state, state.target_params["actor"], batch.next_observation)
    limit = config.target_noise_clip
    action += jnp.clip(config.target_noise * noise.reshape(action.shape), -limit, limit)
    value = _least_q(state, state.target_params, batch.next_observation, jnp.clip(action, -1, 1))
    return td_target(batch, config.discount, value)


def critic_loss(
    params: PyTree,
    state: State,
    batch: Transition,
    target: jax.Array,
    dropout_key: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of one critic's `params`, and its Q(s, a)."""
    action = encode_action(state.spec.action, batch.action)
    q = _q(state, params, batch.observation, action, dropout_key)
    return mean_loss(batch, optax.squared_error(q, target)), q


def actor_loss(
    params: PyTree, state: State, batch: Transition, dropout_key: jax.Array | None = None
) -> jax.Array:
    """Returns the loss of the actor's `params`."""
    action = _act(state, params, batch.observation, dropout_key)
    q = _q(state, state.params["q1"], batch.observation, action)
    weight = state.config.cloning_weight
    if weight is None:
        weight = 0.4 if isinstance(batch, Decision) else 0.0
    size = jnp.where(weight > 0, jax.lax.stop_gradient(jnp.abs(q).mean()) + 1e-8, 1)
    distance = jnp.square(action - encode_action(state.spec.action, batch.action)).mean(axis=-1)
    return mean_loss(batch, weight * distance - q / size)


def update(
    state: State, batch: Transition, *, noise: jax.Array | None = None
) -> tuple[State, Metrics]:
    """Steps the critics, and if it is their turn, the actor and the targets. The first update is.

    Args:
        state: The state to go on from.
        batch: Transitions, with actions in the env's units.
        noise: The standard normal draws for a′, in the actions' shape, in place of the state's own.

    Metrics: `loss`, the mean of `q1_loss` and `q2_loss`; `actor_loss`, which is NaN out of its
    turn; `q_value`; and `priority`, each row's absolute error.
    """
    config, rate = state.config, state.config.learning_rate
    batch = check_transitions(state.spec, batch, needs=("action", "reward"))
    key, noise_key, actor_key, *critic_keys = jax.random.split(state.key, 5)
    shape = batch.action.shape
    noise = jax.random.normal(noise_key, shape, jnp.float32) if noise is None else noise
    if jnp.shape(noise) != shape:
        raise ValueError(f"noise has shape {jnp.shape(noise)}, expected {shape}")

    metrics, values, target = {}, [], critic_target(state, batch, noise)
    for name, own_key in zip(_CRITICS, critic_keys, strict=True):
        state, (loss, q) = optimizing.descend(
            state, name, rate, critic_loss, batch, target, own_key
        )
        metrics[f"{name}_loss"] = loss
        values.append(q)

    def step_actor() -> tuple[Any, ...]:
        after, loss = optimizing.descend(state, "actor", rate, actor_loss, batch, actor_key)
        targets = schedules.mix(after.target_params, after.params, config.target_rate)
        return after.params["actor"], after.optimizer_state["actor"], targets, loss

    def wait() -> tuple[Any, ...]:
        kept = state.params["actor"], state.optimizer_state["actor"], state.target_params
        return *kept, jnp.float32(jnp.nan)

    left, due = schedules.countdown(state.until_actor, 1, config.actor_period)
    actor, moments, targets, metrics["actor_loss"] = jax.lax.cond(due > 0, step_actor, wait)
    state = state.replace(
        params=state.params | {"actor": actor},
        optimizer_state=state.optimizer_state | {"actor": moments},
        target_params=targets,
        updates=schedules.count(state.updates, 1),
        until_actor=left,
        key=key,
    )
    return state, metrics | {
        "loss": (metrics["q1_loss"] + metrics["q2_loss"]) / 2,
        "q_value": jnp.stack(values).mean(),
        "priority": per_row(jnp.abs(jnp.stack(values) - target[None]).mean(axis=0)),
    }


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the actor's policy, or with `explore` one that adds normal noise and clips."""
    actor = _actor(state.config, state.spec, state.params["actor"])
    log_std = jnp.log(state.config.exploration_noise)
    return actors.ActorPolicy(actor, log_std, state.normalizer, state.spec, explore)


def buffer(config: Config, spec: Spec) -> Buffer:
    """Returns the buffer that TD3 learns from online."""
    return off_policy.buffer(config)


def sampler(config: Config, data: Episodes) -> Sampler:
    """Returns the batches that TD3+BC learns from."""
    return off_policy.sampler(config, data)


def prepare(state: State, data: Episodes) -> State:
    """Takes the observations' statistics, if the config asks for them."""
    return cast(State, prepared(state, data))


def _act(state: State, params: PyTree, observation: PyTree, dropout_key: Any = None) -> jax.Array:
    actor = _actor(state.config, state.spec, params)
    return jnp.tanh(actor(inputs(state, observation), dropout_key))


def _q(
    state: State, params: PyTree, observation: PyTree, action: jax.Array, dropout_key: Any = None
) -> jax.Array:
    critic = _critic(state.config, state.spec, params)
    return critic((inputs(state, observation), action), dropout_key)[..., 0]


def _least_q(state: State, params: PyTree, observation: PyTree, action: jax.Array) -> jax.Array:
    return jnp.minimum(*(_q(state, params[name], observation, action) for name in _CRITICS))


def _actor(config: Config, spec: Spec, params: PyTree) -> Function:
    default = MLP(config.hidden, action_size(spec.action))
    return actors.network("actor", params, config.actor, default, input_spaces(spec))


def _critic(config: Config, spec: Spec, params: PyTree) -> Function:
    spaces = input_spaces(spec), Box(-1, 1, (action_size(spec.action),))
    return actors.network("critic", params, config.critic, MLP(config.hidden, 1), spaces)
