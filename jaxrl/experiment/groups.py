"""The seeds of a run, in groups that each take their turns together.

Seeds in a functional env with a budget of steps are one group, under `vmap`. With a budget of
episodes they stop at different steps, and in host envs each has envs of its own, so then each seed
is a group.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl.envs.hosted import HostEnvs
from jaxrl.experiment import seeds
from jaxrl.loops.host_online import HostRun
from jaxrl.loops.learner import Carry
from jaxrl.settings import is_key
from jaxrl.trees import take
from jaxrl.types import PyTree


class _Compiled:
    """Seeds in a functional env. All that it gives has a leading seed axis."""

    def __init__(self, loop: Any, carry: Carry) -> None:
        self._loop, self._carry = loop, carry
        self._count()

    def advance(self, length: int, until: int | None, clear: bool) -> None:
        limit = None if until is None else np.int32(until)
        self._carry = seeds.advance(
            self._loop, self._carry, np.int32(length), limit, np.bool_(clear)
        )
        self._count()

    def look(self, function: Callable[[Carry], PyTree]) -> PyTree:
        return seeds.look(function, self._carry)

    def carry(self) -> Carry:
        return self._carry

    def _count(self) -> None:
        self.turn = int(np.asarray(self._carry.clock)[0])
        self.finished = int(np.asarray(self._carry.finished)[0])


class _Hosted(HostRun):
    """One seed in host envs. All that it gives has a leading seed axis."""

    def look(self, function: Callable[[Carry], PyTree]) -> PyTree:
        return _with_seed_axis(super().look(function))

    def carry(self) -> Carry:
        carry: Carry = _with_seed_axis(super().carry())
        return carry


Group = _Compiled | _Hosted


class Groups(Sequence[Group]):
    """All seeds of a run. It is empty until `open`.

    Attributes:
        template: The shapes of all seeds' carries, along a leading axis.
    """

    def __init__(
        self,
        init: Callable[..., Any],
        loop: Any,
        config: Any,
        numbers: NDArray[np.int32],
        envs: Sequence[HostEnvs],
        apart: bool,
    ) -> None:
        """Traces the start, so that bad settings fail before anything is compiled or written."""
        self._start, self._loop, self._numbers = (init, loop, config), loop, numbers
        self._envs, self._apart = envs, apart and len(numbers) > 1
        self._groups: list[Group] = []
        self.template = seeds.start.eval_shape(*self._start, numbers)

    def open(self, saved: Carry | None) -> None:
        """Starts afresh, or from all seeds' carries."""
        if self._envs:
            self._groups = [self._hosted(saved, i) for i in range(len(self._numbers))]
        elif self._apart:
            self._groups = [self._alone(saved, i) for i in range(len(self._numbers))]
        else:
            self._groups = [
                _Compiled(self._loop, saved or seeds.start(*self._start, self._numbers))
            ]

    def _hosted(self, saved: Carry | None, i: int) -> Group:
        carry = take(saved, i) if saved else seeds.start_one(*self._start, self._numbers[i])
        return _Hosted(self._loop, self._envs[i], carry)

    def _alone(self, saved: Carry | None, i: int) -> Group:
        part = slice(i, i + 1)
        carry = take(saved, part) if saved else seeds.start(*self._start, self._numbers[part])
        return _Compiled(self._loop, carry)

    @property
    def turns(self) -> list[int]:
        """Each seed's clock."""
        return [group.turn for group in self for _ in range(len(self._numbers) // len(self))]

    def state(self) -> Any:
        """A copy of the algorithm's state, which further training will not consume."""
        state = _joined([group.look(seeds.state) for group in self], _on_device)
        return jax.device_put(state) if self._envs else state

    def figures(self) -> dict[str, Any]:
        """The loop's counts and tallies, on the host."""
        return _joined(jax.device_get([group.look(seeds.figures) for group in self]), _on_host)

    def carry(self) -> Carry:
        """All carries, to be saved before any further training."""
        return _joined([group.carry() for group in self], _on_host)

    def __getitem__(self, index: Any) -> Any:
        return self._groups[index]

    def __len__(self) -> int:
        return len(self._groups)


def _joined(trees: list[PyTree], join: Callable[[list[PyTree]], PyTree]) -> Any:
    return trees[0] if len(trees) == 1 else join(trees)


@jax.jit
def _on_device(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *x: jnp.concatenate(x), *trees)


def _on_host(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *x: (jnp if is_key(x[0]) else np).concatenate(x), *trees)


def _with_seed_axis(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[None] if is_key(x) else np.asarray(x)[None], tree)
