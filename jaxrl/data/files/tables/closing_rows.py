"""Closing rows, which have an episode's final observation and no action."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from jaxrl.data.files.tables import cells
from jaxrl.data.files.tables.roles import Roles
from jaxrl.data.files.tables.row_order import Order
from jaxrl.data.files.tables.table import Table, is_text
from jaxrl.data.steps import gather
from jaxrl.types import Transition


def find(table: Table, roles: Roles, actions: Sequence[Any] | None) -> NDArray[np.bool_]:
    """The rows with no action."""
    closing = np.logical_and.reduce([cells.blanks(table, name) for name in roles["action"]])
    array = table.columns[roles["action"][0]]
    if len(roles["action"]) > 1 or not is_text(array) or not closing.any():
        return closing
    # Beside numbers, "none" or a dash may be an action. It is if it is listed, or earns a reward.
    is_listed = pc.is_in(array, pa.array(map(cells.label, actions or ()), array.type))
    may_act = np.asarray(pc.match_substring_regex(array, r"(?i)^(none|\W+)$").fill_null(False))
    is_unpaid = cells.blanks(table, roles["reward"][0]) if roles["reward"] else False
    return np.asarray(closing & ~np.asarray(is_listed) & (~may_act | is_unpaid))


def fill(table: Table, roles: Roles, order: Order, closing: NDArray[np.bool_]) -> None:
    """Checks that they close episodes, and fills them in, so that every row reads as a step."""
    if not closing.any():
        return
    successors, name = order.successors, roles["action"][0]
    firsts = order.rows[order.ends - order.lengths + 1]
    if closing[firsts].all() and order.lengths.max() > 1:
        raise ValueError(
            f"{table.cell(name, firsts[0])}, as in the first row of every episode; a row must have "
            "the action that was taken on seeing its features, so move the actions up by a row"
        )
    wrong = closing & (successors >= 0)
    wrong[firsts] = closing[firsts]
    table.refuse(name, wrong, "but every row needs one, unless it closes an episode")

    # Each closing row repeats the row before.
    source = np.arange(table.rows)
    before = np.flatnonzero((successors >= 0) & closing[successors])
    source[successors[before]] = before
    _take(table, roles["action"] + roles["propensity"], source)
    is_shifted = False
    for name in roles["reward"]:
        reward = cells.numbers(table, name)
        if is_shifted := bool(np.isnan(reward[firsts]).all()) and len(before) == len(firsts):
            table.notes.append("no first row has a reward, so each is the previous action's")
            later = np.where(closing, np.arange(table.rows), successors)
            table.refuse(
                name,
                np.isnan(reward) & np.isin(np.arange(table.rows), later),
                "but every action needs one",
            )
            _take(table, [name, *roles["metrics"]], later)
        else:
            table.refuse(
                name,
                closing & (np.nan_to_num(reward) != 0),
                "but that row has no action to earn it; add it to the row before, or if every "
                "reward is the previous action's, leave each episode's first one blank",
            )
            _take(table, [name], source)
    for name in roles["metrics"] if not is_shifted else ():
        is_lost = closing & (np.nan_to_num(cells.numbers(table, name)) != 0)
        table.refuse(name, is_lost, "but that row has no action; add it to the row before")
    table.notes.append("a last row with no action gives its episode's final observation")


def fold(
    rows: Transition, lengths: NDArray[np.int64], flags: dict[str, Any], closing: NDArray[np.bool_]
) -> tuple[Transition, NDArray[np.int64], dict[str, Any]]:
    """Makes each closing row the outcome of the step before. All are in the episodes' order."""
    if not closing.any():
        return rows, lengths, flags
    lasts, following = np.flatnonzero(closing), rows.next_observation
    if following is None:
        following = np.full_like(rows.observation, np.nan)
    seen = lasts[~np.isnan(rows.observation[lasts]).all(axis=1)]
    following[seen - 1] = rows.observation[seen]
    steps = np.flatnonzero(~closing)
    return (
        gather(rows.replace(next_observation=following), steps),
        lengths - closing[np.cumsum(lengths) - 1],
        {role: (flag | np.roll(flag & closing, -1))[steps] for role, flag in flags.items()},
    )


def _take(table: Table, names: list[str], rows: NDArray[np.int64]) -> None:
    for name in names:
        table.columns[name] = table.columns[name].take(pa.array(rows))
