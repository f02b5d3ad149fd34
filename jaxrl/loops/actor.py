"""A policy for a hand-written Python loop."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl._helpers import draws
from jaxrl._helpers.checks import key_or_default
from jaxrl._helpers.trees import take
from jaxrl.envs.host import arrays
from jaxrl.envs.host.reader import MASK, observed_mask, undeclared_mask
from jaxrl.envs.host.teams import TeamReader, is_team
from jaxrl.loops.policies import as_policy, check_agents, notice_edits
from jaxrl.spaces.base import as_flags
from jaxrl.types import Policy, PyTree, Spec, TimeStep

_NO_MASK = (
    "mask is needed, since this policy learned with action masks and might choose an illegal "
    "action without one; call act(observation, mask=...), with all ones if any action will do"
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
        self._key, self._has_acted = key_or_default(key), False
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
            is_seen = any(isinstance(own, Mapping) and MASK in own for own in observation.values())
            if not (mask or is_seen) and self._team.needs_masks_apart:
                raise TypeError(_NO_MASK)
            chosen = self._choose(self._team.shown(observation, mask or {}))
            return self._team.actions([self._env], chosen[None])[0]
        observation, mask = self._read(observation, mask)
        earned = np.float32(0 if reward is None else reward)
        chosen = self._choose(TimeStep(observation, earned, mask=mask))
        if isinstance(spec := getattr(self._policy, "spec", None), Spec):
            chosen = spec._for_env(spec.action._packed(chosen))
        return jax.tree.map(lambda x: x[()], chosen)

    def _choose(self, timestep: TimeStep) -> Any:
        if not self._has_acted:
            notice_edits(self._policy, timestep)
        self._memory, self._key, action = _act(self._policy, self._memory, self._key, timestep)
        self._is_first, self._has_acted = False, True
        return jax.tree.map(np.array, action)

    def _read(self, observation: PyTree, mask: Any) -> tuple[PyTree, Any]:
        """Reads an observation and its mask as training does."""
        spec = getattr(self._policy, "spec", None)
        if not isinstance(spec, Spec):
            mask = None if mask is None else as_flags("mask", mask)
            return jax.tree.map(_as_array, observation, is_leaf=_is_numbers), mask
        if mask is None and spec.masked:
            mask = undeclared_mask(spec, observation).get(MASK)
        if mask is not None:
            flat = spec._reordered(np.asarray(mask)) if spec.num_agents else spec._flat_mask(mask)
            mask = as_flags("mask", flat)
        if isinstance(observation, Mapping) and set(observation) & set(spec.agent_names or ()):
            raise TypeError("for observations by agent, give the env: Actor(policy, env=env)")
        observation = take(arrays.read("observation", spec.observation, [observation], None), 0)
        if spec.masked and mask is None:
            mask = observed_mask(spec, observation)
        if spec.masked and mask is None:
            raise TypeError(_NO_MASK)
        if mask is not None and mask.shape[-1:] != (count := spec.action._mask_size,):
            raise ValueError(f"mask has shape {mask.shape}, but there are {count} actions")
        return observation, mask


def _reader(env: Any, policy: Policy) -> TeamReader:
    if not is_team(env):
        raise TypeError(f"env must be a PettingZoo parallel env, got {env!r}; others need none")
    reader = TeamReader(env)
    if isinstance(spec := getattr(policy, "spec", None), Spec):
        reader.follow(spec)
        check_agents(spec, reader.spec)
        if reader.spec._for_data()._bare() != spec._for_data()._bare():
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
