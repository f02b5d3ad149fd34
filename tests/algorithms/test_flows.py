"""Flow policies: their modes, their chunks, and playing them outside a loop."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import flow_bc, fql
from jaxrl.algorithms.parts.batches import canonical
from jaxrl.data import ChunkSampler, Episodes
from tests.datasets import LENGTHS, counter, random_episodes
from tests.helpers import TINY_CONFIGS

KEY, QUIET = jax.random.key(0), {"progress": False}


def two_modes(centre, unit, steps=2000):
    """One-step episodes that go to +1 three times in four, and otherwise to −1, which pays more."""
    rng = np.random.default_rng(0)
    side = np.where(rng.random((steps, 1)) < 0.75, 1, -1)
    action = centre + unit * (side + rng.normal(0, 0.03, side.shape))
    seen, ends = rng.normal(size=(steps, 2)), np.ones(steps, bool)
    return Episodes.from_arrays(observation=seen, action=action, reward=2 - side, terminated=ends)


def drawn(policy, count=4000):
    def act(key):
        return policy.act(policy.initial_memory(), key, jaxrl.TimeStep(np.zeros(2)))[1]

    return np.ravel(jax.jit(jax.vmap(act))(jax.random.split(KEY, count)))


@pytest.mark.slow
def test_two_modes_keep_their_proportions_in_any_units():
    for centre, unit in [(0, 1), (5000, 300), (0, 1e-4)]:
        data, config = two_modes(centre, unit), {"hidden": (32, 32), "learning_rate": 0.01}
        run = jaxrl.train(flow_bc, data=data, config=config, steps=2000, **QUIET)
        actions = (drawn(run.policy()) - centre) / unit
        assert np.mean(actions > 0) == pytest.approx(0.75, abs=0.04)
        assert np.mean(np.abs(np.abs(actions) - 1) < 0.25) > 0.9


@pytest.mark.slow
def test_fql_moves_to_the_better_mode_unless_it_is_held():
    config, sweep = {"hidden": (32, 32), "batch_size": 64}, {"cloning_weight": [1e-3, 10]}
    run = jaxrl.train(fql, data=two_modes(0, 1), config=config, sweep=sweep, steps=2000, **QUIET)
    free, held = (drawn(run.select(cloning_weight=x).policy()) for x in (1e-3, 10))
    assert np.mean(free < 0) > 0.95
    assert np.mean(held > 0) == pytest.approx(0.75, abs=0.08)


@pytest.mark.slow
def test_past_a_demonstrations_end_it_holds_the_last_action():
    steps = np.tile(np.arange(4.0), 50)[:, None]
    seen, action = np.hstack([3 - steps, 0 * steps]), np.tile([0.0, 10, 30, 20], 50)[:, None]
    data = Episodes.from_arrays(observation=seen, action=action, terminated=steps[:, 0] == 3)
    config = {"hidden": (32, 32), "learning_rate": 0.01, "chunk_size": 3, "batch_size": 64}
    act = jaxrl.Actor(jaxrl.train(flow_bc, data=data, config=config, steps=2000, **QUIET).policy())
    played = np.reshape([act(seen[3]) for _ in range(60)], (-1, 3))
    np.testing.assert_allclose(np.median(np.abs(played - 20), axis=0), 0, atol=1.5)


def test_a_chunk_stops_at_the_end_of_its_episode():
    data = counter()
    batch = ChunkSampler(data, 4, 3).gather(np.arange(data.steps))
    expected = [
        [10 * episode + t for t in range(step, min(step + 3, length))]
        for episode, length in enumerate(LENGTHS)
        for step in range(length)
    ]
    chunks = zip(*map(np.asarray, (batch.chunk.actions, batch.chunk.inside)), strict=True)
    assert [actions[inside, 0].tolist() for actions, inside in chunks] == expected


def test_fqls_reward_is_the_chunks_discounted_sum():
    config = TINY_CONFIGS["fql"].replace(chunk_size=2, discount=0.5)
    rows = fql.sampler(config, data := counter()).gather(np.arange(6))
    batch = canonical(jax.eval_shape(fql.init, KEY, data.spec, config).replace(config=config), rows)
    assert batch.reward.tolist() == [1 + 2 / 2, 2 + 3 / 2, 3, 4, 5 + 6 / 2, 6]
    assert batch.chunk.inside.sum(1).tolist() == [2, 2, 1, 1, 2, 1]
    assert batch.next_observation[0].tolist() == [0, 2]
    assert batch.discount[0] == 0.25
    with pytest.raises(ValueError, match="chunk_size is 5, but no episode is over 4 steps"):
        fql.sampler(config.replace(chunk_size=5), counter())


@pytest.mark.slow
def test_fql_goes_on_in_an_env_with_its_chunks_and_its_data():
    env = jaxrl.envs.make("Pendulum-v1")
    data, config = random_episodes(env.spec, [9, 6]), TINY_CONFIGS["fql"].replace(chunk_size=2)
    before = jaxrl.train(fql, data=data, config=config, steps=10, **QUIET)
    options = {"steps": 40, "eval_every": 40, "eval_episodes": 0, "adapt": False, **QUIET}
    after = jaxrl.train(fql, env=env, state=before.state, prior=data, **options)
    assert after.config.chunk_size == 2
    assert after.state.updates > 10
    assert np.isfinite(after.latest[0]["training/q1_loss"])


@pytest.mark.tiers(quick=0, ci=1)
@pytest.mark.parametrize("algorithm", [flow_bc, fql])
def test_onnx_takes_the_noise_and_plays_a_chunk_from_its_memory(algorithm, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    seen = {"camera": jaxrl.Box(0, 255, (36, 36, 1), np.uint8), "arm.state": jaxrl.Box(-1, 1, (3,))}
    data = random_episodes(jaxrl.Spec(seen, jaxrl.Box(-2, 9, (2,))), [6])
    config = TINY_CONFIGS[algorithm.__name__.rpartition(".")[2]]
    config = config.replace(chunk_size=2, encoder_width=4, convolutions=((2, 8, 4),))
    policy = algorithm.policy(algorithm.prepare(algorithm.init(KEY, data.spec, config), data))
    jaxrl.export(policy, tmp_path / "policy.onnx")
    session, act = runtime.InferenceSession(tmp_path / "policy.onnx"), jax.jit(policy.act_on_noise)
    memory, ours, actions = np.zeros((1, 4), np.float32), policy.initial_memory(), []
    for step, noise in enumerate(np.float32(np.random.default_rng(0).normal(size=(4, 1, 4)))):
        shown = {name: x[step] for name, x in data.observation.items()}
        given = {f"observation/{name}": x[None] for name, x in shown.items()}
        given |= {"noise": noise, "memory": memory}
        action, memory = session.run(["action", "next_memory"], given)
        ours, expected = act(ours, noise[0], jaxrl.TimeStep(shown))
        np.testing.assert_allclose(action[0], expected, atol=1e-4)
        actions.append(action)
    assert len(np.unique(actions, axis=0)) == 4
