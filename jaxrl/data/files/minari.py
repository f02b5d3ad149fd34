"""Reading Minari's datasets, through Minari's own storage classes."""

import json
import pathlib
from typing import Any

import jax

from jaxrl._helpers.extras import need
from jaxrl.data import columns
from jaxrl.data.episodes import Episodes, build
from jaxrl.data.files import fields, hdf5, memory
from jaxrl.data.summaries import counted
from jaxrl.envs.host import reading
from jaxrl.types import PyTree, Spec, Transition

_METADATA, _MAIN = "metadata.json", "main_data.hdf5"
_KEYS = {
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}


def find(path: pathlib.Path) -> pathlib.Path | None:
    """The `data` folder of the dataset that a path is, or is one of the two main files of."""
    if path.name in (_METADATA, _MAIN):
        path = path.parent
    return next(
        (folder for folder in (path / "data", path) if (folder / _METADATA).is_file()), None
    )


def read(folder: pathlib.Path) -> Episodes:
    """Reads a dataset in any of Minari's storage formats. No env is made."""
    storage_class = need("minari.dataset.minari_storage", "Minari datasets", "minari").MinariStorage
    try:
        metadata = json.loads((folder / _METADATA).read_bytes())
        count, size = int(metadata["total_episodes"]), int(metadata["total_steps"])
        # Without these, Minari would import and run whatever the file names as its env.
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise ValueError("it has no observation_space or no action_space")
        storage = storage_class.read(folder)
    except (ValueError, LookupError, TypeError, AssertionError, NotImplementedError) as error:
        raise ValueError(f"{_METADATA} cannot be read as Minari's: {error!r}") from None
    try:
        spec = reading.spec_of(storage.observation_space, storage.action_space, "its ")
    except TypeError as error:
        raise ValueError(str(error).partition(";")[0]) from None
    spaces = {"observations": spec.observation, "actions": spec.action}
    memory.check_fits({name: (size + count) * _row_bytes(s) for name, s in spaces.items()})

    present = _present(folder)
    episodes: list[dict[str, Any]] = []
    unread = set()
    try:
        for stored in storage.get_episodes(range(present)):
            episodes.append(_episode(stored, spec))
            unread |= {"infos"} if stored["infos"] else set()
    except ValueError as error:
        raise ValueError(f"episode {len(episodes)}: {error}") from None
    except (OSError, LookupError, AssertionError, MemoryError) as error:
        raise ValueError(f"episode {len(episodes)} is missing or damaged: {error}") from None
    lengths = [len(episode["reward"]) for episode in episodes]
    if (len(lengths), sum(lengths)) != (count, size) or not count:
        raise ValueError(
            f"{_METADATA} counts {counted(size, 'step')} in {counted(count, 'episode')}, but there "
            f"are {sum(lengths):,} in {len(lengths):,}"
        )
    joined = {name: columns.join([e.pop(name) for e in episodes]) for name in list(episodes[0])}
    final = joined.pop("final_observation")
    data = build(Transition(next_observation=None, **joined), lengths, final, spec=spec)
    return fields.noting(data, unread)


def _present(folder: pathlib.Path) -> int:
    """How many episodes there are. Minari would read only as many as the metadata counts."""
    if not (folder / _MAIN).exists():
        return sum(path.name.isdecimal() for path in folder.iterdir())
    with hdf5.open_file(folder / _MAIN) as file:
        return sum(name.startswith("episode_") for name in file)


def _episode(stored: dict[str, Any], spec: Spec) -> dict[str, Any]:
    read = fields.checked(_KEYS, stored)
    observations, steps = columns.read("observations", stored["observations"]), len(read["reward"])
    if not steps or columns.count(observations) != steps + 1:
        raise ValueError(
            f"observations has {columns.count(observations):,} rows, for {steps:,} steps"
        )
    observations = columns.conform("observations", observations, spec.observation, ())
    return read | {
        "action": columns.conform("actions", read["action"], spec.action, ()),
        "observation": jax.tree.map(lambda x: x[:-1], observations),
        "final_observation": jax.tree.map(lambda x: x[-1:].copy(), observations),
    }


def _row_bytes(spaces: PyTree) -> int:
    return sum(memory.bytes_of(space.shape, space.dtype) for space in jax.tree.leaves(spaces))
