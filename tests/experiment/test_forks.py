"""`Run.fork`, against resuming."""

import functools

import gymnasium
import pytest

import jaxrl
from jaxrl.algorithms import dqn
from jaxrl.cli import main
from tests.helpers import TINY, assert_identical, on_host, timeless, train

begin = functools.partial(train, steps=40, eval_every=20, seeds=2)
saved_or_not = pytest.mark.parametrize("is_saved", [False, True])


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@saved_or_not
def test_with_no_change_it_is_resuming_and_leaves_the_run_alone(is_saved, tmp_path):
    run = begin(out=tmp_path if is_saved else None, keep_best="evaluation/return_mean")
    state, history, written = on_host(run.state), timeless(run.history), files(tmp_path)
    forks = [run.fork(steps=80) for _ in range(2)]
    assert (run.steps, timeless(run.history), files(tmp_path)) == (40, history, written)
    assert_identical(run.state, state)
    run.resume(steps=80)
    for fork in forks:
        assert_identical((fork.state, fork.best.state), (run.state, run.best.state))
        assert [row.pop("fork", 0) for row in fork.history] == [0] * 4 + [1] * 4
        assert timeless(fork.history) == timeless(run.history)


@saved_or_not
def test_a_new_rate_holds_from_there_on_and_the_fork_resumes_by_itself(is_saved, tmp_path):
    run = begin(out=tmp_path / "a" if is_saved else None)
    fork = run.fork(config=dqn.Config(learning_rate=0), steps=60, out=tmp_path / "b")
    assert fork.config == run.config.replace(learning_rate=0)
    assert fork.forks[0]["changes"] == [
        f"config.learning_rate was {TINY.learning_rate}, and is now 0"
    ]
    loaded = jaxrl.load(tmp_path / "b").resume(steps=80)
    assert_identical(loaded.state.params, run.state.params)
    assert_identical(loaded.state, run.fork(config={"learning_rate": 0}, steps=80).state)
    assert [own["step"] for own in loaded.fork(steps=100).forks] == [40, 80]
    assert run.fork(config={"learning_rate": 0}, steps=100, out=tmp_path / "b").steps == 100
    with pytest.raises(ValueError, match="no checkpoint at its step, 80"):
        loaded.fork(steps=100)
    with pytest.raises(ValueError, match="choose another out"):
        run.fork(config={"learning_rate": 1}, steps=100, out=tmp_path / "b")


def test_an_envs_new_numbers_hold_in_training_and_evaluation():
    fork = begin().fork(env=jaxrl.envs.make("CartPole-v1", max_episode_steps=2), steps=80)
    for row in fork.latest:
        assert row["training/episode_return_mean"] == row["evaluation/return_mean"] == 2


@pytest.mark.slow
def test_an_edited_gymnasium_env_is_sent_to_a_fork():
    def make(scale):
        return gymnasium.wrappers.TransformReward(
            gymnasium.make("CartPole-v1"), lambda x: x * scale
        )

    run = begin(env=functools.partial(make, 1), seeds=1)
    with pytest.raises(ValueError, match=r"run\.fork"):
        run.resume(env=functools.partial(make, -1), steps=80)
    fork = run.fork(env=functools.partial(make, -1), steps=80)
    assert fork.forks[0]["changes"]
    assert run.latest[0]["evaluation/return_mean"] > 0 > fork.latest[0]["evaluation/return_mean"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": {"hidden": (9,)}}, "cannot take over the run's arrays.*state=run.state"),
        ({"config": {"clip_observations": 1}}, "clip_observations was"),
        ({"config": {"discount": 0.1}}, "discount is swept"),
        ({"env": "Acrobot-v1"}, "env.name was 'CartPole-v1'"),
        ({"seeds": 2}, "seeds was"),
        ({"config": {"hindsight_share": 0.1}}, "read only as a run begins, or not at all"),
    ],
    ids=range(6),
)
def test_what_would_not_fit_is_refused_and_nothing_is_written(changes, message, tmp_path):
    run = begin(seeds=1, sweep={"discount": [0.5, 0.9]}, out=tmp_path / "a")
    with pytest.raises(ValueError, match=message):
        run.fork(steps=80, out=tmp_path / "b", **changes)
    assert not (tmp_path / "b").exists()
    with pytest.raises(ValueError, match="the run that is forked"):
        run.fork(out=tmp_path / "b" / ".." / "a")


def test_the_command_forks_with_the_runs_own_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = begin(out="a").fork(config={"discount": 0.5}, steps=80)
    command = "train dqn --env CartPole-v1 --fork a --config.discount 0.5 --steps 80 --out b"
    main(command.split())
    assert_identical(jaxrl.load("b").state, expected.state)
    assert timeless(jaxrl.load("b").history) == timeless(expected.history)
    assert expected.state.config.discount.tolist() == [0.5, 0.5]
