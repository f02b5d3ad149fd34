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
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers.checks import check_choice, check_number, check_scalars
from jaxrl.algorithms.parts import actors, imitation, schedules, supervised
from jaxrl.algorithms.parts.batches import future, mean_loss
from jaxrl.algorithms.parts.imitation import Batch, descend
from jaxrl.algorithms.parts.normalizing import Normalizer, input_spaces, inputs, prepared
from jaxrl.data import Episodes, TripleSampler
from jaxrl.networks import MLP
from jaxrl.networks.function import Function
from jaxrl.settings import Settings, as_arrays, static
from jaxrl.types import Discrete, Metrics, Policy, PyTree, Sampler, Spec, Transition

__all__ = [
    "DATASETS",
    "Config",
    "State",
    "actor_loss",
    "backward_loss",
    "conjugate",
    "diagnose",
    "forward_loss",
    "init",
    "initial_loss",
    "orthogonal_part",
    "policy",
    "prepare",
    "sampler",
    "update",
    "values",
]

DATASETS = {"offline": "actions", "expert": "observations"}

_TWINS = ("v1", "v2")
_TRIPLE = ("next_observation", "next_next_observation", "terminated")


class Config(Settings, kw_only=True):
    """DILO's settings.

    Attributes:
        learning_rate: The rate of the values and the baseline.
        actor_learning_rate: The actor's first rate.
        decay_updates: If set, the actor's rate falls along a cosine over this many updates.
        decay_to: The share of that rate that is left afterwards.
        discount: γ.
        target_rate: How far the targets move after each update.
        divergence_weight: λ.
        expert_share: β, the expert's share of the mixture that is matched.
        backward_weight: η.
        inverse_temperature: τ. The higher it is, the more the actor prefers high scores.
        advantage_weight: κ, in relative scores.
        max_weight: The cap on the actor's weights.
        weighting: Whether scores are relative to the batch and to a baseline, or are the values.
        terminals: Whether the sampler yields the steps that terminated.
        normalize_observations: Whether inputs are standardised by the offline data's statistics.
        optimizer: A function from a learning rate to an optax optimiser.
        hidden: The widths of each default network's hidden layers.
        actor: A Flax module from observations to actions before their tanh, or to logits.
        value: A Flax module from the pair (observations, next observations) to one value.
        baseline: A Flax module from observations to one value, for relative scores.
        batch_size: Rows per update from each of the two datasets.
    """

    learning_rate: float = 3e-4
    actor_learning_rate: float = 1e-3
    decay_updates: int | None = 1_000_000
    decay_to: float = 0.0
    discount: float = 0.99
    target_rate: float = 0.005
    divergence_weight: float = 0.8
    expert_share: float = 0.5
    backward_weight: float = 0.5
    inverse_temperature: float = 4.0
    advantage_weight: float = 1 / 3
    max_weight: float = 10_000.0
    weighting: Literal["relative", "absolute"] = static(default="relative")
    terminals: bool = static(default=True)
    normalize_observations: bool = static(default=True)
    optimizer: Callable[..., optax.GradientTransformation] = static(default=optax.adam)
    hidden: tuple[int, ...] = static(default=(256, 256))
    actor: nn.Module | None = static(default=None)
    value: nn.Module | None = static(default=None)
    baseline: nn.Module | None = static(default=None)
    batch_size: int = static(default=1024)

    def validate(self) -> None:
        imitation.check_settings(self, networks=("actor", "value", "baseline"))
        for name in ("divergence_weight", "expert_share"):
            check_number(name, getattr(self, name), high=1, above=0)
        check_number("backward_weight", self.backward_weight, 0)
        check_choice("terminals", self.terminals, (True, False))
        if self.baseline is not None and self.weighting != "relative":
            raise ValueError("baseline is a network that is used only with weighting='relative'")


class State(struct.PyTreeNode):
    """All that the next update needs.

    Attributes:
        params: The `value`, with its twins `v1` and `v2`; the `actor`; and any `baseline`.
        target_params: The targets of `v1` and `v2`.
        optimizer_state: An optimiser's state for each entry of `params`.
        normalizer: The observations' `mean` and `std`. It changes nothing until `prepare`.
        updates: Updates made. It stops at 2³¹ − 1.
        key: The source of dropout.
    """

    config: Config
    params: dict[str, PyTree]
    target_params: dict[str, PyTree]
    optimizer_state: dict[str, optax.OptState]
    normalizer: Normalizer
    updates: jax.Array
    key: jax.Array
    spec: Spec = struct.field(pytree_node=False)


def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update, and before `prepare`. The targets start as copies."""
    if not isinstance(config, Config):
        raise TypeError(f"config must be a dilo.Config, got {config!r}")
    supervised.check_spaces("dilo", spec)
    check_scalars("config", config)
    return _init(key, spec, as_arrays(config))


@jax.jit
def _init(key: jax.Array, spec: Spec, config: Config) -> State:
    key, actor_key, baseline_key, *keys = jax.random.split(key, 5)
    twins = {name: _value(config, spec, None).init(k) for name, k in zip(_TWINS, keys, strict=True)}
    params = {"value": twins, "actor": _actor(config, spec, None).init(actor_key)}
    if config.weighting == "relative":
        params["baseline"] = _baseline(config, spec, None).init(baseline_key)
    optimizer = config.optimizer(config.learning_rate)
    return State(
        config=jax.tree.map(jnp.copy, config),
        params=params,
        target_params=jax.tree.map(jnp.copy, twins),
        optimizer_state={name: as_arrays(optimizer.init(part)) for name, part in params.items()},
        normalizer=Normalizer.neutral(spec),
        updates=jnp.int32(0),
        key=key,
        spec=spec,
    )


def prepare(state: State, data: Mapping[str, Episodes]) -> State:
    """Takes the offline observations' statistics, if `normalize_observations`."""
    return cast(State, prepared(state, imitation.checked_data("dilo", data, DATASETS)["offline"]))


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


def forward_loss(
    params: PyTree, state: State, batch: Batch, dropout_key: jax.Array | None = None
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Returns L_f for both twins' `params`, and each part's Vᵢ(s, s′)."""
    residuals, v = {}, {}
    for part, rows in batch.items():
        later = _twins(state, state.target_params, _second_pair(rows)).min(axis=0)
        v[part] = _twins(state, params, _first_pair(rows), dropout_key)
        residuals[part] = future(rows, state.config.discount, later)[None] - v[part]
    return _divergence(state.config, batch, residuals), v


def backward_loss(
    params: PyTree, state: State, batch: Batch, dropout_key: jax.Array | None = None
) -> jax.Array:
    """Returns L_b for both twins' `params`."""
    residuals = {}
    for part, rows in batch.items():
        now = _twins(state, state.target_params, _first_pair(rows)).min(axis=0)
        later = _twins(state, params, _second_pair(rows), dropout_key)
        residuals[part] = jnp.stack([future(rows, state.config.discount, v) - now for v in later])
    return state.config.backward_weight * _divergence(state.config, batch, residuals)


def initial_loss(
    params: PyTree, state: State, batch: Batch, dropout_key: jax.Array | None = None
) -> jax.Array:
    """Returns L_0 for both twins' `params`."""
    v = _twins(state, params, _first_pair(batch["offline"]), dropout_key)
    return (1 - state.config.divergence_weight) * mean_loss(batch["offline"], v.mean(axis=0))


def orthogonal_part(gradient: PyTree, other: PyTree) -> PyTree:
    """Returns `gradient` less its projection on `other`, each taken as one flat vector."""
    along = optax.tree.vdot(gradient, other) / jnp.maximum(optax.tree.vdot(other, other), 1e-10)
    return optax.tree.add_scale(gradient, -along, other)


def actor_loss(
    params: PyTree,
    state: State,
    offline: Transition,
    weights: jax.Array,
    dropout_key: jax.Array | None = None,
) -> jax.Array:
    """Returns the loss of the actor's `params`: each row's squared error, times its weight."""
    space, seen = state.spec.action, inputs(state, offline.observation)
    outputs = _actor(state.config, state.spec, params)(seen, dropout_key)
    if isinstance(space, Discrete):
        return mean_loss(offline, weights * actors.cross_entropy(state.spec, outputs, offline))
    errors = jnp.tanh(outputs) - supervised.encode_action(space, offline.action)
    return mean_loss(offline, weights * jnp.square(errors).sum(axis=-1))


def update(state: State, batch: Batch) -> tuple[State, Metrics]:
    """Steps the values, any baseline and the actor in turn, and then moves the targets.

    Metrics: see the manual's page. `loss` is the values'.
    """
    batch = imitation.checked_batch(state.spec, batch, offline=(*_TRIPLE, "action"), expert=_TRIPLE)
    config, offline = state.config, batch["offline"]
    key, value_key, baseline_key, actor_key = jax.random.split(state.key, 4)

    # L_f and L_0 make the same forward pass over the offline rows, which XLA computes once.
    arguments = state.params["value"], state, batch, value_key
    (l_f, before), g_f = jax.value_and_grad(forward_loss, has_aux=True)(*arguments)
    l_b, g_b = jax.value_and_grad(backward_loss)(*arguments)
    l_0, g_0 = jax.value_and_grad(initial_loss)(*arguments)
    state = imitation.step(state, "value", optax.tree.add(g_f, orthogonal_part(g_b, g_f), g_0))

    scores = v = values(state, *_first_pair(offline))
    if config.weighting == "relative":
        state, (_, advantage) = descend(state, "baseline", _baseline_loss, offline, v, baseline_key)
        scores = imitation.relative_scores(config, v, advantage)
    weights = imitation.capped_weights(config, scores)
    state, policy_loss = descend(state, "actor", actor_loss, offline, weights, actor_key)

    state = state.replace(
        target_params=schedules.mix(state.target_params, state.params["value"], config.target_rate),
        updates=schedules.count(state.updates, 1),
        key=key,
    )
    metrics = imitation.weight_metrics(config, weights)
    metrics["actor_loss"] = metrics["policy_loss"] = policy_loss
    metrics["loss"] = metrics["value_loss"] = metrics["v_loss"] = (l_f + l_b) / 2 + l_0
    metrics["expert_v_val"], metrics["replay_v_val"] = (
        before["expert"].mean(),
        before["offline"].mean(),
    )
    for name, rows in (("v_val", before["offline"].mean(axis=0)), ("pol_weight", weights)):
        groups = f"unseen_expert_{name}", f"unseen_replay_{name}"
        metrics.update(zip(groups, imitation.by_mark(offline, rows), strict=True))
    return state, metrics


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the policy. With `explore`, it samples discrete actions."""
    actor = _actor(state.config, state.spec, state.params["actor"])
    return actors.ActorPolicy(actor, None, state.normalizer, state.spec, explore)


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
    seen = inputs(state, offline.observation)
    advantage = v - _baseline(state.config, state.spec, params)(seen, dropout_key)[..., 0]
    return mean_loss(offline, jnp.square(advantage)), advantage


def _first_pair(rows: Transition) -> tuple[PyTree, PyTree]:
    return rows.observation, rows.next_observation


def _second_pair(rows: Any) -> tuple[PyTree, PyTree]:
    return rows.next_observation, rows.next_next_observation


def _twins(
    state: State, params: PyTree, pair: tuple[PyTree, PyTree], dropout_key: Any = None
) -> jax.Array:
    twins = [_value(state.config, state.spec, params[name]) for name in _TWINS]
    seen = tuple(inputs(state, observation) for observation in pair)
    return imitation.side_by_side(twins, seen, dropout_key)


def _baseline(config: Config, spec: Spec, params: PyTree) -> Function:
    spaces = input_spaces(spec)
    return actors.network("baseline", params, config.baseline, MLP(config.hidden, 1), spaces)


def _actor(config: Config, spec: Spec, params: PyTree) -> Function:
    default = MLP(config.hidden, supervised.action_size(spec.action))
    return actors.network("actor", params, config.actor, default, input_spaces(spec))


def _value(config: Config, spec: Spec, params: PyTree) -> Function:
    spaces = (input_spaces(spec),) * 2
    return actors.network("value", params, config.value, MLP(config.hidden, 1), spaces)
