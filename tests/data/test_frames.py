"""The buffer that keeps each frame once, against the plain ones."""

import jax
import numpy as np
import pytest

from jaxrl import Box, Discrete, Spec, Transition
from jaxrl._helpers.trees import byte_count
from jaxrl.algorithms import dqn, tuned
from jaxrl.data import FrameBuffer, NStepBuffer, PrioritizedBuffer, ReplayBuffer
from tests.helpers import assert_identical

ENVS, STACK = 2, 3


def turns(count, ending, axis=1):
    """Episodes start on repeated frames, on zeros or on any; now and then a stack skips ahead."""
    rng = np.random.default_rng(0)

    def fresh():
        stack = rng.integers(1, 256, (ENVS, STACK, 2, 5), np.uint8)
        stack[:, :-1] = [stack[:, -1:], 0, stack[:, :-1]][rng.integers(3)]
        return stack

    now = fresh()
    for turn in range(count):
        after = np.concatenate([now[:, 1:], fresh()[:, -1:]], axis=1)
        after = fresh() if rng.random() < ending / 4 else after
        terminated, truncated = rng.random((2, ENVS)) < ending / 2
        yield Transition(
            observation=np.moveaxis(now, 1, axis),
            action=np.int32(turn * ENVS + np.arange(ENVS)),
            reward=np.float32(rng.normal(size=ENVS)),
            next_observation=np.moveaxis(after, 1, axis),
            terminated=terminated,
            truncated=truncated,
        )
        now = np.where((terminated | truncated)[:, None, None, None], fresh(), after)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plain", "ending", "axis"),
    [
        (PrioritizedBuffer(NStepBuffer(60, 32, 3, 0.9)), 0.3, 1),
        (ReplayBuffer(61, 32), 0.01, -1),
        (NStepBuffer(60, 32, 3, 0.9), 2, 1),
    ],
)
def test_every_draw_is_what_the_plain_buffer_holds(plain, ending, axis):
    def step(buffer, state, rows, turn):
        state = buffer.add(state, rows)
        state = jax.lax.cond(turn % 17 == 5, buffer.interrupt, lambda same: same, state)
        return buffer.prioritize(state, np.arange(2) + turn % 20, 1 + abs(rows.reward))

    @jax.jit
    def both(states, rows, turn):
        own, theirs = (
            step(*pair, rows, turn) for pair in zip((frames, plain), states, strict=True)
        )
        slots = frames.draw(own, jax.random.key(turn))
        return (own, theirs), frames.gather(own, slots), plain.gather(theirs, slots)

    frames, ages = FrameBuffer(plain, STACK), set()
    states = tuple(buffer.init(next(turns(1, 0, axis))) for buffer in (frames, plain))
    for turn, rows in enumerate(turns(120, ending, axis)):
        states, found, expected = both(states, rows, turn)
        assert_identical(found, expected)
        ages |= set((turn - np.asarray(found.action) // ENVS).tolist())
    # With long episodes no row is lost early, and with the shortest most are.
    assert max(ages) == 30 if ending < 0.1 else 5 < max(ages) < 29


def test_a_million_steps_of_atari_fit_seven_and_a_half_gigabytes():
    config = tuned(dqn, "ALE/Pong-v5").config.replace(n_step=3, replay="prioritized")
    spec, seen = Spec(Box(0, 255, (4, 84, 84), np.uint8), Discrete(6)), np.zeros((8, 4, 84, 84))
    flags, numbers = np.zeros(8, bool), np.zeros(8, np.float32)
    rows = Transition(
        observation=np.uint8(seen),
        action=np.int32(numbers),
        reward=numbers,
        next_observation=np.uint8(seen),
        terminated=flags,
        truncated=flags,
        log_prob=numbers,
    )
    assert config.buffer_size == 1_000_000
    assert 7.056e9 < byte_count(jax.eval_shape(dqn.buffer(config, spec).init, rows)) < 7.5e9


def test_what_is_no_stack_is_refused():
    with pytest.raises(ValueError, match="with 4 frames along its first or last axis"):
        FrameBuffer(ReplayBuffer(9, 2), 4).init(next(turns(1, 0)))
