import importlib
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import Box, Discrete
from jaxrl.algorithms import dqn
from jaxrl.envs import TimeLimit
from jaxrl.loops import Online
from tests import probes
from tests.helpers import TINY, assert_identical, member, start_loop
from tests.probes import spy

COUNTER = TimeLimit(probes.Counter(), 3)


def run_spy(steps, env=COUNTER, config=None, algorithm=spy, **settings):
    loop = Online(algorithm, env, **settings)
    return loop.run(start_loop(loop, config or spy.Config(), algorithm=algorithm), steps)


def stored_rows(carry):
    return jaxrl.data.ReplayBuffer(1, 1).gather(carry.buffer, jnp.arange(carry.buffer.size))


@pytest.mark.tiers(quick=2)
@pytest.mark.parametrize(
    ("settings", "batch_size", "observed", "updates"),
    [
        ({}, 1, 100, 100),
        ({}, 8, 100, 93),
        ({"num_envs": 4}, 1, 100, 25),
        ({"num_envs": 7}, 8, 105, 14),
        ({"num_envs": 4, "warmup": 30}, 1, 100, 18),
        ({"update_every": 8, "num_updates": 3, "warmup": 20}, 1, 100, 30),
    ],
    ids=str,
)
def test_steps_and_updates_are_counted_as_documented(settings, batch_size, observed, updates):
    carry, metrics = run_spy(100, config=spy.Config(batch_size=batch_size), **settings)
    assert (carry.state.observed, carry.state.updates, metrics["updates"]) == (
        observed,
        updates,
        updates,
    )


def test_metrics_are_means_over_this_call_that_skip_nan():
    loop = Online(spy, COUNTER)
    carry, first = loop.run(start_loop(loop, spy.Config(), algorithm=spy), 2)
    _, second = loop.run(carry, 6)
    unended = {"episode_return": np.nan, "episode_length": np.nan, "episodes": 0}
    np.testing.assert_equal(jax.device_get(first), {"loss": 1.5, "odd": 1, "updates": 2, **unended})
    ended = {"episode_return": 6, "episode_length": 3, "episodes": 2}
    assert second == {"loss": 5.5, "odd": 5, "updates": 6, **ended}


def test_the_buffer_gets_true_transitions_across_resets():
    rows = stored_rows(run_spy(14, num_envs=2)[0])
    np.testing.assert_array_equal(rows.observation[:, 1], np.repeat([0, 1, 2, 0, 1, 2, 0], 2))
    np.testing.assert_array_equal(rows.next_observation, rows.observation + np.array([[0, 1]]))
    np.testing.assert_array_equal(rows.truncated, rows.next_observation[:, 1] == 3)
    assert len(np.unique(rows.observation[:, 0])) == 6


def test_priorities_reach_the_buffer_with_their_indices_and_each_update_draws_anew():
    class Recording(jaxrl.data.ReplayBuffer):
        def init(self, rows):
            return super().init(rows), jnp.zeros(self.capacity)

        def add(self, state, rows):
            return super().add(state[0], rows), state[1]

        def ready(self, state):
            return super().ready(state[0])

        def draw(self, state, key):
            return super().draw(state[0], key)

        def gather(self, state, indices):
            return super().gather(state[0], indices)

        def prioritize(self, state, indices, priority):
            return state[0], state[1].at[indices].set(priority)

    class Prioritising(probes.Spy):
        def buffer(self, config, spec):
            return Recording(6, 1)

    carry, _ = run_spy(6, algorithm=Prioritising(), update_every=6, num_updates=100)
    assert carry.buffer[1].tolist() == [1, 2, 3, 1, 2, 3]


@pytest.mark.slow
def test_under_vmap_a_member_that_is_not_due_keeps_its_state_and_priorities():
    class Prioritising(probes.Spy):
        def buffer(self, config, spec):
            return jaxrl.data.PrioritizedBuffer(jaxrl.data.ReplayBuffer(9, 1), exponent=1.0)

    loop = Online(algorithm := Prioritising(), COUNTER, update_every=3, num_updates=2)
    carries = [loop.run(start_loop(loop, spy.Config(), 0, algorithm), steps)[0] for steps in (1, 2)]
    together = jax.vmap(loop.run, (0, None))(jax.tree.map(lambda *x: jnp.stack(x), *carries), 4)
    assert together[0].state.updates.tolist() == [2, 4]
    for i, carry in enumerate(carries):
        assert_identical(member(together, i), loop.run(carry, 4))


class TestWarmUp:
    @pytest.mark.tiers(quick=1)
    @pytest.mark.parametrize(
        "space", [Box([0, -3], [10, -1]), Discrete(3, -1), Discrete(3, 5)], ids=str
    )
    def test_actions_are_uniform_in_the_envs_units_and_then_the_policys(self, space):
        env, config = probes.Counter(space), spy.Config(buffer_size=2020)
        rows = stored_rows(run_spy(2020, env, config, num_envs=10, warmup=2000)[0])
        random, chosen = np.split(np.asarray(rows.action), [2000])
        if isinstance(space, Box):
            low, high, density = space.low, space.high, 1 / 20
        else:
            low, high, density = space.start, space.start + 2, 1 / 3
        assert ((random >= low) & (random <= high)).all()
        spread = (np.stack([random.min(0), random.mean(0), random.max(0)]) - low) / (high - low)
        np.testing.assert_allclose(
            spread.T, np.broadcast_to([0, 0.5, 1], spread.T.shape), atol=0.03
        )
        np.testing.assert_allclose(rows.log_prob[:2000], np.log(density), rtol=1e-6)
        assert (chosen == 99).all()

    @pytest.mark.slow
    def test_no_action_is_illegal_during_or_after_it(self):
        loop, config = Online(dqn, probes.Team(), warmup=20), TINY.replace(epsilon_hold=5)
        assert stored_rows(loop.run(start_loop(loop, config), 50)[0]).extras["legal"].all()

    def test_infinite_bounds_are_refused(self):
        with pytest.raises(ValueError, match="random actions need finite bounds"):
            Online(spy, probes.Counter(Box(0, np.inf, (1,))), warmup=1)


class TestRepeatability:
    loop = Online(dqn, "CartPole-v1")

    def test_any_split_into_calls_gives_the_same_bits(self):
        whole, _ = self.loop.run(start_loop(self.loop, TINY), 200)
        parts = start_loop(self.loop, TINY)
        for steps in (1, 0, 70, 64, 65):
            parts, _ = self.loop.run(parts, steps)
        assert_identical((parts.state, parts.buffer), (whole.state, whole.buffer))

    def test_the_loops_key_matters_and_the_callers_carry_survives(self):
        state = dqn.init(jax.random.key(0), self.loop.env.spec, TINY)
        first, second = (self.loop.init(jax.random.key(seed), state) for seed in (1, 2))
        assert self.loop.run(first, 30)[1]["loss"] == self.loop.run(first, 30)[1]["loss"]
        assert self.loop.run(first, 30)[1]["loss"] != self.loop.run(second, 30)[1]["loss"]

    @pytest.mark.parametrize("steps", [0, 1, 3, 10])
    def test_empty_slots_never_reach_the_parameters(self, steps):
        carry = start_loop(self.loop, TINY)
        poisoned = jax.tree.map(lambda x: x + np.nan, carry.buffer.storage)
        carry, _ = self.loop.run(
            carry.replace(buffer=carry.buffer.replace(storage=poisoned)), steps
        )
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(carry.state.params))

    def test_the_clock_is_exact_past_float32_and_refuses_to_wrap(self):
        carry = start_loop(self.loop, TINY)
        assert self.loop.run(carry.replace(clock=jnp.int32(2**24)), 3)[0].clock == 2**24 + 3
        late, metrics = self.loop.run(carry.replace(clock=jnp.int32(2**31 - 11)), 10)
        assert metrics["updates"] == 7
        with pytest.raises(ValueError, match="the limit is 2147483647"):
            self.loop.run(late, 1)

    @pytest.mark.slow
    def test_a_reloaded_module_runs_its_new_code(self, tmp_path, monkeypatch):
        source = (
            "from tests.probes import spy\n"
            "Config, init, policy, buffer = spy.Config, spy.init, spy.policy, spy.buffer\n"
            "def update(state, batch): return state, {{'loss': state.updates + {}}}\n"
        )
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "reloaded", raising=False)
        (tmp_path / "reloaded.py").write_text(source.format(1))
        module = importlib.import_module("reloaded")
        assert run_spy(1, algorithm=module)[1]["loss"] == 1
        (tmp_path / "reloaded.py").write_text(source.format(200))
        assert run_spy(1, algorithm=importlib.reload(module))[1]["loss"] == 200


class TestCompiledProgram:
    def lower(self, seeds=None, buffer_size=1000, config=TINY, **settings):
        loop = Online(dqn, "CartPole-v1", **settings)
        config = config.replace(buffer_size=buffer_size)
        start, run = (lambda seed: start_loop(loop, config, seed)), loop.run
        if seeds:
            start, run = jax.vmap(start), jax.vmap(run, (0, None))
        carry = jax.eval_shape(start, np.arange(seeds) if seeds else 0)
        return jax.jit(run, donate_argnums=0).lower(carry, 100)

    @pytest.mark.optimized
    @pytest.mark.parametrize(
        ("seeds", "replay"), [(None, {"replay": "prioritized", "n_step": 3}), (3, {})], ids=str
    )
    def test_the_buffer_is_never_copied(self, seeds, replay):
        config = TINY.replace(**replay)
        compiled = self.lower(seeds, 1_000_003, config, num_envs=2, warmup=9).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 1_000_000
        assert not re.search(r"(1000003|62501)[\d,]*\]\S* (copy|select)\(", compiled.as_text())

    @pytest.mark.slow
    def test_its_size_does_not_grow_with_updates_or_rows(self):
        def size(**settings):
            return self.lower(**settings).as_text().count("stablehlo.")

        assert size(num_updates=1000) == size(num_updates=2) < 1.25 * size(num_updates=1)
        assert size(buffer_size=1_000_000) == size(buffer_size=1000)


class TestBadInput:
    @pytest.mark.parametrize(
        ("name", "value"),
        [("num_envs", 0), ("warmup", -1), ("update_every", 0.5), ("num_updates", 0)],
    )
    def test_settings(self, name, value):
        with pytest.raises((ValueError, TypeError), match=name):
            Online(dqn, "CartPole-v1", **{name: value})

    def test_an_algorithm_that_lacks_a_function(self):
        with pytest.raises(TypeError, match="algorithm has no function 'update'"):
            Online("dqn", "CartPole-v1")

    def test_a_state_for_another_env(self):
        state = dqn.init(jax.random.key(0), jaxrl.envs.Acrobot.spec, TINY)
        with pytest.raises(ValueError, match="state was made for"):
            Online(dqn, "CartPole-v1").init(jax.random.key(0), state)

    @pytest.mark.parametrize("steps", [-1, 1e3, 2**31, np.array([1, 2])], ids=str)
    def test_steps(self, steps):
        with pytest.raises((ValueError, TypeError), match="steps must be"):
            run_spy(steps)

    def test_a_metric_that_is_not_a_scalar(self):
        class Talkative(probes.Spy):
            def update(self, state, batch):
                return state, {"rewards": batch.reward}

        with pytest.raises(ValueError, match="metric 'rewards' must be a scalar"):
            run_spy(1, algorithm=Talkative())
