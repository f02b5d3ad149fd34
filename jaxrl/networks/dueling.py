"""The dueling network (Wang et al., 2016)."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import linen as nn

from jaxrl.networks.mlp import MLP
from jaxrl.types import PyTree


class Dueling(nn.Module):
    """Action values as Q = V + A − mean A, where the mean is over all actions, legal or not.

    It takes what an `MLP` takes. V and A share all hidden layers but the last.

    Attributes:
        hidden: The widths of the hidden layers.
        outputs: The number of actions.
        dtype: As for an `MLP`. The last shared layer stays in float32 too.
        atoms: How many numbers each action has, side by side, as for a distribution of returns.
    """

    hidden: Sequence[int]
    outputs: int
    dtype: Any = None
    atoms: int = 1

    def __post_init__(self) -> None:
        self.hidden = tuple(self.hidden)  # A list would make the module unhashable.
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: PyTree) -> jax.Array:
        shared, own = self.hidden[:-1], self.hidden[-1:]
        if shared:
            inputs = nn.relu(MLP(shared[:-1], shared[-1], dtype=self.dtype, name="shared")(inputs))
        value = MLP(own, self.atoms, dtype=self.dtype, name="value")(inputs)
        advantage = MLP(own, self.outputs * self.atoms, dtype=self.dtype, name="advantage")(inputs)
        advantage = advantage.reshape(len(value), self.outputs, self.atoms)
        q = value[:, None] + advantage - advantage.mean(axis=1, keepdims=True)
        return jax.lax.collapse(q, 1)
