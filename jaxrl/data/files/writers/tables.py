"""Writing a table, as CSV or as Parquet."""

import codecs
import pathlib
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from jaxrl._helpers import pages
from jaxrl._helpers.checks import check_choice
from jaxrl.data.files.places import drafting

SUFFIXES = (".csv", ".parquet")
# What a spreadsheet would run, unless it is a number or a dash for a blank.
_FORMULA, _HARMLESS = r"^\s*[=+\-@]", r"^[+-]?([\d.,]+([eE][+-]?\d+)?%?|-*)$"


def check_place(name: str, path: pathlib.Path) -> None:
    """Checks an argument that names such a file."""
    check_choice(f"the suffix of {name}", path.suffix.lower(), SUFFIXES)
    if path.is_dir():
        raise IsADirectoryError(f"{name} must be a file, but {path} is a folder")


def write(columns: Mapping[str, Any], path: pathlib.Path) -> None:
    """Writes Arrow arrays. In CSV, text that would run as a formula gets a quote before it."""
    with drafting(path) as draft, draft.open("wb") as file:
        if path.suffix.lower() == ".parquet":
            pyarrow.parquet.write_table(pa.table(dict(columns)), file)
            return
        for name in (name for name, array in columns.items() if pa.types.is_nested(array.type)):
            raise ValueError(f"{name} holds lists or maps, which need a .parquet file")
        file.write(codecs.BOM_UTF8)  # Without it, spreadsheets take the file for another encoding.
        safe = {pages.cell(name): _quoted(array) for name, array in columns.items()}
        pyarrow.csv.write_csv(pa.table(safe), file)


def formulas(array: Any) -> Any:
    """Which cells `write` would change in a CSV file."""
    if not (pa.types.is_string(array.type) or pa.types.is_large_string(array.type)):
        return pa.repeat(False, len(array))
    is_harmless = pc.match_substring_regex(array, _HARMLESS)
    return pc.and_not(pc.match_substring_regex(array, _FORMULA), is_harmless).fill_null(False)


def _quoted(array: Any) -> Any:
    if not (wrong := formulas(array)).true_count:
        return array
    return pc.if_else(wrong, pc.utf8_replace_slice(array, 0, 0, "'"), array)
