"""A task that cannot be solved without memory."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers import draws
from jaxrl._helpers.checks import check_number, check_size
from jaxrl.envs.classic import rendering
from jaxrl.settings import Settings, static
from jaxrl.types import Box, Discrete, Spec, TimeStep


class Cue(Settings, kw_only=True):
    """The first observation shows a cue, and `delay` steps later the agent is asked for it.

    An observation has the cue one-hot, or zeros after the first step; and then 1 if the agent is
    being asked. The right answer earns 1, and any answer ends the episode. Earlier actions do
    nothing.

    Attributes:
        cues: How many cues, and actions, there are.
        delay: The steps from the cue to the question.
    """

    cues: int = static(default=2)
    delay: int = 30

    render_fps = 4

    def validate(self) -> None:
        check_size("cues", self.cues, low=2)
        check_number("delay", self.delay, 0, integer=True)

    @property
    def spec(self) -> Spec:
        return Spec(Box(0, 1, (self.cues + 1,)), Discrete(self.cues))

    def reset(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        state = jnp.array([draws.integers(key, (), self.cues), 0])
        return state, TimeStep(self._observe(state))

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, TimeStep]:
        cue, steps = state
        is_asked, state = steps == self.delay, state.at[1].add(1)
        return state, TimeStep(self._observe(state), is_asked & (action == cue), is_asked)

    def render(self, state: jax.Array) -> NDArray[np.uint8]:
        """A cell for each cue, red while it shows; and below them a dot that counts the steps."""
        steps, places = int(state[1]), np.arange(self.cues)
        shown = np.stack([(places == int(state[0])) & (steps == 0), places < 0])
        return rendering.grid(shown, np.stack([places < 0, places == steps % self.cues]))

    def _observe(self, state: jax.Array) -> jax.Array:
        cue, steps = state
        return jnp.append(jax.nn.one_hot(cue, self.cues) * (steps == 0), steps == self.delay)
