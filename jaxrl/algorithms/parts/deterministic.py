"""What TD3 and ReBRAC share: a deterministic actor, twin critics, and the order of their steps."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers import control, draws
from jaxrl.algorithms.parts import actors, networks, off_policy, optimizing, rewards
from jaxrl.algorithms.parts.actions import encode_action
from jaxrl.algorithms.parts.batches import check_transitions, checked_noise, mean_loss
from jaxrl.algorithms.parts.observations import Normalizer, normalized
from jaxrl.algorithms.parts.optimizing import descend
from jaxrl.algorithms.parts.schedules import countdown
from jaxrl.algorithms.parts.targets import move_targets, uncut
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

_CRITICS = ("q1", "q2")


class State(struct.PyTreeNode):
    """See `td3.State`."""

    config: Any
    params: dict[str, PyTree]
    target_params: dict[str, PyTree]
    optimizer_state: dict[str, optax.OptState]
    normalizer: Normalizer
    updates: jax.Array
    until_actor: jax.Array
    key: jax.Array
    spec: Spec = struct.field(pytree_node=False)
    reward_unit: jax.Array | None = None


_State = TypeVar("_State", bound=State)


class Networks(NamedTuple):
    """The classes of the default networks. Its methods take and give actions in [−1, 1]."""

    actor: Callable[..., nn.Module]
    critic: Callable[..., nn.Module]

    def first_state(self, kind: type[_State], key: jax.Array, spec: Spec, config: Any) -> _State:
        key, actor_key, *critic_keys = draws.split(key, 4)
        params = {"actor": networks.actor(config, spec, None, self.actor).init(actor_key)}
        for name, critic_key in zip(_CRITICS, critic_keys, strict=True):
            params[name] = networks.critic(config, spec, None, self.critic).init(critic_key)
        return kind(
            config=config,
            params=params,
            target_params=params,
            optimizer_state=optimizing.first_states(config, params),
            normalizer=Normalizer.neutral(spec, config.divide_bytes),
            updates=jnp.int32(0),
            until_actor=jnp.int32(1),
            key=key,
            spec=spec,
            reward_unit=rewards.first_unit(config),
        )

    def action(
        self, state: State, params: PyTree, observation: PyTree, dropout_key: Any = None
    ) -> jax.Array:
        actor = networks.actor(state.config, state.spec, params, self.actor)
        return jnp.tanh(actor(normalized(state, observation), dropout_key))

    def smoothed_action(self, state: State, observation: PyTree, noise: jax.Array) -> jax.Array:
        """The target actor's action, with clipped noise on it."""
        action = self.action(state, state.target_params["actor"], observation)
        spread, limit = state.config.target_noise, state.config.target_noise_clip
        action += jnp.clip(spread * noise.reshape(action.shape), -limit, limit)
        return jnp.clip(action, -1, 1)

    def q(
        self,
        state: State,
        params: PyTree,
        observation: PyTree,
        action: jax.Array,
        dropout_key: Any = None,
    ) -> jax.Array:
        critic = networks.critic(state.config, state.spec, params, self.critic)
        return critic((normalized(state, observation), action), dropout_key)[..., 0]

    def least_q(
        self, state: State, params: PyTree, observation: PyTree, action: jax.Array
    ) -> jax.Array:
        return jnp.minimum(*(self.q(state, params[n], observation, action) for n in _CRITICS))

    def critic_loss(
        self, params: PyTree, state: State, batch: Transition, target: jax.Array, dropout_key: Any
    ) -> tuple[jax.Array, jax.Array]:
        action = encode_action(state.spec.action, batch.action)
        q = self.q(state, params, batch.observation, action, dropout_key)
        return mean_loss(batch, optax.squared_error(q, target)), q

    def policy(self, state: State, explore: bool) -> Policy:
        actor = networks.actor(state.config, state.spec, state.params["actor"], self.actor)
        log_std = jnp.log(state.config.exploration_noise)
        return actors.ActorPolicy(actor, log_std, state.normalizer, state.spec, explore)


def update(
    state: _State,
    batch: Transition,
    noise: jax.Array | None,
    critic_target: Callable[..., Any],
    critic_loss: Callable[..., Any],
    actor_loss: Callable[..., Any],
) -> tuple[_State, Metrics]:
    """Steps the critics, and if it is their turn, the actor and the targets."""
    config, rate = state.config, optimizing.decayed(state)
    batch = check_transitions(state.spec, batch, needs=("action", "reward"))
    key, noise_key, actor_key, *critic_keys = draws.split(state.key, 5)
    noise = checked_noise(noise, noise_key, batch.action.shape)

    losses, qs, y = {}, {}, uncut(config, critic_target)(state, batch, noise)
    for name, q_key in zip(_CRITICS, critic_keys, strict=True):
        state, (losses[name], qs[name]) = descend(state, name, rate, critic_loss, batch, y, q_key)
    metrics = off_policy.critic_metrics(losses, qs, y)

    def step_actor(before: tuple[_State, jax.Array]) -> tuple[_State, jax.Array]:
        after, loss = descend(before[0], "actor", rate, actor_loss, batch, actor_key)
        return move_targets(after), loss

    left, due = countdown(state.until_actor, 1, config.actor_period)
    state, metrics["actor_loss"] = control.when(due > 0, step_actor, (state, jnp.float32(jnp.nan)))
    updates = optax.safe_increment(state.updates)
    return state.replace(updates=updates, until_actor=left, key=key), metrics
