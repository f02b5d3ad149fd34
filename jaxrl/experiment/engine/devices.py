"""Which devices train which members, and moving their arrays there and back."""

import contextlib
import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxrl._helpers.checks import is_key
from jaxrl._helpers.sharding import BATCH
from jaxrl._helpers.trees import byte_count, map_members, through_words
from jaxrl.data.files import memory
from jaxrl.data.summaries import size
from jaxrl.envs.host.faults import raised_by_env
from jaxrl.experiment.storage.pieces import Pieces
from jaxrl.types import PyTree

MEMBERS = "members"
# Unless asked for, a run is split only if that leaves each device so many rows of a batch, or envs.
_ROWS_PER_DEVICE = 512
# The parts of a carry, other than its envs, and what makes each smaller.
_PARTS = {
    "state": ("networks and optimisers", "use smaller ones, as with config.hidden"),
    "buffer": (
        "buffer",
        "for replay lower config.buffer_size, and for a rollout its steps or num_envs",
    ),
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """Some members on a mesh of (members, batch) devices, or with no mesh on the default device.

    Every row of the mesh has as many members as the others, so the last may be there repeatedly.
    """

    count: int
    mesh: Mesh | None

    @property
    def padded(self) -> int:
        rows = 1 if self.mesh is None else self.mesh.shape[MEMBERS]
        return -(-self.count // rows) * rows

    @property
    def parts(self) -> int:
        """How many devices share each member."""
        return 1 if self.mesh is None else self.mesh.shape[BATCH]

    def place(self, tree: PyTree, specs: PyTree = None) -> PyTree:
        """Copies the members' arrays to their devices. `specs` spreads each member's over those."""
        if self.mesh is None:
            # A CPU device may use a NumPy array's own memory, so that has to be a copy.
            return jax.device_put(jax.tree.map(through_words(np.array), tree))
        members = np.minimum(np.arange(self.padded), self.count - 1)

        def place(sharding: NamedSharding, leaf: Any) -> jax.Array:
            leaf = leaf if isinstance(leaf, Pieces) else np.asarray(leaf)

            def shard(index: Any) -> Any:
                own = members[index[0]]
                return leaf[slice(own[0], own[-1] + 1), *index[1:]][own - own[0]]

            return jax.make_array_from_callback((self.padded, *leaf.shape[1:]), sharding, shard)

        return jax.tree.map(
            lambda leaf, sharding: through_words(functools.partial(place, sharding))(leaf),
            tree,
            _shardings(self.mesh, tree, specs),
        )

    def shapes(self, template: PyTree, specs: PyTree = None) -> PyTree:
        """Those of what `place` returns, given those of any number of members."""

        def shape(x: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.padded, *x.shape[1:]), x.dtype, sharding=sharding)

        shardings = [_shardings(self.mesh, template, specs)] if self.mesh else []
        return jax.tree.map(shape, template, *shardings)

    def share(self, tree: PyTree) -> PyTree:
        """Gives every device all of some arrays."""
        if self.mesh is None:
            return tree
        sharding = NamedSharding(self.mesh, jax.P())

        def share(leaf: Any) -> jax.Array:
            leaf = np.asarray(leaf, jnp.result_type(leaf))
            return jax.make_array_from_callback(leaf.shape, sharding, lambda _: leaf)

        return jax.tree.map(through_words(share), tree)

    def fetch(self, tree: PyTree) -> PyTree:
        """The members' arrays on the host, keys apart. With several hosts, all must call it."""

        def fetch(leaf: jax.Array) -> Any:
            if leaf.is_fully_addressable:
                return np.asarray(leaf)[: self.count]
            return multihost_utils.process_allgather(leaf, tiled=True)[: self.count]

        return jax.tree.map(through_words(fetch), tree)

    def fetch_own(self, tree: PyTree) -> PyTree:
        """Likewise; but of an array that spans hosts, only this one's `Pieces`."""

        def fetch(leaf: jax.Array) -> Any:
            is_whole = leaf.is_fully_addressable or is_key(leaf)
            return self.fetch(leaf) if is_whole else Pieces.of(leaf, self.count)

        return jax.tree.map(fetch, tree)


def each(
    mesh: Mesh | None,
    function: Callable[..., PyTree],
    *trees: PyTree,
    specs_of: Callable[[PyTree, int], PyTree] = lambda *_: None,
) -> PyTree:
    """Maps a function over members. Each row of the mesh maps over its own, and waits for none.

    `specs_of(results, devices in a row)` says how each member's result is spread over those.
    """
    locally = functools.partial(map_members, function)
    if mesh is None:
        return locally(*trees)
    rows = jax.P(MEMBERS)
    results = jax.shard_map(
        locally, mesh=mesh, in_specs=rows, out_specs=rows, axis_names={MEMBERS}, check_vma=False
    )(*trees)
    specs = specs_of(results, mesh.shape[BATCH])
    return jax.lax.with_sharding_constraint(results, _shardings(mesh, results, specs))


def _shardings(mesh: Mesh, tree: PyTree, specs: PyTree) -> PyTree:
    specs = jax.tree.map(lambda _: jax.P(), tree) if specs is None else specs
    return jax.tree.map(lambda spec: NamedSharding(mesh, jax.P(MEMBERS, *spec)), specs)


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices that a run may use, and over how many it may split a member.

    With `is_saved`, the host needs room for checkpoints too. With `quick_start`, a small run on
    CPUs begins on cheap code.
    """

    all: Sequence[Any]
    most_parts: int = 1
    is_saved: bool = False
    quick_start: bool = False

    @classmethod
    def of(cls, devices: Any, split_batch: bool | None, rows: int) -> "Devices":
        """Checks `train`'s arguments of these names. `rows` are a batch's, or the envs if more."""
        devices = jax.devices() if devices is None else devices
        is_list = isinstance(devices, Sequence) and all(isinstance(d, jax.Device) for d in devices)
        if not is_list or not devices or len(set(devices)) < len(devices):
            raise TypeError(f"devices must list some of jax.devices(), each once, got {devices!r}")
        hosts = {device.process_index for device in devices}
        if hosts != {jax.process_index()} and len(hosts) < jax.process_count():
            raise ValueError("devices must be this host's alone, or include some of every host's")
        parts = rows // _ROWS_PER_DEVICE if split_batch is None else 1
        return cls(devices, len(devices) if split_batch else max(parts, 1))

    @property
    def start_cheaply(self) -> bool:
        return self.quick_start and self.all[0].platform == "cpu"

    @property
    def span_hosts(self) -> bool:
        return any(device.process_index != jax.process_index() for device in self.all)

    def together(self, count: int) -> Layout:
        """The layout of members that take their turns together."""
        return Layout(count, _mesh(self._grid(count)))

    def apart(self, count: int) -> list[Layout]:
        """A layout for each member."""
        grid = self._grid(count)
        return [Layout(1, _mesh(grid[None, i % len(grid)])) for i in range(count)]

    def by_device(self, count: int) -> list[Layout]:
        """A layout for each device, or each set that splits a batch, with its share of members."""
        grid = self._grid(count)
        shares = np.array_split(np.arange(count), len(grid))
        return [Layout(len(share), _mesh(grid[None, i])) for i, share in enumerate(shares)]

    def _grid(self, count: int) -> Any:
        """Members come first, as they need no communication. A batch splits over what is left."""
        total = len(self.all)
        rows = -(-count // -(-count // total))
        most = min(total // rows, self.most_parts)
        parts = max(n for n in range(1, most + 1) if total % n == 0)
        if self.span_hosts:  # A host with no device in the mesh could not take part.
            rows = total // parts
        return np.array(self.all[: rows * parts]).reshape(rows, parts)


def usable_cores() -> int:
    """Those that this process may use, as a scheduler may allow it only some."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_fits(
    template: Any, layouts: Sequence[Layout], is_saved: bool, specs: PyTree = None
) -> None:
    """Refuses carries that the devices cannot hold, given the shapes of all members'."""
    count = sum(layout.count for layout in layouts)

    def on_one_device(tree: PyTree) -> int:
        return sum(
            math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize
            for x in jax.tree.leaves(tree)
        )

    # The host holds a copy of its devices' members to save them, and CPU devices share its memory.
    default = jax.local_devices()[0]
    held: dict[Any, int] = {None: 0}
    for layout in layouts:
        mesh, each_holds = layout.mesh, on_one_device(layout.shapes(template, specs))
        share = 1 if mesh is None else len(mesh.local_devices) / mesh.size
        held[None] += is_saved * int(byte_count(template) * share * layout.count / count)
        for device in [default] if mesh is None else mesh.local_devices:
            pool = device if "bytes_limit" in (device.memory_stats() or {}) else None
            if pool or device.platform == "cpu":  # Any other does not tell how much it has.
                held[pool] = held.get(pool, 0) + each_holds
    host = "the host, with a checkpoint's copy" if is_saved else "the host"
    for pool, needed in held.items():
        stats = pool and pool.memory_stats()
        free = stats["bytes_limit"] - stats.get("bytes_in_use", 0) if stats else memory.available()
        if needed > free:
            parts = {name: byte_count(part) // count for name, part in vars(template).items()}
            largest = max(parts, key=parts.__getitem__)
            what, remedy = _PARTS.get(largest, ("envs", "lower num_envs"))
            raise ValueError(
                f"this run needs {needed:,} bytes ({size(needed)}) on "
                f"{pool or host}, but {size(max(free, 0))} are "
                f"free. Most goes to each seed's {what}, at {size(parts[largest])}; {remedy}, or "
                "train fewer seeds at once"
                + ". With split_batch=True, spare devices take shares of those"
                * bool(pool)
            )


@contextlib.contextmanager
def naming_shortage() -> Iterator[None]:
    """A block in which running out of memory, for all that `check_fits` saw, gets a way out."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        is_shortage = re.search("RESOURCE_EXHAUSTED|Out of memory", str(error))
        if not (is_shortage or isinstance(error, MemoryError)) or raised_by_env(error):
            raise
        raise ValueError(
            f"this run does not fit in memory ({str(error).partition(chr(10))[0]}); lower "
            "buffer_size, num_envs or seeds"
        ) from error


def _mesh(grid: Any) -> Mesh | None:
    if grid.size == 1 and grid.item() == jax.local_devices()[0]:
        return None
    return Mesh(grid, (MEMBERS, BATCH), axis_types=(AxisType.Auto,) * 2)
