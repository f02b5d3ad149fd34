import functools
import json
import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import jaxrl
from jaxrl.algorithms import dqn
from jaxrl.envs import TimeLimit
from jaxrl.experiment.storage import checkpoints, descriptions
from jaxrl.experiment.storage.folder import Folder
from jaxrl.networks import MLP
from tests import probes
from tests.helpers import TINY, assert_identical, member, train

SAMPLE = pathlib.Path(__file__).parents[1] / "samples" / "run-v1"
SAMPLE_VALUES = [1.2096376, 0.11486223]  # What its second seed gave when it was saved.


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "run")


def edit_manifest(folder, change):
    manifest = json.loads((folder / "run.json").read_text())
    change(manifest)
    (folder / "run.json").write_text(json.dumps(manifest))


@pytest.mark.slow
def test_a_built_in_run_loads_from_a_relative_path_with_nothing_passed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = jaxrl.envs.make("CartPole-v1", gravity=3.3, max_episode_steps=20)
    run = train(env=env, seed=3, seeds=2, out="runs/one")
    loaded = jaxrl.load("runs/one")
    assert_identical(loaded.state, run.state)
    assert_identical(loaded.policy(seed=4, explore=True), run.policy(seed=4, explore=True))
    assert (loaded.seeds, loaded.steps, loaded.config) == ([3, 4], 200, TINY)
    assert (loaded.env.env.gravity, loaded.env.max_episode_steps) == (3.3, 20)
    assert train(env=loaded.env, config=loaded.config, seed=3, seeds=2, out="runs/one").steps == 200


def test_the_committed_sample_opens_whole_and_continues(sample):
    run = jaxrl.load(sample)
    assert (run.seeds, run.steps, len(run.history)) == ([0, 1], 200, 4)
    assert run.latest[1]["updates"] == 197
    values = dqn.q_values(member(run.state, 1), np.float32([0.1, -0.2, 0.05, 0.3]))
    np.testing.assert_allclose(values, SAMPLE_VALUES, rtol=1e-5)
    longer = train(config=run.config, seeds=2, steps=300, out=sample)
    assert longer.state.updates.tolist() == [297, 297]
    np.testing.assert_equal(longer.history[:4], run.history)


@pytest.mark.slow
def test_the_sample_that_two_hosts_saved_opens_whole_on_one_device(tmp_path):
    out = shutil.copytree(SAMPLE.with_name("run-v2-shards"), tmp_path / "run")
    files = [np.load(out / f"checkpoints/300/loop.{host}.npz") for host in range(2)]
    blocks = [file[name] for file in files for name in file if "storage.packed" in name]
    assert jaxrl.load(out).resume(steps=304, progress=False).state.env_steps.tolist() == [304]
    (name,) = (x for x in np.load(out / "checkpoints/304/loop.npz") if "storage.packed" in x)
    before, after = np.concatenate(blocks, 1), np.load(out / "checkpoints/304/loop.npz")[name]
    assert np.count_nonzero((before != after).any(axis=2)) == 4  # The new step of each env.


def test_what_the_user_supplied_must_be_passed_again_but_history_needs_nothing(tmp_path):
    env = TimeLimit(probes.Team(), 4)
    config = TINY.replace(network=MLP((8,), 3, jnp.tanh))
    run = train(env=env, config=config, out=tmp_path)

    partial = jaxrl.load(tmp_path)
    np.testing.assert_equal(partial.history, run.history)
    assert len(partial.plot(path=tmp_path / "curve.png").lines) == 2
    with pytest.raises(
        ValueError, match=r"config.network was MLP\(activation=tanh, .*config=...\)"
    ):
        partial.policy()
    assert_identical(jaxrl.load(tmp_path, config=config).state, run.state)

    with pytest.raises(
        ValueError, match=r"config.network was MLP\(activation=tanh, .* now MLP\(hid"
    ):
        jaxrl.load(tmp_path, env=env, config=config.replace(network=MLP((8,), 3)))
    with pytest.raises(ValueError, match="max_episode_steps was 4, and is now 5"):
        jaxrl.load(tmp_path, env=TimeLimit(probes.Team(), 5))
    assert_identical(jaxrl.load(tmp_path, env=env, config=config).state, run.state)


def test_a_users_algorithm_must_be_passed_again(tmp_path):
    run = jaxrl.train(probes.spy, env="CartPole-v1", steps=5, out=tmp_path, progress=False)
    with pytest.raises(ValueError, match=r"the algorithm Spy .* algorithm=..."):
        jaxrl.load(tmp_path).policy()
    with pytest.raises(ValueError, match=r"algorithm\.name was 'Spy', and is now 'dqn'"):
        jaxrl.load(tmp_path, algorithm=dqn)
    assert_identical(jaxrl.load(tmp_path, algorithm=probes.spy).state, run.state)


def test_descriptions_tell_functions_apart_and_know_them_again():
    def huber(delta):
        return lambda q, y: optax.huber_loss(q, y, delta=delta)

    def build():
        return [
            {},
            {"optimizer": optax.sgd},
            {"optimizer": functools.partial(optax.adam, b1=0.5)},
            {"optimizer": functools.partial(optax.adam, b1=0.6)},
            {"optimizer": lambda rate: optax.chain(optax.clip(1.0), optax.adam(rate))},
            {"optimizer": lambda rate: optax.chain(optax.clip(2.0), optax.adam(rate))},
            {"optimizer": lambda rate: optax.chain(optax.clip(2.0), optax.sgd(rate))},
            {"optimizer": lambda rate: optax.adam(rate, b1=0.5)},
            {"optimizer": lambda rate: optax.adam(rate, b2=0.5)},
            *({"optimizer": eval("lambda r: r * scale", {"scale": scale})} for scale in (1, 2)),
            {"network": nn.Dense(2, kernel_init=nn.initializers.orthogonal(1.0))},
            {"network": nn.Dense(2, kernel_init=nn.initializers.orthogonal(2.0))},
            {"loss": huber(1.0)},
            {"loss": huber(jnp.float32(2.0))},
            {"network": nn.Sequential([nn.Dense(4), nn.relu, nn.Dense(2)])},
            {"network": nn.Sequential([nn.Dense(4), nn.tanh, nn.Dense(2)])},
            {"network": nn.Sequential([nn.Dense(4, use_bias=False), nn.tanh, nn.Dense(2)])},
        ]

    first, again = (
        [json.dumps(descriptions.describe_fields(dqn.Config(**changes))) for changes in build()]
        for _ in range(2)
    )
    assert first == again
    assert len(set(first)) == len(first)


def test_a_setting_that_is_newer_than_the_run_takes_its_default(sample):
    edit_manifest(sample, lambda manifest: manifest["settings"]["config"].pop("double"))
    config = jaxrl.load(sample).config
    assert config.double is True
    assert jaxrl.load(sample, config=config).state.updates.tolist() == [197, 197]


def test_a_number_that_is_newer_than_the_checkpoint_takes_its_default(sample):
    run, place = jaxrl.load(sample), sample / "checkpoints" / "400"
    older = run.state.replace(config=jax.tree.map(lambda x: x, run.state.config))
    vars(older.config)["priority_exponent"] = None
    shutil.rmtree(place)
    checkpoints.save(place, {"state": older})
    edit_manifest(sample, lambda manifest: manifest["settings"]["config"].pop("priority_exponent"))
    assert_identical(jaxrl.load(sample).state, run.state)


def test_checkpoints_keep_dtypes_keys_and_empty_arrays(tmp_path):
    tree = {
        "image": {"pixels": jnp.arange(12, dtype=jnp.uint8).reshape(2, 6)},
        "keys": (jax.random.split(jax.random.key(1)), jax.random.key(2, impl="rbg")),
        "half": jnp.bfloat16([1.5]),
        "empty": jnp.zeros((2, 0)),
    }
    checkpoints.save(tmp_path / "saved", {"part": tree})
    restored = Folder(tmp_path).restore(tmp_path / "saved", "part", tree)
    assert_identical(restored, tree)
    assert restored["keys"][1].dtype == tree["keys"][1].dtype
    for template, message in [
        (tree | {"half": jnp.ones(1)}, r"part.half as .V2\[1\], but these settings make it"),
        (tree | {"more": jnp.ones(1)}, "has no part.more"),
        (tree | {"half": None}, "has part.half, which is not expected"),
    ]:
        with pytest.raises(ValueError, match=message):
            Folder(tmp_path).restore(tmp_path / "saved", "part", template)


class TestDamage:
    def test_a_folder_with_no_run(self, tmp_path):
        with pytest.raises(FileNotFoundError, match="holds no run"):
            jaxrl.load(tmp_path)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda m: m.update(version=3), "format version 3.*upgrade jaxrl"),
            (lambda m: m.update(format="other"), "was not written by jaxrl"),
            (lambda m: m["settings"]["env"].pop("name"), "damaged: settings.env.name is None"),
        ],
    )
    def test_a_bad_manifest(self, sample, change, message):
        edit_manifest(sample, change)
        with pytest.raises(ValueError, match=message):
            jaxrl.load(sample)

    @pytest.mark.parametrize("line", ["{oops", "[1]", '{"step": 1, "seed": 0, "loss": "1,5"}'])
    def test_a_bad_line_of_history_is_named(self, sample, line):
        with (sample / "history.jsonl").open("a") as file:
            file.write(line + "\n")
        with pytest.raises(ValueError, match=r"history\.jsonl, line 5"):
            jaxrl.load(sample)

    def test_lost_rows_and_changed_notes_are_noticed(self, tmp_path):
        train(out=tmp_path)
        history, notes = tmp_path / "history.jsonl", tmp_path / "checkpoints/200/notes.json"
        history.write_text(history.read_text().splitlines()[0] + "\n\0\0\0")
        with pytest.warns(RuntimeWarning, match="has 1 of the 2 rows of history"):
            jaxrl.load(tmp_path)
        notes.write_text(notes.read_text().replace("rows", "rowz"))
        with pytest.raises(ValueError, match=r"damaged: notes\.json"):
            jaxrl.load(tmp_path).policy()

    def test_files_that_an_editor_saved_again_read_the_same(self, sample):
        for name in ("run.json", "history.jsonl"):
            text = (sample / name).read_text()
            (sample / name).write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
        np.testing.assert_equal(jaxrl.load(sample).history, jaxrl.load(SAMPLE).history)

    @pytest.mark.parametrize("how", ["cut", "one bit", "a pickle", "absent"])
    def test_a_damaged_checkpoint_leaves_the_history_and_is_not_trained_over(self, sample, how):
        file = sample / "checkpoints" / "400" / "state.npz"
        content = bytearray(file.read_bytes())
        content[content.index(jaxrl.load(sample).state.params["0"]["kernel"].tobytes())] ^= 1
        file.write_bytes(content[:-99] if how == "cut" else content)
        if how == "a pickle":
            np.savez(file, updates=np.array([print]))
        elif how == "absent":
            file.unlink()
        run = jaxrl.load(sample)
        assert len(run.history) == 4
        with pytest.raises(ValueError, match="is damaged"):
            run.policy()
        with pytest.raises(ValueError, match="is damaged"):
            train(config=run.config, seeds=2, steps=300, out=sample)
        assert len(jaxrl.load(sample).history) == 4
