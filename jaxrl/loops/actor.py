"""A policy for a hand-written Python loop."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl._helpers import draws
from jaxrl._helpers.alerts import Alerts
from jaxrl._helpers.checks import key_or_default
from jaxrl._helpers.trees import take
from jaxrl.envs.host import arrays
from jaxrl.envs.host.reader import observed_mask
from jaxrl.envs.host.teams import TeamReader, is_team
from jaxrl.loops.policies import as_policy, check_agents
from jaxrl.types import Policy, PyTree, Spec, TimeStep

_NO_MASK = (
    "this policy learned with action masks and was given none, so it may choose an illegal action; "
    "call act(observation, mask=...)"
)


class Actor:
    """Calls a Policy from the host, one step at a time, and keeps its memory and key.

    ```
    act = jaxrl.Actor(run.policy())
    action = act(observation)
    ```

    Args:
        policy: A Policy, or a JAX function from an observation to an action.
        key: The source of all randomness; by default `jax.random.key(0)`.
        env: A PettingZoo parallel env. Observations, masks and actions are then dicts by agent, and
            there is an action for each of `env.agents`.
    """

    def __init__(
        self,
        policy: Policy | Callable[[PyTree], Any],
        *,
        key: jax.Array | None = None,
        env: Any = None,
    ) -> None:
        self._policy, self._env = as_policy(policy), env
        self._team = None if env is None else _reader(env, self._policy)
        self._key, self._alert = key_or_default(key), Alerts()
        self.reset()

    def reset(self) -> None:
        """Clears the policy's memory. Call it when an episode starts, if the policy has one."""
        self._memory, self._is_first = self._policy.initial_memory(), True

    def __call__(self, observation: PyTree, reward: float | None = None, mask: Any = None) -> Any:
        """Returns the action, as NumPy, given the observation and the reward that came with it.

        The observation may have any form that `train` takes from an env, such as a list.
        """
        if reward is None and self._policy._needs_rewards and not self._is_first:
            raise TypeError(
                "reward is needed by this policy after an episode's first step: call "
                "act(observation, reward), or act.reset() if a new episode has started"
            )
        if self._team is not None:
            if not isinstance(observation, Mapping) or not isinstance(mask, Mapping | None):
                raise TypeError("with env, observation and mask must be dicts by agent")
            if not mask and self._team.needs_masks_apart:
                self._alert("mask", _NO_MASK)
            chosen = self._choose(self._team.shown(observation, mask or {}))
            return self._team.actions([self._env], chosen[None])[0]
        observation, mask = self._read(observation, mask)
        earned = np.float32(0 if reward is None else reward)
        chosen = self._choose(TimeStep(observation, earned, mask=mask))
        if isinstance(spec := getattr(self._policy, "spec", None), Spec):
            chosen = spec.action._unpacked(spec.action._packed(chosen))
        return jax.tree.map(lambda x: x[()], chosen)

    def _choose(self, timestep: TimeStep) -> Any:
        self._memory, self._key, action = _act(self._policy, self._memory, self._key, timestep)
        self._is_first = False
        return jax.tree.map(np.array, action)

    def _read(self, observation: PyTree, mask: Any) -> tuple[PyTree, Any]:
        """Reads an observation and its mask as training does."""
        spec = getattr(self._policy, "spec", None)
        if mask is not None:
            is_for_one = isinstance(spec, Spec) and spec.num_agents is None
            mask = np.asarray(spec.action._flat_mask(mask) if spec and is_for_one else mask, bool)
        if not isinstance(spec, Spec):
            return jax.tree.map(_as_array, observation, is_leaf=_is_numbers), mask
        if isinstance(observation, Mapping) and set(observation) & set(spec.agent_names or ()):
            raise TypeError("for observations by agent, give the env: Actor(policy, env=env)")
        observation = take(arrays.read("observation", spec.observation, [observation], None), 0)
        if spec.masked and mask is None:
            mask = observed_mask(spec, observation)
        if spec.masked and mask is None:
            self._alert("mask", _NO_MASK)
        elif mask is not None and mask.shape[-1:] != (count := spec.action._mask_size,):
            raise ValueError(f"mask has shape {mask.shape}, but there are {count} actions")
        return observation, mask


def _reader(env: Any, policy: Policy) -> TeamReader:
    if not is_team(env):
        raise TypeError(f"env must be a PettingZoo parallel env, got {env!r}; others need none")
    reader = TeamReader(env)
    if isinstance(spec := getattr(policy, "spec", None), Spec):
        reader.follow(spec)
        check_agents(spec, reader.spec)
        if reader.spec._for_data() != spec._for_data():
            raise ValueError(f"policy is for {spec._for_data()}, but env has {reader.spec}")
    return reader


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(map(np.isscalar, jax.tree.leaves(value)))


def _as_array(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, list) else value


@jax.jit
def _act(
    policy: Policy, memory: PyTree, key: jax.Array, timestep: TimeStep
) -> tuple[PyTree, jax.Array, jax.Array]:
    key, act_key = draws.split(key)
    memory, action, _ = policy.act(memory, act_key, timestep)
    return memory, key, action
