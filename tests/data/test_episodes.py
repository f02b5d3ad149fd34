import numpy as np
import pytest

import jaxrl
from jaxrl import Box, Discrete, Spec
from jaxrl.data import Episodes
from tests import gym_probes
from tests.datasets import LENGTHS, assert_same, counter, counter_arrays, random_episodes
from tests.helpers import assert_identical, vector_spec

ANY_PAIR = Box(-np.inf, np.inf, (2,))


def test_boundaries_hold_and_an_unfinished_tail_is_kept():
    data, given = counter(), counter_arrays()
    assert (len(data), data.steps) == (4, 10)
    assert data.lengths.tolist() == LENGTHS
    assert data.starts.tolist() == [0, 3, 4, 6]
    assert data.returns.tolist() == [6, 4, 11, 34]
    given["truncated"][-1] = True
    assert_identical(data.transitions, jaxrl.Transition(**given))


def test_the_arrays_are_copied_and_cannot_be_changed():
    given = counter_arrays()
    data = Episodes.from_arrays(**given)
    for array in given.values():
        array[:] = 0
    assert_same(data, counter())
    with pytest.raises(ValueError, match="read-only"):
        data.reward[0] = 1


def test_a_next_observation_that_is_not_the_following_row_is_kept():
    following = counter_arrays()["next_observation"]
    following[7] = 99
    data = counter(next_observation=following)
    assert_identical(data[[3, 0]].transitions.next_observation, following[[6, 7, 8, 9, 0, 1, 2]])
    assert "first at row 7" in str(data)


@pytest.mark.parametrize("discount", [1.0, 0.9, 0.0])
def test_returns_to_go_match_a_plain_loop(discount):
    data, expected = random_episodes(vector_spec(2, 3), [1, 70, 2, 33, 64]), []
    for episode in data:
        rewards = episode.reward.astype(float)
        expected += [
            rewards[t:] @ discount ** np.arange(episode.steps - t) for t in range(episode.steps)
        ]
    np.testing.assert_allclose(data.returns_to_go(discount), expected, atol=1e-12)


def test_selecting_and_concatenating():
    data = counter()
    assert data[[3, 0, 3]].returns.tolist() == [34, 6, 34]
    assert data[-1].lengths.tolist() == [4]
    assert data[data.lengths > 2].lengths.tolist() == [3, 4]
    assert_same(Episodes.concatenate([data[:1], data[1:]]), data)
    rows = data[::-1].transitions
    assert_identical(rows.next_observation, rows.observation + np.float32([0, 1]))


def test_a_split_has_each_episode_once_and_follows_its_seed():
    data = random_episodes(vector_spec(2, 3), list(range(1, 21)))
    first, second = data.split(0.25, seed=1)
    assert len(first) == 5
    assert sorted([*first.lengths, *second.lengths]) == data.lengths.tolist()
    assert_same(data.split(0.25, seed=1)[0], first)
    assert data.split(0.25, seed=2)[0].lengths.tolist() != first.lengths.tolist()


@pytest.mark.parametrize(
    ("fraction", "returns"),
    [(0.01, [34]), (0.59, [34]), (0.6, [11, 34]), (0.89, [11, 34]), (0.9, [6, 11, 34])],
)
def test_the_top_fraction_stops_at_the_first_episode_that_does_not_fit(fraction, returns):
    assert counter().top(fraction).returns.tolist() == returns


def test_delayed_rewards_fall_on_the_last_step():
    assert counter().delayed().reward.tolist() == [0, 0, 6, 4, 0, 11, 0, 0, 0, 34]


def test_a_small_spread_does_not_cancel():
    rng = np.random.default_rng(0)
    seen = np.float32([1 + 1e-4 * rng.choice([-1, 1], 700_000), np.full(700_000, 0.1)]).T
    found = Episodes.from_arrays(observation=seen, lengths=[700_000]).statistics()
    np.testing.assert_allclose(found["observation_mean"], seen.mean(0, np.float64), rtol=1e-9)
    np.testing.assert_allclose(
        found["observation_std"], [seen[:, 0].std(dtype=float), 0], 1e-7, 1e-10
    )


@pytest.mark.parametrize("start", [-1, 5])
def test_a_discrete_space_keeps_its_start(start):
    action = start + np.arange(10) % 3
    assert counter(action=action).spec.action == Discrete(3, start)
    assert_identical(
        counter(action=action, env=Spec(ANY_PAIR, Discrete(4, start))).action, np.int32(action)
    )
    with pytest.raises(ValueError, match=r"action is -?\d at row \d, which is outside Discrete"):
        counter(action=action, env=Spec(ANY_PAIR, Discrete(3)))


def test_actions_beyond_an_envs_bounds_are_for_the_user_to_decide():
    data, spec = counter(), Spec(ANY_PAIR, Box(0, 25, (1,)))
    assert data.spec.action == Box(0, 33, (1,))
    with pytest.raises(ValueError, match=r"40% of the action .* row 6 .*furthest is 33.*'clip'"):
        data.with_spec(spec)
    assert data.with_spec(spec, out_of_bounds="clip").action.max() == 25
    kept = data.with_spec(spec, out_of_bounds="keep").with_spec(spec)
    assert (kept.action.max(), kept.spec) == (33, spec)
    assert "40% of the action" in str(kept)


def test_collected_actions_beyond_the_bounds_are_not_kept_unasked(tmp_path):
    data = jaxrl.collect("Pendulum-v1", lambda seen: 3 + 0 * seen[:1], episodes=1, max_steps=2)
    with pytest.raises(ValueError, match="100% of the action"):
        data.with_spec("Pendulum-v1")
    data.save(tmp_path / "open")
    with pytest.warns(jaxrl.data.DataWarning, match="100% of the action"):
        jaxrl.data.load(tmp_path / "open")
    data.with_spec(data.spec, out_of_bounds="keep").save(tmp_path / "kept")
    assert jaxrl.data.load(tmp_path / "kept", env="Pendulum-v1").action.max() == 3


def test_actions_against_their_mask_are_kept_and_counted():
    data = counter(action=np.arange(10) // 8, mask=[[True, False]] * 10)
    assert "the mask forbids 2 actions, first at row 8" in str(data)


def test_data_without_log_probabilities_joins_data_with_them():
    joined = Episodes.concatenate([counter()[1], counter(log_prob=np.full(10, -1))[2]])
    np.testing.assert_equal(joined.transitions.log_prob, [np.nan, -1, -1])


def test_endings_are_undecided_without_flags():
    data = counter(terminated=None, truncated=None, lengths=LENGTHS)
    assert data.undecided.all()
    assert "cannot tell a time limit" in str(data)
    assert np.flatnonzero(data.with_endings(4).terminated).tolist() == [2, 3, 5]
    assert np.flatnonzero(data.with_endings(4).truncated).tolist() == [9]
    assert data.with_endings("terminated").terminated.sum() == 4
    assert_same(counter().with_endings("terminated"), counter())
    with pytest.raises(ValueError, match="time limit of 3, but episode 3 has 4 steps"):
        data.with_endings(3)


def test_trajectories_keep_every_field():
    runs = [
        jaxrl.run_episode(
            gym_probes.Nested(length, terminates=length == 2, masked=True),
            lambda o: o["pair"][0] % 3,
        )
        for length in (3, 2)
    ]
    data = Episodes.from_trajectories(runs)
    assert data.lengths.tolist() == [3, 2]
    assert data.observation["image"].dtype == np.uint8
    for episode, run in zip(data, runs, strict=True):
        np.testing.assert_equal(vars(episode.transitions), vars(run.transitions))


def test_the_summary():
    assert repr(counter()).splitlines() == [
        "4 episodes, 10 steps, 252 bytes",
        f"  observation  {ANY_PAIR}",
        f"  action       {Box(0, 33, (1,))}, the range in the data",
        "  length       mean 2.5, std 1.12, from 1 to 4",
        "  return       mean 13.75, std 11.97, from 4 to 34",
        "  endings      2 terminated, 2 truncated",
    ]


def with_value(name, row, value):
    array = counter_arrays()[name].astype(float)
    array[row] = value
    return {name: array}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_value("observation", 7, np.nan), "observation is nan at row 7"),
        (with_value("reward", 2, 1e300), "reward is 1e.300 at row 2, which float32 cannot hold"),
        (with_value("terminated", 4, 0.5), "terminated must be true or false, but is 0.5 at row 4"),
        ({"action": np.zeros((9, 1))}, "action has 9 rows, but there are 10 steps"),
        ({"action": [[0.0]] * 4 + [[0.0, 1.0]] * 6}, "action is ragged.* row 4"),
        ({"reward": np.zeros((10, 2))}, "reward must have one number in each row"),
        ({"reward": ["a"] * 10}, "reward must hold numbers"),
        ({"lengths": [3, 1, 2, 3]}, "lengths add up to 9"),
        ({"lengths": [4, 2, 4]}, "row 2 is flagged as an ending, but its episode, 0"),
        ({"lengths": [3, 0, 7]}, "lengths must be positive"),
        ({"terminated": None, "truncated": None}, "lengths is needed"),
        ({"next_observation": np.zeros((10, 3))}, "next_observation has rows of float32.3."),
        ({"final_observation": np.zeros((4, 2))}, "not both"),
        ({"rewards": np.zeros(10)}, "rewards is not a field"),
        ({"env": vector_spec(3, 40)}, r"observation has rows of shape \(2,\)"),
    ],
)
def test_bad_arrays_are_refused_by_name(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        counter(**changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d[4], "among 4 episodes"),
        (lambda d: d[d.lengths > 9], "selects no episode"),
        (lambda d: d[0].split(0.5), "leaves one side empty"),
        (lambda d: d.top(0), "fraction must be above 0"),
        (lambda d: counter(reward=None).returns, "no rewards"),
        (lambda d: Episodes.concatenate([]), "parts is empty"),
        (
            lambda d: Episodes.concatenate([d, counter(reward=None)]),
            r"parts\[1\] has None for its reward",
        ),
        (lambda d: Episodes.from_trajectories([d]), r"trajectories\[0\]"),
        (lambda d: d.with_endings("timeout"), "endings"),
    ],
)
def test_bad_calls_are_refused_by_name(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call(counter())
