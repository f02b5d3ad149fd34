"""Offline data whose every value is known."""

import jax
import numpy as np

import jaxrl
from jaxrl.algorithms import BUILT_IN
from jaxrl.data import Episodes
from tests.helpers import ONLY_DISCRETE, TINY_CONFIGS, assert_identical

LENGTHS = [3, 1, 2, 4]


def counter_arrays():
    """Episodes of 3 (terminated), 1 (terminated), 2 (timed out) and 4 steps (with no flag).

    An observation is (episode, step), its action encodes it, and the reward is the row's number.
    """
    seen = np.float32([(e, t) for e, length in enumerate(LENGTHS) for t in range(length)])
    rows = np.arange(len(seen))
    return {
        "observation": seen,
        "action": np.float32(seen @ [[10], [1]]),
        "reward": np.float32(rows + 1),
        "next_observation": seen + np.float32([0, 1]),
        "terminated": np.isin(rows, [2, 3]),
        "truncated": rows == 5,
    }


def counter(**changes):
    return Episodes.from_arrays(**counter_arrays() | changes)


def random_episodes(spec, lengths, seed=0):
    """Episodes that follow a spec, each of which terminates or is truncated at even odds."""
    rng, steps = np.random.default_rng(seed), sum(lengths)

    def draw(rows, space):
        if isinstance(space, jaxrl.Discrete):
            return rng.integers(space.start, space.start + space.n, rows, np.int32)
        if space.dtype == np.uint8:
            return rng.integers(0, 256, (rows, *space.shape), np.uint8)
        bounds = np.maximum(space.low, -3), np.minimum(space.high, 3)
        return rng.uniform(*bounds, (rows, *space.shape)).astype(np.float32)

    terminated, action = np.zeros(steps, bool), draw(steps, spec.action)
    terminated[np.cumsum(lengths) - 1] = rng.random(len(lengths)) < 0.5
    masks = {}
    if spec.masked:
        taken = np.eye(spec.action.n, dtype=bool)[action - spec.action.start]
        masks["mask"] = taken | (rng.random(taken.shape) < 0.5)
    return Episodes.from_arrays(
        observation=jax.tree.map(lambda space: draw(steps, space), spec.observation),
        final_observation=jax.tree.map(lambda space: draw(len(lengths), space), spec.observation),
        action=action,
        reward=rng.normal(1, 2, steps),
        terminated=terminated,
        lengths=lengths,
        env=spec,
        **masks,
    )


def lengths_for(name, lengths):
    """Those lengths; or for an algorithm that takes only one-step logs, as many steps."""
    return [1] * sum(lengths) if name == "bandit" else lengths


def tiny_case(name, **changes):
    """A built-in algorithm's tiny config, a spec that it can act in, and a batch that it takes."""
    algorithm, config = BUILT_IN[name], TINY_CONFIGS[name].replace(**changes)
    spec = jaxrl.envs.make("CartPole-v1" if name in ONLY_DISCRETE else "Pendulum-v1").spec
    data = random_episodes(spec, lengths_for(name, [5, 1, 7, 3]))
    if name in ("ppo", "pqn"):
        return config, spec, data.transitions.replace(log_prob=np.zeros(data.steps, np.float32))
    if name == "alphazero":
        plan = algorithm.Plan(np.eye(2, dtype=np.float32)[data.action], data.reward > 3)
        return config, spec, data.transitions.replace(plan=plan)
    config = config.replace(replay="uniform") if name == "rainbow" else config
    sampler = algorithm.sampler(
        config, dict.fromkeys(getattr(algorithm, "DATASETS", ()), data) or data
    )
    shapes = jax.eval_shape(sampler.draw, jax.random.key(0), 0)
    firsts = jax.tree.map(lambda x: np.arange(x.size, dtype=x.dtype).reshape(x.shape), shapes)
    return config, spec, sampler.gather(firsts)


def assert_same(data, other):
    def contents(d):
        return d.lengths, d.undecided, d.has_next, d.transitions

    assert_identical(contents(data), contents(other))
    assert data.spec._bare() == other.spec._bare()
