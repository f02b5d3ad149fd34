"""What a release saved keeps opening, acts as it did, and resumes."""

import dataclasses
import json
import re
import shutil
import warnings

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl._helpers.trees import by_name
from jaxrl.algorithms import BUILT_IN
from jaxrl.algorithms.tuning import ranges
from jaxrl.experiment.engine.runners import Runners
from jaxrl.experiment.storage import checkpoints, migrations
from jaxrl.experiment.storage.folder import Folder
from jaxrl.loops import learner, offline
from jaxrl.ope import targets
from tests.helpers import assert_identical, member, on_host
from tools import samples

RELEASES = {
    path.parent: json.loads(path.read_text()) for path in samples.SAMPLES.glob("*/expected.json")
}
# In a JAX env with a sweep, in a team of PettingZoo's, and from a table.
IN_FULL = "dqn", "ppo-team", "logged_dqn"
# The data that each sample of `run-v1-moved` learned from.
MIGRATED = {
    "dilo": {"offline": "pendulum", "expert": "demonstration"},
    "pqn": None,
    "dqn-table": "offers",
    "iql": "pendulum",
    "iql-on": None,
    "ppo": None,
}
# Version 1's histories have these too, which were other metrics under a second name.
SECOND_NAMES = {
    "dilo": {"policy_loss", "v_loss", "value_loss"},
    "recoil": {"critic_loss", "v_loss"},
}


def each(kind):
    return [
        pytest.param(folder, name, own, id=f"{folder.name}-{name}")
        for folder, expected in sorted(RELEASES.items())
        for name, own in expected[kind].items()
    ]


def oldest_in_ci(cases):
    """A later sample of the same name takes the same way, but for the migration."""
    oldest = {case.values[1]: case.id for case in reversed(cases)}.values()
    marks = ([pytest.mark.thorough] * (case.id not in oldest) for case in cases)
    return [
        pytest.param(*x.values, id=x.id, marks=own) for x, own in zip(cases, marks, strict=True)
    ]


def test_every_algorithm_has_a_saved_run():
    assert {name for expected in RELEASES.values() for name in expected["runs"]} >= set(BUILT_IN)


@pytest.mark.parametrize(("folder", "name", "expected"), each("runs"))
def test_a_saved_run_acts_as_it_did(folder, name, expected):
    run = jaxrl.load(folder / name)
    assert (run.steps, run.algorithm) == (40, samples.algorithm_of(name))
    assert [row["step"] for row in run.history[:: len(run.members)]] == [20, 40]
    found = samples.actions(run.policy(), expected["observations"])
    np.testing.assert_allclose(found, expected["actions"], rtol=1e-4, atol=1e-5)


def test_a_saved_sweep_of_programs_opens():
    run = jaxrl.load(samples.SAMPLES / "sweep-v1")
    assert (run.sweep, run.steps) == ({"hidden": [(), (4,)]}, 8)
    assert run.select(hidden=(4,)).state.updates.tolist() == [1]


@pytest.mark.slow
def test_a_saved_search_goes_on_with_its_own_space_and_scores(tmp_path, monkeypatch):
    out = shutil.copytree(samples.SAMPLES / "search-v1", tmp_path / "search")
    logged = json.loads((out / "search.json").read_text())["stages"]
    monkeypatch.setitem(ranges._RANGES, "learning_rate", (1.0, 2.0))
    found = jaxrl.tune(BUILT_IN["dqn"], out=out, **samples.SEARCH)
    tried = [own["learning_rate"] for stage in logged for own in stage["points"]]
    assert ("scores" in logged[-1], found.run.steps) == (False, 64)
    assert [own["learning_rate"] for own in found.trials[: len(tried)]] == tried
    assert max(own["learning_rate"] for own in found.trials) <= 0.01


def resumed(folder, name, expected, tmp_path, steps):
    run = jaxrl.load(shutil.copytree(folder / name, tmp_path / name))
    data = samples.data_for(name, folder, expected["data"])
    with warnings.catch_warnings(action="ignore"):  # Of what so small a run cannot learn.
        return run.resume(steps=steps, progress=False, **data, **samples.env_for(name))


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "name", "expected"), oldest_in_ci(each("runs")))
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
    names = {key for key in logged if not key.endswith(("_mean", "_std"))}
    assert names - metrics.keys() <= SECOND_NAMES.get(name, set())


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
    lost = before[-1].keys() - run.latest[-1].keys()
    assert {re.sub("training/|_mean", "", key) for key in lost} <= SECOND_NAMES.get(name, set())
    assert (run.steps, run.failed) == (60, [])
    assert (run.state.updates > updates).all()


@pytest.mark.parametrize(("folder", "name", "expected"), each("runs"))
def test_a_saved_run_has_every_setting_so_that_no_default_of_today_reaches_it(
    folder, name, expected
):
    fields = dataclasses.fields(samples.algorithm_of(name).Config)
    assert Folder(folder / name).read_settings()["config"].keys() == {x.name for x in fields}


def test_a_setting_that_version_1_left_out_has_that_versions_default():
    stored = json.loads((samples.SAMPLES / "0.1.0" / "td3" / "run.json").read_text())["settings"]
    assert not stored["config"].keys() & {"divide_bytes", "decay_to", "reward_scale"}
    config = jaxrl.load(samples.SAMPLES / "0.1.0" / "td3").config
    assert (config.divide_bytes, config.decay_to, config.reward_scale) == (True, 0, 1)


@pytest.mark.slow
@pytest.mark.tiers(ci=3)
@pytest.mark.parametrize("name", MIGRATED)
def test_a_run_of_version_1_goes_on_to_the_weights_that_version_1_came_to(name, tmp_path):
    """Each has a setting, an array or a metric that has moved."""
    out = shutil.copytree(samples.SAMPLES / "run-v1-moved" / name, tmp_path / name)
    data = samples.data_of(samples.SAMPLES / "0.1.0", MIGRATED[name])
    options = {"steps": 60, "progress": False}
    with warnings.catch_warnings(action="ignore"):  # One has a rate that decays to 0.
        run = jaxrl.load(out).resume(**options, **{"data": data} if data else {})
    with np.load(out / "params_at_60.npz") as expected:
        found = by_name(run.state.params)
        assert found.keys() == expected.keys()
        for key, value in found.items():
            np.testing.assert_allclose(value, expected[key], rtol=1e-3, atol=1e-5, err_msg=key)
    assert json.loads((out / "run.json").read_text())["version"] == 2
    again = jaxrl.load(out)
    assert_identical(again.state, run.state)
    np.testing.assert_equal(again.history, run.history)


def test_a_built_in_state_within_a_users_own_is_migrated_too():
    folder = Folder(samples.SAMPLES / "0.1.0" / "td3")
    state, (_, path) = jaxrl.load(folder.path).state, folder.latest_checkpoint()
    old = {f"inner.{name}": x for name, x in checkpoints.read(path, "state").items()}
    wanted = by_name({"inner": state, "normalizer": {"mean": np.ones(1)}})
    found = migrations.arrays(old | {"normalizer.mean": np.ones(1)}, "state", wanted, None)
    assert {name for name in wanted.keys() ^ found.keys() if ".config." not in name} == set()


def test_loading_leaves_a_folder_of_version_1_as_it_is_and_renames_its_sweep():
    out = samples.SAMPLES / "run-v1-moved" / "pqn"
    before = {file: file.read_bytes() for file in out.rglob("*.*")}
    run = jaxrl.load(out).select(reward_divisor=10)
    assert run.latest[0]["config/reward_divisor"] == run.state.config.reward_divisor[0] == 10
    assert {file: file.read_bytes() for file in out.rglob("*.*")} == before


def test_a_saved_run_has_its_kept_checkpoints_and_knows_what_it_learned_from():
    folder = samples.SAMPLES / "0.1.0-4"
    run = jaxrl.load(folder / "rebrac")
    assert {steps: int(own.state.updates[0]) for steps, own in run.checkpoints.items()} == {20: 20}
    assert targets.leaks(run.policy()._learned_from, samples.data_of(folder, "pendulum"))


@pytest.mark.parametrize(("folder", "name", "expected"), each("datasets"))
def test_a_saved_dataset_holds_what_it_did(folder, name, expected):
    data = samples.data_of(folder, name)
    assert {"actions": data.action.tolist(), "returns": data.returns.tolist()} == expected
