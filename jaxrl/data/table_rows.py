"""Where in a table each step came from, so that the user's own columns can be put beside it."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The name of the index of `Episodes.to_pandas`.
INDEX = "table_row"
# The dtypes in `TableRows.features`. Each holds the values of those before it.
DTYPES = ("bool", "int64", "float64", "")


@dataclasses.dataclass(frozen=True, eq=False)
class TableRows:
    """What Episodes remember of their table.

    Attributes:
        places: Each step's row in it, from 0.
        labels: Each step's entry in the index of `to_pandas`: its place, unless the table came from
            there and so has such an index already.
        count: Its rows.
        features: Each feature's name as its header has it, its dtype as pandas would, and any two
            words that stood for 0 and 1.
        reading: The `columns`, `actions` and `endings` that it was loaded with.
        index: Its pandas index, if it had one. A saved file has only a digest, as it may be of ids.
        exact: Each step's value of the features whose whole numbers float32 cannot hold.
        candidates: For each step, its candidates' positions in `ids`, padded with −1.
        ids: The candidates' names.
        identity: The same object in all parts of one table.
    """

    places: NDArray[np.int64]
    labels: NDArray[np.int64]
    count: int
    features: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)
    index: Any = None
    exact: dict[str, NDArray[np.float64]] = dataclasses.field(default_factory=dict)
    candidates: Any = None
    ids: Sequence[str] = ()
    identity: object = dataclasses.field(default_factory=object)

    @classmethod
    def of(cls, places: NDArray[np.int64], count: int, index: Any, **others: Any) -> "TableRows":
        is_ours = getattr(index, "name", None) == INDEX and index.is_unique
        labels = np.asarray(index)[places] if is_ours and index.dtype == np.int64 else places
        return cls(places, labels, count, index=index, **others)

    @classmethod
    def in_order(cls, count: int) -> "TableRows":
        """For data that came from no table."""
        return cls.of(np.arange(count), count, None)

    @classmethod
    def join(cls, parts: Sequence["TableRows"]) -> "TableRows":
        """Parts of one table stay so. Several tables count as one, each after the last."""
        first, counts = parts[0], {part.identity: part.count for part in parts}
        starts = dict(zip(counts, np.cumsum([0, *counts.values()]), strict=False))
        places = np.concatenate([part.places + starts[part.identity] for part in parts])
        features: dict[str, list[str]] = {}
        for name, told in (item for part in parts for item in part.features.items()):
            both = features.get(name, told), told
            features[name] = max(both, key=lambda x: (len(x), DTYPES.index(x[1])))
        exact = {
            name: np.concatenate([x.exact.get(name, np.nan * x.places) for x in parts])
            for name in {name for part in parts for name in part.exact}
        }
        joined = {"features": features, "exact": exact, **_joined_candidates(parts)}
        if len(counts) == 1:
            labels = np.concatenate([part.labels for part in parts])
            return dataclasses.replace(first, places=places, labels=labels, **joined)
        reading = first.reading if all(part.reading == first.reading for part in parts) else {}
        return cls.of(places, sum(counts.values()), None, reading=reading, **joined)

    @classmethod
    def from_stored(cls, told: Mapping[str, Any], arrays: Mapping[str, Any]) -> "TableRows":
        """The inverse of `stored`."""
        exact = {name: arrays[f"exact.{i}"] for i, name in enumerate(told["exact"])}
        others = {"exact": exact, "candidates": arrays.get("candidates")}
        return cls(arrays["places"], arrays["labels"], **{**told, **others})

    def stored(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        """What a file keeps: some JSON, and arrays with a row for each step."""
        told = {name: vars(self)[name] for name in ("count", "features", "reading", "ids")}
        is_digest = isinstance(self.index, str | None)
        told |= {"index": self.index if is_digest else _digest(self.index), "exact": [*self.exact]}
        arrays = {"places": self.places, "labels": self.labels, "candidates": self.candidates}
        arrays |= {f"exact.{i}": values for i, values in enumerate(self.exact.values())}
        return told, {name: array for name, array in arrays.items() if array is not None}

    def select(self, steps: NDArray[np.int64]) -> "TableRows":
        return dataclasses.replace(
            self,
            places=self.places[steps],
            labels=self.labels[steps],
            exact={name: values[steps] for name, values in self.exact.items()},
            candidates=None if self.candidates is None else self.candidates[steps],
        )

    def aligned(self, name: str, column: Any) -> Any:
        """An argument with a row for each of the table's rows or of the steps, step by step."""
        if hasattr(column, "to_pandas"):  # Polars' and Arrow's have no index, but are of a table.
            column = column.to_pandas()
            if column.ndim == 1 and not column.name:
                column = column.to_numpy()
            elif len(column) == self.count:
                return column.iloc[self.places]
        if hasattr(column, "iloc") and not self._is_bare(column):
            return column.iloc[self._by_index(name, column.index)]
        column, steps = np.asarray(column), len(self.places)
        if len(column) == steps and (np.diff(self.places) < 0).any():
            raise ValueError(
                f"{name} has no index of its own, and may follow the table or data, whose rows "
                "were sorted into episodes. Assign it to a column of the table or of "
                "data.to_pandas(), whichever it follows, and give that column"
            )
        if len(column) not in (steps, self.count):
            table = f", from a table of {self.count:,} rows" * (steps != self.count)
            raise ValueError(f"{name} has {len(column):,} rows, but data has {steps:,}{table}")
        return column if len(column) == steps else column[self.places]

    def _is_bare(self, column: Any) -> bool:
        """Whether it is a Series that was made of an array alone, and so tells no more."""
        if column.ndim > 1 or column.name is not None or column.index.name is not None:
            return False
        return not column.index.is_(self.index) and _is_default(column.index)

    def _by_index(self, name: str, index: Any) -> NDArray[np.int64]:
        if index.name == INDEX and np.array_equal(index, self.labels):
            return np.arange(len(index))
        if index.name == INDEX and index.is_unique:
            if (found := index.get_indexer(self.labels)).min() >= 0:
                return np.asarray(found)
        elif len(index) == self.count and self._has_index(index):
            return self.places
        raise ValueError(
            f"{name} has another index than the table of {self.count:,} rows that data was loaded "
            "from; give a column of that whole table, in its order, or of data.to_pandas()"
        )

    def _has_index(self, index: Any) -> bool:
        if isinstance(self.index, str | None):
            return _digest(index) == self.index
        return bool(index.equals(self.index))


def _is_default(index: Any) -> bool:
    return np.array_equal(index, np.arange(len(index)))


def _digest(index: Any) -> str | None:
    if _is_default(index):
        return None
    return hashlib.sha256(ascii(list(map(str, index))).encode()).hexdigest()


def _joined_candidates(parts: Sequence[TableRows]) -> dict[str, Any]:
    if any(part.candidates is None for part in parts):
        return {"candidates": None, "ids": ()}
    ids = list(dict.fromkeys(name for part in parts for name in part.ids))
    places, width = {x: i for i, x in enumerate(ids)}, max(x.candidates.shape[1] for x in parts)
    codes = [np.array([*map(places.get, x.ids), -1], np.int32)[x.candidates] for x in parts]
    padded = [np.pad(x, [(0, 0), (0, width - x.shape[1])], constant_values=-1) for x in codes]
    return {"candidates": np.concatenate(padded), "ids": ids}
