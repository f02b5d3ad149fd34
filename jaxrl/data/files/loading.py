"""`jaxrl.data.load`: telling a file's layout from its contents."""

import pathlib
import warnings
import zipfile
from typing import Any

from jaxrl.data import summaries
from jaxrl.data.episodes import Endings, Episodes, OutOfBounds, check_endings
from jaxrl.data.files import demonstrations, hdf5, minari, native, pickles, places
from jaxrl.data.files.archives import Archive
from jaxrl.envs import opening
from jaxrl.settings import check_choice

_HDF5, _ZIP = b"\x89HDF\r\n\x1a\n", b"PK"
# From protocol 2 on; and a list or a dict in protocols 0 and 1.
_PICKLE = (b"\x80", b"(lp", b"(dp", b"]q", b"}q")
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


class DataWarning(UserWarning):
    """A file loaded, but leaves something for you to decide."""


def load(
    path: places.Place,
    *,
    env: Any = None,
    endings: Endings | None = None,
    out_of_bounds: OutOfBounds | None = None,
) -> Episodes:
    """Reads D4RL's HDF5, a Minari dataset, pickled episodes, `.npz` demonstrations, or its own.

    The layout is told from the contents. No row is dropped, and no code comes from the file.

    Args:
        path: The file, or a Minari dataset's folder.
        env: An env in any form that `train` takes, or a Spec. Its spaces replace the data's.
        endings: How episodes ended where the file cannot tell: the env's time limit, "terminated"
            or "truncated". A time limit also splits a flat file that does not mark time limits.
        out_of_bounds: "clip" or "keep" the actions that lie beyond the bounds of `env`.

    Raises:
        ValueError: If the file is damaged, ragged, not finite, too large or of no known layout.
    """
    file = places.as_path(path)
    if endings is not None:
        check_endings(endings)
    check_choice("out_of_bounds", out_of_bounds, (None, "clip", "keep"))
    if not file.exists():
        raise FileNotFoundError(f"there is no file or folder {file}")
    spec = None if env is None else opening.spec_of(env)
    try:
        data = _read(file, None if isinstance(endings, str) else endings)
        if endings is not None:
            data = data.with_endings(endings)
        if spec is None and out_of_bounds is not None and data._inferred:
            raise ValueError("it gives no bounds for its actions, so out_of_bounds needs env")
        if spec is not None or out_of_bounds is not None:
            data = data.with_spec(spec or data.spec, out_of_bounds=out_of_bounds)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    except RecursionError:
        raise ValueError(f"{file}: it contains itself, or is nested too deeply") from None
    for doubt in summaries.doubts(data):
        warnings.warn(f"{file}: {doubt}", DataWarning, stacklevel=2)
    return data


def _read(path: pathlib.Path, time_limit: int | None) -> Episodes:
    if folder := minari.find(path):
        return minari.read(folder)
    if path.is_dir():
        raise ValueError(
            "its layout is unknown: a folder must be a Minari dataset with data/metadata.json, "
            "which Minari's early versions did not write"
        )
    with path.open("rb") as file:
        start = file.read(len(_HDF5))
    if start == _HDF5:
        return hdf5.read(path, time_limit)
    if start.startswith(_ZIP):
        return _read_archive(path, time_limit)
    if start.startswith(_PICKLE):
        return pickles.read(path, time_limit)
    if start.startswith(_COMPRESSED):
        raise ValueError("it is compressed; unpack it first")
    raise ValueError(
        f"its layout is unknown: it starts with {start!r}, and so is not HDF5, .npz or a pickle"
        if start
        else "it is empty"
    )


def _read_archive(path: pathlib.Path, time_limit: int | None) -> Episodes:
    try:
        file = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ValueError(f"it is a truncated or damaged archive: {error}") from None
    with file:
        archive = Archive(file)
        if native.HEADER in archive.names:
            return native.read(archive)
        if not archive.names:
            raise ValueError("its layout is unknown: it is a zip archive, but holds no .npy arrays")
        return demonstrations.read(archive, time_limit)
