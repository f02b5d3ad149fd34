"""A table of items: a row for each action, with its features."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.data.files.tables import cells, features, nested_values, roles, sources
from jaxrl.data.files.tables.table import Table
from jaxrl.data.labels import space_of
from jaxrl.spaces import Discrete, Items, labels_of, listed

_ID = re.compile(r"(.*[_.])?id")
# Among more items than this, text that differs for each is a name, and tells nothing of another.
_FEW_ITEMS = 10


def read(source: Any, key: str, like: Items | None = None) -> tuple[Items, list[str]]:
    """The items in the table's order, and the columns that are left out.

    Args:
        source: The argument `action_features`.
        key: The column that names an item.
        like: Other items, whose features these are to have.
    """
    try:
        table = sources.read(source, {"action": key})
        nested_values.unnest(table, {}, keeps_header=False)
        if key not in table.columns:
            raise ValueError(
                f"it needs the column {key}, as in the log, but has {listed(list(table.columns))}"
            )
        space = _space(table, key)
        if like is None:
            chosen = choose(table, key)
            described, values, _ = features.read(table, chosen)
            unread = [x for x in table.columns if x not in (key, *chosen["features"])]
        else:
            described, values, unread = like.features, features.as_in(table, like.features), []
        cells.check_marks(table)
    except ValueError as error:
        raise ValueError(f"action_features: {error}") from None
    unread = [name for name in unread if not roles.NEVER_FEATURES.fullmatch(name)]
    return Items.of(space, described, values, key), unread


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


def _space(table: Table, key: str) -> Discrete:
    codes, labels = cells.labels(table, key)
    table.refuse(key, codes < 0, "but every item needs one")
    is_repeat = np.ones(table.rows, bool)
    is_repeat[np.unique(codes, return_index=True)[1]] = False
    table.refuse(key, is_repeat, "as in an earlier row; each item must have one row")
    ordered: Sequence[str] = [labels[code] for code in codes]
    return space_of(ordered)
