"""Parallelised Q-learning (Gallici et al., 2025): no replay, and no target network.

A batch is the latest `rollout_steps` steps of every env. An update finds its λ-returns once,

    Gₜ = rₜ + γ · (1 − terminatedₜ) · ((1 − λ) · max_a Q(s′ₜ, a) + λ · Gₜ₊₁)

where the maximum stands in for Gₜ₊₁ at a time limit and at the batch's end. Then it goes through
the rows `epochs` times, in shuffled minibatches:

    loss = ½ · (Q(s, a) − G)²

Layer normalisation is what keeps that stable. With `memory`, minibatches are whole sequences of
steps. With `mixer="vdn"`, Q is the sum over a team's agents.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from jaxrl._helpers import draws, schedules
from jaxrl.algorithms.parts import (
    batches,
    configs,
    networks,
    on_policy,
    optimizers,
    policies,
    q_learning,
    states,
)
from jaxrl.algorithms.parts.actions import check_discrete
from jaxrl.algorithms.parts.batches import Batch, Mixer
from jaxrl.algorithms.parts.networks import Model
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.returns import returns_of
from jaxrl.algorithms.parts.states import in_any_units, initializer
from jaxrl.networks.cnn import Chain
from jaxrl.networks.interface import Named
from jaxrl.networks.normalized import LayerNormMLP
from jaxrl.settings import setting
from jaxrl.spaces import combinations
from jaxrl.spaces.distributions import pick
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "Minibatch", "State", "buffer", "init", "loss", "policy", "q_values", "targets",
    "update",
]  # fmt: skip


class Config(configs.ModelFree, kw_only=True):
    """PQN's settings."""

    learning_rate: float = configs.learning_rate(1e-3)
    max_grad_norm: float | None = configs.max_grad_norm(10.0)
    return_lambda: float = configs.return_lambda(0.8)
    normalize_rewards: Literal["auto", True, False] = configs.normalize_rewards("auto")
    return_size: float = configs.return_size(3.0)
    reward_divisor: float | None = setting(
        None, "If set, what rewards are divided by. Q is in that unit.", above=0
    )
    epsilon_start: float = configs.epsilon_start(1.0)
    epsilon_end: float = configs.epsilon_end(0.05)
    epsilon_steps: int = configs.epsilon_steps(50_000)
    epsilon_hold: int = configs.epsilon_hold(1)
    rollout_steps: int = configs.rollout_steps(32)
    epochs: int = configs.epochs(4)
    optimizer: Callable[..., optax.GradientTransformation] = configs.optimizer(optax.radam)
    hidden: tuple[int, ...] = configs.hidden(
        (64, 64), doc="The widths of the default network's layers, each linear → layer norm → ReLU."
    )
    network: nn.Module | None = configs.network(
        "From normalised observations to a value for each action. Give it layer normalisation."
    )
    mixer: Literal["vdn"] | None = configs.mixer(None)
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides("targets", "loss")


class State(states.State):
    """All that the next update needs.

    Attributes:
        params: The network's weights; or with a memory, those of `memory` and `network`.
        env_steps: The rows of all batches so far: the clock of ε.
    """

    config: Config
    env_steps: jax.Array


class Minibatch(Batch, kw_only=True):
    """What `update` hands the loss: raw steps, with more fields.

    With a memory its leading axes are (sequence, step), and `memory` is each sequence's first.

    Attributes:
        inputs: The normalised observations.
        target: G.
    """

    inputs: PyTree
    target: jax.Array


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update."""
    check_discrete("pqn", spec)
    network_key, key = draws.split(key)
    state = State._blank(key, spec, config, env_steps=jnp.int32(0))
    return optimizers.init(state, _q(state, None).init(network_key))


def q_values(state: State, observation: PyTree) -> jax.Array:
    """Returns Q(s, ·) for raw observations with any leading axes."""
    if state.config.memory is not None:
        raise ValueError("with memory, Q depends on the episode so far, and not on one observation")
    return state.preprocessor.values(_q(state, state.params)(observation))


@replaceable
def targets(state: State, batch: Transition) -> jax.Array:
    """Returns G for each row of a batch."""
    config, mixer = state.config, Mixer(state, q_learning.read(state, batch))
    batch, values = mixer.batch, on_policy.now_and_next(_q(state, state.params), batch)[1]
    return returns_of(
        batch.replace(reward=state.preprocessor.rewards(config, batch.reward)),
        mixer.next_value(pick(values, q_learning.greedy(state, values, batch.next_mask))),
        config.discount,
        config.return_lambda,
        config.rollout_steps,
    )


@replaceable
def loss(
    params: PyTree, state: State, rows: Minibatch, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of `params` on a minibatch, and its metrics. Dropout needs a key."""
    mixer, values = Mixer(state, rows), on_policy.unrolled(_q(state, params), rows, dropout_key)
    value = mixer.value(pick(values, q_learning.taken(state, rows)))
    mean = batches.mean(mixer.batch, optax.l2_loss(value, rows.target))
    return mean, {"loss": mean, "q_value": batches.mean(mixer.batch, value)}


@in_any_units
def update(
    state: State, batch: Transition, *, orders: jax.Array | None = None
) -> tuple[State, Metrics]:
    """Learns from one batch, in `epochs` × `minibatches` gradient steps.

    Args:
        state: The state to go on from.
        batch: `rollout_steps` steps of every env, the oldest first.
        orders: A permutation of the rows or sequences for each epoch, in place of the state's own.

    Metrics: the means over those steps of `loss` and `q_value`; and the next rollout's `epsilon`.
    """
    batch = on_policy.checked("pqn", state, _q(state, state.params), batch)
    state = state.replace(preprocessor=state.preprocessor._begun(state.config, batch))
    target, has_memory = targets(state, batch), state.config.memory is not None

    # The statistics move only now, since Q was learned with the old ones. With a memory they move
    # last of all, so that replaying a sequence gives what the policy computed.
    state = state if has_memory else states.observe(state, batch)
    rows = Minibatch(**vars(batch), inputs=state.preprocessor(batch.observation), target=target)
    state, metrics = on_policy.learn(state, loss, rows, orders)
    state = states.observe(state, batch) if has_memory else state

    state = state.replace(env_steps=schedules.count(state.env_steps, len(target)))
    return state, metrics | {"epsilon": q_learning.epsilon(state)}


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the greedy policy, or with `explore` the ε-greedy one at the current ε."""
    return policies.with_any_memory(
        _q(state, state.params), state.spec, lambda own: q_learning.policy(state, own, explore)
    )


buffer = on_policy.buffer


def _q(state: State, params: PyTree) -> Model:
    config, outputs = state.config, combinations.count(state.spec.action)
    module: nn.Module = LayerNormMLP(config.hidden, outputs, dtype=networks.compute_dtype(config))
    encoder = networks.encoder(state, layer_norm=True)
    if config.memory is None:
        module = config.network or (module if encoder is None else Chain((encoder, module)))
        network = networks.feed_forward("network", module, state.preprocessor._row(), outputs)
        return Model.of(state, networks.for_agents(state, network), params)
    row = networks.memory_row(config)
    head = networks.feed_forward("network", config.network or module, row, outputs)
    named = Named("network", networks.for_agents(state, head, with_id=False))
    return Model.of(state, networks.with_memory(state, encoder, named), params)
