"""Small things that many tests share."""

import contextlib
import functools
from unittest import mock

import chex
import jax
import numpy as np
import optax

import jaxrl
from jaxrl._helpers.builds import Builds
from jaxrl.algorithms import (
    alphazero,
    bandit,
    bc,
    cql,
    crossq,
    decision_transformer,
    dilo,
    discrete_sac,
    dqn,
    flow_bc,
    fql,
    iql,
    logged_dqn,
    ppo,
    pqn,
    qr_dqn,
    rainbow,
    rebrac,
    recoil,
    sac,
    td3,
    tqc,
    xqc,
)
from jaxrl.networks import from_state_dict

# Optax's counterparts of PyTorch's optimisers, at PyTorch's defaults.
OPTIMIZERS = {
    "adam": optax.adam,
    "rmsprop": functools.partial(optax.rmsprop, decay=0.99, eps=1e-8, eps_in_sqrt=False),
    "sgd": optax.sgd,
}

# Optax rounds β to float32 in Adam's bias correction, and PyTorch does not. With 0.999 the weights
# would drift apart by 1e-8 a step, so these are exact in float32. Recordings have the usual ones.
EXACT_BETAS = 7 / 8, 31 / 32

# The original algorithms learn from observations and rewards as they come.
RAW = {"normalize_observations": False, "normalize_rewards": False}

# One small config for many tests, so that they share compiled programs.
TINY = dqn.Config(hidden=(8,), batch_size=4, buffer_size=50, target_period=7, epsilon_steps=100)
TINY_LOGGED = logged_dqn.Config(hidden=(8,), batch_size=4)
TINY_SAC = sac.Config(hidden=(8,), batch_size=4, buffer_size=50)
TINY_TD3 = td3.Config(hidden=(8,), batch_size=4, buffer_size=50)
TINY_IQL = iql.Config(hidden=(8,), batch_size=4, buffer_size=50)
TINY_PPO = ppo.Config(hidden=(8,), rollout_steps=4, epochs=2, minibatches=2)
TINY_DT = decision_transformer.Config(
    width=8, layers=1, context=3, batch_size=4, learning_rate=1e-3, warmup_updates=2
)
TINY_BC = bc.Config(hidden=(8,), batch_size=4)
TINY_DILO = dilo.Config(hidden=(8,), batch_size=4)
TINY_RECOIL = recoil.Config(hidden=(8,), batch_size=4)
ONLY_DISCRETE = {"bandit", "discrete_sac", "dqn", "logged_dqn", "pqn", "qr_dqn", "rainbow"}
ONLY_DISCRETE |= {"alphazero"}
_REPLAY = {"hidden": (8,), "batch_size": 4, "buffer_size": 50}
TINY_CONFIGS = {
    "alphazero": alphazero.Config(
        hidden=(8,), rollout_steps=4, epochs=2, minibatches=2, simulations=3, considered_actions=2
    ),
    "flow_bc": flow_bc.Config(hidden=(8,), batch_size=4, flow_steps=2, warmup_updates=0),
    "fql": fql.Config(**_REPLAY, flow_steps=2),
    "cql": cql.Config(**_REPLAY, samples=2),
    "rebrac": rebrac.Config(**_REPLAY),
    "crossq": crossq.Config(**_REPLAY, critic_hidden=(6,), renorm_warmup=2, actor_period=2),
    "discrete_sac": discrete_sac.Config(**_REPLAY),
    "pqn": pqn.Config(hidden=(8,), rollout_steps=4, epochs=2, minibatches=2),
    "qr_dqn": qr_dqn.Config(**_REPLAY, num_quantiles=5, target_period=2),
    "rainbow": rainbow.Config(**_REPLAY, num_atoms=5, target_period=2),
    "tqc": tqc.Config(**_REPLAY, num_quantiles=5),
    "xqc": xqc.Config(**_REPLAY, critic_hidden=(6,), num_atoms=5),
    "bandit": bandit.Config(hidden=(8,), batch_size=4),
    "bc": TINY_BC,
    "decision_transformer": TINY_DT,
    "dilo": TINY_DILO,
    "dqn": TINY,
    "iql": TINY_IQL,
    "logged_dqn": TINY_LOGGED,
    "ppo": TINY_PPO,
    "recoil": TINY_RECOIL,
    "sac": TINY_SAC,
    "td3": TINY_TD3,
}


def on_host(tree):
    def convert(leaf):
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(
            leaf.dtype, jax.dtypes.prng_key
        )
        return np.array(jax.random.key_data(leaf) if is_key else leaf)

    return jax.tree.map(convert, tree)


def assert_identical(a, b):
    chex.assert_trees_all_equal(on_host(a), on_host(b), strict=True)


def assert_close(a, b):
    """Equal but for the order of float32 sums."""
    chex.assert_trees_all_close(on_host(a), on_host(b), rtol=1e-5, atol=1e-6)


def member(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def vector_spec(size, actions, **options):
    return jaxrl.Spec(jaxrl.Box(-np.inf, np.inf, (size,)), jaxrl.Discrete(actions), **options)


def random_batch(spec, rows, seed=0):
    """Transitions that follow a spec."""
    rng, leading = np.random.default_rng(seed), (rows, *spec.agent_shape)

    def draw(space):
        if isinstance(space, jaxrl.Discrete):
            return rng.integers(space.start, space.start + space.n, leading, np.int32)
        if space.dtype == np.uint8:
            return rng.integers(0, 256, (*leading, *space.shape), np.uint8)
        return rng.normal(size=(*leading, *space.shape)).astype(np.float32)

    return jaxrl.Transition(
        observation=jax.tree.map(draw, spec.observation),
        action=draw(spec.action),
        reward=rng.normal(0, 2, rows).astype(np.float32),
        next_observation=jax.tree.map(draw, spec.observation),
        terminated=rng.random(rows) < 0.25,
        truncated=rng.random(rows) < 0.25,
        next_mask=rng.random((*leading, spec.action.n)) < 0.7 if spec.masked else None,
    )


def dqn_from_state_dict(state_dict, spec, config):
    state = dqn.init(jax.random.key(0), spec, config)
    params = from_state_dict(state_dict, state.params)
    return state.replace(params=params, target_params=params)


def start_loop(loop, config, seed=0, algorithm=dqn):
    state_key, loop_key = jax.random.split(jax.random.key(seed))
    return loop.init(loop_key, algorithm.init(state_key, loop.env.spec, config))


def train(**options):
    """A tiny run of DQN."""
    defaults = {"env": "CartPole-v1", "config": TINY, "steps": 200, "eval_every": 100}
    is_chosen = options.get("config", TINY) is None
    defaults |= {"tuned": is_chosen, "adapt": is_chosen, "progress": False}
    return jaxrl.train(dqn, **defaults | options)


@contextlib.contextmanager
def watching(program, watch):
    """Within it, `watch(jitted, *arguments)` comes before each of a run's calls of a Program."""
    call = Builds.__call__

    def watched(builds, position, *arguments):
        if builds._program is program:
            builds.start(position, *arguments)
            watch(builds.at(position), *arguments)
        return call(builds, position, *arguments)

    with mock.patch.object(Builds, "__call__", watched):
        yield


def timeless(history):
    return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in history]


def assert_dropout_only_in_updates(network, **acting):
    """For a Q-network from 5 inputs to 3 actions, which these keywords put in acting mode."""
    spec = vector_spec(5, 3)
    state = dqn.init(jax.random.key(0), spec, TINY.replace(network=network, learning_rate=0, **RAW))
    batch = random_batch(spec, 4)
    later, first = dqn.update(state, batch)
    _, second = dqn.update(later, batch)
    without, _ = dqn.loss(state.params, state, batch)
    assert len({float(first["loss"]), float(second["loss"]), float(without)}) == 3
    expected = network.apply({"params": state.params}, batch.observation, **acting)
    assert_close(dqn.q_values(later, batch.observation), expected)
