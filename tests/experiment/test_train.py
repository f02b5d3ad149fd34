import json
import math
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import dqn, sac, tuned
from jaxrl.envs import TimeLimit
from jaxrl.envs.registry import BUILT_IN
from jaxrl.experiment.engine import compiled, driver
from tests import probes
from tests.helpers import TINY, assert_close, assert_identical, member, timeless, train, watching
from tests.probes import spy

COUNTER = TimeLimit(probes.Counter(), 3)


def train_spy(**options):
    return jaxrl.train(spy, **{"env": COUNTER, "steps": 12, "progress": False} | options)


def stop_at(step):
    return lambda run: run.steps >= step


class TestHistory:
    def test_rows_hold_what_a_plain_count_gives(self):
        first, second = train_spy(eval_every=8).history
        assert timeless([second]) == [
            {
                "step": 12,
                "seed": 0,
                "updates": 12,
                "episodes": 4,
                "diverged": 0,
                "training/train_loss_mean": 10.5,
                "training/train_loss_std": pytest.approx(np.std([9, 10, 11, 12])),
                "training/odd": 11,
                "training/odd_mean": 10,
                "training/episode_return_mean": 6,
                "training/episode_return_std": 0,
                "training/episode_length_mean": 3,
                "training/episode_length_std": 0,
                "evaluation/return_mean": 6,
                "evaluation/return_std": 0,
                "evaluation/length_mean": 3,
                "evaluation/length_std": 0,
            }
        ]
        assert second["time/steps_per_second"] == pytest.approx(4 / second["time/training"])
        spent = second["time/training"] + second["time/evaluation"]
        assert second["time/total"] >= first["time/total"] + spent
        assert first["time/compile"] > 0 == second["time/compile"]

    def test_the_file_is_strict_json_and_equals_the_memory(self, tmp_path):
        run = train_spy(eval_every=1, warmup=3, seeds=2, out=tmp_path)
        lines = (tmp_path / "history.jsonl").read_text().splitlines()
        assert json.loads(lines[0], parse_constant=pytest.fail)["training/train_loss_mean"] is None
        assert math.isnan(run.history[0]["training/train_loss_mean"])
        np.testing.assert_equal(jaxrl.load(tmp_path).history, run.history)

    @pytest.mark.parametrize(
        ("eval_every", "steps"), [(10, [14, 21, 35]), (1, [7, 14, 21, 28, 35])]
    )
    def test_iterations_are_rounded_up_to_whole_steps_of_the_envs(self, eval_every, steps):
        run = train_spy(steps=30, num_envs=7, eval_every=eval_every)
        assert [row["step"] for row in run.history] == steps
        assert run.state.observed.tolist() == [run.steps] == [35]

    def test_evaluation_does_not_explore_and_does_not_touch_training(self):
        often, never = train(eval_every=30), train(eval_episodes=0)
        assert_identical(often.state, never.state)
        assert not any(key.startswith("evaluation/") for key in never.history[0])
        # An untrained network pushes one way, and falls sooner than random actions do.
        frozen = train(config=TINY.replace(learning_rate=0, epsilon_end=1.0)).latest[0]
        assert frozen["evaluation/return_mean"] < 11 < frozen["training/episode_return_mean"]


def test_sizes_may_be_numpy_integers(tmp_path):
    train_spy(steps=np.int64(12), eval_every=np.int64(8), num_envs=np.int64(1), out=tmp_path)
    assert [row["step"] for row in jaxrl.load(tmp_path).history] == [8, 12]


@pytest.mark.slow
def test_it_trains_in_64_bit_mode():
    with jax.enable_x64(True):
        run = train(config=TINY.replace(epsilon_hold=2), warmup=4)
    assert run.state.params["0"]["kernel"].dtype == np.float32
    assert np.isfinite(run.latest[0]["training/train_loss_mean"])


class TestSeeds:
    def test_a_seed_trains_the_same_alone_and_among_others(self):
        together, alone = train(seed=5, seeds=2), train(seed=6)
        assert (together.seeds, alone.seeds) == ([5, 6], [6])
        assert alone.state.updates.shape == (1,)
        assert_close(member(together.state, 1), member(alone.state, 0))
        assert_close(together.policy(seed=6), alone.policy())
        assert_identical(together.policy(), together.policy(seed=5))
        losses = [row["training/train_loss_mean"] for row in together.latest + alone.latest]
        assert losses[0] != pytest.approx(losses[1])
        assert losses[1] == pytest.approx(losses[2], rel=1e-5)
        with pytest.raises(ValueError, match=r"seed must be one of this run's, \[5, 6\]"):
            together.policy(seed=0)

    def test_other_seeds_rates_physics_and_lengths_compile_nothing(self, compilations):
        train()
        compilations.clear()
        env = jaxrl.envs.make("CartPole-v1", gravity=5)
        train(seed=9, steps=77, env=env, config=TINY.replace(learning_rate=0.02, discount=1))
        assert compilations == []

    def test_the_callers_arrays_are_not_consumed(self):
        rate = jnp.float32(0.01)
        train(config=TINY.replace(learning_rate=rate))
        assert not rate.is_deleted()


class TestHooks:
    def test_evaluators_get_each_seeds_state_and_a_key_of_their_own(self):
        evaluators = {
            "a": lambda state, key: jax.random.uniform(key),
            "b": lambda state, key: {"draw": jax.random.uniform(key), "seen": state.observed},
        }
        history = train_spy(seeds=2, eval_every=6, evaluators=evaluators).history
        assert [row["evaluation/seen"] for row in history] == [6, 6, 12, 12]
        assert len({row[f"evaluation/{name}"] for row in history for name in ("a", "draw")}) == 8
        alone = train_spy(seed=1, eval_every=6, evaluators={"b": evaluators["b"]})
        assert alone.latest[0]["evaluation/draw"] == history[-1]["evaluation/draw"]

    @pytest.mark.parametrize(
        ("result", "message"),
        [
            (np.ones(3), "must return a number"),
            (None, "must return a number"),
            ({"return_mean": 1}, "taken"),
        ],
    )
    def test_a_bad_evaluator_is_named(self, result, message):
        with pytest.raises((TypeError, ValueError), match=rf"evaluators\['mine'\].*{message}"):
            train_spy(evaluators={"mine": lambda state, key: result})

    def test_callbacks_may_keep_what_they_see_and_may_stop_the_run(self):
        seen = []
        run = train_spy(eval_every=2, callbacks=[lambda run: "ignored", stop_at(6), seen.append])
        assert [(len(r.history), r.steps, r.state.updates.item()) for r in seen] == [
            (1, 2, 2),
            (2, 4, 4),
            (3, 6, 6),
        ]
        assert run.steps == 6

    def test_the_bar_shows_progress_and_the_return(self, capsys):
        train_spy(progress=True)
        last = capsys.readouterr().err.split("\r")[-1]
        assert "100%" in last
        assert "return 6.0" in last
        train_spy(progress=False)
        assert capsys.readouterr() == ("", "")


class TestWarnings:
    @pytest.mark.slow
    def test_running_past_a_rate_that_ends_at_zero(self):
        config = TINY.replace(decay_updates=150)
        with pytest.warns(
            RuntimeWarning, match="reached 0 after config.decay_updates = 150"
        ) as got:
            train(config=config, eval_every=20)
        assert [warning.filename for warning in got] == [sys.modules[train.__module__].__file__]
        train(config=config, steps=150)
        train(config=config.replace(decay_to=0.1))

    def test_a_seed_that_diverges(self):
        with pytest.warns(RuntimeWarning, match="seed 4 diverged.* at step 100"):
            train(seed=4, config=TINY.replace(learning_rate=1e30))


class TestTunedSettings:
    @pytest.mark.slow
    def test_they_are_used_and_announced_unless_they_are_turned_off(self, capsys):
        run = train(config={"hidden": (8,)}, tuned=True, steps=1000, eval_every=1000)
        assert (run.config.hidden, run.config.n_step) == ((8,), 20)
        assert 100 < run.latest[0]["updates"] <= run.config.decay_updates + 1 < 115
        assert (
            "tuned settings for CartPole-v1: warmup=100, update_every=8" in capsys.readouterr().err
        )
        assert train().latest[0]["updates"] == 200 - TINY.batch_size + 1
        assert "tuned" not in capsys.readouterr().err

    def test_every_built_in_env_has_them_for_the_algorithm_that_can_play_it(self):
        for id in BUILT_IN:
            is_discrete = isinstance(jaxrl.envs.make(id).spec.action, jaxrl.Discrete)
            if id in ("jaxrl/CartPoleNoVelocity-v0", "jaxrl/Cue-v0"):
                assert tuned(jaxrl.algorithms.ppo, id).config.memory
            else:
                assert (tuned(dqn, id) is not None) == is_discrete == (tuned(sac, id) is None)
        assert tuned(spy, "CartPole-v1") is None


class TestResuming:
    @pytest.mark.parametrize("seeds", [1, 2])
    def test_a_stopped_run_resumes_and_a_finished_one_continues_bit_for_bit(self, tmp_path, seeds):
        whole = train(steps=400, seeds=seeds)
        assert train(seeds=seeds, out=tmp_path, callbacks=[stop_at(100)]).steps == 100
        assert train(seeds=seeds, out=tmp_path).steps == 200
        parts = train(steps=400, seeds=seeds, out=tmp_path)
        assert_identical(parts.state, whole.state)
        np.testing.assert_equal(timeless(parts.history), timeless(whole.history))
        assert os.listdir(tmp_path / "checkpoints") == [str(400 * seeds)]
        times = [row["time/total"] for row in parts.history]
        assert times == sorted(times)

        for steps in (400, 300):
            again = train(steps=steps, seeds=seeds, out=tmp_path)
            assert_identical(again.state, whole.state)
            np.testing.assert_equal(again.history, parts.history)

    def test_rows_past_the_checkpoint_are_made_again_and_not_doubled(self, tmp_path, monkeypatch):
        def die(run):
            if run.steps == 200:
                monkeypatch.setattr(driver.Driver, "save", lambda self: None)
                raise SystemExit

        with pytest.raises(SystemExit):
            train(steps=300, out=tmp_path, checkpoint_every=130, callbacks=[die])
        monkeypatch.undo()
        with (tmp_path / "history.jsonl").open("a") as file:
            file.write('{"step": 30')
        (tmp_path / "checkpoints" / ".300.1a2b.tmp").mkdir()
        assert jaxrl.load(tmp_path).steps == 130

        resumed, whole = train(steps=300, out=tmp_path), train(steps=300)
        assert_identical(resumed.state, whole.state)
        np.testing.assert_equal(timeless(jaxrl.load(tmp_path).history), timeless(whole.history))

    def test_an_error_in_an_evaluator_loses_nothing(self, tmp_path):
        with pytest.raises(ZeroDivisionError):
            train(out=tmp_path, evaluators={"broken": lambda state, key: 1 / 0})
        assert jaxrl.load(tmp_path).steps == 100
        np.testing.assert_equal(timeless(train(out=tmp_path).history), timeless(train().history))

    def test_ctrl_c_inside_a_compiled_call_loses_nothing(self, tmp_path, request):
        # A process started in the background ignores the signal.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

        def interrupt(jitted, loop, carry, length, *others):
            if length:
                signal.raise_signal(signal.SIGINT)

        with watching(compiled.advance, interrupt), pytest.raises(KeyboardInterrupt):
            train(out=tmp_path)
        assert 0 < jaxrl.load(tmp_path).steps < 100
        np.testing.assert_equal(timeless(train(out=tmp_path).history), timeless(train().history))

    def test_the_first_call_after_a_quick_warmup_is_short(self):
        lengths = []
        with watching(compiled.advance, lambda *x: lengths.append(x[3])):
            train_spy(steps=6000, eval_every=6000, warmup=5000)
        assert lengths[np.cumsum(lengths).tolist().index(5000) + 1] == 8

    def test_other_settings_are_refused_with_the_differences(self, tmp_path):
        train(out=tmp_path)
        before = (tmp_path / "history.jsonl").read_text()
        env = jaxrl.envs.make("CartPole-v1", max_episode_steps=9)
        with pytest.raises(ValueError, match="other settings") as refusal:
            train(out=tmp_path, config=TINY.replace(discount=0.5), env=env, num_envs=2, seed=1)
        assert str(refusal.value).splitlines()[1:] == [
            "  config.discount was 0.99, and is now 0.5",
            "  env.settings.max_episode_steps was 500, and is now 9",
            "  loop.num_envs was 1, and is now 2",
            "  seeds was [0], and is now [1]",
        ]
        assert (tmp_path / "history.jsonl").read_text() == before

    def test_files_that_are_not_a_run_are_left_alone(self, tmp_path):
        (tmp_path / "history.jsonl").write_text("mine")
        with pytest.raises(FileExistsError, match=r"history\.jsonl but no run\.json"):
            train(out=tmp_path)
        with pytest.raises(NotADirectoryError, match="out must be a folder"):
            train(out=tmp_path / "history.jsonl")
        assert (tmp_path / "history.jsonl").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": None}, "give steps= or episodes="),
        ({"steps": 0}, "steps must be at least 1"),
        ({"steps": 1e5}, "steps must be an integer"),
        ({"steps": 2**31}, "steps would take the loop to vector step 2147483648"),
        ({"seeds": [1, 2]}, "seeds must be an integer"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"seed": 2**31 - 1, "seeds": 2}, "seed must be at most"),
        ({"num_envs": 0}, "num_envs"),
        ({"eval_every": 0}, "eval_every"),
        ({"eval_episodes": -1}, "eval_episodes"),
        ({"evaluators": [print]}, "evaluators must map names to functions"),
        ({"callbacks": print}, "callbacks must be a list"),
        ({"checkpoint_every": 5, "out": None}, "checkpoint_every needs out"),
        ({"out": 5}, "out must be a path"),
        ({"config": sac.Config()}, "config must be an instance"),
        ({"config": {"gamma": 0.9}}, "did you mean 'discount'"),
        (
            {"config": TINY.replace(discount=np.array([0.5, 0.9]))},
            "config.discount must be one number",
        ),
        ({"env": "Cartpole-v1"}, "built in are Acrobot-v1, CartPole-v1"),
        ({"env": "Pendulum-v1"}, "dqn needs Discrete actions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named_before_anything_is_compiled_or_written(
    options, message, tmp_path, compilations
):
    with pytest.raises((TypeError, ValueError), match=message):
        train(**{"out": tmp_path / "run"} | options)
    assert compilations == []
    assert os.listdir(tmp_path) == []
