"""Pytrees on disk, as arrays by name. This is the only module that uses Orbax."""

import contextlib
import json
import os
import pathlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.data.files.places import drafting
from jaxrl.settings import is_key
from jaxrl.types import PyTree

# It holds each array's CRC-32, since Orbax does not notice a changed byte, and the caller's notes.
_CONTENTS = "contents.json"


def check_place(out: str | os.PathLike[str]) -> None:
    """Refuses a folder in which a checkpoint could be written, but not opened again."""
    if "[" in os.path.realpath(os.path.expanduser(out)):  # Orbax reads it as a glob pattern.
        raise ValueError(f"out must have no '[' anywhere in its full path, got {out}")


def save(
    path: pathlib.Path, parts: Mapping[str, PyTree], notes: Mapping[str, Any] | None = None
) -> None:
    """Writes pytrees that can be read back one by one. `path` appears whole, or not at all."""

    def stored(leaf: Any) -> Any:
        return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)

    arrays = {
        # Orbax refuses empty arrays, and a template is enough to restore them.
        part: {name: stored(leaf) for name, leaf in by_name(tree).items() if leaf.size}
        for part, tree in parts.items()
    }
    sums = {part: {name: _crc(x) for name, x in own.items()} for part, own in arrays.items()}
    with drafting(path) as draft, _orbax() as orbax:
        try:
            orbax.save_checkpointables(draft, arrays)
        except ValueError as error:  # As which TensorStore reports a failed write.
            raise OSError(str(error).partition(" [")[0]) from error
        (draft / _CONTENTS).write_text(json.dumps({"crc32": sums, "notes": notes or {}}))


def notes(path: pathlib.Path) -> dict[str, Any]:
    """What `save` was given."""
    return _contents(path, "notes")


def restore(path: pathlib.Path, part: str, template: PyTree, config: Any = None) -> PyTree:
    """Reads one pytree onto the host. It must have the names, shapes and dtypes of `template`.

    A setting that is newer than the checkpoint is taken from `config`.
    """
    sums = _contents(path, "crc32").get(part)
    with _orbax() as orbax:
        try:
            arrays = orbax.load(path.resolve(), checkpointable_name=part)
        except Exception as error:  # Orbax and TensorStore have no error class for this.
            raise _damaged(path, f"its {part} cannot be read") from error
    if {name: _crc(array) for name, array in arrays.items()} != sums:
        raise _damaged(path, f"its {part} is not what was written")

    settings = by_name({"config": config})

    def restored(name: str, like: Any) -> Any:
        if not like.size:
            return np.zeros(like.shape, like.dtype)
        if name not in arrays and name in settings:
            return np.full(like.shape, settings[name], like.dtype)
        if name not in arrays:
            raise ValueError(f"the checkpoint {path} has no {part}.{name}")
        array = arrays.pop(name)
        wanted = jax.eval_shape(jax.random.key_data, like) if is_key(like) else like
        if (array.shape, array.dtype) != (wanted.shape, wanted.dtype):
            raise ValueError(
                f"the checkpoint {path} has {part}.{name} as {array.dtype}{list(array.shape)}, "
                f"but these settings make it {wanted.dtype}{list(wanted.shape)}"
            )
        return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array

    leaves = [restored(name, like) for name, like in by_name(template).items()]
    if arrays:
        raise ValueError(f"the checkpoint {path} has {part}.{min(arrays)}, which is not expected")
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def by_name(tree: PyTree) -> dict[str, Any]:
    """A pytree's leaves, by names such as `params.0.kernel`."""
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name in leaves:
            raise ValueError(f"two arrays would both be saved as {name!r}")
        leaves[name] = leaf
    return leaves


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    """Orbax, set to wait for no other host."""
    from orbax.checkpoint import v1 as orbax  # It takes a second or two to import.

    context = orbax.Context()
    if jax.process_count() > 1:
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
    with context:
        yield orbax


def _contents(path: pathlib.Path, entry: str) -> dict[str, Any]:
    try:
        return dict(json.loads((path / _CONTENTS).read_bytes())[entry])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise _damaged(path, f"its {_CONTENTS} cannot be read") from error


def _damaged(path: pathlib.Path, how: str) -> ValueError:
    return ValueError(f"the checkpoint {path} is damaged: {how}")


def _crc(array: Any) -> int:
    return zlib.crc32(np.ravel(array).view(np.uint8).data)
