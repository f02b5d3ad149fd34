"""ReBRAC, CQL and Cal-QL against PyTorch, from the same weights, batches and noise."""

import jax
import numpy as np
import pytest

from jaxrl.algorithms import cql, rebrac
from jaxrl.data import Decision
from tests.parity.test_baselines import (
    ADAM,
    SHARED,
    assert_agree,
    draw,
    loaded,
    tensors,
    torch,
    transitions,
)
from tests.reference import conservative
from tests.reference.dqn import mlp


@pytest.mark.slow
def test_rebrac_over_50_updates():
    torch.manual_seed(0)
    networks = {name: conservative.NormedCritic(7, 32, 16, 1) for name in conservative.CRITICS}
    networks["actor"] = mlp(5, 32, 16, 2)
    penalties = {"actor_penalty": 0.3, "critic_penalty": 0.7}
    config = rebrac.Config(target_rate=0.05, target_noise=0.5, **penalties, **SHARED)
    agent, state = conservative.ReBRAC(networks, ADAM, config), loaded(rebrac, config, networks)
    state, rng = state.replace(target_params=state.params), np.random.default_rng(0)
    state = state.replace(updates=np.int32(1))  # The reference begins with an actor's step.
    for _ in range(50):
        batch, following = draw(rng, 24), draw(rng, 24)
        noise = rng.standard_normal((24, 2), np.float32)
        agent.update(**tensors(batch | {"next_action": following["action"], "noise": noise}))
        rows = Decision(**vars(transitions(batch)), next_action=transitions(following).action)
        state, metrics = jax.jit(rebrac.update)(state, rows, noise=noise)
        assert_agree(state, metrics, agent)


CAL_QL = {"calibrate": True, "target_gap": 0.8, "least_gap": 2.9, "best_next_action": True}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, CAL_QL], ids=["cql", "cal-ql"])
def test_cql_over_30_updates(options):
    """Cal-QL's last ten batches are as an env gives them, with no returns."""
    torch.manual_seed(0)
    networks = {"actor": mlp(5, 32, 16, 4), "q1": mlp(7, 32, 16, 1), "q2": mlp(7, 32, 16, 1)}
    networks |= {"value": mlp(5, 32, 16, 1)} if options else {}
    rates = {"actor_learning_rate": 1e-3, "target_rate": 0.05}
    config = cql.Config(samples=3, conservatism=2, **rates, **options, **SHARED)
    agent, state = conservative.CQL(networks, ADAM, config), loaded(cql, config, networks)
    state = state.replace(target_params={name: state.params[name] for name in agent.targets})
    rng = np.random.default_rng(0)
    for i in range(30):
        batch, given = draw(rng, 24), {"noise": rng.standard_normal((11, 24, 2), np.float32)}
        rows = transitions(batch)
        if options and i < 20:
            given["earned"] = rng.standard_normal(24, np.float32)
            rows = Decision(**vars(rows), return_to_go=given["earned"], steps_to_go=np.ones(24))
        agent.update(**tensors(batch | given))
        state, metrics = jax.jit(cql.update)(state, rows, noise=given["noise"])
        assert_agree(state, metrics, agent)
        ours = [state.params.get(name, 0) for name in ("log_temperature", "log_multiplier")]
        np.testing.assert_allclose(ours, [x.item() for x in agent.logs.values()], atol=1e-6)
