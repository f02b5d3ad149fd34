"""Keeping a cost's mean sum per episode to a limit, by putting a price on it.

The learner is paid r − λ · c (Tessler et al., 2019). The logarithm of λ follows the relative excess
e = (cost per episode − limit) / limit, and the sum of that so far (Stooke et al., 2020):

    λ = (mean |r| / mean |c|) · exp(2 · e + Σ rate · e / rms(e))

So it works alike in any units, and a small excess that lasts is soon priced. The sum pauses while
the excess shrinks: a policy takes time to turn, and λ would meanwhile run far past its mark. The
constants were chosen on the tasks of `bench.learning.cost_limits`, with seeds of their own.

If the first episodes are over the limit, it is eased in from there. A policy that had to meet it at
once would stop exploring before it had found the reward.
"""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl._helpers import schedules
from jaxrl._helpers.trees import padded
from jaxrl.algorithms.parts.batches import Batch
from jaxrl.types import Metrics

# λ in units of that ratio: at first, and its least and its most.
_FIRST, _LEAST, _MOST = map(math.log, (0.1, 0.01, 1000))
_GAIN = 2.0
# The share of the cost per episode that a batch in which episodes end replaces.
_SMOOTHING = 0.7
# Likewise of the excess's mean and mean square; and the least rms.
_FOLLOWING, _LEAST_RMS = 0.2, 0.05
# The limit is eased in over this share of the learning rate's decay, or else of so many updates.
_EASED_SHARE, _USUAL_UPDATES = 0.5, 100


class Price(struct.PyTreeNode):
    """What λ is worked out from.

    Attributes:
        integral: The sum of the excesses, each times its rate.
        unfinished: The costs so far of the episodes in progress, over all envs.
        spent: A running mean of the costs of the episodes that ended in a batch.
        episodes: That of their number.
        first: The cost of the first episodes to end.
        moments: The running means of the excess and of its square.
        sizes: The means of |r| and of |c|.
        batches: How many those are of.
    """

    integral: jax.Array
    unfinished: jax.Array
    spent: jax.Array
    episodes: jax.Array
    first: jax.Array
    moments: jax.Array
    sizes: jax.Array
    batches: jax.Array

    @classmethod
    def fresh(cls) -> Self:
        zero: Any = np.float32(0)
        pair: Any = np.zeros(2, np.float32)
        return cls(zero + _FIRST, zero, zero, zero, zero, pair, pair, zero)


def charged(price: Price, config: Any, batch: Batch, rate: Any) -> tuple[Price, Batch, Metrics]:
    """Moves the price by a rollout, and takes that rollout's costs off its rewards.

    `rate` should fall as the learning rate does, or the price would outrun the policy.
    """
    if not isinstance(batch.extras, Mapping) or config.cost_key not in batch.extras:
        raise ValueError(f"batch.extras lacks {config.cost_key!r}, which cost_limit needs")
    cost, ended = (
        batch.extras[config.cost_key].astype(jnp.float32),
        batch.terminated | batch.truncated,
    )
    by_env = (x.reshape(config.rollout_steps, -1) for x in (cost, ended))
    unfinished, count = _unfinished(price.unfinished, *by_env), ended.sum()
    spent = price.unfinished + cost.sum() - unfinished

    share = jnp.where(count > 0, _SMOOTHING, 0)
    sizes = jnp.stack([jnp.abs(batch.reward).mean(), jnp.abs(cost).mean()])
    price = price.replace(
        unfinished=unfinished,
        first=jnp.where(price.episodes > 0, price.first, spent / jnp.maximum(count, 1)),
        spent=price.spent + share * (spent - price.spent),
        episodes=price.episodes + share * (count - price.episodes),
        sizes=price.sizes + (sizes - price.sizes) / (price.batches + 1),
        batches=price.batches + 1,
    )
    allowed, is_priced = _limit(price, config) * price.episodes, (price.sizes > 0).all()
    excess = jnp.clip((price.spent - allowed) / jnp.maximum(allowed, 1e-20), -1, 2) * is_priced
    moments = price.moments + _FOLLOWING * (jnp.stack([excess, excess**2]) - price.moments)
    is_shrinking = excess * (excess - moments[0]) < 0
    step = jnp.where(is_shrinking, 0, rate * excess / jnp.sqrt(moments[1] + _LEAST_RMS**2))
    integral = jnp.clip(price.integral + step, _LEAST, _MOST)
    unit = jnp.where(is_priced, price.sizes[0] / jnp.where(is_priced, price.sizes[1], 1), 0)
    multiplier = unit * jnp.exp(integral + _GAIN * excess)

    paid = batch.replace(reward=batch.reward - multiplier * padded(cost, batch.reward))
    metrics = {
        "episode_cost": jnp.where(count > 0, spent / count, jnp.nan),
        "cost_price": multiplier,
    }
    return price.replace(integral=integral, moments=moments), paid, metrics


def _limit(price: Price, config: Any) -> jax.Array:
    length = _USUAL_UPDATES if config.decay_updates is None else config.decay_updates
    start = jnp.maximum(price.first, config.cost_limit)
    left = schedules.linear(1, 0, _EASED_SHARE * length, price.batches)
    limit: jax.Array = config.cost_limit + (start - config.cost_limit) * left**3
    return limit


def _unfinished(before: jax.Array, cost: jax.Array, ended: jax.Array) -> jax.Array:
    """The costs of the episodes in progress after a rollout, whose axes are steps and envs.

    A state does not know how many envs there are, so each counts as having had an equal part of
    `before`. That may credit a cost to another episode, but never loses one.
    """
    is_after_last_end = jnp.cumsum(ended[::-1], axis=0)[::-1] == 0
    return jnp.where(is_after_last_end, cost, 0).sum() + before * is_after_last_end[0].mean()
