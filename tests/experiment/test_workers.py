"""Envs that step in worker processes, against the same envs stepped one after another."""

import functools
import itertools
import logging
import multiprocessing
import os
import pathlib
import random
import re
import signal
import subprocess
import sys
import threading
import time
import warnings

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl.algorithms import ppo
from jaxrl.experiment.engine.workers import pool, worker
from tests import gym_probes, probes
from tests.helpers import TINY_PPO, assert_identical, timeless, train

pytestmark = pytest.mark.slow

PAY, LOG = 1.0, []


class Walk(gymnasium.Env):
    """Has dict observations, masks, and an `info` with a part that cannot be pickled."""

    observation_space = spaces.Dict(place=spaces.Box(-99, 99, (2,), float), time=spaces.Discrete(9))
    action_space = spaces.Discrete(3)

    def __init__(self, at_step=None):
        self.at_step = at_step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.normal(size=2), 0
        return {"place": self.place, "time": 0}, {}

    def step(self, action):
        assert self.action_masks()[action]
        self.place, self.time = self.place + action - 1, self.time + 1
        info = {"far": self.place[0], "lock": threading.Lock(), "process": os.getpid() % 1000}
        reward = PAY * self.place[1] + (self.at_step(self) or 0 if self.at_step else 0)
        ended = self.np_random.random() < 0.2
        return {"place": self.place, "time": self.time}, reward, ended, self.time == 8, info

    def action_masks(self):
        return np.arange(3) != self.time % 3


def walk(at_step=None):
    return lambda: gymnasium.wrappers.RecordEpisodeStatistics(Walk(at_step))


def walking(env=None, **options):
    defaults = {"num_envs": 3, "steps": 120, "eval_every": 60, "eval_episodes": 4}
    return train(env=env or walk(), info_keys=["far"], **defaults | options)


def assert_same(run, other):
    assert_identical(run.state, other.state)
    np.testing.assert_equal(timeless(run.history), timeless(other.history))


def children():
    alive = (x for x in psutil.Process().children() if x.status() != psutil.STATUS_ZOMBIE)
    return [x for x in alive if worker.__file__ in x.cmdline()]


@pytest.fixture(autouse=True)
def none_is_left():
    yield
    assert children() == []


@pytest.fixture
def eager(monkeypatch):
    """Workers pay for any env, however long a busy machine makes its trial."""
    monkeypatch.setattr(pool, "_START_SECONDS", -1e9)
    monkeypatch.setattr(pool, "usable_cores", lambda: 2)


@pytest.mark.tiers(ci=1)
@pytest.mark.parametrize("options", [{"seeds": 2}, {}, {"eval_max_steps": 2}], ids=str)
@pytest.mark.filterwarnings("ignore:evaluation cut")
def test_any_number_of_workers_gives_the_same_bits(options, capsys, monkeypatch):
    monkeypatch.setitem(globals(), "PAY", 3.0)  # A worker that imported this file would pay 1.
    serial, counts = walking(workers=0, **options), []
    for count in (1, 2):
        note = [lambda _: counts.append(len(children()))]
        assert_same(walking(workers=count, callbacks=note, **options), serial)
        assert f"step in {count + 1} processes" in capsys.readouterr().err
    assert counts == [1, 1, 2, 2]


def test_so_does_a_team_with_its_masks_and_its_state():
    from tests.envs.test_pettingzoo import Relay

    class Quiet(Relay):
        def state(self):
            return np.float32([self.t, -self.t])

    config = TINY_PPO.replace(global_critic=True)
    options = {"env": Quiet, "config": config, "num_envs": 2, "steps": 24, "eval_every": 24}
    serial, shared = (jaxrl.train(ppo, workers=n, info_keys=["t"], **options) for n in (0, 1))
    assert_same(shared, serial)


def test_evaluation_and_an_id_that_was_registered_here_use_them(monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Walk-v0", gymnasium.envs.registration.EnvSpec("Walk-v0", Walk)
    )
    options = {"env": "Walk-v0", "num_envs": 3, "steps": 120, "info_keys": ["process"]}
    for count in (0, 1):
        row = train(workers=count, **options).latest[0]
        assert [row[f"{x}/process_std"] > 0 for x in ("training", "evaluation")] == [count] * 2


@pytest.mark.filterwarnings("ignore:the run ended before its first update")
def test_a_worker_makes_an_atari_id(capsys):
    pytest.importorskip("ale_py")
    options = {"steps": 4, "eval_episodes": 0, "tuned": False, "adapt": False, "progress": False}
    jaxrl.train(probes.spy, env="Atari/Pong-v5", num_envs=2, workers=1, warmup=8, **options)
    assert "step in 2 processes" in capsys.readouterr().err


def test_by_default_slow_envs_move_in_mid_episode_and_quick_ones_stay(capsys, request):
    serial = walking(workers=0)
    assert_same(walking(), serial)
    assert "envs step" not in capsys.readouterr().err
    request.getfixturevalue("eager")
    assert_same(walking(walk(lambda _: time.sleep(0.005))), serial)
    assert "step in 3 processes" in capsys.readouterr().err, "an env that waits needs no core"


def counting():
    counter = itertools.count()
    return lambda: Walk(functools.partial(lambda number, _: number, next(counter)))


def locked():
    lock = threading.Lock()
    return lambda: Walk(lambda _: lock.locked())


TALLY = {"rare": [0]}


def count_the_impossible(env):
    if env.time < 0:
        TALLY["rare"][0] += 1


REFUSED = {
    "a counter or a list": (counting, {"workers": 1}),
    "cannot be sent to a worker .TypeError: cannot pickle": (locked, {"workers": 1}),
    "need an id, or a function": (
        lambda: gymnasium.vector.SyncVectorEnv([Walk] * 3),
        {"workers": 1},
    ),
    "does not repeat.*pass workers=[12]": (lambda: walk(lambda _: os.getpid() % 2**16), {}),
    "something other than its np_random": (lambda: walk(lambda _: random.random() < 1e-9), {}),
    "change a variable outside": (lambda: walk(lambda env: LOG.append(env.time)), {}),
    "their code may change LOG": (lambda: walk(lambda env: env.time < 0 and LOG.append(1)), {}),
    "may change TALLY": (lambda: walk(count_the_impossible), {}),
    "callbacks and evaluators": (walk, {"callbacks": [lambda _: None]}),
}


@pytest.mark.parametrize("why", REFUSED)
def test_envs_that_a_worker_would_get_wrong_stay_and_it_says_why(why, capsys, eager):
    make, options = REFUSED[why]
    options = options | {"eval_episodes": 0}
    run = walking(make(), **options)
    assert re.search(f"The envs step one after another: .*{why}", capsys.readouterr().err)
    assert_same(run, walking(make(), **options | {"workers": 0}))


def test_an_env_that_writes_a_log_stays_so_that_no_line_is_written_twice(capsys, eager, tmp_path):
    def note(env):
        with open(tmp_path / "log", "a") as log:
            log.write("step\n")

    walking(walk(note), eval_episodes=0)
    assert f"they write to {tmp_path / 'log'}" in capsys.readouterr().err
    assert (tmp_path / "log").read_text() == "step\n" * 120


@pytest.mark.parametrize("what", ["function", "constant"])
def test_a_patch_to_an_envs_library_keeps_it_here(what, capsys, monkeypatch):
    from gymnasium.envs.toy_text import frozen_lake

    step, limit = gymnasium.wrappers.TimeLimit.step, gymnasium.wrappers.TimeLimit
    patch = (limit, "step", lambda *x: step(*x)) if what == "function" else (frozen_lake, "UP", 9)
    monkeypatch.setattr(*patch)
    train(env="FrozenLake-v1", num_envs=2, workers=1, steps=20, eval_episodes=0)
    assert f".{patch[1]} has been changed in this process" in capsys.readouterr().err


def test_workers_that_are_insisted_on_warn_of_an_env_that_they_cannot_repeat():
    class Drawing(Walk):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=random.getrandbits(30))

    with pytest.warns(RuntimeWarning, match="results depend on the number of workers"):
        walking(Drawing, workers=1, eval_episodes=0)


def test_log_records_and_warnings_come_back(caplog):
    caller = os.getpid()

    def remark(env):
        logging.getLogger("walk").info("at %d", env.time)
        logging.getLogger("walk").debug("unwanted")
        if os.getpid() != caller:
            warnings.warn("from a worker", stacklevel=1)

    with caplog.at_level(logging.INFO, "walk"), pytest.warns(UserWarning, match="from a worker"):
        walking(walk(remark), workers=1, eval_episodes=0)
    assert [record.getMessage()[:3] for record in caplog.records] == ["at "] * 120


def test_a_worker_lets_its_envs_end_their_children_and_take_their_time_to_close(
    tmp_path, monkeypatch
):
    caller = os.getpid()

    class Tidy(Walk):
        def close(self):
            if os.getpid() != caller:
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
                child.start(), time.sleep(0.3), child.terminate(), child.join()
                (tmp_path / "status").write_text(f"{child.exitcode} {sys.stdin.read()!r}")

    monkeypatch.setattr(worker, "CLOSING_SECONDS", 0.01)
    walking(Tidy, workers=1, eval_episodes=0)
    assert (tmp_path / "status").read_text() == f"{-signal.SIGTERM} ''"


class Picky(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{reason} ({code})")


def failing(how):
    caller = os.getpid()

    def at_step(env):
        env.count = getattr(env, "count", 0) + 1
        if os.getpid() != caller and env.count == 30:
            how()

    return walk(at_step)


def throw(error):
    raise error()


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division by zero"),
        (lambda: throw(lambda: Picky(7, "jammed")), RuntimeError, r"Picky: jammed \(7\)"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "has died of SIGKILL"),
        (lambda: sys.exit(3), RuntimeError, "has died with exit status 3"),
    ],
)
def test_an_error_or_a_death_in_a_worker_saves_the_run(how, kind, message, tmp_path):
    with pytest.raises(kind, match=message) as raised:
        walking(failing(how), workers=1, out=tmp_path)
    assert "died" in message or re.search(
        r"test_workers.py.*in at_step", str(raised.value.__cause__)
    )
    assert jaxrl.load(tmp_path).steps == 29 * 3


SCRIPT = """
import signal, sys, time, gymnasium, jaxrl
from tests.helpers import train

class Slow(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.002)
        return super().step(action)

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
print("begun", flush=True)
tell = [lambda run: print(run.steps, flush=True)]
make = lambda: Slow(gymnasium.make("FrozenLake-v1"))
train(env=make, num_envs=2, workers=1, steps=10**6, out=sys.argv[1], callbacks=tell)
"""


@pytest.mark.tiers(ci=2)
@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)],
)
def test_a_signal_to_a_script_with_no_main_guard_leaves_no_process(number, status, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    process = subprocess.Popen(
        [sys.executable, script, tmp_path / "run"],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(pathlib.Path(__file__).parents[2])},
        start_new_session=True,
    )
    try:
        assert [process.stdout.readline() for _ in range(2)] == ["begun\n", "100\n"]
        (child,) = psutil.Process(process.pid).children()
        if number != signal.SIGKILL:  # As a scheduler does.
            child.send_signal(number)
        os.killpg(process.pid, number)
        assert "begun" not in process.communicate(timeout=60)[0]  # The worker has that pipe too.
    finally:
        process.kill()
        process.wait()
    assert process.returncode == status
    if number != signal.SIGKILL:
        assert not child.is_running()
        assert jaxrl.load(tmp_path / "run").steps >= 100


class Noisy(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        return observation + np.float32(np.random.default_rng(seed).random()), info


@pytest.mark.parametrize("env", [gym_probes.Days, lambda: Noisy(gym_probes.Days())])
def test_copies_that_play_recorded_days_in_turn_leave_evaluation_to_one(env):
    row = train(env=env, num_envs=3, steps=99, eval_episodes=6).latest[0]
    assert row["evaluation/return_mean"] == np.mean(range(6))


def test_workers_is_checked():
    with pytest.raises(ValueError, match="workers is for gymnasium's"):
        train(workers=1)
    with pytest.raises(ValueError, match="workers must"):
        train(env="Taxi-v4", workers=-1)
