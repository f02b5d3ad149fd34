"""The two promises: a release's programs keep working, and what it saved keeps opening."""

import json
import shutil
import warnings

import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import BUILT_IN
from jaxrl.ope import targets
from tools import samples, surface

RELEASES = {
    path.parent: json.loads(path.read_text()) for path in samples.SAMPLES.glob("*/expected.json")
}


def each(kind):
    return [
        pytest.param(folder, name, own, id=f"{folder.name}-{name}")
        for folder, expected in sorted(RELEASES.items())
        for name, own in expected[kind].items()
    ]


def test_the_public_names_signatures_and_flags_are_those_of_the_snapshot():
    # To add to them, run `make docs`. A line that goes or changes breaks a promise.
    assert list(surface.lines()) == surface.SNAPSHOT.read_text(encoding="utf-8").splitlines()


def test_every_algorithm_has_a_saved_run():
    assert {name for expected in RELEASES.values() for name in expected["runs"]} >= set(BUILT_IN)


@pytest.mark.parametrize(("folder", "name", "expected"), each("runs"))
def test_a_saved_run_acts_as_it_did(folder, name, expected):
    run = jaxrl.load(folder / name)
    assert (run.steps, run.algorithm) == (40, samples.algorithm_of(name))
    assert [row["step"] for row in run.history[:: len(run.members)]] == [20, 40]
    found = samples.actions(run.policy(), expected["observations"])
    np.testing.assert_allclose(found, expected["actions"], rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "name", "expected"), each("runs"))
def test_a_saved_run_goes_on(folder, name, expected, tmp_path):
    run = jaxrl.load(shutil.copytree(folder / name, tmp_path / name))
    before, updates = list(run.history), run.state.updates
    data = samples.data_for(name, folder, expected["data"])
    with warnings.catch_warnings(action="ignore"):  # Of what so small a run cannot learn.
        run.resume(steps=60, progress=False, **data, **samples.env_for(name))
    np.testing.assert_equal(run.history[: len(before)], before)
    assert before[-1].keys() <= run.latest[-1].keys()  # Every metric has kept its name.
    assert (run.steps, run.failed) == (60, [])
    assert (run.state.updates > updates).all()


def test_a_saved_run_has_its_kept_checkpoints_and_knows_what_it_learned_from():
    folder = samples.SAMPLES / "0.1.0-4"
    run = jaxrl.load(folder / "rebrac")
    assert {steps: int(own.state.updates[0]) for steps, own in run.checkpoints.items()} == {20: 20}
    assert targets.leaks(run.policy()._learned_from, samples.data_of(folder, "pendulum"))


@pytest.mark.parametrize(("folder", "name", "expected"), each("datasets"))
def test_a_saved_dataset_holds_what_it_did(folder, name, expected):
    data = samples.data_of(folder, name)
    assert {"actions": data.action.tolist(), "returns": data.returns.tolist()} == expected
