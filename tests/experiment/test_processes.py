"""Real processes: signals, kills, locks and full disks; several devices, and two hosts."""

import signal
import socket
import time

import numpy as np
import pytest

import jaxrl
from tests import processes
from tests.helpers import assert_close, assert_identical, timeless, train
from tests.processes import SWITCH, counting, finish, learning, spread

pytestmark = pytest.mark.slow


@pytest.fixture
def start():
    """Starts a process on one device, and kills it after the test."""
    started = []
    yield lambda *x: started.append(processes.start(*x)) or started[-1]
    for process in started:
        process.kill()
        process.communicate()


def assert_resumes_exactly(train, out):
    run, whole = train(out=out), train()
    assert_identical((run.state, run.best.state), (whole.state, whole.best.state))
    np.testing.assert_equal(timeless(jaxrl.load(out).history), timeless(whole.history))


def test_signals_save_and_stop_and_a_second_writer_is_refused(start, tmp_path):
    # Python ends on an uncaught KeyboardInterrupt by the signal itself.
    for steps, number, status in [(50, signal.SIGTERM, 143), (100, signal.SIGINT, -signal.SIGINT)]:
        process = start("waiting_run", tmp_path)
        assert process.stdout.readline() == f"{steps}\n"
        with pytest.raises(BlockingIOError, match=f"process {process.pid} on .* is training in"):
            counting(out=tmp_path)
        process.send_signal(number)
        finish(process, status)
        assert jaxrl.load(tmp_path).steps == steps
    assert_resumes_exactly(counting, tmp_path)


@pytest.mark.optimized
def test_kills_in_mid_save_on_both_sides_of_the_switch_lose_nothing(start, tmp_path):
    saved, stops = 0, []
    for least, delay in [(50, 0), (100, 0.02), (SWITCH + 50, 0)]:
        process = start("saving_run", tmp_path)
        while (reached := int(process.stdout.readline())) < least:
            pass
        while process.poll() is None and not list(tmp_path.glob("checkpoints/*tmp*")):
            time.sleep(0.001)
        time.sleep(delay)
        process.kill()
        finish(process, -signal.SIGKILL)
        run = jaxrl.load(tmp_path)
        assert run.steps >= max(saved, reached - 30)
        saved = run.steps
        assert run.state.env_steps.tolist() == [saved] * 2
        keys = [(row["step"], row["seed"]) for row in run.history]
        assert keys == [(50 * (i // 2 + 1), i % 2) for i in range(len(keys))]
        stops.append(saved)
    assert stops[0] < SWITCH < stops[-1] < 1500
    assert_resumes_exactly(learning, tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["3000"]


def test_at_a_prompt_ctrl_c_returns_a_run_that_resumes(start):
    finish(start("at_a_prompt"))


def test_a_full_disk_keeps_the_last_checkpoint_and_the_run(start, tmp_path):
    finish(start("full_disk", tmp_path))


def test_four_devices_agree_with_one_which_resumes_their_run(tmp_path):
    finish(processes.start("four_devices", tmp_path, devices=4))
    assert_close(train(seeds=7, out=tmp_path).state, train(seeds=7).state)


def test_one_run_over_four_devices_agrees_with_one_and_resumes_on_two(tmp_path):
    finish(processes.start("one_run_on_four_devices", tmp_path, devices=4))


def test_each_of_four_devices_holds_and_computes_about_a_quarter():
    finish(processes.start("shares_of_four_devices", devices=4))


def test_two_hosts_agree_with_one_and_each_saves_its_shards(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    hosts = [processes.start("host", index, port, tmp_path, devices=2) for index in range(2)]
    try:
        assert [finish(host).splitlines()[-1] for host in hosts] == ["143", "143"]
    finally:
        hosts[1].kill()
    run = jaxrl.load(tmp_path / "seeds")
    assert [row["step"] for row in run.history] == [100] * 3 + [200] * 3
    assert_close(run.state, train(seeds=3).state)

    saved = [np.load(tmp_path / f"spread/checkpoints/300/loop{x}.npz") for x in ("", ".0", ".1")]
    replay = [[x.rpartition(",")[2] for x in names if "storage.packed" in x] for names in saved]
    assert replay == [[], ["0-64", "64-128"], ["128-192", "192-256"]]
    assert_close(spread(out=tmp_path / "spread").state, spread().state)
