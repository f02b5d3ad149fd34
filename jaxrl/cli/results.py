"""A command's results: printed for a person or for a program, and in files."""

import itertools
import json
import math
import pathlib
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np


def show(text: str, document: Any, *, as_json: bool) -> None:
    """Prints the text, or the document as JSON, with null for a number that is not finite."""
    if as_json:
        escapes = (sys.stdout.encoding or "utf-8").lower() != "utf-8"
        plain = jax.tree.map(_plain, document)
        text = json.dumps(plain, indent=2, ensure_ascii=escapes, default=str)
    print(text)


def file(out: pathlib.Path | None, default: str) -> pathlib.Path:
    """The file that --out names; or else the default one, unless that would replace something."""
    if out is None and pathlib.Path(default).exists():
        raise FileExistsError(
            f"{default} exists, and may be another run's; give --out another name, or to replace "
            f"it, --out {default}"
        )
    return out or pathlib.Path(default)


def check_apart(written: Mapping[str, Any], read: Mapping[str, pathlib.Path | None]) -> None:
    """Refuses to write a file that is read. Both are by flags; one that writes may have several."""
    for (flag, files), (source, own) in itertools.product(written.items(), read.items()):
        for file in files if isinstance(files, tuple) else [files]:
            if file and own and file.exists() and own.exists() and file.samefile(own):
                raise ValueError(f"{flag} would replace {source}, {own}; choose another name")


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return jax.tree.map(_plain, value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
