"""The time and the memory that `jaxrl.data.load` takes, as a file grows."""

import concurrent.futures
import multiprocessing
import os
import pathlib
import pickle
import tempfile
import time
from typing import Any

import numpy as np
import psutil
import tyro

from bench.harness import machine, report

LAYOUTS = ("D4RL HDF5", "pickle", "stable-baselines .npz", "imitation .npz", "Minari", "jaxrl")
_LENGTH = 1000


def write(layout: str, steps: int, path: pathlib.Path) -> int:
    """Writes float32 data of Hopper's shapes, and returns the bytes of its arrays."""
    import h5py

    import jaxrl

    rng, count = np.random.default_rng(0), steps // _LENGTH
    seen = rng.random((count, _LENGTH + 1, 11), np.float32)
    fields: dict[str, Any] = {
        "observations": seen[:, :-1],
        "next_observations": seen[:, 1:],
        "actions": rng.random((count, _LENGTH, 3), np.float32),
        "rewards": rng.random((count, _LENGTH), np.float32),
        "terminals": np.zeros((count, _LENGTH), bool),
        "timeouts": np.tile(np.arange(_LENGTH) == _LENGTH - 1, (count, 1)),
    }
    flat = {name: x.reshape(steps, *x.shape[2:]) for name, x in fields.items()}
    if layout == "D4RL HDF5":
        with h5py.File(path, "w") as file:
            file.update(flat)
    elif layout == "pickle":
        with path.open("wb") as file:
            pickle.dump([{name: x[i] for name, x in fields.items()} for i in range(count)], file)
    elif layout.endswith(".npz"):
        flat = {name: flat[name] for name in ("observations", "actions", "rewards")}
        if layout.startswith("imitation"):
            flat["observations"] = seen.reshape(-1, 11)
            flat["indices"] = _LENGTH * np.arange(1, count)
        else:
            flat["episode_starts"] = np.arange(steps) % _LENGTH == 0
        with path.open("wb") as file:
            np.savez(file, **flat)
    else:
        del flat["next_observations"]
        data = jaxrl.data.Episodes.from_arrays(
            **{name[:-1]: flat[name] for name in ("observations", "actions", "rewards")},
            final_observation=seen[:, -1],
            truncated=flat["timeouts"],
        )
        data.save(path, format=layout.lower())
    return sum(x.nbytes for x in flat.values())


def read(path: pathlib.Path) -> tuple[float, float, int]:
    """Seconds in all, seconds outside the kernel, and the rise in peak memory."""
    from jaxrl.data import load

    before, began, user = psutil.Process().memory_info().rss, time.perf_counter(), os.times().user
    load(path, endings=_LENGTH)
    return time.perf_counter() - began, os.times().user - user, machine.peak_memory() - before


def main(steps: int = 1_000_000, rounds: int = 3) -> None:
    """Prints medians. Each load is in a new process, from a file that the system has cached.

    Args:
        steps: The steps of the smaller file. The larger has ten times as many.
        rounds: How many times each is loaded.
    """
    context, rows = multiprocessing.get_context("spawn"), []
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for layout in LAYOUTS:
            with tempfile.TemporaryDirectory() as folder:
                paths = {n: pathlib.Path(folder, f"steps{n}-v0") for n in (steps, 10 * steps)}
                sizes = [pool.submit(write, layout, *item).result() for item in paths.items()]
                loads = [list(pool.map(read, paths.values())) for _ in range(rounds)]
            small, large = np.median(loads, axis=0)
            growth = (f"{ratio:.1f}×" for ratio in large / small)
            peak = f"{large[2] / sizes[1]:.2f}× {sizes[1] / 1e6:,.0f} MB"
            rows.append([layout, f"{small[0]:.2f} s", f"{large[0]:.2f} s", *growth, peak])
    growths = "time grows", "user time grows", "memory grows"
    report.table(["layout", f"{steps:,} steps", f"{10 * steps:,}", *growths, "peak"], rows)


if __name__ == "__main__":
    tyro.cli(main)
