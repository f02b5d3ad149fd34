"""Printing results."""

import importlib.metadata
import os
import pathlib
import platform
import re
from collections.abc import Iterable, Sequence

import numpy as np


def machine() -> str:
    import jax

    cpuinfo = pathlib.Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores, "
        f"device {jax.devices()[0].device_kind}, Python {platform.python_version()}, "
        f"JAX {importlib.metadata.version('jax')}"
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table."""
    for cells in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, cells)), "|")
    print(flush=True)


def spread(values: Sequence[float], digits: int = 0) -> str:
    low, middle, high = np.percentile(values, [25, 50, 75])
    return f"{middle:,.{digits}f} ({low:,.{digits}f}–{high:,.{digits}f})"


def compare(title: str, times: dict[str, list[float]]) -> None:
    """Ratios are to the first entry, round by round, so that slow spells of the machine cancel."""
    first = next(iter(times))
    table(
        [title, "µs per step", f"time ÷ {first}"],
        [[name, spread(t), spread(np.divide(t, times[first]), 2)] for name, t in times.items()],
    )
