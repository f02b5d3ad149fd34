"""The members of a run: each seed, at each point of a sweep."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.checks import check_scalars, nearest
from jaxrl._helpers.trees import stack
from jaxrl.settings import as_arrays, complete, is_static

Sweep = Mapping[str, Sequence[float]]


@dataclasses.dataclass(frozen=True)
class Members:
    """All combinations of the swept values and the seeds. The seeds vary fastest."""

    seeds: Sequence[int]
    sweep: Sweep

    @property
    def points(self) -> list[dict[str, float]]:
        """The swept settings of each group of seeds."""
        grid = itertools.product(*self.sweep.values())
        return [dict(zip(self.sweep, values, strict=True)) for values in grid]

    @property
    def labels(self) -> list[dict[str, Any]]:
        """Each member's swept settings and seed."""
        return [point | {"seed": seed} for point in self.points for seed in self.seeds]

    @property
    def numbers(self) -> list[int]:
        """Each member's seed."""
        return list(self.seeds) * len(self.points)

    def __len__(self) -> int:
        return len(self.seeds) * math.prod(map(len, self.sweep.values()))

    def config_of(self, config: Any, label: Mapping[str, Any]) -> Any:
        """One member's config."""
        return complete(dataclasses.replace(config, **{name: label[name] for name in self.sweep}))

    def configs(self, config: Any) -> Any:
        """Each member's config, along a leading axis."""
        configs = [as_arrays(dataclasses.replace(config, **point)) for point in self.points]
        check_scalars("config", configs[0])
        return stack([own for own in configs for _ in self.seeds])

    def narrowed(self, choices: Mapping[str, Any]) -> tuple["Members", list[int]]:
        """Those with the given seed or values, and their places among these."""
        axes = {**self.sweep, "seed": self.seeds}
        for name, wanted in choices.items():
            if name not in axes:
                raise TypeError(f"this run varies {', '.join(axes)}, and not {name!r}")
            found = [value for value in axes[name] if _is_same(value, wanted)]
            if not found:
                raise ValueError(
                    f"{name} must be one of this run's, {list(axes[name])}, got {wanted!r}"
                )
            axes[name] = found
        labels = enumerate(self.labels)
        places = [i for i, label in labels if all(label[name] in axes[name] for name in choices)]
        seeds = axes.pop("seed")
        return Members(seeds, axes), places  # type: ignore[arg-type]


def checked_sweep(sweep: Any, config: Any) -> dict[str, list[float]]:
    """Checks an argument named `sweep`, and returns it as plain numbers."""
    fields, checked = {field.name: field for field in dataclasses.fields(config)}, {}
    for name, values in sweep.items():
        if name not in fields:
            raise ValueError(f"sweep has {name!r}, which the config lacks{nearest(name, fields)}")
        if is_static(fields[name]):
            raise ValueError(
                f"sweep has {name!r}, which shapes the compiled program; make a run for each "
                "value, and put them side by side with jaxrl.compare"
            )
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        if not is_list or not (given := list(values)) or not all(map(_is_number, given)):
            raise TypeError(f"sweep[{name!r}] must be a list of numbers, got {values!r}")
        checked[name] = [plain(value) for value in given]
        if len({np.float32(x) if type(x) is float else x for x in checked[name]}) < len(given):
            raise ValueError(f"sweep[{name!r}] has a number twice: {checked[name]}")
    return checked


def check_same_batches(algorithm: Any, config: Any, sweep: Sweep, data: Any) -> None:
    """Refuses to sweep a setting that the sampler reads, since all members share one sampler."""

    def parts(config: Any) -> Any:
        return jax.tree.flatten(algorithm.sampler(config, data))

    leaves, structure = parts(config) if sweep else ([], None)
    for name, values in sweep.items():
        for value in values[1:]:
            others, form = parts(dataclasses.replace(config, **{name: value}))
            if form != structure or not all(map(_is_same_array, leaves, others)):
                raise ValueError(
                    f"sweep has {name!r}, which changes the batches; make a run for each value, "
                    "and put them side by side with jaxrl.compare"
                )


def plain(value: Any) -> Any:
    """A Python number. A float32 keeps its short form."""
    array = np.asarray(value)
    return float(str(array)) if array.dtype.kind == "f" else array.item()


def settings_text(point: Mapping[str, Any], separator: str = ", ") -> str:
    """Such as `learning_rate=0.001, seed=3`."""
    short = {k: plain(np.float32(v)) if isinstance(v, float) else v for k, v in point.items()}
    return separator.join(f"{name}={value}" for name, value in short.items())


def name_of(label: Mapping[str, Any]) -> str:
    """A member, for a sentence: `seed 3`, or `seed 3 with learning_rate=0.001`."""
    point = {name: value for name, value in label.items() if name != "seed"}
    return f"seed {label['seed']}" + (f" with {settings_text(point)}" if point else "")


def row_of(label: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that tell whose a row of history is."""
    return {name if name == "seed" else f"config/{name}": value for name, value in label.items()}


def _is_number(value: Any) -> bool:
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"


def _is_same(value: Any, other: Any) -> bool:
    """A state holds floats as float32."""
    if not _is_number(other):
        return False
    return bool(np.float32(value) == np.float32(other) if type(value) is float else value == other)


def _is_same_array(a: Any, b: Any) -> bool:
    return a is b or np.array_equal(a, b, equal_nan=np.asarray(a).dtype.kind == "f")
