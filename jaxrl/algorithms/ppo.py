"""Proximal policy optimisation (Schulman et al., 2017), with GAE (Schulman et al., 2016).

A batch is the latest `rollout_steps` steps of every env. An update finds its advantages,

    δₜ = rₜ + γ · (1 − terminatedₜ) · V(s′ₜ) − V(sₜ)
    Aₜ = δₜ + γ · λ · (1 − endedₜ) · Aₜ₊₁

so that a time limit stops the sum but still bootstraps. Then it goes through the rows `epochs`
times, in shuffled minibatches, with ρ = π(a|s) / π_old(a|s) and Â standardised in each:

    loss = −min(ρ · Â, clip(ρ, 1 ± ε) · Â) + c₁ · (V(s) − V_old(s) − A)² − c₂ · entropy

With `memory`, minibatches are whole sequences of steps. In a team each agent has its own ρ and A:
that is IPPO (de Witt et al., 2020), or with `global_critic` MAPPO (Yu et al., 2022).

With `cost_limit`, r is the reward less a price on a cost, which follows the cost per episode.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import (
    actor_value,
    actors,
    batches,
    clones,
    configs,
    constraints,
    on_policy,
    optimizers,
    policies,
    states,
)
from jaxrl.algorithms.parts.batches import Batch, canonical, check_shape, td_target
from jaxrl.algorithms.parts.networks import Model
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.preprocessor import Preprocessor
from jaxrl.algorithms.parts.returns import carried, running_sums
from jaxrl.algorithms.parts.states import initializer
from jaxrl.settings import setting
from jaxrl.types import Box, Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "Minibatch", "State", "advantages", "buffer", "from_clone", "info_keys", "init",
    "loss", "policy", "review", "update",
]  # fmt: skip

_ADAM = functools.partial(optax.adam, eps=1e-5)


class Config(configs.ModelFree, kw_only=True):
    """PPO's settings."""

    max_grad_norm: float | None = configs.max_grad_norm(0.5)
    gae_lambda: float = setting(0.95, "GAE's λ.", low=0, high=1)
    clip_range: float = setting(0.2, "The clipping range of the probability ratio, ε.", above=0)
    target_kl: float | None = setting(
        None,
        "If set, an update ends at the first minibatch whose `approx_kl` is over 1.5 times this.",
        above=0,
    )
    value_weight: float = setting(0.5, "The value loss's coefficient, c₁.", low=0)
    entropy_weight: float = setting(0.0, "The entropy bonus's coefficient, c₂.", low=0)
    initial_std: float = setting(
        1.0, "The policy's initial standard deviation, where the actions' bounds are ±1.", above=0
    )
    critic_warmup: int | None = configs.critic_warmup(
        None, doc="The updates in which only the value learns. By default 0, or from a clone 3."
    )
    normalize_advantages: bool = setting(
        True, "Whether advantages are standardised in each minibatch.", static=True
    )
    normalize_rewards: bool = setting(
        True,
        "Whether rewards are divided by the size of their discounted sums so far.",
        static=True,
    )
    clip_rewards: float | None = setting(
        None, "If set, rewards are kept within ± this, after any division.", above=0
    )
    cost_limit: float | None = setting(
        None, "If set, the most that a cost's sum over an episode may be, on average.", low=0
    )
    cost_key: str = setting("cost", "That cost's name in the env's `info` or extras.", static=True)
    cost_rate: float = setting(
        0.2,
        "About how far the logarithm of its price moves in an update, before any decay.",
        above=0,
    )
    optimizer: Callable[..., optax.GradientTransformation] = configs.optimizer(_ADAM)
    hidden: tuple[int, ...] = configs.hidden(
        (64, 64), doc="The widths of each default network's layers, which start orthogonal."
    )
    activation: Literal["tanh", "relu"] = setting(
        "tanh", "The activation after each of them.", static=True
    )
    squash_means: bool = setting(
        False, "Whether the default actor ends in a tanh, for a Box of actions.", static=True
    )
    share_encoder: bool = setting(
        False, "Whether the actor and the value are two heads on one encoder.", static=True
    )
    actor: nn.Module | None = configs.network(
        "From normalised observations to logits, or to mean actions where the bounds are ±1."
    )
    value: nn.Module | None = configs.network("From normalised observations to a value.")
    encoder: nn.Module | None = configs.network(
        "From normalised observations to a vector. With this, `share_encoder` or `convolutions`, "
        "`actor` and `value` are given the encoder's vector."
    )
    global_critic: bool = setting(
        False,
        "Whether the value also sees the env's global state, or else every agent's observation.",
        static=True,
    )
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides("advantages", "loss")

    @property
    def _sizes_returns(self) -> bool:
        return False  # Whole rollouts give it the returns themselves.


class State(states.State):
    """All that the next update needs.

    Attributes:
        params: The `actor` and the `value` network, or one that is `shared`; any `memory`; and
            for continuous actions `log_std`.
        global_preprocessor: That of the env's global state, if the value sees one.
        price: That of the cost. It moves only under a `cost_limit`.
    """

    config: Config
    global_preprocessor: Preprocessor | None = None
    price: constraints.Price = struct.field(default_factory=constraints.Price.fresh)


class Minibatch(Batch, kw_only=True):
    """What `update` hands the loss: raw steps, with more fields.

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
    _check_spec(spec, config)
    key, actor_key, value_key = draws.split(key, 3)
    state = State._blank(key, spec, config)
    if config.normalize_rewards:
        state = state.replace(preprocessor=state.preprocessor.replace(return_square=jnp.float32(0)))
    if config.global_critic and spec.global_state is not None:
        of_state = Preprocessor.of(Spec(spec.global_state, spec.action), config)
        state = state.replace(global_preprocessor=of_state)
    params = actor_value.init(state, actor_key, value_key)
    if size := spec.action._spread_size:
        agents = spec.agent_shape if config.agent_weights == "separate" else ()
        params["log_std"] = jnp.full((*agents, size), jnp.log(config.initial_std))
    return optimizers.init(state, params)


def from_clone(key: jax.Array, cloned: Any, config: Config) -> State:
    """Returns a first state whose greedy policy is that of a state of `bc`.

    Its config has the clone's layers, and an `initial_std` of at most 0.2. Observations are
    standardised by the clone's statistics, which no longer change.
    """
    is_box = isinstance(cloned.spec.action, Box)
    layers = {"activation": "relu", "squash_means": is_box, "agent_weights": "shared"}
    std = jnp.minimum(config.initial_std, clones.MAX_STD)
    config = clones.fitted_config(cloned, config, 3, **layers, initial_std=std)
    if cloned.spec.action._spread_size and not is_box:
        raise ValueError(f"bc cannot start ppo's actor for {cloned.spec.action}, which mixes kinds")
    state = init(key, cloned.spec, config)
    return clones.with_actor(state, cloned, clones.layers(cloned))


@replaceable
def advantages(state: State, batch: Transition) -> tuple[jax.Array, jax.Array]:
    """Returns A and V(s) for each row of a batch, in units of the preprocessor's `reward_unit`."""
    config, batch = state.config, canonical(state, batch)
    now = _context(state, batch.observation, batch.global_state)
    later = _context(state, batch.next_observation, batch.next_global_state)
    value, next_value = on_policy.now_and_next(_value(state), batch, now, later)
    errors = td_target(state, batch, next_value) - value
    decay = config.gae_lambda * carried(batch, config.discount)
    return running_sums(errors, decay, config.rollout_steps, reverse=True), value


@replaceable
def loss(
    params: PyTree, state: State, rows: Minibatch, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of `params` on a minibatch, and its metrics. Dropout needs a key."""
    config, space = state.config, state.spec.action
    model = Model.of(state, actor_value.both(state), params)
    outputs, value = on_policy.unrolled(model, rows, dropout_key, global_inputs=rows.global_inputs)
    log_prob, entropies = space._likelihood(outputs, rows.mask, params.get("log_std"), rows.action)

    mean = functools.partial(batches.mean, rows)
    advantage, log_ratio = rows.advantage, batches.counted(rows, log_prob - rows.log_prob)
    if config.normalize_advantages and advantage.size > 1:
        std = jnp.sqrt(batches.variance(rows, advantage, ddof=1))
        advantage = (advantage - mean(advantage)) / (std + 1e-8)
    ratio = jnp.exp(log_ratio)
    clipped = jnp.clip(ratio, 1 - config.clip_range, 1 + config.clip_range)
    actor_loss = -mean(jnp.minimum(ratio * advantage, clipped * advantage))
    value_loss, entropy = mean(optax.squared_error(value, rows.target)), mean(entropies)
    share = clones.actor_share(state)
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
    `target_kl`, `stopped_share` is the share of the steps that were not taken. With `cost_limit`,
    `episode_cost` is the mean of the episodes that ended, and `cost_price` is the price.
    """
    config, batch = state.config, _checked(state, batch)
    of_cost: Metrics = {}
    if config.cost_limit is not None:
        rate = optimizers.learning_rate(state, config.cost_rate)
        price, batch, of_cost = constraints.charged(state.price, config, batch, rate)
        state = state.replace(price=price)
    if config.normalize_rewards:
        square, share = _return_square(config, batch), 1 / (state.updates + 1.0)
        state = state.replace(preprocessor=state.preprocessor._with_returns(square, share))
    state = _moved(Preprocessor._begun, state, batch)
    advantage, value = advantages(state, batch)

    # The statistics move only now, since V was learned with the old ones. With a memory they move
    # last of all, so that replaying a sequence gives what the policy computed.
    state = _moved(Preprocessor.observe, state, batch) if config.memory is None else state
    inputs, target = state.preprocessor, advantage + value
    rows = Minibatch(
        **vars(batch),
        inputs=inputs(batch.observation),
        next_inputs=inputs(batch.next_observation),
        advantage=advantage,
        target=target,
        **_context(state, batch.observation, batch.global_state),
    )
    limit = config.target_kl
    until = None if limit is None else lambda metrics: metrics["approx_kl"] > 1.5 * limit
    state, metrics = on_policy.learn(state, loss, rows, orders, until)
    state = state if config.memory is None else _moved(Preprocessor.observe, state, batch)

    missed, whole = batches.variance(batch, advantage), batches.variance(batch, target)
    explained = jnp.where(whole > 0, 1 - missed / whole, jnp.nan)
    return state, metrics | of_cost | {"explained_variance": explained}


def policy(state: State, *, explore: bool = False, ignore_limit: bool = False) -> Policy:
    """Returns the policy that takes the likeliest action, or with `explore` one that samples.

    A `cost_limit` holds for the one that samples, so with that it always does, unless you pass
    `ignore_limit`.
    """
    explore = explore or (state.config.cost_limit is not None and not ignore_limit)
    spec, log_std = state.spec, state.params.get("log_std")
    params = {name: own for name, own in state.params.items() if name not in ("value", "log_std")}
    actor = Model.of(state, actor_value.actor(state), params)
    return policies.with_any_memory(
        actor, spec, lambda own: actors.ActorPolicy(own, log_std, spec, explore, squash=False)
    )


def info_keys(config: Config) -> tuple[str, ...]:
    """Returns the numbers in the env's `info` that a batch's `extras` must have."""
    return () if config.cost_limit is None else (config.cost_key,)


def review(config: Config, metrics: Mapping[str, float]) -> list[str]:
    """Says so if a run's last episodes cost over a tenth more than its limit."""
    if config.cost_limit is None or not metrics["episode_cost"] > 1.1 * config.cost_limit:
        return []
    return [
        f"its last episodes cost {metrics['episode_cost']:.4g}, which is over cost_limit. Train "
        "for longer; or if the policy has stopped exploring, raise entropy_weight"
    ]


buffer = on_policy.buffer


def _value(state: State) -> Model:
    return Model.of(state, actor_value.value(state), state.params)


def _context(state: State, observation: PyTree, global_state: PyTree) -> dict[str, PyTree]:
    """What a global critic sees besides its agent's own observation."""
    if not state.config.global_critic:
        return {}
    if state.global_preprocessor is None:
        return {"global_inputs": state.preprocessor(observation)}
    return {"global_inputs": state.global_preprocessor(global_state)}


def _moved(move: Callable[..., Preprocessor], state: State, batch: Transition) -> State:
    """Moves the statistics of the observations, and those of any global state."""
    if (of_state := state.global_preprocessor) is not None:
        as_seen = batch.replace(observation=batch.global_state, active=None)
        state = state.replace(global_preprocessor=move(of_state, state.config, as_seen))
    return state.replace(preprocessor=move(state.preprocessor, state.config, batch))


def _return_square(config: Config, batch: Transition) -> jax.Array:
    """The mean square of the discounted sums of each episode's rewards so far in the batch."""
    steps = config.rollout_steps
    before = jnp.roll(carried(batch, config.discount), len(batch.reward) // steps, axis=0)
    sums = running_sums(batch.reward.astype(jnp.float32), before, steps, reverse=False)
    return batches.mean(batch, sums**2)


def _checked(state: State, batch: Any) -> Batch:
    needs = ["log_prob"] + ["mask"] * state.spec.masked
    needs += ["global_state", "next_global_state"] * (state.global_preprocessor is not None)
    rows = on_policy.checked("ppo", state, _value(state), batch, *needs)
    check_shape("batch.log_prob", rows.log_prob, (len(rows.reward), *state.spec.agent_shape))
    return rows


def _check_spec(spec: Spec, config: Config) -> None:
    if isinstance(spec.action, Box) and spec.action.dtype.kind != "f":
        raise ValueError(
            f"ppo needs Discrete or float actions, but they are {spec.action}; declare integers as "
            "a jaxrl.MultiDiscrete"
        )
    spec.action._check_bounded("ppo's actions")
    if config.squash_means and not isinstance(spec.action, Box):
        raise ValueError(f"squash_means is for a Box of actions, but they are {spec.action}")
    if config.cost_limit is not None and spec.two_player:
        raise ValueError("cost_limit is for one side of a game, so it needs an opponent")
    if config.global_critic and spec.global_state is None and spec.num_agents is None:
        raise ValueError("global_critic needs a team, or an env whose spec has a global_state")
