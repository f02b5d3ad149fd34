import types

import jax
import numpy as np
import pytest

from jaxrl.algorithms import bc
from jaxrl.loops import Offline, offline, streaming
from tests.datasets import random_episodes
from tests.helpers import TINY_BC, assert_close, assert_identical, vector_spec

KEY = jax.random.key(5)
DATA = random_episodes(vector_spec(3, 2), [5, 1, 9])


def state():
    return bc.init(jax.random.key(0), DATA.spec, TINY_BC)


def test_it_equals_a_plain_loop_however_it_is_split():
    loop, sampler = Offline(bc, DATA, TINY_BC), bc.sampler(TINY_BC, DATA)
    carry, metrics = loop.run(loop.init(KEY, state()), 7)

    expected, losses, update = bc.prepare(state(), DATA), [], jax.jit(bc.update)
    for step in range(7):
        expected, reported = update(expected, sampler.sample(KEY, step))
        losses.append(reported["loss"])
    assert_close((carry.state, metrics["loss"]), (expected, np.mean(losses)))
    split, metrics = loop.run(loop.run(loop.init(KEY, state()), 3)[0], 4)
    assert_identical((split.state, split.clock), (carry.state, np.int32(7)))
    assert_close(metrics["loss"], np.mean(losses[3:]))


def test_streaming_learns_the_same_and_sends_only_batches(monkeypatch):
    monkeypatch.setattr(streaming, "_BLOCK_BATCHES", 3)
    resident, streamed = (Offline(bc, DATA, TINY_BC, stream=s) for s in (False, True))
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(streamed))
    carry = streamed.run(streamed.run(streamed.init(KEY, state()), 0)[0], 2)[0]
    assert_close(
        streamed.run(carry, 8), resident.run(resident.run(resident.init(KEY, state()), 2)[0], 8)
    )
    for feed, _ in offline.feeds(streamed, KEY, 0, 8):
        assert {x.shape[:2] for x in jax.tree.leaves(feed.sampler.batches)} == {(3, 4)}
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(streamed.run)(carry, 1)


@pytest.mark.parametrize(("limit", "streams"), [(500, True), (5000, False)])
def test_data_streams_by_itself_when_it_is_too_large_for_the_device(limit, streams, monkeypatch):
    device = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": limit})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert Offline(bc, DATA, TINY_BC).stream == streams


def test_the_program_does_not_grow_with_the_data():
    sizes = []
    for episodes in (10, 10_000):
        loop = Offline(bc, random_episodes(DATA.spec, [100] * episodes), TINY_BC)
        sizes.append(len(jax.jit(Offline.run).lower(loop, loop.init(KEY, state()), 5).as_text()))
    assert sizes[1] < 1.02 * sizes[0]


def test_a_trained_state_can_keep_its_statistics():
    trained = bc.prepare(state(), DATA[:1])
    loop = Offline(bc, DATA, TINY_BC)
    assert_identical(loop.init(KEY, trained, prepare=False).state, trained)
    assert_identical(loop.init(KEY, trained).state, bc.prepare(state(), DATA))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda loop, carry: Offline(
                types.SimpleNamespace(update=min, policy=min), DATA, TINY_BC
            ),
            "no function 'sampler'",
        ),
        (lambda loop, carry: Offline(bc, "data.npz", TINY_BC), "jaxrl.data.load"),
        (lambda loop, carry: Offline(bc, {"expert": 3}, TINY_BC), r"data\['expert'\] must be"),
        (lambda loop, carry: Offline(bc, DATA, bc.Config()).init(KEY, state()), "other sizes"),
        (lambda loop, carry: loop.run(carry.state, 1), "carry must come from"),
        (lambda loop, carry: loop.run(carry, -1), "steps must be at least 0"),
        (lambda loop, carry: loop.run(carry.replace(clock=np.int32(2**31 - 2)), 2), "the limit is"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    loop = Offline(bc, DATA, TINY_BC)
    with pytest.raises((TypeError, ValueError), match=message):
        call(loop, loop.init(KEY, state()))
