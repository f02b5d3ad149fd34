"""D4RL's layout: an HDF5 file with a flat array for each field."""

import collections
import pathlib
from collections.abc import Iterator
from typing import Any

from jaxrl._helpers.extras import need
from jaxrl.data.episodes import Episodes
from jaxrl.data.files import fields, memory


def open_file(path: pathlib.Path) -> Any:
    """An `h5py.File`, for reading."""
    h5py = need("h5py", "HDF5 files", "hdf5")
    try:
        return h5py.File(path, "r")
    except OSError as error:
        raise ValueError(f"it is truncated or damaged: {error}") from None


def read(path: pathlib.Path, time_limit: int | None) -> Episodes:
    """Reads the fields that it knows. A group is read as a dict."""
    with open_file(path) as file:
        keys, others = fields.recognise(file)
        declared: collections.Counter[str] = collections.Counter()
        for key in keys.values():
            for array in arrays(file, key):
                declared[key] += memory.bytes_of(array.shape, array.dtype)
        memory.check_fits(declared)
        return fields.noting(fields.from_flat(keys, _Values(file), time_limit), others)


def arrays(group: Any, key: str) -> Iterator[Any]:
    """The datasets at or below a key, unread. One whose data is in another file is refused."""
    import h5py

    name = f"{group.name}/{key}".lstrip("/")
    is_link = isinstance(group.get(key, getlink=True), h5py.ExternalLink)
    node = None if is_link else group[key]
    if isinstance(node, h5py.Group):
        for inner in node:
            yield from arrays(node, inner)
    elif node is None or node.external or node.is_virtual:
        raise ValueError(f"{name} refers to another file, which is not followed")
    else:
        yield node


class _Values:
    """Reads a field only when it is asked for, so that one at a time is in its stored dtype."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def __getitem__(self, key: str) -> Any:
        node = self._group[key]
        if not hasattr(node, "dtype"):
            return {inner: _Values(node)[inner] for inner in node}
        try:
            return node[()]
        except OSError as error:
            raise ValueError(f"{node.name.lstrip('/')} is damaged: {error}") from None
