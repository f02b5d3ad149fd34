"""A table's features, as a matrix of raw values and its space."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from jaxrl.data.files.tables import cells
from jaxrl.data.files.tables.roles import ColumnMapping, Roles, is_set_aside
from jaxrl.data.files.tables.table import Table, owner
from jaxrl.data.labels import check_some_known
from jaxrl.spaces import Features, listed, natural

MAX_LABELS = 1000
# A feature of whole numbers is one-hot encoded if it has no more values than this.
ENUM_VALUES = 10
# Beyond this, float32 cannot hold every whole number.
_MOST_WHOLE = 2**24
NO_FEATURES = Features(["constant"], {}, [0])
_HINT = '; if the column holds labels, name it in columns={"categorical": …}'


def choose(table: Table, roles: Roles, mapping: ColumnMapping) -> list[str]:
    """Fills in the roles of features. Returns the columns that were tried for want of a role."""
    spare = []
    # In a flat header, `state.code` may be one feature among others, as `state` may.
    # With `next_state.code` beside it, the author has said what the state is.
    is_flat = all(n in table.dotted and "features" not in owner(n) for n in roles["features"])
    is_flat &= not (roles["features"] and roles["next_features"])
    if is_flat and "features" not in mapping:
        others = roles.keys() - {"categorical", "features"}
        taken = {name for role in others for name in roles[role]}
        free = {n for n in table.columns if n not in taken and not is_set_aside(mapping, n)}
        copies = {f"next_{name}" for name in free}
        spare = [name for name in table.columns if name in free and name not in copies]
        suited = [n for n in spare if n in roles["categorical"] or suits(table, n)]
        rest = [name for name in suited if name not in roles["features"]]
        if rest and len(roles["features"]) > 1:
            raise ValueError(
                f"the features are {listed(roles['features'])}, and may also be {listed(rest)}; "
                f'list them, as in columns={{"features": ["{owner(roles["features"][0])}.*"]}}'
            )
        if rest:
            roles["features"] = suited
            table.notes.append("all columns with no other role are features")
    else:
        roles["features"] += [n for n in roles["categorical"] if n not in roles["features"]]
    if not roles["next_features"]:
        later = [f"next_{name}" for name in roles["features"]]
        if table.columns.keys() >= set(later) and not set(later) & set(roles["features"]):
            roles["next_features"] = later
    return spare


def read(table: Table, roles: Roles) -> tuple[Features, NDArray[np.float32], Any]:
    """The space, each row's features, and its next features if the table has them."""
    now, later = _paired(roles["features"], roles["next_features"])
    if not now:
        return NO_FEATURES, np.ones((table.rows, 1), np.float32), None
    values = np.full((1 + bool(later), len(now), table.rows), np.nan, np.float32)
    categories, slots = {}, []
    for i, key in enumerate(now):
        sides = {side: name for side, name in enumerate([now[key], later.get(key)]) if name}
        name = next(iter(sides.values()))
        if name in roles["categorical"] or _has_labels(table.columns[name]):
            coded = {side: cells.labels(table, name) for side, name in sides.items()}
            labels = sorted({x for _, own in coded.values() for x in own}, key=natural)
            if len(labels) > MAX_LABELS:
                raise ValueError(
                    f"the feature {name} has {len(labels):,} labels; the limit is {MAX_LABELS:,}"
                )
            places = {label: place for place, label in enumerate(labels)}
            for side, (codes, own) in coded.items():
                values[side, i] = np.array([*map(places.get, own), np.nan])[codes]
            categories[key] = labels
            slots.append(len(labels))
        else:
            for side, name in sides.items():
                values[side, i] = cells.numbers(table, name, _HINT)
            slots.append(max(_slots(values[0, i]), np.isnan(values[0, i]).any()))
    return Features(list(now), categories, slots), values[0].T, values[1].T if later else None


def as_written(
    table: Table, roles: Roles, space: Features, values: NDArray[np.float32]
) -> tuple[dict[str, list[str]], dict[str, NDArray[np.float64]]]:
    """What `read` loses of the columns: `TableRows.features`, and `exact` for all rows."""
    told, exact = {}, {}
    for i, (key, name) in enumerate(keyed(roles["features"]).items()):
        told[key] = [table.spellings.get(key, key), dtype := cells.dtype(table, name)]
        if key not in space.categories and not dtype:
            told[key] += cells.flag_words(table, name)
        if key not in space.categories and (np.abs(values[:, i]) >= _MOST_WHOLE).any():
            exact[key] = cells.numbers(table, name)
    return told, exact


def as_in(table: Table, space: Features) -> NDArray[np.float32]:
    """Each row's features, as a space has them. A label that it lacks counts as missing."""
    if space == NO_FEATURES:
        return np.ones((table.rows, 1), np.float32)
    values = np.full((len(space.names), table.rows), np.nan, np.float32)
    for i, (feature, name) in enumerate(zip(space.names, _columns_of(table, space), strict=True)):
        if name is None:
            continue
        if feature not in space.categories:
            values[i] = cells.numbers(table, name)
            continue
        places = {label: place for place, label in enumerate(space.categories[feature])}
        codes, labels = cells.labels(table, name)
        values[i] = np.array([*(places.get(x, np.nan) for x in labels), np.nan])[codes]
        if (is_new := np.isnan(values[i]) & (codes >= 0)).any():
            check_some_known(name, codes >= 0, ~np.isnan(values[i]))
            new = listed([x for x in labels if x not in places], 4)
            table.warnings.append(
                f"{name} has labels that the policy never saw, {new}, which count as missing "
                f"({is_new.sum():,} of {table.rows:,} rows)"
            )
    return values.T


def _columns_of(table: Table, space: Features) -> list[str | None]:
    """The column of each feature. Only the keys of a map may be absent, as a map may be sparse."""
    if not (lacking := [name for name in space.names if name not in table.columns]):
        return list(space.names)
    maps = dict.fromkeys(owner(name) for name in table.columns if "." in name)
    entries = ([f"{own}.{key}" for key in space.names] for own in maps if own[:5] != "next_")
    best = max(entries, key=lambda names: len(table.columns.keys() & names), default=[])
    if not table.columns.keys() & best:
        raise ValueError(
            f"it lacks the features {listed(lacking)}, and has {listed(list(table.columns))}; if "
            "one is not known, add it as a blank column"
        )
    return [name if name in table.columns else None for name in best]


def keyed(names: list[str]) -> dict[str, str]:
    """Columns by short names: their keys, if all belong to one map."""
    maps = {owner(name) if "." in name else None for name in names}
    if len(maps) != 1 or None in maps:
        return {name: name for name in names}
    return {name.partition(".")[2]: name for name in names}


def _paired(features: list[str], following: list[str]) -> tuple[dict[str, Any], dict[str, str]]:
    now: dict[str, Any] = keyed(features)
    later = keyed(following)
    if not later:
        return now, later
    if list(later) != following and list(now) != features:  # Two maps, which may be sparse.
        return now, {key: name for key, name in later.items() if key in now}
    if {f"next_{name}" for name in features} == set(following):
        return now, {key: f"next_{name}" for key, name in now.items()}
    if len(features) != len(following):
        raise ValueError(
            f"the next features, {listed(following)}, do not pair up with {listed(features)}"
        )
    return now, dict(zip(now, following, strict=True))


def suits(table: Table, name: str) -> bool:
    """Whether a column could be a feature, as a time, an id or free text cannot."""
    array = table.columns[name]
    if pa.types.is_nested(array.type) or array.null_count == len(array) or cells.is_date(array):
        return False
    return cells.is_numeric(array) or len(array.unique()) <= MAX_LABELS


def _has_labels(array: Any) -> bool:
    if cells.is_code(array):
        return len(array.unique()) <= MAX_LABELS
    return not cells.is_numeric(array)


def _slots(values: NDArray[np.float32]) -> int:
    whole = np.unique(values[(values >= 0) & (values == np.floor(values))])
    return min(len(whole), ENUM_VALUES) if len(whole) > 1 and whole[-1] > 1 else 0
