"""What SAC and its successors share: the temperature, the actor and the critics."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxrl._helpers import draws, platforms
from jaxrl._helpers.checks import check_number
from jaxrl.algorithms.parts import networks, optimizers, states
from jaxrl.algorithms.parts.networks import Default, Model
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.policies import SquashedPolicy, correlated
from jaxrl.networks import MLP, SquashedNormal
from jaxrl.networks.normalized import LayerNormMLP
from jaxrl.spaces.distributions import to_unit
from jaxrl.types import Metrics, Policy, PyTree

_State = TypeVar("_State", bound=states.WithTargets)


def validate(config: Any) -> None:
    """Checks that the settings which they share go together."""
    if config.learn_temperature:
        check_number("temperature", config.temperature, above=0)
    elif "temperature_loss" in (config.overrides or {}):
        raise ValueError("overrides has temperature_loss, which needs learn_temperature=True")
    for name in ("layer_norm", "dropout"):
        if vars(config).get(name) and config.critic is not None:
            raise ValueError(f"{name} is for the default critics; put it into your own critic")


def init(state: _State, params: dict[str, PyTree], targets: Iterable[str]) -> _State:
    """A blank state with these networks, α, their optimisers, and targets for some of them."""
    if state.config.learn_temperature:
        params = params | {"log_temperature": jnp.log(state.config.temperature)}
    state = state.replace(target_params={name: params[name] for name in targets})
    return optimizers.init_each(state, params)


def critic_names(config: Any) -> list[str]:
    return [f"q{i + 1}" for i in range(config.num_critics)]


def temperature(state: Any) -> jax.Array:
    """α."""
    if state.config.learn_temperature:
        return jnp.exp(state.params["log_temperature"])
    return jnp.asarray(state.config.temperature)


@replaceable
def temperature_loss(log_temperature: jax.Array, state: Any, log_prob: jax.Array) -> jax.Array:
    """Returns the loss that raises α while the entropy is below its target."""
    return -log_temperature * (log_prob.mean() + target_entropy(state, per_dimension=-1))


def target_entropy(state: Any, per_dimension: float) -> Any:
    """The config's, or else so much for each number in an action."""
    given = state.config.target_entropy
    return per_dimension * math.prod(state.spec.action.shape) if given is None else given


def step_temperature(
    state: _State, rate: Any, loss: Callable[..., jax.Array], *args: Any
) -> tuple[_State, Metrics]:
    """Steps α down `loss(log_temperature, state, *args)`, if it is learned."""
    if not state.config.learn_temperature:
        return state, {}
    state, value = optimizers.descend(state, "log_temperature", rate, loss, *args)
    return state, {"temperature_loss": value}


def finished(state: _State, key: jax.Array, metrics: Metrics) -> tuple[_State, Metrics]:
    """Ends an update: counts it, and adds α to its metrics."""
    state = state.replace(updates=optax.safe_increment(state.updates), key=key)
    return state, metrics | {"temperature": temperature(state)}


def actor(state: Any, params: PyTree, default: Default = MLP) -> Model:
    """From observations to the means of continuous actions, and then their log σ."""
    outputs = 2 * math.prod(state.spec.action.shape)
    return networks.model(state, "actor", state.config.actor, params, outputs, default)


def draw(
    state: Any, actor: Model, observation: PyTree, noise: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """The action in [−1, 1] that standard normal noise gives, and its log-density there."""
    outputs = actor(observation, key=dropout_key)
    return SquashedNormal.from_outputs(outputs, state.spec.action).unit_draw(noise)


def policy(state: Any, actor: Model, explore: bool) -> Policy:
    """The policy that takes the squashed mean, or with `explore` one that samples."""
    plain = SquashedPolicy(actor, state.spec, explore)
    return correlated(plain, state.config) if explore else plain


def unit(state: Any, action: jax.Array) -> jax.Array:
    """Actions in the env's units, as critics take them."""
    return to_unit(state.spec.action, action)


def critic(state: Any, params: PyTree, outputs: int = 1, default: Default | None = None) -> Model:
    """From observations and actions in [−1, 1] to some numbers."""
    config, action = state.config, networks.floats(*state.spec.action.shape)
    if default is None and (config.layer_norm or config.dropout):
        options = {"layer_norm": config.layer_norm, "dropout": config.dropout}
        default = functools.partial(LayerNormMLP, **options)
    return networks.model(
        state, "critic", config.critic, params, outputs, default or MLP, (action,)
    )


def all_critics(
    state: Any, params: PyTree, inputs: PyTree, outputs: int = 1, site: int | None = None
) -> jax.Array:
    """Every critic's outputs, side by side, for a pair of observations and actions.

    With a `site`, which tells one use within an update from another, the config's dropout is on.
    """
    names = critic_names(state.config)
    keys: Any = [None] * len(names)
    if site is not None and state.config.dropout:
        keys = draws.keys(state.key, site, len(names))
    outputs_of_each = platforms.side_by_side(
        lambda own, key: critic(state, own, outputs)(*inputs, key=key),
        [params[name] for name in names],
        keys,
    )
    return jnp.concatenate(outputs_of_each, -1)
