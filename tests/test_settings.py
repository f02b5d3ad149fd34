import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl import Box, Discrete, Settings, Spec, setting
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
        assert "optimizer=partial(adam, eps=1e-05), convolutions=None, " in repr(shown)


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


def even(name, value):
    if value % 2:
        raise ValueError(f"{name} must be even")


class Mine(Settings):
    """My settings."""

    rate: float = setting(0.5, "How fast.", above=0, high=1)
    limit: "float | None" = setting(None, "How far.", low=0)
    period: int = setting(2, "How often.", low=1, check=even)
    sizes: tuple[int, ...] = setting((4,), "How large.", low=1, static=True)
    switch: bool = setting(True, "Whether.", static=True)
    kind: Literal["a", "b"] | Callable[[], None] = setting("a", "Which.", static=True)
    function: Callable[[], None] = setting(print, "What.", static=True)
    betas: tuple[float, float] = setting((0.9, 0.99), "Two.", low=0, high=1)
    plain: float = 1.0


def test_a_declared_setting_is_documented_and_is_a_leaf_unless_it_is_static():
    assert Mine.__doc__.startswith("My settings.\n\nAttributes:\n    rate: How fast.\n    limit:")
    mine = Mine(rate=np.array([0.1, 1]), limit=3, sizes=[1, 2], kind=print, plain="unchecked")
    assert (len(jax.tree.leaves(mine)), mine.sizes) == (6, (1, 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rate": 0}, "rate must be above 0"),
        ({"rate": np.array([0.5, 2])}, "rate must be at most 1"),
        ({"rate": None}, "rate must be a number"),
        ({"limit": -1}, "limit must be at least 0"),
        ({"period": 2.0}, "period must be an integer"),
        ({"period": 3}, "period must be even"),
        ({"sizes": 4}, "sizes must be a tuple"),
        ({"sizes": (4, 0)}, "each of sizes must be at least 1"),
        ({"sizes": (True,)}, "each of sizes must be an integer"),
        ({"betas": (0.5, 2)}, "each of betas must be at most 1"),
        ({"switch": "no"}, "switch must be one of True, False"),
        ({"kind": "c"}, "kind, unless it is a function, must be one of 'a', 'b'"),
        ({"function": "print"}, "function must be a function"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_declared_setting_is_checked_by_its_type_and_range(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Mine(**changes)


def test_a_subclass_keeps_its_parents_checks_unless_it_puts_others_in_their_place():
    class Defaults(dqn.Config):
        discount: float = 0.9

    class Wider(dqn.Config):
        discount: float = setting(0.9, "γ.", high=2)

    class Unchecked(dqn.Config):
        def validate(self):
            pass

    assert Wider(discount=1.5).discount == Unchecked(discount=1.5).discount == 1.5
    for kind, changes in [(Defaults, {"discount": 1.5}), (Wider, {"epsilon_end": 1.5})]:
        with pytest.raises(ValueError, match="must be at most 1"):
            kind(**changes)
