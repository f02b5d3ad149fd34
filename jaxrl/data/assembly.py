"""From arrays as a user has them to checked steps and episode boundaries."""

import functools
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.checks import INT32_MAX
from jaxrl.data import columns
from jaxrl.data.steps import Steps
from jaxrl.spaces import Space
from jaxrl.spaces.base import as_flags
from jaxrl.types import Box, Features, Spec, Transition


def assemble(
    given: Transition, lengths: Any, final_observation: Any, spec: Spec | None, *, copy: bool
) -> tuple[Steps, NDArray[np.int64]]:
    """Returns the steps and each episode's length. See `Episodes.from_arrays`."""
    if spec is not None and given.action is not None:
        given = given.replace(action=spec.action._packed(given.action))
    read = functools.partial(columns.read, missing=may_miss(spec))
    observation = read("observation", given.observation, copy=copy)
    size = columns.count(observation)
    if not 0 < size <= INT32_MAX:
        raise ValueError(f"observation must have from 1 to {INT32_MAX:,} rows, but has {size:,}")

    terminated, truncated = (
        np.zeros(size, bool) if value is None else columns.flags(name, value, size)
        for name, value in (("terminated", given.terminated), ("truncated", given.truncated))
    )
    if lengths is None and given.terminated is None and given.truncated is None:
        raise TypeError("lengths is needed, or terminated and truncated, to tell episodes apart")
    ends = _ends(terminated | truncated, lengths)
    truncated[ends] |= ~terminated[ends]
    rows = Transition(
        observation=observation, next_observation=None, terminated=terminated, truncated=truncated
    )

    for name in ("action", "mask", "next_mask"):
        if (value := getattr(given, name)) is not None:
            array = columns.read(name, columns.numbers(name, value), size, copy=copy)
            rows = rows.replace(**{name: array if name == "action" else as_flags(name, array)})
    for name in ("reward", "discount", "weight"):
        if (value := getattr(given, name)) is not None:
            rows = rows.replace(**{name: columns.scalars(name, value, size).astype(np.float32)})
    if given.log_prob is not None:  # NaN stands for a log-probability that is not known.
        log_prob = columns.numbers("log_prob", given.log_prob).astype(np.float32)
        columns.read("log_prob", np.where(np.isnan(log_prob), 0, log_prob), size)
        rows = rows.replace(log_prob=log_prob)
    if given.extras is not None:
        rows = rows.replace(extras=columns.read("extras", given.extras, size, copy=copy))

    if given.next_observation is not None and final_observation is not None:
        raise ValueError("give next_observation or final_observation, not both")
    if given.next_observation is not None:
        following = read("next_observation", given.next_observation, size)
        rows = rows.replace(next_observation=_like("next_observation", following, observation))
    if final_observation is not None:
        final_observation = read("final_observation", final_observation, copy=copy)
        if (found := columns.count(final_observation)) != len(ends):
            raise ValueError(f"final_observation has {found} rows, for {len(ends)} episodes")
        final_observation = _like("final_observation", final_observation, observation)
    return Steps.of(rows, ends, final_observation), np.diff(ends, prepend=-1)


def with_team_reward(rows: Transition) -> Transition:
    """Episodes have one reward for each step. What else a team's env gave joins the extras."""
    names = "active", "agent_truncated", "global_state"
    more = {name: value for name in names if (value := getattr(rows, name)) is not None}
    if rows.active is not None and np.ndim(rows.reward) == 2:
        more["agent_reward"] = rows.reward
        rows = rows.replace(reward=np.mean(rows.reward, axis=1))
    if not more:
        return rows
    own = {} if rows.extras is None else rows.extras
    return rows.replace(extras=more | (own if isinstance(own, dict) else {"extras": own}))


def may_miss(spec: Spec | None) -> bool:
    """Whether observations may hold NaN, as a table's features may."""
    return spec is not None and isinstance(spec.observation, Features)


def infer_spec(steps: Steps) -> Spec:
    """The spaces that the steps suggest."""
    # Only a Discrete space depends on the values, which may also be among the spare ones.
    observation = jax.tree.map(
        lambda x, spare: np.concatenate([x, spare]) if x.ndim == 1 else x,
        steps.rows.observation,
        steps.spare,
    )
    return columns.infer_spec(observation, steps.rows.action, steps.rows.mask)


def conform(steps: Steps, spec: Spec) -> Steps:
    """Gives the steps a spec's shapes and dtypes, or says where they cannot have them."""
    rows, agents = steps.rows, spec.agent_shape
    rows = rows.replace(
        observation=columns.conform("observation", rows.observation, spec.observation, agents)
    )
    spare = columns.conform("a last observation", steps.spare, spec.observation, agents)
    if rows.action is not None:
        rows = rows.replace(action=columns.conform("action", rows.action, spec.action, agents))
    for name in ("mask", "next_mask"):
        if (mask := getattr(rows, name)) is None:
            continue
        if not spec.action._mask_size or mask.shape[1:] != (*agents, spec.action._mask_size):
            raise ValueError(f"{name} has rows of shape {mask.shape[1:]}, for {spec.action}")
    return steps.replace(rows=rows, spare=spare)


def beyond_bounds(action: Any, space: Space) -> str | None:
    """Says how far actions lie outside a Box, if any does."""
    if action is None or not isinstance(space, Box):
        return None
    parts = (action[block] for block in columns.blocks(len(action), action[0].size))
    if not any((part < space.low).any() or (part > space.high).any() for part in parts):
        return None
    outside = (action < space.low) | (action > space.high)
    row = columns.first(outside)
    values = action[outside]
    return (
        f"{100 * outside.mean():.3g}% of the action values lie outside {space}, first at row {row} "
        f"(the furthest is {values[np.abs(values).argmax()]:.3g})"
    )


def _ends(flagged: NDArray[np.bool_], lengths: Any) -> NDArray[np.int64]:
    """Each episode's last row. Steps after the last flag are an episode too."""
    if lengths is None:
        return np.append(np.flatnonzero(flagged[:-1]), len(flagged) - 1)
    lengths = columns.scalars("lengths", lengths, None)
    if (bad := columns.first((lengths < 1) | (lengths != np.floor(lengths)))) is not None:
        raise ValueError(f"lengths must be positive integers, but is {lengths[bad]} at {bad}")
    ends = np.cumsum(lengths, dtype=np.int64) - 1
    if (total := lengths.sum(dtype=np.int64)) != len(flagged):
        raise ValueError(f"lengths add up to {total:,}, but there are {len(flagged):,} steps")
    flagged[ends] = False
    if (row := columns.first(flagged)) is not None:
        episode = np.searchsorted(ends, row)
        raise ValueError(
            f"row {row} is flagged as an ending, but its episode, {episode}, goes on to row "
            f"{ends[episode]}"
        )
    return ends


def _like(name: str, column: Any, observation: Any) -> Any:
    if columns.form(column) != columns.form(observation):
        raise ValueError(
            f"{name} has rows of {columns.form(column)}, but observation has "
            f"{columns.form(observation)}"
        )
    return column
