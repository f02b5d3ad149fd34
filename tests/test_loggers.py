import json

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import loggers
from tests.experiment.test_train import train_spy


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

    train_spy(seeds=2, eval_every=6, loggers=[loggers.WandB(project="test", mode="offline")])
    wandb.teardown()
    # A file of under 32 kB: a header of 7 bytes, and records that each have one of 7 too.
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    rest, rows = file.read_bytes()[7:], []
    while rest:
        end = 7 + int.from_bytes(rest[4:6], "little")
        items, rest = Record.FromString(rest[7:end]).history.item, rest[end:]
        rows += [{x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items}]
    key = "training/train_loss_mean/seed=1"
    assert [(row["step"], row[key]) for row in rows if key in row] == [(6, 3.5), (12, 9.5)]
    assert any(row.get("evaluation/returns/seed=0._type") == "histogram" for row in rows)
