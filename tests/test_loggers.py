import json
import sys
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import loggers
from tests.experiment.test_train import train_spy
from tests.helpers import train


class Kept:
    def __init__(self):
        self.calls, self.closed = [], 0

    def log(self, values, step, member):
        self.calls.append((step, member, values))

    def close(self):
        self.closed += 1


class Broken:
    def log(self, values, step, member):
        values.clear()
        raise ConnectionError("no route")

    def close(self):
        raise ConnectionError("still no route")


def test_a_writer_fills_in_its_step_and_leaves_out_what_is_not_finite():
    with loggers.Writer(kept := Kept()) as writer:
        writer.log({"a": jnp.float32(1), "b": np.nan, "c": np.array([[1, np.inf], [2, 3]])})
        writer.step += 1
        writer.log({"a": 2}, step=7)
        writer.log({"a": True})
        with pytest.raises(TypeError, match=r"values\['a'\] must be a number"):
            writer.log({"a": "one"})
    expected = [(0, "", {"a": 1, "c": [1, 2, 3]}), (7, "", {"a": 2}), (1, "", {"a": 1})]
    np.testing.assert_equal(kept.calls, expected)
    assert kept.closed == 1


def test_loggers_combine_and_a_failing_one_warns_once():
    kept, options = Kept(), {"sweep": {"scale": [1, 2]}, "eval_every": 6, "eval_episodes": 2}
    with pytest.warns(RuntimeWarning, match="the logger Broken failed with .*no route") as warned:
        run = train_spy(loggers=[Broken(), kept], callbacks=[lambda r: r.log({"x": 3})], **options)
    assert (len(warned), run.steps, kept.closed) == (1, 12, 1)
    members = ["scale=1,seed=0", "scale=2,seed=0", ""]
    assert [call[:2] for call in kept.calls] == [(step, m) for step in (6, 12) for m in members]
    values = kept.calls[4][2]
    assert values["training/train_loss_mean"] == 2 * 9.5
    assert values["evaluation/returns"].tolist() == [6, 6]


def test_tensorboard_reads_scalars_and_histograms_and_shows_no_step_twice(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = loggers.TensorBoard(tmp_path, charts={"losses": {"both": ["a", "b"]}})
    train_spy(seeds=2, eval_every=4, loggers=[board]).resume(steps=16)
    with loggers.Writer(board) as writer:  # As a run does that resumes from an earlier checkpoint.
        writer.log({"training/train_loss_mean": -1}, 12, "seed=1")

    def read(member):
        events = EventAccumulator(str(tmp_path / member), {"histograms": 0}).Reload()
        return [(x.step, x.value) for x in events.Scalars("training/train_loss_mean")], events

    losses, events = read("seed=0")
    assert losses == [(4, 2.5), (8, 6.5), (12, 10.5), (16, 14.5)]
    histogram = events.Histograms("evaluation/returns")[-1].histogram_value
    assert (histogram.num, histogram.sum) == (10, 60)
    assert "custom_scalars__config__" in events.Tags()["tensors"]
    assert read("seed=1")[0] == [(4, 2.5), (8, 6.5), (12, -1)]


@pytest.mark.slow
def test_wandb_records_every_member_offline(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    logger = loggers.WandB(project="test", mode="offline", config={"batch_size": "mine"})
    train_spy(seeds=2, eval_every=6, loggers=[logger])
    wandb.teardown()
    # A file of under 32 kB: a header of 7 bytes, and records that each have one of 7 too.
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    rest, rows, config = file.read_bytes()[7:], [], {}
    while rest:
        end = 7 + int.from_bytes(rest[4:6], "little")
        record, rest = Record.FromString(rest[7:end]), rest[end:]
        items, settings = record.history.item, [*record.run.config.update, *record.config.update]
        config |= {x.key: json.loads(x.value_json) for x in settings}
        rows += [{x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items}]
    key = "training_train_loss_mean_seed_1"
    assert [(row["step"], row[key]) for row in rows if key in row] == [(6, 3.5), (12, 9.5)]
    assert any(row.get("evaluation_returns_seed_0._type") == "histogram" for row in rows)
    assert config["seeds"] == [0, 1]
    assert (config["batch_size"], config["num_envs"]) == ("mine", 1)


@pytest.mark.slow
def test_wandb_goes_on_in_the_same_run_and_spells_keys_by_its_rules(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", library := mock.Mock(run=None))
    library.init.return_value.id = "abc"
    for steps in (100, 200):
        train(steps=steps, out=tmp_path, loggers=[loggers.WandB(project="test")])
    first, second = (call.kwargs for call in library.init.call_args_list)
    assert (first.get("id"), second["id"], second["resume"]) == (None, "abc", "allow")

    values = dict.fromkeys(["a/b", "a b", "5 größen", "step"], 1.0)
    loggers.WandB().log(values, 3, "rate=1e-05,gain=-0.5")
    loggers.WandB().log(values, 3, "")
    of_member, plain = (call.args[0] for call in library.init().log.call_args_list[-2:])
    assert next(iter(of_member)) == "a_b_rate_1em05_gain_m0p5"
    assert list(plain) == ["a_b", "a_b_2", "_5_gr__en", "step"]
