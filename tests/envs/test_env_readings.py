"""An env is read one way, and what can be checked is checked."""

import contextlib
import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import jaxrl
from jaxrl.algorithms import dqn, ppo, pqn
from jaxrl.envs.host import copies, env_sources
from jaxrl.envs.jaxmarl_adapter import from_jaxmarl
from tests.gym_probes import Counter
from tests.helpers import TINY, TINY_CONFIGS, TINY_PPO, member, train, vector_spec

BOX = spaces.Box(0, 1, (1,))


class Plain(gymnasium.Env):
    """Episodes of two steps, which earn 1 each."""

    observation_space, action_space = BOX, spaces.Discrete(3)

    def __init__(self):
        self.actions = []

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.show(), self.info()

    def step(self, action):
        self.actions.append(action)
        self.time += 1
        return self.show(), 1.0, self.time == 2, False, self.info()

    def show(self):
        return np.zeros(1, np.float32)

    def info(self):
        return {}


def actions_in(env, count=64):
    return jaxrl.loops.rollout(env, jaxrl.random_policy(env), length=count).action[:, 0]


class TestAnEnvThatWasChanged:
    def test_a_team_is_evaluated_as_it_is(self):
        env = pytest.importorskip("mpe2.simple_spread_v4").parallel_env()
        env.unwrapped.max_cycles = 7
        twin = copies.another(env)()
        assert twin.unwrapped is not env.unwrapped
        assert jaxrl.evaluate(twin, jaxrl.random_policy(twin), episodes=1).lengths == [7]

    @pytest.mark.parametrize("id", ["Hopper-v5", "HalfCheetah-v5"])
    def test_mujoco_keeps_its_gravity(self, id):
        pytest.importorskip("mujoco")
        env = gymnasium.make(id, max_episode_steps=20)
        env.unwrapped.model.opt.gravity[2] = -30
        twin = copies.another(env)()
        assert twin.unwrapped.data is not env.unwrapped.data
        paths = [
            jaxrl.collect(own, lambda _: env.action_space.high, episodes=1).observation
            for own in (env, twin)
        ]
        np.testing.assert_array_equal(*paths)

    def test_a_vector_env_that_was_set_is_not_made_again(self):
        envs = SyncVectorEnv([Counter] * 2)
        assert copies.another(envs)().length == 3
        envs.set_attr("length", 7)
        assert copies.another(envs) is None

    def test_a_vector_of_unlike_envs_is_evaluated_in_each(self):
        makers = [functools.partial(gymnasium.make, "Pendulum-v1", g=g) for g in (1.0, 30.0)]
        assert copies.another(SyncVectorEnv(makers))().get_attr("g") == (1, 30)

    def test_no_copy_reads_the_original_through_a_closure(self):
        inner = gymnasium.make("Pendulum-v1")
        env = gymnasium.wrappers.TransformReward(inner, lambda _: inner.unwrapped.state[0])
        assert copies.another(env) is None


class Growing(Plain):
    action_space = spaces.Discrete(5)

    def reset(self, **options):
        self.action_space = spaces.Discrete(9)
        return super().reset(**options)


class TestSpacesThatChange:
    def test_those_after_the_first_reset_count(self, tmp_path):
        assert set(actions_in(Growing, 200)) == set(range(9))
        for steps in (10, 20):
            run = train(env=Growing, num_envs=2, seeds=2, steps=steps, out=tmp_path)
        assert run.state.spec.action == jaxrl.Discrete(9)

    def test_a_later_change_is_refused(self):
        class Restless(Plain):
            def reset(self, **options):
                self.action_space = spaces.Discrete(self.action_space.n + 1)
                return super().reset(**options)

        with pytest.raises(ValueError, match="a reset changed the env's spaces"):
            jaxrl.evaluate(Restless, lambda _: 0, episodes=2)

    def test_a_vector_env_that_declared_the_old_ones_is_refused(self):
        envs = gymnasium.vector.VectorWrapper(SyncVectorEnv([Growing]))
        with pytest.raises(ValueError, match=r"from Discrete\(5\) to Discrete\(9\)"):
            env_sources.spec_of(envs)


class Choosy(Plain):
    """Allows only verb 1, with target 2."""

    action_space = spaces.Dict([("verb", spaces.Discrete(2)), ("target", spaces.Discrete(3))])

    def info(self):
        return {"action_mask": spaces.flatten(self.action_space, {"verb": 1, "target": 2})}


class TestMasks:
    def test_one_for_logits_is_refused(self):
        class Additive(Plain):
            def info(self):
                return {"action_mask": np.array([0, -np.inf, 0])}

        class Compiled(jaxrl.Settings):
            spec = vector_spec(1, 3, masked=True)

            def reset(self, key):
                return (), jaxrl.TimeStep(jnp.zeros(1), mask=jnp.array([0, -jnp.inf, 0]))

        policy = jaxrl.random_policy(Compiled.spec)
        for attempt in (
            lambda: actions_in(Additive),
            lambda: jaxrl.evaluate(Compiled(), policy),
            lambda: jaxrl.Actor(policy)([0], mask=[0, -np.inf, 0]),
            lambda: jaxrl.data.Episodes.from_arrays(
                observation=[[0.0]], action=[0], mask=[[0, -1e9, 0]], lengths=[1]
            ),
        ):
            with pytest.raises((ValueError, TypeError), match="added to logits"):
                attempt()

    def test_one_that_the_space_leaves_out_is_used(self):
        class Undeclared(Plain):
            observation_space = spaces.Dict(seen=BOX)

            def show(self):
                return {"seen": super().show(), "action_mask": np.int8([0, 0, 1])}

        assert set(actions_in(Undeclared)) == set(actions_in(SyncVectorEnv([Undeclared]))) == {2}
        with pytest.raises(ValueError, match="the vector env drops it"):
            actions_in(gymnasium.vector.VectorWrapper(SyncVectorEnv([Undeclared])))
        act = jaxrl.Actor(jaxrl.random_policy(Undeclared))
        assert {int(act(Undeclared().show())) for _ in range(20)} == {2}

    def test_a_flat_one_is_in_gymnasiums_order(self, tmp_path):
        train(env=(env := Choosy()), steps=20, eval_episodes=0, out=tmp_path)
        policy, mask = jaxrl.load(tmp_path).policy(), env.info()["action_mask"]
        env.actions.append(jaxrl.Actor(policy)([0], mask=mask))
        env.actions.append(jaxrl.Actor(policy)([0], mask={"verb": [0, 1], "target": [0, 0, 1]}))
        exported, _ = jaxrl.export(policy).call(np.zeros((1, 1), "f"), 0, mask=mask[None] == 1)
        env.actions.append(jax.tree.map(lambda x: x[0], exported))
        assert env.actions == [{"verb": 1, "target": 2}] * 23

    def test_an_actor_needs_one(self):
        with pytest.raises(TypeError, match="mask is needed"):
            jaxrl.Actor(jaxrl.random_policy(vector_spec(1, 3, masked=True)))([0])


class Maze(Plain):
    """The agent stays at 0 and the goal at 1. Its second step is a crash, which costs 10."""

    observation_space = spaces.Dict(observation=BOX, achieved_goal=BOX, desired_goal=BOX)

    def __init__(self, moves_goal=False):
        super().__init__()
        self.goal, self.moves_goal = np.ones(1, np.float32), moves_goal

    def show(self):
        here = np.zeros(1, np.float32)
        return {
            "observation": here + self.time / 2,
            "achieved_goal": here,
            "desired_goal": self.goal,
        }

    def step(self, action):
        seen, _, ended, *rest = super().step(action)
        return seen, -1.0 - 10 * ended, ended, *rest

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (achieved != desired).any(axis=-1)

    def compute_terminated(self, achieved, desired, info):
        if self.moves_goal and (achieved == desired).all():
            self.goal = self.goal / 2
        return False


class TestHindsight:
    config = TINY.replace(hindsight="future")

    def test_a_cost_beyond_the_goals_reward_is_kept(self):
        rows = jaxrl.loops.rollout(Maze, lambda _: 0, length=2)
        rule = functools.partial(Maze().compute_reward, info=None)
        buffer = jaxrl.data.HindsightBuffer(jaxrl.data.ReplayBuffer(64, 64), rule, share=1)
        state = buffer.init(jax.tree.map(lambda x: x[0], rows))
        for step in range(2):
            state = buffer.add(state, jax.tree.map(lambda x, at=step: x[at], rows))
        batch = buffer.sample(state, jax.random.key(0))
        assert batch.terminated.any()
        np.testing.assert_array_equal(batch.reward, -10.0 * batch.terminated)

    def test_neither_another_rule_nor_a_goal_that_moves_counts_as_a_cost(self):
        env, goals = jaxrl.envs.make("jaxrl/BitFlipping-v0"), np.eye(20, dtype=np.int8)[:, None]
        seen = {"achieved_goal": goals[0], "desired_goal": goals[1]}
        for after, paid in [(goals[1], -1.0), (goals[0], 0.0), (goals[0], -1.0)]:
            rows = jaxrl.Transition(
                observation=seen,
                next_observation=seen | {"desired_goal": after},
                reward=np.float32([paid]),
                **dict.fromkeys(["terminated", "truncated"], np.zeros(1, bool)),
            )
            buffer = jaxrl.data.HindsightBuffer(
                jaxrl.data.ReplayBuffer(1, 1), lambda a, b: 5.0 - (a != b).sum(), share=1
            ).for_env(env)
            assert buffer.sample(buffer.add(buffer.init(rows), rows), jax.random.key(0)).reward == 5

    def test_a_rule_that_moves_the_goal_is_not_called_on_the_env_that_trains(self):
        made = []

        def make():
            made.append(Maze(moves_goal=True))
            return made[-1]

        train(env=make, config=self.config, steps=20, eval_episodes=0)
        assert (len(made[0].actions), made[0].goal) == (20, 1)
        assert made[1].goal < 1
        with pytest.raises(ValueError, match="compute_terminated changes the env"):
            train(env=Maze(moves_goal=True), config=self.config)

    def test_a_wrapper_that_changes_rewards_is_refused(self):
        with pytest.raises(ValueError, match="wrapper ClipReward"):
            train(env=lambda: gymnasium.wrappers.ClipReward(Maze(), -1, 1), config=self.config)


class Relay:
    """The runner acts once and leaves. Two steps later it is paid its action's number."""

    possible_agents = ("runner", "keeper")
    spaces_of = (spaces.Discrete(2),) * 2

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return self.spaces_of[self.possible_agents.index(agent)]

    def reset(self, seed=None, options=None):
        self.agents, self.state = list(self.possible_agents), {"time": 0}
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), {}

    def step(self, actions):
        self.state = {"ran": actions.get("runner")} | self.state | {"time": self.state["time"] + 1}
        ended = self.state["time"] == 3
        self.agents = [] if ended else ["keeper"]
        rewards = {"runner": ended * float(np.sum(self.state["ran"]))}
        return (
            {"keeper": np.ones(1, np.float32)},
            rewards,
            {"runner": True, "keeper": ended},
            {},
            {},
        )


class TestTeams:
    @pytest.mark.tiers(quick=1)
    @pytest.mark.parametrize(
        ("algorithm", "config"),
        [
            (dqn, TINY.replace(batch_size=16, target_period=20)),
            (dqn, TINY.replace(batch_size=16, replay="prioritized", n_step=2)),
            (pqn, TINY_CONFIGS["pqn"].replace(rollout_steps=12)),
        ],
    )
    def test_pay_after_leaving_goes_to_the_last_action(self, algorithm, config):
        config = config.replace(
            discount=0.5, learning_rate=0.01, epsilon_end=1.0, agent_weights="separate"
        )
        options = {"steps": 3000, "eval_episodes": 0, "adapt": False}
        run = jaxrl.train(algorithm, env=Relay, config=config, **options)
        values = algorithm.q_values(member(run.state, 0), np.zeros((2, 1), np.float32))
        np.testing.assert_allclose(values[0], [0, 0.5**2], atol=0.03)

    def test_an_env_may_keep_its_own_data_as_state(self):
        config = TINY_PPO.replace(global_critic=True)
        assert jaxrl.train(ppo, env=Relay, config=config, steps=8).state.updates == 2

    @pytest.mark.slow
    def test_exports_give_each_agents_own_units(self, tmp_path):
        class Unlike(Relay):
            spaces_of = spaces.Box(0, 1, (1,)), spaces.Box(100, 300, (2,))

        jaxrl.train(ppo, env=Unlike, config=TINY_PPO, steps=8, out=tmp_path)
        policy, env = jaxrl.load(tmp_path).policy(), Unlike()
        own = jaxrl.Actor(policy, env=env)(env.reset()[0])
        expected, seen = [[own["runner"][0], 0], own["keeper"]], np.zeros((1, 2, 1), np.float32)
        assert 190 < own["keeper"][0] < 210
        np.testing.assert_allclose(jaxrl.export(policy).call(seen, 0)[0][0], expected, 1e-6)
        np.testing.assert_allclose(jaxrl.Actor(policy)(seen[0]), expected, 1e-6)
        pytest.importorskip("jax2onnx")
        jaxrl.export(policy, tmp_path / "team.onnx")
        session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "team.onnx")
        np.testing.assert_allclose(
            session.run(["action"], {"observation": seen})[0][0], expected, 1e-5
        )


class TestTimeLimits:
    @pytest.mark.slow
    def test_freeway_is_played_whole(self):
        pytest.importorskip("pgx")
        played = jaxrl.evaluate("pgx/minatar-freeway", lambda _: 0, episodes=1)
        assert (played.lengths, played.terminated) == (2500, False)

    def test_mabraxs_episode_length_is_one(self):
        class Box:
            low, high, shape, dtype = -1.0, 1.0, (1,), np.float32

        class MaBrax:
            agents, episode_length, action_repeat, auto_reset = ("a",), 6, 2, False

            def action_space(self, agent):
                return Box()

            def reset(self, key):
                return {"a": jnp.zeros(1)}, jnp.int32(0)

            def step_env(self, key, time, actions):
                dones = dict.fromkeys(["a", "__all__"], time + 2 >= 6)
                return {"a": jnp.zeros(1)}, time + 2, {"a": 0.0}, dones, {}

        played = jaxrl.evaluate(from_jaxmarl(MaBrax()), lambda _: jnp.zeros((1, 1)), episodes=1)
        assert (played.lengths, played.terminated) == (3, False)
        MaBrax.auto_reset = True
        with pytest.raises(ValueError, match="auto_reset=False"):
            from_jaxmarl(MaBrax())


class Levels(Plain):
    def reset(self, *, seed=None, options=None):
        self.level = 0 if options is None else options["level"]
        return super().reset()

    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, np.array([reward]) if action else reward, *rest


class TestVectorEnvs:
    def test_a_sync_one_resets_without_options_and_may_mix_rewards_shapes(self):
        envs, policy = SyncVectorEnv([Levels] * 3), jaxrl.random_policy(Levels)
        assert (jaxrl.loops.rollout(envs, policy, length=9).reward == 1).all()
        assert (jaxrl.evaluate(envs, policy, episodes=9).returns == 2).all()

    @pytest.mark.slow
    def test_an_async_one_resets_without_options(self):
        with contextlib.closing(AsyncVectorEnv([Levels], context="spawn")) as envs:
            assert jaxrl.loops.rollout(envs, lambda _: 0, length=6).terminated.sum() == 3

    @pytest.mark.parametrize(
        ("module", "message"),
        [("stable_baselines3", "Stable-Baselines3.*one gymnasium"), ("supersuit", "PettingZoo")],
    )
    def test_another_librarys_is_named(self, module, message):
        kind = type("VecEnv", (Plain,), {"__module__": module, "num_envs": 2, "step_wait": None})
        with pytest.raises(TypeError, match=message):
            train(env=kind())

    def test_ales_must_not_clip_its_rewards(self):
        gymnasium.register_envs(pytest.importorskip("ale_py"))
        make = functools.partial(gymnasium.make_vec, "ALE/SpaceInvaders-v5", 1)
        with pytest.raises(ValueError, match="reward_clipping=False"):
            jaxrl.evaluate(make, lambda _: 1, episodes=1)
        played = jaxrl.evaluate(lambda: make(reward_clipping=False), lambda _: 1, episodes=1)
        assert played.returns[0] >= 100
