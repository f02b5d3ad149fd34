"""Agreement between the processes of one run. Each must ask the same questions in one order."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils


@dataclasses.dataclass(frozen=True)
class Hosts:
    """All of `jax.distributed`'s processes if `joined`, and otherwise this one."""

    joined: bool

    @property
    def is_writer(self) -> bool:
        """Whether this is the one that writes files, logs and the progress bar."""
        return not self.joined or jax.process_index() == 0

    def most(self, number: int) -> int:
        """The largest of the hosts' numbers."""
        return max(self._all(number))

    def any(self, flag: bool) -> bool:
        return bool(self.most(int(flag)))

    def agree(self, number: int) -> bool:
        """Whether all have the same number."""
        return len(set(self._all(number))) == 1

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all to end the block. If it fails on one it fails on all, so none is left."""
        try:
            yield
        except Exception:
            self.any(True)
            raise
        if self.any(False):
            raise RuntimeError("another host could not start this run; its error says why")

    def _all(self, number: int) -> list[int]:
        if not self.joined:
            return [number]
        halves = multihost_utils.process_allgather(np.array(divmod(number, 2**31), np.int32))
        return [high * 2**31 + low for high, low in halves.tolist()]
