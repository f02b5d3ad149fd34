"""From a table's rows, in any order, to episodes."""

import functools
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from jaxrl.data import columns
from jaxrl.data.episodes import SORTED, Episodes, build
from jaxrl.data.files import fields
from jaxrl.data.files.tables import cells, choices, features, json_lines, roles, sources
from jaxrl.data.files.tables.table import Table, check_cells, flatten, is_list, is_text
from jaxrl.data.steps import UNKNOWN, gather
from jaxrl.spaces import Discrete, Features, Spec, listed, plain_name
from jaxrl.types import Transition

Roles = dict[str, list[str]]

_NO_EPISODES = 'there is no episode column; name one, as in columns={"episode": "session"}'
_FLAGS = ("terminated", "truncated", "done")


def read(source: Any, mapping: roles.ColumnMapping, actions: Sequence[Any] | None) -> Episodes:
    """Reads a file or a DataFrame. See `jaxrl.data.load`."""
    if isinstance(source, pathlib.Path):
        table = sources.from_file(source, functools.partial(roles.is_known, mapping))
    else:
        table = sources.from_frame(source)
    if not table.rows:
        raise ValueError("it has no rows")
    _unnest(table, mapping)
    found = roles.assign(list(table.columns), mapping)
    notes = features.choose(table, found, mapping)

    asked, name = mapping.get("action", ""), found["action"][0]
    is_vector = not isinstance(asked, str) or ("." in name and name != plain_name(asked))
    chosen = choices.read(table, found, actions, is_vector)
    space, observation, following = features.read(table, found)
    flags = {role: cells.flags(table, found[role][0]) for role in _FLAGS if found[role]}
    order, lengths, gaps = _order(table, found, mapping, flags, notes)
    notes += [SORTED] * bool((np.diff(order) < 0).any())
    ends = np.cumsum(lengths) - 1
    goes_on = np.ones(table.rows, bool)
    goes_on[order[ends]] = False

    for role, flag in flags.items():
        table.refuse(found[role][0], flag & goes_on, "but its episode goes on")
    if chosen.next_mask is not None:
        is_empty = ~chosen.next_mask.any(axis=1)
        table.refuse(
            found["possible_next_actions"][0], is_empty & goes_on, "but its episode goes on"
        )
        if is_empty.any():
            flags.setdefault("done", is_empty)

    given: dict[str, Any] = {
        "action": chosen.action,
        "extras": _extras(table, found, gaps, goes_on),
    }
    if found["reward"]:
        given["reward"] = cells.required(table, found["reward"][0])
    if found["propensity"]:
        given["log_prob"] = choices.log_propensities(table, found["propensity"][0], chosen.space)
    cells.check_marks(table)

    rows = Transition(observation=observation, next_observation=following, terminated=None, **given)
    rows = gather(rows.replace(mask=chosen.mask, next_mask=chosen.next_mask), order)
    rows = _with_masks(rows, ends)
    spec = Spec(space, chosen.space, masked=rows.mask is not None)
    data = _episodes(rows, lengths, spec, {role: flag[order] for role, flag in flags.items()})

    read = {name for names in found.values() for name in names}
    unread = {name.partition(".")[0] for name in table.columns.keys() - read}
    data = data._replace(_inferred=True, _notes=tuple(notes), _doubts=tuple(_odd_labels(spec)))
    return fields.noting(data, unread)


def _unnest(table: Table, mapping: roles.ColumnMapping) -> None:
    """Parses the cells that hold maps or lists, and gives each entry of a vector its own column."""
    for name, array in list(table.columns.items()):
        if not is_text(array):
            continue
        is_nested = pc.match_substring_regex(array, r"(?s)^[\[{].*[\]}]$")
        if is_nested.true_count:
            array = cells.without_missing(array)
            if is_nested.true_count == len(array) - array.null_count:
                table.columns[name] = array
                json_lines.expand(table, name)
    listings = [plain_name(mapping.get(role)) for role in mapping if role.startswith("possible")]
    named: list[tuple[str, Any]] = []
    for name, array in table.columns.items():
        if is_list(array) and not name.startswith("possible") and name not in listings:
            entries, lengths = cells.lists(table, name)
            if len(widths := np.unique(lengths[lengths > 0])) == 1:
                check_cells(table.rows, len(table.columns) + widths[0])
                starts = np.cumsum(lengths) - lengths
                places = (pa.array(starts + i, mask=lengths == 0) for i in range(widths[0]))
                named += flatten(
                    (f"{name}.{i}", entries.take(p)) for i, p in enumerate(places)
                ).items()
                continue
        named.append((name, array))

    # A map has no order, so its keys are sorted. A blank column beside a map stands for no entries.
    firsts: dict[str, int] = {}
    for name, _ in named:
        firsts.setdefault(name.partition(".")[0], len(firsts))
    maps = {name.partition(".")[0] for name, _ in named if "." in name}
    named.sort(key=lambda item: (firsts[item[0].partition(".")[0]], cells.natural(item[0])))
    table.columns = {n: a for n, a in named if n not in maps or a.null_count < len(a)}
    for name in maps & table.columns.keys():
        if not roles.NEVER_FEATURES.fullmatch(name):
            table.refuse(name, table.columns[name].is_valid(), "but other rows have a map there")


def _order(
    table: Table, found: Roles, mapping: Any, flags: dict[str, Any], notes: list[str]
) -> tuple[NDArray[np.int64], NDArray[np.int64], Any]:
    """The rows by episode and step; the episodes' lengths; and each row's gap to its successor."""
    if found["episode"]:
        episode = _ids(table, found["episode"][0])
    elif flags:
        ended = np.logical_or.reduce(list(flags.values()))
        episode = np.cumsum(ended) - ended
        notes.append("it has no episode column, so its rows are taken in order, and split at flags")
    elif found["step"]:
        raise ValueError(
            f"it has the steps {found['step'][0]}, but {_NO_EPISODES}, or for a bandit log give "
            'columns={"step": None}'
        )
    else:
        episode = np.arange(table.rows)
        if "episode" not in mapping:
            notes.append("it has no episode column, so each row is an episode, as in a bandit log")
    lengths = np.bincount(episode)
    if not found["step"]:
        if found["episode"] and "step" not in mapping:
            notes.append("it has no step column, so each episode's rows are taken in order")
        return np.argsort(episode, kind="stable"), lengths, None

    (name,) = found["step"]
    step, unit = cells.positions(table, name)
    if not found["episode"]:
        falls = np.append(False, (np.diff(episode) == 0) & (np.diff(step) <= 0))
        table.refuse(name, falls, f"which does not follow the row before, and {_NO_EPISODES}")
    order = np.lexsort((step, episode))
    within, steps = np.diff(episode[order]) == 0, np.diff(step[order])
    if (i := columns.first(within & (steps == 0))) is not None:
        key = "".join(f" with {n} {table.columns[n][order[i]].as_py()!r}" for n in found["episode"])
        raise ValueError(
            f"{table.cell(name, order[i + 1])}, and also at {table.at(order[i])}, in the same "
            f"episode{key}; remove the duplicate"
        )
    gaps = np.ones(table.rows)
    gaps[order[:-1]] = np.where(within, steps / unit, 1)
    return order, lengths, gaps


def _ids(table: Table, name: str) -> NDArray[np.int64]:
    """Each row's episode, numbered in the order of the ids. Ids are compared exactly."""
    array = table.columns[name]
    table.refuse(name, array.is_null(nan_is_null=True), "but every row needs one")
    if is_list(array):
        table.refuse(name, array.is_valid(), "which is not an id")
    if is_text(array):  # Shorter ones first, so that numbers sort alike as text and as integers.
        table.refuse(name, cells.without_missing(array).is_null(), "but every row needs an id")
        array = array.dictionary_encode()
        keys = pa.table({"length": pc.utf8_length(array.dictionary), "id": array.dictionary})
        order = pc.sort_indices(keys, [("length", "ascending"), ("id", "ascending")])
        return np.argsort(np.asarray(order))[np.asarray(array.indices)]
    return np.asarray(pc.rank(array, tiebreaker="dense"), np.int64) - 1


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


def _with_masks(rows: Transition, ends: NDArray[np.int64]) -> Transition:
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
    if mask.all() and next_mask.all():
        mask = next_mask = None
    return rows.replace(mask=mask, next_mask=next_mask)


def _episodes(
    rows: Transition, lengths: NDArray[np.int64], spec: Spec, flags: dict[str, Any]
) -> Episodes:
    ends, done = np.cumsum(lengths) - 1, flags.pop("done", None)
    if done is not None and "truncated" in flags:
        flags.setdefault("terminated", done & ~flags["truncated"])
    elif lengths.max() == 1 and not flags:
        flags["terminated"] = np.ones(len(lengths), bool) if done is None else done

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


def _odd_labels(spec: Spec) -> list[str]:
    """Doubts about labels that differ only in case, and about actions that may be blanks."""
    assert isinstance(spec.observation, Features)
    names = spec.action.names if isinstance(spec.action, Discrete) else None
    doubts = [
        f"{name} is read as the name of an action, and not as a blank"
        for name in names or ()
        if name.casefold() in ("na", "n/a", "#n/a", "<na>", "nan", "null")
    ]
    for name, labels in {**spec.observation.categories, "action": names or ()}.items():
        folded = [label.casefold() for label in labels]
        if len(set(folded)) < len(folded):
            twins = [x for x in labels if folded.count(x.casefold()) > 1]
            doubts.append(f"{name} has labels that differ only in case, {listed(twins, 4)}")
    return doubts
