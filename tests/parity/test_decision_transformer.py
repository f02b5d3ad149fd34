"""Decision Transformer and behaviour cloning against the golden recordings and PyTorch."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import bc
from jaxrl.algorithms import decision_transformer as dt
from jaxrl.data import Episodes
from jaxrl.networks import from_state_dict, to_state_dict
from tests.golden import LOSS_RTOL, PARAMETER_ATOL, Recording

FILES = {"decision_transformer.npz": dt, "behavior_cloning.npz": bc}


def spec_of(c):
    actions = (
        jaxrl.Discrete(c["act_dim"]) if c.get("discrete") else jaxrl.Box(-1, 1, (c["act_dim"],))
    )
    return jaxrl.Spec(jaxrl.Box(-np.inf, np.inf, (c["obs_dim"],)), actions)


def start(algorithm, c, data, state_dict, **more):
    """A prepared state with the reference's settings and weights."""
    shared = {name: c[name] for name in ("learning_rate", "weight_decay", "dropout", "context")}
    shared |= {"warmup_updates": c["warmup_steps"], "batch_size": c["batch_size"], **more}
    if algorithm is bc:
        config = bc.Config(**shared, hidden=(c["embed_dim"],) * c["layers"], anchor="start")
        state = bc.prepare(bc.init(jax.random.key(0), data.spec, config), data)
        return state.replace(params=from_state_dict(state_dict, state.params))
    config = dt.Config(
        **shared,
        **{name: c[name] for name in ("return_scale", "layers", "heads", "max_episode_steps")},
        **dict.fromkeys(["predict_state", "predict_return"], c.get("all_heads", False)),
        width=c["embed_dim"],
        max_grad_norm=c["clip_norm"],
    )
    state = dt.prepare(dt.init(jax.random.key(0), data.spec, config), data)
    return dt.load_state_dict(state, state_dict)


def golden_start(name, weights="init"):
    golden = Recording(name)
    arrays = golden.group("data")
    data = Episodes.from_arrays(
        observation=arrays["observations"],
        action=arrays["actions"],
        reward=arrays["rewards"],
        lengths=arrays["lengths"],
        env=spec_of(golden.config),
    )
    state = start(FILES[name], golden.config, data, golden.group(weights))
    sampler = FILES[name].sampler(state.config, data)
    windows = [sampler.gather(data.starts[b["episode"]] + b["start"]) for b in golden.batches()]
    return golden, state, windows


def check_parameters(found, expected):
    """The key's bias has no effect and no true gradient, so Adam moves it by rounding noise."""
    assert found.keys() <= expected.keys()
    unused = ("transformer.wte", "predict_state", "predict_return")
    assert all(name.startswith(unused) for name in expected.keys() - found.keys())
    for name, value in found.items():
        pair = np.stack([value, expected[name]])
        if name.endswith("c_attn.bias"):
            pair = pair.reshape(2, 3, -1)[:, ::2]
        np.testing.assert_allclose(*pair, rtol=0, atol=PARAMETER_ATOL, err_msg=name)


def play(policy, observations, rewards):
    act = jaxrl.Actor(policy)
    return [act(*step) for step in zip(observations, [0, *rewards[:-1]], strict=True)]


def play_reference(agent, observations, rewards):
    actions = []
    for observation, reward in zip(observations, rewards, strict=True):
        actions.append(agent.act(observation).copy())
        agent.earn(reward)
    return actions


@pytest.fixture
def reference():
    pytest.importorskip("torch")
    from tests.reference import decision_transformer

    return decision_transformer


def model_of(reference, algorithm, c):
    kind = reference.DecisionTransformer if algorithm is dt else reference.BehaviourCloning
    return kind(reference.Settings.of(c))


@pytest.mark.parametrize("name", FILES)
def test_windows_match_golden(name):
    golden, state, windows = golden_start(name)
    c, (mean, std) = golden.config, jax.tree.leaves(state.preprocessor.normalizer)
    np.testing.assert_allclose(mean, golden.arrays["data/obs_mean"], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(std, golden.arrays["data/obs_std"], rtol=1e-5)
    for window, expected in zip(windows, golden.batches(), strict=True):
        found = {
            "observations": (window.observation - np.array(mean)) / np.array(std),
            "actions": window.action,
            "returns_to_go": window.return_to_go / c["return_scale"],
            "timesteps": np.minimum(window.timestep, c["max_episode_steps"] - 1),
            "mask": window.valid,
        }
        for key, value in found.items():
            np.testing.assert_allclose(value, expected[key], rtol=1e-5, atol=1e-6, err_msg=key)


@pytest.mark.parametrize("name", FILES)
def test_updates_match_golden(name):
    golden, state, windows = golden_start(name)
    update, losses = jax.jit(FILES[name].update), []
    for window in windows:
        state, metrics = update(state, window)
        losses.append(metrics["loss"])
    golden.check_losses(losses)
    check_parameters(to_state_dict(state.params), golden.group("final"))


def test_predictions_match_golden():
    golden, state, (window, *_) = golden_start("decision_transformer.npz")
    found, expected = jax.jit(dt.predict)(state, window).action, golden.arrays["first_predictions"]
    np.testing.assert_allclose(found[window.valid], expected[window.valid], atol=1e-5)


def test_the_original_state_dict_acts_as_golden():
    golden, state, _ = golden_start("decision_transformer.npz", "final")
    script, policy = (
        golden.group("rollout"),
        dt.policy(state, target_return=golden.config["target_return"]),
    )
    actions = play(policy, script["observations"], script["rewards"])
    np.testing.assert_allclose(actions, script["actions"], atol=1e-5)


@pytest.mark.parametrize("name", FILES)
def test_the_reference_matches_golden(name, reference):
    golden = Recording(name)
    model, arrays = model_of(reference, FILES[name], golden.config), golden.group("data")
    model.load_state_dict({k: reference.tensor(v) for k, v in golden.group("init").items()})
    keys, ends = ("observations", "actions", "rewards"), np.cumsum(arrays["lengths"])[:-1]
    parts = zip(*(np.split(arrays[key], ends) for key in keys), strict=True)
    data = reference.Dataset([dict(zip(keys, p, strict=True)) for p in parts], model.settings)
    trainer = reference.Trainer(model)
    golden.check_losses(
        [trainer.update(data.windows(b["episode"], b["start"])) for b in golden.batches()]
    )
    check_parameters({k: v.numpy() for k, v in model.state_dict().items()}, golden.group("final"))
    if script := golden.group("rollout"):
        agent = reference.Agent(model, data.mean, data.std, golden.config["target_return"])
        actions = play_reference(agent, script["observations"], script["rewards"])
        np.testing.assert_allclose(actions, script["actions"], atol=PARAMETER_ATOL)


@pytest.mark.slow
@pytest.mark.tiers(ci=2)
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (dt, {"discrete": True, "delayed": True}),
        (dt, {"all_heads": True, "heads": 1}),
        (bc, {"discrete": True}),
        (bc, {}),
    ],
)
def test_training_and_acting_match_pytorch(algorithm, options, reference):
    import torch

    c = {"obs_dim": 4, "act_dim": 3, "context": 5, "max_episode_steps": 7, "return_scale": 4.0}
    c |= {"embed_dim": 12, "layers": 2, "heads": 3, "dropout": 0.0, "batch_size": 8}
    c |= {"learning_rate": 3e-3, "weight_decay": 0.2, "warmup_steps": 4, **options}
    c["clip_norm"], delayed = 0.25 if algorithm is dt else None, c.get("delayed", False)
    rng, lengths, episodes = np.random.default_rng(0), [9, 1, 3, 12], []
    for n in lengths:
        seen = rng.normal(3, 2, (n + 1, 4)).astype(np.float32)
        actions = rng.integers(3, size=n) if c.get("discrete") else rng.uniform(-1, 1, (n, 3))
        episodes.append(
            {"observations": seen[:-1], "next_observations": seen[1:], "actions": actions}
            | {"rewards": rng.normal(1, 1, n)}
        )
    columns = {key[:-1]: np.concatenate([e[key] for e in episodes]) for key in episodes[0]}
    data = Episodes.from_arrays(**columns, lengths=lengths, env=spec_of(c))
    for episode in episodes if delayed else ():
        episode["rewards"] = np.append(0 * episode["rewards"][1:], episode["rewards"].sum())

    torch.manual_seed(0)
    model = model_of(reference, algorithm, c)
    trainer, theirs = reference.Trainer(model), reference.Dataset(episodes, model.settings)
    state = start(algorithm, c, data, model.state_dict(), **{"delayed": True} if delayed else {})
    sampler, update = algorithm.sampler(state.config, data), jax.jit(algorithm.update)
    for _ in range(8):
        chosen = rng.integers(len(lengths), size=c["batch_size"])
        starts = rng.integers(data.lengths[chosen])
        state, metrics = update(state, sampler.gather(data.starts[chosen] + starts))
        expected = trainer.update(theirs.windows(chosen, starts))
        np.testing.assert_allclose(metrics["loss"], expected, rtol=LOSS_RTOL)
    check_parameters(
        to_state_dict(state.params), {k: v.numpy() for k, v in model.state_dict().items()}
    )

    script = rng.normal(3, 2, (30, 4)).astype(np.float32), rng.normal(1, 3, 30)  # Past the table.
    policy = algorithm.policy(state, **{"target_return": 9.0} if algorithm is dt else {})
    agent = reference.Agent(model, theirs.mean, theirs.std, 9.0, delayed)
    np.testing.assert_allclose(play(policy, *script), play_reference(agent, *script), atol=1e-4)
