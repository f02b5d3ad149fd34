"""DILO (Sikchi et al., 2024): imitation from an expert's observations, and unlabelled data.

Twin values Vᵢ score a pair of observations, and V̄ is the lesser of their targets. With
g = γ · (1 − terminated), and f* the conjugate of the χ² divergence:

    D(y) = λ · [ β · mean f*(y) on the expert's rows + (1 − β) · mean (f*(y) − y) on the offline ]
    L_f  = D(g · V̄(s′, s″) − Vᵢ(s, s′))
    L_b  = η · D(g · Vᵢ(s′, s″) − V̄(s, s′))
    L_0  = (1 − λ) · mean Vᵢ(s, s′) on the offline rows

The values step along ∇L_f + ∇L_0 + the part of ∇L_b that is orthogonal to ∇L_f. The actor then
clones the offline actions with weights min(exp(τ · score), cap), and the targets move. With V the
lesser of the new twins, the score is

    "absolute":  V(s, s′)                                    as in the paper
    "relative":  z(V(s, s′)) + κ · z(V(s, s′) − b(s))        where z standardises over the batch

The baseline b is fitted to V by least squares, so the second term compares actions in one state.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl.algorithms.parts import actors, configs, imitation, networks, optimizers, states
from jaxrl.algorithms.parts.actions import check_clonable
from jaxrl.algorithms.parts.batches import future, mean_loss
from jaxrl.algorithms.parts.imitation import Batch
from jaxrl.algorithms.parts.networks import Model
from jaxrl.algorithms.parts.optimizers import descend, update_targets
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import initializer
from jaxrl.data import Episodes, TripleSampler
from jaxrl.settings import setting
from jaxrl.types import Discrete, Metrics, Policy, PyTree, Sampler, Spec, Transition

__all__ = [
    "DATASETS", "Config", "State", "actor_loss", "backward_loss", "conjugate", "diagnose",
    "forward_loss", "init", "initial_loss", "orthogonal_part", "policy", "prepare", "sampler",
    "update", "values",
]  # fmt: skip

DATASETS = {"offline": "actions", "expert": "observations"}

_TWINS = ("v1", "v2")
_TRIPLE = ("next_observation", "next_next_observation", "terminated")


class Config(configs.Imitation, kw_only=True):
    """DILO's settings."""

    divergence_weight: float = setting(0.8, "The divergence's weight, λ.", above=0, high=1)
    expert_share: float = setting(0.5, "The expert's share of the mixture, β.", above=0, high=1)
    backward_weight: float = setting(0.5, "The backward gradient's weight, η.", low=0)
    terminals: bool = setting(True, "Whether the steps that terminated are drawn.", static=True)
    actor: nn.Module | None = configs.network(
        "From observations to logits, or to actions before a tanh."
    )
    value: nn.Module | None = configs.network("From (observations, next observations) to a value.")
    baseline: nn.Module | None = configs.network(
        "From observations to a value, for relative scores."
    )
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides(
        "forward_loss", "backward_loss", "initial_loss", "actor_loss"
    )

    def validate(self) -> None:
        super().validate()
        if self.baseline is not None and self.weighting != "relative":
            raise ValueError("baseline is a network that is used only with weighting='relative'")


class State(states.WithTargets):
    """All that the next update needs.

    Attributes:
        params: The `value`, with its twins `v1` and `v2`; the `actor`; and any `baseline`.
        target_params: The targets of `v1` and `v2`.
    """

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update, and before `prepare`. The targets start as copies."""
    check_clonable("dilo", spec)
    key, actor_key, baseline_key, *keys = draws.split(key, 5)
    state = State._blank(key, spec, config)
    twins = {name: _value(state, None).init(k) for name, k in zip(_TWINS, keys, strict=True)}
    params = {"value": twins, "actor": actors.model(state, None).init(actor_key)}
    if config.weighting == "relative":
        params["baseline"] = _baseline(state, None).init(baseline_key)
    return optimizers.init_each(state, params).replace(target_params=twins)


def prepare(state: State, data: Mapping[str, Episodes]) -> Any:
    """Takes the offline observations' statistics, if `normalize_observations`."""
    offline = imitation.checked_data("dilo", data, DATASETS)["offline"]
    return states.prepare(state, offline)


def sampler(config: Config, data: Mapping[str, Episodes]) -> Sampler:
    """Returns the paired batches of Triples that it learns from."""
    data = imitation.checked_data("dilo", data, DATASETS)
    triples = functools.partial(
        TripleSampler, batch_size=config.batch_size, terminals=config.terminals
    )
    return imitation.paired(data, offline=triples, expert=triples)


def values(state: State, observation: PyTree, next_observation: PyTree) -> jax.Array:
    """Returns min Vᵢ(s, s′): higher where a step leads on to what the expert did."""
    return _twins(state, state.params["value"], (observation, next_observation)).min(axis=0)


def conjugate(y: jax.Array) -> jax.Array:
    """Returns f*(y) for the χ² divergence, over ratios of densities that are not negative."""
    ratio = jnp.maximum(y / 2 + 1, 0)
    return y * ratio - (ratio - 1) ** 2


@replaceable
def forward_loss(
    params: PyTree, state: State, batch: Batch, dropout_key: Any = None
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Returns L_f for both twins' `params`, and each part's Vᵢ(s, s′)."""
    residuals, v = {}, {}
    for part, rows in batch.items():
        later = _twins(state, state.target_params, _second_pair(rows)).min(axis=0)
        v[part] = _twins(state, params, _first_pair(rows), dropout_key)
        residuals[part] = future(rows, state.config.discount, later)[None] - v[part]
    return _divergence(state.config, batch, residuals), v


@replaceable
def backward_loss(params: PyTree, state: State, batch: Batch, dropout_key: Any = None) -> jax.Array:
    """Returns L_b for both twins' `params`."""
    residuals = {}
    for part, rows in batch.items():
        now = _twins(state, state.target_params, _first_pair(rows)).min(axis=0)
        later = _twins(state, params, _second_pair(rows), dropout_key)
        residuals[part] = jnp.stack([future(rows, state.config.discount, v) - now for v in later])
    return state.config.backward_weight * _divergence(state.config, batch, residuals)


@replaceable
def initial_loss(params: PyTree, state: State, batch: Batch, dropout_key: Any = None) -> jax.Array:
    """Returns L_0 for both twins' `params`."""
    v = _twins(state, params, _first_pair(batch["offline"]), dropout_key)
    return (1 - state.config.divergence_weight) * mean_loss(batch["offline"], v.mean(axis=0))


def orthogonal_part(gradient: PyTree, other: PyTree) -> PyTree:
    """Returns `gradient` less its projection on `other`, each taken as one flat vector."""
    along = optax.tree.vdot(gradient, other) / jnp.maximum(optax.tree.vdot(other, other), 1e-10)
    return optax.tree.add_scale(gradient, -along, other)


@replaceable
def actor_loss(
    params: PyTree, state: State, offline: Transition, weights: jax.Array, dropout_key: Any = None
) -> jax.Array:
    """Returns the loss of the actor's `params`: each row's squared error, times its weight."""
    space = state.spec.action
    outputs = actors.model(state, params)(offline.observation, key=dropout_key)
    if isinstance(space, Discrete):
        return mean_loss(offline, weights * actors.cross_entropy(state.spec, outputs, offline))
    errors = jnp.tanh(outputs) - space._as_vector(offline.action)
    return mean_loss(offline, weights * jnp.square(errors).sum(axis=-1))


def update(state: State, batch: Batch) -> tuple[State, Metrics]:
    """Steps the values, any baseline and the actor in turn, and then moves the targets.

    Metrics: see the manual's page. `loss` is the values'.
    """
    batch = imitation.checked_batch(state.spec, batch, offline=(*_TRIPLE, "action"), expert=_TRIPLE)
    config, offline = state.config, batch["offline"]
    rate, actor_rate = optimizers.learning_rate(state), optimizers.actor_learning_rate(state)
    key, value_key, baseline_key, actor_key = draws.split(state.key, 4)

    # L_f and L_0 make the same forward pass over the offline rows, which XLA computes once.
    twins, arguments = state.params["value"], (state, batch, value_key)
    g_f, (l_f, before), moved = optimizers.gradient(forward_loss, twins, *arguments)
    g_b, l_b, _ = optimizers.gradient(backward_loss, twins, *arguments)
    g_0, l_0, _ = optimizers.gradient(initial_loss, twins, *arguments)
    gradient = optax.tree.add(g_f, orthogonal_part(g_b, g_f), g_0)
    state = optimizers.step(state, "value", rate, moved, gradient)

    scores = v = values(state, *_first_pair(offline))
    if config.weighting == "relative":
        state, (_, advantage) = descend(
            state, "baseline", rate, _baseline_loss, offline, v, baseline_key
        )
        scores = imitation.relative_scores(config, v, advantage)
    weights = imitation.capped_weights(config, scores)
    state, loss = descend(state, "actor", actor_rate, actor_loss, offline, weights, actor_key)

    state = update_targets(state, state.params["value"])
    state = state.replace(updates=optax.safe_increment(state.updates), key=key)
    metrics = imitation.weight_metrics(config, weights)
    metrics |= {"loss": (l_f + l_b) / 2 + l_0, "actor_loss": loss}
    metrics |= {"expert_v_val": before["expert"].mean(), "replay_v_val": before["offline"].mean()}
    for name, rows in (("v_val", before["offline"].mean(axis=0)), ("pol_weight", weights)):
        groups = f"unseen_expert_{name}", f"unseen_replay_{name}"
        metrics.update(zip(groups, imitation.by_mark(offline, rows), strict=True))
    return state, metrics


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy. With `explore`, it samples discrete actions."""
    actor = actors.model(state, state.params["actor"])
    return actors.ActorPolicy(actor, None, state.spec, explore)


def diagnose(config: Config, metrics: Mapping[str, Any]) -> list[str]:
    """Says what is wrong, by the means of some updates' metrics. `train` warns of each finding."""
    return imitation.weight_findings(config, metrics)


def _divergence(config: Config, batch: Batch, y: Mapping[str, jax.Array]) -> jax.Array:
    expert = mean_loss(batch["expert"], conjugate(y["expert"]).mean(axis=0))
    offline = mean_loss(batch["offline"], (conjugate(y["offline"]) - y["offline"]).mean(axis=0))
    mixed = config.expert_share * expert + (1 - config.expert_share) * offline
    return config.divergence_weight * mixed


def _baseline_loss(
    params: PyTree, state: State, offline: Transition, v: jax.Array, dropout_key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    advantage = v - _baseline(state, params)(offline.observation, key=dropout_key)[..., 0]
    return mean_loss(offline, jnp.square(advantage)), advantage


def _first_pair(rows: Transition) -> tuple[PyTree, PyTree]:
    return rows.observation, rows.next_observation


def _second_pair(rows: Any) -> tuple[PyTree, PyTree]:
    return rows.next_observation, rows.next_next_observation


def _twins(
    state: State, params: PyTree, pair: tuple[PyTree, PyTree], dropout_key: Any = None
) -> jax.Array:
    twins = [_value(state, params[name]) for name in _TWINS]
    later = state.preprocessor(pair[1])
    return imitation.side_by_side(twins, pair[0], later, dropout_key=dropout_key)


def _baseline(state: State, params: PyTree) -> Model:
    return networks.model(state, "baseline", state.config.baseline, params)


def _value(state: State, params: PyTree) -> Model:
    later = state.preprocessor._row()
    return networks.model(state, "value", state.config.value, params, others=(later,))
