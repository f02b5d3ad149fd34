"""Minari's datasets, through Minari's own storage classes."""

import json
import os
import pathlib
import re
from typing import Any

import jax
import numpy as np

from jaxrl.data import columns
from jaxrl.data.episodes import Episodes, build
from jaxrl.data.files import fields, hdf5, memory, places
from jaxrl.data.summaries import counted
from jaxrl.envs import reading
from jaxrl.extras import need
from jaxrl.types import Discrete, PyTree, Spec, Transition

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
    storage_class = _minari("dataset.minari_storage").MinariStorage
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


def write(data: Episodes, path: places.Place) -> None:
    """Writes HDF5 storage, with images kept exactly. See `Episodes.save`."""
    folder, minari = places.as_path(path), _minari("dataset.minari_storage")
    _check_writable(data, folder)
    spaces = (_gymnasium_space(space) for space in (data.spec.observation, data.spec.action))
    with places.drafting(folder) as draft:
        draft.mkdir()
        storage = minari.MinariStorage.new(draft / "data", *spaces, jpeg_encoding=False)
        storage.update_episodes(_buffer(episode) for episode in data)
        version = need("minari", "Minari datasets", "minari").__version__
        storage.update_metadata({"dataset_id": _dataset_id(folder), "minari_version": version})


def _minari(module: str) -> Any:
    return need(f"minari.{module}", "Minari datasets", "minari")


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


def _check_writable(data: Episodes, folder: pathlib.Path) -> None:
    if folder.exists():
        raise FileExistsError(f"path must be a new folder, but {folder} exists")
    if not re.fullmatch(r"[-\w]+-v\d+", folder.name):
        raise ValueError(f"path must end in a Minari name, such as hopper-v0; got {folder.name!r}")
    inner = ~(data.terminated | data.truncated)
    lacks = {
        "actions and rewards": data.action is None or data.reward is None,
        "one agent": data.spec.num_agents is not None,
        "to know how each episode ended (see with_endings)": data.undecided.any(),
        "the observation after each episode's last step": not data.has_next.all(),
        "each next observation to be the following row's": (data._steps.link[inner] >= 0).any(),
    }
    if missing := [what for what, is_lacking in lacks.items() if is_lacking]:
        raise ValueError(f"Minari's format needs {', and '.join(missing)}; jaxrl's own does not")


def _buffer(episode: Episodes) -> Any:
    rows = episode._steps.rows
    # Minari gives `infos` a row for each observation, and the first is the reset's.
    infos = jax.tree.map(lambda x: np.concatenate([np.zeros_like(x[:1]), x]), episode._steps.others)
    is_discrete = isinstance(episode.spec.action, Discrete)
    return _minari("data_collector").EpisodeBuffer(
        observations=columns.join([rows.observation, episode._steps.spare]),
        actions=rows.action.astype(np.int64) if is_discrete else rows.action,
        rewards=rows.reward.astype(np.float64),
        terminations=rows.terminated,
        truncations=rows.truncated,
        infos=infos,
    )


def _gymnasium_space(space: PyTree) -> Any:
    from gymnasium import spaces

    if isinstance(space, dict):
        return spaces.Dict({key: _gymnasium_space(part) for key, part in space.items()})
    if isinstance(space, tuple):
        return spaces.Tuple(map(_gymnasium_space, space))
    if isinstance(space, Discrete):
        return spaces.Discrete(space.n, start=space.start)
    low, high = space.low, space.high
    if space.dtype.kind != "f":
        widest = np.iinfo(space.dtype)
        low, high = (np.clip(b.astype(float), widest.min, widest.max) for b in (low, high))
    return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), space.shape, space.dtype)


def _dataset_id(folder: pathlib.Path) -> str:
    """Its path below Minari's own folder, where it lies there; otherwise its name."""
    root = os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets"
    base, folder = pathlib.Path(root).expanduser().resolve(), folder.resolve()
    return folder.relative_to(base).as_posix() if folder.is_relative_to(base) else folder.name
