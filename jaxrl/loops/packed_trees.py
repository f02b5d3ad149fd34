"""Pytrees as few arrays, for a compiled function or a loop's body that runs at every step.

On a CPU a call costs a few microseconds for each array, more for one from NumPy or for a key, and
more again to walk a pytree of dataclasses. For a small network that is more than the update.
On an accelerator, each array that a step changes takes a kernel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.checks import is_key
from jaxrl._helpers.trees import take, through_words
from jaxrl.data.buffers.layouts import fits_a_word
from jaxrl.types import PyTree

# On a CPU, a member's leaf that is larger stays apart, so that it is updated in place.
SMALL = 512
_WORDS = np.bool_, np.int32, np.uint32


class PackedTree:
    """Joins the leaves of pytrees like `example`, up to a size, into one vector for each dtype.

    Flags, keys and 32-bit integers share one. Floats stay floats, so that gradients pass.
    """

    def __init__(self, example: PyTree, largest: int = SMALL) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        self._leaves = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        self._keys = [i for i, x in enumerate(leaves) if is_key(x)]
        self._raw = [
            jax.eval_shape(jax.random.key_data, x) if is_key(x) else x for x in self._leaves
        ]
        groups: dict[Any, list[int]] = {}
        for i, x in enumerate(self._raw):
            is_small = x.size <= largest
            groups.setdefault(self._kind(x.dtype) if is_small else i, []).append(i)
        self._groups = list(groups.values())

    def pack(self, tree: PyTree) -> list[Any]:
        """Returns the few arrays."""
        leaves = jax.tree.leaves(tree)
        for i in self._keys:
            leaves[i] = jax.random.key_data(leaves[i])
        return [
            self._join([leaves[i] for i in group]) if group[1:] else leaves[group[0]]
            for group in self._groups
        ]

    def unpack(self, arrays: list[Any]) -> PyTree:
        """The inverse of `pack`. A leaf that stayed apart is not copied."""
        leaves = {}
        for group, array in zip(self._groups, arrays, strict=True):
            ends = np.cumsum([self._raw[i].size for i in group])
            for i, end in zip(group, ends, strict=True):
                like = self._raw[i]
                leaves[i] = (
                    self._restore(array[end - like.size : end], like) if group[1:] else array
                )
        for i in self._keys:
            leaves[i] = jax.random.wrap_key_data(leaves[i], dtype=self._leaves[i].dtype)
        return jax.tree.unflatten(self._structure, [leaves[i] for i in range(len(leaves))])

    def pick(self, arrays: list[Any], function: Callable[[PyTree], PyTree]) -> PyTree:
        """The leaves that a function picks, on the host. No other large leaf leaves the device."""
        pairs = zip(self._groups, arrays, strict=True)
        tree = PackedTree.unpack(self, [np.asarray(x) if group[1:] else x for group, x in pairs])
        return jax.tree.map(through_words(self._with_members), function(tree))

    def _with_members(self, leaf: Any) -> Any:
        return np.asarray(leaf)

    def _kind(self, dtype: Any) -> str:
        return "word" if dtype in _WORDS else str(dtype)

    def _join(self, leaves: list[Any]) -> Any:
        leaves = [x.astype(np.uint32) if x.dtype in _WORDS else x for x in leaves]
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        return (jnp if traced else np).concatenate(leaves, axis=None)

    def _restore(self, part: Any, like: Any) -> Any:
        return part.astype(like.dtype).reshape(like.shape)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self._leaves)


class Alone(PackedTree):
    """For one member, kept without its member axis. With that, XLA copies whole buffers."""

    def __init__(self, example: PyTree) -> None:
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), example)
        super().__init__(one)

    def pack(self, tree: PyTree) -> list[Any]:
        return super().pack(jax.tree.map(through_words(_only_member), tree))

    def unpack(self, arrays: list[Any]) -> PyTree:
        return take(super().unpack(arrays), None)

    def _with_members(self, leaf: Any) -> Any:
        return np.asarray(leaf)[None]


def _only_member(leaf: Any) -> Any:
    """Outside `jit` it goes through the host, where indexing compiles nothing."""
    return (leaf if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf))[0, ...]


class Message(PackedTree):
    """For a tree that goes to the device. Its flags and 32-bit numbers share one vector."""

    def blank(self, *leading: int) -> "HostBuffer":
        """Room for such messages along some leading axes."""
        arrays, views = [], {}
        for group in self._groups:
            first, sizes = self._raw[group[0]], [self._raw[i].size for i in group]
            if not group[1:]:
                arrays.append(np.zeros((*leading, *first.shape), first.dtype))
                views[group[0]] = arrays[-1]
                continue
            dtype = np.uint32 if fits_a_word(first.dtype) else first.dtype
            arrays.append(np.zeros((*leading, sum(sizes)), dtype))
            parts = np.split(arrays[-1], np.cumsum(sizes)[:-1], axis=-1)
            for i, part in zip(group, parts, strict=True):
                like = self._raw[i]
                typed = part if like.dtype == np.bool_ else part.view(like.dtype)
                views[i] = typed.reshape(*leading, *like.shape)
        return HostBuffer(arrays, [views[i] for i in range(len(views))])

    def _kind(self, dtype: Any) -> str:
        return "word" if fits_a_word(dtype) else str(dtype)

    def _restore(self, part: Any, like: Any) -> Any:
        return super()._restore(part.view(like.dtype) if like.dtype.kind == "f" else part, like)


class HostBuffer(NamedTuple):
    """Messages being written: the arrays to send, and a view of them for each leaf."""

    arrays: list[Any]
    views: list[Any]

    def write(self, place: Any, tree: PyTree) -> None:
        for view, leaf in zip(self.views, jax.tree.leaves(tree), strict=True):
            view[place] = leaf
