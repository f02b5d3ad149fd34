"""Twin delayed DDPG (Fujimoto et al., 2018), and on data TD3+BC (Fujimoto and Gu, 2021).

An update takes these steps in order, and the last two only once in `actor_period` updates:

    a′          = clip(π̄(s′) + clip(σ · ε, ±c), ±1)
    y           = r + γ · (1 − terminated) · min Q̄ᵢ(s′, a′)
    each critic   minimises (Qᵢ(s, a) − y)²
    the actor     minimises −Q₁(s, π(s)),  or to clone,  −Q₁(s, π(s)) / mean |Q₁| + w · (π(s) − a)²
    the targets   move towards their networks

Inside an update, actions and their noise are measured on [−1, 1], whatever the env's bounds.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from jaxrl.algorithms.parts import common, deterministic, off_policy, rewards
from jaxrl.algorithms.parts.actions import encode_action, float_actions
from jaxrl.algorithms.parts.batches import mean_loss
from jaxrl.algorithms.parts.initializing import initializer
from jaxrl.algorithms.parts.overriding import replaceable
from jaxrl.algorithms.parts.policies import correlated
from jaxrl.algorithms.parts.targets import td_target
from jaxrl.data import Decision
from jaxrl.networks import MLP
from jaxrl.settings import Settings, setting
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "actor_loss", "buffer", "critic_loss", "critic_target", "init", "policy",
    "prepare", "q_values", "sampler", "update",
]  # fmt: skip

_NETWORKS = deterministic.Networks(actor=MLP, critic=MLP)


class Config(Settings, kw_only=True):
    """TD3's settings."""

    learning_rate: float = common.learning_rate(3e-4)
    decay_updates: int | None = common.decay_updates(None)
    decay_to: float = common.decay_to(0.0)
    max_grad_norm: float | None = common.max_grad_norm(None)
    discount: float = common.discount(0.99)
    target_rate: float = common.target_rate(0.005, doc="How far the targets move each time.")
    actor_period: int = setting(2, "The updates from one step of the actor to the next.", low=1)
    exploration_noise: float = common.exploration_noise(0.1)
    noise_correlation: float | None = common.noise_correlation(None)
    target_noise: float = common.target_noise(0.2)
    target_noise_clip: float = common.target_noise_clip(0.5)
    cloning_weight: float | None = setting(
        None,
        "w, which is 1/α of TD3+BC. By default it is 0.4 for the batches of `sampler`, which come "
        "from data, and 0 in an env or for a batch that you build.",
        low=0,
    )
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
    replay: Literal["uniform", "prioritized", "none"] = common.replay("uniform")
    n_step: int = common.n_step(1)
    frame_stack: int | None = common.frame_stack(None)
    priority_exponent: float = common.priority_exponent(0.6)
    priority_correction: float = common.priority_correction(0.4)
    priority_updates: int = common.priority_updates(100_000)
    hindsight: Literal["future", "final", "episode"] | None = common.hindsight(None)
    hindsight_share: float = common.hindsight_share(0.8)
    goal_reward: Callable[..., Any] | None = common.goal_reward(None)
    goal_terminated: Callable[..., Any] | None = common.goal_terminated(None)
    overrides: Mapping[str, Callable[..., Any]] | None = common.overrides(
        "critic_target", "critic_loss", "actor_loss"
    )

    def validate(self) -> None:
        off_policy.check_replay(self)


class State(deterministic.State):
    """All that the next update needs.

    Attributes:
        params: The `actor`, and the critics `q1` and `q2`.
        target_params: Their targets.
        optimizer_state: An optimiser's state for each entry of `params`.
        normalizer: What `prepare` learned of the observations.
        updates: Updates made. It stops at 2³¹ − 1.
        until_actor: The updates that are left until the actor's next step.
        key: The source of the next update's noise and dropout.
        reward_unit: What `normalize_rewards` divides by, if it is set.
    """

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    float_actions("td3", spec)
    return _NETWORKS.first_state(State, key, spec, config)


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the lesser of the critics' Q(s, a), for actions in the env's units."""
    action = encode_action(state.spec.action, action)
    return _NETWORKS.least_q(state, state.params, observation, action)


@replaceable
def critic_target(state: State, batch: Transition, noise: jax.Array) -> jax.Array:
    """Returns y. `noise` is standard normal, and has the actions' shape."""
    batch = rewards.folded(state, batch)
    action = _NETWORKS.smoothed_action(state, batch.next_observation, noise)
    value = _NETWORKS.least_q(state, state.target_params, batch.next_observation, action)
    return td_target(batch, state.config.discount, value)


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
    q = _NETWORKS.q(state, state.params["q1"], batch.observation, action)
    weight = state.config.cloning_weight
    if weight is None:
        weight = 0.4 if isinstance(batch, Decision) else 0.0
    size = jnp.where(weight > 0, jax.lax.stop_gradient(jnp.abs(q).mean()) + 1e-8, 1)
    distance = jnp.square(action - encode_action(state.spec.action, batch.action)).mean(axis=-1)
    return mean_loss(batch, weight * distance - q / size)


def update(
    state: State, batch: Transition, *, noise: jax.Array | None = None
) -> tuple[State, Metrics]:
    """Steps the critics, and if it is their turn, the actor and the targets. The first update is.

    Args:
        state: The state to go on from.
        batch: Transitions, with actions in the env's units.
        noise: The standard normal draws for a′, in the actions' shape, in place of the state's own.

    Metrics: `loss`, the mean of `q1_loss` and `q2_loss`; `actor_loss`, which is NaN out of its
    turn; `q_value`; and `priority`, each row's absolute error.
    """
    return deterministic.update(state, batch, noise, critic_target, critic_loss, actor_loss)


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the actor's policy, or with `explore` one that adds normal noise and clips."""
    plain = _NETWORKS.policy(state, explore)
    return correlated(plain, state.config) if explore else plain


buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = rewards.prepare
