"""Printing results."""

import importlib.metadata
import os
import pathlib
import platform
import re
from collections.abc import Iterable, Sequence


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
