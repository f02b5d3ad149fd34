"""From one run to the next: resuming in memory, trained states, prefilled replay, and export."""

import copy
import subprocess
import sys

import gymnasium
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import bc, dqn, sac
from jaxrl.loops import prefill
from tests import probes
from tests.datasets import random_episodes
from tests.helpers import (
    TINY,
    TINY_BC,
    TINY_SAC,
    assert_identical,
    member,
    start_loop,
    timeless,
    train,
)

CARTPOLE = jaxrl.envs.make("CartPole-v1").spec
DATA = random_episodes(CARTPOLE, [9, 4, 7])


class TestResume:
    @pytest.mark.slow
    def test_it_goes_on_in_place_and_may_move_to_a_folder(self, tmp_path):
        whole, run = train(steps=500), train(steps=100)
        assert run.resume(steps=200) is run
        run.resume(out=tmp_path / "a").resume(steps=300).resume(steps=400, out=tmp_path / "b")
        assert (jaxrl.load(tmp_path / "a").steps, run.out) == (300, tmp_path / "b")
        loaded = jaxrl.load(tmp_path / "b").resume(steps=500, progress=False)
        assert_identical(loaded.state, whole.state)
        np.testing.assert_equal(timeless(jaxrl.load(run.out).history), timeless(whole.history))

    @pytest.mark.slow
    def test_other_settings_and_parts_of_a_run_are_refused(self):
        run = train(seeds=2)
        with pytest.raises(ValueError, match=r"config.discount was 0.99, and is now 0.5"):
            run.resume(steps=300, config=TINY.replace(discount=0.5))
        with pytest.raises(TypeError, match="did you mean 'steps'"):
            run.resume(step=300)
        with pytest.raises(ValueError, match="only a whole run"):
            run.select(seed=0).resume(steps=300)
        copy.copy(run).resume(steps=400)
        assert_identical(run.resume(steps=300).state, train(seeds=2, steps=300).state)

    @pytest.mark.slow
    def test_a_loaded_run_on_data_needs_its_data(self, tmp_path):
        options = {"env": None, "data": DATA, "held_out": 0.3}
        train(steps=5, out=tmp_path, **options)
        with pytest.raises(TypeError, match="data is needed again"):
            jaxrl.load(tmp_path).resume(steps=9)
        run = jaxrl.load(tmp_path).resume(steps=9, data=DATA, progress=False)
        assert_identical(run.state, train(steps=9, **options).state)


class TestStartingFromAState:
    @pytest.mark.slow
    @pytest.mark.tiers(ci=1)
    @pytest.mark.parametrize("env", ["CartPole-v1", lambda: gymnasium.make("CartPole-v1")])
    def test_offline_training_continues_online(self, env):
        offline = train(env=env, data=DATA, steps=10, eval_episodes=0)
        options = {"env": env, "state": offline.state, "steps": 3, "eval_episodes": 0}
        frozen = train(config=TINY.replace(learning_rate=0), seeds=2, prefill=DATA, **options)
        assert_identical(member(frozen.state.params, 1), member(offline.state.params, 0))
        assert frozen.state.updates.tolist() == [13, 13]  # Replay was ready from the first step.
        assert len(np.unique(jax.random.key_data(frozen.state.key), axis=0)) == 2
        with pytest.warns(RuntimeWarning, match="the run ended before its first update"):
            bare = train(config=None, **options | {"state": member(offline.state, 0)})
        assert (bare.config, bare.state.updates.tolist()) == (TINY, [10])

    @pytest.mark.slow
    def test_it_keeps_the_statistics_that_it_learned_with(self):
        first = jaxrl.train(bc, data=DATA, config=TINY_BC, steps=2, progress=False)
        second = jaxrl.train(bc, data=DATA[:1], state=first.state, steps=2, progress=False)
        assert_identical(second.state.preprocessor.normalizer, first.state.preprocessor.normalizer)
        assert second.state.updates.tolist() == [4]

    def test_the_folder_knows_where_its_run_came_from(self, tmp_path):
        state = train().state
        whole = train(state=state, prefill=DATA, steps=300)
        train(state=state, prefill=DATA, out=tmp_path)
        with pytest.raises(ValueError, match="prefill was '"):
            train(state=state, prefill=DATA[:2], out=tmp_path)
        assert_identical(train(steps=300, out=tmp_path).state, whole.state)

    def test_what_does_not_fit_is_refused(self):
        state = train(seeds=2).state
        for options, message in [
            ({"state": state, "seeds": 3}, "state has 2 members, but seeds is 3"),
            ({"state": state, "seeds": 2, "config": TINY.replace(hidden=(9,))}, "state.params"),
            ({"state": state, "env": "Acrobot-v1"}, "state was made for"),
            ({"state": train()}, "such as run.state"),
            ({"state": bc.init(jax.random.key(0), CARTPOLE, TINY_BC)}, "another algorithm's"),
            ({"prefill": DATA, "env": "Acrobot-v1"}, "prefill does not fit env"),
            ({"prefill": DATA, "config": TINY.replace(buffer_size=19)}, "takes 20 rows"),
            ({"prefill": DATA, "config": TINY.replace(replay="none")}, "needs a replay buffer"),
            ({"prefill": DATA, "data": DATA}, "prefill is for training in an env"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                train(**options)


@pytest.mark.tiers(quick=0, ci=1)
@pytest.mark.parametrize("num_envs", [3, 1])
def test_prefilled_windows_stay_within_their_episodes(num_envs):
    """The second episode was cut short, and its last next observation is not known."""
    env, lengths = probes.Counter(), [3, 5, 1, 2]
    observation = np.int32([(e, t) for e, length in enumerate(lengths) for t in range(length)])
    terminated = np.isin(np.arange(11), [2, 8, 10])
    data = jaxrl.data.Episodes.from_arrays(
        observation=observation,
        action=np.zeros(11, np.int32),
        reward=np.ones(11),
        terminated=terminated,
        lengths=lengths,
    )
    config = TINY.replace(n_step=3, discount=0.5)
    loop = jaxrl.loops.Online(dqn, env, num_envs=num_envs)
    carry = prefill.fill(loop, start_loop(loop, config), prefill.arranged(loop, config, data))
    carry, _ = loop.run(carry, 3 * num_envs)
    rows = dqn.buffer(config, env.spec).gather(carry.buffer, np.arange(10 + -10 % num_envs))

    assert set(map(tuple, rows.observation.tolist())) == {*map(tuple, observation)} - {(1, 4)}
    span = -np.log2(rows.discount)
    np.testing.assert_array_equal(rows.reward, 2 - 2 * rows.discount)
    np.testing.assert_array_equal(rows.next_observation[:, 0], rows.observation[:, 0])
    taken = rows.next_observation[:, 1] - rows.observation[:, 1] + rows.terminated
    np.testing.assert_array_equal(taken, span)
    assert span.max() == 3


class TestExport:
    @pytest.mark.slow
    def test_it_runs_where_jaxrl_cannot_be_imported(self, tmp_path):
        spec = jaxrl.Spec(jaxrl.Box(-np.inf, np.inf, (3,)), jaxrl.Box(2, 3, (2,)))
        data = random_episodes(spec, [20])
        policy = jaxrl.train(bc, data=data, config=TINY_BC, steps=3, progress=False).policy()
        jaxrl.export(policy, tmp_path / "policy.jax")
        np.save(tmp_path / "seen.npy", data.observation)
        program = (
            "import sys; sys.modules.update(jaxrl=None, flax=None, optax=None)\n"
            "import jax, numpy as np\n"
            "policy = jax.export.deserialize(bytearray(open('policy.jax', 'rb').read()))\n"
            "parts = np.split(np.load('seen.npy'), [1])\n"
            "np.save('done.npy', np.concatenate([policy.call(x, 0)[0] for x in parts]))"
        )
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
        expected = [jaxrl.Actor(policy)(observation) for observation in data.observation]
        np.testing.assert_allclose(np.load(tmp_path / "done.npy"), expected, rtol=1e-5)

    def test_an_exploring_policy_draws_by_row_and_by_seed(self):
        state = sac.init(jax.random.key(0), jaxrl.envs.make("Pendulum-v1").spec, TINY_SAC)
        exported, same = jaxrl.export(sac.policy(state, explore=True)), np.ones((4, 3), np.float32)
        first, again, other = (exported.call(same, seed)[0] for seed in (1, 1, 2))
        assert len(np.unique([first, again, other])) == 8

    def test_a_row_of_zeros_starts_an_episode(self):
        spec = jaxrl.Spec(jaxrl.Discrete(2), jaxrl.Box(0, 9, (1,)))
        with pytest.raises(TypeError, match="env is needed"):
            jaxrl.export(probes.StepCounting())
        exported = jaxrl.export(probes.StepCounting(), env=spec)
        memory, reward = np.zeros((2, 2), np.uint32), np.float32([0, 50])
        for _ in range(3):
            action, _, memory = exported.call(np.int32([0, 0]), 0, memory=memory, reward=reward)
            memory = memory.at[0].set(0)
        assert action.tolist() == [[0], [2.5]]
