"""Learning from data in one compiled loop."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl._helpers import control, sharding
from jaxrl._helpers.checks import check_choice, check_key
from jaxrl.data import Episodes, OnDisk
from jaxrl.data.episodes import check_episodes
from jaxrl.loops import learner, staleness, streaming
from jaxrl.loops.shards import Shards
from jaxrl.loops.tally import Tally
from jaxrl.loops.timetable import Timetable, state_at
from jaxrl.settings import as_arrays
from jaxrl.types import Metrics, Sampler

Data = Episodes | OnDisk | Mapping[str, Episodes]

# The updates in one scan.
_BLOCK = 16


class Carry(struct.PyTreeNode):
    """All that an offline loop needs to go on. Fields other than these two are internal.

    Attributes:
        state: The algorithm's state.
        clock: The updates that the loop has made.
    """

    state: Any
    clock: jax.Array
    key: jax.Array
    update_tally: Tally


class Feed(struct.PyTreeNode):
    """What the compiled functions take: an algorithm's `update`, and where its batches are."""

    update: Callable[..., tuple[Any, Metrics]] = struct.field(pytree_node=False)
    sampler: Sampler
    timetable: Timetable | None = None


@jax.tree_util.register_pytree_node_class
class Offline:
    """Trains an algorithm on data. Its methods are pure: jit or vmap them, unless it streams.

    Each batch depends only on the key given to `init` and on the update's number, so a run gives
    the same bits however it is split into calls, and the same batches whether it streams or not.
    A carry has the algorithm's `state`, and a `clock` of the updates made.

    The loop is a pytree whose leaves are the data. Under `jit`, pass it as an argument, as in
    `jax.jit(Offline.run)(loop, carry, steps)`, or the data becomes a constant of the program.

    Args:
        algorithm: A module or object that follows `jaxrl.types.OfflineAlgorithm`.
        data: Episodes, a dict of them, or data that is `OnDisk`, which always streams.
        config: The settings that the state is made with. They decide what a batch is.
        stream: Whether the data stays on the host, which then sends a few batches at a time. By
            default it does if it would take more than half of the device's memory.

    Attributes:
        stream: Whether it streams.
    """

    def __init__(
        self, algorithm: Any, data: Data, config: Any, *, stream: bool | None = None
    ) -> None:
        learner.check_functions(algorithm, "offline")
        check_data(data)
        check_choice("stream", stream, (None, True, False))
        self._shards = None
        if isinstance(data, OnDisk):
            if stream is False:
                raise ValueError("stream cannot be False for data that is OnDisk")
            of_shard = functools.partial(algorithm.sampler, config)
            self._shards = Shards(data, of_shard, getattr(config, "batch_size", 1))
            data, stream = data.sample()._with_masks(), True
        sampler = algorithm.sampler(config, data)
        self.stream = not streaming.fits_device(sampler) if stream is None else bool(stream)
        self._feed = Feed(algorithm.update, sampler if self.stream else jax.device_put(sampler))
        stretch_at = self._shards.stretch_at if self._shards else streaming.whole(sampler)
        self._stream = self.stream and streaming.Stream(streaming.Outline.of(sampler), stretch_at)
        self._prepare = _Preparation(algorithm, data)
        self._structure: Any = jax.tree.structure(config)

    def init(self, key: jax.Array, state: Any, *, prepare: bool = True) -> Carry:
        """The first carry, around a state from the algorithm's `init`.

        Args:
            key: The source of all batches.
            state: The algorithm's state.
            prepare: Whether the algorithm's `prepare` takes the data's statistics. Turn it off
                for a trained state, which should keep those that it learned with.
        """
        check_key(key)
        learner.check_state(state)
        if self._structure != jax.tree.structure(state.config):
            raise ValueError("state was made with other sizes or switches than the loop's config")
        notice_edits(self, state.config, staleness.given(state))
        return start(outline(self), key, prepared(self, state) if prepare else state)

    def run(self, carry: Carry, steps: int | jax.Array) -> tuple[Carry, Metrics]:
        """Makes `steps` further updates. A new `steps` does not recompile.

        Returns:
            The new carry, and the mean over this call of each of the algorithm's metrics.
        """
        _check_carry(carry)
        steps = learner.checked_steps(steps, carry.clock, 1)
        if self.stream and any(isinstance(x, jax.core.Tracer) for x in (steps, carry.clock)):
            raise TypeError("a loop that streams runs on the host, so it cannot be traced")
        for i, (feed, length) in enumerate(feeds(self, carry.key, carry.clock, steps)):
            carry, metrics = _run(feed, carry, length, jax.device_put(np.bool_(i == 0)))
        return carry, metrics

    def scan(self, carry: Carry, steps: int) -> tuple[Carry, Metrics]:
        """Makes the updates that `run` would, in a way that `jax.grad` can pass through.

        `steps` is a Python int, and a new one recompiles.

        Returns:
            The new carry, and each update's metrics, stacked along a leading axis.
        """
        _check_carry(carry)
        if self.stream:
            raise ValueError("scan needs the data on the device; make the loop with stream=False")
        return _scan(self._feed, carry, learner.checked_length(steps, carry.clock, 1))

    def tree_flatten(self) -> tuple[tuple[Feed], tuple[Any, ...]]:
        return (self._feed,), (
            self.stream,
            self._prepare,
            self._structure,
            self._shards,
            self._stream,
        )

    @classmethod
    def tree_unflatten(cls, fixed: tuple[Any, ...], children: tuple[Feed]) -> Self:
        self = object.__new__(cls)
        (self._feed,) = children
        self.stream, self._prepare, self._structure, self._shards, self._stream = fixed
        return self


class _Preparation:
    """An algorithm, with the data for its `prepare`. It compares by identity, as JAX needs."""

    def __init__(self, algorithm: Any, data: Data) -> None:
        self.algorithm, self.data = algorithm, data


def notice_edits(loop: Offline, config: Any, start: jax.tree_util.Partial) -> None:
    """Drops the compiled programs if what this loop would trace has changed since it last ran."""
    data, batch = loop._prepare.data, outline(loop)[1].batch
    spec = (next(iter(data.values())) if isinstance(data, Mapping) else data).spec
    staleness.notice_offline(loop._prepare.algorithm, config, start, spec, batch)


def epoch_of(sampler: Sampler) -> int | None:
    """The updates that it takes to go through a sampler's data once, if it tells."""
    size, batch_size = (getattr(sampler, name, None) for name in ("size", "batch_size"))
    return -(-size // batch_size) if size and batch_size else None


def check_data(data: Any) -> None:
    """Checks an argument named `data`."""
    if isinstance(data, OnDisk):
        return
    if not isinstance(data, Mapping):
        check_episodes("data", data)
        return
    if not data:
        raise ValueError("data is an empty dict")
    for name, part in data.items():
        if not isinstance(name, str):
            raise TypeError(f"data must have strings for keys, got {name!r}")
        check_episodes(f"data[{name!r}]", part)


def _check_carry(carry: Any) -> None:
    if not isinstance(carry, Carry):
        raise TypeError(f"carry must come from this loop's init, got {type(carry).__name__}")
    if jnp.ndim(carry.clock):
        raise ValueError("carry has a seed axis; use jax.vmap")


def prepared(loop: Offline, state: Any) -> Any:
    """The state after the algorithm's `prepare`, which runs on the host's arrays."""
    function, state = getattr(loop._prepare.algorithm, "prepare", None), as_arrays(state)
    if function is None:
        return state
    after = as_arrays(function(state, loop._prepare.data))
    if jax.tree.map(jax.typeof, after) != jax.tree.map(jax.typeof, state):
        raise ValueError("prepare must keep the state's structure, shapes and dtypes")
    return after


def outline(loop: Offline) -> tuple[Callable[..., Any], streaming.Outline]:
    """All that `start` needs of a loop, with none of its data."""
    return loop._feed.update, streaming.Outline.of(loop._feed.sampler)


def start(outline: tuple[Callable[..., Any], streaming.Outline], key: Any, state: Any) -> Carry:
    """The first carry."""
    update, sampler = outline
    metrics = learner.traced_once.eval_shape(update, state, sampler.batch())[1]
    tally = Tally.empty(learner.scalar_names(metrics))
    return Carry(as_arrays(state), jnp.int32(0), key, tally)


def feeds(loop: Offline, key: Any, clock: Any, length: Any) -> Iterator[tuple[Feed, Any]]:
    """Yields one feed or more, each with the number of updates to make from it."""
    if not loop._stream:
        yield loop._feed, length
        return
    for block, count in loop._stream.blocks(key, int(clock), int(length)):
        yield loop._feed.replace(sampler=block), np.int32(count)


def advance(feed: Feed, carry: Carry, length: jax.Array, clear: jax.Array) -> Carry:
    """Makes `length` updates, and adds their metrics to the tally, after emptying it if asked."""
    carry = carry.replace(update_tally=carry.update_tally.cleared(clear))
    return control.repeat(lambda carry: learn(feed, carry)[0], length, carry, _BLOCK)


def learn(feed: Feed, carry: Carry) -> tuple[Carry, Metrics]:
    """Makes one update, and returns the metrics that it has tallied."""
    batch = sharding.split(feed.sampler.gather(feed.sampler.draw(carry.key, carry.clock)))
    state = state_at(feed.timetable, carry.state, carry.clock)
    state, metrics = learner.traced_once(feed.update, state, batch)
    state = state_at(feed.timetable, state, carry.clock + 1)
    tally = carry.update_tally.add(metrics)
    after = carry.replace(state=state, clock=carry.clock + 1, update_tally=tally)
    return after, {name: metrics[name] for name in tally.names}


@jax.jit
def _run(feed: Feed, carry: Carry, length: jax.Array, clear: jax.Array) -> tuple[Carry, Metrics]:
    carry = advance(feed, carry, length, clear)
    return carry, {name: tally["mean"] for name, tally in carry.update_tally.summary().items()}


@functools.partial(jax.jit, static_argnames="length")
def _scan(feed: Feed, carry: Carry, length: int) -> tuple[Carry, Metrics]:
    carry = carry.replace(update_tally=carry.update_tally.cleared(True))
    return jax.lax.scan(lambda carry, _: learn(feed, carry), carry, length=length)
