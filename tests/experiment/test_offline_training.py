import functools
import pathlib
import shutil

import gymnasium
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from flax import struct

import jaxrl
from jaxrl.algorithms import bc, decision_transformer, dqn, ppo
from jaxrl.experiment.engine.compiled import evaluation_key
from tests.datasets import counter, random_episodes
from tests.helpers import TINY_BC, TINY_DT, assert_close, assert_identical, member, timeless

PENDULUM = jaxrl.envs.make("Pendulum-v1", max_episode_steps=6)
DATA = random_episodes(PENDULUM.spec, [6, 2, 6, 5])


def train(algorithm=bc, **options):
    config = TINY_BC if algorithm is bc else TINY_DT
    defaults = {"data": DATA, "config": config, "steps": 6, "eval_every": 3, "progress": False}
    return jaxrl.train(algorithm, **defaults | options)


def test_with_no_env_it_logs_the_loss_and_reloads_without_the_data(tmp_path):
    run = train(out=tmp_path)
    assert [(row["step"], row["updates"]) for row in run.history] == [(3, 3), (6, 6)]
    assert {
        "training/train_loss_mean",
        "training/train_loss_std",
        "training/action_error",
    } < run.latest[0].keys()
    assert not any(key.startswith(("evaluation", "episodes")) for key in run.latest[0])
    assert_close(run.state.preprocessor.normalizer.mean[0], DATA.observation.mean(axis=0))

    loaded = jaxrl.load(tmp_path)
    assert_identical(loaded.state, run.state)
    axes = loaded.plot()
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("updates", "training loss")
    plt.close(axes.figure)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_a_resumed_run_equals_the_whole_and_a_seed_does_not_depend_on_the_others(stream, tmp_path):
    options = {"env": PENDULUM, "seed": 4, "seeds": 2, "stream": stream}
    whole = train(**options)
    train(**options, steps=3, out=tmp_path)
    resumed = train(**options, out=tmp_path)
    assert_identical(resumed.state, whole.state)
    assert timeless(resumed.history) == timeless(whole.history)
    assert_close(member(whole.state, 1), member(train(seed=5).state, 0))


def test_other_data_is_refused_on_resuming_and_another_env_is_not(tmp_path):
    train(out=tmp_path)
    with pytest.raises(ValueError, match=r"data\.fingerprint was"):
        train(out=tmp_path, data=DATA.delayed())
    with pytest.raises(ValueError, match="holds a run that learned from data"):
        jaxrl.train(dqn, env="CartPole-v1", out=tmp_path)
    assert "evaluation/return_mean" in train(out=tmp_path, env=PENDULUM, steps=9).latest[0]


@pytest.mark.slow
@pytest.mark.parametrize("hosted", [False, True])
def test_each_target_reports_the_references_keys(hosted, tmp_path):
    env = (
        functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=6)
        if hosted
        else PENDULUM
    )
    run = train(
        decision_transformer, env=env, target_returns=[200, -2.5], eval_episodes=3, out=tmp_path
    )
    (row,), key = run.latest, evaluation_key(0, 6, 0)
    for target in (200, -2.5):
        result = jaxrl.evaluate(env, run.policy(target_return=target), episodes=3, key=key)
        expected = np.array(result.returns).mean(), np.array(result.returns).std(), 6, 0
        names = ("return_mean", "return_std", "length_mean", "length_std")
        assert [row[f"evaluation/target_{target}_{n}"] for n in names] == pytest.approx(
            expected, 1e-5
        )
    assert row["evaluation/return_mean"] == row["evaluation/target_200_return_mean"]
    assert row["evaluation/return_mean"] != row["evaluation/target_-2.5_return_mean"]

    axes = jaxrl.load(tmp_path).plot()
    assert axes.get_legend_handles_labels()[1] == ["target 200", "target -2.5"]
    plt.close(axes.figure)


class Gap:
    """An algorithm of a user's, on two datasets: it sums their batches' difference in reward."""

    class Config(struct.PyTreeNode):
        pass

    class State(struct.PyTreeNode):
        config: "Gap.Config"
        total: jax.Array
        prepared: jax.Array

    class Pair(struct.PyTreeNode):
        parts: dict

        def draw(self, key, step):
            return {name: part.draw(key, step) for name, part in self.parts.items()}

        def gather(self, indices):
            return {name: part.gather(indices[name]) for name, part in self.parts.items()}

    def init(self, key, spec, config):
        return self.State(config, jnp.float32(0), jnp.int32(0))

    def prepare(self, state, data):
        return state.replace(prepared=state.prepared + len(data))

    def sampler(self, config, data):
        sampler = functools.partial(jaxrl.data.TransitionSampler, batch_size=5, replacement=False)
        return self.Pair({name: sampler(part) for name, part in data.items()})

    def update(self, state, batch):
        gap = batch["expert"].reward.sum() - batch["offline"].reward.sum()
        return state.replace(total=state.total + gap), {"gap": gap}

    def policy(self, state, *, explore=False):
        raise NotImplementedError


@pytest.mark.parametrize("stream", [False, True])
def test_an_algorithm_of_ones_own_on_a_dict_of_data_is_prepared_once(stream, tmp_path):
    data, gap = {"offline": counter(), "expert": counter(reward=np.full(10, 7))}, Gap()
    for steps in (2, 6):
        run = train(gap, data=data, config=None, steps=steps, out=tmp_path, stream=stream)
    assert (run.state.total[0], run.state.prepared[0]) == (3 * (70 - 55), 2)


def test_a_second_run_on_other_data_of_the_same_size_compiles_nothing(compilations):
    train(env=PENDULUM)
    compilations.clear()
    other = random_episodes(PENDULUM.spec, DATA.lengths, seed=1)
    train(env=PENDULUM, data=other, seed=9, config=TINY_BC.replace(learning_rate=0.1))
    assert compilations == []


@pytest.mark.slow
def test_the_sample_of_version_1_opens_and_continues(tmp_path):
    sample = pathlib.Path(__file__).parents[1] / "samples" / "run-v1-offline"
    run = jaxrl.load(sample)
    act = jaxrl.Actor(run.policy(target_return=12))
    np.testing.assert_allclose(
        [act(seen, 1) for seen in counter().observation[:2]], [[6.81032], [21.55286]], 1e-5
    )
    shutil.copytree(sample, tmp_path / "run")
    assert (
        train(
            decision_transformer, data=counter(), config=run.config, steps=9, out=tmp_path / "run"
        ).history[:2]
        == run.history
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "env is needed, or data"),
        ({"data": None, "env": PENDULUM}, "bc learns from data and cannot train in an env"),
        ({"algorithm": ppo}, "ppo learns in an env and cannot train on data"),
        ({"data": "hopper.hdf5"}, r"jaxrl\.data\.load"),
        ({"steps": None}, "steps is needed"),
        ({"num_envs": 2}, "num_envs is for training in an env"),
        ({"eval_env": PENDULUM}, "`env` is the one to evaluate in"),
        ({"env": "CartPole-v1"}, r"data does not fit env: observation has rows of shape \(3,\)"),
        ({"env": PENDULUM, "target_returns": [1]}, "policy takes `target_return`"),
        ({"algorithm": decision_transformer, "target_returns": [1]}, "needs an env"),
        ({"algorithm": decision_transformer, "target_returns": 1}, "must be a list"),
        ({"algorithm": decision_transformer, "target_returns": [1, 1.0]}, "twice"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_compiled_or_written(
    options, message, tmp_path, compilations
):
    with pytest.raises((TypeError, ValueError), match=message):
        train(**options, out=tmp_path / "run")
    assert compilations == []
    assert not (tmp_path / "run").exists()
