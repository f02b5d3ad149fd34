"""How a run reads observations and rewards, where its call leaves that open."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen as nn

from jaxrl._helpers.alerts import Alerts
from jaxrl.algorithms import tuning
from jaxrl.envs.host import atari
from jaxrl.experiment.engine.arguments import Arguments
from jaxrl.types import PyTree, Spec

# Values that stay below this would all be nearly black, as pixels.
_DARK = 32


def settled(
    config: Any,
    call: Arguments,
    stored: Mapping[str, Any],
    spec: Spec,
    sample: Callable[[], PyTree],
) -> Any:
    """Sets `divide_bytes` for a call that gave no config, and otherwise warns if it should be set.

    A run keeps what it has `stored`, or what its `state` had. `sample` gives some observations.
    """
    if call.state is not None and hasattr(config, "divide_bytes"):
        return _inherited(config, call.state.config.divide_bytes, spec)
    if getattr(config, "divide_bytes", True) is not None:
        return config
    if stored:
        chosen = stored["config"].get("divide_bytes") if call.config is None else None
        return dataclasses.replace(config, divide_bytes=chosen)
    if call.config is None and tuning.wants_bytes_whole(config, spec):
        return dataclasses.replace(config, divide_bytes=False)
    spaces, alert = jax.tree.leaves(spec.observation), Alerts()
    if any(map(tuning.holds_codes, spaces)):
        for space, values in zip(spaces, jax.tree.leaves(sample()), strict=True):
            if tuning.holds_codes(space) and (space.high.min() < 255 or 0 < np.max(values) < _DARK):
                alert(
                    "bytes",
                    f"observations in {space} look like codes or counts, but uint8 is divided by "
                    "255, as pixels are. Set config.divide_bytes to False, or to True if they are "
                    "pixels",
                )
    return config


def check_for_env(config: Any, *, is_trained: bool) -> None:
    """Refuses an offline learner's settings that would silently go wrong in an env."""
    if not _is_built_in(config):
        return
    for name in ("normalize_rewards", "calibrate") if hasattr(config, "reward_shift") else ():
        if getattr(config, name, None) and not is_trained:
            raise ValueError(
                f"config.{name} takes its numbers from data, so train on data first, and then "
                "give that run's state; or leave it unset"
            )
    if getattr(config, "reward_shift", 0) and config.n_step > 1 and config.discount == 1:
        raise ValueError("in an env, reward_shift with n_step above 1 needs a discount below 1")


def with_grid_encoder(config: Any, stored: Mapping[str, Any], spec: Spec) -> Any:
    """A default config, with an encoder for small grids; but a resumed run keeps what it had."""
    changes = tuning.for_small_grids(config, spec)
    was_used = not stored or stored["config"].get("convolutions") is not None
    return dataclasses.replace(config, **changes) if changes and was_used else config


def with_agent_ids(config: Any, spec: Spec) -> Any:
    """A default config, whose networks can tell agents apart if those have their own rewards."""
    is_wanted = spec.agent_rewards and _is_built_in(config) and hasattr(config, "agent_weights")
    return dataclasses.replace(config, agent_weights="with_id") if is_wanted else config


def reads_global_state(config: Any) -> bool:
    """Whether the env's global state is worth computing and storing, as far as can be told."""
    is_ours = _is_built_in(config) and not getattr(config, "overrides", None)
    return not is_ours or getattr(config, "global_critic", False)


def warn_of_raw_game(config: Any, id: str) -> None:
    """A config that was made for an Atari game's frames, in that game without preprocessing."""
    is_for_frames = getattr(config, "frame_stack", None) or getattr(config, "share_encoder", False)
    if is_for_frames and id.startswith(atari.RAW):
        Alerts()(
            "raw",
            f"with a config of your own, jaxrl adds no preprocessing to {id}; for the usual "
            f"frames and clipped rewards, give env={atari.preprocessed_id(id)!r}",
        )


def _inherited(config: Any, learned_with: bool | None, spec: Spec) -> Any:
    """The weights in a state fit one scale of inputs."""
    if config.divide_bytes is None:
        return dataclasses.replace(config, divide_bytes=learned_with)
    has_bytes = any(space.dtype == np.uint8 for space in jax.tree.leaves(spec.observation))
    if has_bytes and config.divide_bytes != (learned_with is not False):
        raise ValueError(
            f"config.divide_bytes is {config.divide_bytes}, but state learned with "
            f"{not config.divide_bytes}; leave it unset"
        )
    return config


def needs_finite_observations(config: Any) -> bool:
    """Whether a NaN would surely spoil the weights. A user's own network may expect some."""
    has_networks = any(isinstance(x, nn.Module) for x in vars(config).values())
    return _is_built_in(config) and not has_networks


def _is_built_in(config: Any) -> bool:
    return type(config).__module__.startswith("jaxrl.algorithms.")
