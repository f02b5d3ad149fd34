"""Each row's own candidates: a list of maps of features, as in ReAgent's parametric logs."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from jaxrl.data.files.tables import cells, choices, features, items, nested_values
from jaxrl.data.files.tables.choices import Choices
from jaxrl.data.files.tables.roles import Roles
from jaxrl.data.files.tables.table import Table, check_cells, flatten, is_list, join, owner
from jaxrl.spaces import Candidates, listed

NAME = "candidate"


@dataclasses.dataclass
class Listed:
    """All candidates in a column of lists, one after another, and how many each row has."""

    entries: Table
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, table: Table, name: str) -> "Listed":
        array, lengths = cells.lists(table, name)
        rows = np.repeat(np.arange(table.rows), lengths)
        entries = Table(
            flatten([(NAME, array)]), len(array), lambda i: f"in {name} at {table.at(rows[i])}"
        )
        nested_values.unnest(entries, {}, keeps_header=False)
        entries.columns.pop(NAME, None)  # It has no entries at all.
        return cls(entries, lengths)

    def places(self, count: int) -> NDArray[np.int64]:
        """For each row, its candidates' numbers among them all, padded with −1."""
        within = np.arange(count)
        starts = np.cumsum(self.lengths) - self.lengths
        return np.where(within < self.lengths[:, None], starts[:, None] + within, -1)


def are_in(table: Table, roles: Roles) -> bool:
    """Whether the possible actions have features, and are not merely one-hot."""
    names = roles["possible_actions"]
    if len(names) != 1 or not is_list(array := table.columns[names[0]]):
        return False
    return bool(pa.types.is_nested(array.type.value_type)) and not choices.one_hot_maps(array)


def read(
    table: Table, roles: Roles, successors: NDArray[np.int64], closing: NDArray[np.bool_]
) -> Choices:
    """The position of each row's action among its candidates, and their features."""
    (name,), later = roles["possible_actions"], roles["possible_next_actions"]
    now, then = Listed.of(table, name), Listed.of(table, later[0]) if later else None
    logged, key = _logged(table, roles["action"], now.entries)
    parts = [now.entries, *([then.entries] if then else []), Table(logged, table.rows)]
    every = Table(join([(x.columns, x.rows) for x in parts]), sum(x.rows for x in parts))
    firsts = np.cumsum([0, *(part.rows for part in parts)])
    for part in parts[:-1]:  # So that an error names the table's row.
        if part.rows:
            features.read(part, items.choose(part, key))

    count = int(max(now.lengths.max(), then.lengths.max() if then else 1))
    check_cells(table.rows, count * len(every.columns))
    places, own = now.places(count), firsts[-2] + np.arange(table.rows)
    next_places = np.full_like(places, -1)
    if then:
        next_places = np.where((found := then.places(count)) < 0, -1, firsts[1] + found)
    # An empty list beside an action was not recorded. The row before may tell it, or else the
    # action itself is all that is known.
    inner = np.flatnonzero(successors >= 0)
    unrecorded = inner[now.lengths[successors[inner]] == 0]
    places[successors[unrecorded]] = next_places[unrecorded]
    is_alone = places[:, 0] < 0
    table.refuse(name, is_alone & (not logged.keys() - {key}), "but the action must be among them")
    places[is_alone, 0] = own[is_alone]
    next_places[inner] = places[successors[inner]]

    used = np.setdiff1d([places, next_places], -1)
    offered = Table({name: array.take(used) for name, array in every.columns.items()}, len(used))
    described, values, _ = features.read(offered, items.choose(offered, key))
    padded = np.full((every.rows + 1, len(described.names)), np.nan, np.float32)
    padded[used] = values
    if logged:
        matches = _matching(every, list(logged), places, own)
    else:
        matches = (places >= 0) & (_positions(table, roles["action"][0]) == np.arange(count))
    action = matches.argmax(axis=1).astype(np.int32)
    table.refuse(roles["action"][0], ~matches.any(axis=1) & ~closing, f"which is not in {name}")
    chosen = padded[places[np.arange(table.rows), action]][:, None]
    is_unlike = (padded[places] != chosen) & ~(np.isnan(padded[places]) & np.isnan(chosen))
    is_unsure = (matches & is_unlike.any(axis=2)).any(axis=1) & ~closing
    table.refuse(roles["action"][0], is_unsure, f"which fits several of {name}")
    codes, ids = cells.labels(every, key) if key else (None, [])
    return Choices(
        Candidates(count, features=described, key=key and key.partition(".")[2]),
        action,
        mask=places >= 0,
        next_mask=next_places >= 0 if then else None,
        candidates=padded[places],
        next_candidates=padded[next_places],
        id_codes=None if codes is None else np.append(codes, -1).astype(np.int32)[places],
        ids=ids,
    )


def observations(chosen: Choices, own: Any, following: Any) -> tuple[Any, Any]:
    """Rows' features and any next ones, with their candidates'. An unknown next row is all NaN."""
    space = chosen.space
    assert isinstance(space, Candidates)
    if following is not None:
        lacks_candidates = np.isnan(chosen.next_candidates).all(axis=(1, 2))
        is_unknown = np.isnan(following).all(axis=1) | lacks_candidates
        following = space._joined(following, chosen.next_candidates)
        following[is_unknown] = np.nan
    return space._joined(own, chosen.candidates), following


def _logged(table: Table, names: list[str], entries: Table) -> tuple[dict[str, Any], str | None]:
    """What each row says of its action, in the candidates' columns; and the one that names them."""
    keys = (f"{NAME}.{key}" for key in (owner(names[0]), "id"))
    key = next((key for key in keys if key in entries.columns), None)
    if "." not in names[0]:
        return {key: table.columns[names[0]]} if key else {}, key
    logged = {f"{NAME}.{name.partition('.')[2]}": table.columns[name] for name in names}
    return logged, key


def _matching(every: Table, names: list[str], places: Any, own: Any) -> NDArray[np.bool_]:
    """Which of each row's candidates equal its action in these columns."""
    matches = places >= 0
    for name in names:
        is_number = cells.is_numeric(array := every.columns[name]) and not _may_be_id(array)
        x = np.float32(cells.numbers(every, name)) if is_number else cells.labels(every, name)[0]
        wanted = x[own, None]  # type: ignore[index]
        matches &= (x[places] == wanted) | (np.isnan(x[places]) & np.isnan(wanted))  # type: ignore[index]
    return np.asarray(matches)


def _may_be_id(array: Any) -> bool:
    """Whether it must be compared exactly, which float32 would not do."""
    return not pa.types.is_floating(array.type)


def _positions(table: Table, name: str) -> NDArray[np.float64]:
    is_number = cells.is_numeric(table.columns[name])
    if not is_number or (positions := cells.numbers(table, name)).min() != 0:
        raise ValueError(
            f"{table.cell(name, 0)}, but beside candidates it must be a map of features, a "
            f"position from 0, or the value of their entry {listed([name, 'or id'])}"
        )
    return positions[:, None]
