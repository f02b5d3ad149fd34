"""JSON with an object for each row: one on each line, or all in an array."""

import ast
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.json

from jaxrl.data.files.tables import table
from jaxrl.data.files.tables.table import Columns, Table

# Text is parsed in pieces, so that sparse maps with too many keys are refused early, and so that
# a few rows of another type send only their piece the slow way.
_PIECE = 2**20
_KEY = re.compile(rb'"([^"]*)"\s*:')
_FILLED_LINE = re.compile(rb"\S[^\n]*")


def read(content: bytes) -> Table:
    """Reads UTF-8 text."""
    if re.match(rb"\s*\[", content):
        return _from_array(content)

    def line(row: int) -> int:
        found = next(itertools.islice(_FILLED_LINE.finditer(content), row, None))
        return content.count(b"\n", 0, found.start()) + 1

    return Table(*_parsed(content, json.loads, lambda row: f"line {line(row)}"), line)


def expand(whole: Table, name: str) -> None:
    """Parses a column of text whose cells are maps or lists, as JSON or Python writes them."""
    cells = whole.columns[name].fill_null("null").to_pylist()
    text = "".join(f'{{"cell":{" ".join(cell.splitlines())}}}\n' for cell in cells)
    parsed, _ = _parsed(text.encode(), _literal, lambda row: f"{name} at {whole.at(row)}")
    parts = {name + key.removeprefix("cell"): array for key, array in parsed.items()}
    whole.columns = {
        key: array
        for old, kept in whole.columns.items()
        for key, array in (parts.items() if old == name else [(old, kept)])
    }


def _parsed(
    content: bytes, parse: Callable[[bytes], Any], where: Callable[[int], str]
) -> tuple[Columns, int]:
    names: set[str] = set()
    parts, rows, done = [], 0, 0
    for piece in _pieces(content):
        if not done:
            expected = piece.count(b"\n") * len(content) / len(piece)
            table.check_cells(expected, len(set(_KEY.findall(piece))))
        try:
            options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(piece))
            found = pyarrow.json.read_json(pa.BufferReader(piece), options)
            named, count = zip(found.column_names, found.columns, strict=True), len(found)
            part = table.flatten(named)
        except pa.ArrowException:
            records = []
            for line in _FILLED_LINE.findall(piece):
                try:
                    records.append(parse(line))
                except (ValueError, SyntaxError) as error:
                    why = getattr(error, "msg", "it holds more than plain values")
                    place = where(rows + len(records))
                    raise ValueError(f"{place} is not one whole JSON value: {why}") from None
                if not isinstance(records[-1], dict):
                    raise ValueError(f"{where(rows + len(records) - 1)} is no object") from None
            part, count = table.from_records(records), len(records)
        parts.append((part, count))
        names |= part.keys()
        rows, done = rows + count, done + len(piece)
        table.check_cells(rows * len(content) / done, len(names))
    return table.join(parts), rows


def _pieces(content: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(content):
        end = content.find(b"\n", start + _PIECE) + 1 or len(content)
        yield content[start:end]
        start = end


def _from_array(content: bytes) -> Table:
    try:
        records = json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is truncated or damaged JSON: {error}") from None
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            raise ValueError(f"row {row} is no object")
    return Table(table.from_records(records), len(records))


def _literal(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        text = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", line.decode())  # NumPy's repr of a scalar.
        return ast.literal_eval(re.sub(r"(?<=[\s:\[,])nan(?=[,\]}])", "None", text))
