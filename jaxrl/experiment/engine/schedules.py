"""Settings that are functions of the steps.

They are worked out here, a block of turns at a time, and reach the loop as arrays. So another
schedule compiles nothing, and no value is used unchecked.
"""

import dataclasses
import functools
import typing
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.checks import check_number, check_size, nearest
from jaxrl._helpers.declarations import annotation_of
from jaxrl.envs import parameters
from jaxrl.experiment.history.sweeps import OF_ENV, is_number, of_config, of_env, plain
from jaxrl.loops.timetable import Timetable
from jaxrl.settings import as_arrays, is_static

# A function of the steps, or some steps with the values between which it is linear.
Schedule = Callable[[Any], Any] | Mapping[int, float]

_BLOCK = 4096


def checked(schedules: Any) -> dict[str, Schedule]:
    """Checks the form of an argument named `schedules`."""
    if not isinstance(schedules := {} if schedules is None else schedules, Mapping):
        raise TypeError(f"schedules must map settings to functions of the steps, got {schedules!r}")
    found: dict[str, Schedule] = {}
    for name, own in schedules.items():
        has_points = isinstance(own, Mapping) and own and all(map(is_number, own.values()))
        if not isinstance(name, str) or not (has_points or callable(own)):
            raise TypeError(
                f"schedules[{name!r}] must be a function of the steps, or values at some steps, "
                f"such as {{0: 0.1, 50_000: 0}}; got {own!r}"
            )
        for step in own if has_points else ():
            check_size(f"each step of schedules[{name!r}]", step, 0, 2**53)
            check_number(f"each value of schedules[{name!r}]", own[step])
        found[name] = {int(step): plain(own[step]) for step in sorted(own)} if has_points else own
    return found


def first_settings(schedules: Mapping[str, Schedule], kind: Any) -> dict[str, Any]:
    """The values with which a config of this class starts."""
    fields, first = {field.name: field for field in dataclasses.fields(kind)}, {}
    for name, schedule in of_config(schedules).items():
        if name not in fields:
            hint = nearest(name, fields) or f'; an env\'s is named as in "{OF_ENV}{name}"'
            raise ValueError(f"schedules has {name!r}, which the config lacks{hint}")
        if is_static(fields[name]):
            raise ValueError(f"schedules has {name!r}, which shapes the compiled program")
        types = (own := annotation_of(kind, fields[name])), *typing.get_args(own)
        value = _values(name, schedule, np.zeros(1, np.int64))[0]
        is_whole = int in types and float not in types
        first[name] = round(value) if is_whole and np.isfinite(value) else plain(np.float32(value))
    return first


def in_place_of(schedules: Mapping[str, Schedule], kind: Any) -> dict[str, Any]:
    """The decay that a scheduled learning rate replaces, unless the caller asks for both."""
    decays = {
        "learning_rate": ["decay_updates"],
        "actor_learning_rate": ["decay_updates", "actor_decay_updates"],
    }
    fields = {field.name for field in dataclasses.fields(kind)}
    return dict.fromkeys(x for name in schedules for x in decays.get(name, ()) if x in fields)


class Schedules:
    """A run's schedules, if it has any.

    Args:
        given: By the name of each setting, its schedule.
        config: The run's config.
        env: The functional env that it trains in, if any.
        per_turn: The steps that a turn counts for.
    """

    def __init__(self, given: Mapping[str, Schedule], config: Any, env: Any, per_turn: int) -> None:
        self._given, self._config, self._env, self._per_turn = given, config, env, per_turn
        like = {name: getattr(as_arrays(config), name) for name in of_config(given)}
        like |= {OF_ENV + name: parameters.number(env, name) for name in of_env(given)}
        self._dtypes = {name: own.dtype for name, own in like.items()}
        self._allowed = dict.fromkeys(given, (np.inf, -np.inf))
        self._block = functools.lru_cache(4)(self._block_of)

    def ends(self, total: int) -> dict[str, list[Any]]:
        """Checks the values along a budget of steps, and returns the least and the most of each."""
        turns = np.linspace(0, (total - 1) // self._per_turn, _BLOCK + 1).astype(np.int64)
        for name, values in self._at(turns).items():
            self._check(name, values, turns)
        return {name: list(ends) for name, ends in self._allowed.items()}

    def reach(self, turn: int, length: int) -> int:
        """How many of some turns one timetable covers."""
        return min(length, _BLOCK - turn % _BLOCK) if self._given else length

    def over(self, turn: int, length: int) -> Timetable | None:
        """The timetable for those turns."""
        if not self._given:
            return None
        block, place = divmod(turn, _BLOCK)
        vectors = self._block(block)
        for name, values in vectors.items() if length else ():
            self._check(name, values[place : place + length], turn + np.arange(length))
        return Timetable(np.int32(block * _BLOCK), of_config(vectors), of_env(vectors))

    def at(self, step: int) -> dict[str, Any]:
        """The values for the turn that begins at a step."""
        block, place = divmod(step // self._per_turn, _BLOCK)
        return {name: plain(values[place]) for name, values in self._block(block).items()}

    def _block_of(self, block: int) -> dict[str, Any]:
        return self._at(block * _BLOCK + np.arange(_BLOCK + 1, dtype=np.int64))

    def _at(self, turns: Any) -> dict[str, Any]:
        found = {}
        for name, schedule in self._given.items():
            values, dtype = _values(name, schedule, turns * self._per_turn), self._dtypes[name]
            with np.errstate(all="ignore"):  # What does not fit is refused, if it is ever needed.
                found[name] = (values if dtype.kind == "f" else values.round()).astype(dtype)
        return found

    def _check(self, name: str, values: Any, turns: Any) -> None:
        low, high = self._allowed[name]
        for i in (values.argmin(), values.argmax()):  # Either finds a NaN first.
            if low <= (value := plain(values[i])) <= high:
                continue
            try:
                check_number(name, value)
                if name.startswith(OF_ENV):
                    parameters.checked(self._env, name.removeprefix(OF_ENV), [value])
                else:
                    dataclasses.replace(self._config, **{name: value})
            except ValueError as error:
                step = turns[i] * self._per_turn
                raise ValueError(f"schedules[{name!r}], at step {step:,}: {error}") from None
            low, high = self._allowed[name] = min(low, value), max(high, value)


def _values(name: str, schedule: Schedule, steps: Any) -> Any:
    """In 64 bits, so that neither the steps nor a product with them overflow."""
    if isinstance(schedule, Mapping):
        return np.interp(steps, list(schedule), list(schedule.values()))
    try:
        with jax.enable_x64(True):
            values = np.asarray(jax.vmap(schedule)(steps), np.float64)
    except (TypeError, ValueError, IndexError) as error:
        raise TypeError(
            f"schedules[{name!r}] must be a JAX function from the steps to a number, with "
            f"jnp.where in place of `if`: {str(error).partition(chr(10))[0]}"
        ) from error
    if values.shape != steps.shape:
        raise ValueError(f"schedules[{name!r}] must give one number, got shape {values.shape[1:]}")
    return values
