"""What SAC and its successors share: the state, the temperature, the actor and the critics."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_number
from jaxrl.algorithms.parts import feature_typing, networks, off_policy, optimizing
from jaxrl.algorithms.parts.overriding import replaceable
from jaxrl.algorithms.parts.policies import SquashedPolicy, correlated
from jaxrl.networks import MLP, SquashedNormal
from jaxrl.networks.feature_types import FeatureTypes
from jaxrl.networks.function import Function
from jaxrl.networks.normalized import LayerNormMLP
from jaxrl.spaces.distributions import to_unit
from jaxrl.types import Box, Metrics, Policy, PyTree, Spec


class State(struct.PyTreeNode):
    """All that the next update needs.

    Attributes:
        params: The `actor`, the critics `q1`, `q2`, …, and if α is learned, `log_temperature`.
        target_params: The critics' targets, by the same names.
        optimizer_state: An optimiser's state for each entry of `params`.
        updates: Updates made. It stops at 2³¹ − 1.
        key: The source of the next update's noise and dropout.
        features: The types of a table's features, and None for any other observation.
    """

    config: Any
    params: dict[str, PyTree]
    target_params: dict[str, PyTree]
    optimizer_state: dict[str, optax.OptState]
    updates: jax.Array
    key: jax.Array
    features: FeatureTypes | None
    spec: Spec = struct.field(pytree_node=False)


_State = TypeVar("_State", bound=State)
# CQL's state has other fields for its inputs, and shares the rest.
_Any = TypeVar("_Any", bound=Any)


def validate(config: Any) -> None:
    """Checks that the settings which they share go together."""
    off_policy.check_replay(config)
    if config.learn_temperature:
        check_number("temperature", config.temperature, above=0)
    elif "temperature_loss" in (config.overrides or {}):
        raise ValueError("overrides has temperature_loss, which needs learn_temperature=True")
    for name in ("layer_norm", "dropout"):
        if getattr(config, name, False) and config.critic is not None:
            raise ValueError(f"{name} is for the default critics; put it into your own critic")


def blank(kind: type[_State], key: jax.Array, spec: Spec, config: Any) -> _State:
    """A state with no networks yet."""
    return kind(config, {}, {}, {}, jnp.int32(0), key, feature_typing.neutral(spec), spec)


def filled(state: _Any, params: dict[str, PyTree], followed: Iterable[str]) -> _Any:
    """That state with these networks, α, their optimisers, and a target for each of `followed`."""
    if state.config.learn_temperature:
        params = params | {"log_temperature": jnp.log(state.config.temperature)}
    return state.replace(
        params=params,
        target_params={name: params[name] for name in followed},
        optimizer_state=optimizing.first_states(state.config, params),
    )


def critic_names(config: Any) -> list[str]:
    return [f"q{i + 1}" for i in range(config.num_critics)]


def temperature(state: Any) -> jax.Array:
    """α."""
    if state.config.learn_temperature:
        return jnp.exp(state.params["log_temperature"])
    return jnp.asarray(state.config.temperature)


@replaceable
def temperature_loss(log_temperature: jax.Array, state: State, log_prob: jax.Array) -> jax.Array:
    """Returns the loss that raises α while the entropy is below its target."""
    target = state.config.target_entropy
    target = -math.prod(state.spec.action.shape) if target is None else target
    return -log_temperature * (log_prob.mean() + target)


def step_actor(
    state: _State, rate: Any, losses: tuple[Callable[..., Any], ...], *args: Any
) -> tuple[_State, Metrics]:
    """Steps the actor and then α, if it is their turn.

    The first of their `losses` also takes `args`, and returns log π too, which the second takes.
    """

    def step(state: _State) -> tuple[_State, Metrics]:
        state, (loss, log_prob) = optimizing.descend(state, "actor", rate, losses[0], *args)
        state, metrics = with_temperature_step(state, rate, losses[1], log_prob)
        return state, metrics | {"actor_loss": loss, "entropy": -log_prob.mean()}

    return optimizing.delayed(state, step)


def with_temperature_step(
    state: _Any, rate: Any, loss: Callable[..., jax.Array], *args: Any
) -> tuple[_Any, Metrics]:
    """Steps α down `loss(log_temperature, state, *args)`, if it is learned."""
    if not state.config.learn_temperature:
        return state, {}
    state, value = optimizing.descend(state, "log_temperature", rate, loss, *args)
    return state, {"temperature_loss": value}


def finished(state: _Any, key: jax.Array, metrics: Metrics) -> tuple[_Any, Metrics]:
    """Ends an update: counts it, and adds α to its metrics."""
    state = state.replace(updates=optax.safe_increment(state.updates), key=key)
    return state, metrics | {"temperature": temperature(state)}


def actor(state: State, params: PyTree, default: Callable[..., nn.Module] = MLP) -> Function:
    """From observations to the means of continuous actions, and then their log σ."""
    spaces, outputs = state.spec.observation, 2 * math.prod(state.spec.action.shape)
    return networks.network(state.config, "actor", params, spaces, outputs, default, state.features)


def draw(
    state: State, actor: Function, observation: PyTree, noise: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """The action in [−1, 1] that standard normal noise gives, and its log-density there."""
    space: Any = state.spec.action
    return SquashedNormal.from_outputs(actor(observation, dropout_key), space).unit_draw(noise)


def policy(state: State, actor: Function, explore: bool) -> Policy:
    """The policy that takes the squashed mean, or with `explore` one that samples."""
    plain = SquashedPolicy(actor, state.spec, explore)
    return correlated(plain, state.config) if explore else plain


def unit(state: State, action: jax.Array) -> jax.Array:
    """Actions in the env's units, as critics take them."""
    space: Any = state.spec.action
    return to_unit(space, action)


def critic(
    state: State, params: PyTree, outputs: int = 1, default: Callable[..., nn.Module] | None = None
) -> Function:
    """From the pair of observations and actions in [−1, 1] to some numbers."""
    config, spaces = state.config, (state.spec.observation, Box(-1, 1, state.spec.action.shape))
    if default is None and (config.layer_norm or config.dropout):
        options = {"layer_norm": config.layer_norm, "dropout": config.dropout}
        default = functools.partial(LayerNormMLP, **options)
    found = networks.network(
        config, "critic", params, spaces, outputs, default or MLP, state.features
    )
    return (
        found.replace(demand=f"critic must give {outputs} values per row") if outputs > 1 else found
    )


def all_critics(
    state: State, params: PyTree, inputs: PyTree, outputs: int = 1, site: int | None = None
) -> jax.Array:
    """Every critic's outputs, side by side.

    With a `site`, which tells one use within an update from another, the config's dropout is on.
    """
    names = critic_names(state.config)
    keys: Any = [None] * len(names)
    if site is not None and state.config.dropout:
        keys = draws.keys(state.key, site, len(names))
    each = zip(names, keys, strict=True)
    return jnp.concatenate([critic(state, params[n], outputs)(inputs, key) for n, key in each], -1)
