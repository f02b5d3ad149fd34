"""Teams, on batches whose rows, agents, actions and steps all differ in number."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import Box, Discrete, Spec, TimeStep
from jaxrl.algorithms import dqn, ppo, pqn, sac
from jaxrl.data import NStepBuffer
from tests import probes
from tests.helpers import (
    RAW,
    TINY,
    TINY_CONFIGS,
    TINY_PPO,
    assert_close,
    assert_identical,
    member,
    random_batch,
    vector_spec,
)

STEPS, ENVS, AGENTS, ACTIONS = 7, 2, 3, 4
SPEC = vector_spec(5, ACTIONS, num_agents=AGENTS, agent_rewards=True, global_state=Box(-9, 9, (6,)))
PPO = TINY_PPO.replace(rollout_steps=STEPS, normalize_rewards=False, discount=0.9, gae_lambda=0.8)
PQN = TINY_CONFIGS["pqn"].replace(rollout_steps=STEPS, discount=0.9, return_lambda=0.8)
KEY = jax.random.key(0)


def rollout(seed=0):
    """In env 0, agent 1 terminates at step 1, and agent 2 is truncated at step 2."""
    rng, rows = np.random.default_rng(seed), STEPS * ENVS
    terminated, truncated = np.zeros((2, STEPS, ENVS), bool)
    truncated[4, 0] = terminated[3, 1] = True
    active, following = np.ones((2, STEPS, ENVS, AGENTS), bool)
    active[2:5, 0, 1] = active[3:5, 0, 2] = following[1:5, 0, 1] = following[2:5, 0, 2] = False
    cut = np.zeros_like(active)
    cut[2, 0, 2] = True
    batch = random_batch(SPEC, rows, seed).replace(
        reward=np.float32(rng.normal(size=(rows, AGENTS))),
        log_prob=np.float32(rng.normal(-1.4, 0.2, (rows, AGENTS))),
        terminated=terminated.ravel(),
        truncated=truncated.ravel(),
        active=active.reshape(rows, AGENTS),
        next_active=following.reshape(rows, AGENTS),
        agent_truncated=cut.reshape(rows, AGENTS),
        global_state=np.float32(rng.normal(size=(rows, 6))),
        next_global_state=np.float32(rng.normal(size=(rows, 6))),
    )
    going = np.flatnonzero(~(batch.terminated | batch.truncated)[:-ENVS])
    batch.next_observation[going] = batch.observation[going + ENVS]
    batch.next_global_state[going] = batch.global_state[going + ENVS]
    return batch


def looped_returns(reward, next_value, bootstraps, goes_on):
    returns = np.zeros(reward.shape)
    for row in reversed(range(len(reward))):
        later = returns[row + ENVS] if row + ENVS < len(reward) else next_value[row]
        later = np.where(goes_on[row], later, next_value[row])
        returns[row] = reward[row] + 0.9 * bootstraps[row] * (0.2 * next_value[row] + 0.8 * later)
    return returns


def own_flags(batch):
    bootstraps = (batch.next_active | batch.agent_truncated) & ~batch.terminated[:, None]
    return bootstraps, batch.next_active & ~(batch.terminated | batch.truncated)[:, None]


def dense(weights, x, activation):
    hidden = activation(x @ weights["0"]["kernel"] + weights["0"]["bias"])
    return np.asarray(hidden @ weights["2"]["kernel"] + weights["2"]["bias"])


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("critic", ["the global state", "all observations", "its own"])
def test_each_agent_has_advantages_of_its_own_from_a_critic_that_sees(critic):
    spec = dataclasses.replace(SPEC, global_state=None) if critic == "all observations" else SPEC
    config = PPO.replace(global_critic=critic != "its own", agent_weights="with_id")
    state, batch = ppo.init(KEY, spec, config), rollout()

    def values(seen, whole):
        besides = {"the global state": [whole], "all observations": [seen.reshape(len(seen), -1)]}
        ids = np.broadcast_to(np.eye(AGENTS)[:, None], (AGENTS, len(seen), AGENTS))
        each = (np.hstack([seen[:, i], *besides.get(critic, ()), ids[i]]) for i in range(AGENTS))
        return np.hstack([dense(jax.device_get(state.params["value"]), x, np.tanh) for x in each])

    value = values(batch.observation, batch.global_state)
    next_value = values(batch.next_observation, batch.next_global_state)
    expected = looped_returns(batch.reward, next_value, *own_flags(batch)) - value
    found = jax.jit(ppo.advantages)(state, batch)
    np.testing.assert_allclose(found[1], value, atol=1e-5)
    np.testing.assert_allclose(found[0][batch.active], expected[batch.active], atol=1e-5)


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("mixer", ["vdn", None])
def test_dqns_loss_with_separate_weights(mixer):
    config = TINY.replace(mixer=mixer, agent_weights="separate", double=False, discount=0.9)
    state, batch = dqn.init(KEY, SPEC, config), rollout()

    def q(seen):
        weights = [member(jax.device_get(state.params), i) for i in range(AGENTS)]
        return np.stack(
            [dense(w, seen[:, i], lambda x: x.clip(0)) for i, w in enumerate(weights)], 1
        )

    value = np.take_along_axis(q(batch.observation), batch.action[..., None], 2)[..., 0]
    later = 0.9 * own_flags(batch)[0] * q(batch.next_observation).max(axis=2)
    errors = (batch.reward + later - value)[batch.active]
    if mixer:
        errors = batch.reward.mean(axis=1) + np.sum(later - batch.active * value, axis=1)
    found = jax.jit(dqn.loss)(state.params, state, batch)[0]
    np.testing.assert_allclose(found, np.mean(errors**2), rtol=1e-5)
    assert np.ptp(state.params["0"]["kernel"], axis=0).all()


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["vdn", None])
def test_pqns_targets_and_loss(mixer):
    config = PQN.replace(mixer=mixer, **RAW, epochs=1, minibatches=1)
    state, batch = pqn.init(KEY, SPEC, config), rollout()
    q, later = np.array(
        [pqn.q_values(state, x) for x in (batch.observation, batch.next_observation)]
    )
    value = np.take_along_axis(q, batch.action[..., None], 2)[..., 0]
    errors = (looped_returns(batch.reward, later.max(axis=2), *own_flags(batch)) - value)[
        batch.active
    ]
    if mixer:
        total = np.sum(later.max(axis=2) * own_flags(batch)[0], axis=1)
        flags = (
            ~batch.terminated,
            ~(batch.terminated | batch.truncated | batch.agent_truncated.any(axis=1)),
        )
        errors = looped_returns(batch.reward.mean(axis=1), total, *flags)
        errors -= np.sum(value * batch.active, axis=1)
    found = jax.jit(pqn.update)(state, batch)[1]["loss"]
    np.testing.assert_allclose(found, np.mean(errors**2) / 2, rtol=1e-5)


@pytest.mark.parametrize("change", ["joins", "is truncated"])
def test_vdn_loses_no_agents_value_where_one(change):
    """With every Q at 10, no rewards and no discount, two agents are worth 20 at any λ."""
    spec = vector_spec(1, 2, num_agents=2, agent_rewards=True)
    state = pqn.init(KEY, spec, PQN.replace(mixer="vdn", hidden=(), rollout_steps=2, discount=1))
    state = state.replace(params={"0": {"kernel": jnp.zeros((1, 2)), "bias": jnp.full(2, 10.0)}})
    joins, never = change == "joins", np.zeros(2, bool)
    batch = random_batch(spec, 2).replace(
        reward=np.zeros((2, 2), np.float32),
        terminated=never,
        truncated=never,
        active=np.bool_([[1, not joins], [1, joins]]),
        next_active=np.bool_([[1, joins]] * 2),
        agent_truncated=np.bool_([[0, not joins], [0, 0]]),
    )
    assert jax.jit(pqn.targets)(state, batch)[0] == pytest.approx(20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "config"),
    [(ppo, PPO.replace(normalize_rewards=True, entropy_weight=0.1)), (pqn, PQN), (dqn, TINY)],
    ids=["ppo", "pqn", "dqn"],
)
def test_the_rows_of_agents_that_have_left_change_nothing(algorithm, config):
    state, batch, other = algorithm.init(KEY, SPEC, config), rollout(), rollout(1)
    changed = {
        name: getattr(batch, name).copy()
        for name in ("observation", "next_observation", "action", "reward", "log_prob")
    }
    for name, values in changed.items():
        values[~batch.active] = getattr(other, name)[~batch.active] * (
            1 if name == "action" else 100
        )
    update = jax.jit(algorithm.update)
    assert_identical(update(state, batch.replace(**changed)), update(state, batch))


def test_an_n_step_window_sums_each_agents_rewards_and_ends_where_one_leaves():
    buffer, batch = NStepBuffer(20, 1, 3, 0.5), rollout()

    @jax.jit
    def windows(turns):
        stored = jax.lax.scan(
            lambda s, x: (buffer.add(s, x), None), buffer.init(member(turns, 0)), turns
        )
        return buffer.gather(stored[0], jnp.array([0, 1]))

    found = windows(jax.tree.map(lambda x: x.reshape(STEPS, ENVS, *x.shape[1:]), batch))
    reward = batch.reward
    sums = [reward[0] + reward[2] / 2, reward[1] + reward[3] / 2 + reward[5] / 4]
    assert_close((found.reward, found.next_active), (np.array(sums), batch.next_active[[2, 5]]))
    assert_close(found.next_global_state, batch.next_global_state[[2, 5]])


class TeamOfOne(jaxrl.Settings):
    env = jaxrl.envs.make("CartPole-v1", max_episode_steps=12)
    spec = dataclasses.replace(env.spec, num_agents=1, agent_rewards=True)

    def reset(self, key):
        state, shown = self.env.reset(key)
        return state, TimeStep(shown.observation[None])

    def step(self, key, state, action):
        state, shown = self.env.step(key, state, action[0])
        return state, shown.replace(observation=shown.observation[None], reward=shown.reward[None])


@pytest.mark.slow
@pytest.mark.tiers(ci=1)
@pytest.mark.parametrize(
    ("algorithm", "config", "changes"),
    [
        (ppo, TINY_PPO, {}),
        (pqn, TINY_CONFIGS["pqn"], {"mixer": "vdn"}),
        (dqn, TINY, {"mixer": "vdn"}),
    ],
    ids=["ppo", "pqn", "dqn"],
)
def test_one_agent_gives_the_single_agent_result(algorithm, config, changes):
    options = {"steps": 80, "num_envs": 2, "eval_episodes": 0, "tuned": False, "adapt": False}
    config = config.replace(optimizer=optax.sgd, learning_rate=0.02)
    alone = jaxrl.train(algorithm, env=TeamOfOne.env, config=config, **options)
    team = jaxrl.train(algorithm, env=TeamOfOne(), config=config.replace(**changes), **options)
    assert_close(team.state.params, alone.state.params)


class Matrix(jaxrl.Settings):
    """One step. Both agents see the same, and the best pair of actions is (2, 0), which earns 8."""

    spec = Spec(Box(0, 1, (1,)), Discrete(3), num_agents=2, agent_rewards=True)

    def reset(self, key):
        return (), TimeStep(jnp.ones((2, 1)))

    def step(self, key, state, action):
        payoff = jnp.float32([[2, 1, 0], [3, 4, 1], [8, 3, 2]])[action[0], action[1]]
        return (), TimeStep(jnp.ones((2, 1)), payoff + jnp.float32([1, -1]), True)


@pytest.mark.slow
@pytest.mark.tiers(ci=1)
@pytest.mark.parametrize(
    ("algorithm", "config"),
    [
        (ppo, TINY_PPO.replace(agent_weights="with_id")),
        (ppo, TINY_PPO.replace(agent_weights="separate", global_critic=True)),
        (pqn, TINY_CONFIGS["pqn"].replace(agent_weights="with_id", mixer="vdn", epsilon_end=1)),
        (dqn, TINY.replace(agent_weights="with_id", mixer="vdn", epsilon_end=1, batch_size=32)),
    ],
    ids=["ippo", "mappo", "pqn-vdn", "dqn-vdn"],
)
def test_each_method_finds_a_matrix_games_answer(algorithm, config):
    options = {"num_envs": 16, "steps": 6400, "eval_episodes": 2}
    run = jaxrl.train(algorithm, env=Matrix(), config=config.replace(learning_rate=0.01), **options)
    row = run.latest[0]
    names = "return", "return_of_agent_0", "return_of_agent_1"
    assert [row[f"evaluation/{name}_mean"] for name in names] == [8, 9, 7]
    team, first, second = (row[f"training/episode_{name}_mean"] for name in names)
    np.testing.assert_allclose([first, second], [team + 1, team - 1], rtol=1e-5)


def test_episodes_hold_the_teams_reward_and_keep_each_agents(tmp_path):
    env = jaxrl.envs.TimeLimit(probes.Leaving(), 4)
    jaxrl.collect(env, jaxrl.random_policy(env), episodes=3).save(tmp_path / "team.npz")
    data = jaxrl.data.load(tmp_path / "team.npz").with_spec(env)
    extras = data.transitions.extras
    assert_close(data.reward, extras["agent_reward"].mean(axis=1))
    assert extras["active"][:4].sum(axis=1).tolist() == [3, 3, 2, 2]
    assert not data.spec.agent_rewards
    with pytest.raises(ValueError, match="agents that leave"):
        sac.sampler(sac.Config(), data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vector_spec(1, 2, agent_rewards=True), "agent_rewards needs num_agents"),
        (lambda: vector_spec(1, 2, num_agents=2, agent_names=["a", "a"]), "a different string"),
        (lambda: vector_spec(1, 2, global_state=3), "global_state must be a jaxrl Box"),
        (lambda: sac.init(KEY, SPEC, sac.Config()), "sac needs one reward .* ppo, pqn and dqn"),
        (lambda: dqn.init(KEY, vector_spec(1, 2), TINY.replace(mixer="vdn")), "is for a team"),
        (lambda: ppo.init(KEY, vector_spec(1, 2), PPO.replace(global_critic=True)), "needs a team"),
        (lambda: ppo.Config(agent_weights="own"), "agent_weights must be"),
        (
            lambda: jax.eval_shape(
                lambda: dqn.update(dqn.init(KEY, SPEC, TINY), random_batch(SPEC, 4))
            ),
            r"batch.reward has shape \(4,\), expected \(4, 3\)",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
