"""A table's actions, which of them were possible, and their propensities."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from jaxrl.data.files.tables import cells, features
from jaxrl.data.files.tables.roles import ColumnMapping, Roles
from jaxrl.data.files.tables.table import Table, check_cells, flatten, is_list, owner
from jaxrl.data.labels import are_from_a_list, space_of
from jaxrl.spaces import Box, Discrete, labels_of, listed, natural, plain_name

_MASKS = ("possible_actions", "possible_next_actions")


@dataclasses.dataclass
class Choices:
    """What was chosen in each row, and from what. A mask may allow nothing.

    Attributes:
        is_ordered: Whether the actions' order is the author's, and not just the alphabet's.
        candidates: The features of each row's own, of shape (rows, candidates, features).
        id_codes: The position of each of those among `ids`, if they have names.
    """

    space: Box | Discrete
    action: NDArray[Any]
    mask: Any = None
    next_mask: Any = None
    is_ordered: bool = True
    candidates: Any = None
    next_candidates: Any = None
    id_codes: Any = None
    ids: Sequence[str] = ()

    @property
    def index(self) -> NDArray[np.int32]:
        """Each discrete action's position in the space."""
        assert isinstance(self.space, Discrete)
        return self.action - np.int32(self.space.start)


@dataclasses.dataclass
class _Lists:
    """A column of lists: the labels in it, each entry's position among them, and the lengths."""

    codes: NDArray[np.int64]
    labels: list[str]
    lengths: NDArray[np.int64]
    are_keys: bool = False
    are_flags: bool = False

    @property
    def rows(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def is_empty(self) -> NDArray[np.bool_]:
        return (self.lengths == 0) & (not self.are_flags)

    def as_mask(self, width: int) -> NDArray[np.bool_]:
        mask = np.zeros((len(self.lengths), width), bool)
        is_one = np.array([*self.labels, ""]) == "1"  # A blank entry has the code −1.
        mask[self.lengths > 0] = is_one[self.codes].reshape(-1, width)
        return mask


def read(
    table: Table,
    roles: Roles,
    mapping: ColumnMapping,
    names: Sequence[Any] | None,
    closing: NDArray[np.bool_],
    count: int,
    *,
    has_env: bool,
) -> Choices:
    """Actions are discrete if they are one column of labels or whole numbers, or are one-hot.

    Args:
        table: The table.
        roles: The columns of each role.
        mapping: The user's `columns`.
        names: The user's `actions`.
        closing: The rows whose action only stands in for a blank.
        count: How many actions there are, if another column tells; or 0.
        has_env: Whether an env will say what kind of action it takes.
    """
    (name, *others), asked = roles["action"], mapping.get("action", "")
    known = None if names is None else list(map(cells.label, names))
    is_entry = "." in name and name != plain_name(asked)
    is_key = is_entry and isinstance(asked, str) and owner(name) not in table.vectors
    is_vector = not isinstance(asked, str) or (is_entry and cells.is_numeric(table.columns[name]))
    if not (others or is_vector):
        is_listed = known is not None or bool(roles["possible_actions"])
        is_discrete = is_listed or not _has_fractions(table, name)
        if is_discrete or (not has_env and _has_probabilities(table, name, roles["propensity"])):
            return _discrete(table, roles, *cells.labels(table, name), known, closing, count)
    elif hot := _one_hot(table, roles["action"]):
        if is_key and (others or known):
            return _discrete(table, roles, *hot, known, closing, count, are_keys=True)
        if known is not None and len(known) == len(roles["action"]):
            return _discrete(table, roles, hot[0], known, known, closing, count)
        if others and known is None and not has_env:
            raise ValueError(
                "the actions are one-hot; if they are discrete, list them, as in "
                f"actions=range({len(roles['action'])}), and if they are continuous, give the env"
            )
    elif is_key and not others and not has_env and not _has_fractions(table, name):
        raise ValueError(
            f"{name} has whole numbers, and may be a continuous action; if it is discrete, "
            f'give columns={{"action": "{name}"}}, and if not, columns={{"action": ["{name}"]}}'
        )
    is_unasked_list = owner(name) in table.vectors and isinstance(asked, str) and not has_env
    chosen = _continuous(table, roles, known)
    if is_unasked_list and not (chosen.action % 1).any():
        raise ValueError(
            f"{owner(name)} has lists of whole numbers, such as ids. Give a row for each choice; "
            f'or if they are amounts, give columns={{"action": ["{owner(name)}"]}}'
        )
    return chosen


def respelled(keys: list[str], labels: Iterable[str]) -> list[str]:
    """A map's keys, which lost their case and hyphens as columns' names, as `labels` spell them."""
    spellings = {plain_name(label): label for label in labels}
    return [spellings.get(key) or cells.label(re.sub(r"^_(?=\d)", "-", key)) for key in keys]


def one_hot_maps(lists: Any) -> tuple[NDArray[np.int64], list[str]] | None:
    """Like `cells.labels` for all entries of some lists, if each is a map like `{"7": 1}`."""
    maps = Table(flatten([("map", entries := lists.flatten())]), len(entries))
    if any(is_list(x) or not cells.is_numeric(x) for x in maps.columns.values()):
        return None
    return _one_hot(maps, list(maps.columns))


def possible(table: Table, names: list[str], space: Discrete) -> NDArray[np.bool_]:
    """Which of a space's actions are possible in each row. Others that it lists are passed over."""
    own, labels = _lists(table, names), list(labels_of(space))
    check_cells(table.rows, space.n)
    # Without an action to go by, [0, 1] names both of two numbered actions.
    width = _mask_width({"": own}, own.codes, labels, labels, names[0].endswith("mask"))
    if width == space.n:
        mask = own.as_mask(width)
    else:
        places = {label: i for i, label in enumerate(labels)}
        spelled = respelled(own.labels, labels) if own.are_keys else own.labels
        index = np.array([*(places.get(label, -1) for label in spelled), -1])[own.codes]
        mask = np.zeros((table.rows, space.n), bool)
        mask[own.rows[index >= 0], index[index >= 0]] = True
        if unknown := [label for label in spelled if label not in places]:
            table.warnings.append(f"{names[0]} has {listed(unknown)}, which the policy never takes")
    table.refuse(names[0], ~mask.any(axis=1), f"which allows none of the actions, {listed(labels)}")
    return mask


def fill_unrecorded(chosen: Choices, successors: NDArray[np.int64], goes_on: Any) -> None:
    """An empty list in mid-episode, or beside an action, was not recorded.

    The row next to it may tell; and otherwise all actions count as possible.
    """
    mask, next_mask, inner = chosen.mask, chosen.next_mask, np.flatnonzero(successors >= 0)
    if mask is not None:
        if next_mask is not None:
            before = inner[~mask[successors[inner]].any(axis=1)]
            mask[successors[before]] = next_mask[before]
        mask[~mask.any(axis=1)] = True
    if next_mask is not None:
        empty = np.flatnonzero(goes_on & ~next_mask.any(axis=1))
        next_mask[empty] = True if mask is None else mask[successors[empty]]


def _continuous(table: Table, roles: Roles, known: list[str] | None) -> Choices:
    if known is not None:
        raise ValueError(
            f"actions lists discrete ones, but the table's are {listed(roles['action'])}"
        )
    for role in filter(roles.get, _MASKS):
        raise ValueError(
            f"it has {role}, but its actions are vectors or fractions. Candidates must be lists "
            f"of maps or vectors; if the actions are continuous, give columns={{{role!r}: None}}"
        )
    action = np.stack([cells.required(table, name) for name in roles["action"]], axis=1)
    action = action.astype(np.float32)
    return Choices(Box(action.min(axis=0), action.max(axis=0)), action)


def _one_hot(table: Table, names: list[str]) -> tuple[NDArray[np.int64], list[str]] | None:
    """Like `cells.labels`, if every row has a 1 in one of these columns, and otherwise nothing."""
    codes = np.full(table.rows, -1)
    for i, name in enumerate(names):
        values = np.nan_to_num(cells.numbers(table, name))
        if ((values != 0) & ((values != 1) | (codes >= 0))).any():
            return None
        codes[values == 1] = i
    return None if (codes < 0).any() else (codes, list(features.keyed(names)))


def _has_fractions(table: Table, name: str) -> bool:
    if not cells.is_numeric(table.columns[name]):
        return False
    try:
        return bool((cells.numbers(table, name) % 1 > 0).any())
    except ValueError:  # A few names among numbers, or a mistake among fractions.
        return any(re.fullmatch(r"-?\d*[.,]\d+", x) for x in cells.labels(table, name)[1])


def _has_probabilities(table: Table, name: str, propensities: list[str]) -> bool:
    """Whether numbers, such as prices, were drawn from a list and not from a density."""
    if len(propensities) != 1:
        return bool(propensities)
    return are_from_a_list(cells.numbers(table, name), cells.numbers(table, propensities[0]))


def _discrete(
    table: Table,
    roles: Roles,
    codes: NDArray[np.int64],
    labels: list[str],
    known: list[str] | None,
    closing: NDArray[np.bool_],
    count: int,
    are_keys: bool = False,
) -> Choices:
    name = roles["action"][0]
    table.refuse(name, codes < 0, "but every row needs one")
    listings = {role: _lists(table, roles[role]) for role in _MASKS if roles[role]}
    spelled = [x for own in listings.values() if not own.are_keys for x in own.labels]
    spelled += (known or []) if are_keys else labels + (known or [])
    labels = respelled(labels, spelled) if are_keys else labels
    for own in listings.values():
        own.labels = respelled(own.labels, spelled) if own.are_keys else own.labels
    is_listed = known is not None
    is_ordered = is_listed or all(re.fullmatch(r"-?\d+", x) for x in labels)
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
        known = sorted(set(labels).union(*(x.labels for x in listings.values())), key=natural)
        if set(known) <= set(positions := list(map(str, range(count)))):
            known = positions

    space = _space(known)
    places = {label: i for i, label in enumerate(labels_of(space))}
    unknown = f"which is not one of the actions, {listed(known)}"

    def indices(labels: list[str]) -> NDArray[np.int32]:
        return np.array([*(places.get(label, -1) for label in labels), -1], np.int32)

    index = indices(labels)[codes]
    _refuse_action(table, roles["action"], codes, index < 0, unknown)
    masks = {}
    for role, own in listings.items():
        check_cells(table.rows, space.n)
        masks[role] = own.as_mask(width) if width else np.zeros((table.rows, space.n), bool)
        if not width:
            entries = indices(own.labels)[own.codes]
            wrong = np.bincount(own.rows[entries < 0], minlength=table.rows) > 0
            table.refuse(roles[role][0], wrong, f"with an entry {unknown}")
            masks[role][own.rows, entries] = True
            is_shuffled = ((np.diff(entries) < 0) & (np.diff(own.rows) == 0)).any()
            if count and is_shuffled and not is_listed:
                raise ValueError(
                    f"the lists of probabilities may be in the order {listed(known)}, or in that "
                    f"of {role}; give theirs as actions=[...], or log each as a map from actions"
                )
    if (mask := masks.get("possible_actions")) is not None:
        is_unrecorded = listings["possible_actions"].is_empty
        wrong = ~mask[np.arange(table.rows), index] & ~closing & ~is_unrecorded
        why = "which is not among that row's possible actions"
        _refuse_action(table, roles["action"], codes, wrong, why)
    mask, next_mask = map(masks.get, _MASKS)
    return Choices(space, index + np.int32(space.start), mask, next_mask, is_ordered)


def _refuse_action(table: Table, names: list[str], codes: Any, wrong: Any, why: str) -> None:
    """Like `Table.refuse`. Of one-hot columns, it names the one that has the 1."""
    table.refuse(names[codes[wrong.argmax()]] if len(names) > 1 else names[0], wrong, why)


def _space(labels: list[str]) -> Discrete:
    if not labels or len(set(labels)) < len(labels):
        raise ValueError(f"actions must list each action once, got {listed(labels)}")
    return space_of(labels)


def _lists(table: Table, names: list[str]) -> _Lists:
    first = table.columns[names[0]]
    is_flag = "." in names[0] and not is_list(first) and cells.is_numeric(first)
    if len(names) > 1 or is_flag:  # A flag for each action.
        keys = features.keyed(names)
        flags = np.stack([cells.flags(table, name) for name in names], axis=1)
        return _Lists(np.nonzero(flags)[1], list(keys), flags.sum(axis=1), True, True)
    entries, lengths = cells.lists(table, names[0])
    if pa.types.is_nested(entries.type):
        if hot := one_hot_maps(first):
            return _Lists(*hot, lengths, are_keys=True)
        table.refuse(names[0], lengths > 0, "but possible_actions has no such candidates")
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
    if any(own.are_keys for own in listings.values()):
        return 0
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
