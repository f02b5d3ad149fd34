"""Cells that hold more than one value: maps, vectors, and durations in days and hours."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl._helpers.extras import need
from jaxrl.data.files.tables import cells, json_lines, roles
from jaxrl.data.files.tables.table import (
    Columns,
    Table,
    check_cells,
    flatten,
    is_list,
    is_text,
    owner,
)
from jaxrl.spaces import natural, plain_name

_NESTED = r"(?s)^(array\()?[\[{].*[\]}](, +dtype=\w+\)|\))?$"
_WHOLE = r"(?s)^(\[[\s\[]*-?[\d.].*[,\s].*\]|\{.*:.*\})$"
_VALUE = r"""^(array|\(|\{.*:|\[[\s\[({]*(['"]|np\.|-?[\d.]+(e|[,\s\]])))"""
# Whole numbers in brackets may be a label, such as a move on a grid, so one must be a fraction.
_TUPLE, _FRACTION = r"^\([^'\"]*,( [^'\"]*)?\)$", r"\d\.\d"
# A Timedelta, as pandas writes it to CSV and to JSON.
_DURATION = (
    r"^(-?\d{1,4} days \+?\d\d:\d\d:\d\d(\.\d{1,9})?"
    r"|P-?\d{1,4}DT\d\d?H\d\d?M\d\d?(\.\d{1,9})?S|NaT)$"
)


def unnest(table: Table, mapping: roles.ColumnMapping, *, keeps_header: bool) -> None:
    """Parses the cells that hold maps or lists, and gives each entry of a vector its own column.

    With `keeps_header`, flat columns such as `pos.y` and `pos.x` stay in their order, which is
    all that can match them to an env's observation.
    """
    # A map's entries may be text in their turn.
    entries = _parse(table, list(table.columns))
    _parse(table, entries)
    listings = [plain_name(mapping.get(role)) for role in mapping if role.startswith("possible")]
    while _spread_vectors(table, listings):
        continue

    # A map has no order, so its keys are sorted. A blank column beside a map stands for no entries.
    firsts = {name: i for i, name in enumerate(dict.fromkeys(map(owner, table.columns)))}
    maps = {owner(name) for name in table.columns.keys() - table.dotted if "." in name}
    owners = {owner(name) for name in table.columns if "." in name}
    named = list(table.columns.items())
    is_worded = any(not name.rpartition(".")[2].isdecimal() for name in table.dotted)
    if maps or not (keeps_header and is_worded):
        named.sort(key=lambda item: (firsts[owner(item[0])], natural(item[0])))
    table.columns = {n: a for n, a in named if n not in owners or a.null_count < len(a)}
    for name in maps & table.columns.keys():
        if not roles.NEVER_FEATURES.fullmatch(name):
            table.refuse(name, table.columns[name].is_valid(), "but other rows have a map there")


def check_whole(table: Table, names: Iterable[str]) -> None:
    """Refuses any of these columns that would have been a vector but for a few of its cells."""
    for name in names:
        array = table.columns[name]
        if is_list(array):
            lengths = cells.lists(table, name)[1]
            widths, firsts, counts = np.unique(lengths[lengths > 0], True, return_counts=True)
            if len(widths) > 1:
                usual = widths[np.lexsort((firsts, -counts))[0]]
                why = f"but its other lists have {usual} entries"
                table.refuse(name, (lengths > 0) & (lengths != usual), why)
        elif is_text(array) and _any(array, r"^[\[{]"):
            numbers = pc.match_substring_regex(cells.without_missing(array), _WHOLE)
            if numbers.true_count >= numbers.false_count:
                wrong = pc.invert(numbers).fill_null(False)
                table.refuse(name, wrong, "but other rows have a whole list or map there")


def _parse(table: Table, names: list[str]) -> list[str]:
    """Returns the columns that it made."""
    before = dict(table.columns)
    for name in names:
        array = table.columns[name]
        if not is_text(array) or not _any(array, r"^([\[{(P]|array|-?\d+ day)"):
            continue
        array = cells.without_missing(array)
        if _all(array, _NESTED) or (_all(array, _TUPLE) and _any(array, _FRACTION)):
            table.columns[name] = array
            try:
                json_lines.expand(table, name)
            except ValueError:  # Notes such as "[test]" are text, but a broken list is an error.
                is_value = pc.match_substring_regex(array, _VALUE)
                if is_value.true_count >= is_value.false_count:
                    raise
                table.columns[name] = before[name]
        elif _all(array, _DURATION):
            durations = need("pandas", "durations", "tables").to_timedelta(array.to_pylist())
            table.columns[name] = pa.array(durations.total_seconds(), from_pandas=True)
    return [name for name, array in table.columns.items() if before.get(name) is not array]


def _spread_vectors(table: Table, listings: list[str]) -> bool:
    """Spreads each column of equally long lists over several. Returns whether there was one."""
    columns: Columns = {}
    count = len(table.vectors)
    for name, array in table.columns.items():
        parts = {name: array}
        if is_list(array) and not name.startswith("possible") and name not in listings:
            entries, lengths = cells.lists(table, name)
            if len(widths := np.unique(lengths[lengths > 0])) == 1:
                check_cells(table.rows, max(len(columns), len(table.columns)) + widths[0])
                starts = np.cumsum(lengths) - lengths
                places = (pa.array(starts + i, mask=lengths == 0) for i in range(widths[0]))
                parts = flatten((f"{name}.{i}", entries.take(p)) for i, p in enumerate(places))
                table.vectors.add(name)
        columns |= parts
    table.columns = columns
    return len(table.vectors) > count


def _any(array: Any, pattern: str) -> bool:
    return bool(pc.match_substring_regex(array, pattern).true_count)


def _all(array: Any, pattern: str) -> bool:
    return not pc.match_substring_regex(array, pattern).false_count
