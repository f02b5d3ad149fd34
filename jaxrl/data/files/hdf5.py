"""HDF5 files: D4RL's layout, with a flat array for each field, and d3rlpy's two."""

import collections
import pathlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxrl._helpers.extras import need
from jaxrl.data import columns
from jaxrl.data.episodes import Episodes
from jaxrl.data.files import fields, memory

# d3rlpy 2 has arrays for each episode, and for each part of an observation that is a tuple.
_OF_AN_EPISODE = re.compile(r"(observations|actions|rewards|terminated)_(\d+)(?:_(\d+))?")


def open_file(path: pathlib.Path) -> Any:
    """An `h5py.File`, for reading."""
    h5py = need("h5py", "HDF5 files", "hdf5")
    try:
        return h5py.File(path, "r")
    except OSError as error:
        raise ValueError(f"it is truncated or damaged: {error}") from None


def read(path: pathlib.Path, time_limit: int | None) -> Episodes:
    """Reads the fields that it knows. A group is read as a dict."""
    with open_file(path) as file:
        if "num_episodes" in file and "observations" not in file:
            return _read_episodes(file)
        keys, others = fields.recognise(file)
        _check_fits(file, keys.values())
        values: Any = _Values(file)
        if "discrete_action" in others and "action" in keys:  # d3rlpy 1
            others = [key for key in others if key not in ("discrete_action", "version")]
            values = {key: values[key] for key in keys.values()}
            values[keys["action"]] = _typed(file, values[keys["action"]])
        return fields.noting(fields.from_flat(keys, values, time_limit), others)


def arrays(group: Any, key: str) -> Iterator[Any]:
    """The datasets at or below a key, unread. One whose data is in another file is refused."""
    import h5py

    name = f"{group.name}/{key}".lstrip("/")
    is_link = isinstance(group.get(key, getlink=True), h5py.ExternalLink)
    node = None if is_link else group[key]
    if isinstance(node, h5py.Group):
        for inner in node:
            yield from arrays(node, inner)
    elif node is None or node.external or node.is_virtual:
        raise ValueError(f"{name} refers to another file, which is not followed")
    else:
        yield node


def _check_fits(file: Any, keys: Iterable[str]) -> None:
    declared: collections.Counter[str] = collections.Counter()
    for key in keys:
        for array in arrays(file, key):
            declared[re.sub(r"(_\d+)+$", "", key)] += memory.bytes_of(array.shape, array.dtype)
    memory.check_fits(declared)


def _typed(file: Any, action: Any) -> Any:
    """Actions as integers or as floats, as the file's `discrete_action` says."""
    _check_fits(file, ["discrete_action"])
    action = columns.read("actions", columns.numbers("actions", action))
    if not np.all(_Values(file)["discrete_action"]):
        return action.astype(np.float32)
    return action if (action % 1).any() else action.astype(np.int32)


def _read_episodes(file: Any) -> Episodes:
    """d3rlpy 2's layout. An episode that did not terminate met a time limit."""
    found = {key: match for key in file if (match := _OF_AN_EPISODE.fullmatch(key))}
    _check_fits(file, ["num_episodes", *found])
    values = _Values(file)
    stored: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    for key in sorted(found, key=lambda key: int(found[key][3] or 0)):
        name, number, part = found[key].groups()
        episode = stored[int(number)]
        episode[name] = values[key] if part is None else (*episode.get(name, ()), values[key])
    if not stored or not np.array_equal(values["num_episodes"], len(stored)):
        raise ValueError(
            f"num_episodes is {values['num_episodes']}, but it has arrays such as observations_0 "
            f"for {len(stored):,}"
        )
    keys = {"observation": "observations", "action": "actions", "reward": "rewards"}
    episodes: list[dict[str, Any]] = []
    for number in range(len(stored)):
        try:
            episode = stored.pop(number, {})
            if missing := {*keys.values(), "terminated"} - episode.keys():
                raise ValueError(f"it has no {min(missing)}_{number}")
            read = fields.checked(keys, episode)
            read["terminated"] = np.zeros(len(read["reward"]), bool)
            read["terminated"][-1:] = np.all(episode["terminated"])
            if episodes and (form := columns.form(read)) != (first := columns.form(episodes[0])):
                raise ValueError(f"it has {form}, but episode 0 has {first}")
        except ValueError as error:
            raise ValueError(f"episode {number}: {error}") from None
        episodes.append(read)
    lengths = np.array([len(episode["reward"]) for episode in episodes])
    data = fields.from_fields(keys, columns.join(episodes), lengths)
    return fields.noting(data, file.keys() - found.keys() - {"num_episodes", "columns", "version"})


class _Values:
    """Reads a field only when it is asked for, so that one at a time is in its stored dtype."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def __getitem__(self, key: str) -> Any:
        node = self._group[key]
        if not hasattr(node, "dtype"):
            return {inner: _Values(node)[inner] for inner in node}
        try:
            return node[()]
        except OSError as error:
            raise ValueError(f"{node.name.lstrip('/')} is damaged: {error}") from None
