"""What TD3 and ReBRAC share: a deterministic actor and twin critics, on actions in [−1, 1]."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxrl._helpers import draws, platforms
from jaxrl.algorithms.parts import actors, configs, networks, optimizers, states
from jaxrl.settings import setting
from jaxrl.types import Policy, PyTree, Spec

CRITICS = ("q1", "q2")

_State = TypeVar("_State", bound=states.WithTargets)


class Config(configs.Offline, kw_only=True):
    """The settings of TD3 and ReBRAC."""

    target_rate: float = configs.target_rate(0.005)
    actor_period: int = configs.actor_period(2)
    exploration_noise: float = setting(0.1, "The exploration noise's standard deviation.", above=0)
    target_noise: float = setting(0.2, "That of the target policy's smoothing noise, σ.", low=0)
    target_noise_clip: float = setting(0.5, "The bound on the smoothing noise, c.", low=0)
    actor: nn.Module | None = configs.network("From observations to actions before a tanh.")
    critic: nn.Module | None = configs.network(
        "From (observations, actions in [−1, 1]) to a value."
    )


class Networks(NamedTuple):
    """The classes of the default networks."""

    actor: networks.Default
    critic: networks.Default

    def init(self, kind: type[_State], key: jax.Array, spec: Spec, config: Any) -> _State:
        key, actor_key, *critic_keys = draws.split(key, 4)
        state = kind._blank(key, spec, config)
        params = {"actor": actors.model(state, None, self.actor).init(actor_key)}
        for name, critic_key in zip(CRITICS, critic_keys, strict=True):
            params[name] = networks.critic(state, None, self.critic).init(critic_key)
        return optimizers.init_each(state, params).replace(target_params=params)

    def action(
        self, state: Any, params: PyTree, observation: PyTree, dropout_key: Any = None
    ) -> jax.Array:
        return jnp.tanh(actors.model(state, params, self.actor)(observation, key=dropout_key))

    def smoothed_action(self, state: Any, observation: PyTree, noise: jax.Array) -> jax.Array:
        """The target actor's action, with clipped noise on it."""
        action = self.action(state, state.target_params["actor"], observation)
        std, limit = state.config.target_noise, state.config.target_noise_clip
        action += jnp.clip(std * noise.reshape(action.shape), -limit, limit)
        return jnp.clip(action, -1, 1)

    def q(
        self, state: Any, params: PyTree, observation: PyTree, action: Any, dropout_key: Any = None
    ) -> jax.Array:
        critic = networks.critic(state, params, self.critic)
        return critic(observation, action, key=dropout_key)[..., 0]

    def least_q(self, state: Any, params: PyTree, observation: PyTree, action: Any) -> jax.Array:
        twins = [params[name] for name in CRITICS]
        return jnp.minimum(
            *platforms.side_by_side(lambda own: self.q(state, own, observation, action), twins)
        )

    def policy(self, state: Any, explore: bool) -> Policy:
        actor = actors.model(state, state.params["actor"], self.actor)
        log_std = jnp.log(state.config.exploration_noise)
        return actors.ActorPolicy(actor, log_std, state.spec, explore)
