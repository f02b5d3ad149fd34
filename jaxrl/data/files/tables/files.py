"""From a file to a Table: telling Parquet, workbooks, JSON and CSV apart."""

import pathlib
import re

import chardet
import pyarrow as pa

from jaxrl.data.files.tables import (
    compression,
    delimited,
    frames,
    json_documents,
    json_lines,
    workbooks,
)
from jaxrl.data.files.tables.table import IsKnown, Table

# A table has too few words to tell one code page from another, so only the commonest is tried.
_ENCODINGS = ["ascii", "cp1252", "utf-8", "utf-8-sig"]
_ENCODINGS += [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
# What another alphabet's words turn into under that one.
_GARBLED = re.compile(r"\b[À-ÿ]{3,}\b")


def from_file(path: pathlib.Path, is_known: IsKnown) -> Table:
    """Reads a table of any format. `is_known` tells a header's names from a title's words."""
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return frames.from_parquet(path)
    if workbooks.is_workbook(path):
        return workbooks.read(path, is_known)
    content = compression.read(path)
    if content.startswith(b"PAR1"):
        return frames.from_parquet(pa.BufferReader(content))
    content, encoding = _as_utf8(content)
    if re.match(rb'\s*(\[\s*)?\{\s*"', content):
        found = json_documents.read(content, is_known) or json_lines.read(content)
    else:
        found = delimited.read(content, is_known)
    if encoding == "cp1252":
        found.notes.append("its text is read as Windows-1252; if that garbles it, save it as UTF-8")
    return found


def _as_utf8(content: bytes) -> tuple[bytes, str]:
    """The text, and the encoding that it had."""
    found = chardet.detect(
        content, max_bytes=len(content), include_encodings=_ENCODINGS, compat_names=False
    )
    encoding = found["encoding"] or "utf-8"  # It has no name for text with many control codes.
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text[:4096]:
        raise ValueError(
            f"its layout is unknown: it starts with {content[:8]!r}, and is not text in UTF-8, "
            "UTF-16 or Windows-1252; nor is it HDF5, .npz or a pickle, unless compressed, when it "
            "must be unpacked first"
        )
    if encoding == "cp1252" and (word := _GARBLED.search(text)):
        raise ValueError(
            f"its text is not UTF-8, and as Windows-1252 it has {word[0]!r}, so it seems to be in "
            "another code page; save it as UTF-8, which Excel calls CSV UTF-8"
        )
    return text.encode(), encoding
