"""Running statistics of metrics, kept on the device."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct


def exact_sum(total: jax.Array, lost: jax.Array, term: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One step of Kahan's sum: the new total, and what float32 has rounded off it so far."""
    after = total + (term := term + lost)
    return after, jnp.where(jnp.isfinite(after), term - (after - total), 0)


class Tally(struct.PyTreeNode):
    """The count, mean, spread and latest value of some metrics. NaN means not measured.

    Each field has one entry per name, so a step costs the same few operations for any number of
    metrics. The recurrence is Welford's, which does not cancel in float32 as a sum of squares does.
    """

    count: jax.Array
    mean: jax.Array
    mean_error: jax.Array
    squares: jax.Array
    last: jax.Array
    names: tuple[str, ...] = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, names: Iterable[str]) -> Self:
        """A tally with nothing in it."""
        names = tuple(sorted(names))
        count = jnp.zeros(len(names), jnp.int32)
        mean, mean_error, squares = (jnp.zeros(len(names), jnp.float32) for _ in range(3))
        return cls(count, mean, mean_error, squares, jnp.full_like(mean, jnp.nan), names)

    def cleared(self, wanted: Any) -> Self:
        """An empty tally if `wanted`, which may be traced, and otherwise this one."""
        return jax.tree.map(functools.partial(jnp.where, wanted), self.empty(self.names), self)

    def add(self, metrics: Mapping[str, jax.Array]) -> Self:
        """Counts a scalar of each metric, or a vector of each."""
        if not self.names:
            return self
        values = jnp.stack([jnp.ravel(metrics[name]).astype(jnp.float32) for name in self.names])
        measured = ~jnp.isnan(values)
        count = self.count + measured.sum(axis=1, dtype=jnp.int32)

        before = jnp.where(measured, values - self.mean[:, None], 0)
        # Kahan's compensation: without it the mean stalls once its steps are below its last bit.
        shift = before.sum(axis=1) / jnp.maximum(count, 1) + self.mean_error
        mean = self.mean + shift
        after = jnp.where(measured, values - mean[:, None], 0)

        place = jnp.where(measured, jnp.arange(values.shape[1])[None], -1)
        latest = jnp.where(place == place.max(axis=1, keepdims=True), values, 0).sum(axis=1)
        return self.replace(
            count=count,
            mean=mean,
            mean_error=shift - (mean - self.mean),
            squares=self.squares + (before * after).sum(axis=1),
            last=jnp.where(measured.any(axis=1), latest, self.last),
        )

    def summary(self) -> dict[str, dict[str, jax.Array]]:
        """Each metric's `count`, `mean`, population `std` and `last`; NaN if never measured."""
        xp = self.count.__array_namespace__()  # NumPy's, for a tally that is on the host.
        variance = xp.maximum(self.squares, 0) / xp.maximum(self.count, 1).astype(xp.float32)
        columns = {
            "count": self.count,
            "mean": xp.where(self.count > 0, self.mean, xp.nan),
            "std": xp.where(self.count > 0, xp.sqrt(variance), xp.nan),
            "last": self.last,
        }
        return {
            name: {statistic: column[..., i] for statistic, column in columns.items()}
            for i, name in enumerate(self.names)
        }
