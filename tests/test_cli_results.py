"""The commands that use a saved run, and their results as JSON."""

import json

import jax
import numpy as np
import PIL.Image
import pytest

import jaxrl
from jaxrl.cli import main
from tests.datasets import assert_same
from tests.helpers import train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two seeds, whose best states are their first."""
    train(
        seeds=2,
        keep_best="max:training/epsilon",
        out=(out := tmp_path_factory.mktemp("cli") / "run"),
    )
    return out


@pytest.fixture
def results(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*words):
        capsys.readouterr()
        main([*map(str, words), "--json"])
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return call


def test_collect_saves_the_chosen_policys_episodes(folder, results):
    flags = "--best --select seed=1 --explore --episodes 3 --seed 5 --out data.npz"
    told = results("collect", folder, *flags.split())
    policy = jaxrl.load(folder).best.policy(seed=1, explore=True)
    expected = jaxrl.collect("CartPole-v1", policy, episodes=3, key=jax.random.key(5))
    assert_same(jaxrl.data.load("data.npz"), expected)
    assert (told["steps"], told["return_mean"]) == (expected.steps, expected.returns.mean())
    assert results("inspect", "data.npz")["statistics"]["return_mean"] == told["return_mean"]
    flags = "--data data.npz --on-disk --steps 2 --config.hidden 8"
    told = results("train", "bc", *flags.split())
    assert (told["steps"], told["run"], told["latest"][0]["updates"]) == (2, None, 2)


def test_evaluate_and_compare_give_the_librarys_figures(folder, results):
    run = jaxrl.load(folder)
    told = results("evaluate", folder, "--episodes", 10)
    played = jaxrl.evaluate("CartPole-v1", run.policy(seed=1), episodes=10)
    assert told["members"][1]["return_mean"] == pytest.approx(np.mean(played.returns))
    for flags, own in (([], run), (["--best"], run.best)):
        (told,) = results("compare", folder, *flags)["scores"]
        (expected,) = jaxrl.compare(own).values()
        assert (told["value"], told["steps"]) == (expected.value, own.steps)
    assert results("plot", folder, "--metric", "updates,episodes") == {"plot": "plot.png"}


@pytest.mark.parametrize("env", [[], ["--env", "CartPole-v1", "--wrappers", "TimeLimit(4)"]])
def test_record_draws_each_step(folder, results, env):
    told = results("record", folder, "--max-steps", 5, *env)
    assert told["length_mean"] == (4 if env else 5)
    with PIL.Image.open("episode.gif") as image:
        assert image.n_frames > 1


def test_export_writes_onnx(folder, results):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert results("export", folder, "--select", "seed=1") == {"policy": "policy.onnx"}
    seen = np.random.default_rng(0).normal(size=(20, 4)).astype("f4")
    (found,) = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"observation": seen})
    assert found.tolist() == list(map(jaxrl.Actor(jaxrl.load(folder).policy(seed=1)), seen))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("collect random --out a.npz", "a random policy needs --env"),
        ("collect RUN --out a.csv", "--out must end in .npz"),
        ("record random --env CartPole-v1 --best", "--best needs a run's folder"),
        ("export RUN --select seed=7", "seed"),
        ("export RUN --select seed", "--select takes pairs"),
        ("compare PLAIN --best", "trained with --keep-best"),
        ("ope PLAIN --best --data none.csv", "trained with --keep-best"),
        ("train dqn --env CartPole-v1 --best", "--best needs --state"),
    ],
)
def test_bad_flags_are_named(folder, words, message, capsys, tmp_path):
    if "PLAIN" in words:
        train(out=tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(words.replace("RUN", str(folder)).replace("PLAIN", str(tmp_path)).split())
    assert message in capsys.readouterr().err
