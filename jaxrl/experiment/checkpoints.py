"""Pytrees on disk, as arrays by name. This is the only module that uses Orbax."""

import os
import pathlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.settings import is_key
from jaxrl.types import PyTree


def check_place(out: str | os.PathLike[str]) -> None:
    """Refuses a folder in which a checkpoint could be written, but not opened again."""
    if "[" in os.path.realpath(os.path.expanduser(out)):  # Orbax reads it as a glob pattern.
        raise ValueError(f"out must have no '[' anywhere in its full path, got {out}")


def save(path: pathlib.Path, parts: Mapping[str, PyTree]) -> None:
    """Writes pytrees that can be read back one by one. `path` appears whole, or not at all."""
    from orbax.checkpoint import v1 as orbax  # It takes a second or two to import.

    def stored(leaf: Any) -> Any:
        return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)

    arrays = {
        # Orbax refuses empty arrays, and a template is enough to restore them.
        part: {name: stored(leaf) for name, leaf in _by_name(tree).items() if leaf.size}
        for part, tree in parts.items()
    }
    orbax.save_checkpointables(path.resolve(), arrays)


def restore(path: pathlib.Path, part: str, template: PyTree, config: Any = None) -> PyTree:
    """Reads one pytree, which must have the names, shapes and dtypes of `template`.

    A setting that is newer than the checkpoint is taken from `config`.
    """
    from orbax.checkpoint import v1 as orbax

    try:
        arrays = orbax.load(path.resolve(), checkpointable_name=part)
    except Exception as error:  # Orbax and TensorStore have no error class of their own for this.
        raise ValueError(f"the checkpoint {path} is damaged: its {part} cannot be read") from error

    settings = _by_name({"config": config})

    def restored(name: str, like: Any) -> jax.Array:
        if not like.size:
            return jnp.zeros(like.shape, like.dtype)
        if name not in arrays and name in settings:
            return jnp.full(like.shape, settings[name], like.dtype)
        if name not in arrays:
            raise ValueError(f"the checkpoint {path} has no {part}.{name}")
        array = arrays.pop(name)
        wanted = jax.eval_shape(jax.random.key_data, like) if is_key(like) else like
        if (array.shape, array.dtype) != (wanted.shape, wanted.dtype):
            raise ValueError(
                f"the checkpoint {path} has {part}.{name} as {array.dtype}{list(array.shape)}, "
                f"but these settings make it {wanted.dtype}{list(wanted.shape)}"
            )
        return (
            jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else jnp.array(array)
        )

    leaves = [restored(name, like) for name, like in _by_name(template).items()]
    if arrays:
        raise ValueError(f"the checkpoint {path} has {part}.{min(arrays)}, which is not expected")
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def _by_name(tree: PyTree) -> dict[str, Any]:
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name in leaves:
            raise ValueError(f"two arrays would both be saved as {name!r}")
        leaves[name] = leaf
    return leaves
