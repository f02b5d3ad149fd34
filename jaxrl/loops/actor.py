"""A policy for a hand-written Python loop."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.checks import key_or_default
from jaxrl.loops.policies import as_policy
from jaxrl.types import Policy, PyTree, TimeStep


class Actor:
    """Calls a Policy from the host, one step at a time, and keeps its memory and key.

    ```
    act = jaxrl.Actor(run.policy())
    action = act(observation)
    ```

    Args:
        policy: A Policy, or a JAX function from an observation to an action.
        key: The source of all randomness; by default `jax.random.key(0)`.
    """

    def __init__(
        self, policy: Policy | Callable[[PyTree], Any], *, key: jax.Array | None = None
    ) -> None:
        self._policy = as_policy(policy)
        self._key = key_or_default(key)
        self.reset()

    def reset(self) -> None:
        """Clears the policy's memory. Call it when an episode starts, if the policy has one."""
        self._memory, self._is_first = self._policy.initial_memory(), True

    def __call__(self, observation: PyTree, reward: float | None = None, mask: Any = None) -> Any:
        """Returns the action, as NumPy, given the observation and the reward that came with it."""
        if reward is None and self._policy._needs_rewards and not self._is_first:
            raise TypeError(
                "reward is needed by this policy after an episode's first step: call "
                "act(observation, reward), or act.reset() if a new episode has started"
            )
        timestep = TimeStep(observation, np.float32(0 if reward is None else reward), mask=mask)
        self._memory, self._key, action = _act(self._policy, self._memory, self._key, timestep)
        self._is_first = False
        return np.array(action)[()]


@jax.jit
def _act(
    policy: Policy, memory: PyTree, key: jax.Array, timestep: TimeStep
) -> tuple[PyTree, jax.Array, jax.Array]:
    key, act_key = jax.random.split(key)
    memory, action, _ = policy.act(memory, act_key, timestep)
    return memory, key, action
