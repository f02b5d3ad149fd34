"""A table of rows that await a decision: their features, and what is possible in each."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrl.data.files.tables import candidates, cells, choices, features, nested_values, roles
from jaxrl.data.files.tables.table import Table, check_cells
from jaxrl.spaces import Candidates, Discrete, Spec, listed, own_features

_ROLE = "possible_actions"


class Rows(NamedTuple):
    """What a policy needs of such a table.

    Attributes:
        action: The actions' space, which has as many candidates as the longest list.
        ids: Each row's candidates' names, if they have any.
    """

    observation: NDArray[np.float32]
    mask: Any
    action: Any
    ids: Any


def read(table: Table, spec: Spec, mapping: roles.ColumnMapping) -> Rows:
    """Reads a table in a policy's spaces. Of `mapping`, only the possible actions count."""
    mapping = {role: given for role, given in mapping.items() if role == _ROLE}
    nested_values.unnest(table, mapping, keeps_header=False)
    space, action, mask, ids = own_features(spec.observation, spec.action), spec.action, None, None
    observation, names = (
        features.as_in(table, space),
        roles.columns_of(_ROLE, table.columns, mapping),
    )
    if not names and (isinstance(action, Candidates) or (spec.masked and _ROLE not in mapping)):
        way = ", or None if all are possible" * (not isinstance(action, Candidates))
        raise ValueError(
            f"the policy needs each row's {_ROLE}, and it has {listed(list(table.columns))}; name "
            f'their column, as in columns={{"{_ROLE}": "allowed"}}{way}'
        )
    if isinstance(action, Candidates):
        offered = candidates.Listed.of(table, names[0])
        table.refuse(names[0], offered.lengths == 0, "but every row needs a candidate")
        action = dataclasses.replace(action, n=int(offered.lengths.max(initial=action.n)))
        check_cells(table.rows, action._width)
        places, values = offered.places(action.n), features.as_in(offered.entries, action.features)
        mask = places >= 0
        observation = action._joined(observation, np.where(mask[..., None], values[places], np.nan))
        table.warnings += offered.entries.warnings
        if (key := offered.entries.columns.get(f"{candidates.NAME}.{action.key}")) is not None:
            ids = np.array(key.to_pylist(), object)[places]
    elif names and isinstance(action, Discrete):
        mask = choices.possible(table, names, action)
    cells.check_marks(table)
    return Rows(observation, mask, action, ids)
