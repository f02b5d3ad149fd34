"""HDF5 files: D4RL's layout, with a flat array for each field, and d3rlpy's two."""

import collections
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl._helpers.extras import need
from jaxrl.data import columns
from jaxrl.data.episodes import Endings, Episodes
from jaxrl.data.files import fields, memory, places

_MAGIC = b"\x89HDF\r\n\x1a\n"
_KEYS = {"observation": "observations", "action": "actions", "reward": "rewards"}
# d3rlpy 2 has arrays for each episode, and for each part of an observation that is a tuple.
_OF_AN_EPISODE = re.compile(r"(observations|actions|rewards|terminated)_(\d+)(?:_(\d+))?")


def is_at(path: pathlib.Path) -> bool:
    """Whether it is an HDF5 file."""
    return path.is_file() and places.start_of(path) == _MAGIC


def open_file(path: pathlib.Path) -> Any:
    """An `h5py.File`, for reading."""
    h5py = need("h5py", "HDF5 files", "hdf5")
    try:
        return h5py.File(path, "r")
    except OSError as error:
        raise ValueError(f"it is truncated or damaged: {error}") from None


def read(path: pathlib.Path, endings: Endings | None) -> Episodes:
    """Reads the fields that it knows. A group is read as a dict."""
    with open_file(path) as file:
        if is_by_episode(file):
            return _read_by_episode(file)
        keys, others = fields.recognise(file)
        _check_fits(file, keys.values())
        if "discrete_action" in others and "action" in keys:
            others = [key for key in others if key not in ("discrete_action", "version")]
        values = flat_values(file, keys)
        if has_late_rewards(file):
            return fields.noting(fields.from_closed(keys, values, rewards_are_late=True), others)
        return fields.noting(fields.from_flat(keys, values, endings), others)


def has_late_rewards(file: Any) -> bool:
    """Whether d3rlpy wrote it before 1.0, when a reward was in the row after its action."""
    return "discrete_action" in file and "version" not in file


def is_by_episode(file: Any) -> bool:
    """Whether it has d3rlpy 2's layout, with arrays for each episode."""
    return "num_episodes" in file and "observations" not in file


def flat_values(file: Any, keys: Mapping[str, str], rows: Any = ()) -> Any:
    """By its key, some rows of each field; by default all."""
    values: Any = Values(file, rows)
    if "discrete_action" in file and "action" in keys:  # d3rlpy 1
        values = {key: values[key] for key in keys.values()}
        values[keys["action"]] = _typed(file, values[keys["action"]])
    return values


def datasets(group: Any, key: str) -> Any:
    """What `arrays` finds, in a dict where the key is a group's."""
    found = node(group, key)
    return found if hasattr(found, "dtype") else {x: datasets(found, x) for x in found}


def arrays(group: Any, key: str) -> Iterator[Any]:
    """The datasets at or below a key, unread."""
    if hasattr(found := node(group, key), "dtype"):
        yield found
    else:
        for inner in found:
            yield from arrays(found, inner)


def node(group: Any, key: str) -> Any:
    """A group or a dataset, unread. One whose data is in another file is refused."""
    import h5py

    is_link = isinstance(group.get(key, getlink=True), h5py.ExternalLink)
    found = None if is_link else group[key]
    if found is None or (hasattr(found, "dtype") and (found.external or found.is_virtual)):
        name = f"{group.name}/{key}".lstrip("/")
        raise ValueError(f"{name} refers to another file, which is not followed")
    return found


def rows_of(unread: Mapping[str, Any]) -> int:
    """The rows that some datasets, or dicts of them, must all have."""
    shapes = [(key, x.shape) for key, own in unread.items() for x in jax.tree.leaves(own)]
    for key, shape in shapes:
        if not shape or shape[0] != shapes[0][1][0]:
            raise ValueError(f"{key} has shape {shape}, but {shapes[0][0]} has {shapes[0][1]}")
    return int(shapes[0][1][0])


def _check_fits(file: Any, keys: Iterable[str]) -> None:
    declared: collections.Counter[str] = collections.Counter()
    for key in keys:
        for array in arrays(file, key):
            declared[re.sub(r"(_\d+)+$", "", key)] += memory.bytes_of(array.shape, array.dtype)
    memory.check_fits(declared, can_stay=True)


def _typed(file: Any, action: Any) -> Any:
    """Actions as integers or as floats, as the file's `discrete_action` says."""
    _check_fits(file, ["discrete_action"])
    action = columns.read("actions", columns.numbers("actions", action))
    if not np.all(Values(file)["discrete_action"]):
        return action.astype(np.float32)
    return action if (action % 1).any() else action.astype(np.int32)


def _read_by_episode(file: Any) -> Episodes:
    known = list(filter(_OF_AN_EPISODE.fullmatch, file))
    _check_fits(file, known)
    data = fields.from_fields(_KEYS, *read_episodes(file, keys_by_episode(file), slice(None)))
    return fields.noting(data, file.keys() - {*known, "num_episodes", "columns", "version"})


def keys_by_episode(file: Any) -> list[dict[str, Any]]:
    """For each of d3rlpy 2's episodes, the key of each field, or a tuple of its parts' keys."""
    _check_fits(file, ["num_episodes"])
    stored: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    matches = filter(None, map(_OF_AN_EPISODE.fullmatch, file))
    for match in sorted(matches, key=lambda match: int(match[3] or 0)):
        (name, number, part), key = match.groups(), match[0]
        datasets(file, key)  # Refuses a link to another file.
        episode = stored[int(number)]
        episode[name] = key if part is None else (*episode.get(name, ()), key)
    if not stored or not np.array_equal(Values(file)["num_episodes"], len(stored)):
        raise ValueError(
            f"num_episodes is {Values(file)['num_episodes']}, but it has arrays such as "
            f"observations_0 for {len(stored):,}"
        )
    for number in range(len(stored)):
        if missing := {*_KEYS.values(), "terminated"} - stored.get(number, {}).keys():
            raise ValueError(f"episode {number}: it has no {min(missing)}_{number}")
    return [stored[number] for number in range(len(stored))]


def read_episodes(
    file: Any, keys: list[dict[str, Any]], chosen: slice
) -> tuple[dict[str, Any], NDArray[np.int64]]:
    """Some episodes' fields, joined, and their lengths. One that did not terminate was cut."""
    episodes: list[dict[str, Any]] = []
    for number in range(len(keys))[chosen]:
        try:
            episode = jax.tree.map(Values(file).__getitem__, keys[number])
            read = fields.checked(_KEYS, episode)
            read["terminated"] = np.zeros(len(read["reward"]), bool)
            read["terminated"][-1:] = np.all(episode["terminated"])
            if episodes and (form := columns.form(read)) != (first := columns.form(episodes[0])):
                raise ValueError(f"it has {form}, but episode {chosen.start or 0} has {first}")
        except ValueError as error:
            raise ValueError(f"episode {number}: {error}") from None
        episodes.append(read)
    return columns.join(episodes), np.array([len(episode["reward"]) for episode in episodes])


class Values:
    """Reads a field only when it is asked for, so that one at a time is in its stored dtype."""

    def __init__(self, group: Any, rows: Any = ()) -> None:
        self._group, self._rows = group, rows

    def __getitem__(self, key: str) -> Any:
        found = self._group[key]
        if not hasattr(found, "dtype"):
            return {inner: Values(found, self._rows)[inner] for inner in found}
        try:
            return found[self._rows]
        except OSError as error:
            raise ValueError(f"{found.name.lstrip('/')} is damaged: {error}") from None
