"""A small summary of some rows, by which other data can be found to overlap them."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl.data.episodes import Episodes

# The most hashes in a fingerprint, and about how many entries of each array a hash reads.
_MOST_HASHES, _MOST_ENTRIES = 2**16, 64
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Fingerprint(NamedTuple):
    """Hashes of rows' observations, actions and rewards. Saved runs hold these, so they are fixed.

    Attributes:
        hashes: The smallest distinct ones, in order, which are a fair sample of them all.
        repeated: The share of the rows that equal another. It is about the chance that a fresh row
            equals one of these (Good, 1953), which is high if there are few kinds of row.
        total: The sum of all hashes, which tells the same rows in any order.
    """

    hashes: NDArray[np.uint64]
    repeated: Any
    total: Any

    @classmethod
    def of(cls, data: Episodes) -> "Fingerprint":
        hashes = _hashes(data)
        distinct, counts = np.unique(hashes, return_counts=True)
        return cls(
            distinct[:_MOST_HASHES].copy(), 1 - np.sum(counts == 1) / len(hashes), hashes.sum()
        )

    def share_in(self, data: Episodes) -> float:
        """The share of data's rows that are among these, beyond chance; 0 unless that is clear."""
        hashes = _hashes(data)
        if hashes.sum() == self.total:
            return 1.0
        if len(self.hashes) == _MOST_HASHES:
            hashes = hashes[hashes <= self.hashes[-1]]
        if not len(hashes) or self.repeated == 1:
            return 0.0
        chance = float(self.repeated)
        excess = np.isin(hashes, self.hashes).mean() - chance
        # Both shares are noisy, and the rows of an episode are not independent.
        noise = math.sqrt(chance * (1 - chance) * (1 / len(hashes) + 2 / len(self.hashes)))
        return float(excess / (1 - chance)) if excess > 0.01 + 5 * noise else 0.0


def _hashes(data: Episodes) -> NDArray[np.uint64]:
    hashes = np.zeros(data.steps, np.uint64)
    for array in jax.tree.leaves((data.observation, data.action, data.reward)):
        rows = array.reshape(data.steps, -1)
        entries = np.float32(0) + rows[:, :: max(rows.shape[1] // _MOST_ENTRIES, 1)].T
        for column in np.nan_to_num(entries.astype(np.float32, order="C"), nan=np.inf):
            hashes = (hashes ^ column.view(np.uint32)) * _MULTIPLIER + np.uint64(1)
            hashes ^= hashes >> np.uint64(29)
    return hashes
