"""ReBRAC (Tarasov et al., 2023): TD3 whose actor and target are held to the data's actions.

With â′ the data's next action, an update takes these steps in order, and the last two only once in
`actor_period` updates:

    a′          = clip(π̄(s′) + clip(σ · ε, ±c), ±1)
    y           = r + γ · (1 − terminated) · (min Q̄ᵢ(s′, a′) − βc · ‖a′ − â′‖²)
    each critic   minimises (Qᵢ(s, a) − y)²
    the actor     minimises βa · ‖π(s) − a‖² − min Qᵢ(s, π(s)) / mean |min Qᵢ|
    the targets   move towards their networks

Actions are measured on [−1, 1], whatever the env's bounds. Replay keeps no â′, so in an env y has
no penalty, as in the paper's fine-tuning.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from jaxrl.algorithms.parts import common, deterministic, off_policy, rewards
from jaxrl.algorithms.parts.actions import encode_action, float_actions
from jaxrl.algorithms.parts.batches import check_shape, mean_loss
from jaxrl.algorithms.parts.initializing import initializer
from jaxrl.algorithms.parts.overriding import replaceable
from jaxrl.algorithms.parts.targets import td_target
from jaxrl.data import Episodes
from jaxrl.networks.normalized import PostNormMLP
from jaxrl.settings import Settings, setting
from jaxrl.types import Metrics, Policy, PyTree, Sampler, Spec, Transition

__all__ = [
    "Config", "State", "actor_loss", "buffer", "critic_loss", "critic_target", "init", "policy",
    "prepare", "q_values", "sampler", "update",
]  # fmt: skip

_NETWORKS = deterministic.Networks(
    actor=functools.partial(PostNormMLP, layer_norm=False, last_bound=1e-3),
    critic=functools.partial(PostNormMLP, layer_norm=True, last_bound=3e-3),
)


class Config(Settings, kw_only=True):
    """ReBRAC's settings."""

    learning_rate: float = common.learning_rate(1e-3)
    decay_updates: int | None = common.decay_updates(None)
    decay_to: float = common.decay_to(0.0)
    max_grad_norm: float | None = common.max_grad_norm(None)
    discount: float = common.discount(0.99)
    target_rate: float = common.target_rate(0.005, doc="How far the targets move each time.")
    actor_period: int = setting(2, "The updates from one step of the actor to the next.", low=1)
    actor_penalty: float = setting(
        0.01, "βa. More keeps the policy nearer the data's actions. Tune this first.", low=0
    )
    critic_penalty: float = setting(0.01, "βc, in units of the scaled reward.", low=0)
    target_noise: float = common.target_noise(0.2)
    target_noise_clip: float = common.target_noise_clip(0.5)
    exploration_noise: float = common.exploration_noise(0.1)
    normalize_rewards: Literal["d4rl", "std"] | None = common.normalize_rewards(None)
    reward_scale: float = common.reward_scale(1.0)
    reward_shift: float = common.reward_shift(0.0)
    normalize_observations: bool = common.normalize_observations(True)
    optimizer: Callable[..., optax.GradientTransformation] = common.optimizer(optax.adam)
    hidden: tuple[int, ...] = common.hidden((256, 256))
    divide_bytes: bool | None = common.divide_bytes(None)
    compute_dtype: Literal["float32", "bfloat16"] = common.compute_dtype("float32")
    actor: nn.Module | None = common.network("From observations to actions before a tanh.")
    critic: nn.Module | None = common.network("From (observations, actions in [−1, 1]) to a value.")
    batch_size: int = common.batch_size(256)
    buffer_size: int = common.buffer_size(1_000_000)
    n_step: int = common.n_step(1)
    overrides: Mapping[str, Callable[..., Any]] | None = common.overrides(
        "critic_target", "critic_loss", "actor_loss"
    )

    def validate(self) -> None:
        off_policy.check_replay(self)


class State(deterministic.State):
    """All that the next update needs. Its fields are those of `td3.State`."""

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    float_actions("rebrac", spec)
    return _NETWORKS.first_state(State, key, spec, config)


def sampler(config: Config, data: Episodes) -> Sampler:
    """Returns the steps whose next action is known, or that terminated, by epochs."""
    return off_policy.decision_sampler(config, data, next_actions=True)


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the lesser of the critics' Q(s, a), for actions in the env's units."""
    action = encode_action(state.spec.action, action)
    return _NETWORKS.least_q(state, state.params, observation, action)


@replaceable
def critic_target(state: State, batch: Transition, noise: jax.Array) -> jax.Array:
    """Returns y. `noise` is standard normal, and has the actions' shape."""
    config, batch = state.config, rewards.folded(state, batch)
    action = _NETWORKS.smoothed_action(state, batch.next_observation, noise)
    value = _NETWORKS.least_q(state, state.target_params, batch.next_observation, action)
    if (logged := getattr(batch, "next_action", None)) is not None:
        check_shape("batch.next_action", logged, batch.action.shape)
        value -= config.critic_penalty * _distance(state, action, logged)
    return td_target(batch, config.discount, value)


@replaceable
def critic_loss(
    params: PyTree, state: State, batch: Transition, target: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of one critic's `params`, and its Q(s, a)."""
    return _NETWORKS.critic_loss(params, state, batch, target, dropout_key)


@replaceable
def actor_loss(
    params: PyTree, state: State, batch: Transition, dropout_key: Any = None
) -> jax.Array:
    """Returns the loss of the actor's `params`."""
    action = _NETWORKS.action(state, params, batch.observation, dropout_key)
    q = _NETWORKS.least_q(state, state.params, batch.observation, action)
    size = jax.lax.stop_gradient(jnp.abs(q).mean()) + 1e-8
    penalty = state.config.actor_penalty * _distance(state, action, batch.action)
    return mean_loss(batch, penalty - q / size)


def update(
    state: State, batch: Transition, *, noise: jax.Array | None = None
) -> tuple[State, Metrics]:
    """Steps the critics, and if it is their turn, the actor and the targets. The first update is.

    Args:
        state: The state to go on from.
        batch: Decisions with a `next_action`, or plain Transitions, for which y has no penalty.
        noise: The standard normal draws for a′, in the actions' shape, in place of the state's own.

    Metrics: `loss`, the mean of `q1_loss` and `q2_loss`; `actor_loss`, which is NaN out of its
    turn; `q_value`; and `priority`, each row's absolute error.
    """
    return deterministic.update(state, batch, noise, critic_target, critic_loss, actor_loss)


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the actor's policy, or with `explore` one that adds normal noise and clips."""
    return _NETWORKS.policy(state, explore)


buffer = off_policy.buffer
prepare = rewards.prepare


def _distance(state: State, action: jax.Array, logged: jax.Array) -> jax.Array:
    return jnp.square(action - encode_action(state.spec.action, logged)).sum(axis=-1)
