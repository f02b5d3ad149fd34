"""Replacing a loss: by `overrides`, by assignment, in a namespace, and in a module of one's own."""

import ast
import functools
import inspect
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.algorithms import BUILT_IN, dqn, ppo, sac
from tests import probes
from tests.datasets import tiny_case
from tests.helpers import (
    TINY,
    TINY_PPO,
    TINY_SAC,
    assert_identical,
    random_batch,
    start_loop,
    train,
    vector_spec,
)


def motionless(params, state, batch, dropout_key):
    loss, metrics = dqn.loss(params, state, batch, dropout_key)
    return 0 * loss, metrics | {"mine": jnp.float32(7)}


def has_learned(run):
    return bool(optax.tree.norm(run.state.optimizer_state[0].mu))


def trace_update(algorithm, config, spec, batch):
    state = jax.eval_shape(algorithm.init, jax.random.key(0), spec, config)
    return jax.eval_shape(algorithm.update, state, batch)


@pytest.mark.tiers(quick=4)
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_public_loss_can_be_overridden_and_update_calls_it(name):
    algorithm, called = BUILT_IN[name], set()
    allowed = re.findall(r"`(\w+)`", algorithm.Config.__doc__.partition("overrides:")[2])
    assert {own for own in algorithm.__all__ if own.endswith("loss")} <= set(allowed)

    def spy(own):
        return lambda *arguments: called.add(own) or getattr(algorithm, own)(*arguments)

    changes = {"learn_value": True} if algorithm is sac else {}
    config, spec, batch = tiny_case(name, overrides={own: spy(own) for own in allowed}, **changes)
    trace_update(algorithm, config, spec, batch)
    assert called == set(allowed)


@pytest.mark.slow
def test_an_override_trains_is_logged_and_belongs_to_its_saved_run(tmp_path):
    config = TINY.replace(overrides={"loss": motionless})
    assert jax.tree.structure(config) == jax.tree.structure(
        TINY.replace(overrides={"loss": motionless})
    )
    assert repr(config).endswith("overrides={'loss': motionless})")
    run = train(config=config, out=tmp_path, eval_episodes=0)
    assert (has_learned(train()), has_learned(run), run.latest[0]["training/mine"]) == (
        True,
        False,
        7,
    )
    with pytest.raises(ValueError, match=r"overrides was \(loss=motionless\), and is now None"):
        train(out=tmp_path)
    assert_identical(jaxrl.load(tmp_path, config=config).state, run.state)


def test_ppos_loss_sees_each_row_with_its_own_reward_and_next_observation():
    def mismatch(params, state, rows, dropout_key):
        loss, metrics = ppo.loss(params, state, rows, dropout_key)
        gaps = (
            rows.next_inputs - rows.next_observation,
            rows.inputs[:, 0] + 10 - rows.next_inputs[:, 0],
        )
        return loss, metrics | {"gap": optax.tree.norm((gaps, rows.reward - rows.inputs[:, 0]))}

    spec, seen = vector_spec(1, 2), np.arange(8, dtype=np.float32)[:, None]
    batch = random_batch(spec, 8).replace(observation=seen, next_observation=seen + 10)
    batch = batch.replace(reward=seen[:, 0], log_prob=np.zeros(8), extras={"not rows": 1})
    config = TINY_PPO.replace(normalize_observations=False, overrides={"loss": mismatch})
    gap = jax.jit(lambda key: ppo.update(ppo.init(key, spec, config), batch)[1]["gap"])
    assert gap(jax.random.key(0)) == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"actor_los": print}, "did you mean 'actor_loss'"),
        ({"actor_loss": 3}, "must map names to functions"),
        (print, "must map names to functions"),
        ({"value_loss": print}, "needs learn_value=True"),
        ({"critic_target": lambda state: 0}, r"must take \(state, batch, noise\)"),
        ({"critic_target": lambda *_: jnp.zeros((4, 1))}, r"return array\[4\].*got array\[4, 1\]"),
        ({"critic_loss": lambda *_: jnp.float32(0)}, r"\('scalar', 'array\[4\]'\).*got scalar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_override_is_named(overrides, message):
    _, spec, batch = tiny_case("sac")
    with pytest.raises((TypeError, ValueError), match=message):
        trace_update(sac, TINY_SAC.replace(overrides=overrides), spec, batch)


@pytest.mark.parametrize("update", [sac.update, functools.partial(sac.update)])
def test_a_namespace_whose_loss_would_be_passed_over_is_refused(update):
    copy = types.SimpleNamespace(
        **vars(sac) | {"update": update, "actor_loss": jax.jit(sac.actor_loss)}
    )
    jaxrl.loops.Online(copy, "Pendulum-v1")
    copy.actor_loss = print
    with pytest.raises(
        TypeError, match=r"actor_loss would have no effect.*overrides=\{'actor_loss'"
    ):
        jaxrl.train(copy, env="Pendulum-v1", steps=1)


def test_a_loss_under_a_name_that_is_never_called_or_in_the_wrong_setting_is_told_of():
    with pytest.raises(TypeError, match="actor_loss would have no effect"):
        jaxrl.loops.Online(types.SimpleNamespace(**vars(ppo), actor_loss=print), "CartPole-v1")
    with pytest.raises(TypeError, match="to replace the whole loss, pass overrides"):
        dqn.Config(loss=motionless)


def test_an_override_does_not_validate_a_subclass_while_it_is_traced():
    class Config(dqn.Config):
        def validate(self):
            assert self.epsilon_end <= self.epsilon_start

    _, spec, batch = tiny_case("dqn")
    assert "mine" in trace_update(dqn, Config(overrides={"loss": motionless}), spec, batch)[1]


@pytest.mark.slow  # Like the next, it drops the programs that other tests have compiled.
def test_assigning_to_a_module_takes_effect_and_so_does_putting_it_back(tmp_path, monkeypatch):
    options, built_in = {"eval_episodes": 0, "steps": 20}, dqn.loss
    assert has_learned(train(out=tmp_path, **options))
    with monkeypatch.context() as patch:
        patch.setattr(dqn, "loss", lambda *x: (0.0, built_in(*x)[1] | {"mine": jnp.float32(7)}))
        loop = jaxrl.loops.Online(dqn, "CartPole-v1")
        assert loop.run(start_loop(loop, TINY), 20)[1]["mine"] == 7
        assert not has_learned(train(**options))
        patch.setattr(dqn, "loss", lambda *x: built_in(*x))
        with pytest.raises(ValueError, match=r"assigned\.loss was None, and is now <lambda>"):
            train(out=tmp_path, **options)
    assert has_learned(train(**options))
    train(out=tmp_path, **options)


CELLS = """
def update(state, batch): return spy.update(state, batch)[0], {"loss": Helper().loss()}
class Helper:
    def loss(self): return inner()
@jax.jit
def inner(): return jnp.float32(WEIGHT) + TABLE["extra"] + jnp.asarray(ARRAY).sum()
WEIGHT, TABLE, ARRAY = 1, {"extra": 0}, np.zeros(3)
def override(*arguments):
    loss, metrics = dqn.loss(*arguments)
    return loss, metrics | {"loss": inner()}
"""


@pytest.mark.slow
@pytest.mark.parametrize("where", ["an algorithm", "an override"])
def test_a_helper_or_a_number_that_is_defined_again_takes_effect(where):
    exec(
        CELLS,
        cells := {
            "spy": probes.spy,
            "jax": jax,
            "jnp": jnp,
            "np": np,
            "dqn": dqn,
            "__name__": "notebook",
        },
    )
    names = dict(inspect.getmembers(probes.spy)) | {"update": cells["update"]}
    algorithm, config = types.SimpleNamespace(**names), None
    if where == "an override":
        algorithm, config = dqn, TINY.replace(overrides={"loss": cells["override"]})
    options = {"config": config, "steps": 5, "eval_every": 5, "eval_episodes": 0, "progress": False}
    options |= {"tuned": False, "adapt": False}
    edits = [
        "",
        "WEIGHT = 2",
        "TABLE['extra'] = 1",
        "ARRAY = np.eye(3)[0]",
        "inner = lambda: jnp.float32(5)",
    ]
    for value, cell in enumerate(edits, 1):
        exec(cell, cells)
        run = jaxrl.train(algorithm, env="CartPole-v1", **options)
        assert run.latest[0]["training/train_loss_mean"] == value


@pytest.mark.slow
def test_code_that_has_not_changed_is_not_compiled_again(compilations):
    options = {"config": TINY.replace(overrides={"loss": motionless}), "eval_episodes": 0}
    train(**options)
    compilations.clear()
    train(**options, seed=1)
    assert compilations == []


def unused_losses(algorithm):
    """Those of a module that no function in it names."""
    tree = ast.parse(inspect.getsource(algorithm))
    read = {x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)}
    return {name for name in vars(algorithm) if name.endswith("loss")} - read


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_algorithm_uses_all_its_losses(name, monkeypatch):
    assert unused_losses(BUILT_IN[name]) == set()
    monkeypatch.setitem(vars(BUILT_IN[name]), "spare_loss", sac.actor_loss)
    assert unused_losses(BUILT_IN[name]) == {"spare_loss"}
