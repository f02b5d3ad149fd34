"""Paths, and writing to one so that a reader never sees half of it."""

import contextlib
import os
import pathlib
import secrets
import shutil
from collections.abc import Iterator
from typing import Any

Place = str | os.PathLike[str]


def as_path(path: Any) -> pathlib.Path:
    """Checks an argument named `path`."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a path, got {type(path).__name__}")
    return pathlib.Path(path).expanduser()


@contextlib.contextmanager
def drafting(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a place for a file or a folder, which moves to `path` if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        yield draft
        for file in filter(pathlib.Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        draft.replace(path)
        _sync_folder(path.parent)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


def _sync_folder(folder: pathlib.Path) -> None:
    """Makes a rename outlast a power cut, on the systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def start_of(path: pathlib.Path) -> bytes:
    """A file's first bytes, which tell its format."""
    with path.open("rb") as file:
        return file.read(8)
