"""A bad file gets an error that names it, and the field and row where there are any."""

import io
import json
import os
import pickle
import re
import sys
import zipfile

import h5py
import numpy as np
import pytest

from jaxrl.data import load
from tests.data import layouts
from tests.datasets import counter

WRITERS = [layouts.d4rl, layouts.decision_transformer, layouts.stable_baselines, layouts.imitation]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


def episodes():
    rng = np.random.default_rng(0)
    return [
        {"observations": rng.normal(size=(n + 1, 3)), "actions": rng.normal(size=(n, 2))}
        | {"rewards": rng.normal(size=n), "terminated": n < 5}
        for n in (5, 4, 3)
    ]


def refused(path, message):
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}: .*{message}"):
        load(path, endings=5)


@pytest.mark.parametrize("write", [*WRITERS, lambda path, _: counter().save(path)])
def test_a_truncated_file(write, path):
    write(path, episodes())
    whole = path.read_bytes()
    for length in (20, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        refused(path, "truncated")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (layouts.d4rl, "actions is nan at row 7"),
        (layouts.decision_transformer, "episode 1: actions is nan at row 2"),
        (layouts.stable_baselines, "actions is nan at row 7"),
        (layouts.imitation, "acts is nan at row 7"),
    ],
)
def test_nan(write, message, path):
    bad = episodes()
    bad[1]["actions"][2, 1] = np.nan
    write(path, bad)
    refused(path, message)


@pytest.mark.parametrize("write", WRITERS)
def test_ragged_lengths(write, path):
    bad = episodes()
    bad[2]["actions"] = bad[2]["actions"][:-1]
    write(path, bad)
    refused(path, r"(actions|acts|rewards) has \d+ rows")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "it is empty"),
        (b"\x00\x01\x02", "layout is unknown"),
        (b"\x1f\x8b\x08", "compressed"),
        (pickle.dumps(3), "layout is unknown"),
        (pickle.dumps([{"x": [1.0]}]), "episode 0: its layout is unknown: it has x"),
        (pickle.dumps([{"obs": np.zeros(2, "datetime64[D]")}]), "obs must hold numbers"),
        (pickle.dumps([{"obs": [[1.0], [1.0, 2.0]]}]), "obs is ragged.* row 1"),
        (pickle.dumps([{"obs": [[1.0]]}, {"obs": [[1.0, 2.0]]}]), "episode 1: its observation"),
        (pickle.dumps([{"obs": [1.0, 2.0], "dones": [1, 0]}]), "dones is true at row 0"),
        (pickle.dumps([{"obs": [1.0]}]) * 2, "several pickles"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_contents(contents, message, path):
    path.write_bytes(contents)
    refused(path, message)


def test_a_missing_file_and_a_plain_folder(path):
    with pytest.raises(FileNotFoundError, match=re.escape(str(path))):
        load(path)
    path.mkdir()
    refused(path, "a folder must hold CSV, JSON or Parquet files, or be a Minari dataset")


def test_no_code_comes_from_a_file(path, tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    objects = np.array([Maker()])
    for contents in ([{"observations": Maker()}], [{"observations": objects}]):
        path.write_bytes(pickle.dumps(contents))
        refused(path, r"\.mkdir, and only arrays and plain containers")
    layouts.npz(path, {"obs": objects, "dones": [True]})
    refused(path, "obs holds Python objects")
    assert not (tmp_path / "made").exists()


def test_a_file_that_declares_more_than_memory_holds(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("observations", (10**13, 10), np.float32, chunks=(10, 10))
    refused(path, r"declares 400 TB of data \(400 TB in observations\)")

    header = io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": (10**13, 2)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("obs.npy", header.getvalue())
    refused(path, "declares 160 TB")

    path.write_bytes(b"\x80\x04\x8e" + (10**15).to_bytes(8, "little"))
    refused(path, "more data than memory holds: 1 PB")

    path.write_bytes(pickle.dumps([{"obs": [[[0.0] * 10_000] * 10_000] * 10_000}]))
    refused(path, "repeats its objects so often")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "format version 2, and this jaxrl reads up to 1"),
        ({"spec": {}}, "spaces are damaged"),
        ({"fields": {}}, "header is damaged"),
    ],
)
def test_its_own_format_with_another_header(changes, message, path):
    counter().save(path)
    with np.load(path) as file:
        arrays = dict(file)
    header = json.dumps(json.loads(arrays["jaxrl_header"].tobytes()) | changes)
    layouts.npz(path, arrays | {"jaxrl_header": np.frombuffer(header.encode(), np.uint8)})
    refused(path, message)


@pytest.mark.parametrize(("row", "value"), [(0, -3), (2, -1), (3, 0), (9, 4)])
def test_its_own_format_with_a_broken_link(row, value, path):
    counter().save(path)
    with np.load(path) as file:
        arrays = dict(file)
    arrays["link"][row] = value
    layouts.npz(path, arrays)
    refused(path, f"link is {value} at row {row}")


def test_a_damaged_minari_dataset(tmp_path):
    path = tmp_path / "counter-v0"
    counter().save(path, format="minari")
    metadata, main = path / "data" / "metadata.json", path / "data" / "main_data.hdf5"
    stored = json.loads(metadata.read_text())
    for changes, message in [
        ({"total_steps": 10**14}, "declares 1.2 PB"),
        ({"total_episodes": 3}, "counts 10 steps in 3 episodes, but there are"),
        ({"total_episodes": 3, "total_steps": 6}, "counts 6 steps in 3 episodes, but there are"),
        ({"total_episodes": 5}, "but there are 10 in 4"),
    ]:
        metadata.write_text(json.dumps(stored | changes))
        refused(path, message)
    metadata.write_text(json.dumps(stored))
    with h5py.File(main, "r+") as file:
        file["episode_3/rewards"][1] = np.nan
    refused(path, "episode 3: rewards is nan at row 1")
    main.write_bytes(main.read_bytes()[:2000])
    refused(path, "damaged")


def test_a_missing_extra_names_itself(path, monkeypatch):
    layouts.d4rl(path, episodes())
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match="`hdf5` extra"):
        load(path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"\x80\x02]r\xff\xff\xff\x0f.", "numbers an object 268,435,455"),
        (pickle.dumps([{"obs": np.ones(3)}]).replace(b"f8", b"f3"), "truncated or damaged"),
        (b'[{"action": ' + b"9" * 5000 + b"}]", "thousands of digits"),
    ],
    ids=range(3),
)
def test_what_fuzzing_found(read, contents, message):
    with pytest.raises(ValueError, match=message):
        read(contents)
