"""What a gymnasium env declares and returns, read as jaxrl's spaces and TimeSteps."""

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.alerts import Alerts
from jaxrl.envs.host import arrays, conventions, translation
from jaxrl.spaces.base import as_flags
from jaxrl.types import Box, PyTree, Spec, TimeStep

MASK = "action_mask"

_OLD_API = (
    "env has the old gym API. Port it to gymnasium, where reset(seed=...) returns (observation, "
    "info) and step returns (observation, reward, terminated, truncated, info), or wrap it in "
    "shimmy.GymV21CompatibilityV0 (GymV26CompatibilityV0 for gym 0.26)"
)
_MASKS_IGNORED = (
    "env offers action masks, but the run began without them, so it may choose illegal actions; "
    "to use them, start another run, with state=run.state if you like"
)
_UNREPORTED = (
    'an episode ended without info["episode"], so the returns that are reported are sums of the '
    "rewards that env gives. For the inner env's, put the wrappers that end episodes, such as "
    "TimeLimit, inside RecordEpisodeStatistics"
)
_NO_MASK = (
    "the observation's action_mask is {}, but a mask for these actions is {} flags in a Box or a "
    "MultiBinary; declare it so, or if it is no mask, give it another name"
)
_OTHER_VECTOR = (
    "env is a vector env of {}, whose interface is not gymnasium's. Pass {}, and give the number "
    "of copies as num_envs"
)
_SPACES_CHANGED = (
    "a reset changed the env's spaces from {} to {}. Declare the widest ones when it is built, and "
    "rule out actions with a mask"
)
_MEND = "mend the env, and with allow_edits=True any saved run goes on from the step before"
_NOT_FINITE = "the env's observation has the value {}, from which no network can learn or act"
# Variances and Adam's moments hold squares, which float32 cannot for anything much larger.
_LARGEST = 1e18


class Reader:
    """Converts between an env's values and jaxrl's.

    It reads what several like envs returned, and stacks that along a new leading axis. All of it
    is copied, as an env may reuse its arrays.

    Args:
        env: Anything with gymnasium's interface.
        rows: For a vector env, its number of envs: its values have that axis already.

    Attributes:
        spec: The env's spaces.
        is_settled: Whether `spec` is final. The first reset may bring masks, or other spaces.
        left_out: The parts of the observation that are text.
        insists_on_finite: Whether a NaN to act on is an error, and not a warning.
        alert: Warns once of each topic.
    """

    def __init__(self, env: Any, rows: int | None = None) -> None:
        check_interface(env)
        self._leading, self.alert = () if rows is None else (rows,), Alerts()
        self._followed: Spec | None = None
        self._spaces_seen: dict[int, tuple[Any, Any]] = {}
        self._declare(env)
        self.is_settled = self._was_reset = self._has_missed_report = False
        self.insists_on_finite = self._masks_undeclared = False
        self._expects_reports = conventions.records_returns(env)

    def _spaces(self, env: Any) -> tuple[Any, Any]:
        if self._leading:
            return env.single_observation_space, env.single_action_space
        return env.observation_space, env.action_space

    def _declare(self, env: Any) -> None:
        """Takes the spaces that the env has now."""
        observation, self._given_actions = self._spaces(env)
        self.spec = self._declared = translation.spec_of(observation, self._given_actions, "env.")
        self.left_out = translation.text_parts(observation, "observation")
        self._each_as_given = translation.each_as_given(self._given_actions)
        space = self.spec.action
        self._masks_observed = self._masks_asked = False
        if space._mask_size:
            self._masks_observed = _is_mask_for(space, _mask_spaces(self.spec))
            self._masks_asked = not self._masks_observed and conventions.has_mask_method(env)
            masked = self._masks_observed or self._masks_asked
            self.spec = dataclasses.replace(self.spec, masked=masked)
        elif isinstance(space, Box) and not space.bounded.all():
            inner = conventions.clipped_to(env) or self._given_actions
            self.spec = dataclasses.replace(
                self.spec, action=translation.action_space("env", inner)
            )

    def follow(self, spec: Spec) -> None:
        """Reads the env as a run that has this spec does, which takes no reset to find out."""
        self._followed = spec
        if spec.action == self._declared.action:
            self.spec = dataclasses.replace(self.spec, action=spec.action)
        self.is_settled |= self.spec._form == spec._form
        if self.spec.action._mask_size:
            if self.spec.masked and not spec.masked:
                self.alert("masks", _MASKS_IGNORED)
            self.spec = dataclasses.replace(self.spec, masked=spec.masked)

    def reset(self, envs: Sequence[Any], results: Sequence[Any]) -> TimeStep:
        """Reads what each env's `reset` returned."""
        for env, result in zip(envs, results, strict=True):
            if not isinstance(result, tuple) or len(result) != 2:
                raise TypeError(_OLD_API)
            if not isinstance(result[1], Mapping):
                raise TypeError(f"the env's info must be a dict, got {type(result[1]).__name__}")
            self._settle_spaces(env)
        if not self._was_reset and self.spec.action._mask_size:
            self._settle_masks(*results[0])
            may_drop = self._leading and isinstance(self.spec.observation, dict)
            if may_drop and not self.spec.masked and self._followed is None:
                _check_none_dropped(self.spec, envs[0])
        self._was_reset = True
        zero = np.zeros(self._leading)
        return self.step(envs, [(shown, zero, zero, zero, info) for shown, info in results])

    def step(self, envs: Sequence[Any], results: Sequence[Any]) -> TimeStep:
        """Reads what each env's `step` returned."""
        try:
            observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        except (TypeError, ValueError):
            raise TypeError(_OLD_API) from None
        ends = arrays.array("the env's terminated", terminated, self._leading, bool)
        observation = self.observations(observations, self._leading, ends)
        reward = arrays.array("the env's reward", rewards, self._leading, np.float32)
        check_reward(self, reward)
        cuts = arrays.array("the env's truncated", truncated, self._leading, bool)
        if self._masks_undeclared:
            pairs = zip(observations, infos, strict=True)
            infos = tuple({**undeclared_mask(self.spec, x), **info} for x, info in pairs)
        if self._masks_asked and self.spec.masked:
            infos = tuple(map(_with_mask, infos, envs, ends))
        return TimeStep(observation, reward, ends, cuts, self.masks(infos, observation))

    def observations(
        self, values: Sequence[Any], leading: tuple[int, ...] = (), is_last: Any = True
    ) -> PyTree:
        """Reads observations, by default the last ones of single envs."""
        found = arrays.read("the env's observation", self.spec.observation, values, leading)
        check_finite(self, found, is_last)
        return found

    def returns(self, infos: Sequence[Any], ended: NDArray[np.bool_]) -> NDArray[np.float32]:
        """The returns that the envs report where they `ended`, and NaN for none.

        Once an episode ends with no report, the reports are of other episodes, such as whole games
        where each life is one here, and none is taken.
        """
        rows = math.prod(self._leading)
        reports = np.array([conventions.reported_return(x, rows) for x in infos], np.float32)
        reports = np.where(ended, reports.ravel(), np.float32(np.nan))
        self._expects_reports |= not np.isnan(reports).all()
        self._has_missed_report |= bool(np.isnan(reports[ended]).any())
        if not self._has_missed_report:
            return reports
        if self._expects_reports:
            self.alert("reports", _UNREPORTED)
        return np.full_like(reports, np.nan)

    @property
    def takes_reports(self) -> bool:
        """Whether the returns that the envs report are those of the episodes here."""
        return not self._has_missed_report

    @property
    def needs(self) -> dict[str, Any]:
        """See `SingleEnvs.needs`."""
        asks = self._masks_asked and self.spec.masked
        return {"is_team": False, "ask_for_mask": asks and conventions.ask_for_mask}

    def masks(
        self, infos: Sequence[Mapping[str, Any]], observation: PyTree
    ) -> NDArray[np.bool_] | None:
        """Reads the masks that go with observations. Where none is given, no action is legal."""
        space = self.spec.action
        if not space._mask_size:
            return None
        is_given = True in [MASK in info for info in infos]
        if not self.spec.masked:
            if is_given:
                raise ValueError(f"env gives info[{MASK!r}] now, so its first reset must do so too")
            return None
        if self._masks_observed and not is_given:
            return observed_mask(self.spec, observation)
        shape = (*self._leading, space._mask_size)
        masks = [self._flat_mask(info[MASK]) if MASK in info else np.zeros(shape) for info in infos]
        return arrays.masks("the env's action mask", masks, shape)

    def check_playable(self, shown: TimeStep) -> None:
        """Refuses a mask that allows no action, or no choice of a part, in mid-episode."""
        if shown.mask is None:
            return
        is_open = (self.spec.action._allowed(shown.mask) == shown.mask).all(axis=-1)
        if not np.all(is_open | shown.terminated | shown.truncated):
            raise ValueError(
                "the env's action mask is missing or allows no action, but its episode goes on"
            )

    def _flat_mask(self, given: Any) -> Any:
        """One env's mask as a vector; or a vector env's as a row for each, in whatever form."""
        spec = self.spec
        if not self._leading:
            return spec._flat_mask(given)
        if isinstance(given, np.ndarray) and given.dtype != np.object_ and given.ndim == 2:
            return spec._reordered(given)
        if isinstance(given, Mapping):
            given = [_of_one_env(given, i) for i in range(*self._leading)]
        none = np.zeros(spec.action._mask_size)
        return [none if x is None else spec._flat_mask(x) for x in given]

    def _settle_spaces(self, env: Any) -> None:
        """Takes the spaces that an env has after the first reset, and refuses any later change."""
        now, seen = self._spaces(env), self._spaces_seen.get(id(env))
        if seen and now[0] is seen[0] and now[1] is seen[1]:
            return
        self._spaces_seen[id(env)], found = now, translation.spec_of(*now, "env.")
        if self.is_settled and found._form != self._declared._form:
            raise ValueError(_SPACES_CHANGED.format(self._declared, found))
        if not self.is_settled and found != self._declared:
            self._declare(env)
            if self._followed:
                self.follow(self._followed)
        if self._leading and not seen and (change := conventions.changed_actions(env)):
            raise ValueError(_SPACES_CHANGED.format(*change))
        self.is_settled = True

    def _settle_masks(self, observation: Any, info: Mapping[str, Any]) -> None:
        is_wanted = self._followed is None or self._followed.masked
        if undeclared_mask(self.spec, observation):
            self._masks_undeclared = is_wanted
            if not is_wanted:
                self.alert("masks", _MASKS_IGNORED)
        is_offered = self._masks_asked or self._masks_observed or self._masks_undeclared
        masked = MASK in info or (is_wanted and is_offered)
        if self._followed and masked != self._followed.masked:
            raise ValueError(
                f"this env gives {'' if masked else 'no '}action masks, unlike the one that the "
                f"run began in: masked was {self.spec.masked}, and is now {masked}; env and "
                "eval_env must both give masks, or neither"
            )
        if is_wanted and not masked and (part := _mask_spaces(self.spec)) is not None:
            raise ValueError(_NO_MASK.format(part, self.spec.action._mask_size))
        self.spec = dataclasses.replace(self.spec, masked=masked)

    def info(self, result: Any) -> Any:
        """The `info` in what one env's `step` returned."""
        return result[4]

    def actions(self, envs: Sequence[Any], actions: NDArray[Any]) -> Any:
        """Actions, along a leading axis, as the envs expect them."""
        space = self.spec.action
        if self._leading:
            return translation.as_given(self._given_actions, space._unpacked(actions))
        return self._each_as_given(space._unpacked, actions)


def check_interface(env: Any) -> None:
    """Refuses the envs of other libraries that look like gymnasium's, and says what to pass."""
    if hasattr(env, "step_wait") and not hasattr(env, "single_action_space"):
        layers = [env, getattr(env, "venv", None)]
        if any(type(layer).__module__.startswith("supersuit") for layer in layers):
            what = "SuperSuit", "a function that makes the PettingZoo parallel env inside it"
        else:
            what = "Stable-Baselines3", "a function that makes one gymnasium env"
        raise TypeError(_OTHER_VECTOR.format(*what))
    parameters = inspect.signature(env.reset).parameters.values()
    takes_seed = any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters)
    if not takes_seed or type(env.action_space).__module__.partition(".")[0] == "gym":
        raise TypeError(_OLD_API)


def check_reward(reader: Any, reward: NDArray[np.float32]) -> None:
    """Refuses rewards that are not all finite; or too large to learn from, if a reader insists."""
    largest = _LARGEST if reader.insists_on_finite else math.inf
    if not float(np.vdot(reward, reward)) < largest and not (np.abs(reward) < largest).all():
        value = reward[~(np.abs(reward) < largest)][0]
        wanted = f"within ±{_LARGEST:g}" if np.isfinite(value) else "a finite float32"
        raise ValueError(f"the env's reward is {value:g}, but must be {wanted}; {_MEND}")


def check_finite(reader: Any, observations: PyTree, is_last: Any) -> None:
    """Warns of an observation that is not finite; or refuses one to act on, if a reader insists."""
    for leaf in jax.tree.leaves(observations):
        if leaf.dtype.kind != "f" or float(np.vdot(leaf, leaf)) < _LARGEST:  # The quickest test.
            continue
        largest = np.float32(_LARGEST if reader.insists_on_finite else math.inf)
        if not (is_sound := np.abs(leaf) < largest).all():
            message = _NOT_FINITE.format(f"{leaf[~is_sound][0]:g}")
            if reader.insists_on_finite and not is_sound[~np.bool_(is_last)].all():
                raise ValueError(f"{message}; {_MEND}")
            reader.alert("observation", message)


def observed_mask(spec: Spec, observation: PyTree) -> Any:
    """The masks in some observations, as vectors; or None, if no part of them holds masks."""
    if not _is_mask_for(spec.action, spaces := _mask_spaces(spec)):
        return None
    pairs = zip(jax.tree.leaves(spaces), jax.tree.leaves(observation[MASK]), strict=True)
    rows = [x.reshape(*x.shape[: x.ndim - len(space.shape)], -1) for space, x in pairs]
    flat = as_flags("the observation's action_mask", np.concatenate(rows, axis=-1))
    return flat if isinstance(spaces, dict) else spec._reordered(flat)


def undeclared_mask(spec: Spec, given: Any) -> dict[str, Any]:
    """As an `info` would have it, any mask that one observation has and its space lacks."""
    is_there = isinstance(given, Mapping) and MASK in given and _mask_spaces(spec) is None
    return {MASK: given[MASK]} if is_there else {}


def _check_none_dropped(spec: Spec, vector: Any) -> None:
    if undeclared_mask(spec, conventions.inner_observation(vector)):
        raise ValueError(
            "the observations have an action_mask that their space lacks, so the vector env drops "
            "it; declare it there, or pass a function that makes one env, and num_envs"
        )


def _mask_spaces(spec: Spec) -> PyTree:
    return spec.observation.get(MASK) if isinstance(spec.observation, dict) else None


def _is_mask_for(action: Any, spaces: PyTree) -> bool:
    parts = jax.tree.leaves(spaces)
    are_boxes = bool(parts) and all(isinstance(part, Box) for part in parts)
    return are_boxes and sum(part._size for part in parts) == action._mask_size


def _of_one_env(info: Mapping[str, Any], i: int) -> dict[str, Any]:
    """From a dict in a vector env's info, where `_key` marks the envs that gave `key`."""
    return {
        key: _of_one_env(value, i) if isinstance(value, Mapping) else value[i]
        for key, value in info.items()
        if f"_{key}" in info and info[f"_{key}"][i]
    }


def _with_mask(info: Any, env: Any, terminated: Any) -> Any:
    """An info with the mask from the env's method, unless it has one or nothing is left to do."""
    if MASK in info or (terminated.ndim == 0 and terminated):
        return info
    return {MASK: conventions.ask_for_mask(env)}
