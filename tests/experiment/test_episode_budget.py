import math

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import dqn
from jaxrl.envs import TimeLimit
from jaxrl.experiment.engine.compiled import Keys
from tests import probes
from tests.gym_probes import Counter
from tests.helpers import TINY, assert_identical, member, timeless, train
from tests.probes import spy

COUNTER = TimeLimit(probes.Counter(), 3)


def by_episodes(episodes, **options):
    return train(**{"steps": None, "episodes": episodes, "eval_every": 2} | options)


@pytest.mark.parametrize("env", [COUNTER, Counter], ids=["functional", "gymnasium"])
def test_each_episode_has_its_return_and_the_mean_of_its_own_losses(env):
    seen = []
    options = {"eval_every": 2, "warmup": 5, "callbacks": [seen.append], "progress": False}
    run = jaxrl.train(spy, env=env, episodes=5, **options)
    keys = ["episodes", "step", "training/episode_return_mean", "training/train_loss_mean"]
    np.testing.assert_equal(
        [[row[key] for key in keys] for row in run.history],
        [[1, 3, 6, math.nan], [2, 6, 6, 1.5], [3, 9, 6, 4], [4, 12, 6, 7], [5, 15, 6, 10]],
    )
    evaluated = [row["evaluation/return_mean"] for row in run.history]
    np.testing.assert_equal(evaluated, [math.nan, 6, math.nan, 6, 6])
    assert [len(r.history) for r in seen] == [2, 4, 5]
    assert run.steps == 15


@pytest.mark.slow
def test_it_equals_stepping_the_loop_by_hand():
    run, keys = by_episodes(4), Keys.of(0)
    loop = jaxrl.loops.Online(dqn, "CartPole-v1")
    carry = loop.init(keys.loop, dqn.init(keys.state, loop.env.spec, TINY))
    returns, means, losses = [], [], []
    while len(returns) < 4:
        carry, metrics = jax.device_get(loop.run(carry, 1))
        losses += [metrics["loss"]] * int(metrics["updates"])
        if metrics["episodes"]:
            returns, means, losses = (
                [*returns, metrics["episode_return"]],
                [*means, np.mean(losses)],
                [],
            )
    assert [row["training/episode_return_mean"] for row in run.history] == returns
    np.testing.assert_allclose([r["training/train_loss_mean"] for r in run.history], means, 1e-5)


@pytest.mark.slow
def test_each_seed_stops_at_its_own_last_episode_and_resumes_bit_for_bit(tmp_path):
    whole = by_episodes(6, seeds=2)
    assert [row["episodes"] for row in whole.latest] == [6, 6]
    steps = [row["step"] for row in whole.latest]
    assert steps == whole.state.env_steps.tolist()
    assert steps[0] != steps[1]
    assert_identical(member(whole.state, 1), member(by_episodes(6, seed=1).state, 0))

    by_episodes(4, seeds=2, out=tmp_path)
    parts = by_episodes(6, seeds=2, out=tmp_path)
    assert_identical(parts.state, whole.state)
    np.testing.assert_equal(timeless(parts.history), timeless(whole.history))

    loaded = jaxrl.load(tmp_path)
    assert (loaded.steps, loaded.latest) == (sum(steps) // 2, parts.latest)
    axes = loaded.plot("training/train_loss_mean")
    assert (axes.get_xlabel(), list(axes.lines[0].get_xdata())) == ("episodes", [1, 2, 3, 4, 5, 6])
    plt.close("all")
    with pytest.raises(ValueError, match="budget was 'episodes', and is now 'step'"):
        train(seeds=2, out=tmp_path)


def test_checkpoints_are_counted_in_episodes(tmp_path):
    saved = []

    def look(run):
        saved.append([path.name for path in tmp_path.glob("checkpoints/*")])

    options = {"eval_every": 1, "checkpoint_every": 2, "callbacks": [look], "out": tmp_path}
    jaxrl.train(spy, env=COUNTER, episodes=4, warmup=5, **options)
    assert saved == [[], ["6"], ["6"], ["12"]]


def test_episodes_that_end_in_one_turn_share_a_row():
    run = jaxrl.train(spy, env=COUNTER, episodes=3, num_envs=2, progress=False)
    assert [(row["episodes"], row["step"]) for row in run.history] == [(2, 6), (4, 12)]


def test_it_excludes_a_budget_of_steps():
    with pytest.raises(ValueError, match="give steps or episodes, not both"):
        train(episodes=3)
