"""An unpickler for arrays and plain containers. It imports and calls nothing that a file names.

Even NumPy's own functions trust a pickle's dtypes and sizes, so stand-ins note what the file
says, and arrays are built here from their bytes.
"""

import collections
import contextlib
import mmap
import os
import pickle
import pickletools
import re
import sys
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.alerts import ignoring
from jaxrl.data.files import memory

# A pickle can use one object any number of times. Its data may be so many times its size, and so
# many bytes more: frames that are shared between stacks, or labels between rows, take far less.
_MOST_EXPANSION, _ALLOWANCE = 32, 2**25
# About what Python takes for a list or a dict, and for an entry of either.
_CONTAINER_BYTES, _ENTRY_BYTES = 64, 8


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
    def __init__(self, file: IO[bytes], size: int) -> None:
        super().__init__(file, encoding="latin-1")
        self._size, self._made = size, 0

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise _RefusedError(
                f"it holds a {module}.{name}, and only arrays and plain containers are unpickled; "
                "save the episodes as a list of dicts of NumPy arrays"
            )

        def counted(*arguments: Any) -> Any:  # Also, a pickle can set attributes on what it gets.
            made = _ALLOWED[module, name](*arguments)
            self._made += made.nbytes if isinstance(made, _Array) else sys.getsizeof(made)
            check_expansion(self._size, self._made)
            return made

        return counted


def load(file: IO[bytes]) -> Any:
    """Returns a pickle's contents, with a stand-in for each array."""
    try:
        size = os.fstat(file.fileno()).st_size
        _check_memo(file, size)
        contents = _Unpickler(file, size).load()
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


def check_expansion(size: int, needed: int) -> None:
    """Refuses a pickle of `size` bytes whose data takes far more."""
    if needed > (most := _MOST_EXPANSION * size + _ALLOWANCE):
        raise _RefusedError(
            f"it has {memory.size(size)}, but repeats its objects so often that they would take "
            f"over {memory.size(most)}; save its fields as NumPy arrays of their own"
        )


def bytes_in(value: Any) -> int:
    """The bytes that a value would take as arrays. What is used twice counts twice."""
    others, texts, longest = _measured(value, {})
    return others + 4 * texts * longest


def _measured(value: Any, known: dict[int, tuple[int, int, int]]) -> tuple[int, int, int]:
    """The bytes of all but text; how many texts there are; and the longest, to which all pad."""
    value = items(value)
    if isinstance(value, str | bytes):
        return _ENTRY_BYTES, 1, len(value)
    if not isinstance(value, dict | list | tuple):
        return max(int(getattr(value, "nbytes", 0)), _ENTRY_BYTES), 0, 0
    if id(value) not in known:
        others, texts, longest = _CONTAINER_BYTES, 0, 0
        for part in value.values() if isinstance(value, dict) else value:
            own = _measured(part, known)
            others, texts, longest = others + own[0], texts + own[1], max(longest, own[2])
        known[id(value)] = others, texts, longest
    return known[id(value)]


def _check_memo(file: IO[bytes], size: int) -> None:
    """Python sizes a table by the numbers that a pickle gives its objects, be they billions."""
    # Unpickling finds other damage, and names it.
    with (
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
        contextlib.suppress(ValueError),
        ignoring(".*invalid (octal )?escape"),
    ):
        for code, number, _ in pickletools.genops(contents):  # type: ignore[arg-type]
            if code.name.endswith("PUT") and isinstance(number, int) and number > size:
                raise pickle.UnpicklingError(f"it numbers an object {number:,}")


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
