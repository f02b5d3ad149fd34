"""Labels among arrays, d3rlpy's files, and what Minari keeps beside the steps."""

import contextlib
import warnings

import gymnasium
import jax.numpy as jnp
import minari
import numpy as np
import pytest

import jaxrl
from jaxrl import Box, Discrete, Spec
from jaxrl.data import DataWarning, Episodes, load
from tests.data import layouts
from tests.datasets import assert_same


def logged(action, **others):
    count = len(action)
    return Episodes.from_arrays(
        observation=np.zeros((count, 1)), action=action, terminated=np.ones(count), **others
    )


def names_taken(data):
    return [data.spec.action.names[action] for action in data.action]


class TestLabels:
    @pytest.mark.parametrize(
        "action",
        [[50, 10, 20, 10], [100, 0, 9, 0], ["mail", "call", "text"], np.array(["b", "a"], object)],
        ids=str,
    )
    def test_labels_are_read_as_in_a_table(self, read, action):
        data, table = logged(action), read("\n".join(map(str, ["action", *action])))
        assert data.spec.action == table.spec.action
        assert names_taken(data) == list(map(str, action))

    @pytest.mark.parametrize(
        ("action", "options", "space"),
        [
            ([3, 4, 5], {}, Discrete(3, start=3)),
            ([0, 3, 3], {}, Discrete(4)),
            ([0, 17, 9], {"env": Spec(Box(-1, 1, (1,)), Discrete(18))}, Discrete(18)),
            ([0, 5, 5], {"mask": np.ones((3, 6))}, Discrete(6)),
        ],
    )
    def test_an_envs_numbers_stay(self, action, options, space):
        data = logged(action, **options)
        assert (data.spec.action, data.action.tolist()) == (space, action)

    def test_with_an_env(self):
        observation = Box(-1, 1, (1,))
        assert logged([50, 10, 20], env=Spec(observation, Discrete(3))).action.tolist() == [2, 0, 1]
        named = Spec(observation, Discrete(3, names=("up", "down", "stay")))
        data = logged(["down", "up"], env=named, mask=[[1, 1, 0]] * 2)
        assert (data.action.tolist(), data.spec.action) == ([1, 0], named.action)
        with pytest.raises(ValueError, match="action is left at row 1"):
            logged(["down", "left"], env=named)

    def test_parts_with_one_label_each(self):
        assert Episodes.concatenate([logged([50]), logged([10])]).spec.action.names == ("10", "50")

    def test_text_in_a_file(self, tmp_path):
        arrays = {"obs": np.zeros((2, 1)), "actions": ["up", "down"], "timeouts": [0, 1]}
        layouts.npz(tmp_path / "log", arrays | {"terminals": [0, 0]})
        assert names_taken(load(tmp_path / "log")) == ["up", "down"]

    @pytest.mark.parametrize("backend", ["jax", "gymnasium"])
    def test_labels_that_are_an_envs_numbers_are_what_it_is_given(self, backend):
        class Second(jaxrl.Policy):
            spec = Spec(Box(-9, 9, (2,)), Discrete(2, names=("0", "2")))

            def act(self, memory, key, timestep):
                return memory, jnp.int32(1), jnp.float32(0)

        env = jaxrl.envs.make("MountainCar-v0", backend, max_episode_steps=2)
        assert jaxrl.collect(env, Second(), episodes=1).action.tolist() == [2, 2]
        Second.spec = Spec(Box(-9, 9, (2,)), Discrete(2, names=("left", "right")))
        with pytest.raises(ValueError, match=r"policy's actions are .* the env's are"):
            jaxrl.evaluate(env, Second(), episodes=1)

    def test_what_cannot_be_labels(self):
        with pytest.raises(ValueError, match="action is blank at row 1"):
            logged(["a", np.nan])
        with pytest.raises(ValueError, match="mask needs their order"):
            logged(["a", "b"], mask=np.ones((2, 2)))

    def test_they_are_joined_saved_and_read_from_files_by_name(self, tmp_path):
        data = Episodes.concatenate([logged([20]), logged([50]), logged([10]), logged([50, 10])])
        assert data.spec.action.names == ("10", "20", "50")
        assert names_taken(data) == ["20", "50", "10", "50", "10"]
        data.save(tmp_path / "own.npz")
        assert_same(load(tmp_path / "own.npz"), data)
        arrays = {"obs": data.observation, "actions": [20, 50, 10, 50, 10]}
        layouts.hdf5(tmp_path / "flat", arrays | {"terminals": np.ones(5), "timeouts": np.zeros(5)})
        assert_same(load(tmp_path / "flat"), data)
        assert Episodes.concatenate([logged([0, 5]), logged([1, 2, 3, 4])]).spec.action == Discrete(
            6
        )


class TestD3rlpy:
    SEEN = np.arange(10, dtype=np.float32).reshape(5, 2)

    def check(self, data):
        assert (data.lengths.tolist(), data.returns.tolist()) == ([3, 2], [3, 7])
        assert (data.spec.action, data.action.tolist()) == (Discrete(2), [0, 1, 1, 0, 1])
        assert data.terminated.tolist() == [0, 0, 0, 0, 1]
        assert data.truncated.tolist() == [0, 0, 1, 0, 0]
        assert not data.undecided.any()
        assert "not read" not in str(data)

    def test_version_1_keeps_its_time_limits(self, tmp_path):
        arrays = {
            "observations": self.SEEN,
            "actions": np.float32([0, 1, 1, 0, 1]),
            "rewards": np.arange(5.0),
            "terminals": np.float32([0, 0, 0, 0, 1]),
            "episode_terminals": np.float32([0, 0, 1, 0, 1]),
            "discrete_action": True,
            "version": "1.0",
        }
        layouts.hdf5(tmp_path / "log", arrays)
        self.check(load(tmp_path / "log"))

    @pytest.mark.parametrize("is_tuple", [False, True])
    def test_version_2(self, tmp_path, is_tuple):
        arrays = {"num_episodes": 2, "version": "2.1", "columns": [b"observations"]}
        for i, rows in enumerate([slice(3), slice(3, 5)]):
            for suffix in ["_0", "_1"] if is_tuple else [""]:
                arrays[f"observations_{i}{suffix}"] = self.SEEN[rows] * (
                    -1 if suffix == "_0" else 1
                )
            arrays[f"actions_{i}"] = np.array([0, 1, 1, 0, 1])[rows, None]
            arrays[f"rewards_{i}"] = np.arange(5.0)[rows, None]
            arrays[f"terminated_{i}"] = bool(i)
        layouts.hdf5(tmp_path / "log", arrays)
        self.check(data := load(tmp_path / "log"))
        np.testing.assert_equal(
            data.observation, (-self.SEEN, self.SEEN) if is_tuple else self.SEEN
        )

        layouts.hdf5(tmp_path / "log", layouts.without(arrays, "rewards_1"))
        with pytest.raises(ValueError, match="episode 1: it has no rewards_1"):
            load(tmp_path / "log")


class Errand(gymnasium.Env):
    """Three steps with a mission in words. At step t, action t % 2 is legal."""

    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Dict(
        time=gymnasium.spaces.Discrete(4), mission=gymnasium.spaces.Text(9)
    )

    def reset(self, seed=None, options=None):
        self.time = 0
        return self._shown()

    def step(self, action):
        self.time += 1
        seen, info = self._shown()
        return seen, 1.0, self.time == 3, False, info

    def _shown(self):
        mask = np.int8([1 - self.time % 2, self.time % 2])
        info = {"action_mask": mask, "propensity": self.time / 4, "lives": 3}
        return {"time": self.time, "mission": "fetch"}, info


class TestMinari:
    def record(self, actions, storage="hdf5"):
        env = minari.DataCollector(Errand(), record_infos=True, data_format=storage)
        with warnings.catch_warnings(action="ignore"), contextlib.closing(env):
            for _ in range(3):
                env.reset()
                for action in actions:
                    env.step(action)
            return env.create_dataset("tests/errand-v0")

    @pytest.mark.parametrize("storage", ["hdf5", "arrow"])
    def test_by_id_or_object_with_masks_and_propensities_and_no_text(self, minari_home, storage):
        dataset = self.record([0, 1, 0], storage)
        data = load("tests/errand-v0")
        rows = data[0].transitions
        np.testing.assert_equal(rows.observation, {"time": [0, 1, 2]})
        assert rows.mask.tolist() == [[1, 0], [0, 1], [1, 0]]
        assert rows.next_mask.tolist() == [[0, 1], [1, 0], [0, 1]]
        np.testing.assert_allclose(np.exp(rows.log_prob), [0.25, 0.5, 0.75], rtol=1e-6)
        assert "observations['mission'] is text, and is left out" in str(data)
        assert "not read: infos['lives']" in str(data)
        assert_same(load(dataset), data)
        assert_same(load(dataset.filter_episodes(lambda episode: episode.id != 1)), data[:2])

    def test_masks_that_do_not_fit_the_actions_are_left_out(self, minari_home):
        with pytest.warns(DataWarning, match="forbids the action that was taken at row 1"):
            assert load(self.record([0, 0, 0])).mask is None

    def test_an_id_that_is_not_installed(self, minari_home):
        with pytest.raises(FileNotFoundError, match="no Minari dataset of that id is installed"):
            load("D4RL/door/human-v2")

    def test_our_masks_and_propensities_come_back(self, minari_home):
        self.record([0, 1, 0])
        data = load("tests/errand-v0")
        data.save(minari_home / "again-v0", format="minari")
        assert_same(load("again-v0"), data)

    @pytest.mark.parametrize("is_made", [False, True])
    def test_the_env_can_be_recovered(self, minari_home, is_made):
        env = gymnasium.make("Pendulum-v1", g=3.0) if is_made else "Pendulum-v1"
        seen = np.zeros((2, 3))
        data = Episodes.from_arrays(
            observation=seen,
            next_observation=seen,
            action=seen[:, :1],
            reward=[0, 0],
            terminated=[0, 1],
            env=env,
        )
        data[0].save(minari_home / "own.npz")
        load(minari_home / "own.npz").save(minari_home / "first-v0", format="minari")
        load("first-v0", env=None if is_made else env).save(
            minari_home / "second-v0", format="minari"
        )
        recovered = minari.load_dataset("second-v0").recover_environment()
        assert (recovered.spec.id, recovered.unwrapped.g) == ("Pendulum-v1", 3 if is_made else 10)

    @pytest.mark.slow
    def test_collecting_knows_the_env(self, minari_home):
        data = jaxrl.collect(gymnasium.make("CartPole-v1"), lambda seen: 0, episodes=2)
        data.save(minari_home / "left-v0", format="minari")
        assert minari.load_dataset("left-v0").env_spec.id == "CartPole-v1"
