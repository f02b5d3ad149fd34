"""The rewards that an offline learner trains on: scale · r / unit + shift."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.algorithms.parts.observations import with_statistics
from jaxrl.data import Episodes
from jaxrl.data.sampling import decisions

# D4RL's rule makes the best and the worst episode's returns differ by this much.
_D4RL_RANGE = 1000


def first_unit(config: Any) -> jax.Array | None:
    """A state's `reward_unit` before `prepare`."""
    return None if config.normalize_rewards is None else jnp.float32(1)


def prepare(state: Any, data: Episodes) -> Any:
    """Takes the statistics of the observations and of the rewards, if the config asks for them."""
    state = with_statistics(state, data)
    if (rule := state.config.normalize_rewards) is None:
        return state
    decisions.check_data(data)
    if rule == "d4rl":
        unit, alike = np.ptp(data.returns) / _D4RL_RANGE, "episodes have the same return"
    else:
        unit, alike = np.std(data.reward, dtype=np.float64), "steps have the same reward"
    if unit <= 1e-7 * np.abs(data.reward).max():
        raise ValueError(f"normalize_rewards={rule!r} would divide by 0, as all {alike}")
    return state.replace(reward_unit=jnp.float32(unit))


def scaled(state: Any, reward: Any, steps: Any = 1) -> jax.Array:
    """A reward as it is learned from; or a sum of rewards, given the sum of their discounts."""
    config, unit = state.config, 1 if state.reward_unit is None else state.reward_unit
    return jnp.asarray(config.reward_scale / unit * reward + config.reward_shift * steps)


def folded(state: Any, batch: Any) -> Any:
    """The batch as single rows, with its rewards scaled."""
    discount, steps = state.config.discount, jnp.ones(())
    if (span := getattr(batch, "span", None)) is not None:
        ones = span.replace(steps=span.steps.replace(reward=jnp.ones_like(span.steps.reward)))
        steps = decisions.folded(batch.replace(span=ones), discount).reward
    elif state.config.n_step > 1 and batch.discount is not None:  # Replay has summed a window.
        steps = _discounted_steps(batch.discount, discount, state.config.n_step)
    batch = decisions.folded(batch, discount)
    return batch.replace(reward=scaled(state, batch.reward, steps))


def _discounted_steps(last: jax.Array, discount: Any, most: int) -> jax.Array:
    """1 + γ + … + γᵏ⁻¹, given γᵏ. With γ = 1, k cannot be told and is taken to be `most`."""
    is_whole = discount == 1
    return jnp.where(is_whole, most, (1 - last) / jnp.where(is_whole, 1, 1 - discount))
