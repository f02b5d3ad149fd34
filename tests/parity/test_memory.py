"""Recurrent PPO, PQN and BC against PyTorch's cells, in plain loops over episodes."""

import jax
import numpy as np
import optax
import pytest

from jaxrl.algorithms import bc, ppo, pqn
from tests.datasets import random_episodes
from tests.helpers import RAW, random_batch, vector_spec

torch = pytest.importorskip("torch")

from tests.reference import recurrent  # noqa: E402
from tests.reference.recurrent import tensor  # noqa: E402

STEPS, ENVS, WIDTH, SPEC = 7, 3, 6, vector_spec(5, 4)
# At a rate of 1, a step of SGD is the gradient.
SHARED = {"memory_size": WIDTH, "hidden": (8,), "optimizer": optax.sgd, "learning_rate": 1}
SHARED |= {"max_grad_norm": None}
ROLLOUTS = {"rollout_steps": STEPS, "epochs": 1, "minibatches": 1, "discount": 0.9}
ROLLOUTS |= RAW


def started(algorithm, config):
    """A state with no small or zero weights, and the same weights in PyTorch."""
    state, rng = algorithm.init(jax.random.key(0), SPEC, config), np.random.default_rng(0)
    params = jax.tree.map(lambda x: np.float32(x + rng.normal(0, 0.2, x.shape)), state.params)
    return state.replace(params=params), jax.tree.map(lambda x: tensor(x).requires_grad_(), params)


def played(kind, weights):
    """A rollout that starts in mid-episode, as a batch; and each env's part with its outputs."""
    rng, batch = np.random.default_rng(1), random_batch(SPEC, STEPS * ENVS)
    batch = batch.replace(log_prob=np.float32(rng.normal(-1.4, 0.3, STEPS * ENVS)))
    going = np.flatnonzero(~(batch.terminated | batch.truncated)[:-ENVS])
    batch.next_observation[going] = batch.observation[going + ENVS]
    held, parts = np.zeros((STEPS * ENVS, 2, WIDTH), np.float32), []
    held[:ENVS] = rng.normal(0, 0.5, (ENVS, 2, WIDTH))
    for i in range(ENVS):
        own = jax.tree.map(lambda x, i=i: x[i::ENVS], batch)
        first = memory = tuple(tensor(held[i])) if kind == "lstm" else tensor(held[i, 0])
        ended, seen = own.terminated | own.truncated, (own.observation, own.next_observation)
        parts.append((own, ended, *recurrent.play(kind, weights, first, *seen, ended)))
        for t in range(STEPS - 1):
            memory = (
                None if ended[t] else recurrent.step(kind, weights, memory, tensor(seen[0][t]))[0]
            )
            if memory is not None:
                held[(t + 1) * ENVS + i] = jax.tree.map(lambda x: x.detach().numpy(), memory)
    assert (batch.truncated & ~batch.terminated).any()
    return batch.replace(memory=(held[:, 1], held[:, 0]) if kind == "lstm" else held[:, 0]), parts


def assert_agree(algorithm, state, batch, weights, loss):
    after, metrics = jax.jit(algorithm.update)(state, batch)
    loss.backward()
    np.testing.assert_allclose(metrics["loss"], loss.item(), rtol=1e-5, atol=1e-6)
    for old, new, own in zip(
        *map(jax.tree.leaves, (state.params, after.params, weights)), strict=True
    ):
        np.testing.assert_allclose(old - new, own.grad, rtol=1e-4, atol=1e-6)


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_ppo(kind):
    options = {"gae_lambda": 0.8, "entropy_weight": 0.1}
    state, weights = started(ppo, ppo.Config(memory=kind, **options, **SHARED, **ROLLOUTS))
    (batch, parts), columns = played(kind, weights["memory"]), []
    for own, ended, now, later in parts:
        value, next_value = (
            recurrent.head(weights["value"], x, torch.tanh)[:, 0] for x in (now, later)
        )
        target = recurrent.lambda_returns(own.reward, own.terminated, ended, next_value, 0.9, 0.8)
        policy = torch.distributions.Categorical(
            logits=recurrent.head(weights["actor"], now, torch.tanh)
        )
        ratio = torch.exp(policy.log_prob(tensor(own.action)) - tensor(own.log_prob))
        columns.append(torch.stack([value, target, ratio, policy.entropy()]))
    value, target, ratio, entropy = torch.cat(columns, dim=1)
    advantage = (target - value).detach()
    advantage = (advantage - advantage.mean()) / advantage.std()
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    loss = (0.5 * (value - target) ** 2 - gain - 0.1 * entropy).mean()
    assert_agree(ppo, state, batch, weights, loss)


@pytest.mark.slow
def test_pqn():
    state, weights = started(pqn, pqn.Config(memory="gru", return_lambda=0.7, **SHARED, **ROLLOUTS))
    (batch, parts), errors = played("gru", weights["memory"]), []
    for own, ended, *outputs in parts:
        q, next_q = (recurrent.head(weights["network"], x, torch.relu) for x in outputs)
        best = next_q.max(dim=1).values
        target = recurrent.lambda_returns(own.reward, own.terminated, ended, best, 0.9, 0.7)
        errors.append(q[torch.arange(STEPS), tensor(own.action).long()] - target)
    assert_agree(pqn, state, batch, weights, 0.5 * torch.cat(errors).square().mean())


@pytest.mark.slow
def test_bc():
    config = bc.Config(memory="lstm", dropout=0, weight_decay=0, **SHARED)
    (state, weights), data = started(bc, config), random_episodes(SPEC, [5, 1, 7])
    layers, logits = {"0": weights["model.0"], "2": weights["model.3"]}, []
    for episode in (data[i] for i in range(3)):
        seen, never = episode.observation, np.zeros(episode.steps, bool)
        outputs, _ = recurrent.play("lstm", weights["memory"], None, seen, seen, never)
        logits.append(recurrent.head(layers, outputs, torch.relu))
    loss = torch.nn.functional.cross_entropy(torch.cat(logits), tensor(data.action).long())
    assert_agree(bc, state, bc.sampler(config, data).gather(np.arange(3)), weights, loss)
