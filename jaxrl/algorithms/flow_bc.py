"""Cloning by flow matching (Lipman et al., 2023), on chunks of actions (Zhao et al., 2023).

With a the next h actions joined, x₀ standard normal and t uniform on [0, 1]:

    loss = mean (v(s, (1 − t) · x₀ + t · a, t) − (a − x₀))²

To act, it follows v from fresh noise at t = 0 to a chunk at t = 1. So it takes one of the data's
ways of doing a task, as often as the data does, where `bc` takes their mean.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_size
from jaxrl.algorithms.parts import Shortlist, configs, flows, optimizers, states, supervised
from jaxrl.algorithms.parts.actions import check_clonable, check_continuous
from jaxrl.algorithms.parts.batches import check_rows, check_shape, checked_noise, mean_loss
from jaxrl.algorithms.parts.overrides import replaceable
from jaxrl.algorithms.parts.states import initializer
from jaxrl.data import ChunkSampler, Episodes, columns
from jaxrl.data.episodes import check_episodes
from jaxrl.settings import setting
from jaxrl.spaces.distributions import centre_and_radius
from jaxrl.types import Metrics, Policy, PyTree, Sampler, Spec, Transition

__all__ = ["Config", "State", "init", "loss", "policy", "prepare", "sampler", "shortlist", "update"]

_EPOCHS, _FEWEST_UPDATES, _MOST_UPDATES = 100, 10_000, 200_000


class Config(configs.Supervised, kw_only=True):
    """The settings of cloning by flow matching."""

    learning_rate: float = configs.learning_rate(2e-3, doc="The rate after the warm-up.")
    warmup_updates: int = configs.warmup_updates(100)
    chunk_size: int = configs.chunk_size(1)
    padding_weight: float = configs.padding_weight(0.1)
    flow_steps: int = configs.flow_steps(10)
    standardize_actions: bool = setting(
        True,
        "Whether actions are measured by the data's mean and spread. If not, their bounds are ±1.",
        static=True,
    )
    hidden: tuple[int, ...] = configs.hidden(
        (256, 256, 256), doc="The widths of the default network's GELU layers."
    )
    velocity: nn.Module | None = configs.velocity()
    batch_size: int = configs.batch_size(256, doc="The chunks in each update's batch.")
    overrides: Mapping[str, Callable[..., Any]] | None = configs.overrides("loss")


class State(states.State):
    """All that the next update needs.

    Attributes:
        params: The weights of the `velocity`, and of any `encoder`.
        action_centre: For each entry of an action, what the flow's 0 stands for.
        action_unit: And how much its 1 is.
    """

    config: Config
    action_centre: jax.Array
    action_unit: jax.Array


@initializer
def init(key: jax.Array, spec: Spec, config: Config) -> State:
    """Returns the state before any update, and before `prepare`."""
    check_clonable("flow_bc", spec)
    check_continuous("flow_bc", spec)
    centre, unit = (jnp.ravel(x) for x in centre_and_radius(spec.action, spec.action.shape))  # type: ignore[arg-type]
    network_key, key = draws.split(key)
    state = State._blank(key, spec, config, action_centre=centre, action_unit=unit)
    return optimizers.init(state, flows.init(network_key, state))


def shortlist(config: Config, data: Episodes, steps: int | None) -> Shortlist:
    """Returns the budget that suits the data, and a rate that decays over the budget."""
    suited = int(np.clip(_EPOCHS * data.steps / config.batch_size, _FEWEST_UPDATES, _MOST_UPDATES))
    return Shortlist(steps=suited, settings={"decay_updates": steps or suited, "decay_to": 0.01})


def prepare(state: State, data: Episodes) -> State:
    """Takes the statistics of the observations, and of the actions."""
    state = states.prepare(state, data)
    if not state.config.standardize_actions:
        return state
    mean, std = (jnp.array(np.ravel(x), jnp.float32) for x in columns.mean_and_std(data.action))
    return state.replace(action_centre=mean, action_unit=std)


def sampler(config: Config, data: Episodes) -> Sampler:
    """Returns the steps that it learns from, each with its chunk."""
    check_episodes("data", data)
    best = data.top(config.top_fraction)
    return ChunkSampler(best, config.batch_size, config.chunk_size, replacement=config.replacement)


@replaceable
def loss(
    params: PyTree,
    state: State,
    batch: Transition,
    noise: jax.Array,
    time: jax.Array,
    dropout_key: Any = None,
) -> jax.Array:
    """Returns the loss of `params` on a batch, given each row's x₀ and t."""
    chunk = flows.chunk_of(state, batch)
    centre, unit = state.action_centre[None, None], state.action_unit[None, None]
    chunk = chunk.replace(actions=(chunk.actions - centre) / jnp.where(unit > 0, unit, 1))
    losses = flows.loss(params, state, batch.observation, chunk, noise, time, dropout_key)
    return mean_loss(batch, losses)


def update(
    state: State,
    batch: Transition,
    *,
    noise: jax.Array | None = None,
    time: jax.Array | None = None,
) -> tuple[State, Metrics]:
    """Makes one gradient step.

    Args:
        state: The state to go on from.
        batch: Steps with their `chunk`, which they do not need if `chunk_size` is 1.
        noise: x₀ for each row, as long as a joined chunk, in place of the state's own draws.
        time: Likewise t.

    Metrics: `loss`; `grad_norm`, before any clipping; and `learning_rate`.
    """
    batch = check_rows("batch", state.spec, batch, ["action"])
    rows = len(batch.action)
    noise_key, time_key, dropout_key = draws.keys(state.key, state.updates, 3)
    noise = checked_noise(noise, noise_key, (rows, flows.width(state)))
    check_shape("time", time := draws.uniform(time_key, (rows,)) if time is None else time, (rows,))

    arguments = state, batch, noise, time, dropout_key
    grads, value, params = optimizers.gradient(loss, state.params, *arguments)
    state, of_step = supervised.step(state, params, grads)
    return state, {"loss": value} | of_step


def policy(state: State, *, explore: bool = False, play_steps: int | None = None) -> Policy:
    """Returns the policy. It samples with or without `explore`, as a flow has no likeliest action.

    Args:
        state: The state.
        explore: It changes nothing.
        play_steps: How many of a chunk's actions it plays before it looks again; by default all.
    """
    steps = state.config.chunk_size if play_steps is None else play_steps
    check_size("play_steps", steps, high=state.config.chunk_size)
    return flows.Chunked(state.replace(optimizer_state=None), _draw, int(steps))


def _draw(state: State, observation: PyTree, noise: jax.Array) -> jax.Array:
    chunk = flows.follow(state.params, state, observation, noise)
    size = state.config.chunk_size
    return jnp.tile(state.action_centre, size) + jnp.tile(state.action_unit, size) * chunk
