"""Tables of logged decisions: in every format, as people save them, and with every mistake."""

import bz2
import dataclasses
import gzip
import json
import lzma
import pathlib
import re
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxrl
from jaxrl.data import DataWarning, Episodes, load
from jaxrl.data.files.tables import compression
from jaxrl.data.files.tables import table as limits
from tests.datasets import assert_same

CLEAN = """\
mdp_id,sequence_number,age,city,action,action_probability,reward,terminated
b,7,41.5,Oslo,mail,0.25,2,true
a,10,,Rome,call,0.5,-1.5,false
b,2,40.5,Zürich,call,0.75,0.5,false
a,9,23,Rome,wait,1,0,false
"""
NAN = np.nan


def reagent_rows():
    """Two episodes, shuffled, with sparse features, masks by name and metrics."""
    names = "mdp_id sequence_number state_features action possible_actions reward metrics"
    rows = [
        ("7", 5, {"10": 4.0}, "up", ["up"], 3.0, {"cost": 2.0}),
        ("7", 1, {"2": 1.5, "10": 3.0}, "down", ["up", "down", "stay"], 1.0, {}),
        ("8", 0, {"2": 2.5}, "up", ["down", "up"], 2.0, {"cost": 1.0}),
    ]
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


def test_rows_become_episodes(read):
    data = read(CLEAN)
    rows, spec = data.transitions, data.spec
    assert (spec.observation.names, spec.action.names) == (
        ("age", "city"),
        ("call", "mail", "wait"),
    )
    assert spec.observation.categories == {"city": ("Oslo", "Rome", "Zürich")}
    np.testing.assert_array_equal(rows.observation, [[23, 1], [NAN, 1], [40.5, 2], [41.5, 0]])
    assert data.lengths.tolist() == [2, 2]
    assert rows.action.tolist() == [2, 0, 0, 1]
    assert rows.reward.tolist() == [0, -1.5, 0.5, 2]
    np.testing.assert_allclose(np.exp(rows.log_prob), [1, 0.5, 0.75, 0.25], rtol=1e-6)
    assert rows.extras["time_diff"].tolist() == [1, 1, 5, 1]
    assert rows.terminated.tolist() == [False, False, False, True]
    assert data.has_next.tolist() == [True, False, True, False]


def european(text):
    return text.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace(",", "\t"),
        european(CLEAN),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        "".join('"' + line.replace(",", '" , "') + '"\n' for line in CLEAN.splitlines()),
        CLEAN.replace(",reward", ",Reward (USD)").replace("10,,", "10,-,"),
        CLEAN.replace("ü", "u\u0308"),
        CLEAN.replace("mdp_id,sequence_number,age", "MDP ID, Sequence Number ,AGE"),
        CLEAN.replace("true", "TRUE").replace("10,,", "10,NA,"),
        CLEAN.replace("\n", "\n\n,,,,,,,\n"),
        european("Decisions, by week\nExported 2026-01-05,,,,,,,\n\n" + CLEAN),
        "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
        gzip.compress(CLEAN.encode()),
        bz2.compress(CLEAN.encode()),
        lzma.compress(CLEAN.encode()),
        pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    ],
    ids=range(17),
)
def test_a_table_as_people_save_it(read, saved):
    assert_same(read(saved), read(CLEAN))


@pytest.mark.parametrize(
    ("encoding", "labels", "note"),
    [
        ("ascii", ["Oslo", "Rome"], None),
        ("utf-8", ["Málaga", "Москва"], None),
        ("cp1252", ["España", "Málaga"], "Windows-1252"),
        ("cp1252", ["at 25 °C", "for €5"], "Windows-1252"),
        ("cp1252", ["ação", "não"], "Windows-1252"),
        ("utf-32-le", ["Oslo", "Zürich"], None),
    ],
)
def test_text_is_decoded_and_only_a_code_page_is_noted(read, encoding, labels, note):
    rows = "".join(f"{20 + i},{labels[i % 2]},{i % 3},0.5\n" for i in range(40))
    data = read(f"age,city,action,reward\n{rows}".encode(encoding))
    assert list(data.spec.observation.categories["city"]) == labels
    assert re.findall(r"read as (Windows-\d+)", str(data)) == ([note] if note else [])


@pytest.mark.parametrize(("encoding", "word"), [("cp1251", "Москва"), ("cp1253", "Αθήνα")])
def test_another_alphabets_code_page_is_refused_even_for_one_word(read, encoding, word):
    rows = "".join(f"{i},{word if i == 700 else 'Oslo'},{i % 3},0.5\n" for i in range(3000))
    with pytest.raises(ValueError, match="another code page; save it as UTF-8"):
        read(f"age,city,action,reward\n{rows}".encode(encoding))


@pytest.mark.parametrize("form", ["frame", "arrow", "parquet", "lines", "array", "csv", "zip"])
def test_every_format_gives_the_same(form, tmp_path):
    path, frame = tmp_path / "log", pd.DataFrame(reagent_rows())
    if form == "parquet":  # With maps, as Spark writes them.
        kinds = {"state_features": pa.int64(), "metrics": pa.string()}
        columns = {name: list(frame[name]) for name in frame}
        columns["state_features"] = [{int(k): x[k] for k in x} for x in frame.state_features]
        maps = {n: pa.array(columns[n], pa.map_(key, pa.float64())) for n, key in kinds.items()}
        pq.write_table(pa.table(columns | maps), path, compression="zstd")
    elif form in ("lines", "array"):
        frame.to_json(path, orient="records", lines=form == "lines")
    elif form == "csv":
        frame.to_csv(path)
    elif form == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("log.csv", frame.to_csv())
    source = {"frame": frame, "arrow": pa.Table.from_pandas(frame)}.get(form, path)
    data = load(source, endings="terminated")

    rows = data.transitions
    assert (data.spec.observation.names, data.lengths.tolist()) == (("2", "10"), [2, 1])
    assert data.spec.action.names == ("down", "stay", "up")
    np.testing.assert_array_equal(rows.observation, [[1.5, 3], [NAN, 4], [2.5, NAN]])
    assert rows.mask.tolist() == [[1, 1, 1], [0, 0, 1], [1, 0, 1]]
    assert rows.next_mask[0].tolist() == [0, 0, 1]
    assert rows.extras["metrics"]["cost"].tolist() == [0, 2, 1]
    assert rows.extras["time_diff"][0] == 4


def test_a_mapping_and_a_bandit_log(read):
    text = "when,item,click,zip,x_1,x_2,spend\n"
    text += "2026-01-01,5,1,10115,1,2,3\n2026-01-02,3,0,80331,3,4,0\n"
    columns = {"action": "Item", "reward": "click", "categorical": "zip", "metrics": ["spend"]}
    data = read(text, columns=columns, actions=range(3, 7))
    assert data.spec.action == jaxrl.Discrete(4, start=3)
    assert data.spec.observation.names == ("zip", "x_1", "x_2")
    assert (data.action.tolist(), data.terminated.tolist()) == ([5, 3], [True, True])
    assert "not read: when" in str(data)
    data = read(text, columns={"action": ["x_*"], "features": "spend", "reward": "click"})
    assert (data.action.tolist(), data.observation.tolist()) == ([[1, 2], [3, 4]], [[3], [0]])


def test_a_column_whose_role_was_taken_away_is_no_feature(read):
    text = "age,action,reward,profit,propensity,log_prob\n30,a,1,2,0.5,-0.7\n"
    data = read(text, columns={"reward": "profit", "propensity": None})
    assert data.spec.observation.names == ("age",)


def test_nested_fields_may_be_named_and_maps_may_be_null(read):
    rows = [{"offer": {"id": i}, "ctx": {"allowed": [i, 3]}} for i in (1, 2)]
    columns = {"action": "offer.id", "possible_actions": "ctx.allowed"}
    data = read("\n".join(map(json.dumps, rows)), columns=columns)
    assert data.spec.action == jaxrl.Discrete(3, start=1)
    assert data.transitions.mask.tolist() == [[1, 0, 1], [0, 1, 1]]
    data = read("action,features\na,{'x': 2}\nb,null\n")
    np.testing.assert_array_equal(data.observation, [[2], [NAN]])
    with pytest.raises(ValueError, match="NA may be a blank or the name of an action"):
        read("action\na\nNA\n")


def test_ids_are_compared_exactly(read):
    ids = [2**53, 2**53 + 1, "01", "1", "plumless", "buckeroo"]  # The last two share a CRC32.
    text = "episode,step,action\n" + "".join(f"{id},0,a\n" for id in ids)
    assert len(read(text)) == 6


def test_an_ending_that_is_not_marked_is_left_to_the_user(read):
    with pytest.warns(DataWarning, match="endings"):
        assert read(CLEAN, columns={"terminated": None, "features": "age"}).undecided.all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a,9,", "a,10,", r"'10' at row 3 \(line 5\), and also at row 1 \(line 3\).* mdp_id 'a'"),
        ("0.75", "0", r"action_probability is '0' at row 2 \(line 4\), but .* \(0, 1\]"),
        ("0.75", "75", "'75' at row 2"),
        ("-1.5", "lost", "reward is 'lost' at row 1"),
        ("-1.5", "1e99", "float32 cannot hold"),
        ("-1.5", '"1,500"', "use one decimal mark"),
        ("-1.5", "1,5", "line 3 has 9 cells, but the header has 8"),
        ("41.5", "$41", "age is '.41' at row 0"),
        ("wait", "", "action is blank at row 3 .* unless it closes an episode"),
        ("0.5,false", "0.5,true", "terminated is 'true' at row 2 .* its episode goes on"),
        ("city,action,", "city,choice,", "no column is named action"),
        ("mdp_id", "visit", "'2' at row 2 .* no episode column"),
        ("2,true", '2,"true', "line 2 may have a quote that is not closed"),
        ("a,9,", "NA,9,", "mdp_id is 'NA' at row 3"),
        ("age", "City", "two columns named 'city'"),
    ],
)
def test_mistakes_are_refused_by_row(read, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(CLEAN.replace(old, new))


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        ("action;reward\na;1,500\n", {}, "decimal comma or a thousands separator"),
        ("action;reward\na;1.500\nb;250\n", {}, "between semicolons may have a thousands"),
        ('action,possible_actions_mask\n1,"[0,1]"\n0,"[0,1]"\n', {}, "'0' at row 1 .* possible"),
        ("action,possible_actions\na,a|b\nc,a|b\n", {}, "'c' at row 1 .* possible actions"),
        ('{"action": 1, "possible_actions": [1, 0, 1]}', {}, "1 at row 0 .* possible actions"),
        ('{"action": 1}\n{"action": ', {}, "line 2 is not one whole JSON value"),
        (bytes(range(256)), {}, "is not text"),
        (gzip.compress(CLEAN.encode())[:-20], {}, "truncated"),
        (pathlib.Path(__file__).with_name("damaged-footer.parquet").read_bytes(), {}, "damaged"),
        (b"PAR1 and no more", {}, "damaged Parquet"),
        ("action,reward\n", {}, "no rows"),
        (CLEAN, {"actions": ["call", "mail"]}, "'wait' at row 3 .* not one of the actions"),
        (CLEAN, {"columns": {"reward": "rewrd"}}, "is it 'reward'"),
        (CLEAN, {"columns": {"gain": "reward"}}, "the roles are episode"),
        (CLEAN, {"env": "CartPole-v1"}, "city have labels"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_other_faults(read, contents, options, message):
    with pytest.raises(ValueError, match=message):
        read(contents, **options)


def test_the_limits(read, monkeypatch):
    sparse = "".join(json.dumps({"action": 0, "state": {i: 1}}) + "\n" for i in range(20_000))
    with pytest.raises(ValueError, match="the limit is 200,000,000 cells"):
        read(sparse)
    monkeypatch.setattr(limits, "MAX_BYTES", 10_000)
    with pytest.raises(ValueError, match="of text, and the limit is"):
        read(gzip.compress(CLEAN.encode() * 1000))


@pytest.mark.slow
def test_refusing_a_large_gzip_keeps_none_of_it(read, monkeypatch):
    monkeypatch.setattr(compression, "_BLOCK", 2**14)
    monkeypatch.setattr(compression, "_KEPT_UNMEASURED", 2**16)
    long = CLEAN.replace("\n", "\n" * 2**15, 3)
    assert_same(read(gzip.compress(long.encode())), read(CLEAN))

    monkeypatch.setattr(limits, "MAX_BYTES", 2 * 10**7)
    packed = gzip.compress(CLEAN.encode() * 120_000, compresslevel=1)
    peaks = []
    for _ in range(2):  # In one, Python may happen to grow a table of its own by megabytes.
        tracemalloc.start()
        with pytest.raises(ValueError, match="of text, and the limit is"):
            read(packed)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < 10**6


def test_tables_are_joined_and_saved_by_name(read, tmp_path):
    later = read("city,height,action,reward\nBern,2,text,1\nRome,3,call,1\n")
    first = read(CLEAN, columns={"step": None, "terminated": None, "episode": None})
    both = Episodes.concatenate([first, later])
    space = both.spec.observation
    np.testing.assert_array_equal(both.observation[-1], space.encode({"City": "Rome", "height": 3}))
    assert [both.spec.action.names[a] for a in both.action[-3:]] == ["wait", "text", "call"]
    both.save(tmp_path / "both.npz")
    assert_same(load(tmp_path / "both.npz"), both)


def test_the_saved_sample_of_a_table(read):
    saved, now = load(pathlib.Path(__file__).parents[1] / "samples" / "table-v1.npz"), read(CLEAN)
    own, fresh = saved.spec.observation, now.spec.observation
    has_blanks = np.isnan(now.observation).any(axis=0)  # It keeps its slots, with none for those.
    assert (own.names, own.categories) == (fresh.names, fresh.categories)
    assert tuple(np.maximum(own.slots, has_blanks)) == fresh.slots
    assert_same(saved, now._replace(spec=dataclasses.replace(now.spec, observation=own)))


def test_reagents_logs(public_data):
    data = load(public_data / "logs/reagent_cartpole_discrete.json.bz2", endings=200)
    assert (data.steps, len(data), data.lengths.min(), data.lengths.max()) == (3470, 29, 8, 200)
    assert (round(data.returns.mean(), 3), data.terminated.sum()) == (119.655, 20)
    propensities = np.exp(data.transitions.log_prob).round(2)
    assert np.unique(propensities, return_counts=True)[1].tolist() == [171, 3299]

    data = load(public_data / "logs/reagent_pendulum.json.bz2", endings="truncated")
    assert (data.lengths.tolist(), round(data.returns.mean(), 2)) == ([200] * 43, -424.27)
    assert [data.action.min(), data.action.max()] == pytest.approx([-2.87, 3.06], abs=0.005)
    assert not data.transitions.log_prob.any()


@pytest.mark.parametrize(
    ("name", "clicks", "extremes"), [("bts", 69, [0.000165, 0.72529]), ("random", 46, [1 / 34] * 2)]
)
def test_the_open_bandit_logs(public_data, name, clicks, extremes):
    columns = {"action": "item_id", "reward": "click"}
    data = load(public_data / "logs/obd" / name / "men/men.csv", columns=columns)
    assert (len(data), data.spec.action, data.reward.sum()) == (10_000, jaxrl.Discrete(34), clicks)
    propensities = np.exp(data.transitions.log_prob)
    assert [propensities.min(), propensities.max()] == pytest.approx(extremes, rel=1e-5)
    items = load(
        public_data / "logs/obd" / name / "men/item_context.csv", columns={"action": "item_id"}
    )
    assert items.observation.shape == (34, 4)
