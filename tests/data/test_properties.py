"""Buffers, episodes and tables on inputs that Hypothesis makes up, against plain lists."""

import csv
import functools
import io
import itertools
import json
import warnings

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxrl import Transition
from jaxrl.data import DataWarning, Episodes, NStepBuffer, ReplayBuffer
from jaxrl.spaces import label_of, labels_of

# The same cases every time. Each overwrites the file of the last, so they can share a fixture.
seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
jitted = functools.cache(jax.jit)
ENDINGS = st.sampled_from([(False, False)] * 4 + [(True, False), (False, True), (True, True)])
REPLAY, WINDOWS = ReplayBuffer(5, 4), NStepBuffer(8, 1, n_step=3, discount=0.5)


@pytest.mark.slow
@seeded
@given(st.lists(st.lists(st.floats(width=32), min_size=3, max_size=3), min_size=1, max_size=6))
def test_replay_keeps_the_last_rows_bit_for_bit(steps):
    steps = np.float32(steps)
    state = REPLAY.init({"x": steps[0]})
    for rows in steps:
        state = jitted(REPLAY.add)(state, {"x": rows})
    kept = steps.ravel()[-5:]
    slots = np.arange(steps.size - len(kept), steps.size) % 5
    assert np.asarray(jitted(REPLAY.gather)(state, slots)["x"]).tobytes() == kept.tobytes()
    assert REPLAY.ready(state) == (steps.size >= 4)


@seeded
@given(st.lists(st.tuples(ENDINGS, ENDINGS), min_size=1, max_size=10))
def test_no_window_leaves_its_env_or_its_episode(steps):
    flags, state = np.reshape(steps, (-1, 2)), None
    for ids in np.arange(len(flags), dtype=np.int32).reshape(-1, 2):
        rows = Transition(
            observation=ids,
            next_observation=-ids,
            reward=np.float32(ids),
            terminated=flags[ids, 0],
            truncated=flags[ids, 1],
        )
        state = jitted(WINDOWS.add)(WINDOWS.init(rows) if state is None else state, rows)
    got = jax.device_get(jitted(WINDOWS.gather)(state, np.arange(8)))
    for first in range(len(flags))[-8:]:
        window = []
        for row in range(first, len(flags), 2)[:3]:
            window.append(row)
            if flags[row].any():
                break
        slot = first % 8
        assert got.reward[slot] == sum(row * 0.5**k for k, row in enumerate(window))
        assert (got.discount[slot], got.next_observation[slot]) == (0.5 ** len(window), -row)
        assert got.terminated[slot] == flags[row, 0]


@seeded
@given(st.lists(ENDINGS, min_size=1, max_size=20), st.data())
def test_episodes_keep_their_own_steps_however_they_are_picked_and_joined(flags, draws):
    episodes = [[]]
    for row, ending in enumerate(flags):
        episodes[-1].append(row)
        episodes += [[]] * (any(ending) and row < len(flags) - 1)
    ids, (terminated, truncated) = np.arange(len(flags), dtype=np.float32), np.transpose(flags)
    # Where an episode ends, the next observation is not the following row's.
    following = np.where(terminated | truncated, -ids - 1, ids + 1)
    data = Episodes.from_arrays(
        observation=ids,
        next_observation=following,
        reward=ids,
        terminated=terminated,
        truncated=truncated,
    )
    picks = st.lists(st.integers(0, len(episodes) - 1), min_size=1, max_size=4)
    groups = draws.draw(st.lists(picks, min_size=1, max_size=3))
    joined = Episodes.concatenate(data[group] for group in groups)

    chosen = [episodes[i] for group in groups for i in group]
    rows = list(itertools.chain(*chosen))
    assert joined.returns.tolist() == list(map(sum, chosen))
    assert joined.transitions.next_observation.tolist() == following[rows].tolist()
    assert joined.terminated.tolist() == terminated[rows].tolist()
    assert np.flatnonzero(joined.terminated | joined.truncated).tolist() == [
        end - 1 for end in itertools.accumulate(map(len, chosen))
    ]
    assert joined.returns_to_go().tolist() == [sum(e[i:]) for e in chosen for i in range(len(e))]


NUMBERS = st.floats(-1e6, 1e6, width=32, allow_subnormal=False)
# A label starts with a letter, and so is neither a number nor a list.
LABELS = st.text(
    st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from(',;|"\n '), max_size=6
)
STEPS = st.tuples(st.none() | NUMBERS, LABELS.map("q{}z".format), NUMBERS)


@seeded
@given(
    episodes=st.lists(st.lists(STEPS, min_size=1, max_size=4), min_size=1, max_size=4),
    layout=st.sampled_from([",", ";", "\t", "|", "json"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    closes=st.booleans(),
    draws=st.data(),
)
def test_any_log_comes_back_from_a_table(read, episodes, layout, encoding, quoting, closes, draws):
    names = ["episode", "step", "x", "action", "reward"]
    rows = [[2**64 + i, t, *step] for i, e in enumerate(episodes) for t, step in enumerate(e)]
    rows += [[2**64 + i, len(e), 0.25, None, None] for i, e in enumerate(episodes) if closes]
    rows, text = draws.draw(st.permutations(rows)), io.StringIO()
    if layout == "json":
        records = (dict(zip(names, row, strict=True)) for row in rows)
        text.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    else:
        csv.writer(text, delimiter=layout, quoting=quoting).writerows([names, *rows])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*differ only in case", DataWarning)
        try:
            data = read(text.getvalue().encode(encoding), endings=9)
        except ValueError as error:
            if layout != ";" or "may have a thousands separator" not in str(error):
                raise
            return

    x, action, reward = zip(*itertools.chain(*episodes), strict=True)
    assert data.lengths.tolist() == list(map(len, episodes))
    if set(x) != {None}:
        np.testing.assert_array_equal(data.observation[:, 0], np.array(x, np.float32))
    assert [labels_of(data.spec.action)[i] for i in data.action] == list(map(label_of, action))
    assert data.reward.tolist() == pytest.approx(reward)
    assert data.has_next.all() == closes
