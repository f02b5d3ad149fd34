"""ReCOIL (Sikchi et al., 2024): imitation from an expert's actions, and unlabelled data.

This is the rule of the authors' released code, which differs from their paper's objective. Q̄ is
the lesser of two target critics, R = 2 / (1 − γ), and each step sees what the earlier ones did:

    the value     minimises e^x − x − 1 on the offline rows      x = (Q̄(s, a) − V(s)) / τ
    the actor     minimises −min(e^(α · score), cap) · log π(a|s) on the offline rows
    each critic   minimises ½ (Qᵢ − R)² on the expert's rows, and ½ (Qᵢ − y)² on the offline ones,
                  where y = −2 + γ · V(s′), and V(s′) is −R after a termination
    the targets   move towards the critics

With A = Q̄(s, a) − V(s), the score is

    "absolute":  A                                           as in the released code
    "relative":  z(Q̄(s, a)) + κ · z(A)                       where z standardises over the batch
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import actors, configs, imitation, networks, optimizers, states
from jaxrl.algorithms.parts.actions import check_clonable
from jaxrl.algorithms.parts.batches import mean_loss
from jaxrl.algorithms.parts.imitation import Batch
from jaxrl.algorithms.parts.networks import Model
from jaxrl.algorithms.parts.optimizers import descend, update_targets
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import initializer
from jaxrl.data import Episodes, TransitionSampler
from jaxrl.data.sampling.samplers import ActionSampler
from jaxrl.networks.mlp import OrthogonalMLP
from jaxrl.settings import setting
from jaxrl.types import Metrics, Policy, PyTree, Sampler, Spec, Transition

__all__ = [
    "DATASETS", "Config", "State", "actor_loss", "critic_loss", "critic_target", "diagnose", "init",
    "policy", "prepare", "q_values", "sampler", "update", "value_loss",
]  # fmt: skip

DATASETS = {"offline": "actions", "expert": "actions"}

_TWINS = ("q1", "q2")
# In effect each of the expert's steps earns this, and each other step loses it.
_REWARD = 2.0
_MAX_EXPONENT = 7.0


class Config(configs.Imitation, kw_only=True):
    """ReCOIL's settings."""

    discount: float = configs.discount(0.99, doc="The discount factor, γ. It cannot be 1 itself.")
    value_temperature: float = setting(
        20.0,
        "V's temperature, τ. The lower it is, the nearer V is to the best Q, and the less stable.",
        above=0,
    )
    value_layer_norm: bool = setting(False, "Whether the default V has layer norms.", static=True)
    actor_dropout: float = configs.dropout(0.0, doc="The default actor's dropout.", static=True)
    hidden: tuple[int, ...] = configs.hidden(
        (256, 256), doc="The widths of each default network's ReLU layers, which start orthogonal."
    )
    actor: nn.Module | None = configs.network(
        "From observations to logits, or to means before a tanh."
    )
    critic: nn.Module | None = configs.network(
        "From (observations, actions that are one-hot or in [−1, 1]) to a value."
    )
    value: nn.Module | None = configs.network("From observations to a value.")
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides(
        "value_loss", "actor_loss", "critic_target", "critic_loss"
    )

    def validate(self) -> None:
        super().validate()
        is_known = not isinstance(self.discount, jax.core.Tracer)
        if is_known and np.any(np.float32(self.discount) == 1):
            raise ValueError("discount must be below 1: the expert's value is 2 / (1 − discount)")
        for option, name in (("value_layer_norm", "value"), ("actor_dropout", "actor")):
            if getattr(self, option) and getattr(self, name) is not None:
                raise ValueError(f"{option} is for the default network, but {name} is your own")


class State(states.WithTargets):
    """All that the next update needs.

    Attributes:
        params: The `value` network; the `critic`, with `q1` and `q2`; and the `actor`, with its
            `network` and, for continuous actions, `log_std`.
        target_params: The targets of `q1` and `q2`.
    """

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update, and before `prepare`. The targets start as copies."""
    check_clonable("recoil", spec)
    key, actor_key, value_key, *keys = draws.split(key, 5)
    state = State._blank(key, spec, config)
    twins = {n: _critic(state, None).init(k) for n, k in zip(_TWINS, keys, strict=True)}
    actor = actors.with_log_std(spec, _actor(state, None).init(actor_key))
    params = {"value": _value(state, None).init(value_key), "critic": twins, "actor": actor}
    return optimizers.init_each(state, params).replace(target_params=twins)


def prepare(state: State, data: Mapping[str, Episodes]) -> Any:
    """Takes the offline observations' statistics, if `normalize_observations`."""
    offline = imitation.checked_data("recoil", data, DATASETS)["offline"]
    return states.prepare(state, offline)


def sampler(config: Config, data: Mapping[str, Episodes]) -> Sampler:
    """Returns the paired batches that it learns from. The expert's have no next observations."""
    return imitation.paired(
        imitation.checked_data("recoil", data, DATASETS),
        offline=functools.partial(TransitionSampler, batch_size=config.batch_size),
        expert=functools.partial(ActionSampler, batch_size=config.batch_size),
    )


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the lesser of the critics' Q(s, a), for actions in the env's units."""
    return _twins(state, state.params["critic"], observation, action).min(axis=0)


@replaceable
def value_loss(
    params: PyTree, state: State, batch: Batch, q: Mapping[str, jax.Array], dropout_key: Any = None
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Returns the Gumbel loss of the value network's `params`, and V(s). `q` is each part's Q̄."""
    v = {part: _v(state, params, batch[part].observation, dropout_key) for part in batch}
    z = {p: jnp.minimum((q[p] - v[p]) / state.config.value_temperature, _MAX_EXPONENT) for p in v}
    # The loss is scaled by e^−m, which is all that the expert's rows have a say in.
    m = jax.lax.stop_gradient(jnp.maximum(_joined(z).max(), -1))
    losses = jnp.exp(z["offline"] - m) - (z["offline"] + 1) * jnp.exp(-m)
    return mean_loss(batch["offline"], losses), v


@replaceable
def actor_loss(
    params: PyTree, state: State, offline: Transition, weights: jax.Array, dropout_key: Any = None
) -> jax.Array:
    """Returns the loss of the actor's `params`: −log π(a|s), times each row's weight."""
    actor = _actor(state, params["network"])
    outputs = actor(offline.observation, key=dropout_key)
    return mean_loss(offline, weights * actors.cloning_losses(state.spec, params, outputs, offline))


@replaceable
def critic_target(state: State, offline: Transition) -> jax.Array:
    """Returns y."""
    discount = state.config.discount if offline.discount is None else offline.discount
    later = _v(state, state.params["value"], offline.next_observation)
    return discount * jnp.where(offline.terminated, -_expert_value(state.config), later) - _REWARD


@replaceable
def critic_loss(
    params: PyTree, state: State, batch: Batch, target: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Returns the summed loss of both critics' `params`, and each part's Qᵢ(s, a)."""
    targets = {"offline": target[None], "expert": _expert_value(state.config)}
    q = {p: _twins(state, params, b.observation, b.action, dropout_key) for p, b in batch.items()}
    losses = [mean_loss(batch[p], jnp.square(q[p] - targets[p]).sum(axis=0)) / 2 for p in q]
    return losses[0] + losses[1], q


def update(state: State, batch: Batch) -> tuple[State, Metrics]:
    """Steps the value network, the actor and the critics in turn, and then moves the targets.

    Metrics: see the manual's page. `loss` is the critics'.
    """
    needs = ("action", "next_observation", "terminated")
    batch = imitation.checked_batch(state.spec, batch, offline=needs, expert=["action"])
    config, offline = state.config, batch["offline"]
    rate, actor_rate = optimizers.learning_rate(state), optimizers.actor_learning_rate(state)
    key, value_key, actor_key, critic_key = draws.split(state.key, 4)

    q_bar = {
        part: _twins(state, state.target_params, rows.observation, rows.action).min(axis=0)
        for part, rows in batch.items()
    }
    state, (v_loss, v) = descend(state, "value", rate, value_loss, batch, q_bar, value_key)

    # The expert's rows follow the offline ones here, for the metrics alone.
    rows = len(q_bar["offline"])
    new_v = {part: _v(state, state.params["value"], batch[part].observation) for part in batch}
    scores = advantage = _joined(q_bar) - _joined(new_v)
    if config.weighting == "relative":
        scores = imitation.relative_scores(config, _joined(q_bar), advantage, rows)
    weights = imitation.capped_weights(config, scores)
    state, pi_loss = descend(
        state, "actor", actor_rate, actor_loss, offline, weights[:rows], actor_key
    )

    target = critic_target(state, offline)
    state, (q_loss, q) = descend(state, "critic", rate, critic_loss, batch, target, critic_key)
    state = update_targets(state, state.params["critic"])
    state = state.replace(updates=optax.safe_increment(state.updates), key=key)

    metrics = {"loss": q_loss, "value_loss": v_loss, "actor_loss": pi_loss}
    metrics["q1"], metrics["q2"] = _joined(q).mean(axis=1)
    metrics |= {"v": _joined(v).mean(), "adv": advantage.mean(), "clipped_adv": weights.mean()}
    for name, values in (("v", v["offline"]), ("q", q["offline"][0])):
        groups = f"unseen_{name}_expert", f"unseen_{name}_suboptimal"
        metrics.update(zip(groups, imitation.by_mark(offline, values), strict=True))
    return state, metrics | imitation.weight_metrics(config, weights[:rows])


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy that takes the mean action, or with `explore` the one that samples."""
    params = state.params["actor"]
    actor = _actor(state, params["network"])
    return actors.ActorPolicy(actor, actors.log_std(params), state.spec, explore)


def diagnose(config: Config, metrics: Mapping[str, Any]) -> list[str]:
    """Says what is wrong, by the means of some updates' metrics. `train` warns of each finding."""
    findings = imitation.weight_findings(config, metrics)
    if metrics["v"] > 1.5 * _expert_value(config):
        findings.append(
            "the values have risen far above the expert's, 2 / (1 − discount), so they are "
            "diverging; raise config.value_temperature"
        )
    return findings


def _expert_value(config: Config) -> Any:
    return _REWARD / (1 - config.discount)


def _joined(parts: Mapping[str, jax.Array]) -> jax.Array:
    return jnp.concatenate([parts[part] for part in imitation.PARTS], axis=-1)


def _v(state: State, params: PyTree, observation: PyTree, dropout_key: Any = None) -> jax.Array:
    return _value(state, params)(observation, key=dropout_key)[..., 0]


def _twins(
    state: State, params: PyTree, observation: PyTree, action: Any, dropout_key: Any = None
) -> jax.Array:
    twins = [_critic(state, params[name]) for name in _TWINS]
    action = state.spec.action._as_vector(action)
    return imitation.side_by_side(twins, observation, action, dropout_key=dropout_key)


def _actor(state: State, params: PyTree) -> Model:
    default = functools.partial(OrthogonalMLP, dropout=state.config.actor_dropout)
    return actors.model(state, params, default)


def _critic(state: State, params: PyTree) -> Model:
    return networks.critic(state, params, OrthogonalMLP)


def _value(state: State, params: PyTree) -> Model:
    default = functools.partial(OrthogonalMLP, layer_norm=state.config.value_layer_norm)
    return networks.model(state, "value", state.config.value, params, default=default)
