"""BatchNorm in a user's network: against PyTorch, in every algorithm, and in what is saved."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import jaxrl
from jaxrl._helpers.trees import by_name
from jaxrl.algorithms import BUILT_IN, dqn, parts
from jaxrl.networks import from_state_dict, modules, to_state_dict
from jaxrl.networks.mlp import joined
from tests.datasets import tiny_case
from tests.helpers import RAW, TINY, assert_close, random_batch, train, vector_spec

KEY, SPEC = jax.random.key(0), vector_spec(5, 3)


class Normed(nn.Module):
    outputs: int
    momentum: float = 0.9

    @nn.compact
    def __call__(self, inputs, train):
        x = nn.Dense(6, name="0")(joined(inputs))
        x = nn.BatchNorm(not train, momentum=self.momentum, name="1")(x)
        return nn.Dense(self.outputs, name="3")(nn.relu(x))


class Counting(nn.Module):
    """Its statistic is the number of steps in which it was in training mode."""

    outputs: int

    @nn.compact
    def __call__(self, inputs, train):
        steps = self.variable("batch_stats", "steps", jnp.zeros, ())
        if train and not self.is_initializing():
            steps.value += 1
        return nn.Dense(self.outputs)(joined(inputs)) * (1 + steps.value)


@pytest.mark.slow
def test_weights_and_statistics_follow_pytorch_s_and_no_optimiser_touches_the_statistics():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 6), torch.nn.BatchNorm1d(6), torch.nn.ReLU(), torch.nn.Linear(6, 3)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.5)

    def decaying(rate):
        return optax.chain(optax.add_decayed_weights(0.5), optax.sgd(rate))

    settings = {"learning_rate": 0.1, "optimizer": decaying, "max_grad_norm": 0.5, "discount": 0}
    state = dqn.init(KEY, SPEC, TINY.replace(network=Normed(3), **RAW, **settings))
    state = state.replace(params=from_state_dict(model.state_dict(), state.params))
    for seed in range(5):
        batch, before = random_batch(SPEC, 8, seed), model[1].running_var.clone()
        value = model(torch.tensor(batch.observation))[torch.arange(8), batch.action]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(value, torch.tensor(batch.reward)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        # PyTorch's running variance divides by n − 1, and Flax's by n.
        model[1].running_var.lerp_(0.9 * before, 1 / 8)
        state, _ = jax.jit(dqn.update)(state, batch)
    for name, ours in to_state_dict(state.params).items():
        np.testing.assert_allclose(ours, model.state_dict()[name], atol=1e-5, err_msg=name)
    acting = model.eval()(torch.tensor(batch.observation)).detach()
    np.testing.assert_allclose(dqn.q_values(state, batch.observation), acting, atol=1e-5)


def test_two_passes_in_one_loss_report_their_mean():
    network, rows = Normed(3, momentum=0.0), random_batch(SPEC, 8)
    params, pair = (
        modules.init(network, KEY, rows.observation),
        (rows.observation, rows.next_observation),
    )

    def loss(params):
        return 7 * sum(modules.apply(network, params, x, dropout_key=KEY).sum() for x in pair)

    after = jax.jit(lambda own: parts.gradient(loss, own)[2])(params)
    expected = (np.concatenate(pair) @ params["0"]["kernel"]).mean(axis=0)
    assert_close(after["batch_stats"]["1"]["mean"], expected)


def test_a_plain_optax_step_leaves_the_statistics_alone():
    state, batch = dqn.init(KEY, SPEC, TINY.replace(network=Normed(3))), random_batch(SPEC, 8)
    grads = jax.grad(dqn.loss, has_aux=True)(state.params, state, batch, KEY)[0]
    adam = optax.adam(0.1)
    after = optax.apply_updates(state.params, adam.update(grads, adam.init(state.params))[0])
    assert_close(after["batch_stats"], state.params["batch_stats"])
    assert np.abs(after["0"]["kernel"] - state.params["0"]["kernel"]).max() > 0.05


def test_each_agents_own_statistics_move_by_its_own_rows():
    spec = vector_spec(5, 3, num_agents=2)
    config = TINY.replace(network=Normed(3, momentum=0.0), agent_weights="separate", **RAW)
    state, batch = dqn.init(KEY, spec, config), random_batch(spec, 8)
    found = jax.jit(dqn.update)(state, batch)[0].params["batch_stats"]["1"]["mean"]
    kernels = state.params["0"]["kernel"]
    assert_close(found, np.einsum("rai,aio->ao", batch.observation, kernels) / 8)


def test_an_override_moves_them_too_unless_its_own_jit_would_lose_them():
    def steps(loss):
        config = TINY.replace(network=Counting(3), overrides={"loss": loss})
        after = jax.jit(dqn.update)(dqn.init(KEY, SPEC, config), random_batch(SPEC, 8))[0]
        return after.params["batch_stats"]["steps"]

    assert steps(lambda *arguments: dqn.loss(*arguments)) == 1
    with pytest.raises(ValueError, match="under a jit, vmap or scan of its own"):
        steps(jax.jit(dqn.loss))


# The outputs of each network that a config takes, in the specs of `tiny_case`.
_THREE = {"actor": 1, "critic": 1, "value": 1}
NETWORKS = {
    **{name: {"network": 2} for name in ("dqn", "logged_dqn", "pqn")},
    **{name: {"network": 10} for name in ("qr_dqn", "rainbow")},
    **{name: {"encoder": 4} for name in ("bc", "decision_transformer")},
    **{name: {"actor": 2, "critic": 1} for name in ("sac", "crossq", "cql")},
    "alphazero": {"network": 3},
    "flow_bc": {"encoder": 4, "velocity": 1},
    "fql": {"velocity": 1, "actor": 1, "critic": 1},
    "dilo": {"actor": 1, "value": 1, "baseline": 1},
    "discrete_sac": {"actor": 2, "critic": 2},
    "iql": _THREE,
    "ppo": {"encoder": 4, "actor": 1, "value": 1},
    "recoil": _THREE,
    **{name: {"actor": 1, "critic": 1} for name in ("td3", "rebrac")},
    **{name: {"actor": 2, "critic": 5} for name in ("tqc", "xqc")},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "bandit"])  # It takes none.
def test_each_network_of_every_algorithm_moves_its_statistics_once_in_each_of_its_steps(name):
    networks = {field: Counting(outputs) for field, outputs in NETWORKS[name].items()}
    algorithm, (config, spec, batch) = BUILT_IN[name], tiny_case(name, **networks)
    config = config.replace(actor_period=1) if hasattr(config, "actor_period") else config
    params = jax.jit(lambda: algorithm.update(algorithm.init(KEY, spec, config), batch)[0].params)()
    counts = [x for key, x in by_name(params).items() if key.endswith(".steps")]
    assert len(counts) >= len(networks)
    assert set(map(float, counts)) == {4 if hasattr(config, "epochs") else 1}


@pytest.mark.slow
def test_statistics_are_in_checkpoints_and_exports(tmp_path):
    config = TINY.replace(network=Normed(2), **RAW)
    run = functools.partial(train, config=config, eval_episodes=0)
    run(out=tmp_path, steps=100)
    resumed, whole = run(out=tmp_path), run()
    jax.tree.map(np.testing.assert_array_equal, resumed.state.params, whole.state.params)

    params = jax.tree.map(lambda x: x[0], jaxrl.load(tmp_path, config=config).state.params)
    running = {"1": params.pop("batch_stats")["1"]}
    assert np.abs(running["1"]["var"] - 1).min() > 0.1
    seen = np.random.default_rng(0).normal(0, 3, (200, 4)).astype(np.float32)
    values = config.network.apply({"params": params, "batch_stats": running}, seen, False)
    found = jaxrl.export(resumed.policy(), env="CartPole-v1").call(seen, 0)[0]
    assert set(found.tolist()) == {0, 1}
    np.testing.assert_array_equal(found, values.argmax(axis=1))


class Unswitched(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=True)(nn.Dense(3)(x))


class AlwaysTraining(Normed):
    def __call__(self, inputs, train):
        return super().__call__(inputs, True)


@pytest.mark.parametrize("network", [Unswitched(), AlwaysTraining(3)])
def test_batch_norm_that_cannot_be_switched_is_refused(network):
    with pytest.raises(ValueError, match="`use_running_average=not train`"):
        dqn.init(KEY, SPEC, TINY.replace(network=network))


def test_a_batch_of_one_row_is_refused():
    with pytest.raises(ValueError, match="batch of one row"):
        train(config=TINY.replace(network=Normed(2), replay="none"))
