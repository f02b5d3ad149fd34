"""Proximal policy optimisation (Schulman et al., 2017), with GAE (Schulman et al., 2016).

A batch is the latest `rollout_steps` steps of every env. An update finds its advantages,

    δₜ = rₜ + γ · (1 − terminatedₜ) · V(s′ₜ) − V(sₜ)
    Aₜ = δₜ + γ · λ · (1 − endedₜ) · Aₜ₊₁

so that a time limit stops the sum but still bootstraps. Then it goes through the rows `epochs`
times, in shuffled minibatches, with ρ = π(a|s) / π_old(a|s) and Â standardised in each:

    loss = −min(ρ · Â, clip(ρ, 1 ± ε) · Â) + c₁ · (V(s) − V_old(s) − A)² − c₂ · entropy
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl.algorithms.parts import actor_value, actors, common, on_policy, optimizing
from jaxrl.algorithms.parts.batches import check_shape
from jaxrl.algorithms.parts.initializing import initializer
from jaxrl.algorithms.parts.observations import Normalizer, normalized
from jaxrl.algorithms.parts.overriding import replaceable
from jaxrl.algorithms.parts.targets import carried, running_sums, td_target, uncut
from jaxrl.settings import Settings, setting
from jaxrl.types import Box, Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "Minibatch", "Rows", "State", "advantages", "buffer", "init", "loss", "policy",
    "update",
]  # fmt: skip

_ADAM = functools.partial(optax.adam, eps=1e-5)


class Config(Settings, kw_only=True):
    """PPO's settings."""

    learning_rate: float = common.learning_rate(3e-4)
    decay_updates: int | None = common.decay_updates(
        None, doc="If set, the rate falls linearly over this many updates, each of one rollout."
    )
    decay_to: float = common.decay_to(0.0)
    max_grad_norm: float | None = common.max_grad_norm(0.5)
    discount: float = common.discount(0.99)
    gae_lambda: float = setting(0.95, "λ.", low=0, high=1)
    clip_range: float = setting(0.2, "ε.", above=0)
    target_kl: float | None = setting(
        None,
        "If set, an update ends at the first minibatch whose `approx_kl` is over 1.5 times this.",
        above=0,
    )
    value_weight: float = setting(0.5, "c₁.", low=0)
    entropy_weight: float = setting(0.0, "c₂.", low=0)
    initial_std: float = setting(1.0, "The first spread of actions whose bounds are ±1.", above=0)
    rollout_steps: int = common.rollout_steps(256)
    epochs: int = common.epochs(10)
    minibatches: int = common.minibatches(4)
    normalize_advantages: bool = setting(True, "Whether Â is standardised.", static=True)
    normalize_observations: bool = common.normalize_observations(
        True, doc="Whether observations are standardised by all batches so far."
    )
    normalize_rewards: bool = setting(
        True,
        "Whether rewards are divided by the size of their discounted sums so far.",
        static=True,
    )
    clip_observations: float | None = setting(
        None, "If set, standardised observations are kept within ± this.", above=0
    )
    clip_rewards: float | None = setting(
        None, "If set, rewards are kept within ± this, after any division.", above=0
    )
    optimizer: Callable[..., optax.GradientTransformation] = common.optimizer(_ADAM)
    hidden: tuple[int, ...] = common.hidden(
        (64, 64), doc="The widths of each default network's tanh layers, which start orthogonal."
    )
    share_encoder: bool = setting(
        False, "Whether the actor and the value are two heads on one encoder.", static=True
    )
    convolutions: tuple[tuple[int, int, int], ...] | None = common.convolutions(None)
    encoder_width: int = setting(
        512,
        "The features of each grid, with `share_encoder` or `convolutions`.",
        low=1,
        static=True,
    )
    divide_bytes: bool | None = common.divide_bytes(None)
    compute_dtype: Literal["float32", "bfloat16"] = common.compute_dtype("float32")
    actor: nn.Module | None = common.network(
        "From normalised observations to logits, or to mean actions where the bounds are ±1."
    )
    value: nn.Module | None = common.network("From normalised observations to a value.")
    encoder: nn.Module | None = common.network(
        "From normalised observations to a vector. With this, `share_encoder` or `convolutions`, "
        "`actor` and `value` are given the encoder's vector."
    )
    overrides: Mapping[str, Callable[..., Any]] | None = common.overrides("advantages", "loss")


class State(struct.PyTreeNode):
    """All that the next update needs.

    Attributes:
        params: The `actor` and the `value` network, or one that is `shared`; and for
            continuous actions `log_std`.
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


class Minibatch(Transition, kw_only=True):
    """What `update` hands the loss: a Transition of raw steps, with more fields.

    Attributes:
        inputs: The normalised observations.
        next_inputs: The normalised next observations.
        advantage: A, before it is standardised.
        target: V_old + A.
    """

    inputs: PyTree
    next_inputs: PyTree
    advantage: jax.Array
    target: jax.Array


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update."""
    if isinstance(spec.action, Box) and spec.action.dtype.kind != "f":
        raise ValueError(
            f"ppo needs Discrete or float actions, but they are {spec.action}; declare integers as "
            "a jaxrl.MultiDiscrete"
        )
    spec.action._check_bounded("ppo's actions")
    key, actor_key, value_key = jax.random.split(key, 3)
    params = actor_value.init(config, spec, actor_key, value_key)
    if size := spec.action._spread_size:
        params["log_std"] = jnp.full(size, jnp.log(config.initial_std))
    return State(
        config=config,
        params=params,
        optimizer_state=optimizing.first_state(config, params),
        normalizer=Normalizer.neutral(spec, config.divide_bytes),
        reward_square=jnp.float32(0),
        updates=jnp.int32(0),
        key=key,
        spec=spec,
    )


@replaceable
def advantages(state: State, batch: Transition) -> tuple[jax.Array, jax.Array]:
    """Returns A and V(s) for each row of a batch, in units of `state.reward_scale`."""
    config, network = state.config, actor_value.value(state.config, state.spec, state.params)
    value = network(_inputs(state, batch.observation))[..., 0]
    next_value = network(_inputs(state, batch.next_observation))[..., 0]
    reward = batch.reward / state.reward_scale
    if config.clip_rewards is not None:
        reward = jnp.clip(reward, -config.clip_rewards, config.clip_rewards)
    errors = td_target(batch.replace(reward=reward), config.discount, next_value) - value
    decay = config.gae_lambda * carried(batch, config.discount)
    return running_sums(errors, decay, config.rollout_steps, reverse=True), value


@replaceable
def loss(
    params: PyTree, state: State, rows: Rows | Minibatch, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of `params` on a minibatch, and its metrics. Dropout needs a key."""
    config, spec = state.config, state.spec
    outputs, value = actor_value.both(config, spec, params, rows.inputs, dropout_key)
    log_std = params.get("log_std")
    log_prob, entropy = spec.action._likelihood(outputs, rows.mask, log_std, rows.action)

    advantage, log_ratio = rows.advantage, log_prob - rows.log_prob
    if config.normalize_advantages and advantage.size > 1:
        advantage = (advantage - advantage.mean()) / (advantage.std(ddof=1) + 1e-8)
    ratio = jnp.exp(log_ratio)
    clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range)
    actor_loss = -jnp.minimum(ratio * advantage, clipped * advantage).mean()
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
    `approx_kl` and `clipped_share`; and the values' `explained_variance` before them. With
    `target_kl`, `stopped_share` is the share of the steps that were not taken.
    """
    config, batch = state.config, _checked(state, batch)
    share = 1 / (state.updates + 1.0)
    if config.normalize_rewards:
        square = (1 - share) * state.reward_square + share * _reward_square(config, batch)
        state = state.replace(reward_square=square)
    advantage, value = uncut(config, advantages)(state, batch)
    if config.normalize_observations:  # Only now, since V was learned with the old statistics.
        state = state.replace(normalizer=state.normalizer.toward(state.spec, batch, share))
    target = advantage + value
    rows = Minibatch(
        **{field.name: getattr(batch, field.name) for field in dataclasses.fields(Transition)},
        inputs=_inputs(state, batch.observation),
        next_inputs=_inputs(state, batch.next_observation),
        advantage=advantage,
        target=target,
    )
    limit = config.target_kl
    until = None if limit is None else lambda metrics: metrics["approx_kl"] > 1.5 * limit
    state, metrics = on_policy.learn(state, loss, rows, orders, until)
    explained = jnp.where(target.var() > 0, 1 - advantage.var() / target.var(), jnp.nan)
    return state, metrics | {"explained_variance": explained}


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the likeliest action, or with `explore` one that samples."""
    actor = actor_value.actor(state.config, state.spec, state.params)
    log_std, normalizer = state.params.get("log_std"), _normalizer(state)
    return actors.ActorPolicy(actor, log_std, normalizer, state.spec, explore, squash=False)


buffer = on_policy.buffer


def _checked(state: State, batch: Any) -> Transition:
    checked = on_policy.checked("ppo", state, batch, ["log_prob"] + ["mask"] * state.spec.masked)
    count = len(checked.reward)
    check_shape("batch.log_prob", checked.log_prob, (count, *state.spec.agent_shape))
    return checked.replace(extras=checked.extras if _has_rows(checked.extras, count) else None)


def _has_rows(extras: PyTree, count: int) -> bool:
    return all(x.shape[:1] == (count,) for x in jax.tree.leaves(extras))


def _reward_square(config: Config, batch: Transition) -> jax.Array:
    """The mean square of the discounted sums of each episode's rewards so far in the batch."""
    steps = config.rollout_steps
    before = jnp.roll(carried(batch, config.discount), len(batch.reward) // steps)
    sums = running_sums(batch.reward.astype(jnp.float32), before, steps, reverse=False)
    return jnp.mean(sums**2)


def _normalizer(state: State) -> Normalizer:
    return state.normalizer.replace(limit=state.config.clip_observations)


def _inputs(state: State, observation: PyTree) -> PyTree:
    return normalized(state.replace(normalizer=_normalizer(state)), observation)
