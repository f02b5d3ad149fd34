"""Each check of the contract fails for an algorithm with the fault that it is about."""

import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from jaxrl.data import ReplayBuffer
from jaxrl.testing import CHECKS, check_algorithm
from tests.probes import Spy, spy

COUNT = itertools.count()


class Unequal(Spy.State):
    helper: object = struct.field(pytree_node=False, default=None)


class Boastful(Spy.Constant):
    def distribution(self, memory, timestep):
        return types.SimpleNamespace(log_prob=lambda action: -1.0)


class Hosted(Spy.Constant):
    def act(self, memory, key, timestep):
        return memory, jax.pure_callback(np.abs, jax.typeof(self.action), self.action), 0.0


def after(change):
    """An update that does the spy's, and then changes the state."""
    return {"update": lambda state, batch: (change(spy.update(state, batch)[0]), {})}


def twice(state):
    key = jax.random.fold_in(jax.random.key(0), state.updates)
    return state.replace(
        action=jax.random.randint(key, (), 0, 2) + jax.random.randint(key, (), 0, 2)
    )


def doubled(x):
    """A loop with a constant start and end, whose steps depend on the data."""
    return jax.lax.while_loop(lambda i: i < 9, lambda i: i + 1 + x**2, 0)


class Moody(ReplayBuffer):
    def ready(self, state):
        return state.size % 3 == 0


class Hasty(ReplayBuffer):
    def when_ready(self, state, count):
        return jnp.int32(1), 1


def on_host(state):
    return state.replace(updates=jax.pure_callback(np.negative, jax.typeof(state.updates), 1))


@jax.custom_batching.custom_vmap
def leaky(x):
    return x


leaky.def_vmap(lambda size, mapped, x: (x[::-1], True))
FAULTS = [
    ("init", {"init": lambda *x: spy.init(*x).replace(updates=next(COUNT))}),
    ("update", after(lambda state: state.replace(action=state.action + next(COUNT)))),
    ("update", {"update": lambda state, batch: (state, {})}),
    ("update", {"update": lambda state, batch: (spy.update(state, batch)[0], {"a": jnp.ones(2)})}),
    ("compiles_once", {"init": lambda *x: Unequal(**vars(spy.init(*x)), helper=object())}),
    ("compiles_once", after(on_host)),
    ("sweep", after(lambda s: s.replace(config=s.config.replace(scale=leaky(s.config.scale) / 2)))),
    ("keys", after(twice)),
    ("accelerators", after(on_host)),
    ("policy", {"policy": lambda state, explore: Boastful(0 * state.action)}),
    ("policy", {"policy": spy.policy}),  # It explores with the action 99.
    ("export", {"policy": lambda state, explore: Hosted(0 * state.action)}),
    ("resume", after(lambda s: s.replace(action=jax.pure_callback(tick, jax.typeof(s.action), 1)))),
    ("buffer", {"buffer": lambda config, spec: Hasty(10, 7)}),
    ("scanned", after(lambda s: jax.lax.cond(s.updates > 3, lambda: twice(s), lambda: s))),
    ("scanned", after(lambda s: jax.lax.fori_loop(0, s.updates, lambda _, s: twice(s), s))),
    ("scanned", after(lambda s: s.replace(action=doubled(s.action)))),
    ("scanned", {"buffer": lambda config, spec: Moody(10, 1)}),
]


def tick(_):
    return np.int32(next(COUNT))


def changed(**faults):
    names = {name: getattr(spy, name) for name in ("Config", "init", "update", "buffer")}
    names["policy"] = lambda state, explore: spy.policy(state)
    return types.SimpleNamespace(**names | faults)


@pytest.mark.slow
def test_an_algorithm_that_is_not_made_of_our_classes_passes():
    check_algorithm(changed(), env="CartPole-v1", strict=True)
    assert {check for check, _ in FAULTS} == set(CHECKS)


@pytest.mark.slow
@pytest.mark.parametrize(("check", "faults"), FAULTS, ids=[check for check, _ in FAULTS])
def test_a_fault_is_found(check, faults):
    with pytest.raises(AssertionError, match=f"the check '{check}' failed"):
        check_algorithm(changed(**faults), env="CartPole-v1", checks=[check], strict=True)


def test_a_branch_only_warns_unless_strict():
    with pytest.warns(RuntimeWarning, match="'scanned' failed(.|\n)*for CUDA has cond"):
        check_algorithm(changed(**FAULTS[-4][1]), env="CartPole-v1", checks=["scanned"])
