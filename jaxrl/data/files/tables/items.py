"""A table of items: a row for each action, with its features."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxrl.data.files.tables import ambiguities, cells, features, nested_values, roles, sources
from jaxrl.data.files.tables.table import Table
from jaxrl.data.labels import space_of
from jaxrl.spaces import Discrete, Items, labels_of, listed

_ID = re.compile(r"(.*[_.])?id")
_TOTAL = re.compile(r"(?i)(grand )?(total|sum)s?:?")
# Among more items than this, text that differs for each is a name, and tells nothing of another.
_FEW_ITEMS = 10


def read(source: Any, key: str) -> tuple[Items, list[str]]:
    """The items of `action_features`, named by the column `key`, and the columns left out."""
    with _opened(source, key) as table:
        space, chosen = _space(table, key), choose(table, key)
        described, values, _ = features.read(table, chosen)
        for name, labels in described.categories.items():
            if doubt := ambiguities.about_twins(name, labels, "rename one"):
                raise ValueError(doubt)
        _check_no_total(table, space, values)
    unread = [x for x in table.columns if x not in (key, *chosen["features"])]
    unread = [name for name in unread if not roles.NEVER_FEATURES.fullmatch(name)]
    return Items.of(space, described, values, key), unread


def read_like(source: Any, like: Items) -> tuple[Items, list[str]]:
    """The items of `action_features` with the features of others, and warnings about that."""
    with _opened(source, like.key) as table:
        space, values = _space(table, like.key), features.as_in(table, like.features)
        _check_no_total(table, space, values)
    return Items.of(space, like.features, values, like.key), table.warnings


@contextlib.contextmanager
def _opened(source: Any, key: str) -> Iterator[Table]:
    try:
        table = sources.read(source, {"action": key})
        nested_values.unnest(table, {}, keeps_header=False)
        if key not in table.columns:
            raise ValueError(
                f"it needs the column {key}, as in the log, but has {listed(list(table.columns))}"
            )
        yield table
        cells.check_marks(table)
    except ValueError as error:
        raise ValueError(f"action_features: {error}") from None


def choose(table: Table, key: str | None) -> roles.Roles:
    """The roles of features in a table of items or candidates. Another thing's id is a label."""
    names, ids = [], []
    for name, array in table.columns.items():
        if name == key or roles.NEVER_FEATURES.fullmatch(name) or not features.suits(table, name):
            continue
        count, is_id = len(array.drop_null().unique()), bool(_ID.fullmatch(name))
        is_label = is_id or not cells.is_numeric(array)
        if not is_label or not (count > features.MAX_LABELS or _FEW_ITEMS < count == table.rows):
            names.append(name)
            ids += [name] * is_id
    if not names:
        raise ValueError(f"none of {listed(list(table.columns))} can be an action's feature")
    return {"features": names, "next_features": [], "categorical": ids}


def in_order(items: Items, space: Discrete) -> Items:
    """Those of the items that are a space's actions."""
    places = items._positions(labels := labels_of(space))
    if lacking := [label for label, place in zip(labels, places, strict=True) if place < 0]:
        raise ValueError(f"actions has {listed(lacking)}, which action_features lacks")
    return Items.of(space, items.features, items.values[places], items.key)


def _check_no_total(table: Table, space: Discrete, values: Any) -> None:
    """A spreadsheet's last row of sums would be an item, and an outstanding one."""
    is_sum = np.isclose(np.nansum(values[:-1], axis=0), values[-1], rtol=1e-3).any()
    if is_sum and _TOTAL.fullmatch(last := labels_of(space)[-1]):
        raise ValueError(f"{last} at {table.at(table.rows - 1)} sums the rows above; remove it")


def _space(table: Table, key: str) -> Discrete:
    codes, labels = cells.labels(table, key)
    table.refuse(key, codes < 0, "but every item needs one")
    is_repeat = np.ones(table.rows, bool)
    is_repeat[np.unique(codes, return_index=True)[1]] = False
    table.refuse(key, is_repeat, "as in an earlier row; each item must have one row")
    ordered: Sequence[str] = [labels[code] for code in codes]
    return space_of(ordered)
