"""DQN against PyTorch, from the same weights and batches, and both against the recording."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import dqn
from jaxrl.networks import to_state_dict
from tests.golden import Recording
from tests.helpers import OPTIMIZERS, RAW, dqn_from_state_dict, random_batch, vector_spec

# The reference's names for a batch's fields.
FIELDS = {
    "observations": "observation",
    "actions": "action",
    "rewards": "reward",
    "next_observations": "next_observation",
    "terminated": "terminated",
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def reference(torch):
    from tests.reference import dqn

    return dqn


def assert_state_dicts_close(ours, theirs, **tolerances):
    assert ours.keys() == theirs.keys()
    for name, value in ours.items():
        np.testing.assert_allclose(value, theirs[name].detach(), err_msg=name, **tolerances)


@pytest.mark.tiers(quick=1, ci=3)
@pytest.mark.parametrize(
    ("loss", "optimizer", "settings"),
    [
        ("huber", "adam", {"double": False, "target_period": 10}),
        ("mse", "adam", {"double": True, "target_period": 7}),
        ("huber", "rmsprop", {"double": False, "target_period": 1, "target_rate": 0.05}),
        ("own", "sgd", {"double": True, "target_period": 3, "target_rate": 0.5}),
        ("mse", "sgd", {"max_grad_norm": 0.9, "decay_updates": 40, "decay_to": 0.1}),
        ("mse", "adam", {"dueling": True, "target_period": 7}),
    ],
)
def test_losses_gradients_and_parameters_over_50_updates(
    torch, reference, loss, optimizer, settings
):
    masked = dueling = settings.get("dueling", False)
    spec, rate = vector_spec(6, 3, masked=masked), 0.05 if optimizer == "sgd" else 1e-3
    config = dqn.Config(
        **RAW,
        learning_rate=rate,
        discount=0.9,
        hidden=(32, 16),
        optimizer=OPTIMIZERS[optimizer],
        loss=(lambda q, y: jnp.log1p((q - 2 * y) ** 2)) if loss == "own" else loss,
        **settings,
    )
    torch.manual_seed(0)
    network = (reference.Dueling if dueling else reference.mlp)(6, 32, 16, 3)
    agent = reference.DQN(
        network,
        (lambda q, y: torch.log1p((q - 2 * y) ** 2).mean())
        if loss == "own"
        else reference.LOSSES[loss](),
        reference.OPTIMIZERS[optimizer](network.parameters(), rate),
        config.discount,
        config.double,
        config.max_grad_norm,
    )
    decay = torch.optim.lr_scheduler.LinearLR(
        agent.optimizer, 1, settings.get("decay_to", 1), settings.get("decay_updates", 1)
    )
    state = dqn_from_state_dict(network.state_dict(), spec, config)
    update, gradient = jax.jit(dqn.update), jax.jit(jax.grad(dqn.loss, has_aux=True))

    for step in range(1, 51):
        batch = random_batch(spec, 24, seed=step)
        theirs = {name: torch.tensor(getattr(batch, field)) for name, field in FIELDS.items()}
        theirs["actions"] = theirs["actions"].long()
        if masked:
            batch.next_mask[:, 0] |= ~batch.next_mask.any(axis=1) & ~batch.terminated
            theirs["next_mask"] = torch.tensor(batch.next_mask)

        names, parameters = zip(*network.named_parameters(), strict=True)
        raw = dict(zip(names, torch.autograd.grad(agent.loss(**theirs), parameters), strict=True))
        ours, _ = gradient(state.params, state, batch)
        assert_state_dicts_close(to_state_dict(ours), raw, rtol=1e-4, atol=1e-6)

        state, metrics = update(state, batch)
        np.testing.assert_allclose(metrics["loss"], agent.update(theirs), rtol=1e-5)
        decay.step()
        if step % config.target_period == 0:
            agent.move_target(config.target_rate)
        for params, model in [(state.params, network), (state.target_params, agent.target)]:
            assert_state_dicts_close(to_state_dict(params), model.state_dict(), rtol=0, atol=1e-5)


def test_jaxrl_matches_the_golden_recording():
    golden = Recording("dqn.npz")
    recorded = golden.config
    config = dqn.Config(
        **RAW,
        learning_rate=recorded["learning_rate"],
        discount=recorded["discount"],
        hidden=recorded["hidden"],
        loss=recorded["loss"],
        optimizer=OPTIMIZERS[recorded["optimizer"]],
        target_period=recorded["target_copy_every"],
        batch_size=recorded["batch_size"],
        double=False,
    )
    spec = vector_spec(recorded["obs_dim"], recorded["actions"])
    state, losses = dqn_from_state_dict(golden.group("init"), spec, config), []
    for batch in golden.batches():
        batch = jaxrl.Transition(**{field: batch[name] for name, field in FIELDS.items()})
        state, metrics = jax.jit(dqn.update)(state, batch)
        losses.append(metrics["loss"])

    golden.check_losses(losses)
    golden.check_parameters("final", to_state_dict(state.params))
    golden.check_parameters("final_target", to_state_dict(state.target_params))


def test_the_reference_matches_the_golden_recording(torch, reference):
    golden = Recording("dqn.npz")
    recorded = golden.config
    network = reference.mlp(recorded["obs_dim"], *recorded["hidden"], recorded["actions"])
    network.load_state_dict({k: torch.tensor(v) for k, v in golden.group("init").items()})
    optimizer = reference.OPTIMIZERS[recorded["optimizer"]]
    agent = reference.DQN(
        network,
        reference.LOSSES[recorded["loss"]](),
        optimizer(network.parameters(), recorded["learning_rate"]),
        recorded["discount"],
    )
    losses = []
    for step, batch in enumerate(golden.batches(), 1):
        losses.append(agent.update(batch))
        if step % recorded["target_copy_every"] == 0:
            agent.move_target()

    golden.check_losses(losses)
    golden.check_parameters("final", network.state_dict())
    golden.check_parameters("final_target", agent.target.state_dict())
