"""Choosing the settings of a call that gives no config."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.algorithms.parts.observations import holds_pixels
from jaxrl.algorithms.tuning import tables
from jaxrl.envs.host import atari
from jaxrl.networks.cnn import has_image
from jaxrl.types import Spec

# A grid with a shorter side than this is no picture. MiniGrid declares its codes as 0 to 255.
_LEAST_PICTURE = 28
# The least grid that gets a convolution.
_LEAST_GRID = 5


@dataclasses.dataclass(frozen=True)
class Tuned:
    """Settings that work well together.

    Attributes:
        config: The algorithm's config.
        steps: The budget for which they were tuned.
        loop: Keyword arguments of the loop, which `jaxrl.train` takes too.
        env: The id of the env with the preprocessing that they need, if that is another id.
    """

    config: Any
    steps: int
    loop: Mapping[str, int]
    env: str | None = None


def holds_codes(space: Any) -> bool:
    """Whether a space is uint8, but too narrow or too small a grid to be intensities."""
    if space.dtype != np.uint8:
        return False
    is_grid = len(space.shape) > 1 and sorted(space.shape)[-2] < _LEAST_PICTURE
    return is_grid or bool(space.high.min() < 255)


def wants_bytes_whole(config: Any, spec: Spec) -> bool:
    """Whether `divide_bytes` is best turned off.

    Standardising suits any numbers. An algorithm that does none needs intensities divided.
    """
    spaces = [space for space in jax.tree.leaves(spec.observation) if space.dtype == np.uint8]
    if hasattr(config, "scale_observations"):
        return any(map(holds_codes, spaces))
    return not all(map(holds_pixels, spaces))


def for_envs(preset: Tuned, num_envs: int) -> Any:
    """The tuned config for another number of envs.

    Its rate decays over as many steps, or its buffer holds a window of each env.
    """
    config, share = preset.config, num_envs / preset.loop.get("num_envs", num_envs)
    if hasattr(config, "n_step"):
        return with_room(config, config.n_step * num_envs)
    if share == 1 or not hasattr(config, "rollout_steps") or config.decay_updates is None:
        return config
    # Minibatches keep their size, as far as that leaves the default number of them.
    minibatches = max(round(config.minibatches * min(share, 1)), min(config.minibatches, 4))
    decay_updates = max(round(config.decay_updates / share), 1)
    return config.replace(decay_updates=decay_updates, minibatches=minibatches)


def with_room(config: Any, rows: int) -> Any:
    """The config, with a buffer of at least so many rows if it has one."""
    is_short = getattr(config, "buffer_size", rows) < rows
    return config.replace(buffer_size=rows) if is_short else config


def for_small_grids(config: Any, spec: Spec) -> dict[str, Any]:
    """The settings that give a convolution to grids with channels, if they are no pictures."""
    spaces = jax.tree.leaves(spec.observation)
    is_grid = (len(space.shape) == 3 and sorted(space.shape)[1] >= _LEAST_GRID for space in spaces)
    if not hasattr(config, "convolutions") or has_image(spaces) or not any(is_grid):
        return {}
    return dict(tables.SMALL_ENCODER)


def tuned(algorithm: Any, env: str) -> Tuned | None:
    """Returns the tuned settings for an algorithm on the env with this id, if there are any."""
    if not isinstance(env, str):
        raise TypeError(f"env must be an id such as 'CartPole-v1', got {env!r}")
    table = next((table for own, table in tables.ALL if own is algorithm), {})
    game = atari.preprocessed_id(env)
    family = next((prefix for prefix in tables.FAMILIES if (game or env).startswith(prefix)), env)
    if family not in table:
        return None
    steps, loop, config = table[family]
    return Tuned(algorithm.Config(**config), steps, dict(loop), None if game == env else game)
