"""jaxrl's own layout: an `.npz` archive with a JSON header."""

import dataclasses
import json
from typing import Any

import numpy as np

from jaxrl._version import __version__
from jaxrl.data import assembly, columns, stored_spaces
from jaxrl.data.episodes import Episodes
from jaxrl.data.files import places
from jaxrl.data.files.archives import Archive
from jaxrl.data.steps import NEXT_ROW, UNKNOWN, Steps
from jaxrl.types import PyTree, Transition

FORMAT, VERSION = "jaxrl.episodes", 1
HEADER = "jaxrl_header"


def write(data: Episodes, path: places.Place) -> None:
    """See `Episodes.save`."""
    file, steps = places.as_path(path), data._steps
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
        "inferred": data._inferred,
        "kept_out_of_bounds": data._kept,
        "fields": {k: _flatten(k, v, arrays) for k, v in stored.items() if v is not None},
    }
    arrays[HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with places.drafting(file) as draft, draft.open("wb") as output:
        np.savez(output, **arrays)


def read(archive: Archive) -> Episodes:
    """Reads what `write` wrote, and checks it as it would anyone's arrays."""
    archive.check_fits(archive.names)
    try:
        header = json.loads(archive[HEADER].tobytes())
        if header["format"] != FORMAT:
            raise ValueError(f"its layout is unknown: {header['format']!r}")
        if header["version"] > VERSION:
            raise ValueError(
                f"it has format version {header['version']}, and this jaxrl reads up to {VERSION}; "
                "upgrade jaxrl"
            )
        spec = stored_spaces.rebuild(header["spec"])
        inferred, kept = bool(header["inferred"]), bool(header["kept_out_of_bounds"])
        stored = {name: _rebuild(tree, archive) for name, tree in header["fields"].items()}
        lengths, undecided, link, spare = map(stored.pop, ("lengths", "undecided", "link", "spare"))
        rows = Transition(next_observation=None, **stored)
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"its header is damaged: {error!r}") from None

    steps, lengths = assembly.assemble(rows, lengths, None, spec, copy=False)
    link = columns.scalars("link", link, len(steps.link))
    spare = columns.read("spare", spare, missing=assembly.may_miss(spec))
    apart = np.flatnonzero(link >= 0)
    wrong = (link == NEXT_ROW) & (steps.link != NEXT_ROW) | (link < UNKNOWN)
    wrong[apart] = (link[apart] != np.arange(len(apart))) | (link[apart] >= columns.count(spare))
    if (row := columns.first(wrong)) is not None:
        raise ValueError(f"link is {link[row]} at row {row}, which leads to no next observation")
    steps = assembly.conform(Steps(steps.rows, link.astype(np.int32, copy=False), spare), spec)
    undecided = columns.flags("undecided", undecided, len(lengths))
    return Episodes(spec, lengths, undecided, steps, inferred, kept)


def _flatten(name: str, column: PyTree, arrays: dict[str, Any]) -> Any:
    """Adds a column's arrays to `arrays`, and returns its structure as JSON, with their names."""
    if not isinstance(column, dict | tuple):
        arrays[name] = column
        return name
    parts = sorted(column.items()) if isinstance(column, dict) else list(enumerate(column))
    named = [[key, _flatten(f"{name}.{i}", part, arrays)] for i, (key, part) in enumerate(parts)]
    return {"dict": named} if isinstance(column, dict) else {"tuple": [part for _, part in named]}


def _rebuild(structure: Any, archive: Archive) -> PyTree:
    if isinstance(structure, str):
        return archive[structure]
    if "dict" in structure:
        return {key: _rebuild(part, archive) for key, part in structure["dict"]}
    return tuple(_rebuild(part, archive) for part in structure["tuple"])
