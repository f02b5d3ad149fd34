"""The seeds of a run, in groups that each take their turns together.

Seeds in a functional env with a budget of steps are one group, under `vmap`. With a budget of
episodes they stop at different steps, and in host envs each has envs of its own, so then each seed
is a group. Seeds that learn from data are one group, unless the data streams.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl.envs.hosted import HostEnvs
from jaxrl.experiment import seeds
from jaxrl.experiment.seeds import Carry
from jaxrl.loops import offline
from jaxrl.loops.host_online import HostRun
from jaxrl.settings import is_key
from jaxrl.trees import take
from jaxrl.types import PyTree, Spec


class _Compiled:
    """Seeds in a functional env. All that it gives has a leading seed axis."""

    def __init__(self, loop: Any, carry: Any) -> None:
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


class _FromData(_Compiled):
    """Seeds that learn from data. Only one streams at a time, since each has batches of its own."""

    def advance(self, length: int, until: int | None, clear: bool) -> None:
        key = self._carry.key[0] if self._loop.stream else None
        for feed, count in offline.feeds(self._loop, key, self.turn, np.int32(length)):
            self._carry, clear = seeds.learn(feed, self._carry, count, np.bool_(clear)), False
        self._count()

    def _count(self) -> None:
        self.turn, self.finished = int(np.asarray(self._carry.clock)[0]), 0


class _Hosted(HostRun):
    """One seed in host envs. All that it gives has a leading seed axis."""

    def look(self, function: Callable[..., PyTree]) -> PyTree:
        return _with_seed_axis(super().look(function))

    def carry(self) -> Any:
        return _with_seed_axis(super().carry())


Group = _Compiled | _Hosted


class Groups(Sequence[Group]):
    """All seeds of a run. It is empty until `open`.

    Making it traces the start, so that bad settings fail before anything is compiled or written.

    Attributes:
        template: The shapes of all seeds' carries, along a leading axis.
    """

    def __init__(self, numbers: NDArray[np.int32], template: Carry, apart: bool) -> None:
        self._numbers, self.template, self._apart = numbers, template, apart and len(numbers) > 1
        self._groups: list[Group] = []

    def open(self, saved: Carry | None) -> None:
        """Starts afresh, or from all seeds' carries."""
        if not self._apart:
            self._groups = [self._group(slice(None), saved)]
            return
        parts = (slice(i, i + 1) for i in range(len(self._numbers)))
        self._groups = [self._group(part, take(saved, part)) for part in parts]

    @abc.abstractmethod
    def _group(self, part: slice, saved: Carry | None) -> Group:
        """Some of the seeds."""

    @property
    def turns(self) -> list[int]:
        """Each seed's clock."""
        return [group.turn for group in self for _ in range(len(self._numbers) // len(self))]

    def state(self) -> Any:
        """A copy of the algorithm's state, which further training will not consume."""
        state = _joined([group.look(seeds.state) for group in self], _on_device)
        return jax.device_put(state) if isinstance(self[0], _Hosted) else state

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


class OnlineGroups(Groups):
    """Seeds in a functional env, or each in its own host envs."""

    def __init__(
        self,
        init: Callable[..., Any],
        loop: Any,
        config: Any,
        numbers: NDArray[np.int32],
        envs: Sequence[HostEnvs],
        apart: bool,
    ) -> None:
        self._start, self._loop, self._envs = (init, loop, config), loop, envs
        template = seeds.start.eval_shape(*self._start, numbers)
        super().__init__(numbers, template, apart or bool(envs))

    def _group(self, part: slice, saved: Carry | None) -> Group:
        numbers = self._numbers[part]
        if not self._envs:
            return _Compiled(self._loop, saved or seeds.start(*self._start, numbers))
        carry = take(saved, 0) if saved else seeds.start_one(*self._start, numbers[0])
        return _Hosted(self._loop, self._envs[part][0], carry)


class OfflineGroups(Groups):
    """Seeds that learn from data."""

    def __init__(
        self,
        init: Callable[..., Any],
        loop: offline.Offline,
        spec: Spec,
        config: Any,
        numbers: NDArray[np.int32],
    ) -> None:
        self._start, self._loop = (init, offline.outline(loop), spec, config), loop
        template = seeds.start_offline.eval_shape(*self._start, numbers)
        super().__init__(numbers, template, apart=loop.stream)

    def _group(self, part: slice, saved: Carry | None) -> Group:
        if saved:
            return _FromData(self._loop, saved)
        carry = seeds.start_offline(*self._start, self._numbers[part])
        # Not under `jit`, where all that `prepare` gives to JAX would become a constant.
        state = jax.vmap(functools.partial(offline.prepared, self._loop))(carry.state)
        return _FromData(self._loop, carry.replace(state=state))


def _joined(trees: list[PyTree], join: Callable[[list[PyTree]], PyTree]) -> Any:
    return trees[0] if len(trees) == 1 else join(trees)


@jax.jit
def _on_device(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *x: jnp.concatenate(x), *trees)


def _on_host(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *x: (jnp if is_key(x[0]) else np).concatenate(x), *trees)


def _with_seed_axis(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[None] if is_key(x) else np.asarray(x)[None], tree)
