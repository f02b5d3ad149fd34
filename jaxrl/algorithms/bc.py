"""Behaviour cloning, as in Chen et al. (2021): an MLP from the last K observations to the action.

    loss = mean ℓ(π(sₜ₋ₖ₊₁, …, sₜ), aₜ)

ℓ is the squared error, or the cross-entropy for discrete actions. With `top_fraction` it is %BC.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_scalars
from jaxrl.algorithms.parts import supervised
from jaxrl.algorithms.parts.batches import check_windows
from jaxrl.algorithms.parts.normalizing import Normalizer
from jaxrl.data import Episodes, Window, WindowSampler
from jaxrl.data.episodes import check_episodes
from jaxrl.networks.dropout import Dropout, drop
from jaxrl.networks.mlp import check_hidden, torch_init
from jaxrl.settings import Settings, as_arrays, static
from jaxrl.types import Distribution, Metrics, Policy, PyTree, Sampler, Spec, TimeStep

__all__ = ["Config", "State", "init", "loss", "policy", "prepare", "sampler", "update"]


class Config(Settings, kw_only=True):
    """Behaviour cloning's settings.

    Attributes:
        learning_rate: The optimiser's rate, after the warm-up.
        warmup_updates: The updates over which the rate rises linearly.
        decay_updates: If set, the rate also falls linearly over this many updates.
        decay_to: The share of the rate that is left after that.
        weight_decay: Decoupled, as in AdamW, on every parameter.
        max_grad_norm: If set, gradients are clipped to this global norm.
        dropout: The rate after each hidden layer.
        context: K, the observations that the policy sees.
        hidden: The widths of the hidden layers.
        optimizer: A function from a learning rate to an optax optimiser.
        encoder: A Flax module from a batch of observations to a vector each. By default images
            go through the Nature CNN, and all else is flattened.
        batch_size: Windows per update.
        top_fraction: Learn from the best episodes only, up to this share of the steps.
        anchor: Whether a uniformly drawn step starts its window, or ends it.
        replacement: If false, training goes through all steps in a new order each epoch.
    """

    learning_rate: float = 1e-3
    warmup_updates: int = 0
    decay_updates: int | None = None
    decay_to: float = 0.0
    weight_decay: float = 1e-4
    max_grad_norm: float | None = None
    dropout: float = 0.1
    context: int = static(default=1)
    hidden: tuple[int, ...] = static(default=(256, 256))
    optimizer: Callable[..., optax.GradientTransformation] = static(default=optax.adam)
    encoder: nn.Module | None = static(default=None)
    batch_size: int = static(default=256)
    top_fraction: float = static(default=1.0)
    anchor: Literal["start", "end"] = static(default="end")
    replacement: bool = static(default=True)

    def validate(self) -> None:
        supervised.check_settings(self)
        check_hidden(self.hidden)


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


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update, and before `prepare`."""
    if not isinstance(config, Config):
        raise TypeError(f"config must be a bc.Config, got {config!r}")
    supervised.check_spaces("bc", spec)
    check_scalars("config", config)
    return _init(key, spec, as_arrays(config))


@jax.jit
def _init(key: jax.Array, spec: Spec, config: Config) -> State:
    encoder_key, network_key, key = jax.random.split(key, 3)
    state = State(
        config=jax.tree.map(jnp.copy, config),
        params=supervised.init_encoder(encoder_key, spec, config),
        optimizer_state=None,
        normalizer=Normalizer.neutral(spec),
        updates=jnp.int32(0),
        key=key,
        spec=spec,
    )
    features = supervised.features(state, state.params, supervised.blank(spec, 1, config.context))
    params = state.params | _network(state).init(network_key, features, None)["params"]
    optimizer_state = as_arrays(config.optimizer(config.learning_rate).init(params))
    return state.replace(params=params, optimizer_state=optimizer_state)


def prepare(state: State, data: Episodes) -> State:
    """Takes the statistics of all the data, whatever `top_fraction` is."""
    return state.replace(normalizer=Normalizer.fit(state.spec, data))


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


def loss(
    params: PyTree, state: State, batch: Window, dropout_key: jax.Array | None = None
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
    predicted = supervised.predicted_action(
        space, outputs, None if batch.mask is None else batch.mask[:, -1]
    )
    target = supervised.encode_action(space, batch.action[:, -1])
    losses, errors = supervised.action_losses(space, predicted, target)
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
    return _Cloned(acting, supervised.temperature_of(explore, temperature))


class _Network(nn.Module):
    """Layers are named after their places in the authors' `torch.nn.Sequential`."""

    hidden: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, features: jax.Array, noise: Dropout | None) -> jax.Array:
        x = features.reshape(len(features), -1)
        for i, width in enumerate((*self.hidden, self.outputs)):
            if i > 0:
                x = drop(noise, i, nn.relu(x))
            x = nn.Dense(width, name=f"model.{3 * i}", **torch_init(x.shape[1]))(x)
        return x


def _network(state: State) -> _Network:
    return _Network(state.config.hidden, supervised.action_size(state.spec.action))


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
        padding = supervised.features(state, state.params, supervised.blank(state.spec, 1))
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
        return memory, supervised.distribution(space, outputs[0], timestep.mask, self.temperature)
