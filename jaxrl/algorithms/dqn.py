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

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import (
    batches,
    configs,
    networks,
    off_policy,
    optimizers,
    q_learning,
    states,
)
from jaxrl.algorithms.parts.actions import check_discrete
from jaxrl.algorithms.parts.batches import Mixer, mean_loss, per_row, td_target
from jaxrl.algorithms.parts.networks import Model
from jaxrl.algorithms.parts.optimizers import descend
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import in_any_units, initializer
from jaxrl.networks import MLP, Dueling
from jaxrl.settings import setting
from jaxrl.spaces import combinations
from jaxrl.spaces.distributions import pick
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "buffer", "init", "loss", "observe", "policy", "prepare", "q_values",
    "sampler", "update",
]  # fmt: skip


class Config(q_learning.Config, kw_only=True):
    """DQN's settings."""

    epsilon_schedule: Literal["linear", "exponential"] = setting(
        "linear",
        'How ε falls: "linear", or "exponential" with `epsilon_steps` as its time constant.',
        static=True,
    )
    epsilon_coin: Literal["agent", "team"] = setting(
        "agent", 'Who decides when to explore: each "agent", or the "team" as one.', static=True
    )
    target_period: int = setting(100, "The target network's update period.", low=1)
    target_unit: Literal["updates", "steps", "episodes"] = setting(
        "updates",
        'What that period counts: "updates", "steps" (summed over envs) or "episodes".',
        static=True,
    )
    loss: Literal["huber", "mse"] | Callable[..., jax.Array] = configs.loss("mse")
    agent_weights: Literal["shared", "with_id", "separate"] = configs.agent_weights("shared")
    mixer: Literal["vdn"] | None = configs.mixer(None)
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides("loss")

    def validate(self) -> None:
        super().validate()
        if self.epsilon_coin == "team" and self.epsilon_hold > 1:
            raise ValueError("epsilon_hold must be 1 when epsilon_coin is 'team'")


class State(q_learning.State):
    """All that the next update needs."""

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The target network starts as a copy."""
    check_discrete("dqn", spec)
    network_key, key = draws.split(key)
    state = q_learning.blank(State, key, spec, config)
    params = _q(state, None).init(network_key)
    return optimizers.init(state, params).replace(target_params=params)


def q_values(state: State, observation: PyTree) -> jax.Array:
    """Returns Q(s, ·) for raw observations with any leading axes, with dropout off."""
    return state.preprocessor.values(_q(state, state.params)(observation))


@replaceable
def loss(
    params: PyTree, state: State, batch: Transition, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of `params` on a batch, and the metrics that `update` reports.

    `state` supplies the settings and the target network. Dropout is off unless it has a key.
    """
    config, mixer = state.config, Mixer(state, q_learning.read(state, batch))
    batch, q, target_q = mixer.batch, _q(state, params), _q(state, state.target_params)

    next_values = target_q(batch.next_observation)
    chooser = q(batch.next_observation) if config.double else next_values
    next_value = pick(next_values, q_learning.greedy(state, chooser, batch.next_mask))
    target = td_target(state, batch, mixer.next_value(next_value))

    value = mixer.value(pick(q(batch.observation, key=dropout_key), q_learning.taken(state, batch)))
    mean = mean_loss(batch, q_learning.td_losses(config.loss, value, target))
    error = per_row(batch, jnp.abs(value - target))
    return mean, {"loss": mean, "q_value": batches.mean(batch, value), "priority": error}


@in_any_units
def update(state: State, batch: Transition) -> tuple[State, Metrics]:
    """Makes one gradient step, and then moves the target network if that is due.

    Metrics: `loss`; `q_value`, the batch's mean Q(s, a); `epsilon`; and `priority`, each row's
    absolute error. All are from before the step.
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


def _q(state: State, params: PyTree) -> Model:
    config, outputs = state.config, combinations.count(state.spec.action)
    default = Dueling if config.dueling else MLP
    return networks.model(state, "network", config.network, params, outputs, default)
