"""Nothing is lost, and nothing broken is handed out."""

import os
import signal
import stat
import subprocess
import sys
import threading
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import cli, loggers
from jaxrl.algorithms import bc, dqn, ppo
from jaxrl.cli import compile_cache
from jaxrl.experiment.engine import devices
from jaxrl.experiment.history.best import is_cost
from jaxrl.experiment.storage import checkpoints
from tests.gym_probes import Counter
from tests.helpers import TINY, TINY_BC, TINY_PPO, assert_identical, train, vector_spec


class Spike(jaxrl.Settings):
    """Its tenth step shows `seen` and earns `paid`."""

    seen: float = 0.0
    paid: float = 0.0
    spec = vector_spec(1, 2)

    def reset(self, key):
        return jnp.int32(0), jaxrl.TimeStep(jnp.zeros(1))

    def step(self, key, time, action):
        seen, paid = (jnp.where(time == 9, x, 0.1 * time) for x in (self.seen, self.paid))
        return time + 1, jaxrl.TimeStep(seen[None], paid, time == 19)


def python(*arguments, check=True, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=check, **options)


@pytest.fixture(scope="module")
def data():
    return jaxrl.collect("CartPole-v1", lambda seen: (seen[3] > 0).astype(int), episodes=4)


class TestTheBest:
    def test_an_error_is_best_low(self, data):
        key = "evaluation/held_out_action_error"
        config = TINY_BC.replace(learning_rate=0.01)
        run = jaxrl.train(
            bc, data=data, config=config, held_out=0.5, steps=60, eval_every=10, keep_best=key
        )
        errors = [row[key] for row in run.history]
        assert run.best.history[0][key] == min(errors) < max(errors)

    def test_our_keys_know_their_direction(self):
        gains = "return_mean", "is_success_mean", "target_-5_return_mean", "ips", "ips_low"
        assert [is_cost(f"evaluation/{name}") for name in gains] == [False] * 5
        assert is_cost("training/episode_return_mean") is False
        assert is_cost("training/train_loss_mean") is is_cost("evaluation/held_out_loss") is True
        for other in ("length_mean", "return_std", "cost/ips", "win_loss_ratio"):
            assert is_cost(f"evaluation/{other}") is None

    def test_another_key_must_state_it(self):
        with pytest.raises(ValueError, match='give "max:evaluation/cost" or "min:'):
            train(keep_best="evaluation/cost", evaluators={"cost": lambda *_: 1})


def test_a_kept_state_outlasts_sigterm_in_the_last_evaluation(tmp_path):
    def stop_at_400(state, key):
        if state.updates > 300 and not stopped:
            stopped.append(True)
            signal.raise_signal(signal.SIGTERM)
        return 0

    stopped = []
    options = {"steps": 400, "eval_every": 200, "keep_at": [200, 400], "out": tmp_path}
    with pytest.raises(SystemExit):
        train(evaluators={"stop": stop_at_400}, **options)
    run = train(evaluators={"stop": stop_at_400}, **options)
    assert list(jaxrl.load(tmp_path).checkpoints) == [200, 400]
    run = train(**options | {"steps": 600})
    assert_identical(jaxrl.load(tmp_path).checkpoints[400].state, train(steps=400).state)
    assert list(run.checkpoints) == [200, 400]


class TestFiles:
    def test_episodes_replace_only_episodes(self, tmp_path, data):
        (logs := tmp_path / "logs.csv").write_text("action,reward\n0,1\n")
        np.savez(theirs := tmp_path / "theirs.npz", obs=[1.0])
        before = logs.read_bytes(), theirs.read_bytes()
        with pytest.raises(ValueError, match=r"must end in \.npz"):
            data.save(logs)
        with pytest.raises(FileExistsError, match="not saved by jaxrl"):
            data.save(theirs)
        assert (logs.read_bytes(), theirs.read_bytes()) == before
        for part in (data, data[:1]):
            part.save(tmp_path / "ours.npz")
        assert len(jaxrl.data.load(tmp_path / "ours.npz")) == 1

    @pytest.mark.parametrize(
        ("command", "name"),
        [("export", "policy.onnx"), ("plot", "plot.png"), ("record", "episode.gif")],
    )
    def test_a_default_name_replaces_nothing(self, tmp_path, monkeypatch, capsys, command, name):
        monkeypatch.chdir(tmp_path)
        train(out="run")
        (tmp_path / name).write_text("another run's")
        with pytest.raises(SystemExit):
            cli.main([command, "run"])
        assert f"--out {name}" in capsys.readouterr().err
        assert (tmp_path / name).read_text() == "another run's"

    def test_a_refused_command_leaves_the_wrappers_as_they_were(self, tmp_path):
        command = f"train dqn --env Taxi-v4 --steps 4 --eval-episodes 0 --out {tmp_path} --wrappers"
        cli.main([*command.split(), "TimeLimit(5)"])
        for other in (["TimeLimit(6)"], ["TimeLimit(6)", "--allow-edits", "--seed", "1"]):
            with pytest.raises(SystemExit):
                cli.main([*command.split(), *other])
        assert (tmp_path / "wrappers.txt").read_text() == "'TimeLimit(5)'"

    def test_a_script_fails_if_its_last_checkpoint_does(self, tmp_path, monkeypatch):
        def full(*_):
            raise OSError("No space left on device")

        monkeypatch.setattr(checkpoints, "save", full)
        failing = pytest.raises(OSError, match=r"last checkpoint.*No space")
        with pytest.warns(RuntimeWarning, match="cannot write"), failing as raised:
            train(out=tmp_path)
        monkeypatch.undo()
        raised.value.run.resume()
        assert jaxrl.load(tmp_path).steps == 200


class TestLoggers:
    def steps_shown(self, folder):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(folder)).Reload().Scalars("evaluation/return_mean")
        return [event.step for event in events]

    def test_a_second_run_hides_no_other_in_tensorboard(self, tmp_path):
        pytest.importorskip("tensorboard")
        board = tmp_path / "board"
        for out, steps in [("first", 200), ("second", 100), ("first", 300), ("second", 200)]:
            train(out=tmp_path / out, steps=steps, loggers=[loggers.TensorBoard(board)])
        assert self.steps_shown(board) == [100, 200, 300]
        assert self.steps_shown(board / "run2") == [100, 200]

    def test_one_wandb_gives_each_run_an_id(self, monkeypatch):
        def init(id=None, **_):
            ids.append(id or f"run {len(ids)}")
            idle = dict.fromkeys(["log", "finish", "define_metric"], lambda *_, **__: None)
            config = types.SimpleNamespace(setdefaults=dict)
            return types.SimpleNamespace(id=ids[-1], config=config, **idle)

        ids = []
        monkeypatch.setitem(
            sys.modules, "wandb", types.SimpleNamespace(init=init, run=None, Histogram=list)
        )
        logger = loggers.WandB(project="one")
        first = train(loggers=[logger])
        train(loggers=[logger], seed=1)
        first.resume(steps=300)
        assert ids == ["run 0", "run 1", "run 0"]


class TestDiverging:
    def test_its_policy_is_not_handed_out(self):
        with pytest.warns(RuntimeWarning, match="diverged"):
            run = train(sweep={"learning_rate": [1e30, 1e-3]})
        with pytest.raises(ValueError, match=r"learning_rate=1e\+30 has diverged"):
            run.policy()
        assert list(run.policies()) == ["seed 0 with learning_rate=0.001"]
        state = jax.tree.map(lambda x: x[0], run.state)
        with pytest.raises(ValueError, match="has NaN"):
            jaxrl.export(dqn.policy(state))

    @pytest.mark.parametrize("env", [Spike(seen=1e20), Spike(paid=-1e25)])
    def test_infinite_statistics_count(self, env):
        with pytest.warns(RuntimeWarning, match="diverged"):
            run = jaxrl.train(ppo, env=env, config=TINY_PPO, steps=40, eval_episodes=0)
        assert run.failed

    def test_infinite_moments_count(self):
        config = TINY.replace(loss="mse", max_grad_norm=None)
        with pytest.warns(RuntimeWarning, match="diverged"):
            run = train(env=Spike(paid=-1e25), config=config, eval_episodes=0)
        assert run.failed

    @pytest.mark.parametrize(("place", "message"), [(0, "value 1e.20"), (1, "is 1e.20")])
    def test_a_gymnasium_env_is_stopped_before_that(self, place, message):
        class Spiking(Counter):
            def step(self, action):
                result = list(super().step(action))
                result[place] = np.full(np.shape(result[place]), 1e20)
                return tuple(result)

        with pytest.raises(ValueError, match=message):
            train(env=Spiking)


def test_a_policy_needs_its_network_and_not_its_optimiser(tmp_path):
    config = TINY.replace(network=nn.Dense(2))
    run = train(config=config.replace(optimizer=lambda rate: optax.sgd(rate, 0.5)), out=tmp_path)
    loaded = jaxrl.load(tmp_path, config=config)
    assert_identical(jax.tree.leaves(loaded.policy()), jax.tree.leaves(run.policy()))
    with pytest.raises(ValueError, match=r"config\.optimizer was"):
        loaded.resume(steps=300)


class TestTheCompileCache:
    @pytest.fixture(autouse=True)
    def unchanged(self, monkeypatch):
        monkeypatch.setattr(jax.config, "update", lambda *_: None)

    def test_the_default_one_is_made_private(self, tmp_path, monkeypatch):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        (tmp_path / "jaxrl").mkdir()
        (tmp_path / "jaxrl").chmod(0o777)
        assert stat.S_IMODE(compile_cache._default().stat().st_mode) == 0o700

    def test_one_that_others_can_write_to_is_refused(self, tmp_path):
        tmp_path.chmod(0o777)
        with pytest.raises(PermissionError, match="others can write"):
            compile_cache.use(tmp_path)

    @pytest.mark.slow
    def test_a_torn_entry_is_written_anew(self, tmp_path):
        command = "train dqn --env CartPole-v1 --steps 8 --eval-episodes 0 --no-tuned --no-adapt"
        command = ["-m", "jaxrl", *command.split(), "--compile-cache", str(tmp_path)]
        python(*command)
        torn = max(tmp_path.glob("*-cache"), key=lambda file: file.stat().st_size)
        size = torn.stat().st_size
        os.truncate(torn, size // 2)
        assert "warning: Error reading" not in python(*command).stderr
        assert torn.stat().st_size > 0.9 * size


class TestLimits:
    def test_a_long_episode_adds_up_exactly(self):
        class Tenths(Spike):
            def step(self, key, time, action):
                return time + 1, jaxrl.TimeStep(jnp.zeros(1), 0.1)

        played = jaxrl.evaluate(Tenths(), lambda _: 0, episodes=1)
        assert played.returns[0] == pytest.approx(10_000, abs=1e-3)

    @pytest.mark.slow
    def test_a_limit_on_address_space_is_heeded(self):
        program = (
            "import resource, psutil, jaxrl.cli, jax; jax.devices();"
            "most = psutil.Process().memory_info().vms + 2**31;"
            "resource.setrlimit(resource.RLIMIT_AS, (most, most));"
            "jaxrl.cli.main('train dqn --env CartPole-v1 --config.buffer-size 60000000'.split())"
        )
        ended = python("-c", program, check=False)
        assert (ended.returncode, "Traceback" in ended.stderr) == (2, False)
        assert "lower config.buffer_size" in ended.stderr

    def test_a_gpu_need_not_tell_its_memory(self, monkeypatch):
        class Gpu:
            platform = "gpu"

            def memory_stats(self):
                return {"bytes_in_use": 0, **told}

        monkeypatch.setattr(jax, "local_devices", lambda: [Gpu()])
        template = jaxrl.TimeStep(np.zeros((1, 2000), np.float32), None, None, None)
        told = {}
        devices.check_fits(template, [devices.Layout(1, None)], False)
        told = {"bytes_limit": 10}
        with pytest.raises(ValueError, match="needs 8,000 bytes"):
            devices.check_fits(template, [devices.Layout(1, None)], False)

    @pytest.mark.slow
    def test_help_prints_in_a_code_page(self, monkeypatch):
        monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
        printed = python("-m", "jaxrl", "train", "dqn", "--help", errors="replace").stdout
        assert "--config.discount" in printed

    def test_a_huge_sweep_is_refused(self):
        with pytest.raises(ValueError, match="200,000 members"):
            train(sweep={"learning_rate": np.linspace(0.1, 1, 200_000).tolist()})


class TestOnnx:
    @pytest.fixture
    def runtime(self):
        pytest.importorskip("jax2onnx")
        return pytest.importorskip("onnxruntime")

    @pytest.mark.slow
    def test_discrete_actions_with_x64(self, tmp_path, runtime):
        seen = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
        jax.config.update("jax_enable_x64", True)
        try:
            policy = dqn.policy(dqn.init(jax.random.key(0), vector_spec(4, 3), TINY))
            jaxrl.export(policy, tmp_path / "policy.onnx")
            expected = list(map(jaxrl.Actor(policy), seen))
        finally:
            jax.config.update("jax_enable_x64", False)
        session = runtime.InferenceSession(tmp_path / "policy.onnx")
        assert session.run(["action"], {"observation": seen})[0].tolist() == expected

    @pytest.mark.slow
    def test_other_threads_keep_their_jax(self, tmp_path, runtime):
        def watched():
            return jnp.concatenate, jnp.take, nn.Dense.__call__, jax.nn.relu

        policy, before, seen = train().policy(), watched(), set()
        thread = threading.Thread(target=jaxrl.export, args=(policy, tmp_path / "policy.onnx"))
        thread.start()
        while thread.is_alive():
            seen.add(watched())
        assert seen == {before}
        assert (tmp_path / "policy.onnx").exists()
