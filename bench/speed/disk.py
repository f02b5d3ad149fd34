"""IQL on data that is larger than the memory allowed, beside the same updates from memory."""

import json
import os
import pathlib
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np
import tyro

from bench.harness import report

# Humanoid's sizes.
OBSERVATION, ACTION, EPISODE = 376, 17, 1000
CAP = 2 * 10**9


def write(folder: pathlib.Path, layout: str, gigabytes: float) -> str:
    """Writes random episodes, as one HDF5 file or as jaxrl's files of 250 MB."""
    import h5py

    from jaxrl.data import Episodes

    rng, rows = np.random.default_rng(0), 160 * EPISODE
    parts = int(np.ceil(gigabytes * 1e9 / (rows * 4 * (OBSERVATION + ACTION + 1))))
    with h5py.File(folder / "data.hdf5", "w") as file:
        for i in range(parts):
            arrays = {
                "observation": rng.random((rows, OBSERVATION), np.float32),
                "action": rng.random((rows, ACTION), np.float32),
                "reward": rng.random(rows, np.float32),
                "terminated": np.zeros(rows, bool),
                "truncated": _ends(rng, rows),
            }
            if layout == "jaxrl":
                Episodes.from_arrays(**arrays).save(folder / f"{i}.npz")
            for name, x in arrays.items() if layout == "HDF5" else ():
                column = file.require_dataset(name, (parts * rows, *x.shape[1:]), x.dtype)
                column[i * rows : (i + 1) * rows] = x
    return str(folder / ("*.npz" if layout == "jaxrl" else "data.hdf5"))


def _ends(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Episodes of half to all of the longest length, so that no two shards are of one size."""
    ends = np.cumsum(rng.integers(EPISODE // 2, EPISODE + 1, 2 * rows // EPISODE))
    return np.isin(np.arange(1, rows + 1), [*ends, rows])


def train(path: str, on_disk: bool, updates: int) -> None:
    """Prints one process's figures. The kernel refuses it more than the cap, if data is on disk."""
    if on_disk:
        resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    import jaxrl

    began = time.perf_counter()
    data = jaxrl.data.OnDisk(path) if on_disk else jaxrl.data.load(path)
    opening = time.perf_counter() - began
    for file in pathlib.Path(path).parent.iterdir():  # The shards must come from the disk itself.
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    run = jaxrl.train(jaxrl.algorithms.iql, data=data, steps=updates, progress=False)
    seconds = sum(row["time/training"] for row in run.history)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"rate": updates / seconds, "opening": opening, "peak": peak}))


def _in_a_process(path: str, on_disk: bool, updates: int) -> dict[str, float]:
    program = f"from bench.speed.disk import train; train({path!r}, {on_disk}, {updates})"
    return json.loads(subprocess.check_output([sys.executable, "-c", program]))


def main(gigabytes: float = 10, updates: int = 3000, folder: pathlib.Path | None = None) -> None:
    """Each run from the disk stands between two from memory, which have 250 MB of the same data.

    Args:
        gigabytes: The size of the data.
        updates: Each run's. A shard lasts for about 500.
        folder: Where the files go for a while; by default the system's temporary folder.
    """
    rows = []
    with tempfile.TemporaryDirectory(dir=folder) as small:
        whole = write(pathlib.Path(small), "HDF5", 0.25)
        for layout in ("HDF5", "jaxrl"):
            with tempfile.TemporaryDirectory(dir=folder) as large:
                path = write(pathlib.Path(large), layout, gigabytes)
                os.sync()
                before, own, after = (
                    _in_a_process(path if on_disk else whole, on_disk, updates // (2 - on_disk))
                    for on_disk in (False, True, False)
                )
            in_memory = (before["rate"] + after["rate"]) / 2
            rates = f"{own['rate']:.0f}", f"{in_memory:.0f}", f"{own['rate'] / in_memory:.0%}"
            rows.append([layout, *rates, f"{own['peak'] / 1e9:.2f}", f"{own['opening']:.0f}"])
    header = ["updates a second", "from memory", "share", "peak GB", "seconds to open"]
    report.table([f"{gigabytes:g} GB", *header], rows)


if __name__ == "__main__":
    tyro.cli(main)
