"""Matplotlib, which is optional."""

import os
import pathlib
from typing import Any

from jaxrl._helpers.extras import need


def pyplot() -> Any:
    """Imports Matplotlib, or says how to get it."""
    return need("matplotlib.pyplot", "plots", "plot")


def save(figure: Any, path: str | os.PathLike[str], *, close: bool) -> None:
    """Writes a figure, in a new folder if need be."""
    file = pathlib.Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=150)
    if close:
        pyplot().close(figure)


def check_format(name: str, path: pathlib.Path) -> None:
    """Checks a file's suffix, so that long work does not end on a figure that cannot be saved."""
    formats = pyplot().Figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"{name} must end in one of {', '.join(formats)}; got {path}")


def as_written(*panels: Any) -> None:
    """Keeps Matplotlib from reading users' names, in titles, labels and legends, as formulas."""
    for axes in panels:
        legend = axes.get_legend()
        texts = [axes.title, axes.xaxis.label, axes.yaxis.label, *(legend.texts if legend else ())]
        for text in texts:
            text.set_parse_math(False)
