"""Where in a table each step came from, so that the user's own columns can be put beside it."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The name of the index of `Episodes.to_pandas`.
INDEX = "table_row"


@dataclasses.dataclass(frozen=True, eq=False)
class TableRows:
    """What Episodes remember of their table.

    Attributes:
        places: Each step's row in it, from 0.
        count: Its rows.
        features: Each feature's name as its header has it, and its dtype as pandas would.
        reading: The `columns`, `actions` and `endings` that it was loaded with.
        index: Its pandas index, if it had one.
    """

    places: NDArray[np.int64]
    count: int
    features: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)
    index: Any = None

    @classmethod
    def in_order(cls, count: int) -> "TableRows":
        """For data that came from no table."""
        return cls(np.arange(count), count)

    def select(self, steps: NDArray[np.int64]) -> "TableRows":
        return dataclasses.replace(self, places=self.places[steps])

    def whole_index(self, count: int) -> Any:
        """The index for a column of so many rows that has none, and follows the table."""
        return self.index if self.index is not None and count == self.count else range(count)

    def aligned(self, name: str, column: Any) -> Any:
        """An argument with a row for each of the table's rows or of the steps, step by step."""
        if hasattr(column, "iloc"):
            return column.iloc[self._by_index(name, column.index)]
        column, steps = np.asarray(column), len(self.places)
        if len(column) == steps and (np.diff(self.places) < 0).any():
            raise ValueError(
                f"{name} has no index, and may follow the table or data, whose rows were sorted "
                "into episodes. Give a pandas Series or DataFrame, with the table's index or with "
                "that of data.to_pandas()"
            )
        if len(column) not in (steps, self.count):
            table = f", from a table of {self.count:,} rows" * (steps != self.count)
            raise ValueError(f"{name} has {len(column):,} rows, but data has {steps:,}{table}")
        return column if len(column) == steps else column[self.places]

    def _by_index(self, name: str, index: Any) -> NDArray[np.int64]:
        whole = np.arange(self.count) if self.index is None else self.index
        if index.name == INDEX and index.is_unique:
            if (found := index.get_indexer(self.places)).min() >= 0:
                return np.asarray(found)
        elif len(index) == self.count and np.array_equal(index, whole):
            return self.places
        raise ValueError(
            f"{name} has another index than the table of {self.count:,} rows that data was loaded "
            "from; give a column of that whole table, in its order, or of data.to_pandas()"
        )
