"""The carry in the form that takes an accelerator the fewest kernels."""

from collections.abc import Callable
from typing import Any

import jax

from jaxrl.loops.learner import Carry
from jaxrl.loops.packed_trees import PackedTree

# The entries of a layer of 256 × 512. A larger array is worth a kernel of its own.
_LARGEST = 2**17
# Each step copies the vectors once. Past this, the copy would take longer than the launches saved.
_MOST_IN_ALL = 2**22


class Joined:
    """A carry whose small arrays are one vector for each dtype.

    XLA then makes Adam's step, the target's average, the tallies and the counters in one kernel.
    The buffer is written in place, and what no update changes needs no kernel, so those stay apart.

    Args:
        carry: One of its form.
        members: How many such carries the step serves, under `vmap`. With 0, nothing is joined.
    """

    def __init__(self, carry: Carry, members: int) -> None:
        changing = self._parts(carry)[0]
        entries = members * sum(x.size for x in jax.tree.leaves(changing) if x.size <= _LARGEST)
        self._packed = PackedTree(changing, _LARGEST if 0 < entries <= _MOST_IN_ALL else 0)

    def pack(self, carry: Carry) -> Any:
        changing, others = self._parts(carry)
        return self._packed.pack(changing), others

    def unpack(self, arrays: Any) -> Carry:
        pair = self._packed.unpack(arrays[0]), arrays[1]
        carry: Carry = jax.tree.map(lambda *x: x[x[0] is None], *pair, is_leaf=lambda x: x is None)
        return carry

    def around(self, turn: Callable[[Carry], Carry]) -> Callable[[Any], Any]:
        return lambda arrays: self.pack(turn(self.unpack(arrays)))

    @staticmethod
    def _parts(carry: Carry) -> tuple[Carry, Carry]:
        """Two carries, each with None for the other's arrays."""

        def is_apart(path: Any, leaf: jax.Array) -> bool:
            names = [getattr(entry, "name", None) for entry in path[:2]]
            is_fixed = names[0] in ("key", "prior") or names == ["state", "config"]
            return is_fixed or (names[0] == "buffer" and leaf.ndim > 0)

        return (
            jax.tree.map_with_path(lambda path, x: None if is_apart(path, x) else x, carry),
            jax.tree.map_with_path(lambda path, x: x if is_apart(path, x) else None, carry),
        )
