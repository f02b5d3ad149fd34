"""Learning from tables: the batches, the values that they lead to, and `train` by epochs."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl import ope
from jaxrl.algorithms import dqn, logged_dqn, sac
from jaxrl.cli import main
from jaxrl.data import DecisionSampler
from jaxrl.data.sampling import decisions
from tests import tabular
from tests.datasets import counter
from tests.helpers import TINY, TINY_LOGGED, TINY_SAC, assert_identical, member, timeless

pytestmark = pytest.mark.filterwarnings("ignore::jaxrl.ope.SupportWarning")

QUICK = {"learning_rate": 0.01, "decay_updates": 600, "hidden": (32,), "batch_size": 32}


def two_steps(episodes=40, **columns):
    """At the door any action earns 1. Three ticks later, in the room, "take" earns 4."""
    second = np.where(np.arange(episodes) % 4, "wait", "take")
    action = np.stack([np.resize(["take", "wait", "wait"], episodes), second], axis=1).ravel()
    table = {
        "episode": np.arange(2 * episodes) // 2,
        "step": [0, 3] * episodes,
        "place": ["door", "room"] * episodes,
        "action": action,
        "reward": np.where(np.arange(2 * episodes) % 2, 4.0 * (action == "take"), 1),
        "terminated": [False, True] * episodes,
    }
    return jaxrl.data.load(pd.DataFrame(table | columns))


def train(algorithm=logged_dqn, **options):
    defaults = {"data": two_steps(), "config": TINY_LOGGED, "progress": False}
    return jaxrl.train(algorithm, **defaults | options)


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("next_actions", [False, True])
@pytest.mark.parametrize("on_device", [False, True])
def test_spans_against_a_plain_loop(next_actions, on_device):
    gaps = np.arange(10, dtype=np.float32) % 3 + 1
    data = counter(extras={"time_diff": gaps})
    sampler = DecisionSampler(data, 2, n_step=3, next_actions=next_actions)
    sampler = jax.device_put(sampler) if on_device else sampler
    batch = decisions.n_step_transition(
        sampler.gather(np.arange(sampler.size)), 0.5, time_gaps=True
    )

    rows, expected = data.transitions, []
    usable = [i for i in range(10) if not (next_actions and rows.truncated[i])]
    for first in usable:
        reward, discount, last = rows.reward[first], 0.5 ** gaps[first], first
        while last < first + 2 and last + 1 in usable and last + 1 not in data.starts:
            last += 1
            reward, discount = reward + discount * rows.reward[last], discount * 0.5 ** gaps[last]
        expected.append((reward, discount, last))
    reward, discount, last = map(np.array, zip(*expected, strict=True))
    np.testing.assert_allclose([batch.reward, batch.discount], [reward, discount], rtol=1e-6)
    np.testing.assert_array_equal(batch.observation, rows.observation[usable])
    np.testing.assert_array_equal(batch.next_observation, rows.next_observation[last])
    np.testing.assert_array_equal(batch.terminated, rows.terminated[last])
    if next_actions:
        goes_on = ~rows.terminated[last]
        np.testing.assert_array_equal(batch.next_action[goes_on], rows.action[last[goes_on] + 1])


@pytest.mark.tiers(quick=0, ci=1)
@pytest.mark.parametrize(
    ("settings", "q", "served", "choice"),
    [
        ({}, 1 + 4 / 2, 1 + 4 / 2, "take"),
        ({"sarsa": True, "time_gaps": True}, 1 + 1 / 8, 1 + 4 / 8, "take"),
        ({"n_step": 2, "reward_boost": {"wait": 8}}, 9 + 7 / 2, 9 + 8 / 2, "wait"),
        ({"bcq_threshold": 0.6, "imitator_learning_rate": 0.01}, 1, 1, "wait"),
    ],
    ids=str,
)
def test_it_learns_the_known_values(settings, q, served, choice):
    config = logged_dqn.Config(discount=0.5, conservatism=0, **QUICK, **settings)
    data = two_steps(120)
    run = train(data=data, config=config, steps=600, eval_every=600)
    state, policy = member(run.state, 0), run.policy()
    door, room = (policy.spec.observation.encode({"place": place}) for place in ("door", "room"))
    assert logged_dqn.q_values(state, door)[1] == pytest.approx(q, abs=0.1)
    found = logged_dqn.forecast(state, data.transitions)["reward"]
    assert found["model_value"][0, 1] == pytest.approx(served, abs=0.1)
    assert policy.spec.action.names[jaxrl.Actor(policy)(room)] == choice


@pytest.mark.slow
def test_the_unit_of_the_rewards_changes_nothing_else():
    reward, found = two_steps().reward, []
    for unit in (1, 1024, 1 / 1024):
        data = two_steps(reward=unit * reward)
        state = member(train(data=data, epochs=2).state, 0)
        models = logged_dqn.forecast(state, data.transitions)["reward"]
        values = logged_dqn.q_values(state, data.observation)
        found.append(np.array([values, models["model_reward"], models["model_value"]]) / unit)
    np.testing.assert_allclose(found[1:], [found[0]] * 2, rtol=1e-5)


@pytest.mark.slow
def test_estimates_tell_when_the_policy_is_not_shown_what_it_learned_from():
    policy = train(data=two_steps(size=np.arange(80.0)), epochs=1).policy()
    other = two_steps(place=["DOOR", "room"] * 40, propensity=0.5)
    warnings = " ".join(ope.evaluate(policy, other, estimators=["ips"]).warnings)
    assert "the policy reads size, of which the data has no known value" in warnings
    assert "place has a label that the policy never saw in 50% of the rows" in warnings
    with pytest.warns(ope.SupportWarning, match="held_out, the policy reads size"):
        train(data=two_steps(size=np.arange(80.0)), epochs=1, held_out=other)

    backwards = two_steps(episode=np.arange(80)[::-1] // 2, propensity=0.5)
    assert ope.evaluate(np.full((80, 2), 0.5), other, estimators=["ips"])["ips"].value > 0
    with pytest.raises(ValueError, match="may follow the table or data"):
        ope.evaluate(np.full((80, 2), 0.5), backwards, estimators=["ips"])


@pytest.mark.slow
def test_plain_dqn_learns_from_a_table_too():
    config = dqn.Config(discount=0.5, target_period=10, **QUICK)
    run = train(dqn, config=config, steps=600, eval_every=600)
    values = dqn.q_values(member(run.state, 0), two_steps().observation[:2])
    np.testing.assert_allclose(values, [[3, 3], [4, 0]], atol=0.1)


@pytest.mark.thorough
def test_sac_learns_from_raw_features_and_discounts_by_time():
    rng = np.random.default_rng(0)
    price, action = rng.normal(5e6, 1e5, 400), rng.uniform(-1, 1, 400)
    price[::7] = np.nan
    table = {"episode": np.arange(400) // 2, "step": [0, 3] * 200, "late": [0, 1] * 200}
    table |= {"price": price, "action": action, "reward": [0, 8] * 200}
    data = jaxrl.data.load(pd.DataFrame(table), endings="terminated")
    config = TINY_SAC.replace(
        discount=0.5, time_gaps=True, temperature=0, learn_temperature=False, target_rate=0.1
    ).replace(learning_rate=0.01, batch_size=32, hidden=(32,))
    run = train(sac, data=data, config=config, epochs=60, eval_every=60)
    values = sac.q_values(member(run.state, 0), data.observation, data.action)
    np.testing.assert_allclose(values.reshape(-1, 2).mean(axis=0), [1, 8], atol=0.2)


@pytest.mark.slow
def test_epochs_count_passes_and_resume_exactly(tmp_path, capsys):
    options = {"held_out": 0.25, "adapt": False}  # A chosen schedule would follow the first budget.
    whole = train(epochs=3, progress=True, **options)
    assert [(row["epoch"], row["step"]) for row in whole.history] == [(1, 15), (2, 30), (3, 45)]
    row = whole.latest[0]
    assert row["time/examples_per_second"] == 4 * row["time/steps_per_second"]
    assert "180/180" in (bar := capsys.readouterr().err)
    assert "examples/s" in bar

    train(epochs=1, out=tmp_path, **options)
    resumed = train(epochs=3, out=tmp_path, **options)
    np.testing.assert_equal(timeless(resumed.history), timeless(whole.history))
    assert_identical(jaxrl.load(tmp_path).state, whole.state)


@pytest.mark.slow
def test_held_out_episodes_are_scored_and_never_learned_from():
    size = np.random.default_rng(0).normal(50, 9, 80)
    data = two_steps(size=size, propensity=0.5, metrics=[{"cost": x} for x in size])
    config = TINY_LOGGED.replace(metrics=["cost"], policy_temperature=1.0)
    with pytest.warns(ope.SupportWarning, match="held_out, there are only 10 episodes"):
        run = train(data=data, config=config, epochs=1, held_out=0.25)
    scored, learned = data.split(0.25)
    assert_identical(run.state, train(data=learned, config=config, epochs=1).state)

    row, state = run.latest[0], member(run.state, 0)
    assert state.preprocessor.normalizer.types.mean[1] == pytest.approx(
        learned.observation[:, 1].mean()
    )
    assert state.default_conservatism == pytest.approx((learned.reward > 0).mean() / 2)
    for metric, prefix in [(None, "evaluation"), ("cost", "evaluation/cost")]:
        options = {"metric": metric, "discount": 0.99, "estimators": ["per_decision_is"]}
        (found,) = ope.evaluate(run.policy(), scored, **options).values()
        logged = [row[f"{prefix}/per_decision_is{end}"] for end in ("", "_low", "_ratio")]
        assert logged == pytest.approx([found.value, found.low, found.ratio], rel=1e-5)
    assert np.isfinite([row["evaluation/doubly_robust"], row["evaluation/held_out_td_loss"]]).all()
    assert np.isnan([row["evaluation/magic"], row["evaluation/direct_method_low"]]).all()


@pytest.mark.slow
def test_the_command_trains_by_epochs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    two_steps().save("data.npz")
    flags = "--data data.npz --epochs 2 --held-out 0.25 --out run --config.reward-boost wait 2"
    main(["train", "logged_dqn", *flags.split(), "--config.hidden", "8", "--config.batch-size=4"])
    expected = train(config=TINY_LOGGED.replace(reward_boost={"wait": 2}), epochs=2, held_out=0.25)
    assert_identical(jaxrl.load("run").state, expected.state)
    assert "held out: direct_method" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 5}, "give steps or epochs, not both"),
        ({"data": None, "env": "CartPole-v1", "algorithm": dqn}, "epochs needs data"),
        ({"held_out": 1.0}, "leaves none"),
        ({"held_out": "a.csv"}, "held_out, unless it is a share"),
        ({"held_out": counter()}, "held_out does not fit data"),
        ({"data": counter()}, "logged_dqn and bandit need one agent with Discrete actions"),
        ({"algorithm": dqn, "config": TINY.replace(replay="prioritized")}, "must be 'uniform'"),
        ({"algorithm": dqn, "config": TINY.replace(target_unit="steps")}, "must be 'updates'"),
        ({"metrics": ["cost"]}, "there is no metric 'cost'"),
        ({"reward_boost": {"go": 1}}, "reward_boost has 'go', but the actions are take, wait"),
        ({"reward_boost": [1, 2]}, "reward_boost must map"),
        ({"sarsa": True, "bcq_threshold": 0.1}, "sarsa seeks none"),
        ({"time_gaps": True, "data": two_steps(step=[0, 86400] * 40)}, "in a larger unit"),
        ({"time_gaps": True, "data": tabular.logs(tabular.leaning(0), 3, 0)}, "time_gaps needs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_settings_are_refused(options, message):
    fields = {field.name for field in dataclasses.fields(TINY_LOGGED)} & options.keys()
    others = {name: options[name] for name in options.keys() - fields}
    with pytest.raises((TypeError, ValueError), match=message):
        train(
            **{"config": TINY_LOGGED.replace(**{n: options[n] for n in fields})} | others, epochs=1
        )
