"""PettingZoo's parallel envs, against plain loops over the same envs."""

from typing import ClassVar

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl import Box, Discrete, MultiDiscrete, Spec
from jaxrl.algorithms import dqn, ppo
from jaxrl.envs.agent_padding import AgentPadding
from tests.helpers import TINY_PPO

pettingzoo = pytest.importorskip("pettingzoo")


class Relay(pettingzoo.ParallelEnv):
    """Unlike agents. "a" terminates at step 2, 7 is truncated at 3, and "c" plays from 1 to 5.

    Each earns its action. "c" may not take action 0, and an illegal action raises an error.
    """

    metadata: ClassVar = {"name": "relay"}
    possible_agents: ClassVar = ["a", 7, "c"]
    states = 0

    def observation_space(self, agent):
        return spaces.Discrete(6) if agent == "a" else spaces.Box(0, 9, (2 if agent == 7 else 4,))

    def action_space(self, agent):
        return {"a": spaces.Discrete(2, start=5), 7: spaces.Discrete(4), "c": spaces.Discrete(3)}[
            agent
        ]

    def reset(self, seed=None, options=None):
        self.agents, self.t = ["a", 7], 0
        return self._observe(self.agents), {"a": {"action_mask": [1, 1]}, 7: {}}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(self.action_space(a).contains(x) for a, x in actions.items())
        assert actions.get("c") != 0
        self.t += 1
        here = self.agents + ["c"] * (self.t == 1)
        stopped = {a: a == "a" and self.t == 2 for a in here}
        cut = {a: self.t == {7: 3, "c": 5}.get(a) for a in here}
        self.agents = [a for a in here if not stopped[a] and not cut[a]]
        infos = {a: {"t": self.t, "action_mask": [0, 1, 1]} if a == "c" else {"t": 0} for a in here}
        return self._observe(here), dict(actions), stopped, cut, infos

    def state(self):
        Relay.states += 1
        return np.float32([self.t, -self.t])

    def _observe(self, agents):
        return {a: np.full(self.observation_space(a).shape, self.t) for a in agents}


def test_a_rollout_has_an_agent_axis_with_padding_masks_and_who_is_there():
    spec = jaxrl.envs.spec_of(Relay)
    assert (spec.action, spec.agent_names, spec.masked) == (Discrete(4), ("a", "7", "c"), True)
    rows = jaxrl.loops.rollout(Relay, lambda _: np.array([1, 3, 2]), length=6, num_envs=2)
    rows = jax.tree.map(lambda x: x[:, 1].tolist(), rows)
    assert rows.reward == [[6, 3, 0], [6, 3, 2], [0, 3, 2], [0, 0, 2], [0, 0, 2], [6, 3, 0]]
    assert rows.active == (np.array(rows.reward) > 0).tolist()
    assert rows.next_active[:5] == [*rows.active[1:5], [False] * 3]
    assert np.argwhere(rows.agent_truncated).tolist() == [[2, 1], [4, 2]]
    assert (rows.terminated, rows.truncated) == ([False] * 6, [t == 4 for t in range(6)])
    assert rows.next_observation[1] == [[0, 0, 1, 0, 0, 0], [2, 2, 0, 0, 0, 0], [2, 2, 2, 2, 0, 0]]
    assert rows.next_observation[4] == [[0] * 6, [0] * 6, [5, 5, 5, 5, 0, 0]]
    assert rows.mask[1] == [[1, 1, 0, 0], [1, 1, 1, 1], [0, 1, 1, 0]]
    assert (rows.global_state[5], rows.next_global_state[4]) == ([0, 0], [5, -5])


def test_evaluation_reports_the_mean_over_agents_and_each_agent_and_calls_no_state():
    Relay.states = 0
    played = jaxrl.evaluate(
        Relay, lambda _: np.array([1, 3, 2]), episodes=3, num_envs=2, info_keys=["t"]
    )
    assert {k: v.tolist() for k, v in played.agent_returns.items()} == {
        "a": [12] * 3,
        "7": [9] * 3,
        "c": [8] * 3,
    }
    np.testing.assert_allclose(played.returns, [29 / 3] * 3)
    assert (played.info["t"].tolist(), Relay.states) == ([5] * 3, 0)
    steps = jaxrl.run_episode(Relay(), lambda _: np.array([1, 3, 2]))
    assert sum(step.reward for step in steps) == pytest.approx(29 / 3)


@pytest.mark.slow
def test_recurrent_mappo_learns_resumes_and_acts_on_dicts(tmp_path):
    config = TINY_PPO.replace(
        memory="gru", memory_size=8, global_critic=True, agent_weights="separate"
    )
    options = {
        "env": Relay,
        "config": config.replace(learning_rate=0.02, rollout_steps=10),
        "num_envs": 2,
    }
    jaxrl.train(ppo, steps=400, out=tmp_path, eval_every=400, eval_episodes=1, **options)
    run = jaxrl.train(ppo, steps=800, out=tmp_path, eval_every=400, eval_episodes=1, **options)
    assert [run.latest[0][f"evaluation/return_of_{name}_mean"] for name in "a7c"] == [12, 9, 8]
    assert 10 <= run.latest[0]["training/episode_return_of_a_mean"] <= 12
    np.testing.assert_allclose(run.state.global_preprocessor.normalizer.mean, [[2, -2]], rtol=1e-4)

    env, taken = Relay(), []
    act, (seen, infos) = jaxrl.Actor(jaxrl.load(tmp_path).policy(), env=env), env.reset()
    while env.agents:
        taken.append(act(seen, mask={a: own.get("action_mask") for a, own in infos.items()}))
        seen, *_, infos = env.step(taken[-1])
    assert taken == [{"a": 6, 7: 3}, {"a": 6, 7: 3, "c": 2}, {7: 3, "c": 2}, {"c": 2}, {"c": 2}]
    with pytest.raises(TypeError, match=r"Actor\(policy, env=env\)"):
        jaxrl.Actor(run.policy())(seen)


@pytest.mark.slow
def test_an_instance_of_simple_spread_trains_with_no_config_and_without_its_state():
    env = pytest.importorskip("mpe2.simple_spread_v4").parallel_env(max_cycles=5)
    assert jaxrl.envs.spec_of(env).global_state.shape == (54,)
    env.state = None
    run = jaxrl.train(dqn, env=env, steps=140, warmup=0, eval_episodes=1)
    assert (run.config.mixer, run.state.spec.global_state) == ("vdn", None)
    assert run.latest[0]["evaluation/length_mean"] == 5


def test_an_actor_tells_of_forgotten_masks_and_of_agents_in_another_order():
    class Alike(Relay):
        def action_space(self, agent):
            return spaces.Discrete(2)

    policy, env = jaxrl.random_policy(Alike), Alike()
    with pytest.raises(TypeError, match="mask is needed"):
        jaxrl.Actor(policy, env=env)(env.reset()[0])
    env.possible_agents = Relay.possible_agents[::-1]
    with pytest.raises(ValueError, match="in the order"):
        jaxrl.Actor(policy, env=env)


def test_a_gymnasium_env_that_names_agents_is_no_team():
    env = gymnasium.make("CartPole-v1")
    env.possible_agents = ["me"]
    assert jaxrl.envs.spec_of(env).num_agents is None


def test_unlike_actions_are_padded_and_come_back_in_each_agents_own_space():
    def padding(*actions):
        return AgentPadding(("x", "y"), tuple(Spec(Discrete(2), action) for action in actions))

    boxes = padding(Box(0, 4, (1, 2)), Box(-1, 0, (3,)))
    assert (boxes.spec.action, boxes.spec.masked) == (Box(-1, 1, (3,)), False)
    chosen = np.float32([0.5, -1, 1])
    assert [boxes.action(i, chosen).tolist() for i in range(2)] == [[[3, 0]], [-0.25, -1, 0]]

    choices = padding(Discrete(4, start=1), MultiDiscrete([2, 3]))
    assert choices.spec.action == MultiDiscrete([4, 3])
    assert choices.mask(0).tolist() == [1, 1, 1, 1, 1, 0, 0]
    assert choices.mask(1, np.bool_([0, 1, 1, 0, 1])).tolist() == [0, 1, 0, 0, 1, 0, 1]
    assert [choices.action(i, np.array([1, 0])).tolist() for i in range(2)] == [2, [1, 0]]
    with pytest.raises(ValueError, match=r"x has Discrete.*, y has Box"):
        _ = padding(Discrete(2), Box(0, 1, (1,))).spec


def test_the_turn_based_form_of_a_team_and_a_module_are_refused_with_the_remedy():
    module = pytest.importorskip("mpe2.simple_spread_v4")
    with pytest.raises(TypeError, match=r"turn-based.*all agents act at each step.*parallel_env"):
        jaxrl.train(ppo, env=module.env)
    with pytest.raises(TypeError, match="pass its parallel_env"):
        jaxrl.train(ppo, env=module)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, {}, "a is in env.agents, but has no observation"),
        (0, {"a": 1, 7: np.zeros(3), "c": np.zeros(4)}, r"7's observation has shape \(3,\)"),
        (1, {"a": np.nan}, "reward is nan"),
        (2, False, r"must return \(observations, rewards, .*each a dict by agent"),
        (4, {"c": {"action_mask": [0, 0, 0]}}, "c's action mask allows no action"),
    ],
)
def test_a_faulty_step_is_named(place, value, message):
    class Faulty(Relay):
        def step(self, actions):
            return tuple(value if i == place else x for i, x in enumerate(super().step(actions)))

    with pytest.raises((TypeError, ValueError), match=message):
        jaxrl.loops.rollout(Faulty, lambda _: np.array([1, 1, 1]), length=1)
