import json
import os
import re
import shutil
import subprocess
import sys
import types

import jax
import pytest

import jaxrl
from jaxrl.algorithms import dilo, dqn, tuning
from jaxrl.cli import compile_cache, machine, main
from tests.datasets import counter, random_episodes
from tests.helpers import TINY_DILO, assert_identical
from tools.samples import SAMPLES


@pytest.mark.slow
def test_the_command_is_train_and_nothing_more(tmp_path):
    flags = "--env CartPole-v1 --steps 1200 --seed 3 --out run --plot run/curve.png"
    command = [sys.executable, "-m", "jaxrl", "train", "dqn", *flags.split()]
    environment = os.environ | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    expected = jaxrl.train(dqn, env="CartPole-v1", steps=1200, seed=3, progress=False)
    assert_identical(jaxrl.load(tmp_path / "run").state, expected.state)
    score = expected.latest[0]["evaluation/return_mean"]
    assert f"Seed 3: greedy return {score:.1f} after 1,200 steps" in result.stdout
    assert "tuned settings" in result.stderr
    assert "100%" in result.stderr
    assert (tmp_path / "run" / "curve.png").stat().st_size > 0


def test_help_does_not_wait_for_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxrl", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (
        "{train,tune,evaluate,compare,plot,collect,record,export,inspect,ope,split,predict}"
        in done.stdout
    )
    assert not {"jax", "numpy", "tyro"} & set(done.stderr.split())


@pytest.mark.slow
def test_it_sweeps_evaluates_plots_and_starts_from_a_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny = "train dqn --env CartPole-v1 --steps 60 --warmup 0 --eval-every 30 --no-progress"
    sizes = "--config.hidden 8 --config.batch-size 4 --config.buffer-size 50"
    sizes += " --config.n-step 1 --update-every 1"
    flags = "--seeds 2 --sweep learning-rate=0.01,1e30 --sweep discount=0.99 --out a"
    flags += " --keep-best evaluation/return_mean"
    main(f"{tiny} {sizes} {flags} --tensorboard board".split())
    printed = capsys.readouterr().out
    assert (
        "Seed 1 with learning_rate=1e+30, discount=0.99: failed, as it had diverged by step 30"
        in printed
    )
    assert len(os.listdir("board")) == 4

    main(["evaluate", "a", "--best", "--episodes", "7", "--seed", "5"])
    policy = jaxrl.load("a").best.select(learning_rate=0.01).policy(seed=1)
    mean = jaxrl.evaluate("CartPole-v1", policy, episodes=7, key=jax.random.key(5)).returns.mean()
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith(
        f"Seed 1 with learning_rate=0.01, discount=0.99: return {mean:.1f} ±"
    )
    assert "failed" in lines[2]

    main(f"{tiny} {sizes} --seed 1 --out b".split())
    jaxrl.collect("CartPole-v1", policy, episodes=1, max_steps=9).save("some.npz")
    main(f"{tiny} --state b --prefill some.npz --config.discount 0.5 --out c".split())
    assert jaxrl.load("c").state.updates.tolist() == [57 + 60]
    assert jaxrl.load("c").config == jaxrl.load("b").config.replace(discount=0.5)
    main(f"{tiny} {sizes} --seed 2 --out d".split())
    for runs in (["b"], ["a", "mine=b", "mine=d"]):
        main(["plot", *runs, "--out", f"{len(runs)}.pdf"])
        assert (tmp_path / f"{len(runs)}.pdf").stat().st_size > 0
    assert re.search(r"\nmine .* 2 +0 +60\n", capsys.readouterr().out)


def test_evaluate_makes_only_a_registered_env_from_a_file(tmp_path, capsys):
    run = shutil.copytree(SAMPLES / "run-v1-gymnasium", tmp_path / "a")
    with pytest.raises(SystemExit):
        main(["evaluate", str(run)])
    assert "max_episode_steps was 10, and is now 200" in capsys.readouterr().err
    main(["evaluate", str(run), "--env", "Pendulum-v1", "--episodes", "1"])
    assert "Seed 0: return" in capsys.readouterr().out
    manifest = json.loads((run / "run.json").read_text())
    manifest["settings"]["env"]["name"] = "this:Env-v0"  # Gymnasium would import `this`.
    (run / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(SystemExit):
        main(["evaluate", str(run)])
    assert "--env is needed" in capsys.readouterr().err
    assert "this" not in sys.modules


@pytest.mark.slow
def test_it_inspects_a_file_and_trains_on_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    spec = jaxrl.envs.make("Pendulum-v1").spec
    data = random_episodes(jaxrl.Spec(spec.observation, jaxrl.Box(-3, 3, (1,))), [9, 4, 7])
    data.save("data.npz")
    main(["inspect", "data.npz"])
    assert capsys.readouterr().out == str(data) + "\n"
    main(["inspect", "data.npz", "--env", "Pendulum-v1"])
    assert "% of the action values lie outside" in capsys.readouterr().out

    sizes = "--config.width 8 --config.layers 1 --config.context 3 --config.batch-size 4"
    flags = "--data data.npz --env Pendulum-v1 --steps 2 --target-returns -100 -900 --out run"
    command = ["train", "decision_transformer", *flags.split(), *sizes.split()]
    with pytest.raises(SystemExit):
        main(command)
    assert "out_of_bounds" in capsys.readouterr().err
    main([*command, "--out-of-bounds", "clip"])
    score = jaxrl.load("run").latest[0]["evaluation/target_-900_return_mean"]
    assert f"with a target of -900: {score:.1f}" in capsys.readouterr().out


@pytest.mark.slow
def test_it_imitates_from_two_files_as_train_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = {"offline": counter(), "expert": counter().without_actions()}
    for name, part in data.items():
        part.save(f"{name}.npz")
    flags = "--data offline.npz --expert expert.npz --config.hidden 8 --config.batch-size 4"
    main(["train", "dilo", *flags.split(), "--steps", "3", "--out", "run"])
    expected = jaxrl.train(dilo, data=data, config=TINY_DILO, steps=3, progress=False)
    assert_identical(jaxrl.load("run").state, expected.state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("train ddqn --env CartPole-v1", "invalid choice"),
        ("train dqn", "--env"),
        ("train bc --steps 5", "--data"),
        ("train bc --steps 5 --data absent.npz", "there is no file or folder absent.npz"),
        ("train dqn --env CartPole-v1 --endings 5", "need --data"),
        ("train dqn --data a.csv --columns action", "pairs such as"),
        ("ope uniform", "--data"),
        ("ope runs/absent --data a.csv", "absent"),
        ("train recoil --steps 5 --data a.npz", "--expert"),
        ("train bc --steps 5 --data a.npz --expert b.npz", "--expert"),
        ("inspect", "PATH"),
        ("evaluate absent", "holds no run"),
        ("plot", "jaxrl"),
        ("plot absent --out a.txt", "--out must end in one of"),
        ("train dqn --env CartPole-v1 --sweep discount", "pairs such as"),
        ("train dqn --env CartPole-v1 --sweep discont=0.5", "did you mean 'discount'"),
        ("train dqn --env CartPole-v1 --state absent", "holds no run"),
        ("inspect absent.npz", "there is no file or folder absent.npz"),
        ("train dqn --env Cartpole-v1", "built in are"),
        ("train dqn --env Pendulum-v1 --steps 10", "dqn needs Discrete actions"),
        ("train dqn --env CartPole-v1 --steps many", "--steps"),
        ("train dqn --env CartPole-v1 --config.discount 2", "discount must be at most 1"),
        ("train dqn --env CartPole-v1 --config.discont 2", "--config.discont"),
        ("train dqn --env CartPole-v1 --plot curve.txt", "--plot must end in one of"),
    ],
)
def test_bad_input_gets_a_message_and_status_2(arguments, message, capsys):
    with pytest.raises(SystemExit) as exit:
        main(arguments.split())
    assert exit.value.code == 2
    assert message in capsys.readouterr().err


def test_compiled_programs_are_kept_in_the_users_cache_unless_told_otherwise(tmp_path, monkeypatch):
    def settings(known=None, **flags):
        made = {}
        config = types.SimpleNamespace(
            values={"jax_compilation_cache_dir": known}, update=made.__setitem__
        )
        for module in (machine, compile_cache):
            monkeypatch.setattr(module, "jax", types.SimpleNamespace(config=config))
        machine.set_up(vars(machine.Machine(**flags)).copy(), members=1)
        return made.get("jax_compilation_cache_dir"), made.get("jax_enable_compilation_cache", True)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert settings() == (str(tmp_path / "jaxrl"), True)
    assert settings(known="elsewhere") == (None, True)
    assert settings(known="elsewhere", compile_cache=tmp_path) == (str(tmp_path), True)
    assert settings(keep_compiled=False) == (None, False)
    with pytest.raises(ValueError, match="not both"):
        settings(keep_compiled=False, compile_cache=tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert settings() == (None, True)


OWN = """
import gymnasium
from jaxrl.algorithms.dqn import *

def make():
    return gymnasium.make("CartPole-v1")

class Pendulum(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(make())

class Costly(gymnasium.Wrapper):
    def __init__(self, env, cost):
        super().__init__(env)
        self.cost = cost

    def step(self, action):
        *result, info = self.env.step(action)
        return *result, {"cost": self.cost}
"""


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    (tmp_path / "of_my_own.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("of_my_own", None)


@pytest.mark.slow
def test_an_algorithm_an_env_and_wrappers_of_ones_own(own_file, capsys):
    env = ["--env", "of_my_own:make", "--wrappers", "TimeLimit(3)", "of_my_own.py:Costly(cost=7)"]
    flags = "--steps 8 --config.batch-size 4 --config.hidden 8 --info-keys cost --out run"
    main(["train", "of_my_own.py", *env, *flags.split()])
    row = jaxrl.load("run").latest[0]
    assert (row["evaluation/return_mean"], row["evaluation/cost_mean"]) == (3, 7)
    main(["evaluate", "run", "--algorithm", "of_my_own", "--episodes", "2", *env])
    assert "return 3.0 ± 0.0" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        main(["evaluate", "run", "--algorithm", "of_my_own"])
    assert "learned with --wrappers 'TimeLimit(3)'" in capsys.readouterr().err


@pytest.mark.slow
def test_a_command_resumes_its_run_after_its_env_has_gained_tuned_settings(tmp_path, monkeypatch):
    flags = (
        f"train dqn --env FrozenLake-v1 --eval-episodes 0 --config.discount 0.5 --out {tmp_path}"
    )
    main([*flags.split(), "--steps", "70"])
    monkeypatch.setitem(tuning.tables.DQN, "FrozenLake-v1", (9, {"num_envs": 2}, {"hidden": (3,)}))
    main([*flags.split(), "--steps", "80"])
    assert jaxrl.load(tmp_path).steps == 80
    with pytest.raises(SystemExit, match="2"):
        main([*flags.split(), "--steps", "90", "--config.hidden", "3"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dnq --env CartPole-v1", "'dnq' is an invalid choice.*dqn"),
        ("json --env CartPole-v1", "json is not an algorithm, since it has no Config"),
        ("dqn --env of_my_own:mkae", "--env names 'mkae', which of_my_own lacks.*make"),
        ("dqn --env absent.py:make", "there is no file absent.py"),
        ("dqn --env CartPole-v1 --wrappers TimeLimit(len)", "names with plain values"),
    ],
)
def test_names_that_lead_nowhere(own_file, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["train", *arguments.split()])
    assert re.search(message, capsys.readouterr().err)
