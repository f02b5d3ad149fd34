"""CSV and its relatives. Every cell is read as text, since only a column's role tells its type."""

import collections
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxrl.data.files.tables import table
from jaxrl.data.files.tables.table import IsKnown, Table

_DELIMITERS = ",;\t|"
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n|$)")


def read(content: bytes, is_known: IsKnown) -> Table:
    """Reads UTF-8 text, from the line that has the most known names on."""
    delimiter, names, lines, offset = _header(content, is_known)
    content = _without_padding(content, offset, delimiter)
    body = pa.py_buffer(content)[offset:]
    if not re.compile(rb"\S").search(content, offset):
        is_header = any(map(is_known, names))
        raise (table.NoRowsError if is_header else ValueError)("it has a header, but no rows")
    table.check_cells(len(body) / _line_length(content[offset : offset + 2**20]), len(names))

    def records() -> Iterator[tuple[int, list[str]]]:
        """The rows that are not blank, each with its first line. It is slow, and strict."""
        text = io.TextIOWrapper(io.BytesIO(content[offset:]), "utf-8", newline="")
        reader, line = csv.reader(text, delimiter=delimiter, strict=True), lines + 1
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield line, cells
                line = lines + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"line {line} may have a quote that is not closed: {error}") from None

    def skip_if_blank(row: Any) -> str:
        return "error" if row.text.strip(f' \t"{delimiter}') else "skip"

    places = [str(i) for i in range(len(names))]
    try:
        found = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=places, block_size=2**24),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=skip_if_blank
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.large_string())),
        )
    except pa.ArrowInvalid as error:
        for line, cells in records():
            if len(cells) != len(names):
                hint = "; a cell with a comma needs quotes" * (len(cells) > len(names))
                raise ValueError(
                    f"line {line} has {len(cells)} cells, but the header has {len(names)}"
                    + (hint if delimiter == "," else "")
                ) from None
        raise ValueError(f"it cannot be read as CSV: {error}") from None

    arrays = [table.trimmed(column.combine_chunks()) for column in found.columns]
    # A quote that is not closed takes in the lines after it, and Arrow allows that.
    if b'"' in content and any(pc.any(pc.match_substring(x, "\n")).as_py() for x in arrays):
        collections.deque(records(), maxlen=0)
    filled = functools.reduce(pc.or_, map(pc.is_valid, arrays))
    if filled.false_count:
        arrays = [array.filter(filled) for array in arrays]
    kept = np.flatnonzero(~table.header_rows(names, arrays))
    if len(kept) < filled.true_count:
        arrays = [array.take(kept) for array in arrays]
    return Table(
        table.flatten(zip(names, arrays, strict=True)),
        len(kept),
        lambda row: f"line {next(itertools.islice(records(), kept[row], None))[0]}",
        semicolons=delimiter == ";",
        header=names,
    )


def _without_padding(content: bytes, offset: int, delimiter: str) -> bytes:
    """Takes away the spaces around quoted cells, after which Arrow would see no quoting."""
    inside = f"[^{delimiter}\\r\\n]".encode()
    if not re.compile(rb' "(?!"%s)' % inside).search(content, offset):
        return content
    padded = rb'(?<!%s) *+("[^"]*+(?:""[^"]*+)*+") *+(?!%s)' % (inside, inside)
    return content[:offset] + re.sub(padded, rb"\1", content[offset:])


def _header(content: bytes, is_known: IsKnown) -> tuple[str, list[str], int, int]:
    """The delimiter, the names, and the lines and the bytes up to the header's end."""
    best, found = (-1, 0), (",", [""], 0, 0)
    for i, line in enumerate(itertools.islice(_LINE.finditer(content), table.PREAMBLE)):
        for delimiter in _DELIMITERS:
            try:
                reader = csv.reader([line[0].decode()], delimiter=delimiter, skipinitialspace=True)
                cells = next(reader, [])
            except csv.Error:
                continue
            if (score := table.header_score(cells, is_known)) > best:
                best, found = score, (delimiter, cells or [""], i + 1, line.end())
    return found


def _line_length(sample: bytes) -> float:
    return len(sample) / max(len(sample.split(b"\n")) - sample.count(b"\n\n"), 1)
