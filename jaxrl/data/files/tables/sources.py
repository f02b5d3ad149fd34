"""From what a user gives as a table to a Table: a file, several, or a DataFrame."""

import functools
import pathlib
from typing import Any

from jaxrl.data.files import locations
from jaxrl.data.files.tables import files, frames, parts, roles
from jaxrl.data.files.tables.table import NoRowsError, Table


def read(given: Any, mapping: roles.ColumnMapping) -> Table:
    """The names in `mapping` help to tell a file's header from a title."""
    source, is_known = locations.locate(given)[0], functools.partial(roles.is_known, mapping)
    if isinstance(source, pathlib.Path) and source.is_dir():
        source = locations.parts_in(source)
    if isinstance(source, pathlib.Path):
        table = files.from_file(source, is_known)
    elif isinstance(source, list):
        table = parts.read(source, is_known)
    else:
        return frames.from_frame(source)
    if not table.rows:
        raise NoRowsError("it has no rows")
    return table
