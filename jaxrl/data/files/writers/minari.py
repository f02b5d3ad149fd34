"""Writing Minari's datasets, through Minari's own storage classes."""

import os
import pathlib
import re
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.extras import need
from jaxrl.data import columns
from jaxrl.data.files import places
from jaxrl.data.record import Record
from jaxrl.data.steps import UNKNOWN, Steps
from jaxrl.envs.host.translation import gymnasium_space
from jaxrl.types import Spec


def write(data: Record, path: places.Place) -> None:
    """Writes HDF5 storage, with images kept exactly. See `Episodes.save`."""
    folder, minari = places.as_path(path), _need("minari.dataset.minari_storage")
    _check_writable(data, folder)
    spaces = (gymnasium_space(space) for space in (data.spec.observation, data.spec.action))
    with places.drafting(folder) as draft:
        draft.mkdir()
        storage = minari.MinariStorage.new(
            draft / "data", *spaces, _env_spec(data.origin), jpeg_encoding=False
        )
        episodes = np.split(np.arange(data.lengths.sum()), np.cumsum(data.lengths)[:-1])
        storage.update_episodes(_buffer(data.steps.select(rows), data.spec) for rows in episodes)
        version = _need("minari").__version__
        storage.update_metadata({"dataset_id": _dataset_id(folder), "minari_version": version})


def datasets_folder() -> pathlib.Path:
    """Where Minari installs datasets."""
    return pathlib.Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def _env_spec(origin: str | None) -> Any:
    from gymnasium.envs import registration

    if origin is not None and origin.startswith("{"):
        return registration.EnvSpec.from_json(origin)
    return None if origin is None else registration.registry.get(origin.rpartition(":")[2])


def _need(module: str) -> Any:
    return need(module, "Minari datasets", "minari")


def _check_writable(data: Record, folder: pathlib.Path) -> None:
    if folder.exists():
        raise FileExistsError(f"path must be a new folder, but {folder} exists")
    if not re.fullmatch(r"[-\w]+-v\d+", folder.name):
        raise ValueError(f"path must end in a Minari name, such as hopper-v0; got {folder.name!r}")
    rows = data.steps.rows
    inner = ~(rows.terminated | rows.truncated)
    lacks = {
        "actions and rewards": rows.action is None or rows.reward is None,
        "one agent": data.spec.num_agents is not None,
        "to know how each episode ended (see with_endings)": data.undecided.any(),
        "the observation after each episode's last step": (data.steps.link == UNKNOWN).any(),
        "each next observation to be the following row's": (data.steps.link[inner] >= 0).any(),
    }
    if missing := [what for what, is_lacking in lacks.items() if is_lacking]:
        raise ValueError(f"Minari's format needs {', and '.join(missing)}; jaxrl's own does not")


def _buffer(episode: Steps, spec: Spec) -> Any:
    rows = episode.rows
    # Minari gives `infos` a row for each observation, and the first is the reset's.
    infos = jax.tree.map(lambda x: np.concatenate([np.zeros_like(x[:1]), x]), episode.others)
    actions = spec.action._unpacked(rows.action)
    return _need("minari.data_collector").EpisodeBuffer(
        observations=columns.join([rows.observation, episode.spare]),
        actions=jax.tree.map(lambda x: x.astype(np.int64) if x.dtype == np.int32 else x, actions),
        rewards=rows.reward.astype(np.float64),
        terminations=rows.terminated,
        truncations=rows.truncated,
        infos=infos,
    )


def _dataset_id(folder: pathlib.Path) -> str:
    """Its path below Minari's own folder, where it lies there; otherwise its name."""
    base, folder = datasets_folder().resolve(), folder.resolve()
    return folder.relative_to(base).as_posix() if folder.is_relative_to(base) else folder.name
