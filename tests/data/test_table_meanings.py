"""A table means what its author meant, or says what it could not tell."""

import json

import numpy as np
import pandas as pd
import pytest

from jaxrl import Box, Discrete, Spec
from jaxrl.data import DataWarning, load
from tests.datasets import assert_same

NAN = np.nan
STEPS = "episode_id,step,x,action,reward\n"


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


def column(name, *cells):
    """A bandit log with one feature."""
    return f"action,{name}\n" + "".join(f'a,"{cell}"\n' for cell in cells)


class TestFeatures:
    @pytest.mark.parametrize(
        ("header", "features"),
        [
            ("age,city,state.code", ("age", "city", "state.code")),
            ("price,price.usd,obs.x", ("price", "price.usd", "obs.x")),
            ("obs.x,obs.y,obs.z", ("x", "y", "z")),
            ("user,state_features.x,state_features.y", ("x", "y")),
            ("user,state.x,next_state.x", ("x",)),
        ],
    )
    def test_a_dot_in_a_header_hides_no_other_column(self, read, header, features):
        assert read(f"{header},action,reward\n1,2,3,a,1\n").spec.observation.names == features

    def test_a_flat_header_keeps_its_order_for_an_env(self, read):
        data = read("pos.x,pos.v,action\n0.5,0,1\n", env="MountainCar-v0")
        assert data.observation.tolist() == [[0.5, 0]]

    def test_a_real_map_of_features_is_all_of_them(self, read):
        data = read(lines(*[{"user": 4, "state": {"code": 2}, "action": "a"}] * 2))
        assert data.spec.observation.names == ("code",)

    @pytest.mark.parametrize(
        "cell",
        ["(0.5, -2.0)", "[ 0.5 -2. ]", "array([ 0.5, -2. ], dtype=float32)", "[[0.5], [-2]]"],
    )
    def test_a_vector_as_python_and_numpy_print_it(self, read, cell):
        assert read(column("observation", cell, cell)).observation.tolist() == [[0.5, -2]] * 2

    @pytest.mark.parametrize(
        ("cells", "message"),
        [
            (
                ["[0.1,0.2]", "[0.3,0.4,1]"],
                r"observation is .* at row 1 \(line 3\).* have 2 entries",
            ),
            (["[1]", "[1,2]", "[3,4]"], r"at row 0 \(line 2\).* have 2 entries"),
            (["[0.1,0.2]", "[0.3,0.4", "[1,2]"], "at row 1 .* a whole list"),
            (["[0.1 ... 0.2]"], "at row 0 .* NumPy has left out"),
        ],
    )
    def test_a_broken_vector_is_refused_by_row(self, read, cells, message):
        with pytest.raises(ValueError, match=message):
            read(column("observation", *cells))

    @pytest.mark.parametrize("blank", ["-", "—", "?", ".", "n/a"])
    def test_marks_for_blanks_among_numbers(self, read, blank):
        data = read(column("age", blank, blank, blank, 24.5, 25.5))
        np.testing.assert_array_equal(data.observation[:, 0], [NAN, NAN, NAN, 24.5, 25.5])

    @pytest.mark.parametrize(
        "labels",
        [
            ("1 day", "30 days"),
            ("[A1]", "plain"),
            ("\x1b[1mred",),
            ("NA", "NO"),
            ("NA", "NO", "SE"),
            ("01234", "1234"),
            ("F", "N"),
            ("maybe", "no", "yes"),
        ],
    )
    def test_codes_are_labels(self, read, labels):
        assert read(column("code", *labels)).spec.observation.categories == {"code": labels}

    @pytest.mark.parametrize(
        "date",
        ["2026-01-05", "05/01/2026", "1/5/26 9:30", "05.01.2026", "5 Jan 2026", "May 5, 2026"],
    )
    def test_a_date_is_no_feature(self, read, date):
        assert "not read: when" in str(read(column("when", date)))

    def test_flags_are_still_numbers(self, read):
        data = read(column("member", "YES", "NO", "NA"))
        np.testing.assert_array_equal(data.observation[:, 0], [1, 0, NAN])

    @pytest.mark.parametrize(
        ("contents", "message"),
        [
            (column("age", *["unknown"] * 3, 24.5, 25.5), "age would be labels.* unknown"),
            (column("global_step", 4, 8, 12), "global_step counts steps"),
            (column("Done (y/n)", "y", "n"), "suggests the role done"),
            (column("city", "Rome", "ROME", "Oslo"), "only in case, ROME, Rome"),
            (column("city", "Rome", "'Rome'"), "only in case or punctuation"),
            ("episode,action\n1.2E+18,a\n", "episode is .* has been rounded"),
            ('action\n"[0,1]"\n"[1,0]"\n', r"one-hot.* actions=range\(2\)"),
            ("action.id\n3\n4\n", "action.id has whole numbers"),
            (
                "obs.x,obs.y,won,action\n1,2,3,a\n",
                "the features are obs.x, obs.y, and may also be won",
            ),
            (column("id", *(f"{i:05}" for i in range(1001))), "too many values to be labels"),
            ("step,action,terminated,metrics.m\n0,a,0,\n1,,1,9\n", "'9' at row 1.* has no action"),
            ('action,possible_actions,probs\n2,"[2,0,1]","[1,0,1e-9]"\n', "in the order 0, 1, 2"),
        ],
        ids=range(12),
    )
    def test_what_may_be_meant_otherwise_is_refused(self, read, contents, message):
        with pytest.raises(ValueError, match=message):
            read(contents)

    @pytest.mark.parametrize(
        ("contents", "options"),
        [
            (column("age", *["unknown"] * 3, 24.5, 25.5), {"columns": {"categorical": "age"}}),
            (column("global_step", 4, 8, 12), {"columns": {"features": ["global_step"]}}),
            (column("city", "Rome", "ROME", "Oslo"), {"columns": {"categorical": "city"}}),
            ("action\na\nNA\nA\n", {"actions": ["NA", "a", "A"]}),
            ("action.id\n3\n4\n", {"columns": {"action": "action.id"}}),
            ('action,possible_actions,probs\n2,"[2,0,1]","[1,0,1e-9]"\n', {"actions": [2, 0, 1]}),
        ],
        ids=range(6),
    )
    def test_the_argument_that_it_names_settles_it(self, read, contents, options):
        assert read(contents, **options).steps == contents.count("\n") - contents.endswith("\n")

    def test_a_column_that_is_left_out_is_warned_of(self, read):
        with pytest.warns(DataWarning, match="history is no feature"):
            read(column("history", "[0.5]", "[0.5,1]"))
        with pytest.warns(DataWarning, match="no rewards; if total_reward holds them"):
            read(column("total_reward", 1, 2))


class TestEpisodes:
    @pytest.mark.parametrize(
        "ids", [(2**63 + 1, 2**63 + 2), (2**70, 2**70 + 1), (0.5, 2**53 + 1, 2**53)]
    )
    def test_long_ids_in_json_stay_apart(self, read, ids):
        assert len(read(lines(*({"episode": id, "action": 0} for id in ids)))) == len(ids)

    @pytest.mark.parametrize(
        "contents",
        [
            STEPS + "0,0,0.1,0,-1\n0,1,0.2,1,-2\n0,2,0.3,,\n1,0,0.4,1,-3\n1,1,0.5,,\n",
            STEPS + "1,1,0.5,nan,0\n0,2,0.3,NA,0\n0,0,0.1,0,-1\n0,1,0.2,1,-2\n1,0,0.4,1,-3\n",
            STEPS + "0,0,0.1,0,\n0,1,0.2,1,-1\n0,2,0.3,,-2\n1,0,0.4,1,\n1,1,0.5,,-3\n",
            "step,x,action,reward\n0,0.1,0,-1\n1,0.2,1,-2\n2,0.3,,\n0,0.4,1,-3\n1,0.5,,\n",
        ],
        ids=["plain", "shuffled", "rewards on arrival", "no ids"],
    )
    def test_a_closing_row_is_the_final_observation(self, read, contents):
        data = read(contents, endings="truncated")
        rows = data.transitions
        assert (data.lengths.tolist(), data.spec.action) == ([2, 1], Discrete(2))
        assert (rows.action.tolist(), rows.reward.tolist()) == ([0, 1, 1], [-1, -2, -3])
        np.testing.assert_allclose(rows.observation[:, 0], [0.1, 0.2, 0.4])
        np.testing.assert_allclose(rows.next_observation[:, 0], [0.2, 0.3, 0.5])
        assert data.has_next.all()
        assert rows.truncated.tolist() == [False, True, True]

    @pytest.mark.parametrize("flags", [(0, 1), (1, 0), (1, 1)])
    def test_a_closing_row_has_the_last_mask_and_may_have_the_flag(self, read, flags):
        text = "x,action,possible_actions,propensity,terminated\n1,a,a|b,0.5,{}\n2,,b,,{}\n"
        rows = read(text.format(*flags) + "3,b,b,1,0\n4,,,,0\n").transitions
        assert rows.terminated.tolist() == [True, False]
        assert rows.mask.tolist() == [[1, 1], [0, 1]]
        assert rows.next_mask.tolist() == [[0, 1], [1, 1]]
        np.testing.assert_allclose(np.exp(rows.log_prob), [0.5, 1])

    @pytest.mark.parametrize(
        ("rows", "message"),
        [
            ("0,0,0.1,0,-1\n0,1,0.2,,5\n", "reward is '5' at row 1 .* no action to earn it"),
            ("0,0,0.1,,\n0,1,0.2,1,5\n", "first row of every episode.* move the actions up"),
            ("0,0,0.1,0,1\n0,1,0.2,,\n0,2,0.2,1,5\n", "action is blank at row 1"),
            ("0,0,0.1,0,1\n1,0,0.2,,\n", "action is blank at row 1"),
        ],
    )
    def test_other_rows_with_no_action_are_refused(self, read, rows, message):
        with pytest.raises(ValueError, match=message):
            read(STEPS + rows)

    @pytest.mark.parametrize("word", ["none", "-"])
    def test_a_word_among_numbered_actions_closes_nothing_if_it_earns(self, read, word):
        text = STEPS + f"0,0,1,10,1\n0,1,2,20,1\n0,2,3,{word},"
        assert read(text + "0\n", endings="terminated").steps == 3
        assert read(text + "\n", endings="terminated").steps == 2

    def test_a_step_counter_that_starts_again_parts_episodes(self, read):
        data = read("step,action\n1,a\n2,a\n1,b\n1,a\n2,b\n3,b\n", endings="terminated")
        assert data.lengths.tolist() == [2, 1, 3]
        with pytest.raises(ValueError, match="no episode column"):  # Two envs, taking turns.
            read("step,action\n0,a\n0,a\n1,b\n1,a\n")

    def test_terminals_beside_dones_are_the_real_ends(self, read):
        data = read("x,action,dones,terminals\n1,a,0,0\n1,a,1,0\n1,a,1,1\n")
        assert (data.terminated.tolist(), data.truncated.tolist()) == ([0, 0, 1], [0, 1, 0])
        assert data.spec.observation.names == ("x",)


class TestActions:
    def test_a_space_before_a_quote(self, read):
        data = read('x,action,reward\n1, "mail", 1\n1,mail,1\n2, "call, ""now""" ,1\n')
        assert data.spec.action.names == ('call, "now"', "mail")

    def test_one_hot_maps(self, read):
        rows = [
            {"action": {key: 1.0}, "possible_actions": [{"7": 1.0}, {key: 1.0}]} for key in "797"
        ]
        data = read(lines(*rows))
        assert (data.spec.action.names, data.action.tolist()) == (("7", "9"), [0, 1, 0])
        assert data.mask.tolist() == [[1, 0], [1, 1], [1, 0]]

    def test_keys_are_spelled_as_the_actions_are(self, read):
        contents = lines({"action": {"Turn-Left": 1, "-1": 0}}, {"action": {"-1": 1}})
        assert read(contents).spec.action.names == ("-1", "turn_left")
        data = read(contents, actions=["Turn-Left", "stay", -1])
        assert (data.spec.action.names, data.action.tolist()) == (
            ("Turn-Left", "stay", "-1"),
            [0, 2],
        )

    def test_one_hot_lists_with_their_order(self, read):
        assert read('action\n"[0,1]"\n"[1,0]"\n', actions=["up", "down"]).action.tolist() == [1, 0]

    def test_a_dotted_column_of_names(self, read):
        assert read("action.type\nmail\ncall\n").spec.action.names == ("call", "mail")

    @pytest.mark.parametrize("labels", [(7, 9), (7, 8), (0, 10, 20)])
    def test_numbered_labels_stand_for_an_envs_actions_in_order(self, read, labels):
        text = "x,action\n" + "".join(f"1,{label}\n" for label in reversed(labels))
        data = read(text, env=Spec(Box(-9, 9, (1,)), Discrete(len(labels))))
        assert data.action.tolist() == list(range(len(labels)))[::-1]
        assert data.spec.action.names == tuple(map(str, labels))

    @pytest.mark.parametrize("first", [0, 1])
    def test_a_stray_number_among_an_envs_is_not_renumbered(self, read, first):
        with pytest.raises(ValueError, match="action is 5 at row 1"):
            read(f"x,action\n1,{first}\n1,5\n", env=Spec(Box(-9, 9, (1,)), Discrete(2)))


class TestPropensities:
    @pytest.mark.parametrize(
        ("name", "options"),
        [("action_probability", {}), ("probs", {}), ("pi", {"columns": {"propensity": "pi"}})],
    )
    def test_a_list_for_every_action(self, read, name, options):
        data = read(f'x,action,{name}\n1,1,"[0.2, 0.7, 0.1]"\n2,0,"[0.4, 0.6, 0]"\n', **options)
        np.testing.assert_allclose(np.exp(data.log_prob), [0.7, 0.4], rtol=1e-6)
        assert (data.spec.observation.names, data.spec.action) == (("x",), Discrete(3))

    def test_a_map_for_every_action(self, read):
        odds = {"Mail": 0.25, "call": 0.75}
        data = read(lines(*({"action": action, "propensities": odds} for action in odds)))
        np.testing.assert_allclose(np.exp(data.log_prob), [0.25, 0.75], rtol=1e-6)

    def test_a_column_for_each_action_is_matched_by_name(self, read):
        data = read("action,p_10,p_2\n2,0.8,0.2\n10,0.8,0.2\n", columns={"propensity": "p_*"})
        np.testing.assert_allclose(np.exp(data.log_prob), [0.2, 0.8], rtol=1e-6)

    def test_named_actions_need_their_order(self, read):
        text = 'action,probs\nup,"[0.2, 0.8]"\ndown,"[0.2, 0.8]"\n'
        with pytest.raises(ValueError, match="list the actions in the same order"):
            read(text)
        data = read(text, actions=["up", "down"])
        np.testing.assert_allclose(np.exp(data.log_prob), [0.2, 0.8], rtol=1e-6)

    @pytest.mark.parametrize(
        ("cell", "message"),
        [
            ("[2.5, 1]", "2.5, 1 at row 0 .* add up to 1"),
            ("[1, 0]", "no probability to 1 at row 0"),
        ],
    )
    def test_lists_that_cannot_be_right(self, read, cell, message):
        with pytest.raises(ValueError, match=message):
            read(f'action,propensity\n1,"{cell}"\n')

    def test_null_propensities(self, read):
        data = read(lines(*[{"action": 0, "action_probability": None}] * 2))
        assert data.log_prob is None
        with pytest.warns(DataWarning, match=r"'null' at row 1 .*1 of 2 rows"):
            data = read("action,propensity\n0,0.5\n1,null\n")
        np.testing.assert_allclose(np.exp(data.log_prob), [0.5, NAN])


@pytest.mark.parametrize("saved", ["frame", "csv", "parquet", "json"])
def test_pandas_own_types(saved, tmp_path):
    frame = pd.DataFrame(
        {
            "band": pd.cut([5, 15, NAN], [0, 10, 20]),
            "rare": pd.arrays.SparseArray([0.0, 2.5, 0.0], fill_value=0.0),
            "wait": pd.to_timedelta(["1.5s", "1 day", None]),
            "count": pd.array([1, None, 3], "Int64"),
            "action": pd.Categorical(["b", "a", "b"]),
        }
    )
    path, dense = tmp_path / "log", frame.assign(rare=frame.rare.sparse.to_dense())
    if saved == "csv":
        frame.to_csv(path)
    elif saved == "parquet":
        dense.assign(band=frame.band.astype("interval[float64]")).to_parquet(path)
    elif saved == "json":
        dense.assign(band=["low", "top", None]).to_json(path, orient="table")
    data = load(frame if saved == "frame" else path)
    expected = [[0, 0, 1.5, 1], [1, 2.5, 86_400, NAN], [NAN, 0, NAN, 3]]
    np.testing.assert_array_equal(data.observation, expected)
    assert data.action.tolist() == [1, 0, 1]


def test_a_header_of_two_levels_is_maps():
    frame = pd.DataFrame({("state", "x"): [1.5], ("action", ""): ["a"], ("user", ""): [7]})
    assert_same(load(frame), load(pd.DataFrame({"x": [1.5], "action": ["a"]})))
