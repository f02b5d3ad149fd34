"""The accelerator's command: what it reports of checks that pass, fail or take too long."""

import subprocess
import sys
import time

import pytest

from bench.accelerator.__main__ import PARITY, run


@pytest.mark.thorough
def test_parity_runs_without_pytest_and_notices_a_fault():
    pytest.importorskip("torch")
    arguments, deadline = ["bench.accelerator.parts", "parity", "dqn", "--small"], time.monotonic()
    assert run(arguments, deadline + 300).verdict == "2 of 2 pass"

    program = (
        "import optax; optax.apply_updates = lambda params, _: params;"
        "from bench.accelerator import parity;"
        f"list(map(parity.load, {PARITY})); parity.run('dqn', True)"
    )
    broken = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (broken.returncode, broken.stdout) == (1, "0 of 2 pass\n")


def test_a_part_is_stopped_at_the_deadline():
    outcome = run(["timeit", "import time; time.sleep(100)"], time.monotonic() + 0.2)
    assert outcome.verdict == "**out of time**"
    assert run(["no_such_module"], time.monotonic() + 60).verdict == "**fails**"
