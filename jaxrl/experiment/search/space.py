"""A search space: Optuna's distributions, drawing points from them, and perturbing a point."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxrl._helpers.alerts import ignoring
from jaxrl._helpers.checks import check_number
from jaxrl._helpers.extras import need
from jaxrl.experiment.history import sweeps
from jaxrl.experiment.history.sweeps import Point

# A positive range whose ends are this many times apart is searched on a logarithmic scale.
_WIDE = 10
# A perturbation moves a number by this factor, or on a plain scale by this share of its range.
_FACTOR, _SHARE = 1.25, 0.1
# A space with few points is taken to be used up once so many draws in a row give none that is new.
_MOST_REPEATS = 50


def optuna() -> Any:
    with ignoring("IProgress not found"):  # That is of a progress bar which is not used here.
        return need("optuna", "searches", "tune")


class Space:
    """Checks an argument named `space`."""

    def __init__(self, ranges: Any) -> None:
        if not isinstance(ranges, Mapping) or not ranges:
            raise TypeError(f"space must map some settings to ranges or choices, got {ranges!r}")
        self.distributions = {name: _distribution(name, own) for name, own in ranges.items()}

    @classmethod
    def rebuilt(cls, described: Mapping[str, str]) -> Self:
        read = optuna().distributions.json_to_distribution
        return cls({name: read(text) for name, text in described.items()})

    @property
    def described(self) -> dict[str, str]:
        write = optuna().distributions.distribution_to_json
        return {name: write(own) for name, own in self.distributions.items()}

    @property
    def extremes(self) -> dict[str, list[Any]]:
        """Each setting's choices, or the ends of its range."""
        own = self.distributions
        return {
            k: [*x.choices] if hasattr(x, "choices") else [x.low, x.high] for k, x in own.items()
        }

    def perturbed(self, point: Point, rng: np.random.Generator) -> Point:
        """Each number a step up or down, within its range (Jaderberg et al., 2017)."""
        moved = {}
        for name, own in self.distributions.items():
            value, sign = point[name], int(rng.choice([-1, 1]))
            if hasattr(own, "choices"):
                choices = sorted(own.choices)
                place = np.abs(np.subtract(choices, value)).argmin() + sign
                moved[name] = choices[np.clip(place, 0, len(choices) - 1)]
                continue
            step = value * (_FACTOR**sign - 1) if own.log else sign * _SHARE * (own.high - own.low)
            if own.step:
                step = sign * math.ceil(abs(step) / own.step) * own.step
            moved[name] = _stored(min(max(value + step, own.low), own.high))
        return moved


class Sampler:
    """Asks an Optuna study for new points, and tells it their scores, of which more is better."""

    def __init__(self, space: Space, sampler: Any, seed: int, at_random: int) -> None:
        library = optuna()
        if sampler is None:
            sampler = library.samplers.TPESampler(seed=seed, n_startup_trials=at_random)
        elif not isinstance(sampler, library.samplers.BaseSampler):
            raise TypeError(f"sampler must be one of optuna.samplers, got {sampler!r}")
        verbosity = library.logging.get_verbosity()
        library.logging.set_verbosity(library.logging.WARNING)
        self._study = library.create_study(sampler=sampler, direction="maximize")
        library.logging.set_verbosity(verbosity)
        self._space, self._failed = space, library.trial.TrialState.FAIL
        self._waiting: list[tuple[Point, Any]] = []

    def ask(self, count: int, tried: Sequence[Point]) -> list[Point]:
        """So many points that are not among some others, or fewer if there are no more."""
        points: list[Point] = []
        repeats = 0
        while len(points) < count and repeats < _MOST_REPEATS:
            trial = self._study.ask(self._space.distributions)
            point = {name: _stored(value) for name, value in trial.params.items()}
            if point in (*tried, *points):
                repeats += 1
                self._study.tell(trial, state=self._failed)
            else:
                repeats = 0
                points.append(point)
                self._waiting.append((point, trial))
        return points

    def tell(self, points: Sequence[Point], scores: Sequence[float]) -> None:
        """Ends all that was asked. A sampler with no seed asks for others when a search resumes."""
        for point, trial in self._waiting:
            if point in points:
                self._study.tell(trial, scores[points.index(point)])
            else:
                self._study.tell(trial, state=self._failed)
        self._waiting = []


def _distribution(name: Any, given: Any) -> Any:
    kinds, what = optuna().distributions, f"space[{name!r}]"
    if not isinstance(name, str) or name.startswith(sweeps.OF_ENV):
        raise ValueError(f"space has {name!r}, but takes settings of the config and of the loop")
    if isinstance(given, kinds.CategoricalDistribution):
        given = list(given.choices)
    if isinstance(given, kinds.BaseDistribution):
        return given
    if isinstance(given, list) and given:
        choices = sweeps.Members([0], sweeps.checked({name: given}, 1)).values[name]
        with ignoring("Choices for a categorical"):  # Of tuples, which no database has to hold.
            return kinds.CategoricalDistribution(choices)
    if not isinstance(given, tuple) or len(given) != 2 or not all(map(sweeps.is_number, given)):
        raise TypeError(
            f"{what} must be a tuple of the least and the most, a list of choices, or one of "
            f"Optuna's distributions; got {given!r}"
        )
    low, high = map(sweeps.plain, given)
    check_number(f"the least of {what}", low)
    check_number(f"the most of {what}", high, above=low)
    kind = kinds.IntDistribution if type(low) is type(high) is int else kinds.FloatDistribution
    return kind(low, high, log=0 < low * _WIDE <= high)


def _stored(value: Any) -> Any:
    """A float as a state holds it."""
    return sweeps.plain(np.float32(value)) if isinstance(value, float) else value
