"""The files of a saved run. The manual's page on resuming describes the format."""

import contextlib
import itertools
import json
import math
import os
import pathlib
import shutil
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.trees import by_name
from jaxrl._version import __version__
from jaxrl.data.files.places import drafting
from jaxrl.data.fingerprints import Fingerprint
from jaxrl.experiment.history.history import Row
from jaxrl.experiment.storage import checkpoints, migrations
from jaxrl.types import PyTree

FORMAT, VERSION = "jaxrl.run", checkpoints.VERSION

# What a folder of several runs may hold. Each has a file of its name.
SEVERAL = ("sweep", "search")
# What `settings` must hold.
_SETTINGS = {
    "algorithm": {"name": str, "built_in": bool},
    "config": dict,
    "loop": dict,
    "seeds": list,
    "sweep": dict | list,
    "budget": str,
}
# It also holds one of these, or both.
_SOURCES = {"env": {"name": str, "built_in": bool, "settings": dict}, "data": {"spaces": dict}}
# The arguments of the last call of `train` that `options.json` keeps.
OPTIONS = (
    *("steps", "episodes", "epochs", "held_out", "checkpoint_every", "keep_best"),
    *("keep_at", "patience", "quick_start"),
    *("eval_every", "eval_episodes", "eval_max_steps", "target_returns"),
)


class Folder:
    """A run's settings, history and checkpoints, as the present version has them.

    Give the run's `algorithm` if it is a user's own, which may have a built-in one's config.
    """

    def __init__(self, path: str | os.PathLike[str], algorithm: Any = None) -> None:
        self._kind, self._version = getattr(algorithm, "Config", None), VERSION
        self._family: str | None = None
        self.path = pathlib.Path(path).expanduser().absolute()
        self._manifest = self.path / "run.json"
        self._options = self.path / "options.json"
        self._fingerprint = self.path / "learned_from.npz"
        self._history = self.path / "history.jsonl"
        self._checkpoints = self.path / "checkpoints"
        self.diverged = self._checkpoints / "diverged"
        self._lock, self._locks = self.path / ".lock", contextlib.ExitStack()
        self._settings: Mapping[str, Any] = {}
        self._kept_options: Mapping[str, Any] = {}
        self._learned_from: Fingerprint | None = None

    def holds_run(self) -> bool:
        """Whether a run has been started here."""
        return self._manifest.is_file()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder, and keeps other writers out. The lock ends with its process."""
        with self._locks:
            self._locks.enter_context(self._locking())
            yield

    @contextlib.contextmanager
    def _locking(self) -> Iterator[None]:
        import filelock

        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"out must be a folder, but {self.path} is a file")
        self.path.mkdir(parents=True, exist_ok=True)
        lock, holder = filelock.FileLock(self._lock), self.path / ".writer"
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            who = "another process"
            with contextlib.suppress(OSError):
                who = holder.read_text() or who
            raise BlockingIOError(
                f"{who} is training in {self.path}; wait for it, or choose another out"
            ) from None
        try:
            self._locked_file = self._lock.stat()
            with contextlib.suppress(OSError):
                holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
            yield
        finally:
            holder.unlink(missing_ok=True)
            lock.release()

    def create(self, settings: Mapping[str, Any]) -> None:
        """Starts a run here. Other files in the folder are left alone."""
        self._refuse_several("choose another out, since ")
        for taken in (self._history, self._checkpoints):
            if taken.exists():
                raise FileExistsError(f"out has {taken} but no run.json; choose another folder")
        self._write_manifest(settings)

    def _refuse_several(self, way_out: str) -> None:
        for what in (what for what in SEVERAL if (self.path / f"{what}.json").exists()):
            raise ValueError(f"{way_out}{self.path} holds a {what} of several runs")

    def recreate_if_deleted(self) -> None:
        """Puts back the lock and the settings, if they have been deleted since training began.

        Raises:
            OSError: If another run has taken the place meanwhile.
        """
        if self.holds_run() and self._is_locked():
            return
        if self.holds_run() and self.read_settings() != self._settings:
            raise FileExistsError("it was deleted, and now holds another run")
        if not self._is_locked():
            self._locks.enter_context(self._locking())
        self._write_manifest(self._settings)
        self._write_options()

    def _is_locked(self) -> bool:
        return self._lock.exists() and os.path.samestat(self._lock.stat(), self._locked_file)

    def _write_manifest(self, settings: Mapping[str, Any]) -> None:
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "written_by": {"jaxrl": __version__, "jax": jax.__version__},
            "settings": settings,
        }
        _replace(self._manifest, json.dumps(manifest, indent=2) + "\n")

    def read_settings(self) -> dict[str, Any]:
        """Returns what `create` was given."""
        if not self.holds_run():
            self._refuse_several("name one of its runs' folders, since ")
            raise FileNotFoundError(f"{self.path} holds no run: it has no run.json")
        try:
            manifest = json.loads(self._manifest.read_bytes())
        except ValueError as error:
            raise ValueError(f"{self._manifest} is damaged: {error}") from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError(f"{self._manifest} was not written by jaxrl")
        self._check(manifest, {"version": int})
        if manifest["version"] > VERSION:
            raise ValueError(
                f"{self._manifest} has format version {manifest['version']}, and this jaxrl reads "
                f"up to {VERSION}; upgrade jaxrl"
            )
        self._check(manifest, {"settings": _SETTINGS})
        present = [name for name in _SOURCES if name in manifest["settings"]] or ["env"]
        self._check(manifest, {"settings": {name: _SOURCES[name] for name in present}})
        settings = manifest["settings"]
        for name, values in {**_swept(settings["sweep"]), "seeds": settings["seeds"]}.items():
            if not (isinstance(values, list) and {*map(type, values or [None])} <= {int, float}):
                raise ValueError(f"{self._manifest} is damaged: its {name} are {values!r}")
        self._version, self._family = manifest["version"], migrations.family(settings, self._kind)
        return (
            dict(settings)
            if self._version == VERSION
            else migrations.settings(settings, self._family)
        )

    def keep_options(
        self, options: Mapping[str, Any], learned_from: Fingerprint | None = None
    ) -> None:
        """Notes how the run is being trained. A full disk is told of by the next save."""
        self._settings, self._kept_options = self.read_settings(), options
        self._learned_from = learned_from
        self._write_options()
        if self._version != VERSION:  # Its next checkpoint is in the present format.
            self.rewrite_history(self.read_history())
            self._write_manifest(self._settings)
            self._version = VERSION

    def keep_code(self, code: Mapping[str, Any]) -> None:
        """Notes what the run's own code is now. It follows `keep_options`."""
        if code != self._settings.get("code"):
            with contextlib.suppress(OSError):
                self.recreate_if_deleted()
                self._write_manifest({**self._settings, "code": code})
                self._settings = self.read_settings()

    def _write_options(self) -> None:
        options = {**self._kept_options, "has_checkpoint": bool(self._saved())}
        with contextlib.suppress(OSError):
            _replace(self._options, json.dumps(options, indent=2) + "\n")
            if self._learned_from is not None and not self._fingerprint.exists():
                with drafting(self._fingerprint) as draft, draft.open("wb") as file:
                    np.savez(file, **self._learned_from._asdict())

    def read_fingerprint(self) -> Fingerprint | None:
        """That of the data which the run learned from, if the folder has one."""
        if not self._fingerprint.exists():
            return None
        try:
            with self._fingerprint.open("rb") as file:
                return Fingerprint(**np.lib.npyio.NpzFile(file, allow_pickle=False))
        except Exception as error:  # A changed byte can give an error of almost any class.
            raise ValueError(f"{self._fingerprint} is damaged: {error}; delete it") from None

    def read_options(self) -> dict[str, Any]:
        """What `keep_options` was last given, unchecked."""
        options = {name: value for name, value in self._read_options().items() if name in OPTIONS}
        if self._version != VERSION:
            options["keep_best"] = migrations.rule(options.get("keep_best"), self._family)
        return options

    def read_reading(self) -> dict[str, Any]:
        """The arguments with which the run's table was loaded, if it learned from one."""
        found = self._read_options().get("reading")
        return found if isinstance(found, dict) else {}

    def _read_options(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._options.read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self._options} is damaged: {error}; delete it") from None

    def _check(self, value: Any, schema: Any, name: str = "") -> None:
        if not isinstance(value, dict if isinstance(schema, dict) else schema):
            raise ValueError(f"{self._manifest} is damaged: {name[1:]} is {value!r}")
        for key, inner in schema.items() if isinstance(schema, dict) else ():
            self._check(value.get(key), inner, f"{name}.{key}")

    def read_history(self) -> list[Row]:
        """Returns the rows. A last line that a killed process left unfinished is not one."""
        content = self._history.read_bytes() if self._history.exists() else b""
        lines = content.rstrip(b"\0").split(b"\n")  # A power cut can leave zeros at the end.
        rows = []
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            where = f"{self._history}, line {number},"
            try:
                row = json.loads(line)
            except ValueError as error:
                if number == len(lines) and b'{"'.startswith(line[:2]) and b"}" not in line:
                    break
                raise ValueError(f"{where} is not JSON in UTF-8: {error}") from None
            if not isinstance(row, dict) or not {"step", "seed"} <= row.keys():
                raise ValueError(f"{where} is not a row with a step and a seed")
            for key, value in row.items():
                if not isinstance(value, int if key in ("step", "seed") else int | float | None):
                    raise ValueError(f"{where} has {value!r} as its {key}")
            rows.append({key: math.nan if value is None else value for key, value in row.items()})
        return rows if self._version == VERSION else migrations.history(rows, self._family)

    def append_history(self, rows: Iterable[Row]) -> None:
        """Adds all the rows, or if that fails, none."""
        length = self._history.stat().st_size
        try:
            with self._history.open("a", encoding="utf-8") as file:
                file.write(_lines(rows))
        except OSError:
            os.truncate(self._history, length)
            raise

    def rewrite_history(self, rows: Iterable[Row]) -> None:
        """Replaces all rows."""
        _replace(self._history, _lines(rows))

    def make_way(self) -> pathlib.Path | None:
        """Before a start with no checkpoint, moves any history aside, and returns where to."""
        if not self.read_history():
            return None
        if self._read_options().get("has_checkpoint"):
            raise FileNotFoundError(
                f"{self.path} has a history, but its checkpoint is gone; put {self._checkpoints} "
                f"back to resume, or to start again delete {self._history} or choose another out"
            )
        names = (self.path / f"history.{number}.jsonl" for number in itertools.count(1))
        return self._history.rename(next(name for name in names if not name.exists()))

    def has_history(self) -> bool:
        """Whether the file is there to append to."""
        return self._history.exists()

    def latest_checkpoint(self) -> tuple[int, pathlib.Path] | None:
        """The steps, summed over seeds, and the place of the last whole checkpoint."""
        return max(self._saved(), default=None)

    def read_notes(self, checkpoint: pathlib.Path) -> dict[str, Any]:
        """What was saved beside a checkpoint's arrays."""
        notes = checkpoints.notes(checkpoint)
        return notes if notes.get("version") == VERSION else migrations.notes(notes, self._family)

    def restore(self, checkpoint: pathlib.Path, part: str, template: PyTree, **options: Any) -> Any:
        """Reads one of a checkpoint's pytrees onto the host, as `checkpoints.restore` does."""
        arrays = checkpoints.read(checkpoint, part)
        if checkpoints.notes(checkpoint).get("version") != VERSION:
            arrays = migrations.arrays(arrays, part, by_name(template), self._family)
        return checkpoints.restore(checkpoint, part, arrays, template, **options)

    def save_checkpoint(
        self, step: int, parts: Mapping[str, PyTree], notes: Mapping[str, Any], hosts: int = 0
    ) -> None:
        """Writes a checkpoint, and only then removes the earlier ones.

        It takes in what so many `hosts` have written with `save_shards`.
        """
        earlier = self._saved()
        with self._history.open("ab") as history:
            os.fsync(history.fileno())
        self._remove_drafts()
        checkpoints.save(
            self._checkpoints / str(step), parts, notes, [*map(self._shards, range(hosts))]
        )
        shutil.rmtree(self._shards(0).parent, ignore_errors=True)
        for _, path in earlier:
            shutil.rmtree(path)
        shutil.rmtree(self.diverged, ignore_errors=True)
        if not earlier:
            self._write_options()

    def save_shards(self, host: int, loop: PyTree) -> None:
        """Writes one host's part of the next checkpoint."""
        checkpoints.save_shards(self._shards(host), loop)

    def _shards(self, host: int) -> pathlib.Path:
        return self._checkpoints / ".shards" / f"loop.{host}.npz"

    def kept(self, rows: int) -> pathlib.Path:
        """The place of the state that was kept when the history had so many rows."""
        return self._checkpoints / "kept" / str(rows)

    def save_kept(self, states: Mapping[int, Callable[[], PyTree]]) -> None:
        """Writes those that the last checkpoint does not list. A killed run may leave others."""
        latest = states and self.latest_checkpoint()
        listed = checkpoints.notes(latest[1]).get("kept", ()) if latest else ()
        for rows in states.keys() - set(listed):
            state = states[rows]()
            shutil.rmtree(self.kept(rows), ignore_errors=True)
            checkpoints.save(self.kept(rows), {"state": state})

    def save_diverged(self, parts: Mapping[str, PyTree], notes: Mapping[str, Any]) -> None:
        """Writes what is left of a run that has diverged, beside its last sound checkpoint."""
        shutil.rmtree(self.diverged, ignore_errors=True)
        checkpoints.save(self.diverged, parts, notes)

    def _remove_drafts(self) -> None:
        """Those of a process that was killed."""
        for draft in self._checkpoints.rglob(".*.tmp"):
            shutil.rmtree(draft, ignore_errors=True)
        for file in (self._manifest, self._options, self._history, self._fingerprint):
            for draft in self.path.glob(f".{file.name}.*.tmp"):
                draft.unlink()

    def _saved(self) -> list[tuple[int, pathlib.Path]]:
        return [
            (int(path.name), path) for path in self._checkpoints.glob("*") if path.name.isdecimal()
        ]


def _swept(sweep: Any) -> dict[str, Any]:
    """The values of each setting in a stored sweep, with None for what is not as it should be."""
    if isinstance(sweep, dict):
        return sweep
    if not sweep or not all(isinstance(point, dict) for point in sweep):
        return {"points": None}
    return {name: [point.get(name) for point in sweep] for name in set().union(*sweep)}


def _lines(rows: Iterable[Row]) -> str:
    # JSON has no NaN.
    finite = ({k: v if math.isfinite(v) else None for k, v in row.items()} for row in rows)
    return "".join(json.dumps(row) + "\n" for row in finite)


def _replace(path: pathlib.Path, text: str) -> None:
    with drafting(path) as draft:
        draft.write_text(text, encoding="utf-8")
