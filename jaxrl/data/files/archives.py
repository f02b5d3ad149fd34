"""`.npz` archives, read with no unpickling."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from jaxrl.data.files import memory

# What zipfile raises for a damaged member, and NumPy for a damaged header.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
    *(ValueError, TypeError, SyntaxError, tokenize.TokenError),
)


class Archive:
    """The arrays of an open zip file, by name."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        self.names = [
            name.removesuffix(".npy") for name in file.namelist() if name.endswith(".npy")
        ]

    def check_fits(self, names: Iterable[str]) -> None:
        """Reads the headers of these arrays, and refuses them if memory cannot hold them."""
        memory.check_fits({name: memory.bytes_of(*self._header(name)) for name in names})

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

    def _header(self, name: str) -> tuple[tuple[int, ...], Any]:
        if name not in self.names:
            raise ValueError(f"it has no {name}")
        try:
            with self._file.open(f"{name}.npy") as member:
                is_first = npy.read_magic(member) == (1, 0)
                read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
                shape, _, dtype = read(member)
        except _DAMAGE as error:
            raise ValueError(f"{name} is truncated or damaged: {error}") from None
        return shape, dtype
