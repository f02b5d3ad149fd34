"""`jaxrl.data.load`: telling a file's layout from its contents."""

import dataclasses
import pathlib
import warnings
from collections.abc import Sequence
from typing import Any

from jaxrl._helpers.checks import check_choice
from jaxrl._helpers.extras import need
from jaxrl.data import summaries
from jaxrl.data.episodes import Endings, Episodes, OutOfBounds, check_endings
from jaxrl.data.files import (
    archives,
    demonstrations,
    hdf5,
    locations,
    minari,
    native,
    pickles,
    places,
    robots,
)
from jaxrl.data.files.tables import roles
from jaxrl.envs.host import env_sources
from jaxrl.spaces import label_of

# From protocol 2 on; and a list or a dict in protocols 0 and 1.
_PICKLE = (b"\x80", b"(lp", b"(dp", b"]q", b"}q")


class DataWarning(UserWarning):
    """A file loaded, but leaves something for you to decide."""


def load(
    path: places.Place | Sequence[places.Place] | Any,
    *,
    columns: roles.ColumnMapping | None = None,
    actions: Sequence[Any] | None = None,
    action_features: Any = None,
    split: str | None = None,
    env: Any = None,
    endings: Endings | None = None,
    out_of_bounds: OutOfBounds | None = None,
) -> Episodes:
    """Reads a table, D4RL's HDF5, Minari, LeRobot, robomimic, pickles, `.npz` files, or its own.

    The layout is told from the contents. No step is dropped, and no code comes from the file.

    Args:
        path: A file or a DataFrame. For a table in parts, their folder, a pattern such as
            "logs/*.csv", or a list of them; and for HDF5 files, either of the last two. For Minari,
            a dataset, its folder or its id. For LeRobot, its folder.
        columns: For a table whose names are not recognised, a mapping from roles, such as "action"
            and "features", to columns' names. See the manual's page on tables. For a robot's
            data, the roles are those two and "reward".
        actions: For a table, all the discrete actions, in their order.
        action_features: For a table, another with a row for each action: its name, in a column
            named as the log's, and its features. It may have actions that were never logged.
        split: For a robot's data, the name of one of its own splits, such as "train".
        env: An env in any form that `train` takes, or a Spec. Its spaces replace the data's.
        endings: How episodes ended where the file cannot tell: the env's time limit, "terminated"
            or "truncated". A flat file that does not mark time limits needs it: a limit splits its
            episodes, and either word says that there was none.
        out_of_bounds: "clip" or "keep" the actions that lie beyond the bounds of `env`.

    Raises:
        ValueError: If the file is damaged, ragged, not finite, too large or of no known layout.
    """
    roles.check(columns, actions)
    actions = None if actions is None else list(actions)
    if endings is not None:
        check_endings(endings)
    check_choice("out_of_bounds", out_of_bounds, (None, "clip", "keep"))
    source, file = locations.locate(path)
    if isinstance(source, list) and all(map(hdf5.is_at, source)):
        options: Any = {"columns": columns, "actions": actions, "action_features": action_features}
        options |= {"split": split, "env": env, "endings": endings, "out_of_bounds": out_of_bounds}
        return Episodes.concatenate(load(own, **options) for own in source)
    spec = None if env is None else env_sources.spec_of(env)
    try:
        has_items = actions is not None or action_features is not None
        if not has_items and (recorded := robots.find(source, columns, split, endings)):
            data = recorded.whole()
        elif is_table(source):
            data = _read_table(source, columns or {}, actions, action_features, spec, endings)
        elif columns or has_items:
            raise ValueError("it is not a table, so it takes neither columns nor actions")
        else:
            data = _read(source, endings)
        if endings is not None:
            data = data.with_endings(endings)
        if spec is None and out_of_bounds is not None and data._inferred:
            raise ValueError("it gives no bounds for its actions, so out_of_bounds needs env")
        if spec is not None or out_of_bounds is not None:
            origin = env_sources.origin_of(env) or data._origin
            data = data.with_spec(spec or data.spec, out_of_bounds=out_of_bounds)
            data = data._replace(_origin=origin)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    except RecursionError:
        raise ValueError(f"{file}: it contains itself, or is nested too deeply") from None
    for warning in summaries.warnings(data._record):
        warnings.warn(f"{file}: {warning}", DataWarning, stacklevel=2)
    return data._replace(_name=pathlib.PurePath(file).name)


def is_table(source: Any) -> bool:
    """Whether what `locations.locate` found can be read as a table."""
    if not isinstance(source, pathlib.Path) or source.is_dir():
        return not isinstance(source, minari.Dataset)
    if hdf5.is_at(source) or (start := places.start_of(source)).startswith(_PICKLE):
        return False
    if not start.startswith(archives.MAGIC):
        return True
    with archives.open_file(source) as file:
        return not archives.Archive(file).names


def _read(path: Any, endings: Endings | None) -> Episodes:
    if isinstance(path, minari.Dataset):
        return minari.read(path)
    if hdf5.is_at(path):
        return hdf5.read(path, endings)
    if places.start_of(path).startswith(_PICKLE):
        return pickles.read(path, endings)
    with archives.open_file(path) as file:
        archive = archives.Archive(file)
        is_ours = native.HEADER in archive.names
        return native.read(archive) if is_ours else demonstrations.read(archive, endings)


def _read_table(
    source: Any, columns: roles.ColumnMapping, actions: Any, items: Any, spec: Any, endings: Any
) -> Episodes:
    need("pyarrow", "tables", "tables")
    from jaxrl.data.files.tables import timeline

    data = timeline.read(source, columns, actions, items, has_env=spec is not None)
    reading = {
        "columns": {k: x if isinstance(x, str | None) else [*x] for k, x in columns.items()},
        "actions": actions and list(map(label_of, actions)),
        "endings": endings if isinstance(endings, str | None) else int(endings),
    }
    assert data._table is not None
    return data._replace(_table=dataclasses.replace(data._table, reading=reading))
