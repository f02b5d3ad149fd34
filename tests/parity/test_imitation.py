"""DILO and ReCOIL against PyTorch; DILO against its recording, and ReCOIL against a worked case."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import jaxrl
from jaxrl.algorithms import dilo, recoil
from jaxrl.data import paired_batch
from jaxrl.networks import from_state_dict, to_state_dict
from tests import golden
from tests.helpers import EXACT_BETAS

# Far from the defaults, and from each other, so that no two can be swapped unseen.
SETTINGS = {
    "obs_dim": 5,
    "act_dim": 3,
    "hidden": [16, 8],
    "discount": 0.9,
    "target_rate": 0.3,
    "value_learning_rate": 0.01,
    "policy_learning_rate": 0.003,
    "schedule_steps": 7,
    "lam": 0.7,
    "beta": 0.35,
    "eta": 0.6,
    "temperature": 6.0,
    "tau": 0.6,
    "alpha": 1.5,
}
STEPS, ROWS = 6, 24
# Plain gradient steps show a gradient's scale, which Adam hides.
OPTIMIZERS = {"Adam": lambda rate: optax.adam(rate, *EXACT_BETAS), "SGD": optax.sgd}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def torch_optimizer(torch, name):
    options = {"betas": EXACT_BETAS} if name == "Adam" else {}
    return functools.partial(getattr(torch.optim, name), **options)


def start(algorithm, s, bounds=(-1, 1), **own):
    spec = jaxrl.Spec(
        jaxrl.Box(-np.inf, np.inf, (s["obs_dim"],)), jaxrl.Box(*bounds, (s["act_dim"],))
    )
    config = algorithm.Config(
        learning_rate=s["value_learning_rate"],
        actor_learning_rate=s["policy_learning_rate"],
        actor_decay_updates=s["schedule_steps"],
        discount=s["discount"],
        target_rate=s["target_rate"],
        hidden=s["hidden"],
        weighting="absolute",
        max_weight=100,
        **own,
    )
    return algorithm.init(jax.random.key(0), spec, config)


def start_dilo(s, value, policy, **options):
    state = start(
        dilo,
        s,
        divergence_weight=s["lam"],
        expert_share=s["beta"],
        backward_weight=s["eta"],
        inverse_temperature=s["temperature"],
        **options,
    )
    value = from_state_dict({"v" + k[1:]: x for k, x in value.items()}, state.params["value"])
    params = {"value": value, "actor": from_state_dict(policy, state.params["actor"])}
    return state.replace(params=params, target_params=value)


def twins(params):
    """The reference calls its twins q1 and q2, whatever they estimate."""
    return {"q" + name[1:]: x for name, x in to_state_dict(params).items()}


def in_their_names(metrics):
    """Those of DILO's code, or of ReCOIL's."""
    value_loss = metrics.get("value_loss", metrics["loss"])
    theirs = {"v_loss": value_loss, "policy_loss": metrics["actor_loss"]}
    return metrics | theirs | {"critic_loss": metrics["loss"]}


def assert_same(ours, theirs, **tolerances):
    for name, value in theirs.items():
        np.testing.assert_allclose(ours[name], value, err_msg=name, **tolerances)


def assert_same_weights(ours, module):
    assert ours.keys() == module.state_dict().keys()
    assert_same(ours, module.state_dict(), rtol=0, atol=2e-5)


def random_batches(torch, seed):
    """Observations are large enough to reach every clip: of the ratio, the exponent and the cap."""
    generator = torch.Generator().manual_seed(seed)

    def batch():
        seen = 6 * torch.randn(3, ROWS, SETTINGS["obs_dim"], generator=generator)
        names = "observations", "next_observations", "next_next_observations"
        return dict(zip(names, seen, strict=True)) | {
            "actions": 2 * torch.rand(ROWS, SETTINGS["act_dim"], generator=generator) - 1,
            "masks": (torch.rand(ROWS, generator=generator) > 0.25).float(),
            "is_expert": (torch.arange(ROWS) % 3 == 0).float(),
        }

    return [(batch(), batch()) for _ in range(STEPS)]


def widen(torch, *modules):
    with torch.no_grad():
        for module in modules:
            for parameter in module.parameters():
                parameter *= 1.7


def in_units(batch, low, high):
    return batch | {"actions": low + (high - low) * (batch["actions"] + 1) / 2}


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize(("optimizer", "bounds"), [("Adam", (-1, 1)), ("SGD", (2, 10))])
def test_dilo_matches_pytorch(torch, optimizer, bounds):
    from tests.reference.imitation import DILO

    torch.manual_seed(0)
    reference = DILO(SETTINGS, torch_optimizer(torch, optimizer))
    widen(torch, reference.value, reference.target)
    weights = reference.value.state_dict(), reference.policy.state_dict()
    state = start_dilo(SETTINGS, *weights, bounds=bounds, optimizer=OPTIMIZERS[optimizer])
    update, capped, lowest = jax.jit(dilo.update), [], []
    for offline, expert in random_batches(torch, 1):
        del expert["actions"]
        lowest.append(reference.residuals(expert)[0].min().item())
        state, metrics = update(state, paired_batch(in_units(offline, *bounds), expert))
        assert_same(
            in_their_names(metrics), reference.update(offline, expert), rtol=1e-4, atol=1e-6
        )
        capped.append(metrics["capped_share"])

    assert 0 < max(capped) < 1
    assert min(lowest) < -2
    assert_same_weights(twins(state.params["value"]), reference.value)
    assert_same_weights(twins(state.target_params), reference.target)
    assert_same_weights(to_state_dict(state.params["actor"]), reference.policy)


class TestGoldenDilo:
    @pytest.fixture
    def recording(self):
        return golden.Recording("dilo.npz")

    def first_weights(self, recording):
        policy = {k.removeprefix("net."): x for k, x in recording.group("init/policy").items()}
        return recording.group("init/value"), policy

    def batches(self, recording):
        expert = recording.group("expert")
        for i, offline in enumerate(recording.batches()):
            yield offline, {name: column[i] for name, column in expert.items()}

    def check(self, recording, history, value, target, policy):
        for name, expected in recording.group("metrics").items():
            ours = np.array([metrics[name] for metrics in history])
            if name.startswith("unseen"):  # The original gives −1 for an empty group.
                ours = np.nan_to_num(ours, nan=-1)
            np.testing.assert_allclose(ours, expected, rtol=golden.LOSS_RTOL, err_msg=name)
        recording.check_parameters("final/value", value)
        recording.check_parameters("final/target", target)
        recording.check_parameters("final/policy", {f"net.{k}": x for k, x in policy.items()})

    def test_jaxrl(self, recording):
        state, history = start_dilo(recording.config, *self.first_weights(recording)), []
        for offline, expert in self.batches(recording):
            state, metrics = jax.jit(dilo.update)(state, paired_batch(offline, expert))
            history.append(in_their_names(metrics))
        value, target = twins(state.params["value"]), twins(state.target_params)
        self.check(recording, history, value, target, to_state_dict(state.params["actor"]))

    def test_the_reference(self, recording, torch):
        from tests.reference.imitation import DILO

        def tensors(arrays):
            return {name: torch.from_numpy(x) for name, x in arrays.items()}

        reference = DILO(recording.config)
        value, policy = map(tensors, self.first_weights(recording))
        modules = reference.value, reference.target, reference.policy
        for module, weights in zip(modules, (value, value, policy), strict=True):
            module.load_state_dict(weights)
        history = [
            reference.update(*(tensors(b | {"masks": np.float32(~b["terminated"])}) for b in pair))
            for pair in self.batches(recording)
        ]
        self.check(recording, history, *(module.state_dict() for module in modules))


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize(("optimizer", "bounds"), [("Adam", (-1, 1)), ("SGD", (-3, -1))])
def test_recoil_matches_pytorch(torch, optimizer, bounds):
    from tests.reference.imitation import ReCOIL

    torch.manual_seed(0)
    s = SETTINGS | ({"value_learning_rate": 3e-4} if optimizer == "SGD" else {})
    reference = ReCOIL(s, torch_optimizer(torch, optimizer))
    widen(torch, reference.critic, reference.target, reference.value)
    reference.log_std.data = torch.tensor([-0.5, 0.4, 2.5])
    own = {"value_temperature": s["tau"], "inverse_temperature": s["alpha"]}
    state = start(recoil, s, bounds, optimizer=OPTIMIZERS[optimizer], **own)
    like = state.params
    critic = from_state_dict(reference.critic.state_dict(), like["critic"])
    actor = {
        "network": from_state_dict(reference.policy.state_dict(), like["actor"]["network"]),
        "log_std": jnp.array(reference.log_std.tolist()),
    }
    value = from_state_dict(reference.value.state_dict(), like["value"])
    params = {"critic": critic, "value": value, "actor": actor}
    state, update = state.replace(params=params, target_params=critic), jax.jit(recoil.update)

    capped = []
    for pair in random_batches(torch, 2):
        state, metrics = update(state, paired_batch(*(in_units(b, *bounds) for b in pair)))
        assert_same(in_their_names(metrics), reference.update(*pair), rtol=1e-4, atol=1e-6)
        capped.append(metrics["capped_share"])

    assert 0 < max(capped) < 1  # So some exponents are clipped too: the cap is at z = 5.1.
    assert_same_weights(to_state_dict(state.params["critic"]), reference.critic)
    assert_same_weights(to_state_dict(state.target_params), reference.target)
    assert_same_weights(to_state_dict(state.params["value"]), reference.value)
    assert_same_weights(to_state_dict(state.params["actor"]["network"]), reference.policy)
    np.testing.assert_allclose(state.params["actor"]["log_std"], reference.log_std.data, atol=2e-5)


class Reads(nn.Module):
    """Gives one entry of the observation."""

    entry: int

    @nn.compact
    def __call__(self, inputs):
        return jax.tree.leaves(inputs)[0][:, self.entry, None] * self.param("one", lambda _: 1.0)


def test_recoil_matches_the_worked_example():
    """An observation is (its Q, its V, 0), and no network moves."""
    frozen = {"value_learning_rate": 0.0, "policy_learning_rate": 0.0, "discount": 0.99}
    state = start(
        recoil,
        SETTINGS | frozen | {"obs_dim": 3, "act_dim": 1},
        value_temperature=1,
        inverse_temperature=3,
        critic=Reads(0),
        value=Reads(1),
        actor=Reads(2),
    )
    rows = functools.partial(dict, actions=np.full((2, 1), np.sqrt(2 - np.log(2 * np.pi))))
    batch = paired_batch(  # Those actions have log π = −1.
        rows(
            observations=[[1.0, 0, 0], [-2, 0, 0]],
            next_observations=[[0, 10.0, 0]] * 2,
            masks=[1, 0],
        ),
        rows(observations=[[3.0, 0, 0], [0, 0, 0]]),
    )
    metrics = jax.jit(recoil.update)(state, batch)[1]
    expected = {"v_loss": 0.046143, "actor_loss": 10.0440, "critic_loss": 59030.3}
    assert_same(in_their_names(metrics), expected, rtol=1e-5)
    np.testing.assert_allclose(recoil.critic_target(state, batch["offline"]), [7.9, -200], 1e-5)
