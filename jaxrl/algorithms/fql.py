"""Flow Q-learning (Park, Li and Levine, 2025), with chunks of actions (Li, Zhou and Levine, 2025).

A flow F clones the data, as in `flow_bc`. The policy μ makes an action from noise z in one step,
climbs the critics, and is held near what the flow makes of the same noise:

    y           = r + γ · (1 − terminated) · mean Q̄ᵢ(s′, clip μ(s′, z′))
    μ             minimises α · mean (μ(s, z) − F(s, z))² / σ² − mean Qᵢ(s, clip μ(s, z)) / mean |Q|
    the flow      minimises its loss of flow matching
    each critic   minimises (Qᵢ(s, a) − y)²
    the targets   move towards the critics

So it can keep to several modes of the data at once. σ² is the geometric mean of (F(s, z) − a)² over
the rows, so narrow data holds μ more tightly. With `chunk_size` h, a is h actions joined, r is
their discounted sum, and γ becomes γʰ. Actions are measured on [−1, 1].
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from jaxrl._helpers import draws, platforms
from jaxrl.algorithms.parts import configs, flows, networks, off_policy, optimizers, states
from jaxrl.algorithms.parts.actions import check_clonable, check_continuous
from jaxrl.algorithms.parts.batches import canonical, check_shape, mean_loss, td_target
from jaxrl.algorithms.parts.deterministic import CRITICS
from jaxrl.algorithms.parts.networks import Model
from jaxrl.algorithms.parts.optimizers import descend, descend_critics, update_targets
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import in_any_units, initializer
from jaxrl.data import Episodes
from jaxrl.networks.normalized import LayerNormMLP
from jaxrl.settings import setting
from jaxrl.spaces.distributions import from_unit
from jaxrl.types import Chunk, Metrics, Policy, PyTree, Sampler, Spec, Transition

__all__ = [
    "Config", "Noise", "State", "actor_loss", "buffer", "critic_loss", "critic_target",
    "flow_loss", "init", "policy", "prepare", "q_values", "sampler", "update",
]  # fmt: skip


class Config(configs.Offline, kw_only=True):
    """Flow Q-learning's settings."""

    learning_rate: float = configs.learning_rate(1e-3)
    target_rate: float = configs.target_rate(0.005)
    cloning_weight: float = setting(
        0.012, "α. More keeps the policy nearer the data's actions. Tune this first.", low=0
    )
    normalize_q: bool = setting(
        True, "Whether the actor's loss has Q divided by its mean size.", static=True
    )
    normalize_distance: bool = setting(
        True, "Whether it has the distance from F divided by the data's spread, σ².", static=True
    )
    chunk_size: int = configs.chunk_size(1)
    padding_weight: float = configs.padding_weight(0.1)
    flow_steps: int = configs.flow_steps(10)
    hidden: tuple[int, ...] = configs.hidden(
        (256, 256),
        doc="The widths of each default network's layers: GELU, or in a critic layer norm → ReLU.",
    )
    velocity: nn.Module | None = configs.velocity()
    actor: nn.Module | None = configs.network(
        "From (observations, noise) to a chunk as one vector."
    )
    critic: nn.Module | None = configs.network("From (observations, such a chunk) to a value.")
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides(
        "critic_target", "critic_loss", "actor_loss", "flow_loss"
    )


class State(states.WithTargets):
    """All that the next update needs.

    Attributes:
        params: The weights of the `flow`, the `actor`, and the critics `q1` and `q2`.
        target_params: Those of the critics' targets.
    """

    config: Config


class Noise(NamedTuple):
    """An update's draws for each row. All but `time` are standard normal, and as long as a chunk.

    Attributes:
        actor: z.
        target: z′.
        flow: The flow's x₀.
        time: Its t, which is uniform on [0, 1].
    """

    actor: jax.Array
    target: jax.Array
    flow: jax.Array
    time: jax.Array


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update. The targets start as copies."""
    check_clonable("fql", spec)
    check_continuous("fql", spec)
    key, flow_key, actor_key, *critic_keys = draws.split(key, 5)
    state = State._blank(key, spec, config)
    critics = dict(zip(CRITICS, map(_critic(state, None).init, critic_keys), strict=True))
    params = {"flow": flows.init(flow_key, state), "actor": _actor(state, None).init(actor_key)}
    return optimizers.init_each(state, params | critics).replace(target_params=critics)


def sampler(config: Config, data: Episodes) -> Sampler:
    """Returns the batches to learn from offline, by epochs."""
    rows = off_policy.sampler(config, data)
    if config.chunk_size > (longest := data.lengths.max()):
        raise ValueError(
            f"chunk_size is {config.chunk_size}, but no episode is over {longest} steps"
        )
    return rows


def q_values(state: State, observation: PyTree, action: jax.Array) -> jax.Array:
    """Returns the critics' mean Q(s, a), for actions in the env's units.

    With chunks, `action` has an axis of `chunk_size` steps before an action's own.
    """
    vectors = state.spec.action._as_vector(action)
    chunk = vectors if state.config.chunk_size == 1 else jax.lax.collapse(vectors, vectors.ndim - 2)
    return state.preprocessor.values(_mean_q(state, state.params, observation, chunk))


@replaceable
def critic_target(state: State, batch: Transition, noise: jax.Array) -> jax.Array:
    """Returns y, given z′."""
    batch = canonical(state, batch)
    chunk = jnp.clip(_actor(state, state.params["actor"])(batch.next_observation, noise), -1, 1)
    return td_target(
        state, batch, _mean_q(state, state.target_params, batch.next_observation, chunk)
    )


@replaceable
def critic_loss(
    params: PyTree,
    state: State,
    batch: Transition,
    chunk: jax.Array,
    target: jax.Array,
    dropout_key: Any = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of one critic's `params`, and its Q(s, a). `chunk` is a, joined.

    A chunk that a time limit cut short carries no loss, as its y is of fewer actions than Q's.
    """
    q = _critic(state, params)(batch.observation, chunk, key=dropout_key)[..., 0]
    is_whole = flows.chunk_of(state, batch).inside[:, -1] | batch.terminated.astype(bool)
    return mean_loss(batch, is_whole * optax.squared_error(q, target)), q


@replaceable
def actor_loss(
    params: PyTree, state: State, batch: Transition, noise: jax.Array, dropout_key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss of the actor's `params` given z, and its mean squared distance from F."""
    chunk = _actor(state, params)(batch.observation, noise, key=dropout_key)
    cloned = jnp.clip(flows.follow(state.params["flow"], state, batch.observation, noise), -1, 1)
    distance = optax.squared_error(chunk, cloned).mean(axis=-1)
    q = _mean_q(state, state.params, batch.observation, jnp.clip(chunk, -1, 1))
    if state.config.normalize_q:
        q /= jax.lax.stop_gradient(jnp.abs(q).mean()) + 1e-8
    weight: Any = state.config.cloning_weight
    if state.config.normalize_distance:
        apart = optax.squared_error(cloned, flows.filled(_chunk(state, batch), cloned))
        weight /= jnp.exp(jnp.log(apart.mean(axis=-1) + 1e-4).mean())
    return mean_loss(batch, weight * distance - q), distance.mean()


@replaceable
def flow_loss(
    params: PyTree, state: State, batch: Transition, noise: Noise, dropout_key: Any = None
) -> jax.Array:
    """Returns the loss of the flow's `params`."""
    given = batch.observation, _chunk(state, batch), noise.flow, noise.time, dropout_key
    return mean_loss(batch, flows.loss(params, state, *given))


@in_any_units
def update(state: State, batch: Transition, *, noise: Noise | None = None) -> tuple[State, Metrics]:
    """Steps the actor, the flow and the critics, each as the others were before, and the targets.

    Args:
        state: The state to go on from.
        batch: Transitions. With `chunk_size` above 1, they come from `sampler` or `buffer`.
        noise: The draws, in place of the state's own.

    Metrics: `loss`, the mean of `q1_loss` and `q2_loss`; `actor_loss`; `flow_loss`;
    `flow_distance`, that of μ from F; `q_value`; and `priority`, each row's absolute error.
    """
    batch, rate = canonical(state, batch), optimizers.learning_rate(state)
    key, noise_key, actor_key, flow_key, *critic_keys = draws.split(state.key, 6)
    noise = _checked(noise, noise_key, (len(batch.reward), flows.width(state)))

    y = critic_target(state, batch, noise.target)
    # Actions after an episode's end change nothing. Q learns that of those that μ would take.
    proposed = jnp.clip(_actor(state, state.params["actor"])(batch.observation, noise.actor), -1, 1)
    taken = flows.filled(_chunk(state, batch), proposed if state.config.chunk_size > 1 else 0)

    state, of_actor = descend(state, "actor", rate, actor_loss, batch, noise.actor, actor_key)
    state, of_flow = descend(state, "flow", rate, flow_loss, batch, noise, flow_key)
    state, losses, qs = descend_critics(
        state, CRITICS, rate, critic_loss, critic_keys, batch, taken, y
    )
    state = update_targets(state).replace(updates=optax.safe_increment(state.updates), key=key)
    metrics = {"actor_loss": of_actor[0], "flow_loss": of_flow, "flow_distance": of_actor[1]}
    return state, off_policy.critic_metrics(batch, losses, qs, y) | metrics


def policy(state: State, *, explore: bool = False) -> Policy:
    """Returns μ, which plays whole chunks. It samples its noise with or without `explore`."""
    acting = state.replace(params=state.params["actor"], optimizer_state=None, target_params=None)
    return flows.Chunked(acting, _draw, state.config.chunk_size)


buffer = off_policy.buffer
prepare = states.prepare


def _actor(state: State, params: PyTree) -> Model:
    size, module = flows.width(state), state.config.actor
    others = (networks.floats(size),)
    return networks.model(state, "actor", module, params, size, flows.perceptron, others)


def _critic(state: State, params: PyTree) -> Model:
    others = (networks.floats(flows.width(state)),)
    return networks.model(state, "critic", state.config.critic, params, 1, LayerNormMLP, others)


def _mean_q(state: State, params: PyTree, observation: PyTree, chunk: jax.Array) -> jax.Array:
    first, second = platforms.side_by_side(
        lambda own: _critic(state, own)(observation, chunk)[..., 0], [params[x] for x in CRITICS]
    )
    return jnp.asarray((first + second) / 2)


def _chunk(state: State, batch: Transition) -> Chunk:
    """The batch's chunks, on [−1, 1]."""
    chunk, space = flows.chunk_of(state, batch), state.spec.action
    return chunk.replace(actions=space._as_vector(space._shaped(chunk.actions)))  # type: ignore[union-attr]


def _draw(state: State, observation: PyTree, noise: jax.Array) -> jax.Array:
    """Here `state.params` are the actor's alone."""
    space: Any = state.spec.action
    chunk = _actor(state, state.params)(observation, noise)
    return from_unit(space, chunk.reshape(-1, *space.shape)).ravel()


def _checked(noise: Noise | None, key: jax.Array, shape: tuple[int, int]) -> Noise:
    if noise is None:
        normal_key, time_key = draws.split(key)
        actor, target, flow = draws.normal(normal_key, (3, *shape))
        return Noise(actor, target, flow, draws.uniform(time_key, shape[:1]))
    for name, own in noise._asdict().items():
        check_shape(f"noise.{name}", own, shape[:1] if name == "time" else shape)
    return noise
