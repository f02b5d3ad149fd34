"""Printing a command's results, for a person or for a program."""

import json
import math
from typing import Any

import jax
import numpy as np


def show(text: str, document: Any, *, as_json: bool) -> None:
    """Prints the text, or the document as JSON, with null for a number that is not finite."""
    if as_json:
        text = json.dumps(jax.tree.map(_plain, document), indent=2, ensure_ascii=False, default=str)
    print(text)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return jax.tree.map(_plain, value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
