"""How likely the logging policy was to take each row's action."""

import collections
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.data import columns
from jaxrl.data.files.tables import cells, features
from jaxrl.data.files.tables.choices import Choices, respelled
from jaxrl.data.files.tables.roles import ColumnMapping, Roles
from jaxrl.data.files.tables.table import Table, owner
from jaxrl.spaces import Discrete, labels_of, listed

# These names count only for a list or a map, with an entry for each action.
_EVERY_ACTION = re.compile(
    r"((action|logging|behaviou?r|policy)_?)*(probs?|probabilit(y|ies)|propensities)"
)
# Logs round their probabilities, so a sum may be off by this much for each action.
_ROUNDING = 0.005
_WAY_OUT = 'if they are not the actions\' probabilities, give columns={"propensity": None}'


def find(table: Table, roles: Roles, mapping: ColumnMapping) -> None:
    """Fills in the role, if a column with no other has every action's probability."""
    if roles["propensity"] or "propensity" in mapping:
        return
    taken = {name for names in roles.values() for name in names}
    candidates = collections.defaultdict(list)
    for name, array in table.columns.items():
        is_free = "." in name and name not in taken
        if is_free and _EVERY_ACTION.fullmatch(owner(name)) and cells.is_numeric(array):
            candidates[owner(name)].append(name)
    for names in candidates.values():
        if len(names) > 1 and not _unsummed(_matrix(table, names)).any():
            roles["propensity"] = names
            table.notes.append(f"{owner(names[0])} is read as every action's probability")
            return


def listed_count(table: Table, names: list[str]) -> int:
    """The length of the lists of probabilities, or 0 if they are not lists."""
    return len(names) if len(names) > 1 and owner(names[0]) in table.vectors else 0


def read(table: Table, names: list[str], chosen: Choices, closing: Any) -> Any:
    """The logarithms of probabilities, or of densities for continuous actions; NaN where blank."""
    name = names[0]
    if len(names) > 1:
        values = _of_the_chosen(table, names, chosen)
    else:
        values = cells.numbers(table, name)
        if isinstance(chosen.space, Discrete):
            why = "but a propensity is a probability in (0, 1], and not a logarithm or a percentage"
            table.refuse(name, (values <= 0) | (values > 1), why)
        table.refuse(name, values <= 0, "but the density of a continuous action is above 0")
    if np.isnan(values).all():
        table.notes.append(f"{name} is blank in every row, so it has no propensities")
        return None
    if (blank := np.isnan(values) & ~closing).any():
        table.warnings.append(
            f"{table.cell(name, blank.argmax())} ({blank.sum():,} of {table.rows:,} rows); they "
            "can be learned from, but off-policy estimates need every row's propensity"
        )
    return np.log(values).astype(np.float32)


def untried(table: Table, names: list[str], chosen: Choices) -> NDArray[np.bool_] | None:
    """The possible actions that had a probability of 0, if the table tells of any."""
    if len(names) < 2:
        return None
    matrix = _matrix(table, names)
    chances = np.pad(matrix, [(0, 0), (0, 1)])[:, _columns(table, names, chosen)]
    found = ~(chances > 0) & ~np.isnan(matrix).all(axis=1, keepdims=True)
    found &= True if chosen.mask is None else chosen.mask
    return found if found.any() else None


def _columns(table: Table, names: list[str], chosen: Choices) -> NDArray[np.int64]:
    """Which of these has each action's probability, or −1."""
    space, name = chosen.space, owner(names[0])
    if not isinstance(space, Discrete):
        raise ValueError(f"{name} has several entries, but the actions are continuous; {_WAY_OUT}")
    labels = list(labels_of(space))
    if not listed_count(table, names):
        # The keys of a map; or of columns such as p_mail and p_call, what follows their prefix.
        starts = (names[0][: found.end()] for found in re.finditer("_", names[0]))
        prefix = max((x for x in starts if all(n.startswith(x) for n in names)), default="")
        keys = respelled([key.removeprefix(prefix) for key in features.keyed(names)], labels)
        places = {key: i for i, key in enumerate(keys)}
        if missing := [
            x for x in map(labels.__getitem__, np.unique(chosen.index)) if x not in places
        ]:
            raise ValueError(f"{name} has no entry for {listed(missing)}; {_WAY_OUT}")
        return np.array([places.get(label, -1) for label in labels])
    if len(names) != space.n or not chosen.is_ordered:
        raise ValueError(
            f"{name} lists {len(names)} probabilities, and the actions are {listed(labels)}; list "
            f'the actions in the same order, as in actions=["left", "right"], or {_WAY_OUT}'
        )
    return np.arange(space.n)


def _of_the_chosen(table: Table, names: list[str], chosen: Choices) -> NDArray[np.float64]:
    column, matrix = _columns(table, names, chosen)[chosen.index], _matrix(table, names)
    assert isinstance(chosen.space, Discrete)
    name, labels = owner(names[0]), labels_of(chosen.space)
    if (row := columns.first(_unsummed(matrix))) is not None:
        raise ValueError(
            f"{name} has {listed([f'{x:g}' for x in matrix[row]])} at {table.at(row)}, but every "
            f"action's probabilities are at least 0, and add up to 1; {_WAY_OUT}"
        )
    values = np.minimum(matrix[np.arange(table.rows), column], 1)
    if (row := columns.first(~(values > 0) & ~np.isnan(matrix).all(axis=1))) is not None:
        raise ValueError(
            f"{name} gives no probability to {labels[chosen.index[row]]} at {table.at(row)}, "
            "though it was taken"
        )
    return values


def _matrix(table: Table, names: list[str]) -> NDArray[np.float64]:
    return np.stack([cells.numbers(table, name) for name in names], axis=1)


def _unsummed(matrix: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The rows that are neither blank nor a distribution."""
    is_off = np.abs(np.nansum(matrix, axis=1) - 1) > min(_ROUNDING * matrix.shape[1], 0.1) + 1e-6
    return (is_off & ~np.isnan(matrix).all(axis=1)) | (matrix < 0).any(axis=1)
