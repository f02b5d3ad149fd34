"""Tables whose columns have types: DataFrames and Parquet."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jaxrl.data.files import memory
from jaxrl.data.files.tables import table, unpacking
from jaxrl.data.files.tables.table import Table


def from_frame(frame: Any) -> Table:
    """Reads a pandas DataFrame, or any table that Arrow can take, such as Polars'."""
    if not hasattr(frame, "reset_index"):
        whole = pa.table(frame)
        table.check_cells(*whole.shape)
        named = zip(whole.column_names, whole.columns, strict=True)
        return Table(table.flatten(named), len(whole), dotted=table.dotted(whole.column_names))
    table.check_cells(*frame.shape)
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(levels) if levels else frame
    dotted = table.dotted(name for name in frame.columns if isinstance(name, str))
    return Table(table.flatten(_pandas_columns(frame)), len(frame), dotted=dotted)


def from_parquet(source: Any) -> Table:
    """Reads a path, or an Arrow reader."""
    try:
        with pq.ParquetFile(source) as file:
            about = file.metadata
            groups = map(about.row_group, range(about.num_row_groups))
            cells = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
            table.check_cells(about.num_rows, cells // max(about.num_rows, 1))
            memory.check_fits({"its cells": 8 * cells})
            return from_frame(file.read())
    except (*unpacking.DAMAGE, pa.ArrowException, UnicodeError) as error:
        raise ValueError(f"it is a truncated or damaged Parquet file: {error}") from None


def _pandas_columns(frame: Any) -> Iterator[tuple[Any, Any]]:
    for name, series in frame.items():
        if isinstance(name, tuple):  # A header of several levels is a map.
            name = ".".join(str(level) for level in name if level != "")
        if hasattr(series, "sparse"):
            series = series.sparse.to_dense()
        if hasattr(series, "cat"):
            categories = series.cat.categories
            if hasattr(categories, "left"):  # The bins of pd.cut are labels.
                categories = categories.astype(str)
            yield name, _values(categories.to_series(), name).take(_codes(series))
        elif series.dtype == object:
            records = [{name: value} for value in series.where(series.notna(), None)]
            yield from table.from_records(records).items()
        else:
            yield name, _values(series, name)


def _codes(series: Any) -> Any:
    codes = series.cat.codes.to_numpy()
    return pa.array(codes, mask=codes < 0)


def _values(series: Any, name: Any) -> Any:
    if series.dtype == object:
        return table.as_array(series.tolist())
    if series.dtype.name.startswith("period"):
        series = series.dt.to_timestamp()
    elif series.dtype.name.startswith("interval"):
        series = series.astype(str).where(series.notna(), None)
    try:
        return pa.array(series, from_pandas=True)
    except pa.ArrowException:
        raise ValueError(f"{name} has the dtype {series.dtype}, which cannot be read") from None
