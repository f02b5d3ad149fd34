"""Refusing a file before it fills the memory."""

import math
import pathlib
from collections.abc import Mapping
from typing import Any

from jaxrl.data.summaries import size

# Where each version of Linux's control groups keeps a limit. psutil reports the host's memory.
_LIMITS = {"/sys/fs/cgroup": "memory.max", "/sys/fs/cgroup/memory": "memory.limit_in_bytes"}
# Reading holds a file's arrays, and for a while the Episodes made of them too.
_COPIES = 2


def available() -> int:
    """The bytes that this process could still use."""
    import psutil

    free = [psutil.virtual_memory().available]
    for limit in _limit_files():
        if limit.is_file() and (text := limit.read_text().strip()).isdecimal():
            free.append(int(text) - psutil.Process().memory_info().rss)
    if hasattr(process := psutil.Process(), "rlimit"):  # What `ulimit -v` and `ulimit -d` set.
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free.append(most - taken)
    return int(min(free))


def _limit_files() -> list[pathlib.Path]:
    """A container's, and those of the groups that a scheduler has put this process in."""
    own = pathlib.Path("/proc/self/cgroup")
    lines = own.read_text().splitlines() if own.is_file() else []
    paths = [pathlib.Path(line.split(":", 2)[-1].lstrip("/")) for line in lines if _counts(line)]
    groups = {pathlib.Path(), *paths, *(parent for path in paths for parent in path.parents)}
    return [root / group / name for root, name in _LIMITS.items() for group in groups]


def _counts(line: str) -> bool:
    return "::" in line or ":memory:" in line


def bytes_of(shape: tuple[int, ...], dtype: Any) -> int:
    """An array's size, which may pass 64 bits."""
    return int(math.prod(map(int, shape)) * dtype.itemsize)


def check_fits(declared: Mapping[str, int], *, can_stay: bool = False) -> None:
    """Takes the bytes that a file declares for each field, and whether it can stay on disk."""
    total, free = sum(declared.values()), available()
    if _COPIES * total > free:
        largest = max(declared, key=declared.__getitem__)
        hint = ". To train on it, use jaxrl.data.OnDisk, or train's --on-disk" * can_stay
        raise ValueError(
            f"it declares {size(total)} of data ({size(declared[largest])} in {largest}), and "
            f"reading takes up to twice that, but {size(max(free, 0))} of memory is free{hint}"
        )
