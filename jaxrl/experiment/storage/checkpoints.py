"""Pytrees on disk, as arrays by name.

Each part is a NumPy `.npz` file, which has a CRC-32 for every array, and which one host can write
by itself. Orbax offers neither. Of an array that is spread over hosts, each host writes its blocks
to a file of its own.
"""

import contextlib
import functools
import json
import pathlib
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.checks import is_key
from jaxrl._helpers.trees import by_name
from jaxrl.data.buffers.layouts import Layout
from jaxrl.data.buffers.uniform import ReplayState
from jaxrl.data.files.places import drafting
from jaxrl.experiment.storage.pieces import Extent, Pieces
from jaxrl.types import PyTree

# That of the whole folder's format. Each checkpoint notes its own.
VERSION = 2
_NOTES = "notes.json"


def save(
    path: pathlib.Path,
    parts: Mapping[str, PyTree],
    notes: Mapping[str, Any] | None = None,
    shards: Sequence[pathlib.Path] = (),
) -> None:
    """Writes pytrees that can be read back one by one. `path` appears whole, or not at all.

    `shards` are the files in which the hosts have saved any `Pieces`, which are moved here.
    """
    with drafting(path) as draft:
        draft.mkdir()
        listed = {"shards": [file.name for file in shards]} if shards else {}
        text = json.dumps({**(notes or {}), **listed, "version": VERSION})
        (draft / _NOTES).write_text(f"[{text}, {zlib.crc32(text.encode())}]")
        for part, tree in parts.items():
            arrays = by_name(_repacked(tree, _as_words)).items()
            _write(draft / f"{part}.npz", (x for x in arrays if not isinstance(x[1], Pieces)))
        for file in shards:
            file.rename(draft / file.name)


def save_shards(path: pathlib.Path, tree: PyTree) -> None:
    """Writes this host's blocks of the `Pieces` in a pytree, each as `name@0-1,0-500`."""
    blocks = (
        (name + "@" + ",".join(f"{start}-{stop}" for start, stop in extent), leaf.blocks[extent]())
        for name, leaf in by_name(_repacked(tree, _as_words)).items()
        for extent in (sorted(leaf.own) if isinstance(leaf, Pieces) else ())
    )
    with drafting(path) as draft:
        _write(draft, blocks)


def _write(path: pathlib.Path, arrays: Iterator[tuple[str, Any]]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, _stored(array), allow_pickle=False)


def notes(path: pathlib.Path) -> dict[str, Any]:
    """What `save` was given."""
    try:
        found, checksum = json.loads((path / _NOTES).read_bytes())
        if zlib.crc32(json.dumps(found).encode()) != checksum:
            raise ValueError(f"{_NOTES} is not what was written")
        return dict(found)
    except (FileNotFoundError, ValueError, TypeError) as error:
        raise ValueError(f"the checkpoint {path} is damaged: {error}") from None


def read(path: pathlib.Path, part: str) -> dict[str, Any]:
    """One pytree's arrays, by name. One in shards is a dict, with a function to read each block."""

    def block(file: str, name: str) -> Any:
        with _opened(path, file) as archive:
            return archive[name]

    with _opened(path, f"{part}.npz") as archive:
        arrays = dict(archive)
    for file in (x for x in notes(path).get("shards", ()) if x.startswith(f"{part}.")):
        with _opened(path, pathlib.Path(file).name) as archive:
            for entry in archive:
                name, _, place = entry.rpartition("@")
                extent = tuple(tuple(map(int, side.split("-"))) for side in place.split(","))
                arrays.setdefault(name, {})[extent] = functools.partial(block, file, entry)
    return arrays


@contextlib.contextmanager
def _opened(path: pathlib.Path, name: str) -> Iterator[Any]:
    try:
        with (path / name).open("rb") as file:
            yield np.lib.npyio.NpzFile(file, allow_pickle=False)
    except PermissionError:
        raise
    except Exception as error:  # A changed byte can give an error of almost any class.
        part = name.removesuffix(".npz")
        raise ValueError(f"the checkpoint {path} is damaged: in its {part}, {error}") from None


def restore(
    path: pathlib.Path | str,
    part: str,
    arrays: Mapping[str, Any],
    template: PyTree,
    config: Any = None,
    is_skipped: Callable[[str], bool] = lambda name: False,
) -> PyTree:
    """The pytree of what `read` gave, which must have the names, shapes and dtypes of `template`.

    A setting that a user's class has gained is taken from `config`. Widths may differ as
    `jax_enable_x64` makes them. An array whose name `is_skipped` becomes zeros.
    """
    newer = by_name({"config": config})
    left = {name: array for name, array in arrays.items() if not is_skipped(name)}

    def restored(name: str, like: Any) -> Any:
        if is_skipped(name) or (name not in arrays and name in newer):
            return np.full(like.shape, newer.get(name, 0), like.dtype)
        if name not in arrays:
            raise ValueError(f"the checkpoint {path} has no {part}.{name}")
        if isinstance(arrays[name], Mapping):
            blocks = left.pop(name).items()
            readers = {at: functools.partial(block, name, like, at, read) for at, read in blocks}
            return Pieces(like.shape, like.dtype, readers)
        return checked(name, np.asarray(left.pop(name)), like)

    def block(name: str, like: Any, extent: Extent, read: Callable[[], Any]) -> Any:
        shape = *(stop - start for start, stop in extent), *like.shape[len(extent) :]
        return checked(name, read(), jax.ShapeDtypeStruct(shape, like.dtype))

    def checked(name: str, array: Any, like: Any) -> Any:
        wanted = jax.eval_shape(jax.random.key_data, like) if is_key(like) else like
        if array.dtype.kind == "V" and array.dtype.itemsize == wanted.dtype.itemsize:
            array = array.view(wanted.dtype)
        widths = {array.itemsize, wanted.dtype.itemsize}
        if array.dtype.kind == wanted.dtype.kind and widths == {4, 8}:
            array = array.astype(wanted.dtype)
        if (array.shape, array.dtype) != (wanted.shape, wanted.dtype):
            raise ValueError(
                f"the checkpoint {path} has {part}.{name} as {array.dtype}{list(array.shape)}, "
                f"but these settings make it {wanted.dtype}{list(wanted.shape)}"
            )
        return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array

    stored = _repacked(template, _shape_of_words)
    leaves = [restored(name, like) for name, like in by_name(stored).items()]
    if left:
        raise ValueError(f"the checkpoint {path} has {part}.{min(left)}, which is not expected")
    return _repacked(jax.tree.unflatten(jax.tree.structure(stored), leaves), Layout.from_words)


def copied(part: str, tree: PyTree, template: PyTree, **options: Any) -> PyTree:
    """What `restore` would give if the tree had been saved."""
    arrays = {
        name: leaf.blocks if isinstance(leaf, Pieces) else _stored(leaf).copy()
        for name, leaf in by_name(_repacked(tree, _as_words)).items()
    }
    return restore("in memory", part, arrays, template, **options)


def _repacked(tree: PyTree, convert: Callable[[Layout, Any], Any]) -> PyTree:
    """Converts each replay buffer's packed matrix, which is floats in use and words on disk."""

    def is_replay(node: Any) -> bool:
        return isinstance(node, ReplayState) and "packed" in node.storage

    def one(node: Any) -> Any:
        if not is_replay(node):
            return node
        function, packed = functools.partial(convert, node.layout), node.storage["packed"]
        packed = packed.converted(function) if isinstance(packed, Pieces) else function(packed)
        return node.replace(storage=node.storage | {"packed": packed})

    return jax.tree.map(one, tree, is_leaf=is_replay)


def _as_words(layout: Layout, packed: Any) -> Any:
    return layout.to_words(np.asarray(packed))


def _shape_of_words(layout: Layout, packed: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*packed.shape[:-1], layout.words), np.uint32)


def _stored(leaf: Any) -> Any:
    """A key becomes its words, and a dtype that NumPy lacks, such as bfloat16, plain bytes."""
    array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
    return array.view(f"V{array.dtype.itemsize}") if array.dtype.isbuiltin == 2 else array
