"""Proximal policy optimisation (Schulman et al., 2017), with GAE (Schulman et al., 2016).

A batch is the latest `rollout_steps` steps of every env. An update finds its advantages,

    δₜ = rₜ + γ · (1 − terminatedₜ) · V(s′ₜ) − V(sₜ)
    Aₜ = δₜ + γ · λ · (1 − endedₜ) · Aₜ₊₁

so that a time limit stops the sum but still bootstraps. Then it goes through the rows `epochs`
times, in shuffled minibatches, with ρ = π(a|s) / π_old(a|s) and Â standardised in each:

    loss = −min(ρ · Â, clip(ρ, 1 ± ε) · Â) + c₁ · (V(s) − V_old(s) − A)² − c₂ · entropy

With `memory`, minibatches are whole sequences of steps. In a team each agent has its own ρ and A:
that is IPPO (de Witt et al., 2020), or with `global_critic` MAPPO (Yu et al., 2022).
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import (
    actor_value,
    actors,
    cloning,
    common,
    memory,
    on_policy,
    optimizing,
    teams,
)
from jaxrl.algorithms.parts.batches import check_shape
from jaxrl.algorithms.parts.initializing import initializer
from jaxrl.algorithms.parts.observations import Normalizer, normalized
from jaxrl.algorithms.parts.overriding import replaceable
from jaxrl.algorithms.parts.targets import carried, running_sums, td_target, uncut
from jaxrl.settings import Settings, setting
from jaxrl.types import Box, Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "Minibatch", "Rows", "State", "advantages", "buffer", "from_clone", "init", "loss",
    "policy", "update",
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
    critic_warmup: int | None = common.critic_warmup(
        None, doc="The updates in which only the value learns. By default 0, or from a clone 3."
    )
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
        (64, 64), doc="The widths of each default network's layers, which start orthogonal."
    )
    activation: Literal["tanh", "relu"] = setting("tanh", "What follows each of them.", static=True)
    squash_means: bool = setting(
        False, "Whether the default actor ends in a tanh, for a Box of actions.", static=True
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
    memory: Literal["gru", "lstm"] | nn.RNNCellBase | None = common.memory(None)
    memory_size: int = common.memory_size(64)
    sequence_steps: int | None = common.sequence_steps(None)
    agent_weights: Literal["shared", "with_id", "separate"] = common.agent_weights("shared")
    global_critic: bool = setting(
        False,
        "Whether the value also sees the env's global state, or else every agent's observation.",
        static=True,
    )
    overrides: Mapping[str, Callable[..., Any]] | None = common.overrides("advantages", "loss")

    def validate(self) -> None:
        on_policy.check_sequences(self)


class State(struct.PyTreeNode):
    """All that the next update needs.

    Attributes:
        params: The `actor` and the `value` network, or one that is `shared`; any `memory`; and
            for continuous actions `log_std`.
        normalizer: The observations' statistics, over all batches so far.
        reward_square: The mean square of the discounted sums of rewards, over all batches so far.
        updates: Updates made. It stops at 2³¹ − 1.
        key: The source of the next update's minibatches and dropout.
        global_normalizer: The global state's statistics, if the value sees one.
    """

    config: Config
    params: dict[str, PyTree]
    optimizer_state: optax.OptState
    normalizer: Normalizer
    reward_square: jax.Array
    updates: jax.Array
    key: jax.Array
    spec: Spec = struct.field(pytree_node=False)
    global_normalizer: Normalizer | None = None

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

    With a memory its leading axes are (sequence, step), and `memory` is each sequence's first.

    Attributes:
        inputs: The normalised observations.
        next_inputs: The normalised next observations.
        advantage: A, before it is standardised.
        target: V_old + A.
        global_inputs: What a global critic sees besides, normalised.
    """

    inputs: PyTree
    next_inputs: PyTree
    advantage: jax.Array
    target: jax.Array
    global_inputs: PyTree = None


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update."""
    if isinstance(spec.action, Box) and spec.action.dtype.kind != "f":
        raise ValueError(
            f"ppo needs Discrete or float actions, but they are {spec.action}; declare integers as "
            "a jaxrl.MultiDiscrete"
        )
    spec.action._check_bounded("ppo's actions")
    if config.squash_means and not isinstance(spec.action, Box):
        raise ValueError(f"squash_means is for a Box of actions, but they are {spec.action}")
    has_state = config.global_critic and spec.global_state is not None
    if config.global_critic and not has_state and spec.num_agents is None:
        raise ValueError("global_critic needs a team, or an env whose spec has a global_state")
    key, actor_key, value_key = draws.split(key, 3)
    params = actor_value.init(config, spec, actor_key, value_key)
    if size := spec.action._spread_size:
        agents = spec.agent_shape if teams.are_separate(config) else ()
        params["log_std"] = jnp.full((*agents, size), jnp.log(config.initial_std))
    of_state = (
        Normalizer.neutral(teams.global_spec(spec), config.divide_bytes) if has_state else None
    )
    return State(
        config=config,
        params=params,
        optimizer_state=optimizing.first_state(config, params),
        normalizer=Normalizer.neutral(spec, config.divide_bytes),
        reward_square=jnp.float32(0),
        updates=jnp.int32(0),
        key=key,
        spec=spec,
        global_normalizer=of_state,
    )


def from_clone(key: jax.Array, cloned: Any, config: Config) -> State:
    """Returns a first state whose greedy policy is that of a state of `bc`.

    Its config has the clone's layers, and an `initial_std` of at most 0.2. Observations are
    standardised by the clone's statistics, which no longer change.
    """
    is_box = isinstance(cloned.spec.action, Box)
    layers = {"activation": "relu", "squash_means": is_box, "agent_weights": "shared"}
    inputs = {"normalize_observations": False, "clip_observations": None}
    spread = {"initial_std": jnp.minimum(config.initial_std, cloning.SPREAD)}
    config = cloning.fitted_config(cloned, config, 3, **layers, **inputs, **spread)
    if cloned.spec.action._spread_size and not is_box:
        raise ValueError(f"bc cannot start ppo's actor for {cloned.spec.action}, which mixes kinds")
    state = init(key, cloned.spec, config)
    params = state.params | {"actor": cloning.layers(cloned)}
    return state.replace(params=params, normalizer=cloned.normalizer)


@replaceable
def advantages(state: State, batch: Transition) -> tuple[jax.Array, jax.Array]:
    """Returns A and V(s) for each row of a batch, in units of `state.reward_scale`."""
    config, (value, next_value) = state.config, _values(state, batch)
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
    inputs, active = rows.inputs, getattr(rows, "active", None)
    if config.memory is not None:
        inputs, dropout_key = memory.replayed(_memory(state, params), rows, dropout_key)
    global_inputs = getattr(rows, "global_inputs", None)
    outputs, value = actor_value.both(config, spec, params, inputs, global_inputs, dropout_key)
    log_std = params.get("log_std")
    log_prob, entropies = spec.action._likelihood(outputs, rows.mask, log_std, rows.action)

    mean = functools.partial(teams.mean, active=active)
    advantage, log_ratio = rows.advantage, log_prob - rows.log_prob
    if active is not None:  # Whatever the others' rows hold, it must not overflow.
        log_ratio = jnp.where(active, log_ratio, 0)
    if config.normalize_advantages and advantage.size > 1:
        spread = jnp.sqrt(teams.variance(advantage, active, ddof=1))
        advantage = (advantage - mean(advantage)) / (spread + 1e-8)
    ratio = jnp.exp(log_ratio)
    clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range)
    actor_loss = -mean(jnp.minimum(ratio * advantage, clipped * advantage))
    value_loss, entropy = mean(optax.squared_error(value, rows.target)), mean(entropies)
    share = cloning.actor_share(state)
    total = share * actor_loss + config.value_weight * value_loss
    total -= share * config.entropy_weight * entropy
    return total, {
        "loss": total,
        "actor_loss": actor_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": mean(ratio - 1 - log_ratio),
        "clipped_share": mean((ratio != clipped).astype(jnp.float32)),
    }


def update(
    state: State, batch: Transition, *, orders: jax.Array | None = None
) -> tuple[State, Metrics]:
    """Learns from one batch, in `epochs` × `minibatches` gradient steps.

    Args:
        state: The state to go on from.
        batch: `rollout_steps` steps of every env, the oldest first, with the acting `log_prob`.
        orders: A permutation of the rows or sequences for each epoch, in place of the state's own.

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
    # The statistics move only now, since V was learned with the old ones. With a memory they move
    # last of all, so that replaying a sequence gives what the policy computed.
    if config.memory is None:
        state = _with_statistics(state, batch, share)
    target, inputs = advantage + value, _inputs(state, batch.observation)
    rows = Minibatch(
        **on_policy.fields(batch),
        inputs=inputs,
        next_inputs=_inputs(state, batch.next_observation),
        advantage=advantage,
        target=target,
        global_inputs=_global_inputs(state, inputs, batch.global_state),
    )
    limit = config.target_kl
    until = None if limit is None else lambda metrics: metrics["approx_kl"] > 1.5 * limit
    state, metrics = on_policy.learn(state, loss, rows, orders, until)
    if config.memory is not None:
        state = _with_statistics(state, batch, share)
    missed, whole = (teams.variance(x, batch.active) for x in (advantage, target))
    return state, metrics | {
        "explained_variance": jnp.where(whole > 0, 1 - missed / whole, jnp.nan)
    }


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the likeliest action, or with `explore` one that samples."""
    config, spec, normalizer = state.config, state.spec, _normalizer(state)
    actor, log_std = actor_value.actor(config, spec, state.params), state.params.get("log_std")
    if config.memory is None:
        return actors.ActorPolicy(actor, log_std, normalizer, spec, explore, squash=False)
    head = actors.ActorPolicy(actor, log_std, None, spec, explore, squash=False)
    return memory.Remembering(_memory(state, state.params), head, normalizer, spec)


buffer = on_policy.buffer


def _checked(state: State, batch: Any) -> Transition:
    needs = ["log_prob"] + ["mask"] * state.spec.masked
    needs += ["global_state", "next_global_state"] * (state.global_normalizer is not None)
    checked = on_policy.checked("ppo", state, batch, needs)
    if state.config.memory is not None:
        memory.check_recorded(_memory(state, state.params), checked)
    count = len(checked.reward)
    check_shape("batch.log_prob", checked.log_prob, (count, *state.spec.agent_shape))
    return checked.replace(extras=checked.extras if _has_rows(checked.extras, count) else None)


def _has_rows(extras: PyTree, count: int) -> bool:
    return all(x.shape[:1] == (count,) for x in jax.tree.leaves(extras))


def _reward_square(config: Config, batch: Transition) -> jax.Array:
    """The mean square of the discounted sums of each episode's rewards so far in the batch."""
    steps = config.rollout_steps
    before = jnp.roll(carried(batch, config.discount), len(batch.reward) // steps, axis=0)
    sums = running_sums(batch.reward.astype(jnp.float32), before, steps, reverse=False)
    return teams.mean(sums**2, batch.active)


def _values(state: State, batch: Transition) -> tuple[jax.Array, jax.Array]:
    """V(s) and V(s′)."""
    inputs = [_inputs(state, x) for x in (batch.observation, batch.next_observation)]
    states = batch.global_state, batch.next_global_state
    besides = [_global_inputs(state, *pair) for pair in zip(inputs, states, strict=True)]
    if state.config.memory is not None:
        inputs = memory.now_and_next(_memory(state, state.params), batch, *inputs)
    value = functools.partial(actor_value.value, state.config, state.spec, state.params)
    return value(inputs[0], besides[0]), value(inputs[1], besides[1])


def _memory(state: State, params: PyTree) -> memory.Memory:
    return actor_value.memory_of(state.config, state.spec, params)


def _with_statistics(state: State, batch: Transition, share: jax.Array) -> State:
    if not state.config.normalize_observations:
        return state
    if (of_state := state.global_normalizer) is not None:
        as_seen = batch.replace(observation=batch.global_state, active=None)
        of_state = of_state.toward(teams.global_spec(state.spec), as_seen, share)
    normalizer = state.normalizer.toward(state.spec, batch, share)
    return state.replace(normalizer=normalizer, global_normalizer=of_state)


def _global_inputs(state: State, inputs: PyTree, global_state: PyTree) -> PyTree:
    if state.global_normalizer is None:
        return inputs if state.config.global_critic else None
    spec = teams.global_spec(state.spec)
    return _inputs(state.replace(spec=spec, normalizer=state.global_normalizer), global_state)


def _normalizer(state: State) -> Normalizer:
    return state.normalizer.replace(limit=state.config.clip_observations)


def _inputs(state: State, observation: PyTree) -> PyTree:
    return normalized(state.replace(normalizer=_normalizer(state)), observation)
