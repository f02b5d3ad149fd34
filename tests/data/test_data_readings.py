"""Data is read one way, or refused with the argument that settles it."""

import codecs
import pickle

import h5py
import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl.algorithms import bc, ppo
from jaxrl.data import Episodes, OnDisk, load
from tests.helpers import TINY_BC, TINY_PPO

MOVES = "position,velocity,action,reward\n0,0,left,1\n0.1,0,idle,2\n0.2,0,right,3\n"
# Two episodes, of two steps and of one, each with a closing row. Only the first really ended.
RLDS = {
    "observation": np.arange(5.0),
    "action": np.array([1, 0, 0, 1, 0]),
    "reward": np.array([1.0, 2, 0, 3, 0]),
    "is_first": np.array([1, 0, 0, 1, 0], bool),
    "is_last": np.array([0, 0, 1, 0, 1], bool),
    "is_terminal": np.array([0, 0, 1, 0, 0], bool),
}


def hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def text(path, contents):
    path.write_text(contents, encoding="utf-8")
    return path


def assert_is_the_rlds_data(data):
    assert data.lengths.tolist() == [2, 1]
    assert (data.action.tolist(), data.reward.tolist()) == ([1, 0, 1], [1, 2, 3])
    assert data.transitions.next_observation.ravel().tolist() == [1, 2, 4]
    assert (data.terminated.tolist(), data.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])


@pytest.mark.parametrize("labels", [[10, 20, 50], [b"call", b"mail", b"wait"]])
def test_labels_on_disk_are_those_in_memory(tmp_path, labels):
    columns = {"observations": np.zeros((300, 2)), "timeouts": np.arange(300) % 10 == 9}
    path = hdf5(tmp_path / "doses.h5", actions=np.repeat(labels, 100), **columns)
    whole, stored = load(path), OnDisk(path, memory=5000)
    assert stored.spec == whole.spec
    assert stored.spec.action.n == 3
    shards = [stored._shard(i).action for i in range(len(stored._shards))]
    assert np.bincount(np.concatenate(shards)).tolist() == [100] * 3


class TestTheOrderOfNamedActions:
    def test_an_env_needs_it(self, tmp_path):
        path = text(tmp_path / "moves.csv", MOVES)
        load(path).save(tmp_path / "moves.npz")
        arrays = {"observation": np.zeros((3, 2)), "action": ["left", "idle", "right"]}
        for attempt in (
            lambda: load(path, env="MountainCar-v0"),
            lambda: load(tmp_path / "moves.npz", env="MountainCar-v0"),
            lambda: Episodes.from_arrays(**arrays, lengths=[3], env="MountainCar-v0"),
            lambda: jaxrl.train(bc, data=load(path), env="MountainCar-v0", steps=1),
        ):
            with pytest.raises(ValueError, match=r"env's order.*actions=\["):
                attempt()

    def test_it_may_be_any(self, tmp_path):
        path = text(tmp_path / "moves.csv", MOVES)
        for order in (["left", "idle", "right"], ["idle", "left", "right"]):
            data = load(path, actions=order).with_spec("MountainCar-v0")
            assert [order[i] for i in data.action] == ["left", "idle", "right"]

    def test_a_policy_that_learned_without_it_plays_in_no_env(self, tmp_path):
        data = load(text(tmp_path / "moves.csv", MOVES))
        jaxrl.train(bc, data=data, config=TINY_BC, steps=1, out=tmp_path / "run")
        with pytest.raises(ValueError, match="alphabet's order"):
            jaxrl.evaluate("MountainCar-v0", jaxrl.load(tmp_path / "run").policy())


class TestClosingRows:
    def test_rlds_in_each_kind_of_file(self, tmp_path):
        np.savez(tmp_path / "steps.npz", **RLDS)
        episodes = [{k: x[rows] for k, x in RLDS.items()} for rows in (slice(3), slice(3, 5))]
        (tmp_path / "steps.pkl").write_bytes(pickle.dumps(episodes))
        files = tmp_path / "steps.npz", tmp_path / "steps.pkl", hdf5(tmp_path / "steps.h5", **RLDS)
        for source in (*files, pd.DataFrame(RLDS | {"discount": 1.0})):
            assert_is_the_rlds_data(load(source))
        with pytest.raises(ValueError, match="cannot stay on disk"):
            OnDisk(files[2])

    def test_is_first_also_parts_episodes_and_the_flag_may_be_on_the_last_step(self, tmp_path):
        flags = {"is_last": np.arange(5) == 4, "is_terminal": np.arange(5) == 1}
        assert_is_the_rlds_data(load(hdf5(tmp_path / "steps.h5", **RLDS | flags)))

    def test_a_reward_there_is_not_dropped(self, tmp_path):
        with pytest.raises(ValueError, match=r"reward is 1\.0 at row 2, but with is_last"):
            load(hdf5(tmp_path / "steps.h5", **RLDS | {"reward": np.ones(5)}))

    def test_d3rlpy_before_it_had_versions(self, tmp_path):
        arrays = {"observations": RLDS["observation"], "actions": RLDS["action"]}
        arrays |= {"terminals": RLDS["is_terminal"], "episode_terminals": RLDS["is_last"]}
        arrays |= {"rewards": [0.0, 1, 2, 0, 3], "discrete_action": True}
        assert_is_the_rlds_data(load(hdf5(tmp_path / "old.h5", **arrays)))
        assert load(hdf5(tmp_path / "new.h5", **arrays, version="1.0")).steps == 5


def test_a_flat_file_without_time_limits_needs_endings(tmp_path):
    path = hdf5(tmp_path / "flat.h5", observations=np.ones((7, 1)), terminals=np.arange(7) == 6)
    for read in (load, OnDisk):
        with pytest.raises(ValueError, match=r"does not mark time limits.*`endings`"):
            read(path)
        assert read(path, endings=3).lengths.tolist() == [3, 3, 1]
        assert read(path, endings="terminated").lengths.tolist() == [7]
    path = hdf5(tmp_path / "never.h5", observations=np.ones((7, 1)), timeouts=np.zeros(7))
    assert load(path, endings=3).lengths.tolist() == [3, 3, 1]


@pytest.mark.parametrize(
    ("space", "settings", "is_standardized", "has_cnn"),
    [
        (jaxrl.Box(-np.inf, np.inf, (60, 35)), {}, True, False),
        (jaxrl.Box(-np.inf, np.inf, (60, 36)), {}, True, False),
        (jaxrl.Box(0, 255, (36, 36, 1)), {}, True, True),
        (jaxrl.Box(0, 1, (60, 36)), {}, False, True),
        (jaxrl.Box(-np.inf, np.inf, (60, 36)), {"floats_as_images": True}, False, True),
    ],
)
def test_floats_are_an_image_only_by_their_space(space, settings, is_standardized, has_cnn):
    spec, config = jaxrl.Spec(space, jaxrl.Discrete(2)), TINY_PPO.replace(**settings)
    state = jax.eval_shape(lambda: ppo.init(jax.random.key(0), spec, config))
    assert (state.preprocessor.normalizer.mean.shape == space.shape) == is_standardized
    assert any(x.ndim == 4 for x in jax.tree.leaves(state.params)) == has_cnn


class TestTables:
    def test_a_repeated_header_is_no_row(self, tmp_path):
        clean = load(text(tmp_path / "clean.csv", MOVES + MOVES.partition("\n")[2]))
        frame = pd.read_csv(text(tmp_path / "joined.csv", MOVES * 2))
        frame.to_excel(tmp_path / "joined.xlsx", index=False)
        marked = text(tmp_path / "marked.csv", f"\ufeff{MOVES}" * 2)
        for source in (tmp_path / "joined.csv", tmp_path / "joined.xlsx", frame, marked):
            data = load(source)
            assert data.spec == clean.spec
            np.testing.assert_array_equal(data.observation, clean.observation)
        with pytest.raises(ValueError, match="line 9"):
            load(text(tmp_path / "bad.csv", MOVES * 2 + "0,0,left,x\n"))
        other = MOVES + "velocity,position,action,reward\n0,1,left,1\n"
        with pytest.raises(ValueError, match="another order"):
            load(text(tmp_path / "other.csv", other))

    def test_a_note_in_brackets_is_text(self, tmp_path):
        table = "x,action,reward,note\n1,a,1,[test]\n2,b,1,\n3,a,0,[see {x}]\n"
        data = load(text(tmp_path / "notes.csv", table))
        assert data.spec.observation.categories["note"] == ("[see {x}]", "[test]")

    def test_an_error_in_a_cell_is_refused_in_a_workbook_too(self, tmp_path):
        frame = pd.DataFrame({"x": [1, "#DIV/0!", 3], "action": [0, 1, 0], "reward": 1})
        frame.to_csv(tmp_path / "error.csv", index=False)
        frame.to_excel(tmp_path / "error.xlsx", index=False)
        for name in ("error.csv", "error.xlsx"):
            with pytest.raises(ValueError, match=r"x is '#DIV/0!' at row 1 \(line 3\)"):
                load(tmp_path / name)

    def test_whole_floats_are_not_trained_on_until_their_kind_is_known(self):
        data = Episodes.from_arrays(observation=np.ones((4, 1)), action=[0.0, 1] * 2, lengths=[4])
        with pytest.raises(ValueError, match="whole numbers stored as floats"):
            jaxrl.train(bc, data=data, steps=1)


class Again:
    """Pickles as one more call of a function, on arguments that the pickle has already."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def nested(depth, leaf):
    return leaf if not depth else [nested(depth - 1, leaf)] * 100


class TestPickles:
    @pytest.mark.parametrize(
        "fields",
        [
            {"observations": nested(4, 0.5)},
            {"observations": nested(5, [])},
            {"actions": ["x" * 500_000] * 1000},
            {"actions": ["x" * 500_000, *"y" * 1000]},
            {"other": [Again(codecs.encode, (x, "latin1")) for x in ["x" * 10**6] * 99]},
        ],
    )
    def test_what_one_expands_to_is_bounded(self, tmp_path, fields):
        (path := tmp_path / "small.pkl").write_bytes(pickle.dumps({"observations": [1.0]} | fields))
        with pytest.raises(ValueError, match="repeats its objects so often"):
            load(path)

    def test_a_large_one_may_not_number_an_object_in_the_billions(self, tmp_path):
        contents = pickle.dumps(b"x" * 2**21, 3)[:-1] + b"r\xff\xff\xff\x7f."
        (path := tmp_path / "large.pkl").write_bytes(contents)
        with pytest.raises(ValueError, match="numbers an object 2,147,483,647"):
            load(path)
