"""Reading a few episodes at a time, from jaxrl's own files and from HDF5."""

import abc
import pathlib
import zipfile
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl.data import columns, labels
from jaxrl.data.episodes import Endings, Episodes, build
from jaxrl.data.files import archives, fields, hdf5, native
from jaxrl.types import Discrete, PyTree, Transition

_LARGE = ("observation", "next_observation", "action")


class Source(abc.ABC):
    """One file.

    Attributes:
        lengths: Each episode's steps.
        step_bytes: About what a step takes in memory.
        warnings: What its layout leaves for the user to decide.
        actions: Its distinct actions, if they may be labels.
        named: The space of all files' actions, if they are labels.
    """

    lengths: NDArray[np.int64]
    step_bytes: int
    warnings: tuple[str, ...] = ()
    actions: Any = None
    named: Discrete | None = None

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path.absolute()
        self._stamp = _stamp(path)

    def read(self, episodes: slice) -> Episodes:
        """Consecutive episodes, checked as `load` would check them."""
        if _stamp(self.path) != self._stamp:
            raise ValueError("it has changed since it was opened")
        first = int(self._starts[episodes.start])
        return self._read(episodes, slice(first, first + int(self.lengths[episodes].sum())))

    def _index(self, lengths: NDArray[np.int64], large: PyTree) -> None:
        self.lengths = lengths.astype(np.int64)
        self._starts = np.cumsum(self.lengths) - self.lengths
        self.step_bytes = 16 + sum(_row_bytes(x) for x in jax.tree.leaves(large))

    def _note_actions(self, pieces: Iterable[Any]) -> None:
        """Reads no further than a piece of them that cannot be labels."""
        found = []
        for piece in pieces:
            if (column := labels.as_column(piece)) is None:
                return
            found.append(np.unique(column))
        self.actions = np.unique(np.concatenate(found))

    def _built(self, read: dict[str, Any], lengths: NDArray[np.int64]) -> Episodes:
        rows = Transition(**{"next_observation": None} | read)
        if self.named is None:
            return build(rows, lengths)
        index = labels.positions(labels.as_column(rows.action), self.named)
        data = build(rows.replace(action=index), lengths)
        return data._replace(spec=labels.with_found(data.spec, self.named))

    @abc.abstractmethod
    def _read(self, episodes: slice, rows: slice) -> Episodes: ...


def source_of(path: pathlib.Path, endings: Endings | None) -> Source:
    """Tells a file's layout from its contents, and finds its episodes."""
    with path.open("rb") as file:
        start = file.read(len(hdf5.MAGIC))
    if start == hdf5.MAGIC:
        with hdf5.open_file(path) as opened:
            is_flat = not hdf5.is_by_episode(opened)
        return _Flat(path, endings) if is_flat else _ByEpisode(path)
    if start.startswith(archives.MAGIC):
        with archives.open_file(path) as zipped:
            if native.HEADER in archives.Archive(zipped).names:
                return _Native(path, zipped)
    raise ValueError(
        "only HDF5 files, and those that Episodes.save wrote, can stay on disk. Load it in parts "
        "that fit in memory, and save each"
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
            count = _count(self._keys, large)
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
                    count, sum(map(_row_bytes, jax.tree.leaves(large["action"])))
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
            lengths = [_count(own, {"rewards": file[own["rewards"]]}) for own in self._keys]
            large = [self._keys[0][name] for name in ("observations", "actions")]
            self._index(np.array(lengths), jax.tree.map(file.__getitem__, large))
            self._note_actions(hdf5.Values(file)[own["actions"]] for own in self._keys)

    def _read(self, episodes: slice, rows: slice) -> Episodes:
        with hdf5.open_file(self.path) as file:
            read, lengths = hdf5.read_episodes(file, self._keys, episodes)
        return self._built(read, lengths)


def _count(keys: dict[str, str], large: dict[str, PyTree]) -> int:
    """The rows that these unread columns must all have."""
    shapes = [(keys[name], x.shape) for name, own in large.items() for x in jax.tree.leaves(own)]
    for key, shape in shapes:
        if not shape or shape[0] != shapes[0][1][0]:
            raise ValueError(f"{key} has shape {shape}, but {shapes[0][0]} has {shapes[0][1]}")
    return int(shapes[0][1][0])


def _jumps(large: dict[str, PyTree]) -> NDArray[np.bool_]:
    """Where a next observation is not the following row's."""
    pair = {name: large[name] for name in ("observation", "next_observation")}
    leaves = jax.tree.leaves(pair)
    found = np.zeros(leaves[0].shape[0], bool)
    for block in columns.blocks(len(found), sum(map(_row_bytes, leaves)) // 8):
        with_next = jax.tree.map(lambda x, at=block: x[at.start : at.stop + 1], pair)
        found[block] = fields.jumps(with_next)[: block.stop - block.start]
    return found


def _row_bytes(array: Any) -> int:
    return int(np.prod(array.shape[1:])) * int(min(array.dtype.itemsize, 4))


def _stamp(path: pathlib.Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns
