"""Chosen entries of `info` reach transitions, evaluations and the history."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import jaxrl
from jaxrl.algorithms import dqn
from jaxrl.loops import rollout
from tests.gym_probes import Counter
from tests.helpers import TINY

QUICK = {"config": TINY, "steps": 12, "eval_every": 12, "eval_episodes": 4, "progress": False}


class Telling(Counter):
    """Its cost is ten times the step, and absent at the first. Every other episode succeeds."""

    episodes = 0

    def step(self, action):
        seen, reward, terminated, truncated, _ = super().step(action)
        info = {"place": seen.copy(), "word": "hello"} | (
            {"cost": 10 * reward} if reward > 1 else {}
        )
        if truncated:
            self.episodes += 1
            info["is_success"] = self.episodes % 2 == 0
        return seen.copy(), reward, terminated, truncated, info


class Functional(jaxrl.Settings):
    spec = jaxrl.Spec(jaxrl.Box(0, 9, (1,)), jaxrl.Discrete(2))

    def reset(self, key):
        return jnp.float32(0), jaxrl.TimeStep(jnp.zeros(1))

    def step(self, key, state, action):
        extras = {"cost": 10 * (state + 1), "is_success": state == 2}
        return state + 1, jaxrl.TimeStep(state[None], 1.0, state == 2, extras=extras)


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
def test_they_become_extras(mode):
    env = SyncVectorEnv([Telling] * 2, autoreset_mode=mode) if mode else Telling()
    env = gymnasium.vector.VectorWrapper(env) if mode else env
    rows = rollout(env, lambda _: 0, length=5, info_keys=["cost", "place"])
    assert rows.extras["cost"][:, 0].tolist() == [0, 20, 30, 0, 20]
    np.testing.assert_array_equal(rows.extras["place"], rows.next_observation)
    data = jaxrl.collect(env, lambda _: 0, episodes=1, info_keys=["cost"])
    np.testing.assert_equal(data.extras, {"cost": [0, 20, 30]})


def test_an_evaluation_has_the_last_of_each_and_success_unasked():
    played = jaxrl.evaluate(Telling(), lambda _: 0, episodes=3, info_keys=["cost"])
    np.testing.assert_equal(played.info, {"cost": [30] * 3, "is_success": [0, 1, 0]})
    assert jaxrl.evaluate(Counter(), lambda _: 0, episodes=1).info == {}


def test_keys_that_cannot_serve():
    with pytest.warns(RuntimeWarning, match="'costs', which the env gave at no step.*cost"):
        jaxrl.evaluate(Telling(), lambda _: 0, episodes=1, info_keys=["costs"])
    with pytest.raises(ValueError, match=r"info\['word'\] is 'hello', but must be a number"):
        jaxrl.evaluate(Telling(), lambda _: 0, info_keys=["word"])
    with pytest.raises(ValueError, match="'costs', but the extras of env's steps have cost"):
        jaxrl.train(dqn, env=Functional(), info_keys=["costs"], **QUICK)
    with pytest.raises(TypeError, match="info_keys must be a list"):
        jaxrl.evaluate(Telling(), lambda _: 0, info_keys="cost")


@pytest.mark.slow
@pytest.mark.parametrize(("env", "success"), [(Telling, 0.5), (Functional(), 1)])
def test_they_reach_the_history_and_the_buffer(env, success, tmp_path):
    run = jaxrl.train(dqn, env=env, info_keys=["cost"], out=tmp_path, **QUICK)
    for row in (run.latest[0], jaxrl.load(tmp_path, env=env).resume(steps=24).latest[0]):
        for part in ("training", "evaluation"):
            assert (row[f"{part}/cost_mean"], row[f"{part}/is_success_mean"]) == (30, success)
    stored = np.load(next(tmp_path.glob("checkpoints/*/loop.npz")))["buffer.storage.packed"]
    assert [20, 30] in stored.view(np.float32)[0, 1:3].T.tolist()
