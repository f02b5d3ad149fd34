"""What befalls a long run: bad rewards, deleted files, a closed terminal, too much asked."""

import io
import shutil
import sys

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import wrappers

import jaxrl
from jaxrl.algorithms import ppo
from jaxrl.envs import TimeLimit
from jaxrl.experiment.engine import bar
from jaxrl.networks import MLP
from tests import probes, processes
from tests.gym_probes import Counter
from tests.helpers import TINY, TINY_PPO, assert_identical, timeless, train


class Spoiled(probes.Counter):
    """Its reward is NaN at an episode's 150th step."""

    def step(self, key, state, action):
        state, shown = super().step(key, state, action)
        return state, shown.replace(reward=jnp.where(state[1] == 150, jnp.nan, 1.0))


@pytest.mark.slow
def test_a_gymnasium_envs_bad_reward_is_named_and_the_run_goes_on_once_mended(tmp_path):
    rewards = iter([1.0] * 149 + [np.nan] + [1.0] * 99)
    options = {"eval_episodes": 0, "checkpoint_every": 100, "out": tmp_path}
    options["env"] = lambda: wrappers.TransformReward(Counter(), lambda _: next(rewards))
    with pytest.raises(ValueError, match="the env's reward is nan"):
        train(**options)
    assert jaxrl.load(tmp_path).steps == 149
    run = train(**options)
    assert (run.steps, run.failed) == (200, [])


@pytest.mark.slow
def test_a_functional_envs_bad_reward_is_named_and_the_sound_checkpoint_stays(tmp_path):
    options = {"env": TimeLimit(Spoiled(), 160), "eval_episodes": 0}
    with pytest.warns(RuntimeWarning, match="failed by step 200: the env gave a reward of nan"):
        train(out=tmp_path, checkpoint_every=100, **options)
    assert_identical(jaxrl.load(tmp_path).state, train(steps=100, **options).state)
    assert train(out=tmp_path, steps=140, **options).failed == []
    with pytest.warns(RuntimeWarning, match="rewards in an episode of evaluation add up to nan"):
        train(steps=100, **options | {"eval_episodes": 1})


@pytest.mark.parametrize("lost", ["history.jsonl", "checkpoints", ""])
def test_what_is_deleted_in_mid_run_is_written_again(lost, tmp_path):
    def delete(run):
        if run.steps == 200:
            path = tmp_path / "run" / lost
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    run = train(steps=400, out=tmp_path / "run", checkpoint_every=100, callbacks=[delete])
    saved = jaxrl.load(tmp_path / "run")
    assert_identical(saved.state, run.state)
    np.testing.assert_equal(timeless(saved.history), timeless(run.history))


def test_a_run_whose_checkpoints_were_moved_is_not_trained_over(tmp_path):
    train(out=tmp_path / "run")
    history = (tmp_path / "run" / "history.jsonl").read_text()
    (tmp_path / "run" / "checkpoints").rename(tmp_path / "away")
    with pytest.raises(FileNotFoundError, match=r"its checkpoint is gone; put .* back"):
        train(out=tmp_path / "run", steps=300)
    assert (tmp_path / "run" / "history.jsonl").read_text() == history
    (tmp_path / "away").rename(tmp_path / "run" / "checkpoints")
    assert_identical(train(out=tmp_path / "run", steps=300).state, train(steps=300).state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "config"),
    [
        (jaxrl.algorithms.dqn, TINY.replace(optimizer=lambda x: optax.sgd(x), loss=optax.l2_loss)),
        (ppo, TINY_PPO.replace(value=MLP((3, 3), 1))),
    ],
)
def test_a_policy_loads_without_what_only_training_needed(algorithm, config, tmp_path):
    options = {"steps": 20, "eval_every": 20, "keep_best": "evaluation/return_mean"}
    env = TimeLimit(probes.Counter(), 3)
    run = jaxrl.train(algorithm, env=env, config=config, out=tmp_path, progress=False, **options)
    saved = jaxrl.load(tmp_path)
    for policy in (saved.policy(), saved.best.policy(), saved.select(seed=0).policy()):
        assert_identical(policy, run.policy())
    for use in (lambda: saved.state, lambda: saved.best.state, lambda: saved.resume(steps=40)):
        with pytest.raises(ValueError, match="pass the same config again"):
            use()


def test_away_from_a_terminal_progress_is_plain_lines(capsys, monkeypatch):
    train(progress=True, steps=400)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("dqn on CartPole-v1: 100%, 400/400")
    monkeypatch.setattr(bar, "_LINE_SECONDS", 0)
    closed = io.StringIO()
    monkeypatch.setattr(sys, "stderr", closed)
    assert train(progress=True, callbacks=[lambda _: closed.close()]).steps == 200


@pytest.mark.slow
@pytest.mark.parametrize("program", ["too_much", "many_networks", "either_width"])
def test_in_a_process_of_its_own(program, tmp_path):
    processes.finish(processes.start(program, tmp_path))
