"""Quantile-regression DQN (Dabney et al., 2018).

The network gives N quantiles θᵢ(s, a) of the return, at the levels τᵢ = (i + ½) / N. Q is their
mean.

    a*   = argmax_a Q̄(s′, a)                   (double: argmax_a Q(s′, a))
    uᵢⱼ  = r + γ · (1 − terminated) · θ̄ⱼ(s′, a*) − θᵢ(s, a)
    loss = Σᵢ meanⱼ |τᵢ − 1[uᵢⱼ < 0]| · Huber_κ(uᵢⱼ)
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import configs, off_policy, optimizers, q_learning, quantiles, states
from jaxrl.algorithms.parts.actions import check_discrete
from jaxrl.algorithms.parts.batches import mean_loss, per_row, td_target
from jaxrl.algorithms.parts.optimizers import descend
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import in_any_units, initializer
from jaxrl.settings import setting
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "buffer", "init", "loss", "observe", "policy", "prepare", "q_values",
    "return_quantiles", "sampler", "update",
]  # fmt: skip


class Config(q_learning.Config, kw_only=True):
    """QR-DQN's settings."""

    num_quantiles: int = setting(25, "The number of quantiles, N.", low=1, static=True)
    huber_threshold: float = setting(
        1.0,
        "The Huber threshold, κ. For true quantiles, make it small beside the returns' spread.",
        above=0,
    )
    network: nn.Module | None = configs.network(
        "From observations to the first action's N quantiles, then the second's, and so on."
    )
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides("loss")


class State(q_learning.State):
    """All that the next update needs."""

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The target network starts as a copy."""
    check_discrete("qr_dqn", spec)
    network_key, key = draws.split(key)
    state = q_learning.blank(State, key, spec, config)
    params = _q(state, None).model.init(network_key)
    return optimizers.init(state, params).replace(target_params=params)


def return_quantiles(state: State, observation: PyTree) -> jax.Array:
    """Returns θ(s, ·), whose last two axes are the actions and the levels."""
    return state.preprocessor.values(_q(state, state.params).outputs(observation))


def q_values(state: State, observation: PyTree) -> jax.Array:
    """Returns Q(s, ·) for raw observations with any leading axes."""
    return return_quantiles(state, observation).mean(axis=-1)


@replaceable
def loss(
    params: PyTree, state: State, batch: Transition, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of `params` on a batch, and its metrics. Dropout is off without a key."""
    config, batch = state.config, q_learning.read(state, batch)
    q, q_bar = _q(state, params), _q(state, state.target_params)

    later = q_bar.outputs(batch.next_observation)
    chooser = q(batch.next_observation) if config.double else q_bar.mean(later)
    later = q_learning.of_action(later, q_learning.greedy(state, chooser, batch.next_mask))
    targets = td_target(state, batch, later)

    predicted = q_learning.of_action(
        q.outputs(batch.observation, dropout_key), q_learning.taken(state, batch)
    )
    losses = quantiles.losses(predicted, targets, config.huber_threshold).sum(axis=-1)
    mean = mean_loss(batch, losses)
    return mean, {"loss": mean, "q_value": predicted.mean(), "priority": per_row(batch, losses)}


@in_any_units
def update(state: State, batch: Transition) -> tuple[State, Metrics]:
    """Makes one gradient step, and then moves the target network if that is due.

    Metrics: `loss`; `q_value`, the batch's mean Q(s, a); `epsilon`; `priority`, each row's loss.
    """
    batch, rate = q_learning.read(state, batch), optimizers.learning_rate(state)
    dropout_key = draws.fold_in(state.key, state.updates)
    state, (_, metrics) = descend(state, None, rate, loss, batch, dropout_key, clip_epsilon=0)
    state = q_learning.update_target(state, "updates", 1)
    state = state.replace(updates=optax.safe_increment(state.updates))
    return state, metrics | {"epsilon": q_learning.epsilon(state)}


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the greedy policy, or with `explore` the ε-greedy one at the current ε."""
    return q_learning.policy(state, _q(state, state.params), explore)


observe = q_learning.observe
buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = states.prepare


def _q(state: State, params: PyTree) -> q_learning.Distributional:
    return q_learning.Distributional.of(state, params, state.config.num_quantiles)
