"""NNX modules, which come in through Flax's bridge."""

import jax
import pytest

from jaxrl.algorithms import dqn
from tests.helpers import (
    RAW,
    TINY,
    assert_close,
    assert_dropout_only_in_updates,
    random_batch,
    vector_spec,
)

# NNX reads JAX's internals, so a new JAX can break its import: 0.12.2 does, for Flax 0.12.12.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

KEY, SPEC = jax.random.key(0), vector_spec(5, 3)


class Dropping(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.dropout = nnx.Linear(5, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, train):
        return self.linear(self.dropout(x, deterministic=not train))


class AlwaysDropping(Dropping):
    def __call__(self, x):
        return super().__call__(x, train=True)


def test_a_module_learns():
    network = nnx.bridge.to_linen(nnx.Linear, 5, 3)
    state, batch = dqn.init(KEY, SPEC, TINY.replace(network=network)), random_batch(SPEC, 4)
    later, first = jax.jit(dqn.update)(state, batch)
    assert jax.jit(dqn.update)(later, batch)[1]["loss"] < first["loss"]


@pytest.mark.slow
def test_dropout_is_on_in_updates_with_fresh_noise_and_off_when_acting():
    assert_dropout_only_in_updates(nnx.bridge.to_linen(Dropping), train=False)


@pytest.mark.parametrize("is_built", [True, False])
def test_one_without_the_bridge_is_told_of_it(is_built):
    with pytest.raises(TypeError, match=r"flax\.nnx\.bridge\.to_linen\(Linear, "):
        dqn.Config(network=nnx.Linear(5, 3, rngs=nnx.Rngs(0)) if is_built else nnx.Linear)


def test_one_that_always_drops_is_refused():
    with pytest.raises(ValueError, match="draws random numbers when acting"):
        dqn.init(KEY, SPEC, TINY.replace(network=nnx.bridge.to_linen(AlwaysDropping)))


class Normed(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.linear = (
            nnx.BatchNorm(5, momentum=0.5, rngs=rngs),
            nnx.Linear(5, 3, rngs=rngs),
        )

    def __call__(self, x, train):
        return self.linear(self.norm(x, use_running_average=not train))


def test_batch_norm_keeps_its_statistics():
    config, batch = TINY.replace(network=nnx.bridge.to_linen(Normed), **RAW), random_batch(SPEC, 4)
    state, _ = jax.jit(dqn.update)(dqn.init(KEY, SPEC, config), batch)
    expected = {"mean": batch.observation.mean(0) / 2, "var": (1 + batch.observation.var(0)) / 2}
    assert_close(state.params["batch_stats"]["norm"], expected)
