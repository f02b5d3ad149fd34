"""What every layout has whose episodes can be read a few at a time."""

import abc
import contextlib
import pathlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl.data import labels
from jaxrl.data.episodes import Episodes, build
from jaxrl.types import Discrete, PyTree, Transition


class Source(abc.ABC):
    """One file, or one dataset in several.

    Attributes:
        files: Those that it reads.
        lengths: Each episode's steps.
        step_bytes: About what a step takes in memory.
        warnings: What its layout leaves for the user to decide.
        actions: Its distinct actions, if they may be labels.
        named: The space of all files' actions, if they are labels.
    """

    lengths: NDArray[np.int64]
    step_bytes: int
    warnings: tuple[str, ...] = ()
    actions: Any = None
    named: Discrete | None = None

    def __init__(self, path: pathlib.Path, files: Sequence[pathlib.Path] = ()) -> None:
        self.path = path.absolute()
        self.files = list(files) or [self.path]
        self._stamps = {file: _stamp(file) for file in self.files}

    def read(self, episodes: slice) -> Episodes:
        """Consecutive episodes, checked as `load` would check them."""
        if self.path in self._stamps:
            self._check_unchanged(self.path)
        first = int(self._starts[episodes.start])
        return self._read(episodes, slice(first, first + int(self.lengths[episodes].sum())))

    def _check_unchanged(self, file: pathlib.Path) -> None:
        if _stamp(file) != self._stamps[file]:
            raise ValueError("it has changed since it was opened")

    def _index(self, lengths: NDArray[np.int64], large: PyTree) -> None:
        self.lengths = lengths.astype(np.int64)
        self._starts = np.cumsum(self.lengths) - self.lengths
        self.step_bytes = 16 + sum(row_bytes(x) for x in jax.tree.leaves(large))

    def _note_actions(self, pieces: Iterable[Any]) -> None:
        """Reads no further than a piece of them that cannot be labels."""
        found = []
        for piece in pieces:
            if (column := labels.as_column(piece)) is None:
                return
            found.append(np.unique(column))
        self.actions = np.unique(np.concatenate(found))

    def _built(self, read: dict[str, Any], lengths: NDArray[np.int64]) -> Episodes:
        rows = Transition(**{"next_observation": None} | read)
        if self.named is None:
            return build(rows, lengths)
        index = labels.positions(labels.as_column(rows.action), self.named)
        data = build(rows.replace(action=index), lengths)
        return data._replace(spec=labels.with_found(data.spec, self.named))

    @abc.abstractmethod
    def _read(self, episodes: slice, rows: slice) -> Episodes: ...


@contextlib.contextmanager
def blaming(place: Any) -> Iterator[None]:
    """Puts the name of a place before the message of the block's ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def row_bytes(array: Any) -> int:
    """What a row of a stored array takes in memory."""
    return int(np.prod(array.shape[1:])) * int(min(array.dtype.itemsize, 4))


def _stamp(path: pathlib.Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns
