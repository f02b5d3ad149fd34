"""The gymnax adapter. `make test-gymnax` installs what these need."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.envs import check_env, from_gymnax
from tests.helpers import assert_close, assert_identical, train

KEY = jax.random.key(0)


@pytest.fixture
def gymnax():
    return pytest.importorskip("gymnax")


@pytest.mark.parametrize(
    "id", ["CartPole-v1", "Pendulum-v1", "Breakout-MinAtar", "Catch-bsuite", "SimpleBandit-bsuite"]
)
def test_it_passes_the_check(gymnax, id):
    check_env(from_gymnax(id), steps=30)


def test_rows_are_gymnaxs_with_the_true_last_observation(gymnax):
    env = from_gymnax("CartPole-v1", max_steps_in_episode=4)
    rows = jaxrl.loops.rollout(env, lambda _: 1, length=8, key=KEY)
    assert rows.truncated.ravel().tolist() == [False, False, False, True] * 2
    assert not rows.terminated.any()
    step = jax.vmap(lambda state: jaxrl.envs.CartPole().step(KEY, state, 1)[0])
    assert_close(rows.next_observation[:, 0], step(rows.observation[:, 0]))


def test_its_parameters_can_be_swept(gymnax):
    def length(force):
        env = from_gymnax("CartPole-v1", force_mag=force)
        return jaxrl.evaluate(env, lambda _: 1, episodes=4).lengths.mean()

    weak, strong = jax.vmap(length)(jnp.array([1.0, 10.0]))
    assert weak > 1.5 * strong


def test_a_run_in_it_resumes(gymnax, tmp_path):
    train(env=from_gymnax("CartPole-v1"), out=tmp_path)
    run = train(env=from_gymnax("CartPole-v1"), out=tmp_path, steps=300)
    assert "on CartPole-v1" in repr(run)
    assert_identical(jaxrl.load(tmp_path, env=run.env).state, run.state)
    with pytest.raises(ValueError, match="other settings"):
        train(env=from_gymnax("CartPole-v1", gravity=1.0), out=tmp_path)


def test_an_env_that_was_not_adapted_is_refused(gymnax):
    with pytest.raises(TypeError, match=r"pass jaxrl.envs.from_gymnax\(env\)"):
        jaxrl.evaluate(gymnax.make("CartPole-v1")[0], lambda _: 0)


def test_an_old_gymnax_is_refused():
    old = types.SimpleNamespace(default_params=(), action_space=lambda params: np.zeros(2))
    with pytest.raises(ValueError, match=r"install 'gymnax>=1\.1'"):
        from_gymnax(old)
