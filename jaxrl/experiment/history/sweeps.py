"""The members of a run: each seed, at each point of a sweep."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl._helpers.checks import check_scalars
from jaxrl._helpers.limits import LIMITS
from jaxrl._helpers.trees import stack
from jaxrl.envs import parameters
from jaxrl.settings import as_arrays, complete

# A name that starts so is the env's, and any other the config's.
OF_ENV = "env."

Point = dict[str, Any]
# Each setting's values, which are taken in every combination; or else the points themselves.
Sweep = Mapping[str, Sequence[Any]] | Sequence[Point]


@dataclasses.dataclass(frozen=True)
class Members:
    """Each of the seeds, at each point of a sweep. The seeds vary fastest."""

    seeds: Sequence[int]
    sweep: Sweep

    @functools.cached_property
    def points(self) -> list[Point]:
        """The swept settings of each group of seeds."""
        if not isinstance(self.sweep, Mapping):
            return list(self.sweep)
        grid = itertools.product(*self.sweep.values())
        return [dict(zip(self.sweep, values, strict=True)) for values in grid]

    @functools.cached_property
    def values(self) -> dict[str, list[Any]]:
        """Those that each swept setting takes."""
        return {name: [*dict.fromkeys(x[name] for x in self.points)] for name in self.points[0]}

    @property
    def labels(self) -> list[Point]:
        """Each member's swept settings and seed."""
        return [point | {"seed": seed} for point in self.points for seed in self.seeds]

    @property
    def numbers(self) -> list[int]:
        """Each member's seed."""
        return list(self.seeds) * len(self.points)

    def __len__(self) -> int:
        return len(self.seeds) * len(self.points)

    def config_of(self, config: Any, label: Mapping[str, Any]) -> Any:
        """One member's config."""
        own = {name: label[name] for name in of_config(self.values)}
        return complete(dataclasses.replace(config, **own))

    def configs(self, config: Any) -> Any:
        """Each member's config, along a leading axis."""
        configs = [as_arrays(self.config_of(config, point)) for point in self.points]
        check_scalars("config", configs[0])
        return stack([own for own in configs for _ in self.seeds])

    def env_numbers(self, env: Any) -> dict[str, Any] | None:
        """Each member's values of those of the env's numbers that are swept, if any are."""
        each = {name: [x[OF_ENV + name] for x in self.labels] for name in of_env(self.values)}
        return {name: parameters.checked(env, name, own) for name, own in each.items()} or None

    def chosen(self, choices: Mapping[str, Any]) -> Point:
        """Some choices, with the names and the values that the labels have."""
        axes, found = {**self.values, "seed": self.seeds}, {}
        for given, wanted in choices.items():
            name = given if given in axes else OF_ENV + given
            if name not in axes:
                raise TypeError(f"this run varies {', '.join(axes)}, and not {given!r}")
            if not (same := [value for value in axes[name] if _is_same(value, wanted)]):
                raise ValueError(
                    f"{name} must be one of this run's, {list(axes[name])}, got {wanted!r}"
                )
            found[name] = same[0]
        return found

    def narrowed(self, choices: Mapping[str, Any]) -> tuple["Members", list[int]]:
        """Those with the given seed or values, and their places among these."""
        wanted = self.chosen(choices)
        places = [i for i, label in enumerate(self.labels) if wanted.items() <= label.items()]
        if not places:
            raise ValueError(f"this run has no member with {settings_text(wanted)}")
        seeds = [wanted["seed"]] if "seed" in wanted else self.seeds
        return Members(
            seeds, [self.points[i // len(self.seeds)] for i in places[:: len(seeds)]]
        ), places


def of_config(named: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are the config's."""
    return {name: value for name, value in named.items() if not name.startswith(OF_ENV)}


def of_env(named: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are the env's, by its own names for them."""
    return {name[len(OF_ENV) :]: x for name, x in named.items() if name.startswith(OF_ENV)}


def checked(sweep: Any, seeds: int) -> Sweep:
    """Checks the form of an argument named `sweep`, and returns it as plain values."""
    found: Any
    if isinstance(sweep := {} if sweep is None else sweep, Mapping):
        found = {name: _checked_values(name, values) for name, values in sweep.items()}
        count = math.prod(map(len, found.values()))
    elif isinstance(sweep, Sequence) and sweep and all(isinstance(x, Mapping) for x in sweep):
        for i, point in enumerate(sweep):
            if point.keys() != sweep[0].keys():
                raise ValueError(
                    f"sweep[{i}] has {list(point)}, but sweep[0] has {list(sweep[0])}; give each "
                    "the same settings"
                )
        found = [{name: _checked_values(name, [x[name]])[0] for name in sweep[0]} for x in sweep]
        count = len(found)
    else:
        raise TypeError(
            f"sweep must map settings to lists of values, or be a list of dicts; got {sweep!r}"
        )
    if seeds * count > LIMITS["seeds"]:
        raise ValueError(
            f"seeds × sweep is {seeds * count:,} members; the limit is {LIMITS['seeds']:,}"
        )
    return found


def check_distinct(members: Members) -> None:
    """Refuses members that could not be told apart. A state holds floats as float32."""
    seen = set()
    for point in members.points:
        if (key := (*(np.float32(x) if type(x) is float else x for x in point.values()),)) in seen:
            raise ValueError(f"sweep has {settings_text(point)} twice")
        seen.add(key)


def plain(value: Any) -> Any:
    """A Python number, or tuples of those. A float32 keeps its short form."""
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    array = np.asarray(value)
    return float(str(array)) if array.dtype.kind == "f" else array.item()


def is_number(value: Any) -> bool:
    """Whether a value is one number, and not a switch."""
    is_single = not isinstance(value, list | tuple) and np.ndim(value) == 0
    return is_single and np.asarray(value).dtype.kind in "iuf"


def settings_text(point: Mapping[str, Any], separator: str = ", ") -> str:
    """Such as `learning_rate=0.001, seed=3`."""
    short = {k: plain(np.float32(v)) if isinstance(v, float) else v for k, v in point.items()}
    return separator.join(f"{name}={value}" for name, value in short.items())


def name_of(label: Mapping[str, Any]) -> str:
    """A member, for a sentence: `seed 3`, or `seed 3 with learning_rate=0.001`."""
    point = {name: value for name, value in label.items() if name != "seed"}
    return f"seed {label['seed']}" + (f" with {settings_text(point)}" if point else "")


def row_of(label: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that tell whose a row of history is, such as `config/discount` or `env/mass`."""

    def key(name: str) -> str:
        if name.startswith(OF_ENV):
            return name.replace(".", "/", 1)
        return name if name == "seed" else f"config/{name}"

    return {key(name): value for name, value in label.items()}


def _checked_values(name: Any, values: Any) -> list[Any]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    if not isinstance(name, str) or not is_list or not (given := list(values)):
        raise TypeError(f"sweep[{name!r}] must be a list of values, got {values!r}")
    for value in (value for value in given if not _is_plain(value)):
        raise TypeError(
            f"sweep[{name!r}] takes numbers, sizes and switches, and not {value!r}; make a run for "
            "each, and put them side by side with jaxrl.compare"
        )
    return [plain(value) for value in given]


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | bool | np.bool_ | None) or is_number(value)


def _is_same(value: Any, other: Any) -> bool:
    if type(value) is float and is_number(other):
        return bool(np.float32(value) == np.float32(other))
    return _is_plain(other) and bool(value == plain(other))
