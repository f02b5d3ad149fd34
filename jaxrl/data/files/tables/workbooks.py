"""Workbooks of Excel and LibreOffice. Cells become text, as those of a CSV file are."""

import datetime
import pathlib
import zipfile
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa

from jaxrl._helpers.extras import need
from jaxrl.data.files.tables import table
from jaxrl.data.files.tables.table import IsKnown, Table

_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
# The first and the last (row, column) of a merged cell.
_Area = tuple[tuple[int, int], tuple[int, int]]
_XLS = b"\xd0\xcf\x11\xe0"


def is_workbook(path: pathlib.Path) -> bool:
    """Whether a file is in one of the formats of Microsoft Office or OpenDocument."""
    with path.open("rb") as file:
        start = file.read(4)
    if start != b"PK\x03\x04":
        return start == _XLS
    with zipfile.ZipFile(path) as archive:
        table.check_bytes(sum(entry.file_size for entry in archive.infolist()))
        return bool({"[Content_Types].xml", "mimetype"} & set(archive.namelist()))


def read(path: pathlib.Path, is_known: IsKnown) -> Table:
    """Reads the sheet whose header has the most known names."""
    need("python_calamine", "workbooks", "tables")
    import python_calamine

    is_ods = zipfile.is_zipfile(path) and zipfile.Path(path, "mimetype").exists()
    try:
        with path.open("rb") as file:
            book = python_calamine.load_workbook(file)
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=not is_ods)
            for name in book.sheet_names
        }
    except python_calamine.CalamineError as error:
        raise ValueError(f"it cannot be read as a workbook: {error}") from None
    known = {
        name: max(_header_scores(sheet, is_known)) for name, sheet in sheets.items() if sheet.height
    }
    if not known:
        raise table.NoRowsError("it is empty")
    chosen = max(known, key=lambda name: known[name][0])
    table.check_cells(sheets[chosen].total_height, sheets[chosen].total_width)
    rows = sheets[chosen].to_python(skip_empty_area=False, preserve_errors=True)
    header = _header_scores(sheets[chosen], is_known).index(known[chosen])
    for area in _merged_in_ods(path, chosen) if is_ods else sheets[chosen].merged_cell_ranges:
        if area[0][0] > header:
            _fill(rows, area)
    found = _table(rows, header)
    if others := [name for name in known if name != chosen]:
        if rivals := [name for name in others if known[name][0] == known[chosen][0] > 0]:
            raise ValueError(
                f"the sheets {', '.join(map(repr, [chosen, *rivals]))} all look like logs; give "
                "load the DataFrame of one, from pandas.read_excel(path, sheet_name=...)"
            )
        found.notes.append(f"the sheet {chosen!r} is read, and not {', '.join(map(repr, others))}")
    return found


def _fill(rows: list[list[Any]], area: _Area) -> None:
    """Gives a merged cell's value to all that it covers: pandas merges an episode's id so."""
    (top, left), (bottom, right) = area
    if top >= len(rows) or left >= len(rows[top]):
        return
    if isinstance(value := rows[top][left], str) and right > left:  # A note, and not a value.
        return
    for row in rows[top : bottom + 1]:
        row[left : right + 1] = [value] * len(row[left : right + 1])


def _merged_in_ods(path: pathlib.Path, sheet: str) -> Iterator[_Area]:
    """Calamine does not read these."""

    def count(element: Any, what: str) -> int:
        return int(element.get(f"{_ODS}number-{what}", 1))

    try:
        content = ElementTree.fromstring(zipfile.Path(path, "content.xml").read_bytes())
    except ElementTree.ParseError as error:
        raise ValueError(f"it cannot be read as a workbook: {error}") from None
    for found in content.iter(f"{_ODS}table"):
        top = 0
        for row in found.iter(f"{_ODS}table-row") if found.get(f"{_ODS}name") == sheet else ():
            left = 0
            for cell in row:
                height, width = count(cell, "rows-spanned"), count(cell, "columns-spanned")
                if height * width > 1:
                    yield (top, left), (top + height - 1, left + width - 1)
                left += count(cell, "columns-repeated")
            top += count(row, "rows-repeated")


def _table(rows: list[list[Any]], header: int) -> Table:
    names, body = list(map(_text, rows[header])), rows[header + 1 :]
    arrays = [table.trimmed(pa.array(map(_text, cells))) for cells in zip(*body, strict=True)]
    filled = np.flatnonzero(np.any([array.is_valid() for array in arrays], axis=0))
    filled = filled[~table.header_rows(names, arrays)[filled]] if len(filled) else filled
    if not len(filled):
        raise table.NoRowsError("it has a header, but no rows")
    columns = table.flatten(zip(names, (array.take(filled) for array in arrays), strict=True))
    return Table(
        columns,
        len(filled),
        lambda i: f"line {header + 2 + filled[i]}",
        header=list(map(str, names)),
    )


def _header_scores(sheet: Any, is_known: IsKnown) -> list[tuple[int, int]]:
    rows = sheet.to_python(skip_empty_area=False, nrows=table.PREAMBLE)
    return [table.header_score([x for x in map(str, row) if x], is_known) for row in rows]


def _text(cell: Any) -> str:
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    if type(cell).__name__ == "CellError":  # Such as #DIV/0!, as a CSV file would have it.
        return str(cell.value)
    # A workbook keeps whole numbers as floats.
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
