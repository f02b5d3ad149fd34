"""Where an off-policy algorithm's batches come from, and what its critics report."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.algorithms.parts.batches import per_row
from jaxrl.data import (
    DecisionSampler,
    Episodes,
    FrameBuffer,
    HindsightBuffer,
    NStepBuffer,
    PrioritizedBuffer,
    RecentBuffer,
    ReplayBuffer,
)
from jaxrl.data.sampling import decisions
from jaxrl.types import Buffer, Metrics, Sampler, Spec, Transition


def critic_metrics(
    batch: Transition, losses: Metrics, values: Metrics, target: jax.Array
) -> Metrics:
    """Each critic's loss and their mean, the mean value, and each row's absolute error."""
    q = jnp.stack(list(values.values()))
    return {
        "loss": jnp.stack(list(losses.values())).mean(),
        **{f"{name}_loss": loss for name, loss in losses.items()},
        "q_value": q.mean(),
        "priority": per_row(batch, jnp.abs(q - target[None]).mean(axis=0)),
    }


def sampler(config: Any, data: Episodes, **options: Any) -> Sampler:
    """Returns the batches to learn from offline, by epochs. `options` are a `DecisionSampler`'s."""
    if config.target_unit != "updates":
        raise ValueError("target_unit must be 'updates' to learn from data, with no env to count")
    if config.hindsight:
        raise ValueError("hindsight is for learning in an env; give it data there, as prefill")
    if config.replay != "uniform":
        raise ValueError(f"replay must be 'uniform' to learn from data, got {config.replay!r}")
    rows = DecisionSampler(data, config.batch_size, n_step=config._span, **options)
    decisions.check_data(data, gap_discount=config.discount if config.time_gaps else None)
    return rows


def buffer(config: Any, spec: Spec) -> Buffer:
    """Returns the buffer to learn from online."""
    if config.time_gaps and config._span > 1:
        raise ValueError("time_gaps with n_step above 1 is for learning from data")
    if config.replay == "none":
        return RecentBuffer()
    rows = ReplayBuffer(config.buffer_size, config.batch_size)
    if config.hindsight:
        if spec.num_agents is not None:
            raise ValueError(f"hindsight is for one agent, but num_agents is {spec.num_agents}")
        rules = config.goal_reward, config.goal_terminated
        return HindsightBuffer(rows, *rules, config.hindsight, config.hindsight_share)
    if config._span > 1:
        sizes = config.buffer_size, config.batch_size, config._span
        rows = NStepBuffer(*sizes, config.discount, chunks=config.chunk_size > 1)
    drawn: ReplayBuffer | PrioritizedBuffer = rows
    if config.replay == "prioritized":
        drawn = PrioritizedBuffer(
            rows, config.priority_exponent, config.priority_correction, config.priority_updates
        )
    return drawn if config.frame_stack is None else FrameBuffer(drawn, config.frame_stack)
