"""Gymnasium envs, as rollouts and evaluation see them."""

import functools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers.vector import DictInfoToList

import jaxrl
from jaxrl.envs.host import copies, env_sources
from jaxrl.loops import rollout
from jaxrl.loops.policies import RandomPolicy
from tests import gym_probes, probes
from tests.gym_probes import VECTOR_KINDS, Counter, Nested, counters

KEY = jax.random.key(0)


def spec_of(env):
    with env_sources.open_envs(env) as envs:
        return envs.spec


def with_spaces(observation=None, action=None):
    env = Counter(action_space=action)
    env.observation_space = observation or env.observation_space
    return env


class TestRows:
    @pytest.mark.parametrize(("kind", "mode"), VECTOR_KINDS)
    def test_every_autoreset_mode_gives_the_same_true_rows(self, kind, mode):
        env = counters(kind, mode, masked=True)
        rows = rollout(env, lambda shown: int(shown["place"][1] + 1) % 3, length=13, key=KEY)
        env.close()
        episode, step = np.divmod(np.arange(13)[:, None], [[2, 3]])

        for shown, mask, at in [
            (rows.observation, rows.mask, step),
            (rows.next_observation, rows.next_mask, step + 1),
        ]:
            np.testing.assert_array_equal(shown["place"], np.stack([episode, at], axis=-1))
            np.testing.assert_array_equal(shown["image"][:, :, 3, 2, 0], 250 + at)
            np.testing.assert_array_equal(shown["pair"][0], at - 1)
            np.testing.assert_array_equal(shown["pair"][1][..., 0], at % 2)
            np.testing.assert_array_equal(mask, np.arange(3) != at[..., None] % 3)
        np.testing.assert_array_equal(rows.action, (step + 1) % 3)
        np.testing.assert_array_equal(rows.reward, step + 1)
        np.testing.assert_array_equal(rows.terminated, step == [[1, -1]])
        np.testing.assert_array_equal(rows.truncated, step == [[-1, 2]])
        assert rows.observation["image"].dtype == np.uint8
        assert rows.observation["place"].dtype == np.float32

    def test_single_envs_keep_the_last_observation_though_they_reuse_its_array(self):
        lengths = iter([2, 3])
        rows = rollout(lambda: Counter(next(lengths)), lambda _: 0, length=7, key=KEY, num_envs=2)
        place = np.stack(np.divmod(np.arange(7)[:, None], [[2, 3]]), axis=-1)
        np.testing.assert_array_equal(rows.observation, place)
        np.testing.assert_array_equal(rows.next_observation, place + np.array([0, 1]))

    def test_gymnasiums_native_vector_env_gives_only_real_steps(self):
        env = gymnasium.make_vec("CartPole-v1", 5)
        assert type(env).__name__ == "CartPoleVectorEnv"
        rows = rollout(env, lambda _: 1, length=60, key=KEY)
        assert (rows.reward == 1).all()
        assert rows.terminated.sum() > 25
        moved = rows.observation[..., 0] + 0.02 * rows.observation[..., 1]
        np.testing.assert_allclose(rows.next_observation[..., 0], moved, atol=1e-6)
        goes_on = ~rows.terminated[:-1]
        same = (rows.next_observation[:-1] == rows.observation[1:]).all(axis=-1)
        np.testing.assert_array_equal(same, goes_on)

    @pytest.mark.parametrize(("kind", "mode"), [k for k in VECTOR_KINDS if k[0] != "async"])
    def test_memory_and_the_last_reward_start_afresh_each_episode(self, kind, mode):
        env = counters(kind, mode, action_space=spaces.Box(0, 9, (1,)))
        rows = rollout(env, probes.StepCounting(), length=7, key=KEY)
        step = np.arange(7)[:, None] % np.array([[2, 3]])
        np.testing.assert_allclose(rows.action[..., 0], 1.01 * step, rtol=1e-6)

    def test_the_key_seeds_the_envs_and_the_policy(self):
        policy = RandomPolicy(spec_of("Taxi-v4"))
        first, again, other = (
            rollout("Taxi-v4", policy, length=20, key=jax.random.key(seed), num_envs=2)
            for seed in (1, 1, 2)
        )
        np.testing.assert_equal(vars(first), vars(again))
        assert len({*first.observation[0], *other.observation[0]}) == 4
        assert np.take_along_axis(first.mask, first.action[..., None], -1).all()
        np.testing.assert_allclose(first.log_prob, -np.log(first.mask.sum(-1)), rtol=1e-6)


class TestEvaluate:
    def test_short_episodes_are_not_favoured_however_many_envs_run(self):
        def lengths(env, **options):
            result = jaxrl.evaluate(env, lambda _: 0, episodes=70, **options)
            np.testing.assert_array_equal(result.returns, result.lengths)
            assert result.terminated.all()
            return result.lengths.tolist()

        alone = lengths(gym_probes.ShortOrLong())
        assert set(alone) == {1, 100}
        assert abs(np.mean(alone) - 50.5) < 3 * 49.5 / np.sqrt(70)
        assert lengths(gym_probes.ShortOrLong, num_envs=64) == alone
        for kind, mode in [("wrapped", "NextStep"), ("sync", "SameStep"), ("sync", "Disabled")]:
            assert lengths(gym_probes.vector(kind, mode, [gym_probes.ShortOrLong] * 16)) == alone
        assert lengths(gym_probes.ShortOrLong(), key=jax.random.key(1)) != alone

    def test_it_equals_a_plain_gymnasium_loop(self):
        env, seeds = gymnasium.make("CartPole-v1"), []
        reset = env.reset
        env.reset = lambda *, seed=None: (seeds.append(seed), reset(seed=seed))[1]
        policy = jaxrl.Policy.from_function(lambda shown: (shown[2] > 0).astype(int))
        result, expected = jaxrl.evaluate(env, policy, episodes=5), []
        for seed in filter(None, seeds):
            (shown, _), total, over = reset(seed=seed), 0, False
            while not over:
                shown, reward, over, _, _ = env.step(int(shown[2] > 0))
                total += reward
            expected.append(total)
        assert result.returns.tolist() == expected
        assert len(set(expected)) > 1

    def test_an_endless_env_is_cut(self):
        result = jaxrl.evaluate(Counter(length=-1), lambda _: 0, episodes=2, max_steps=4)
        assert (result.returns.tolist(), result.lengths.tolist()) == ([10, 10], [4, 4])
        assert not result.terminated.any()

    def test_only_envs_that_it_made_are_closed(self):
        mine, made = Counter(), []
        jaxrl.evaluate(mine, lambda _: 0, episodes=1)
        jaxrl.evaluate(lambda: made.append(Counter()) or made[-1], lambda _: 0, num_envs=2)
        assert [env.closed for env in (mine, *made)] == [0, 1, 1]


class TestSpaces:
    def test_they_become_a_spec(self):
        assert spec_of(Nested(action_space=spaces.Discrete(3, start=5), masked=True)) == jaxrl.Spec(
            {
                "image": jaxrl.Box(0, 255, (4, 3, 1), np.uint8),
                "pair": (jaxrl.Discrete(9, -1), jaxrl.Box(0, 1, (2,), np.int8)),
                "place": jaxrl.Box(0, np.inf, (2,)),
            },
            jaxrl.Discrete(3, 5),
            masked=True,
        )

    def test_an_action_at_a_bound_is_within_the_envs_float64_bounds(self):
        env = Counter(action_space=spaces.Box(-0.1, 0.3, (2,), np.float64))
        space = spec_of(env).action
        rollout(env, lambda _: [space.low[0], space.high[1]], length=1, key=KEY)
        assert env.action_space.contains(env.actions[0])
        np.testing.assert_allclose(env.actions[0], [-0.1, 0.3], rtol=1e-6)

    @pytest.mark.parametrize(
        ("env", "message"),
        [
            (with_spaces(spaces.Text(5)), "observation_space is Text.*TransformObservation"),
            (
                with_spaces(spaces.Dict(a=spaces.Sequence(spaces.Discrete(2)))),
                r"observation_space\['a'\] is Sequence.*FilterObservation",
            ),
            (with_spaces(action=spaces.Text(5)), "action_space is .*TransformAction"),
            (with_spaces(action=spaces.Box(0, 10**9, (2,), np.int64)), "a Box of floats"),
            (with_spaces(spaces.Box(0, 9, (3,))), r"observation has shape \(2,\), expected \(3,\)"),
            (with_spaces(spaces.Dict(a=spaces.Discrete(2))), "observation has no part 'a'"),
        ],
    )
    def test_one_that_cannot_be_used_says_what_to_do(self, env, message):
        with pytest.raises((TypeError, ValueError), match=message):
            spec_of(env)


class OldReset(Counter):
    def reset(self):
        return self.place


class BareReset(Counter):
    def reset(self, **options):
        return self.place


class OldStep(Counter):
    def step(self, action):
        return self.place, 0.0, False, {}


class LateMask(Counter):
    def step(self, action):
        self.masked = True
        return super().step(action)


class LostMask(Counter):
    def step(self, action):
        return *super().step(action)[:4], {}


class Awaiting(Counter):
    async def step(self, action):
        return super().step(action)


SHARED = Counter()


@pytest.mark.parametrize(
    ("env", "num_envs", "message"),
    [
        (OldReset, None, "old gym API.*shimmy"),
        (BareReset, None, "old gym API"),
        (OldStep, None, "old gym API"),
        (LateMask, None, "its first reset must do so too"),
        (functools.partial(LostMask, masked=True), None, "is missing or allows no action"),
        (Awaiting, None, "only jaxrl.async_run_episode"),
        (Counter(), 2, "num_envs is 2, which takes more than one env"),
        (lambda: SHARED, 2, "makes a new env each time"),
        (counters("sync", "SameStep"), 3, "num_envs is 3, but env has 2"),
        (lambda: None, None, "must return a gymnasium env"),
        ("Taxy-v4", None, "there is no env 'Taxy-v4'.*Did you mean"),
        ("bad/id/x!", None, "there is no env 'bad/id/x!'"),
        (DictInfoToList(counters("sync", "SameStep")), None, "info must be a dict, got list"),
        (5, None, "env must be a built-in id"),
    ],
)
def test_an_env_that_cannot_be_used_says_why(env, num_envs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rollout(env, lambda _: 0, length=2, key=KEY, num_envs=num_envs)


def test_a_mask_may_be_missing_once_the_episode_is_over():
    rows = rollout(LostMask(1, terminates=True, masked=True), lambda _: 1, length=2, key=KEY)
    assert rows.mask.any(axis=-1).all()
    assert not rows.next_mask.any()


def test_an_env_is_copied_for_evaluation_only_where_that_is_safe():
    wrap, mine = gymnasium.vector.VectorWrapper, Counter()
    remote = gymnasium.make_vec("Taxi-v4", 1, "async", vector_kwargs={"context": "spawn"})
    for env in (
        mine,
        gymnasium.wrappers.TimeLimit(mine, 5),
        gymnasium.make("Taxi-v4", render_mode="ansi"),
        gymnasium.vector.SyncVectorEnv([lambda: mine]),
        wrap(counters("sync", "SameStep")),
        wrap(remote),
    ):
        assert copies.another(env) is None
    for env in (gymnasium.make("Taxi-v4"), wrap(gymnasium.make_vec("CartPole-v1")), remote):
        twin = copies.another(env)()
        assert twin.unwrapped is not env.unwrapped
        assert spec_of(twin) == spec_of(env)
    remote.close()


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (
            spaces.Box(0, 255, (2,), np.uint8),
            [0.4, 0.9],
            "observation has values that uint8 cannot",
        ),
        (spaces.Box(0, 9, (1,), np.int64), np.array([2**33]), "values that int32 cannot hold"),
        (spaces.Discrete(3, start=1), 4, r"observation is 4, which is outside Discrete\(n=3"),
    ],
)
def test_an_observation_that_would_be_misread_is_refused(space, value, message):
    env = with_spaces(space)
    env.show = lambda: value
    with pytest.raises(ValueError, match=message):
        spec_of(env)


def test_integers_too_wide_for_32_bits_are_read_as_floats():
    env = with_spaces(spaces.Box(0, 2**40, (1,), np.int64))
    env.show = lambda: np.array([2**33])
    assert rollout(env, lambda _: 0, length=1, key=KEY).observation == 2**33


def test_an_actor_stands_for_its_policy_and_so_sees_the_mask():
    env = Counter(masked=True)
    rows = rollout(env, jaxrl.Actor(RandomPolicy(spec_of(env))), length=30, key=KEY)
    assert np.take_along_axis(rows.mask, rows.action[..., None], -1).all()


def test_when_a_worker_raises_all_workers_end():
    env = counters("async", "SameStep", fails_at=4)
    with (
        pytest.raises(ZeroDivisionError, match="the simulator broke"),
        pytest.warns(UserWarning, match="ERROR"),
    ):
        rollout(env, lambda _: 0, length=9, key=KEY)
    assert env.closed
    assert not any(process.is_alive() for process in env.processes)
