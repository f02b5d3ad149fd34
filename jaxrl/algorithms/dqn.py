"""Deep Q-learning (Mnih et al., 2015), plain or double (van Hasselt et al., 2016).

    a*   = argmax_a Q̄(s′, a)                   (double: argmax_a Q(s′, a))
    y    = r + γ · (1 − terminated) · Q̄(s′, a*)
    loss = mean ℓ(Q(s, a), y)

Q̄ is the target network, and no gradient flows through y.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers.checks import check_choice, check_number, check_scalars, check_size
from jaxrl.algorithms.parts import feature_typing, off_policy, schedules
from jaxrl.algorithms.parts.batches import check_transitions, mean_loss, per_row, td_target
from jaxrl.algorithms.parts.policies import (
    EpsilonGreedy,
    HoldingEpsilonGreedy,
    TeamEpsilonGreedy,
    best,
)
from jaxrl.data import Episodes
from jaxrl.data.sampling import decisions
from jaxrl.networks import MLP, Dueling
from jaxrl.networks.cnn import with_encoder
from jaxrl.networks.distributions import pick
from jaxrl.networks.feature_types import FeatureTypes
from jaxrl.networks.function import Function
from jaxrl.settings import Settings, as_arrays, static
from jaxrl.spaces import check_spec
from jaxrl.types import Buffer, Discrete, Metrics, Policy, PyTree, Sampler, Spec, Transition

__all__ = [
    "Config",
    "State",
    "buffer",
    "init",
    "loss",
    "observe",
    "policy",
    "prepare",
    "q_values",
    "sampler",
    "update",
]

_EPSILON_SCHEDULES = {"linear": schedules.linear, "exponential": schedules.exponential}


class Config(Settings, kw_only=True):
    """DQN's settings.

    Attributes:
        learning_rate: The optimiser's rate, before any decay.
        decay_updates: If set, the rate falls linearly over this many updates.
        decay_to: The share of the rate that is left after that.
        max_grad_norm: If set, gradients are clipped to this global norm.
        discount: γ.
        epsilon_start: The chance of a random action at first.
        epsilon_end: The chance of a random action in the end.
        epsilon_steps: The env steps that a linear ε takes, or an exponential ε's time constant.
        epsilon_schedule: How ε falls.
        epsilon_hold: For how many steps an exploring action is repeated.
        epsilon_coin: Whether each agent decides by itself when to explore, or the team as one.
        target_period: How often the target network moves, counted in `target_unit`.
        target_unit: Updates, env steps, or episodes. By episodes, the target moves after
            episodes 0, `target_period`, 2 · `target_period`, …, counted from 0.
        target_rate: How far the target moves each time: 1 is a hard copy.
        double: Whether the online network chooses the next action.
        loss: "huber" (δ = 1), "mse", or a function from predictions and targets to a loss each.
        optimizer: A function from a learning rate to an optax optimiser.
        hidden: The widths of the default network's hidden layers.
        dueling: Whether the default network is a dueling one.
        network: A Flax module from a batch of observations to one value per action, in place
            of the default network.
        scale_observations: Whether bounded observations are mapped onto [−1, 1] first.
        batch_size: Rows per update.
        buffer_size: Rows kept for replay.
        replay: How rows are drawn. With "none", a batch is the envs' latest step.
        n_step: How many steps of reward a target sums before it bootstraps.
        priority_exponent: Prioritised odds are errors to this power.
        priority_correction: The first exponent of the weights that undo those odds.
        priority_updates: Over how many updates that exponent rises to 1.
    """

    learning_rate: float = 1e-3
    decay_updates: int | None = None
    decay_to: float = 0.0
    max_grad_norm: float | None = None
    discount: float = 0.99
    epsilon_start: float = 1.0
    epsilon_end: float = 0.05
    epsilon_steps: int = 10_000
    epsilon_schedule: Literal["linear", "exponential"] = static(default="linear")
    epsilon_hold: int = static(default=1)
    epsilon_coin: Literal["agent", "team"] = static(default="agent")
    target_period: int = 100
    target_unit: Literal["updates", "steps", "episodes"] = static(default="updates")
    target_rate: float = 1.0
    double: bool = static(default=True)
    loss: Literal["huber", "mse"] | Callable[..., jax.Array] = static(default="mse")
    optimizer: Callable[..., optax.GradientTransformation] = static(default=optax.adam)
    hidden: tuple[int, ...] = static(default=(64, 64))
    dueling: bool = static(default=False)
    network: nn.Module | None = static(default=None)
    scale_observations: bool = static(default=False)
    batch_size: int = static(default=64)
    buffer_size: int = static(default=100_000)
    replay: Literal["uniform", "prioritized", "none"] = static(default="uniform")
    n_step: int = static(default=1)
    priority_exponent: float = 0.6
    priority_correction: float = 0.4
    priority_updates: int = 100_000

    def validate(self) -> None:
        off_policy.check_learning(self, networks=("network",))
        off_policy.check_replay(self)
        check_choice("scale_observations", self.scale_observations, (True, False))
        for name in ("epsilon_start", "epsilon_end"):
            check_number(name, getattr(self, name), 0, 1)
        for name in ("epsilon_steps", "target_period"):
            check_number(name, getattr(self, name), 1, integer=True)
        schedules.check_decay(self)
        if self.max_grad_norm is not None:
            check_number("max_grad_norm", self.max_grad_norm, above=0)

        check_choice("epsilon_schedule", self.epsilon_schedule, _EPSILON_SCHEDULES)
        check_size("epsilon_hold", self.epsilon_hold)
        check_choice("epsilon_coin", self.epsilon_coin, ("agent", "team"))
        if self.epsilon_coin == "team" and self.epsilon_hold > 1:
            raise ValueError("epsilon_hold must be 1 when epsilon_coin is 'team'")
        check_choice("target_unit", self.target_unit, ("updates", "steps", "episodes"))
        for name in ("double", "dueling"):
            check_choice(name, getattr(self, name), (True, False))
        if self.dueling and self.network is not None:
            raise ValueError(
                "dueling shapes the default network; end your own with jaxrl.networks.Dueling"
            )
        off_policy.check_loss(self.loss)


class State(struct.PyTreeNode):
    """All that the next update needs.

    Attributes:
        updates: Updates made. Like `env_steps`, it stops at 2³¹ − 1.
        env_steps: Env steps observed: the clock of ε.
        until_target: What is left of the target's period.
        key: The source of the network's dropout.
        features: The types of a table's features, and None for any other observation.
    """

    config: Config
    params: PyTree
    target_params: PyTree
    optimizer_state: optax.OptState
    updates: jax.Array
    env_steps: jax.Array
    until_target: jax.Array
    key: jax.Array
    features: FeatureTypes | None
    spec: Spec = struct.field(pytree_node=False)


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The target network starts as a copy."""
    if not isinstance(config, Config):
        raise TypeError(f"config must be a dqn.Config, got {config!r}")
    _actions(spec)
    check_scalars("config", config)
    return _init(key, spec, as_arrays(config))


@jax.jit
def _init(key: jax.Array, spec: Spec, config: Config) -> State:
    network_key, key = jax.random.split(key)
    params = _q(config, spec, None).init(network_key)
    return State(
        config=jax.tree.map(jnp.copy, config),
        params=params,
        target_params=jax.tree.map(jnp.copy, params),
        optimizer_state=as_arrays(config.optimizer(config.learning_rate).init(params)),
        updates=jnp.int32(0),
        env_steps=jnp.int32(0),
        until_target=jnp.array(
            1 if config.target_unit == "episodes" else config.target_period, jnp.int32
        ),
        key=key,
        features=feature_typing.neutral(spec),
        spec=spec,
    )


def q_values(state: State, observation: PyTree) -> jax.Array:
    """Returns Q(s, ·) for raw observations with any leading axes, with dropout off."""
    return _q(state.config, state.spec, state.params, state.features)(observation)


def loss(
    params: PyTree, state: State, batch: Transition, dropout_key: jax.Array | None = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of `params` on a batch, and the metrics that `update` reports.

    `state` supplies the settings and the target network. Dropout is off unless it has a key.
    """
    config, spec = state.config, state.spec
    needs = ("action", "reward", "next_mask") if spec.masked else ("action", "reward")
    batch = decisions.folded(check_transitions(spec, batch, needs=needs), config.discount)
    q = _q(config, spec, params, state.features)

    next_values = q.replace(params=state.target_params)(batch.next_observation)
    chooser = q(batch.next_observation) if config.double else next_values
    target = td_target(batch, config.discount, pick(next_values, best(chooser, batch.next_mask)))

    value = pick(q(batch.observation, dropout_key), batch.action - _actions(spec).start)
    losses = off_policy.losses(config.loss, value, target)
    mean, error = mean_loss(batch, losses), per_row(jnp.abs(value - target))
    return mean, {"loss": mean, "q_value": value.mean(), "priority": error}


def update(state: State, batch: Transition) -> tuple[State, Metrics]:
    """Makes one gradient step, and then moves the target network if that is due.

    Metrics: `loss`; `q_value`, the batch's mean Q(s, a); `epsilon`; and `priority`, each row's
    absolute error. All are from before the step.
    """
    config = state.config
    dropout_key = jax.random.fold_in(state.key, state.updates)
    grads, metrics = jax.grad(loss, has_aux=True)(state.params, state, batch, dropout_key)
    if config.max_grad_norm is not None:
        shrink = jnp.minimum(config.max_grad_norm / optax.tree.norm(grads), 1)
        grads = optax.tree.scale(shrink, grads)

    rate = schedules.decayed(config.learning_rate, config, state.updates)
    steps, optimizer_state = config.optimizer(rate).update(
        grads, state.optimizer_state, state.params
    )
    state = state.replace(
        params=optax.apply_updates(state.params, steps),
        optimizer_state=optimizer_state,
        updates=schedules.count(state.updates, 1),
    )
    if config.target_unit == "updates":
        state = _move_target(state, 1)
    return state, {**metrics, "epsilon": _epsilon(state)}


def observe(state: State, transitions: Transition) -> State:
    """Counts env steps for ε, and for a target that moves by env steps or by episodes."""
    ended = jnp.asarray(transitions.terminated, bool)
    if transitions.truncated is not None:
        ended = jnp.logical_or(ended, transitions.truncated)
    state = state.replace(env_steps=schedules.count(state.env_steps, ended.size))
    if state.config.target_unit == "steps":
        return _move_target(state, ended.size)
    if state.config.target_unit == "episodes":
        return _move_target(state, ended.sum(dtype=jnp.int32))
    return state


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the greedy policy, or with `explore` the ε-greedy one at the current ε."""
    config, spec = state.config, state.spec
    q = _q(config, spec, state.params, state.features)
    if not explore:
        return EpsilonGreedy(q, jnp.float32(0), spec)
    if config.epsilon_hold > 1:
        return HoldingEpsilonGreedy(q, _epsilon(state), spec, config.epsilon_hold)
    one_coin = config.epsilon_coin == "team" and spec.num_agents is not None
    return (TeamEpsilonGreedy if one_coin else EpsilonGreedy)(q, _epsilon(state), spec)


def buffer(config: Config, spec: Spec) -> Buffer:
    """Returns the buffer that DQN learns from online."""
    return off_policy.buffer(config)


def sampler(config: Config, data: Episodes) -> Sampler:
    """Returns the batches that DQN learns from offline."""
    if config.target_unit != "updates":
        raise ValueError("target_unit must be 'updates' to learn from data, with no env to count")
    return off_policy.sampler(config, data)


def prepare(state: State, data: Episodes) -> State:
    """Types a table's features. Other observations are left as they are."""
    return state.replace(features=feature_typing.fit(state.spec, data))


def _q(config: Config, spec: Spec, params: PyTree, types: FeatureTypes | None = None) -> Function:
    spaces, width = spec.observation, _actions(spec).n
    head = Dueling if config.dueling else MLP
    network = config.network or with_encoder(head(config.hidden, width), spaces)
    demand = "network must give one value per row and action"
    return Function.of(params, network, spaces, config.scale_observations, width, demand, types)


def _actions(spec: Spec) -> Discrete:
    check_spec(spec)
    if not isinstance(spec.action, Discrete):
        raise ValueError(f"dqn needs Discrete actions, but spec.action is {spec.action}")
    return spec.action


def _epsilon(state: State) -> jax.Array:
    config = state.config
    schedule = _EPSILON_SCHEDULES[config.epsilon_schedule]
    return schedule(config.epsilon_start, config.epsilon_end, config.epsilon_steps, state.env_steps)


def _move_target(state: State, events: Any) -> State:
    config = state.config
    left, due = schedules.countdown(state.until_target, events, config.target_period)
    target_params = schedules.follow(state.target_params, state.params, config.target_rate, due)
    return state.replace(target_params=target_params, until_target=left)
