import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl import Box, Discrete, Spec
from jaxrl.algorithms import dqn
from jaxrl.networks import MLP


def test_a_config_is_frozen_and_replace_checks_again():
    with pytest.raises(dataclasses.FrozenInstanceError):
        dqn.Config().discount = 0.5
    with pytest.raises(ValueError, match="discount must be at most 1"):
        dqn.Config().replace(discount=2)


def test_a_config_reads_as_it_is_typed_also_when_it_holds_arrays():
    config = dqn.Config(discount=0.9, optimizer=functools.partial(optax.adam, eps=1e-5))
    for shown in (config, jax.tree.map(jnp.asarray, config)):
        assert repr(shown).startswith("dqn.Config(learning_rate=0.001, decay_updates=None, ")
        assert "discount=0.9, " in repr(shown)
        assert "optimizer=partial(adam, eps=1e-05), hidden=(64, 64), " in repr(shown)


def test_checks_do_not_get_in_the_way_of_jax():
    assert jax.tree.map(lambda x: -x, dqn.Config()).discount == -0.99
    assert jax.tree.map(lambda _: None, dqn.Config()).discount is None
    swept = jax.vmap(lambda rate: dqn.Config(learning_rate=rate))(jnp.array([0.25, 0.5]))
    assert swept.learning_rate.tolist() == [0.25, 0.5]


def test_static_parts_that_are_built_again_do_not_retrace():
    traces = []
    traced = jax.jit(lambda config, spec: traces.append(None))

    def call(decay=0.9, high=1.0, keys="ab"):
        optimizer = functools.partial(optax.rmsprop, decay=decay)
        config = dqn.Config(hidden=[8, 8], optimizer=optimizer, network=MLP([4], 2))
        traced(config, Spec({key: Box(0, [high, 2]) for key in keys}, Discrete(2)))
        return len(traces)

    assert [call(), call(), call(keys="ba"), call(decay=0.5), call(high=3.0)] == [1, 1, 1, 2, 3]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Box(1, 0), "low must not exceed high"),
        (lambda: Box(np.nan, 0), "low must not exceed high"),
        (lambda: Box([0, 0], 1, (3,)), r"low has shape \(2,\), not \(3,\)"),
        (lambda: dqn.Config(hidden=np.ones(2, int)), "hidden is static, so it cannot be an array"),
        (lambda: Discrete(0), "n must be at least 1"),
        (lambda: Spec((4,), Discrete(2)), "observation must be a jaxrl Box or Discrete"),
        (lambda: Spec(Discrete(2), 2), "action must be a jaxrl Box or Discrete"),
        (lambda: Spec(Discrete(2), Box(0, 1), masked=True), "masked needs Discrete actions"),
    ],
)
def test_a_bad_space_or_static_field_is_refused(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
