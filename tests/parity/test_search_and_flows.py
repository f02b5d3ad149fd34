"""AlphaZero and the flow policies against PyTorch, from the same weights, batches and noise."""

import copy
import types

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import alphazero, flow_bc, fql
from jaxrl.networks import from_state_dict
from jaxrl.types import Chunk
from tests.helpers import random_batch, vector_spec
from tests.parity.test_successors import (
    DISCOUNT,
    KEY,
    PLAIN,
    RATE,
    ROWS,
    UPDATES,
    assert_same_loss,
    assert_same_weights,
    descend,
    torch,
)
from tests.reference import search_and_flows as theirs

LOW, HIGH = np.float32([0, -3]), np.float32([10, 1])
SPEC = jaxrl.Spec(jaxrl.Box(-np.inf, np.inf, (5,)), jaxrl.Box(LOW, HIGH))


def tensors(**arrays):
    given = {k: torch.tensor(x) for k, x in arrays.items() if isinstance(x, np.ndarray)}
    return types.SimpleNamespace(**given)


def in_env_units(actions):
    return LOW + (actions + 1) * ((HIGH - LOW) / 2)[(None,) * (actions.ndim - 1)]


def chunked(seed):
    """A batch with chunks of 3 actions, some of them cut short; and the same as tensors."""
    rng, batch = np.random.default_rng(seed), random_batch(SPEC, ROWS, seed)
    chunks = np.float32(rng.uniform(-1, 1, (ROWS, 3, 2)))
    steps = np.where(batch.terminated | batch.truncated, rng.integers(1, 4, ROWS), 3)
    chunk = Chunk(in_env_units(chunks), np.arange(3) < steps[:, None])
    batch = batch.replace(chunk=chunk, discount=np.float32(DISCOUNT**steps))
    noise = fql.Noise(*np.float32(rng.normal(size=(3, ROWS, 6))), np.float32(rng.random(ROWS)))
    return batch, noise, tensors(**vars(batch), chunks=chunks, inside=chunk.inside)


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize(("lambda_", "bootstrap"), [(0.7, True), (1.0, False)])
def test_alphazero(lambda_, bootstrap):
    torch.manual_seed(0)
    spec, network = vector_spec(5, 3, masked=True, two_player=True), theirs.NormedMLP(5, 16, 4)
    shape = {"hidden": (16,), "rollout_steps": 6, "epochs": 1, "minibatches": 2}
    rule = {"return_lambda": lambda_, "bootstrap": bootstrap, "value_weight": 0.5}
    state = alphazero.init(KEY, spec, alphazero.Config(**PLAIN, **shape, **rule))
    state = state.replace(params=from_state_dict(network.state_dict(), state.params))
    for seed in range(UPDATES):
        rng, batch = np.random.default_rng(seed), random_batch(spec, ROWS, seed)
        mask = batch.next_mask | np.eye(3, dtype=bool)[batch.action]
        weights = np.float32(mask * rng.random(mask.shape))
        plan = alphazero.Plan(weights / weights.sum(1, keepdims=True), rng.random(ROWS) < 0.2)
        player, next_player = rng.integers(2, size=(2, ROWS), dtype=np.int32)
        batch = batch.replace(mask=mask, plan=plan, player=player, next_player=next_player)
        rows, order = tensors(**vars(batch), **plan._asdict()), rng.permutation(ROWS)
        results, losses = theirs.game_results(network, rows, 2, DISCOUNT, lambda_, bootstrap), []
        for chosen in order.reshape(2, -1):
            losses.append(theirs.alphazero_loss(network, rows, results, chosen, 0.5))
            descend(losses[-1], *network.parameters())
        state, metrics = jax.jit(alphazero.update)(state, batch, orders=order[None])
        assert_same_loss(metrics["loss"], sum(losses) / 2)
        assert_same_weights(state.params, network)


@pytest.mark.parametrize("padding_weight", [0.0, 0.3])
def test_flow_bc(padding_weight):
    torch.manual_seed(0)
    plain = {k: x for k, x in PLAIN.items() if k not in ("discount", "normalize_rewards")}
    plain |= {"warmup_updates": 0, "weight_decay": 0, "padding_weight": padding_weight}
    config = flow_bc.Config(**plain, hidden=(16,), chunk_size=3, flow_steps=4)
    velocity, state = theirs.gelu_mlp(12, 16, 6), flow_bc.init(KEY, SPEC, config)
    params = {"velocity": from_state_dict(velocity.state_dict(), state.params["velocity"])}
    state = state.replace(params=params)
    for batch, noise, rows in map(chunked, range(UPDATES)):
        x0, t = torch.tensor(noise.flow), torch.tensor(noise.time)
        given = rows.observation, rows.chunks, rows.inside, x0, t, padding_weight
        loss = theirs.flow_loss(velocity, *given)
        descend(loss, *velocity.parameters())
        state, metrics = jax.jit(flow_bc.update)(state, batch, noise=noise.flow, time=noise.time)
        assert_same_loss(metrics["loss"], loss)
        assert_same_weights(state.params["velocity"], velocity)

    policy, played = flow_bc.policy(state, play_steps=2), []
    memory, act = policy.initial_memory(), jax.jit(type(policy).act_on_noise)
    for seen, x in zip(batch.observation[:4], noise.flow[:4], strict=True):
        memory, action = act(policy, memory, x, jaxrl.TimeStep(seen))
        played.append(action)
    drawn = theirs.follow(velocity, rows.observation, x0, 4).clamp(-1, 1).reshape(-1, 3, 2)
    expected = in_env_units(drawn[[0, 2], :2].reshape(4, 2).numpy())
    np.testing.assert_allclose(played, expected, atol=1e-4)


@pytest.mark.tiers(quick=0, ci=1)
@pytest.mark.parametrize("normalize", [True, False])
def test_fql(normalize):
    torch.manual_seed(0)
    rule = {"cloning_weight": 0.7, "target_rate": 0.25}
    rule |= {"normalize_q": normalize, "normalize_distance": normalize}
    config = fql.Config(**PLAIN, **rule, hidden=(16,), chunk_size=3, flow_steps=4)
    networks = {"flow": theirs.gelu_mlp(12, 16, 6), "actor": theirs.gelu_mlp(11, 16, 6)}
    networks["actor"][-1].weight.data *= 4  # So that some of its actions are clipped.
    targets = {name: theirs.NormedMLP(11, 16, 1) for name in ("q1", "q2")}
    networks |= copy.deepcopy(targets)

    def flat(params):
        return params | {"flow": params["flow"]["velocity"]}

    state = fql.init(KEY, SPEC, config)
    params = {
        k: from_state_dict(x.state_dict(), flat(state.params)[k]) for k, x in networks.items()
    }
    state = state.replace(
        params=params | {"flow": {"velocity": params["flow"]}},
        target_params={name: params[name] for name in targets},
    )
    for batch, noise, rows in map(chunked, range(UPDATES)):
        losses = theirs.fql_losses(networks, targets, rows, tensors(**noise._asdict()), config)
        before = {k: torch.autograd.grad(x, [*networks[k].parameters()]) for k, x in losses.items()}
        state, metrics = jax.jit(fql.update)(state, batch, noise=noise)
        for name, network in networks.items():
            for weight, gradient in zip(network.parameters(), before[name], strict=True):
                weight.data -= RATE * gradient
            assert_same_loss(metrics[f"{name}_loss"], losses[name])
            assert_same_weights(flat(state.params)[name], network)
        for name, target in targets.items():
            for old, new in zip(target.parameters(), networks[name].parameters(), strict=True):
                old.data.lerp_(new.data, 0.25)
            assert_same_weights(state.target_params[name], target)
