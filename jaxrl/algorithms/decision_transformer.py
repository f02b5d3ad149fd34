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
from flax import struct

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_number, check_scalars
from jaxrl.algorithms.parts import configs, networks, optimizers, states, supervised
from jaxrl.algorithms.parts.actions import check_clonable, predicted_action, temperature_of
from jaxrl.algorithms.parts.batches import check_windows
from jaxrl.algorithms.parts.overrides import is_built_in, replaceable
from jaxrl.algorithms.parts.preprocessor import blank
from jaxrl.algorithms.parts.states import initializer
from jaxrl.data import Episodes, Window, WindowSampler
from jaxrl.data.episodes import check_episodes
from jaxrl.networks import from_state_dict, statistics
from jaxrl.networks.decision import DecisionNetwork, Prediction
from jaxrl.networks.dropout import Dropout
from jaxrl.settings import setting
from jaxrl.types import Discrete, Distribution, Metrics, Policy, PyTree, Sampler, Spec, TimeStep

__all__ = [
    "Config", "Prediction", "State", "init", "load_state_dict", "loss", "policy", "predict",
    "prepare", "sampler", "update",
]  # fmt: skip

# About how many entries the tokens of one part of a batch should have, on a CPU.
_PART_ENTRIES = 2**17


class Config(configs.Supervised, kw_only=True):
    """Decision Transformer's settings. The defaults are the paper's, but for `return_scale`."""

    learning_rate: float = configs.learning_rate(1e-4, doc="The rate after the warm-up.")
    warmup_updates: int = configs.warmup_updates(10_000)
    max_grad_norm: float | None = configs.max_grad_norm(0.25)
    dropout: float = configs.dropout(
        0.1, doc="The rate on embeddings, attention weights and both branches of each block."
    )
    return_scale: float | None = setting(
        None, "What returns are divided by; by default the largest magnitude in the data.", above=0
    )
    context: int = setting(20, "The context length, K.", low=1, static=True)
    width: int = setting(128, "The size of a token.", low=1, static=True)
    layers: int = setting(3, "The transformer's blocks.", low=1, static=True)
    heads: int = setting(1, "The attention heads of each.", low=1, static=True)
    max_episode_steps: int = setting(
        1000, "The rows of the timestep table. Later steps share its last.", low=1, static=True
    )
    predict_state: bool = setting(
        False,
        "Whether a head predicts the next observation, and adds its squared error.",
        static=True,
    )
    predict_return: bool = setting(False, "The same for the next return-to-go.", static=True)
    loss: Callable[[Prediction, Prediction], jax.Array] | None = setting(
        None,
        "From the predicted and the target `Prediction` to a loss for each step.",
        static=True,
        check=configs.check_loss,
    )
    batch_size: int = configs.batch_size(64, doc="Windows per update.")
    delayed: bool = setting(
        False, "Whether rewards count only at an episode's end, also when acting.", static=True
    )
    anchor: Literal["start", "end"] = configs.anchor("start")
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides("loss")

    def validate(self) -> None:
        super().validate()
        if self.width % self.heads:
            raise ValueError(
                f"width must be a multiple of heads, got {self.width} and {self.heads}"
            )


class State(states.State):
    """All that the next update needs.

    Attributes:
        return_scale: What returns are divided by.
        best_return: The best in the data, which is the default target.
    """

    config: Config
    optimizer_state: optax.OptState
    return_scale: jax.Array
    best_return: jax.Array


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update, and before `prepare`."""
    check_clonable("decision_transformer", spec)
    encoder_key, network_key, key = draws.split(key, 3)
    scale = 1 if config.return_scale is None else config.return_scale
    state = State._blank(
        key, spec, config, return_scale=jnp.float32(scale), best_return=jnp.float32(0)
    )
    encoder = supervised.init_encoder(encoder_key, state)
    seen, step = supervised.features(state, encoder, blank(spec, 1, 1)), (1, 1)
    taken = jnp.zeros((*step, spec.action._size))
    window = jnp.zeros(step), seen, taken, jnp.zeros(step, jnp.int32), jnp.ones(step, bool)
    params = encoder | _network(state, seen).init(network_key, *window)["params"]
    return optimizers.init(state, params)


def prepare(state: State, data: Episodes) -> State:
    """Takes the statistics of all the data, whatever `top_fraction` is."""
    state = states.prepare(state, data).replace(best_return=jnp.float32(data.returns.max()))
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


@replaceable
def loss(
    params: PyTree, state: State, batch: Window, dropout_key: Any = None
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
    dropout_key = draws.fold_in(state.key, state.updates)
    if is_built_in(state.config, loss) and not statistics.are_in(state.params):
        params, (grads, metrics) = state.params, _gradient_in_parts(state, batch, dropout_key)
    else:  # A user's loss need not be a sum over windows, and with BatchNorm none is.
        arguments = state.params, state, batch, dropout_key
        grads, (_, metrics), params = optimizers.gradient(loss, *arguments)
    state, of_step = supervised.step(state, params, grads)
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
    temperature = temperature_of(explore, temperature)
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


def _network(state: State, seen: jax.Array) -> DecisionNetwork:
    config, space = state.config, state.spec.action
    observed = jax.eval_shape(lambda: supervised.entries(state, blank(state.spec)))
    return DecisionNetwork(
        width=config.width,
        layers=config.layers,
        heads=config.heads,
        timesteps=config.max_episode_steps,
        features=seen.shape[-1],
        actions=space._size,
        discrete=isinstance(space, Discrete),
        predicted_state=observed.size if config.predict_state else 0,
        predict_return=config.predict_return,
        dtype=networks.compute_dtype(config),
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
    seen = supervised.features(state, params, batch.observation, key)
    taken = space._as_vector(batch.action)
    window = batch.return_to_go / state.return_scale, seen, taken, batch.timestep, batch.valid
    outputs: Any = _network(state, seen).apply({"params": params}, *window, noise)
    return outputs.replace(action=predicted_action(space, outputs.action, batch.mask))


def _share(
    params: PyTree, state: State, batch: Window, seeds: jax.Array | None, steps: jax.Array
) -> tuple[jax.Array, Metrics]:
    """What some windows add to the loss and the metrics of a batch with `steps` unpadded steps."""
    config, predicted = state.config, _predict(params, state, batch, seeds)
    target = Prediction(state.spec.action._as_vector(batch.action))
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


def _gradient_in_parts(state: State, batch: Window, dropout_key: jax.Array) -> PyTree:
    """That of `loss`, with its metrics. A CPU takes the batch in parts that fit its cache."""
    batch = _checked(state, batch)
    (rows, context), steps = batch.valid.shape, batch.valid.sum()

    def gradient(part: tuple[Window, jax.Array]) -> tuple[PyTree, Metrics]:
        return jax.grad(_share, has_aux=True)(state.params, state, *part, steps)

    wanted = -(-rows * 3 * context * state.config.width // _PART_ENTRIES)
    parts = max(n for n in range(1, wanted + 1) if rows % n == 0)
    return supervised.summed_in_parts(gradient, (batch, draws.bits(dropout_key, (rows,))), parts)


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
        return self._with_action(network, memory, action), action, distribution.log_prob(action)

    def _memory_after(
        self, memory: _Memory, key: jax.Array, timestep: TimeStep, action: jax.Array
    ) -> _Memory:
        return self._with_action(*self._look(memory, timestep)[:2], action)

    def _with_action(self, network: Any, memory: _Memory, action: jax.Array) -> _Memory:
        encoded = self.state.spec.action._as_vector(action)
        tokens = jnp.concatenate([memory.tokens, network.tokens(memory.steps, actions=encoded)])
        return memory.replace(tokens=tokens[3:], steps=memory.steps + 1)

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
        space, temperature = state.spec.action, self.temperature
        distribution = space._distribution(outputs, timestep.mask, None, temperature, squash=True)
        return network, memory.replace(tokens=tokens, earned=earned), distribution
