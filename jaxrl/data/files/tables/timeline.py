"""From a table's rows, in any order, to episodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.data import labels
from jaxrl.data.episodes import Episodes, build
from jaxrl.data.files import fields
from jaxrl.data.files.tables import (
    ambiguities,
    candidates,
    cells,
    choices,
    closing_rows,
    features,
    items,
    nested_values,
    propensities,
    roles,
    row_order,
    sources,
    suspects,
)
from jaxrl.data.files.tables.roles import ColumnMapping, Roles
from jaxrl.data.files.tables.table import Table, owner
from jaxrl.data.steps import UNKNOWN, UNTRIED, gather
from jaxrl.data.table_rows import TableRows
from jaxrl.spaces import Candidates, Discrete, Items, Spec, labels_of, listed
from jaxrl.types import Transition

_FLAGS = ("terminated", "truncated", "done")


def read(
    source: Any,
    mapping: ColumnMapping,
    actions: Sequence[Any] | None,
    action_features: Any = None,
    *,
    has_env: bool,
) -> Episodes:
    """Reads a file, a list of files or a DataFrame. See `jaxrl.data.load`."""
    table = sources.read(source, mapping)
    found, spare, flags, closes, order = ordered(table, mapping, actions, has_env=has_env)
    closing_rows.fill(table, found, order, closes)
    successors = order.successors
    goes_on = (successors >= 0) & ~closes[successors]
    if candidates.are_in(table, found):
        if actions is not None or action_features is not None:
            raise ValueError("its rows list candidates, so it takes no actions or action_features")
        chosen = candidates.read(table, found, successors, closes)
    else:
        described = None if action_features is None else _items(table, found, action_features)
        known = labels_of(described) if described and actions is None else actions
        count = propensities.listed_count(table, found["propensity"])
        chosen = choices.read(table, found, mapping, known, closes, count, has_env=has_env)
        choices.fill_unrecorded(chosen, successors, goes_on)
        if described:
            assert isinstance(chosen.space, Discrete)
            chosen.space = items.in_order(described, chosen.space)
    space, observation, following = features.read(table, found)
    own = Spec(space, chosen.space)
    told, exact = features.as_written(table, found, space, observation)
    remembered = {
        "features": told,
        "exact": exact,
        "candidates": chosen.id_codes,
        "ids": chosen.ids,
    }
    if isinstance(chosen.space, Candidates):
        space = chosen.space._beside(space)
        observation, following = candidates.observations(chosen, observation, following)

    for role, flag in flags.items():
        table.refuse(found[role][0], flag & goes_on, "but its episode goes on")
    if chosen.next_mask is not None and (is_empty := ~chosen.next_mask.any(axis=1) & ~closes).any():
        flags.setdefault("done", is_empty)

    given: dict[str, Any] = {
        "action": chosen.action,
        "extras": _extras(table, found, order.gaps, goes_on),
    }
    if found["reward"]:
        given["reward"] = cells.required(table, found["reward"][0])
    if found["propensity"]:
        given["log_prob"] = propensities.read(table, found["propensity"], chosen, closes)
        if (untried := propensities.untried(table, found["propensity"], chosen)) is not None:
            given["extras"] = (given["extras"] or {}) | {UNTRIED: untried}
    cells.check_marks(table)

    rows = Transition(observation=observation, next_observation=following, terminated=None, **given)
    rows = gather(rows.replace(mask=chosen.mask, next_mask=chosen.next_mask), order.rows)
    flags = {role: flag[order.rows] for role, flag in flags.items()}
    if order.lengths.max() == 1 and flags.keys() <= {"done"}:  # A bandit log.
        flags = {"terminated": flags.get("done", np.ones(table.rows, bool))}
    rows = _with_masks(rows, order.ends, is_needed=isinstance(chosen.space, Candidates))
    rows, lengths, flags = closing_rows.fold(rows, order.lengths, flags, closes[order.rows])
    is_unordered = not chosen.is_ordered and labels.need_order(chosen.space)
    spec = Spec(space, chosen.space, masked=rows.mask is not None, _is_unordered=is_unordered)
    data = _episodes(rows, lengths, spec, flags)

    are_listed = actions is not None or action_features is not None
    doubts = [
        *ambiguities.about_labels(own, found["categorical"], has_actions=are_listed),
        *suspects.doubts(table, spare, found, order, chosen),
    ]
    if doubts:
        raise ValueError(".\n".join(doubts))
    table.warnings += ambiguities.about_unread(table, spare, found, mapping)
    data = data._replace(_inferred=True, _notes=tuple(table.notes), _warnings=tuple(table.warnings))
    places = order.rows[~closes[order.rows]]
    whole = TableRows.of(np.arange(table.rows), table.rows, table.index, **remembered)
    data = data._replace(_table=whole.select(places))
    read = {name for names in found.values() for name in names}
    return fields.noting(data, set(map(owner, table.columns.keys() - read)))


def ordered(
    table: Table, mapping: ColumnMapping, actions: Sequence[Any] | None, *, has_env: bool
) -> tuple[Roles, list[str], dict[str, Any], NDArray[np.bool_], row_order.Order]:
    """A table's roles, its spare columns, its flags, its closing rows, and its rows' order."""
    if not table.rows:
        raise ValueError("it has no rows")
    nested_values.unnest(table, mapping, keeps_header=has_env)
    found, spare = _roles(table, mapping)
    flags = {role: cells.flags(table, found[role][0]) for role in _FLAGS if found[role]}
    closes = closing_rows.find(table, found, actions)
    if _is_rlds(table, found):
        closes = closes | cells.flags(table, "is_last")
        flags.setdefault("terminated", np.zeros(table.rows, bool))
        flags.setdefault("truncated", closes & ~flags["terminated"])
        found |= {role: found[role] or ["is_last"] for role in flags}
    return found, spare, flags, closes, row_order.read(table, found, mapping, flags, closes)


def _items(table: Table, found: Roles, action_features: Any) -> Items:
    if isinstance(action_features, Items):  # Those of a saved run.
        return action_features
    if len(found["action"]) > 1:
        raise ValueError(f"action_features needs one column of actions, not {found['action']}")
    (name,) = found["action"]
    described, unread = items.read(action_features, name)
    table.notes += [f"of action_features, these are not read: {listed(unread)}"] * bool(unread)
    codes, logged = cells.labels(table, name)
    is_lacking = np.append(described._positions(logged) < 0, False)[codes]
    table.refuse(name, is_lacking, "which has no row in action_features")
    return described


def _roles(table: Table, mapping: ColumnMapping) -> tuple[Roles, list[str]]:
    """The columns of each role, and those that were tried as features for want of another."""
    found = roles.assign(list(table.columns), mapping)
    propensities.find(table, found, mapping)
    if _is_rlds(table, found) and "features" not in mapping:
        table.columns.pop("discount", None)  # It tells how the step ended.
    spare = features.choose(table, found, mapping)
    needed = [name for role in ("action", "propensity", "features") for name in found[role]]
    nested_values.check_whole(
        table, needed + [name for name in spare if roles.is_known(mapping, name)]
    )
    return found, spare


def _is_rlds(table: Table, found: Roles) -> bool:
    """Whether `is_last` marks closing rows, as in RLDS."""
    has_role = any("is_last" in names for names in found.values())
    return "is_last" in table.columns and not has_role and not found["next_features"]


def _extras(table: Table, found: Roles, gaps: Any, goes_on: NDArray[np.bool_]) -> Any:
    extras = {}
    if found["time_diff"]:
        (name,) = found["time_diff"]
        gaps = cells.numbers(table, name)
        table.refuse(name, ~(gaps > 0) & goes_on, "but time passes between an episode's rows")
        gaps = np.where(gaps > 0, gaps, 1)
    if gaps is not None:
        extras["time_diff"] = gaps
    if metrics := features.keyed(found["metrics"]):
        extras["metrics"] = {k: np.nan_to_num(cells.numbers(table, n)) for k, n in metrics.items()}
    return extras or None


def _with_masks(rows: Transition, ends: NDArray[np.int64], *, is_needed: bool) -> Transition:
    """Both masks, each from the other if need be; or neither, if all was always possible."""
    mask, next_mask = rows.mask, rows.next_mask
    if mask is None and next_mask is None:
        return rows
    if next_mask is None:
        next_mask = np.roll(mask, -1, axis=0)
        next_mask[ends] = True
    if mask is None:
        mask = np.roll(next_mask, 1, axis=0)
        mask[(ends + 1) % len(mask)] = True
    next_mask = next_mask | ~next_mask.any(axis=1, keepdims=True)
    if mask.all() and next_mask.all() and not is_needed:
        mask = next_mask = None
    return rows.replace(mask=mask, next_mask=next_mask)


def _episodes(
    rows: Transition, lengths: NDArray[np.int64], spec: Spec, flags: dict[str, Any]
) -> Episodes:
    ends, done = np.cumsum(lengths) - 1, flags.pop("done", None)
    if done is not None and "truncated" in flags:
        flags.setdefault("terminated", done & ~flags["truncated"])

    unknown = np.zeros(len(rows.action), bool)
    if rows.next_observation is not None:
        unknown = np.isnan(rows.next_observation).all(axis=1)
        inner = np.setdiff1d(np.flatnonzero(unknown), ends)
        rows.next_observation[inner] = rows.observation[inner + 1]
    data = build(rows.replace(**{"terminated": None} | flags), lengths, spec=spec)
    if unknown[ends].any():
        link = data._steps.link.copy()
        link[ends[unknown[ends]]] = UNKNOWN
        data = data._replace(_steps=data._steps.replace(link=link).select(np.arange(len(link))))
    return data if done is None or "terminated" in flags else fields.with_done(data, done[ends])
