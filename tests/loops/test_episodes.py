import asyncio
import dataclasses

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl import async_run_episode, run_episode
from jaxrl.data import Trajectory
from jaxrl.envs import TimeLimit
from jaxrl.loops.policies import RandomPolicy
from tests import probes
from tests.gym_probes import Counter, counters

MASKED = jaxrl.Spec(jaxrl.Box(0, np.inf, (2,)), jaxrl.Discrete(3), masked=True)


class Remote(Counter):
    """Lets other tasks run at each step, and notes the order."""

    def __init__(self, name=0, log=None, **options):
        super().__init__(**options)
        self.name, self.log = name, [] if log is None else log

    async def step(self, action):
        self.log.append(self.name)
        await asyncio.sleep(0)
        return super().step(action)


@pytest.fixture(params=["blocking", "async with a plain step", "async"])
def play(request):
    def play(policy, env_options, **options):
        if request.param == "blocking":
            return run_episode(Counter(**env_options), policy, **options)
        cls = Remote if request.param == "async" else Counter
        return asyncio.run(async_run_episode(cls(**env_options), policy, **options))

    return play


def test_each_step_has_its_id_number_mask_and_log_probability(play):
    options = {"length": 30, "terminates": True, "masked": True}
    trajectory = play(RandomPolicy(MASKED), options, mdp_id="a-7")
    assert len(trajectory) == 30
    for t, step in enumerate(trajectory):
        assert (step.mdp_id, step.sequence_number, step.reward, step.info) == (
            "a-7",
            t,
            t + 1,
            None,
        )
        assert (step.observation[1], step.next_observation[1]) == (t, t + 1)
        assert (step.terminated, step.truncated) == (t == 29, False)
        assert (step.mask.argmin(), step.next_mask.argmin()) == (t % 3, (t + 1) % 3)
        assert step.mask[step.action]
        assert step.log_prob == pytest.approx(np.log(0.5))
    assert len(set(trajectory.transitions.action[::3])) == 2


@pytest.mark.parametrize(("max_steps", "length"), [(1, 1), (5, 5), (6, 6), (7, 6)])
def test_max_steps_is_exact_and_a_cut_is_not_a_termination(play, max_steps, length):
    trajectory = play(lambda _: 0, {"length": 6, "terminates": True}, max_steps=max_steps)
    rows = trajectory.transitions
    assert rows.terminated.tolist() == [False] * (length - 1) + [length == 6]
    assert rows.truncated.tolist() == [False] * (length - 1) + [max_steps <= 6]


def test_hooks_see_each_step_and_then_the_whole_and_info_is_kept_as_it_was(play):
    seen = []
    hooks = {"post_step": seen.append, "post_episode": seen.append}
    trajectory = play(lambda _: 0, {}, fill_info=True, **hooks)
    assert seen == [*trajectory, trajectory]
    assert [step.info["place"][1] for step in trajectory] == [1, 2, 3]


def test_async_episodes_take_turns():
    async def both():
        return await asyncio.gather(
            *(async_run_episode(Remote(i, log), lambda _: 0, mdp_id=i) for i in (0, 1))
        )

    log = []
    assert [trajectory[0].mdp_id for trajectory in asyncio.run(both())] == [0, 1]
    assert log == [0, 1] * 3


def test_an_env_that_it_made_is_closed_even_if_that_needs_awaiting():
    class Lingering(Remote):
        async def close(self):
            super().close()

    env = Lingering()
    asyncio.run(async_run_episode(lambda: env, lambda _: 0))
    assert env.closed == 1


@pytest.mark.parametrize(
    ("action", "message"), [(7, "action is 7, which is outside"), (None, "must be a number")]
)
def test_a_bad_action_is_named(action, message):
    for env in (Counter(), "CartPole-v1"):
        with pytest.raises((TypeError, ValueError), match=message):
            run_episode(env, lambda _: action)


def test_a_policy_keeps_its_memory_and_sees_the_last_reward():
    space = spaces.Box(0, 9, (1,))
    for env in (Counter(action_space=space), TimeLimit(probes.Counter(jaxrl.Box(0, 9, (1,))), 3)):
        actions = run_episode(env, probes.StepCounting()).transitions.action
        np.testing.assert_allclose(actions.ravel(), [0, 1.01, 2.02], rtol=1e-6)


def test_a_plain_function_is_called_at_every_step_and_claims_no_probability():
    actions = iter([2, 0, 1])
    trajectory = run_episode(Counter(), lambda _: next(actions))
    assert trajectory.transitions.action.tolist() == [2, 0, 1]
    assert trajectory.transitions.log_prob is None


def test_a_functional_env_gives_its_agents_masks_and_extras():
    env = TimeLimit(probes.Team(), 4)
    trajectory = run_episode(env, RandomPolicy(env.spec), fill_info=True)
    assert all(step.info == {"legal": True} for step in trajectory)
    assert trajectory.transitions.observation["image"].shape == (4, 2, 2, 3, 1)
    assert trajectory.discounted_return() == 4


@pytest.mark.parametrize("backend", ["jax", "gymnasium"])
def test_the_key_and_the_id_decide_the_episode(backend):
    def start(**options):
        env = jaxrl.envs.make("CartPole-v1", backend)
        return run_episode(env, lambda _: 0, max_steps=1, **options)[0].observation[0]

    others = [{"mdp_id": 1}, {"mdp_id": "1"}, {"mdp_id": 2**32}, {"key": jax.random.key(1)}]
    assert len({start(), start(), *(start(**options) for options in others)}) == 5


def test_an_env_that_it_made_is_closed_even_if_it_raises():
    env = Counter(fails_at=1)
    with pytest.raises(ZeroDivisionError):
        run_episode(lambda: env, lambda _: 0)
    assert env.closed == 1


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Remote(), {}, "use jaxrl.async_run_episode"),
        (counters("sync", "SameStep"), {}, "not a vector env"),
        (Counter(), {"max_steps": 0}, "max_steps must be at least 1"),
        (Counter(), {"key": 3}, "key must come from jax.random.key"),
        (Counter(), {"mdp_id": 0.5}, "mdp_id must be an integer or a string"),
        (Counter(), {"post_step": asyncio.sleep}, "post_step must be a plain function"),
        (Counter(), {"render": "human"}, "render must be True, False or a function"),
        (gymnasium.make("CartPole-v1"), {"render": True}, "render_mode='rgb_array'"),
        (probes.OneState(), {"render": print}, r"give it a method render\(state\)"),
    ],
)
def test_bad_arguments_are_named(env, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_episode(env, lambda _: 0, **options)


class TestTrajectory:
    @pytest.fixture
    def trajectory(self):
        return run_episode(Counter(), lambda _: 0)  # Its rewards are 1, 2 and 3.

    def test_returns_are_discounted(self, trajectory):
        assert trajectory.discounted_return() == 6
        assert trajectory.discounted_return([0, 0.5]).tolist() == [1, 2.75]
        assert trajectory.returns_to_go(0.5).tolist() == [2.75, 3.5, 3]
        assert trajectory[1:].discounted_return(0.5) == 3.5
        with pytest.raises(ValueError, match="discount must be at most 1"):
            trajectory.discounted_return(2)
        with pytest.raises(ValueError, match="has no steps"):
            Trajectory().discounted_return()

    def test_the_first_step_fixes_the_optional_fields(self, trajectory):
        with pytest.raises(ValueError, match="of steps 0 and 3, only one has log_prob"):
            trajectory.append(dataclasses.replace(trajectory[0], log_prob=0.0))
