"""Reading jaxrl's own layout: an `.npz` archive with a JSON header."""

import json
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.data import assembly, columns, stored_spaces
from jaxrl.data.episodes import Episodes
from jaxrl.data.files.archives import Archive
from jaxrl.data.files.writers.native import FORMAT, HEADER, TABLE, VERSION
from jaxrl.data.steps import NEXT_ROW, UNKNOWN, Steps
from jaxrl.data.table_rows import TableRows
from jaxrl.types import PyTree, Spec, Transition


class Header(NamedTuple):
    """What a file says of its episodes, besides their arrays."""

    spec: Spec
    inferred: bool
    kept: bool
    origin: str | None
    table: dict[str, Any] | None


def read(archive: Archive) -> Episodes:
    """Reads what `Episodes.save` wrote."""
    archive.check_fits(archive.names, can_stay=True)
    told, names = header(archive)
    data = episodes(told, jax.tree.map(archive.__getitem__, names))
    if told.table is None:
        return data
    arrays = {x.removeprefix(TABLE): archive[x] for x in archive.names if x.startswith(TABLE)}
    if not {"places", "labels"} <= {k for k, x in arrays.items() if x.shape == (data.steps,)}:
        raise ValueError("it is damaged: it lacks each step's row in its table")
    return data._replace(_table=TableRows.from_stored(told.table, arrays))


def header(archive: Archive) -> tuple[Header, dict[str, PyTree]]:
    """A file's header, and for each field the names of its arrays."""
    try:
        found = json.loads(archive[HEADER].tobytes())
        if found["format"] != FORMAT:
            raise ValueError(f"its layout is unknown: {found['format']!r}")
        if found["version"] > VERSION:
            raise ValueError(
                f"it has format version {found['version']}, and this jaxrl reads up to {VERSION}; "
                "upgrade jaxrl"
            )
        spec = stored_spaces.rebuild(found["spec"])
        inferred, kept = bool(found["inferred"]), bool(found["kept_out_of_bounds"])
        names = {name: _rebuild(tree) for name, tree in found["fields"].items()}
        kinds: Any = {"count": int, "features": dict, "reading": dict, "ids": list, "exact": list}
        kinds["index"] = lambda digest: digest and str(digest)
        table = found.get("table") and {k: kind(found["table"][k]) for k, kind in kinds.items()}
        _parts(names)  # Refuses fields that are missing or unknown.
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"its header is damaged: {error!r}") from None
    origin = str(found["env"]) if "env" in found else None
    return Header(spec, inferred, kept, origin, table or None), names


def episodes(told: Header, stored: dict[str, PyTree]) -> Episodes:
    """Checks a file's arrays, as it would anyone's."""
    spec, (rows, lengths, undecided, link, spare) = told.spec, _parts(stored)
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
    return Episodes(spec, lengths, undecided, steps, told.inferred, told.kept, _origin=told.origin)


def _parts(stored: dict[str, PyTree]) -> tuple[Any, ...]:
    rest = dict(stored)
    others = [rest.pop(name) for name in ("lengths", "undecided", "link", "spare")]
    return Transition(next_observation=None, **rest), *others


def _rebuild(structure: Any) -> PyTree:
    if isinstance(structure, str):
        return structure
    if "dict" in structure:
        return {key: _rebuild(part) for key, part in structure["dict"]}
    return tuple(map(_rebuild, structure["tuple"]))
