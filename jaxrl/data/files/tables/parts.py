"""One table that is kept in several files."""

import bisect
import itertools
import os
import pathlib
import urllib.parse
import zipfile
from collections.abc import Sequence

import pyarrow as pa

from jaxrl.data.files.tables import files, table
from jaxrl.data.files.tables.table import Columns, IsKnown, Table

_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read(paths: Sequence[pathlib.Path], is_known: IsKnown) -> Table:
    """Joins the files' rows in the order given. A folder named `key=value` adds a column."""
    sizes = [path.stat().st_size for path in paths]
    root = pathlib.Path(os.path.commonpath([path.absolute().parent for path in paths]))
    while "=" in root.name:  # A column with a single value.
        root = root.parent
    names: list[str] = []
    parts: list[Table] = []
    columns: set[str] = set()
    rows = 0
    for path, size, done in zip(paths, sizes, itertools.accumulate(sizes), strict=True):
        name = path.absolute().relative_to(root)
        try:
            part = files.from_file(path, is_known) if size else None
        except table.NoRowsError:
            part = None
        except (ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"{name}: {error}") from None
        if part is None or not part.rows:  # Writers leave a file for each worker, busy or not.
            continue
        if parts and not part.columns.keys() & columns:
            raise ValueError(
                f"{name} shares no column with {names[0]}; give a pattern, such as "
                '"logs/*.csv", or a list of the files that are parts of the table'
            )
        part.columns = _partition(name, part.rows) | part.columns
        names.append(name.as_posix())
        parts.append(part)
        columns |= part.columns.keys()
        rows += part.rows
        # At the rate so far; but the first parts may compress better than the rest.
        table.check_cells(max(rows, rows * sum(sizes) / done / 2), len(columns))
    if not parts:
        raise table.NoRowsError("none of its files has any rows")
    return _joined(names, parts)


def _partition(name: pathlib.Path, rows: int) -> Columns:
    """The columns that Spark, Hive and Arrow keep in the names of folders."""
    pairs = (folder.split("=", 1) for folder in name.parent.parts if "=" in folder)
    return table.flatten(
        (key, pa.repeat(None if value == _NO_PARTITION else urllib.parse.unquote(value), rows))
        for key, value in pairs
    )


def _joined(names: list[str], parts: list[Table]) -> Table:
    starts = [0, *itertools.accumulate(part.rows for part in parts)]
    places = [part.place for part in parts]

    def place(row: int) -> str:
        i = bisect.bisect_right(starts, row) - 1
        within, row = places[i], row - starts[i]
        return f"{names[i]}, {f'row {row}' if within is None else within(row)}"

    whole = Table(
        table.join([(part.columns, part.rows) for part in parts]),
        starts[-1],
        place,
        semicolons=all(part.semicolons for part in parts),
        header=[name for part in parts for name in part.header],
        part_starts=starts[:-1],
    )
    whole.notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    whole.warnings = list(dict.fromkeys(warning for part in parts for warning in part.warnings))
    # The keys of a map may well differ from part to part.
    present = [set(map(table.owner, part.columns)) for part in parts]
    everything = set().union(*present)
    for name, found in zip(names, present, strict=True):
        if missing := everything - found:
            whole.warnings.append(
                f"{name} lacks {', '.join(sorted(missing))}, which other parts have, so those "
                "cells are blank"
            )
            break
    return whole
