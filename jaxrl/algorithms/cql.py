"""Conservative Q-learning for continuous actions (Kumar et al., 2020), and Cal-QL.

It is SAC whose critics are pushed down at actions that the data lacks. Each row draws `samples`
actions aⱼ from each of the uniform distribution, π(·|s) and π(·|s′), with log-densities ℓⱼ. An
update takes these steps in order:

    y           = r + γ · (1 − terminated) · min Q̄ᵢ(s′, a′)                        a′ ~ π(·|s′)
    gapᵢ        = log Σⱼ exp(Qᵢ(s, aⱼ) − ℓⱼ) − Qᵢ(s, a)
    each critic   minimises (Qᵢ(s, a) − y)² + w · gapᵢ
    α′            maximises w · α′ · (gap − g), and multiplies w                  if g is set
    the actor     minimises α · log π(ã|s) − min Qᵢ(s, ã)                          ã ~ π(·|s)
    α             minimises −log α · (log π(ã|s) + target entropy)
    the targets   move towards the critics

With `calibrate` it is Cal-QL (Nakamoto et al., 2023): in the gap, π's actions count as worth at
least G, what the data went on to earn from s. A `value` network learns G, and stands in for it in
an env. Actions and their densities are measured on [−1, 1], whatever the env's bounds.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import configs, networks, off_policy, optimizers, policies, soft, states
from jaxrl.algorithms.parts.actions import check_continuous
from jaxrl.algorithms.parts.batches import Batch, canonical, checked_noise, mean_loss, td_target
from jaxrl.algorithms.parts.optimizers import descend, update_targets
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import in_any_units, initializer
from jaxrl.data import Episodes
from jaxrl.networks import SquashedNormal
from jaxrl.settings import setting
from jaxrl.types import Box, Metrics, Policy, PyTree, Sampler, Spec, Transition

__all__ = [
    "Config", "Proposals", "State", "actor_loss", "buffer", "critic_loss", "critic_target", "init",
    "policy", "prepare", "q_values", "sampler", "temperature_loss", "update",
]  # fmt: skip

_CRITICS = ("q1", "q2")
_MOST_MULTIPLIER = 1e6


class Config(configs.Offline, kw_only=True):
    """CQL's settings."""

    learning_rate: float = configs.learning_rate(3e-4, doc="The rate of the critics, α′ and V.")
    actor_learning_rate: float = configs.actor_learning_rate(1e-4, doc="That of the actor and α.")
    actor_decay_updates: int | None = configs.actor_decay_updates(None)
    target_rate: float = configs.target_rate(0.005)
    conservatism: float = setting(
        5.0, "The penalty's weight, w. More keeps the policy nearer the data's.", low=0
    )
    target_gap: float | None = setting(None, "If set, the gap g that α′ learns to hold.")
    least_gap: float | None = setting(None, "If set, a row's gap counts as at least this.")
    calibrate: bool = setting(False, "Whether it is Cal-QL.", static=True)
    samples: int = setting(
        10, "The actions from each source. An update's time grows with it.", low=1, static=True
    )
    best_next_action: bool = setting(
        False, "Whether y takes the best of that many draws of a′.", static=True
    )
    temperature: float = configs.temperature(1.0)
    learn_temperature: bool = configs.learn_temperature(True)
    target_entropy: float | None = configs.target_entropy(None)
    actor: nn.Module | None = configs.network("From observations to means, then their log σ.")
    critic: nn.Module | None = configs.network(
        "From (observations, actions in [−1, 1]) to a value."
    )
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides(
        "critic_target", "critic_loss", "actor_loss", "temperature_loss"
    )

    def validate(self) -> None:
        super().validate()
        soft.validate(self)


class State(states.WithTargets):
    """All that the next update needs.

    Attributes:
        params: The `actor`, the critics `q1` and `q2`, and if they are learned, `log_temperature`,
            α′ as `log_multiplier`, and Cal-QL's `value`.
        target_params: The critics' targets.
    """

    config: Config


class Proposals(NamedTuple):
    """The actions aⱼ, their ℓⱼ, and the least that each counts as worth. Axes start (j, row)."""

    action: jax.Array
    log_density: jax.Array
    floor: jax.Array


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    check_continuous("cql", spec)
    key, actor_key, value_key, *critic_keys = draws.split(key, 5)
    state = State._blank(key, spec, config)
    params = {"actor": soft.actor(state, None).init(actor_key)}
    for name, critic_key in zip(_CRITICS, critic_keys, strict=True):
        params[name] = networks.critic(state, None).init(critic_key)
    if config.target_gap is not None:
        params["log_multiplier"] = jnp.float32(0)
    if config.calibrate:
        params["value"] = networks.model(state, "value", None, None).init(value_key)
    return soft.init(state, params, _CRITICS)


def sampler(config: Config, data: Episodes) -> Sampler:
    """Returns the batches to learn from, by epochs. For Cal-QL they have their returns to go."""
    discount = config.discount if config.calibrate else None
    return off_policy.sampler(config, data, returns_discount=discount)


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the lesser of the critics' Q(s, a), for actions in the env's units."""
    q = _least_q(state, state.params, observation, state.spec.action._as_vector(action))
    return state.preprocessor.values(q)


@replaceable
def critic_target(state: State, batch: Transition, noise: jax.Array) -> jax.Array:
    """Returns y for the best a′ that standard normal `noise` draws. Its axes start (draw, row)."""
    batch = canonical(state, batch)
    actions = _draw(state, state.params["actor"], batch.next_observation, noise)[0]
    values = jax.vmap(lambda a: _least_q(state, state.target_params, batch.next_observation, a))
    return td_target(state, batch, values(actions).max(axis=0))


@replaceable
def critic_loss(
    params: PyTree,
    state: State,
    batch: Transition,
    target: jax.Array,
    proposals: Proposals,
    dropout_key: Any = None,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Returns the loss of one critic's `params`, with its Q(s, a) and its mean gap."""
    actions = jnp.concatenate([state.spec.action._as_vector(batch.action)[None], proposals.action])
    # One pass for all actions, so that a critic with BatchNorm does not normalise each set apart.
    seen = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(actions), *x.shape)), batch.observation)
    values = _q(state, params, seen, actions, dropout_key)
    q, proposed = values[0], jnp.maximum(values[1:], proposals.floor)
    gaps = jax.nn.logsumexp(proposed - proposals.log_density, axis=0) - q
    gap = mean_loss(batch, jnp.clip(gaps, min=state.config.least_gap))
    penalty = _penalty(state.params.get("log_multiplier"), state, gap)
    return mean_loss(batch, optax.squared_error(q, target)) + penalty, (q, gap)


@replaceable
def actor_loss(
    params: PyTree, state: State, batch: Transition, noise: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of the actor's `params`, and log π(ã|s)."""
    action, log_prob = _draw(state, params, batch.observation, noise[None], dropout_key)
    q = _least_q(state, state.params, batch.observation, action[0])
    return mean_loss(batch, soft.temperature(state) * log_prob[0] - q), log_prob[0]


@in_any_units
def update(
    state: State, batch: Transition, *, noise: jax.Array | None = None
) -> tuple[State, Metrics]:
    """Steps each optimiser in turn, and then moves the targets.

    Args:
        state: The state to go on from.
        batch: Transitions, with actions in the env's units.
        noise: Standard normal draws of shape (2 + 3 · samples, *batch.action.shape), in place of
            the state's own: for a′, for ã, and for each source of the aⱼ in turn.

    Metrics: `loss`, the mean of `q1_loss` and `q2_loss`; `gap`; `q_value`; `actor_loss`; `entropy`;
    `temperature`; `priority`; and if they are learned, α′ as `multiplier`, and `value_loss`.
    """
    config, rate = state.config, optimizers.learning_rate(state)
    batch = canonical(state, batch)
    key, noise_key, actor_key, *critic_keys = draws.split(state.key, 5)
    noise = checked_noise(noise, noise_key, (2 + 3 * config.samples, *batch.action.shape))

    next_noise = noise[-config.samples :] if config.best_next_action else noise[:1]
    y = critic_target(state, batch, next_noise)
    proposals, losses, qs, gaps = _proposals(state, batch, noise[2:]), {}, {}, {}
    for name, q_key in zip(_CRITICS, critic_keys, strict=True):
        state, found = descend(state, name, rate, critic_loss, batch, y, proposals, q_key)
        losses[name], (qs[name], gaps[name]) = found
    gap = (gaps["q1"] + gaps["q2"]) / 2
    metrics = off_policy.critic_metrics(batch, losses, qs, y) | {"gap": gap}

    if config.target_gap is not None:
        state, _ = descend(state, "log_multiplier", rate, lambda *args: -_penalty(*args), gap)
        metrics["multiplier"] = jnp.exp(state.params["log_multiplier"])
    if config.calibrate and (earned := _earned(state, batch)) is not None:
        state, metrics["value_loss"] = descend(state, "value", rate, _value_loss, batch, earned)

    rate = optimizers.actor_learning_rate(state)
    state, (loss, log_prob) = descend(state, "actor", rate, actor_loss, batch, noise[1], actor_key)
    state, own = soft.step_temperature(state, rate, temperature_loss, log_prob)
    own |= {"actor_loss": loss, "entropy": -log_prob.mean()}
    return soft.finished(update_targets(state), key, metrics | own)


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the squashed mean, or with `explore` the one that samples."""
    return policies.SquashedPolicy(soft.actor(state, state.params["actor"]), state.spec, explore)


temperature_loss = soft.temperature_loss
buffer = off_policy.buffer
prepare = states.prepare


def _proposals(state: State, batch: Batch, noise: jax.Array) -> Proposals:
    anywhere, here, there = jnp.split(noise, 3)
    uniform = jax.lax.erf(anywhere / math.sqrt(2)).reshape(*anywhere.shape[:2], -1)
    flat = jnp.full(uniform.shape[:2], -uniform.shape[2] * math.log(2), jnp.float32)
    drawn = [
        (uniform, flat),
        _draw(state, state.params["actor"], batch.observation, here),
        _draw(state, state.params["actor"], batch.next_observation, there),
    ]
    actions, log_densities = map(jnp.concatenate, zip(*drawn, strict=True))
    floor = jnp.full_like(log_densities, -jnp.inf)
    if state.config.calibrate:
        if (earned := _earned(state, batch)) is None:
            earned = _v(state, state.params["value"], batch.observation)
        floor = floor.at[len(uniform) :].set(earned[None])
    return Proposals(actions, log_densities, floor)


def _penalty(log_multiplier: jax.Array | None, state: State, gap: jax.Array) -> jax.Array:
    config = state.config
    if log_multiplier is None or config.target_gap is None:
        return config.conservatism * gap
    multiplier = jnp.minimum(jnp.exp(log_multiplier), _MOST_MULTIPLIER)
    return config.conservatism * multiplier * (gap - config.target_gap)


def _earned(state: State, batch: Batch) -> jax.Array | None:
    """G in the scaled rewards, if the batch knows it."""
    if batch.return_to_go is None:
        return None
    return state.preprocessor.rewards(state.config, batch.return_to_go, batch.steps_to_go)


def _value_loss(params: PyTree, state: State, batch: Transition, earned: jax.Array) -> jax.Array:
    return mean_loss(batch, optax.squared_error(_v(state, params, batch.observation), earned))


def _v(state: State, params: PyTree, observation: PyTree) -> jax.Array:
    return networks.model(state, "value", None, params)(observation)[..., 0]


def _draw(
    state: State, params: PyTree, observation: PyTree, noise: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Flat actions and their log-densities, for each draw along the leading axis of `noise`."""
    outputs = soft.actor(state, params)(observation, key=dropout_key)
    normal = SquashedNormal.from_outputs(outputs, Box(-1, 1, (outputs.shape[-1] // 2,)))
    return jax.vmap(normal.unit_draw)(noise.reshape(*noise.shape[:2], -1))


def _q(
    state: State, params: PyTree, observation: PyTree, action: jax.Array, dropout_key: Any = None
) -> jax.Array:
    return networks.critic(state, params)(observation, action, key=dropout_key)[..., 0]


def _least_q(state: State, params: PyTree, observation: PyTree, action: jax.Array) -> jax.Array:
    return jnp.minimum(*(_q(state, params[name], observation, action) for name in _CRITICS))
