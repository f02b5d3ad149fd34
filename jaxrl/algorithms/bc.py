"""Behaviour cloning, as in Chen et al. (2021): an MLP from the last K observations to the action.

    loss = mean ℓ(π(sₜ₋ₖ₊₁, …, sₜ), aₜ)

ℓ is the squared error, or the cross-entropy for discrete actions, summed over an action's parts.
With `top_fraction` it is %BC.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import actions, common, networks, optimizing, supervised
from jaxrl.algorithms.parts.actions import action_size, check_clonable, temperature_of
from jaxrl.algorithms.parts.batches import check_windows
from jaxrl.algorithms.parts.initializing import initializer
from jaxrl.algorithms.parts.observations import Normalizer, blank
from jaxrl.algorithms.parts.overriding import replaceable
from jaxrl.data import Episodes, Window, WindowSampler
from jaxrl.data.episodes import check_episodes
from jaxrl.networks.dropout import Dropout, drop
from jaxrl.networks.mlp import torch_init
from jaxrl.settings import Settings, setting
from jaxrl.types import Distribution, Metrics, Policy, PyTree, Sampler, Spec, TimeStep

__all__ = ["Config", "State", "init", "loss", "policy", "prepare", "sampler", "update"]


class Config(Settings, kw_only=True):
    """Behaviour cloning's settings."""

    learning_rate: float = common.learning_rate(1e-3, doc="The rate after the warm-up.")
    warmup_updates: int = common.warmup_updates(0)
    decay_updates: int | None = common.decay_updates(
        None, doc="If set, the rate also falls linearly over this many updates from the start."
    )
    decay_to: float = common.decay_to(0.0)
    weight_decay: float = common.weight_decay(1e-4)
    max_grad_norm: float | None = common.max_grad_norm(None)
    dropout: float = common.dropout(0.1, doc="The rate after each hidden layer.")
    context: int = setting(
        1, "K. Before an episode's start, observations are raw zeros.", low=1, static=True
    )
    hidden: tuple[int, ...] = common.hidden((256, 256))
    divide_bytes: bool | None = common.divide_bytes(None)
    compute_dtype: Literal["float32", "bfloat16"] = common.compute_dtype("float32")
    optimizer: Callable[..., optax.GradientTransformation] = common.optimizer(optax.adam)
    encoder: nn.Module | None = common.encoder()
    batch_size: int = common.batch_size(256, doc="Windows per update.")
    top_fraction: float = common.top_fraction(1.0)
    anchor: Literal["start", "end"] = common.anchor("end")
    replacement: bool = common.replacement(True)
    overrides: Mapping[str, Callable[..., Any]] | None = common.overrides("loss")


class State(struct.PyTreeNode):
    """All that the next update needs.

    Attributes:
        normalizer: The observations' `mean` and `std`. It changes nothing until `prepare`.
        updates: Updates made. It stops at 2³¹ − 1.
        key: The source of dropout.
    """

    config: Config
    params: PyTree
    optimizer_state: optax.OptState
    normalizer: Normalizer
    updates: jax.Array
    key: jax.Array
    spec: Spec = struct.field(pytree_node=False)


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update, and before `prepare`."""
    check_clonable("bc", spec, takes_parts=True)
    encoder_key, network_key, key = jax.random.split(key, 3)
    state = State(
        config=config,
        params=supervised.init_encoder(encoder_key, spec, config),
        optimizer_state=None,
        normalizer=Normalizer.neutral(spec, config.divide_bytes),
        updates=jnp.int32(0),
        key=key,
        spec=spec,
    )
    features = supervised.features(state, state.params, blank(spec, 1, config.context))
    params = state.params | _network(state).init(network_key, features, None)["params"]
    optimizer_state = optimizing.first_state(config, params)
    return state.replace(params=params, optimizer_state=optimizer_state)


def prepare(state: State, data: Episodes) -> State:
    """Takes the statistics of all the data, whatever `top_fraction` is."""
    return state.replace(normalizer=Normalizer.fit(state.spec, data, state.config.divide_bytes))


def sampler(config: Config, data: Episodes) -> Sampler:
    """Returns the windows that it learns from."""
    check_episodes("data", data)
    return WindowSampler(
        data.top(config.top_fraction),
        config.batch_size,
        config.context,
        anchor=config.anchor,
        replacement=config.replacement,
    )


@replaceable
def loss(
    params: PyTree, state: State, batch: Window, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of `params` on a batch, and its metrics. Dropout is off without a key."""
    config, space = state.config, state.spec.action
    batch = supervised.cleaned(space, check_windows(state.spec, batch))
    rows, context = batch.valid.shape
    if context != config.context:
        raise ValueError(f"batch has windows of {context} steps, but context is {config.context}")
    noise = encoder_key = None
    if dropout_key is not None:
        noise = Dropout(draws.bits(dropout_key, (rows,)), config.dropout)
        encoder_key = jax.random.key(noise.seeds[0])

    features = supervised.features(state, params, batch.observation, encoder_key)
    outputs: Any = _network(state).apply({"params": params}, features, noise)
    mask = None if batch.mask is None else batch.mask[:, -1]
    losses, errors = space._cloning(outputs, mask, batch.action[:, -1])
    return losses.mean(), {"loss": losses.mean(), "action_error": errors.mean()}


def update(state: State, batch: Window) -> tuple[State, Metrics]:
    """Makes one gradient step.

    Metrics: `loss`; `action_error`, the mean squared error or the share of wrong actions;
    `grad_norm`, before any clipping; and `learning_rate`. All are from before the step.
    """
    dropout_key = jax.random.fold_in(state.key, state.updates)
    grads, metrics = jax.grad(loss, has_aux=True)(state.params, state, batch, dropout_key)
    state, of_step = supervised.step(state, grads)
    return state, metrics | of_step


def policy(state: State, *, explore: bool = False, temperature: Any = 1.0) -> Policy:
    """Returns the policy. With `explore`, it samples discrete actions at that temperature."""
    acting = state.replace(optimizer_state=None)
    return _Cloned(acting, temperature_of(explore, temperature))


class _Network(nn.Module):
    """Layers are named after their places in the authors' `torch.nn.Sequential`."""

    hidden: tuple[int, ...]
    outputs: int
    dtype: Any

    @nn.compact
    def __call__(self, features: jax.Array, noise: Dropout | None) -> jax.Array:
        x = features.reshape(len(features), -1)
        for i, width in enumerate((*self.hidden, self.outputs)):
            if i > 0:
                x = drop(noise, i, nn.relu(x))
            dtype = self.dtype if i < len(self.hidden) else None
            x = nn.Dense(width, name=f"model.{3 * i}", dtype=dtype, **torch_init(x.shape[1]))(x)
        return x


def _network(state: State) -> _Network:
    config, outputs = state.config, action_size(state.spec.action)
    return _Network(config.hidden, outputs, networks.compute_dtype(config))


class _Cloned(Policy):
    """Its memory is the features of the last K − 1 observations, padded as in training."""

    state: State
    temperature: jax.Array | None

    @property
    def spec(self) -> Spec:
        return self.state.spec

    def initial_memory(self) -> PyTree:
        state = self.state
        if state.config.context == 1:
            return ()
        padding = supervised.features(state, state.params, blank(state.spec, 1))
        return jnp.repeat(padding, state.config.context - 1, axis=0)

    def distribution(self, memory: PyTree, timestep: TimeStep) -> Distribution:
        return self._look(memory, timestep)[1]

    def act(
        self, memory: PyTree, key: jax.Array, timestep: TimeStep
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        memory, distribution = self._look(memory, timestep)
        action = distribution.sample(key)
        return memory, action, distribution.log_prob(action)

    def _look(self, memory: PyTree, timestep: TimeStep) -> tuple[PyTree, Distribution]:
        state = self.state
        window = supervised.features(state, state.params, timestep.observation)[None]
        if state.config.context > 1:
            window = jnp.concatenate([memory, window])
            memory = window[1:]
        outputs: Any = _network(state).apply({"params": state.params}, window[None], None)
        space = state.spec.action
        return memory, actions.distribution(space, outputs[0], timestep.mask, self.temperature)
