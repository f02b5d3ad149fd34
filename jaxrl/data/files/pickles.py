"""Pickled lists of episode dicts, as Decision Transformer's code and course code save them."""

import collections
import pathlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.data import columns
from jaxrl.data.episodes import Endings, Episodes
from jaxrl.data.files import fields, memory, unpickler

_FLAGS = {"done", "terminated", "truncated"}
_NAMES = {name for names in fields.NAMES.values() for name in names}


def read(path: pathlib.Path, endings: Endings | None) -> Episodes:
    """Reads a list of episodes, or one dict of flat arrays."""
    memory.check_fits({"the pickle": path.stat().st_size})
    with path.open("rb") as file:
        contents = unpickler.items(unpickler.load(file))
    unpickler.check_expansion(path.stat().st_size, needed := _bytes_read(contents))
    memory.check_fits({"the pickle": needed})
    if isinstance(contents, dict):
        keys, others = fields.recognise(contents)
        values = {key: _column(contents[key]) for key in keys.values()}
        return fields.noting(fields.from_flat(keys, values, endings), others)
    if not isinstance(contents, list | tuple) or not contents:
        raise ValueError("its layout is unknown: a pickle must hold a list of episode dicts")

    episodes: list[dict[str, Any]] = []
    unread = set()
    contents = list(reversed(contents))
    while contents:  # Each episode's stored arrays are let go as soon as they are converted.
        try:
            episode, keys, others = _episode(contents.pop())
            if episodes:
                _check_alike(episode, episodes[0])
        except ValueError as error:
            raise ValueError(f"episode {len(episodes)}: {error}") from None
        episodes.append(episode)
        unread.update(others)
    lengths = np.array([columns.count(episode["observation"]) for episode in episodes])
    joined = {name: columns.join([e.pop(name) for e in episodes]) for name in list(episodes[0])}
    final = joined.pop("final_observation", None)
    return fields.noting(fields.from_fields(keys, joined, lengths, final), unread)


def _bytes_read(contents: Any) -> int:
    """What the fields with known names would take. Any others are left as they are."""
    by_name: dict[Any, list[Any]] = collections.defaultdict(list)
    episodes = contents if isinstance(contents, list | tuple) else [contents]
    counts = collections.Counter(map(id, episodes))
    for episode in {id(x): x for x in episodes if isinstance(x, dict)}.values():
        for key, value in episode.items():
            if str(key).lower() in _NAMES:
                by_name[key] += [value] * counts[id(episode)]
    return sum(map(unpickler.bytes_in, by_name.values()))


def _episode(stored: Any) -> tuple[dict[str, Any], dict[str, str], list[str]]:
    if not isinstance(stored, dict):
        raise ValueError("its layout is unknown: an episode must be a dict of arrays")
    keys, others = fields.recognise(key for key, value in stored.items() if value is not None)
    values = {key: _column(stored[key]) for key in keys.values()}
    if fields.has_closing_rows(keys):
        _drop_closing_row(keys, values)
    name = keys.pop("observation")
    # A flag may be one boolean for the whole episode.
    whole = {
        f: values[k]
        for f, k in keys.items()
        if f in _FLAGS and isinstance(values[k], bool | np.bool_)
    }
    read = fields.checked({f: key for f, key in keys.items() if f not in whole}, values)
    observation = columns.read(name, values[name])
    rows = columns.count(observation)
    steps = columns.count(read) if read else rows
    if not steps:
        raise ValueError("it has no steps")
    if rows == steps + 1 and "next_observation" not in read:
        read["final_observation"] = jax.tree.map(lambda x: x[-1:], observation)
        observation = jax.tree.map(lambda x: x[:-1], observation)
    elif rows != steps:
        raise ValueError(f"{name} has {rows:,} rows, but {keys[next(iter(read))]} has {steps:,}")
    read |= {field: (np.arange(steps) == steps - 1) & flag for field, flag in whole.items()}
    for field in read.keys() & _FLAGS:
        if (row := columns.first(read[field][:-1])) is not None:
            raise ValueError(f"{keys[field]} is true at row {row}, before the last of {steps:,}")
    if "reward" in read:
        read["reward"] = read["reward"].astype(np.float32, copy=False)
    return read | {"observation": observation}, keys, others


def _drop_closing_row(keys: dict[str, str], values: dict[str, Any]) -> None:
    """Leaves an episode one more observation than steps, and one value of each flag."""
    for field in keys.keys() & {"start", "last"}:
        del keys[field]
    for field, key in keys.items():
        if field in _FLAGS:
            values[key] = np.any(values[key])
        elif field != "observation":
            column = values[key] if isinstance(values[key], list) else np.asarray(values[key])
            if field == "reward":
                fields.check_unpaid(key, column, np.arange(len(column))[-1:])
            values[key] = column[:-1]


def _column(value: Any) -> Any:
    """Makes a list of dicts, one for each step, into a dict of lists."""
    value = unpickler.items(value)
    if isinstance(value, Mapping):
        return {key: _column(part) for key, part in value.items()}
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        for row, step in enumerate(value):
            if not isinstance(step, Mapping) or step.keys() != value[0].keys():
                raise ValueError(
                    f"row {row} of a list of dicts lacks row 0's keys, {list(value[0])}"
                )
        return {key: _column([step[key] for step in value]) for key in value[0]}
    if isinstance(value, list | tuple):  # NumPy would not convert stand-ins of no axes in a list.
        return [np.asarray(row) if hasattr(row, "__array__") else row for row in value]
    return value


def _check_alike(episode: dict[str, Any], first: dict[str, Any]) -> None:
    for field in sorted(episode.keys() | first.keys()):
        own, wanted = (columns.form(e.get(field)) or "missing" for e in (episode, first))
        if own != wanted:
            raise ValueError(f"its {field} is {own} in each row, but episode 0's is {wanted}")
