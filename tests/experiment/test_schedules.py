"""`schedules=`, against plain loops and closed forms."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.algorithms import bc, dqn, ppo
from jaxrl.cli import main
from jaxrl.envs import TimeLimit
from jaxrl.experiment.engine import schedules
from tests.datasets import counter
from tests.experiment.test_train import train_spy
from tests.helpers import TINY, TINY_BC, TINY_PPO, assert_identical, timeless, train
from tests.probes import Paying, spy

PAYING = TimeLimit(Paying(), 2)
begin = functools.partial(train_spy, env=PAYING, eval_every=4)


def column(run, key):
    return [row[key] for row in run.history]


def test_each_turn_has_the_values_of_its_first_step_across_blocks(monkeypatch):
    monkeypatch.setattr(schedules, "_BLOCK", 5)
    own = {"scale": lambda steps: steps**2, "env.pay": {0: 0, 20: 10}, "env.first": {0: 3, 8: 11}}
    run = begin(schedules=own, num_envs=2, steps=24)
    steps = np.arange(0, 24, 2)
    losses, pay = steps**2 * np.arange(1, 13), np.interp(steps, [0, 20], [0, 10])
    # An episode's first pay is fixed at its reset, which is in the turn before.
    first = np.interp([0, 2, 6, 10, 14, 18], [0, 8], [3, 11])
    assert column(run, "training/train_loss_mean") == losses.reshape(6, 2).mean(1).tolist()
    assert column(run, "training/episode_return_mean") == [*pay.reshape(6, 2).sum(1) + first]
    assert column(run, "config/scale") == [16, 64, 144, 256, 400, 576]
    assert column(run, "env/pay") == [2, 4, 6, 8, 10, 10]
    assert (run.config.scale, run.state.config.scale.item()) == (0, 576)
    assert column(run, "evaluation/return_mean") == [2] * 6


def test_another_schedule_compiles_nothing_and_large_steps_do_not_overflow(compilations):
    begin(schedules={"scale": optax.linear_schedule(1, 2, 10)})
    compilations.clear()
    run = begin(schedules={"scale": optax.linear_schedule(5, 3, 8)})
    assert (compilations, column(run, "config/scale")) == ([], [4, 3, 3])
    assert begin(schedules={"scale": lambda steps: steps * 2**30}).latest[0]["config/scale"] == (
        pytest.approx(12 * 2**30)
    )


@pytest.mark.slow
def test_on_the_host_and_on_data():
    hosted = train_spy(
        env=lambda: gymnasium.wrappers.TransformAction(
            gymnasium.make("CartPole-v1"), lambda _: 0, None
        ),
        update_every=2,
        eval_every=6,
        eval_episodes=0,
        schedules={"scale": {0: 0, 12: 12}},
    )
    losses = np.arange(1, 12, 2) * np.arange(1, 7)
    assert column(hosted, "training/train_loss_mean") == pytest.approx(losses.reshape(2, 3).mean(1))

    on_data = functools.partial(jaxrl.train, bc, data=counter(), config=TINY_BC, progress=False)
    stopped = on_data(steps=9, schedules={"learning_rate": lambda n: 0.5 * (n < 4)})
    plain = on_data(steps=4, config=TINY_BC.replace(learning_rate=0.5))
    assert_identical(stopped.state.params, plain.state.params)


@pytest.mark.slow
def test_a_host_policy_follows_its_schedule_between_updates():
    taken = []

    def make():
        env = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformAction(env, lambda x: taken.append(x) or x, None)

    class Switching(type(spy)):
        observe = None

        def policy(self, state, *, explore=False):
            return self.Constant(jnp.int32(state.config.scale))

    options = {"steps": 12, "update_every": 6, "eval_every": 12, "eval_episodes": 0, "workers": 0}
    jaxrl.train(Switching(), env=make, schedules={"scale": lambda n: n % 3 == 2}, **options)
    assert taken[-12:] == [0, 0, 1] * 4


def test_it_resumes_exactly_and_only_with_the_same_schedules(tmp_path):
    own = {"learning_rate": optax.cosine_decay_schedule(0.01, 80), "env.gravity": {0: 1, 80: 9}}
    whole = train(steps=80, eval_every=20, schedules=own)
    train(steps=40, eval_every=20, schedules=own, out=tmp_path)
    with pytest.raises(TypeError, match="schedules is needed again"):
        jaxrl.load(tmp_path).resume(steps=80)
    for other in ({}, own | {"learning_rate": optax.cosine_decay_schedule(0.01, 90)}):
        with pytest.raises(ValueError, match=r"schedules\.learning_rate was"):
            train(steps=80, eval_every=20, schedules=other, out=tmp_path)
    resumed = jaxrl.load(tmp_path).resume(steps=80, schedules=own)
    assert_identical(resumed.state, whole.state)
    assert timeless(resumed.history) == timeless(whole.history)


def test_a_fork_begins_and_ends_a_schedule():
    scheduled = begin(steps=4).fork(schedules={"scale": {0: 0, 8: 8}}, steps=8)
    assert scheduled.latest[0]["training/train_loss_mean"] == (4 * 5 + 5 * 6 + 6 * 7 + 7 * 8) / 4
    with pytest.raises(ValueError, match="scale follows a schedule"):
        scheduled.fork(config={"scale": 3}, steps=12)
    with pytest.raises(ValueError, match="give its value in config"):
        scheduled.fork(schedules={}, steps=12)
    ended = scheduled.fork(schedules={}, config={"scale": 0}, steps=12)
    assert ended.latest[0]["training/train_loss_mean"] == 0


def test_a_scheduled_rate_takes_the_place_of_the_chosen_decay(chosen):
    options = {"env": "CartPole-v1", "steps": 5000, "schedules": {"learning_rate": {0: 0.5}}}
    assert chosen(ppo, env="CartPole-v1", steps=5000).config.decay_updates
    config = chosen(ppo, **options).config
    assert (config.learning_rate, config.decay_updates) == (0.5, None)
    assert chosen(ppo, config={"decay_updates": 7}, **options).config.decay_updates == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedules": {"lr": {0: 1}}}, "did you mean 'learning_rate'"),
        ({"schedules": {"gravity": {0: 1}}}, 'as in "env.gravity"'),
        ({"schedules": {"env.gravty": {0: 1}}}, "did you mean 'gravity'"),
        ({"schedules": {"batch_size": {0: 1}}}, "shapes the compiled program"),
        ({"schedules": {"discount": 0.5}}, "must be a function of the steps"),
        ({"schedules": {"discount": lambda n: 1 if n else 0}}, "jnp.where"),
        ({"schedules": {"discount": lambda n: jnp.ones(2)}}, "must give one number"),
        ({"schedules": {"discount": {0: 0, 100: 2}}}, "at step 100: discount must be at most 1"),
        ({"schedules": {"discount": lambda n: jnp.sqrt(1 - n / 50)}}, "step 51: .* finite"),
        ({"schedules": {"env.max_episode_steps": {0: 5, 9: 0}}}, "must be at least 1"),
        ({"schedules": {"clip_observations": {0: 1, 9: 2}}}, "read only as a run begins"),
        ({"schedules": {"discount": {0: 1}}, "sweep": {"discount": [1]}}, "in both"),
        ({"schedules": {"env.g": {0: 1}}, "env": "Taxi-v4"}, "only a JAX env's"),
        (
            {"schedules": {"env.gravity": {0: 1}}, "env": jaxrl.envs.make("CartPole-v1", resets=2)},
            "resets are computed already",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_schedules_train_and_write_nothing(options, message, tmp_path, compilations):
    with pytest.raises((TypeError, ValueError), match=message):
        train(out=tmp_path / "run", **options)
    assert ({"jit(start)", "jit(advance)"} & {*compilations}, [*tmp_path.iterdir()]) == (set(), [])


@pytest.mark.parametrize(
    ("algorithm", "config", "unread"),
    [
        (ppo, TINY_PPO, {"initial_std", "clip_observations", "decay_to", "cost_rate"}),
        (
            dqn,
            TINY.replace(replay="prioritized", decay_updates=9),
            {"hindsight_share", "clip_observations"},
        ),
    ],
    ids=["ppo", "dqn"],
)
def test_the_numbers_that_training_does_not_read_are_known(algorithm, config, unread, chosen):
    setup = chosen(algorithm, env="CartPole-v1", config=config, tuned=False, adapt=False, steps=9)
    numbers = {path[0].name for path, _ in jax.tree.leaves_with_path(config)}
    assert numbers - setup.effects.read() == unread


def test_the_command_takes_points_and_functions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ramps.py").write_text("def rising(steps):\n    return 1 + steps / 10\n")
    flags = "--config.hidden 8 --config.batch-size 4 --config.buffer-size 50 --no-tuned --no-adapt"
    own = "--schedules learning-rate=0:0.01,4e1:0.002 env.gravity=ramps.py:rising"
    main(f"train dqn --env CartPole-v1 --steps 40 --out run {flags} {own}".split())
    row = jaxrl.load("run").latest[0]
    assert (row["config/learning_rate"], row["env/gravity"]) == (0.002, 5)
