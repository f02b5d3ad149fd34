"""JSON that is one value: an array of rows, or an object such as pandas' `to_json` writes."""

import json
import re
from typing import Any

from jaxrl.data.files.tables import table
from jaxrl.data.files.tables.table import IsKnown, Table

# A line that holds a whole object, or is meant to, and then the start of another.
_OBJECT_PER_LINE = re.compile(rb"\s*\{[^\n]*[^\s\[{,:]\s*\n\s*\{")


def read(content: bytes, is_known: IsKnown) -> Table | None:
    """Reads UTF-8 text, unless it has an object on each line."""
    if _OBJECT_PER_LINE.match(content):
        return None
    try:
        document = json.loads(content)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and content.lstrip().startswith(b"{"):
            return None
        raise ValueError(f"it is truncated or damaged JSON: {error}") from None
    except ValueError:
        raise ValueError("it holds a number with thousands of digits") from None
    records = document if isinstance(document, list) else _records(document, is_known)
    if records is None and b"\n" not in content.strip():
        return None
    records = [document] if records is None else records
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            raise ValueError(f"row {row} is no object")
    return Table(table.from_records(records), len(records), header=list(set().union(*records)))


def _records(document: dict[str, Any], is_known: IsKnown) -> list[Any] | None:
    """The rows of an object, unless it is one row. Comments give pandas' names for the layouts."""
    names, values = document.get("columns"), list(document.values())
    lists = [x for x in values if isinstance(x, list) and x]
    if isinstance(names, list) and isinstance(rows := document.get("data"), list):  # "split"
        for i, row in enumerate(rows):
            if not isinstance(row, list) or len(row) != len(names):
                raise ValueError(f"row {i} is not a list with a cell for each of the columns")
        return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    has_known_keys = any(map(is_known, document.keys() - {"data"}))
    wrapped = [x for x in lists if isinstance(x[0], dict)]
    if len(wrapped) == 1 and not has_known_keys:  # "table", and the replies of web services
        return wrapped[0]
    if all(isinstance(x, dict) for x in values):
        if not has_known_keys and any(map(is_known, values[0])):  # "index"
            return values
        index = dict.fromkeys(key for column in values for key in column)  # "columns"
        table.check_cells(len(index), len(document))
        return [{name: column.get(key) for name, column in document.items()} for key in index]
    if len(lists) == len(values):  # "list"
        for name, column in document.items():
            if len(column) != len(values[0]):
                first = next(iter(document))
                raise ValueError(f"{name} has {len(column)} rows, but {first} has {len(values[0])}")
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return None
