"""From a file or a DataFrame to a Table."""

import bz2
import contextlib
import gzip
import json
import lzma
import pathlib
import re
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jaxrl.data.files import memory
from jaxrl.data.files.tables import delimited, json_lines, table
from jaxrl.data.files.tables.table import Table

_BLOCK = 2**24
_DAMAGE = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, pa.ArrowInvalid)


def from_file(path: pathlib.Path, is_known: Callable[[str], bool]) -> Table:
    """Reads CSV, JSON or Parquet. `is_known` tells a header's names from a title's words."""
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return _from_parquet(path)
    content = _unpacked(path)
    if content.startswith(b"PAR1"):
        return _from_parquet(pa.BufferReader(content))
    encoding = json.detect_encoding(content[:4])
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        text, line = "\0", content.count(b"\n", 0, error.start) + 1
        if b"\0" not in content[:4096] and error.start:
            raise ValueError(f"line {line} is not {encoding} text; save it as UTF-8") from None
    if "\0" in text[:4096]:
        raise ValueError(
            f"its layout is unknown: it starts with {content[:8]!r}, and so is not a table; nor "
            "is it HDF5, .npz or a pickle, unless compressed, when it must be unpacked first"
        )
    if encoding != "utf-8":
        content = text.encode()
    del text
    if re.match(rb'\s*(\[\s*)?\{\s*"', content):
        return json_lines.read(content)
    return delimited.read(content, is_known)


def from_frame(frame: Any) -> Table:
    """Reads a pandas DataFrame, or any table that Arrow can take, such as Polars'."""
    if not hasattr(frame, "reset_index"):
        whole = pa.table(frame)
        table.check_cells(*whole.shape)
        return Table(table.flatten(zip(whole.column_names, whole.columns, strict=True)), len(whole))
    table.check_cells(*frame.shape)
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    named: list[tuple[Any, Any]] = []
    for name, series in (frame.reset_index(levels) if levels else frame).items():
        if series.dtype == object:
            records = [{name: value} for value in series.where(series.notna(), None)]
            named += table.from_records(records).items()
        else:
            named.append((name, pa.array(series, from_pandas=True)))
    return Table(table.flatten(named), len(frame))


def _from_parquet(source: Any) -> Table:
    try:
        with pq.ParquetFile(source) as file:
            about = file.metadata
            groups = map(about.row_group, range(about.num_row_groups))
            cells = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
            table.check_cells(about.num_rows, cells // max(about.num_rows, 1))
            memory.check_fits({"its cells": 8 * cells})
            return from_frame(file.read())
    except _DAMAGE as error:
        raise ValueError(f"it is a truncated or damaged Parquet file: {error}") from None


def _unpacked(path: pathlib.Path) -> bytes:
    stored = path.stat().st_size
    table.check_bytes(stored)
    blocks, total = [], 0
    with path.open("rb") as file, contextlib.ExitStack() as closing:
        try:
            stream = closing.enter_context(_opened(file, closing))
            while block := stream.read(_BLOCK):
                blocks.append(block)
                total += len(block)
                # At the rate so far; but a file's start may compress better than the rest.
                expected = max(total, total * stored / max(file.tell(), 1) / 2)
                table.check_bytes(expected)
                memory.check_fits({"text": 2 * int(expected)})
        except _DAMAGE as error:
            raise ValueError(f"it is compressed, and truncated or damaged: {error}") from None
    if not total:
        raise ValueError("it is empty")
    return b"".join(blocks)


def _opened(file: Any, closing: contextlib.ExitStack) -> Any:
    start = file.peek(6)
    for magic, module in ((b"\x1f\x8b", gzip), (b"BZh", bz2), (b"\xfd7zXZ", lzma)):
        if start.startswith(magic):
            return module.open(file)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        return pa.CompressedInputStream(file, "zstd")
    if not start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return file
    archive = closing.enter_context(zipfile.ZipFile(file))
    names = [name for name in archive.namelist() if not re.search("^__MACOSX|/$", name)]
    if {"[Content_Types].xml", "mimetype"} & set(names):
        raise ValueError("it is a spreadsheet or a document; save the table as CSV")
    if len(names) != 1:
        raise ValueError(
            f"its layout is unknown: it is a zip archive with {len(names)} files, and holds "
            "neither .npy arrays nor one table"
        )
    return archive.open(names[0])
