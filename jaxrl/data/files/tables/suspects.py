"""Columns that would be features for want of another role, though they seem to be something else.

They are known by their values. A policy would learn from an id's noise or an outcome's leak.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from jaxrl.data.files.tables import cells, roles
from jaxrl.data.files.tables.choices import Choices
from jaxrl.data.files.tables.features import ENUM_VALUES, MAX_LABELS
from jaxrl.data.files.tables.roles import Roles
from jaxrl.data.files.tables.row_order import Order
from jaxrl.data.files.tables.table import Table, owner
from jaxrl.spaces import Discrete

_COUNTER = re.compile(r"t|(.*_)?(time_?)?(steps?|frames?|ticks?|iter|iteration)(_.*)?")
_ID = re.compile(r"(.*_)?(uu|gu)?id")
# In fewer rows than this, or fewer episodes, a pattern may be chance.
_FEWEST_ROWS, _FEWEST_EPISODES = 20, 10
_MOST_SHOWN = 12

Floats = NDArray[np.float64]
# Some columns; what is wrong with them as features; and the role that each may have.
Suspicion = tuple[list[str], str, dict[str, str]]


def doubts(
    table: Table, spare: list[str], found: Roles, order: Order, chosen: Choices
) -> Iterator[str]:
    """A sentence on each, and then the mapping that leaves them all out."""
    names = [x for x in spare if x in found["features"] and x not in found["categorical"]]
    numbers = {x: cells.numbers(table, x) for x in names if _is_number(table, x)}
    suspects: set[str] = set()
    mapping: dict[str, Any] = {}
    for columns, why, likely in (
        *_hidden_episodes(table, names, numbers, found, order),
        *_counters(numbers, found, order),
        *_ids(table, names, numbers, order),
        *_probabilities(table, numbers, chosen),
        *_outcomes(table, numbers, found, order),
        *_misnamed(table, names),
    ):
        if not suspects.issuperset(columns):
            suspects.update(columns)
            mapping = {role: x for role, x in likely.items() if not found[role]} | mapping
            yield why
    if suspects:
        kept = [x for x in found["features"] if x not in suspects]
        kept = list(dict.fromkeys(owner(x) if owner(x) in table.vectors else x for x in kept))
        mapping["features"] = kept[:_MOST_SHOWN] + ["…"] * (len(kept) > _MOST_SHOWN)
        yield (
            f"If so, give columns={json.dumps(mapping, ensure_ascii=False)}. To keep one as a "
            "feature, list it there too"
        )


def check_episodes(table: Table, spare: list[str], found: Roles, order: Order) -> None:
    """Refuses a table that seems to have episodes, though each row would be one."""
    numbers = {
        x: cells.numbers(table, x) for x in spare if x in found["features"] and _is_number(table, x)
    }
    for _, why, likely in _hidden_episodes(table, spare, numbers, found, order):
        raise ValueError(f"{why}. If so, give columns={json.dumps(likely, ensure_ascii=False)}")


def _hidden_episodes(
    table: Table, names: list[str], numbers: dict[str, Floats], found: Roles, order: Order
) -> Iterator[Suspicion]:
    """Where each row would be an episode: an id, and a column that numbers each id's rows."""
    if found["episode"] or order.lengths.max() > 1 or table.rows < _FEWEST_ROWS:
        return
    # Where ids are numbered too, either could count the other. Steps are usually the fewer.
    for step, values in sorted(numbers.items(), key=lambda item: _distinct(table, item[0])):
        if not _are_whole(values) or not 0 < np.ptp(values) < table.rows / 2:
            continue
        place = (values - values.min()).astype(np.int64)
        if (np.diff(counts := np.bincount(place)) > 0).any():
            continue
        for name in (x for x in names if x != step and _distinct(table, x) == counts[0] > 1):
            episode = np.asarray(pc.rank(table.columns[name], tiebreaker="dense"), np.int64)
            is_within = (place < np.bincount(episode)[episode]).all()
            if is_within and len(np.unique(episode * len(counts) + place)) == table.rows:
                why = f"{step} counts steps for each {name}, but each row would be an episode"
                yield [name, step], why, {"episode": name, "step": step}
                return


def _counters(numbers: dict[str, Floats], found: Roles, order: Order) -> Iterator[Suspicion]:
    if found["step"]:
        return
    successors, firsts = order.successors, order.rows[order.ends + 1 - order.lengths]
    for name, values in numbers.items():
        rises = (values[successors] - values)[successors >= 0]
        is_place = len(rises) >= _FEWEST_ROWS and (rises == 1).all() and values[firsts].max() <= 1
        rises = rises if len(rises) else np.diff(values)  # A bandit log's rows follow one another.
        is_even = len(rises) > 1 and rises[0] >= 1 and (rises == rises[0]).all()
        if is_place or (is_even and _COUNTER.fullmatch(name)):
            likely = {"step": name} if order.lengths.max() > 1 else {}
            yield [name], f"{name} counts steps, and would be a feature", likely


def _ids(
    table: Table, names: list[str], numbers: dict[str, Floats], order: Order
) -> Iterator[Suspicion]:
    successors, episodes = order.successors, len(order.lengths)
    for name in names:
        array = table.columns[name]
        if cells.is_code(array) and _distinct(table, name) > MAX_LABELS:
            why = "has leading zeros, but too many values to be labels, so it would be numbers"
            yield [name], f"{name} {why}", {}
        elif name in numbers:
            is_id = _ID.fullmatch(name) and _are_whole(numbers[name])
            if is_id and _distinct(table, name) > ENUM_VALUES:
                why = 'is an id, but would be a feature whose size matters, unless "categorical"'
                yield [name], f"{name} {why}", {}
        elif _distinct(table, name) == episodes >= _FEWEST_EPISODES:
            codes = np.asarray(pc.rank(array, tiebreaker="dense"))
            if (codes[successors] == codes)[successors >= 0].all():
                yield [name], f"{name} names each episode, and would be a feature", {}


def _probabilities(
    table: Table, numbers: dict[str, Floats], chosen: Choices
) -> Iterator[Suspicion]:
    if not isinstance(chosen.space, Discrete) or table.rows < _FEWEST_ROWS:
        return
    for vector in sorted(table.vectors):
        entries = [name for name in numbers if owner(name) == vector]
        if len(entries) == chosen.space.n > 1:
            rows = np.stack([numbers[name] for name in entries], axis=1)
            is_taken = rows[np.arange(table.rows), chosen.index] > 0
            if rows.min() >= 0 and np.allclose(rows.sum(axis=1), 1, atol=0.02) and is_taken.all():
                why = f"{vector} has a probability for each action, and would be features"
                yield entries, why, {"propensity": vector}


def _outcomes(
    table: Table, numbers: dict[str, Floats], found: Roles, order: Order
) -> Iterator[Suspicion]:
    """Columns that hold a row's own reward, or later ones."""
    if not found["reward"] or table.rows < _FEWEST_ROWS:
        return
    reward = np.nan_to_num(cells.numbers(table, found["reward"][0]))[order.rows]
    ends, lengths = order.ends, order.lengths
    totals = np.repeat(np.add.reduceat(reward, ends + 1 - lengths), lengths)
    so_far = totals + (sums := np.cumsum(reward)) - np.repeat(sums[ends], lengths)
    for name, values in numbers.items():
        values = values[order.rows]
        following = np.roll(values, -1)
        following[ends] = 0
        discount = (values - reward) @ following / (following @ following or 1)
        # With a constant reward, the sum so far is only the time.
        known = [totals, *[so_far] * bool(np.ptp(reward))]
        is_to_go = 0 < discount < 1.001 and _agree(values, reward + discount * following)
        if (is_to_go and _agree(values[ends], reward[ends])) or any(
            _agree(values, own) for own in known if np.ptp(own)
        ):
            yield [name], f"{name} adds up rewards, so as a feature it would leak the outcome", {}


def _misnamed(table: Table, names: list[str]) -> Iterator[Suspicion]:
    for name in names:
        if role := roles.resembled(name):
            why = f"{name} would be a feature, though its name suggests the role {role}"
            yield [name], why, {role: name}
        elif name in ("return", "returns"):
            yield [name], f"{name} would be a feature, though its name suggests an outcome", {}


def _agree(values: Floats, others: Floats) -> bool:
    """Whether they are equal, but for a log's rounding."""
    return bool(np.abs(values - others).mean() < 0.005 * (others.std() or np.abs(others).mean()))


def _is_number(table: Table, name: str) -> bool:
    return cells.is_numeric(array := table.columns[name]) and not cells.is_code(array)


def _are_whole(values: Floats) -> bool:
    return bool((values % 1 == 0).all())


def _distinct(table: Table, name: str) -> int:
    return len(table.columns[name].unique())
