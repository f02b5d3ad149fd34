"""Reading jaxrl's own layout: an `.npz` archive with a JSON header."""

import json
from typing import Any

import numpy as np

from jaxrl.data import assembly, columns, stored_spaces
from jaxrl.data.episodes import Episodes
from jaxrl.data.files.archives import Archive
from jaxrl.data.files.writers.native import FORMAT, HEADER, VERSION
from jaxrl.data.steps import NEXT_ROW, UNKNOWN, Steps
from jaxrl.types import PyTree, Transition


def read(archive: Archive) -> Episodes:
    """Reads what `Episodes.save` wrote, and checks it as it would anyone's arrays."""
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
        origin = str(header["env"]) if "env" in header else None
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
    return Episodes(spec, lengths, undecided, steps, inferred, kept, _origin=origin)


def _rebuild(structure: Any, archive: Archive) -> PyTree:
    if isinstance(structure, str):
        return archive[structure]
    if "dict" in structure:
        return {key: _rebuild(part, archive) for key, part in structure["dict"]}
    return tuple(_rebuild(part, archive) for part in structure["tuple"])
