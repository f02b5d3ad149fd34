"""Writing jaxrl's own layout: an `.npz` archive with a JSON header."""

import dataclasses
import json
from typing import Any

import numpy as np

from jaxrl._version import __version__
from jaxrl.data import stored_spaces
from jaxrl.data.files import places
from jaxrl.data.record import Record
from jaxrl.types import PyTree, Transition

FORMAT, VERSION = "jaxrl.episodes", 1
HEADER = "jaxrl_header"


def write(data: Record, path: places.Place) -> None:
    """See `Episodes.save`."""
    file, steps = places.as_path(path), data.steps
    if file.is_dir():
        raise IsADirectoryError(f"path must be a file, but {file} is a folder")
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
