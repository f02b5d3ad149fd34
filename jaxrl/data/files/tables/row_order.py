"""Which episode each of a table's rows belongs to, and where in it."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from jaxrl.data import columns
from jaxrl.data.files.tables import cells
from jaxrl.data.files.tables.roles import ColumnMapping, Roles
from jaxrl.data.files.tables.table import Table, is_list, is_text

_SORTED = "its rows were sorted into episodes, so they are not in the table's order"
_NO_EPISODES = 'there is no episode column; name one, as in columns={"episode": "session"}'


@dataclasses.dataclass
class Order:
    """The rows by episode and step; the episodes' lengths; and each row's gap to its successor."""

    rows: NDArray[np.int64]
    lengths: NDArray[np.int64]
    gaps: NDArray[np.float64] | None = None

    @property
    def ends(self) -> NDArray[np.int64]:
        """The position in `rows` of each episode's last row."""
        return np.cumsum(self.lengths) - 1

    @property
    def successors(self) -> NDArray[np.int64]:
        """For each row, the next of its episode, or −1."""
        successors = np.empty(len(self.rows), np.int64)
        successors[self.rows] = np.roll(self.rows, -1)
        successors[self.rows[self.ends]] = -1
        return successors


def read(
    table: Table, roles: Roles, mapping: ColumnMapping, flags: dict[str, Any], closing: Any
) -> Order:
    """Orders the rows. `flags` mark the ends of episodes, and `closing` the rows with no action."""
    step, unit = cells.positions(table, roles["step"][0]) if roles["step"] else (None, 1)
    if roles["episode"]:
        episode = _ids(table, roles["episode"][0])
    else:
        episode = _split(table, roles, mapping, flags, closing, step)
    if step is None:
        _check_parts(table, episode)
        if roles["episode"] and "step" not in mapping:
            table.notes.append("it has no step column, so each episode's rows are taken in order")
        order = Order(np.argsort(episode, kind="stable"), np.bincount(episode))
    else:
        order = _by_step(table, roles, episode, step, unit)
    table.notes += [_SORTED] * bool((np.diff(order.rows) < 0).any())
    return order


def _split(
    table: Table,
    roles: Roles,
    mapping: ColumnMapping,
    flags: dict[str, Any],
    closing: NDArray[np.bool_],
    step: NDArray[Any] | None,
) -> NDArray[np.int64]:
    """Each row's episode, in a table that has no ids."""
    if not flags and step is None:
        if "episode" not in mapping:
            note = "it has no episode column, so each row is an episode, as in a bandit log"
            table.notes.append(note)
        return np.arange(table.rows)
    starts, signs = np.zeros(table.rows, bool), []
    if flags:
        ended = np.logical_or.reduce(list(flags.values()))
        ended[1:] |= ended[:-1] & closing[1:]  # A closing row may follow the flag.
        starts[1:] = ended[:-1] & ~closing[1:]
        signs.append("at flags")
    if step is not None:
        (name,) = roles["step"]
        falls = np.append(False, np.diff(step) <= 0) & ~starts
        restarts = falls & (step == step[0])
        if not flags and (not restarts.any() or (falls & ~restarts).any()):
            raise ValueError(
                f"it has the steps {name}, but {_NO_EPISODES}, or for a bandit log give "
                'columns={"step": None}'
            )
        why = f"which does not follow the row before, and {_NO_EPISODES}"
        table.refuse(name, falls & ~restarts, why)
        starts |= restarts
        signs += [f"where {name} starts again"] * bool(restarts.any())
    table.notes.append(
        f"it has no episode column, so its rows are taken in order, and split {' and '.join(signs)}"
    )
    return np.cumsum(starts)


def _by_step(
    table: Table, roles: Roles, episode: NDArray[np.int64], step: NDArray[Any], unit: float
) -> Order:
    rows = np.lexsort((step, episode))
    within, steps = np.diff(episode[rows]) == 0, np.diff(step[rows])
    if (i := columns.first(within & (steps == 0))) is not None:
        key = "".join(f" with {n} {table.columns[n][rows[i]].as_py()!r}" for n in roles["episode"])
        way_out = ", or if each file numbers its own episodes, load them one by one"
        raise ValueError(
            f"{table.cell(roles['step'][0], rows[i + 1])}, and also at {table.at(rows[i])}, in the "
            f"same episode{key}; remove the duplicate{way_out * (len(table.part_starts) > 1)}"
        )
    gaps = np.ones(table.rows)
    gaps[rows[:-1]] = np.where(within, steps / unit, 1)
    return Order(rows, np.bincount(episode), gaps)


def _check_parts(table: Table, episode: NDArray[np.int64]) -> None:
    """An episode may run on into the next file. One that fills a file or comes back is suspect."""
    if len(table.part_starts) == 1:
        return
    firsts = np.unique(episode, return_index=True)[1]
    bounds = [*table.part_starts, table.rows]
    for before, start, end in zip(bounds, bounds[1:], bounds[2:], strict=False):
        own = episode[start]
        fills_a_file = (episode[before:start] == own).all() or (episode[start:end] == own).all()
        if firsts[own] < start and (own != episode[start - 1] or fills_a_file):
            raise ValueError(
                f"{table.at(start)} would go on with an episode of an earlier file; if each file "
                "has episodes of its own, load them one by one, and if not, as one DataFrame"
            )


def _ids(table: Table, name: str) -> NDArray[np.int64]:
    """Each row's episode, numbered in the order of the ids. Ids are compared exactly."""
    array = table.columns[name]
    table.refuse(name, array.is_null(nan_is_null=True), "but every row needs one")
    if is_list(array):
        table.refuse(name, array.is_valid(), "which is not an id")
    if (row := columns.first(_rounded(array))) is not None:
        raise ValueError(
            f"{table.cell(name, row)}, which has been rounded, so that episodes may have merged; "
            "save the ids as text"
        )
    if is_text(array):  # Shorter ones first, so that numbers sort alike as text and as integers.
        table.refuse(name, cells.without_missing(array).is_null(), "but every row needs an id")
        array = array.dictionary_encode()
        keys = pa.table({"length": pc.utf8_length(array.dictionary), "id": array.dictionary})
        order = pc.sort_indices(keys, [("length", "ascending"), ("id", "ascending")])
        return np.argsort(np.asarray(order))[np.asarray(array.indices)]
    return np.asarray(pc.rank(array, tiebreaker="dense"), np.int64) - 1


def _rounded(ids: Any) -> NDArray[np.bool_]:
    """Which ids are too long for the floats that they were saved as."""
    if is_text(ids):
        return np.asarray(pc.match_substring_regex(ids, r"^\d\.\d+[eE]\+\d+$"))
    if pa.types.is_floating(ids.type):
        values = np.asarray(ids)
        return np.spacing(np.abs(values)) > 1
    return np.zeros(len(ids), bool)
