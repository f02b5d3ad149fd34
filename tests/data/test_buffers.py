"""The n-step, prioritised and recent buffers, against plain lists."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import Transition
from jaxrl.data import NStepBuffer, PrioritizedBuffer, RecentBuffer, ReplayBuffer
from jaxrl.data.buffers import sum_tree

KEY = jax.random.key(0)


def rows_of(ids, reward=0.0, terminated=False, truncated=False, **others):
    """Row i goes from the observation i to −i."""
    ids = np.asarray(ids, np.int32)
    return Transition(
        observation=ids,
        next_observation=-ids,
        next_mask=ids % 2 == 0,
        reward=np.full(len(ids), reward, np.float32),
        terminated=np.full(len(ids), terminated),
        truncated=np.full(len(ids), truncated),
        **others,
    )


def filled(buffer, *steps):
    state = buffer.init(steps[0])
    for rows in steps:
        state = buffer.add(state, rows)
    return state


class TestNStep:
    @pytest.mark.parametrize("flag", ["terminated", "truncated"])
    def test_a_window_stops_at_an_episodes_end_and_is_discounted_by_its_own_length(self, flag):
        buffer = NStepBuffer(10, 1, n_step=3, discount=0.5)
        steps = [
            rows_of([i], reward, **{flag: i == 1}) for i, reward in enumerate([1, 1, 100, 100])
        ]
        window = buffer.gather(filled(buffer, *steps), jnp.array([0]))
        assert (window.reward, window.discount, window.next_observation) == (1.5, 0.25, -1)
        assert (window.terminated, window.truncated) == (flag == "terminated", flag == "truncated")

    @pytest.mark.parametrize(
        ("capacity", "envs", "n", "own_discounts"),
        [(7, 1, 3, False), (14, 3, 4, True), (6, 2, 3, False)],
    )
    def test_every_window_is_what_a_plain_list_gives(self, capacity, envs, n, own_discounts):
        buffer, rng = NStepBuffer(capacity, 1, n, 0.9), np.random.default_rng(capacity)
        add, gather, interrupt = map(jax.jit, (buffer.add, buffer.gather, buffer.interrupt))
        history, state = [], None
        for t in range(40):
            flags = rng.random((2, envs)) < 0.12
            discount = np.float32(rng.random(envs)) if own_discounts else None
            rows = rows_of(
                t * envs + np.arange(envs), rng.normal(size=envs), *flags, discount=discount
            )
            if state is None:
                state = interrupt(buffer.init(rows))
            state = add(state, rows)
            history += [vars(jax.tree.map(lambda x, i=i: x[i], rows)).copy() for i in range(envs)]
            if rng.random() < 0.1:
                state = interrupt(state)
                for row in history[-envs:]:
                    row["truncated"] = True

            got = jax.device_get(gather(state, jnp.arange(capacity)))
            for first in range(max(0, len(history) - capacity), len(history)):
                total, weight = 0.0, 1.0
                for row in history[first::envs][:n]:
                    total += weight * row["reward"]
                    weight *= row["discount"] if own_discounts else 0.9
                    if row["terminated"] or row["truncated"]:
                        break
                slot = first % capacity
                assert got.observation[slot] == first
                assert (got.reward[slot], got.discount[slot]) == pytest.approx(
                    (total, weight), abs=1e-5
                )
                for name in ("next_observation", "next_mask", "terminated", "truncated"):
                    assert getattr(got, name)[slot] == row[name]

    def test_empty_slots_never_reach_a_window(self):
        buffer = NStepBuffer(5, 1, 3, 0.5)
        state = buffer.init(rows_of([0]))
        state = state.replace(storage=jax.tree.map(lambda x: x + np.nan, state.storage))
        window = buffer.sample(buffer.add(state, rows_of([4], 2.0)), KEY)
        assert (window.reward, window.discount, window.next_observation) == (2, 0.5, -4)

    def test_rows_that_it_cannot_link_are_refused(self):
        buffer = NStepBuffer(6, 1, 3, 0.5)
        with pytest.raises(ValueError, match="one step of each of the 2 envs"):
            buffer.add(buffer.init(rows_of([0, 1])), rows_of([0]))
        with pytest.raises(ValueError, match="6 rows cannot hold 3 steps of each of 3 envs"):
            buffer.init(rows_of([0, 1, 2]))
        with pytest.raises(ValueError, match=r"rows\.truncated is missing"):
            buffer.init(rows_of([0]).replace(truncated=None))


class TestPrioritized:
    @pytest.mark.slow
    @pytest.mark.parametrize("capacity", [7, 300])
    def test_odds_and_weights_are_what_a_plain_list_gives(self, capacity):
        buffer = PrioritizedBuffer(ReplayBuffer(capacity, 7), 0.7, 0.4, correction_updates=20)
        rng, add, prioritize = (
            np.random.default_rng(0),
            jax.jit(buffer.add),
            jax.jit(buffer.prioritize),
        )
        state, priorities, largest, added = buffer.init(rows_of([0])), {}, 1.0, 0
        for count in rng.choice([3, 10, 40], 15):
            state = add(state, rows_of(added + np.arange(count)))
            priorities |= {i % capacity: largest for i in range(added, added + count)}
            added += count
            slots, new = rng.integers(0, len(priorities), 6), rng.uniform(0.1, 5, 6)
            new[0] = np.nan
            state = prioritize(state, slots, new)
            priorities |= {s: new[1:][slots[1:] == s].max() for s in slots[1:]}
            largest = max(largest, *new[1:])

        odds = np.array([priorities[slot] for slot in range(len(priorities))]) ** 0.7
        odds /= odds.sum()
        drawn = jax.vmap(lambda key: buffer.draw(state, key))(jax.random.split(KEY, 20_000))
        counts = np.bincount(drawn.ravel())
        assert (np.abs(counts - drawn.size * odds) < 4.5 * np.sqrt(drawn.size * odds)).all()
        batch = buffer.gather(state, drawn[0])
        np.testing.assert_array_equal(batch.observation % capacity, drawn[0])
        weights = odds[drawn[0]] ** -(0.4 + 0.6 * 15 / 20)
        np.testing.assert_allclose(batch.weight, weights / weights.max(), rtol=1e-5)

    @pytest.mark.slow
    def test_priorities_do_not_drift_and_empty_rows_are_never_drawn(self):
        buffer = PrioritizedBuffer(ReplayBuffer(5000, 8), exponent=1.0, correction_updates=10)

        def churn(state, key):
            slot_key, size_key, draw_key = jax.random.split(key, 3)
            slots = jax.random.randint(slot_key, (8,), 0, 37)
            sizes = 10 ** jax.random.uniform(size_key, (8,), minval=-6, maxval=3)
            state = buffer.prioritize(state, slots, sizes)
            return state, buffer.draw(state, draw_key).max()

        state = filled(buffer, rows_of(np.arange(37)))
        state, highest = jax.lax.scan(churn, state, jax.random.split(KEY, 100_000))
        assert (highest.max(), state.updates) == (36, 10)
        state = buffer.prioritize(state, jnp.arange(37), jnp.zeros(37))
        np.testing.assert_allclose(state.tree[-1].sum(), 37e-6, rtol=1e-5)

    def test_the_ends_of_the_range_find_leaves_that_have_mass(self):
        tree = sum_tree.put(
            sum_tree.empty(1000), jnp.array([17, 400, 401]), jnp.array([1e3, 1e-6, 3.0])
        )
        assert sum_tree.find(tree, jnp.array([0.0, 1.0, 1.001])).tolist() == [17, 401, 401]

    @pytest.mark.slow
    def test_an_infinite_priority_or_one_for_an_empty_slot_does_no_harm(self):
        buffer = PrioritizedBuffer(ReplayBuffer(9, 2))
        state = filled(buffer, rows_of([5, 6]))
        state = buffer.prioritize(state, jnp.array([1, 7]), jnp.full(2, jnp.inf))
        batch = buffer.sample(state, KEY)
        assert (batch.observation.tolist(), batch.weight.tolist()) == ([6, 6], [1, 1])

    @pytest.mark.slow
    def test_it_draws_n_step_windows(self):
        buffer = PrioritizedBuffer(NStepBuffer(9, 1, 2, 0.5), exponent=1.0)
        state = filled(buffer, *(rows_of([i], i) for i in range(4)))
        state = buffer.prioritize(state, jnp.arange(4), jnp.array([0, 0, 1e3, 0]))
        assert buffer.sample(state, KEY).reward == 2 + 3 / 2


class TestRecent:
    @pytest.mark.parametrize("steps", [1, 3])
    def test_a_batch_is_the_latest_steps_in_order(self, steps):
        buffer = RecentBuffer(steps)
        state, seen = buffer.init(rows_of([0, 0])), []
        for t in range(8):
            state, seen = buffer.add(state, rows_of([t, 10 + t])), [*seen, t, 10 + t]
            assert buffer.ready(state) == (t + 1 >= steps)
            if t + 1 >= steps:
                batch = buffer.gather(state, buffer.draw(state, KEY))
                assert batch.observation.tolist() == seen[-2 * steps :]
        assert not buffer.ready(buffer.interrupt(state))
        with pytest.raises(ValueError, match="one step of each of the 2 envs"):
            buffer.add(state, rows_of([0]))
