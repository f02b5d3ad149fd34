"""JSON with an object on each line, and the maps and lists that cells of text hold."""

import ast
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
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

    def line(row: int) -> str:
        found = next(itertools.islice(_FILLED_LINE.finditer(content), row, None))
        number = content.count(b"\n", 0, found.start()) + 1
        return f"line {number}"

    columns, rows, keys = _parsed(content, json.loads, line)
    return Table(columns, rows, line, header=list(keys))


def expand(whole: Table, name: str) -> None:
    """Parses a column of text whose cells are maps or lists, as JSON or Python writes them."""
    cells = whole.columns[name].fill_null("null").to_pylist()
    text = "".join(f'{{"cell":{" ".join(cell.splitlines())}}}\n' for cell in cells)
    parsed, _, _ = _parsed(text.encode(), _literal, lambda row: f"{name} at {whole.at(row)}")
    parts = {name + key.removeprefix("cell"): array for key, array in parsed.items()}
    whole.columns = {
        key: array
        for old, kept in whole.columns.items()
        for key, array in (parts.items() if old == name else [(old, kept)])
    }


def _parsed(
    content: bytes, parse: Callable[[bytes], Any], where: Callable[[int], str]
) -> tuple[Columns, int, set[str]]:
    """The columns, the number of rows, and the objects' own keys."""
    names: set[str] = set()
    keys: set[str] = set()
    parts, rows, done = [], 0, 0
    for piece in _pieces(content):
        if not done:
            expected = piece.count(b"\n") * len(content) / len(piece)
            table.check_cells(expected, len(set(_KEY.findall(piece))))
        if quickly := _parsed_by_arrow(piece):
            part, count, own_keys = quickly
        else:
            records = _records(piece, parse, where, rows)
            part, count, own_keys = table.from_records(records), len(records), set().union(*records)
        keys |= own_keys
        parts.append((part, count))
        names |= part.keys()
        rows, done = rows + count, done + len(piece)
        table.check_cells(rows * len(content) / done, len(names))
    return table.join(parts), rows, keys


def _parsed_by_arrow(piece: bytes) -> tuple[Columns, int, set[str]] | None:
    """Like `_parsed`, or None if Arrow cannot read the piece, or cannot read it exactly."""
    try:
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(piece))
        found = pyarrow.json.read_json(pa.BufferReader(piece), options)
        columns = table.flatten(zip(found.column_names, found.columns, strict=True))
    except pa.ArrowException:
        return None
    # Arrow rounds whole numbers beyond 64 bits to floats, which would merge ids.
    floats = (x for x in columns.values() if pa.types.is_floating(x.type))
    if any(pc.any(pc.greater_equal(pc.abs(x), 2.0**53)).as_py() for x in floats):
        return None
    return columns, len(found), set(found.column_names)


def _records(
    piece: bytes, parse: Callable[[bytes], Any], where: Callable[[int], str], first_row: int
) -> list[dict[str, Any]]:
    records = []
    for row, line in enumerate(_FILLED_LINE.findall(piece), first_row):
        try:
            records.append(parse(line))
        except (ValueError, SyntaxError, TypeError, MemoryError) as error:
            why = getattr(error, "msg", "it holds more than plain values")
            raise ValueError(f"{where(row)} is not one whole JSON value: {why}") from None
        if not isinstance(records[-1], dict):
            raise ValueError(f"{where(row)} is no object")
    return records


def _pieces(content: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(content):
        end = content.find(b"\n", start + _PIECE) + 1 or len(content)
        yield content[start:end]
        start = end


def _literal(line: bytes) -> Any:
    """Parses `{"cell":...}`, where the cell is as JSON, Python or NumPy writes it."""
    try:
        return json.loads(line)
    except ValueError:
        cell = line.decode().strip().removeprefix('{"cell":').removesuffix("}")
    cell = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", cell)  # np.float32(0.5)
    cell = re.sub(r"\barray(?=\()|, +dtype=\w+(?=\))", "", cell)  # array([0.5], dtype=float32)
    if not re.search("[\"']", cell):
        if "..." in cell:
            raise SyntaxError('NumPy has left out some of its numbers, and written "..."')
        cell = re.sub(r"(?<=[\w.\]])\s+(?=[-\w.\[])", ",", cell)  # [0.5 0.5]
    return {"cell": ast.literal_eval(re.sub(r"(?<=[\s:\[(,])nan(?=\s*[,\])}])", "None", cell))}
