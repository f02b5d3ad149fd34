"""What the benchmarks run on."""

import functools
import os
import pathlib
import platform
import re
import resource
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# The environments that `make bench` sets up: for bench/speed/peers.txt, for the current gymnax, and
# for a newer Python, which gets a newer JAX.
PYTHONS = {"": sys.executable}
PYTHONS |= {name: f".venv-{name}/bin/python" for name in ("peers", "gymnax", "newer")}


def describe(libraries: Sequence[str]) -> str:
    """The hardware, and versions. A library in another environment goes as `peers:rejax`."""
    cpuinfo = pathlib.Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = [f"Python {platform.python_version()}"]
    for library in ("jaxrl", "jax", *libraries):
        where, _, name = library.rpartition(":")
        versions.append(f"{name} {version(name, where)}")
    processor = f"{CORES} cores of {model[1] if model else platform.processor()}"
    return f"{processor}, {accelerator() or 'no accelerator'}; {', '.join(versions)}"


@functools.cache
def accelerator() -> str | None:
    """The name of the one that JAX uses."""
    device = _ask("", "import jax; print(jax.devices()[0].device_kind)")
    return None if device == "cpu" else device


def version(library: str, where: str = "") -> str:
    """A library's, in one of `PYTHONS`. jaxrl may be a checkout that is not installed."""
    if library == "jaxrl":
        return _ask(where, "import jaxrl; print(jaxrl.__version__)")
    return _ask(where, f"from importlib.metadata import version; print(version({library!r}))")


def peak_memory() -> int:
    """This process's, in bytes."""
    if (status := pathlib.Path("/proc/self/status")).exists():  # Linux's rusage has the parent's.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def torch_device(threads: int) -> Any:
    """Has PyTorch use so many threads and its fused Adam, and returns its GPU if it has one."""
    import torch

    torch.set_num_threads(threads)
    for kind in (torch.optim.Adam, torch.optim.AdamW):  # Some libraries have no setting for it.
        kind.__init__ = functools.partialmethod(kind.__init__, fused=True)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # JAX does both by default: products in TF32, and trying each kernel for a convolution.
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda")


def use_torch(threads: int) -> None:
    """Also has PyTorch make all tensors on any GPU. That slows each call, so not on a CPU."""
    import torch

    if (device := torch_device(threads)).type != "cpu":
        torch.set_default_device(device)


def _ask(where: str, program: str) -> str:
    """In a process of its own, so that this one holds no GPU."""
    return subprocess.check_output([PYTHONS[where], "-c", program], text=True).strip()
