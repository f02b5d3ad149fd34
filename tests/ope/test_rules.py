"""Policies given as names, columns and Python functions; several metrics; and the explanation."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from jaxrl import ope
from jaxrl.data import Episodes, load
from jaxrl.ope import plots

pytestmark = pytest.mark.filterwarnings("ignore::jaxrl.ope.SupportWarning")

_RNG, _ROWS = np.random.default_rng(0), 600
TABLE = pd.DataFrame(
    {
        "episode": _RNG.permutation(_ROWS),
        "Age": _RNG.integers(20, 80, _ROWS),
        "vip": _RNG.random(_ROWS) < 0.3,
        "city": _RNG.choice(["<b>Oslo</b>", "$Rome$"], _ROWS),
        "action": _RNG.choice(["mail", "call"], _ROWS),
        "propensity": 0.5,
    },
    index=_RNG.permutation(_ROWS),
)
TABLE["reward"] = TABLE.Age * ((TABLE.action == "call") == (TABLE.Age > 50))
TABLE["cost"] = np.where(TABLE.action == "call", 9.0, 1.0)
DATA = load(TABLE, columns={"metrics": "cost"}, actions=["mail", "call"])


def by_age(frame):
    return np.where(frame.Age > 50, "call", "mail")


class Classifier:
    """What scikit-learn's have."""

    classes_, feature_names_in_ = np.array(["call", "mail"]), np.array(["vip", "Age"])

    def predict_proba(self, frame):
        assert frame.dtypes.astype(str).to_dict() == {"vip": "bool", "Age": "int64"}
        return np.column_stack([frame.Age > 50, frame.Age <= 50]).astype(float)


def ips(policy, data=DATA, **options):
    return ope.evaluate(policy, data, estimators=["ips"], **options)


COLUMN = pd.Series(by_age(TABLE), TABLE.index, name="rule")
FORMS = {
    "a column": COLUMN,
    "a frame of actions": COLUMN.to_frame("action").assign(other=1),
    "probabilities by name": pd.get_dummies(COLUMN, dtype=float).add_prefix("p_"),
    "a column of to_pandas": (lambda x: x.assign(a=by_age(x)).a)(
        DATA.to_pandas().sort_values("Age")
    ),
    "a function": by_age,
    "a function that sorts": lambda frame: frame.assign(a=by_age(frame)).sort_values("Age").a,
    "a classifier": Classifier().predict_proba,
    "a JAX function": lambda observation: (observation[0] > 50).astype(int),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("part", [slice(None), slice(200)], ids=["whole", "part"])
def test_every_form_of_a_rule_gives_what_the_table_says(form, part):
    rows = TABLE.sort_values("episode")[part]
    expected = np.mean(2 * rows.reward * (rows.action == by_age(rows)))
    assert ips(FORMS[form], DATA[part])["ips"].value == pytest.approx(expected)


def test_an_actions_name_is_taken_always():
    expected = np.mean(2 * TABLE.reward * (TABLE.action == "call"))
    assert ips("call")["ips"].value == pytest.approx(expected)
    assert list(ope.compare({"a": "mail", "b": COLUMN}, DATA, estimator="ips")) == ["b", "a"]


def test_a_column_with_no_index_is_taken_where_only_one_order_fits():
    plain = TABLE.reset_index(drop=True)
    for column in (
        plain.apply(lambda row: by_age(row).item(), axis=1),
        pa.table({"action": COLUMN}),
    ):
        assert ips(column, load(plain))["ips"].value == worth(plain, by_age(plain))
    assert ips(by_age(TABLE), DATA[:200])["ips"] == ips(COLUMN, DATA[:200])["ips"]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (by_age(TABLE), "may follow the table or data"),
        (pd.Series(by_age(DATA.to_pandas())), "may follow the table or data"),
        (COLUMN.sort_index(), "another index than the table of 600 rows"),
        (COLUMN[:300], "another index"),
        (COLUMN.replace("call", "Phone"), "gives Phone at step .*none of the actions, mail, call"),
        ("phone", "or one of the actions, mail, call"),
        (TABLE[["Age", "vip"]], "must be named for the actions"),
        (lambda frame: by_age(frame)[:5], "gives 5 rows for a frame of 600"),
    ],
    ids=range(8),
)
def test_a_rule_that_may_be_misread_is_refused(policy, message):
    with pytest.raises(ValueError, match=message):
        ips(policy)


def worth(table, actions):
    return pytest.approx(np.mean(2 * table.reward * (table.action == actions)))


def test_a_column_follows_its_table_through_joining_saving_and_loading_again(tmp_path):
    other = TABLE.assign(episode=TABLE.episode + _ROWS).sample(frac=0.5, random_state=0)
    both, again = pd.concat([TABLE, other], ignore_index=True), DATA.to_pandas()
    DATA.save(tmp_path / "data.npz")
    for table, data in (
        (both, Episodes.concatenate([load(TABLE), load(other)])),
        (TABLE, Episodes.concatenate(DATA.split(0.5))),
        (TABLE, load(tmp_path / "data.npz")),
        (again, load(again)),
    ):
        for frame in (table, data.to_pandas()):
            column = frame.assign(rule=by_age(frame)).rule
            assert ips(column, data)["ips"].value == worth(table, by_age(table))
    with pytest.raises(ValueError, match="another index"):
        ips(COLUMN.sort_index(), load(tmp_path / "data.npz"))


@pytest.mark.parametrize("suffix", [None, "csv", "npz"])
def test_a_function_gets_the_values_that_the_table_has(suffix, tmp_path):
    features = {
        "member": ["yes", "no", None, "no"],
        "Store": [1, 3, np.nan, 2.5],
        "day": [20240101, 20240103, 20240105, 20240107],
        "zip": ["01", "02", "01", "10"],
        "new": [True, False, True, True],
    }
    source = table = pd.DataFrame(features | {"action": [*"abab"], "reward": 1, "propensity": 0.5})
    if suffix == "csv":
        table.to_csv(source := tmp_path / "log.csv", index=False)
    data, seen = load(source, columns={"categorical": ["Store", "new"]}), []
    if suffix == "npz":
        data.save(tmp_path / "log.npz")
        data = load(tmp_path / "log.npz")
    ips(lambda frame: seen.append(frame.set_axis(range(4))) or "a", data)
    for frame in (seen[0], data.to_pandas()):
        for name, values in features.items():
            assert frame[name].dropna().tolist() == pd.Series(values).dropna().tolist()


def test_an_action_is_not_taken_for_another_by_its_position_or_its_spelling():
    table = TABLE.assign(action=np.resize([0, 2, 5], _ROWS))
    assert ips(lambda frame: 5, load(table))["ips"].value == worth(table, 5)
    with pytest.raises(ValueError, match="gives 2, which may be an action's name or its position"):
        ips(lambda frame: 2, load(table))
    table = TABLE.assign(action=np.resize(["10 off", "10-off"], _ROWS))
    for name in ("10 off", "10-off"):
        assert ips(table.assign(**{name: 1})[[name]], load(table))["ips"].value == worth(
            table, name
        )


@pytest.mark.parametrize("ids", [[0, 1], ["van", "bike"]], ids=["numbers", "text"])
def test_candidates_are_called_by_their_ids(ids, tmp_path):
    rng, each = np.random.default_rng(0), [{"id": x, "fee": i + 0.5} for i, x in enumerate(ids)]
    lists = [each[::step] for step in rng.choice([1, -1], _ROWS)]
    table = TABLE.assign(action=rng.choice(ids, _ROWS), possible_actions=lists)
    Episodes.concatenate(load(table).split(0.5)).save(tmp_path / "log.npz")
    data, wanted = load(tmp_path / "log.npz"), worth(table, ids[1])

    def dearest(frame):
        return [max(own, key=lambda x: x["fee"])["id"] for own in frame.possible_actions]

    for policy in (ids[1], table.assign(action=ids[1])[["action", "Age"]], dearest):
        assert ips(policy, data)["ips"].value == wanted
    frame = data.to_pandas().sort_index()
    assert frame.action.tolist() == table.action.tolist()
    assert frame.possible_actions.tolist() == lists
    with pytest.raises(ValueError, match="gives 7 at step 0, whose candidates are"):
        ips(7, data)


def test_a_functions_own_error_says_what_it_was_given():
    with pytest.raises(AttributeError) as caught:
        ips(lambda frame: frame.reward)
    assert "a DataFrame of the features Age, vip, city" in caught.value.__notes__[0]


def test_one_report_covers_several_metrics():
    report = ips(by_age, metric=["reward", "cost"])
    assert dict(report) == {
        "ips": ips(by_age)["ips"],
        "cost/ips": ips(by_age, metric="cost")["ips"],
    }
    assert "reward per row is about" in report.verdict
    assert "Its cost per row is about" in report.verdict
    assert report.to_pandas().unit.tolist() == ["reward per row", "cost per row"]


@pytest.mark.parametrize("segment", ["city", TABLE.city], ids=["a feature", "a column"])
def test_the_mix_of_actions_is_a_crosstab(segment):
    mix = ips(by_age, segment=segment).action_mix().set_index(["segment", "action"])
    for side, actions in (("logs", TABLE.action), ("policy", COLUMN)):
        expected = pd.crosstab(TABLE.city, actions, normalize="index").stack()
        np.testing.assert_allclose(mix[side].loc[expected.index], expected, rtol=1e-6)


def test_numbers_are_cut_at_their_quartiles_and_a_wrong_name_is_answered():
    mix = ips(by_age, segment="age").action_mix().query("action == 'call'")
    assert mix.policy.iloc[[1, 4]].tolist() == [0, 1]
    assert mix.rows.iloc[1:].between(130, 170).all()
    with pytest.raises(ValueError, match="did you mean 'city'"):
        ips(by_age, segment="cty")


def test_only_the_features_that_a_rule_reads_matter():
    old = np.mean(TABLE.Age > 50)
    expected = {"Age": 2 * old * (1 - old), "vip": 0, "city": 0}
    assert ips(by_age).importance == pytest.approx(expected, abs=0.05)
    assert ips(COLUMN).importance == {}


def test_a_page_names_what_it_is_about_and_keeps_text_as_text(tmp_path):
    TABLE.to_csv(tmp_path / "<i>logs.csv", index=False)
    data = load(tmp_path / "<i>logs.csv", columns={"metrics": "cost"})
    report = ips(by_age, data, segment="city", discount=0.9)
    for suffix in ("html", "json"):
        report.save(tmp_path / f"report.{suffix}")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Policy: the function by_age. Data: &lt;i&gt;logs.csv: 600 episodes" in page
    assert "Discount: 0.9." in page
    assert "&lt;b&gt;Oslo" in page
    assert str(tmp_path) not in page
    assert page.count("<img") == 3
    document = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))
    assert document["importance"] == report.importance


def test_one_wild_interval_does_not_flatten_the_plot():
    tame = [ope.Estimate(x, x - 1, x + 1, 0.5, 9) for x in (10, 11, 12)]
    marks = [("a", own, False) for own in (*tame, ope.Estimate(-500, -9000, 8000, 4000, 9))]
    (axes,) = plots.estimates({"unit": marks}, "", [])
    low, high = axes.get_xlim()
    assert 0 < low < 9
    assert 13 < high < 20
    assert {"<", ">"} <= {line.get_marker() for line in axes.lines}
