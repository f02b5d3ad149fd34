"""Deep Q-learning (Mnih et al., 2015), plain or double (van Hasselt et al., 2016).

    a*   = argmax_a Q̄(s′, a)                   (double: argmax_a Q(s′, a))
    y    = r + γ · (1 − terminated) · Q̄(s′, a*)
    loss = mean ℓ(Q(s, a), y)

Q̄ is the target network, and no gradient of the loss flows through y. With `mixer="vdn"`, Q and Q̄
are sums over a team's agents.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import common, networks, off_policy, q_learning, teams
from jaxrl.algorithms.parts.batches import mean_loss, per_row
from jaxrl.algorithms.parts.initializing import initializer
from jaxrl.algorithms.parts.observations import with_feature_types
from jaxrl.algorithms.parts.overriding import replaceable
from jaxrl.algorithms.parts.targets import move_target_if_due, td_target
from jaxrl.networks import MLP, Dueling
from jaxrl.networks.feature_types import FeatureTypes
from jaxrl.settings import Settings, setting
from jaxrl.spaces.distributions import best, pick
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "buffer", "init", "loss", "observe", "policy", "prepare", "q_values",
    "sampler", "update",
]  # fmt: skip


class Config(Settings, kw_only=True):
    """DQN's settings."""

    learning_rate: float = common.learning_rate(1e-3)
    decay_updates: int | None = common.decay_updates(None)
    decay_to: float = common.decay_to(0.0)
    max_grad_norm: float | None = common.max_grad_norm(None)
    discount: float = common.discount(0.99)
    epsilon_start: float = common.epsilon_start(1.0)
    epsilon_end: float = common.epsilon_end(0.05)
    epsilon_steps: int = setting(10_000, "ε's length, or its time constant, in env steps.", low=1)
    epsilon_schedule: Literal["linear", "exponential"] = setting(
        "linear", 'How ε falls: "linear" or "exponential".', static=True
    )
    epsilon_hold: int = common.epsilon_hold(1)
    epsilon_coin: Literal["agent", "team"] = setting(
        "agent", 'Who decides when to explore: each "agent", or the "team" as one.', static=True
    )
    target_period: int = setting(100, "How often the target moves, in `target_unit`.", low=1)
    target_unit: Literal["updates", "steps", "episodes"] = setting(
        "updates", '"updates", "steps" (summed over envs) or "episodes".', static=True
    )
    target_rate: float = common.target_rate(1.0, doc="How far it moves: 1 is a hard copy.")
    double: bool = common.double(True)
    loss: Literal["huber", "mse"] | Callable[..., jax.Array] = common.loss("mse")
    optimizer: Callable[..., optax.GradientTransformation] = common.optimizer(optax.adam)
    hidden: tuple[int, ...] = common.hidden((64, 64))
    divide_bytes: bool | None = common.divide_bytes(None)
    compute_dtype: Literal["float32", "bfloat16"] = common.compute_dtype("float32")
    dueling: bool = common.dueling(False)
    network: nn.Module | None = common.network("From observations to a value for each action.")
    scale_observations: bool = common.scale_observations(False)
    batch_size: int = common.batch_size(64)
    buffer_size: int = common.buffer_size(100_000)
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
    agent_weights: Literal["shared", "with_id", "separate"] = common.agent_weights("shared")
    mixer: Literal["vdn"] | None = common.mixer(None)
    overrides: Mapping[str, Callable[..., Any]] | None = common.overrides("loss")

    def validate(self) -> None:
        off_policy.check_replay(self)
        if self.epsilon_coin == "team" and self.epsilon_hold > 1:
            raise ValueError("epsilon_hold must be 1 when epsilon_coin is 'team'")
        q_learning.check_network(self)


class State(q_learning.State):
    __doc__ = q_learning.State.__doc__

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The target network starts as a copy."""
    network_key, key = draws.split(key)
    params = _q(config, spec, None).init(network_key)
    return q_learning.first_state(State, key, spec, config, params)


def q_values(state: State, observation: PyTree) -> jax.Array:
    """Returns Q(s, ·) for raw observations with any leading axes, with dropout off."""
    return jnp.asarray(_q(state.config, state.spec, state.params, state.features)(observation))


@replaceable
def loss(
    params: PyTree, state: State, batch: Transition, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of `params` on a batch, and the metrics that `update` reports.

    `state` supplies the settings and the target network. Dropout is off unless it has a key.
    """
    config, batch = state.config, q_learning.read(state, batch)
    q, target_q = (_q(config, state.spec, x, state.features) for x in (params, state.target_params))
    mixed = teams.Mixed.of(config, state.spec, batch)

    next_values = target_q(batch.next_observation)
    chooser = q(batch.next_observation) if config.double else next_values
    next_value = mixed.next_value(pick(next_values, best(chooser, batch.next_mask)))
    target = td_target(mixed.batch, config.discount, next_value)

    value, active = (
        mixed.value(pick(q(batch.observation, dropout_key), batch.action)),
        mixed.batch.active,
    )
    mean = mean_loss(mixed.batch, off_policy.losses(config.loss, value, target))
    error = per_row(jnp.abs(value - target), active)
    return mean, {"loss": mean, "q_value": teams.mean(value, active), "priority": error}


def update(state: State, batch: Transition) -> tuple[State, Metrics]:
    """Makes one gradient step, and then moves the target network if that is due.

    Metrics: `loss`; `q_value`, the batch's mean Q(s, a); `epsilon`; and `priority`, each row's
    absolute error. All are from before the step.
    """
    state, metrics = q_learning.update(state, loss, batch)
    return state, {**metrics, "epsilon": q_learning.epsilon(state)}


def observe(state: State, transitions: Transition) -> State:
    """Counts env steps for ε, and for a target that moves by env steps or by episodes."""
    ended = jnp.asarray(transitions.terminated, bool)
    if transitions.truncated is not None:
        ended = jnp.logical_or(ended, transitions.truncated)
    state = q_learning.observe(state, transitions)
    if state.config.target_unit == "steps":
        return move_target_if_due(state, ended.size)
    if state.config.target_unit == "episodes":
        return move_target_if_due(state, ended.sum(dtype=jnp.int32))
    return state


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the greedy policy, or with `explore` the ε-greedy one at the current ε."""
    q = _q(state.config, state.spec, state.params, state.features)
    return q_learning.policy(state, q, explore)


buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = with_feature_types


def _q(config: Config, spec: Spec, params: PyTree, types: FeatureTypes | None = None) -> Any:
    default, outputs = Dueling if config.dueling else MLP, q_learning.actions("dqn", spec).n
    q = networks.network(config, "network", params, spec.observation, outputs, default, types)
    return teams.for_agents(config, spec, q)
