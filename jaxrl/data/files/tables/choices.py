"""A table's actions, which of them were possible, and their propensities."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from jaxrl.data.files.tables import cells, features
from jaxrl.data.files.tables.table import Table, check_cells, is_list
from jaxrl.spaces import Box, Discrete, labels_of, listed

_MASKS = ("possible_actions", "possible_next_actions")


@dataclasses.dataclass
class Choices:
    """What was chosen in each row, and from what. A mask may allow nothing."""

    space: Box | Discrete
    action: NDArray[Any]
    mask: Any = None
    next_mask: Any = None


@dataclasses.dataclass
class _Lists:
    """A column of lists: the labels in it, each entry's position among them, and the lengths."""

    codes: NDArray[np.int64]
    labels: list[str]
    lengths: NDArray[np.int64]

    @property
    def rows(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def as_mask(self, width: int) -> NDArray[np.bool_]:
        mask = np.zeros((len(self.lengths), width), bool)
        mask[self.lengths > 0] = (np.array(self.labels) == "1")[self.codes].reshape(-1, width)
        return mask


def read(
    table: Table, roles: dict[str, list[str]], names: Sequence[Any] | None, is_vector: bool
) -> Choices:
    """Actions are discrete if they are one column of labels or whole numbers, unless a vector."""
    name, *others = roles["action"]
    if not (others or is_vector):
        table.refuse(name, table.columns[name].is_null(), "but every row needs one")
        if names is not None or not _has_fractions(table, name):
            return _discrete(table, roles, *cells.labels(table, name), names)

    if names is not None:
        raise ValueError(
            f"actions lists discrete ones, but the table's are {listed(roles['action'])}"
        )
    for role in filter(roles.get, _MASKS):
        raise ValueError(
            f"it has {role}, but its actions are vectors or fractions. Actions that have features "
            f"are not supported; if they are continuous, give columns={{{role!r}: None}}"
        )
    action = np.stack([cells.required(table, name) for name in roles["action"]], axis=1)
    action = action.astype(np.float32)
    return Choices(Box(action.min(axis=0), action.max(axis=0)), action)


def log_propensities(table: Table, name: str, space: Box | Discrete) -> NDArray[np.float32]:
    """The logarithms of probabilities; or for continuous actions, of densities."""
    values = cells.required(table, name)
    if isinstance(space, Discrete):
        why = "but a propensity is a probability in (0, 1], and not a logarithm or a percentage"
        table.refuse(name, (values <= 0) | (values > 1), why)
    table.refuse(name, values <= 0, "but the density of a continuous action is above 0")
    return np.log(values).astype(np.float32)


def _has_fractions(table: Table, name: str) -> bool:
    if not cells.is_numeric(table.columns[name]):
        return False
    try:
        return bool((cells.numbers(table, name) % 1).any())
    except ValueError:  # A few names among numbers, or a mistake among fractions.
        return any(re.fullmatch(r"-?\d*[.,]\d+", x) for x in cells.labels(table, name)[1])


def _discrete(
    table: Table,
    roles: dict[str, list[str]],
    codes: NDArray[np.int64],
    labels: list[str],
    names: Sequence[Any] | None,
) -> Choices:
    (name,) = roles["action"]
    table.refuse(name, codes < 0, "but every row needs one")
    listings = {role: _lists(table, roles[role]) for role in _MASKS if roles[role]}
    known = None if names is None else list(map(cells.label, names))
    is_named_mask = any(roles[role][0].endswith("mask") for role in listings)
    if width := _mask_width(listings, codes, labels, known, is_named_mask):
        if known is None and not all(map(str.isdecimal, labels)):
            raise ValueError(
                "its possible actions are masks, and its actions are names; give the masks' order, "
                'as in actions=["left", "right"]'
            )
        known = known or [str(i) for i in range(width)]
        if len(known) != width:
            raise ValueError(f"actions has {len(known)} entries, but the masks have {width}")
    elif known is None:
        known = sorted(set(labels).union(*(x.labels for x in listings.values())), key=cells.natural)

    space = _space(known)
    places = {label: i for i, label in enumerate(labels_of(space))}
    unknown = f"which is not one of the actions, {listed(known)}"

    def indices(labels: list[str]) -> NDArray[np.int32]:
        return np.array([*(places.get(label, -1) for label in labels), -1], np.int32)

    index = indices(labels)[codes]
    table.refuse(name, index < 0, unknown)
    masks = {}
    for role, own in listings.items():
        check_cells(table.rows, space.n)
        masks[role] = own.as_mask(width) if width else np.zeros((table.rows, space.n), bool)
        if not width:
            entries = indices(own.labels)[own.codes]
            wrong = np.bincount(own.rows[entries < 0], minlength=table.rows) > 0
            table.refuse(roles[role][0], wrong, f"with an entry {unknown}")
            masks[role][own.rows, entries] = True
    if (mask := masks.get("possible_actions")) is not None:
        wrong = ~mask[np.arange(table.rows), index]
        table.refuse(name, wrong, "which is not among that row's possible actions")
    return Choices(space, index + np.int32(space.start), *map(masks.get, _MASKS))


def _space(labels: list[str]) -> Discrete:
    if not labels or len(set(labels)) < len(labels):
        raise ValueError(f"actions must list each action once, got {listed(labels)}")
    start = int(labels[0]) if re.fullmatch(r"-?\d{1,9}", labels[0]) else 0
    plain = Discrete(len(labels), start)
    return plain if labels_of(plain) == tuple(labels) else Discrete(len(labels), 0, tuple(labels))


def _lists(table: Table, names: list[str]) -> _Lists:
    first = table.columns[names[0]]
    is_flag = "." in names[0] and not is_list(first) and cells.is_numeric(first)
    if len(names) > 1 or is_flag:  # A flag for each action.
        keys = features.keyed(names)
        flags = np.stack([cells.flags(table, name) for name in names], axis=1)
        return _Lists(np.nonzero(flags)[1], list(keys), flags.sum(axis=1))
    entries, lengths = cells.lists(table, names[0])
    if pa.types.is_nested(entries.type):
        table.refuse(names[0], lengths > 0, "but actions that have features are not supported")
    return _Lists(*cells.encoded(entries), lengths)


def _mask_width(
    listings: dict[str, _Lists],
    codes: NDArray[np.int64],
    labels: list[str],
    known: Any,
    is_named_mask: bool,
) -> int:
    """The lists' length, if they are masks; or 0, if they name actions."""
    lengths = {int(n) for own in listings.values() for n in np.unique(own.lengths)} - {0}
    entries = {label for own in listings.values() for label in own.labels}
    if len(lengths) != 1 or not entries <= {"0", "1"} or (width := lengths.pop()) == 1:
        return 0
    masks = [own.as_mask(width)[own.lengths > 0] for own in listings.values()]
    if width > 2 or is_named_mask or not set(known or labels) <= {"0", "1"}:
        return width
    if any((mask[:, 0] == mask[:, 1]).any() for mask in masks):
        return width
    # [0, 1] names both actions, or allows the second alone. What was done tells which.
    if (own := listings.get("possible_actions")) is None:
        return 0
    taken = np.array(list(map(int, labels)))[codes]
    return width if own.as_mask(width)[np.arange(len(taken)), taken].all() else 0
