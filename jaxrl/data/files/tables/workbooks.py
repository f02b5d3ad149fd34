"""Workbooks of Excel and LibreOffice. A sheet is read as the CSV that they would save of it."""

import csv
import datetime
import io
import pathlib
import zipfile
from typing import Any

from jaxrl._helpers.extras import need
from jaxrl.data.files.tables import delimited, table
from jaxrl.data.files.tables.table import IsKnown, Table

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
    """Reads the first of the sheets whose headers have the most known names."""
    need("python_calamine", "workbooks", "tables")
    import python_calamine

    try:
        with path.open("rb") as file:
            book = python_calamine.load_workbook(file)
        sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except python_calamine.CalamineError as error:
        raise ValueError(f"it cannot be read as a workbook: {error}") from None
    known = {name: _known_names(sheet, is_known) for name, sheet in sheets.items() if sheet.height}
    if not known:
        raise table.NoRowsError("it is empty")
    chosen = max(known, key=known.__getitem__)
    table.check_cells(sheets[chosen].total_height, sheets[chosen].total_width)
    text = io.StringIO()
    rows = sheets[chosen].to_python(skip_empty_area=False)
    csv.writer(text).writerows(map(_text, row) for row in rows)
    found = delimited.read(text.getvalue().encode(), is_known, delimiters=",")
    if others := [name for name in known if name != chosen]:
        remark = f"the sheet {chosen!r} is read, and not {', '.join(map(repr, others))}"
        if any(known[name] == known[chosen] for name in others):
            found.doubts.append(f"{remark}; to read another, give load its DataFrame")
        else:
            found.notes.append(remark)
    return found


def _known_names(sheet: Any, is_known: IsKnown) -> int:
    rows = sheet.to_python(nrows=delimited.PREAMBLE)
    return max(sum(map(is_known, set(map(str, row)))) for row in rows)


def _text(cell: Any) -> str:
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    # A workbook keeps whole numbers as floats.
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
