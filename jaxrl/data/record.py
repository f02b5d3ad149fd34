"""What Episodes hold, as plain data for the code that describes and writes them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrl.data.steps import Steps
from jaxrl.data.table_rows import TableRows
from jaxrl.types import Spec


class Record(NamedTuple):
    """The fields of Episodes, which documents the first three.

    Attributes:
        inferred: Whether the spec was read off the data, and is not an env's.
        kept: Whether the user chose to keep the actions beyond the spec's bounds.
        notes: What reading found, for the summary.
        warnings: What the user should decide, or look into.
        origin: The env's id, or its gymnasium `EnvSpec` as JSON, if that is known.
        table: Where the steps were in a table, if they came from one.
        name: The file that they came from, without its folder.
    """

    spec: Spec
    lengths: NDArray[np.int64]
    undecided: NDArray[np.bool_]
    steps: Steps
    inferred: bool
    kept: bool
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    origin: str | None
    table: TableRows | None
    name: str | None
