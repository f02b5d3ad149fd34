"""Running the loop for a run's members. A Runner has a group of them, who take turns together.

Members in a functional env are one group, over all devices. In host envs, each device has a group.
With a budget of episodes, members stop at different steps, so each is a group, and the groups are
dealt out to the devices. Members that learn from data are one group, unless the data streams.
"""

import abc
import concurrent.futures
import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._helpers.checks import is_key
from jaxrl._helpers.compiling import Compiler
from jaxrl._helpers.trees import byte_count, take
from jaxrl.envs.host.live import HostEnvs
from jaxrl.experiment.engine import compiled
from jaxrl.experiment.engine.compiled import Carry, GivenData, Start
from jaxrl.experiment.engine.devices import Devices, Layout, check_fits
from jaxrl.loops import offline
from jaxrl.loops.host.online import HostRun
from jaxrl.types import PyTree, Spec

# The most that all members' carries may take to be filled by code that is not optimised.
_SMALL_BYTES = 2**25


class _Compiled:
    """Members in a functional env. All that it gives is on the host, with a leading member axis."""

    def __init__(self, loop: Any, layout: Layout, carry: Any) -> None:
        self._loop, self.layout, self._carry = loop, layout, carry
        self._count()

    def advance(self, length: int, until: int | None, clear: bool) -> None:
        limit = None if until is None else np.int32(until)
        self._carry = compiled.advance(
            self._loop, self._carry, np.int32(length), limit, np.bool_(clear), self.layout.mesh
        )
        self._count()

    def look(self, function: Callable[[Carry], PyTree]) -> PyTree:
        return self.layout.fetch(self.look_on_device(function))

    def look_on_device(self, function: Callable[[Carry], PyTree]) -> PyTree:
        return compiled.look(function, self._carry, self.layout.mesh)

    def carry(self) -> Carry:
        carry: Carry = self.layout.fetch(self._carry)
        return carry

    def _count(self) -> None:
        self.turn = _first(self._carry.clock)
        self.finished = _first(self._carry.finished) if hasattr(self._carry, "finished") else 0


class _FromData(_Compiled):
    """Members that learn from data. Only one streams at a time, as each has batches of its own."""

    def advance(self, length: int, until: int | None, clear: bool) -> None:
        key, mesh = self._carry.key[0] if self._loop.stream else None, self.layout.mesh
        for feed, count in offline.feeds(self._loop, key, self.turn, np.int32(length)):
            self._carry, clear = (
                compiled.learn(feed, self._carry, count, np.bool_(clear), mesh),
                False,
            )
        self._count()


class _Hosted(HostRun):
    """Members in host envs. All that it gives is on the host, with a leading member axis."""

    def __init__(self, loop: Any, envs: Sequence[HostEnvs], layout: Layout, carry: Any) -> None:
        super().__init__(loop, envs, carry, lambda arrays: layout.share(jax.device_put(arrays)))
        self.layout = layout

    def advance(self, length: int, until: int | None, clear: bool) -> None:
        with self._on_mesh():
            super().advance(length, until, clear)

    def look(self, function: Callable[..., PyTree]) -> PyTree:
        with self._on_mesh():
            found = super().look(function)
        return self.layout.fetch(found)

    def _on_mesh(self) -> Any:
        mesh = self.layout.mesh
        return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


Runner = _Compiled | _Hosted


class Runners(Sequence[Runner]):
    """All members of a run. It is empty until `open`.

    Making it traces the start, so that bad settings fail before anything is compiled or written.

    Attributes:
        template: The shapes of all members' carries, along a leading axis.
    """

    def __init__(
        self, starts: Start, template: Carry, layouts: list[Layout], is_saved: bool
    ) -> None:
        self._starts, self.template, self._layouts = starts, template, layouts
        self._runners: list[Runner] = []
        check_fits(template, self._layouts, is_saved)

    def open(self, saved: Carry | None) -> None:
        """Starts afresh, or from all members' carries."""
        for layout in self._layouts:
            part = slice(len(self.turns), len(self.turns) + layout.count)
            self._runners.append(self._runner(part, layout, take(saved, part)))

    def compile(self, compiler: Compiler, by_episodes: bool) -> None:
        """Starts to compile the training, if its arguments' shapes are known before `open`."""

    @abc.abstractmethod
    def _runner(self, part: slice, layout: Layout, saved: Carry | None) -> Runner:
        """Some of the members."""

    @property
    def turns(self) -> list[int]:
        """Each member's clock."""
        return [runner.turn for runner in self for _ in range(runner.layout.count)]

    def each(self, function: Callable[[int, Runner], None]) -> None:
        """Calls `function(first member, runner)` for each: at once, on different devices."""
        firsts = np.cumsum([0] + [layout.count for layout in self._layouts]).tolist()
        queues: dict[Any, list[int]] = {}
        for i, layout in enumerate(self._layouts):
            queues.setdefault(layout.mesh, []).append(i)

        def work(queue: list[int]) -> None:
            for i in queue:
                function(firsts[i], self[i])

        if len(queues) == 1:
            work(*queues.values())
            return
        pool = concurrent.futures.ThreadPoolExecutor(len(queues))
        tasks = [pool.submit(work, queue) for queue in queues.values()]
        pool.shutdown(wait=False)
        try:
            concurrent.futures.wait(tasks)
        except KeyboardInterrupt:  # A second Ctrl-C waits only for the envs that are not hung.
            concurrent.futures.wait(tasks, timeout=2)
            raise
        for task in tasks:
            task.result()

    def state(self) -> Any:
        """A copy of the algorithm's state, which further training will not consume."""
        if len(self) == 1 and isinstance(self[0], _Compiled) and self[0].layout.mesh is None:
            return self[0].look_on_device(compiled.state)
        return jax.device_put(_joined([runner.look(compiled.state) for runner in self]))

    def figures(self) -> dict[str, Any]:
        """The loop's counts and tallies, on the host."""
        return _joined([runner.look(compiled.figures) for runner in self])

    def carry(self) -> Carry:
        """All carries, on the host, to be saved before any further training."""
        return _joined([runner.carry() for runner in self])

    def __getitem__(self, index: Any) -> Any:
        return self._runners[index]

    def __len__(self) -> int:
        return len(self._runners)


class OnlineRunners(Runners):
    """Members in a functional env, or each in its own host envs."""

    def __init__(
        self,
        init: Callable[..., Any],
        loop: Any,
        starts: Start,
        data: GivenData,
        envs: Sequence[HostEnvs],
        apart: bool,
        devices: Devices,
    ) -> None:
        if apart or envs:
            _check_one_host(devices, "gymnasium envs" if envs else "a budget of episodes")
        self._start, self._loop, self._envs = (init, loop, data), loop, envs
        template = compiled.start.eval_shape(None, *self._start, starts)
        self._devices, count = devices, len(starts.seed)
        together = devices.by_device(count) if envs else [devices.together(count)]
        super().__init__(
            starts, template, devices.apart(count) if apart else together, devices.is_saved
        )

    def compile(self, compiler: Compiler, by_episodes: bool) -> None:
        if self._envs:
            return
        length, until = np.int32(0), np.int32(0) if by_episodes else None
        for layout in dict.fromkeys(self._layouts):
            arguments = layout.shapes(self.template), length, until, np.False_, layout.mesh
            compiler.start(compiled.advance, self._loop, *arguments)

    def open(self, saved: Carry | None) -> None:
        if saved and self._envs and np.ptp(saved.clock):  # An error stopped some before others.
            self._layouts = self._devices.apart(len(saved.clock))
        super().open(saved)

    def _runner(self, part: slice, layout: Layout, saved: Carry | None) -> Runner:
        starts = take(self._starts, part)
        is_small = not jax.tree.leaves(self._start[2]) and byte_count(self.template) <= _SMALL_BYTES
        is_quick = is_small and jax.default_backend() == "cpu"
        start = compiled.start_unoptimized if is_quick else compiled.start
        if self._envs:
            carry = saved or start(None, *self._start, starts)
            return _Hosted(self._loop, self._envs[part], layout, carry)
        if saved:
            return _Compiled(self._loop, layout, layout.place(saved))
        carry = start(layout.mesh, *self._start, layout.place(starts))
        return _Compiled(self._loop, layout, carry)


class OfflineRunners(Runners):
    """Members that learn from data."""

    def __init__(
        self,
        init: Callable[..., Any],
        loop: offline.Offline,
        spec: Spec,
        starts: Start,
        devices: Devices,
    ) -> None:
        if loop.stream:
            _check_one_host(devices, "data that streams")
        self._start, self._loop = (init, offline.outline(loop), spec), loop
        template = compiled.start_offline.eval_shape(*self._start, starts)
        count = len(starts.seed)
        layouts = devices.apart(count) if loop.stream else [devices.together(count)]
        super().__init__(starts, template, layouts, devices.is_saved)

    def _runner(self, part: slice, layout: Layout, saved: Carry | None) -> Runner:
        carry = saved or compiled.start_offline(*self._start, take(self._starts, part))
        if not saved and not self._starts.learned:  # A trained state keeps its own statistics.
            # Not under `jit`, where all that `prepare` gives to JAX would become a constant.
            prepare = jax.vmap(functools.partial(offline.prepared, self._loop))
            carry = carry.replace(state=prepare(carry.state))
        loop = copy.copy(self._loop)
        if not loop.stream:
            loop._feed = layout.share(loop._feed)
        return _FromData(loop, layout, layout.place(carry))


def _check_one_host(devices: Devices, what: str) -> None:
    if devices.span_hosts:
        raise ValueError(
            f"a run with {what} cannot span hosts; give each host its own seed and out, and "
            "devices=jax.local_devices()"
        )


def _first(counts: jax.Array) -> int:
    """A count that a runner's members share. It waits for them all."""
    return int(np.asarray(counts.block_until_ready().addressable_data(0))[0])


def _joined(trees: list[PyTree]) -> Any:
    if len(trees) == 1:
        return trees[0]
    return jax.tree.map(lambda *x: (jnp if is_key(x[0]) else np).concatenate(x), *trees)
