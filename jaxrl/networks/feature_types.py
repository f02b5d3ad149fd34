"""From a table's raw features to a network's inputs, by each feature's type."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl.types import Features

KINDS = ("continuous", "binary", "probability", "enum", "boxcox", "quantile")
CONTINUOUS, BINARY, PROBABILITY, ENUM, BOXCOX, QUANTILE = range(len(KINDS))
# The pieces of a quantile map.
PIECES = 20
# The value of the slot that says that a number is missing.
MISSING = np.inf


class FeatureTypes(struct.PyTreeNode):
    """Gives (f(x) − mean) / std for each feature, and then the one-hot slots.

    The shapes depend on the space alone, so that fitting changes only values. A missing feature
    gives zeros in all but a slot for that, and so does an enum in all but the slot of its value.

    Attributes:
        kind: Which f each feature has, as a position in KINDS.
        origin: Box–Cox's f is (((x − origin) / unit)^power − 1) / power.
        edges: Where each piece of a quantile map starts. It rises by 1, at its entry of `slopes`.
        values: The value that turns each slot on, or NaN.
        limit: Outputs are kept within ± this.
    """

    kind: Any
    mean: Any
    std: Any
    origin: Any
    unit: Any
    power: Any
    edges: Any
    slopes: Any
    values: Any
    limit: Any

    @classmethod
    def neutral(cls, space: Features) -> Self:
        """NumPy arrays that leave numbers as they are, and one-hot encode every label."""
        size, labelled = len(space.names), [name in space.categories for name in space.names]
        values = [
            np.arange(slots) if has_labels else np.full(slots, np.nan)
            for slots, has_labels in zip(space.slots, labelled, strict=True)
        ]
        return cls(
            kind=np.where(labelled, ENUM, CONTINUOUS).astype(np.int32),
            **{name: np.zeros(size, np.float32) for name in ("mean", "origin")},
            **{name: np.ones(size, np.float32) for name in ("std", "unit", "power")},
            **{name: np.zeros((size, PIECES), np.float32) for name in ("edges", "slopes")},
            values=np.concatenate(values).astype(np.float32),
            limit=np.float32(np.inf),
        )

    def __call__(self, space: Features, x: jax.Array) -> jax.Array:
        """Takes features with one batch axis."""
        own = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], self)
        absent, owners = jnp.isnan(x), np.repeat(np.arange(len(space.slots)), space.slots)
        slots = []  # ONNX cannot reshape an empty array.
        if len(owners):
            slots.append((jnp.where(absent, MISSING, x)[:, owners] == own.values).astype(x.dtype))
        x = jnp.where(absent, 0, x)
        logarithm = jnp.log(jnp.maximum(x - own.origin, 1e-6) / own.unit)
        forms = {
            BINARY: (x != 0).astype(x.dtype),
            PROBABILITY: jax.scipy.special.logit(jnp.clip(x, 1e-5, 1 - 1e-5)),
            BOXCOX: jnp.expm1(own.power * logarithm) / own.power,
            QUANTILE: jnp.clip((x[..., None] - own.edges) * own.slopes, 0, 1).sum(axis=-1),
        }
        for kind, form in forms.items():
            x = jnp.where(own.kind == kind, form, x)
        x = jnp.clip((x - own.mean) / own.std, -self.limit, self.limit)
        x = jnp.where(absent | (own.kind == ENUM), 0, x)
        return jnp.concatenate([x, *slots], axis=1)
