"""A result is of the code and the arguments as they are now."""

import argparse
import copy
import datetime
import enum
import functools
import importlib
import json
import sys
import time

import gymnasium
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from scipy import stats

import jaxrl
from jaxrl.algorithms import bc, dqn
from jaxrl.experiment.storage import identity
from tests.helpers import TINY, TINY_BC, train, vector_spec

BONUS, CHOICE, STEPS_SEEN = 1, 0, []


class Paying(jaxrl.Settings):
    """One step, which earns `BONUS` and the action's number."""

    spec = vector_spec(1, 2)

    def reset(self, key):
        return (), jaxrl.TimeStep(jnp.zeros(1))

    def step(self, key, state, action):
        return (), jaxrl.TimeStep(jnp.zeros(1), BONUS + 0.0 * action, True)


class Shop(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, price=1):
        self.takings, self.sales = 2.0 * price, 0

    def reset(self, *, seed=None, options=None):
        return [0.0], {}

    def step(self, action):
        self.sales += 1
        STEPS_SEEN.append(1)
        return [0.0], self.takings, True, False, {}


def short(env, **options):
    return train(**{"env": env, "steps": 20, "eval_every": 10, "eval_episodes": 1} | options)


def returns(run):
    return [
        run.latest[0][key] for key in ("training/episode_return_mean", "evaluation/return_mean")
    ]


class TestInOneProcess:
    def test_a_global_that_a_jax_env_reads(self, monkeypatch):
        def played():
            return [
                jaxrl.evaluate(Paying(), always, episodes=1).returns[0],
                jaxrl.collect(Paying(), always, episodes=1).returns[0],
                jaxrl.loops.rollout(Paying(), always, length=1).reward[0, 0],
                jaxrl.run_episode(Paying(), always)[0].reward,
                *returns(short(Paying())),
            ]

        always = jaxrl.random_policy(Paying())
        assert played() == [1] * 6
        monkeypatch.setattr(sys.modules[__name__], "BONUS", 5)
        assert played() == [5] * 6

    def test_a_global_that_a_policy_reads(self, monkeypatch):
        def choose(observation):
            return CHOICE

        for choice in (0, 1):
            monkeypatch.setattr(sys.modules[__name__], "CHOICE", choice)
            assert set(jaxrl.collect("CartPole-v1", choose, episodes=1).action) == {choice}
            assert jaxrl.Actor(choose)([0.0]) == choice

    @pytest.mark.slow
    def test_a_global_that_a_callback_sets(self, monkeypatch):
        def raise_it(run):
            monkeypatch.setattr(sys.modules[__name__], "BONUS", 7)

        assert returns(short(Paying(), callbacks=[raise_it])) == [7, 7]


class TestWithOneOut:
    @pytest.mark.parametrize(
        ("first", "second", "line"),
        [
            (
                functools.partial(Shop, price=1),
                functools.partial(Shop, price=1000),
                r"Shop\(price\) was 1, and is now 1000",
            ),
            (Shop, functools.partial(Shop, 20), r"Shop\(price\) was 1, and is now 20"),
            (lambda: Shop(1), lambda: Shop(1000), "the env's function has changed"),
            (Shop(1), Shop(1000), "Shop.takings was 2.0, and is now 2000.0"),
            (
                Shop,
                lambda: gymnasium.wrappers.ClipReward(Shop(), 0, 1),
                r"wrappers was \[\], and is now \[ClipReward\]",
            ),
        ],
    )
    def test_another_env_is_refused(self, tmp_path, first, second, line):
        run = short(first, out=tmp_path, eval_episodes=0)
        before = {path: path.read_bytes() for path in tmp_path.glob("*.json*")}
        with pytest.raises(ValueError, match=rf"(?s){line}.*allow_edits=True"):
            short(second, out=tmp_path, eval_episodes=0)
        with pytest.raises(ValueError, match=line):
            run.resume(env=second, out=None, steps=30)
        assert before == {path: path.read_bytes() for path in before}
        assert short(first, out=tmp_path, eval_episodes=0, steps=30).steps == 30

    def test_an_edit_can_be_called_harmless_once(self, tmp_path):
        short(Shop, out=tmp_path)
        dearer = functools.partial(Shop, price=3)
        assert returns(short(dearer, out=tmp_path, steps=30, allow_edits=True)) == [6, 6]
        assert short(dearer, out=tmp_path, steps=40).steps == 40
        with pytest.raises(ValueError, match="was 3, and is now 1"):
            short(Shop, out=tmp_path, steps=50)

    def test_an_edited_loss_is_refused_and_a_comment_is_not(self, tmp_path, monkeypatch):
        def config(body):
            (tmp_path / "mine.py").write_text(f"def loss(value, target):\n    {body}\n")
            sys.modules.pop("mine", None)
            importlib.invalidate_caches()
            return TINY.replace(loss=importlib.import_module("mine").loss)

        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        options = {"out": tmp_path / "run"}
        short(Shop, config=config("return (value - target) ** 2"), **options)
        commented = config("# Squared.\n\n    return (value - target)**2")
        assert short(Shop, config=commented, **options).steps == 20
        with pytest.raises(ValueError, match="loss has changed"):
            short(Shop, config=config("return (value + target) ** 2"), **options)

    def test_other_held_out_episodes_are_refused(self, tmp_path):
        data = jaxrl.collect("CartPole-v1", jaxrl.random_policy("CartPole-v1"), episodes=6)
        options = {"data": data[:2], "config": TINY_BC, "out": tmp_path, "progress": False}
        jaxrl.train(bc, steps=2, held_out=data[2:4], **options)
        with pytest.raises(ValueError, match="held_out has changed"):
            jaxrl.train(bc, steps=4, held_out=data[4:], **options)

    def test_a_best_score_is_not_compared_with_one_from_another_env(self, tmp_path):
        options = {"out": tmp_path, "keep_best": "evaluation/return_mean"}
        short(Shop, eval_env=functools.partial(Shop, price=2), **options)
        with pytest.raises(ValueError, match="was 2, and is now 9"):
            short(Shop, eval_env=functools.partial(Shop, price=9), steps=30, **options)

    def test_it_says_when_it_resumes_or_had_finished(self, tmp_path, capsys):
        for steps, said in [
            (20, ""),
            (20, "has already finished, at step 20"),
            (30, "from step 20"),
        ]:
            short(Shop, out=tmp_path, steps=steps)
            assert said in (printed := capsys.readouterr().err)
            assert bool(said) == bool(printed)

    def test_a_saved_run_does_not_go_on_without_its_wrappers(self, tmp_path):
        def wrapped():
            return gymnasium.wrappers.ClipReward(gymnasium.make("CartPole-v1"), 0, 0.5)

        short(wrapped, out=tmp_path, eval_episodes=0)
        with pytest.raises(ValueError, match="ClipReward"):
            jaxrl.load(tmp_path).resume(steps=30)

    def test_text_is_not_stored(self, tmp_path):
        token = "a secret of the simulator's"
        short(lambda: Shop(len(token)), out=tmp_path)
        code = json.loads((tmp_path / "run.json").read_text())["settings"]["code"]
        assert any(name.endswith("token") for name in code["env"])
        assert "secret" not in str(code)


class TestWhatCountsAsAnEdit:
    def changed(self, source, edit):
        before = identity.of_env(source)
        edit()
        return identity.differences(before, identity.of_env(source))

    def test_the_options_that_may_reach_the_env(self):
        flags = argparse.Namespace(price=1, verbosity=5)
        table = {"tax": 1, "duty": 1, "run": "first"}

        def make(kind="duty"):
            return Shop(flags.price * table["tax"] * table[kind])

        assert not self.changed(make, lambda: vars(flags).update(verbosity=9))
        assert not self.changed(make, lambda: table.update(run="second"))
        assert self.changed(make, lambda: vars(flags).update(price=2)) == [
            "make.flags.price was 1, and is now 2"
        ]
        assert self.changed(make, lambda: table.update(duty=2))

    @pytest.mark.parametrize(
        ("first", "second"),
        [
            (np.min, np.max),
            (returns, short),
            (datetime.date(2020, 1, 1), datetime.date(2020, 1, 5)),
            (enum.Enum("Pay", {"WIN": 1}).WIN, enum.Enum("Pay", {"WIN": 5}).WIN),
            (stats.poisson(1), stats.poisson(5)),
            (pd.DataFrame({"a": [1], "b": ["x"]}), pd.DataFrame({"a": [5], "b": ["x"]})),
        ],
        ids=range(6),
    )
    def test_an_argument_of_any_kind(self, first, second):
        was, again, now = (
            identity.of_env(functools.partial(Shop, x)) for x in (first, copy.copy(first), second)
        )
        assert identity.differences(was, now)
        assert not identity.differences(was, again)

    def test_not_a_scripts_budget_or_the_time_in_its_name(self, tmp_path):
        def run(flags):
            return short(
                lambda: Shop(bool(flags.name and flags.steps)), steps=flags.steps, out=tmp_path
            )

        run(argparse.Namespace(steps=20, name=f"shop_{int(time.time()) - 60}"))
        assert run(argparse.Namespace(steps=30, name=f"shop_{int(time.time())}")).steps == 30

    def test_an_object_that_raises_stops_no_training(self):
        class Touchy(dict):
            __getattr__ = dict.__getitem__

        class Mine(Shop):
            options = Touchy(price=1)

        assert short(lambda odd=Touchy(): Mine()).steps == 20  # noqa: B008

    def test_an_array_a_helper_and_a_method(self):
        prices = np.ones(3)

        class Mine(Shop):
            def step(self, action):
                return helper()

        def helper():
            return prices[0]

        assert self.changed(Mine, lambda: prices.fill(2)) == ["helper.prices has changed"]
        assert not self.changed(Mine, lambda: setattr(Mine, "render", lambda self: None))
        assert self.changed(Mine, lambda: setattr(Mine, "reset", lambda self: None))

    def test_code_from_another_python_is_not_taken_on_trust(self):
        now = identity.of_env(Shop)
        stored = now | {"Shop.step": "Python 3.9#0123456789ab"}
        assert identity.differences(stored, now) == [
            "Shop.step ran in Python 3.9, and so cannot be compared"
        ]


def test_a_run_takes_no_assignments():
    run = short(Shop)
    with pytest.raises(AttributeError, match=r"run\.config .* jaxrl\.train\(state="):
        run.config = dqn.Config()


def test_compare_pools_only_seeds_of_one_experiment():
    cheap, more = (short(Shop, seed=seed) for seed in (0, 1))
    dear = short(functools.partial(Shop, price=30), seed=2)
    assert jaxrl.compare({"cheap": [cheap, more], "dear": dear})["cheap"].seeds == 2
    with pytest.raises(ValueError, match=r"(?s)more than their seeds.*was 1, and is now 30"):
        jaxrl.compare({"shop": [cheap, dear]})
    steep = jaxrl.envs.make("CartPole-v1", gravity=30.0)
    with pytest.raises(ValueError, match=r"gravity was 9\.8, and is now 30"):
        jaxrl.compare({"pole": [train(), train(env=steep, seed=1)]})
