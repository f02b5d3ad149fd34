"""With no config and no table, settings follow the env and the budget, and so does evaluation."""

import math

import gymnasium
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import BUILT_IN, dqn, ppo, sac, tuned
from jaxrl.algorithms.tuning import tables
from jaxrl.envs import TimeLimit
from jaxrl.experiment.engine.allowance import Allowance
from tests.helpers import ONLY_DISCRETE, TINY, timeless
from tests.probes import Grid


class Counting(gymnasium.Env):
    """Its episodes take 20 steps, which it does not declare."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    steps = 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time, self.steps = self.time + 1, self.steps + 1
        return np.float32([self.time]), float(action), False, self.time == 20, {}


def limited(steps):
    return lambda: gymnasium.wrappers.TimeLimit(Counting(), steps)


@pytest.mark.parametrize(
    ("env", "steps", "discount"),
    [
        (Counting, 10**4, 0.99),
        (limited(30), 10**4, 0.98),
        (limited(400), 10**4, 0.9875),
        (limited(1000), 10**4, 0.99),
        (limited(1000), 10**6, 0.995),
        (TimeLimit(Grid(), 400), 10**4, 0.9875),
        ("FrozenLake-v1", 10**4, 0.98),
        (lambda: gymnasium.make_vec("FrozenLake-v1", 2, "sync"), 10**4, 0.98),
    ],
)
def test_the_discount_follows_the_time_limit(chosen, env, steps, discount):
    assert chosen(dqn, env=env, steps=steps).config.discount == discount


def updates_made(setup, steps):
    loop = setup.described["loop"]
    period = getattr(setup.config, "rollout_steps", loop["update_every"]) * loop["num_envs"]
    return (steps - loop["warmup"]) // period * loop["num_updates"]


@pytest.mark.parametrize("name", [name for name, own in BUILT_IN.items() if hasattr(own, "buffer")])
@pytest.mark.parametrize("steps", [3000, 10**7])
def test_every_learners_rate_decays_over_the_updates_that_it_makes(chosen, name, steps):
    env = "MountainCar-v0" if name in ONLY_DISCRETE else "MountainCarContinuous-v0"
    setup = chosen(BUILT_IN[name], env=env, steps=steps, tuned=False)
    assert setup.config.decay_updates == pytest.approx(updates_made(setup, steps), rel=0.01)
    assert setup.notes[-1].startswith("Chosen for this env and budget: ")


@pytest.mark.parametrize(
    ("options", "pace"),
    [({}, (8, 8)), ({"update_every": 4}, (4, 1)), ({"num_updates": 3}, (1, 3))],
)
def test_warm_up_exploration_and_the_buffer_follow_the_budget(chosen, options, pace):
    small, large = (chosen(dqn, env=Counting, steps=n, **options) for n in (20_000, 400_000))
    assert (small.config.epsilon_steps, small.config.buffer_size) == (4000, 100_000)
    assert (large.config.epsilon_steps, large.config.buffer_size) == (80_000, 1_000_000)
    assert (small.described["loop"]["warmup"], large.described["loop"]["warmup"]) == (1000, 5000)
    assert tuple(small.described["loop"][x] for x in ("update_every", "num_updates")) == pace
    assert small.config.decay_updates == updates_made(small, 20_000)


def test_a_buffer_of_images_stays_within_four_gigabytes(chosen):
    class Camera(Counting):
        observation_space = gymnasium.spaces.Box(0, 255, (96, 96, 3), np.uint8)

        def reset(self, **_):
            return self.observation_space.low, {}

    assert chosen(dqn, env=Camera, steps=10**6).config.buffer_size == 2**32 // (2 * 96 * 96 * 3)


def test_the_number_of_envs_follows_their_kind(chosen):
    def count(algorithm, env, steps=10**6):
        return chosen(algorithm, env=env, steps=steps).num_envs

    class Drawn(Counting):
        render_mode = "human"

    compiled, only = TimeLimit(Grid(), 5), Counting()
    assert [count(ppo, env) for env in (compiled, Counting, "FrozenLake-v1")] == [32, 8, 8]
    assert [count(ppo, env) for env in (only, lambda: only, Drawn)] == [1, 1, 1]
    assert count(ppo, lambda: gymnasium.vector.SyncVectorEnv([Counting] * 3)) == 3
    assert count(ppo, limited(1000), steps=8000) == 2
    assert chosen(ppo, env=Counting, steps=10**6, config={"rollout_steps": 2048}).num_envs == 2
    assert [count(dqn, env) for env in (compiled, Counting)] == [4, 1]


def test_what_you_give_wins_and_adapt_turns_the_rest_off(chosen):
    class Myopic(dqn.Config):
        discount: float = 0.5

    options = {"env": limited(30), "steps": 20_000}
    config = chosen(dqn, config={"decay_updates": None, "discount": 0.99}, **options).config
    assert (config.decay_updates, config.discount, config.epsilon_steps) == (None, 0.99, 4000)
    assert chosen(dqn, config=Myopic(), **options).config.discount == 0.5
    plain = chosen(dqn, adapt=False, **options)
    assert (plain.config, plain.described["loop"]["warmup"]) == (dqn.Config(), 0)


def test_where_only_a_budget_is_known_tuned_gives_what_train_takes(chosen):
    assert all(
        tuned(own, id).steps == n
        for own, known in tables.BUDGETS
        for id, n in known.items()
        if "v5" not in id
    )
    setup, preset = chosen(ppo, env="Acrobot-v1"), tuned(ppo, "Acrobot-v1")
    assert (setup.config, setup.tuned_steps) == (preset.config, 500_000)
    assert setup.num_envs == preset.loop["num_envs"] > 1
    assert tuned(sac, "Acrobot-v1") is None


@pytest.mark.slow
def test_evaluation_takes_a_tenth_of_the_steps_or_one_last_round(tmp_path):
    def evaluated(steps, **options):
        env, options = Counting(), {"config": TINY, "adapt": False, "progress": False} | options
        run = jaxrl.train(dqn, env=Counting, eval_env=env, steps=steps, eval_episodes=2, **options)
        rows = [row for row in run.history if not math.isnan(row["evaluation/return_mean"])]
        assert rows[-1] == run.latest[0]
        return env.steps, timeless(rows)

    assert evaluated(200)[0] == 40
    assert evaluated(200, eval_every=10)[0] == evaluated(200, callbacks=[id])[0] == 20 * 40
    steps, rows = evaluated(2000)
    assert steps == 200
    assert [row["step"] for row in rows] == [300, 800, 1300, 1800, 2000]


@pytest.mark.parametrize(("unit", "total", "cost"), [("step", 100_000, 50), ("episodes", 2000, 1)])
def test_the_allowance_holds_for_the_member_whose_episodes_are_longest(unit, total, cost):
    allowance, rows, rounds = Allowance(unit, total, 40, 50), [], 0
    for position in range(total // 20, total + 1, total // 20):
        rows += [{unit: position}, {unit: position}]
        if allowance.covers(rows, 2):
            rows[-2]["evaluation/length_mean"], rows[-1]["evaluation/length_mean"] = 1, 50
            rounds += 1
    assert rounds * 40 * cost == total / 10


@pytest.mark.parametrize("env", [Counting, TimeLimit(Grid(), 5)])
@pytest.mark.parametrize("algorithm", [ppo, dqn])
def test_a_runs_config_or_state_gets_the_loop_that_it_was_chosen_for(chosen, algorithm, env):
    first = chosen(algorithm, env=env, steps=10**6)
    again = chosen(algorithm, env=env, steps=10**6, config=first.config)
    assert (again.config, again.described["loop"]) == (first.config, first.described["loop"])

    state = algorithm.init(jax.random.key(0), jaxrl.envs.spec_of(env), first.config)
    state = state.replace(updates=np.int32(first.config.decay_updates))
    later = chosen(algorithm, env=env, steps=10**6, state=state)
    assert later.described["loop"] == first.described["loop"] | {"warmup": 0}
    assert "at its lowest" in later.notes[-1]


@pytest.mark.parametrize("steps", [300, 1000, 10**5])
@pytest.mark.parametrize("given", [{"minibatches": 128}, {"memory": "gru", "sequence_steps": 48}])
def test_a_chosen_rollout_holds_the_minibatches_and_sequences_that_you_give(chosen, given, steps):
    setup = chosen(ppo, env=Counting, steps=steps, config=given)
    sequences, rest = divmod(setup.config.rollout_steps, given.get("sequence_steps", 1))
    assert rest == 0
    assert sequences * setup.num_envs >= setup.config.minibatches
