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
from jaxrl.algorithms.parts import common, off_policy, products, q_learning
from jaxrl.algorithms.parts.batches import check_shape, mean_loss, per_row
from jaxrl.algorithms.parts.initializing import initializer
from jaxrl.algorithms.parts.observations import with_feature_types
from jaxrl.algorithms.parts.overriding import replaceable
from jaxrl.algorithms.parts.policies import NoisyGreedy
from jaxrl.algorithms.parts.targets import td_target
from jaxrl.networks import noisy
from jaxrl.settings import Settings, setting
from jaxrl.spaces.distributions import best
from jaxrl.types import Metrics, Policy, PyTree, Spec, Transition

__all__ = [
    "Config", "State", "buffer", "diagnose", "init", "loss", "observe", "policy", "prepare",
    "q_values", "return_distribution", "sampler", "update",
]  # fmt: skip

_ADAM = functools.partial(optax.adam, eps=1.5e-4)
# `diagnose` speaks when this share of the targets lies past the range of z.
_MUCH_CLIPPED = 0.25


class Config(Settings, kw_only=True):
    """Rainbow's settings."""

    learning_rate: float = common.learning_rate(1e-3)
    decay_updates: int | None = common.decay_updates(None)
    decay_to: float = common.decay_to(0.0)
    max_grad_norm: float | None = common.max_grad_norm(10.0)
    discount: float = common.discount(0.99)
    num_atoms: int = setting(51, "K.", low=2, static=True)
    min_value: float = setting(-100.0, "The least z. The range must hold the discounted returns.")
    max_value: float = setting(100.0, "The greatest z.")
    noisy: bool = setting(True, "Whether it explores by noisy weights, or by ε.", static=True)
    initial_noise: float = setting(0.5, "The weights' first spread, times √fan_in.", low=0)
    epsilon_start: float = common.epsilon_start(1.0)
    epsilon_end: float = common.epsilon_end(0.05)
    epsilon_steps: int = common.epsilon_steps(10_000)
    epsilon_hold: int = common.epsilon_hold(1)
    target_period: int = common.target_period(100)
    target_rate: float = common.target_rate(1.0, doc="How far it moves: 1 is a hard copy.")
    double: bool = common.double(True)
    optimizer: Callable[..., optax.GradientTransformation] = common.optimizer(_ADAM)
    hidden: tuple[int, ...] = common.hidden((64, 64))
    divide_bytes: bool | None = common.divide_bytes(None)
    compute_dtype: Literal["float32", "bfloat16"] = common.compute_dtype("float32")
    dueling: bool = common.dueling(True)
    network: nn.Module | None = common.network(
        "From observations to the first action's K logits, then the second's, and so on."
    )
    scale_observations: bool = common.scale_observations(False)
    batch_size: int = common.batch_size(64)
    buffer_size: int = common.buffer_size(100_000)
    replay: Literal["uniform", "prioritized", "none"] = common.replay("prioritized")
    n_step: int = common.n_step(3)
    frame_stack: int | None = common.frame_stack(None)
    priority_exponent: float = common.priority_exponent(0.5)
    priority_correction: float = common.priority_correction(0.4)
    priority_updates: int = common.priority_updates(100_000)
    overrides: Mapping[str, Callable[..., Any]] | None = common.overrides("loss")

    def validate(self) -> None:
        off_policy.check_replay(self)
        check_number("max_value − min_value", self.max_value - self.min_value, above=0)


class State(q_learning.State):
    """All that the next update needs.

    Attributes:
        params: The `network`'s weights, and if it is noisy, their `scales`.
        updates: Updates made. Like `env_steps`, it stops at 2³¹ − 1.
        env_steps: Env steps observed: the clock of ε.
        until_target: What is left of the target's period.
        key: The source of the network's noise and dropout.
        features: The types of a table's features, and None for any other observation.
    """

    config: Config


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The target network starts as a copy."""
    network_key, key = draws.split(key)
    means = q_learning.means("rainbow", config, spec, None, None, config.num_atoms)
    params = {"network": means.network.init(network_key)}
    if config.noisy:
        params["scales"] = noisy.first_scales(params["network"], config.initial_noise)
        if not params["scales"]:
            raise ValueError("network has no linear layer to add noise to; set noisy=False")
    return q_learning.first_state(State, key, spec, config, params)


def return_distribution(state: State, observation: PyTree) -> tuple[jax.Array, jax.Array]:
    """Returns z, and p(s, ·) without noise, whose last two axes are the actions and the atoms."""
    return _atoms(state.config), jax.nn.softmax(_q(state, state.params).outputs(observation))


def q_values(state: State, observation: PyTree) -> jax.Array:
    """Returns Q(s, ·) without noise, for raw observations with any leading axes."""
    return _q(state, state.params)(observation)


@replaceable
def loss(
    params: PyTree, state: State, batch: Transition, noise: Any = None, dropout_key: Any = None
) -> tuple[jax.Array, Metrics]:
    """Returns the loss of `params` on a batch, and its metrics. `noise` is as for `update`."""
    config, batch, atoms = state.config, q_learning.read(state, batch), _atoms(state.config)
    own_noise, target_noise = (None, None) if noise is None else noise
    q, q_bar = _q(state, params, own_noise), _q(state, state.target_params, target_noise)

    later = q_bar.outputs(batch.next_observation)
    chooser = q(batch.next_observation) if config.double else q_bar.of(later)
    later = jax.nn.softmax(q_learning.of_action(later, best(chooser, batch.next_mask)))
    moved = td_target(batch, config.discount, jnp.broadcast_to(atoms, later.shape))
    target = _projected(config, moved, later)

    logits = q_learning.of_action(q.outputs(batch.observation, dropout_key), batch.action)
    losses = optax.softmax_cross_entropy(logits, target)
    mean, gap = mean_loss(batch, losses), atoms[1] - atoms[0]
    is_clipped = (moved < config.min_value - gap / 2) | (moved > config.max_value + gap / 2)
    return mean, {
        "loss": mean,
        "q_value": q.of(logits).mean(),
        "clipped_share": jnp.sum(later * is_clipped, axis=-1).mean(),
        "priority": per_row(losses),
    }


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
    if not state.config.noisy:
        state, metrics = q_learning.update(state, loss, batch, None)
        return state, {**metrics, "epsilon": q_learning.epsilon(state)}
    shape = 2, noisy.noise_size(state.params["scales"])
    if noise is None:
        noise = draws.normal(draws.keys(state.key, state.updates, ()), shape)
    check_shape("noise", noise, shape)
    return q_learning.update(state, loss, batch, noise)


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns the greedy policy without noise; or with `explore`, one with noise or with ε."""
    q = _q(state, state.params)
    if not (explore and state.config.noisy):
        return q_learning.policy(state, q, explore)
    flat = products.flat_spec("rainbow", state.spec)
    return products.policy_in(state.spec, NoisyGreedy(q, state.params["scales"], flat))


def diagnose(config: Config, metrics: Mapping[str, Any]) -> list[str]:
    """Says what is wrong, by the means of some updates' metrics. `train` warns of each finding."""
    finding = (
        f"over {_MUCH_CLIPPED:.0%} of the targets lie outside config.min_value to "
        "config.max_value; widen that range until it holds the discounted returns"
    )
    return [finding] if metrics["clipped_share"] > _MUCH_CLIPPED else []


observe = q_learning.observe
buffer = off_policy.buffer
sampler = off_policy.sampler
prepare = with_feature_types


def _atoms(config: Config) -> jax.Array:
    return jnp.linspace(config.min_value, config.max_value, config.num_atoms, dtype=jnp.float32)


def _projected(config: Config, returns: jax.Array, probs: jax.Array) -> jax.Array:
    """Shares each return's probability between the two atoms around it."""
    last = config.num_atoms - 1
    places = (returns - config.min_value) * (last / (config.max_value - config.min_value))
    gaps = jnp.clip(places, 0, last)[..., None]
    gaps -= jax.lax.broadcasted_iota(jnp.float32, (*probs.shape, last + 1), probs.ndim)
    return jnp.sum(jax.nn.relu(1 - jnp.abs(gaps)) * probs[..., None], axis=-2)


def _q(state: State, params: PyTree, noise: jax.Array | None = None) -> q_learning.Means:
    config, weights = state.config, params["network"]
    if noise is not None:
        weights = noisy.perturbed(weights, params["scales"], noise)
    means = q_learning.means(
        "rainbow", config, state.spec, weights, state.features, config.num_atoms
    )
    return means.replace(atoms=_atoms(config))
