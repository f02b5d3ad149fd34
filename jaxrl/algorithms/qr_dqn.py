"""Quantile-regression DQN (Dabney et al., 2018).

The network gives N quantiles θᵢ(s, a) of the return, at the levels τᵢ = (i + ½) / N. Q is their
mean.

    a*   = argmax_a Q̄(s′, a)                   (double: argmax_a Q(s′, a))
    uᵢⱼ  = r + γ · (1 − terminated) · θ̄ⱼ(s′, a*) − θᵢ(s, a)
    loss = Σᵢ meanⱼ |τᵢ − 1[uᵢⱼ < 0]| · Huber_κ(uᵢⱼ)
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import optax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import common, off_policy, q_learning, quantiles
from jaxrl.algorithms.parts.batches import mean_loss, per_row
from jaxrl.algorithms.parts.initializing import initializer
from jaxrl.algorithms.parts.observations import with_feature_types
from jaxrl.algorithms.parts.overriding import replaceable
from jaxrl.algorithms.parts.targets import td_target
from jaxrl.networks.feature_types import FeatureTypes
from jaxrl.settings import Settings, setting
from jaxrl.spaces.distributions import best
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "buffer", "init", "loss", "observe", "policy", "prepare", "q_values",
    "return_quantiles", "sampler", "update",
]  # fmt: skip


class Config(Settings, kw_only=True):
    """QR-DQN's settings."""

    learning_rate: float = common.learning_rate(1e-3)
    decay_updates: int | None = common.decay_updates(None)
    decay_to: float = common.decay_to(0.0)
    max_grad_norm: float | None = common.max_grad_norm(None)
    discount: float = common.discount(0.99)
    num_quantiles: int = setting(25, "N.", low=1, static=True)
    huber_threshold: float = setting(
        1.0, "κ. For true quantiles, make it small beside the spread of the returns.", above=0
    )
    epsilon_start: float = common.epsilon_start(1.0)
    epsilon_end: float = common.epsilon_end(0.05)
    epsilon_steps: int = common.epsilon_steps(10_000)
    epsilon_hold: int = common.epsilon_hold(1)
    target_period: int = common.target_period(100)
    target_rate: float = common.target_rate(1.0, doc="How far it moves: 1 is a hard copy.")
    double: bool = common.double(True)
    optimizer: Callable[..., optax.GradientTransformation] = common.optimizer(optax.adam)
    hidden: tuple[int, ...] = common.hidden((64, 64))
    divide_bytes: bool | None = common.divide_bytes(None)
    compute_dtype: Literal["float32", "bfloat16"] = common.compute_dtype("float32")
    dueling: bool = common.dueling(False)
    network: nn.Module | None = common.network(
        "From observations to the first action's N quantiles, then the second's, and so on."
    )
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
    overrides: Mapping[str, Callable[..., Any]] | None = common.overrides("loss")

    def validate(self) -> None:
        off_policy.check_replay(self)
        q_learning.check_network(self)


class State(q_learning.State):
    __doc__ = q_learning.State.__doc__

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The target network starts as a copy."""
    network_key, key = draws.split(key)
    params = _q(config, spec, None).network.init(network_key)
    return q_learning.first_state(State, key, spec, config, params)


def return_quantiles(state: State, observation: PyTree) -> jax.Array:
    """Returns θ(s, ·), whose last two axes are the actions and the levels."""
    return _q(state.config, state.spec, state.params, state.features).outputs(observation)


def q_values(state: State, observation: PyTree) -> jax.Array:
    """Returns Q(s, ·) for raw observations with any leading axes."""
    return return_quantiles(state, observation).mean(axis=-1)


@replaceable
def loss(
    params: PyTree, state: State, batch: Transition, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of `params` on a batch, and its metrics. Dropout is off without a key."""
    config, batch = state.config, q_learning.read(state, batch)
    q, q_bar = (_q(config, state.spec, x, state.features) for x in (params, state.target_params))

    later = q_bar.outputs(batch.next_observation)
    chooser = q(batch.next_observation) if config.double else q_bar.of(later)
    later = q_learning.of_action(later, best(chooser, batch.next_mask))
    targets = td_target(batch, config.discount, later)

    predicted = q_learning.of_action(q.outputs(batch.observation, dropout_key), batch.action)
    losses = quantiles.losses(predicted, targets, config.huber_threshold).sum(axis=-1)
    mean = mean_loss(batch, losses)
    return mean, {"loss": mean, "q_value": predicted.mean(), "priority": per_row(losses)}


def update(state: State, batch: Transition) -> tuple[State, Metrics]:
    """Makes one gradient step, and then moves the target network if that is due.

    Metrics: `loss`; `q_value`, the batch's mean Q(s, a); `epsilon`; `priority`, each row's loss.
    """
    state, metrics = q_learning.update(state, loss, batch)
    return state, {**metrics, "epsilon": q_learning.epsilon(state)}


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the greedy policy, or with `explore` the ε-greedy one at the current ε."""
    q = _q(state.config, state.spec, state.params, state.features)
    return q_learning.policy(state, q, explore)


observe = q_learning.observe
buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = with_feature_types


def _q(
    config: Config, spec: Spec, params: PyTree, types: FeatureTypes | None = None
) -> q_learning.Means:
    return q_learning.means("qr_dqn", config, spec, params, types, config.num_quantiles)
