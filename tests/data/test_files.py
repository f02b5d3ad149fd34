"""Reading and writing every layout."""

import contextlib
import pathlib
import pickle
import warnings

import gymnasium
import jax
import minari
import numpy as np
import pytest

import jaxrl
from jaxrl import Box, Discrete, Spec
from jaxrl.data import DataWarning, Episodes, load
from tests import gym_probes, probes
from tests.data import layouts
from tests.datasets import LENGTHS, assert_same, counter, counter_arrays, random_episodes
from tests.helpers import assert_identical

SAMPLES = pathlib.Path(__file__).parents[1] / "samples"
LIMIT = 6
# Each writer, and whether its layout keeps an episode's last observation.
WRITERS = {
    layouts.d4rl: True,
    layouts.d4rl_without_next: False,
    layouts.decision_transformer: True,
    layouts.course: True,
    layouts.lists_with_last_observation: True,
    layouts.stable_baselines: False,
    layouts.imitation: True,
}
SPECS = [
    Spec(Box(-np.inf, np.inf, (3,)), Box([0, -3], [10, -1])),
    Spec(Box(0, 255, (40, 36, 3), np.uint8), Discrete(3, start=-1)),
    Spec({"z": Box(-1, 1, (2, 2)), "a": (Discrete(4, start=5), Box(0, 1, (1,)))}, Discrete(2)),
]


def episodes_for(seed):
    """Episodes under a time limit, with shapes and dtypes that follow the seed."""
    rng = np.random.default_rng(seed)
    shape, episodes = tuple(rng.integers(1, 4, rng.integers(1, 4))), []
    dtype, width = rng.choice([np.float32, np.float64, np.uint8]), rng.integers(3)
    for n in rng.integers(1, LIMIT + 1, rng.integers(1, 7)):
        episodes.append(
            {
                "observations": rng.uniform(0, 255, (n + 1, *shape)).astype(dtype),
                "actions": rng.normal(size=(n, width)) if width else rng.integers(-1, 3, n),
                "rewards": rng.normal(size=n),
                "terminated": n < LIMIT,
            }
        )
    return episodes


@pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)
def test_any_episodes_come_back_from_each_layout(write, tmp_path):
    for seed in range(25):
        episodes, path = episodes_for(seed), tmp_path / f"{seed}.data"
        write(path, episodes)
        data, expected = load(path, endings=LIMIT), layouts.flat(episodes)
        rows = data.transitions
        assert data.lengths.tolist() == [len(e["rewards"]) for e in episodes]
        assert rows.observation.dtype == (
            np.uint8 if expected["observations"].itemsize == 1 else np.float32
        )
        assert_identical(data.has_next, WRITERS[write] | ~(rows.terminated | rows.truncated))
        following = expected.pop("next_observations")
        np.testing.assert_array_equal(
            rows.next_observation[data.has_next], np.float32(following[data.has_next])
        )
        found = rows.observation, rows.action, rows.reward, rows.terminated, rows.truncated
        for array, (name, value) in zip(found, expected.items(), strict=True):
            np.testing.assert_array_equal(array, np.float32(value), name)

        data.save(tmp_path / "own.npz")
        assert_same(load(tmp_path / "own.npz"), data)


@pytest.mark.parametrize("format", ["jaxrl", "minari"])
@pytest.mark.parametrize("spec", SPECS)
def test_any_episodes_come_back_from_save(spec, format, tmp_path):
    for seed in range(5):
        rng, path = np.random.default_rng(seed), tmp_path / f"random-v{seed}"
        data = random_episodes(spec, rng.integers(1, 9, rng.integers(1, 6)), seed)
        data.save(path, format=format)
        assert_same(load(path), data)


def test_its_own_format_keeps_teams_masks_extras_and_doubts(tmp_path):
    env = jaxrl.envs.TimeLimit(probes.Team(), 3)
    team = jaxrl.collect(env, jaxrl.loops.policies.RandomPolicy(env.spec), episodes=2)
    team.save(tmp_path / "team")
    assert_same(load(tmp_path / "team"), team)
    assert team.transitions.extras["legal"].all()

    bare = Episodes.from_arrays(observation=counter().observation, lengths=LENGTHS)
    bare.save(tmp_path / "bare")
    with pytest.warns(DataWarning, match="for 4 episodes, the data cannot tell"):
        assert_same(load(tmp_path / "bare"), bare)


def test_the_sample_of_version_1_opens():
    data = load(SAMPLES / "episodes-v1.npz")
    given = counter_arrays()
    nested = {
        k: {"place": v, "pair": (np.uint8(v), np.int32(v[:, 1]))}
        for k, v in given.items()
        if "obs" in k
    }
    assert_same(
        data, counter(**nested, log_prob=-given["reward"], extras={"cost": given["reward"]})
    )


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(file, **_):
        file.write(b"PK")
        raise OSError("no space left")

    counter().save(tmp_path / "data.npz")
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="no space"):
        counter()[:1].save(tmp_path / "data.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["data.npz"]
    assert_same(load(tmp_path / "data.npz"), counter())


def d4rl_counter():
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(names, counter_arrays().values(), strict=True))


def test_d4rl_keeps_an_unfinished_tail_and_names_what_it_skips(tmp_path):
    layouts.hdf5(tmp_path / "a.hdf5", d4rl_counter() | {"infos/qpos": np.zeros(10)})
    data = load(tmp_path / "a.hdf5")
    assert_same(data, counter())
    assert "the last episode is unfinished, and is kept" in str(data)
    assert "not read: infos" in str(data)


def test_unmarked_time_limits_are_found_from_next_observations_or_from_the_limit(tmp_path):
    layouts.hdf5(tmp_path / "a.hdf5", layouts.without(d4rl_counter(), "timeouts"))
    assert_same(load(tmp_path / "a.hdf5"), counter())

    layouts.hdf5(
        tmp_path / "b.hdf5", layouts.without(d4rl_counter(), "timeouts", "next_observations")
    )
    assert load(tmp_path / "b.hdf5", endings="truncated").lengths.tolist() == [3, 1, 6]
    assert load(tmp_path / "b.hdf5", endings=4).lengths.tolist() == [3, 1, 4, 2]
    with pytest.warns(DataWarning, match="limit of 3 ended 1 episode .* observations go on"):
        load(tmp_path / "a.hdf5", endings=3)


def test_an_unfinished_tail_is_never_taken_for_a_termination(tmp_path):
    layouts.npz(tmp_path / "a", layouts.without(d4rl_counter(), "terminals", "next_observations"))
    assert not load(tmp_path / "a", endings=6).terminated.any()


def test_shuffled_rows_and_discrete_actions_as_floats_are_warned_of(tmp_path):
    rows = np.arange(20.0)
    layouts.npz(tmp_path / "a", {"obs": -rows, "obs_next": 1 - rows})
    with pytest.warns(DataWarning, match="20 of its 20 episodes have one step"):
        load(tmp_path / "a", endings=5)
    layouts.npz(tmp_path / "b", d4rl_counter() | {"actions": rows[:10] % 2})
    with pytest.warns(DataWarning, match="whole numbers stored as floats"):
        load(tmp_path / "b")


def test_fields_with_several_names_and_spare_axes(tmp_path):
    arrays = layouts.without(d4rl_counter(), "timeouts", "next_observations")
    arrays |= {"dones": np.isin(range(10), [2, 3, 5]), "states": np.zeros(10)}
    layouts.npz(tmp_path / "a", arrays | {"actions": arrays["actions"][:, None]})
    data = load(tmp_path / "a", env=counter().spec)
    assert_same(data, counter(next_observation=None))
    assert "not read: states" in str(data)


def test_a_pickled_episode_with_one_flag_no_rewards_and_dates(tmp_path):
    dates = np.array(["2020-01-01"], "datetime64[D]")
    stored = [
        {
            "obs": np.zeros((n + 1, 2)),
            "acts": np.arange(n),
            "rews": None,
            "terminal": n < 3,
            "when": dates,
        }
        for n in (3, 2)
    ]
    (tmp_path / "a").write_bytes(pickle.dumps(stored))
    data = load(tmp_path / "a")
    assert (data.reward, np.flatnonzero(data.terminated).tolist()) == (None, [4])


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
@pytest.mark.parametrize("id", ["CartPole-v1", "Pendulum-v1", "nested"])
def test_it_reads_what_minari_wrote(id, storage, minari_home):
    env = gym_probes.Nested() if id == "nested" else gymnasium.make(id, max_episode_steps=15)
    if id == "nested":  # Minari has no MultiBinary.
        pair = gymnasium.spaces.Tuple(
            [gymnasium.spaces.Discrete(9, start=-1), gymnasium.spaces.Box(0, 1, (2,), np.int8)]
        )
        env.observation_space = gymnasium.spaces.Dict({**env.observation_space, "pair": pair})
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.closing(minari.DataCollector(env, data_format=storage)) as env,
    ):
        env.action_space.seed(0)
        for seed in range(4):
            env.reset(seed=seed)
            while not any(env.step(env.action_space.sample())[2:4]):
                pass
        theirs = env.create_dataset("tests/random-v0")

    data = load(minari_home / "tests" / "random-v0")
    assert len(data) == 4
    for episode, expected in zip(data, theirs, strict=True):
        rows, seen = episode.transitions, jax.tree.map(np.float32, expected.observations)
        np.testing.assert_equal(rows.observation, jax.tree.map(lambda x: x[:-1], seen))
        np.testing.assert_equal(rows.next_observation, jax.tree.map(lambda x: x[1:], seen))
        np.testing.assert_equal(rows.action, expected.actions)
        np.testing.assert_equal(rows.reward, np.float32(expected.rewards))
        np.testing.assert_equal(rows.terminated, expected.terminations)
        np.testing.assert_equal(rows.truncated, expected.truncations)


@pytest.mark.parametrize("spec", SPECS)
def test_minari_reads_what_it_wrote(spec, minari_home):
    data = random_episodes(spec, [3, 1, 4])
    data.save(minari_home / "ours" / "random-v0", format="minari")
    theirs = minari.load_dataset("ours/random-v0")
    assert (theirs.total_episodes, theirs.total_steps) == (3, 8)
    for episode, found in zip(data, theirs, strict=True):
        rows = episode.transitions
        np.testing.assert_equal(
            jax.tree.map(lambda x: x[:-1], found.observations), rows.observation
        )
        np.testing.assert_equal(
            jax.tree.map(lambda x: x[1:], found.observations), rows.next_observation
        )
        np.testing.assert_equal(found.actions, rows.action)
        np.testing.assert_equal(found.terminations, rows.terminated)
        assert found.actions[0] in theirs.action_space


def test_minari_is_not_written_where_something_would_be_lost(tmp_path):
    with pytest.raises(ValueError, match="needs the observation after each episode's last step"):
        counter(next_observation=None).save(tmp_path / "a-v0", format="minari")
    with pytest.raises(FileExistsError, match="new folder"):
        counter().save(tmp_path, format="minari")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "episodes", "steps", "mean", "limit", "terminated"),
    [
        ("expert_data_Hopper-v4.pkl", 2, 2000, "3717.5", 1000, 0),
        ("expert_data_HalfCheetah-v4.pkl", 2, 2000, "4034.8", 1000, 0),
        ("expert_cartpole.npz", 100, 49_527, "495.27", 500, 1),
        ("expert_pendulum.npz", 100, 20_000, "-149.87", 200, 0),
    ],
)
def test_public_demonstrations(public_data, name, episodes, steps, mean, limit, terminated):
    with pytest.warns(DataWarning, match="cannot tell a time limit from a termination"):
        data = load(public_data / "demos" / name)
    assert (len(data), data.steps) == (episodes, steps)
    assert f"{data.returns.mean():.{len(mean.partition('.')[2])}f}" == mean
    assert load(public_data / "demos" / name, endings=limit).terminated.sum() == terminated


def test_public_demonstrations_against_an_envs_bounds(public_data):
    path = public_data / "demos" / "expert_data_Hopper-v4.pkl"
    spec = Spec(Box(-np.inf, np.inf, (11,)), Box(-1, 1, (3,)))
    with pytest.raises(ValueError, match=r"Hopper-v4.pkl: 4(3\.[5-9]|4\.?[0-4]?)% .*5\.13"):
        load(path, env=spec, endings=1000)
    assert np.abs(load(path, env=spec, endings=1000, out_of_bounds="clip").action).max() == 1
    cartpole = load(public_data / "demos" / "expert_cartpole.npz", env="CartPole-v1", endings=500)
    assert cartpole.action.shape == (49_527,)
