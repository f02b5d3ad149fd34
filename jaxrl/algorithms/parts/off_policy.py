"""What off-policy algorithms share: their batches, and the loss of a value against its target."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl._helpers.checks import check_size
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
from jaxrl.types import Buffer, Metrics, Sampler, Spec

_LOSSES = {"huber": optax.huber_loss, "mse": optax.squared_error}


def check_replay(config: Any) -> None:
    """Checks that the settings which `buffer` reads go together."""
    check_size("buffer_size", config.buffer_size, low=config.batch_size)
    check_size("n_step", config.n_step, high=config.buffer_size)
    if config.n_step > 1 and _replay(config) == "none":
        raise ValueError(f"n_step must be 1 when replay is 'none', got {config.n_step}")
    if getattr(config, "hindsight", None):
        for name, plain in (("replay", "uniform"), ("n_step", 1), ("frame_stack", None)):
            if (value := getattr(config, name)) != plain:
                raise ValueError(f"{name} must be {plain!r} with hindsight, got {value!r}")
        return
    for name in ("goal_reward", "goal_terminated"):
        if getattr(config, name, None) is not None:
            raise ValueError(f'{name} is used only with hindsight, as in hindsight="future"')


def critic_metrics(losses: Metrics, values: Metrics, target: jax.Array) -> Metrics:
    """Each critic's loss and their mean, the mean value, and each row's absolute error."""
    q = jnp.stack(list(values.values()))
    return {
        "loss": jnp.stack(list(losses.values())).mean(),
        **{f"{name}_loss": loss for name, loss in losses.items()},
        "q_value": q.mean(),
        "priority": per_row(jnp.abs(q - target[None]).mean(axis=0)),
    }


def losses(loss: Any, value: jax.Array, target: jax.Array) -> jax.Array:
    """Each row's loss, by a setting named `loss`."""
    if value.shape != target.shape:
        raise ValueError(f"the values have shape {value.shape}, but their targets {target.shape}")
    found: jax.Array = (loss if callable(loss) else _LOSSES[loss])(value, target)
    if jnp.shape(found) != value.shape:
        raise ValueError(f"loss must give one value per row, {value.shape}, not {jnp.shape(found)}")
    return found


def sampler(config: Any, data: Episodes) -> Sampler:
    """Returns the batches to learn from offline, by epochs."""
    return decision_sampler(config, data)


def decision_sampler(config: Any, data: Episodes, **options: Any) -> Sampler:
    """`sampler`, with further options of a `DecisionSampler`."""
    if getattr(config, "target_unit", "updates") != "updates":
        raise ValueError("target_unit must be 'updates' to learn from data, with no env to count")
    if getattr(config, "hindsight", None):
        raise ValueError("hindsight is for learning in an env; give it data there, as prefill")
    if _replay(config) != "uniform":
        raise ValueError(f"replay must be 'uniform' to learn from data, got {config.replay!r}")
    rows = DecisionSampler(data, config.batch_size, n_step=config.n_step, **options)
    by_gaps = getattr(config, "time_gaps", False)
    decisions.check_data(data, gap_discount=config.discount if by_gaps else None)
    return rows


def buffer(config: Any, spec: Spec) -> Buffer:
    """Returns the buffer to learn from online."""
    if getattr(config, "time_gaps", False) and config.n_step > 1:
        raise ValueError("time_gaps with n_step above 1 is for learning from data")
    if _replay(config) == "none":
        return RecentBuffer()
    rows = ReplayBuffer(config.buffer_size, config.batch_size)
    if strategy := getattr(config, "hindsight", None):
        if spec.num_agents is not None:
            raise ValueError(f"hindsight is for one agent, but num_agents is {spec.num_agents}")
        rules = config.goal_reward, config.goal_terminated
        return HindsightBuffer(rows, *rules, strategy, config.hindsight_share)
    if config.n_step > 1:
        rows = NStepBuffer(config.buffer_size, config.batch_size, config.n_step, config.discount)
    drawn: ReplayBuffer | PrioritizedBuffer = rows
    if _replay(config) == "prioritized":
        drawn = PrioritizedBuffer(
            rows, config.priority_exponent, config.priority_correction, config.priority_updates
        )
    stack = getattr(config, "frame_stack", None)
    return drawn if stack is None else FrameBuffer(drawn, stack)


def _replay(config: Any) -> str:
    return getattr(config, "replay", "uniform")
