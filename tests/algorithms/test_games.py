"""Learning games for two, of which one is small enough to solve."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import BUILT_IN, alphazero, dqn, ppo, pqn
from jaxrl.data.buffers.n_step import NStepBuffer
from jaxrl.envs import Simulator
from tests.games import MOVES, HostTwice, Twice, exact_q, lost_lines
from tests.helpers import RAW, TINY, TINY_CONFIGS, TINY_PPO, member

KEY, DISCOUNT, POSITIONS = jax.random.key(0), 0.9, np.arange(len(MOVES))
EXACT = exact_q(DISCOUNT)
PLAIN = {"tuned": False, "adapt": False, "progress": False}
TABLE = {"discount": DISCOUNT, "hidden": (), "learning_rate": 0.02, **RAW}


def learned(algorithm, steps, env=None, num_envs=8, **settings):
    options = {"steps": steps, "num_envs": num_envs, "eval_episodes": 0, **PLAIN}
    return jaxrl.train(algorithm, env=env or Twice(), config=TABLE | settings, **options)


def choices(policy):
    return [jaxrl.Actor(policy)(position) for position in POSITIONS]


@pytest.mark.tiers(quick=1)
@pytest.mark.parametrize("env", [Twice(), HostTwice], ids=["compiled", "host"])
def test_dqn_finds_the_exact_values(env):
    run = learned(dqn, 4000, env, epsilon_end=1.0, target_period=10, buffer_size=1000)
    np.testing.assert_allclose(dqn.q_values(member(run.state, 0), POSITIONS), EXACT, atol=0.01)


@pytest.mark.slow
def test_pqn_finds_them_too():
    run = learned(pqn, 20_000, epsilon_end=1.0, return_lambda=0.0, rollout_steps=16)
    np.testing.assert_allclose(pqn.q_values(member(run.state, 0), POSITIONS), EXACT, atol=0.01)


@pytest.mark.tiers(quick=0, ci=1)
@pytest.mark.parametrize(
    ("name", "steps", "settings"),
    [
        ("ppo", 20_000, {"rollout_steps": 16, "entropy_weight": 0.05}),
        ("alphazero", 10_000, {"rollout_steps": 16, "simulations": 8, "random_moves": 0.5}),
        ("qr_dqn", 8000, {"epsilon_end": 1.0, "target_period": 10, "n_step": 1}),
        ("rainbow", 8000, {"epsilon_end": 1.0, "target_period": 10, "n_step": 1}),
        ("discrete_sac", 8000, {"target_rate": 0.1}),
    ],
)
def test_the_others_find_the_best_moves(name, steps, settings):
    assert choices(learned(BUILT_IN[name], steps, **settings).policy()) == [*EXACT.argmax(1)]


def played(steps=40):
    return jax.device_get(jaxrl.loops.rollout(Twice(), jaxrl.random_policy(Twice()), length=steps))


def signed_sum(rows, first, steps, value, lambda_=1.0):
    """By a plain loop, what at most so many steps are worth to whoever takes the first."""
    if rows.terminated[first]:
        return rows.reward[first]
    later = value(rows.next_observation[first])
    if steps > 1 and first + 1 < len(rows.reward):
        later += lambda_ * (signed_sum(rows, first + 1, steps - 1, value, lambda_) - later)
    passes = MOVES[rows.observation[first]][rows.action[first]][2]
    return rows.reward[first] + (-1 if passes else 1) * DISCOUNT * later


def test_lambda_returns_change_sign_where_the_turn_passes():
    rows, values = jax.tree.map(np.ravel, played()), np.float32([1, 2, 4, 8])
    found = jaxrl.algorithms.parts.lambda_returns(
        rows, values[rows.next_observation], discount=DISCOUNT, lambda_=0.6, steps=40
    )
    expected = [signed_sum(rows, i, 40, values.__getitem__, 0.6) for i in range(40)]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_and_so_do_sums_of_n_steps():
    rows, config = played(), TINY.replace(n_step=2, discount=DISCOUNT, double=False, **RAW)
    state, buffer = dqn.init(KEY, Twice.spec, config), dqn.buffer(config, Twice.spec)
    assert isinstance(buffer, NStepBuffer)
    stored = buffer.init(jax.tree.map(lambda x: x[0], rows))
    stored = jax.lax.scan(lambda own, row: (buffer.add(own, row), None), stored, rows)[0]
    errors = jax.jit(dqn.update)(state, buffer.gather(stored, jnp.arange(38)))[1]["priority"]
    rows, q = jax.tree.map(np.ravel, rows), np.array(dqn.q_values(state, POSITIONS))
    targets = [signed_sum(rows, i, 2, q.max(1).__getitem__) for i in range(38)]
    np.testing.assert_allclose(
        errors, abs(q[rows.observation, rows.action][:38] - targets), atol=1e-5
    )


@pytest.mark.tiers(quick=0)
@pytest.mark.parametrize("opponent", [None, "random"])
def test_a_search_finds_the_best_moves_before_any_learning(opponent):
    config = alphazero.Config(hidden=(), simulations=32, discount=DISCOUNT)
    env = jaxrl.loops.against(Twice()) if opponent else Twice()
    policy = alphazero.policy(alphazero.init(KEY, env.spec, config))
    if opponent:  # It expects the best replies, which this opponent does not make.
        rows = jaxrl.loops.rollout(env, policy, length=60)
        assert len(np.unique(rows.observation)) > 2
        np.testing.assert_array_equal(rows.action, EXACT.argmax(1)[rows.observation])
        return

    def move(position):
        shown = jaxrl.TimeStep(position, player=1, simulator=Simulator(env, (position, 1)))
        return policy.act((), KEY, shown)[1]

    np.testing.assert_array_equal(jax.jit(jax.vmap(move))(POSITIONS), EXACT.argmax(1))


@pytest.mark.thorough
def test_alphazero_loses_no_line_of_tic_tac_toe():
    run = jaxrl.train(alphazero, env="pgx/tic_tac_toe", progress=False)
    assert lost_lines(run.policy())[0] == 0
    assert lost_lines(alphazero.policy(alphazero.init(KEY, run.state.spec, run.config)))[0] > 0


def test_what_cannot_play_itself_is_refused():
    def blind(state, batch):
        return dqn.update(state, batch.replace(next_player=batch.player))

    own = types.SimpleNamespace(**{x: getattr(dqn, x) for x in dqn.__all__} | {"update": blind})
    options = {"steps": 32, **PLAIN}
    with pytest.raises(ValueError, match=r"never reads batch.next_player.*or give an opponent"):
        jaxrl.train(own, env=Twice(), config=TINY, **options)
    with pytest.raises(ValueError, match="a policy with a memory cannot play itself"):
        jaxrl.train(ppo, env=Twice(), config=TINY_PPO.replace(memory="gru"), **options)
    for env in (HostTwice, "pgx/kuhn_poker"):
        with pytest.raises(ValueError, match="need a functional env that hides no cards"):
            jaxrl.train(alphazero, env=env, config=TINY_CONFIGS["alphazero"], **options)
