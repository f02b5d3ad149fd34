"""Kills one run again and again at random moments, and checks what each kill leaves."""

import pathlib
import random
import subprocess
import sys
import tempfile
import time

import numpy as np
import tyro

import jaxrl
from bench.harness import report
from tests.helpers import assert_identical, timeless

_SEEDS, _EVERY = 2, 100
_FLAGS = (
    f"train dqn --env CartPole-v1 --seeds {_SEEDS} --warmup 0 --eval-every {_EVERY} "
    "--checkpoint-every 170 --keep-best evaluation/return_mean --no-progress"
)


def _start(out: pathlib.Path, cache: pathlib.Path, steps: int) -> subprocess.Popen[bytes]:
    places = ["--out", out, "--compile-cache", cache, "--steps", str(steps)]
    command = [sys.executable, "-m", "jaxrl", *_FLAGS.split(), *places]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _checkpoints(out: pathlib.Path) -> set[str]:
    return {path.name for path in out.glob("checkpoints/[0-9]*")}


def main(kills: int = 100, seed: int = 0) -> None:
    """Raises an error if any kill loses anything.

    Args:
        kills: How often the run gets SIGKILL. One in ten comes while it starts, and the others
            within half a second of its first new checkpoint.
        seed: The source of the moments.
    """
    rng, saved, mid_save, ahead, start_seconds = random.Random(seed), 0, 0, 0, 0.0
    with tempfile.TemporaryDirectory() as folder:
        out, whole, cache = (pathlib.Path(folder, name) for name in ("killed", "whole", "cache"))
        for kill in range(kills):
            before, began, process = _checkpoints(out), time.monotonic(), _start(out, cache, 10**9)
            if kill % 10 == 9:
                time.sleep(rng.uniform(0, start_seconds))
            else:
                while process.poll() is None and _checkpoints(out) <= before:
                    time.sleep(0.005)
                start_seconds = time.monotonic() - began
                time.sleep(rng.uniform(0, 0.5))
            assert process.poll() is None, "the run ended by itself"
            process.kill()
            process.wait()

            mid_save += any(out.glob("checkpoints/.*.tmp")) or len(_checkpoints(out)) > 1
            run = jaxrl.load(out)
            assert run.steps >= saved
            assert run.state.env_steps.tolist() == [run.steps] * _SEEDS
            saved = run.steps
            keys = [(row["step"], row["seed"]) for row in run.history]
            assert keys == [(_EVERY * (i // _SEEDS + 1), i % _SEEDS) for i in range(len(keys))]
            ahead += run.latest[0]["step"] > saved

        total = saved + 2 * _EVERY
        assert [_start(place, cache, total).wait() for place in (out, whole)] == [0, 0]
        run, expected = jaxrl.load(out), jaxrl.load(whole)
        assert_identical((run.state, run.best.state), (expected.state, expected.best.state))
        np.testing.assert_equal(timeless(run.history), timeless(expected.history))
    header = ["kills", "in mid-save", "with rows to make again", "steps, equal bit for bit"]
    report.table(header, [[kills, mid_save, ahead, f"{total:,}"]])


if __name__ == "__main__":
    tyro.cli(main)
