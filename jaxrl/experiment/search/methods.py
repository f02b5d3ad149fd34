"""Two ways to spend a search's budget. Each returns its best candidate."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxrl.experiment.history.sweeps import Point
from jaxrl.experiment.search.space import Sampler, Space
from jaxrl.experiment.search.stages import Candidate, Entry, Stages

# A budget is this many parts, and an evaluation follows each.
PARTS = 8
# The parts after which halving drops the poorer half, and its last.
_RUNGS = (2, 4, 8)
# The share of a population that is replaced, and the share that it is copied from.
_TRUNCATED = 0.25


@dataclasses.dataclass(frozen=True)
class Search:
    """What both work with.

    Attributes:
        start: The settings that `train` would use, which are the first candidate's.
        count: How many candidates there are.
        ends: The step at which each part of the budget ends.
        tell: Is told of the candidates that have come to a step, the best first.
    """

    stages: Stages
    space: Space
    sampler: Sampler
    start: Point
    count: int
    ends: Sequence[int]
    seed: int
    tell: Callable[[Sequence[Candidate]], None]


def width_of(method: str, count: int) -> int:
    """How many train together. In halving, each rung is then whole groups of one program."""
    return count if method == "population" else -(-count // 2 ** (len(_RUNGS) - 1))


def halving(search: Search) -> Candidate:
    """Successive halving (Jamieson and Talwalkar, 2016). The sampler learns from the first rung."""
    width = width_of("halving", search.count)
    alive = _first(search, search.ends[_RUNGS[0] - 1], width)
    for rung in _RUNGS[1:]:
        better = alive[: max(-(-len(alive) // 2), min(width, len(alive)))]
        alive = _ranked(
            search, search.stages.train(_as_they_are(better), search.ends[rung - 1], width)
        )
    return alive[0]


def population(search: Search) -> Candidate:
    """Population-based training (Jaderberg et al., 2017), with a generation for each part."""
    rng, alive = np.random.default_rng(search.seed), _first(search, search.ends[0], search.count)
    count = len(search.stages.results)
    for end in search.ends[1:]:
        share = math.ceil(_TRUNCATED * count)
        kept, best = alive[: max(count - share, 1)], alive[:share]
        parents = (best[i] for i in rng.integers(len(best), size=count - len(kept)))
        free = sorted(set(range(count)) - {own.number for own in kept})
        copies = [
            Entry(number, search.space.perturbed(own.point, rng), own)
            for number, own in zip(free, parents, strict=True)
        ]
        alive = _ranked(search, search.stages.train([*_as_they_are(kept), *copies], end, count))
    return alive[0]


def _first(search: Search, steps: int, width: int) -> list[Candidate]:
    """Draws and trains the candidates, a group at a time."""
    found: list[Candidate] = []
    while room := min(width, search.count - len(found)):
        given = [] if found else [search.start]
        points = given + search.sampler.ask(room - len(given), given + [x.point for x in found])
        new = [Entry(number, point) for number, point in enumerate(points, len(found))]
        found += (trained := search.stages.train(new, steps, width))
        search.sampler.tell([own.point for own in trained], [own.score for own in trained])
        if len(points) < room:
            break
    return _ranked(search, found)


def _as_they_are(candidates: Sequence[Candidate]) -> list[Entry]:
    return [Entry(own.number, own.point, own) for own in candidates]


def _ranked(search: Search, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that have a score, the best first."""
    scored = [own for own in candidates if math.isfinite(own.score)]
    if not scored:
        raise ValueError(
            "every candidate has diverged, or has no value of the metric yet; give a space with "
            "lower rates, or more steps"
        )
    ranked = sorted(scored, key=lambda own: own.merit, reverse=True)
    search.stages.keep_only(ranked)
    search.tell(ranked)
    return ranked
