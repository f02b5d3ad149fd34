"""Actions with features, as a table of items or as each row's candidates; and DataFrames out."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl.data import Episodes, load
from jaxrl.spaces import Candidates, Items
from tests.datasets import assert_same, counter

ITEMS = pd.DataFrame({"Item": ["hat", "cap", "fez"], "price": [30, 10, None], "kind": [*"aab"]})
LOG = pd.DataFrame({"age": [20.5, 30, 40], "item": ["cap", "hat", "cap"], "reward": [1, 0, 2]})
BY_ITEM = {"action": "item"}
CHEAP, DEAR, ODD = ({"price": x, "kind": y} for x, y in [(1.5, "a"), (9.5, "b"), (4.5, "a")])


def offers(**changes):
    columns = {
        "episode": [7, 7, 8],
        "x": [0.5, 1.5, 2.5],
        "action": [DEAR, ODD, CHEAP],
        "possible_actions": [[CHEAP, DEAR], [DEAR, CHEAP, ODD], [CHEAP]],
        "reward": [1, 2, 3],
        "terminated": [False, True, True],
    }
    return pd.DataFrame(columns | changes)


def prices(data, observation=None):
    space = data.spec.action
    found = space._parted(data.observation if observation is None else observation)[1]
    return np.nan_to_num(found[..., space.features.names.index("price")]).tolist()


def test_items_keep_their_tables_order_and_may_never_have_been_logged(tmp_path):
    ITEMS.to_csv(tmp_path / "items.csv", sep=";", decimal=",")
    for items in (ITEMS, tmp_path / "items.csv"):
        data = load(LOG, columns=BY_ITEM, action_features=items)
        space = data.spec.action
        assert isinstance(space, Items)
        assert (space.names, data.action.tolist()) == (("hat", "cap", "fez"), [1, 0, 1])
        np.testing.assert_array_equal(space.values, [[30, 0], [10, 0], [np.nan, 1]])
    data.save(tmp_path / "data.npz")
    assert load(tmp_path / "data.npz").spec == data.spec


def test_an_items_name_is_no_feature_and_another_things_id_is_a_label():
    items = pd.DataFrame({"item": range(30), "title": [f"t{i}" for i in range(30)]})
    data = load(
        LOG.assign(item=[3, 4, 5]),
        columns=BY_ITEM,
        action_features=items.assign(brand_id=np.arange(30) % 12),
    )
    assert repr(data.spec.action.features) == "Features(brand_id (12 labels))"
    assert "these are not read: title" in str(data)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (ITEMS[1:], "item is 'hat' at row 1, which has no row in action_features"),
        (pd.concat([ITEMS, ITEMS[:1]]), "item is 'hat' at row 3, as in an earlier row"),
        (ITEMS.rename(columns={"Item": "sku"}), "needs the column item, as in the log"),
        (ITEMS[["Item"]], "none of item can be an action's feature"),
        (ITEMS.assign(kind=[*"aAb"]), "kind has labels that differ only in case"),
        (ITEMS.assign(Item=["hat", "cap", "Total"], price=[30, 10, 40]), "sums the rows above"),
    ],
    ids=range(6),
)
def test_items_that_do_not_fit_the_log_are_refused(items, message):
    with pytest.raises(ValueError, match=message):
        load(LOG, columns=BY_ITEM, action_features=items)


def test_logs_with_other_items_are_joined_by_name_unless_an_item_has_changed():
    first = load(LOG, columns=BY_ITEM, action_features=ITEMS[:2])
    second = load(LOG.assign(item="fez"), columns=BY_ITEM, action_features=ITEMS[:0:-1])
    both = Episodes.concatenate([first, second])
    assert both.to_pandas().action.tolist() == [*LOG["item"], *["fez"] * 3]
    assert both.spec.action.values[:2, 0].tolist() == [30, 10]
    dearer = load(LOG, columns=BY_ITEM, action_features=ITEMS.assign(price=99))
    with pytest.raises(ValueError, match="its item hat has other features"):
        Episodes.concatenate([first, dearer])


@pytest.mark.parametrize("form", ["frame", "jsonl", "csv", "parquet"])
def test_candidates_are_padded_and_the_action_is_a_position(form, tmp_path):
    table, path = offers(), tmp_path / f"log.{form}"
    as_text = table.assign(**{x: table[x].map(json.dumps) for x in ("action", "possible_actions")})
    writers = {"jsonl": lambda: table.to_json(path, orient="records", lines=True)}
    writers |= {"csv": lambda: as_text.to_csv(path), "parquet": lambda: table.to_parquet(path)}
    data = load(table if form == "frame" else writers[form]() or path)
    assert isinstance(data.spec.action, Candidates)
    assert data.action.tolist() == [1, 2, 0]
    assert data.mask.sum(axis=1).tolist() == [2, 3, 1]
    assert prices(data) == [[1.5, 9.5, 0], [9.5, 1.5, 4.5], [1.5, 0, 0]]
    assert prices(data, data.transitions.next_observation)[0] == [9.5, 1.5, 4.5]
    assert data.transitions.next_mask[0].all()
    data.save(tmp_path / "data.npz")
    assert_same(load(tmp_path / "data.npz"), data)
    assert prices(Episodes.concatenate([load(offers()[2:]), data]))[0] == [1.5, 0, 0]


def test_a_candidate_may_be_named_by_its_id_or_its_position():
    listed = [
        [{"id": 2**40 + i} | own for i, own in enumerate(x)] for x in offers().possible_actions
    ]
    by_id = load(offers(possible_actions=listed, action=[2**40 + i for i in (1, 2, 0)]))
    assert by_id.spec.action.features.names == ("kind", "price")
    assert (by_id.action.tolist(), prices(by_id)) == ([1, 2, 0], prices(load(offers())))
    assert_same(load(offers(action=[1, 2, 0])), load(offers()))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ([DEAR, ODD, DEAR], "at row 2, which is not in possible_actions"),
        ([{"kind": x} for x in "baa"], "at row 1, which fits several of possible_actions"),
        ([2, 3, 1], "must be a map of features, a position from 0"),
    ],
    ids=range(3),
)
def test_an_action_that_is_not_one_candidate_is_refused(action, message):
    with pytest.raises(ValueError, match=message):
        load(offers(action=action))


@pytest.mark.parametrize("pair", [({"4": 1.0}, {"5": 1.0}), (CHEAP, DEAR)], ids=["one-hot", "maps"])
def test_reagents_empty_lists_at_an_episodes_end_were_not_recorded(pair):
    both = list(pair)
    table = pd.DataFrame({"mdp_id": "a", "sequence_number": range(3), "reward": 1.0}).assign(
        state_features=[{"0": x} for x in (0.5, 1.5, 2.5)],
        next_state_features=[{"0": x} for x in (1.5, 2.5, 3.5)],
        action=[*pair, pair[1]],
        possible_actions=[both, both, []],
        possible_next_actions=[both, [], []],
    )
    data = load(table, endings="terminated")
    assert data.terminated.tolist() == [False, False, True]
    if pair[0] is CHEAP:
        assert prices(data) == [[1.5, 9.5], [1.5, 9.5], [9.5, 0]]
        assert data.transitions.next_mask[1].tolist() == [True, False]
    else:
        assert (data.action.tolist(), data.mask) == ([4, 5, 5], None)


def test_to_pandas_gives_back_the_tables_own_rows_by_their_places(tmp_path):
    table = pd.DataFrame(
        {
            "episode": ["b", "a", "b", "a"],
            "step": [5, 1, 2, 0],
            "Home Town": ["Oslo", None, "Rome", "Oslo"],
            "visits": [3, 40, 0, 12],
            "is_new": [True, False, True, True],
            "action": [9.99, 4.99, 4.99, 9.99],
            "possible_actions": [[9.99], [4.99, 9.99], [4.99], [4.99, 9.99]],
            "reward": [1.0, 2, 3, 4],
            "propensity": [1, 0.5, 1, 0.5],
        }
    )
    load(table, endings="terminated").save(tmp_path / "data.npz")
    data = load(tmp_path / "data.npz")
    frame, same = data.to_pandas(), table.columns[2:]
    assert frame.index.tolist() == [3, 1, 2, 0]
    assert frame[["episode", "step"]].to_numpy().tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    found = (
        frame.sort_index()[same].rename_axis(None).astype({"reward": float, "propensity": float})
    )
    pd.testing.assert_frame_equal(found, table[same], check_index_type=False)
    assert data[1].to_pandas().index.tolist() == [2, 0]
    assert_same(load(frame), data)


def test_to_pandas_spreads_arrays_over_columns():
    data = jaxrl.collect("Pendulum-v1", jaxrl.random_policy("Pendulum-v1"), episodes=1, max_steps=3)
    frame = data.to_pandas()
    np.testing.assert_array_equal(frame.filter(like="observation."), data.observation)
    np.testing.assert_array_equal(frame.action, data.action[:, 0])
    assert "action" not in counter().without_actions().to_pandas()
