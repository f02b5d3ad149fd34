"""What a PettingZoo parallel env declares and returns, read as arrays with an agent axis."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.alerts import Alerts
from jaxrl._helpers.trees import stack, take
from jaxrl.envs.agent_padding import AgentPadding
from jaxrl.envs.host import arrays, translation
from jaxrl.envs.host.faults import call_env
from jaxrl.envs.host.reader import MASK, check_finite, check_reward, observed_mask, undeclared_mask
from jaxrl.types import Box, PyTree, Spec, TimeStep

_MASKS_DIFFER = (
    "env gives action masks, but the run began without them; env and eval_env must both give masks "
    "from their first reset on, or neither"
)


def is_team(env: Any) -> bool:
    """Whether a live env has PettingZoo's parallel interface."""
    has_agents = hasattr(env, "possible_agents") and not hasattr(env, "agent_iter")
    return has_agents and callable(getattr(env, "observation_space", None))


class TeamReader:
    """A `Reader` for PettingZoo's parallel envs.

    An agent that is not in the env has an observation of zeros and a reward of 0. An episode ends
    when no agent is left, and is truncated if any of the last ones was.

    Attributes:
        reads_state: Whether `state()` is called. It may cost more than a step does.
    """

    takes_reports = False

    def __init__(self, env: Any) -> None:
        agents = tuple(env.possible_agents)
        if not agents:
            raise ValueError("env.possible_agents is empty")
        observed = [env.observation_space(agent) for agent in agents]
        self._given_actions = [env.action_space(agent) for agent in agents]
        self._padding = AgentPadding(agents, _specs(env, agents))
        self._spec = self._padding.spec
        self._blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._spec.observation)
        self.left_out = translation.text_parts(observed[0], "observation")
        self._knows_masks = self._knows_state = self._was_reset = self.insists_on_finite = False
        self.reads_state, self.alert = True, Alerts()

    @property
    def is_settled(self) -> bool:
        """Whether `spec` is final: masks and `state()` show only at a reset."""
        return self._knows_masks and (self._knows_state or not self.reads_state)

    @property
    def spec(self) -> Spec:
        if self.reads_state:
            return self._spec
        return dataclasses.replace(self._spec, global_state=None)

    def follow(self, spec: Spec) -> None:
        """Reads the env as a run that has this spec does."""
        self._settle_masks(spec.masked)
        self._settle_state(spec.global_state)

    def reset(self, envs: Sequence[Any], results: Sequence[Any]) -> TimeStep:
        """Reads what each env's `reset` returned."""
        for result in results:
            _check_dicts("reset", result, "observations", "infos")
        if not self._was_reset:
            self._check_spaces(envs[0])
        if not self._knows_masks:
            seen = results[0][0].values()
            is_seen = any(isinstance(own, Mapping) and MASK in own for own in seen)
            self._settle_masks(is_seen or self._observes_masks or bool(_masks_in(results[0][1])))
        if self.reads_state and not self._knows_state:
            self._settle_state(_state_spaces(envs[0]))
        shown = self.step(envs, [(seen, {}, {}, {}, infos) for seen, infos in results])
        if shown.terminated.any():
            raise ValueError("env.agents is empty after a reset")
        return shown

    def step(self, envs: Sequence[Any], results: Sequence[Any]) -> TimeStep:
        """Reads what each env's `step` returned."""
        shown: TimeStep = stack(list(map(self._one, envs, results)))
        check_reward(self, shown.reward)
        check_finite(self, (shown.observation, shown.global_state), shown.terminated)
        return shown

    def shown(self, observations: Mapping[Any, Any], masks: Mapping[Any, Any]) -> TimeStep:
        """What one team sees, given some agents' observations and any masks that came apart."""
        padding, seen, legal = self._padding, [], []
        for i, (agent, spec) in enumerate(zip(padding.agents, padding.specs, strict=True)):
            mask, own = masks.get(agent), observations.get(agent)
            if mask is None and self._spec.masked:
                mask = undeclared_mask(spec, own).get(MASK)
            if mask is not None and spec.action._mask_size:
                flat, shape = [spec._flat_mask(mask)], (spec.action._mask_size,)
                mask = arrays.masks(f"{agent}'s action mask", flat, shape)[0]
            if own is not None:
                own = take(arrays.read(f"{agent}'s observation", spec.observation, [own], ()), 0)
                mask = observed_mask(spec, own) if mask is None else mask
            seen.append(self._blank if own is None else padding.observation(i, own))
            is_unmasked = self._knows_masks and not self._spec.masked
            if mask is not None and spec.action._mask_size and is_unmasked:
                raise ValueError(_MASKS_DIFFER)
            legal.append(padding.mask(i, mask) if spec.action._mask_size else None)
        return TimeStep(stack(seen), mask=np.array(legal) if self._spec.masked else None)

    @property
    def needs_masks_apart(self) -> bool:
        """Whether masks are expected that follow from neither the observations nor the padding."""
        return self._spec.masked and not (self._padding.spec.masked or self._observes_masks)

    def actions(self, envs: Sequence[Any], actions: NDArray[Any]) -> list[dict[Any, Any]]:
        """For each env, the actions of the agents that are in it."""

        def as_given(i: int, chosen: NDArray[Any]) -> Any:
            own = self._padding.specs[i].action._unpacked(self._padding.action(i, chosen[i]))
            return translation.as_given(self._given_actions[i], own)

        agents = list(enumerate(self._padding.agents))
        return [
            {agent: as_given(i, chosen) for i, agent in agents if agent in env.agents}
            for env, chosen in zip(envs, actions, strict=True)
        ]

    def check_playable(self, shown: TimeStep) -> None:
        """Refuses a mask that allows no action to an agent that must act."""
        if shown.mask is not None:
            is_open = (self._spec.action._allowed(shown.mask) == shown.mask).all(axis=-1)
            for _, i in np.argwhere(shown.active & ~is_open):
                agent = self._padding.agents[i]
                raise ValueError(f"{agent}'s action mask allows no action, but it is in env.agents")

    def info(self, result: Any) -> dict[Any, float]:
        """Each number in the agents' infos, as the mean over those that give it."""
        found: dict[Any, list[Any]] = {}
        for own in filter(lambda own: isinstance(own, Mapping), result[4].values()):
            for key, value in own.items():
                if isinstance(value, numbers.Real | np.bool_):
                    found.setdefault(key, []).append(float(value))
        return {key: sum(values) / len(values) for key, values in found.items()}

    def returns(self, infos: Sequence[Any], ended: NDArray[np.bool_]) -> Any:
        """PettingZoo's envs report no returns."""
        return np.float32(np.nan)

    @property
    def needs(self) -> dict[str, Any]:
        """See `SingleEnvs.needs`."""
        return {"is_team": True, "reads_state": self.spec.global_state is not None}

    def _one(self, env: Any, result: Any) -> TimeStep:
        names = "observations", "rewards", "terminations", "truncations", "infos"
        _check_dicts("step", result, *names)
        observations, rewards, terminations, truncations, infos = result
        agents = self._padding.agents
        for agent in env.agents:
            if agent not in agents:
                raise ValueError(f"env.agents has {agent!r}, which env.possible_agents lacks")

        def each(name: str, values: Mapping[Any, Any], dtype: Any) -> NDArray[Any]:
            return arrays.array(f"an agent's {name}", [values.get(a, 0) for a in agents], (), dtype)

        stopped = each("termination", terminations, bool)
        cut = each("truncation", truncations, bool) & ~stopped
        active = np.array([agent in env.agents for agent in agents]) & ~stopped & ~cut
        for i in np.flatnonzero(active):
            if observations.get(agents[i]) is None:
                raise ValueError(f"{agents[i]} is in env.agents, but has no observation")
        ended = ~active.any()
        return self.shown(observations, _masks_in(infos)).replace(
            reward=each("reward", rewards, np.float32),
            terminated=ended & ~cut.any(),
            truncated=ended & cut.any(),
            active=active,
            agent_truncated=cut,
            global_state=self._state(env),
        )

    def _state(self, env: Any) -> PyTree:
        if not self.reads_state or (spaces := self._spec.global_state) is None:
            return None
        return take(arrays.read("env.state()", spaces, [call_env(env.state)], ()), 0)

    @property
    def _observes_masks(self) -> bool:
        spaces = (spec.observation for spec in self._padding.specs)
        return any(isinstance(own, dict) and MASK in own for own in spaces)

    def _check_spaces(self, env: Any) -> None:
        self._was_reset, agents = True, self._padding.agents
        for agent, was, now in zip(agents, self._padding.specs, _specs(env, agents), strict=True):
            if was._form != now._form:
                raise ValueError(
                    f"a reset changed {agent}'s spaces from {was} to {now}; reset the env once "
                    "before you pass it, or in the function that makes it"
                )

    def _settle_masks(self, are_given: bool) -> None:
        masked = self._padding.spec.masked or (are_given and self._spec.action._mask_size > 0)
        self._spec, self._knows_masks = dataclasses.replace(self._spec, masked=masked), True

    def _settle_state(self, spaces: PyTree) -> None:
        self._spec, self._knows_state = dataclasses.replace(self._spec, global_state=spaces), True


def _specs(env: Any, agents: Sequence[Any]) -> tuple[Spec, ...]:
    return tuple(
        translation.spec_of(env.observation_space(agent), env.action_space(agent), f"{agent}'s ")
        for agent in agents
    )


def _state_spaces(env: Any) -> PyTree:
    """Those of `state()`, or None if the env has none. Many keep their own data by that name."""
    method = getattr(env, "state", None)
    inner = getattr(getattr(env, "unwrapped", env), "state", method)
    try:
        state = call_env(method) if callable(method) and callable(inner) else None
    except NotImplementedError:
        return None
    if state is None:
        return None
    if (space := getattr(env, "state_space", None)) is not None:
        return translation.observation_space("env.state_space", space)
    return Box(-np.inf, np.inf, np.shape(state))


def _masks_in(infos: Mapping[Any, Any]) -> dict[Any, Any]:
    return {a: own[MASK] for a, own in infos.items() if isinstance(own, Mapping) and MASK in own}


def _check_dicts(method: str, result: Any, *names: str) -> None:
    is_whole = isinstance(result, tuple) and len(result) == len(names)
    if not is_whole or not all(isinstance(part, Mapping) for part in result):
        raise TypeError(
            f"env.{method} must return ({', '.join(names)}), each a dict by agent, as in "
            "PettingZoo 1.24 and later"
        )
