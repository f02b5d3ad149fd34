"""Rainbow (Hessel et al., 2018): C51 (Bellemare et al., 2017), and five more of DQN's extensions.

The network gives a softmax p(s, a) over K returns zₖ, which lie Δ apart. Q is its mean.

    a*   = argmax_a Q(s′, a)                   (not double: argmax_a Q̄(s′, a))
    tⱼ   = r + γ · (1 − terminated) · zⱼ,  clipped to the range of z
    mₖ   = Σⱼ max(0, 1 − |tⱼ − zₖ| / Δ) · p̄ⱼ(s′, a*)
    loss = −Σₖ mₖ · log pₖ(s, a)

It explores by noise on the weights of its linear layers, which each update draws anew for the
network and for its target.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_number
from jaxrl.algorithms.parts import configs, off_policy, optimizers, policies, q_learning, states
from jaxrl.algorithms.parts.actions import check_discrete
from jaxrl.algorithms.parts.atoms import clipped_share, projected
from jaxrl.algorithms.parts.batches import checked_noise, mean_loss, per_row, td_target
from jaxrl.algorithms.parts.optimizers import descend
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import in_any_units, initializer
from jaxrl.networks import noisy
from jaxrl.settings import setting
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "buffer", "diagnose", "init", "loss", "observe", "policy", "prepare",
    "q_values", "return_distribution", "sampler", "update",
]  # fmt: skip

_ADAM = functools.partial(optax.adam, eps=1.5e-4)
_DEFAULT_END = 100.0
# `diagnose` speaks when this share of the targets lies past the range of z.
_MUCH_CLIPPED = 0.25


class Config(q_learning.Config, kw_only=True):
    """Rainbow's settings."""

    max_grad_norm: float | None = configs.max_grad_norm(10.0)
    num_atoms: int = setting(51, "The number of atoms, K.", low=2, static=True)
    min_value: float | None = setting(
        None,
        "If set, the lowest atom in the env's unit. The range must then hold the discounted "
        "returns. By default it is ±100 in the unit of `return_size`, and so follows them.",
    )
    max_value: float | None = setting(None, "Likewise, the highest atom.")
    return_size: float = configs.return_size(25.0)
    noisy: bool = setting(True, "Whether it explores by noisy weights, or by ε.", static=True)
    initial_noise: float = setting(
        0.5, "The noise's initial standard deviation, times √fan_in.", low=0
    )
    optimizer: Callable[..., optax.GradientTransformation] = configs.optimizer(_ADAM)
    dueling: bool = configs.dueling(True)
    network: nn.Module | None = configs.network(
        "From observations to the first action's K logits, then the second's, and so on."
    )
    replay: Literal["uniform", "prioritized", "none"] = configs.replay("prioritized")
    n_step: int = configs.n_step(3)
    priority_exponent: float = configs.priority_exponent(0.5)
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides("loss")

    def validate(self) -> None:
        super().validate()
        low, high = _range(self)
        check_number("max_value − min_value", high - low, above=0)


class State(q_learning.State):
    """All that the next update needs.

    Attributes:
        params: The `network`'s weights, and if it is noisy, their `scales`.
    """

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The target network starts as a copy."""
    check_discrete("rainbow", spec)
    network_key, key = draws.split(key)
    state = q_learning.blank(State, key, spec, config)
    params = {"network": _q(state, {"network": None}).model.init(network_key)}
    if config.noisy:
        params["scales"] = noisy.first_scales(params["network"], config.initial_noise)
        if not params["scales"]:
            raise ValueError("network has no linear layer to add noise to; set noisy=False")
    return optimizers.init(state, params).replace(target_params=params)


def return_distribution(state: State, observation: PyTree) -> tuple[jax.Array, jax.Array]:
    """Returns z, and p(s, ·) without noise, whose last two axes are the actions and the atoms."""
    atoms = state.preprocessor.values(_atoms(state.config))
    return atoms, jax.nn.softmax(_q(state, state.params).outputs(observation))


def q_values(state: State, observation: PyTree) -> jax.Array:
    """Returns Q(s, ·) without noise, for raw observations with any leading axes."""
    return state.preprocessor.values(_q(state, state.params)(observation))


@replaceable
def loss(
    params: PyTree, state: State, batch: Transition, noise: Any = None, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of `params` on a batch, and its metrics. `noise` is as for `update`."""
    config, batch, atoms = state.config, q_learning.read(state, batch), _atoms(state.config)
    own_noise, target_noise = (None, None) if noise is None else noise
    q, q_bar = _q(state, params, own_noise), _q(state, state.target_params, target_noise)

    later = q_bar.outputs(batch.next_observation)
    chooser = q(batch.next_observation) if config.double else q_bar.mean(later)
    later = jax.nn.softmax(
        q_learning.of_action(later, q_learning.greedy(state, chooser, batch.next_mask))
    )
    moved = td_target(state, batch, jnp.broadcast_to(atoms, later.shape))
    target = projected(atoms, moved, later)

    logits = q_learning.of_action(
        q.outputs(batch.observation, dropout_key), q_learning.taken(state, batch)
    )
    losses = optax.softmax_cross_entropy(logits, target)
    mean = mean_loss(batch, losses)
    return mean, {
        "loss": mean,
        "q_value": q.mean(logits).mean(),
        "clipped_share": clipped_share(atoms, moved, later),
        "priority": per_row(batch, losses),
    }


@in_any_units
def update(
    state: State, batch: Transition, *, noise: jax.Array | None = None
) -> tuple[State, Metrics]:
    """Makes one gradient step, and then moves the target network if that is due.

    Args:
        state: The state to go on from.
        batch: Transitions.
        noise: Standard normal draws in place of the state's own: a row for the network and one for
            its target. A row has each linear layer's inputs and then its outputs, by layer name.

    Metrics: `loss`; `q_value`; `clipped_share`, of the targets that lie past the range of z;
    `priority`, each row's loss; and if it is not noisy, `epsilon`.
    """
    noise = _noise(state, noise) if state.config.noisy else None
    batch, rate = q_learning.read(state, batch), optimizers.learning_rate(state)
    dropout_key = draws.fold_in(state.key, state.updates)
    state, (_, metrics) = descend(
        state, None, rate, loss, batch, noise, dropout_key, clip_epsilon=0
    )
    state = q_learning.update_target(state, "updates", 1)
    state = state.replace(updates=optax.safe_increment(state.updates))
    return state, metrics | ({} if state.config.noisy else {"epsilon": q_learning.epsilon(state)})


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the greedy policy without noise; or with `explore`, one with noise or with ε."""
    q = _q(state, state.params)
    if not (explore and state.config.noisy):
        return q_learning.policy(state, q, explore)
    return policies.as_one_choice(
        state.spec, functools.partial(policies.NoisyGreedy, q, state.params["scales"])
    )


def diagnose(config: Config, metrics: Mapping[str, Any]) -> list[str]:
    """Says what is wrong, by the means of some updates' metrics. `train` warns of each finding."""
    finding = f"over {_MUCH_CLIPPED:.0%} of the targets lie outside " + (
        "the atoms; lower config.return_size"
        if config._sizes_returns
        else "config.min_value to config.max_value; widen that range until it holds the "
        "discounted returns, or leave both unset"
    )
    return [finding] if metrics["clipped_share"] > _MUCH_CLIPPED else []


observe = q_learning.observe
buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = states.prepare


def _noise(state: State, given: jax.Array | None) -> jax.Array:
    shape = 2, noisy.noise_size(state.params["scales"])
    return checked_noise(given, draws.keys(state.key, state.updates, ()), shape)


def _range(config: Config) -> tuple[Any, Any]:
    low, high = config.min_value, config.max_value
    return -_DEFAULT_END if low is None else low, _DEFAULT_END if high is None else high


def _atoms(config: Config) -> jax.Array:
    return jnp.linspace(*_range(config), config.num_atoms, dtype=jnp.float32)


def _q(state: State, params: PyTree, noise: jax.Array | None = None) -> q_learning.Distributional:
    config, weights = state.config, params["network"]
    if noise is not None:
        weights = noisy.perturbed(weights, params["scales"], noise)
    return q_learning.Distributional.of(state, weights, config.num_atoms, _atoms(config))
