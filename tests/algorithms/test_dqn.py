import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import jaxrl
from jaxrl import Box, Discrete, Spec, TimeStep, Transition
from jaxrl.algorithms import dqn
from jaxrl.algorithms.parts import optimizers
from jaxrl.envs import TimeLimit
from tests import probes
from tests.helpers import (
    RAW,
    TINY,
    assert_close,
    assert_dropout_only_in_updates,
    assert_identical,
    random_batch,
    start_loop,
    vector_spec,
)

KEY = jax.random.key(0)
SPEC = vector_spec(5, 3)
INT32_MAX = 2**31 - 1


def constant_state(online, target, spec=SPEC, **settings):
    """A state whose two networks give these values whatever they see."""
    state = dqn.init(KEY, spec, dqn.Config(hidden=(), discount=0.5, **RAW, **settings))
    kernel = jnp.zeros_like(state.params["0"]["kernel"])
    online, target = ({"0": {"kernel": kernel, "bias": jnp.float32(v)}} for v in (online, target))
    return state.replace(params=online, target_params=target)


def error_of(state, **fields):
    """|Q − y| for one row with action 0 and reward 1."""
    row = {"action": 0, "reward": 1.0, "terminated": False, "truncated": False} | fields
    zeros = np.zeros((1, 5), np.float32)
    batch = Transition(
        observation=zeros, next_observation=zeros, **{k: np.array([v]) for k, v in row.items()}
    )
    new, metrics = dqn.update(state, batch)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(new.params))
    return metrics["priority"].item()


class TestTarget:
    def test_plain_takes_the_targets_best_and_double_the_onlines_choice(self):
        assert error_of(constant_state([0, 9, 1], [0, 10, 100], double=False)) == 51
        assert error_of(constant_state([0, 9, 1], [0, 10, 100], double=True)) == 6

    def test_only_termination_stops_the_bootstrap(self):
        state = constant_state([0, 9, 1], [0, 10, 100])
        assert error_of(state, truncated=True) == 6
        assert error_of(state, terminated=True) == 1
        assert error_of(state, terminated=1.0, truncated=True) == 1

    def test_a_rows_discount_replaces_the_configs(self):
        assert error_of(constant_state([0, 9, 1], [0, 10, 100]), discount=0.25) == 3.5

    @pytest.mark.slow
    @pytest.mark.parametrize("double", [False, True])
    def test_illegal_actions_are_left_out(self, double):
        state = constant_state(
            [0, 1e6, 1], [2, 1e6, 4], vector_spec(5, 3, masked=True), double=double
        )
        assert error_of(state, next_mask=[True, False, True]) == 3
        assert error_of(state, next_mask=[True, False, False]) == 2
        assert error_of(state, next_mask=[False, False, False], terminated=True) == 1
        assert error_of(state, next_mask=[False, False, False], truncated=True) == 500_001
        with pytest.raises(ValueError, match=r"batch.next_mask is missing"):
            error_of(state)

    @pytest.mark.parametrize("double", [False, True])
    def test_illegal_actions_are_left_out_of_a_dueling_target_too(self, double):
        config = TINY.replace(hidden=(), dueling=True, double=double, discount=0.5, **RAW)
        state = dqn.init(KEY, vector_spec(5, 3, masked=True), config)
        params = jax.tree.map(jnp.zeros_like, state.params)
        params["value"]["0"]["bias"] = jnp.array([1e6])
        params["advantage"]["0"]["bias"] = jnp.array([0, 3e6 - 6, 6])  # Q is 0, 3e6 − 6 and 6.
        state = state.replace(params=params, target_params=params)
        assert error_of(state, next_mask=[True, False, True]) == 1 + 0.5 * 6
        assert error_of(state, next_mask=[True, False, False]) == 1
        assert error_of(state, next_mask=[False, False, False], terminated=True) == 1
        shown = TimeStep(np.zeros(5), mask=np.array([True, False, True]))
        assert dqn.policy(state).act((), KEY, shown)[1] == 2

    def test_weights_multiply_each_rows_loss(self):
        state, batch = dqn.init(KEY, SPEC, TINY), random_batch(SPEC, 4)
        weight = np.float32([0, 1, 2, 5])
        value, metrics = dqn.loss(state.params, state, batch.replace(weight=weight))
        np.testing.assert_allclose(value, np.mean(weight * metrics["priority"] ** 2), rtol=1e-6)

    @pytest.mark.slow
    def test_a_team_learns_as_its_agents_would_row_by_row(self):
        team = vector_spec(5, 3, num_agents=2, masked=True)
        batch = random_batch(team, 7)
        rows = jax.tree.map(
            lambda x: np.repeat(x, 2) if x.ndim == 1 else x.reshape(14, *x.shape[2:]), batch
        )
        together, _ = dqn.update(dqn.init(KEY, team, TINY), batch)
        apart, _ = dqn.update(dqn.init(KEY, vector_spec(5, 3, masked=True), TINY), rows)
        assert_close(together.optimizer_state, apart.optimizer_state)


class TestProbeEnvs:
    def learn(self, env, **settings):
        config = dqn.Config(
            hidden=(16,),
            learning_rate=0.02,
            decay_updates=3000,
            discount=0.9,
            target_period=10,
            epsilon_end=1.0,
            batch_size=32,
            buffer_size=500,
            **settings,
        )
        loop = jaxrl.loops.Online(dqn, env)
        return loop.run(start_loop(loop, config), 3000)[0].state

    @pytest.mark.parametrize(("terminates", "value"), [(False, 10), (True, 1)])
    def test_a_time_limit_is_not_an_ending(self, terminates, value):
        state = self.learn(TimeLimit(probes.OneState(terminates), 5))
        np.testing.assert_allclose(dqn.q_values(state, np.ones(1)), value, atol=0.01)

    @pytest.mark.thorough
    @pytest.mark.parametrize("replay", [{}, {"n_step": 2, "replay": "prioritized"}], ids=str)
    def test_rewards_are_discounted(self, replay):
        values = dqn.q_values(self.learn(probes.Delayed(), **replay), np.arange(3))
        np.testing.assert_allclose(values, [[0.81] * 2, [0.9] * 2, [1] * 2], atol=0.01)

    @pytest.mark.tiers(quick=0, ci=1)
    @pytest.mark.parametrize("first", [-1, 5])
    def test_the_policy_follows_the_observation_wherever_discrete_starts(self, first):
        env = probes.Match(first)
        state = self.learn(env)
        values = dqn.q_values(state, first + np.arange(3))
        np.testing.assert_allclose(values, 2 * np.eye(3) - 1, atol=0.01)
        assert (jaxrl.evaluate(env, dqn.policy(state)).returns == 1).all()


class TestTargetNetwork:
    def count_copies(self, env, steps, loop_settings, **settings):
        """With frozen weights at 1, each move halves the target's distance from them."""
        loop = jaxrl.loops.Online(dqn, env, **loop_settings)
        carry = start_loop(loop, TINY.replace(learning_rate=0, target_rate=0.5, **settings))
        ones = jax.tree.map(jnp.ones_like, carry.state.params)
        state = carry.state.replace(params=ones, target_params=jax.tree.map(jnp.zeros_like, ones))
        carry, metrics = loop.run(carry.replace(state=state), steps)
        return -np.log2(1 - carry.state.target_params["0"]["bias"][0]), metrics

    @pytest.mark.slow
    @pytest.mark.tiers(ci=1)
    @pytest.mark.parametrize("num_envs", [1, 7])
    def test_a_period_in_steps_does_not_bend_with_envs_or_updates(self, num_envs):
        settings = {"num_envs": num_envs, "update_every": 10}
        count = functools.partial(self.count_copies, target_unit="steps", target_period=501)
        assert count("CartPole-v1", 7 * 501 - 7, settings)[0] == 6
        assert count("CartPole-v1", 7 * 501, settings)[0] == 7

    def test_a_period_in_updates_counts_updates(self):
        settings = {"num_envs": 7, "update_every": 10, "num_updates": 3}
        copies, metrics = self.count_copies("CartPole-v1", 700, settings, target_period=4)
        assert (metrics["updates"], copies) == (30, 7)

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("num_envs", "steps", "copies"), [(1, 2, 0), (1, 3, 1), (1, 32, 1), (1, 33, 2), (25, 75, 3)]
    )
    def test_a_period_in_episodes_ends_after_episodes_0_10_20(self, num_envs, steps, copies):
        env, settings = TimeLimit(probes.OneState(), 3), {"num_envs": num_envs}
        count = functools.partial(self.count_copies, target_unit="episodes", target_period=10)
        assert count(env, steps, settings)[0] == copies

    def test_a_hard_copy_is_exact_and_follows_the_step(self):
        first = dqn.init(KEY, SPEC, TINY.replace(target_period=2))
        second, _ = dqn.update(first, random_batch(SPEC, 4))
        third, _ = dqn.update(second, random_batch(SPEC, 4))
        assert_identical(second.target_params, first.params)
        assert_identical(third.target_params, third.params)

    @pytest.mark.parametrize("rate", [1.0, 0.005])
    @pytest.mark.parametrize("times", [0, 1, 3])
    def test_the_accelerators_form_equals_the_cpus(self, monkeypatch, rate, times):
        arguments = (jnp.float32([1, -2]), jnp.float32([5, 3]), jnp.float32(rate), jnp.int32(times))
        on_cpu = optimizers.polyak_updates(*arguments)
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
        assert_close(optimizers.polyak_updates(*arguments), on_cpu)


class TestExploration:
    @pytest.mark.parametrize(
        ("schedule", "steps", "epsilon"),
        [
            ("linear", 0, 0.9),
            ("linear", 50, 0.6875),
            ("linear", 300, 0.05),
            ("exponential", 0, 0.9),
            ("exponential", 300, 0.05 + 0.85 * np.exp(-1.5)),
        ],
    )
    def test_epsilon_follows_the_steps_observed(self, schedule, steps, epsilon):
        state = constant_state(
            [0, 9, 1], [0, 0, 0], epsilon_schedule=schedule, epsilon_start=0.9, epsilon_steps=200
        )
        state = dqn.observe(state, random_batch(SPEC, steps))
        shown = TimeStep(np.zeros(5))
        exploring = dqn.policy(state, explore=True).distribution((), shown).probs
        np.testing.assert_allclose(exploring, epsilon / 3 + (1 - epsilon) * np.eye(3)[1], rtol=1e-5)
        np.testing.assert_array_equal(dqn.policy(state).distribution((), shown).probs, [0, 1, 0])

    def test_illegal_actions_are_neither_chosen_nor_explored(self):
        state = constant_state([0, 1e6, 1], [0, 0, 0], epsilon_start=0.5)
        shown = TimeStep(np.zeros(5), mask=np.array([1, 0, 1], np.int8))
        probs = dqn.policy(state, explore=True).distribution((), shown).probs
        np.testing.assert_allclose(probs, [0.25, 0, 0.75])

    @pytest.mark.parametrize(("coin", "all_greedy"), [("agent", 0.8**2), ("team", 0.7 + 0.3 / 9)])
    def test_a_team_explores_with_a_coin_each_or_with_one(self, coin, all_greedy):
        spec = vector_spec(5, 3, num_agents=2)
        state = constant_state([0, 9, 1], [0] * 3, spec, epsilon_start=0.3, epsilon_coin=coin)
        policy, shown = dqn.policy(state, explore=True), TimeStep(np.zeros((2, 5)))
        act = jax.jit(jax.vmap(lambda key: policy.act((), key, shown)[1:]))
        actions, log_probs = act(jax.random.split(KEY, 50_000))
        _, firsts, counts = np.unique(actions, axis=0, return_index=True, return_counts=True)
        chances = np.exp(log_probs[firsts].sum(axis=1))
        assert (chances[4], chances.sum()) == pytest.approx((all_greedy, 1), rel=1e-5)
        assert (np.abs(counts - 50_000 * chances) < 4 * np.sqrt(50_000 * chances)).all()

    def test_an_exploring_action_is_held_until_its_count_or_the_episode_ends(self):
        env = TimeLimit(probes.Counter(Discrete(3, 5)), 40)
        settings = {"epsilon_hold": 4, "epsilon_start": 0.3}
        policy = dqn.policy(constant_state([0, 9, 1], [0] * 3, env.spec, **settings), explore=True)
        rows = jaxrl.loops.rollout(env, policy, length=400, key=KEY)
        expected, left, last = [], 0, None
        for step, action in enumerate(rows.action.ravel().tolist()):
            if left and step % 40:
                assert action == last
                chance, left = 1, left - 1
            else:
                chance, left = (0.8, 0) if action == 6 else (0.1, 3)
            expected.append(chance)
            last = action
        assert set(expected) == {1, 0.8, 0.1}
        np.testing.assert_allclose(np.exp(rows.log_prob.ravel()), expected, rtol=1e-5)

    @pytest.mark.parametrize("start", [2**24 - 1, INT32_MAX - 1])
    def test_counters_neither_stall_nor_wrap(self, start):
        config = TINY.replace(target_period=3, decay_updates=10, decay_to=0.5)
        state = dqn.init(KEY, SPEC, config).replace(
            updates=jnp.int32(start), env_steps=jnp.int32(start)
        )
        for _ in range(3):
            batch = random_batch(SPEC, 4)
            state, metrics = dqn.update(dqn.observe(state, batch), batch)
        assert (state.updates, state.env_steps) == (
            min(start + 3, INT32_MAX),
            min(start + 12, INT32_MAX),
        )
        assert metrics["epsilon"] == np.float32(0.05)
        assert_identical(state.target_params, state.params)


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, x, deterministic):
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=deterministic)(nn.Dense(16)(x)))


class AlwaysDropping(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Dropping()(x, deterministic=False)


class TestNetworks:
    @pytest.mark.slow
    def test_dropout_is_on_in_updates_with_fresh_noise_and_off_when_acting(self):
        assert_dropout_only_in_updates(Dropping(), deterministic=True)

    @pytest.mark.parametrize(
        ("network", "message"),
        [
            (AlwaysDropping(), "AlwaysDropping draws random numbers when acting"),
            (nn.Dense(4), r"3 values per row, of shape \(1, 3\), but gives \(1, 4\)"),
        ],
    )
    def test_a_network_that_cannot_work_is_refused(self, network, message):
        with pytest.raises(ValueError, match=message):
            dqn.init(KEY, SPEC, TINY.replace(network=network))

    def test_the_order_of_dict_keys_does_not_matter(self):
        spaces = {"a": Box(-1, 1, (2,)), "b": Box(-1, 1, (2,))}
        shown = {"a": np.float32([1, 2]), "b": np.float32([3, 4])}
        values = [
            dqn.q_values(dqn.init(KEY, Spec(dict(s), Discrete(3)), TINY), dict(o))
            for s in (spaces.items(), list(reversed(spaces.items())))
            for o in (shown.items(), list(reversed(shown.items())))
        ]
        assert all((v == values[0]).all() for v in values)

    @pytest.mark.parametrize(("scale", "inputs"), [(False, [0, 0.2, 1]), (True, [-1, -0.6, 1])])
    def test_images_are_scaled_exactly_once(self, scale, inputs):
        spec = Spec(Box(0, 255, (3,), np.uint8), Discrete(3))
        state = dqn.init(KEY, spec, dqn.Config(hidden=(), scale_observations=scale, **RAW))
        state = state.replace(params={"0": {"kernel": jnp.eye(3), "bias": jnp.zeros(3)}})
        np.testing.assert_allclose(dqn.q_values(state, np.uint8([0, 51, 255])), inputs, atol=1e-6)

    def test_scaling_leaves_unbounded_entries_alone(self):
        largest = np.finfo(np.float32).max
        spec = Spec(Box([2, -np.inf, -largest], [4, 9, largest]), Discrete(3))
        state = dqn.init(KEY, spec, dqn.Config(hidden=(), scale_observations=True))
        state = state.replace(params={"0": {"kernel": jnp.eye(3), "bias": jnp.zeros(3)}})
        np.testing.assert_allclose(dqn.q_values(state, np.float32([3.5, 7, 8])), [0.5, 7, 8])


class TestBadInput:
    @pytest.mark.parametrize("field", ["action", "reward", "terminated", "discount", "weight"])
    def test_a_column_cannot_broadcast(self, field):
        batch = random_batch(SPEC, 4).replace(**{field: np.ones((4, 1), np.int32)})
        with pytest.raises(ValueError, match=rf"batch.{field} has shape \(4, 1\), expected \(4,\)"):
            dqn.update(dqn.init(KEY, SPEC, TINY), batch)

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"reward": None}, "batch.reward is missing"),
            ({"action": np.zeros(4)}, "batch.action must hold integers"),
            ({"next_observation": np.zeros((4, 6))}, r"batch.next_observation has shape \(4, 6\)"),
            ({"observation": {"x": np.zeros((4, 5))}}, "batch.observation is .*'x'"),
        ],
    )
    def test_a_bad_batch_is_refused_by_field(self, changes, message):
        with pytest.raises((ValueError, TypeError), match=message):
            dqn.update(dqn.init(KEY, SPEC, TINY), random_batch(SPEC, 4).replace(**changes))

    def test_a_loss_must_give_a_value_per_row(self):
        state = dqn.init(KEY, SPEC, TINY.replace(loss=lambda q, y: q[:, None] - y[None]))
        with pytest.raises(ValueError, match="loss must give one value per row"):
            dqn.update(state, random_batch(SPEC, 4))

    def test_continuous_actions_are_refused(self):
        with pytest.raises(ValueError, match="dqn needs Discrete actions"):
            dqn.init(KEY, jaxrl.envs.make("Pendulum-v1").spec, TINY)

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("learning_rate", -1e-3),
            ("learning_rate", float("nan")),
            ("learning_rate", optax.constant_schedule(1e-3)),
            ("discount", 1.01),
            ("discount", jnp.array([0.9, 2.0])),
            ("epsilon_end", "0.1"),
            ("epsilon_steps", 1e4),
            ("epsilon_schedule", "cosine"),
            ("epsilon_hold", 0),
            ("target_period", 0),
            ("target_period", 2**31),
            ("target_unit", "update"),
            ("target_rate", 0),
            ("decay_updates", 0),
            ("max_grad_norm", 0),
            ("double", "no"),
            ("loss", "l1"),
            ("optimizer", optax.adam(1e-3)),
            ("network", nn.Dense),
            ("hidden", 64),
            ("hidden", (64, 0)),
            ("batch_size", 0),
            ("buffer_size", 63),
        ],
    )
    def test_a_bad_setting_is_refused_by_name(self, name, value):
        with pytest.raises((ValueError, TypeError), match=name):
            dqn.Config(**{name: value})
