"""Running the loop for a run's members. A Runner has a group of them, who take turns together.

Members in a functional env are one group, over all devices. In host envs, each device has a group.
With a budget of episodes, members stop at different steps, so each is a group, and the groups are
dealt out to the devices. Members that learn from data are one group, unless the data streams.
"""

import abc
import collections
import concurrent.futures
import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.builds import Builds, Program
from jaxrl._helpers.trees import byte_count, joined, take
from jaxrl.envs.host.live import HostEnvs
from jaxrl.experiment.engine import compiled, quick_start
from jaxrl.experiment.engine.compiled import Carry, GivenData, Start
from jaxrl.experiment.engine.devices import Devices, Layout, check_fits
from jaxrl.experiment.engine.figures import Readings
from jaxrl.loops import offline
from jaxrl.loops.host.online import HostRun
from jaxrl.loops.timetable import Timetable
from jaxrl.types import PyTree, Spec

# The most that all members' carries may take to be filled by code that is not optimised.
_SMALL_BYTES = 2**27


class _Compiled:
    """Members in a functional env. All that it gives is on the host, with a leading member axis."""

    def __init__(
        self, loop: Any, layout: Layout, carry: Any, builds: Builds, numbers: Any = None
    ) -> None:
        self._numbers = numbers
        self._timetable: Timetable | None = None
        self._loop, self.layout, self._carry, self._builds = loop, layout, carry, builds
        self._count()

    def advance(
        self, length: int, until: int | None, clear: bool, timetable: Timetable | None
    ) -> None:
        self._timetable = timetable
        self._carry = self._builds(self.turn, *self._arguments(length, until, clear))
        self._count()

    def compile(self, turn: int) -> None:
        """Starts to compile what takes that turn, under a budget of steps, after `advance`."""
        self._builds.start(turn, *self._arguments())

    def _arguments(self, *extent: Any) -> tuple[Any, ...]:
        loop = self._loop._varied(self._timetable)
        return _online_arguments(loop, self.layout, self._carry, self._numbers, *extent)

    def look(self, function: Callable[[Carry], PyTree]) -> PyTree:
        return self.layout.fetch(function(self._carry))

    def state_on_device(self) -> Any:
        return jax.device_put(self._carry.state, may_alias=False)

    def carry(self) -> Carry:
        names = vars(self._carry).keys() & {"buffer", "episodes", "prior"}
        large = {name: self.layout.fetch_own(getattr(self._carry, name)) for name in sorted(names)}
        carry: Carry = self.layout.fetch(self._carry.replace(**dict.fromkeys(names)))
        return carry.replace(**large)

    def _count(self) -> None:
        self.turn = _first(self._carry.clock)
        self.finished = _first(self._carry.finished) if hasattr(self._carry, "finished") else 0


class _FromData(_Compiled):
    """Members that learn from data. Only one streams at a time, as each has batches of its own."""

    def advance(
        self, length: int, until: int | None, clear: bool, timetable: Timetable | None
    ) -> None:
        key, mesh = self._carry.key[0] if self._loop.stream else None, self.layout.mesh
        self._timetable = timetable
        for feed, count in offline.feeds(self._loop, key, self.turn, np.int32(length)):
            arguments = feed.replace(timetable=timetable), self._carry, count, np.bool_(clear), mesh
            self._carry, clear = self._builds(self.turn, *arguments), False
        self._count()

    def compile(self, turn: int) -> None:
        feed = self._loop._feed.replace(timetable=self._timetable)
        self._builds.start(turn, feed, self._carry, np.int32(0), np.False_, self.layout.mesh)


class _Hosted(HostRun):
    """Members in host envs. All that it gives is on the host, with a leading member axis."""

    def __init__(
        self, loop: Any, envs: Sequence[HostEnvs], layout: Layout, carry: Any, switch: int
    ) -> None:
        super().__init__(loop, envs, carry, lambda x: layout.share(jax.device_put(x)), switch)
        self.layout = layout

    def advance(
        self, length: int, until: int | None, clear: bool, timetable: Timetable | None
    ) -> None:
        timetable = self.layout.share(jax.device_put(timetable))  # Each step reads it.
        with self._on_mesh():
            super().advance(length, until, clear, timetable)

    def compile(self, turn: int) -> None:
        with self._on_mesh():
            super().compile(turn)

    def _on_mesh(self) -> Any:
        mesh = self.layout.mesh
        return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


Runner = _Compiled | _Hosted


class Runners(Sequence[Runner]):
    """All members of a run. It is empty until `open`.

    Making it traces the start, so that bad settings fail before anything is compiled or written.

    Attributes:
        template: The shapes of all members' carries, along a leading axis.
        switch: The turn at which the members leave cheap code. No call of `advance` may pass it.
    """

    _PROGRAM: Program
    _specs: PyTree = None

    def __init__(
        self, starts: Start, template: Carry, layouts: list[Layout], devices: Devices
    ) -> None:
        self._starts, self.template, self._layouts = starts, template, layouts
        self._runners: list[Runner] = []
        check_fits(template, self._layouts, devices.is_saved, self._specs)
        self.switch = self._cheap_turns() if devices.start_cheaply else 0
        self._builds: dict[Layout, Builds] = collections.defaultdict(
            lambda: Builds(self._PROGRAM, self.switch)
        )

    def open(self, saved: Carry | None) -> None:
        """Starts afresh, or from all members' carries."""
        for part, layout in self._groups():
            own = take(saved, part) if self._layouts[1:] else saved  # Slicing reads any shards.
            self._runners.append(self._runner(part, layout, own))

    def _groups(self) -> list[tuple[slice, Layout]]:
        """The members of each runner, and their layout."""
        ends = np.cumsum([layout.count for layout in self._layouts]).tolist()
        return [(slice(end - x.count, end), x) for end, x in zip(ends, self._layouts, strict=True)]

    def compile(self, by_episodes: bool, timetable: Timetable | None) -> None:
        """Starts to compile the training, if its arguments' shapes are known before `open`."""

    @abc.abstractmethod
    def _cheap_turns(self) -> int:
        """How many turns are worth taking on cheap code."""

    def _starter(self, program: Program, given: PyTree = None) -> Any:
        """It runs once, so for a small carry, optimising it would take longer than it saves."""
        is_small = not jax.tree.leaves(given) and byte_count(self.template) <= _SMALL_BYTES
        return program.unoptimized if is_small else program.optimized

    @abc.abstractmethod
    def _runner(self, part: slice, layout: Layout, saved: Carry | None) -> Runner:
        """Some of the members."""

    @property
    def turns(self) -> list[int]:
        """Each member's clock."""
        return [runner.turn for runner in self for _ in range(runner.layout.count)]

    def each(self, function: Callable[[int, Runner], None]) -> None:
        """Calls `function(first member, runner)` for each: at once, on different devices."""
        firsts = [part.start for part, _ in self._groups()]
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
            return self[0].state_on_device()
        states = joined([runner.look(lambda carry: carry.state) for runner in self])
        return Layout(len(self.turns), None).place(states)

    def figures(self) -> dict[str, Any]:
        """The loop's counts and tallies, on the host."""
        readings: Readings = joined([runner.look(Readings.of) for runner in self])
        return readings.figures()

    def carry(self) -> Carry:
        """All carries, on the host, to be saved before any further training."""
        return joined([runner.carry() for runner in self])

    def __getitem__(self, index: Any) -> Any:
        return self._runners[index]

    def __len__(self) -> int:
        return len(self._runners)


class OnlineRunners(Runners):
    """Members in a functional env, or each in its own host envs."""

    _PROGRAM = compiled.advance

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
        template = compiled.start.optimized.eval_shape(None, *self._start, starts)
        self._devices, count = devices, len(starts.seed)
        together = devices.by_device(count) if envs else [devices.together(count)]
        layouts = devices.apart(count) if apart else together
        self._specs = None if envs else compiled.specs(template, layouts[0].parts)
        super().__init__(starts, template, layouts, devices)

    def compile(self, by_episodes: bool, timetable: Timetable | None) -> None:
        if self._envs:
            return
        loop = self._loop._varied(timetable)
        for part, layout in self._groups():
            numbers = layout.place(take(self._starts.numbers, part))
            carry, until = layout.shapes(self.template, self._specs), 0 if by_episodes else None
            self._builds[layout].start(
                0, *_online_arguments(loop, layout, carry, numbers, 0, until)
            )

    def _cheap_turns(self) -> int:
        return quick_start.turns_online(self._loop, self.template)

    def open(self, saved: Carry | None) -> None:
        if saved and self._envs and np.ptp(saved.clock):  # An error stopped some before others.
            self._layouts = self._devices.apart(len(saved.clock))
        super().open(saved)

    def _runner(self, part: slice, layout: Layout, saved: Carry | None) -> Runner:
        starts, start = take(self._starts, part), self._starter(compiled.start, self._start[2])
        if self._envs:
            carry = saved or start(None, *self._start, starts)
            return _Hosted(self._loop, self._envs[part], layout, carry, self.switch)
        if saved:
            carry = layout.place(saved, self._specs)
        else:
            carry = start(layout.mesh, *self._start, layout.place(starts))
        numbers = layout.place(starts.numbers)
        return _Compiled(self._loop, layout, carry, self._builds[layout], numbers)


class OfflineRunners(Runners):
    """Members that learn from data."""

    _PROGRAM = compiled.learn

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
        template = compiled.start_offline.optimized.eval_shape(*self._start, starts)
        count = len(starts.seed)
        layouts = devices.apart(count) if loop.stream else [devices.together(count)]
        super().__init__(starts, template, layouts, devices)

    def _cheap_turns(self) -> int:
        if self._loop.stream:  # Such data is large, and so is its run.
            return 0
        return quick_start.turns_offline(self._loop._feed, self.template)

    def _runner(self, part: slice, layout: Layout, saved: Carry | None) -> Runner:
        start = self._starter(compiled.start_offline)
        carry = saved or start(*self._start, take(self._starts, part))
        if not saved and not self._starts.learned:  # A trained state keeps its own statistics.
            # Not under `jit`, where all that `prepare` gives to JAX would become a constant.
            prepare = jax.vmap(functools.partial(offline.prepared, self._loop))
            carry = carry.replace(state=prepare(carry.state))
        loop = copy.copy(self._loop)
        if not loop.stream:
            loop._feed = layout.share(loop._feed)
        return _FromData(loop, layout, layout.place(carry), self._builds[layout])


def _online_arguments(
    loop: Any,
    layout: Layout,
    carry: Any,
    numbers: Any,
    length: int = 0,
    until: Any = None,
    clear: bool = False,
) -> tuple[Any, ...]:
    """Those of `compiled.advance`."""
    limit = None if until is None else np.int32(until)
    return loop, carry, np.int32(length), limit, np.bool_(clear), layout.mesh, numbers


def _check_one_host(devices: Devices, what: str) -> None:
    if devices.span_hosts:
        raise ValueError(
            f"a run with {what} cannot span hosts; give each host its own seed and out, and "
            "devices=jax.local_devices()"
        )


def _first(counts: jax.Array) -> int:
    """A count that a runner's members share. It waits for them all."""
    return int(np.asarray(counts.block_until_ready().addressable_data(0))[0])
