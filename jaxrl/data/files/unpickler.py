"""An unpickler for arrays and plain containers. It imports and calls nothing that a file names.

Even NumPy's own functions trust a pickle's dtypes and sizes, so stand-ins note what the file
says, and arrays are built here from their bytes.
"""

import collections
import contextlib
import io
import pickle
import pickletools
import re
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.alerts import ignoring
from jaxrl.data.files import memory

# Scanning is far slower than unpickling, so a larger file is not scanned first.
_MOST_SCANNED = 2**20


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.code = code
        self.order: Any = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    def build(self) -> np.dtype[Any]:
        if not re.fullmatch(r"[biufcSU]\d+", self.code):  # Dates and records stay opaque bytes.
            return np.dtype(f"V{int(self.code[1:])}")
        return np.dtype(self.code).newbyteorder(self.order)


class _Array:
    """Turns into an array when NumPy asks it to, as in `np.asarray`."""

    def __init__(self, *_: Any) -> None:
        self.state: tuple[Any, ...] = (0,), _Dtype("f8"), False, b""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state[-4:]
        np.asarray(self)  # Finds damage while it is known where in the file it is.

    @property
    def nbytes(self) -> int:
        data = self.state[3]
        return len(data) if isinstance(data, str) else memoryview(data).nbytes

    @property
    def objects(self) -> list[Any] | None:
        """The entries of an array of Python objects."""
        return self.state[3] if self.state[1].code.startswith("O") else None

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        shape, stored, is_fortran, data = self.state
        if self.objects is not None:
            array = np.fromiter(self.objects, object)
        else:
            data = data.encode("latin-1") if isinstance(data, str) else data  # As Python 2 has it.
            array = np.frombuffer(data, stored.build())
        return array.reshape(shape, order="F" if is_fortran else "C")


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: str, axes: Any = None) -> _Array:
    array = _Array()
    array.__setstate__((shape, dtype, order == "F", data))
    if axes is not None:  # NumPy 2.3 and later keep a transposed array as it lies in memory.
        whole = np.ascontiguousarray(np.asarray(array).transpose(axes))
        array.state = whole.shape, dtype, False, whole.tobytes()
    return array


def _scalar(dtype: _Dtype, data: Any) -> Any:
    return np.asarray(_from_buffer(data, dtype, (), "C"))[()]


def _bytes(text: str = "", *_: Any) -> bytes:
    return text.encode("latin-1")


def _dict(_: Any = None) -> dict[Any, Any]:
    return {}


def _list() -> list[Any]:
    return []


_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _Dtype,
    **{(f"numpy.{core}.multiarray", "_reconstruct"): _Array for core in ("core", "_core")},
    **{(f"numpy.{core}.multiarray", "scalar"): _scalar for core in ("core", "_core")},
    **{(f"numpy.{core}.numeric", "_frombuffer"): _from_buffer for core in ("core", "_core")},
    ("_codecs", "encode"): _bytes,
    **{(module, "bytes"): _bytes for module in ("builtins", "__builtin__")},
    **{(module, "list"): _list for module in ("builtins", "__builtin__")},
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("collections", "defaultdict"): _dict,
}


class _RefusedError(ValueError):
    """A pickle is sound, but holds more than data."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise _RefusedError(
                f"it holds a {module}.{name}, and only arrays and plain containers are unpickled; "
                "save the episodes as a list of dicts of NumPy arrays"
            )
        found = _ALLOWED[module, name]
        return lambda *arguments: found(*arguments)  # A pickle can set attributes on what it gets.


def load(file: IO[bytes]) -> Any:
    """Returns a pickle's contents, with a stand-in for each array."""
    try:
        _check_memo(file)
        contents = _Unpickler(file, encoding="latin-1").load()
    except _RefusedError:
        raise
    except MemoryError:
        raise ValueError(f"it declares more data than memory holds{_declared(file)}") from None
    except (
        pickle.UnpicklingError,
        EOFError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
    ) as error:
        raise ValueError(f"it is truncated or damaged, at byte {file.tell():,}: {error}") from None
    if file.read(1):
        raise ValueError("it holds several pickles in a row; save one list of all episodes")
    return contents


def items(value: Any) -> Any:
    """An array of Python objects as a list, and anything else as it is."""
    return value.objects if isinstance(value, _Array) and value.objects is not None else value


def bytes_in(value: Any, known: dict[int, int]) -> int:
    """The bytes that a value would take as arrays. What is used twice counts twice."""
    value = items(value)
    if not isinstance(value, dict | list | tuple):
        return int(getattr(value, "nbytes", 8))
    if id(value) not in known:
        inner = value.values() if isinstance(value, dict) else value
        known[id(value)] = sum(bytes_in(part, known) for part in inner)
    return known[id(value)]


def _check_memo(file: IO[bytes]) -> None:
    """Python sizes a table by the numbers that a pickle gives its objects, be they billions."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if size <= _MOST_SCANNED:
        # Unpickling finds other damage, and names it.
        with contextlib.suppress(ValueError), ignoring(".*invalid (octal )?escape"):
            for code, number, _ in pickletools.genops(file.read()):
                if code.name.endswith("PUT") and isinstance(number, int) and number > size:
                    raise pickle.UnpicklingError(f"it numbers an object {number:,}")
        file.seek(0)


def _declared(file: IO[bytes]) -> str:
    """The size that the first impossible item claims."""

    class Measured:
        readline = file.readline

        def read(self, count: int) -> bytes:
            if count > memory.available():
                raise MemoryError(count)
            return file.read(count)

    file.seek(0)
    try:
        collections.deque(pickletools.genops(Measured()), maxlen=0)  # type: ignore[arg-type]
    except MemoryError as error:
        return "".join(f": {memory.size(count)}" for count in error.args)
    except ValueError:
        pass
    return ""
