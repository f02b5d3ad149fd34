import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import dqn
from jaxrl.envs import Offloading, make
from jaxrl.loops.policies import RandomPolicy
from jaxrl.networks import from_state_dict, to_state_dict
from tests.golden import Recording
from tests.helpers import RAW

NAMES = {str(i): f"linear.{i}" for i in range(0, 20, 2)}


def play(env, arrivals, actions):
    state, first = env.start(arrivals[0])
    _, shown = jax.lax.scan(lambda s, x: env.advance(s, *x), state, (actions, arrivals[1:]))
    return np.concatenate([first.observation[None], shown.observation]), shown.reward


def play_plainly(arrivals, actions, servers, link_rate, capacity):
    """The model's equations, one number at a time, in float64."""
    vehicles = range(arrivals.shape[1])
    Q, U, Z = (np.zeros(len(vehicles)) for _ in range(3))
    H, Y, G, z_sum = (np.zeros((len(vehicles), servers)) for _ in range(4))
    observations, rewards = [np.column_stack([Q, Z, H, G])], []
    for t, chosen in enumerate(actions, 1):
        z, reward = np.zeros_like(H), 0
        for m in vehicles:
            Q[m] = max(Q[m] - U[m] + arrivals[t - 1, m], 0)
            U[m] = z[m, chosen[m]] = min(Q[m] + arrivals[t, m], link_rate[chosen[m]])
            q = Q[m] / arrivals[:t, m].mean() - 0.2
            Z[m] = max(Z[m] + q, 0)
            reward += 10 * U[m] - Z[m] * q
        H, z_sum = np.maximum(H - Y + z, 0), z_sum + z
        for m, n in np.ndindex(H.shape):
            share = H[m, n] / H[:, n].sum() if H[:, n].any() else 0
            Y[m, n] = min(H[m, n] + z[m, n], share * capacity[n])
            h = (H[m, n] / (z_sum[m, n] / (t + 1)) if z_sum[m, n] else 0) - 0.2
            before, G[m, n] = G[m, n], max(G[m, n] + h, 0)
            reward -= G[m, n] * (before + h) / servers
        observations.append(np.column_stack([Q, Z, H, G]))
        rewards.append(reward / len(vehicles))
    return observations, rewards


@pytest.fixture
def golden():
    return Recording("offloading.npz")


def recorded_env(golden):
    recorded = golden.config
    return Offloading(**{k: recorded[k] for k in vars(Offloading()) if k in recorded})


def test_an_episode_matches_the_golden_recording(golden):
    arrays = golden.arrays
    observations, rewards = play(recorded_env(golden), arrays["arrivals"], arrays["actions"])
    np.testing.assert_allclose(observations[:-1], arrays["observations"], rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(observations[1:], arrays["next_observations"], rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(rewards, arrays["rewards"], rtol=1e-4)


def test_replay_free_updates_match_the_golden_recording(golden):
    recorded, arrays, spec = golden.config, golden.arrays, recorded_env(golden).spec
    settings = {k: recorded[k] for k in ("hidden", "discount", "learning_rate", "loss")}
    config = dqn.Config(**settings, **RAW, replay="none", double=False, target_unit="episodes")
    state = dqn.init(jax.random.key(0), spec, config)
    names = {layer: NAMES[layer] for layer in state.params}
    state = state.replace(
        params=from_state_dict(golden.group("init"), state.params, names=names),
        target_params=from_state_dict(golden.group("init_target"), state.params, names=names),
    )
    steps = jaxrl.Transition(
        observation=arrays["observations"][:, None],
        action=arrays["actions"][:, None],
        reward=arrays["rewards"][:, None],
        next_observation=arrays["next_observations"][:, None],
        terminated=np.zeros((len(arrays["rewards"]), 1), bool),
    )
    buffer = dqn.buffer(config, spec)

    def learn(carry, rows):
        stored = buffer.add(carry[1], rows)
        state, metrics = dqn.update(carry[0], buffer.gather(stored, buffer.draw(stored, None)))
        return (state, stored), metrics["loss"]

    empty = buffer.init(jax.tree.map(lambda x: x[0], steps))
    (state, _), losses = jax.lax.scan(learn, (state, empty), steps)
    golden.check_losses(losses)
    golden.check_parameters("final", to_state_dict(state.params, names=names))


@pytest.mark.parametrize(("link_rate", "capacity"), [(3.2, (6, 2, 9)), ([2, 4, 7], 5.0)])
def test_limits_and_other_sizes_follow_the_equations(link_rate, capacity):
    rng = np.random.default_rng(0)
    arrivals, actions = rng.uniform(2.4, 3.6, (13, 4)), rng.integers(0, 3, (12, 4))
    env = Offloading(vehicles=4, servers=3, link_rate=link_rate, server_capacity=capacity)
    limits = (np.broadcast_to(limit, 3) for limit in (link_rate, capacity))
    expected = play_plainly(arrivals, actions, 3, *limits)
    for ours, theirs in zip(play(env, np.float32(arrivals), actions), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_the_baselines_have_the_published_returns():
    env = make("jaxrl/Offloading-v0")
    for policy, expected in [(RandomPolicy(env.spec), -496), (lambda _: np.arange(5), 596)]:
        result = jaxrl.evaluate(env, policy, episodes=300)
        # Both means are over 300 episodes, and the published one is rounded.
        assert abs(result.returns.mean() - expected) < 0.5 + 3 * result.returns.std() / 150**0.5
        assert (result.lengths == 19).all()
        assert not result.terminated.any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vehicles": 0}, "vehicles must be at least 1"),
        ({"server_capacity": (6, 6)}, "server_capacity has 2 entries, but servers is 5"),
        ({"link_rate": -1}, "link_rate must be above 0"),
        ({"arrival_low": 4}, "arrival_high − arrival_low must be at least 0"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        make("jaxrl/Offloading-v0", **settings)
