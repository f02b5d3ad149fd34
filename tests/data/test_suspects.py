"""Columns that must not become features unasked, and a missing value that must not become 0."""

import json
import re

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl.algorithms import logged_dqn
from tests.helpers import TINY_LOGGED

LENGTHS = np.arange(30) % 4 + 2


def visits():
    rng, rows = np.random.default_rng(0), LENGTHS.sum()
    episode = np.repeat(np.arange(30), LENGTHS)
    table = pd.DataFrame({"episode": episode, "x": rng.normal(size=rows)})
    table = table.assign(level=rng.integers(3, size=rows), age=rng.uniform(20, 80, 30)[episode])
    return table.assign(action=rng.integers(2, size=rows), reward=rng.normal(size=rows))


def to_go(rewards):
    return pd.Series(
        [rewards.iloc[i:] @ 0.9 ** np.arange(len(rewards) - i) for i in range(len(rewards))],
        rewards.index,
    )


def load(table, **options):
    return jaxrl.data.load(table, endings="terminated", **options)


def as_advised(table, message):
    with pytest.raises(ValueError, match=message) as refusal:
        load(table)
    return load(table, columns=json.loads(re.findall(r"columns=(\{.*\})", str(refusal.value))[-1]))


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_an_id_and_its_counter_are_episodes_under_any_names(is_shuffled):
    table = visits().assign(visit=visits().groupby("episode").cumcount() + 1)
    table = table.rename(columns={"episode": "shopper"}).drop(columns="age")
    table = table.sample(frac=1, random_state=0) if is_shuffled else table
    data = as_advised(table, "visit counts steps for each shopper")
    assert data.lengths.tolist() == LENGTHS.tolist()
    assert data.spec.observation.names == ("x", "level")


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (lambda own: own.reward.transform("sum").round(3), "leak the outcome"),
        (lambda own: own.reward.cumsum(), "leak the outcome"),
        (lambda own: own.reward.transform(to_go), "leak the outcome"),
        (lambda own: own.cumcount(), "counts steps"),
        (lambda own: "run " + own.ngroup().astype(str), "names each episode"),
        (lambda own: [[p, 1 - p] for p in np.linspace(0.1, 0.9, len(own.obj))], "a probability"),
    ],
)
def test_a_column_is_known_by_its_values(column, message):
    table = visits().assign(other=column(visits().groupby("episode")))
    assert as_advised(table, message).spec.observation.names == ("x", "level", "age")
    assert len(load(table, columns={"features": ["x", "other"]}).spec.observation.names) > 1


def test_a_numbered_id_is_no_amount():
    table = visits().assign(user_id=visits().episode * 7919).drop(columns=["episode", "age"])
    assert as_advised(table, "user_id is an id").spec.observation.names == ("x", "level")


def test_what_was_known_at_the_decision_stays_a_feature():
    table = visits()
    rewards = table.groupby("episode").reward
    table = table.assign(earned=rewards.cumsum() - table.reward, last=rewards.shift())
    table = table.assign(shop_id=table.episode % 3, sides=[[0.0, 1.0]] * len(table))
    assert len(load(table).spec.observation.names) == 8


def test_lists_of_ids_are_no_range():
    table = visits().assign(action=[[i % 7, 40 + i] for i in range(LENGTHS.sum())])
    assert as_advised(table, "lists of whole numbers").spec.action.shape == (2,)


def with_blanks():
    flag = np.tile([0, 1, np.nan], 100)
    table = {"flag": flag, "amount": np.where(np.isnan(flag), np.nan, np.linspace(-2, 2, 300))}
    return pd.DataFrame(table | {"action": np.arange(300) % 2, "reward": flag != 0})


def test_a_missing_number_has_an_input_of_its_own():
    data = jaxrl.data.load(with_blanks())
    state = logged_dqn.prepare(logged_dqn.init(jax.random.key(0), data.spec, TINY_LOGGED), data)
    inputs = state.preprocessor(np.float32([[0, np.nanmean(data.observation[:, 1])], [np.nan] * 2]))
    np.testing.assert_allclose(inputs, [[0, 0, 0, 0], [0, 0, 1, 1]], atol=1e-5)


def test_a_run_that_began_without_such_inputs_resumes_without_them(tmp_path):
    data = jaxrl.data.load(with_blanks())
    bare = jaxrl.Spec(jaxrl.Features(["flag", "amount"], {}, [0, 0]), data.spec.action)
    options = {"config": TINY_LOGGED, "out": tmp_path, "progress": False}
    jaxrl.train(logged_dqn, data=data.with_spec(bare), steps=2, **options)
    assert jaxrl.train(logged_dqn, data=data, steps=4, **options).state.spec == bare
