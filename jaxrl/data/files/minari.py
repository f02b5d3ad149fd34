"""Reading Minari's datasets, through Minari's own storage classes."""

import dataclasses
import json
import pathlib
import re
from typing import Any, NamedTuple

import jax

from jaxrl._helpers.extras import need
from jaxrl.data import columns
from jaxrl.data.episodes import Episodes, build
from jaxrl.data.files import fields, hdf5, infos, memory
from jaxrl.data.files.writers.minari import datasets_folder
from jaxrl.data.summaries import counted
from jaxrl.envs.host import translation
from jaxrl.types import PyTree, Spec, Transition

ID = re.compile(r"(\w[\w-]*/)*[\w-]+-v\d+")
_METADATA, _MAIN = "metadata.json", "main_data.hdf5"
_KEYS = {
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}


class Dataset(NamedTuple):
    """A dataset's `data` folder, and which of its episodes are meant, unless all are."""

    folder: pathlib.Path
    episodes: list[int] | None = None


def find(path: pathlib.Path) -> Dataset | None:
    """The dataset that a path is, or is one of the two main files of."""
    if path.name in (_METADATA, _MAIN):
        path = path.parent
    folders = (folder for folder in (path / "data", path) if (folder / _METADATA).is_file())
    return next(map(Dataset, folders), None)


def installed(id: str) -> Dataset | None:
    """The dataset that Minari has under an id such as "D4RL/door/human-v2". None is downloaded."""
    return find(datasets_folder() / id) if ID.fullmatch(id) else None


def of_object(given: Any) -> Dataset | None:
    """The dataset behind a `MinariDataset`, which may be a selection of its episodes."""
    if not hasattr(given, "episode_indices"):
        return None
    return Dataset(pathlib.Path(given.storage.data_path), list(map(int, given.episode_indices)))


def read(dataset: Dataset) -> Episodes:
    """Reads a dataset in any of Minari's storage formats. No env is made."""
    folder = dataset.folder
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
    texts: list[str] = []
    observation_space = _without_text(storage.observation_space, "observations", texts)
    try:
        spec = translation.spec_of(observation_space, storage.action_space, "its ")
    except TypeError as error:
        raise ValueError(str(error).partition(";")[0]) from None
    spaces = {"observations": spec.observation, "actions": spec.action}
    memory.check_fits({name: (size + count) * _row_bytes(s) for name, s in spaces.items()})

    numbers = range(_present(folder)) if dataset.episodes is None else dataset.episodes
    episodes: list[dict[str, Any]] = []
    reports = infos.Reports(spec.action)
    try:
        for stored in storage.get_episodes(numbers):
            stored["observations"] = _kept(stored["observations"], storage.observation_space)
            episodes.append(_episode(stored, spec))
            reports.add(stored["infos"] or {}, len(episodes[-1]["reward"]))
    except ValueError as error:
        raise ValueError(f"episode {len(episodes)}: {error}") from None
    except (OSError, LookupError, AssertionError, MemoryError) as error:
        raise ValueError(f"episode {len(episodes)} is missing or damaged: {error}") from None
    lengths = [len(episode["reward"]) for episode in episodes]
    if dataset.episodes == []:
        raise ValueError("it has no episodes")
    if dataset.episodes is None and ((len(lengths), sum(lengths)) != (count, size) or not count):
        raise ValueError(
            f"{_METADATA} counts {counted(size, 'step')} in {counted(count, 'episode')}, but there "
            f"are {sum(lengths):,} in {len(lengths):,}"
        )
    joined = {name: columns.join([e.pop(name) for e in episodes]) for name in list(episodes[0])}
    final = joined.pop("final_observation")
    joined |= reports.fields(joined["action"])
    spec = dataclasses.replace(spec, masked="mask" in joined)
    data = build(Transition(next_observation=None, **joined), lengths, final, spec=spec)
    origin = metadata.get("env_spec")
    data = data._replace(
        _notes=tuple(f"{name} is text, and is left out" for name in texts),
        _warnings=tuple(reports.warnings),
        _origin=origin if isinstance(origin, str) and not texts else None,
    )
    return fields.noting(data, reports.unread)


def _without_text(space: Any, name: str, texts: list[str]) -> Any:
    """A gymnasium space without the parts that are text, whose names are added to `texts`."""
    from gymnasium import spaces

    if not (parts := translation.parts_of(space)) or translation.is_text(space):
        return space
    kept = {}
    for key, part in parts.items():
        if translation.is_text(part):
            texts.append(f"{name}[{key!r}]")
        else:
            kept[key] = _without_text(part, f"{name}[{key!r}]", texts)
    return spaces.Dict(kept) if isinstance(space, spaces.Dict) else spaces.Tuple(kept.values())


def _kept(observations: Any, space: Any) -> Any:
    """The observations, without the parts that `_without_text` leaves out."""
    if not (parts := translation.parts_of(space)):
        return observations
    kept = {
        key: _kept(observations[key], x) for key, x in parts.items() if not translation.is_text(x)
    }
    return kept if isinstance(observations, dict) else tuple(kept.values())


def _present(folder: pathlib.Path) -> int:
    """How many episodes there are. Minari would read only as many as the metadata counts."""
    if not (folder / _MAIN).exists():
        return sum(path.name.isdecimal() for path in folder.iterdir())
    with hdf5.open_file(folder / _MAIN) as file:
        return sum(name.startswith("episode_") for name in file)


def _episode(stored: dict[str, Any], spec: Spec) -> dict[str, Any]:
    read = fields.checked(_KEYS, stored | {"actions": spec.action._packed(stored["actions"])})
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
