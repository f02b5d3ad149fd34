"""Finding what `load` was given: a file, a table's parts, a DataFrame or a Minari dataset."""

import glob
import pathlib
import re
from collections.abc import Iterable
from typing import Any

from jaxrl.data.files import minari, places
from jaxrl.spaces import natural

# What a table's parts in a folder end in, but for Hadoop's, which are like part-00000.
_SUFFIX = re.compile(
    r"\.(csv|tsv|jsonl?|ndjson|parquet|pq|xls[xm]?|ods)(\.(gz|bz2|xz|zst|zip))?$", re.IGNORECASE
)


def locate(given: Any) -> tuple[Any, str]:
    """A path, a list of files, a DataFrame or a `minari.Dataset`; and its name for messages."""
    if hasattr(given, "__arrow_c_stream__"):
        return given, "the DataFrame"
    if dataset := minari.of_object(given):
        return dataset, str(dataset.folder.parent)
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | dict):
        files = _listed([places.as_path(x) for x in given])
        return files, f"the list of {len(files):,} file{'s' * (len(files) > 1)}"
    path = places.as_path(given)
    if path.exists():
        has_parts = path.is_dir() and any(map(_is_part, path.iterdir()))
        is_dataset = not has_parts or (path / "data").is_dir()
        return (is_dataset and minari.find(path)) or path, str(path)
    if files := _matches(path):
        return files[0] if len(files) == 1 else files, str(path)
    if dataset := minari.installed(path.as_posix()):
        return dataset, path.as_posix()
    is_id = minari.ID.fullmatch(path.as_posix())
    hint = ", and no Minari dataset of that id is installed; see `minari download`" * bool(is_id)
    raise FileNotFoundError(f"there is no file or folder {path}{hint}")


def parts_in(folder: pathlib.Path) -> list[pathlib.Path]:
    """The tables in a folder and below it, but for hidden files and writers' own."""
    files = [
        path for path in folder.rglob("*") if _is_part(path) and is_shown(path.relative_to(folder))
    ]
    for log in folder.rglob("_delta_log"):
        raise ValueError(
            f"{log.parent} is a Delta table, whose files may hold rows that were removed; read it "
            "with the deltalake package, and give load the DataFrame"
        )
    stems: dict[pathlib.Path, pathlib.Path] = {}
    for file in files:
        stem = file.with_name(_SUFFIX.sub("", file.name))
        if (twin := stems.setdefault(stem, file)) is not file:
            raise ValueError(
                f"{twin.name} and {file.name} may be one table in two formats; give a pattern, "
                'such as "logs/*.csv", or a list of files'
            )
    if not files:
        raise ValueError(
            "its layout is unknown: a folder must hold CSV, JSON or Parquet files, or be a Minari "
            "dataset with data/metadata.json, which Minari's early versions did not write"
        )
    return sorted(files, key=lambda path: natural(str(path)))


def _listed(paths: list[pathlib.Path]) -> list[pathlib.Path]:
    if not paths:
        raise ValueError("path is an empty list")
    files: dict[pathlib.Path, pathlib.Path] = {}
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"there is no file or folder {path}")
        for file in parts_in(path) if path.is_dir() else [path]:
            if files.setdefault(file.resolve(), file) is not file:
                raise ValueError(f"path lists {file} twice")
    return list(files.values())


def _matches(pattern: pathlib.Path) -> list[pathlib.Path]:
    """The files that match, and the parts in the folders that do."""
    found = map(pathlib.Path, sorted(glob.glob(str(pattern), recursive=True), key=natural))
    shown = (path for path in found if path.name[:1] != "_" or pattern.name[:1] == "_")
    files = (file for path in shown for file in (parts_in(path) if path.is_dir() else [path]))
    return list(dict.fromkeys(files))


def _is_part(path: pathlib.Path) -> bool:
    is_named_so = _SUFFIX.search(path.name) or re.fullmatch(r"part-[^.]*(\.\w\w\d?)?", path.name)
    return bool(is_named_so) and path.name != "metadata.json" and path.is_file()


def is_shown(path: pathlib.Path) -> bool:
    """Whether a path within a folder is neither hidden nor a writer's own."""
    return not any(name.startswith((".", "_", "~$")) for name in path.parts)
