"""A functional env at one of its states, in which a policy can look ahead."""

import jax
from flax import struct

from jaxrl.envs import env_calls
from jaxrl.envs.wrappers import layers
from jaxrl.types import Env, PyTree, TimeStep


class Simulator(struct.PyTreeNode):
    """What a policy finds as `timestep.simulator`. Stepping it leaves the real episode as it is.

    Attributes:
        env: The env.
        state: Its state.
    """

    env: Env
    state: PyTree

    def step(self, key: jax.Array, action: jax.Array) -> tuple["Simulator", TimeStep]:
        """Returns the simulator after an action, and what it then shows."""
        state, shown = env_calls.step(self.env, key, self.state, action)
        return Simulator(self.env, state), shown

    def for_both_sides(self) -> tuple["Simulator", jax.Array | None]:
        """In a game against an opponent, returns the game itself and the policy's `player` in it.

        Any other simulator is returned as it is, with None.
        """
        if not hasattr(self.env, "_game_at"):
            return self, None
        game, state, player = self.env._game_at(self.state)
        return Simulator(game, state), player


def offered(env: Env, state: PyTree, shown: TimeStep) -> TimeStep:
    """What a policy is shown: with a simulator, unless that would give away what is hidden."""
    is_hidden = any(getattr(layer, "hides_state", False) for layer in layers(env))
    return shown if is_hidden else shown.replace(simulator=Simulator(env, state))
