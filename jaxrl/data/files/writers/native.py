"""Writing jaxrl's own layout: an `.npz` archive with a JSON header."""

import dataclasses
import json
import pathlib
import re
import zipfile
from typing import Any

import numpy as np

from jaxrl._version import __version__
from jaxrl.data import stored_spaces
from jaxrl.data.files import places
from jaxrl.data.record import Record
from jaxrl.types import PyTree, Transition

FORMAT, VERSION = "jaxrl.episodes", 1
HEADER, TABLE = "jaxrl_header", "table."
_OTHER_FORMATS = re.compile(
    r"(?i)\.([ct]sv|txt|jsonl?|ndjson|parquet|xlsx?|ods|h5|hdf5?|pkl|pickle|npy|gz|bz2|xz|zst)"
)


def check_place(name: str, file: pathlib.Path) -> None:
    """Refuses a file that is named as another format, or that holds anything but episodes."""
    if file.is_dir():
        raise IsADirectoryError(f"{name} must be a file, but {file} is a folder")
    if _OTHER_FORMATS.fullmatch(file.suffix):
        raise ValueError(f"{name} must end in .npz, since that is what is written; got {file}")
    if file.exists() and file.stat().st_size and not _holds_episodes(file):
        raise FileExistsError(
            f"{file} was not saved by jaxrl, and so is not replaced; choose another {name}, or "
            "delete it first"
        )


def _holds_episodes(file: pathlib.Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return f"{HEADER}.npy" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def write(data: Record, path: places.Place) -> None:
    """See `Episodes.save`."""
    file, steps = places.as_path(path), data.steps
    check_place("path", file)
    stored = {
        **{field.name: getattr(steps.rows, field.name) for field in dataclasses.fields(Transition)},
        **{"lengths": data.lengths, "undecided": data.undecided},
        **{"link": steps.link, "spare": steps.spare},
    }
    arrays: dict[str, Any] = {}
    header = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": {"jaxrl": __version__},
        "spec": stored_spaces.describe(data.spec),
        "inferred": data.inferred,
        "kept_out_of_bounds": data.kept,
        **({} if data.origin is None else {"env": data.origin}),
        "fields": {k: _flatten(k, v, arrays) for k, v in stored.items() if v is not None},
    }
    if table := data.table:
        header["table"], by_step = table.stored()
        arrays |= {TABLE + name: array for name, array in by_step.items()}
    arrays[HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with places.drafting(file) as draft, draft.open("wb") as output:
        np.savez(output, **arrays)


def _flatten(name: str, column: PyTree, arrays: dict[str, Any]) -> Any:
    """Adds a column's arrays to `arrays`, and returns its structure as JSON, with their names."""
    if not isinstance(column, dict | tuple):
        arrays[name] = np.ascontiguousarray(column)  # So that rows can be read by themselves.
        return name
    parts = sorted(column.items()) if isinstance(column, dict) else list(enumerate(column))
    named = [[key, _flatten(f"{name}.{i}", part, arrays)] for i, (key, part) in enumerate(parts)]
    return {"dict": named} if isinstance(column, dict) else {"tuple": [part for _, part in named]}
