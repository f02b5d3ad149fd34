"""Behaviour cloning, as in Chen et al. (2021): an MLP from the last K observations to the action.

    loss = mean ℓ(π(sₜ₋ₖ₊₁, …, sₜ), aₜ)

ℓ is the squared error, or the cross-entropy for discrete actions, summed over an action's parts.
With `top_fraction` it is %BC. With `memory`, π reads the whole episode so far through a recurrent
cell, and batches are whole episodes.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import configs, networks, optimizers, policies, states, supervised
from jaxrl.algorithms.parts.actions import check_clonable, temperature_of
from jaxrl.algorithms.parts.batches import check_windows
from jaxrl.algorithms.parts.networks import Model
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.preprocessor import blank
from jaxrl.algorithms.parts.states import initializer
from jaxrl.data import Episodes, Window, WindowSampler
from jaxrl.data.episodes import check_episodes
from jaxrl.data.sampling.samplers import EpisodeSampler
from jaxrl.networks.dropout import Dropout, drop
from jaxrl.networks.interface import Network
from jaxrl.networks.mlp import torch_init
from jaxrl.settings import setting
from jaxrl.types import Distribution, Metrics, Policy, PyTree, Sampler, Spec, TimeStep

__all__ = ["Config", "State", "init", "loss", "policy", "prepare", "sampler", "update"]

_LEAST_EPISODES = 8


class Config(configs.Supervised, kw_only=True):
    """Behaviour cloning's settings."""

    learning_rate: float = configs.learning_rate(1e-3, doc="The rate after the warm-up.")
    warmup_updates: int = configs.warmup_updates(0)
    dropout: float = configs.dropout(0.1, doc="The rate after each hidden layer.")
    context: int = setting(
        1,
        "The observations that it sees, K. Before an episode's start, observations are raw zeros.",
        low=1,
        static=True,
    )
    hidden: tuple[int, ...] = configs.hidden((256, 256))
    batch_size: int = configs.batch_size(
        256,
        doc="Windows per update. With `memory`, as many episodes as hold this many steps, but at "
        "least 8.",
    )
    anchor: Literal["start", "end"] = configs.anchor("end")
    memory: Literal["gru", "lstm"] | nn.RNNCellBase | None = configs.memory(None)
    memory_size: int = configs.memory_size(64)
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides("loss")

    def validate(self) -> None:
        super().validate()
        if self.memory is not None and self.context > 1:
            raise ValueError("context must be 1 with memory, which reads the whole episode so far")


class State(states.State):
    """All that the next update needs."""

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update, and before `prepare`."""
    check_clonable("bc", spec, takes_parts=True)
    encoder_key, network_key, key = draws.split(key, 3)
    state = State._blank(key, spec, config)
    if config.memory is None:
        params = supervised.init_encoder(encoder_key, state)
        features = supervised.features(state, params, blank(spec, 1, config.context))
    else:
        params = _memory(state).init(encoder_key)
        features = jnp.zeros((1, *networks.memory_row(config).shape), jnp.float32)
    params |= _network(state).init(network_key, features, None)["params"]
    return optimizers.init(state, params)


prepare = states.prepare


def sampler(config: Config, data: Episodes) -> Sampler:
    """Returns the windows that it learns from."""
    check_episodes("data", data)
    data = data.top(config.top_fraction)
    if config.memory is not None:
        episodes = max(-(-config.batch_size * len(data) // data.steps), _LEAST_EPISODES)
        return EpisodeSampler(data, episodes, replacement=config.replacement)
    return WindowSampler(
        data,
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
    rows, steps = batch.valid.shape
    if config.memory is None and steps != config.context:
        raise ValueError(f"batch has windows of {steps} steps, but context is {config.context}")
    noise = encoder_key = None
    if dropout_key is not None:
        count = rows if config.memory is None else rows * steps
        noise = Dropout(draws.bits(dropout_key, (count,)), config.dropout)
        encoder_key = jax.random.key(noise.seeds[0])

    if config.memory is None:
        features = supervised.features(state, params, batch.observation, encoder_key)
        cloned, counted = jax.tree.map(lambda x: x[:, -1], (batch.mask, batch.action)), None
    else:  # The padding comes first, and leaves the memory fresh.
        inputs = state.preprocessor(batch.observation)
        features = _memory(state).unroll(params, None, inputs, ~batch.valid, encoder_key)
        features, counted, *cloned = jax.tree.map(
            lambda x: jax.lax.collapse(x, 0, 2), (features, batch.valid, batch.mask, batch.action)
        )
    outputs: Any = _network(state).apply({"params": params}, features, noise)
    mean, error = (x.mean(where=counted) for x in space._cloning(outputs, *cloned))
    return mean, {"loss": mean, "action_error": error}


def update(state: State, batch: Window) -> tuple[State, Metrics]:
    """Makes one gradient step.

    Metrics: `loss`; `action_error`, the mean squared error or the share of wrong actions;
    `grad_norm`, before any clipping; and `learning_rate`. All are from before the step.
    """
    dropout_key = draws.fold_in(state.key, state.updates)
    grads, (_, metrics), params = optimizers.gradient(loss, state.params, state, batch, dropout_key)
    state, of_step = supervised.step(state, params, grads)
    return state, metrics | of_step


def policy(state: State, *, explore: bool = False, temperature: Any = 1.0) -> Policy:
    """Returns the policy. With `explore`, it samples discrete actions at that temperature."""
    cloned = _Cloned(state.replace(optimizer_state=None), temperature_of(explore, temperature))
    if state.config.memory is None:
        return cloned
    return policies.Remembering(Model.of(state, _memory(state), state.params), cloned, state.spec)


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
    config, outputs = state.config, state.spec.action._size
    return _Network(config.hidden, outputs, networks.compute_dtype(config))


def _memory(state: State) -> Network:
    return networks.with_memory(state, supervised.encoder_of(state), None)


class _Cloned(Policy):
    """Its memory is the features of the last K − 1 observations, padded as in training.

    Under a config with `memory`, it is shown the cell's output in place of an observation.
    """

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
        state, seen = self.state, timestep.observation
        if state.config.memory is None:
            seen = supervised.features(state, state.params, seen)
        window = seen[None]
        if state.config.context > 1:
            window = jnp.concatenate([memory, window])
            memory = window[1:]
        outputs: Any = _network(state).apply({"params": state.params}, window[None], None)
        space = state.spec.action
        return memory, space._distribution(
            outputs[0], timestep.mask, None, self.temperature, squash=True
        )
