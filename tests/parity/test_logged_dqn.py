"""Logged DQN against PyTorch, from the same weights and batches, and both against the recording."""

import functools
import json

import jax
import numpy as np
import optax
import pytest

from jaxrl.algorithms import logged_dqn
from jaxrl.data import Decision
from jaxrl.networks import from_state_dict, to_state_dict
from tests import golden
from tests.helpers import EXACT_BETAS, vector_spec

# The recording's other case shows a quirk that is not reproduced.
CASES = ["double_q", "single_q_huber_multi_step", "sarsa_time_diff", "double_q_cpe", "bcq"]
RECORDED = {"q": "q", "reward": "reward", "value": "q_cpe", "imitator": "imitator"}


class Ours:
    def __init__(self, weights, targets, config):
        spec = vector_spec(weights["q"]["0.weight"].shape[1], 3, masked=True)
        state = logged_dqn.init(jax.random.key(0), spec, config)
        params, targets = (
            {name: from_state_dict(own[name], like) for name, like in template.items()}
            for own, template in ((weights, state.params), (targets, state.target_params))
        )
        self.state = state.replace(params=params, target_params=targets)

    def update(self, batch):
        extras = {"time_diff": batch["time_diff"], "metrics": {"cost": batch.get("cost")}}
        rows = Decision(
            observation=batch["state"],
            action=batch["action"],
            reward=batch["reward"],
            next_observation=batch["next_state"],
            next_action=batch["next_action"],
            terminated=batch["not_terminal"] == 0,
            mask=batch["possible_actions_mask"],
            next_mask=batch["possible_next_actions_mask"],
            discount=self.state.config.discount ** batch["step"] if "step" in batch else None,
            extras=extras,
        )
        self.state, metrics = jax.jit(logged_dqn.update)(self.state, rows)
        return metrics

    def weights(self, name, target=False):
        return to_state_dict((self.state.target_params if target else self.state.params)[name])


class Theirs:
    def __init__(self, weights, targets, config, boost=None, **adam):
        torch = pytest.importorskip("torch")
        from tests.reference.dqn import mlp
        from tests.reference.logged_dqn import LoggedDQN

        def network(own):
            made = mlp(*own["0.weight"].shape[::-1], len(own["2.bias"]))
            made.load_state_dict({key: torch.tensor(value) for key, value in own.items()})
            return made

        self.trainer = LoggedDQN({n: network(w) for n, w in weights.items()}, config, adam, boost)
        self.trainer.targets = {name: network(targets[name]) for name in self.trainer.targets}
        self.update = self.trainer.update

    def weights(self, name, target=False):
        return (self.trainer.targets if target else self.trainer.networks)[name].state_dict()


def state_dict(recorded):
    return {
        f"{2 * i}.{name}": np.float32(recorded[f"{name[0]}{i}"]).T
        for i in range(2)
        for name in ("weight", "bias")
    }


def assert_same(ours, theirs, **tolerances):
    for name, value in theirs.items():
        np.testing.assert_allclose(ours[name], value, err_msg=name, **tolerances)


@pytest.mark.tiers(quick=2)
@pytest.mark.parametrize("trainer", [Ours, Theirs])
@pytest.mark.parametrize("name", CASES)
def test_golden(name, trainer):
    recording = json.loads(golden.find("masked_dqn.json").read_text())
    case, initial = recording["cases"][name], recording["initial"]
    given = case["config"]
    config = logged_dqn.Config(
        normalize_observations=False,
        learning_rate=recording["adam"]["lr"],
        discount=given["gamma"],
        target_rate=given["tau"],
        double=given["double_q"],
        sarsa=not given["maxq"],
        loss=given["loss"],
        time_gaps=given["use_time_diff"],
        learn_models=given["cpe"],
        policy_temperature=given["temperature"],
        bcq_threshold=given["bcq_threshold"],
        conservatism=0,
        supported_only=False,
        imitator_learning_rate=0,
        hidden=(len(initial["q"]["b0"]),),
        dueling=False,
    )
    names = ["q", *["reward", "value"] * given["cpe"], *["imitator"] * (name == "bcq")]
    weights = {name: state_dict(initial[RECORDED[name]]) for name in names}
    targets = {name: state_dict(initial[f"{RECORDED[name]}_target"]) for name in ("q", "value")}
    trainer, tolerances = trainer(weights, targets, config), {"rtol": 1e-4, "atol": 1e-5}

    for batch, losses in zip(recording["batches"], case["steps"], strict=True):
        batch = {k: np.array(v, int if k.endswith("action") else "f4") for k, v in batch.items()}
        if not given["multi_steps"]:
            del batch["step"]
        losses = {k.replace("q_cpe", "value"): v for k, v in losses.items() if v is not None}
        assert_same(trainer.update(batch), losses, **tolerances)
    for name, final in case["final"].items():
        own = name.replace("q_cpe", "value").removesuffix("_target")
        assert_same(trainer.weights(own, "target" in name), state_dict(final), **tolerances)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"bcq_threshold": 0.7, "time_gaps": True, "conservatism": 0.5},
        {"sarsa": True, "loss": "huber", "conservatism": 0},
    ],
    ids=str,
)
def test_losses_and_parameters_over_50_updates(settings):
    rng, boost = np.random.default_rng(0), [0.5, 0, -0.25]
    config = logged_dqn.Config(
        normalize_observations=False,
        discount=0.9,
        supported_only=False,
        policy_temperature=0.3,
        imitator_learning_rate=3e-3,
        reward_boost={0: 0.5, 2: -0.25},
        metrics=("cost",),
        hidden=(16,),
        dueling=False,
        optimizer=functools.partial(optax.adam, b1=EXACT_BETAS[0], b2=EXACT_BETAS[1]),
        **settings,
    )
    first = logged_dqn.init(jax.random.key(1), vector_spec(5, 3), config).params
    weights = {name: to_state_dict(params) for name, params in first.items()}
    ours = Ours(weights, weights, config)
    theirs = Theirs(weights, weights, config, boost, betas=EXACT_BETAS)
    for _ in range(50):
        batch = {name: rng.normal(0, 2, (32, 5)) for name in ("state", "next_state")}
        batch |= {name: rng.normal(0, 2, 32) for name in ("reward", "cost")}
        batch |= {"not_terminal": rng.random(32) < 0.8, "time_diff": rng.uniform(0.5, 4, 32)}
        batch = {name: np.float32(value) for name, value in batch.items()}
        for which in ("action", "next_action"):
            batch[which] = rng.integers(3, size=32)
            mask = np.eye(3, dtype=bool)[batch[which]] | (rng.random((32, 3)) < 0.5)
            batch[f"possible_{which}s_mask"] = mask
        assert_same(ours.update(batch), theirs.update(batch), rtol=1e-4)
    for name in weights:
        assert_same(ours.weights(name), theirs.weights(name), atol=1e-5)
    for name in ("q", "value"):
        assert_same(ours.weights(name, True), theirs.weights(name, True), atol=1e-5)
