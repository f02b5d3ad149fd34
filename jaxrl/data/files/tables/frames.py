"""Tables whose columns have types: DataFrames and Parquet."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxrl._helpers.extras import need
from jaxrl.data.files import memory
from jaxrl.data.files.tables import compression, table
from jaxrl.data.files.tables.table import Table
from jaxrl.data.table_rows import INDEX

_BATCH_ROWS = 2**16


def from_frame(frame: Any) -> Table:
    """Reads a pandas DataFrame, or any table that Arrow can take, such as Polars'."""
    if not hasattr(frame, "reset_index"):
        whole = pa.table(frame)
        table.check_cells(*whole.shape)
        named = zip(whole.column_names, whole.columns, strict=True)
        return Table(table.flatten(named), len(whole), header=whole.column_names, is_typed=True)
    table.check_cells(*frame.shape)
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    levels = [name for name in levels if name != INDEX]
    index, frame = frame.index, frame.reset_index(levels) if levels else frame
    columns = table.flatten(_pandas_columns(frame))
    header = list(frame.columns)
    return _without_headers(Table(columns, len(frame), header=header, index=index, is_typed=True))


def _without_headers(whole: Table) -> Table:
    """A DataFrame of joined files has any header that they repeat as a row."""
    if len(whole.header) != len(whole.columns) or not whole.columns:
        return whole
    kept = np.flatnonzero(~table.header_rows(whole.header, list(whole.columns.values())))
    if len(kept) == whole.rows:
        return whole
    return Table(
        {name: array.take(kept) for name, array in whole.columns.items()},
        len(kept),
        lambda row: f"row {kept[row]} of the frame",
        header=whole.header,
        index=whole.index[kept],
    )


def from_parquet(source: Any) -> Table:
    """Reads a path, or an Arrow reader."""
    try:
        with pq.ParquetFile(source) as file:
            # Asking for a column's own count would end the process, if its footer were damaged.
            rows, batches, size, done = file.metadata.num_rows, [], 0, 0
            table.check_cells(rows, file.metadata.num_columns)
            for batch in file.iter_batches(_BATCH_ROWS):
                batches.append(batch)
                size, done = size + batch.nbytes, done + len(batch)
                memory.check_fits({"its cells": size * rows // max(done, 1)})
            return from_frame(pa.Table.from_batches(batches, file.schema_arrow))
    except (*compression.DAMAGE, pa.ArrowException, UnicodeError) as error:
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
        elif series.dtype == object and not _is_text(series) and series.notna().any():
            records = [{name: value} for value in series.where(series.notna(), None)]
            yield from table.from_records(records).items()
        else:
            yield name, _values(series, name)


def _is_text(series: Any) -> bool:
    return bool(need("pandas", "DataFrames", "tables").api.types.infer_dtype(series) == "string")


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
