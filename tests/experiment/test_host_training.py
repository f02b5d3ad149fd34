"""`train` in gymnasium envs."""

import contextlib
import functools
import os
import pathlib
import shutil
from unittest import mock

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.toy_text import TaxiEnv
from gymnasium.vector import VectorWrapper

import jaxrl
from jaxrl import cli
from jaxrl.algorithms import dqn, ppo, sac, tuning
from jaxrl.data.files import memory
from jaxrl.envs import TimeLimit
from jaxrl.envs.host.env_sources import open_envs
from jaxrl.experiment.engine import driver, resolution
from jaxrl.experiment.engine.devices import Devices
from jaxrl.experiment.storage import descriptions
from jaxrl.loops.host import calls, online
from tests import probes
from tests.gym_probes import VECTOR_KINDS, Counter, Nested, counters, vector
from tests.helpers import (
    RAW,
    TINY,
    assert_close,
    assert_identical,
    member,
    timeless,
    train,
    watching,
)
from tests.probes import spy

SAMPLE = pathlib.Path(__file__).parents[1] / "samples" / "run-v1-gymnasium"
SAMPLE_ACTION = [-0.88668334]  # What its policy gave when it was saved.


def train_spy(env=Counter, **options):
    return jaxrl.train(spy, **{"env": env, "steps": 12, "progress": False} | options)


@pytest.fixture
def last_buffer(monkeypatch):
    """A function that gives the first seed's buffer, as the latest `train` left it."""
    carries, save = [], driver.Driver.save
    monkeypatch.setattr(
        driver.Driver, "save", lambda self: (carries.append(self._runners.carry()), save(self))
    )
    return lambda: member(carries[-1].buffer, 0)


def stored_rows(stored):
    return jaxrl.data.ReplayBuffer(1, 1).gather(stored, np.arange(stored.size))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"num_envs": 2, "warmup": 3, "update_every": 2, "num_updates": 3}], ids=str
)
def test_the_schedule_and_the_history_are_those_of_a_functional_env(settings):
    hosted, functional = (
        train_spy(env, eval_every=8, **settings)
        for env in (Counter, TimeLimit(probes.Counter(), 3))
    )
    np.testing.assert_equal(timeless(hosted.history), timeless(functional.history))
    assert_identical(hosted.state, functional.state)


@pytest.mark.parametrize(
    ("kind", "mode"), [k for k in VECTOR_KINDS if k[0] != "async" or k[1] == "NextStep"]
)
def test_every_autoreset_mode_stores_the_same_rows(kind, mode, last_buffer):
    env = counters(kind, mode)
    (row,) = train_spy(env, steps=26, eval_every=26, eval_episodes=2).history
    env.close()
    rows = stored_rows(last_buffer())
    place = np.stack(np.divmod(np.arange(13)[:, None], [[2, 3]]), axis=-1).reshape(26, 2)
    np.testing.assert_array_equal(rows.observation["place"], place)
    np.testing.assert_array_equal(rows.next_observation["place"], place + np.array([[0, 1]]))
    assert (row["updates"], row["episodes"]) == (13, 6 + 4)
    assert row["training/episode_return_mean"] == pytest.approx((6 * 3 + 4 * 6) / 10)


@pytest.fixture
def called():
    """The names of a host run's compiled calls, as a growing list. An update is one of its own."""
    names = []

    def note(name, *arguments):
        names.append("update" if arguments[-2] is True else name)

    with contextlib.ExitStack() as stack:
        for name in ("act", "store", "turn"):
            stack.enter_context(watching(getattr(calls, name), functools.partial(note, name)))
        yield names


def test_each_step_of_all_seeds_is_one_call_and_a_second_run_compiles_nothing(called, compilations):
    train_spy(seeds=2)
    called.clear(), compilations.clear()
    train_spy(seed=3, seeds=2, steps=50, config=spy.Config(scale=2.0))
    assert (called, compilations) == (["act"] + ["update"] * 50, [])


def test_nor_does_a_second_run_trace_the_policy_for_its_shapes():
    options = {"env": "FrozenLake-v1", "steps": 30, "eval_episodes": 0}
    train(**options)
    with mock.patch.object(calls, "blank_turn", side_effect=AssertionError):
        train(seed=3, **options)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [1, 2])
def test_no_call_copies_the_buffer(seeds):
    programs = {}

    def note(jitted, *arguments):
        if (kind := (len(arguments), arguments[-2] is True)) not in programs:
            programs[kind] = jitted.lower(*arguments).compile().memory_analysis()

    config = TINY.replace(buffer_size=100_000)
    env = functools.partial(gymnasium.make, "CartPole-v1")
    with watching(calls.act, note), watching(calls.turn, note):
        train(env=env, config=config, seeds=seeds, steps=50, eval_episodes=0)
    assert len(programs) == 3
    assert max(program.temp_size_in_bytes for program in programs.values()) < 100_000


class TestTurnsThatOnlyCollect:
    config = ppo.Config(hidden=(8,), rollout_steps=8, epochs=1, minibatches=1)

    def train(self, **options):
        options = {"steps": 40, "eval_every": 40, "eval_episodes": 0, "warmup": 3} | options
        env = functools.partial(gymnasium.make, "CartPole-v1")
        return jaxrl.train(
            ppo, env=env, config=self.config, progress=False, **{"num_envs": 1} | options
        )

    def test_they_only_act_and_their_rows_go_over_together(self, called, monkeypatch):
        monkeypatch.setattr(driver, "_FIRST_TURNS", 100)
        self.train(warmup=0, steps=16)
        assert called == ["act"] + (["act"] * 6 + ["store", "act", "update"]) * 2

    @pytest.mark.slow
    def test_holding_rows_back_changes_nothing(self, monkeypatch):
        held, split = self.train(), self.train(eval_every=3)
        assert_identical(held.state, split.state)
        monkeypatch.setattr(online, "_LEAST_HELD", 100)
        at_once = self.train()
        assert_close(held.state, at_once.state)
        assert held.latest[0]["episodes"] == at_once.latest[0]["episodes"] > 0


def test_a_state_with_no_key_trains_past_the_first_block_of_keys():
    """The carry's key is then its only small uint32 array, which is donated as it is."""
    config = spy.Config(buffer_size=1000)
    assert train_spy(config=config, steps=300, eval_episodes=0).state.observed.tolist() == [300]


class Endless(Counter):
    observation_space = spaces.Discrete(1, start=5)

    def show(self):
        return 5

    def step(self, action):
        shown, _, *rest = super().step(action)
        return shown, float(action == -1), *rest


@pytest.mark.slow
@pytest.mark.parametrize(("length", "terminates", "value"), [(5, False, 10), (1, True, 1)])
def test_a_time_limit_is_not_an_ending_wherever_discrete_starts(length, terminates, value):
    config = TINY.replace(
        learning_rate=0.03, decay_updates=2000, discount=0.9, epsilon_end=1.0, batch_size=32, **RAW
    )
    arguments = length, terminates, spaces.Discrete(2, start=-1)
    env = Endless(*arguments)
    run = train(
        env=env, config=config, steps=2000, eval_every=2000, eval_env=lambda: Endless(*arguments)
    )
    values = dqn.q_values(member(run.state, 0), 5)
    np.testing.assert_allclose(values, [value, value - 1], atol=0.05)
    assert set(env.actions) == {-1, 0}
    assert run.latest[0]["evaluation/return_mean"] == length


@pytest.mark.slow
def test_no_action_is_illegal_and_a_run_with_images_opens_without_its_env(tmp_path, last_buffer):
    env = Nested(5, masked=True)
    run = train(env=env, warmup=50, out=tmp_path)
    assert len(env.actions) == 200
    assert all(action != t % 5 % 3 for t, action in enumerate(env.actions))
    assert stored_rows(last_buffer()).observation["image"].dtype == np.uint8
    loaded = jaxrl.load(tmp_path)
    assert_identical(loaded.state, run.state)
    assert (loaded.state.spec, loaded.env) == (run.state.spec, None)
    assert jaxrl.load(tmp_path, env=env).env is env
    with pytest.raises(ValueError, match="masked was True, and is now False"):
        train(env=Nested(5), warmup=50, out=tmp_path, steps=400)


class TestContinuousActions:
    config = sac.Config(hidden=(8,), batch_size=4, buffer_size=50)

    @pytest.mark.slow
    def test_warm_up_and_the_policy_both_act_in_the_envs_units(self):
        env = Counter(action_space=spaces.Box(np.float32([0, -3]), np.float32([10, -1])))
        jaxrl.train(
            sac, env=env, config=self.config, steps=400, warmup=200, eval_episodes=0, progress=False
        )
        assert all(map(env.action_space.contains, env.actions))
        for actions in np.split((np.array(env.actions) - [0, -3]) / [10, 2], 2):
            assert (actions.min(axis=0) < 0.1).all()
            assert (actions.max(axis=0) > 0.9).all()

    def test_infinite_bounds_are_refused(self, compilations):
        env = Counter(action_space=spaces.Box(-np.inf, 1, (1,)))
        with pytest.raises(ValueError, match="sac's actions need finite bounds"):
            jaxrl.train(sac, env=env, config=self.config, steps=10)
        assert compilations == []

    @pytest.mark.slow
    def test_the_committed_sample_opens_whole_and_continues(self, tmp_path):
        run = jaxrl.load(shutil.copytree(SAMPLE, tmp_path / "run"))
        action = jaxrl.Actor(run.policy())(np.float32([0.6, 0.8, -1.0]))
        np.testing.assert_allclose(action, SAMPLE_ACTION, rtol=1e-5)
        env = gymnasium.make("Pendulum-v1", max_episode_steps=10)
        longer = jaxrl.train(
            sac, env=env, config=run.config, episodes=4, out=run.out, progress=False
        )
        assert [row["step"] for row in longer.history] == [10, 20, 30, 40]
        np.testing.assert_equal(longer.history[:3], run.history)


class TestSeeds:
    @pytest.mark.slow
    def test_a_seed_gets_the_same_draws_alone_and_among_others_however_it_is_evaluated(self):
        env = functools.partial(gymnasium.make, "CartPole-v1")
        together, alone = train(env=env, seed=5, seeds=2), train(env=env(), seed=6, eval_every=30)
        assert_close(member(together.state, 1), member(alone.state, 0))
        key = "training/train_loss_mean"
        assert together.latest[0][key] != together.latest[1][key]
        assert (
            together.latest[1]["evaluation/return_mean"]
            == alone.latest[0]["evaluation/return_mean"]
        )

    def test_each_env_gets_its_own_seed_and_another_on_resuming(self, tmp_path):
        made = []

        def make():
            made.append(Counter())
            return made[-1]

        for steps in (12, 24):
            train_spy(make, seeds=2, num_envs=2, steps=steps, eval_episodes=0, out=tmp_path)
        assert len({seed for env in made for seed in env.seeds}) == len(made) == 8
        assert [env.closed for env in made] == [1] * 8

    def test_one_that_waits_for_its_envs_holds_no_other_up(self):
        """A wrapped vector env spends a step on each reset, and the seeds' come at other steps."""

        def run(*lengths):
            made = iter(lengths)

            def make():
                own = functools.partial(Counter, next(made))
                return VectorWrapper(vector("sync", "NextStep", [own]))

            return train_spy(make, seeds=len(lengths), eval_episodes=0, eval_every=12)

        both = run(2, 5)
        for i, length in enumerate((2, 5)):
            assert both.latest[i]["episodes"] == 12 // length
            assert_close(member(both.state, i), member(run(length).state, 0))

    def test_a_policys_memory_stays_while_another_seed_waits(self):
        class Counting(jaxrl.Policy):
            def initial_memory(self):
                return 0

            def act(self, memory, key, timestep):
                return memory + 1, memory, 0.0

        class Remembering(probes.Spy):
            def policy(self, state, *, explore=False):
                return Counting()

        envs = [Counter(length, action_space=spaces.Discrete(9)) for length in (2, 5)]
        made = (VectorWrapper(vector("sync", "NextStep", [lambda env=env: env])) for env in envs)
        options = {"seeds": 2, "steps": 10, "eval_episodes": 0, "progress": False}
        jaxrl.train(Remembering(), env=made.__next__, **options)
        assert [env.actions for env in envs] == [[0, 1] * 5, [0, 1, 2, 3, 4] * 2]

    def test_those_that_were_saved_at_different_steps_resume(self, tmp_path, monkeypatch):
        """As seeds on several devices may be, after an error."""
        fails_at = iter([None, 7])
        monkeypatch.setattr(Devices, "by_device", Devices.apart)
        with pytest.raises(ZeroDivisionError):
            train_spy(
                lambda: Counter(fails_at=next(fails_at)), seeds=2, eval_episodes=0, out=tmp_path
            )
        monkeypatch.undo()
        assert np.ptp(jaxrl.load(tmp_path, algorithm=spy).state.observed) > 0
        assert train_spy(seeds=2, eval_episodes=0, out=tmp_path).state.observed.tolist() == [12, 12]

    def test_one_env_cannot_serve_twice(self):
        env = Counter()
        with pytest.raises(ValueError, match="seeds is 2, which takes more than one env"):
            train_spy(env, seeds=2)
        with pytest.raises(ValueError, match="needs an eval_env that is not trained in"):
            train_spy(env, eval_env=env)


class TestWhenTheEnvRaises:
    def test_progress_is_saved_envs_are_closed_and_the_traceback_survives(self, tmp_path):
        fails_at = iter([None, 7, None, None])
        made = []

        def make():
            made.append(Counter(fails_at=next(fails_at)))
            return made[-1]

        with pytest.raises(ZeroDivisionError, match="the simulator broke") as raised:
            train_spy(make, seeds=2, eval_every=5, out=tmp_path)
        assert raised.traceback[-1].name == "step"
        assert [env.closed for env in made] == [1, 1, 1, 1]
        assert jaxrl.load(tmp_path, algorithm=spy).state.observed.tolist() == [7, 7]

        resumed = train_spy(seeds=2, eval_every=5, out=tmp_path)
        assert [(r["step"], r["updates"]) for r in resumed.history[1::2]] == [
            (5, 5),
            (10, 10),
            (12, 12),
        ]
        assert resumed.history[3]["training/train_loss_mean"] == np.mean([6, 7, 8, 9, 10])

    def test_the_callers_env_is_closed_too_and_a_failure_to_close_hides_nothing(self):
        class Stuck(Counter):
            def close(self):
                super().close()
                raise OSError

        env, eval_env = Stuck(), Stuck(fails_at=2)
        with pytest.raises(ZeroDivisionError):
            train_spy(env, eval_env=eval_env)
        assert env.closed == eval_env.closed == 1

    @pytest.mark.parametrize("method", ["__init__", "reset"])
    def test_the_command_line_shows_the_traceback(self, monkeypatch, method):
        monkeypatch.setattr(TaxiEnv, method, lambda _, seed=None, options=None, **k: int("x"))
        with pytest.raises(ValueError, match="invalid literal"):
            cli.main(["train", "dqn", "--env", "Taxi-v4"])


@pytest.mark.parametrize("kind", ["sync", "async", "native"])
def test_a_vector_env_with_other_arguments_cannot_resume_a_run(kind):
    def described(limit):
        make = functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=limit)
        native = gymnasium.make_vec("CartPole-v1", max_episode_steps=limit)
        with open_envs(
            lambda: native if kind == "native" else vector(kind, "SameStep", [make])
        ) as envs:
            return descriptions.describe_env(envs)

    assert list(descriptions.differences(first := described(5), described(7))) == [
        "settings.max_episode_steps was 5, and is now 7"
    ]
    assert first["name"] == "CartPole-v1"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the run ended before")
def test_no_n_step_window_crosses_the_reset_of_a_resumed_run(tmp_path, last_buffer):
    config = TINY.replace(n_step=3, discount=0.5, replay="prioritized")
    for steps in (2, 6):
        run = train(env=Counter(9), config=config, steps=steps, eval_episodes=0, out=tmp_path)
    windows = dqn.buffer(config, run.state.spec).gather(last_buffer(), np.arange(3))
    assert windows.reward.tolist() == [1 + 2 / 2, 2, 1 + 2 / 2 + 3 / 4]


@pytest.mark.slow
def test_an_id_gets_the_tuned_number_of_envs(monkeypatch):
    preset = jaxrl.algorithms.Tuned(TINY, steps=12, loop={"num_envs": 3})
    monkeypatch.setattr(resolution.tuning, "table_for", lambda algorithm, id: preset)
    run = jaxrl.train(dqn, env="Taxi-v4", eval_episodes=0, eval_every=12, progress=False)
    assert run.latest[0]["updates"] == 3  # Four turns, the first of which gives no whole batch.


class TestEvalEnv:
    @pytest.mark.slow
    def test_it_may_be_of_the_other_kind(self):
        short = functools.partial(jaxrl.envs.make, "CartPole-v1", max_episode_steps=3)
        for env, eval_env in [("CartPole-v1", short("gymnasium")), (short("gymnasium"), short())]:
            assert train(env=env, eval_env=eval_env).latest[0]["evaluation/length_mean"] == 3

    def test_without_one_an_env_of_the_users_own_is_not_copied(self, capsys):
        assert "evaluation/return_mean" not in train_spy(Counter()).latest[0]
        assert "Not evaluating" in capsys.readouterr().err

    def test_it_must_suit_the_policy(self, tmp_path):
        with pytest.raises(ValueError, match=r"eval_env has Spec.*but env has"):
            train(eval_env="Acrobot-v1", out=tmp_path / "run")
        assert os.listdir(tmp_path) == []

    def test_an_endless_episode_is_cut_with_a_warning(self):
        with pytest.warns(RuntimeWarning, match="cut an episode at eval_max_steps = 4") as got:
            run = train_spy(lambda: Counter(-1), eval_max_steps=4)
        assert run.latest[0]["evaluation/return_mean"] == 10
        assert [warning.filename for warning in got] == [__file__]


@pytest.mark.thorough
def test_it_trains_in_64_bit_mode():
    with jax.enable_x64(True):
        run = train(env=Nested, config=TINY.replace(n_step=2, replay="prioritized"), steps=20)
    assert np.isfinite(run.latest[0]["training/train_loss_mean"])


@pytest.mark.slow
def test_a_run_keeps_its_settings_when_its_env_gains_tuned_ones(tmp_path, monkeypatch):
    options = {"env": "FrozenLake-v1", "out": tmp_path, "eval_episodes": 0, "progress": False}
    before = jaxrl.train(dqn, steps=70, **options)
    monkeypatch.setitem(tuning.tables.DQN, "FrozenLake-v1", (9, {"num_envs": 2}, {"hidden": (3,)}))
    after = jaxrl.train(dqn, steps=80, **options)
    assert (after.steps, after.config) == (80, before.config)


@pytest.mark.slow
def test_a_run_keeps_its_settings_and_budget_when_the_tuned_ones_change(tmp_path, monkeypatch):
    options = {"env": "FrozenLake-v1", "out": tmp_path, "eval_episodes": 0, "progress": False}
    monkeypatch.setitem(tuning.tables.DQN, "FrozenLake-v1", (160, {}, {"discount": 0.5}))
    before = jaxrl.train(dqn, callbacks=[lambda run: run.steps >= 80], **options)
    monkeypatch.setitem(tuning.tables.DQN, "FrozenLake-v1", (9, {"num_envs": 2}, {"hidden": (3,)}))
    after = jaxrl.train(dqn, **options)
    assert (before.steps, after.steps, after.config) == (80, 160, before.config)


@pytest.mark.slow
def test_only_a_run_that_is_saved_needs_room_for_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 10**8)
    monkeypatch.setattr(online, "_MOST_COPIED_BYTES", 0)
    config = TINY.replace(buffer_size=2_000_000)  # Of 36 bytes each.
    with pytest.raises(ValueError, match="with a checkpoint's copy"):
        train(env=Counter(), config=config, out=tmp_path)
    assert train(env=Counter(), config=config).steps == 200
