"""What the successors of DQN and SAC learn on tasks whose answers are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxrl
from jaxrl.algorithms import BUILT_IN, discrete_sac, qr_dqn, rainbow, sac, td3, tqc
from tests.helpers import RAW, TINY_CONFIGS, TINY_SAC, TINY_TD3, random_batch, vector_spec

KEY, ONE_STATE = jax.random.key(0), jaxrl.Spec(jaxrl.Discrete(1), jaxrl.Discrete(2))
PENDULUM = jaxrl.envs.make("Pendulum-v1")


def fitted(algorithm, spec, batch, updates, **settings):
    config = algorithm.Config(decay_updates=updates, hidden=(), **RAW, **settings)

    def update(state, _):
        return algorithm.update(state, batch)

    return jax.lax.scan(update, algorithm.init(KEY, spec, config), length=updates)


def one_step(rewards):
    """Action 0 earns these, and action 1 their negatives."""
    zeros = np.zeros(2 * len(rewards), np.int32)
    return jaxrl.Transition(
        observation=zeros,
        action=np.int32(np.repeat([0, 1], len(rewards))),
        reward=np.float32([*rewards, *-np.array(rewards)]),
        next_observation=zeros,
        terminated=zeros == 0,
    )


def test_qr_dqn_learns_the_quantiles_of_a_skewed_reward():
    batch = one_step(stats.expon.ppf((np.arange(200) + 0.5) / 200))
    settings = {"num_quantiles": 5, "huber_threshold": 0.01, "learning_rate": 0.05}
    state, _ = fitted(qr_dqn, ONE_STATE, batch, 400, **settings)
    expected = stats.expon.ppf([0.1, 0.3, 0.5, 0.7, 0.9])
    found = qr_dqn.return_quantiles(state, 0)
    np.testing.assert_allclose(found, [expected, -expected[::-1]], atol=0.03)


@pytest.mark.slow
def test_rainbow_learns_the_odds_of_a_skewed_reward_and_tells_of_those_past_its_range():
    # 0 lies on an atom, 1.25 between two, and 9 past the last.
    batch = one_step([0] * 5 + [1.25] * 2 + [9] * 3)
    settings = {"num_atoms": 7, "min_value": -3, "max_value": 3, "learning_rate": 0.2}
    state, metrics = fitted(rainbow, ONE_STATE, batch, 600, initial_noise=0.05, **settings)
    atoms, probs = rainbow.return_distribution(state, 0)
    expected = np.array([0, 0, 0, 0.5, 0.15, 0.05, 0.3])
    np.testing.assert_allclose(atoms, np.arange(-3, 4), atol=1e-6)
    np.testing.assert_allclose(probs, [expected, expected[::-1]], atol=0.01)
    np.testing.assert_allclose(metrics["clipped_share"], 0.3, atol=1e-5)
    assert "widen" in rainbow.diagnose(state.config, {"clipped_share": 0.3})[0]


def test_rainbow_explores_by_each_env_s_own_noise_and_is_greedy_without():
    spec = vector_spec(5, 3, masked=True)
    state = rainbow.init(KEY, spec, TINY_CONFIGS["rainbow"].replace(initial_noise=3))
    shown = jaxrl.TimeStep(jnp.ones(5), mask=jnp.array([True, False, True]))

    def actions(policy):
        act = jax.jit(jax.vmap(lambda key: policy.act((), key, shown)[1]))
        return set(act(jax.random.split(KEY, 64)).tolist())

    assert actions(rainbow.policy(state, explore=True)) == {0, 2}
    assert actions(rainbow.policy(state)) == {
        2 * rainbow.q_values(state, jnp.ones(5))[::2].argmax().item()
    }


def test_discrete_sac_finds_what_soft_value_iteration_does():
    rng, (alpha, discount) = np.random.default_rng(0), (0.5, 0.8)
    reward, after = rng.normal(size=(4, 3)), rng.integers(0, 4, (4, 3))
    legal, ends = ~np.eye(4, 3, dtype=bool), np.eye(4, 3, -1, dtype=bool)
    q = np.zeros((4, 3))
    for _ in range(200):
        value = alpha * special.logsumexp(q / alpha, axis=1, b=legal)
        q = reward + discount * ~ends * value[after]

    s, a = np.int32(np.nonzero(legal))
    batch = jaxrl.Transition(
        observation=s,
        action=a,
        reward=np.float32(reward[s, a]),
        next_observation=np.int32(after[s, a]),
        terminated=ends[s, a],
        mask=legal[s],
        next_mask=legal[after[s, a]],
    )
    spec = jaxrl.Spec(jaxrl.Discrete(4), jaxrl.Discrete(3), masked=True)
    settings = {"temperature": alpha, "learn_temperature": False, "target_rate": 0.2}
    state, _ = fitted(
        discrete_sac, spec, batch, 1500, learning_rate=0.05, discount=discount, **settings
    )
    np.testing.assert_allclose(discrete_sac.q_values(state, np.arange(4))[s, a], q[s, a], atol=0.01)
    shown = jaxrl.TimeStep(np.arange(4), mask=legal)
    probs = discrete_sac.policy(state, explore=True).distribution((), shown).probs
    np.testing.assert_allclose(probs, legal * np.exp((q - value[:, None]) / alpha), atol=0.01)


@pytest.mark.slow
def test_droq_s_dropout_is_on_in_targets_and_in_the_actor_s_loss_with_a_mask_for_each_critic():
    config = TINY_SAC.replace(dropout=0.3, layer_norm=True, actor_sees="mean")
    state, batch = sac.init(KEY, PENDULUM.spec, config), random_batch(PENDULUM.spec, 16)
    state = state.replace(params=state.params | {"q2": state.params["q1"]})

    def found(state):
        noise = np.zeros((16, 1), np.float32)
        q = sac.actor_loss(state.params["actor"], state, batch, noise)[1][0]
        return (
            sac.critic_target(state, batch, noise),
            q,
            sac.q_values(state, batch.observation, batch.action),
        )

    first, second = (jax.jit(found)(state.replace(key=jax.random.key(i))) for i in range(2))
    assert [np.array_equal(*pair) for pair in zip(first, second, strict=True)] == [
        False,
        False,
        True,
    ]
    least = state.replace(key=KEY, config=state.config.replace(actor_sees="min"))
    assert (jax.jit(found)(least)[1] < first[1] - 1e-3).any()  # The two have the same weights.


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize(("algorithm", "config"), [(td3, TINY_TD3), (sac, TINY_SAC)])
def test_correlated_noise_keeps_its_spread_and_starts_afresh(algorithm, config):
    state = algorithm.init(KEY, PENDULUM.spec, config.replace(noise_correlation=0.8))
    policy, shown = algorithm.policy(state, explore=True), jaxrl.TimeStep(jnp.zeros(3))

    def episode(key):
        def step(memory, key):
            after, action, log_prob = policy.act(memory, key, shown)
            return after, (
                action[0],
                log_prob - policy.distribution(memory, shown).log_prob(action),
            )

        return jax.lax.scan(step, policy.initial_memory(), jax.random.split(key, 3))[1]

    actions, gaps = jax.jit(jax.vmap(episode))(jax.random.split(KEY, 5000))
    plain = algorithm.policy(state.replace(config=config), explore=True).distribution((), shown)
    unit = np.arctanh(actions / 2) if algorithm is sac else actions / 2
    noise = (unit - plain.mean[0]) / np.exp(plain.log_std[0])
    expected = 0.8 ** np.abs(np.subtract.outer(range(3), range(3)))
    np.testing.assert_allclose(noise.T @ noise / len(noise), expected, atol=0.06)
    assert np.median(np.abs(gaps)) < 1e-4
    assert algorithm.policy(state).initial_memory() == ()


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (rainbow, {"min_value": 1, "max_value": 1}, "max_value − min_value"),
        (tqc, {"num_quantiles": 2}, "dropped_quantiles must be less than num_quantiles = 2"),
        (sac, {"learn_value": True, "actor_period": 2}, "actor_period must be 1"),
        (sac, {"dropout": 0.1, "critic": jaxrl.networks.MLP((), 1)}, "dropout is for the default"),
        (td3, {"noise_correlation": 1}, "noise_correlation"),
    ],
)
def test_settings_that_cannot_work(algorithm, settings, message):
    with pytest.raises(ValueError, match=message):
        algorithm.Config(**settings)


@pytest.mark.parametrize("name", ["pqn", "qr_dqn", "rainbow", "discrete_sac", "tqc", "crossq"])
def test_actions_of_the_wrong_kind_are_refused_by_name(name):
    spec = ONE_STATE if name in ("tqc", "crossq") else PENDULUM.spec
    with pytest.raises(ValueError, match=f"^{name} needs"):
        BUILT_IN[name].init(KEY, spec, TINY_CONFIGS[name])
