"""The settings that off-policy algorithms have in common: their checks, and their batches."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from jaxrl._helpers.checks import check_choice, check_number, check_size
from jaxrl.data import (
    DecisionSampler,
    Episodes,
    NStepBuffer,
    PrioritizedBuffer,
    RecentBuffer,
    ReplayBuffer,
)
from jaxrl.data.sampling import decisions
from jaxrl.networks.distributions import check_bounded
from jaxrl.networks.mlp import check_networks
from jaxrl.spaces import check_spec
from jaxrl.types import Box, Buffer, Sampler, Spec

_LOSSES = {"huber": optax.huber_loss, "mse": optax.squared_error}


def check_learning(config: Any, networks: tuple[str, ...]) -> None:
    """Checks the settings of the optimiser, the target and the networks that are named."""
    check_number("learning_rate", config.learning_rate, 0)
    check_number("discount", config.discount, 0, 1)
    check_number("target_rate", config.target_rate, high=1, above=0)
    check_networks(config, networks)


def check_replay(config: Any) -> None:
    """Checks the settings that `buffer` reads."""
    check_choice("replay", config.replay, ("uniform", "prioritized", "none"))
    check_size("batch_size", config.batch_size)
    check_size("buffer_size", config.buffer_size, low=config.batch_size, high=2**30)
    check_size("n_step", config.n_step, high=config.buffer_size)
    if config.n_step > 1 and config.replay == "none":
        raise ValueError(f"n_step must be 1 when replay is 'none', got {config.n_step}")
    for name in ("priority_exponent", "priority_correction"):
        check_number(name, getattr(config, name), 0, 1)
    check_number("priority_updates", config.priority_updates, 1, integer=True)


def float_actions(name: str, spec: Spec) -> Box:
    """The actions' space, after checking that it suits an algorithm for bounded floats."""
    check_spec(spec)
    if not isinstance(spec.action, Box) or spec.action.dtype.kind != "f":
        raise ValueError(f"{name} needs a Box of float actions, but spec.action is {spec.action}")
    check_bounded(f"{name}'s actions", spec.action)
    return spec.action


def check_loss(loss: Any) -> None:
    """Checks a setting named `loss`."""
    if not callable(loss):
        check_choice("loss, unless it is a function,", loss, _LOSSES)


def losses(loss: Any, value: jax.Array, target: jax.Array) -> jax.Array:
    """Each row's loss, by that setting."""
    chex.assert_equal_shape([value, target])
    found: jax.Array = (loss if callable(loss) else _LOSSES[loss])(value, target)
    if jnp.shape(found) != value.shape:
        raise ValueError(f"loss must give one value per row, {value.shape}, not {jnp.shape(found)}")
    return found


def sampler(config: Any, data: Episodes) -> Sampler:
    """The batches that a config asks for, by epochs."""
    if config.replay != "uniform":
        raise ValueError(f"replay must be 'uniform' to learn from data, got {config.replay!r}")
    rows = DecisionSampler(data, config.batch_size, n_step=config.n_step)
    by_gaps = getattr(config, "time_gaps", False)
    decisions.check_data(data, gap_discount=config.discount if by_gaps else None)
    return rows


def buffer(config: Any) -> Buffer:
    """The buffer that a config asks for."""
    if getattr(config, "time_gaps", False) and config.n_step > 1:
        raise ValueError("time_gaps with n_step above 1 is for learning from data")
    if config.replay == "none":
        return RecentBuffer()
    rows = ReplayBuffer(config.buffer_size, config.batch_size)
    if config.n_step > 1:
        rows = NStepBuffer(config.buffer_size, config.batch_size, config.n_step, config.discount)
    if config.replay == "uniform":
        return rows
    return PrioritizedBuffer(
        rows, config.priority_exponent, config.priority_correction, config.priority_updates
    )
