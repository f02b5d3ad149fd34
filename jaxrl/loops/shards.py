"""Batches from data on disk: a pass through one shard after another, in a fixed order."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl._helpers import draws
from jaxrl.data import Episodes, OnDisk
from jaxrl.loops.streaming import Stretch
from jaxrl.types import Sampler


class Shards:
    """Gives each shard as many updates as its steps fill batches, and reads the next meanwhile.

    Args:
        data: The data.
        sampler: The algorithm's sampler of some Episodes.
        batch_size: The steps that a batch counts for.

    Attributes:
        epoch: The updates of a pass through all shards.
    """

    def __init__(
        self, data: OnDisk, sampler: Callable[[Episodes], Sampler], batch_size: int
    ) -> None:
        self._data, self._sampler = data, sampler
        self._updates = -(-np.array(data._shard_steps) // batch_size)
        self._ends = np.cumsum(self._updates)
        self.epoch = int(self._ends[-1])
        self._reader, self._lock = concurrent.futures.ThreadPoolExecutor(1), threading.Lock()
        self._held: dict[int, concurrent.futures.Future[Sampler]] = {}

    def stretch_at(self, key: Any, update: int) -> Stretch:
        """The pass through a shard in which an update lies."""
        epoch, place = divmod(update, self.epoch)
        shard = int(np.searchsorted(self._ends, place, side="right"))
        end = epoch * self.epoch + int(self._ends[shard])
        own_key = draws.fold_in(key, epoch * len(self._ends) + shard)
        return Stretch(self._of(shard), own_key, end - int(self._updates[shard]), end)

    def _of(self, shard: int) -> Sampler:
        """A shard's sampler. The one before is kept too, for the blocks that are still to come."""
        before, after = ((shard + step) % len(self._ends) for step in (-1, 1))
        with self._lock:
            if missing := [i for i in dict.fromkeys([shard, after]) if i not in self._held]:
                self._held = {i: x for i, x in self._held.items() if i in (before, shard, after)}
                self._held |= {i: self._reader.submit(self._read, i) for i in missing}
            wanted = self._held[shard]
        return wanted.result()

    def _read(self, shard: int) -> Sampler:
        return self._sampler(self._data._shard(shard))
