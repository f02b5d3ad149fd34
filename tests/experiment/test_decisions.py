"""From a table to decisions: what `train` chooses, support, items, budgets, and the shell."""

import functools
import json
import shlex

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl import ope
from jaxrl.algorithms import bandit, dqn, logged_dqn
from jaxrl.cli import main
from jaxrl.data import DataWarning, load
from tests.business import Campaign, Shop
from tests.helpers import TINY, member

pytestmark = pytest.mark.filterwarnings("ignore::jaxrl.ope.SupportWarning")

SMALL = {"hidden": (16,), "batch_size": 64, "learning_rate": 0.01, "decay_updates": 400}


def train(algorithm, data, adapt=False, steps=400, **settings):
    options = {"steps": steps, "eval_every": steps, "adapt": adapt, "progress": False}
    return jaxrl.train(algorithm, data=data, config=SMALL | settings, **options)


def offers(gain, rows=1500):
    """The logs mostly mail. A call earns `gain` more from the old, and less from the young."""
    rng = np.random.default_rng(0)
    age, calls = rng.uniform(20, 80, rows), rng.random(rows) < 0.2
    reward = 10 + gain * calls * np.sign(age - 50) + rng.normal(0, 3, rows)
    table = pd.DataFrame({"Age": age, "city": rng.choice(["Oslo", "Rome"], rows), "reward": reward})
    return table.assign(
        action=np.where(calls, "call", "mail"), propensity=np.where(calls, 0.2, 0.8)
    )


@functools.cache
def offers_run():
    return train(bandit, load(offers(5)))


@pytest.mark.slow
@pytest.mark.parametrize("gain", [5, 0])
def test_it_is_bold_only_where_held_out_episodes_show_a_gain(gain, capsys):
    table = offers(gain)
    run = train(logged_dqn, load(table), adapt=True)
    calls = jaxrl.predict(run.policy(), table).action == "call"
    said = capsys.readouterr().err
    assert f"conservatism={run.config.conservatism:g}" in said
    if gain:
        assert "Chosen, with the surest gain of 4 tried on 750 held-out episodes" in said
        assert np.mean(calls == (table.Age > 50)) > 0.9
    else:
        assert "so the most cautious is chosen" in said
        assert not calls.any()


@pytest.mark.slow
def test_a_given_setting_stays_and_a_resumed_run_chooses_nothing_again(tmp_path, capsys):
    options = {"data": load(offers(5)), "out": tmp_path, "progress": False, "eval_every": 400}
    options["config"] = SMALL | {"weight_decay": 0.25}
    first = jaxrl.train(bandit, steps=400, **options)
    assert "the least loss of 2 tried" in capsys.readouterr().err
    second = jaxrl.train(bandit, steps=800, **options)
    assert "tried" not in capsys.readouterr().err
    assert first.config == second.config
    assert first.config.weight_decay == 0.25


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [logged_dqn, bandit])
def test_learners_keep_to_the_logged_action_where_no_other_had_a_chance(algorithm):
    rng = np.random.default_rng(0)
    vip = rng.random(2000) < 0.08
    calls = vip | (rng.random(2000) < 0.5)
    table = pd.DataFrame({"vip": vip, "action": np.where(calls, "call", "mail")})
    table = table.assign(propensity=np.where(vip, 1, 0.5), reward=np.where(calls, 10, 14))

    def decided(table, **settings):
        settings |= {"conservatism": 0} if algorithm is logged_dqn else {}
        policy = train(algorithm, load(table), **settings).policy()
        return jaxrl.predict(policy, pd.DataFrame({"vip": [True, False]})).action.tolist()

    assert decided(table) == ["call", "mail"]
    assert decided(table, supported_only=False) == ["mail", "mail"]
    # Logs that explore in a tenth of the rows, drawn at random, support every action everywhere.
    explores = np.arange(2000) % 10 == 0
    action = np.where(explores, rng.choice(["call", "mail"], 2000), "call")
    bucket = table.assign(action=action, propensity=np.where(explores, 0.5, 1))
    assert decided(bucket.assign(reward=np.where(action == "call", 10, 14)))[1] == "mail"


def test_predict_follows_the_frame_and_agrees_with_the_actor(tmp_path):
    run, policy = offers_run(), offers_run().policy()
    frame = offers(0, 40)[["city", "reward", "Age"]].set_axis([f"c{39 - i}" for i in range(40)])
    found, act = jaxrl.predict(policy, frame), jaxrl.Actor(policy)
    seen = [policy.spec.observation.encode(x) for x in frame[["Age", "city"]].to_dict("records")]
    assert found.index.equals(frame.index)
    assert found.action.tolist() == [policy.spec.action.names[act(x)] for x in seen]
    assert set(found.action) == {"call", "mail"}
    values = bandit.q_values(member(run.state, 0), np.array(seen))
    np.testing.assert_allclose(found[["value_call", "value_mail"]], values, rtol=1e-5)
    np.testing.assert_allclose(found.value, values.max(axis=1), rtol=1e-5)
    assert (found.probability_call == (found.action == "call")).all()

    frame.rename_axis("id").to_csv(tmp_path / "rows.csv", sep=";", decimal=",")
    from_file = jaxrl.predict(policy, tmp_path / "rows.csv", keep=["id"]).set_index("id")
    pd.testing.assert_frame_equal(from_file, found.rename_axis("id"))


def test_predict_draws_with_the_propensities_that_it_gives():
    frame = pd.DataFrame({"age": np.full(4000, 70), "city": "Oslo"})
    found = jaxrl.predict(offers_run().policy(temperature=5), frame)
    chance = found.probability_call[0]
    assert 0.6 < chance < 0.9
    assert np.mean(found.action == "call") == pytest.approx(chance, abs=0.03)
    expected = np.where(found.action == "call", chance, 1 - chance)
    np.testing.assert_allclose(found.propensity, expected, rtol=1e-5)


def test_predict_keeps_to_the_possible_actions():
    frame = pd.DataFrame({"age": 70, "city": "Oslo", "allowed": ["mail", "mail|call"]})
    predict = functools.partial(jaxrl.predict, columns={"possible_actions": "allowed"})
    found = predict(offers_run().policy(), frame)
    assert found.action.tolist() == ["mail", "call"]
    assert found.value_call.isna().tolist() == [True, False]
    best = predict(offers_run().policy(), frame, top=2)
    assert best[["top_1", "top_2"]].fillna("").to_numpy().tolist() == [
        ["mail", ""],
        ["call", "mail"],
    ]
    with pytest.raises(ValueError, match="allowed is blank at row 1, which allows none"):
        predict(offers_run().policy(), frame.assign(allowed=["mail", None]))


def test_predict_tells_of_what_the_policy_cannot_read():
    policy = offers_run().policy()
    with pytest.raises(ValueError, match="it lacks the features city"):
        jaxrl.predict(policy, pd.DataFrame({"age": [30]}))
    with pytest.raises(ValueError, match="age is 'old' at row 1"):
        jaxrl.predict(policy, pd.DataFrame({"age": ["30", "old"], "city": "Oslo"}))
    with pytest.warns(DataWarning, match="city has labels that the policy never saw, Paris"):
        jaxrl.predict(policy, pd.DataFrame({"age": [30], "city": "Paris"}))
    with pytest.raises(ValueError, match=r"never saw any of the labels of city.*blank"):
        jaxrl.predict(policy, pd.DataFrame({"age": [30, 40], "city": "OSL"}))
    assert len(jaxrl.predict(policy, pd.DataFrame({"age": [30, 40], "city": None}))) == 2
    masked = load(offers(5, 40).assign(possible_actions=lambda x: x.action))
    other = dqn.policy(dqn.init(jax.random.key(0), masked.spec, TINY))
    with pytest.raises(ValueError, match="needs each row's possible_actions"):
        jaxrl.predict(other, offers(5, 3))
    assert "value_call" in jaxrl.predict(other, offers(5, 3), columns={"possible_actions": None})


def sizes(rng, count):
    return rng.uniform(-2, 2, count).round(3)


def onnx_outputs(policy, path, given, **options):
    runtime = pytest.importorskip("onnxruntime")
    jaxrl.export(policy, path / "policy.onnx", **options)
    session = runtime.InferenceSession(path / "policy.onnx")
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, given), strict=True))


@pytest.mark.slow
@pytest.mark.tiers(ci=1)
@pytest.mark.parametrize("algorithm", [logged_dqn, bandit])
def test_an_item_that_was_never_logged_is_scored_by_its_features(algorithm, tmp_path):
    rng = np.random.default_rng(0)
    items = pd.DataFrame({"item": [f"i{i}" for i in range(20)], "size": np.linspace(-2, 2, 20)})
    index, taste = rng.integers(20, size=3000), rng.choice([-1.0, 1.0], 3000)
    log = pd.DataFrame(
        {"taste": taste, "item": items["item"].to_numpy()[index], "propensity": 0.05}
    )
    log["reward"] = taste * items["size"].to_numpy()[index] + rng.normal(0, 0.5, 3000)
    read = functools.partial(load, columns={"action": "item"})
    settings = {"conservatism": 0} if algorithm is logged_dqn else {}
    policy = train(algorithm, read(log[:2000], action_features=items), **settings).policy()

    new = pd.concat([pd.DataFrame({"item": ["huge"], "size": [3.0]}), items[1:15]])
    rows = pd.DataFrame({"taste": [1.0, -1.0]})
    assert jaxrl.predict(policy, rows).action.tolist() == ["i19", "i0"]
    assert jaxrl.predict(policy, rows, action_features=new).action.tolist() == ["huge", "i1"]
    given = {"taste": np.float32(rows.taste)}
    found = onnx_outputs(policy, tmp_path, given, action_features=new)
    assert found["action_label"].tolist() == ["huge", "i1"]

    report = ope.evaluate(policy, read(log[2000:], action_features=items[::-1]), refits=0)
    matches = log["item"] == np.where(taste > 0, "i19", "i0")
    assert report["ips"].value == pytest.approx(np.mean((20 * matches * log.reward)[2000:]), 1e-5)
    for name in ("direct_method", "doubly_robust"):
        assert report[name].value == pytest.approx(2, abs=0.25)
    with pytest.raises(ValueError, match="the policy learned from these rows"):
        ope.evaluate(policy, read(log[:2000], action_features=items[::-1]))
    wider = read(log[2000:], action_features=pd.concat([items, new[:1]]))
    assert "actions that the logs never take" in ope.evaluate(policy, wider, refits=0).warnings[0]


@pytest.mark.slow
def test_q_learning_takes_the_best_of_the_next_rows_candidates(tmp_path):
    """A candidate earns its size. The first step has only one, and the second has two or three."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(1200):
        for step, count in enumerate([1, rng.integers(2, 4)]):
            listed = [{"id": f"c{i}", "size": x} for i, x in enumerate(sizes(rng, count))]
            taken = listed[rng.integers(count)]
            row = {"episode": episode, "late": step, "action": taken["id"], "reward": taken["size"]}
            rows.append(row | {"possible_actions": listed, "propensity": 1 / count})
    table = pd.DataFrame(rows)
    data = load(table, columns={"features": "late"}, endings="terminated")
    policy = train(logged_dqn, data[:800], conservatism=0, discount=1, target_rate=0.1).policy()
    best = table.possible_actions[1::2].map(lambda x: max(own["size"] for own in x)).mean()

    longer = [
        {"id": name, "size": x} for name, x in zip("abcde", [0, 1, -1, 1.9, 0.5], strict=True)
    ]
    frame = pd.DataFrame({"late": [0, 1], "possible_actions": [longer[:1], longer]})
    found = jaxrl.predict(policy, frame)
    assert found.action.tolist() == ["a", "d"]
    np.testing.assert_allclose(found.value, [best, 1.9], atol=0.15)
    given = {"late": np.float32([1]), "candidates/size": np.float32([[0, 1, 2]])}
    assert onnx_outputs(policy, tmp_path, given | {"mask": [[True, True, False]]})["action"] == 1
    report = ope.evaluate(policy, data[800:], refits=0, segment="late")
    for name in ("fitted_q_evaluation", "weighted_doubly_robust"):
        assert report[name].value == pytest.approx(best, abs=0.2)
    assert report.action_mix().policy.iloc[-1] == pytest.approx(best, abs=0.1)
    assert next(iter(report.importance)) == "a candidate's size"
    decided = ope.evaluate(jaxrl.predict(policy, table, top=1), data[800:], estimators=["ips"])
    assert decided["ips"].value == pytest.approx(report["ips"].value)
    table.at[0, "possible_actions"] = table.possible_actions[0] + longer
    with pytest.raises(ValueError, match="the policy learned from"):
        ope.evaluate(policy, load(table[:1600], columns={"features": "late"}, endings="terminated"))


def test_other_items_are_told_of_exported_and_never_written_over(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    items = pd.DataFrame({"action": ["call", "mail"], "by": ["phone", "post"]})
    log = offers(0).drop(columns="city").assign(reward=lambda x: 1.0 * (x.action == "call"))
    data = load(log[:1000], action_features=items)
    jaxrl.train(bandit, data=data, config=SMALL, steps=100, adapt=False, out="run")
    policy, renamed = jaxrl.load("run").policy(), items.assign(by=["phone", "letter"])
    with pytest.warns(DataWarning, match="action_features: by has labels .* never saw, letter"):
        jaxrl.predict(policy, log[:1], action_features=renamed)
    report = ope.evaluate(policy, load(log[1000:], action_features=renamed), estimators=["ips"])
    assert "by has a label that the policy never saw in 50% of the items" in report.warnings
    recoded, lost = items.assign(by=["a1", "b2"]), "never saw any of the labels of by"
    with pytest.raises(ValueError, match=lost):
        jaxrl.predict(policy, log[:1], action_features=recoded)
    with pytest.raises(ValueError, match=lost):
        jaxrl.export(policy, "recoded.jax", action_features=recoded)
    with pytest.raises(ValueError, match=lost):
        ope.evaluate(policy, load(log[1000:], action_features=recoded))

    load(log[1000:], action_features=items.assign(by=["post", "phone"])).save("swapped.npz")
    main(["ope", "run", "--data", "swapped.npz", "--estimators", "ips", "--export", "p.jax"])
    exported = jax.export.deserialize(bytearray((tmp_path / "p.jax").read_bytes()))
    assert exported.call(np.float32([[40]]), 0)[0] == 1

    log.to_csv("log.csv", index=False)
    items.to_csv("items.csv", index=False)
    for command in (
        "ope run --data log.csv --report log.csv",
        "predict run --data log.csv --out log.csv",
        "predict run --data log.csv --action-features items.csv --out items.csv",
        "export run --action-features items.csv --out items.csv",
    ):
        with pytest.raises(SystemExit):
            main(command.split())
        assert "would replace" in capsys.readouterr().err


def test_estimates_on_items_are_those_on_plain_actions():
    shop = Shop(5)
    log = shop.logs(0, 400).assign(reward=np.arange(400) % 7)
    log["propensity"] = np.where(log.x0 > 1, 1, 0.2)
    chances = pd.DataFrame(np.random.default_rng(0).dirichlet(np.ones(5), 400))
    plain, described = (
        ope.evaluate(chances, load(log, columns={"action": "item"}, **how), estimators=["ips"])[
            "ips"
        ]
        for how in ({}, {"action_features": shop.items})
    )
    assert described.warnings == plain.warnings != ()
    np.testing.assert_allclose(*([x.value, x.low, x.high] for x in (described, plain)), rtol=1e-6)


def test_the_bandit_refuses_episodes():
    data = load(offers(5, 4).assign(episode=[0, 0, 1, 1]), endings="terminated")
    with pytest.raises(ValueError, match="bandit is for one-step logs"):
        jaxrl.train(bandit, data=data)


@pytest.mark.slow
def test_a_budget_is_met_by_the_true_cost():
    campaign = Campaign()
    data = load(campaign.logs(0), columns=campaign.columns)
    policy = train(bandit, data, metrics=("cost",)).policy()

    def true(policy, outcome):
        return campaign.value(lambda x: jaxrl.predict(policy, x).action, 20_000, outcome)

    assert true(policy, "cost") > 20
    assert true(ope.within_budget(policy, data, {"cost": 12}), "cost") == pytest.approx(12, 0.05)
    assert ope.within_budget(policy, data, {"cost": 50}).prices == {}
    with pytest.raises(ValueError, match="the cheapest actions that the policy may take"):
        ope.within_budget(policy, data, {"cost": -5})
    with pytest.raises(ValueError, match=r'train it with config=\{"metrics": \["cost"\]\}'):
        ope.within_budget(offers_run().policy(), data, {"cost": 12})


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_split_keeps_each_episode_and_every_column_whole(suffix, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = offers(5, 60).assign(Customer=[f"00{i % 20}" for i in range(60)], note="a, b")
    table.to_csv("log.csv", index=False)
    command = f"split log.csv --columns episode=customer --out a.{suffix} b.{suffix} --json"
    main(command.split())
    assert json.loads(capsys.readouterr().out)[f"b.{suffix}"] == {"episodes": 4, "rows": 12}
    read = functools.partial(pd.read_csv, dtype=str)
    a, b = ((read if suffix == "csv" else pd.read_parquet)(f"{x}.{suffix}") for x in "ab")
    assert not set(a.Customer) & set(b.Customer)
    whole = read("log.csv")
    expected = whole[whole.Customer.isin(b.Customer)].reset_index(drop=True)
    pd.testing.assert_frame_equal(b, expected)
    with pytest.raises(SystemExit):
        main(command.split())
    assert "exists; choose another name" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"user": np.arange(60) // 3, "t": np.arange(60) % 3}, "t counts steps for each user"),
        ({"city": "=1+1"}, "a spreadsheet would run as a formula"),
    ],
    ids=["hidden episodes", "a formula"],
)
def test_split_refuses_what_would_leak_or_run(changes, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    offers(5, 60).assign(**changes).to_csv("log.csv", index=False)
    with pytest.raises(SystemExit):
        main(["split", "log.csv", "--out", "a.csv", "b.csv"])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("[ab].csv"))


@pytest.mark.slow
def test_the_shell_remembers_the_columns_and_hands_on_what_ope_chose(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = offers(5).rename(columns={"action": "offer", "reward": "margin"})
    table = table.assign(offer=table.offer.replace("call", "=call"), who=np.arange(len(table)))
    table[:1000].to_csv("a.csv", index=False)
    table[1000:].to_csv("b.csv", index=False)
    table[["who", "Age", "city"]].to_csv("new.csv", index=False)
    for command in (
        "train bandit --data a.csv --columns action=offer reward=margin episode=who --no-adapt "
        "--steps 200 --keep-at 100 200 --eval-every 100 --sweep learning_rate=0,0.01 --out run",
        "ope run --data b.csv --compare members checkpoints mail --estimators ips --export p.jax",
    ):
        main(command.split())
    words = shlex.split(capsys.readouterr().out.partition("it is: ")[2].splitlines()[0])
    assert words[-3:] == ["--select", "learning_rate=0.01", "seed=0"]
    main(["predict", *words, "--data", "new.csv"])
    decisions = pd.read_csv("decisions.csv")
    assert decisions.who.equals(table.who)
    assert np.mean((decisions.action == "'=call") == (table.Age > 50)) > 0.9
    exported = jax.export.deserialize(bytearray((tmp_path / "p.jax").read_bytes()))
    seen = np.float32(np.column_stack([table.Age, table.city == "Rome"]))
    np.testing.assert_array_equal(exported.call(seen, 0)[0], decisions.action == "mail")
    with pytest.raises(SystemExit):
        main(["export", "run", "--checkpoint", "150"])
    assert "run has 100, 200" in capsys.readouterr().err
