"""Proximal policy optimisation (Schulman et al., 2017), with GAE (Schulman et al., 2016).

A batch is the latest `rollout_steps` steps of every env. An update finds its advantages,

    δₜ = rₜ + γ · (1 − terminatedₜ) · V(s′ₜ) − V(sₜ)
    Aₜ = δₜ + γ · λ · (1 − endedₜ) · Aₜ₊₁

so that a time limit stops the sum but still bootstraps. Then it goes through the rows `epochs`
times, in shuffled minibatches, with ρ = π(a|s) / π_old(a|s) and Â standardised in each:

    loss = −min(ρ · Â, clip(ρ, 1 ± ε) · Â) + c₁ · (V(s) − V_old(s) − A)² − c₂ · entropy
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers.checks import check_choice, check_number, check_scalars, check_size
from jaxrl.algorithms.parts import actors, schedules
from jaxrl.algorithms.parts.batches import check_shape, check_transitions, td_target
from jaxrl.algorithms.parts.normalizing import Normalizer, input_spaces, inputs
from jaxrl.algorithms.parts.supervised import action_size, predicted_action
from jaxrl.data import RecentBuffer
from jaxrl.data.sampling.orders import shuffles
from jaxrl.networks.distributions import check_bounded, pick
from jaxrl.networks.function import Function
from jaxrl.networks.mlp import OrthogonalMLP, check_networks
from jaxrl.settings import Settings, as_arrays, static
from jaxrl.spaces import check_spec
from jaxrl.types import Box, Buffer, Metrics, Policy, PyTree, Spec, Transition

__all__ = ["Config", "Rows", "State", "advantages", "buffer", "init", "loss", "policy", "update"]

_ADAM = functools.partial(optax.adam, eps=1e-5)


class Config(Settings, kw_only=True):
    """PPO's settings.

    Attributes:
        learning_rate: The optimiser's rate, before any decay.
        decay_updates: If set, the rate falls linearly over this many updates, each of one batch.
        decay_to: The share of the rate that is left after that.
        max_grad_norm: If set, gradients are clipped to this global norm.
        discount: γ.
        gae_lambda: λ.
        clip_range: ε.
        value_weight: c₁.
        entropy_weight: c₂.
        initial_std: The first spread of continuous actions, where their bounds are ±1.
        rollout_steps: The steps of each env in a batch.
        epochs: The passes over a batch.
        minibatches: The gradient steps of a pass.
        normalize_advantages: Whether advantages are standardised in each minibatch.
        normalize_observations: Whether observations are standardised by all batches so far.
        normalize_rewards: Whether rewards are divided by the size of their discounted sums so far.
        optimizer: A function from a learning rate to an optax optimiser.
        hidden: The widths of each default network's hidden layers.
        actor: A Flax module from observations to logits, or to mean actions where bounds are ±1.
        value: A Flax module from observations to one value.
    """

    learning_rate: float = 3e-4
    decay_updates: int | None = None
    decay_to: float = 0.0
    max_grad_norm: float | None = 0.5
    discount: float = 0.99
    gae_lambda: float = 0.95
    clip_range: float = 0.2
    value_weight: float = 0.5
    entropy_weight: float = 0.0
    initial_std: float = 1.0
    rollout_steps: int = static(default=256)
    epochs: int = static(default=10)
    minibatches: int = static(default=4)
    normalize_advantages: bool = static(default=True)
    normalize_observations: bool = static(default=True)
    normalize_rewards: bool = static(default=True)
    optimizer: Callable[..., optax.GradientTransformation] = static(default=_ADAM)
    hidden: tuple[int, ...] = static(default=(64, 64))
    actor: nn.Module | None = static(default=None)
    value: nn.Module | None = static(default=None)

    def validate(self) -> None:
        check_networks(self, ("actor", "value"))
        schedules.check_decay(self)
        for name in ("learning_rate", "value_weight", "entropy_weight"):
            check_number(name, getattr(self, name), 0)
        for name in ("discount", "gae_lambda"):
            check_number(name, getattr(self, name), 0, 1)
        for name in ("clip_range", "initial_std"):
            check_number(name, getattr(self, name), above=0)
        if self.max_grad_norm is not None:
            check_number("max_grad_norm", self.max_grad_norm, above=0)
        for name in ("rollout_steps", "epochs", "minibatches"):
            check_size(name, getattr(self, name))
        for name in ("normalize_advantages", "normalize_observations", "normalize_rewards"):
            check_choice(name, getattr(self, name), (True, False))


class State(struct.PyTreeNode):
    """All that the next update needs.

    Attributes:
        params: The `actor`, the `value` network, and for continuous actions `log_std`.
        normalizer: The observations' statistics, over all batches so far.
        reward_square: The mean square of the discounted sums of rewards, over all batches so far.
        updates: Updates made. It stops at 2³¹ − 1.
        key: The source of the next update's minibatches and dropout.
    """

    config: Config
    params: dict[str, PyTree]
    optimizer_state: optax.OptState
    normalizer: Normalizer
    reward_square: jax.Array
    updates: jax.Array
    key: jax.Array
    spec: Spec = struct.field(pytree_node=False)

    @property
    def reward_scale(self) -> jax.Array:
        """What rewards are divided by. Values are in that unit."""
        return jnp.sqrt(jnp.where(self.reward_square > 0, self.reward_square, 1))


class Rows(NamedTuple):
    """What the loss reads of some steps. `inputs` are normalised, and `target` is V_old + A."""

    inputs: PyTree
    mask: Any
    action: jax.Array
    log_prob: jax.Array
    advantage: jax.Array
    target: jax.Array


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update."""
    if not isinstance(config, Config):
        raise TypeError(f"config must be a ppo.Config, got {config!r}")
    check_spec(spec)
    if isinstance(spec.action, Box):
        if spec.action.dtype.kind != "f":
            raise ValueError(f"ppo needs Discrete or float actions, but they are {spec.action}")
        check_bounded("ppo's actions", spec.action)
    check_scalars("config", config)
    return _init(key, spec, as_arrays(config))


@jax.jit
def _init(key: jax.Array, spec: Spec, config: Config) -> State:
    key, actor_key, value_key = jax.random.split(key, 3)
    params = {
        "actor": _actor(config, spec, None).init(actor_key),
        "value": _value(config, spec, None).init(value_key),
    }
    if isinstance(spec.action, Box):
        params["log_std"] = jnp.full(action_size(spec.action), jnp.log(config.initial_std))
    return State(
        config=jax.tree.map(jnp.copy, config),
        params=params,
        optimizer_state=as_arrays(config.optimizer(config.learning_rate).init(params)),
        normalizer=Normalizer.neutral(spec),
        reward_square=jnp.float32(0),
        updates=jnp.int32(0),
        key=key,
        spec=spec,
    )


def advantages(state: State, batch: Transition) -> tuple[jax.Array, jax.Array]:
    """Returns A and V(s) for each row of a batch, in units of `state.reward_scale`."""
    config, network = state.config, _value(state.config, state.spec, state.params["value"])
    value = network(inputs(state, batch.observation))[..., 0]
    next_value = network(inputs(state, batch.next_observation))[..., 0]
    scaled = batch.replace(reward=batch.reward / state.reward_scale)
    errors = td_target(scaled, config.discount, next_value) - value
    decay = config.gae_lambda * _carried(config, batch)
    return _sums(config, errors, decay, reverse=True), value


def loss(
    params: PyTree, state: State, rows: Rows, dropout_key: jax.Array | None = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of `params` on a minibatch, and its metrics. Dropout needs a key."""
    config, spec, space = state.config, state.spec, state.spec.action
    keys = (None, None) if dropout_key is None else jax.random.split(dropout_key)
    outputs = _actor(config, spec, params["actor"])(rows.inputs, keys[0])
    if isinstance(space, Box):
        log_prob = actors.normal(space, outputs, params["log_std"]).log_prob(rows.action)
        entropy = jnp.sum(params["log_std"] + math.log(2 * math.pi * math.e) / 2)
    else:
        log_probs = jax.nn.log_softmax(predicted_action(space, outputs, rows.mask))
        log_prob = pick(log_probs, rows.action - space.start)
        entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, axis=-1).mean()

    advantage, log_ratio = rows.advantage, log_prob - rows.log_prob
    if config.normalize_advantages and advantage.size > 1:
        advantage = (advantage - advantage.mean()) / (advantage.std(ddof=1) + 1e-8)
    ratio = jnp.exp(log_ratio)
    clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range)
    actor_loss = -jnp.minimum(ratio * advantage, clipped * advantage).mean()
    value = _value(config, spec, params["value"])(rows.inputs, keys[1])[..., 0]
    value_loss = optax.squared_error(value, rows.target).mean()
    total = actor_loss + config.value_weight * value_loss - config.entropy_weight * entropy
    return total, {
        "loss": total,
        "actor_loss": actor_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": jnp.mean(ratio - 1 - log_ratio),
        "clipped_share": jnp.mean(ratio != clipped, dtype=jnp.float32),
    }


def update(
    state: State, batch: Transition, *, orders: jax.Array | None = None
) -> tuple[State, Metrics]:
    """Learns from one batch, in `epochs` × `minibatches` gradient steps.

    Args:
        state: The state to go on from.
        batch: `rollout_steps` steps of every env, the oldest first, with the acting `log_prob`.
        orders: A permutation of the rows for each epoch, in place of the state's own.

    Metrics: the means over those steps of `loss`, `actor_loss`, `value_loss`, `entropy`,
    `approx_kl` and `clipped_share`; and the values' `explained_variance` before them.
    """
    config, batch = state.config, _checked(state, batch)
    count, share = len(batch.reward), 1 / (state.updates + 1.0)
    key, order_key, dropout_key = jax.random.split(state.key, 3)
    if orders is None:
        orders = shuffles(order_key, config.epochs, count)
    check_shape("orders", orders, (config.epochs, count))

    if config.normalize_rewards:
        square = (1 - share) * state.reward_square + share * _reward_square(config, batch)
        state = state.replace(reward_square=square)
    advantage, value = advantages(state, batch)
    if config.normalize_observations:  # Only now, since V was learned with the old statistics.
        state = state.replace(normalizer=state.normalizer.toward(state.spec, batch, share))
    seen, target = inputs(state, batch.observation), advantage + value
    rows = Rows(seen, batch.mask, batch.action, batch.log_prob, advantage, target)
    optimizer = config.optimizer(schedules.decayed(config.learning_rate, config, state.updates))

    def step(learned: Any, draws: tuple[jax.Array, jax.Array]) -> tuple[Any, Metrics]:
        (params, moments), (index, key) = learned, draws
        minibatch = jax.tree.map(lambda x: jnp.take(x, index, axis=0, mode="clip"), rows)
        grads, metrics = jax.grad(loss, has_aux=True)(params, state, minibatch, key)
        if config.max_grad_norm is not None:
            shrink = config.max_grad_norm / (optax.tree.norm(grads) + 1e-6)
            grads = optax.tree.scale(jnp.minimum(shrink, 1), grads)
        changes, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, changes), moments), metrics

    size = count // config.minibatches
    indices = orders[:, : size * config.minibatches].reshape(-1, size)
    draws = indices, jax.random.split(dropout_key, len(indices))
    (params, moments), metrics = jax.lax.scan(step, (state.params, state.optimizer_state), draws)
    updates = schedules.count(state.updates, 1)
    state = state.replace(params=params, optimizer_state=moments, updates=updates, key=key)
    explained = jnp.where(target.var() > 0, 1 - advantage.var() / target.var(), jnp.nan)
    return state, jax.tree.map(jnp.mean, metrics) | {"explained_variance": explained}


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the likeliest action, or with `explore` one that samples."""
    actor = _actor(state.config, state.spec, state.params["actor"])
    log_std = state.params.get("log_std")
    return actors.ActorPolicy(actor, log_std, state.normalizer, state.spec, explore, squash=False)


def buffer(config: Config, spec: Spec) -> Buffer:
    """Returns the buffer that gives a batch every `rollout_steps` steps."""
    return RecentBuffer(config.rollout_steps, overlap=False)


def _checked(state: State, batch: Any) -> Transition:
    config, spec = state.config, state.spec
    needs = ["action", "reward", "truncated", "log_prob"] + ["mask"] * spec.masked
    checked = check_transitions(spec, batch, needs=needs)
    count = len(checked.reward)
    check_shape("batch.log_prob", checked.log_prob, (count, *spec.agent_shape))
    if checked.weight is not None:
        raise ValueError("batch.weight is not for ppo, which learns from whole rollouts")
    if count % config.rollout_steps or count < config.minibatches:
        raise ValueError(
            f"batch has {count} rows, which must be rollout_steps = {config.rollout_steps} of each "
            f"env, and at least minibatches = {config.minibatches}"
        )
    return checked


def _carried(config: Config, batch: Transition) -> jax.Array:
    """The discount from each row to its env's next, which is 0 where an episode ends."""
    discount = config.discount if batch.discount is None else batch.discount
    return jnp.where(jnp.logical_or(batch.terminated, batch.truncated), 0, discount)


def _sums(config: Config, x: jax.Array, decay: jax.Array, *, reverse: bool) -> jax.Array:
    """xₜ + decayₜ · (the sum that comes next), along each env's steps."""
    steps = x.reshape(config.rollout_steps, len(x) // config.rollout_steps, -1)
    pairs = steps, decay.reshape(config.rollout_steps, -1, 1)

    def add(total: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return (pair[0] + pair[1] * total,) * 2

    return jax.lax.scan(add, jnp.zeros_like(steps[0]), pairs, reverse=reverse)[1].reshape(x.shape)


def _reward_square(config: Config, batch: Transition) -> jax.Array:
    """The mean square of the discounted sums of each episode's rewards so far in the batch."""
    before = jnp.roll(_carried(config, batch), len(batch.reward) // config.rollout_steps)
    return jnp.mean(_sums(config, batch.reward.astype(jnp.float32), before, reverse=False) ** 2)


def _actor(config: Config, spec: Spec, params: PyTree) -> Function:
    # Small last weights make the first policy nearly uniform, or nearly centred.
    default = _default(config, action_size(spec.action), last_gain=0.01)
    return actors.network("actor", params, config.actor, default, input_spaces(spec))


def _value(config: Config, spec: Spec, params: PyTree) -> Function:
    default = _default(config, 1, last_gain=1.0)
    return actors.network("value", params, config.value, default, input_spaces(spec))


def _default(config: Config, outputs: int, last_gain: float) -> OrthogonalMLP:
    return OrthogonalMLP(config.hidden, outputs, activation=jnp.tanh, last_gain=last_gain)
