"""The successors of DQN and SAC against PyTorch, from the same weights, batches and noise.

Both sides step by plain SGD, so that a weight's change is its gradient: Adam would hide a factor.
"""

import copy
import types

import jax
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.algorithms import crossq, discrete_sac, pqn, qr_dqn, rainbow, sac, tqc, xqc
from jaxrl.networks import from_state_dict, to_state_dict
from tests.helpers import RAW, random_batch, vector_spec

torch = pytest.importorskip("torch")

from tests.reference import actor_critics, value_based  # noqa: E402
from tests.reference.dqn import mlp  # noqa: E402

KEY, SPEC, ROWS, UPDATES = jax.random.key(0), vector_spec(5, 3, masked=True), 12, 8
RATE, DISCOUNT = 0.05, 0.9
PLAIN = {"learning_rate": RATE, "optimizer": optax.sgd, "discount": DISCOUNT, "max_grad_norm": None}
PLAIN |= RAW


def batches(weighted=False):
    """Ours, and the same as tensors. The action taken is legal, and so is some next one."""
    for seed in range(UPDATES):
        rng, batch = np.random.default_rng(seed), random_batch(SPEC, ROWS, seed)
        taken = np.eye(3, dtype=bool)[batch.action]
        batch = batch.replace(
            mask=taken | (rng.random((ROWS, 3)) < 0.6),
            next_mask=batch.next_mask | taken,
            weight=np.float32(rng.random(ROWS)) if weighted else None,
        )
        yield batch, tensors(batch)


def tensors(batch):
    given = {name: x for name, x in vars(batch).items() if x is not None}
    return types.SimpleNamespace(**{name: torch.tensor(x) for name, x in given.items()})


@torch.no_grad()
def descend(loss, *parameters):
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter -= RATE * gradient


def assert_same_weights(params, theirs):
    ours, theirs = (
        to_state_dict(params),
        theirs if isinstance(theirs, dict) else theirs.state_dict(),
    )
    assert ours.keys() == theirs.keys()
    for name, value in ours.items():
        np.testing.assert_allclose(value, theirs[name], rtol=0, atol=1e-5, err_msg=name)


def assert_same_loss(ours, theirs):
    np.testing.assert_allclose(ours, torch.as_tensor(theirs).detach(), rtol=1e-4, atol=1e-6)


def test_qr_dqn():
    torch.manual_seed(0)
    config = qr_dqn.Config(
        **PLAIN, hidden=(16,), num_quantiles=7, huber_threshold=0.5, target_period=3
    )
    network, state = mlp(5, 16, 21), qr_dqn.init(KEY, SPEC, config)
    params, target = from_state_dict(network.state_dict(), state.params), copy.deepcopy(network)
    state = state.replace(params=params, target_params=params)
    for i, (batch, given) in enumerate(batches(weighted=True), 1):
        losses = value_based.qr_dqn_losses(network, target, given, DISCOUNT, 3, 0.5)
        descend((given.weight * losses).mean(), *network.parameters())
        target = target if i % 3 else copy.deepcopy(network)
        state, metrics = jax.jit(qr_dqn.update)(state, batch)
        assert_same_loss(metrics["priority"], losses)
        assert_same_weights(state.params, network)


def test_rainbow():
    torch.manual_seed(0)
    support = {"num_atoms": 7, "min_value": -2, "max_value": 4}
    state = rainbow.init(
        KEY, SPEC, rainbow.Config(**PLAIN, **support, hidden=(8,), target_period=3)
    )
    network, atoms = value_based.Rainbow(5, 8, 3, 7), torch.linspace(-2, 4, 7)

    def part(is_sigma):
        named = network.state_dict().items()
        return {k.removesuffix("_sigma"): x for k, x in named if k.endswith("_sigma") == is_sigma}

    params = state.params | {"network": from_state_dict(part(False), state.params["network"])}
    state, target = state.replace(params=params, target_params=params), copy.deepcopy(network)
    for i, (batch, given) in enumerate(batches(weighted=True), 1):
        noise = torch.randn(2, (5 + 8) * 2 + (8 + 21) + (8 + 7))
        network.set_noise(noise[0])
        target.set_noise(noise[1])
        losses = value_based.rainbow_losses(network, target, given, DISCOUNT, atoms)
        descend((given.weight * losses).mean(), *network.parameters())
        target = target if i % 3 else copy.deepcopy(network)
        state, metrics = jax.jit(rainbow.update)(state, batch, noise=noise.numpy())
        assert_same_loss(metrics["priority"], losses)
        assert_same_weights(state.params["network"], part(False))
        assert_same_weights(state.params["scales"], part(True))


def test_pqn():
    torch.manual_seed(0)
    sizes = {"hidden": (16, 8), "rollout_steps": 4, "epochs": 2, "minibatches": 2}
    config = pqn.Config(**PLAIN, **sizes, return_lambda=0.7)
    network, state = value_based.layer_norm_mlp(5, 16, 8, 3), pqn.init(KEY, SPEC, config)
    state = state.replace(params=from_state_dict(network.state_dict(), state.params))
    state = state.replace(config=state.config.replace(reward_divisor=np.float32(4)))
    for batch, given in batches():
        given.reward /= 4
        returns = value_based.pqn_targets(network, given, DISCOUNT, 0.7, envs=3)
        orders, losses = torch.stack([torch.randperm(ROWS) for _ in range(2)]), []
        for rows in orders.view(4, -1):
            value = network(given.observation[rows])[torch.arange(len(rows)), given.action[rows]]
            losses.append(((value - returns[rows]) ** 2 / 2).mean())
            descend(losses[-1], *network.parameters())
        state, metrics = jax.jit(pqn.update)(state, batch, orders=orders.numpy())
        assert_same_loss(metrics["loss"], torch.stack(losses).mean())
        assert_same_weights(state.params, network)


def test_discrete_sac():
    torch.manual_seed(0)
    config = discrete_sac.Config(**PLAIN, hidden=(16,), target_rate=0.2, entropy_share=0.7)
    networks = {name: mlp(5, 16, 3) for name in ("actor", "q1", "q2")}
    actor, *critics = networks.values()
    state = loaded(discrete_sac.init(KEY, SPEC, config), networks)
    targets, log_alpha = copy.deepcopy(critics), torch.tensor(0.2).log().requires_grad_()
    for batch, given in batches(weighted=True):
        alpha = log_alpha.detach().exp()
        later, _ = value_based.soft_values(
            actor, targets, given.next_observation, given.next_mask, alpha
        )
        y = given.reward + DISCOUNT * ~given.terminated * later.detach()
        for critic, target in zip(critics, targets, strict=True):
            q = critic(given.observation)[torch.arange(ROWS), given.action]
            descend((given.weight * (q - y) ** 2).mean(), *critic.parameters())
            for old, new in zip(target.parameters(), critic.parameters(), strict=True):
                old.data.lerp_(new.data, 0.2)
        value, entropy = value_based.soft_values(
            actor, critics, given.observation, given.mask, alpha
        )
        descend(-(given.weight * value).mean(), *actor.parameters())
        descend(log_alpha * (entropy.detach() - 0.7 * given.mask.sum(1).log()).mean(), log_alpha)

        state, metrics = jax.jit(discrete_sac.update)(state, batch)
        assert_same_loss(metrics["temperature"], log_alpha.exp())
        for name, network in networks.items():
            assert_same_weights(state.params[name], network)


def loaded(state, networks):
    def like(params):
        return {
            name: like(own)
            if name == "critics"
            else from_state_dict(networks[name].state_dict(), own)
            for name, own in params.items()
            if name != "log_temperature"
        }

    return state.replace(
        params=state.params | like(state.params), target_params=like(state.target_params)
    )


SOFT = PLAIN | {"hidden": (16,), "temperature": 0.3, "actor_period": 2}
CONTINUOUS = {
    "crossq": (
        crossq.Config(**SOFT, critic_hidden=(12, 8), renorm_warmup=2),
        actor_critics.CrossQ,
        lambda: actor_critics.renorm_mlp(5, 16, 4, warmup=2),
        lambda: actor_critics.renorm_mlp(7, 12, 8, 1, warmup=2),
    ),
    "xqc": (
        xqc.Config(**SOFT, target_rate=0.2, critic_hidden=(12, 8), num_atoms=7, atom_range=3),
        actor_critics.XQC,
        lambda: actor_critics.unit_mlp(5, 16, 4),
        lambda: actor_critics.unit_mlp(7, 12, 8, 7),
    ),
    "tqc": (
        tqc.Config(**SOFT, target_rate=0.2, num_quantiles=6),
        actor_critics.TQC,
        lambda: mlp(5, 16, 4),
        lambda: mlp(7, 16, 6),
    ),
    "droq": (
        sac.Config(**SOFT, target_rate=0.2, layer_norm=True, actor_sees="mean"),
        actor_critics.Delayed,
        lambda: mlp(5, 16, 4),
        lambda: value_based.layer_norm_mlp(7, 16, 1),
    ),
}


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_actions(name):
    torch.manual_seed(0)
    (config, reference, actor, critic), algorithm = CONTINUOUS[name], globals().get(name, sac)
    spec = jaxrl.Spec(SPEC.observation, jaxrl.Box(0, 4, (2,)))
    networks = {"actor": actor(), "q1": critic(), "q2": critic()}
    agent = reference(networks, {}, DISCOUNT, 0.2, 0.3, True, -1 if name == "xqc" else -2)
    agent.optimizers = {name: torch.optim.SGD(x, RATE) for name, x in agent.parameters.items()}
    state = loaded(algorithm.init(KEY, spec, config), networks)
    for seed in range(UPDATES):
        batch, noise = random_batch(spec, ROWS, seed), torch.randn(2, ROWS, 2)
        batch = batch.replace(action=np.tanh(batch.action))
        agent.learn(tensors(batch), *noise)
        in_units = batch.replace(action=2 + 2 * batch.action)
        state, metrics = jax.jit(algorithm.update)(state, in_units, noise=noise.numpy())

        assert np.isnan(metrics["actor_loss"]) == (seed % 2 == 0)
        for key, loss in agent.losses.items():
            assert_same_loss(metrics[key], loss)
        assert_same_loss(metrics["temperature"], agent.alpha)
        for key, network in networks.items():
            assert_same_weights((state.params | state.params.get("critics", {}))[key], network)
