"""The bandit against PyTorch, from the same weights and batches."""

import functools

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jaxrl
from jaxrl.algorithms import bandit
from tests.helpers import EXACT_BETAS


@pytest.mark.slow
def test_losses_and_parameters_over_30_updates():
    torch = pytest.importorskip("torch")
    from tests.reference.bandit import Bandit

    rng, count = np.random.default_rng(0), 240
    items = pd.DataFrame({"action": range(4), "a": rng.normal(0, 2, 4), "b": rng.normal(0, 2, 4)})
    log = pd.DataFrame(rng.normal(0, 1, (count, 3))).add_prefix("x")
    log = log.assign(action=rng.integers(4, size=count), propensity=np.where(log.x0 > 1, 1, 0.25))
    log = log.assign(reward=rng.random(count) < 0.3, cost=rng.gamma(2, 3, count))
    data = jaxrl.data.load(log, columns={"metrics": "cost"}, action_features=items)
    adam = functools.partial(optax.adam, b1=EXACT_BETAS[0], b2=EXACT_BETAS[1])
    config = bandit.Config(hidden=(6,), nonlinearity=0.5, metrics=("cost",), optimizer=adam)
    state = bandit.prepare(bandit.init(jax.random.key(0), data.spec, config), data)
    # Heads that start at 0 would leave gradients of 0, which Adam turns from rounding into steps.
    first = jax.tree.map(lambda x: np.float32(x + rng.normal(0, 0.1, x.shape)), state.params)
    state = state.replace(params=first)

    def standard(frame):
        return torch.tensor(((frame - frame.mean()) / frame.std()).to_numpy(np.float32))

    columns = {name: torch.tensor(log[name].to_numpy(np.float32)) for name in ("reward", "cost")}
    columns |= {"x": standard(log.filter(like="x")), "item": log.action.to_numpy()}
    columns["certain"] = log.propensity.to_numpy() == 1
    weights = jax.tree.map(lambda x: torch.tensor(x, requires_grad=True), first)
    logged = np.bincount(log.action)
    described = standard(items[["a", "b"]]), logged / (logged + 300)
    theirs = Bandit(weights, jax.tree.leaves, config, *described, columns, EXACT_BETAS)
    sampler = bandit.sampler(config, data)
    for rows in np.arange(count).reshape(30, -1):
        state, ours = jax.jit(bandit.update)(state, sampler.gather(rows))
        expected = theirs.update({name: column[rows] for name, column in columns.items()})
        found = [ours[name] for name in ("loss", "metrics_loss", "support_loss")]
        np.testing.assert_allclose(found, list(expected.values()), rtol=1e-4)
    for own, other in zip(*map(jax.tree.leaves, (state.params, weights)), strict=True):
        np.testing.assert_allclose(own, other.detach(), atol=1e-4)
