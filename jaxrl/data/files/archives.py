"""`.npz` archives, read with no unpickling."""

import math
import pathlib
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from jaxrl.data.files import memory

MAGIC = b"PK\x03\x04", b"PK\x05\x06"
# What zipfile raises for a damaged member, and NumPy for a damaged header.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    *(ValueError, TypeError, SyntaxError, tokenize.TokenError),
)


def open_file(path: pathlib.Path) -> zipfile.ZipFile:
    """A zip file, for reading."""
    try:
        return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
        raise ValueError(f"it is a truncated or damaged archive: {error}") from None


class StoredArray:
    """An uncompressed array at some place in a file. A slice of it reads only those rows."""

    def __init__(self, path: pathlib.Path, offset: int, shape: tuple[int, ...], dtype: Any) -> None:
        self._path, self._offset, self.shape, self.dtype = path, offset, shape, dtype

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        (start, stop, _), width = rows.indices(self.shape[0]), math.prod(self.shape[1:])
        offset = self._offset + start * width * self.dtype.itemsize
        flat = np.fromfile(self._path, self.dtype, (stop - start) * width, offset=offset)
        return flat.reshape(stop - start, *self.shape[1:])


class Archive:
    """The arrays of an open zip file, by name."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file, self._is_by_columns = file, dict[str, bool]()
        self.names = [
            name.removesuffix(".npy") for name in file.namelist() if name.endswith(".npy")
        ]

    def check_fits(self, names: Iterable[str], *, can_stay: bool = False) -> None:
        """Reads the headers of these arrays, and refuses them if memory cannot hold them."""
        declared = {name: memory.bytes_of(*self._header(name)) for name in names}
        memory.check_fits(declared, can_stay=can_stay)

    def __getitem__(self, name: str) -> NDArray[Any]:
        if self._header(name)[1].hasobject:
            raise ValueError(
                f"{name} holds Python objects, which only unpickling could read; NumPy saves "
                "ragged rows so. Save one flat array, or a pickled list of episode dicts"
            )
        try:
            with self._file.open(f"{name}.npy") as member:
                return npy.read_array(member, allow_pickle=False)
        except _DAMAGE as error:
            raise ValueError(f"{name} is truncated or damaged: {error}") from None

    def on_disk(self, name: str) -> StoredArray:
        """An array that is not read yet. Its checksum is checked."""
        shape, dtype = self._header(name)
        entry, path = self._file.getinfo(f"{name}.npy"), pathlib.Path(str(self._file.filename))
        is_plain = shape and not (dtype.hasobject or self._is_by_columns[name])
        if entry.compress_type != zipfile.ZIP_STORED or not is_plain:
            raise ValueError(f"{name} is compressed, or is no plain array; load and save it again")
        try:
            with self._file.open(entry) as member:
                while member.read(2**22):
                    pass
        except _DAMAGE as error:
            raise ValueError(f"{name} is truncated or damaged: {error}") from None
        with path.open("rb") as file:  # An entry's 30 bytes end with the sizes of two more fields.
            file.seek(entry.header_offset + 26)
            start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        offset = start + entry.file_size - memory.bytes_of(shape, dtype)
        return StoredArray(path.absolute(), offset, shape, dtype)

    def _header(self, name: str) -> tuple[tuple[int, ...], Any]:
        if name not in self.names:
            raise ValueError(f"it has no {name}")
        try:
            with self._file.open(f"{name}.npy") as member:
                is_first = npy.read_magic(member) == (1, 0)
                read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
                shape, self._is_by_columns[name], dtype = read(member)
        except _DAMAGE as error:
            raise ValueError(f"{name} is truncated or damaged: {error}") from None
        return shape, dtype
