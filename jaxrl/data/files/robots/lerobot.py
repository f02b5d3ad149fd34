"""LeRobot's datasets (Cadene et al., 2024), in versions 2 and 3.

`meta/info.json` describes the columns, and Parquet files under `data/` have a row for each frame,
with one episode or many in a file. Cameras are videos beside them, or encoded images within them.
"""

import contextlib
import json
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl._helpers.extras import need
from jaxrl.data import columns
from jaxrl.data.files import locations
from jaxrl.data.files.robots import recordings
from jaxrl.data.files.robots.recordings import Recordings, Request
from jaxrl.data.files.source import blaming
from jaxrl.spaces import listed, natural

_INFO, _EPISODE, _FRAME, _TASK = "meta/info.json", "episode_index", "frame_index", "task_index"
_FLAGS = ("next.done", "next.truncated", "next.success")


def is_root(place: Any) -> bool:
    """Whether it is a dataset's own folder."""
    return isinstance(place, pathlib.Path) and (place / _INFO).is_file()


def is_at(place: Any) -> bool:
    """Whether it is a dataset's folder, or some of its Parquet files."""
    if is_root(place):
        return True
    if not isinstance(place, pathlib.Path | list) or not (files := _parquet_files(place)):
        return False
    try:
        with _opened(files[0]) as file:
            names = file.schema_arrow.names
    except ValueError:  # The reader of tables says what is wrong with it.
        return False
    is_own = any(x.startswith("observation.") for x in names) or _root_of(files[0]) is not None
    return {_EPISODE, _FRAME} <= {*names} and is_own


class Dataset(Recordings):
    """A dataset, or some of its files. The first says which columns there are."""

    def __init__(self, place: Any, request: Request) -> None:
        files = _parquet_files(place / "data" if is_root(place) else place)
        info = _info(place if is_root(place) else _root_of(files[0]))
        if not files:
            raise ValueError(
                f"it has LeRobot's {_INFO}, but no Parquet files under data, which alone are read"
            )
        super().__init__(files[0] if isinstance(place, list) else place, request, files)
        with blaming(files[0].name), _opened(files[0]) as file:
            schema = file.schema_arrow
        self._choose_among(schema, info)
        self._flat = list(dict.fromkeys(name for own in self.names.values() for name in own))
        self._held: tuple[Any, Any] = None, None

        marks = self._scan([x for x in (_EPISODE, _FRAME, _TASK, *_FLAGS) if x in schema.names])
        if is_root(place) and (total := info.get("total_frames")) != (count := len(marks[_FRAME])):
            self.warnings += (f"its files have {count:,} frames, but {_INFO} counts {total}",)
        rows = _in_split(marks[_EPISODE], info, request.split)
        self._first_row, marks = rows.start, {name: x[rows] for name, x in marks.items()}
        self._index(_lengths(marks), self._group(int(np.argmax(self._ends > rows.start))))
        self._decide(*(columns.flags(x, marks[x], None) if x in marks else None for x in _FLAGS))
        self._leave_out(set(schema.names) - {_EPISODE, _FRAME, "index", *_FLAGS})
        if (tasks := len(np.unique(marks.get(_TASK, 0)))) > 1 and _TASK not in self.names[
            "features"
        ]:
            self.warnings += (
                f"it shows {tasks} tasks, which a policy cannot tell apart unless features has "
                f"{_TASK}",
            )

    def _choose_among(self, schema: Any, info: dict[str, Any]) -> None:
        numeric = [field.name for field in schema if _holds_numbers(field.type)]
        kinds = {name: x.get("dtype") for name, x in info.get("features", {}).items()}
        cameras = {name for name, kind in kinds.items() if kind in ("video", "image")}
        cameras |= {
            x.name for x in schema if x.name.startswith("observation.") and _is_encoded(x.type)
        }
        left_out = f"cameras are not read, so a policy will not see {listed(sorted(cameras))}"
        seen = [name for name in numeric if name.startswith("observation.")]
        if cameras & {*np.ravel(self._request.columns.get("features") or ())}:
            raise ValueError(f"{left_out}; name only some of {listed(seen) or 'its other columns'}")
        usual = {"action": "action", "reward": "next.reward"}
        self._choose(
            dict.fromkeys(recordings.ROLES, numeric),
            {"features": seen[0] if len(seen) == 1 else seen}
            | {role: name if name in numeric else None for role, name in usual.items()},
        )
        if cameras and "features" in self._request.columns:
            self.notes += (left_out,)
        elif cameras:
            self.warnings += (f'{left_out}. To accept that, name the "features" in columns',)

    def _scan(self, names: list[str]) -> Any:
        """Reads the columns that mark episodes, and finds each row group's rows."""
        self._groups: list[tuple[pathlib.Path, int]] = []
        sizes, parts = [], []
        for path in self.files:
            with blaming(path.name), _opened(path) as file:
                if missing := sorted({*names, *self._flat}.difference(file.schema_arrow.names)):
                    raise ValueError(f"it has no {missing[0]}, which {self.files[0].name} has")
                for i in range(file.num_row_groups):
                    if size := file.metadata.row_group(i).num_rows:
                        self._groups.append((path, i))
                        sizes.append(size)
                if file.metadata.num_rows:
                    table = file.read(names)
                    parts.append({x: columns.scalars(x, _array(x, table), None) for x in names})
        if not parts:
            raise ValueError("it has no frames")
        self._ends = np.cumsum(sizes)
        return columns.join(parts)

    def _arrays(self, episodes: slice, rows: slice) -> tuple[dict[str, Any], None]:
        start, stop, parts = self._first_row + rows.start, self._first_row + rows.stop, []
        first, last = np.searchsorted(self._ends, [start, stop - 1], side="right")
        for i in range(first, last + 1):
            before = self._ends[i - 1] if i else 0
            own = {k: x[max(start - before, 0) : stop - before] for k, x in self._group(i).items()}
            parts.append((self._groups[i][0].name, own))
        found = recordings.joined(parts)
        return {role: {x: found[x] for x in names} for role, names in self.names.items()}, None

    def _group(self, number: int) -> dict[str, Any]:
        """The chosen columns of a row group. The last is kept, as it may hold many episodes."""
        held, arrays = self._held
        if held != number:
            path, i = self._groups[number]
            with blaming(path.name + f", row group {i}" * (i > 0)), _opened(path) as file:
                self._check_unchanged(path)
                table = file.read_row_group(i, self._flat)
                arrays = {x: columns.read(x, _array(x, table)) for x in self._flat}
            self._held = number, arrays
        return dict(arrays)


def _root_of(file: pathlib.Path) -> pathlib.Path | None:
    return next(filter(is_root, file.parents[:3]), None)


def _parquet_files(place: Any) -> list[pathlib.Path]:
    if isinstance(place, list) or not place.is_dir():
        files = place if isinstance(place, list) else [place]
        return [x.absolute() for x in files if x.is_file() and x.suffix == ".parquet"]
    shown = (x for x in place.rglob("*.parquet") if locations.is_shown(x.relative_to(place)))
    return sorted((x.absolute() for x in shown if x.is_file()), key=lambda x: natural(str(x)))


@contextlib.contextmanager
def _opened(path: pathlib.Path) -> Iterator[Any]:
    pa = need("pyarrow", "Parquet files", "tables")
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise ValueError(
            f"it is a truncated or damaged Parquet file, or only Git LFS's pointer to one: {error}"
        ) from None


def _info(root: pathlib.Path | None) -> dict[str, Any]:
    if root is None:
        return {}
    with blaming(_INFO):
        info = json.loads((root / _INFO).read_bytes())
        if not isinstance(info, dict) or not isinstance(info.get("features"), dict):
            raise ValueError("it lists no features, as LeRobot's does from version 2 on")
    return info


def _is_list(kind: Any) -> bool:
    import pyarrow as pa

    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_encoded(kind: Any) -> bool:
    """Whether it is how Parquet holds an image: its bytes, and a path."""
    import pyarrow as pa

    return bool(pa.types.is_struct(kind))


def _holds_numbers(kind: Any) -> bool:
    import pyarrow as pa

    kind = getattr(kind, "storage_type", kind)
    if _is_list(kind):
        return _holds_numbers(kind.value_type)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def _array(name: str, table: Any) -> Any:
    """A column of numbers, or of lists of them to any depth, as one array."""
    array = table[name].combine_chunks()
    array, shape = getattr(array, "storage", array), [len(array)]
    while _is_list(array.type):
        sizes = array.value_lengths().fill_null(0).to_numpy().reshape(len(table), -1)
        if (row := columns.first(sizes != (usual := int(np.median(sizes))))) is not None:
            raise ValueError(f"{name} is ragged: row {row} has no list of {usual}, as others do")
        array, shape = array.flatten(), [*shape, usual]
    return array.to_numpy(zero_copy_only=False).reshape(shape)


def _in_split(episode: Any, info: dict[str, Any], split: str | None) -> slice:
    """The rows of a split, which is a range of episodes such as "0:50"."""
    if split is None:
        return slice(0, None)
    if split not in (splits := info.get("splits") or {}):
        raise recordings.no_such_split(split, splits)
    if not (ends := re.fullmatch(r"(\d+):(\d+)", str(splits[split]))):
        raise ValueError(f"{_INFO} has {splits[split]!r} for {split}, and not a range such as 0:50")
    rows = np.flatnonzero((int(ends[1]) <= episode) & (episode < int(ends[2])))
    if not len(rows) or rows[-1] - rows[0] >= len(rows):
        raise ValueError(f"episodes {ends[0]}, which are {split}, are missing or out of order")
    return slice(int(rows[0]), int(rows[-1]) + 1)


def _lengths(marks: dict[str, Any]) -> Any:
    episode, frame = marks[_EPISODE], marks[_FRAME]
    goes_on = np.diff(episode) == 0
    starts = np.flatnonzero(np.append(True, ~goes_on))
    if (row := columns.first(goes_on & (np.diff(frame) != 1))) is not None:
        raise ValueError(
            f"in episode {episode[row]}, frame {frame[row + 1]} follows frame {frame[row]}: rows "
            "are missing, repeated or out of order"
        )
    numbers, counts = np.unique(episode[starts], return_counts=True)
    if (i := columns.first(counts > 1)) is not None:
        raise ValueError(
            f"episode {numbers[i]} is in several places: rows are out of order, or are of several "
            "datasets, which Episodes.concatenate joins"
        )
    return np.diff(starts, append=len(episode))
