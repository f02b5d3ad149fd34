"""Reading a few episodes at a time, from jaxrl's own files and from HDF5."""

import pathlib
import zipfile
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl.data import columns
from jaxrl.data.episodes import Endings, Episodes
from jaxrl.data.files import archives, fields, hdf5, native, places
from jaxrl.data.files.source import Source, row_bytes
from jaxrl.types import PyTree

_LARGE = ("observation", "next_observation", "action")


def source_of(path: pathlib.Path, endings: Endings | None) -> Source:
    """Tells a file's layout from its contents, and finds its episodes."""
    if hdf5.is_at(path):
        with hdf5.open_file(path) as opened:
            is_flat = not hdf5.is_by_episode(opened)
        return _Flat(path, endings) if is_flat else _ByEpisode(path)
    if places.start_of(path).startswith(archives.MAGIC):
        with archives.open_file(path) as zipped:
            if native.HEADER in archives.Archive(zipped).names:
                return _Native(path, zipped)
    raise ValueError(
        "only HDF5 files, LeRobot's datasets and what Episodes.save wrote can stay on disk. Load "
        "it in parts that fit in memory, and save each"
    )


class _Native(Source):
    def __init__(self, path: pathlib.Path, file: zipfile.ZipFile) -> None:
        super().__init__(path)
        archive = archives.Archive(file)
        self._header, names = native.header(archive)
        self._stored = jax.tree.map(archive.on_disk, names)
        self._index(columns.scalars("lengths", self._stored["lengths"][:], None), self._rows)
        if self.lengths.sum() != self._stored["link"].shape[0]:
            raise ValueError("it is damaged: its episodes' lengths do not add up to its steps")

    @property
    def _rows(self) -> dict[str, Any]:
        return {k: x for k, x in self._stored.items() if k not in ("lengths", "undecided", "spare")}

    def _read(self, episodes: slice, rows: slice) -> Episodes:
        stored = jax.tree.map(lambda x: x[rows], self._rows)
        links = stored["link"][stored["link"] >= 0]
        spare = slice(int(links[0]), int(links[0]) + len(links)) if len(links) else slice(0)
        stored["link"][stored["link"] >= 0] -= spare.start or 0
        stored["spare"] = jax.tree.map(lambda x: x[spare], self._stored["spare"])
        stored |= {name: self._stored[name][episodes] for name in ("lengths", "undecided")}
        return native.episodes(self._header, stored)


class _Flat(Source):
    """D4RL's layout. Episodes are found as `load` finds them, with row numbers for observations."""

    def __init__(self, path: pathlib.Path, endings: Endings | None) -> None:
        super().__init__(path)
        with hdf5.open_file(path) as file:
            self._keys = fields.recognise(file)[0]
            if fields.has_closing_rows(self._keys) or hdf5.has_late_rewards(file):
                raise ValueError(
                    "its episodes' last rows are no steps, so it cannot stay on disk as it is. "
                    "Load it in parts that fit in memory, and save each"
                )
            large = {x: hdf5.datasets(file, self._keys[x]) for x in _LARGE if x in self._keys}
            small = {field: key for field, key in self._keys.items() if field not in _LARGE}
            count = hdf5.rows_of({self._keys[name]: x for name, x in large.items()})
            values = {key: hdf5.Values(file)[key] for key in small.values()}
            small["observation"] = self._keys["observation"]
            values[small["observation"]] = numbers = np.arange(count, dtype=np.int32)
            if "next_observation" in large:
                small["next_observation"] = self._keys["next_observation"]
                values[small["next_observation"]] = np.where(_jumps(large), -1, numbers + 1)
            outline = fields.from_flat(small, values, endings)
            self._index(outline.lengths, [large.get(x) for x in ("observation", "action")])
            if key := self._keys.get("action"):
                blocks = columns.blocks(
                    count, sum(map(row_bytes, jax.tree.leaves(large["action"])))
                )
                self._note_actions(hdf5.flat_values(file, {"action": key}, x)[key] for x in blocks)
        self._endings = {x: getattr(outline, x)[outline._ends] for x in ("terminated", "truncated")}
        self._undecided, self.warnings = outline.undecided, outline._warnings

    def _read(self, episodes: slice, rows: slice) -> Episodes:
        keys = {x: self._keys[x] for x in (*_LARGE, "reward") if x in self._keys}
        with hdf5.open_file(self.path) as file:
            read = fields.checked(keys, hdf5.flat_values(file, keys, rows))
        lengths = self.lengths[episodes]
        for name, flags in self._endings.items():
            read[name] = np.zeros(lengths.sum(), bool)
            read[name][np.cumsum(lengths) - 1] = flags[episodes]
        data = self._built(read, lengths)
        return data._replace(undecided=self._undecided[episodes].copy())


class _ByEpisode(Source):
    """d3rlpy 2's layout."""

    def __init__(self, path: pathlib.Path) -> None:
        super().__init__(path)
        with hdf5.open_file(path) as file:
            self._keys = hdf5.keys_by_episode(file)
            lengths = [hdf5.rows_of({own["rewards"]: file[own["rewards"]]}) for own in self._keys]
            large = [self._keys[0][name] for name in ("observations", "actions")]
            self._index(np.array(lengths), jax.tree.map(file.__getitem__, large))
            self._note_actions(hdf5.Values(file)[own["actions"]] for own in self._keys)

    def _read(self, episodes: slice, rows: slice) -> Episodes:
        with hdf5.open_file(self.path) as file:
            read, lengths = hdf5.read_episodes(file, self._keys, episodes)
        return self._built(read, lengths)


def _jumps(large: dict[str, PyTree]) -> NDArray[np.bool_]:
    """Where a next observation is not the following row's."""
    pair = {name: large[name] for name in ("observation", "next_observation")}
    leaves = jax.tree.leaves(pair)
    found = np.zeros(leaves[0].shape[0], bool)
    for block in columns.blocks(len(found), sum(map(row_bytes, leaves)) // 8):
        with_next = jax.tree.map(lambda x, at=block: x[at.start : at.stop + 1], pair)
        found[block] = fields.jumps(with_next)[: block.stop - block.start]
    return found
