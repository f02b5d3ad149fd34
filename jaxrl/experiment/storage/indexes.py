"""The file that lists what a folder of several runs holds: a sweep's programs, or a search."""

import json
import os
import pathlib
from typing import Any

from jaxrl.data.files.places import drafting
from jaxrl.experiment.storage.folder import SEVERAL, Folder

VERSION = 1


class Index:
    """The file `sweep.json` or `search.json`, by `kind`, in a folder."""

    def __init__(self, folder: str | os.PathLike[str], kind: str) -> None:
        self.folder, self._kind = Folder(folder).path, kind
        self._file = self.folder / f"{kind}.json"

    def exists(self) -> bool:
        return self._file.is_file()

    def check_free(self, *needed: str) -> None:
        """Refuses a folder that holds something else, or has these names in use already."""
        others = [f"{kind}.json" for kind in ("run", *SEVERAL) if kind != self._kind]
        for name in (name for name in (*others, *needed) if (self.folder / name).exists()):
            raise FileExistsError(f"choose another out, since {self.folder} has {name} already")

    def read(self, **kinds: type) -> dict[str, Any]:
        """What `write` was given, which must have entries of these types."""
        try:
            found = dict(json.loads(self._file.read_bytes()))
            if found["version"] > VERSION:
                raise NotImplementedError
            if found["format"] != f"jaxrl.{self._kind}":
                raise ValueError(f"its format is {found['format']!r}")
            for name in (name for name, kind in kinds.items() if not isinstance(found[name], kind)):
                raise ValueError(f"its {name} is {found[name]!r}")
        except NotImplementedError:
            raise ValueError(
                f"{self._file} has a later format than this jaxrl's; upgrade"
            ) from None
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{self._file} is damaged: {error!r}") from None
        return found

    def write(self, **content: Any) -> None:
        text = json.dumps(
            {"format": f"jaxrl.{self._kind}", "version": VERSION, **content}, indent=2
        )
        with drafting(self._file) as draft:
            draft.write_text(text + "\n", encoding="utf-8")

    def remove(self) -> None:
        self._file.unlink()

    def place(self, *names: Any) -> pathlib.Path:
        """The folder of one of the runs."""
        return self.folder.joinpath(*map(str, names))
