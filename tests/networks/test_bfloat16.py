"""The default networks with `compute_dtype="bfloat16"`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl._helpers.programs import LoweredProgram
from jaxrl.algorithms import BUILT_IN, dqn
from jaxrl.testing import _Case
from tests.algorithms.test_contract import CASES
from tests.helpers import TINY, assert_identical, random_batch, train


def product_dtypes(function, *arguments):
    products = ("stablehlo.dot_general", "stablehlo.convolution")
    operations = LoweredProgram(function, *arguments).operations()
    return [str(op.operands[0].type.element_type) for op in operations if op.name in products]


@pytest.mark.tiers(quick=1, ci=3)
@pytest.mark.parametrize("name", [*dict.fromkeys(["dqn", "decision_transformer", "bc", *BUILT_IN])])
def test_an_update_has_bfloat16_products_and_float32_weights(name):
    own = CASES[name]
    for dtype in ("float32", "bfloat16"):
        case = _Case(own.algorithm, own.config.replace(compute_dtype=dtype), own.env, own.data)
        loop = case.loop()
        carry = case.carry(loop) if own.data else jax.eval_shape(case.carry, loop)
        assert {leaf.dtype for leaf in jax.tree.leaves(carry.state.params)} == {np.dtype("float32")}
        assert ("bf16" in product_dtypes(loop.run, carry, 9)) == (dtype == "bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("space", [jaxrl.Box(-9, 9, (5,)), jaxrl.Box(0, 255, (36, 36), np.uint8)])
def test_values_are_near_those_in_float32_and_are_not_rounded_to_bfloat16(space):
    spec, key = jaxrl.Spec(space, jaxrl.Discrete(3)), jax.random.key(0)
    whole, half = (
        dqn.init(key, spec, TINY.replace(compute_dtype=dtype)) for dtype in ("float32", "bfloat16")
    )
    assert_identical(half.params, whole.params)
    observation = random_batch(spec, 16).observation
    exact, rough = (jax.jit(dqn.q_values)(state, observation) for state in (whole, half))
    np.testing.assert_allclose(rough, exact, atol=0.01)
    assert (rough != exact).any()
    assert (rough != rough.astype(jnp.bfloat16)).any()
    assert product_dtypes(dqn.q_values, half, observation).count("f32") == 1


@pytest.mark.slow
def test_a_run_keeps_the_setting(tmp_path):
    run = train(config=TINY.replace(compute_dtype="bfloat16"), out=tmp_path)
    assert not run.failed
    assert jaxrl.load(tmp_path).config.compute_dtype == "bfloat16"
