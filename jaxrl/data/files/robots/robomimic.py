"""robomimic's HDF5 (Mandlekar et al., 2021), which MimicGen, LIBERO and Isaac Lab also write.

Each group `data/demo_<i>` has `obs/<key>` and `actions`, and perhaps `next_obs/<key>`, `rewards`
and `dones`. Each array `mask/<split>` lists the names of some such groups.
"""

import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl.data import columns
from jaxrl.data.files import hdf5
from jaxrl.data.files.robots import recordings
from jaxrl.data.files.robots.recordings import Recordings, Request
from jaxrl.data.files.source import blaming
from jaxrl.spaces import listed, natural


def is_at(place: Any) -> bool:
    """Whether it is such a file."""
    if not (isinstance(place, pathlib.Path) and hdf5.is_at(place)):
        return False
    with hdf5.open_file(place) as file:
        return bool(_demonstrations(file))


class File(Recordings):
    """One such file. Its first demonstration says which arrays there are."""

    def __init__(self, path: pathlib.Path, request: Request) -> None:
        super().__init__(path, request)
        with hdf5.open_file(path) as file:
            self._demos = _in_split(file, request.split)
            first = _stored(hdf5.node(file["data"], self._demos[0]))
            seen = [name.removeprefix("obs/") for name in first if name.startswith("obs/")]
            if not seen:
                raise ValueError(
                    f"data/{self._demos[0]} has no obs. If it has only the simulator's states, "
                    "robomimic's script dataset_states_to_obs.py makes observations of them"
                )
            others = [name for name in first if not name.startswith(("obs/", "next_obs/"))]
            usual = {"action": "actions", "reward": "rewards"}
            self._choose(
                {"features": seen, "action": others, "reward": others},
                {"features": seen} | {k: x if x in others else None for k, x in usual.items()},
            )
            self._keys = {
                role: {name: "obs/" * (role == "features") + name for name in names}
                for role, names in self.names.items()
            }
            self._has_finals = all(f"next_{x}" in first for x in self._keys["features"].values())
            keys = [key for own in self._keys.values() for key in own.values()]
            self._needed = keys + ["dones"] * ("dones" in first)
            self._needed += [
                f"next_{x}" for x in self._keys["features"].values() if self._has_finals
            ]

            lengths = self._each(file, slice(None), self._length)
            self._index(np.array(lengths), [first[key] for key in keys])
            flags = self._each(file, slice(None), _dones) if "dones" in first else None
            self._decide(flags and np.concatenate(flags))
            self._leave_out({*seen, *others} - {"dones"})
            if request.split is None and (splits := _members(file, "mask")):
                self.notes += (f"all its splits are read; split chooses among {listed(splits)}",)

    def _arrays(self, episodes: slice, rows: slice) -> tuple[dict[str, Any], dict[str, Any] | None]:
        with hdf5.open_file(self.path) as file:
            parts = self._each(file, episodes, self._values)
        found: tuple[Any, Any] = recordings.joined(zip(self._demos[episodes], parts, strict=True))
        return found

    def _values(self, demo: Any) -> tuple[dict[str, Any], dict[str, Any] | None]:
        def read(keys: dict[str, str], prefix: str = "", rows: Any = ()) -> dict[str, Any]:
            values = hdf5.Values(demo, rows)
            return {name: columns.read(prefix + x, values[prefix + x]) for name, x in keys.items()}

        found = {role: read(keys) for role, keys in self._keys.items()}
        found["reward"] = {name: x.astype(np.float32) for name, x in found["reward"].items()}
        last = slice(len(demo[self._needed[0]]) - 1, None)
        return found, read(self._keys["features"], "next_", last) if self._has_finals else None

    def _length(self, demo: Any) -> int:
        stored = _stored(demo)
        if missing := [key for key in self._needed if key not in stored]:
            raise ValueError(f"it has no {missing[0]}, which {self._demos[0]} has")
        if not (count := hdf5.rows_of({key: stored[key] for key in self._needed})):
            raise ValueError("it has no steps")
        return count

    def _each(self, file: Any, episodes: slice, read: Callable[[Any], Any]) -> list[Any]:
        found = []
        for name in self._demos[episodes]:
            with blaming(name):
                found.append(read(hdf5.node(file["data"], name)))
        return found


def _stored(demo: Any) -> dict[str, Any]:
    """A demonstration's arrays, unread, by their paths within it."""
    found = hdf5.arrays(demo.parent, demo.name.rpartition("/")[2])
    return {x.name.removeprefix(f"{demo.name}/"): x for x in found}


def _dones(demo: Any) -> Any:
    return columns.flags("dones", hdf5.Values(demo)["dones"], None)


def _members(file: Any, key: str) -> list[str]:
    """The names in one of the file's own groups, with numbers in their order."""
    import h5py

    is_own = isinstance(file.get(key, getlink=True), h5py.HardLink)
    return sorted(file[key], key=natural) if is_own and isinstance(file[key], h5py.Group) else []


def _demonstrations(file: Any) -> list[str]:
    return [name for name in _members(file, "data") if name.startswith("demo")]


def _in_split(file: Any, split: str | None) -> list[str]:
    demos = _demonstrations(file)
    if split is None:
        return demos
    if split not in (splits := _members(file, "mask")):
        raise recordings.no_such_split(split, splits)
    chosen = set(np.ravel(hdf5.datasets(file["mask"], split)).astype(np.bytes_).astype(str))
    if unknown := sorted(chosen.difference(demos)):
        raise ValueError(f"mask/{split} lists {unknown[0]}, which is not in data")
    if not chosen:
        raise ValueError(f"mask/{split} lists no demonstration")
    return [name for name in demos if name in chosen]
