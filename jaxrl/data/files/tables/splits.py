"""Dealing a table's episodes into several files."""

import collections
import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from jaxrl.data.files.tables import roles, sources, suspects, timeline
from jaxrl.data.files.tables.table import Table, owner
from jaxrl.data.files.writers import tables


def write(
    source: pathlib.Path,
    mapping: roles.ColumnMapping,
    shares: Mapping[pathlib.Path, float],
    seed: int,
) -> dict[pathlib.Path, dict[str, int]]:
    """Writes each file its share of the episodes, with their rows in order. Returns the sizes."""
    roles.check(mapping, None)
    try:
        table = sources.read(source, mapping)
        episode = _episodes(dataclasses.replace(table, columns=dict(table.columns)), mapping)
        if any(file.suffix.lower() == ".csv" for file in shares):
            _check_fits_csv(table)
        count = episode.max() + 1
        ends = np.round(np.cumsum(list(shares.values())) * count).astype(int)
        if not np.diff(ends, prepend=0).all():
            raise ValueError(f"its {count:,} episodes would leave a file empty")
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    dealt = np.searchsorted(ends, np.random.default_rng(seed).permutation(count), side="right")
    columns, sizes = _as_written(table), {}
    for part, file in enumerate(shares):
        rows = np.flatnonzero(dealt[episode] == part)
        tables.write({name: array.take(rows) for name, array in columns.items()}, file)
        sizes[file] = {"episodes": int(np.sum(dealt == part)), "rows": len(rows)}
    return sizes


def _episodes(table: Table, mapping: roles.ColumnMapping) -> Any:
    """Each row's episode. A customer's rows in several files would leak from one to another."""
    found, spare, _, _, order = timeline.ordered(table, mapping, None, has_env=False)
    suspects.check_episodes(table, spare, found, order)
    episode = np.empty(table.rows, np.int64)
    episode[order.rows] = np.repeat(np.arange(len(order.lengths)), order.lengths)
    return episode


def _check_fits_csv(table: Table) -> None:
    for name, array in table.columns.items():
        if pa.types.is_nested(array.type) or ("." in name and name not in table.dotted):
            raise ValueError(f"{owner(name)} holds lists or maps, which need .parquet files")
        why = "which a spreadsheet would run as a formula; write .parquet files"
        table.refuse(name, tables.formulas(array), why)


def _as_written(table: Table) -> dict[str, Any]:
    """The columns under their own names, with each map's entries together again."""
    groups = collections.defaultdict(dict)  # type: ignore[var-annotated]
    for name, array in table.columns.items():
        whole, _, key = (name, "", "") if name in table.dotted else name.partition(".")
        groups[table.spellings.get(whole, whole)][key] = array
    return {
        name: own[""] if "" in own else pa.StructArray.from_arrays([*own.values()], [*own])
        for name, own in groups.items()
    }
