"""What varies in a run, between its members and over its steps, and whether it can."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.checks import nearest
from jaxrl.experiment.engine.arguments import Arguments
from jaxrl.experiment.history.sweeps import OF_ENV, Members, of_config, of_env


@dataclasses.dataclass(frozen=True)
class Effects:
    """Where a config's numbers count.

    Attributes:
        read: Gives those that the loop reads as it trains. It traces the loop.
        sampler: On data, a function from a config to its sampler, which all members share.
    """

    config: Any
    read: Callable[[], set[str]]
    sampler: Callable[[Any], Any] | None = None

    def changes_batches(self, name: str, values: Iterable[Any]) -> bool:
        """Whether the sampler would be another with any of these values of a setting."""
        if self.sampler is None:
            return False
        leaves, structure = jax.tree.flatten(self.sampler(self.config))
        for value in values:
            config = dataclasses.replace(self.config, **{name: value})
            form: Any
            others, form = jax.tree.flatten(self.sampler(config))
            if form != structure or not all(map(_is_same_array, leaves, others)):
                return True
        return False

    def check_swept(self, values: Mapping[str, list[Any]]) -> None:
        """Refuses to sweep a setting that the sampler reads."""
        for name, own in values.items():
            if own[1:] and self.changes_batches(name, own[1:]):
                raise ValueError(
                    f"sweep has {name!r}, which changes the batches; make a run for each value, "
                    "and put them side by side with jaxrl.compare"
                )

    def check_changing(self, what: str, values: Mapping[str, list[Any]]) -> None:
        """Refuses settings that are to take some values in mid-run, if that would not be heeded."""
        for name, own in values.items():
            if self.changes_batches(name, own):
                raise ValueError(f"{what} has {name!r}, but the batches are laid out by its first")
            if name not in self.read():
                raise ValueError(f"{what} has {name!r}, {UNREAD}")


UNREAD = "which with these settings is read only as a run begins, or not at all"


def members(call: Arguments, config: Any) -> tuple[Any, Members]:
    """The first member's config, and all members."""
    own, fields = call.members, [field.name for field in dataclasses.fields(config)]
    for name in of_config(own.values):
        if name not in fields:
            hint = nearest(name, fields) or f'; an env\'s is named as in "{OF_ENV}{name}"'
            raise ValueError(f"sweep has {name!r}, which the config lacks{hint}")
    return own.config_of(config, own.points[0]), own


def check_names(call: Arguments, *, is_compiled: bool) -> None:
    """Refuses what is to vary twice over, or in an env whose numbers cannot."""
    for name in call.members.values.keys() & call.schedules.keys():
        raise ValueError(f"{name!r} is in both sweep and schedules")
    for what, named in (("sweep", call.members.values), ("schedules", call.schedules)):
        for name in () if is_compiled else of_env(named):
            way = (
                "a run on data only evaluates in its env"
                if call.data is not None
                else "only a JAX env's numbers can vary; for another, make or fork a run for each"
            )
            raise ValueError(f"{what} has {OF_ENV + name!r}, but {way}")


def _is_same_array(a: Any, b: Any) -> bool:
    return a is b or np.array_equal(a, b, equal_nan=np.asarray(a).dtype.kind == "f")
