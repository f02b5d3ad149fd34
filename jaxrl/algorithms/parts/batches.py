"""A batch in its canonical form, and the means and targets over its rows.

It is checked against the spec while tracing, so that no wrong shape can broadcast.
"""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl._helpers import draws
from jaxrl._helpers.trees import padded
from jaxrl.data import Decision, Window
from jaxrl.data.sampling import decisions
from jaxrl.spaces import check_structure
from jaxrl.types import Chunk, Spec, Transition, for_player


class Batch(Decision, kw_only=True):
    """What an update hands its losses, whether it came from replay, a rollout or a dataset.

    Observations, actions and rewards are raw. Any n-step sum has been taken, so `reward` and
    `next_observation` may span several steps, and `discount` is always there: bootstrap with it. In
    a game that plays itself, it is negative where the turn passes to the other player.

    Attributes:
        summed: The sum of the discounts of the steps in `reward`.
        is_logged: Whether it came from a dataset's sampler.
    """

    summed: Any = None
    is_logged: bool = struct.field(pytree_node=False, default=False)


def canonical(state: Any, batch: Any, *needs: str) -> Batch:
    """Checks any batch of transitions, and returns it as a Batch. It `needs` some more fields."""
    config, needs = state.config, ("next_observation", "terminated", "action", "reward", *needs)
    needs += ("player", "next_player") * state.spec.two_player
    rows: Any = check_rows("batch", state.spec, batch, needs)
    if isinstance(rows, Batch):
        return rows
    discount, summed = config.discount, jnp.ones(len(rows.terminated), jnp.float32)
    if (span := getattr(rows, "span", None)) is not None:
        ones = span.replace(steps=span.steps.replace(reward=jnp.ones_like(span.steps.reward)))
        summed = decisions.n_step_transition(rows.replace(span=ones), discount).reward
        if config.chunk_size > 1:
            rows = rows.replace(chunk=Chunk(span.steps.action, span.inside))
    elif config._span > 1 and rows.discount is not None:  # Replay has summed k steps, and gives γᵏ.
        geometric = (1 - rows.discount) / jnp.where(discount == 1, 1, 1 - discount)
        summed = jnp.where(discount == 1, config._span, geometric)
    rows = decisions.n_step_transition(rows, discount, config.time_gaps)
    if rows.discount is None:
        rows = rows.replace(discount=jnp.full_like(summed, discount))
    rows = with_signs(rows, discount)
    known = {name: x for name, x in vars(rows).items() if name in Batch.__dataclass_fields__}
    return Batch(**known, summed=summed, is_logged=isinstance(rows, Decision))


def with_signs(batch: Any, discount: Any) -> Any:
    """In a game, the batch with a `discount` that is negative where the turn passes."""
    if batch.next_player is None:
        return batch
    size = jnp.abs(discount if batch.discount is None else batch.discount)
    return batch.replace(discount=for_player(batch.player, size, batch.next_player))


def td_target(state: Any, batch: Batch, next_value: jax.Array) -> jax.Array:
    """Returns r + γ · (1 − terminated) · `next_value`, for each of a row's values."""
    steps = per_value(batch.summed, batch.reward)
    reward = state.preprocessor.rewards(state.config, batch.reward, steps)
    return per_value(reward, next_value) + future(batch, state.config.discount, next_value)


def future(batch: Transition, discount: Any, next_value: jax.Array) -> jax.Array:
    """Returns γ · (1 − terminated) · `next_value`. A row's own discount replaces γ."""
    discount = per_value(discount if batch.discount is None else batch.discount, next_value)
    is_over = per_value(batch.terminated, next_value)
    if batch.next_active is not None:
        is_over = jnp.logical_or(is_over, ~_bootstraps(batch))
    return jnp.where(is_over, 0, discount * next_value)


def mean_loss(batch: Transition, losses: jax.Array) -> jax.Array:
    """The mean of the weighted losses. An agent that did not act has no weight."""
    return mean(batch, losses if batch.weight is None else per_value(batch.weight, losses) * losses)


def mean(batch: Transition, values: jax.Array) -> jax.Array:
    """The mean over the rows, and over the agents that acted."""
    if batch.active is None:
        return values.mean()
    return counted(batch, values).sum() / jnp.maximum(batch.active.sum(), 1)


def variance(batch: Transition, values: jax.Array, ddof: int = 0) -> jax.Array:
    """Likewise, the variance."""
    if batch.active is None:
        return values.var(ddof=ddof)
    squares = counted(batch, values - mean(batch, values)) ** 2
    return squares.sum() / jnp.maximum(batch.active.sum() - ddof, 1)


def counted(batch: Transition, values: jax.Array) -> jax.Array:
    """The values, with 0 for the agents that did not act."""
    return values if batch.active is None else jnp.where(batch.active, values, 0)


def per_row(batch: Transition, values: jax.Array) -> jax.Array:
    """Each row's mean, over any agents that acted."""
    if batch.active is None:
        return values.reshape(len(values), -1).mean(axis=1)
    return counted(batch, values).sum(axis=1) / jnp.maximum(batch.active.sum(axis=1), 1)


def per_value(x: Any, like: jax.Array) -> jax.Array:
    """Gives a row's number the further axes of `like`, such as that of the agents."""
    return jnp.asarray(padded(jnp.atleast_1d(x), like))


class Mixer:
    """A batch as the `mixer` setting reads it. VDN (Sunehag et al., 2017) sums the agents' values.

    Attributes:
        batch: Under VDN, rows with the team's reward, as if of one agent.
    """

    def __init__(self, state: Any, batch: Batch) -> None:
        self.batch, self._sums = batch, state.config.mixer is not None
        self._acted = self._goes_on = None
        if self._sums and batch.active is not None:
            self._acted, self._goes_on = batch.active, _bootstraps(batch)
            # Later rewards lack an agent that was truncated, so a sum of them must stop there.
            is_cut = jnp.any(self._goes_on & ~batch.next_active, axis=-1)
            if batch.truncated is not None:
                is_cut = jnp.logical_or(batch.truncated, is_cut)
            reward = state.spec._team_reward(batch.reward)
            self.batch = batch.replace(
                reward=reward, truncated=is_cut, active=None, next_active=None
            )

    def value(self, values: jax.Array) -> jax.Array:
        """What is fitted, given each agent's value of its action."""
        return jnp.sum(values, axis=-1, where=self._acted) if self._sums else values

    def next_value(self, values: jax.Array) -> jax.Array:
        """What is bootstrapped from, given each agent's value of its next observation."""
        return jnp.sum(values, axis=-1, where=self._goes_on) if self._sums else values


def _bootstraps(batch: Transition) -> jax.Array:
    """The agents whose next observation has a value, unless the whole episode has terminated."""
    if batch.agent_truncated is None:
        return jnp.asarray(batch.next_active)
    return jnp.logical_or(batch.next_active, jnp.logical_and(batch.active, batch.agent_truncated))


def check_rows(name: str, spec: Spec, batch: Any, needs: Collection[str]) -> Transition:
    """Returns transitions as JAX arrays, or names a field that is missing or misshapen."""
    if not isinstance(batch, Transition):
        raise TypeError(f"{name} must be a jaxrl.Transition, got {type(batch).__name__}")
    for field in ("observation", *needs):
        if getattr(batch, field, None) is None:
            raise ValueError(f"{name}.{field} is missing")
    check_structure(f"{name}.observation", batch.observation, spec.observation)

    rows = np.shape(jax.tree.leaves(batch.observation)[0])[:1]
    agents = (*rows, *spec.agent_shape)
    shapes = dict.fromkeys(["terminated", "truncated", "discount", "weight"], rows)
    shapes |= dict.fromkeys(["player", "next_player"], rows)
    shapes |= dict.fromkeys(["active", "next_active", "agent_truncated"], agents)
    shapes["reward"] = (*rows, *spec.reward_shape)
    shapes["action"] = (*agents, *spec.action.shape)
    if size := spec.action._mask_size:
        shapes["mask"] = shapes["next_mask"] = (*agents, size)

    _check_shapes(name, spec, batch, agents, shapes)
    arrays: Transition = _as_arrays(name, spec, batch)
    if not spec.agent_rewards:
        return arrays.replace(active=None, next_active=None, agent_truncated=None)
    everyone = jnp.ones(agents, bool)
    flags = {name: getattr(arrays, name) for name in ("active", "next_active")}
    return arrays.replace(
        **{k: everyone if x is None else x.astype(bool) for k, x in flags.items()}
    )


def check_windows(spec: Spec, batch: Any, *, needs: Collection[str] = ()) -> Window:
    """What `check_rows` does, for Windows with leading axes (batch, context)."""
    if not isinstance(batch, Window):
        raise TypeError(f"batch must be a jaxrl.data.Window, got {type(batch).__name__}")
    for name in ("observation", "action", "valid", *needs):
        if getattr(batch, name) is None:
            raise ValueError(f"batch.{name} is missing")
    if len(steps := np.shape(batch.valid)) != 2:
        raise ValueError(f"batch.valid has shape {steps}, expected (batch, context)")

    shapes = dict.fromkeys(["reward", "return_to_go", "timestep", "has_next"], steps)
    shapes["action"] = (*steps, *spec.action.shape)
    if size := spec.action._mask_size:
        shapes["mask"] = (*steps, size)
    _check_shapes("batch", spec, batch, steps, shapes)
    arrays: Window = _as_arrays("batch", spec, batch)
    return arrays.replace(valid=arrays.valid.astype(bool))


def _check_shapes(
    name: str,
    spec: Spec,
    batch: Any,
    leading: tuple[int, ...],
    shapes: Mapping[str, tuple[int, ...]],
) -> None:
    for field in ("observation", "next_observation", "next_next_observation"):
        if (observation := getattr(batch, field, None)) is not None:
            check_structure(f"{name}.{field}", observation, spec.observation)
            leaves = jax.tree.leaves_with_path(observation)
            for (path, leaf), space in zip(leaves, jax.tree.leaves(spec.observation), strict=True):
                where = f"{name}.{field}{jax.tree_util.keystr(path)}"
                check_shape(where, leaf, (*leading, *space.shape))
    for field, shape in shapes.items():
        if getattr(batch, field) is not None:
            check_shape(f"{name}.{field}", getattr(batch, field), shape)


def _as_arrays(name: str, spec: Spec, batch: Any) -> Any:
    arrays = jax.tree.map(jnp.asarray, batch)
    is_float = arrays.action is not None and jnp.issubdtype(arrays.action.dtype, jnp.floating)
    if spec.action._is_one_hot and is_float:
        raise TypeError(f"{name}.action must hold integers, got {arrays.action.dtype}")
    return arrays


def check_shape(name: str, value: Any, shape: tuple[int, ...]) -> None:
    """Checks one array of a batch."""
    if not hasattr(value, "shape"):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    if value.shape != shape:
        raise ValueError(f"{name} has shape {value.shape}, expected {shape}")


def checked_noise(noise: Any, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """An update's argument named `noise`, or without it standard normal draws."""
    noise = draws.normal(key, shape) if noise is None else noise
    if jnp.shape(noise) != shape:
        raise ValueError(f"noise has shape {jnp.shape(noise)}, expected {shape}")
    return jnp.asarray(noise)
