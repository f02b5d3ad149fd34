"""Batches from data on disk: a pass through one shard after another, in a fixed order."""

import concurrent.futures
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxrl._helpers import draws
from jaxrl.data import Episodes, OnDisk
from jaxrl.loops import streaming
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

    def blocks(self, key: Any, first: int, length: int) -> Iterator[tuple[streaming.Block, int]]:
        """Does what `streaming.blocks` does. A batch depends on the key and its number alone."""
        while True:
            epoch, place = divmod(first, self.epoch)
            shard = int(np.searchsorted(self._ends, place, side="right"))
            left = int(self._ends[shard]) - place
            within, count = int(self._updates[shard]) - left, min(left, length)
            own_key = draws.fold_in(key, epoch * len(self._ends) + shard)
            for block, size in streaming.blocks(self._of(shard), own_key, within, count):
                yield block.replace(first=np.int32(block.first + first - within)), size
            first, length = first + count, length - count
            if not length:
                return

    def _of(self, shard: int) -> Sampler:
        """A shard's sampler. The one before is kept too, for a seed that is a little behind."""
        before, after = ((shard + step) % len(self._ends) for step in (-1, 1))
        with self._lock:
            self._held = {i: x for i, x in self._held.items() if i in (before, shard, after)}
            for i in (shard, after):
                if i not in self._held:
                    self._held[i] = self._reader.submit(self._read, i)
            wanted = self._held[shard]
        return wanted.result()

    def _read(self, shard: int) -> Sampler:
        return self._sampler(self._data._shard(shard))
