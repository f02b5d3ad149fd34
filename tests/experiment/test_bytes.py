"""Observations of uint8 that are codes, and not pixels."""

import functools
import pathlib
import shutil

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import BUILT_IN, dqn, ppo
from jaxrl.algorithms.parts import Preprocessor
from tests.gym_probes import Codes
from tests.helpers import ONLY_DISCRETE, TINY, TINY_CONFIGS, assert_close

# From before `divide_bytes`, and before `action_masks()` was read.
SAMPLE = pathlib.Path(__file__).parents[1] / "samples" / "run-v1-codes"
SAMPLE_ODDS = [0.33279315, 0.32975325, 0.33745363]
QUICK = {"steps": 256, "eval_episodes": 0, "progress": False}


def odds(policy):
    shown = jaxrl.TimeStep(np.uint8([[2, 9], [4, 7]]))
    return policy.distribution((), shown).probs


@pytest.mark.slow
def test_with_no_config_codes_are_learned_from_as_floats_are(tmp_path):
    run = jaxrl.train(ppo, env=Codes, out=tmp_path, **QUICK)
    floats = jaxrl.train(ppo, env=functools.partial(Codes, np.float32), **QUICK)
    assert run.state.updates.all()
    assert_close(run.state.params, floats.state.params)
    assert_close(odds(jaxrl.load(tmp_path).policy(explore=True)), odds(floats.policy(explore=True)))


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_algorithm_can_read_them_as_numbers(name):
    algorithm = BUILT_IN[name]
    actions = jaxrl.Discrete(2) if name in ONLY_DISCRETE else jaxrl.Box(-1, 1, (1,))
    spec = jaxrl.Spec(jaxrl.Box(0, 10, (2, 2), np.uint8), actions)
    options = {"target_return": 1.0} if name == "decision_transformer" else {}

    def divides(divide_bytes):
        config, key = TINY_CONFIGS[name].replace(divide_bytes=divide_bytes), jax.random.key(0)

        def act(state, observation):
            policy = algorithm.policy(state, **options)
            return policy.act(policy.initial_memory(), key, jaxrl.TimeStep(observation))

        state = jax.eval_shape(lambda: algorithm.init(key, spec, config))
        return " 255.0" in str(jax.make_jaxpr(act)(state, np.ones((2, 2), np.uint8)))

    assert (divides(True), divides("auto")) == (True, False)


@pytest.mark.parametrize(
    ("high", "shape", "as_they_come", "standardized"),
    [
        (255, (7, 7, 3), True, True),
        (10, (40, 40), True, True),
        (255, (128,), False, True),
        (255, (28, 28, 1), False, True),
        (255, (4, 84, 84), False, False),
    ],
)
def test_the_space_decides(high, shape, as_they_come, standardized):
    spec = jaxrl.Spec(jaxrl.Box(0, high, shape, np.uint8), jaxrl.Discrete(2))
    configs = dqn.Config(normalize_observations=False), dqn.Config()
    read = [Preprocessor.of(spec, config).spec.observation for config in configs]
    assert [space.dtype == np.float32 for space in read] == [as_they_come, standardized]


@pytest.mark.slow
def test_a_run_from_before_acts_as_it_did_and_the_same_call_resumes_it(tmp_path):
    out = shutil.copytree(SAMPLE, tmp_path / "run")
    np.testing.assert_allclose(odds(jaxrl.load(out).policy(explore=True)), SAMPLE_ODDS, rtol=1e-5)
    with pytest.warns(RuntimeWarning, match="the run began without them"):
        run = jaxrl.train(ppo, env=Codes, out=out, **QUICK | {"steps": 384})
    assert (run.steps, run.config.divide_bytes) == (384, True)
    assert jaxrl.train(ppo, env=Codes, state=run.state, **QUICK).state.spec.masked


@pytest.mark.slow
def test_a_state_keeps_its_scale_under_a_config_of_ones_own():
    options = QUICK | {"env": Codes, "steps": 8}
    state = jaxrl.train(dqn, config=TINY.replace(divide_bytes=True), **options).state
    assert jaxrl.train(dqn, config=TINY, state=state, **options).config.divide_bytes is True
    with pytest.raises(ValueError, match="read in another way"):
        jaxrl.train(dqn, config=TINY.replace(divide_bytes=False), state=state, **options)
