"""A small MDP whose values are known exactly, and logs of it."""

import numpy as np

import jaxrl
from jaxrl.data import Episodes

STATES, ACTIONS, HORIZON, DISCOUNT = 5, 3, 6, 0.9
SPEC = jaxrl.Spec(jaxrl.Discrete(STATES), jaxrl.Discrete(ACTIONS))

_rng = np.random.default_rng(0)
REWARD = _rng.uniform(0, 2, (STATES, ACTIONS))
MOVES = _rng.dirichlet(np.full(STATES, 0.5), (STATES, ACTIONS))
GOES_ON = _rng.uniform(0.7, 1, (STATES, ACTIONS))


def leaning(strength):
    """A policy that prefers the higher rewards, or with a negative strength the lower."""
    odds = np.exp(strength * REWARD)
    return odds / odds.sum(axis=1, keepdims=True)


def q_values(policy):
    """Q by step, state and action."""
    q = [REWARD]
    for _ in range(HORIZON - 1):
        q.insert(0, REWARD + DISCOUNT * GOES_ON * (MOVES @ (policy * q[0]).sum(axis=1)))
    return np.array(q)


def value(policy):
    """The discounted return, from a uniform first state."""
    return (policy * q_values(policy)[0]).sum(axis=1).mean()


def reward_per_row(policy, logger):
    """The policy's mean reward at the states that the logger visits."""
    visits = [np.full(STATES, 1 / STATES)]
    for _ in range(HORIZON - 1):
        visits.append(np.einsum("s,sa,sat->t", visits[-1], logger * GOES_ON, MOVES))
    return np.average((policy * REWARD).sum(axis=1), weights=np.sum(visits, axis=0))


def logs(logger, episodes, seed):
    """Episodes with the logger's log-probabilities. `extras` holds each row's step."""
    rng = np.random.default_rng(seed)

    def draw(probabilities):
        return (probabilities.cumsum(axis=1) > rng.random((episodes, 1))).argmax(axis=1)

    state, alive, steps = rng.integers(STATES, size=episodes), np.ones(episodes, bool), []
    for t in range(HORIZON):
        action = draw(logger[state])
        steps.append((alive, state, action, np.full(episodes, t)))
        alive = alive & (rng.random(episodes) < GOES_ON[state, action])
        state = draw(MOVES[state, action])
    alive, *columns = (np.stack(column, axis=1) for column in zip(*steps, strict=True))
    state, action, step = (column[alive] for column in columns)
    return Episodes.from_arrays(
        observation=state,
        action=action,
        reward=rng.normal(REWARD[state, action], 0.5),
        log_prob=np.log(logger[state, action]),
        extras=step,
        lengths=alive.sum(axis=1),
        env=SPEC,
    ).with_endings("terminated")


def exact_log(data, policy):
    """The arrays of the estimators, with the true models."""
    rows = data.transitions
    return jaxrl.ope.Log(
        action=rows.action,
        reward=rows.reward,
        target=policy[rows.observation],
        propensity=np.exp(rows.log_prob),
        model_reward=REWARD[rows.observation],
        model_value=q_values(policy)[rows.extras, rows.observation],
        lengths=data.lengths,
        discount=DISCOUNT,
    )
