"""The bit-flipping task of Andrychowicz et al. (2017)."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_size
from jaxrl.envs.classic import rendering
from jaxrl.envs.goals import ACHIEVED, DESIRED
from jaxrl.settings import Settings, static
from jaxrl.types import Box, Discrete, Spec, TimeStep

Goals = dict[str, jax.Array]


class BitFlipping(Settings, kw_only=True):
    """Turn a random string of bits into another, by flipping one bit at each step.

    State and observation are a dict of the `achieved_goal` and the `desired_goal`. Each step costs
    1, but for the one that reaches the goal and ends the episode. Random play all but never does.

    Attributes:
        bits: The length of a string, and the number of actions.
    """

    bits: int = static(default=20)

    render_fps = 4

    def validate(self) -> None:
        check_size("bits", self.bits)

    @property
    def spec(self) -> Spec:
        string = Box(0, 1, (self.bits,))
        return Spec({ACHIEVED: string, DESIRED: string}, Discrete(self.bits))

    def reset(self, key: jax.Array) -> tuple[Goals, TimeStep]:
        start, goal = (draws.uniform(key, (2, self.bits)) < 0.5).astype(jnp.float32)
        state = {ACHIEVED: start, DESIRED: goal}
        return state, TimeStep(state)

    def step(self, key: jax.Array, state: Goals, action: jax.Array) -> tuple[Goals, TimeStep]:
        flip = jax.nn.one_hot(action, self.bits, dtype=jnp.float32)
        pair = jnp.abs(state[ACHIEVED] - flip), state[DESIRED]
        state, is_done = {ACHIEVED: pair[0], DESIRED: pair[1]}, self.compute_terminated(*pair)
        reward = self.compute_reward(*pair)
        return state, TimeStep(state, reward, is_done, extras={"is_success": is_done})

    def render(self, state: Goals) -> NDArray[np.uint8]:
        """The string above its goal, with the bits that still differ marked."""
        rows = np.stack([state[ACHIEVED], state[DESIRED]])
        return rendering.grid(rows, np.stack([rows[0] != rows[1], np.zeros(self.bits, bool)]))

    def compute_reward(self, achieved_goal: jax.Array, desired_goal: jax.Array) -> jax.Array:
        """The reward for a step that ends on this string, if that one is the goal."""
        return self.compute_terminated(achieved_goal, desired_goal).astype(jnp.float32) - 1

    def compute_terminated(self, achieved_goal: jax.Array, desired_goal: jax.Array) -> jax.Array:
        """Whether the strings are equal."""
        return jnp.all(achieved_goal == desired_goal)
