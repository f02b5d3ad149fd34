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
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import (
    common,
    memory,
    networks,
    on_policy,
    optimizing,
    q_learning,
    teams,
)
from jaxrl.algorithms.parts.initializing import initializer
from jaxrl.algorithms.parts.observations import Normalizer, input_spaces, normalized
from jaxrl.algorithms.parts.overriding import replaceable
from jaxrl.algorithms.parts.schedules import count
from jaxrl.algorithms.parts.targets import returns_of
from jaxrl.networks import CNN, Encoder
from jaxrl.networks.cnn import Chain, has_image
from jaxrl.networks.normalized import LayerNormMLP
from jaxrl.settings import Settings, setting
from jaxrl.spaces.distributions import best, pick
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "Minibatch", "Rows", "State", "buffer", "init", "loss", "policy", "q_values",
    "targets", "update",
]  # fmt: skip


class Config(Settings, kw_only=True):
    """PQN's settings."""

    learning_rate: float = common.learning_rate(1e-3)
    decay_updates: int | None = common.decay_updates(
        None, doc="If set, the rate falls linearly over this many updates, each of one rollout."
    )
    decay_to: float = common.decay_to(0.0)
    max_grad_norm: float | None = common.max_grad_norm(10.0)
    discount: float = common.discount(0.99)
    return_lambda: float = setting(0.8, "λ.", low=0, high=1)
    reward_scale: float = setting(1.0, "What rewards are divided by. Q is in that unit.", above=0)
    epsilon_start: float = common.epsilon_start(1.0)
    epsilon_end: float = common.epsilon_end(0.05)
    epsilon_steps: int = common.epsilon_steps(50_000)
    epsilon_hold: int = common.epsilon_hold(1)
    rollout_steps: int = common.rollout_steps(32)
    epochs: int = common.epochs(4)
    minibatches: int = common.minibatches(4)
    normalize_observations: bool = common.normalize_observations(
        True, doc="Whether observations are standardised by all batches so far."
    )
    optimizer: Callable[..., optax.GradientTransformation] = common.optimizer(optax.radam)
    hidden: tuple[int, ...] = common.hidden(
        (64, 64), doc="The widths of the default network's layers, each linear → layer norm → ReLU."
    )
    divide_bytes: bool | None = common.divide_bytes(None)
    compute_dtype: Literal["float32", "bfloat16"] = common.compute_dtype("float32")
    convolutions: tuple[tuple[int, int, int], ...] | None = common.convolutions(None)
    encoder_width: int = setting(512, "The features of each image or grid.", low=1, static=True)
    network: nn.Module | None = common.network(
        "From normalised observations to a value for each action. Give it layer normalisation."
    )
    memory: Literal["gru", "lstm"] | nn.RNNCellBase | None = common.memory(None)
    memory_size: int = common.memory_size(64)
    sequence_steps: int | None = common.sequence_steps(None)
    agent_weights: Literal["shared", "with_id", "separate"] = common.agent_weights("shared")
    mixer: Literal["vdn"] | None = common.mixer(None)
    overrides: Mapping[str, Callable[..., Any]] | None = common.overrides("targets", "loss")

    def validate(self) -> None:
        on_policy.check_sequences(self)


class State(struct.PyTreeNode):
    """All that the next update needs.

    Attributes:
        params: The network's weights; or with a memory, those of `memory` and `network`.
        normalizer: The observations' statistics, over all batches so far.
        updates: Updates made. Like `env_steps`, it stops at 2³¹ − 1.
        env_steps: The rows of all batches so far: the clock of ε.
        key: The source of the next update's minibatches and dropout.
    """

    config: Config
    params: PyTree
    optimizer_state: optax.OptState
    normalizer: Normalizer
    updates: jax.Array
    env_steps: jax.Array
    key: jax.Array
    spec: Spec = struct.field(pytree_node=False)


class Rows(NamedTuple):
    """What the loss reads of some steps: normalised observations, actions as indices, and G."""

    inputs: PyTree
    action: jax.Array
    target: jax.Array


class Minibatch(Transition, kw_only=True):
    """What the loss gets in place of `Rows` with a memory, or if agents have their own rewards.

    It is a Transition whose actions are indices. With a memory its leading axes are (sequence,
    step), and `memory` is each sequence's first.

    Attributes:
        inputs: The normalised observations.
        target: G.
    """

    inputs: PyTree
    target: jax.Array


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update."""
    network_key, key = draws.split(key)
    if config.memory is None:
        params = _network(config, spec, None).init(network_key)
    else:
        network_key, memory_key = draws.split(network_key)
        params = {
            "memory": _memory(config, spec, {}).init(memory_key),
            "network": _network(config, spec, {}).init(network_key),
        }
    return State(
        config=config,
        params=params,
        optimizer_state=optimizing.first_state(config, params),
        normalizer=Normalizer.neutral(spec, config.divide_bytes),
        updates=jnp.int32(0),
        env_steps=jnp.int32(0),
        key=key,
        spec=spec,
    )


def q_values(state: State, observation: PyTree) -> jax.Array:
    """Returns Q(s, ·) for raw observations with any leading axes, in units of `reward_scale`."""
    if state.config.memory is not None:
        raise ValueError("with memory, Q depends on the episode so far, and not on one observation")
    return _values(state)(observation)


@replaceable
def targets(state: State, batch: Transition) -> jax.Array:
    """Returns G for each row of a batch."""
    config, spec, batch = state.config, state.spec, q_learning.read(state, batch)
    later = normalized(state, batch.next_observation)
    if config.memory is not None:
        own, inputs = _memory(config, spec, state.params), normalized(state, batch.observation)
        memory.check_recorded(own, batch)
        later = memory.now_and_next(own, batch, inputs, later)[1]
    values, mixed = _network(config, spec, state.params)(later), teams.Mixed.of(config, spec, batch)
    return returns_of(
        mixed.batch.replace(reward=mixed.batch.reward / config.reward_scale),
        mixed.next_value(pick(values, best(values, batch.next_mask))),
        config.discount,
        config.return_lambda,
        config.rollout_steps,
    )


@replaceable
def loss(
    params: PyTree, state: State, rows: Rows | Minibatch, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of `params` on a minibatch, and its metrics. Dropout needs a key."""
    config, spec, inputs, active = (
        state.config,
        state.spec,
        rows.inputs,
        getattr(rows, "active", None),
    )
    if config.memory is not None:
        inputs, dropout_key = memory.replayed(_memory(config, spec, params), rows, dropout_key)
    value = pick(_network(config, spec, params)(inputs, dropout_key), rows.action)
    if config.mixer == "vdn":
        value, active = value.sum(axis=-1, where=active), None
    mean = teams.mean(optax.l2_loss(value, rows.target), active)
    return mean, {"loss": mean, "q_value": teams.mean(value, active)}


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
    batch = on_policy.checked("pqn", state, batch, ())
    target, has_memory = targets(state, batch), state.config.memory is not None
    share = 1 / (state.updates + 1.0)
    # The statistics move only now, since Q was learned with the old ones. With a memory they move
    # last of all, so that replaying a sequence gives what the policy computed.
    if not has_memory:
        state = _with_statistics(state, batch, share)
    read, inputs = q_learning.read(state, batch), normalized(state, batch.observation)
    rows: Rows | Minibatch = Rows(inputs, read.action, target)
    if has_memory or state.spec.agent_rewards:
        rows = Minibatch(**on_policy.fields(read) | {"extras": None}, inputs=inputs, target=target)
    state, metrics = on_policy.learn(state, loss, rows, orders)
    if has_memory:
        state = _with_statistics(state, batch, share)
    state = state.replace(env_steps=count(state.env_steps, len(target)))
    return state, metrics | {"epsilon": q_learning.epsilon(state)}


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the greedy policy, or with `explore` the ε-greedy one at the current ε."""
    config, spec, params = state.config, state.spec, state.params
    if config.memory is None:
        return q_learning.policy(state, _values(state), explore)
    head = q_learning.policy(state, _network(config, spec, params), explore)
    return memory.Remembering(_memory(config, spec, params), head, state.normalizer, spec)


buffer = on_policy.buffer


class _Values(struct.PyTreeNode):
    network: Callable[[PyTree], jax.Array]
    normalizer: Normalizer
    spec: Spec = struct.field(pytree_node=False)

    def __call__(self, observation: PyTree) -> jax.Array:
        return self.network(normalized(self, observation))


def _values(state: State) -> _Values:
    return _Values(_network(state.config, state.spec, state.params), state.normalizer, state.spec)


def _with_statistics(state: State, batch: Transition, share: jax.Array) -> State:
    if not state.config.normalize_observations:
        return state
    return state.replace(normalizer=state.normalizer.toward(state.spec, batch, share))


def _encoder(config: Config, spec: Spec) -> Encoder | None:
    if not (config.convolutions or has_image(spec.observation)):
        return None
    layers, dtype = config.convolutions or CNN.layers, networks.compute_dtype(config)
    return Encoder(CNN(layers, config.encoder_width, dtype, layer_norm=True))


def _memory(config: Config, spec: Spec, params: PyTree) -> memory.Memory:
    return memory.of(config, spec, params.get("memory"), _encoder(config, spec))


def _network(config: Config, spec: Spec, params: PyTree) -> Any:
    """From normalised observations, or from a memory's output, to each action's value."""
    outputs, spaces = q_learning.actions("pqn", spec).n, input_spaces(spec)
    module: nn.Module = LayerNormMLP(config.hidden, outputs, dtype=networks.compute_dtype(config))
    if config.memory is not None:
        params, spaces = params.get("network"), memory.outputs(config)
    elif encoder := _encoder(config, spec):
        module = Chain((encoder, module))
    module = config.network or module
    function = networks.function(config, "network", module, params, spaces, outputs)
    return teams.for_agents(config, spec, function, with_id=config.memory is None)
