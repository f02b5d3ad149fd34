"""A file's bytes, decompressed, within the limit on a table's text."""

import bz2
import contextlib
import gzip
import lzma
import pathlib
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from jaxrl.data.files import memory
from jaxrl.data.files.tables import table

DAMAGE = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, pa.ArrowInvalid)
_BLOCK = 2**24
# Beyond this many bytes, a file is measured before it is kept, so refusing it takes no memory.
_KEPT_UNMEASURED = 2**27


def read(path: pathlib.Path) -> bytes:
    """Reads a plain file, or one compressed by gzip, bzip2, xz, Zstandard or zip."""
    table.check_bytes(path.stat().st_size)
    blocks, total = [], 0
    for block in _blocks(path):
        total += len(block)
        if total <= _KEPT_UNMEASURED:
            blocks.append(block)
    if not total:
        raise table.NoRowsError("it is empty")
    if total > _KEPT_UNMEASURED:
        blocks = list(_blocks(path))
    return b"".join(blocks)


def _blocks(path: pathlib.Path) -> Iterator[bytes]:
    stored, total = path.stat().st_size, 0
    with path.open("rb") as file, contextlib.ExitStack() as closing:
        try:
            stream = closing.enter_context(_opened(file, closing))
            while block := stream.read(_BLOCK):
                total += len(block)
                # At the rate so far; but a file's start may compress better than the rest.
                expected = max(total, total * stored / max(file.tell(), 1) / 2)
                table.check_bytes(expected)
                memory.check_fits({"text": 2 * int(expected)})
                yield block
        except (*DAMAGE, NotImplementedError, RuntimeError) as error:  # The last two are zipfile's.
            raise ValueError(f"it is compressed, and truncated or damaged: {error}") from None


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
    if len(names) != 1:
        raise ValueError(
            f"its layout is unknown: it is a zip archive with {len(names)} files, and holds "
            "neither .npy arrays nor one table; if they are a table's parts, unpack them"
        )
    return archive.open(names[0])
