"""LeRobot's folders and robomimic's files, laid out as their makers' code writes them."""

import json
import warnings

import numpy as np
import pytest

import jaxrl
from jaxrl import cli
from jaxrl.data import DataWarning, OnDisk, load
from tests.datasets import assert_same

pa, pq, h5py = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet", "h5py"))

LENGTHS = [3, 5, 2, 4, 1, 2, 3, 3, 2, 4, 3, 2]  # Over ten, so that the order of names matters.
EPISODE = np.repeat(np.arange(len(LENGTHS)), LENGTHS)
FRAME = np.concatenate([np.arange(length) for length in LENGTHS])
STATE = np.float32(np.stack([EPISODE, FRAME], 1))
ACTION, IS_LAST = STATE / 16 + 0.25, np.diff(EPISODE, append=-1) != 0
ONLY_STATE = {"features": "observation.state"}


def frames(**changes):
    def vectors(x):
        return pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])

    columns = {"observation.state": vectors(STATE), "action": vectors(ACTION)}
    columns |= {"timestamp": np.float32(FRAME / 30), "frame_index": FRAME}
    columns |= {"episode_index": EPISODE, "index": np.arange(len(FRAME)), "task_index": 0 * FRAME}
    return pa.table({name: x for name, x in (columns | changes).items() if x is not None})


def lerobot(folder, version=3, table=None, cameras=()):
    table = frames() if table is None else table
    (chunk := folder / "data" / "chunk-000").mkdir(parents=True)
    if version == 2:
        for i in range(len(LENGTHS)):
            pq.write_table(table.filter(i == EPISODE), chunk / f"episode_{i:06d}.parquet")
    else:
        pq.write_table(table[:14], chunk / "file-000.parquet", row_group_size=5)
        pq.write_table(table[14:], chunk / "file-001.parquet")
    features = {name: {"dtype": "float32"} for name in table.column_names}
    features |= {name: {"dtype": "video"} for name in cameras}
    info = {"features": features, "total_frames": len(FRAME)}
    (folder / "meta" / "episodes").mkdir(parents=True)
    pq.write_table(pa.table({"length": LENGTHS}), folder / "meta" / "episodes" / "0.parquet")
    info |= {"codebase_version": f"v{version}.0", "splits": {"train": "0:9", "val": "9:12"}}
    (folder / "meta" / "info.json").write_text(json.dumps(info))
    return folder


def robomimic(path, dones=IS_LAST, change=lambda file: None):
    with h5py.File(path, "w") as file:
        for i in range(len(LENGTHS)):
            demo, rows = file.create_group(f"data/demo_{i}"), i == EPISODE
            for group, later in (("obs", 0), ("next_obs", 1)):
                demo[f"{group}/robot0_eef_pos"] = np.float64(STATE[rows] + [0, later])
                demo[f"{group}/agentview_image"] = np.full((rows.sum(), 4, 4, 3), i, np.uint8)
            demo["actions"], demo["states"] = np.float64(ACTION[rows]), np.zeros((rows.sum(), 9))
            demo["rewards"], demo["dones"] = np.float64(dones[rows]), np.int64(dones[rows])
        file["mask/valid"] = np.array(["demo_10", "demo_2"], "S")
        file["mask/train"] = np.array(["demo_0", "demo_1", "demo_3"], "S")
        change(file)
    return path


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("part", ["", "data", "data/*/*.parquet"])
@pytest.mark.parametrize("columns", [None, ONLY_STATE])
def test_lerobot_gives_whole_episodes(version, part, columns, tmp_path):
    data = load(lerobot(tmp_path, version) / part, columns=columns)
    assert data.lengths.tolist() == LENGTHS
    np.testing.assert_array_equal(data.observation, STATE)
    np.testing.assert_array_equal(data.action, ACTION)
    assert data.reward is None
    assert "not read: task_index, timestamp" in str(data)


def test_and_so_do_one_of_its_files_and_a_frame_of_it(tmp_path):
    pq.write_table(frames(), tmp_path / "alone.parquet")
    for source in (tmp_path / "alone.parquet", frames().to_pandas()):
        data = load(source, columns=ONLY_STATE, endings="truncated")
        assert data.lengths.tolist() == LENGTHS
        np.testing.assert_array_equal(data.observation, STATE)


def test_lerobots_rewards_endings_splits_and_further_columns(tmp_path):
    extra = {"next.reward": np.float32(FRAME), "next.done": IS_LAST & (EPISODE != 0)}
    extra |= {"observation.grid": [[[x, 0], [0, 1]] for x in FRAME], "grip": np.float32(EPISODE)}
    folder = lerobot(tmp_path, table=frames(**extra))
    with pytest.warns(DataWarning, match="for 11 episodes, the data cannot tell a time limit"):
        load(folder)
    data = load(folder, columns={"action": ["action", "grip"]}, endings=5)
    assert data.observation.keys() == {"observation.state", "observation.grid"}
    np.testing.assert_array_equal(data.observation["observation.grid"][:, 0, 0], FRAME)
    np.testing.assert_array_equal(data.action, np.column_stack([ACTION, EPISODE]))
    np.testing.assert_array_equal(data.reward, FRAME)
    np.testing.assert_array_equal(data.terminated, IS_LAST & (EPISODE > 1))
    later = load(folder, columns=ONLY_STATE, split="val", endings=5)
    np.testing.assert_array_equal(later.observation, STATE[EPISODE >= 9])


SOLVED, CUT = IS_LAST & (EPISODE % 2 == 0), IS_LAST & (EPISODE % 3 == 0)


@pytest.mark.parametrize(
    ("flags", "terminated", "undecided"),
    [
        ({"done": IS_LAST | np.roll(IS_LAST, -1), "success": SOLVED}, SOLVED, ~SOLVED),  # PushT's.
        ({"done": IS_LAST, "truncated": CUT}, ~CUT, IS_LAST & ~IS_LAST),
        ({"success": SOLVED, "truncated": CUT}, SOLVED & ~CUT, ~SOLVED & ~CUT),
    ],
)
@pytest.mark.filterwarnings("ignore:.*cannot tell a time limit")
def test_an_ending_is_decided_by_its_own_flags_alone(flags, terminated, undecided, tmp_path):
    extra = {f"next.{name}": x for name, x in (flags | {"reward": np.float32(FRAME)}).items()}
    folder = lerobot(tmp_path, table=frames(**extra))
    for split, episodes in [(None, slice(None)), ("val", slice(9, None))]:
        data = load(folder, split=split)
        ends = data.starts + data.lengths - 1
        np.testing.assert_array_equal(data.terminated[ends], terminated[IS_LAST][episodes])
        np.testing.assert_array_equal(data.undecided, undecided[IS_LAST][episodes])


def test_several_hdf5_files_are_joined(tmp_path):
    paths = [robomimic(tmp_path / f"task_{i}.hdf5") for i in range(2)]
    for given in (paths, tmp_path / "*.hdf5"):
        data = load(given, split="valid", endings="terminated")
        np.testing.assert_array_equal(data.action, [*ACTION[np.isin(EPISODE, [2, 10])]] * 2)


def test_it_says_what_a_policy_will_miss(tmp_path):
    inside = {"observation.images.wrist": [{"bytes": b"PNG", "path": ""}] * len(FRAME)}
    folder = lerobot(tmp_path, 2, frames(task_index=EPISODE % 2, **inside), ["observation.top"])
    (folder / "data" / "chunk-000" / "episode_000011.parquet").unlink()
    with pytest.warns(DataWarning) as caught:
        load(folder)
    said = " ".join(str(warning.message) for warning in caught)
    assert "will not see observation.images.wrist, observation.top" in said
    assert "it shows 2 tasks" in said
    assert "32 frames, but meta/info.json counts 34" in said
    with pytest.warns(DataWarning) as caught:
        load(folder, columns=ONLY_STATE)
    assert ["tasks" in str(warning.message) for warning in caught] == [False, True]
    with pytest.raises(ValueError, match=r"cameras are not read.*some of observation.state"):
        load(folder, columns={"features": ["observation.top"]})


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (frames(frame_index=FRAME[::-1]), {}, "in episode 0, frame 0 follows frame 1"),
        (frames(episode_index=EPISODE % 5), {}, "episode 0 is in several places"),
        (frames(action=[[1.0] * (2 - (x == 4)) for x in FRAME]), {}, "group 1: action is ragged"),
        (frames(action=np.where(EPISODE == 4, np.nan, 0.5)), {}, "001.parquet: action is nan"),
        (frames(action=None), {}, "nothing is read as its action"),
        (frames(), {"columns": {"features": "observation.stat"}}, "is it 'observation.state'"),
        (frames(), {"columns": {"propensity": "index"}}, "takes features, action, reward"),
        (frames(), {"split": "test"}, "its splits are train, val"),
    ],
)
def test_a_faulty_lerobot_folder_is_refused(table, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(lerobot(tmp_path, table=table), **options)


def test_a_clone_without_its_large_files_is_refused(tmp_path):
    (lerobot(tmp_path) / "data/chunk-000/file-001.parquet").write_text("version git-lfs")
    with pytest.raises(ValueError, match=r"file-001.parquet: .* Git LFS's pointer"):
        load(tmp_path)


def test_robomimic_gives_whole_episodes(tmp_path):
    solved = FRAME >= 1  # The task may count as solved at many steps.
    with pytest.warns(DataWarning, match="for 4 episodes, the data cannot tell"):
        data = load(robomimic(tmp_path / "demo.hdf5", solved))
    assert data.lengths.tolist() == LENGTHS
    np.testing.assert_array_equal(data.observation["robot0_eef_pos"], STATE)
    np.testing.assert_array_equal(data.observation["agentview_image"][:, 0, 0, 0], EPISODE)
    following = data.transitions.next_observation["robot0_eef_pos"]
    np.testing.assert_array_equal(following, STATE + np.float32([0, 1]))
    np.testing.assert_array_equal(data.action, ACTION)
    np.testing.assert_array_equal(data.reward, solved)
    np.testing.assert_array_equal(data.terminated, IS_LAST & (FRAME >= 2))
    assert data.spec.observation["agentview_image"].dtype == np.uint8
    assert "split chooses among train, valid" in str(data)
    valid = load(tmp_path / "demo.hdf5", split="valid", columns={"features": "robot0_*"}, endings=5)
    np.testing.assert_array_equal(valid.observation["robot0_eef_pos"][valid.starts, 0], [2, 10])
    assert valid.observation.keys() == {"robot0_eef_pos"}


def replaced(key, value=None):
    def change(file):
        del file[key]
        if value is not None:
            file[key] = value

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (replaced("data/demo_0/obs"), "dataset_states_to_obs.py"),
        (replaced("data/demo_3/rewards"), "demo_3: it has no rewards, which demo_0 has"),
        (replaced("data/demo_3/actions", np.zeros((5, 2))), r"demo_3: actions has shape \(5, 2\)"),
        (replaced("data/demo_3/actions", np.zeros((4, 3))), "demo_3 has rows of"),
        (replaced("data/demo_3/actions", np.full((4, 2), np.inf)), "demo_3: actions is inf at"),
        (replaced("data/demo_3", h5py.ExternalLink("other.hdf5", "/")), "refers to another file"),
        (replaced("data/demo_1"), "mask/train lists demo_1, which is not in data"),
    ],
)
def test_a_faulty_robomimic_file_is_refused(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(robomimic(tmp_path / "demo.hdf5", change=change), split="train", endings=5)


@pytest.mark.parametrize("make", [lerobot, robomimic])
def test_on_disk_they_give_what_they_give_in_memory(make, tmp_path):
    options = {"split": "train", "endings": 5}
    whole, stored = (
        load(make(tmp_path / "x"), **options),
        OnDisk(tmp_path / "x", **options, memory=900),
    )
    assert len(stored._shards) > 1
    assert_same(stored._joined(range(len(stored._pieces))), whole)


@pytest.mark.slow
def test_the_command_trains_on_a_split_from_disk_and_scores_another(tmp_path):
    flags = ["--data", lerobot(tmp_path / "arm"), "--columns", "features=observation.state"]
    flags += ["--split", "train", "--held-out", "val", "--on-disk", "--out", tmp_path / "run"]
    with warnings.catch_warnings(action="error", category=DataWarning):
        cli.main(["train", "flow_bc", *map(str, flags), "--steps", "4", "--config.hidden", "8"])
    run = jaxrl.load(tmp_path / "run")
    assert any("held_out" in key for key in run.latest[0])
    np.testing.assert_allclose(np.ravel(run.state.action_centre), ACTION[EPISODE < 9].mean(0), 1e-5)
