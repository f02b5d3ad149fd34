"""The calls that a gymnasium env gets, and how what it returns is read."""

import functools
import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv

import jaxrl
from jaxrl.algorithms import dqn, ppo
from jaxrl.loops import rollout
from jaxrl.loops.host import batched_actor
from tests.gym_probes import VECTOR_KINDS, Codes, Counter, Days, vector
from tests.helpers import TINY, TINY_PPO
from tests.probes import spy

IN_PROCESS = [kind for kind in VECTOR_KINDS if kind[0] != "async"]


def train_spy(env, **options):
    return jaxrl.train(spy, env=env, **{"steps": 21, "eval_every": 21, "progress": False} | options)


def days():
    """With the arrays that gymnasium's vector envs insist on."""
    return wrappers.TransformObservation(Days(), lambda day: np.float32(day).reshape(1), None)


def plain_calls(played):
    return [call for day in played for call in ["reset"] + ["step"] * (day + 1)]


class TestCalls:
    @pytest.mark.parametrize("play", [jaxrl.evaluate, jaxrl.collect])
    def test_each_day_is_played_once(self, play):
        env, seen = Days(), []
        played = play(env, lambda day: seen.append(day[0]) or 0, episodes=6)
        assert played.returns.tolist() == [0, 1, 2, 3, 4, 5]
        assert env.calls == plain_calls(range(6))
        assert len(seen) == 21

    @pytest.mark.parametrize("as_vector", [False, True])
    def test_an_env_that_waits_for_others_is_left_alone(self, as_vector):
        envs, seen = [Days(), Days()], []
        envs[1].day = 2
        makers = [lambda env=env: env for env in envs]
        source = SyncVectorEnv(makers) if as_vector else lambda: makers.pop(0)()
        played = jaxrl.evaluate(source, lambda day: seen.append(day) or 0, episodes=3, num_envs=2)
        assert played.returns.tolist() == [0, 3, 1]
        assert [env.calls for env in envs] == [plain_calls([0, 1]), plain_calls([3])]
        assert len(seen) == 7

    def test_a_vector_env_whose_episodes_end_together_skips_no_day(self):
        env = vector("wrapped", "Disabled", [days, days])
        returns = jaxrl.evaluate(env, lambda _: 0, episodes=6).returns
        assert returns.tolist() == [0, 0, 1, 1, 2, 2]

    def test_training_and_its_evaluation_start_on_the_first_day(self):
        env, other = Days(), Days()
        train_spy(env, eval_env=other, eval_episodes=6)
        assert env.calls == [*plain_calls(range(6)), "reset"]
        assert other.calls == plain_calls(range(6))

    def test_one_env_in_two_places_of_a_vector_is_refused(self):
        env = Days()
        with pytest.raises(ValueError, match="makes a new env each time"):
            train_spy(SyncVectorEnv([lambda: env] * 2))

    def test_an_env_that_never_ends_is_told_of_early(self, monkeypatch):
        monkeypatch.setattr(batched_actor, "_LONG", 30)
        endless = Counter(length=-1)
        with pytest.raises(RuntimeWarning, match=r"no time limit.* 100,000.*eval_max_steps"):
            train_spy(Counter, eval_env=endless)
        assert len(endless.actions) == 30
        limited = wrappers.TimeLimit(Counter(length=-1), 40)
        assert jaxrl.evaluate(limited, lambda _: 0, episodes=1).lengths == 40


class MaskInObservation(Codes):
    action_masks = None

    def __init__(self):
        super().__init__()
        mask = spaces.MultiBinary(3)
        self.observation_space = spaces.Dict(grid=self.observation_space, action_mask=mask)

    def step(self, action):
        self.time += 1
        return self.show(), 0.0, False, self.time == 5, {}

    def show(self):
        self.grid = self.np_random.integers(0, 11, (2, 2))
        return {"grid": np.uint8(self.grid), "action_mask": np.int8(Codes.action_masks(self))}


class TestMasks:
    @pytest.mark.parametrize("cls", [Codes, MaskInObservation])
    @pytest.mark.parametrize(("kind", "mode"), [(None, None), ("async", "NextStep"), *IN_PROCESS])
    def test_a_method_or_a_part_of_the_observation_gives_them(self, cls, kind, mode):
        env = vector(kind, mode, [cls, cls]) if kind else wrappers.TimeLimit(cls(), 9)
        rows = rollout(env, lambda _: 1, length=12)
        env.close()
        grid = rows.observation if cls is Codes else rows.observation["grid"]
        np.testing.assert_array_equal(rows.mask[..., 0], grid[..., 0, 0] % 2 == 0)
        assert rows.mask[..., 1:].all()
        assert not rows.mask.all()

    def test_training_takes_no_illegal_action(self):
        env, config = Codes(np.float32), TINY.replace(epsilon_end=1)
        jaxrl.train(dqn, env=env, config=config, steps=60, eval_episodes=0, progress=False)
        assert env.illegal == 0

    def test_a_wrapper_that_changes_the_actions_hides_them(self):
        env = wrappers.TransformAction(Codes(), lambda action: action + 1, spaces.Discrete(2))
        assert not jaxrl.envs.spec_of(env).masked

    def test_an_actor_finds_the_mask_or_says_that_it_has_none(self):
        env = MaskInObservation()
        act = jaxrl.Actor(jaxrl.random_policy(env))
        shown = {"grid": [[1, 1], [1, 1]], "action_mask": [0, 0, 1]}
        assert {act(shown) for _ in range(20)} == {2}
        act = jaxrl.Actor(jaxrl.random_policy(Codes))
        with pytest.raises(TypeError, match="learned with action masks"):
            act(shown["grid"])
        with pytest.raises(ValueError, match=r"mask has shape \(2,\), but there are 3"):
            act(shown["grid"], mask=[1, 0])


def normalized(records=True):
    env = Counter(length=5, terminates=True)
    env = wrappers.TransformReward(env, lambda _: 1.0)
    return wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(env) if records else env)


class TestWrappers:
    @pytest.mark.parametrize(("kind", "mode"), [(None, None), *IN_PROCESS])
    def test_true_returns_are_reported(self, kind, mode):
        make = functools.partial(vector, kind, mode, [normalized] * 2) if kind else normalized
        (row,) = train_spy(make, steps=20, eval_every=20).history
        assert row["training/episode_return_mean"] == row["evaluation/return_mean"] == 5

    def test_statistics_that_would_be_lost_are_refused(self):
        with pytest.raises(ValueError, match="RecordEpisodeStatistics inside"):
            jaxrl.evaluate(wrappers.RecordEpisodeStatistics(normalized(False)), lambda _: 0)
        with pytest.raises(ValueError, match="RecordEpisodeStatistics inside"):
            train_spy(lambda: normalized(False))
        with pytest.raises(ValueError, match="NormalizeObservation, whose statistics"):
            train_spy(lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([Counter])))

    @pytest.mark.slow
    @pytest.mark.parametrize("kind", [None, "sync", "async"])
    def test_clipped_actions_keep_their_bounds(self, kind):
        env = vector(kind, "SameStep", [clipped_pendulum]) if kind else clipped_pendulum()
        assert jaxrl.envs.spec_of(env).action == jaxrl.Box(-2, 2, (1,))
        env.close()


def clipped_pendulum():
    return wrappers.TimeLimit(wrappers.ClipAction(gymnasium.make("Pendulum-v1")), 5)


class TestValues:
    @pytest.mark.slow
    def test_an_actor_reads_what_train_reads(self):
        policy = jaxrl.train(ppo, env=Days, config=TINY_PPO, steps=8, progress=False).policy(
            explore=True
        )
        forms = np.float32([3]), [3], 3.0, np.float64(3)
        chosen = [[act(form) for _ in range(20)] for form in forms for act in [jaxrl.Actor(policy)]]
        assert all(a == b for a, b in itertools.pairwise(chosen))
        assert jaxrl.Actor(lambda x: x @ np.ones(2))([1, 2]) == 3

    @pytest.mark.parametrize(
        ("space", "frame", "message"),
        [
            (jaxrl.Box(0, 255, (2, 2), np.uint8), np.full((2, 2), 0.5), "multiply it by 255"),
            (jaxrl.Box(0, 255, (2, 2), np.uint8), np.full((2, 2), 300), "such as 300"),
            (jaxrl.Box(0, 1, (2, 2)), np.full((2, 2), 200, np.uint8), "divide it by 255"),
            (jaxrl.Box(0, 1, (2, 2)), [1, 2, 3], r"shape \(3,\), expected \(2, 2\)"),
        ],
    )
    def test_an_actor_refuses_what_it_would_misread(self, space, frame, message):
        with pytest.raises(ValueError, match=message):
            jaxrl.Actor(jaxrl.random_policy(jaxrl.Spec(space, jaxrl.Discrete(2))))(frame)

    def test_values_that_are_not_finite_are_named(self):
        with pytest.raises(ValueError, match="the env's reward is -inf"):
            jaxrl.evaluate(wrappers.TransformReward(Days(), lambda _: -np.inf), lambda _: 0)
        blind = wrappers.TransformObservation(Days(), lambda _: np.nan, None)
        with pytest.warns(RuntimeWarning, match="observation has the value nan"):
            jaxrl.evaluate(blind, lambda _: 0)


class Lives(gymnasium.Wrapper):
    """Ends an episode at every step, and resets the game only when that is over."""

    is_over = True

    def reset(self, **options):
        if self.is_over:
            self.last = self.env.reset(**options)
        return self.last

    def step(self, action):
        seen, reward, self.is_over, _, info = self.env.step(action)
        return seen, reward, True, False, info


class TestOddEnvs:
    def test_a_games_return_is_not_taken_for_a_lifes(self):
        game = wrappers.TransformReward(Days(), lambda _: 1.0)
        game.unwrapped.day = 1
        env = Lives(wrappers.RecordEpisodeStatistics(game))
        with pytest.warns(RuntimeWarning, match="an episode ended without"):
            assert jaxrl.evaluate(env, lambda _: 0, episodes=6).returns.tolist() == [1] * 6

    def test_a_subclass_of_a_wrapper_is_refused(self):
        class Scaled(wrappers.NormalizeReward): ...

        with pytest.raises(ValueError, match="NormalizeReward"):
            jaxrl.evaluate(Scaled(days()), lambda _: 0, episodes=1)

    def test_a_method_that_needs_arguments_gives_no_masks(self):
        class Game(Days):
            def action_masks(self, player): ...

        assert jaxrl.collect(Game, lambda _: 0, episodes=1).mask is None

    def test_floats_for_bytes(self):
        actor = jaxrl.Actor(
            jaxrl.random_policy(jaxrl.Spec(jaxrl.Box(0, 255, (2, 2), np.uint8), jaxrl.Discrete(1)))
        )
        assert actor(np.full((2, 2), 127.5)) == 0
        with pytest.warns(RuntimeWarning, match="if it is a frame, multiply it by 255"):
            actor(np.eye(2))

    @pytest.mark.slow
    def test_a_nan_to_act_on_stops_training_before_it_is_stored(self, tmp_path):
        def train(bad_day):
            def blind():
                return wrappers.TransformObservation(
                    days(), lambda day: np.where(day == bad_day, np.float32("nan"), day), None
                )

            options = {"steps": 21, "eval_every": 21, "eval_episodes": 0, "progress": False}
            options["allow_edits"] = True
            return jaxrl.train(dqn, env=blind, config=TINY, out=tmp_path, **options)

        with pytest.raises(ValueError, match=r"observation has the value nan.*mend the env"):
            train(4)
        assert 0 < jaxrl.load(tmp_path).steps < 21
        assert (train(-1).steps, train(-1).history[-1]["diverged"]) == (21, 0)

    @pytest.mark.slow
    def test_data_without_masks_trains_for_an_env_with_them(self):
        class Masked(Days):
            def action_masks(self):
                return np.ones(self.action_space.n, bool)

        data = jaxrl.collect(Days, lambda _: 0, episodes=3)
        options = {"config": TINY, "steps": 2, "eval_episodes": 0, "progress": False}
        assert jaxrl.train(dqn, data=data, env=Masked, **options).steps == 2
        assert jaxrl.train(dqn, prefill=data, env=Masked, **options).steps == 2
