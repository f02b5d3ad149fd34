"""PPO, TD3 and IQL against PyTorch, from the same weights, batches and noise."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import iql, ppo, td3
from jaxrl.networks import from_state_dict, to_state_dict
from tests.helpers import EXACT_BETAS, RAW, vector_spec
from tests.parity.test_sac import assert_same, noting_adam

torch = pytest.importorskip("torch")

from tests.reference import baselines  # noqa: E402
from tests.reference.dqn import mlp  # noqa: E402

LOW, HIGH = np.float32([0, -3]), np.float32([8, -1])
SPEC = jaxrl.Spec(jaxrl.Box(-np.inf, np.inf, (5,)), jaxrl.Box(LOW, HIGH))
ADAM = {"lr": 1e-3, "betas": EXACT_BETAS}
SHARED = {"learning_rate": 1e-3, "discount": 0.9, "hidden": (32, 16), "optimizer": noting_adam}
SHARED |= RAW


def draw(rng, *leading):
    """A batch as the references take it, with some actions at the bounds."""
    return {
        "state": rng.standard_normal((*leading, 5), np.float32),
        "action": rng.uniform(-1.2, 1.2, (*leading, 2)).clip(-1, 1).astype(np.float32),
        "reward": rng.standard_normal(leading, np.float32),
        "next_state": rng.standard_normal((*leading, 5), np.float32),
        "terminated": rng.random(leading) < 0.2,
    }


def transitions(batch):
    action = batch["action"]
    return jaxrl.Transition(
        observation=batch["state"],
        action=action if action.dtype.kind == "i" else action * (HIGH - LOW) / 2 + (HIGH + LOW) / 2,
        reward=batch["reward"],
        next_observation=batch["next_state"],
        terminated=batch["terminated"],
    )


def tensors(batch):
    return {name: torch.tensor(array) for name, array in batch.items()}


def loaded(algorithm, config, networks, spec=SPEC):
    state = algorithm.init(jax.random.key(0), spec, config)
    params = {k: from_state_dict(v.state_dict(), state.params[k]) for k, v in networks.items()}
    return state.replace(params=state.params | params)


def assert_agree(state, metrics, agent):
    assert_same({name: metrics[name] for name in agent.losses}, agent.losses, rtol=1e-5, atol=1e-6)
    for name, raw in agent.gradients.items():
        assert_same(to_state_dict(state.optimizer_state[name][0]), raw, rtol=1e-4, atol=1e-6)
    for ours, theirs in [(state.params, agent.networks), (state.target_params, agent.targets)]:
        for name, network in theirs.items():
            assert_same(to_state_dict(ours[name]), network.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize(("alpha", "period"), [(None, 2), (2.5, 3)])
def test_td3_over_50_updates(alpha, period):
    torch.manual_seed(0)
    networks = {"actor": mlp(5, 32, 16, 2), "q1": mlp(7, 32, 16, 1), "q2": mlp(7, 32, 16, 1)}
    options = {"target_rate": 0.05, "target_noise": 1.0, "target_noise_clip": 1.5}
    config = td3.Config(actor_period=period, **options, **SHARED)
    agent, state = baselines.TD3(networks, ADAM, config, alpha), loaded(td3, config, networks)
    state = state.replace(target_params=state.params)
    state = state.replace(
        updates=np.int32(period - 1)
    )  # The reference begins with an actor's step.
    rng = np.random.default_rng(0)
    for i in range(50):
        batch, noise = draw(rng, 24), rng.standard_normal((24, 2), np.float32)
        agent.update(**tensors(batch), noise=torch.tensor(noise))
        rows = jaxrl.data.Decision(**vars(transitions(batch))) if alpha else transitions(batch)
        state, metrics = jax.jit(td3.update)(state, rows, noise=noise)
        assert np.isnan(metrics["actor_loss"]) == bool(i % period)
        assert_agree(state, metrics, agent)


def test_iql_over_50_updates():
    torch.manual_seed(0)
    networks = {"q1": mlp(7, 32, 16, 1), "q2": mlp(7, 32, 16, 1), "value": mlp(5, 32, 16, 1)}
    networks["actor"] = baselines.Gaussian(mlp(5, 32, 16, 2), 2)
    options = {"target_rate": 0.05, "inverse_temperature": 5, "max_weight": 1.2}
    config = iql.Config(actor_learning_rate=1e-3, **options, **SHARED)
    agent, state = baselines.IQL(networks, ADAM, config), loaded(iql, config, networks)
    state = state.replace(target_params={name: state.params[name] for name in agent.targets})
    rng, capped = np.random.default_rng(0), []
    for _ in range(50):
        agent.update(**tensors(batch := draw(rng, 24)))
        state, metrics = jax.jit(iql.update)(state, transitions(batch))
        assert_agree(state, metrics, agent)
        capped.append(metrics["capped_share"])
    assert 0 < np.mean(capped) < 1


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("is_discrete", [True, False])
def test_ppo_over_60_gradient_steps(is_discrete):
    def tanh_mlp(outputs):
        layers = [torch.nn.Tanh() if i % 2 else x for i, x in enumerate(mlp(5, 32, 16, outputs))]
        return torch.nn.Sequential(*layers)

    torch.manual_seed(0)
    networks = {"actor": tanh_mlp(4 if is_discrete else 2), "value": tanh_mlp(1)}
    sizes = {"rollout_steps": 8, "epochs": 3, "minibatches": 2}
    config = ppo.Config(entropy_weight=0.05, gae_lambda=0.8, **sizes, **SHARED)
    spec = vector_spec(5, 4, masked=True) if is_discrete else SPEC
    state, rng = loaded(ppo, config, networks, spec), np.random.default_rng(0)
    agent = baselines.PPO(*networks.values(), None if is_discrete else torch.zeros(2), ADAM, config)

    for _ in range(10):
        batch = draw(rng, 8, 3) | {"truncated": rng.random((8, 3)) < 0.2}
        batch["mask"] = rng.random((8, 3, 4)) < 0.5
        if is_discrete:
            batch["action"] = rng.integers(0, 4, (8, 3))
            batch["mask"] |= np.eye(4, dtype=bool)[batch["action"]]
        acting = (torch.tensor(batch[name]) for name in ("state", "action", "mask"))
        stray = rng.normal(0, 0.3, (8, 3)).astype(np.float32)
        batch["log_prob"] = agent.log_prob_and_entropy(*acting)[0].detach().numpy() + stray
        orders = np.array([rng.permutation(24) for _ in range(3)])
        loss = agent.update(**tensors(batch), orders=torch.tensor(orders))

        flat = {name: array.reshape(24, *array.shape[2:]) for name, array in batch.items()}
        rows = transitions(flat).replace(truncated=flat["truncated"], log_prob=flat["log_prob"])
        if is_discrete:
            rows = rows.replace(mask=flat["mask"])
        else:  # A density in the env's units is smaller by the stretch of each unclipped entry.
            stretch = ((np.abs(flat["action"]) < 1) * np.log((HIGH - LOW) / 2)).sum(axis=1)
            rows = rows.replace(log_prob=flat["log_prob"] - stretch)
        state, metrics = jax.jit(ppo.update)(state, rows, orders=orders)

        assert 0 < metrics["clipped_share"] < 1
        np.testing.assert_allclose(metrics["loss"], loss, rtol=1e-5, atol=1e-6)
        gradients = {name: parameter.grad for name, parameter in agent.named_parameters()}
        assert_same(to_state_dict(state.optimizer_state[0]), gradients, rtol=1e-4, atol=1e-6)
        assert_same(to_state_dict(state.params), agent.state_dict(), rtol=0, atol=1e-5)
