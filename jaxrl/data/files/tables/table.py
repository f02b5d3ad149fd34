"""A table in memory, whatever it came from: flat columns by name, and where each row was."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from jaxrl.data import columns
from jaxrl.data.summaries import size
from jaxrl.spaces import plain_name

# The header is sought in this many lines.
PREAMBLE = 100
MAX_CELLS, MAX_BYTES = 200_000_000, 2_000_000_000

Columns = dict[str, Any]
IsKnown = Callable[[str], bool]


class NoRowsError(ValueError):
    """A file has nothing in it, or only a header."""


@dataclasses.dataclass
class Table:
    """Arrow arrays by their plain names. The entries of a map are columns such as `metrics.cost`.

    Attributes:
        place: Where in its file a row starts, such as "line 5", if that is more than its number.
        marks: For each decimal mark that text has shown, a cell with it, and whether all such
            cells could as well have a thousands separator.
        semicolons: Whether those part the cells, as where a dot groups thousands.
        header: The columns' own names, as their author spelled them.
        index: Any pandas index of its rows.
        is_typed: Whether its text is meant as text, as in a DataFrame and unlike in a CSV file.
        vectors: The columns of lists whose entries have become columns, such as `action.0`.
        part_starts: The first row of each file that the table was joined from.
        notes: What the reader decided, for the data's summary.
        warnings: What the reader could not decide, for a warning.
    """

    columns: Columns
    rows: int
    place: Callable[[int], str] | None = None
    marks: dict[str, tuple[str, bool]] = dataclasses.field(default_factory=dict)
    semicolons: bool = False
    header: Sequence[Any] = ()
    index: Any = None
    is_typed: bool = False
    vectors: set[str] = dataclasses.field(default_factory=set)
    part_starts: Sequence[int] = (0,)
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def spellings(self) -> dict[str, str]:
        """The header's names, by their plain ones."""
        return {plain_name(name): name for name in self.header if isinstance(name, str)}

    @functools.cached_property
    def dotted(self) -> set[str]:
        """The columns whose own names have a dot, and so may not be the entries of a map."""
        return {name for name in self.spellings if "." in name}

    def at(self, row: Any) -> str:
        """A row, for a message."""
        return f"row {row}" + ("" if self.place is None else f" ({self.place(int(row))})")

    def cell(self, name: str, row: Any) -> str:
        """A column, its value and the row, for a message."""
        value = self.columns[name][int(row)].as_py()
        return f"{name} is {'blank' if value is None else repr(value)} at {self.at(row)}"

    def refuse(self, name: str, wrong: Any, why: str) -> None:
        """Raises an error for the first row that is `wrong`, if any is."""
        if (row := columns.first(wrong := np.asarray(wrong))) is not None:
            others = f" ({wrong.sum():,} rows in all)" if wrong.sum() > 1 else ""
            raise ValueError(f"{self.cell(name, row)}, {why}{others}")


def header_score(cells: Sequence[str], is_known: IsKnown) -> tuple[int, int]:
    """The header is the first line with the most known names, or else with several cells."""
    known = sum(map(is_known, set(cells)))
    return known, len(cells) if known else len(cells) > 1


def header_rows(names: Sequence[Any], arrays: Sequence[Any]) -> NDArray[np.bool_]:
    """The rows that repeat the header, as where files were joined. `arrays` are trimmed."""
    spelled = [str(name).strip() for name in names]
    named = [(name, array) for name, array in zip(spelled, arrays, strict=True) if name]
    found = np.full(len(arrays[0]), bool(named) and all(is_text(array) for _, array in named))
    any_name = pa.array([*spelled, *(f"\ufeff{name}" for name in spelled)], pa.large_string())
    for _, array in named:
        if found.any():
            found &= np.asarray(pc.is_in(array, any_name))
    for row in np.flatnonzero(found).tolist():
        if any(array[row].as_py().lstrip("\ufeff") != name for name, array in named):
            raise ValueError(
                f"row {row} is a header with its columns in another order; load the files that "
                "were joined there as a list"
            )
    return found


def check_cells(rows: float, width: int) -> None:
    """Refuses a table that is too large, given its rows or an estimate of them."""
    if rows * width > MAX_CELLS:
        raise ValueError(
            f"it has about {rows:,.0f} rows of {width:,} columns, where each key of a map is a "
            f"column; the limit is {MAX_CELLS:,} cells"
        )


def check_bytes(count: float) -> None:
    """Refuses text that is too large, given its size or an estimate of it."""
    if count > MAX_BYTES:
        raise ValueError(
            f"it holds about {size(count)} of text, and the limit is {size(MAX_BYTES)}"
        )


def flatten(named: Iterable[tuple[Any, Any]]) -> Columns:
    """Gives each entry of a struct or a map its own column, trims text, and makes blanks null."""
    flat: Columns = {}
    for key, column in named:
        for name, array in _flattened(plain_name(key), column):
            if name in flat and name:
                raise ValueError(f"it has two columns named {name!r}")
            flat[name] = array
    flat.pop("", None)
    return flat


def owner(name: str) -> str:
    """The map or the vector that a column is an entry of, or else the column's own name."""
    return name.partition(".")[0]


def from_records(records: Sequence[Mapping[Any, Any]]) -> Columns:
    """The slow way to columns, for rows of Python objects whose types may vary."""
    found: dict[str, list[Any]] = {}

    def add(row: int, name: str, value: Any) -> None:
        if isinstance(value, Mapping):
            for key, entry in value.items():
                add(row, f"{name}.{key}", entry)
        elif value is not None:
            if name not in found:
                check_cells(len(records), len(found) + 1)
                found[name] = [None] * len(records)
            found[name][row] = value.tolist() if isinstance(value, np.ndarray) else value

    for row, record in enumerate(records):
        for key, value in record.items():
            add(row, str(key), value)
    return flatten((name, as_array(values)) for name, values in found.items())


def join(parts: Sequence[tuple[Columns, int]]) -> Columns:
    """Joins consecutive pieces of a table, each with its number of rows."""
    joined = {}
    for name in dict.fromkeys(name for part, _ in parts for name in part):
        pieces = [part.get(name, pa.nulls(rows)) for part, rows in parts]
        try:
            tables = [pa.table([piece], ["x"]) for piece in pieces]
            whole = pa.concat_tables(tables, promote_options="permissive")["x"]
            joined[name] = whole.combine_chunks()
        except pa.ArrowException:
            joined[name] = _as_text([value for piece in pieces for value in piece.to_pylist()])
    return joined


def as_array(values: list[Any]) -> Any:
    """Python's values as an array of their common type, or else as text."""
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        return _as_text(values)


def is_text(array: Any) -> bool:
    return bool(pa.types.is_large_string(array.type))


def is_list(array: Any) -> bool:
    return isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)


def trimmed(array: Any) -> Any:
    """Text without the spaces around it, and null where that leaves nothing."""
    array = pc.utf8_trim_whitespace(array.cast(pa.large_string()))
    return pc.if_else(pc.equal(array, ""), None, array)


def _flattened(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if isinstance(array, pa.ExtensionArray):
        array = _unwrapped(array)
    if pa.types.is_duration(array.type):
        per_second = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}[array.type.unit]
        array = pc.divide(array.cast(pa.int64()).cast(pa.float64(), safe=False), per_second)
    if pa.types.is_struct(array.type):
        for field, part in zip(array.type, array.flatten(), strict=True):
            yield from _flattened(f"{name}.{plain_name(field.name)}", part)
    elif pa.types.is_map(array.type):
        for key, part in _pivoted(array):
            yield from _flattened(f"{name}.{plain_name(key)}", part)
    elif array.null_count == len(array):
        yield name, pa.nulls(len(array))
    elif str(array.type) in ("string", "large_string", "string_view"):
        yield name, trimmed(array)
    else:
        yield name, array


def _unwrapped(array: Any) -> Any:
    """An array of an extension type, as Parquet files keep them, in one of Arrow's own types."""
    if array.type.extension_name == "pandas.interval":
        return _as_text([x and f"{x['left']} to {x['right']}" for x in array.storage.to_pylist()])
    if array.type.extension_name == "arrow.uuid":
        return _as_text(array.to_pylist())
    return array.storage


def _pivoted(array: Any) -> Iterator[tuple[Any, Any]]:
    lists = array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field])))
    (keys, values), rows = lists.flatten().flatten(), np.asarray(pc.list_parent_indices(lists))
    keys = keys.dictionary_encode()
    check_cells(len(array), len(keys.dictionary))
    codes = np.asarray(keys.indices)
    by_key = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    for key, entries in zip(keys.dictionary.to_pylist(), by_key, strict=False):
        places = np.full(len(array), -1)
        places[rows[entries]] = entries
        yield key, values.take(pa.array(places, mask=places < 0))


def _as_text(values: list[Any]) -> Any:
    def text(value: Any) -> str | None:
        if isinstance(value, list | tuple):
            return json.dumps(value, default=str)
        # JSON can spell half of a character, which is kept as it was spelled.
        return None if value is None else str(value).encode(errors="backslashreplace").decode()

    return pa.array(map(text, values), pa.large_string())
