"""Games with known answers."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from jaxrl.envs import Simulator

# By position and action: the mover's reward, the next position or None, and if the turn passes.
# A learner that took every turn to pass, or none, would choose wrongly at the start.
MOVES = {
    0: [(0.0, 1, False), (0.25, 2, True)],
    1: [(0.5, 3, True), (-0.5, None, True)],
    2: [(0.0, 3, False), (1.0, None, True)],
    3: [(-1.0, None, True), (-0.25, None, False)],
}


def exact_q(discount):
    """Each position's action values under best play, by plain recursion."""

    def q(position):
        return [
            reward + (0 if to is None else (-1 if passes else 1) * discount * max(q(to)))
            for reward, to, passes in MOVES[position]
        ]

    return np.array([q(position) for position in MOVES])


class Twice(jaxrl.Settings):
    """The game of MOVES, in which a player sometimes moves twice. Either may start."""

    spec = jaxrl.Spec(jaxrl.Discrete(4), jaxrl.Discrete(2), two_player=True)

    def reset(self, key):
        player = jax.random.randint(key, (), 0, 2)
        return (jnp.int32(0), player), jaxrl.TimeStep(0, player=player)

    def step(self, key, state, action):
        table = jnp.array([[[r, to or 0, passes] for r, to, passes in x] for x in MOVES.values()])
        reward, to, passes = table[state[0], action]
        to, player = to.astype(jnp.int32), state[1] ^ passes.astype(jnp.int32)
        return (to, player), jaxrl.TimeStep(to, reward, to == 0, player=player)


class HostTwice:
    """The same game, with PettingZoo's turn-based interface."""

    possible_agents = agents = ("first", "second")

    def __init__(self, moves=MOVES, shared=False):
        self.moves, self.shared = moves, shared

    def observation_space(self, agent):
        return gymnasium.spaces.Discrete(4)

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(2)

    def agent_iter(self):
        raise NotImplementedError

    def observe(self, agent):
        assert agent == self.agent_selection
        return self.position

    def reset(self, seed=None, options=None):
        self.position, self.agent_selection, self.infos = 0, "first", {}
        self.terminations = self.truncations = dict.fromkeys(self.agents, False)

    def step(self, action):
        assert not any(self.terminations.values())
        mover, (reward, to, passes) = self.agent_selection, self.moves[self.position][action]
        (other,) = set(self.agents) - {mover}
        self.rewards = {mover: reward, other: reward if self.shared else -reward}
        self.position, self.agent_selection = to or 0, other if passes else mover
        self.terminations = dict.fromkeys(self.agents, to is None)

    def close(self):
        pass


def lost_lines(policy):
    """How many lines of tic-tac-toe a policy loses, on either side, and how many there are.

    The other side tries every legal move, and so every line of an exact opponent.
    """
    env, lost, count = jaxrl.envs.make("pgx/tic_tac_toe"), 0, 0
    for starts in (True, False):
        going = [env.reset(jax.random.key(0))]
        for is_ours in [starts, not starts] * 5:
            if is_ours:
                moves = [(now, _chosen(env, policy, *now)) for now in going]
            else:
                moves = [(now, action) for now in going for action in np.flatnonzero(now[1].mask)]
            after = [_step(env, state, np.int32(action)) for (state, _), action in moves]
            ends = [float(shown.reward) for _, shown in after if shown.terminated]
            lost, count = lost + ends.count(-1 if is_ours else 1), count + len(ends)
            going = [now for now in after if not now[1].terminated]
    return lost, count


@jax.jit
def _chosen(env, policy, state, shown):
    shown = shown.replace(simulator=Simulator(env, state))
    return policy.act((), jax.random.key(0), shown)[1]


@jax.jit
def _step(env, state, action):
    return env.step(jax.random.key(0), state, action)
