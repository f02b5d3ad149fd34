"""The two promises: a release's programs keep working, and what it saved keeps opening."""

import json
import shutil
import warnings

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import BUILT_IN
from jaxrl.experiment.engine.runners import Runners
from jaxrl.loops import learner, offline
from jaxrl.ope import targets
from tests.helpers import member, on_host
from tools import samples, surface

RELEASES = {
    path.parent: json.loads(path.read_text()) for path in samples.SAMPLES.glob("*/expected.json")
}
# In a JAX env with a sweep, in a team of PettingZoo's, and from a table.
IN_FULL = "dqn", "ppo-team", "logged_dqn"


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


def resumed(folder, name, expected, tmp_path, steps):
    run = jaxrl.load(shutil.copytree(folder / name, tmp_path / name))
    data = samples.data_for(name, folder, expected["data"])
    with warnings.catch_warnings(action="ignore"):  # Of what so small a run cannot learn.
        return run.resume(steps=steps, progress=False, **data, **samples.env_for(name))


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "name", "expected"), each("runs"))
def test_a_saved_run_is_restored_whole_and_takes_an_update(
    folder, name, expected, tmp_path, monkeypatch
):
    opened, open_runners = [], Runners.open
    monkeypatch.setattr(Runners, "open", lambda *x: opened.append(x) or open_runners(*x))
    run = resumed(folder, name, expected, tmp_path, 40)
    ((runners, carries),) = opened

    @jax.jit
    def update(loop, carries):
        carry = member(carries, 0)
        if isinstance(loop, jaxrl.loops.Offline):
            return offline.learn(loop._feed, carry)
        buffer = learner.buffer_of(loop, carry.state)
        batch = buffer.gather(carry.buffer, buffer.draw(carry.buffer, carry.key))
        state, metrics = learner.traced_once(loop.algorithm.update, carry.state, batch)
        return carry.replace(state=state), metrics

    after, metrics = update(runners._loop, carries)
    assert after.state.updates == np.asarray(run.state.updates)[0] + 1 > 1
    before = member(on_host(run.state.params), 0)
    moved = jax.tree.leaves(jax.tree.map(np.subtract, on_host(after.state.params), before))
    assert 0 < max(np.abs(change).max() for change in moved) < np.inf
    logged = {key.removeprefix("training/") for key in run.latest[0] if "training/" in key}
    assert {key for key in logged if not key.endswith(("_mean", "_std"))} <= metrics.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "name", "expected"),
    [
        pytest.param(
            *x.values, id=x.id, marks=[pytest.mark.thorough] * (x.values[1] not in IN_FULL)
        )
        for x in each("runs")
    ],
)
def test_a_saved_run_goes_on(folder, name, expected, tmp_path):
    saved = jaxrl.load(folder / name)
    before, updates = list(saved.history), saved.state.updates
    run = resumed(folder, name, expected, tmp_path, 60)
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
