"""XQC (Palenicek et al., 2025): SAC with batch normalisation, unit weights and bounded critics.

Each critic gives a softmax p over K returns zₖ, and Q is its mean. It takes (s, a) and (s′, a′) as
one batch, as does its target, so that both halves are normalised alike:

    p̄           = that of the target with the least Q̄(s′, a′)                      a′ ~ π(·|s′)
    tₖ          = r + γ · (1 − terminated) · (zₖ − α · log π(a′|s′))
    m           = p̄, with the mass of each tₖ shared between the two atoms around it
    the critics   minimise Σᵢ −Σₖ mₖ · log pᵢₖ(s, a)
    the actor     minimises α · log π(ã|s) − min Qᵢ(s, ã)                          ã ~ π(·|s)

The actor and α step once in `actor_period` updates. After each step, every unit's incoming weights
go back to length 1. A network uses its running statistics wherever it is not being fitted.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import configs, off_policy, optimizers, soft, states
from jaxrl.algorithms.parts.actions import check_continuous
from jaxrl.algorithms.parts.atoms import clipped_share, projected
from jaxrl.algorithms.parts.batches import canonical, checked_noise, mean_loss, per_row, td_target
from jaxrl.algorithms.parts.networks import Model
from jaxrl.algorithms.parts.optimizers import descend, update_targets
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import in_any_units, initializer
from jaxrl.networks.normalized import UnitMLP, with_unit_weights
from jaxrl.settings import setting
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "actor_loss", "buffer", "critic_loss", "init", "policy", "prepare",
    "q_values", "sampler", "temperature_loss", "update",
]  # fmt: skip


class Config(configs.OffPolicy, kw_only=True):
    """XQC's settings."""

    learning_rate: float = configs.learning_rate(1e-3)
    target_rate: float = configs.target_rate(0.01)
    temperature: float = configs.temperature(0.01)
    learn_temperature: bool = configs.learn_temperature(True)
    target_entropy: float | None = configs.target_entropy(
        None, doc="The entropy that α aims for; by default minus half the size of an action."
    )
    noise_correlation: float | None = configs.noise_correlation(None)
    num_critics: int = configs.num_critics(2)
    num_atoms: int = setting(51, "The number of atoms, K.", low=2, static=True)
    atom_range: float = setting(5.0, "They lie within ± this, in the learner's unit.", above=0)
    normalize_rewards: bool = configs.normalize_rewards(
        True, doc="Whether rewards are divided by a running size of the returns."
    )
    return_size: float = configs.return_size(1.5)
    actor_period: int = configs.actor_period(2, static=True)
    critic_hidden: tuple[int, ...] = configs.hidden(
        (128, 128), doc="The widths of the default critics' layers. The paper has (512,) * 4."
    )
    hidden: tuple[int, ...] = configs.hidden(
        (64, 64), doc="The widths of the default actor's layers. The paper has (256,) * 4."
    )
    batch_size: int = configs.batch_size(128)
    actor: nn.Module | None = configs.network("From observations to means, then their log σ.")
    critic: nn.Module | None = configs.network(
        "From (observations, actions in [−1, 1]) to K logits. Give it BatchNorm."
    )
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides(
        "critic_loss", "actor_loss", "temperature_loss"
    )

    def validate(self) -> None:
        super().validate()
        soft.validate(self)


class State(states.WithTargets):
    """All that the next update needs. Its `params` are as CrossQ's. The `critics` have targets."""

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    check_continuous("xqc", spec)
    key, actor_key, *critic_keys = draws.split(key, 2 + config.num_critics)
    state = State._blank(key, spec, config)
    each = zip(soft.critic_names(config), critic_keys, strict=True)
    critics = {name: _critic(state, None).init(critic_key) for name, critic_key in each}
    params = {"actor": _actor(state, None).init(actor_key), "critics": critics}
    return soft.init(state, params, ["critics"])


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the least of the critics' Q(s, a), for actions in the env's units."""
    return state.preprocessor.values(_least_q(state, (observation, soft.unit(state, action))))


@replaceable
def critic_loss(
    params: PyTree, state: State, batch: Transition, noise: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of all critics' `params`, and their metrics.

    `noise` is standard normal, and draws a′. Without a key, the running statistics are used.
    """
    batch, atoms = canonical(state, batch), _atoms(state.config)
    actor = _actor(state, state.params["actor"])
    action, log_prob = soft.draw(state, actor, batch.next_observation, noise)
    halves = (batch.observation, soft.unit(state, batch.action)), (batch.next_observation, action)
    both, rows = jax.tree.map(lambda *x: jnp.concatenate(x), *halves), len(action)

    later = _logits(state, state.target_params["critics"], both, dropout_key)[:, rows:]
    later = jax.nn.softmax(later)
    least = jnp.argmin(later @ atoms, axis=0, keepdims=True)
    later = jnp.take_along_axis(later, least[..., None], axis=0)[0]
    bonus = -soft.temperature(state) * log_prob[..., None]
    moved = td_target(state, batch, jnp.broadcast_to(atoms, later.shape) + bonus)
    target = projected(atoms, moved, later)

    log_probs = jax.nn.log_softmax(_logits(state, params, both, dropout_key)[:, :rows])
    losses = -jnp.sum(target[None] * log_probs, axis=-1).sum(axis=0)
    total = mean_loss(batch, losses)
    return total, {
        "loss": total / len(params),
        "q_value": jnp.mean(jnp.exp(log_probs) @ atoms),
        "clipped_share": clipped_share(atoms, moved, later),
        "priority": per_row(batch, losses / len(params)),
    }


@replaceable
def actor_loss(
    params: PyTree, state: State, batch: Transition, noise: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of the actor's `params`, and log π(ã|s)."""
    actor = _actor(state, params)
    action, log_prob = soft.draw(state, actor, batch.observation, noise, dropout_key)
    q = _least_q(state, (batch.observation, action))
    return mean_loss(batch, soft.temperature(state) * log_prob - q), log_prob


@replaceable
def temperature_loss(log_temperature: jax.Array, state: State, log_prob: jax.Array) -> jax.Array:
    """Returns the loss that raises α while the entropy is below its target."""
    return -log_temperature * (log_prob.mean() + soft.target_entropy(state, per_dimension=-0.5))


@in_any_units
def update(
    state: State, batch: Transition, *, noise: jax.Array | None = None
) -> tuple[State, Metrics]:
    """Steps the critics; if it is their turn, the actor and α; and then moves the targets.

    Args:
        state: The state to go on from.
        batch: Transitions, with actions in the env's units.
        noise: The standard normal draws for a′ and then for ã, of shape (2, *batch.action.shape),
            in place of the state's own.

    Metrics: `loss`, the critics' mean; `q_value`; `clipped_share`, of the targets that lie past
    the atoms; `priority`, each row's loss; and SAC's for the actor and α.
    """
    key, noise_key, actor_key, critic_key = draws.split(state.key, 4)
    next_noise, noise = checked_noise(noise, noise_key, (2, *batch.action.shape))
    rate = optimizers.learning_rate(state)

    def step(state: State, name: str, loss: Any, *args: Any) -> tuple[State, Any]:
        state, result = descend(state, name, rate, loss, batch, *args)
        rescaled = {name: with_unit_weights(state.params[name])}
        return state.replace(params=state.params | rescaled), result

    def step_actor(state: State) -> tuple[State, Metrics]:
        state, (loss, log_prob) = step(state, "actor", actor_loss, noise, actor_key)
        state, own = soft.step_temperature(state, rate, temperature_loss, log_prob)
        return state, own | {"actor_loss": loss, "entropy": -log_prob.mean()}

    state, (_, metrics) = step(state, "critics", critic_loss, next_noise, critic_key)
    state, of_actor = optimizers.delayed(state, step_actor)
    return soft.finished(update_targets(state), key, metrics | of_actor)


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the squashed mean, or with `explore` the one that samples."""
    return soft.policy(state, _actor(state, state.params["actor"]), explore)


buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = states.prepare


def _least_q(state: State, inputs: PyTree) -> jax.Array:
    probs = jax.nn.softmax(_logits(state, state.params["critics"], inputs))
    return (probs @ _atoms(state.config)).min(axis=0)


def _logits(state: State, critics: PyTree, inputs: PyTree, key: Any = None) -> jax.Array:
    """Each critic's, along a first axis. With a key, they are in training mode."""
    keys = [None if key is None else draws.fold_in(key, i) for i in range(len(critics))]
    each = zip(critics.values(), keys, strict=True)
    return jnp.stack([_critic(state, weights)(*inputs, key=own) for weights, own in each])


def _atoms(config: Config) -> jax.Array:
    return config.atom_range * jnp.linspace(-1, 1, config.num_atoms, dtype=jnp.float32)


def _actor(state: State, params: PyTree) -> Model:
    return soft.actor(state, params, UnitMLP)


def _critic(state: State, params: PyTree) -> Model:
    config = state.config
    module = UnitMLP(config.critic_hidden, config.num_atoms)
    return soft.critic(state, params, config.num_atoms, lambda *_: module)
