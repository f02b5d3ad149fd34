"""SAC against PyTorch, from the same weights, batches and noise, and both against the recording."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.algorithms import sac
from jaxrl.networks import from_state_dict, to_state_dict
from tests import golden
from tests.helpers import EXACT_BETAS, RAW

# The recording's other cases show quirks that are not reproduced.
CASES = ["twin_q", "twin_q_fixed_alpha", "value_soft"]
GOLDEN_TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def noting_adam(rate):
    """Adam, with the last raw gradients as the first part of its state."""
    note = optax.GradientTransformation(optax.tree.zeros_like, lambda g, *_: (g, g))
    return optax.chain(note, optax.adam(rate, *EXACT_BETAS))


def start(state_dicts, spec, config):
    state = sac.init(jax.random.key(0), spec, config)
    loaded = {name: from_state_dict(d, state.params[name]) for name, d in state_dicts.items()}
    targets = {name: loaded[name] for name in state.target_params}
    return state.replace(params=state.params | loaded, target_params=targets)


def transitions(batch):
    return jaxrl.Transition(
        observation=batch["state"],
        action=batch["action"],
        reward=batch["reward"],
        next_observation=batch["next_state"],
        terminated=batch["not_terminal"] == 0,
    )


def assert_same(ours, theirs, **tolerances):
    assert ours.keys() == theirs.keys()
    for name, value in ours.items():
        np.testing.assert_allclose(value, theirs[name], err_msg=name, **tolerances)


@pytest.mark.tiers(quick=1, ci=2)
@pytest.mark.parametrize(
    "settings",
    [{}, {"learn_value": True}, {"learn_temperature": False, "num_critics": 1}],
    ids=str,
)
def test_losses_gradients_and_parameters_over_50_updates(torch, settings):
    from tests.reference.dqn import mlp
    from tests.reference.sac import SAC

    config = sac.Config(
        **RAW,
        learning_rate=1e-3,
        discount=0.9,
        target_rate=0.05,
        temperature=0.3,
        hidden=(32, 16),
        optimizer=noting_adam,
        **settings,
    )
    low, high = np.float32([0, -3, -1]), np.float32([10, -1, 1])
    spec = jaxrl.Spec(jaxrl.Box(-np.inf, np.inf, (5,)), jaxrl.Box(low, high))
    torch.manual_seed(0)
    networks = {"actor": mlp(5, 32, 16, 6)}
    networks |= {f"q{i + 1}": mlp(8, 32, 16, 1) for i in range(config.num_critics)}
    networks |= {"value": mlp(5, 32, 16, 1)} if config.learn_value else {}
    adam = {"lr": 1e-3, "betas": EXACT_BETAS}
    agent = SAC(networks, adam, 0.9, 0.05, 0.3, config.learn_temperature, target_entropy=-3)
    state = start({name: net.state_dict() for name, net in networks.items()}, spec, config)
    update, rng = jax.jit(sac.update), np.random.default_rng(0)

    for _ in range(50):
        normal = functools.partial(rng.standard_normal, dtype=np.float32)
        batch = {
            "state": normal((24, 5)),
            "action": np.float32(rng.uniform(-1, 1, (24, 3))),
            "reward": normal(24),
            "next_state": normal((24, 5)),
            "not_terminal": np.float32(rng.random(24) < 0.8),
        }
        noise = normal((2, 24, 3))
        losses = agent.update(*map(torch.tensor, [*batch.values(), *noise]))
        in_env_units = low + (batch["action"] + 1) / 2 * (high - low)
        state, metrics = update(state, transitions(batch | {"action": in_env_units}), noise=noise)

        assert_same({name: metrics[name] for name in losses}, losses, rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(metrics["temperature"], agent.alpha, rtol=1e-5)
        for name, network in networks.items():
            raw = dict(zip(network.state_dict(), agent.gradients[name], strict=True))
            assert_same(to_state_dict(state.optimizer_state[name][0]), raw, rtol=1e-4, atol=1e-6)
        for ours, theirs in [(state.params, networks), (state.target_params, agent.targets)]:
            for name, network in theirs.items():
                assert_same(to_state_dict(ours[name]), network.state_dict(), rtol=0, atol=1e-5)


class Case:
    def __init__(self, name):
        recording = json.loads(golden.find("sac.json").read_text())
        case = recording["cases"][name]
        self.config, self.adam, self.steps = case["config"], recording["adam"], case["steps"]
        self.final = {name: state_dict(net) for name, net in case["final"].items()}
        self.initial = {
            n: state_dict(net) for n, net in recording["initial"].items() if n in self.final
        }
        self.batches = [{k: np.float32(v) for k, v in b.items()} for b in recording["batches"]]
        self.noise = [
            np.float32([n.get("next_state", n["state"]), n["state"]]) for n in case["noise"]
        ]

    def check_step(self, index, losses, alpha):
        ours = {name.replace("temperature", "alpha"): value for name, value in losses.items()}
        assert_same(ours | {"alpha_after": alpha}, self.steps[index], **GOLDEN_TOLERANCE)

    def check_final(self, networks, targets):
        ours = networks | {f"{name}_target": target for name, target in targets.items()}
        assert ours.keys() == self.final.keys()
        for name, weights in ours.items():
            assert_same(weights, self.final[name], **GOLDEN_TOLERANCE)


def state_dict(network):
    kinds = {"w": "weight", "b": "bias"}
    return {f"{2 * int(k[1:])}.{kinds[k[0]]}": np.float32(v).T for k, v in network.items()}


def sizes(weights):
    matrices = [value for name, value in weights.items() if name.endswith("weight")]
    return matrices[0].shape[1], *map(len, matrices)


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("name", CASES)
def test_jaxrl_matches_the_golden_recording(name):
    case = Case(name)
    observations, *hidden, outputs = sizes(case.initial["actor"])
    config = sac.Config(
        **RAW,
        learning_rate=case.adam["lr"],
        optimizer=functools.partial(optax.adam, **{k: case.adam[k] for k in ("b1", "b2", "eps")}),
        discount=case.config["gamma"],
        target_rate=case.config["tau"],
        temperature=case.config["alpha"],
        learn_temperature=case.config["learn_alpha"],
        target_entropy=case.config["target_entropy"],
        learn_value=case.config["value_network"],
        hidden=hidden,
    )
    spec = jaxrl.Spec(
        jaxrl.Box(-np.inf, np.inf, (observations,)), jaxrl.Box(-1, 1, (outputs // 2,))
    )
    state = start(case.initial, spec, config)
    for i, (batch, noise) in enumerate(zip(case.batches, case.noise, strict=True)):
        state, metrics = jax.jit(sac.update)(state, transitions(batch), noise=jnp.asarray(noise))
        losses = {name: value for name, value in metrics.items() if name.endswith("_loss")}
        case.check_step(i, losses, metrics["temperature"])
    case.check_final(
        {name: to_state_dict(state.params[name]) for name in case.initial},
        {name: to_state_dict(params) for name, params in state.target_params.items()},
    )


@pytest.mark.parametrize("name", CASES)
def test_the_reference_matches_the_golden_recording(torch, name):
    from tests.reference.dqn import mlp
    from tests.reference.sac import SAC

    case = Case(name)
    networks = {name: mlp(*sizes(weights)) for name, weights in case.initial.items()}
    for name, network in networks.items():
        network.load_state_dict({k: torch.tensor(v) for k, v in case.initial[name].items()})
    keys = ("gamma", "tau", "alpha", "learn_alpha", "target_entropy")
    adam = {
        "lr": case.adam["lr"],
        "betas": (case.adam["b1"], case.adam["b2"]),
        "eps": case.adam["eps"],
    }
    agent = SAC(networks, adam, *(case.config[key] for key in keys))
    for i, (batch, noise) in enumerate(zip(case.batches, case.noise, strict=True)):
        tensors = {key: torch.tensor(value) for key, value in batch.items()}
        losses = agent.update(
            **tensors, next_noise=torch.tensor(noise[0]), noise=torch.tensor(noise[1])
        )
        case.check_step(i, losses, agent.alpha)
    case.check_final(
        *(
            {name: net.state_dict() for name, net in nets.items()}
            for nets in (networks, agent.targets)
        )
    )
