"""Robots' demonstrations, in LeRobot's layout and in robomimic's."""

from typing import Any

from jaxrl.data.episodes import Endings
from jaxrl.data.files.robots import lerobot, robomimic
from jaxrl.data.files.robots.recordings import ROLES, Recordings, Request
from jaxrl.data.files.tables.roles import ColumnMapping


def is_recorded(place: Any) -> bool:
    """Whether what `locations.locate` found has one of the two layouts."""
    return robomimic.is_at(place) or lerobot.is_at(place)


def find(
    place: Any, mapping: ColumnMapping | None, split: str | None, endings: Endings | None
) -> Recordings | None:
    """Opens what `locations.locate` found, if it has one of the two layouts.

    Parquet files whose `mapping` has a role that only tables have are left to be read as a table.
    """
    if not isinstance(split, str | None):
        raise TypeError(f'split must be a name, such as "train"; got {split!r}')
    request = Request(mapping or {}, split, endings)
    if robomimic.is_at(place):
        return robomimic.File(place, request)
    if lerobot.is_at(place) and (lerobot.is_root(place) or request.columns.keys() <= set(ROLES)):
        return lerobot.Dataset(place, request)
    if split is not None:
        raise ValueError("it has no splits, which only LeRobot's and robomimic's datasets name")
    return None
