"""Decision Transformer (Chen et al., 2021).

A causal transformer reads the last K steps as tokens (R₁, s₁, a₁, R₂, …), where Rₜ is the return
still to come, and predicts aₜ at sₜ:

    loss = mean over unpadded steps of ℓ(â(R₁, s₁, a₁, …, Rₜ, sₜ), aₜ)

ℓ is the squared error, or the cross-entropy for discrete actions. To act, it starts from a target
return, and lowers that by each reward.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_choice, check_number, check_scalars, check_size
from jaxrl.algorithms.parts import supervised
from jaxrl.algorithms.parts.batches import check_windows
from jaxrl.algorithms.parts.normalizing import Normalizer
from jaxrl.data import Episodes, Window, WindowSampler
from jaxrl.data.episodes import check_episodes
from jaxrl.networks import from_state_dict
from jaxrl.networks.decision import DecisionNetwork, Prediction
from jaxrl.networks.dropout import Dropout
from jaxrl.settings import Settings, as_arrays, static
from jaxrl.types import Discrete, Distribution, Metrics, Policy, PyTree, Sampler, Spec, TimeStep

__all__ = [
    "Config",
    "Prediction",
    "State",
    "init",
    "load_state_dict",
    "loss",
    "policy",
    "predict",
    "prepare",
    "sampler",
    "update",
]

# About how many entries the tokens of one part of a batch should have, on a CPU.
_PART_ENTRIES = 2**17


class Config(Settings, kw_only=True):
    """Decision Transformer's settings. The defaults are the paper's, but for `return_scale`.

    Attributes:
        learning_rate: The optimiser's rate, after the warm-up.
        warmup_updates: The updates over which the rate rises linearly.
        decay_updates: If set, the rate also falls linearly over this many updates.
        decay_to: The share of the rate that is left after that.
        weight_decay: Decoupled, as in AdamW, on every parameter.
        max_grad_norm: If set, gradients are clipped to this global norm.
        dropout: The rate on embeddings, attention weights and both branches of each block.
        return_scale: What returns are divided by; by default the largest in the data.
        context: K, the most steps that the model sees.
        width: The size of a token.
        layers: The transformer's blocks.
        heads: The attention heads of each.
        max_episode_steps: The rows of the timestep table. Later steps share its last.
        predict_state: Whether a head also learns to predict the next observation.
        predict_return: Whether a head also learns to predict the next return-to-go.
        loss: A function from the predicted and the target `Prediction` to a loss for each step.
        optimizer: A function from a learning rate to an optax optimiser.
        encoder: A Flax module from a batch of observations to a vector each. By default images
            go through the Nature CNN, and all else is flattened.
        batch_size: Windows per update.
        top_fraction: Learn from the best episodes only, up to this share of the steps.
        delayed: Whether rewards count only at an episode's end, in training and when acting.
        anchor: Whether a uniformly drawn step starts its window, or ends it.
        replacement: If false, training goes through all steps in a new order each epoch.
    """

    learning_rate: float = 1e-4
    warmup_updates: int = 10_000
    decay_updates: int | None = None
    decay_to: float = 0.0
    weight_decay: float = 1e-4
    max_grad_norm: float | None = 0.25
    dropout: float = 0.1
    return_scale: float | None = None
    context: int = static(default=20)
    width: int = static(default=128)
    layers: int = static(default=3)
    heads: int = static(default=1)
    max_episode_steps: int = static(default=1000)
    predict_state: bool = static(default=False)
    predict_return: bool = static(default=False)
    loss: Callable[[Prediction, Prediction], jax.Array] | None = static(default=None)
    optimizer: Callable[..., optax.GradientTransformation] = static(default=optax.adam)
    encoder: nn.Module | None = static(default=None)
    batch_size: int = static(default=64)
    top_fraction: float = static(default=1.0)
    delayed: bool = static(default=False)
    anchor: Literal["start", "end"] = static(default="start")
    replacement: bool = static(default=True)

    def validate(self) -> None:
        supervised.check_settings(self)
        if self.return_scale is not None:
            check_number("return_scale", self.return_scale, above=0)
        for name in ("width", "layers", "heads", "max_episode_steps"):
            check_size(name, getattr(self, name))
        if self.width % self.heads:
            raise ValueError(
                f"width must be a multiple of heads, got {self.width} and {self.heads}"
            )
        for name in ("predict_state", "predict_return", "delayed"):
            check_choice(name, getattr(self, name), (True, False))
        if not (self.loss is None or callable(self.loss)):
            raise TypeError(f"loss must be a function of two Predictions, got {self.loss!r}")


class State(struct.PyTreeNode):
    """All that the next update needs.

    Attributes:
        normalizer: The observations' `mean` and `std`. It changes nothing until `prepare`.
        return_scale: What returns are divided by.
        best_return: The best in the data, which is the default target.
        updates: Updates made. It stops at 2³¹ − 1.
        key: The source of dropout.
    """

    config: Config
    params: PyTree
    optimizer_state: optax.OptState
    normalizer: Normalizer
    return_scale: jax.Array
    best_return: jax.Array
    updates: jax.Array
    key: jax.Array
    spec: Spec = struct.field(pytree_node=False)


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update, and before `prepare`."""
    if not isinstance(config, Config):
        raise TypeError(f"config must be a decision_transformer.Config, got {config!r}")
    supervised.check_spaces("decision_transformer", spec)
    check_scalars("config", config)
    return _init(key, spec, as_arrays(config))


@jax.jit
def _init(key: jax.Array, spec: Spec, config: Config) -> State:
    encoder_key, network_key, key = jax.random.split(key, 3)
    scale = 1 if config.return_scale is None else config.return_scale
    state = State(
        config=jax.tree.map(jnp.copy, config),
        params=supervised.init_encoder(encoder_key, spec, config),
        optimizer_state=None,
        normalizer=Normalizer.neutral(spec),
        return_scale=jnp.array(scale, jnp.float32),
        best_return=jnp.float32(0),
        updates=jnp.int32(0),
        key=key,
        spec=spec,
    )
    states, step = supervised.features(state, state.params, supervised.blank(spec, 1, 1)), (1, 1)
    actions = jnp.zeros((*step, supervised.action_size(spec.action)))
    window = jnp.zeros(step), states, actions, jnp.zeros(step, jnp.int32), jnp.ones(step, bool)
    params = state.params | _network(state, states).init(network_key, *window)["params"]
    optimizer_state = as_arrays(config.optimizer(config.learning_rate).init(params))
    return state.replace(params=params, optimizer_state=optimizer_state)


def prepare(state: State, data: Episodes) -> State:
    """Takes the statistics of all the data, whatever `top_fraction` is."""
    normalizer = Normalizer.fit(state.spec, data)
    state = state.replace(normalizer=normalizer, best_return=jnp.float32(data.returns.max()))
    if state.config.return_scale is not None:
        return state
    return state.replace(return_scale=jnp.float32(np.abs(data.returns).max() or 1))


def sampler(config: Config, data: Episodes) -> Sampler:
    """Returns the windows that it learns from."""
    check_episodes("data", data)
    if data.reward is None:
        raise ValueError("decision_transformer learns from rewards, and the data has none")
    data = data.top(config.top_fraction)
    return WindowSampler(
        data.delayed() if config.delayed else data,
        config.batch_size,
        config.context,
        anchor=config.anchor,
        next_observations=config.predict_state,
        replacement=config.replacement,
    )


def predict(state: State, batch: Window) -> Prediction:
    """Returns the predictions for each step of raw windows, with dropout off."""
    return _predict(state.params, state, _checked(state, batch), None)


def loss(
    params: PyTree, state: State, batch: Window, dropout_key: jax.Array | None = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of `params` on a batch, and its metrics. Dropout is off without a key."""
    batch = _checked(state, batch)
    seeds = None if dropout_key is None else draws.bits(dropout_key, batch.valid.shape[:1])
    return _share(params, state, batch, seeds, batch.valid.sum())


def update(state: State, batch: Window) -> tuple[State, Metrics]:
    """Makes one gradient step.

    Metrics: `loss`; `action_error`, the mean squared error or the share of wrong actions;
    `state_error` and `return_error` for those heads; `grad_norm`, before clipping; and
    `learning_rate`. All are from before the step.
    """
    batch = _checked(state, batch)
    (rows, context), steps = batch.valid.shape, batch.valid.sum()
    seeds = draws.bits(jax.random.fold_in(state.key, state.updates), (rows,))

    def gradient(part: tuple[Window, jax.Array]) -> tuple[PyTree, Metrics]:
        return jax.grad(_share, has_aux=True)(state.params, state, *part, steps)

    wanted = -(-rows * 3 * context * state.config.width // _PART_ENTRIES)
    parts = max(n for n in range(1, wanted + 1) if rows % n == 0)
    grads, metrics = supervised.summed_in_parts(gradient, (batch, seeds), parts)
    state, of_step = supervised.step(state, grads)
    return state, metrics | of_step


def policy(
    state: State, *, explore: bool = False, target_return: Any = None, temperature: Any = 1.0
) -> Policy:
    """Returns a policy that keeps its own window and return-to-go.

    Args:
        state: A trained state.
        explore: Whether discrete actions are sampled. Continuous ones never are.
        target_return: The return to aim for; by default the best in the data. It may be traced.
        temperature: What the logits are divided by, when sampling.
    """
    target = state.best_return if target_return is None else target_return
    if target_return is not None:
        check_number("target_return", target)
        check_scalars("target_return", target)
    temperature = supervised.temperature_of(explore, temperature)
    acting = state.replace(optimizer_state=None)
    return _Conditioned(acting, jnp.asarray(target, jnp.float32), temperature)


def load_state_dict(state: State, state_dict: Mapping[str, Any]) -> State:
    """Takes the weights of the authors' PyTorch model, less its masks and its unused parts."""
    heads = [name for name in ("predict_state", "predict_return") if name not in state.params]
    used = {
        name: value
        for name, value in state_dict.items()
        if not name.startswith(("transformer.wte.", *heads))
        and not name.endswith((".attn.bias", ".attn.masked_bias"))
    }
    return state.replace(params=from_state_dict(used, state.params))


def _network(state: State, states: jax.Array) -> DecisionNetwork:
    config, space = state.config, state.spec.action
    observed = jax.eval_shape(lambda: supervised.entries(state, supervised.blank(state.spec)))
    return DecisionNetwork(
        width=config.width,
        layers=config.layers,
        heads=config.heads,
        timesteps=config.max_episode_steps,
        features=states.shape[-1],
        actions=supervised.action_size(space),
        discrete=isinstance(space, Discrete),
        predicted_state=observed.size if config.predict_state else 0,
        predict_return=config.predict_return,
    )


def _checked(state: State, batch: Window) -> Window:
    needs = ["return_to_go", "timestep"]
    needs += ["next_observation", "has_next"] if state.config.predict_state else []
    needs += ["reward"] if state.config.predict_return else []
    return supervised.cleaned(state.spec.action, check_windows(state.spec, batch, needs=needs))


def _predict(params: PyTree, state: State, batch: Window, seeds: jax.Array | None) -> Prediction:
    space, noise, key = state.spec.action, None, None
    if seeds is not None:
        noise, key = Dropout(seeds, state.config.dropout), jax.random.key(seeds[0])
    states = supervised.features(state, params, batch.observation, key)
    actions = supervised.encode_action(space, batch.action)
    window = batch.return_to_go / state.return_scale, states, actions, batch.timestep, batch.valid
    outputs: Any = _network(state, states).apply({"params": params}, *window, noise)
    return outputs.replace(action=supervised.predicted_action(space, outputs.action, batch.mask))


def _share(
    params: PyTree, state: State, batch: Window, seeds: jax.Array | None, steps: jax.Array
) -> tuple[jax.Array, Metrics]:
    """What some windows add to the loss and the metrics of a batch with `steps` unpadded steps."""
    config, predicted = state.config, _predict(params, state, batch, seeds)
    target = Prediction(supervised.encode_action(state.spec.action, batch.action))
    losses, error = supervised.action_losses(state.spec.action, predicted.action, target.action)
    values = {"action_error": error}
    if config.predict_state:
        following = supervised.entries(state, batch.next_observation)
        excused = jax.lax.stop_gradient(predicted.observation)
        following = jnp.where(batch.has_next[..., None], following, excused)
        target = target.replace(observation=following)
        values["state_error"] = jnp.square(predicted.observation - target.observation).mean(axis=-1)
        losses += values["state_error"]
    if config.predict_return:
        left = (batch.return_to_go - batch.reward)[..., None] / state.return_scale
        target = target.replace(return_to_go=left)
        values["return_error"] = jnp.square(predicted.return_to_go - left)[..., 0]
        losses += values["return_error"]

    values["loss"] = losses if config.loss is None else config.loss(predicted, target)
    if jnp.shape(values["loss"]) != losses.shape:
        raise ValueError(
            "loss must give one value per window and step, with axes (batch, context), but gives "
            f"shape {jnp.shape(values['loss'])}"
        )
    means = {
        k: jnp.where(batch.valid, v, 0).sum() / jnp.maximum(steps, 1) for k, v in values.items()
    }
    return means["loss"], means


class _Memory(struct.PyTreeNode):
    """The last K − 1 steps, already embedded, so that an image meets the encoder only once."""

    tokens: jax.Array
    steps: jax.Array
    earned: jax.Array


class _Conditioned(Policy):
    state: State
    target_return: jax.Array
    temperature: jax.Array | None

    @property
    def spec(self) -> Spec:
        return self.state.spec

    @property
    def _needs_rewards(self) -> bool:
        return not self.state.config.delayed

    def initial_memory(self) -> _Memory:
        config = self.state.config
        tokens = jnp.zeros((3 * (config.context - 1), config.width), jnp.float32)
        return _Memory(tokens, jnp.int32(0), jnp.float32(0))

    def distribution(self, memory: _Memory, timestep: TimeStep) -> Distribution:
        return self._look(memory, timestep)[2]

    def act(
        self, memory: _Memory, key: jax.Array, timestep: TimeStep
    ) -> tuple[_Memory, jax.Array, jax.Array]:
        network, memory, distribution = self._look(memory, timestep)
        action = distribution.sample(key)
        encoded = supervised.encode_action(self.state.spec.action, action)
        tokens = jnp.concatenate([memory.tokens, network.tokens(memory.steps, actions=encoded)])
        memory = memory.replace(tokens=tokens[3:], steps=memory.steps + 1)
        return memory, action, distribution.log_prob(action)

    def _look(self, memory: _Memory, timestep: TimeStep) -> tuple[Any, _Memory, Distribution]:
        """Returns the network, a memory with this step's return and state, and what to do."""
        state, earned = self.state, memory.earned
        if not state.config.delayed:
            earned += jnp.where(memory.steps > 0, timestep.reward, 0)
        features = supervised.features(state, state.params, timestep.observation)
        network = _network(state, features).bind({"params": state.params})
        left = (self.target_return - earned) / state.return_scale
        tokens = jnp.concatenate([memory.tokens, network.tokens(memory.steps, left, features)])
        valid = state.config.context - 1 - np.arange(len(tokens)) // 3 <= memory.steps
        outputs = network.last_action(tokens, valid)
        distribution = supervised.distribution(
            state.spec.action, outputs, timestep.mask, self.temperature
        )
        return network, memory.replace(tokens=tokens, earned=earned), distribution
