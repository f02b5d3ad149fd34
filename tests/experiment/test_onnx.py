"""Exported ONNX models, run by onnxruntime, against the policies that they were made from."""

import json
import subprocess
import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl import Box, Discrete, Hybrid, MultiDiscrete, Spec
from jaxrl.algorithms import BUILT_IN, logged_dqn
from jaxrl.experiment.onnx import program
from tests.helpers import ONLY_DISCRETE, TINY_CONFIGS, TINY_LOGGED
from tools import samples

pytest.importorskip("jax2onnx")  # Its extra holds JAX back, so not every environment has it.
onnx, onnxruntime = map(pytest.importorskip, ["onnx", "onnxruntime"])

VECTOR, PUSH = Box(-5, 5, (3,)), Box([0, -3], [8, -1])
MASKED, TEAM = Spec(VECTOR, Discrete(3, start=1), masked=True), Spec(VECTOR, Discrete(3), 2)
PICTURE = {"camera": Box(0, 255, (40, 40, 3), np.uint8), "keys": MultiDiscrete([2, 3])}
PARTS = Hybrid({"gear": Discrete(3), "push": PUSH, "switches": MultiDiscrete([2, 3])})


def policy_of(name, spec, explore=False, **changes):
    algorithm = BUILT_IN[name]
    state = algorithm.init(jax.random.key(1), spec, TINY_CONFIGS[name].replace(**changes))
    return algorithm.policy(state, explore=explore)


def opened(policy, folder):
    jaxrl.export(policy, path := folder / "policy.onnx")
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return session, lambda given: dict(zip(names, session.run(None, given), strict=True))


def assert_acts_alike(policy, observations, folder, masks=None):
    """Observations have axes (episode, step). The episodes are played as one batch."""
    session, run = opened(policy, folder)
    takes = {own.name: own.shape for own in session.get_inputs()}
    episodes, steps = jax.tree.leaves(observations)[0].shape[:2]
    actors = [jaxrl.Actor(policy) for _ in range(episodes)]
    held = {"memory": np.zeros((episodes, takes["memory"][1]), "f4")} if "memory" in takes else {}
    held |= {"reward": np.full(episodes, -1, "f4")} if "reward" in takes else {}
    for t in range(steps):
        shown, mask = jax.tree.map(lambda x, t=t: x[:, t], (observations, masks))
        found = run(program.named("observation", shown) | program.named("mask", mask) | held)
        for i, act in enumerate(actors):
            own, legal = jax.tree.map(lambda x, i=i: x[i], (shown, mask))
            for name, expected in program.named("action", act(own, -1.0, legal)).items():
                np.testing.assert_allclose(found[name][i], expected, rtol=1e-4, atol=1e-5)
        held |= {"memory": found["next_memory"]} if "memory" in takes else {}


# A flow has no greedy policy. Its export is tested with its noise, beside the algorithm.
GREEDY = [name for name in BUILT_IN if name not in ("flow_bc", "fql")]


@pytest.mark.tiers(quick=0, ci=3)
@pytest.mark.parametrize("name", dict.fromkeys(["decision_transformer", "crossq", "bc", *GREEDY]))
def test_every_algorithms_greedy_policy_on_real_observations(name, tmp_path):
    env = jaxrl.envs.make("Acrobot-v1" if name in ONLY_DISCRETE else "Pendulum-v1")
    data = jaxrl.collect(env, jaxrl.random_policy(env), episodes=7, max_steps=6)
    algorithm = BUILT_IN[name]
    state = algorithm.init(jax.random.key(1), env.spec, TINY_CONFIGS[name])
    if hasattr(algorithm, "prepare"):
        state = algorithm.prepare(
            state, dict.fromkeys(getattr(algorithm, "DATASETS", ()), data) or data
        )
    assert_acts_alike(algorithm.policy(state), data.observation.reshape(7, 6, -1), tmp_path)


@pytest.mark.tiers(quick=0, ci=3)
@pytest.mark.parametrize(
    ("name", "spec", "changes"),
    [
        ("dqn", Spec(PICTURE, Discrete(4)), {}),
        ("ppo", Spec(VECTOR, PARTS, masked=True), {}),
        ("pqn", TEAM, {"memory": "gru", "agent_weights": "with_id"}),
        ("ppo", TEAM, {"memory": "lstm", "agent_weights": "separate"}),
        ("sac", Spec(VECTOR, PUSH, 2), {}),
        ("decision_transformer", MASKED, {}),
        ("bc", Spec(Discrete(4), MultiDiscrete([[2, 3]], start=1)), {"context": 3}),
    ],
    ids=["images", "parts", "team", "separate", "continuous team", "masks", "window"],
)
def test_every_kind_of_space_and_memory(name, spec, changes, tmp_path):
    rng, leading = np.random.default_rng(0), (4, 5, *spec.agent_shape)

    def draw(space):
        high = space.high if isinstance(space, Box) else 2
        return (rng.random(leading + space.shape) * high).astype(space.dtype)

    masks = rng.random((*leading, spec.action._mask_size)) < 0.6 if spec.masked else None
    observations = jax.tree.map(draw, spec.observation)
    assert_acts_alike(policy_of(name, spec, **changes), observations, tmp_path, masks)


@pytest.mark.tiers(quick=0, ci=1)
@pytest.mark.parametrize("name", ["sac", "ppo", "discrete_sac"])
def test_a_stochastic_policy_gives_its_distributions_parameters(name, tmp_path):
    policy = policy_of(name, Spec(VECTOR, Discrete(3) if name in ONLY_DISCRETE else PUSH), True)
    observation = np.float32([1, -2, 0.5])
    found = {
        k: x[0] for k, x in opened(policy, tmp_path)[1]({"observation": [observation]}).items()
    }
    keys, rng = jax.random.split(jax.random.key(0), 20_000), np.random.default_rng(0)
    drawn = jax.vmap(lambda key: policy.act((), key, jaxrl.TimeStep(observation))[1])(keys)

    if name == "discrete_sac":  # As the manual says to draw.
        own = rng.choice(3, len(keys), p=found["probabilities"])
    else:
        noise = np.exp(found["log_std"]) * rng.normal(size=drawn.shape)
        unit = (
            np.tanh(found["mean_before_tanh"] + noise) if name == "sac" else found["mean"] + noise
        )
        own = PUSH.low + (unit.clip(-1, 1) + 1) / 2 * (PUSH.high - PUSH.low)
    for moment in (np.mean, np.std):
        np.testing.assert_allclose(moment(own, axis=0), moment(drawn, axis=0), atol=0.08)


@pytest.mark.slow
def test_a_tables_policy_takes_features_by_name_and_gives_labels(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.lognormal(3, 1, 60), "city": rng.choice(["Oslo", "Łódź"], 60)})
    table["probabilities"] = rng.normal(size=60)  # A name that the model has for an output.
    table["offer"] = rng.choice(["call", "<b>mail"], 60)
    table["reward"] = (table.city == "Oslo") == (table.offer == "call")
    columns = {"action": "offer", "features": ["age", "city", "probabilities"], "propensity": None}
    data, config = jaxrl.data.load(table, columns=columns), TINY_LOGGED.replace(learning_rate=0.03)
    policy = jaxrl.train(logged_dqn, data=data, config=config, steps=100, progress=False).policy()
    session, run = opened(policy, tmp_path)

    rows = table[columns["features"]].copy()
    rows.loc[0, "age"], rows.loc[1, "city"] = np.nan, "Atlantis"
    given = {"age": rows.age.to_numpy("f4"), "city": rows.city.to_numpy(object)}
    found = run(given | {"observation/probabilities": rows.probabilities.to_numpy("f4")})
    act, space = jaxrl.Actor(policy), data.spec.observation
    expected = [data.spec.action.names[act(space.encode(row))] for row in rows.to_dict("records")]
    assert found["action_label"].tolist() == expected
    assert set(expected) == {"call", "<b>mail"}
    spaces = json.loads(session.get_modelmeta().custom_metadata_map["spaces"])
    assert spaces["action"]["names"] == list(data.spec.action.names)


@pytest.mark.slow
def test_a_model_has_the_names_and_the_answers_of_the_first_version(tmp_path):
    old = onnxruntime.InferenceSession(samples.SAMPLES / "policy-v1.onnx")
    _, run = opened(jaxrl.load(samples.SAMPLES / "0.1.0" / "logged_dqn").policy(), tmp_path)
    given = {
        "age": np.float32([25, 45, 75, np.nan]),
        "city": np.array(["Oslo", "Rome"] * 2, object),
    }
    names = [output.name for output in old.get_outputs()]
    assert names == ["action", "probabilities", "action_label"]
    np.testing.assert_equal([run(given)[name] for name in names], old.run(None, given))


PLAY = """
import sys; sys.modules.update(jax=None, jaxrl=None, onnx=None)
import gymnasium, onnxruntime
session, env = onnxruntime.InferenceSession("policy.onnx"), gymnasium.make("Pendulum-v1")
observation, memory, total, done = env.reset(seed=0)[0], [[0.0] * 5], 0, False
while not done:
    action, memory = session.run(None, {"observation": [observation], "memory": memory})
    observation, reward, _, done, _ = env.step(action[0])
    total += reward
print(total)
"""


@pytest.mark.slow
def test_a_whole_episode_where_jax_cannot_be_imported(tmp_path):
    policy = jaxrl.load(samples.SAMPLES / "0.1.0-3" / "bc-memory").policy()
    jaxrl.export(policy, tmp_path / "policy.onnx")
    done = subprocess.run(
        [sys.executable, "-c", PLAY], cwd=tmp_path, capture_output=True, check=True
    )
    act, env, total = jaxrl.Actor(policy), gymnasium.make("Pendulum-v1"), 0
    observation = env.reset(seed=0)[0]
    for _ in range(200):
        observation, reward, *_ = env.step(act(observation))
        total += reward
    assert float(done.stdout) == pytest.approx(total, rel=1e-3)


def on_the_host(x):
    return jax.pure_callback(
        np.sin, jax.ShapeDtypeStruct((2,), "f4"), x[:2], vmap_method="expand_dims"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxrl.random_policy(Spec(VECTOR, PUSH)), "depends on random draws"),
        (lambda: policy_of("sac", Spec(VECTOR, PUSH), True, noise_correlation=0.5), "its memory"),
        (lambda: policy_of("sac", Spec(VECTOR, PUSH), compute_dtype="bfloat16"), "in bfloat16"),
        (lambda: on_the_host, "pure_callback"),
        (lambda: lambda x: x[:2] % 2, "its operation rem "),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name_and_the_old_file_stays(
    make, message, tmp_path
):
    (path := tmp_path / "policy.ONNX").write_text("old")
    with pytest.raises(ValueError, match=f"(?s)cannot be exported to ONNX.*{message}"):
        jaxrl.export(make(), path, env=Spec(VECTOR, PUSH))
    assert path.read_text() == "old"


@pytest.mark.slow
def test_a_model_that_the_converter_got_wrong_is_refused(tmp_path, monkeypatch):
    import jax2onnx

    convert = jax2onnx.to_onnx
    monkeypatch.setattr(
        jax2onnx, "to_onnx", lambda _, *a, **k: convert(lambda x: x[:, 1:], *a, **k)
    )
    with pytest.raises(ValueError, match="the converted model gives a wrong action"):
        jaxrl.export(lambda x: jnp.tanh(x[:2]), tmp_path / "a.onnx", env=Spec(VECTOR, PUSH))


@pytest.mark.parametrize("x", [[0.5, 1.5, 2.5], [0.5, 2, 3]], ids=["no slots", "free slots"])
def test_a_table_of_plain_numbers_is_exported(x, tmp_path):
    data = jaxrl.data.load(pd.DataFrame({"x": x, "action": [0, 1, 0], "reward": 1}))
    state = logged_dqn.init(jax.random.key(0), data.spec, TINY_CONFIGS["logged_dqn"])
    policy = logged_dqn.policy(logged_dqn.prepare(state, data), temperature=1)
    (found,) = opened(policy, tmp_path)[1]({"x": np.float32(x)})["probabilities"][:1]
    expected = jaxrl.predict(policy, pd.DataFrame({"x": x})).filter(like="probability_")
    np.testing.assert_allclose(found, expected.iloc[0], rtol=1e-5)
