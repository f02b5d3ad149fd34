"""The folder in which JAX keeps compiled programs. Whoever can write there can run code."""

import contextlib
import os
import pathlib
import re

import jax

_PRIVATE, _WRITABLE_BY_OTHERS = 0o700, 0o022
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([^']+)'")


def use(folder: pathlib.Path | None) -> None:
    """Has JAX keep its programs in this folder; by default in its own choice, or else in ours."""
    if folder is None and jax.config.values["jax_compilation_cache_dir"]:
        return
    if folder is None:
        try:
            folder = _default()
        except (OSError, RuntimeError):  # A container may have no home, or one that is read-only.
            return
    (folder := folder.expanduser()).mkdir(_PRIVATE, parents=True, exist_ok=True)
    if not _is_ours(folder) or (os.name == "posix" and folder.stat().st_mode & _WRITABLE_BY_OTHERS):
        raise PermissionError(
            f"others can write to --compile-cache {folder}, and so could have you run their code; "
            "choose a folder of your own, or run chmod go-w on it"
        )
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def mend(warning: str) -> bool:
    """If JAX warns of a torn entry, deletes those of that name, so that they are written anew."""
    found, folder = _UNREADABLE.match(warning), jax.config.values["jax_compilation_cache_dir"]
    if not (found and folder and pathlib.Path(folder).is_dir()):
        return False
    for file in pathlib.Path(folder).glob("*-cache"):
        if file.name.startswith(f"{found[1]}-"):
            with contextlib.suppress(OSError):
                file.unlink()
    return True


def _default() -> pathlib.Path:
    folder = pathlib.Path(
        os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache", "jaxrl"
    )
    folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
    if not _is_ours(folder):
        raise PermissionError(f"{folder} is another user's")
    folder.chmod(_PRIVATE)
    for file in folder.iterdir():
        if not _is_ours(file):
            file.unlink()
    return folder


def _is_ours(path: pathlib.Path) -> bool:
    return os.name != "posix" or path.stat().st_uid == os.getuid()
