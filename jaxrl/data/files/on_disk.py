"""Data that is larger than memory, and so is read one shard at a time."""

import copy
import hashlib
import itertools
import math
import pathlib
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._helpers.checks import check_choice, check_number
from jaxrl.data import labels, recoder, summaries
from jaxrl.data.columns import form
from jaxrl.data.episodes import Endings, Episodes, OutOfBounds, check_endings
from jaxrl.data.files import locations, places, robots, slices
from jaxrl.data.files.loader import DataWarning
from jaxrl.data.files.robots import lerobot
from jaxrl.data.files.source import Source, blaming
from jaxrl.data.files.tables import roles
from jaxrl.envs.host import env_sources
from jaxrl.types import Features, Spec

# The sample; a shard and the one before; and the next, first in pieces and then joined.
_SHARDS_HELD = 5
_PIECES_PER_SHARD = 128


class _Piece(NamedTuple):
    """Consecutive episodes of one file, which are read together."""

    source: Source
    episodes: slice

    @property
    def steps(self) -> int:
        return int(self.source.lengths[self.episodes].sum())


class OnDisk:
    """Episodes that stay in their files. Give it to `jaxrl.train` as `data`.

    The episodes are dealt at random into shards that fit in memory. Training goes through one shard
    after another, and reads the next meanwhile. Opening reads all the data once, to check it.

    Args:
        path: An HDF5 file, or one that `Episodes.save` wrote; or several, as a list or as a pattern
            such as "data/*.npz"; or a LeRobot folder.
        columns: As for `load`, for a robot's data.
        split: As for `load`.
        env: As for `load`. Giving it here saves `train` a second pass over the files.
        endings: As for `load`.
        out_of_bounds: As for `load`.
        memory: About the most bytes of episodes that training holds at once.

    Attributes:
        spec: The spaces: an env's, if it was given, and otherwise those that the data suggests.
        lengths: Each episode's steps.
        returns: Each episode's sum of rewards, or None if there are no rewards.
        steps: How many rows there are.
    """

    def __init__(
        self,
        path: places.Place | Sequence[places.Place],
        *,
        columns: roles.ColumnMapping | None = None,
        split: str | None = None,
        env: Any = None,
        endings: Endings | None = None,
        out_of_bounds: OutOfBounds | None = None,
        memory: float = 1e9,
    ) -> None:
        if endings is not None:
            check_endings(endings)
        check_choice("out_of_bounds", out_of_bounds, (None, "clip", "keep"))
        check_number("memory", memory, high=2**50, above=0)
        if env is None and out_of_bounds is not None:
            raise ValueError("out_of_bounds needs env")
        self._endings, self._out_of_bounds = endings, out_of_bounds
        roles.check(columns, None)
        given = None if env is None else env_sources.spec_of(env)
        for source in (sources := _sources(path, columns, split, endings)):
            for warning in source.warnings:
                warnings.warn(f"{source.path}: {warning}", DataWarning, stacklevel=2)
        _name_actions(sources)
        self.lengths = np.concatenate([source.lengths for source in sources])
        self.steps = int(self.lengths.sum())
        self._bytes = sum(int(x.lengths.sum()) * x.step_bytes for x in sources)
        shard_bytes = memory / _SHARDS_HELD
        self._pieces = [x for own in sources for x in _cut(own, shard_bytes / _PIECES_PER_SHARD)]
        self._shards = _dealt([x.steps for x in self._pieces], math.ceil(self._bytes / shard_bytes))
        self._scan(given)

    def sample(self) -> Episodes:
        """The episodes that statistics come from: a shard, and the most extreme of all."""
        return self._joined(sorted({*self._shards[0], *self._notable}))

    def __len__(self) -> int:
        return len(self.lengths)

    def __repr__(self) -> str:
        episodes, steps = (
            summaries.counted(len(self), "episode"),
            summaries.counted(self.steps, "step"),
        )
        shards = summaries.counted(len(self._shards), "shard")
        return f"OnDisk({episodes}, {steps}, {summaries.size(self._bytes)} in {shards})"

    def _with_spec(self, spec: Spec) -> "OnDisk":
        """The same files with an env's spaces, which all of their episodes are checked against."""
        if recoder.adopted(self.spec, spec._for_data()) == self.spec and not self._is_inferred:
            return self
        moved = copy.copy(self)
        moved._scan(spec)
        return moved

    @property
    def _shard_steps(self) -> list[int]:
        return [sum(self._pieces[i].steps for i in shard) for shard in self._shards]

    def _shard(self, number: int) -> Episodes:
        return self._joined(self._shards[number])

    def _joined(self, numbers: Any) -> Episodes:
        parts = [self._read(self._pieces[i], self.spec) for i in numbers]
        return Episodes.concatenate(parts)._with_masks()

    def _read(self, piece: _Piece, spec: Spec | None) -> Episodes:
        where = f"in episodes {piece.episodes.start:,} to {piece.episodes.stop - 1:,}, counted anew"
        with blaming(f"{piece.source.path}, {where}"):
            data = piece.source.read(piece.episodes)
            data = data if self._endings is None else data.with_endings(self._endings)
            return data if spec is None else data.with_spec(spec, out_of_bounds=self._out_of_bounds)

    def _scan(self, given: Spec | None) -> None:
        """Checks every piece, and finds the spaces, the returns and a fingerprint."""
        digest = hashlib.sha256(np.concatenate([[len(self._shards)], self.lengths]).data)
        returns, undecided, first, furthest = [], [], None, dict[Any, tuple[float, int]]()
        for i, piece in enumerate(self._pieces):
            data = self._read(piece, given)
            if first is None:
                first, self.spec, self._is_inferred = data, data.spec, data._inferred
            with blaming(piece.source.path):
                self.spec = _shared_spec(self.spec, first, data)
            for array in jax.tree.leaves(data._steps):
                digest.update(zlib.crc32(np.ascontiguousarray(array).data).to_bytes(4))
            returns += [] if data.reward is None else [data.returns]
            undecided += [i] * bool(data.undecided.any())
            for name, reach in _extremes(data):
                if name not in furthest or reach > furthest[name][0]:
                    furthest[name] = reach, i
        self.returns = np.concatenate(returns) if returns else None
        self._fingerprint = digest.hexdigest()[:16]
        # Any undecided episode is among these too, so that a sampler refuses it before training.
        notable = dict.fromkeys([*undecided[:1], *(i for _, i in furthest.values())])
        self._notable = list(notable)[:_PIECES_PER_SHARD]  # A table may be very wide.


def _sources(path: Any, mapping: Any, split: str | None, endings: Endings | None) -> list[Source]:
    found, name = locations.locate(path)
    with blaming(name):
        if lerobot.is_at(found) and (recorded := robots.find(found, mapping, split, endings)):
            return [recorded]
    if not isinstance(found, list) and (not isinstance(found, pathlib.Path) or found.is_dir()):
        raise ValueError(
            f'path must be a file, a list of files, or a pattern such as "data/*.npz"; got {path}'
        )
    sources: list[Source] = []
    for file in found if isinstance(found, list) else [found]:
        with blaming(file):
            if not (recorded := robots.find(file, mapping, split, endings)) and mapping:
                raise ValueError("columns is for a robot's data, since tables cannot stay on disk")
            sources.append(recorded or slices.source_of(file, endings))
    return sources


def _name_actions(sources: list[Source]) -> None:
    """Tells each file the labels of all, which no piece can tell from its own."""
    unnamed = [source for source in sources if source.actions is not None]
    if unnamed:
        space = labels.space_for(np.unique(np.concatenate([x.actions for x in unnamed])), None)
        for source in unnamed:
            source.named = space


def _cut(source: Source, piece_bytes: float) -> list[_Piece]:
    starts = (np.cumsum(source.lengths, dtype=np.int64) - source.lengths) * source.step_bytes
    edges = [*np.flatnonzero(np.diff(starts // piece_bytes, prepend=-1)).tolist(), len(starts)]
    return [_Piece(source, slice(*pair)) for pair in itertools.pairwise(edges)]


def _dealt(steps: list[int], count: int) -> list[list[int]]:
    """The numbers of some pieces, at random, in about so many shards. None is much the smaller."""
    shards: list[list[int]] = [[]]
    due, held = sum(steps) / count, 0
    for piece in np.random.RandomState(0).permutation(len(steps)).tolist():  # Its stream is fixed.
        if held >= due:
            shards, held = [*shards, []], 0
        shards[-1].append(piece)
        held += steps[piece]
    if held < due / 2:
        last = shards.pop()
        for i, piece in enumerate(last):
            shards[i % len(shards)].append(piece)
    return list(map(sorted, shards))


def _extremes(data: Episodes) -> Iterator[tuple[Any, float]]:
    """How far up and how far down the returns reach, and each of a table's features."""
    values: dict[str | None, Any] = {} if data.reward is None else {None: data.returns}
    if isinstance(space := data.spec.observation, Features):
        values |= dict(zip(space.names, data.observation.T, strict=True))
    for (name, own), sign in itertools.product(values.items(), (1, -1)):
        yield (name, sign), float(np.nanmax(sign * own, initial=-np.inf))


def _shared_spec(so_far: Spec, first: Episodes, data: Episodes) -> Spec:
    """The spec of all pieces up to this one, which must hold the fields that the first does."""
    forms = [
        form({k: x for k, x in vars(own._steps.rows).items() if x is not None})
        for own in (first, data)
    ]
    if forms[0] != forms[1]:
        raise ValueError(f"it has rows of {forms[1]}, but the first file has {forms[0]}")
    if data.spec == so_far:
        return so_far
    if not (first._inferred and data._inferred):
        raise ValueError(f"it has {data.spec}, but the first file has {first.spec}; give env")
    return recoder.widened(so_far, data.spec)
